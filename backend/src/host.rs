//! The host backend: device memory is ordinary memory, and a stream is a thread.

use std::sync::Arc;

use crate::memory::{pages, usable_bytes};
use crate::runtime::{Condvar, Mutex, QueueWatch, WorkQueue};
use crate::{
    Address, Backend, DeviceInfo, EnqueueFault, Fault, FaultKind, HostFn, MemoryKind, Op, Priority,
    RawEvent, RawStream,
};

/// A cache line, and what XLA's CPU code assumes of a buffer.
const ALIGNMENT: usize = 64;

/// A device made of the host's own memory and threads. There are as many as you care to number.
#[derive(Debug)]
pub struct HostBackend {
    info: DeviceInfo,
    /// Those that it made or adopted. A destroyed one may still have work.
    streams: Mutex<Vec<QueueWatch>>,
}

/// Opens once, for good.
#[derive(Debug, Default)]
pub(crate) struct Latch {
    open: Mutex<bool>,
    opened: Condvar,
}

impl Latch {
    pub fn open(&self) {
        *self.open.lock() = true;
        self.opened.notify_all();
    }

    pub fn is_open(&self) -> bool {
        *self.open.lock()
    }

    pub fn wait(&self) {
        drop(self.opened.wait_until(self.open.lock(), None, |open| *open));
    }
}

/// Each record gets a new latch, so that waits issued earlier keep the old one.
type HostEvent = Mutex<Arc<Latch>>;

impl HostBackend {
    /// The host device with this number.
    pub fn new(ordinal: usize) -> Self {
        let discrete = DeviceInfo::new("host", ordinal, "host memory".into(), usable_bytes());
        let info = DeviceInfo { alignment: ALIGNMENT, host_addressable: true, ..discrete };
        Self { info, streams: Mutex::default() }
    }

    /// One whose events no other device's stream waits for.
    pub(crate) fn of_platform(platform: &'static str) -> Self {
        let mut host = Self::new(0);
        host.info.platform = platform;
        host
    }

    fn watch(&self, stream: &WorkQueue) {
        let mut streams = self.streams.lock();
        // Pruning only when full keeps making many streams linear.
        if streams.len() == streams.capacity() {
            streams.retain(|known| !known.is_gone());
            let kept = streams.len();
            streams.reserve(kept);
        }
        streams.push(stream.watch());
    }
}

fn into_handle<T>(value: T) -> u64 {
    Box::into_raw(Box::new(value)).expose_provenance() as u64
}

fn from_handle<T>(handle: u64) -> *mut T {
    std::ptr::with_exposed_provenance_mut(handle as usize)
}

/// # Safety
/// The stream is live for `'a`.
unsafe fn queue<'a>(stream: RawStream) -> &'a WorkQueue {
    // SAFETY: a live stream's handle points to its queue.
    unsafe { &*from_handle(stream.0) }
}

/// # Safety
/// The stream is live.
unsafe fn push(stream: RawStream, job: HostFn) -> Result<(), Fault> {
    // SAFETY: the stream is live.
    let pushed = unsafe { queue(stream) }.try_push(job);
    pushed.map_err(|(_, error)| {
        Fault::new(FaultKind::Failed, format!("cannot start a stream's thread: {error}"))
    })
}

/// # Safety
/// The event is live for `'a`.
unsafe fn host_event<'a>(event: RawEvent) -> &'a HostEvent {
    // SAFETY: a live event's handle points to its state.
    unsafe { &*from_handle(event.0) }
}

/// # Safety
/// The operation's ranges are valid, and nothing else writes them or reads its destination.
unsafe fn execute(op: Op) {
    match op {
        Op::Upload { from, to, len }
        | Op::Download { from, to, len }
        | Op::Copy { from, to, len }
        | Op::PeerCopy { from, to, len, .. } => {
            // SAFETY: the caller vouches for the ranges, which do not overlap.
            unsafe { std::ptr::copy_nonoverlapping(from.as_ptr(), to.as_ptr(), len) }
        }
        // SAFETY: the caller vouches for the range.
        Op::Fill { byte, to, len } => unsafe { to.as_ptr().write_bytes(byte, len) },
    }
}

