//! Streams and events. Each stream is a thread, and handles are never reused.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ptr;
use std::sync::{Arc, LazyLock, OnceLock, mpsc};
use std::time::Duration;

use cudarc::driver::sys::{CUevent, CUstream};

use super::graphs::{Capture, Node};
use super::{Outcome, State, require, settings, state, thread, violation};
use crate::code;

/// Handles below this name the default streams.
pub const FIRST_HANDLE: usize = 0x100;
const LONGEST_DELAY_MICROS: u64 = 300;

type Job = Box<dyn FnOnce() + Send>;
/// Opens once, for good.
pub type Latch = Arc<OnceLock<()>>;

pub struct Stream {
    pub device: usize,
    pub flags: u32,
    pub priority: c_int,
    pub capture: Option<Capture>,
    jobs: mpsc::Sender<Job>,
}

struct Event {
    device: usize,
    /// `None` until it is recorded, and so complete.
    latch: Option<Latch>,
}

#[derive(Default)]
pub(crate) struct Streams {
    streams: HashMap<usize, Stream>,
    /// The device and the end of each destroyed stream that may still have work.
    destroyed: Vec<(usize, Latch)>,
    events: HashMap<usize, Event>,
    handles: usize,
    works: u64,
    holds: usize,
    hold: Option<Latch>,
}

impl Stream {
    fn start(device: usize, flags: u32, priority: c_int) -> Self {
        let (jobs, queue) = mpsc::channel::<Job>();
        std::thread::spawn(move || queue.into_iter().for_each(|job| job()));
        Self { device, flags, priority, capture: None, jobs }
    }
}

impl Streams {
    pub fn hold(&mut self) {
        self.holds += 1;
        self.hold.get_or_insert_default();
    }

    pub fn release(&mut self) {
        self.holds -= 1;
        if let Some(latch) = self.hold.take_if(|_| self.holds == 0) {
            _ = latch.set(());
        }
    }

    pub(super) fn get(&mut self, stream: CUstream) -> Outcome<&mut Stream> {
        let current = thread::current()?;
        if stream.addr() < FIRST_HANDLE {
            return Ok(self.streams.entry(current).or_insert_with(|| Stream::start(current, 0, 0)));
        }
        Ok(self
            .streams
            .get_mut(&stream.addr())
            .unwrap_or_else(|| violation("a dead stream is used")))
    }

    fn event(&mut self, event: CUevent) -> &mut Event {
        self.events.get_mut(&event.addr()).unwrap_or_else(|| violation("a dead event is used"))
    }

    pub(super) fn new_handle(&mut self) -> usize {
        self.handles += 1;
        FIRST_HANDLE + self.handles
    }

    /// A call that a capture forbids needs a context, and ruins each capture whose mode, and its thread's, say so.
    pub(super) fn admit_unsafe_call(&mut self) -> Outcome {
        thread::current().and_then(|_| self.disturb_captures())
    }

    fn disturb_captures(&mut self) -> Outcome {
        let mut outcome = Ok(());
        for capture in self.streams.values_mut().filter_map(|stream| stream.capture.as_mut()) {
            if capture.forbids_unsafe_calls() {
                capture.is_invalidated = true;
                outcome = Err(code::STREAM_CAPTURE_UNSUPPORTED);
            }
        }
        outcome
    }

    /// What the host must see open before an event is complete.
    pub(super) fn watch(&mut self, event: CUevent) -> Outcome<Option<Latch>> {
        self.disturb_captures()?;
        Ok(self.event(event).latch.clone())
    }

    fn next_delay(&mut self) -> Option<Duration> {
        static SEED: LazyLock<Option<u64>> = LazyLock::new(|| settings::read(settings::SEED));
        self.works += 1;
        let mut hasher = DefaultHasher::new();
        ((*SEED)?, self.works).hash(&mut hasher);
        let random = hasher.finish();
        random
            .is_multiple_of(4)
            .then(|| Duration::from_micros((random >> 8) % LONGEST_DELAY_MICROS))
    }
}

impl State {
    pub(super) fn create_stream(&mut self, flags: u32, priority: c_int) -> Outcome<CUstream> {
        let (device, handle) = (thread::current()?, self.streams.new_handle());
        self.streams.streams.insert(handle, Stream::start(device, flags, priority));
        self.counters.streams_created += 1;
        self.counters.live.streams += 1;
        Ok(ptr::without_provenance_mut(handle))
    }

