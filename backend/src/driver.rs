//! A backend with the state that all of a device's streams and pools share.

use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::task::Waker;

use crate::bus::Bus;
use crate::memory::PinnedRanges;
use crate::runtime::{Mutex, Process, Wakers, WorkQueue, host_function, log};
use crate::timeline::Timeline;
use crate::{Allocator, Backend, DeviceError, DeviceInfo, Fault, MemoryKind, RawEvent};

/// Idle events kept for reuse. A burst may make more, which are destroyed as they finish.
const MAX_IDLE_EVENTS: usize = 1024;
/// Clean-up faults kept for the user to collect. The first ones tell the most.
const MAX_CLEANUP_FAULTS: usize = 64;

#[derive(Debug)]
pub(crate) struct Driver {
    /// Taken by `drop`, so that the last reference goes on the clean-up thread.
    backend: ManuallyDrop<Arc<dyn Backend>>,
    /// Where device memory comes from, if not from the backend.
    pub allocator: Option<Arc<dyn Allocator>>,
    pub info: DeviceInfo,
    pub process: Process,
    /// Runs what may be slow and has nobody waiting for it.
    pub cleanup: WorkQueue,
    /// Runs users' callbacks and destructors.
    pub callbacks: WorkQueue,
    pub pinned: PinnedRanges,
    pub bus: Bus,
    pub reports_failed_work: bool,
    pub waits_issued: AtomicU64,
    pub waits_skipped: AtomicU64,
    lost: OnceLock<Fault>,
    idle_events: Mutex<Vec<RawEvent>>,
    cleanup_faults: Mutex<Vec<Fault>>,
    watchers: Mutex<Watchers>,
    /// Who is told if the backend has to be kept for ever.
    pub on_leak: Mutex<Option<Waker>>,
}

/// Who is told if the device is lost.
#[derive(Debug, Default)]
struct Watchers {
    /// Those that have had a waker.
    timelines: Vec<Weak<Timeline>>,
    others: Wakers,
}

impl Driver {
    pub fn new(backend: Arc<dyn Backend>, allocator: Option<Arc<dyn Allocator>>) -> Self {
        Self {
            info: backend.info().clone(),
            reports_failed_work: backend.reports_failed_work(),
            bus: Bus::default(),
            backend: ManuallyDrop::new(backend),
            allocator,
            callbacks: WorkQueue::new("bufferry-notify"),
            pinned: PinnedRanges::default(),
            process: Process::current(),
            cleanup: WorkQueue::new("bufferry-cleanup"),
            waits_issued: 0.into(),
            waits_skipped: 0.into(),
            lost: OnceLock::new(),
            idle_events: Mutex::default(),
            cleanup_faults: Mutex::default(),
            watchers: Mutex::default(),
            on_leak: Mutex::default(),
        }
    }

    pub fn backend(&self) -> &dyn Backend {
        &**self.backend
    }

    /// Whether pools of this kind draw on the host's memory.
    pub fn is_host_memory(&self, kind: MemoryKind) -> bool {
        kind != MemoryKind::Device || self.info.host_addressable && self.allocator.is_none()
    }

    /// Makes several backend calls for the price of one entry.
    pub fn enter<R>(&self, calls: impl FnOnce() -> R) -> R {
        let (mut calls, mut result) = (Some(calls), None);
        self.backend.enter(&mut || result = calls.take().map(|calls| calls()));
        result.expect("`Backend::enter` runs its argument exactly once")
    }

    #[inline]
    pub fn lost(&self) -> Option<&Fault> {
        self.lost.get()
    }

    /// Refuses new work on a device that is lost or belongs to another process.
    #[inline]
    pub fn check(&self) -> Result<(), DeviceError> {
        if self.process.has_forked() {
            return Err(DeviceError::Forked);
        }
        self.lost().map_or(Ok(()), |fault| Err(fault.clone().into()))
    }

    /// Every fault passes through here, so that all who meet a lost device are told its first cause.
    pub fn observe(&self, fault: Fault) -> Fault {
        let fault = self.observe_locked(fault);
        self.announce_loss();
        fault
    }

    /// [`observe`](Self::observe) under a lock. Call [`announce_loss`](Self::announce_loss) after unlocking.
    pub fn observe_locked(&self, fault: Fault) -> Fault {
        if fault.is_fatal() { self.lost.get_or_init(|| fault).clone() } else { fault }
    }

