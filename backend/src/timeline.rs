//! How far one stream has got.
//!
//! Points are numbered from 1 and retired in order, by whichever thread asks. `reached` moves only when the
//! backend has said that the work has stopped, so on a lost device it stands still and memory stays quarantined.
//! The waiter thread runs only while somebody has left a waker. No backend call is made under the lock, and
//! wakers are cloned under it but never woken. The one lock taken under it is the driver's list of watched timelines.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, OnceLock};
use std::task::Waker;

use crate::driver::{Driver, PooledEvent};
use crate::runtime::atomic::{AtomicBool, AtomicU64, Ordering};
use crate::runtime::{Mutex, Wakers, WorkQueue};
use crate::{Event, Fault, FaultKind, StreamId};

/// Retired events that a stream keeps for its next points. The rest go back to the device's pool.
const MOST_SPARE_EVENTS: usize = 32;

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
    /// All work up to `recorded`, and up to `reached`.
    recorded_load: Load,
    reached_load: Load,
    /// The newest point's slot.
    last_slot: Option<FaultSlot>,
    /// The faults of points that have no slot. Only those made before the stream's first failure can get here.
    faults: BTreeMap<u64, Fault>,
    spare_events: Vec<Arc<PooledEvent>>,
    /// The newest point that has a waker, while the waiter thread is on duty.
    watched: Option<u64>,
    /// Whether the driver will tell this timeline of a loss.
    enrolled: bool,
}

/// An amount of work.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Load {
    pub bytes: u64,
    /// Its entries in the driver's queue.
    pub entries: u64,
}

/// Where a point's fault is kept, so that it goes when the point's events do.
///
/// It costs an allocation, so only points that may well fail have one: host closures, and work on a failed stream.
pub(crate) type FaultSlot = Arc<OnceLock<Fault>>;

#[derive(Debug)]
struct Mark {
    slot: Option<FaultSlot>,
    event: Arc<PooledEvent>,
    /// `recorded_load` when it was made.
    load: Load,
    wakers: Wakers,
}

