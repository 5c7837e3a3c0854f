//! An ordered queue of work on a device.
//!
//! Waiting, enqueueing, recording and numbering happen under one lock, so the order of the numbers is the
//! order of the work. That issue lock spans backend calls. Under it we take any timeline's lock, the driver's
//! lists and the backend's own locks, but never another issue lock. The only user code that runs
//! under it is a `tracing` subscriber, when a driver call fails.

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use smallvec::SmallVec;

use crate::bridge::Bridge;
use crate::driver::{Driver, PooledEvent};
use crate::runtime::{Mutex, contain_panic};
use crate::timeline::{FaultSlot, Load, Timeline};
use crate::{
    DeviceError, EnqueueFault, Event, Fault, FaultKind, Frontier, Op, Priority, RawStream,
    Transform,
};

/// Unretired points that make a submitter look for finished ones, so that unwatched events get reused.
const RETIRE_AFTER: u64 = 16;
/// Other streams whose newest awaited point is remembered.
const MAX_COVERED: usize = 16;
/// Tries at recording an event before we give up on knowing what the stream is doing.
const RECORD_ATTEMPTS: usize = 3;
/// CUDA makes a caller wait once a stream has about 1,024 entries queued. This leaves room for waits and others' work.
const QUEUE_ENTRIES: u64 = 512;

/// Names a stream. No two streams of a process ever have the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StreamId(u64);

impl StreamId {
    pub(crate) fn next() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

impl fmt::Display for StreamId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "stream {}", self.0)
    }
}

/// A submission that failed, perhaps after some of its work was enqueued.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[error("{cause}")]
pub struct SubmitError {
    /// The first thing that went wrong.
    pub cause: DeviceError,
    /// The operation that was refused, or 0 if the failure belongs to no one operation.
    pub position: usize,
    /// Follows the work that was enqueued all the same. Its memory is in use until this is reached.
    pub enqueued: Option<Event>,
}

/// An ordered queue of work on a device. Clones share it, and dropping the last one does not wait.
///
/// ```
/// use bufferry_backend::{Device, Frontier, Priority};
///
/// let device = Device::open_default()?;
/// let (first, second) = (device.create_stream(Priority::Default)?, device.create_stream(Priority::Highest)?);
/// let earlier = first.run_on_host(&Frontier::default(), || println!("one"))?;
/// second.run_on_host(&earlier.clone().into(), || println!("two"))?.wait()?;
/// assert_eq!(earlier.status(), Some(Ok(())));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Stream(Arc<Inner>);

struct Inner {
    /// Where our work goes.
    raw: RawStream,
    priority: Priority,
    timeline: Arc<Timeline>,
    issue: Mutex<Issue>,
    /// Other code has the handle, so it may add work or begin a capture behind our back.
    exposed: AtomicBool,
    origin: Origin,
}

enum Origin {
    Created,
    /// Another's stream, whose owner begins no capture during our calls.
    Adopted,
    /// A stream of ours that stands in for another's.
    #[cfg_attr(not(feature = "cudarc-interop"), allow(dead_code))]
    Bridged(Bridge),
}

pub(crate) type Owner = Box<dyn Send + Sync>;

/// What the issue lock guards, beside the order of the backend calls.
#[derive(Default)]
struct Issue {
    covered: Covered,
    deferred: Vec<Deferred>,
}

/// A closure given to [`Stream::on_next_point`]. It is run or leaked, never dropped.
type Deferred = ManuallyDrop<Box<dyn FnOnce(Event) + Send>>;

/// The newest point of each other stream that this one is already ordered after.
type Covered = SmallVec<[(StreamId, u64); 4]>;

impl Stream {
    pub(crate) fn new(driver: &Arc<Driver>, priority: Priority) -> Result<Self, DeviceError> {
        Self::create(driver, priority, Origin::Created)
    }

    /// # Safety
    /// As [`Device::adopt_stream`](crate::Device::adopt_stream).
    pub(crate) unsafe fn adopt(driver: &Arc<Driver>, raw: RawStream) -> Result<Self, DeviceError> {
        driver.check()?;
        Self::over(driver, raw, Priority::Default, Origin::Adopted).check_foreign()
    }

