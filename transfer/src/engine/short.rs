//! The short way, for a transfer that fits one slot: one submission, one event, and no job.
//!
//! It is taken only if a stream and a slot are to be had at once, so there is nothing to park or to cancel before
//! the copy is on its stream. A shutdown finds such transfers through their slots.

use std::sync::Arc;
use std::time::Instant;

use bufferry_backend::{Event, Frontier};

use super::Engine;
use super::cpu::Cpu;
use super::job::submit;
use super::ring::Slot;
use super::start::{Buffers, Handle, Request, Task};
use super::streams::Borrowed;
use super::trace::Trace;
use super::unclaimed::Drain;
use crate::buffer::{BufferView, BufferViewMut};
use crate::order::{
    Blame, Completion, DefinitionEvent, Dependencies, Issued, Label, Promise, Transfer, Work,
};
use crate::plan::{Batch, Batches, Direction, Plan, Segment};
use crate::{Error, Result};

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
        let is_small = plan.bytes <= self.sizes.shortest_chunk && plan.dynamic.is_none();
        if !is_small
            || channel.host_addressable
            || plan.has_host_leaves
            || hold.is_some() && !channel.cost.is_cheap(plan)
            || !dependencies.is_recorded()
            || dependencies.check_producers().is_err()
        {
            return Ok(None);
        }
        let may_be_pinned = hold.as_mut().is_some_and(|hold| hold.pinned().is_some());
        let mut batch = match plan.segments.as_slice() {
            [segment] if !may_be_pinned => Batch::of(segment, self.packing.small_leaf),
            segments => match self.one_staged_batch(segments, may_be_pinned) {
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
        // Again, now that a shutdown would wait for the slot.
        self.running.check_open()?;

        let _entered = trace.enter();
        let short = Short { engine: self, direction, plan, batch: &batch, dependencies, trace };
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
                let (event, submitted) = short.submit(from, stream, &mut slot);
                let Some(event) = event else { return submitted.map(|()| None) };
                if hold.is_none() && submitted.is_ok() && short.has_arrived(&event) {
                    // SAFETY: the copy into the slot is over, and the call still borrows the host side.
                    unsafe { short.through_slot(from, &slot) }?;
                    return Ok(Some(H::finished(&self.device)));
                }
                hold.iter_mut().for_each(|hold| hold.accept(&self.device));
                let (plan, batch, hold) = (plan.take(), std::mem::take(&mut batch), hold.take());
                let drain = Drain { plan, batch, slot, hold };
                trace.keep_until(self, Some(&event));
                // SAFETY: the request vouches for the host side, and `submit` has noted the copy on the slot.
                let done = unsafe {
                    self.leave_to_handle(drain, from, event, submitted, dependencies, deadline)
                }?;
                Ok(Some(H::running(|| Transfer::new(done))))
            }
        }
    }

    /// Memory that a DMA engine is given needs a job, to release it afterwards.
    #[inline(never)]
    fn one_staged_batch(&self, segments: &[Segment], may_be_pinned: bool) -> Option<Batch> {
        let (mut batches, mut pinned) = (Batches::new(), Vec::new());
        let mut batcher =
            self.batcher(self.sizes.shortest_chunk, may_be_pinned.then_some(&mut pinned));
        batcher.cut(segments, 0..segments.len(), &mut batches);
        batches.pop().filter(|batch| batches.is_empty() && batch.direct == 0)
    }
}

/// The one batch of a request whose dependencies are recorded.
struct Short<'a> {
    engine: &'a Engine,
    direction: Direction,
    plan: &'a Plan,
    batch: &'a Batch,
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
        mut slot: Slot,
    ) -> Result<Completion> {
        let view = to.as_view();
        // SAFETY: the slot is new, and a request's host side is valid.
        unsafe { self.through_slot(&view, &slot) }?;
        let (event, submitted) = self.submit(&view, stream, &mut slot);
        drop(slot);
        event.iter().for_each(|event| view.note_use(event));
        self.trace.keep_until(self.engine, event.as_ref());
        let blame = Blame::Copy { tree: view.tree().clone(), leaf: self.batch.runs[0].leaf };
        Ok(match (event.map(|event| Issued { event, blame }), submitted) {
            (Some(issued), Ok(())) if self.dependencies.producers().is_empty() => {
                to.define_by_upload(issued)
            }
            (issued, submitted) => self.define_by_promise(to, issued, submitted),
        })
    }

    /// For an upload that has failed, or that fails if the rest of its leaf does.
    #[cold]
    fn define_by_promise(
        &self,
        to: &mut BufferViewMut<'_>,
        issued: Option<Issued>,
        submitted: Result<()>,
    ) -> Completion {
        let (promise, queue) =
            (Promise::after(Label::new(Work::Upload), &[]), &self.engine.outcomes);
        let upload = promise.completion().clone();
        to.define(to.as_view().leaves(), &upload);
        // Without a copy behind them, the dependencies are what later work must follow.
        let points = issued.as_ref().map_or_else(
            || self.dependencies.points.clone(),
            |issued| Frontier::from(issued.event.clone()),
        );
        match submitted {
            Ok(()) => {
                promise.conclude(points, self.dependencies.producers(), issued.as_slice(), queue)
            }
            Err(error) => {
                let mut earlier = Dependencies::default();
                earlier.points = points;
                promise.fail_after(error, earlier, queue);
            }
        }
        upload
    }

    /// Issues the copy, and gives the stream back. The caller must keep the view's memory until the event is reached.
    #[inline(always)]
    fn submit(
        &self,
        view: &BufferView<'_>,
        stream: Borrowed,
        slot: &mut Slot,
    ) -> (Option<Event>, Result<(), Error>) {
        let (ops, runs) = (self.batch.ops(self.direction, slot.address()), &self.batch.runs);
        // SAFETY: the stream follows all earlier work on the view. The slot is noted here, and the view's memory by
        // our callers, unless they see the copy stop first.
        let submitted = unsafe {
            submit(&stream, &self.dependencies.points, &ops, view.tree(), |op| runs[op].leaf)
        };
        submitted.0.iter().for_each(|event| slot.note_use(event));
        for run in runs.iter().filter(|_| submitted.1.is_ok()) {
            self.trace.count(self.engine, self.direction.operation(), run.route, run.len, 1);
        }
        submitted
    }

    /// Whether a download's copy and its producers succeed in about the time that the copy should take.
    #[inline]
    fn has_arrived(&self, copy: &Event) -> bool {
        matches!(copy.poll_briefly(), Some(Ok(()))) && self.dependencies.is_open()
    }

    /// # Safety
    /// As [`Cpu::through_slot`].
    #[inline]
    unsafe fn through_slot(&self, view: &BufferView<'_>, slot: &Slot) -> Result<()> {
        let _sample =
            self.engine.channel(self.direction).cost.sample_batch(self.plan, self.batch, 1);
        let cpu = Cpu::alone(self.direction, view.tree(), self.engine.is_cold(self.plan.bytes));
        // SAFETY: the caller's promise.
        unsafe { cpu.through_slot(self.batch, &self.plan.segments, slot.address()) }
    }
}
