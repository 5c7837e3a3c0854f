//! A buffer goes to a literal: plan, gate, issue, drain.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bufferry_backend::Block;
use bufferry_backend::runtime::block_on;
use tracing::Instrument;

use crate::buffer::Place;
use crate::core::Core;
use crate::host::Keeper;
use crate::observe::{Subject, Trace};
use crate::order::{Gate, Label, Pace, Promise, Work, check_may_block};
use crate::plan::{Direction, Plan};
use crate::route::{Cpu, Flight};
use crate::{BufferView, DefinitionEvent, Operation, Result, Route};

const DOWN: Direction = Direction::FromDevice;

impl Core {
    /// Runs a plan made for `from`, and returns once the host side has been written.
    ///
    /// # Safety
    /// The plan's host side is alive and the caller's alone until then.
    #[inline]
    pub unsafe fn download(self: &Arc<Self>, from: &BufferView<'_>, plan: Plan) -> Result<()> {
        let (gate, mut trace) = self.begin_download(from, &plan, None)?;
        if self.can_download_inline(&plan, &gate) {
            // SAFETY: the caller's promise.
            return unsafe { self.download_inline(from, &plan, &mut trace) };
        }
        // SAFETY: the caller's promise.
        unsafe { self.download_in_flight(from, plan, gate, trace) }
    }

    /// # Safety
    /// As [`download`](Self::download).
    pub unsafe fn download_in_flight(
        self: &Arc<Self>,
        from: &BufferView<'_>,
        mut plan: Plan,
        gate: Gate,
        trace: Trace,
    ) -> Result<()> {
        check_may_block(&self.device, || gate.needs_user())?;
        let _entered = trace.span().entered();
        // The borrow of the buffer keeps writers away, so no read is noted.
        let mut flight = Flight::new(self, Label::new(Work::Download), from.tree(), gate, trace)?;
        Place::retain_all(from.places(), &mut flight.memory);
        // SAFETY: the caller's promise. Nothing goes by direct DMA.
        let outcome = block_on(unsafe { flight.download(&mut plan, None, None) });
        // After a failure, copies into staging may still be reading the buffer.
        flight.last().into_iter().for_each(|last| _ = last.wait());
        outcome
    }

    /// Starts a plan made for `from`, and never blocks.
    ///
    /// # Safety
    /// The plan's host side is alive and the transfer's alone until `keeper` lets go, or if that is a scope's, until
    /// the event has an outcome.
    pub unsafe fn start_download(
        self: &Arc<Self>,
        from: &BufferView<'_>,
        mut plan: Plan,
        mut keeper: Keeper,
        step: Option<&str>,
    ) -> Result<DefinitionEvent> {
        let (gate, mut trace) = self.begin_download(from, &plan, step)?;
        let is_cheap = plan.dynamic.is_none() && self.down.cost.is_cheap(&plan);
        if is_cheap && self.can_download_inline(&plan, &gate) {
            keeper.accept(&self.device);
            // SAFETY: the caller's promise.
            unsafe { self.download_inline(from, &plan, &mut trace) }?;
            return Ok(DefinitionEvent::new(&self.device, Default::default()));
        }

        let label = Label::new(Work::Download);
        let (read, span) = (Promise::new(label, gate.needs_user()), trace.span());
        // A task issues at once and drains on its own thread, but it runs in place wherever it starts.
        let starts_here =
            is_cheap || !(plan.has_host_leaves || self.down.host_addressable && gate.is_open());
        let mut flight = Flight::new(self, label, from.tree(), gate, trace)?;
        flight.pace = Pace::Task;
        Place::retain_all(from.places(), &mut flight.memory);
        keeper.accept(&self.device);
        from.note_read(read.signal());
        let done = DefinitionEvent::new(&self.device, [read.signal().clone()].into());
        let task = async move {
            // SAFETY: the caller's promise, and the keeper waits for direct DMA.
            let outcome = unsafe { flight.download(&mut plan, keeper.pinned(), Some(&read)) }.await;
            flight.land();
            read.record(flight.points());
            keeper.release_after(flight.last(), Pace::Task).await;
            drop(flight);
            read.settle(outcome);
        };
        if starts_here {
            self.down.queue.spawn_started(task.instrument(span));
        } else {
            self.counters.handed_off.fetch_add(1, Ordering::Relaxed);
            self.down.queue.spawn(task.instrument(span));
        }
        Ok(done)
    }