    /// Wakes all who wait for a lost device, since its waiter threads may be asleep in the backend.
    ///
    /// Wakers are user code, and run here if the clean-up thread cannot be started.
    pub fn announce_loss(&self) {
        if self.lost().is_none() {
            return;
        }
        let Watchers { timelines, others } = std::mem::take(&mut *self.watchers.lock());
        if !timelines.is_empty() || !others.is_empty() {
            self.cleanup.push(move || {
                timelines.iter().filter_map(Weak::upgrade).for_each(|timeline| timeline.wake_all());
                others.wake();
            });
        }
    }

    pub fn wake_when_lost(&self, waker: &Waker) {
        self.watchers.lock().others.register(waker);
        self.announce_loss();
    }

    pub fn note_watched(&self, timeline: &Arc<Timeline>) {
        let watched = &mut self.watchers.lock().timelines;
        if watched.len() == watched.capacity() {
            watched.retain(|timeline| timeline.strong_count() > 0);
        }
        watched.push(Arc::downgrade(timeline));
    }

    /// Keeps the backend for ever, since tearing it down would free memory that a lost device may still touch.
    pub fn leak_for(self: &Arc<Self>, unfinished: impl Sized) {
        std::mem::forget((Arc::clone(self), unfinished));
        let waker = self.on_leak.lock().take();
        if let Some(waker) = waker {
            self.callbacks.push(move || waker.wake());
        }
    }

    /// Keeps the fault of a release, which has no caller to go to and must not be blamed on the next one.
    pub fn note_cleanup(&self, result: Result<(), Fault>) {
        let Err(fault) = result else { return };
        log!(warn, device = %self.info, %fault, "clean-up failed");
        let fault = self.observe(fault);
        let mut faults = self.cleanup_faults.lock();
        if faults.len() < MAX_CLEANUP_FAULTS {
            faults.push(fault);
        }
    }

    /// Destroys a stream or an event. A host function leaves that to the clean-up thread.
    pub fn destroy(
        self: &Arc<Self>,
        call: impl FnOnce(&dyn Backend) -> Result<(), Fault> + Send + 'static,
    ) {
        if host_function::is_inside() {
            let driver = Arc::clone(self);
            self.cleanup.push(move || driver.note_cleanup(call(driver.backend())));
        } else {
            self.note_cleanup(call(self.backend()));
        }
    }

    pub fn take_cleanup_faults(&self) -> Vec<Fault> {
        std::mem::take(&mut *self.cleanup_faults.lock())
    }

    pub fn note_wait(&self, issued: bool) {
        if issued { &self.waits_issued } else { &self.waits_skipped }
            .fetch_add(1, Ordering::Relaxed);
    }

    pub fn take_event(self: &Arc<Self>) -> Result<PooledEvent, Fault> {
        let idle = self.idle_events.lock().pop();
        let raw = idle
            .map_or_else(|| self.backend.create_event(), Ok)
            .map_err(|fault| self.observe(fault))?;
        Ok(PooledEvent { raw, driver: Arc::clone(self) })
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let backend = unsafe { ManuallyDrop::take(&mut self.backend) };
        let events = std::mem::take(self.idle_events.get_mut());
        let allocator = self.allocator.take();
        // Letting go of the backend may tear down a context, which waits for the device.
        self.cleanup.push(move || {
            for event in events {
                // SAFETY: idle events are live, and nobody else has them.
                _ = unsafe { backend.destroy_event(event) };
            }
            drop(allocator);
        });
    }
}

/// A backend event that goes back to its pool once nobody can query it or wait on it.
#[derive(Debug)]
pub(crate) struct PooledEvent {
    pub raw: RawEvent,
    driver: Arc<Driver>,
}

impl Drop for PooledEvent {
    fn drop(&mut self) {
        if self.driver.process.has_forked() {
            return;
        }
        let mut idle = self.driver.idle_events.lock();
        if idle.len() < MAX_IDLE_EVENTS {
            return idle.push(self.raw);
        }
        drop(idle);
        let raw = self.raw;
        // SAFETY: this was the event's only owner.
        self.driver.destroy(move |backend| unsafe { backend.destroy_event(raw) });
    }
}
