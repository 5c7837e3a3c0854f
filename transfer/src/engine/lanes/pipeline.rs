//! The batches of one leg, as its lanes share them.
//!
//! A lane holds a batch only while it is *busy*: filling and issuing it, or draining it. It never waits for the
//! device, the ring or another lane meanwhile. So a lane can leave at any wait, and stopping takes one chunk's time
//! at most. The host side is touched only by a busy lane, and no lane becomes busy after [`Pipeline::stop`].

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bufferry_backend::runtime::atomic::{AtomicU64, Ordering};
use bufferry_backend::runtime::{Condvar, Mutex, MutexGuard, Wakers, poll_for};
use bufferry_backend::{Address, Block, BusUser, Event, Frontier, Stream};
use bufferry_shape::Shape;

use crate::engine::cpu::Cpu;
use crate::engine::job::{Job, submit};
use crate::engine::leg::Leg;
use crate::engine::ring::{Ring, Slot};
use crate::engine::streams::Streams;
use crate::engine::{Channel, Engine};
use crate::order::CancelToken;
use crate::plan::{Batch, Batches, Direction, Plan};
use crate::{Error, Result};

/// How long a lane polls for another to finish its chunk, before it sleeps.
const POLL_TIME: Duration = Duration::from_micros(100);

pub(super) struct Pipeline {
    engine: Arc<Engine>,
    direction: Direction,
    tree: Shape,
    plan: Plan,
    pub batches: Batches,
    scratch: Address,
    stream: Stream,
    after: Frontier,
    cancel: CancelToken,
    most_load: Load,
    /// It gives way to transfers of a higher priority, and those of a lower one give way to it.
    takes_turns: bool,
    /// How often a lane has stopped being busy. It changes only under the lock.
    changes: AtomicU64,
    state: Mutex<State>,
    /// A lane has stopped being busy, after a stop.
    settled: Condvar,
}

#[derive(Default)]
struct State {
    /// The first batch that no lane has taken yet.
    next: usize,
    /// Batches that were put back for want of a slot.
    returned: Vec<usize>,
    reserved: VecDeque<Slot>,
    /// Issued batches that still count as load, oldest first.
    flights: VecDeque<Flight>,
    /// That of the flights, and of the batches that busy lanes hold.
    load: Load,
    /// What became of each batch's submission, until the job takes it.
    submissions: Vec<Option<Submission>>,
    has_submitted: bool,
    /// A batch has been seen to arrive.
    has_landed: bool,
    /// The batches whose host side is done with: issued for an upload, drained for a download.
    finished: usize,
    busy: usize,
    /// The busy lanes that have no batch to issue.
    draining: usize,
    /// A lane has found nothing to do but to wait for the busy ones.
    has_idle_lane: bool,
    failure: Option<Error>,
    is_stopped: bool,
    user: Option<BusUser>,
    wakers: Wakers,
}

struct Flight {
    batch: usize,
    event: Event,
    /// A download keeps its slot until it is drained.
    slot: Option<Slot>,
}

pub(super) struct Submission {
    /// Follows whatever was enqueued.
    pub event: Option<Event>,
    pub is_whole: bool,
}

/// Bytes in flight.
#[derive(Clone, Copy, Default, PartialEq)]
struct Load {
    staged: usize,
    direct: usize,
}

impl Load {
    fn of(batch: &Batch, ring: &Ring) -> Self {
        Self { staged: ring.room_for(batch.staged), direct: batch.direct }
    }

    fn plus(self, other: Self) -> Self {
        Self { staged: self.staged + other.staged, direct: self.direct + other.direct }
    }

    fn minus(self, other: Self) -> Self {
        Self { staged: self.staged - other.staged, direct: self.direct - other.direct }
    }
}

/// What a lane has done, or must wait for.
pub(super) enum Step {
    /// It has dealt with a batch, and copied nothing.
    Issued,
    /// It has filled and issued a batch, or drained one.
    Copied,
    /// A batch is ready to drain, but the lane may not drain yet.
    Arrived,
    WaitFor(Event),
    WaitForSlot(usize),
    /// Other lanes hold all that is in flight.
    WaitForLanes,
    /// Nothing is left to take, although other lanes may still be busy.
    Exhausted,
    /// All is done, or no more will be.
    Ended(Result<()>),
}

/// A lane's hold on a batch. Dropping it without [`end`](Self::end) is a panic, which fails the leg.
struct Busy<'a> {
    pipeline: &'a Pipeline,
    position: usize,
}