    #[inline]
    pub fn begin_download(
        &self,
        from: &BufferView<'_>,
        plan: &Plan,
        step: Option<&str>,
    ) -> Result<(Gate, Trace)> {
        let mut gate = Gate::default();
        from.gate_read(&mut gate)?;
        let bytes = plan.bytes + plan.dynamic.as_ref().map_or(0, |dynamic| dynamic.bound_bytes());
        let subject =
            Subject { operation: Operation::FromDevice, step, bytes, leaves: from.leaves().len() };
        Ok((gate, Trace::new(self, subject)))
    }

    #[inline]
    pub fn can_download_inline(&self, plan: &Plan, gate: &Gate) -> bool {
        plan.dynamic.is_none() && self.down.works_in_place(plan) && gate.is_open()
    }

    /// # Safety
    /// It [can run inline](Self::can_download_inline), and the plan's host side is the caller's alone.
    #[inline]
    pub unsafe fn download_inline(
        &self,
        from: &BufferView<'_>,
        plan: &Plan,
        trace: &mut Trace,
    ) -> Result<()> {
        let _entered = trace.span().entered();
        let sample = self.down.cost.sample(&plan.copies, plan.bytes, plan.converts);
        // SAFETY: the view's borrow and the open gate keep writers away, and the caller vouches for the rest.
        unsafe {
            Cpu::new(DOWN, &self.workers, from.tree(), plan.bytes)
                .in_place(&plan.copies, plan.bytes)
        }?;
        drop(sample);
        trace.count(self, Route::InPlace, plan.bytes, plan.copies.len());
        Ok(())
    }
}

impl Flight {
    /// Waits for the gate and runs a download's plan to its end.
    ///
    /// # Safety
    /// As [`Flight::fetch`]. Only with `pinned` is any host memory used directly.
    pub async unsafe fn download(
        &mut self,
        plan: &mut Plan,
        pinned: Option<&mut Vec<Block>>,
        read: Option<&Promise>,
    ) -> Result<()> {
        self.wait_for_records().await?;
        read.into_iter().for_each(Promise::stop_needing_user);
        // A caller who is blocked anyway does better to wait and copy once than to stage.
        if self.pace == Pace::Caller && self.core.down.host_addressable {
            self.wait_for_gate().await?;
        }
        let mut dynamic = plan.dynamic.take();
        if let Some(dynamic) = &mut dynamic {
            let sizes = dynamic.plan_sizes();
            // SAFETY: the copies point into `dynamic`, which is left alone until they are over.
            unsafe { self.admit_and_fetch(&sizes, None, None) }.await?;
            self.pace.breathe().await;
            dynamic.plan_elements(&self.core.plans, &self.tree, plan)?;
        }
        // SAFETY: the caller's promise.
        unsafe { self.admit_and_fetch(plan, pinned, read) }.await?;
        // SAFETY: the caller's promise covers the sizes too.
        dynamic.iter().for_each(|dynamic| unsafe { dynamic.store_sizes() });
        Ok(())
    }

    /// # Safety
    /// As [`download`](Self::download).
    async unsafe fn admit_and_fetch(
        &mut self,
        plan: &Plan,
        pinned: Option<&mut Vec<Block>>,
        read: Option<&Promise>,
    ) -> Result<()> {
        let batches = self.core.schedule(pinned).cut(&plan.copies);
        self.admit(DOWN, plan, &batches).await?;
        // SAFETY: the caller's promise.
        unsafe { self.fetch(&plan.copies, &batches, read) }.await
    }
}
