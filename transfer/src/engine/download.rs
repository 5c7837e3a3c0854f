//! Brings a plan from the device, into the caller's memory or the library's.

use bufferry_backend::{Kernels, MemoryKind};
use bufferry_literal::OwnedLiteral;
use bufferry_shape::Shape;

use super::job::Job;
use super::lanes::Lanes;
use super::leg::{Dma, Leg};
use super::memory::literal_in;
use super::start::{Buffers, PlanRef, Request, Task};
use super::{Engine, HostHold};
use crate::Result;
use crate::buffer::BufferView;
use crate::order::Delivery;
use crate::plan::{Casts, Direction, Plan, check_transferable};

const DOWN: Direction = Direction::FromDevice;
static NO_PLAN: Plan = Plan::EMPTY;

/// Whether a download is all that its job reads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Part {
    Whole,
    OfCopy,
}

impl Leg {
    /// Waits for the dependencies, and returns once the host side has been written.
    pub async fn download(&mut self, job: &mut Job, part: Part) -> Result<()> {
        job.wait_for_records().await?;
        // A caller who is blocked anyway does better to wait and copy once than to stage.
        if job.hold.is_none() && self.channel().host_addressable {
            job.wait_for_dependencies().await?;
        }
        let mut dynamic = self.plan.dynamic.take();
        if let Some(dynamic) = &mut dynamic {
            let sizes = dynamic.plan_sizes();
            // SAFETY: the host side is in `dynamic`, which is left alone meanwhile and is not used directly.
            let mut sizes =
                Box::new(unsafe { Self::new(&self.engine, DOWN, &self.tree, sizes, Dma::Never) });
            sizes.fetch(job, Part::OfCopy).await?;
            drop(sizes);
            job.mode.yield_if_async().await;
            dynamic.plan_elements(&self.engine.plans, &self.tree, &mut self.plan)?;
        }
        self.fetch(job, part).await?;
        // SAFETY: a leg's host side is valid, and the sizes are part of it.
        dynamic.iter().for_each(|dynamic| unsafe { dynamic.store_sizes() });
        Ok(())
    }

    async fn fetch(&mut self, job: &mut Job, part: Part) -> Result<()> {
        self.cut(job, Kernels::None);
        self.acquire(job).await?;
        if self.stream.is_none() || self.plan.has_host_leaves {
            job.dependencies.producers_outcome(job.mode).await?;
            self.run_in_place(job, &self.plan.segments).await?;
        }
        if self.stream.is_none() {
            return Ok(());
        }
        Lanes::new(self, job, part == Part::Whole)?.run().await
    }
}

/// A download whose destination the library allocates, if need be inside the job.
pub(crate) struct Readback {
    /// It has no host side until it is bound.
    plan: Plan,
    shape: Shape,
    first_leaf: usize,
    delivery: Option<Delivery<OwnedLiteral>>,
}

impl<'r> Request<'r, '_> {
    /// # Safety
    /// `readback` was made for `from`, and has not been started.
    #[inline]
    pub unsafe fn readback(from: &'r BufferView<'r>, readback: &'r mut Readback) -> Self {
        Self { buffers: Buffers::From(from), hold: None, task: Task::Readback(readback) }
    }

    /// Turns a readback into a plain download, if its memory can be had at once.
    #[inline]
    pub(super) fn try_allocate_destination(&mut self, engine: &Engine) {
        let Task::Readback(Readback { shape, .. }) = &self.task else { return };
        let Ok(len) = OwnedLiteral::byte_size_for(shape) else { return };
        let Ok(block) = engine.device.memory(MemoryKind::UnpinnedHost).allocate_at_once(len) else {
            return;
        };
        let Ok(literal) = literal_in(block, shape, false) else { return };
        let placeholder = Task::Host(DOWN, PlanRef::Shared(&NO_PLAN));
        if let Task::Readback(readback) = std::mem::replace(&mut self.task, placeholder) {
            self.hold = Some(readback.bind(literal));
            self.task = Task::Host(DOWN, PlanRef::Own(&mut readback.plan));
        }
    }
}

impl Readback {
    /// A download into a new literal in the device's dimension order, which goes to `delivery` if all goes well.
    #[inline]
    pub fn new(
        engine: &Engine,
        from: &BufferView<'_>,
        delivery: Delivery<OwnedLiteral>,
        casts: Casts,
    ) -> Result<Self> {
        let side = from.side();
        check_transferable(&side)?;
        let shape = casts.apply(side.shape.to_host_shape())?;
        let plan = Plan::template(DOWN, engine.planning(casts), &shape, &side)?;
        Ok(Self { plan, shape, first_leaf: side.first_leaf, delivery: Some(delivery) })
    }

    pub(super) fn max_bytes(&self) -> usize {
        self.plan.max_bytes()
    }

    /// Moves it to the heap, for a job.
    pub(super) fn take(&mut self) -> Box<Self> {
        let (plan, delivery) = (std::mem::take(&mut self.plan), self.delivery.take());
        Box::new(Self { plan, shape: self.shape.clone(), first_leaf: self.first_leaf, delivery })
    }

    /// Points the plan at `literal`, which the hold keeps.
    #[inline]
    fn bind(&mut self, mut literal: OwnedLiteral) -> HostHold {
        self.plan.bind_host(self.first_leaf, literal.leaves_mut());
        HostHold::delivering(literal, self.delivery.take().unwrap_or_default(), None)
    }

    pub(super) async fn run(mut self: Box<Self>, job: &mut Job) -> Result<()> {
        job.wait_for_records().await?;
        job.dependencies.check_producers()?;
        let literal = job.allocate_literal(&self.shape).await?;
        // The task may still be on its caller's thread.
        job.mode.yield_if_async().await;
        let mut leg = {
            job.hold = Some(self.bind(literal));
            let plan = std::mem::take(&mut self.plan);
            // SAFETY: the job holds the literal, and the buffer that the template was made for.
            Box::new(unsafe { Leg::new(&job.engine, DOWN, &job.tree, plan, Dma::Held) })
        };
        leg.download(job, Part::Whole).await
    }
}
