//! A device with only what `Backend` requires: no peers, no pinning in place, and addresses that
//! are not pointers. A stream is a thread.

use std::alloc::{self, Layout};
use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, LazyLock, Mutex, OnceLock};
use std::{ptr, thread};

use bufferry::{
    Address, Backend, DeviceInfo, EnqueueFault, Fault, FaultKind, HostFn, MemoryKind, Op, Priority,
    RawEvent, RawStream,
};

const MEMORY_BYTES: usize = 1 << 30;
/// Set in device addresses, so that the CPU faults if it touches one.
const ON_DEVICE: u64 = 1 << 55;

/// Set once its stream has come that far.
type Mark = Arc<OnceLock<()>>;

/// Shared, since a stream may wait for another device's event.
static EVENTS: LazyLock<Mutex<HashMap<RawEvent, Mark>>> = LazyLock::new(Mutex::default);
static HANDLES: AtomicU64 = AtomicU64::new(1);

#[derive(Debug)]
pub struct Toy {
    info: DeviceInfo,
    streams: Mutex<HashMap<RawStream, Sender<HostFn>>>,
    ignores_waits: bool,
}

impl Toy {
    pub fn new(ordinal: usize, ignores_waits: bool) -> Self {
        let info = DeviceInfo::new("toy", ordinal, "a toy".into(), MEMORY_BYTES);
        Self { info, streams: Mutex::default(), ignores_waits }
    }

    fn push(&self, stream: RawStream, job: impl FnOnce() + Send + 'static) {
        _ = self.streams.lock().unwrap()[&stream].send(Box::new(job));
    }

    fn layout(&self, len: usize) -> Result<Layout, Fault> {
        Layout::from_size_align(len, self.info.alignment).map_err(|_| full())
    }
}

fn full() -> Fault {
    Fault::new(FaultKind::OutOfMemory, "the toy is full")
}

fn mark(event: RawEvent) -> Mark {
    Arc::clone(&EVENTS.lock().unwrap()[&event])
}

fn pointer(address: Address) -> *mut u8 {
    Address(address.0 & !ON_DEVICE).as_ptr()
}

// SAFETY: one thread runs a stream's jobs in order, and a mark is set by one of them. Memory is zeroed and aligned.
// With `ignores_waits` it is wrong on purpose, and runs only a case in which nothing follows the wait.
unsafe impl Backend for Toy {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, kind: MemoryKind, len: usize) -> Result<Address, Fault> {
        // SAFETY: `len` is never zero.
        let start = unsafe { alloc::alloc_zeroed(self.layout(len)?) };
        let tag = if kind == MemoryKind::Device { ON_DEVICE } else { 0 };
        if start.is_null() { Err(full()) } else { Ok(Address(Address::of_host(start).0 | tag)) }
    }

    unsafe fn free(&self, _: MemoryKind, address: Address, len: usize) -> Result<(), Fault> {
        // SAFETY: these are the arguments of one live allocation.
        unsafe { alloc::dealloc(pointer(address), self.layout(len)?) };
        Ok(())
    }

    fn create_stream(&self, _: Priority) -> Result<RawStream, Fault> {
        let (sender, jobs) = mpsc::channel::<HostFn>();
        thread::spawn(move || jobs.into_iter().for_each(|job| job()));
        let stream = RawStream(HANDLES.fetch_add(1, Ordering::Relaxed));
        self.streams.lock().unwrap().insert(stream, sender);
        Ok(stream)
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<(), Fault> {
        self.streams.lock().unwrap().remove(&stream);
        Ok(())
    }

    fn create_event(&self) -> Result<RawEvent, Fault> {
        Ok(RawEvent(HANDLES.fetch_add(1, Ordering::Relaxed)))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<(), Fault> {
        EVENTS.lock().unwrap().remove(&event);
        Ok(())
    }

    unsafe fn enqueue(&self, stream: RawStream, ops: &[Op]) -> Result<(), EnqueueFault> {
        for (position, &op) in ops.iter().enumerate() {
            match op {
                Op::Upload { from, to, len }
                | Op::Download { from, to, len }
                | Op::Copy { from, to, len } => self.push(stream, move || {
                    // SAFETY: the ranges stay valid until this has run, and do not overlap.
                    unsafe { ptr::copy_nonoverlapping(pointer(from), pointer(to), len) }
                }),
                Op::Fill { byte, to, len } => self.push(stream, move || {
                    // SAFETY: the range stays valid until this has run.
                    unsafe { pointer(to).write_bytes(byte, len) }
                }),
                _ => {
                    let fault = Fault::new(FaultKind::Failed, format!("the toy cannot do {op:?}"));
                    return Err(EnqueueFault { position, fault });
                }
            }
        }
        Ok(())
    }

    unsafe fn enqueue_host_fn(&self, stream: RawStream, function: HostFn) -> Result<(), Fault> {
        self.push(stream, function);
        Ok(())
    }

    unsafe fn record(&self, stream: RawStream, event: RawEvent) -> Result<(), Fault> {
        let mark = Mark::default();
        EVENTS.lock().unwrap().insert(event, Arc::clone(&mark));
        self.push(stream, move || _ = mark.set(()));
        Ok(())
    }

    unsafe fn wait(&self, stream: RawStream, event: RawEvent) -> Result<(), Fault> {
        let mark = mark(event);
        if !self.ignores_waits {
            self.push(stream, move || _ = mark.wait());
        }
        Ok(())
    }

    unsafe fn query(&self, event: RawEvent) -> Result<bool, Fault> {
        Ok(mark(event).get().is_some())
    }

    unsafe fn synchronize(&self, event: RawEvent) -> Result<(), Fault> {
        mark(event).wait();
        Ok(())
    }
}
