//! Brings a plan from the device, into the caller's memory or the library's.

use std::sync::Arc;

use bufferry_backend::{Block, MemoryKind};
use bufferry_literal::OwnedLiteral;
use bufferry_shape::Shape;

use super::job::Job;
use super::lanes::Lanes;
use super::leg::Leg;
use super::memory::literal_in;
use super::start::{Buffers, PlanRef, Request, Task};
use super::{Engine, HostHold};
use crate::Result;
use crate::buffer::BufferView;
use crate::order::Delivery;
use crate::plan::{Direction, Plan, check_transferable};

const DOWN: Direction = Direction::FromDevice;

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
        let (is_whole, pinned) = match part {
            Part::Whole => (true, job.pinned()),
            Part::OfCopy { pinned } => (false, pinned),
        };
        self.cut(pinned);
        self.acquire(job).await?;
        if self.stream.is_none() || self.plan.has_host_leaves {
            job.dependencies.producers_outcome(job.mode).await?;
            self.run_in_place(job, &self.plan.segments).await?;
        }
        if self.stream.is_none() {
            return Ok(());
        }
        Lanes::new(self, job, is_whole)?.run().await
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