// SAFETY: one thread runs a stream's jobs in order, and a latch opens only after the jobs before it. Memory is
// zeroed, and aligned to more than `ALIGNMENT`.
unsafe impl Backend for HostBackend {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, _: MemoryKind, len: usize) -> Result<Address, Fault> {
        pages::allocate(len)
    }

    unsafe fn free(&self, _: MemoryKind, address: Address, len: usize) -> Result<(), Fault> {
        // SAFETY: the caller vouches that this is an unused allocation of ours.
        unsafe { pages::free(address, len) };
        Ok(())
    }

    fn create_stream(&self, _: Priority) -> Result<RawStream, Fault> {
        let stream = WorkQueue::new("bufferry-stream");
        self.watch(&stream);
        Ok(RawStream(into_handle(stream)))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<(), Fault> {
        // SAFETY: the handle is a live box, and is not used again.
        drop(unsafe { Box::from_raw(from_handle::<WorkQueue>(stream.0)) });
        Ok(())
    }

    fn create_event(&self) -> Result<RawEvent, Fault> {
        Ok(RawEvent(into_handle(HostEvent::default())))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<(), Fault> {
        // SAFETY: the handle is a live box, and is not used again.
        drop(unsafe { Box::from_raw(from_handle::<HostEvent>(event.0)) });
        Ok(())
    }

    unsafe fn enqueue(&self, stream: RawStream, ops: &[Op]) -> Result<(), EnqueueFault> {
        let ops = ops.to_vec();
        // SAFETY: the caller vouches for each operation until it has run.
        let job = Box::new(move || ops.into_iter().for_each(|op| unsafe { execute(op) }));
        // SAFETY: the stream is live.
        unsafe { push(stream, job) }.map_err(|fault| EnqueueFault { position: 0, fault })
    }

    unsafe fn enqueue_host_fn(&self, stream: RawStream, function: HostFn) -> Result<(), Fault> {
        // SAFETY: the stream is live.
        unsafe { push(stream, function) }
    }

    unsafe fn record(&self, stream: RawStream, event: RawEvent) -> Result<(), Fault> {
        let latch = Arc::<Latch>::default();
        // SAFETY: the event is live.
        *unsafe { host_event(event) }.lock() = Arc::clone(&latch);
        // SAFETY: the stream is live.
        if let Err((open, _)) = unsafe { queue(stream) }.try_push(Box::new(move || latch.open())) {
            // A stream with no thread has no work left. To fail here would lose the device.
            open();
        }
        Ok(())
    }

    unsafe fn wait(&self, stream: RawStream, event: RawEvent) -> Result<(), Fault> {
        // SAFETY: both are live.
        unsafe {
            let latch = Arc::clone(&host_event(event).lock());
            push(stream, Box::new(move || latch.wait()))
        }
    }

    unsafe fn query(&self, event: RawEvent) -> Result<bool, Fault> {
        // SAFETY: the event is live.
        Ok(unsafe { host_event(event) }.lock().is_open())
    }

    unsafe fn synchronize(&self, event: RawEvent) -> Result<(), Fault> {
        // SAFETY: the event is live.
        let latch = Arc::clone(&unsafe { host_event(event) }.lock());
        latch.wait();
        Ok(())
    }

    fn synchronize_all(&self) -> Result<(), Fault> {
        let tail = |stream: &QueueWatch| {
            let latch = Arc::<Latch>::default();
            let opened = Arc::clone(&latch);
            stream.after_jobs(move || opened.open());
            latch
        };
        let streams = self.streams.lock().clone();
        let tails: Vec<_> = streams.iter().map(tail).collect();
        tails.iter().for_each(|latch| latch.wait());
        Ok(())
    }

    fn reports_failed_work(&self) -> bool {
        false
    }

    unsafe fn check_foreign_stream(&self, stream: RawStream) -> Result<(), Fault> {
        // SAFETY: the stream is a live one of this platform.
        let stream = unsafe { queue(stream) };
        let is_known = self.streams.lock().iter().any(|known| known.is_of(stream));
        if !is_known {
            self.watch(stream);
        }
        Ok(())
    }

    unsafe fn pin(&self, _: Address, _: usize) -> Result<(), Fault> {
        Ok(())
    }

    unsafe fn pin_read_only(&self, _: Address, _: usize) -> Result<(), Fault> {
        Ok(())
    }

    fn enable_peer(&self, peer: &dyn Backend) -> bool {
        peer.info().platform == self.info.platform && peer.info().host_addressable
    }
}