    /// Adopts a stream on which a capture may begin at any time.
    ///
    /// # Safety
    /// The stream is one of this device's platform, and stays live until `owner` is dropped.
    #[cfg(feature = "cudarc-interop")]
    pub(crate) unsafe fn bridge(
        driver: &Arc<Driver>,
        outer: RawStream,
        owner: Owner,
    ) -> Result<Self, DeviceError> {
        // SAFETY: the contract is the same.
        let origin = Origin::Bridged(unsafe { Bridge::new(driver, outer, owner) });
        Self::create(driver, Priority::Default, origin)?.check_foreign()
    }

    fn create(
        driver: &Arc<Driver>,
        priority: Priority,
        origin: Origin,
    ) -> Result<Self, DeviceError> {
        driver.check()?;
        let raw =
            driver.backend().create_stream(priority).map_err(|fault| driver.observe(fault))?;
        Ok(Self::over(driver, raw, priority, origin))
    }

    fn over(driver: &Arc<Driver>, raw: RawStream, priority: Priority, origin: Origin) -> Self {
        let timeline = Arc::new(Timeline::new(Arc::clone(driver)));
        let exposed = (!matches!(origin, Origin::Created)).into();
        Self(Arc::new(Inner { raw, priority, timeline, issue: Mutex::default(), exposed, origin }))
    }

    fn check_foreign(self) -> Result<Self, DeviceError> {
        let driver = self.driver();
        let checked = driver.enter(|| {
            self.0.refuse_capture()?;
            // SAFETY: the stream is live.
            let checked = unsafe { driver.backend().check_foreign_stream(self.0.outer()) };
            checked.map_err(|fault| DeviceError::from(driver.observe_locked(fault)))
        });
        driver.announce_loss();
        checked.map(|()| self)
    }

    pub(crate) fn is_exposed(&self) -> bool {
        self.0.exposed.load(Ordering::Relaxed)
    }

    pub(crate) fn driver(&self) -> &Arc<Driver> {
        &self.0.timeline.driver
    }

    /// The stream's name within this process.
    #[inline]
    pub fn id(&self) -> StreamId {
        self.0.timeline.id
    }

    /// The backend's handle, for launching your own kernels. It lives as long as this stream.
    ///
    /// Such work has no event until the next [`record`](Self::record) or submission.
    pub fn raw(&self) -> RawStream {
        self.0.exposed.store(true, Ordering::Relaxed);
        self.0.outer()
    }

    /// The priority that it was created with. An adopted stream counts as having the default.
    #[inline]
    pub fn priority(&self) -> Priority {
        self.0.priority
    }