impl Busy<'_> {
    fn end(self, result: Result<()>, change: impl FnOnce(&mut State)) {
        let pipeline = ManuallyDrop::new(self).pipeline;
        let mut state = pipeline.state.lock();
        change(&mut state);
        pipeline.end_busy(state, result);
    }

    /// Gives up a batch for which there is no slot.
    ///
    /// Other lanes hear of it only if it leaves one waiting for nothing. Otherwise two lanes that both lack a slot
    /// would keep waking each other.
    fn put_back(self) {
        let Self { pipeline, position } = *ManuallyDrop::new(self);
        let mut state = pipeline.state.lock();
        state.load = state.load.minus(pipeline.load_of(position));
        state.returned.push(position);
        if state.is_stopped || std::mem::take(&mut state.has_idle_lane) {
            return pipeline.end_busy(state, Ok(()));
        }
        state.busy -= 1;
    }
}

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        self.pipeline.end_busy(self.pipeline.state.lock(), Err(Error::Abandoned));
    }
}

impl Pipeline {
    /// Takes over the plan, the batches and the slots of a leg that has acquired `stream`.
    ///
    /// # Safety
    /// The caller [stops](Self::stop) it before the leg goes, and gives all its submissions to the job.
    pub unsafe fn new(leg: &mut Leg, stream: Stream, job: &Job) -> Self {
        let (engine, direction) = (Arc::clone(&leg.engine), leg.direction);
        let (is_upload, channel) = (direction == Direction::ToDevice, engine.channel(direction));
        let has_all_slots = !leg.reserved.is_empty();
        let is_pooled = matches!(channel.streams, Streams::Pooled(..));
        // It leaves half of the ring to others, so that a stream that is held up stops nobody. But an upload that
        // fits with a chunk to spare is not made to wait for the device, nor is one that shares its stream with all.
        let whole = leg
            .batches
            .iter()
            .map(|batch| Load::of(batch, &channel.ring))
            .fold(Load::default(), Load::plus);
        let fits = is_upload && (!is_pooled || whole.staged <= channel.ring.all_but_a_chunk());
        let staged = if fits || has_all_slots { usize::MAX } else { channel.ring.half_bytes() };
        let takes_turns = is_pooled && leg.batches.len() > 1 && !has_all_slots;
        let state = State {
            reserved: std::mem::take(&mut leg.reserved),
            submissions: leg.batches.iter().map(|_| None).collect(),
            ..State::default()
        };
        Self {
            most_load: Load { staged, direct: engine.sizes.direct_in_flight() },
            takes_turns,
            engine,
            direction,
            tree: leg.tree.clone(),
            plan: std::mem::take(&mut leg.plan),
            batches: std::mem::take(&mut leg.batches),
            scratch: leg.scratch.as_ref().map_or(Address::default(), Block::address),
            stream,
            after: job.dependencies.points.clone(),
            cancel: job.cancel.clone(),
            changes: 0.into(),
            state: Mutex::new(state),
            settled: Condvar::default(),
        }
    }

    pub fn channel(&self) -> &Channel {
        self.engine.channel(self.direction)
    }

    /// Issues the next batch if there is room for it, and otherwise drains the oldest if that has arrived.
    /// `spare` is a slot that the lane has waited for.
    pub fn step(&self, spare: Option<Slot>, may_drain: bool) -> Step {
        let (mut state, mut lacks_slot) = (self.state.lock(), None);
        if let Some(end) = self.ending(&mut state) {
            return Step::Ended(end);
        }
        if let Some(busy) = self.take_next(&mut state) {
            let (reserved, is_behind) =
                (self.reserved_slot(&mut state, &busy), state.has_submitted);
            drop(state);
            match self.issue(busy, reserved.or(spare), is_behind) {
                Step::WaitForSlot(len) => lacks_slot = Some(len),
                step => return step,
            }
            state = self.state.lock();
            if let Some(end) = self.ending(&mut state) {
                return Step::Ended(end);
            }
        }
        let has_more = state.next < self.batches.len() || !state.returned.is_empty();
        let oldest = match self.direction {
            Direction::ToDevice => {
                state.flights.front().filter(|_| has_more && lacks_slot.is_none())
            }
            // Waiting for the ring could mean waiting for our own slots.
            Direction::FromDevice => state.flights.front(),
        };
        match oldest {
            Some(flight)
                if self.direction == Direction::FromDevice && flight.event.is_reached() =>
            {
                if may_drain {
                    self.drain_oldest(state)
                } else {
                    Step::Arrived
                }
            }
            Some(flight) => Step::WaitFor(flight.event.clone()),
            None => lacks_slot.filter(|_| has_more).map_or_else(
                || {
                    state.has_idle_lane = true;
                    if has_more { Step::WaitForLanes } else { Step::Exhausted }
                },
                Step::WaitForSlot,
            ),
        }
    }

