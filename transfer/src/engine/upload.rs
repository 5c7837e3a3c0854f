//! Sends a plan to the device, and defines its leaves group by group.

use std::sync::Arc;

use bufferry_backend::Kernels;
use bufferry_shape::Shape;

use super::Engine;
use super::job::Job;
use super::lanes::Lanes;
use super::leg::{Dma, Group, Leg};
use crate::Result;
use crate::plan::{Direction, Plan};

/// A tree gets a definition event for about every this many of the ring's chunks, so that its first leaves can be
/// used early.
const CHUNKS_PER_GROUP: usize = 2;

impl Leg {
    /// An upload, cut into groups and batches.
    ///
    /// # Safety
    /// As [`Leg::new`].
    pub unsafe fn upload(
        engine: &Arc<Engine>,
        tree: &Shape,
        plan: Plan,
        dma: Dma,
        job: &mut Job,
    ) -> Self {
        // SAFETY: the caller's promise.
        let mut leg = unsafe { Self::new(engine, Direction::ToDevice, tree, plan, dma) };
        let Self { plan, groups, .. } = &mut leg;
        let group_bytes = CHUNKS_PER_GROUP * engine.up.ring.chunk_bytes();
        let mut close =
            |end_leaf, segments| groups.push(Group { end_leaf, segments, end_batch: 0 });
        let (mut first, mut bytes) = (0, 0);
        for (position, pair) in plan.segments.windows(2).enumerate() {
            bytes += pair[0].len;
            if bytes >= group_bytes && pair[0].leaf != pair[1].leaf {
                close(pair[1].leaf as usize, first..position + 1);
                (first, bytes) = (position + 1, 0);
            }
        }
        close(usize::MAX, first..plan.segments.len());
        leg.cut(job, Kernels::None);
        leg
    }

    /// Whether it leaves the CPU nothing to copy.
    pub fn is_all_direct(&self) -> bool {
        !self.channel().host_addressable
            && !self.plan.has_host_leaves
            && self.batches.iter().all(|batch| batch.staged == 0)
    }

    /// Issues an upload that has been acquired, and defines each group of leaves as it goes.
    pub async fn send_whole(&mut self, job: &mut Job) -> Result<()> {
        self.send(job, true).await
    }

    /// Issues a part of a copy, which has been acquired.
    pub async fn send_part(&mut self, job: &mut Job) -> Result<()> {
        self.send(job, false).await?;
        job.mode.yield_if_async().await;
        Ok(())
    }

    /// On return, only host memory that went by direct DMA is still in use.
    async fn send(&mut self, job: &mut Job, is_whole: bool) -> Result<()> {
        if self.stream.is_some() {
            if self.plan.has_host_leaves {
                self.run_in_place(job, &self.plan.segments).await?;
            }
            return Lanes::new(self, job, is_whole)?.run().await;
        }
        for (position, group) in self.groups.iter().enumerate() {
            if position > 0 {
                // The job's end concludes the last group.
                if is_whole {
                    job.conclude_writes(position - 1);
                }
                job.mode.yield_if_async().await;
            }
            self.run_in_place(job, &self.plan.segments[group.segments.clone()]).await?;
        }
        Ok(())
    }
}