    /// Whether any work on it is known to have failed.
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.0.timeline.has_failed() || self.driver().lost().is_some()
    }

    /// The newest event recorded on it.
    pub fn tail(&self) -> Event {
        // In a forked child, a thread that is gone may hold the lock.
        if self.driver().process.has_forked() {
            return self.never();
        }
        self.0.timeline.tail()
    }

    /// An event that is never reached, for work on a lost device.
    pub(crate) fn never(&self) -> Event {
        self.0.timeline.never()
    }

    /// Whether so many more operations can be queued without the driver making the caller wait for the stream.
    #[doc(hidden)]
    pub fn has_room_for(&self, ops: usize) -> bool {
        // A host stream's queue has no bound.
        self.driver().info.host_addressable
            || self.0.timeline.queued_entries() + ops as u64 <= QUEUE_ENTRIES
    }

    /// Whether the host has seen every event recorded on it reached. It asks the device nothing.
    #[inline]
    pub(crate) fn is_drained(&self) -> bool {
        self.0.timeline.recorded() <= self.0.timeline.reached()
    }

    /// Whether every event recorded on it has been reached. It never blocks.
    pub fn is_idle(&self) -> bool {
        let timeline = &self.0.timeline;
        let tail = timeline.recorded();
        tail <= timeline.reached()
            || (timeline.catch_up(tail).is_some() && tail <= timeline.reached())
    }

    /// Whether the device itself can make this stream wait for `event`. If not, the host has to.
    #[doc(hidden)]
    pub fn can_wait_for(&self, event: &Event) -> bool {
        self.0.can_wait_for(event)
    }

    /// Makes later work on this stream wait for `after`.
    pub fn wait_for(&self, after: &Frontier) -> Result<(), DeviceError> {
        self.driver().check()?;
        if self.0.bridge().is_some() && !after.is_reached() {
            // Only a point carries the waits over to the outer stream.
            return self
                .0
                .submit_with(after, None, Load::default(), || Ok(()))
                .map(drop)
                .map_err(|error| error.cause);
        }
        let mut issue = self.0.issue.lock();
        if !issue.deferred.is_empty() {
            drop(issue);
            self.0.record_for_deferred();
            issue = self.0.issue.lock();
        }
        let issued = self.0.refuse_capture();
        let issued = issued.and_then(|()| Ok(self.0.issue_waits(&mut issue.covered, after)?));
        drop(issue);
        self.driver().announce_loss();
        issued
    }

    /// Calls `then`, outside all locks, with the next point that is recorded here, such as after a capture ends.
    ///
    /// [`wait_for`](Self::wait_for) and the drop of the last handle try to record one. If the device is lost, the
    /// point is never reached. If there never is a point, `then` is leaked: it may hold memory that a kernel uses.
    #[doc(hidden)]
    pub fn on_next_point(&self, then: impl FnOnce(Event) + Send + 'static) {
        let then: Deferred = ManuallyDrop::new(Box::new(then));
        if !self.driver().process.has_forked() {
            self.0.issue.lock().deferred.push(then);
        }
    }

    /// Records an event that follows all work now on the stream, including work enqueued through [`raw`](Self::raw).
    pub fn record(&self) -> Result<Event, SubmitError> {
        self.0.record()
    }

    /// [`record`](Self::record), behind work whose memory must not be reused unless a point follows it.
    ///
    /// If the backend keeps refusing, the device counts as lost, and the point is one that is never reached.
    #[doc(hidden)]
    pub fn record_foreign_work(&self) -> Result<Event, SubmitError> {
        let is_uncovered = |error: &SubmitError| {
            error.enqueued.is_none() && matches!(error.cause, DeviceError::Fault(_))
        };
        let mut recorded = self.record();
        for _ in 1..RECORD_ATTEMPTS {
            if recorded.as_ref().is_err_and(is_uncovered) {
                recorded = self.record();
            }
        }
        match recorded {
            Err(SubmitError { cause: DeviceError::Fault(fault), enqueued: None, position }) => {
                let cause = self.driver().observe(fault.into_fatal()).into();
                Err(SubmitError { cause, position, enqueued: Some(self.never()) })
            }
            recorded => recorded,
        }
    }

    /// Waits for `after`, makes backend calls that add work to the stream, and records one event.
    pub(crate) fn submit_raw(
        &self,
        after: &Frontier,
        calls: impl FnOnce(RawStream) -> Result<(), Fault>,
    ) -> Result<Event, SubmitError> {
        self.0.submit_with(after, None, Load::default(), || {
            calls(self.0.raw).map_err(|fault| EnqueueFault { position: 0, fault })
        })
    }

    /// Waits for `after`, runs `ops` and records one event.
    ///
    /// # Safety
    /// Each operation meets [`Op`]'s rules, and its ranges stay valid and free of conflicting use until the
    /// event, or [`SubmitError::enqueued`], [is reached](Event::is_reached).
    #[inline]
    pub unsafe fn submit(&self, after: &Frontier, ops: &[Op]) -> Result<Event, SubmitError> {
        let load = Load { bytes: ops.iter().map(bytes_moved).sum(), entries: ops.len() as u64 };
        // SAFETY: the stream is live, and the caller vouches for the operations.
        self.0.submit_with(after, None, load, || unsafe {
            self.driver().backend().enqueue(self.0.raw, ops)
        })
    }

    /// Waits for `after`, runs `before`, `transforms` and `then`, each after the other, and records one event.
    ///
    /// [`SubmitError::position`] counts through the three lists. A part of a refused transform may still run.
    ///
    /// # Safety
    /// As [`submit`](Self::submit). Each transform keeps [`Transform`]'s rules, and names only memory that
    /// [`Device::kernels`](crate::Device::kernels) has allowed.
    pub unsafe fn submit_transforms(
        &self,
        after: &Frontier,
        before: &[Op],
        transforms: &[Transform],
        then: &[Op],
    ) -> Result<Event, SubmitError> {
        let moved = before.iter().chain(then).map(bytes_moved);
        let launches: usize = transforms.iter().map(Transform::launches).sum();
        let load = Load {
            bytes: moved.chain(transforms.iter().map(Transform::bytes_written)).sum(),
            entries: (before.len() + launches + then.len()) as u64,
        };
        let (backend, raw) = (self.driver().backend(), self.0.raw);
        let enqueue = |ops: &[Op], first: usize| match ops {
            [] => Ok(()),
            // SAFETY: the stream is live, and the caller vouches for the operations.
            _ => unsafe { backend.enqueue(raw, ops) }
                .map_err(|refused| EnqueueFault { position: first + refused.position, ..refused }),
        };
        self.0.submit_with(after, None, load, || {
            enqueue(before, 0)?;
            for (position, transform) in (before.len()..).zip(transforms) {
                // SAFETY: the stream is live, and the caller vouches for the transform.
                unsafe { backend.enqueue_transform(raw, transform) }
                    .map_err(|fault| EnqueueFault { position, fault })?;
            }
            enqueue(then, before.len() + transforms.len())
        })
    }

    /// Waits for `after`, runs a closure on the host in stream order, and records one event.
    ///
    /// A panic in the closure fails that event, with its message. Later work on the stream still runs.
    ///
    /// On CUDA the closure must not call the driver, and so must neither start work on the device nor wait for any. It
    /// may drop handles, and ask for an event's status as far as that is known. It does not run once the device is lost.
    /// After an error that has [`SubmitError::enqueued`] set, or that lost the device, it may still run.
    pub fn run_on_host(
        &self,
        after: &Frontier,
        code: impl FnOnce() + Send + 'static,
    ) -> Result<Event, SubmitError> {
        // Shared, so that a closure that never runs is dropped here, outside the issue lock.
        let code = Arc::new(Mutex::new(Some(code)));
        let queued = Arc::clone(&code);
        let panic = FaultSlot::default();
        let slot = Arc::clone(&panic);
        let function = Box::new(move || {
            let code = queued.lock().take();
            if let Some(Err(fault)) = code.map(|code| Fault::catch("a host closure", code)) {
                _ = slot.set(fault);
            }
        });
        self.0.submit_with(after, Some(panic), Load::default(), || {
            // SAFETY: the stream is live.
            let enqueued = unsafe { self.driver().backend().enqueue_host_fn(self.0.raw, function) };
            enqueued.map_err(|fault| EnqueueFault { position: 0, fault })
        })
    }
}

