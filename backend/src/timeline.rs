//! How far one stream has got.
//!
//! Points are numbered from 1 and retired in order, by whichever thread asks. `reached` moves only when the
//! backend has said that the work has stopped, so on a lost device it stands still and memory stays quarantined.
//! A point's fault is kept by its events, not here, so that it goes when they do.
//! The waiter thread runs only while somebody has left a waker. No backend call is made under the lock, and
//! wakers are cloned under it but never woken. The one lock taken under it is the driver's list of watched timelines.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock, Weak};
use std::task::Waker;

use crate::driver::{Driver, PooledEvent};
use crate::runtime::atomic::{AtomicBool, AtomicU64, Ordering};
use crate::runtime::{Mutex, Wakers, WorkQueue};
use crate::{Event, Fault, FaultKind, StreamId};

#[derive(Debug)]
pub(crate) struct Timeline {
    pub id: StreamId,
    pub driver: Arc<Driver>,
    recorded: AtomicU64,
    reached: AtomicU64,
    failed: AtomicBool,
    state: Mutex<State>,
    waiter: WorkQueue,
}

#[derive(Debug, Default)]
struct State {
    /// The points after `reached`, oldest first.
    pending: VecDeque<Mark>,
    /// The newest point that has a waker, while the waiter thread is on duty.
    watched: Option<u64>,
    /// Whether the driver will tell this timeline of a loss.
    enrolled: bool,
}

/// Where a host closure leaves its panic, before its point is reached.
pub(crate) type PanicSlot = Arc<OnceLock<Fault>>;

/// What the events of one point share.
#[derive(Debug)]
pub(crate) struct Point {
    pub timeline: Arc<Timeline>,
    /// Set before the point counts as reached, if its work failed.
    pub fault: OnceLock<Fault>,
}

#[derive(Debug)]
struct Mark {
    point: Weak<Point>,
    panic: Option<PanicSlot>,
    event: Arc<PooledEvent>,
    wakers: Wakers,
}

impl Timeline {
    pub fn new(driver: Arc<Driver>) -> Self {
        Self {
            id: StreamId::next(),
            driver,
            recorded: 0.into(),
            reached: 0.into(),
            failed: false.into(),
            state: Mutex::default(),
            waiter: WorkQueue::new("bufferry-waiter"),
        }
    }

    pub fn recorded(&self) -> u64 {
        self.recorded.load(Ordering::Acquire)
    }

    #[inline]
    pub fn reached(&self) -> u64 {
        self.reached.load(Ordering::Acquire)
    }

    pub fn has_failed(&self) -> bool {
        self.failed.load(Ordering::Acquire)
    }

    pub fn mark_failed(&self) {
        self.failed.store(true, Ordering::Release);
    }

    /// Adds a point. The caller holds the stream's issue lock.
    pub fn push(self: &Arc<Self>, event: PooledEvent, panic: Option<PanicSlot>) -> Event {
        let (point, event, wakers) = (self.new_point(), Arc::new(event), Wakers::default());
        let mut state = self.state.lock();
        state.pending.push_back(Mark { point: Arc::downgrade(&point), panic, event, wakers });
        Event::new(point, self.recorded.fetch_add(1, Ordering::AcqRel) + 1)
    }

    /// An event that comes before all work.
    pub fn start(self: &Arc<Self>) -> Event {
        Event::new(self.new_point(), 0)
    }

    /// An event that is never reached, for work on a lost device.
    pub fn never(self: &Arc<Self>) -> Event {
        Event::new(self.new_point(), u64::MAX)
    }

    fn new_point(self: &Arc<Self>) -> Arc<Point> {
        Arc::new(Point { timeline: Arc::clone(self), fault: OnceLock::new() })
    }

    /// `Ok` if a point is known to be reached, even by work that failed, and an error if it never will be.
    pub fn outcome(&self, seq: u64) -> Option<Result<(), Fault>> {
        if self.driver.process.has_forked() {
            return Some(Err(Fault::new(
                FaultKind::Lost,
                "it belongs to the parent of this forked process",
            )));
        }
        if seq > self.reached() {
            return self.driver.lost().cloned().map(Err);
        }
        Some(Ok(()))
    }

