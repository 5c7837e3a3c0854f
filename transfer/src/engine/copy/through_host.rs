//! The leaves of a copy that need the CPU, or pass through host memory.

use std::sync::Arc;

use super::{BufferCopy, count, range};
use crate::buffer::BufferSide;
use crate::engine::download::Part;
use crate::engine::job::Job;
use crate::engine::leg::{Dma, Leg};
use crate::engine::relay::relay;
use crate::plan::{Casts, Direction, Plan, Reshaped};
use crate::{Result, Route};

impl BufferCopy {
    /// Issues the leaves that need the host. The dependencies have stopped.
    pub(super) async fn through_host(&mut self, job: &mut Job) -> Result<()> {
        if let Some((function, first)) = self.function.as_ref().zip(self.plan.direct.first()) {
            self.call(job, function, self.plan.direct.iter().map(range).collect(), first.leaf)
                .await?;
        }
        let (source, tree) = (Arc::clone(&job.engine), job.tree.clone());
        let (bytes, copies) = self.plan.relayed();
        if self.plan.downloads.bytes > 0 {
            // SAFETY: the host side is the destination's memory, which the job has to itself.
            let leg = unsafe {
                Leg::new(
                    &source,
                    Direction::FromDevice,
                    &self.source_tree,
                    std::mem::take(&mut self.plan.downloads),
                    Dma::InBuffer,
                )
            };
            Leg { touches: true, ..leg.uncounted() }.download(job, Part::OfCopy).await?;
        }
        if self.plan.uploads.bytes > 0 {
            let plan = std::mem::take(&mut self.plan.uploads);
            // SAFETY: the host side is the source's memory, which the job's read keeps writers away from.
            let mut leg =
                unsafe { Leg::upload(&self.target, &tree, plan, Dma::InBuffer, job) }.uncounted();
            leg.acquire(job).await?;
            leg.send_part(job).await?;
        }
        if self.plan.relay[0].bytes > 0 {
            let plans = std::mem::take(&mut self.plan.relay);
            // SAFETY: the plans were made for the job's two buffers.
            unsafe { relay(job, plans, &self.source_tree, &self.target) }.await?;
        }
        count(job, Route::Relayed, bytes, copies);
        for (sides, _) in &self.plan.reshaped {
            self.reshape(job, sides).await?;
        }
        Ok(())
    }

    /// An ordinary download and upload, which count as such. Where one side is a plain array in host memory, it takes
    /// the place of the literal between them.
    pub(super) async fn reshape(&self, job: &mut Job, [from, to]: &[Reshaped; 2]) -> Result<()> {
        let (source, target) = (Arc::clone(&job.engine), &self.target);
        // The copy as a whole has been checked, and this leaf may be one that is not cast.
        let [down, up] = [&source, target].map(|engine| engine.planning(Casts::Any));
        let (from_side, to_side) = (from.side(&source.device), to.side(&target.device));
        if let Some(host) = from.as_host_array(&source.device) {
            let plan = Plan::with_host_array(Direction::ToDevice, up, host, &to_side)?;
            // SAFETY: the host side is the source's memory, which the job's read keeps writers away from.
            return unsafe { self.upload(job, &to_side, plan, Dma::InBuffer) }.await;
        }
        if let Some(host) = to.as_host_array(&target.device) {
            let plan = Plan::with_host_array(Direction::FromDevice, down, host, &from_side)?;
            // SAFETY: the host side is the destination's memory, which the job has to itself.
            let leg = unsafe {
                Leg::new(&source, Direction::FromDevice, from_side.tree, plan, Dma::InBuffer)
            };
            return Leg { touches: true, ..leg }.download(job, Part::OfCopy).await;
        }
        let shape = from_side.shape.to_host_shape();
        let mut literal = job.allocate_literal(&shape).await?;
        let plan = Plan::download(down, &shape, literal.leaves_mut(), &from_side)?;
        // SAFETY: the literal outlasts both legs, and is only staged.
        unsafe { Leg::new(&source, Direction::FromDevice, from_side.tree, plan, Dma::Never) }
            .download(job, Part::OfCopy)
            .await?;
        let plan = Plan::upload_again(up, &shape, literal.as_literal().leaves(), &to_side)?;
        // SAFETY: as above.
        unsafe { self.upload(job, &to_side, plan, Dma::Never) }.await
    }

    /// # Safety
    /// As [`Leg::new`].
    async unsafe fn upload(
        &self,
        job: &mut Job,
        to: &BufferSide<'_>,
        plan: Plan,
        dma: Dma,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let mut leg = unsafe { Leg::upload(&self.target, to.tree, plan, dma, job) };
        leg.acquire(job).await?;
        leg.send_part(job).await
    }
}