impl Inner {
    fn driver(&self) -> &Arc<Driver> {
        &self.timeline.driver
    }

    fn bridge(&self) -> Option<&Bridge> {
        match &self.origin {
            Origin::Bridged(bridge) => Some(bridge),
            _ => None,
        }
    }

    /// The handle that other code knows.
    fn outer(&self) -> RawStream {
        self.bridge().map_or(self.raw, |bridge| bridge.outer)
    }

    fn can_wait_for(&self, event: &Event) -> bool {
        self.driver().info.platform == event.timeline().driver.info.platform
    }

    fn record(&self) -> Result<Event, SubmitError> {
        self.submit_with(&Frontier::default(), None, Load::default(), || Ok(()))
    }

    /// Tries to record the point that [`Stream::on_next_point`] is waiting for.
    #[cold]
    fn record_for_deferred(&self) {
        if self.record().is_err() && self.driver().lost().is_some() {
            let deferred = std::mem::take(&mut self.issue.lock().deferred);
            run_deferred(deferred, &self.timeline.never());
        }
    }

    fn submit_with(
        &self,
        after: &Frontier,
        panic: Option<FaultSlot>,
        load: Load,
        enqueue: impl FnOnce() -> Result<(), EnqueueFault>,
    ) -> Result<Event, SubmitError> {
        let (driver, timeline) = (self.driver(), &self.timeline);
        let refused = |cause| SubmitError { cause, position: 0, enqueued: None };
        driver.check().map_err(refused)?;
        let recorded = timeline.recorded();
        if recorded >= timeline.reached() + RETIRE_AFTER {
            timeline.catch_up(recorded);
        }
        // Taken first: once work is enqueued, nothing must stand between it and its point.
        let event = timeline.take_event().map_err(|fault| refused(fault.into()))?;

        let mut issue = self.issue.lock();
        let issued = driver.enter(|| {
            self.refuse_capture()?;
            if let Some(bridge) = self.bridge() {
                // SAFETY: both are live, a bridged stream's handle is never given out, and the event is fresh.
                unsafe { bridge.follow_outer(self.raw, event.raw) }?;
            }
            self.issue_waits(&mut issue.covered, after)?;
            let enqueued = enqueue().map_err(|EnqueueFault { position, fault }| {
                (position, driver.observe_locked(fault))
            });
            let mut recorded = self.record_into(&event);
            if let Some(bridge) = self.bridge().filter(|_| driver.lost().is_none()) {
                // SAFETY: the device is not lost, so the event has been recorded.
                recorded = recorded.and(unsafe { bridge.lead_outer(event.raw) });
            }
            Ok(enqueued.and(recorded.map_err(|fault| (0, fault))))
        });
        let outcome = match issued {
            Ok(outcome) => outcome,
            Err(cause) => {
                drop(issue);
                driver.announce_loss();
                return Err(refused(cause));
            }
        };
        let point = timeline.push(event, panic, load);
        let deferred = std::mem::take(&mut issue.deferred);
        drop(issue);
        if !deferred.is_empty() {
            run_deferred(deferred, &point);
        }

        match outcome {
            Ok(()) => Ok(point),
            Err((position, fault)) => {
                timeline.mark_failed();
                driver.announce_loss();
                Err(SubmitError { cause: fault.into(), position, enqueued: Some(point) })
            }
        }
    }

