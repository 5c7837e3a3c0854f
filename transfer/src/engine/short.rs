//! The short way, for a transfer that fits one slot. It has no job, and a small one is one submission and one event.
//!
//! It is taken only if a stream and a slot are to be had at once, so there is nothing to park or to cancel before
//! the copy is on its stream. A shutdown finds such transfers through their slots.

use std::sync::Arc;
use std::time::Instant;

use bufferry_backend::{Address, Event, Frontier, Stream};
use smallvec::SmallVec;

use super::Engine;
use super::cpu::Cpu;
use super::job::submit;
use super::ring::Slot;
use super::start::{Buffers, Handle, Request, Task};
use super::streams::Borrowed;
use super::trace::Trace;
use super::unclaimed::Drain;
use crate::buffer::{BufferView, BufferViewMut};
use crate::order::{Completion, DefinitionEvent, Dependencies, Label, Promise, Transfer, Work};
use crate::plan::{Batch, Batches, Direction, Plan, Segment};
use crate::{Error, Result};

/// The event that follows whatever was enqueued, and whether that was all of it.
type Submitted = (Option<Event>, Result<()>);

impl Engine {
    /// Runs a transfer the short way. After `None`, or an error before the copy is issued, nothing has changed.
    #[inline(never)]
    pub(super) fn try_short<H: Handle>(
        self: &Arc<Self>,
        request: &mut Request<'_, '_>,
        dependencies: &Dependencies,
        trace: &Trace,
        deadline: Option<Instant>,
    ) -> Result<Option<H>> {
        let Request { buffers, hold, task: Task::Host(direction, plan) } = request else {
            return Ok(None);
        };
        let (direction, channel) = (*direction, self.channel(*direction));
        let is_small = plan.bytes <= self.sizes.shortest_chunk;
        if !(is_small || hold.is_none() && self.may_go_in_chunks(plan))
            || channel.host_addressable
            || plan.has_host_leaves
            || plan.dynamic.is_some()
            || hold.is_some() && !channel.cost.is_cheap(plan)
            || !dependencies.is_recorded()
            || dependencies.check_producers().is_err()
        {
            return Ok(None);
        }
        let may_be_pinned = hold.as_mut().is_some_and(|hold| hold.pinned().is_some());
        let mut batch = match plan.segments.as_slice() {
            [segment] if !may_be_pinned && segment.scatter().is_none() && segment.moved() > 0 => {
                Batch::of(segment, self.packing.small_leaf)
            }
            segments => match self.one_staged_batch(direction, segments, may_be_pinned) {
                Some(batch) => batch,
                None => return Ok(None),
            },
        };

        let is_open = dependencies.points.refresh();
        let Some(stream) = channel.streams.try_borrow(&dependencies.points)? else {
            return Ok(None);
        };
        let may_go_unclaimed = direction == Direction::FromDevice && hold.is_some();
        let is_stalled = may_go_unclaimed || !is_open && channel.streams.is_stalled(&stream);
        let Some(mut slot) = channel.ring.try_take(batch.staged, is_stalled)? else {
            return Ok(None);
        };
        if !is_open && !channel.may_queue(&stream, batch.entries) {
            return Ok(None);
        }
        // Again, now that a shutdown would wait for the slot.
        self.running.check_open()?;

        let _entered = trace.enter();
        let short =
            Short { engine: self, direction, plan, batch: &batch, is_small, dependencies, trace };
        match buffers {
            Buffers::To(to) => {
                let upload = short.upload(to, stream, slot)?;
                if let Some(mut hold) = hold.take() {
                    hold.accept(&self.device);
                    hold.release(Ok(()))?;
                }
                Ok(Some(H::running(|| {
                    Transfer::new(DefinitionEvent::new(&self.device, [upload].into()))
                })))
            }
            Buffers::From(from) | Buffers::Both(from, _) => {
                let Some((event, submitted)) =
                    short.download(from, stream, &slot, hold.is_none())?
                else {
                    return Ok(Some(H::finished(&self.device)));
                };
                let Some(event) = event else { return submitted.map(|()| None) };
                slot.note_use(&event);
                hold.iter_mut().for_each(|hold| hold.accept(&self.device));
                let (plan, batch, hold) = (plan.take(), std::mem::take(&mut batch), hold.take());
                trace.keep_until(self, Some(&event));
                let drain = Drain { plan, batch, slot, hold };
                // SAFETY: the request vouches for the host side, and the copy is noted on the slot.
                let done = unsafe {
                    self.leave_to_handle(drain, from, event, submitted, dependencies, deadline)
                }?;
                Ok(Some(H::running(|| Transfer::new(done))))
            }
        }
    }

