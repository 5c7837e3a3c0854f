//! Brings batches from the device: later ones are on the bus while the oldest is drained.

use std::collections::VecDeque;
use std::sync::Arc;

use bufferry_backend::{Address, Block, MemoryKind};
use bufferry_literal::OwnedLiteral;
use bufferry_shape::Shape;

use super::job::Job;
use super::leg::Leg;
use super::memory::literal_in;
use super::ring::Slot;
use super::start::{Buffers, PlanRef, Request, Task};
use super::{Engine, HostHold};
use crate::Result;
use crate::buffer::BufferView;
use crate::order::{Delivery, Issued};
use crate::plan::{Direction, Plan, check_transferable};

const DOWN: Direction = Direction::FromDevice;

/// The batches of a leg that are on the bus.
#[derive(Default)]
pub(super) struct Window {
    /// The first batch that has not been issued.
    next: usize,
    arrivals: VecDeque<(Arrival, Issued)>,
    /// Its slots may wait for another device, so all but one count as stalled.
    may_stall: bool,
    /// There may be a producer for each leaf, so they are asked for the first batch alone.
    producers_succeeded: bool,
}

/// A batch's position, and the slot that holds its bytes for as long as this lasts.
pub(super) struct Arrival {
    pub batch: usize,
    slot: Option<Slot>,
}

impl Arrival {
    pub fn slot(&self) -> Address {
        self.slot.as_ref().map_or(Address::default(), Slot::address)
    }
}

impl Window {
    pub fn for_relay() -> Self {
        Self { may_stall: true, ..Self::default() }
    }

    /// Issues as many batches as there is room for, and says whether that was the last of them.
    pub async fn fill(&mut self, leg: &mut Leg, job: &mut Job) -> Result<bool> {
        while let Some(staged) = leg.batches.get(self.next).map(|batch| batch.staged) {
            let ring = &leg.channel().ring;
            let mut slot = if staged == 0 {
                None
            } else if self.arrivals.is_empty() || !leg.reserved.is_empty() {
                Some(leg.take_slot(staged).await?)
            } else if self.arrivals.len() >= ring.half() {
                return Ok(false);
            } else {
                // Waiting for the ring now could mean waiting for our own slots.
                let Some(slot) = ring.try_take(staged, self.may_stall)? else { return Ok(false) };
                Some(slot)
            };
            leg.submit(job, self.next, slot.as_mut())?;
            self.arrivals.extend(
                job.last().map(|issued| (Arrival { batch: self.next, slot }, issued.clone())),
            );
            self.next += 1;
        }
        Ok(true)
    }

    /// Waits for the oldest batch. It gives no staged bytes of a producer that failed.
    pub async fn next(&mut self, job: &mut Job) -> Result<Option<Arrival>> {
        let Some((arrival, issued)) = self.arrivals.pop_front() else { return Ok(None) };
        // A task starts on its caller's thread, so that its copies are issued at once, but drains on its own.
        job.mode.yield_if_async().await;
        // A lost device may leave a producer without an outcome, so only a sound copy waits for one.
        match issued.outcome(job.mode).await {
            Ok(()) if self.producers_succeeded => {}
            Ok(()) => job.dependencies.producers_outcome(job.mode).await?,
            Err(error) => return job.dependencies.check_producers().and(Err(error)),
        }
        self.producers_succeeded = true;
        Ok(Some(arrival))
    }
}

/// Which host memory a download may use directly, and whether it is all that its job reads.
pub(super) enum Part<'a> {
    Whole,
    OfCopy { pinned: Option<&'a mut Vec<Block>> },
}

impl Leg {
    /// Waits for the dependencies, and returns once the host side has been written.
    pub async fn download(&mut self, job: &mut Job, part: Part<'_>) -> Result<()> {
        job.wait_for_records().await?;
        // A caller who is blocked anyway does better to wait and copy once than to stage.
        if job.hold.is_none() && self.channel().host_addressable {
            job.wait_for_dependencies().await?;
        }
        let mut dynamic = self.plan.dynamic.take();
        if let Some(dynamic) = &mut dynamic {
            let sizes = dynamic.plan_sizes();
            // SAFETY: the host side is in `dynamic`, which is left alone meanwhile and is not used directly.
            let mut sizes = Box::new(unsafe { Self::new(&self.engine, DOWN, &self.tree, sizes) });
            sizes.fetch(job, Part::OfCopy { pinned: None }).await?;
            drop(sizes);
            job.mode.yield_if_async().await;
            dynamic.plan_elements(&self.engine.plans, &self.tree, &mut self.plan)?;
        }
        self.fetch(job, part).await?;
        // SAFETY: a leg's host side is valid, and the sizes are part of it.
        dynamic.iter().for_each(|dynamic| unsafe { dynamic.store_sizes() });
        Ok(())
    }