    fn refuse_capture(&self) -> Result<(), DeviceError> {
        if !self.exposed.load(Ordering::Relaxed) {
            return Ok(());
        }
        // SAFETY: the stream is live.
        match unsafe { self.driver().backend().is_capturing(self.outer()) } {
            Ok(false) => Ok(()),
            Ok(true) => Err(DeviceError::Capturing),
            Err(fault) => Err(self.driver().observe_locked(fault).into()),
        }
    }

    /// On return either the event is recorded or the device counts as lost, even if this reports a fault.
    fn record_into(&self, event: &PooledEvent) -> Result<(), Fault> {
        let driver = self.driver();
        // SAFETY: both are live, and nobody else has the event yet.
        let record = || unsafe { driver.backend().record(self.raw, event.raw) };
        let Err(first) = record() else { return Ok(()) };
        if !first.is_fatal() && (1..RECORD_ATTEMPTS).any(|_| record().is_ok()) {
            return Err(first);
        }
        Err(driver.observe_locked(first.into_fatal()))
    }

    fn issue_waits(&self, covered: &mut Covered, after: &Frontier) -> Result<(), Fault> {
        for event in after.iter() {
            let id = event.stream_id();
            let ordered = id == self.timeline.id
                || covered.iter().any(|&(other, seq)| other == id && seq >= event.seq);
            let pending = if ordered { None } else { event.timeline().pending_event(event.seq) };
            // A lost device's newest points may have no event, or one that was never recorded.
            if let Some(lost) =
                event.timeline().driver.lost().filter(|_| !ordered && !event.is_reached())
            {
                return Err(lost.clone());
            }
            self.driver().note_wait(pending.is_some());
            let Some(pending) = pending else { continue };
            if !self.can_wait_for(event) {
                let (ours, theirs) = (&self.driver().info, &event.timeline().driver.info);
                return Err(Fault::new(
                    FaultKind::Failed,
                    format!("{ours} cannot wait for an event of {theirs}"),
                ));
            }
            // SAFETY: both are live, and a pending event of a healthy device has been recorded.
            unsafe { self.driver().backend().wait(self.raw, pending.raw) }.map_err(|fault| {
                self.timeline.mark_failed();
                self.driver().observe_locked(fault)
            })?;
            covered.retain(|(other, _)| *other != id);
            if covered.len() == MAX_COVERED {
                covered.remove(0);
            }
            covered.push((id, event.seq));
        }
        Ok(())
    }
}

#[inline]
fn bytes_moved(op: &Op) -> u64 {
    let (Op::Upload { len, .. }
    | Op::Download { len, .. }
    | Op::Copy { len, .. }
    | Op::PeerCopy { len, .. }
    | Op::Fill { len, .. }) = *op;
    len as u64
}

fn run_deferred(deferred: Vec<Deferred>, point: &Event) {
    for then in deferred {
        contain_panic(|| ManuallyDrop::into_inner(then)(point.clone()));
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if !self.driver().process.has_forked() && !self.issue.get_mut().deferred.is_empty() {
            self.record_for_deferred();
        }
        let (driver, raw) = (self.driver(), self.raw);
        if !matches!(self.origin, Origin::Adopted) && !driver.process.has_forked() {
            // SAFETY: we created the stream, and this was its last handle.
            driver.destroy(move |backend| unsafe { backend.destroy_stream(raw) });
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {}", self.id(), self.driver().info)
    }
}