    /// The leg's outcome, if no lane is to become busy again.
    fn ending(&self, state: &mut State) -> Option<Result<()>> {
        if state.finished == self.batches.len() && state.failure.is_none() {
            return Some(Ok(()));
        }
        if state.failure.is_none() && self.stream.has_failed() {
            state.failure = state.flights.iter().find_map(|flight| self.check(flight).err());
        }
        let is_cancelled = state.is_stopped || self.cancel.is_cancelled();
        state.failure.clone().or_else(|| is_cancelled.then_some(Error::Cancelled)).map(Err)
    }

    /// Fails if the host has seen the batch fail.
    fn check(&self, flight: &Flight) -> Result<()> {
        let blame = |fault| Error::copy(&self.tree, self.batches[flight.batch].runs[0].leaf, fault);
        flight.event.known_status().unwrap_or(Ok(())).map_err(blame)
    }

    fn load_of(&self, position: usize) -> Load {
        Load::of(&self.batches[position], &self.channel().ring)
    }

    fn take_next(&self, state: &mut State) -> Option<Busy<'_>> {
        while self.direction == Direction::ToDevice
            && let Some(flight) = state.flights.front().filter(|flight| flight.event.is_reached())
        {
            state.load = state.load.minus(self.load_of(flight.batch));
            state.flights.pop_front();
            state.has_landed = true;
        }
        // A download's batch takes no work before it is issued, so two lanes would only queue for the stream.
        if self.direction == Direction::FromDevice && state.busy > state.draining {
            return None;
        }
        let position = state.returned.last().copied().unwrap_or(state.next);
        self.batches.get(position)?;
        // While it is behind a producer it is not on the bus, so it neither outranks others nor gives way to them.
        if self.takes_turns && state.user.is_none() && (state.has_landed || self.after.is_reached())
        {
            let (engine, is_upload) = (&self.engine, self.direction == Direction::ToDevice);
            state.user = Some(BusUser::new(&engine.device, is_upload, engine.options.priority));
        }
        let load = state.load.plus(self.load_of(position));
        let fits = load.staged <= self.most_load.staged
            && load.direct <= self.most_load.direct
            && !state.user.as_ref().is_some_and(BusUser::is_outranked);
        // One batch may always be in flight, so that no transfer starves.
        if !fits && state.load != Load::default() {
            return None;
        }
        if state.returned.pop().is_none() {
            state.next += 1;
        }
        (state.load, state.busy) = (load, state.busy + 1);
        Some(Busy { pipeline: self, position })
    }

    /// Slots were reserved in the order of their batches, and then none is ever put back.
    fn reserved_slot(&self, state: &mut State, busy: &Busy<'_>) -> Option<Slot> {
        (self.batches[busy.position].staged > 0).then(|| state.reserved.pop_front())?
    }

    fn issue(&self, busy: Busy<'_>, slot: Option<Slot>, is_behind: bool) -> Step {
        let (position, batch) = (busy.position, &self.batches[busy.position]);
        let fills = self.direction == Direction::ToDevice && batch.staged > 0;
        let mut slot = slot.filter(|slot| batch.staged > 0 && slot.holds(batch.staged));
        if batch.staged > 0 && slot.is_none() {
            match self.channel().ring.try_take(batch.staged, false) {
                Ok(Some(taken)) => slot = Some(taken),
                Ok(None) => {
                    busy.put_back();
                    return Step::WaitForSlot(batch.staged);
                }
                Err(refusal) => {
                    busy.end(Err(refusal.into()), |_| ());
                    return Step::Issued;
                }
            }
        }
        let address = slot.as_ref().map_or(Address::default(), Slot::address);
        // SAFETY: the slot is ours, and we are busy with the batch.
        if fills && let Err(error) = unsafe { self.through_slot(batch, address) } {
            busy.end(Err(error), |_| ());
            return Step::Copied;
        }

        let after = if is_behind { &Frontier::default() } else { &self.after };
        let commands = batch.commands(self.direction, &self.plan.segments, address, self.scratch);
        // SAFETY: the stream can follow the job's dependencies. The slot is noted below, and the job keeps the rest
        // until the submissions that it is given have stopped. Each uses the scratch memory alone, and they run in turn.
        let (event, result) =
            unsafe { submit(&self.stream, after, &commands, &self.tree, |at| batch.blame(at)) };
        slot.iter_mut().zip(&event).for_each(|(slot, event)| slot.note_use(event));
        let (is_whole, slot) = (result.is_ok(), slot.filter(|_| !fills));
        busy.end(result, |state| {
            state.has_submitted |= event.is_some();
            state.finished += usize::from(self.direction == Direction::ToDevice);
            state.submissions[position] = Some(Submission { event: event.clone(), is_whole });
            state.flights.extend(event.map(|event| Flight { batch: position, event, slot }));
        });
        if fills { Step::Copied } else { Step::Issued }
    }

    fn drain_oldest(&self, mut state: MutexGuard<'_, State>) -> Step {
        let Some(flight) = state.flights.pop_front() else { return Step::WaitForLanes };
        (state.busy, state.draining, state.has_landed) = (state.busy + 1, state.draining + 1, true);
        drop(state);
        let load = self.load_of(flight.batch);
        let (busy, batch) =
            (Busy { pipeline: self, position: flight.batch }, &self.batches[flight.batch]);
        let result = self.check(&flight).and_then(|()| match &flight.slot {
            // SAFETY: the slot is ours and its copy is over, and we are busy with the batch.
            Some(slot) => unsafe { self.through_slot(batch, slot.address()) },
            None => Ok(()),
        });
        drop(flight);
        busy.end(result, |state| {
            state.load = state.load.minus(load);
            (state.finished, state.draining) = (state.finished + 1, state.draining - 1);
        });
        Step::Copied
    }

    /// # Safety
    /// The slot is the caller's, and the caller is busy with the batch.
    unsafe fn through_slot(&self, batch: &Batch, slot: Address) -> Result<()> {
        let _sample = self.channel().cost.sample_batch(&self.plan, batch, self.batches.len());
        let cpu = Cpu::alone(self.direction, &self.tree, self.engine.is_cold(self.plan.bytes));
        // SAFETY: a leg's host side is valid until the stop, which waits for busy lanes. No two batches share a byte.
        unsafe { cpu.through_slot(batch, &self.plan.segments, slot) }
    }

    fn end_busy(&self, mut state: MutexGuard<'_, State>, result: Result<()>) {
        if state.failure.is_none() {
            state.failure = result.err();
        }
        state.busy -= 1;
        let is_awaited = state.is_stopped;
        self.announce(state);
        if is_awaited {
            self.settled.notify_all();
        }
    }

    fn announce(&self, mut state: MutexGuard<'_, State>) {
        self.changes.store(self.changes() + 1, Ordering::Release);
        let wakers = state.wakers.take();
        drop(state);
        wakers.wake();
    }

    /// Read this before a step, to wait for what changes after it.
    pub fn changes(&self) -> u64 {
        self.changes.load(Ordering::Acquire)
    }

    /// Whether there is a change in about the time that a lane takes for a chunk.
    pub fn changes_soon(&self, seen: u64) -> bool {
        poll_for(POLL_TIME, || (self.changes() != seen).then_some(())).is_some()
    }

    pub fn poll_change(&self, seen: u64, cx: &mut Context<'_>) -> Poll<()> {
        let mut state = self.state.lock();
        if self.changes() != seen {
            return Poll::Ready(());
        }
        state.wakers.register(cx.waker());
        Poll::Pending
    }

    /// Takes a batch's submission, if that has been made.
    pub fn take_submission(&self, position: usize) -> Option<Submission> {
        self.state.lock().submissions.get_mut(position)?.take()
    }

    /// Whether there is a batch that no lane has begun to fill or to drain.
    pub fn has_work(&self) -> bool {
        let state = self.state.lock();
        state.finished + state.busy < self.batches.len()
    }

    /// Lets no lane become busy, waits for those that are, and gives the slots back.
    pub fn stop(&self) {
        let mut state = self.state.lock();
        state.is_stopped = true;
        let mut state = self.settled.wait_until(state, None, |state| state.busy == 0);
        let held = (
            std::mem::take(&mut state.flights),
            std::mem::take(&mut state.reserved),
            state.user.take(),
        );
        self.announce(state);
        drop(held);
    }
}