/// Which of the unfinished points up to the wanted one the backend is asked about.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Ask {
    Wanted,
    OldestFirst,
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

    #[inline]
    pub fn recorded(&self) -> u64 {
        self.recorded.load(Ordering::Acquire)
    }

    #[inline]
    pub fn reached(&self) -> u64 {
        self.reached.load(Ordering::Acquire)
    }

    #[inline]
    pub fn has_failed(&self) -> bool {
        self.failed.load(Ordering::Acquire)
    }

    pub fn mark_failed(&self) {
        self.failed.store(true, Ordering::Release);
    }

    /// An event for the next point.
    #[inline]
    pub fn take_event(&self) -> Result<Arc<PooledEvent>, Fault> {
        let spare = self.state.lock().spare_events.pop();
        spare.map_or_else(|| self.driver.take_event().map(Arc::new), Ok)
    }

    /// Adds a point behind some work. The caller holds the stream's issue lock.
    #[inline]
    pub fn push(
        self: &Arc<Self>,
        event: Arc<PooledEvent>,
        slot: Option<FaultSlot>,
        work: Load,
    ) -> Event {
        let slot = slot.or_else(|| self.has_failed().then(FaultSlot::default));
        let mut state = self.state.lock();
        state.recorded_load.bytes += work.bytes;
        state.recorded_load.entries += work.entries + 1;
        let (load, wakers) = (state.recorded_load, Wakers::default());
        state.pending.push_back(Mark { slot: slot.clone(), event, load, wakers });
        state.last_slot.clone_from(&slot);
        let seq = self.recorded() + 1;
        self.recorded.store(seq, Ordering::Release);
        Event::new(self, seq, slot)
    }

    /// The newest point, or one that comes before all work.
    pub fn tail(self: &Arc<Self>) -> Event {
        let state = self.state.lock();
        Event::new(self, self.recorded(), state.last_slot.clone())
    }

    /// An event that is never reached, for work on a lost device.
    pub fn never(self: &Arc<Self>) -> Event {
        Event::new(self, u64::MAX, None)
    }

    /// The fault of a point that has been reached, and has no slot.
    #[inline]
    pub fn fault(&self, seq: u64) -> Option<Fault> {
        self.has_failed().then(|| self.state.lock().faults.get(&seq).cloned())?
    }

    /// The bytes that the stream has to move before it reaches a point, as far as the host knows.
    pub fn bytes_until(&self, seq: u64) -> u64 {
        let state = self.state.lock();
        let mark = self.position(seq).and_then(|position| state.pending.get(position));
        mark.map_or(0, |mark| mark.load.bytes - state.reached_load.bytes)
    }

    /// The operations and records that the stream has yet to get past, as far as the host knows.
    pub fn queued_entries(&self) -> u64 {
        let state = self.state.lock();
        state.recorded_load.entries - state.reached_load.entries
    }

    /// `Ok` if a point is known to be reached, even by work that failed, and an error if it never will be.
    #[inline]
    pub fn outcome(&self, seq: u64) -> Option<Result<(), Fault>> {
        if self.driver.process.has_forked() {
            return Some(Err(forked()));
        }
        if seq > self.reached() {
            return self.driver.lost().cloned().map(Err);
        }
        Some(Ok(()))
    }

    /// The backend's event for a point, until it is retired.
    #[inline]
    pub fn pending_event(&self, seq: u64) -> Option<Arc<PooledEvent>> {
        let state = self.state.lock();
        state.pending.get(self.position(seq)?).map(|mark| Arc::clone(&mark.event))
    }

    /// Where a point stands in `pending`. The caller holds the lock.
    #[inline]
    fn position(&self, seq: u64) -> Option<usize> {
        seq.checked_sub(self.reached() + 1).map(|position| position as usize)
    }

    /// Asks whether `seq` has been reached, and gives its [`outcome`](Self::outcome).
    #[inline]
    pub fn poll(&self, seq: u64) -> Option<Result<(), Fault>> {
        if seq <= self.reached() { self.outcome(seq) } else { self.query(seq, Ask::Wanted) }
    }

    /// Like [`poll`](Self::poll), but if `seq` has not been reached it retires the earlier points that have.
    #[inline]
    pub fn catch_up(&self, seq: u64) -> Option<Result<(), Fault>> {
        let has_earlier = || !self.driver.reports_failed_work && seq > self.reached() + 1;
        self.poll(seq).or_else(|| has_earlier().then(|| self.query(seq, Ask::OldestFirst))?)
    }

    /// Sleeps in the backend until `seq` has an outcome.
    pub fn wait(&self, seq: u64) -> Result<(), Fault> {
        self.synchronize(seq, Ask::Wanted)
    }

    fn query(&self, seq: u64, ask: Ask) -> Option<Result<(), Fault>> {
        // SAFETY: a pending event has been recorded, and the reference keeps it from being reused.
        self.advance(seq, ask, |event| unsafe { self.driver.backend().query(event.raw) })
    }

    fn synchronize(&self, seq: u64, ask: Ask) -> Result<(), Fault> {
        loop {
            let sleep = |event: &PooledEvent| {
                // SAFETY: as in `query`.
                unsafe { self.driver.backend().synchronize(event.raw) }.map(|()| true)
            };
            if let Some(outcome) = self.advance(seq, ask, sleep) {
                return outcome;
            }
        }
    }

    #[inline]
    fn advance(
        &self,
        seq: u64,
        ask: Ask,
        is_reached: impl Fn(&PooledEvent) -> Result<bool, Fault>,
    ) -> Option<Result<(), Fault>> {
        // Skipping a point would skip its fault.
        let skips = ask == Ask::Wanted && !self.driver.reports_failed_work;
        loop {
            // Read before the outcome, so that it is never past `seq`.
            let asked = if skips { seq } else { self.reached() + 1 };
            if let Some(outcome) = self.outcome(seq) {
                return Some(outcome);
            }
            let Some(event) = self.pending_event(asked) else { continue };
            let answer = is_reached(&event);
            drop(event);
            match answer {
                Ok(false) => return None,
                Err(fault) if fault.is_fatal() => _ = self.driver.observe(fault),
                // It was lost while we asked, and the answer may only mean that it gave up.
                _ if self.driver.lost().is_some() => {}
                answer => {
                    self.retire(asked, answer.err());
                    if asked == seq {
                        return Some(Ok(()));
                    }
                }
            }
        }
    }

    /// Retires the points up to `seq`, whose own work ended with `fault`.
    fn retire(&self, seq: u64, fault: Option<Fault>) {
        let mut guard = self.state.lock();
        let (state, Some(last)) = (&mut *guard, self.position(seq)) else { return };
        if let Some(fault) = fault {
            match &state.pending[last].slot {
                Some(slot) => _ = slot.set(fault),
                None => _ = state.faults.insert(seq, fault),
            }
            self.mark_failed();
        }
        // What must not be done under the lock: waking, and giving an event back.
        let mut unfinished = Vec::new();
        for _ in 0..=last {
            let Some(mark) = state.pending.pop_front() else { break };
            state.reached_load = mark.load;
            if mark.slot.as_ref().is_some_and(|slot| slot.get().is_some()) {
                self.mark_failed();
            }
            // An event is cloned only under this lock, so one that nobody is asking about stays so.
            let is_spare = mark.wakers.is_empty()
                && state.spare_events.len() < MOST_SPARE_EVENTS
                && Arc::strong_count(&mark.event) == 1;
            if is_spare { state.spare_events.push(mark.event) } else { unfinished.push(mark) }
        }
        // Orders the reuse of a spare event after the last question about it.
        std::sync::atomic::fence(Ordering::Acquire);
        self.reached.store(seq, Ordering::Release);
        drop(guard);
        for Mark { event, wakers, .. } in unfinished {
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
            // Somebody may come to watch an earlier point meanwhile.
            _ = self.synchronize(seq, Ask::OldestFirst);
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

#[cold]
fn forked() -> Fault {
    Fault::new(FaultKind::Lost, "it belongs to the parent of this forked process")
}
