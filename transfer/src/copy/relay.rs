//! The leaves of a copy that need the host. They start with the gate open, and are over when they return.
//!
//! A relay holds a download slot while it waits for an upload slot. No upload waits for a download's, so the two
//! rings cannot deadlock.

use std::sync::Arc;

use bufferry_backend::runtime::Mutex;
use bufferry_shape::{Shape, ShapeIndex};

use super::Copying;
use super::plan::{Registered, Reshaped};
use crate::core::Core;
use crate::observe::Trace;
use crate::order::{Blame, Gate, Issued, Pace, Promise};
use crate::plan::{Direction, LeafCopy, Plan};
use crate::route::{Fetcher, Flight};
use crate::{Error, Result, Route, TransferManager};

impl Copying {
    pub(super) async fn through_host(&mut self) -> Result<()> {
        if let Some(registered) = self.plan.registered.take() {
            self.call(registered).await?;
        }
        let (source, source_tree) = (Arc::clone(&self.flight.core), self.plan.source_tree.clone());
        let mut down = self.part(&source, &source_tree)?;
        let mut up = self.part(&self.target, &self.flight.tree)?;
        let issued = self.issue_parts(&mut down, &mut up).await;
        down.last().into_iter().chain(up.last()).for_each(|last| self.host_points.insert(last));
        issued?;
        up.settle().await?;
        for reshaped in std::mem::take(&mut self.plan.reshaped) {
            self.reshape(reshaped).await?;
        }
        Ok(())
    }

    /// A flight for part of this copy, which is counted with the whole.
    fn part(&self, core: &Arc<Core>, tree: &Shape) -> Result<Flight> {
        let mut part =
            Flight::new(core, self.flight.label, tree, Gate::default(), Trace::default())?;
        part.pace = Pace::Task;
        part.memory.clone_from(&self.flight.memory);
        Ok(part)
    }

    async fn issue_parts(&mut self, down: &mut Flight, up: &mut Flight) -> Result<()> {
        // The parts' memory covers the pinned leaves that go by direct DMA, so these holds add nothing.
        let mut pinned = Vec::new();
        let plan = &mut self.plan;
        let (bytes, copies) = [&plan.downloads, &plan.uploads, &plan.relay.0]
            .iter()
            .fold((0, 0), |(bytes, copies), plan| (bytes + plan.bytes, copies + plan.copies.len()));
        if plan.downloads.bytes > 0 {
            // SAFETY: the host side is the destination's memory, which the open gate makes ours.
            unsafe { down.download(&mut plan.downloads, Some(&mut pinned), None) }.await?;
        }
        if plan.uploads.bytes > 0 {
            let batches = up.core.schedule(Some(&mut pinned)).cut(&plan.uploads.copies);
            up.admit(Direction::ToDevice, &plan.uploads, &batches).await?;
            // SAFETY: the host side is the source's memory, which our read keeps writers away from.
            unsafe { up.send(&plan.uploads.copies, &batches, plan.uploads.bytes) }.await?;
            // The relay may get another stream.
            up.settle().await?;
        }
        if plan.relay.0.bytes > 0 {
            relay(down, up, &plan.relay).await?;
        }
        self.flight.trace.count(&self.flight.core, Route::Relayed, bytes, copies);
        Ok(())
    }

    async fn call(
        &mut self,
        Registered { function, ranges, first_leaf }: Registered,
    ) -> Result<()> {
        let (flight, target) = (&mut self.flight, self.target.device.clone());
        let (bytes, copies) = (ranges.iter().map(|range| range.len).sum(), ranges.len());
        let (called, event) = (Promise::new(flight.label, false), Arc::new(Mutex::new(None)));
        let (returned, slot) = (called.signal().clone(), Arc::clone(&event));
        let (source, tree) = (flight.core.device.clone(), flight.tree.clone());
        flight.core.registry.queue.push(move || {
            let result = function(&source, &target, &ranges).map(|event| *slot.lock() = event);
            called.settle(result.map_err(|fault| Error::copy(&tree, first_leaf, fault)));
        });
        returned.outcome(Pace::Task).await?;
        let event = event.lock().take();
        if let Some(event) = event {
            flight.memory.iter().for_each(|block| block.note_use(&event));
            self.host_points.insert(&event);
            let blame = Blame::Copy { tree: flight.tree.clone(), leaf: first_leaf };
            Issued { event, blame }.outcome(Pace::Task).await?;
        }
        flight.trace.count(&flight.core, Route::Registered, bytes, copies);
        Ok(())
    }

    /// An ordinary download and upload, which count as such.
    async fn reshape(&mut self, Reshaped { from, mut to, index }: Reshaped) -> Result<()> {
        let source = TransferManager(Arc::clone(&self.flight.core));
        let target = TransferManager(Arc::clone(&self.target));
        let moved =
            async { target.to_device_into(source.from_device_async(&from).await?, &mut to)?.await };
        let outcome = moved.await.map_err(|error| error.at(index));
        // After a failure, some of that may still be running.
        let mut unfinished = Gate::default();
        for mut side in [from, to] {
            crate::BufferViewMut::from(&mut side).gate_write(&mut unfinished)?;
        }
        unfinished.recorded().await;
        self.host_points.merge(&unfinished.after);
        outcome
    }
}

/// Passes each batch from the source's staging to the destination's, while later ones are still arriving.
async fn relay(
    down: &mut Flight,
    up: &mut Flight,
    (sources, targets): &(Plan, Plan),
) -> Result<()> {
    let batches = down.core.schedule(None).cut(&sources.copies);
    down.admit(Direction::FromDevice, sources, &batches).await?;
    up.admit(Direction::ToDevice, targets, &[]).await?;
    let mut fetcher = Fetcher::new(&batches);
    loop {
        // SAFETY: the flight is admitted, and uses no host memory but its slots.
        unsafe { fetcher.fill_window(down) }.await?;
        let Some(arrival) = fetcher.next(down).await? else { return Ok(()) };
        let onward = arrival.batch.pieces.iter().map(|piece| {
            let whole = &targets.copies[piece.copy];
            let (host, device) =
                (arrival.slot().offset(piece.offset), whole.device.offset(piece.range.start));
            LeafCopy { host, device, len: piece.range.len(), ..whole.clone() }
        });
        let onward: Vec<_> = onward.collect();
        let cut = up.core.schedule(None).cut(&onward);
        // SAFETY: the host side is the arrival's slot, which we hold until this returns, and which is only staged.
        unsafe { up.send(&onward, &cut, targets.bytes) }.await?;
    }
}

impl Flight {
    /// Waits for the outcome of all that it has issued.
    async fn settle(&self) -> Result<()> {
        for issued in &self.issued {
            issued.outcome(self.pace).await?;
        }
        Ok(())
    }
}

impl Error {
    /// The error of a lone leaf, as that of the leaf at `place` in a tree.
    fn at(mut self, place: ShapeIndex) -> Self {
        if let Self::Copy { index, .. }
        | Self::DynamicSize { index, .. }
        | Self::Allocation { index, .. } = &mut self
        {
            *index = place;
        }
        self
    }
}