    pub(super) fn destroy_stream(&mut self, stream: CUstream) -> Outcome {
        require(stream.addr() >= FIRST_HANDLE, code::INVALID_HANDLE)?;
        let device = self.streams.get(stream)?.device;
        self.streams.destroyed.retain(|(_, tail)| tail.get().is_none());
        if let Ok(tail) = self.tail(stream) {
            self.streams.destroyed.push((device, tail));
        }
        self.streams.streams.remove(&stream.addr());
        self.counters.live.streams -= 1;
        Ok(())
    }

    pub(super) fn create_event(&mut self) -> Outcome<CUevent> {
        let (device, handle) = (thread::current()?, self.streams.new_handle());
        self.streams.events.insert(handle, Event { device, latch: None });
        self.counters.events_created += 1;
        self.counters.live.events += 1;
        Ok(ptr::without_provenance_mut(handle))
    }

    pub(super) fn destroy_event(&mut self, event: CUevent) {
        self.streams.event(event);
        self.streams.events.remove(&event.addr());
        self.counters.live.events -= 1;
    }

    /// Adds a job to a stream. What a graph can hold has been offered to the stream's capture first, so this ruins one.
    pub(super) fn enqueue(
        &mut self,
        stream: CUstream,
        job: impl FnOnce() + Send + 'static,
    ) -> Outcome {
        let stream = self.streams.get(stream)?;
        if let Some(capture) = &mut stream.capture {
            capture.is_invalidated = true;
            return Err(code::STREAM_CAPTURE_UNSUPPORTED);
        }
        stream.jobs.send(Box::new(job)).expect("a stream's thread outlives its handle");
        Ok(())
    }

    pub(super) fn call_on_host(
        &mut self,
        stream: CUstream,
        function: unsafe extern "C" fn(*mut c_void),
        data: usize,
    ) -> Outcome {
        if self.capture(stream, &[], || Node::Host { function, data })? {
            return Ok(());
        }
        self.enqueue(stream, move || {
            if !state().faults.lost {
                // SAFETY: the driver's caller vouches for the function and its argument.
                thread::run_host_function(|| unsafe {
                    function(ptr::with_exposed_provenance_mut(data))
                });
            }
        })
    }

    /// The same for copies, fills and launches, which can be held and delayed.
    pub(super) fn enqueue_work(
        &mut self,
        stream: CUstream,
        work: impl FnOnce() + Send + 'static,
    ) -> Outcome {
        let (hold, delay) = (self.streams.hold.clone(), self.streams.next_delay());
        self.enqueue(stream, move || {
            hold.inspect(|latch| _ = latch.wait());
            delay.into_iter().for_each(std::thread::sleep);
            work();
        })
    }

    /// A latch that opens after all work now on a stream.
    pub(super) fn tail(&mut self, stream: CUstream) -> Outcome<Latch> {
        let latch = Latch::default();
        let opened = Arc::clone(&latch);
        // Captured events are not modelled, and nothing under test may record one.
        self.enqueue(stream, move || _ = opened.set(()))?;
        Ok(latch)
    }

    /// The tails of all streams of the current context.
    pub(super) fn tails(&mut self) -> Outcome<Vec<Latch>> {
        let device = thread::current()?;
        let ours = self.streams.streams.iter().filter(|(_, stream)| stream.device == device);
        let handles: Vec<_> = ours.map(|(handle, _)| *handle).collect();
        let destroyed = self.streams.destroyed.iter().filter(|(of, _)| *of == device);
        let destroyed: Vec<_> = destroyed.map(|(_, tail)| Ok(Arc::clone(tail))).collect();
        let live = handles.into_iter().map(|handle| self.tail(ptr::without_provenance_mut(handle)));
        live.chain(destroyed).collect()
    }

    pub(super) fn record(&mut self, event: CUevent, stream: CUstream) -> Outcome {
        let device = self.streams.get(stream)?.device;
        require(self.streams.event(event).device == device, code::INVALID_HANDLE)?;
        self.streams.event(event).latch = Some(self.tail(stream)?);
        Ok(())
    }

    pub(super) fn wait(&mut self, stream: CUstream, event: CUevent) -> Outcome {
        let Some(latch) = self.streams.event(event).latch.clone() else {
            return self.streams.get(stream).map(drop);
        };
        // A capture cannot depend on work outside it.
        let refusal = |code| {
            if code == code::STREAM_CAPTURE_UNSUPPORTED {
                code::STREAM_CAPTURE_ISOLATION
            } else {
                code
            }
        };
        self.enqueue(stream, move || _ = latch.wait()).map_err(refusal)
    }
}
