//! A literal goes to a buffer: plan, gate, issue, record.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bufferry_backend::runtime::block_on;
use bufferry_backend::{Block, Frontier};
use smallvec::SmallVec;
use tracing::Instrument;

use crate::buffer::Place;
use crate::core::Core;
use crate::host::Keeper;
use crate::observe::{Subject, Trace};
use crate::order::{Gate, Label, Pace, Promise, Signal, Work, check_may_block};
use crate::plan::{Direction, Plan};
use crate::route::{Batch, Cpu, Flight};
use crate::{BufferViewMut, DefinitionEvent, Operation, Result, Route, Source, Transfer};

const UP: Direction = Direction::ToDevice;
/// A tree gets a definition event for about every this many chunks, so that its first leaves can be used early.
const CHUNKS_PER_GROUP: usize = 2;

impl Core {
    #[inline]
    pub fn upload(
        self: &Arc<Self>,
        source: Source<'_>,
        mut to: BufferViewMut<'_>,
        step: Option<&str>,
    ) -> Result<Transfer> {
        let (literal, view) = (source.literal(), to.as_view());
        self.check_for(&view)?;
        let plan = Plan::upload(&self.plans, literal.shape(), literal.leaves(), &view)?;
        let (gate, mut trace) = self.begin_upload(&mut to, &plan, step)?;

        let stays_here = source.is_borrowed() || self.up.cost.is_cheap(&plan);
        if !(stays_here && self.can_upload_inline(&plan, &gate)) {
            return self.upload_in_flight(source, to, plan, gate, trace);
        }
        // SAFETY: `source` keeps the plan's host side.
        unsafe { self.upload_inline(&mut to, &plan, &mut trace) }?;
        if let Some(mut keeper) = source.into_keeper() {
            keeper.accept(&self.device);
        }
        Ok(Transfer::finished(&self.device, ()))
    }

    #[inline]
    pub fn begin_upload(
        &self,
        to: &mut BufferViewMut<'_>,
        plan: &Plan,
        step: Option<&str>,
    ) -> Result<(Gate, Trace)> {
        let mut gate = Gate::default();
        to.gate_write(&mut gate)?;
        let leaves = to.as_view().leaves().len();
        let subject = Subject { operation: Operation::ToDevice, step, bytes: plan.bytes, leaves };
        Ok((gate, Trace::new(self, subject)))
    }

    #[inline]
    pub fn can_upload_inline(&self, plan: &Plan, gate: &Gate) -> bool {
        self.up.works_in_place(plan) && gate.is_open()
    }

    /// # Safety
    /// It [can run inline](Self::can_upload_inline), and the plan's host side is alive and unchanged meanwhile.
    #[inline]
    pub unsafe fn upload_inline(
        &self,
        to: &mut BufferViewMut<'_>,
        plan: &Plan,
        trace: &mut Trace,
    ) -> Result<()> {
        let _entered = trace.span().entered();
        let sample = self.up.cost.sample(&plan.copies, plan.bytes, plan.converts);
        let cpu = Cpu::new(UP, &self.workers, to.as_view().tree(), plan.bytes);
        // SAFETY: we borrow the buffer, the CPU reaches it, and the open gate leaves no other work on it.
        unsafe { cpu.in_place(&plan.copies, plan.bytes) }?;
        drop(sample);
        trace.count(self, Route::InPlace, plan.bytes, plan.copies.len());
        to.define_complete();
        Ok(())
    }

    pub fn upload_in_flight(
        self: &Arc<Self>,
        source: Source<'_>,
        to: BufferViewMut<'_>,
        plan: Plan,
        gate: Gate,
        trace: Trace,
    ) -> Result<Transfer> {
        let view = to.as_view();
        let mut flight = Flight::new(self, Label::new(Work::Upload), view.tree(), gate, trace)?;
        Place::retain_all(view.places(), &mut flight.memory);
        if !source.is_borrowed() {
            return Ok(Upload::spawn(flight, plan, source, to));
        }

        let mut upload = Upload::new(flight, plan, view.leaves(), None);
        let Upload { flight, plan, batches, .. } = &mut upload;
        if !(flight.gate.is_recorded() && flight.try_admit(UP, plan, batches)?) {
            if let Some(copy) = self.spill.spill(source.literal()) {
                let plan = Plan::upload(
                    &self.plans,
                    copy.literal().shape(),
                    copy.literal().leaves(),
                    &view,
                )?;
                return Ok(Upload::spawn(upload.flight, plan, copy, to));
            }
            check_may_block(&self.device, || flight.gate.needs_user())?;
            block_on(upload.admit())?;
        }
        let done = upload.define(to, None);
        let _entered = upload.flight.trace.span().entered();
        block_on(async {
            // SAFETY: `source` outlives this call, and none of it goes by direct DMA.
            let issued = unsafe { upload.issue() }.await;
            upload.finish(issued, None).await;
        });
        Ok(Transfer::new(done, ()))
    }
}

#[derive(Debug)]
struct Upload {
    flight: Flight,
    plan: Plan,
    batches: Vec<Batch>,
    groups: SmallVec<[Group; 1]>,
    /// One for each group that has not been issued, once the leaves are defined.
    promises: VecDeque<Promise>,
}

/// Leaves that share a definition event.
#[derive(Debug)]
struct Group {
    leaves: Range<usize>,
    copies: Range<usize>,
    batches: Range<usize>,
}

