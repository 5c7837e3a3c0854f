//! A transfer that does not finish inline: what it waits for, what it has borrowed, and what it has issued.
//!
//! It parks holding no stream and no staging. Behind unfinished work it goes ahead only if it can have all that it
//! needs at once, so it never keeps a resource while a producer makes it wait for another.

use std::collections::VecDeque;
use std::sync::Arc;

use bufferry_backend::runtime::yield_now;
use bufferry_backend::{Address, Event, Frontier, Op, Stream, SubmitError};
use bufferry_shape::Shape;
use smallvec::SmallVec;

use super::ring::Slot;
use super::streams::Borrowed;
use super::{Batch, Channel, Cpu, Streams};
use crate::buffer::Blocks;
use crate::core::Core;
use crate::lifecycle::Seat;
use crate::observe::Trace;
use crate::order::{Blame, Gate, Issued, Label, Pace};
use crate::plan::{Direction, LeafCopy, Plan};
use crate::{Error, Result, Route};

#[derive(Debug)]
pub(crate) struct Flight {
    pub core: Arc<Core>,
    pub label: Label,
    /// The shape against which errors name leaves.
    pub tree: Shape,
    pub gate: Gate,
    pub pace: Pace,
    pub trace: Trace,
    /// The buffer memory that it reads or writes.
    pub memory: Blocks,
    /// Its submissions, which are all on one stream or have been waited for.
    pub issued: SmallVec<[Issued; 1]>,
    seat: Seat,
    /// `None` until it is admitted, and if it works in place.
    stream: Option<Borrowed>,
    reserved: VecDeque<Slot>,
}

impl Flight {
    pub fn new(
        core: &Arc<Core>,
        label: Label,
        tree: &Shape,
        gate: Gate,
        trace: Trace,
    ) -> Result<Self> {
        Ok(Self {
            seat: core.lifecycle.enter(label, tree, &gate)?,
            core: Arc::clone(core),
            label,
            tree: tree.clone(),
            gate,
            pace: Pace::Caller,
            trace,
            memory: Blocks::new(),
            issued: SmallVec::new(),
            stream: None,
            reserved: VecDeque::new(),
        })
    }

    /// Parks until all that it must follow is on a stream.
    pub async fn wait_for_records(&mut self) -> Result<()> {
        self.core.lifecycle.park(self.seat, self.gate.recorded()).await
    }

    /// Parks until all that it must follow has stopped.
    pub async fn wait_for_gate(&mut self) -> Result<()> {
        self.core.lifecycle.park(self.seat, self.gate.reached(self.pace)).await?
    }

    /// Takes a stream, or decides to work in place, if that needs no waiting. The gate must be recorded.
    pub fn try_admit(
        &mut self,
        direction: Direction,
        plan: &Plan,
        batches: &[Batch],
    ) -> Result<bool> {
        self.gate.check_producers()?;
        let channel = self.core.channel(direction);
        let is_open = self.gate.after.refresh();
        self.stream = None;
        if is_open && channel.works_in_place(plan) {
            return Ok(true);
        }
        if !is_open && (plan.has_host_leaves || !plan.has_device_leaves) {
            return Ok(false);
        }
        let Some(stream) = channel.streams.borrow(&self.gate.after)? else { return Ok(false) };
        if !self.can_follow_gate(&stream) {
            return Ok(false);
        }
        if !is_open && channel.streams.is_stalled(&stream) {
            let Some(slots) = reserve(channel, batches)? else { return Ok(false) };
            self.reserved = slots;
        }
        self.stream = Some(stream);
        Ok(true)
    }

    /// [`try_admit`](Self::try_admit), parking for as long as that says no.
    pub async fn admit(
        &mut self,
        direction: Direction,
        plan: &Plan,
        batches: &[Batch],
    ) -> Result<()> {
        while !self.try_admit(direction, plan, batches)? {
            self.wait_to_retry().await?;
        }
        Ok(())
    }

    /// Takes a stream for copies that need no staging, parking until one can be had.
    pub async fn admit_on(&mut self, streams: &Streams) -> Result<()> {
        loop {
            self.gate.check_producers()?;
            self.gate.after.refresh();
            self.stream =
                streams.borrow(&self.gate.after)?.filter(|stream| self.can_follow_gate(stream));
            if self.stream.is_some() {
                return Ok(());
            }
            self.wait_to_retry().await?;
        }
    }

    async fn wait_to_retry(&mut self) -> Result<()> {
        if !self.gate.after.is_reached() {
            return self.wait_for_gate().await;
        }
        // With the gate open a pool says no only while another thread is creating its last stream.
        std::thread::yield_now();
        yield_now().await;
        Ok(())
    }

    fn can_follow_gate(&self, stream: &Stream) -> bool {
        self.gate.after.iter().all(|event| event.is_reached() || stream.can_wait_for(event))
    }

    pub fn works_in_place(&self) -> bool {
        self.stream.is_none()
    }

    pub fn has_reserved_slots(&self) -> bool {
        !self.reserved.is_empty()
    }