    /// Whether it is one plain array that a single lane would copy, and the last chunk's event can answer for all.
    #[inline]
    fn may_go_in_chunks(&self, plan: &Plan) -> bool {
        self.sizes.fits_one_slot(plan.bytes)
            && plan.segments.len() == 1
            && !plan.converts
            && !self.device.reports_failed_work()
    }

    /// Memory that a DMA engine is given needs a job, to release it afterwards.
    #[inline(never)]
    fn one_staged_batch(
        &self,
        direction: Direction,
        segments: &[Segment],
        may_be_pinned: bool,
    ) -> Option<Batch> {
        let (mut batches, mut pinned) = (Batches::new(), Vec::new());
        let mut batcher = self.batcher(
            direction,
            self.sizes.shortest_chunk,
            may_be_pinned.then_some(&mut pinned),
        );
        batcher.cut(segments, 0..segments.len(), &mut batches);
        let is_short = |it: &Batch| it.direct == 0 && it.staged > 0 && !it.has_many_runs();
        batches.pop().filter(|batch| batches.is_empty() && is_short(batch))
    }
}

/// The one batch of a request whose dependencies are recorded.
struct Short<'a> {
    engine: &'a Engine,
    direction: Direction,
    plan: &'a Plan,
    batch: &'a Batch,
    /// Otherwise it goes in chunks, so that the CPU's copying overlaps with the bus.
    is_small: bool,
    dependencies: &'a Dependencies,
    trace: &'a Trace,
}