    /// The backend's event for a point, until it is retired.
    pub fn pending_event(&self, seq: u64) -> Option<Arc<PooledEvent>> {
        let state = self.state.lock();
        state.pending.get(self.position(seq)?).map(|mark| Arc::clone(&mark.event))
    }

    /// Where a point stands in `pending`. The caller holds the lock.
    fn position(&self, seq: u64) -> Option<usize> {
        seq.checked_sub(self.reached() + 1).map(|position| position as usize)
    }

    /// Retires the points up to `seq` that have been reached, and gives its [`outcome`](Self::outcome).
    pub fn poll(&self, seq: u64) -> Option<Result<(), Fault>> {
        // SAFETY: a pending event has been recorded, and the reference keeps it out of the pool.
        self.advance(seq, |event| unsafe { self.driver.backend().query(event.raw) })
    }

    /// Sleeps in the backend until `seq` has an outcome.
    pub fn wait(&self, seq: u64) -> Result<(), Fault> {
        loop {
            let sleep = |event: &PooledEvent| {
                // SAFETY: as in `poll`.
                unsafe { self.driver.backend().synchronize(event.raw) }.map(|()| true)
            };
            if let Some(outcome) = self.advance(seq, sleep) {
                return outcome;
            }
        }
    }

    fn advance(
        &self,
        seq: u64,
        ask: impl Fn(&PooledEvent) -> Result<bool, Fault>,
    ) -> Option<Result<(), Fault>> {
        loop {
            let oldest = self.reached() + 1;
            if let Some(outcome) = self.outcome(seq) {
                return Some(outcome);
            }
            let Some(event) = self.pending_event(oldest) else { continue };
            match ask(&event) {
                Ok(false) => return None,
                Ok(true) => self.retire(oldest, None),
                Err(fault) if fault.is_fatal() => _ = self.driver.observe(fault),
                Err(fault) => self.retire(oldest, Some(fault)),
            }
        }
    }

    fn retire(&self, seq: u64, fault: Option<Fault>) {
        let mut state = self.state.lock();
        if self.reached() >= seq {
            return;
        }
        let mark = state.pending.pop_front();
        if let Some(fault) = fault.or_else(|| mark.as_ref()?.panic.as_ref()?.get().cloned()) {
            if let Some(point) = mark.as_ref().and_then(|mark| mark.point.upgrade()) {
                _ = point.fault.set(fault);
            }
            self.mark_failed();
        }
        self.reached.store(seq, Ordering::Release);
        drop(state);
        if let Some(Mark { event, wakers, .. }) = mark {
            drop(event);
            wakers.wake();
        }
    }

    /// Wakes `waker` when `seq` has an outcome, which may be at once.
    pub fn watch(self: &Arc<Self>, seq: u64, waker: &Waker) {
        let mut state = self.state.lock();
        if !std::mem::replace(&mut state.enrolled, true) {
            self.driver.note_watched(self);
        }
        let position = self.position(seq).filter(|_| self.driver.lost().is_none());
        let Some(mark) = position.and_then(|position| state.pending.get_mut(position)) else {
            drop(state);
            return waker.wake_by_ref();
        };
        mark.wakers.register(waker);
        let on_duty = state.watched.is_some();
        state.watched = state.watched.max(Some(seq));
        drop(state);
        if on_duty {
            return;
        }
        let timeline = Arc::clone(self);
        if self.waiter.try_push(Box::new(move || timeline.serve_watchers())).is_err() {
            // A poll must not sleep in the backend, so the watchers poll again until a thread can be started.
            self.state.lock().watched = None;
            std::thread::yield_now();
            self.wake_all();
        }
    }

    fn serve_watchers(&self) {
        let mut state = self.state.lock();
        while let Some(seq) =
            state.watched.filter(|seq| *seq > self.reached() && self.driver.lost().is_none())
        {
            drop(state);
            _ = self.wait(seq);
            state = self.state.lock();
        }
        state.watched = None;
        drop(state);
        if self.driver.lost().is_some() {
            self.wake_all();
        }
    }

    /// Wakes everyone who waits, whether or not their points have been reached.
    pub fn wake_all(&self) {
        let stranded: Vec<_> =
            self.state.lock().pending.iter_mut().map(|mark| mark.wakers.take()).collect();
        stranded.into_iter().for_each(Wakers::wake);
    }
}