    pub fn cpu(&self, direction: Direction, total_bytes: usize) -> Cpu<'_> {
        Cpu::new(direction, &self.core.workers, &self.tree, total_bytes)
    }

    /// Runs those of `copies` that go by no stream.
    ///
    /// # Safety
    /// The flight has been admitted for them, and their host side is alive and free of conflicting use.
    pub unsafe fn run_unstreamed(
        &mut self,
        direction: Direction,
        copies: &[LeafCopy],
        total: usize,
    ) -> Result<()> {
        let streamed = |copy: &LeafCopy| self.stream.is_some() && !copy.is_host_leaf();
        for run in copies.split(streamed).filter(|run| !run.is_empty()) {
            let bytes = run.iter().map(|copy| copy.len).sum();
            let converts = run.iter().any(|copy| copy.conversion.is_some());
            let _sample = self.core.channel(direction).cost.sample(run, bytes, converts);
            // SAFETY: such copies are admitted only with the gate open, and `memory` keeps the buffer's side.
            unsafe {
                Cpu::new(direction, &self.core.workers, &self.tree, total).in_place(run, bytes)
            }?;
            self.trace.count(&self.core, Route::InPlace, bytes, run.len());
        }
        Ok(())
    }

    /// The slot for the next batch, if there is one without waiting.
    pub fn try_take_slot(&mut self, direction: Direction, len: usize) -> Result<Option<Slot>> {
        match self.reserved.pop_front() {
            Some(slot) => Ok(Some(slot)),
            None => Ok(self.core.channel(direction).ring.try_take(len, false)?),
        }
    }

    /// The slot for the next batch. The flight must hold no slot that only it can free.
    pub async fn take_slot(&mut self, direction: Direction, len: usize) -> Result<Slot> {
        match self.reserved.pop_front() {
            Some(slot) => Ok(slot),
            None => Ok(self.core.channel(direction).ring.take(len).await?),
        }
    }

    /// Submits a batch. Its slot is not reused before the copies have stopped.
    ///
    /// # Safety
    /// The flight has been admitted for the batch. Pinned memory that it uses directly stays alive and free of
    /// conflicting use until [`last`](Self::last) is reached.
    pub unsafe fn submit_batch(
        &mut self,
        direction: Direction,
        batch: &Batch,
        slot: Option<&mut Slot>,
    ) -> Result<()> {
        let address = slot.as_ref().map_or(Address::default(), |slot| slot.address());
        let ops: SmallVec<[Op; 4]> =
            batch.runs.iter().map(|run| run.op(direction, address)).collect();
        // SAFETY: the slot is noted below, and the caller vouches for pinned memory.
        let submitted = unsafe { self.submit(&ops, |position| batch.runs[position].leaf) };
        if let Some((slot, last)) = slot.zip(self.last()) {
            slot.note_use(last);
        }
        submitted?;
        batch.runs.iter().for_each(|run| self.trace.count(&self.core, run.route, run.len, 1));
        Ok(())
    }

    /// Submits operations behind the gate, unless an earlier submission is known to have failed.
    ///
    /// # Safety
    /// The flight has been admitted to a stream. Each range is in `memory`, and ordered by the gate, or else stays
    /// valid and free of conflicting use until [`last`](Self::last) is reached.
    pub unsafe fn submit(&mut self, ops: &[Op], leaf_of: impl Fn(usize) -> usize) -> Result<()> {
        let stream = self.stream.as_ref().ok_or(Error::Abandoned)?;
        if stream.has_failed() {
            for issued in &self.issued {
                issued
                    .event
                    .known_status()
                    .unwrap_or(Ok(()))
                    .map_err(|fault| issued.error(fault))?;
            }
        }
        let is_behind_gate = self.last().is_some_and(|last| last.stream_id() == stream.id());
        let after = if is_behind_gate { &Frontier::default() } else { &self.gate.after };
        // SAFETY: the caller's promise; `land` notes the use of `memory`.
        let (event, outcome) = match unsafe { stream.submit(after, ops) } {
            Ok(event) => (Some(event), Ok(())),
            Err(SubmitError { cause, position, enqueued, .. }) => (
                enqueued,
                Err(Error::copy(&self.tree, leaf_of(position.min(ops.len() - 1)), cause)),
            ),
        };
        let blame = Blame::Copy { tree: self.tree.clone(), leaf: leaf_of(0) };
        self.issued.extend(event.map(|event| Issued { event, blame }));
        outcome
    }

    /// Follows all that it has issued.
    pub fn last(&self) -> Option<&Event> {
        self.issued.last().map(|issued| &issued.event)
    }

    /// Follows all that it has issued, and all recorded work that it was to follow.
    pub fn points(&self) -> Frontier {
        match self.last() {
            Some(last) => last.clone().into(),
            None => self.gate.after.clone(),
        }
    }

    /// What later work must follow in this flight's stead, if it ends early.
    pub fn trailing_gate(&self) -> Gate {
        let mut gate = self.gate.clone();
        self.last().into_iter().for_each(|last| gate.after.insert(last));
        gate
    }

    /// Gives back all that it has borrowed. Call it before telling anyone, who may want those resources at once.
    pub fn land(&mut self) {
        let last = self.issued.last().map(|issued| &issued.event);
        for block in self.memory.drain(..) {
            last.into_iter().for_each(|last| block.note_use(last));
        }
        self.reserved.clear();
        self.stream = None;
        self.trace.finish(&self.core, last);
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        self.land();
        self.core.lifecycle.leave(self.seat);
    }
}

/// A slot for every batch, from the part of the ring that stalled copies may hold, or none at all.
fn reserve(channel: &Channel, batches: &[Batch]) -> Result<Option<VecDeque<Slot>>> {
    let lengths = batches.iter().map(|batch| batch.staged).filter(|len| *len > 0);
    if lengths.clone().sum::<usize>() > channel.ring.half() * channel.ring.chunk_bytes() {
        return Ok(None);
    }
    lengths.map(|len| Ok(channel.ring.try_take(len, true)?)).collect()
}
