//! A backend without threads or device memory, whose work stops when a test says so.

use std::collections::HashMap;
use std::sync::Arc;

use bufferry_backend::runtime::{Condvar, Mutex};
use bufferry_backend::{
    Address, Backend, Device, DeviceInfo, DeviceOptions, EnqueueFault, Fault, FaultKind, HostFn,
    MemoryKind, Op, Priority, RawEvent, RawStream,
};
use loom::thread::{self, JoinHandle};

/// What pinned memory holds at first, and so what every download gives.
pub const STAGED: u8 = 7;

pub fn spawn<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    thread::Builder::new().stack_size(1 << 16).spawn(body).unwrap()
}

#[derive(Debug)]
pub struct Model {
    info: DeviceInfo,
    state: Mutex<State>,
    changed: Condvar,
    /// Outside loom's sight, so that bookkeeping adds no interleavings.
    log: std::sync::Mutex<Log>,
    staging: std::sync::Mutex<Vec<Vec<u8>>>,
}

/// Records are numbered from 1, across all streams.
#[derive(Debug, Default)]
struct State {
    finished: usize,
    failing: Option<usize>,
}

#[derive(Clone, Debug, Default)]
pub struct Log {
    handles: u64,
    pub records: usize,
    /// The device address of each upload and download.
    pub copies: Vec<Address>,
    /// A copy from now on is a fault. It aborts, since the library's threads contain a panic.
    pub forbids_copies: bool,
    /// The record that each event stands for.
    meanings: HashMap<RawEvent, usize>,
    /// The records that streams were made to wait for.
    pub awaited: Vec<usize>,
    pub live_bytes: usize,
    pub peak_bytes: usize,
    pub pins: usize,
    /// Whether a range was ever pinned twice over.
    pub double_pinned: bool,
}

impl Model {
    pub fn open(options: DeviceOptions) -> (Arc<Self>, Device) {
        let model = Arc::new(Self {
            info: DeviceInfo::new("model", 0, String::new(), 1 << 20),
            state: Mutex::default(),
            changed: Condvar::default(),
            log: Default::default(),
            staging: Default::default(),
        });
        (Arc::clone(&model), Device::new(model, options))
    }

    /// Lets the first `records` records be reached.
    pub fn finish(&self, records: usize) {
        self.state.lock().finished = records;
        self.changed.notify_all();
    }

    pub fn fail_late(&self, record: usize) {
        self.state.lock().failing = Some(record);
    }

    pub fn log(&self) -> std::sync::MutexGuard<'_, Log> {
        self.log.lock().unwrap()
    }

    /// Sleeps until the device's memory has shrunk to `bytes`.
    pub fn wait_for_live_bytes(&self, bytes: usize) {
        drop(self.changed.wait_until(self.state.lock(), None, |_| self.log().live_bytes <= bytes));
    }

    fn handle(&self) -> u64 {
        let mut log = self.log();
        log.handles += 1;
        log.handles << 12
    }

    /// Reads the event's meaning at the last moment, so that one which was reused too early misleads.
    fn status(&self, state: &State, event: RawEvent) -> Result<bool, Fault> {
        let record = self.log().meanings[&event];
        match record <= state.finished {
            true if state.failing == Some(record) => Err(Fault::new(FaultKind::Failed, "late")),
            reached => Ok(reached),
        }
    }
}

unsafe impl Backend for Model {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, kind: MemoryKind, len: usize) -> Result<Address, Fault> {
        let (mut start, mut log) = (Address(self.handle()), self.log());
        if kind == MemoryKind::PinnedHost {
            let mut staging = vec![STAGED; len + 256];
            start = Address(Address::of_host(staging.as_mut_ptr()).0.next_multiple_of(256));
            self.staging.lock().unwrap().push(staging);
        }
        log.live_bytes += len;
        log.peak_bytes = log.peak_bytes.max(log.live_bytes);
        Ok(start)
    }

    unsafe fn free(&self, _: MemoryKind, _: Address, len: usize) -> Result<(), Fault> {
        let _state = self.state.lock();
        self.log().live_bytes -= len;
        self.changed.notify_all();
        Ok(())
    }

    /// Asking for the highest priority loses the device.
    fn create_stream(&self, priority: Priority) -> Result<RawStream, Fault> {
        match priority {
            Priority::Highest => Err(Fault::new(FaultKind::Lost, "lost")),
            _ => Ok(RawStream(self.handle())),
        }
    }

    unsafe fn destroy_stream(&self, _: RawStream) -> Result<(), Fault> {
        Ok(())
    }

    fn create_event(&self) -> Result<RawEvent, Fault> {
        Ok(RawEvent(self.handle()))
    }

    unsafe fn destroy_event(&self, _: RawEvent) -> Result<(), Fault> {
        Ok(())
    }

    /// There is no memory for them to touch.
    unsafe fn enqueue(&self, _: RawStream, ops: &[Op]) -> Result<(), EnqueueFault> {
        if self.log().forbids_copies {
            eprintln!("a copy was issued after its transfer had ended");
            std::process::abort();
        }
        self.log().copies.extend(ops.iter().filter_map(|op| match *op {
            Op::Upload { to: device, .. } | Op::Download { from: device, .. } => Some(device),
            _ => None,
        }));
        Ok(())
    }

    unsafe fn enqueue_host_fn(&self, _: RawStream, _: HostFn) -> Result<(), Fault> {
        unreachable!("the models run no closures")
    }

    unsafe fn record(&self, _: RawStream, event: RawEvent) -> Result<(), Fault> {
        let log = &mut *self.log();
        log.records += 1;
        log.meanings.insert(event, log.records);
        Ok(())
    }

    unsafe fn wait(&self, _: RawStream, event: RawEvent) -> Result<(), Fault> {
        let _state = self.state.lock();
        let log = &mut *self.log();
        log.awaited.push(log.meanings[&event]);
        Ok(())
    }

    unsafe fn query(&self, event: RawEvent) -> Result<bool, Fault> {
        self.status(&self.state.lock(), event)
    }

    unsafe fn synchronize(&self, event: RawEvent) -> Result<(), Fault> {
        let settled = |state: &State| self.status(state, event) != Ok(false);
        self.status(&self.changed.wait_until(self.state.lock(), None, settled), event).map(drop)
    }

    unsafe fn pin(&self, _: Address, _: usize) -> Result<(), Fault> {
        let mut log = self.log();
        log.pins += 1;
        log.double_pinned |= log.pins > 1;
        Ok(())
    }

    unsafe fn unpin(&self, _: Address, _: usize) -> Result<(), Fault> {
        let _state = self.state.lock();
        self.log().pins -= 1;
        Ok(())
    }
}