impl Upload {
    fn new(
        flight: Flight,
        plan: Plan,
        leaves: Range<usize>,
        pinned: Option<&mut Vec<Block>>,
    ) -> Self {
        let mut schedule = flight.core.schedule(pinned);
        let group_bytes = CHUNKS_PER_GROUP * schedule.chunk_bytes;
        let (mut groups, mut batches) = (SmallVec::new(), Vec::new());
        let (mut first_leaf, mut first_copy, mut bytes) = (leaves.start, 0, 0);
        let mut close = |leaves: Range<usize>, copies: Range<usize>| {
            let first = batches.len();
            batches.append(&mut schedule.cut(&plan.copies[copies.clone()]));
            groups.push(Group { leaves, copies, batches: first..batches.len() });
        };
        for (position, pair) in plan.copies.windows(2).enumerate() {
            bytes += pair[0].len;
            let next_leaf = pair[1].leaf as usize;
            if bytes >= group_bytes && pair[0].leaf != pair[1].leaf {
                close(first_leaf..next_leaf, first_copy..position + 1);
                (first_leaf, first_copy, bytes) = (next_leaf, position + 1, 0);
            }
        }
        close(first_leaf..leaves.end, first_copy..plan.copies.len());
        Self { flight, plan, batches, groups, promises: VecDeque::new() }
    }

    /// Runs the upload of a source that is not borrowed for the call alone, without blocking.
    fn spawn(
        mut flight: Flight,
        plan: Plan,
        source: Source<'_>,
        to: BufferViewMut<'_>,
    ) -> Transfer {
        let core = Arc::clone(&flight.core);
        let mut keeper = source.into_keeper().unwrap_or_else(Keeper::scoped);
        keeper.accept(&core.device);
        flight.pace = Pace::Task;
        // It adds no work for a stream to follow, only an outcome to wait for.
        let released = Promise::new(flight.label, false);
        released.record(Frontier::default());
        let mut upload = Self::new(flight, plan, to.as_view().leaves(), keeper.pinned());
        let done = upload.define(to, Some(released.signal()));

        let is_all_direct = !core.up.host_addressable
            && !upload.plan.has_host_leaves
            && upload.batches.iter().all(|batch| batch.staged == 0);
        let starts_here = is_all_direct || core.up.cost.is_cheap(&upload.plan);
        let span = upload.flight.trace.span();
        let task = async move {
            let mut issued = upload.admit().await;
            if issued.is_ok() {
                // SAFETY: the keeper holds the source until `finish` has waited for its last use.
                issued = unsafe { upload.issue() }.await;
            }
            upload.finish(issued, Some((keeper, released))).await;
        };
        if starts_here {
            core.up.queue.spawn_started(task.instrument(span));
        } else {
            core.counters.handed_off.fetch_add(1, Ordering::Relaxed);
            core.up.queue.spawn(task.instrument(span));
        }
        Transfer::new(done, ())
    }

    /// Makes this upload the leaves' definition. The event that it returns follows `released` first.
    fn define(&mut self, mut to: BufferViewMut<'_>, released: Option<&Signal>) -> DefinitionEvent {
        let mut signals: SmallVec<[Signal; 1]> = released.into_iter().cloned().collect();
        let needs_user = self.flight.gate.needs_user();
        for group in &self.groups {
            let promise = Promise::new(self.flight.label, needs_user);
            to.define(group.leaves.clone(), promise.signal());
            signals.push(promise.signal().clone());
            self.promises.push_back(promise);
        }
        DefinitionEvent::new(&self.flight.core.device, signals)
    }

    async fn admit(&mut self) -> Result<()> {
        self.flight.wait_for_records().await?;
        self.promises.iter().for_each(Promise::stop_needing_user);
        self.flight.admit(UP, &self.plan, &self.batches).await
    }

    /// # Safety
    /// As [`Flight::send`], for the whole plan.
    async unsafe fn issue(&mut self) -> Result<()> {
        let flight = &mut self.flight;
        for (position, group) in self.groups.iter().enumerate() {
            if position > 0 {
                flight.pace.breathe().await;
            }
            let (copies, batches) =
                (&self.plan.copies[group.copies.clone()], &self.batches[group.batches.clone()]);
            let first = flight.issued.len();
            // SAFETY: the caller's promise.
            unsafe { flight.send(copies, batches, self.plan.bytes) }.await?;
            if position + 1 == self.groups.len() {
                flight.land();
            }
            if let Some(promise) = self.promises.pop_front() {
                let (producers, own) = (flight.gate.producers(), &flight.issued[first..]);
                promise.conclude(flight.points(), producers, own, &flight.core.outcomes);
            }
        }
        Ok(())
    }

    /// Fails the groups that were not issued, and lets go of the source.
    async fn finish(mut self, issued: Result<()>, kept: Option<(Keeper, Promise)>) {
        self.flight.land();
        if let Err(error) = issued {
            for promise in self.promises {
                promise.fail_after(
                    error.clone(),
                    self.flight.trailing_gate(),
                    &self.flight.core.outcomes,
                );
            }
        }
        if let Some((keeper, released)) = kept {
            keeper.release_after(self.flight.last(), self.flight.pace).await;
            drop(self.flight);
            released.settle(Ok(()));
        }
    }
}