    async fn fetch(&mut self, job: &mut Job, part: Part<'_>) -> Result<()> {
        let (mut ends_reads, pinned) = match part {
            Part::Whole => (true, job.pinned()),
            Part::OfCopy { pinned } => (false, pinned),
        };
        self.batches = self.engine.batcher(pinned).cut(&self.plan.segments);
        self.acquire(job).await?;
        if self.stream.is_none() || self.plan.has_host_leaves {
            job.dependencies.producers_outcome(job.mode).await?;
            self.run_in_place(job, &self.plan.segments).await?;
        }
        if self.stream.is_none() {
            return Ok(());
        }
        let mut window = Window::default();
        loop {
            if window.fill(self, job).await?
                && self.stream.take().is_some()
                && std::mem::take(&mut ends_reads)
            {
                job.end_reads();
                if self.batches.iter().all(|batch| batch.staged == 0) {
                    job.ignore_cancellation();
                }
            }
            let Some(arrival) = window.next(job).await? else { return Ok(()) };
            let (batch, segments) = (&self.batches[arrival.batch], &self.plan.segments);
            let _sample = self.channel().cost.sample_batch(segments, batch);
            // SAFETY: the slot is ours and its copy is over, and a leg's host side is valid.
            unsafe { self.cpu().through_slot(batch, segments, arrival.slot()) }?;
        }
    }
}

/// A download whose destination the library allocates, if need be inside the job.
pub(super) struct Readback {
    template: Plan,
    shape: Shape,
    first_leaf: usize,
    delivery: Delivery<OwnedLiteral>,
}

impl<'r> Request<'r, '_> {
    /// A download into a new literal in the device's dimension order, which goes to `delivery` if all goes well.
    pub fn readback(
        engine: &Engine,
        from: &'r BufferView<'r>,
        delivery: Delivery<OwnedLiteral>,
    ) -> Result<Self> {
        let side = from.side();
        check_transferable(&side)?;
        let shape = side.shape.to_host_shape();
        let template = Plan::template(DOWN, &engine.plans, &shape, &side)?;
        let readback = Readback { template, shape, first_leaf: side.first_leaf, delivery };
        Ok(Self {
            buffers: Buffers::From(from),
            hold: None,
            task: Task::Readback(Box::new(readback)),
        })
    }

    /// Turns a readback into a plain download, if its memory can be had at once.
    pub(super) fn try_allocate_destination(&mut self, engine: &Engine) {
        let Task::Readback(readback) = &mut self.task else { return };
        let pool = engine.device.memory(MemoryKind::UnpinnedHost);
        let block = OwnedLiteral::byte_size_for(&readback.shape)
            .ok()
            .and_then(|len| pool.allocate_at_once(len).ok());
        if let Some(literal) =
            block.and_then(|block| literal_in(block, &readback.shape, false).ok())
        {
            let (plan, hold) = readback.bind(literal);
            (self.task, self.hold) = (Task::Host(DOWN, PlanRef::Boxed(Box::new(plan))), Some(hold));
        }
    }
}

impl Readback {
    pub fn max_bytes(&self) -> usize {
        self.template.max_bytes()
    }

    fn bind(&mut self, mut literal: OwnedLiteral) -> (Plan, HostHold) {
        let mut plan = std::mem::take(&mut self.template);
        plan.bind_host(self.first_leaf, literal.leaves_mut());
        (plan, HostHold::delivering(literal, Arc::clone(&self.delivery), false))
    }

    pub async fn run(mut self: Box<Self>, job: &mut Job) -> Result<()> {
        job.wait_for_records().await?;
        job.dependencies.check_producers()?;
        let literal = job.allocate_literal(&self.shape).await?;
        // The task may still be on its caller's thread.
        job.mode.yield_if_async().await;
        let mut leg = {
            let (plan, hold) = self.bind(literal);
            job.hold = Some(hold);
            // SAFETY: the job holds the literal, and the buffer that the template was made for.
            Box::new(unsafe { Leg::new(&job.engine, DOWN, &job.tree, plan) })
        };
        leg.download(job, Part::Whole).await
    }
}