impl Short<'_> {
    /// Fills the slot and issues the copy, which becomes the leaves' definition.
    #[inline(always)]
    fn upload(
        &self,
        to: &mut BufferViewMut<'_>,
        stream: Borrowed,
        slot: Slot,
    ) -> Result<Completion> {
        let view = to.as_view();
        let (event, submitted) = if self.is_small {
            // SAFETY: the slot is new, and a request's host side is valid.
            unsafe { self.through_slot(self.batch, &view, &slot) }?;
            self.submit(self.batch, &view, &stream, &slot)
        } else {
            self.upload_chunks(&view, &stream, &slot)
        };
        drop(stream);
        slot.give_back_after(event.as_ref());
        event.iter().for_each(|event| view.note_use(event));
        self.trace.keep_until(self.engine, event.as_ref());
        Ok(match (&event, &submitted) {
            (Some(copy), Ok(())) => to.define_by_upload(copy, self.batch.runs[0].leaf),
            _ => self.define_as_failed(to, event, submitted.err().unwrap_or(Error::Abandoned)),
        })
    }

    #[inline(never)]
    fn upload_chunks(&self, view: &BufferView<'_>, stream: &Stream, slot: &Slot) -> Submitted {
        let mut last = None;
        let result = self.chunks().try_for_each(|chunk| {
            // SAFETY: no copy uses this part of the slot yet, and a request's host side is valid.
            unsafe { self.through_slot(&chunk, view, slot) }?;
            let (event, submitted) = self.submit(&chunk, view, stream, slot);
            last = event.or(last.take());
            submitted
        });
        (last, result)
    }

    /// For an upload that was refused by its stream.
    #[cold]
    fn define_as_failed(
        &self,
        to: &mut BufferViewMut<'_>,
        event: Option<Event>,
        error: Error,
    ) -> Completion {
        let (promise, mut earlier) =
            (Promise::after(Label::new(Work::Upload), &[]), Dependencies::default());
        let upload = promise.completion().clone();
        // Without a copy behind them, the dependencies are what later work must follow.
        earlier.points = event.map_or_else(|| self.dependencies.points.clone(), Frontier::from);
        promise.fail_after(error, earlier, &self.engine.outcomes);
        to.define(to.as_view().leaves(), &upload);
        upload
    }

    /// Issues the copy. A caller who `waits` drains it too if it arrives soon, and then gets `None`.
    #[inline(always)]
    fn download(
        &self,
        from: &BufferView<'_>,
        stream: Borrowed,
        slot: &Slot,
        waits: bool,
    ) -> Result<Option<Submitted>> {
        if !self.is_small {
            return self.download_chunks(from, stream, slot);
        }
        let submitted = self.submit(self.batch, from, &stream, slot);
        drop(stream);
        match &submitted {
            (Some(copy), Ok(()))
                if waits && self.drain_if_soon(self.batch, copy, from, slot)? =>
            {
                Ok(None)
            }
            _ => Ok(Some(submitted)),
        }
    }

    /// If a chunk is late, all of the slot is left to be drained after the last.
    #[inline(never)]
    fn download_chunks(
        &self,
        from: &BufferView<'_>,
        stream: Borrowed,
        slot: &Slot,
    ) -> Result<Option<Submitted>> {
        let mut copies = SmallVec::<[Event; 8]>::new();
        let mut result = self.chunks().try_for_each(|chunk| {
            let (event, submitted) = self.submit(&chunk, from, &stream, slot);
            copies.extend(event);
            submitted
        });
        drop(stream);
        if result.is_ok() {
            let drain = |(chunk, copy)| self.drain_if_soon(&chunk, copy, from, slot);
            match self.chunks().zip(&copies).map(drain).find(|drained| !matches!(drained, Ok(true)))
            {
                None => return Ok(None),
                Some(late) => result = late.map(drop),
            }
        }
        Ok(Some((copies.pop(), result)))
    }

    /// Drains a batch if its copy and the producers succeed in about the time that the copy should take.
    #[inline(always)]
    fn drain_if_soon(
        &self,
        batch: &Batch,
        copy: &Event,
        from: &BufferView<'_>,
        slot: &Slot,
    ) -> Result<bool> {
        if !matches!(copy.poll_briefly(), Some(Ok(()))) || !self.dependencies.is_open() {
            return Ok(false);
        }
        // SAFETY: the copy into this part of the slot is over, and the call still borrows the host side.
        unsafe { self.through_slot(batch, from, slot) }.map(|()| true)
    }

    fn chunks(&self) -> impl Iterator<Item = Batch> {
        self.batch.chunks(self.engine.sizes.shortest_chunk)
    }

    /// Issues a batch. The caller must note the event on the slot and on the view's memory, unless it sees it reached.
    #[inline(always)]
    fn submit(
        &self,
        batch: &Batch,
        view: &BufferView<'_>,
        stream: &Stream,
        slot: &Slot,
    ) -> Submitted {
        let commands =
            batch.commands(self.direction, &self.plan.segments, slot.address(), Address::default());
        // SAFETY: the stream follows all earlier work on the view, and our callers keep both sides until it is over.
        // The batch was cut for no kernel, so it needs no scratch memory.
        let submitted = unsafe {
            submit(stream, &self.dependencies.points, &commands, view.tree(), |at| batch.blame(at))
        };
        for run in batch.runs.iter().filter(|run| submitted.1.is_ok() && run.is_traffic()) {
            self.trace.count(self.engine, self.direction.operation(), run.route, run.len, 1);
        }
        submitted
    }

    /// # Safety
    /// As [`Cpu::through_slot`].
    #[inline(always)]
    unsafe fn through_slot(&self, batch: &Batch, view: &BufferView<'_>, slot: &Slot) -> Result<()> {
        let _sample = self.engine.channel(self.direction).cost.sample_batch(self.plan, batch, 1);
        let cpu = Cpu::alone(self.direction, view.tree(), self.engine.is_cold(self.plan.bytes));
        // SAFETY: the caller's promise.
        unsafe { cpu.through_slot(batch, &self.plan.segments, slot.address()) }
    }
}
