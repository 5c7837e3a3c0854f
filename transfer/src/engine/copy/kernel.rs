//! The leaves of a copy that the destination's kernel moves.

use bufferry_backend::runtime::yield_now;
use bufferry_backend::{Kernels, MemoryKind};

use super::{BufferCopy, count, op, submit, wait_for_room};
use crate::engine::job::Job;
use crate::engine::streams::Streams;
use crate::engine::{CopyRange, kernels};
use crate::plan::{FEW_ENTRIES, OnDevice, Reshaped};
use crate::{Result, Route};

impl BufferCopy {
    /// Takes the leaves that the destination's kernel will copy out of the plan. Each comes with the way through the
    /// host, if it has one.
    pub(super) async fn take_kernels(
        &mut self,
        job: &mut Job,
    ) -> Result<Vec<(OnDevice, Option<[Reshaped; 2]>)>> {
        let (plan, device) = (&mut self.plan, &self.target.device);
        let has_short_runs = matches!(plan.scattered, Some((_, Some(_))));
        let is_wanted = has_short_runs || plan.reshaped.iter().any(|(_, kernel)| kernel.is_some());
        let is_theirs =
            matches!(&self.stream, Some(Streams::Fixed(stream)) if !device.owns(stream));
        if !is_wanted || is_theirs {
            return Ok(Vec::new());
        }
        if device.known_kernels().is_none() {
            let loading = kernels::load(device);
            // A change of layout passes through the host meanwhile.
            if has_short_runs {
                loading.outcome(job.mode).await?;
            }
        }
        if device.known_kernels().is_none_or(|kernels| kernels == Kernels::None) {
            return Ok(Vec::new());
        }
        let scattered = plan.scattered.take_if(|(_, kernel)| kernel.is_some());
        let scattered = scattered.and_then(|(_, kernel)| Some((kernel?, None)));
        let reshaped = plan.reshaped.extract_if(.., |(_, kernel)| kernel.is_some());
        let reshaped = reshaped.filter_map(|(sides, kernel)| Some((kernel?, Some(sides))));
        Ok(reshaped.chain(scattered).collect())
    }

    /// Copies leaves with the destination's kernel. A peer's leaf is first fetched as it is, in long runs.
    pub(super) async fn launch(
        &self,
        job: &mut Job,
        leaves: Vec<(OnDevice, Option<[Reshaped; 2]>)>,
    ) -> Result<()> {
        let (here, there) = (job.engine.device.clone(), &self.target.device);
        let mut fetched = None;
        if self.route == Route::Peer {
            // Parked work holds no memory of its own.
            job.wait_for_dependencies().await?;
            let len = leaves.iter().map(|(kernel, _)| kernel.source.1).max().unwrap_or(0);
            let Ok(block) = there.memory(MemoryKind::Device).allocate_at_once(len) else {
                yield_now().await;
                job.dependencies.producers_outcome(job.mode).await?;
                for sides in leaves.iter().filter_map(|(_, sides)| sides.as_ref()) {
                    self.reshape(job, sides).await?;
                }
                return Ok(());
            };
            fetched = Some(block);
        }
        let entries: usize = leaves.iter().map(|(kernel, _)| kernel.entries()).sum();
        if entries > FEW_ENTRIES {
            job.mode.yield_if_async().await;
        }
        let stream = self.stream(job, entries).await?;
        for (kernel, _) in &leaves {
            let ((from, len), to) = (kernel.source, fetched.as_ref().map(|block| block.address()));
            let mut fetch =
                to.map(|to| op(&here, there, CopyRange { from, to, len })).transpose()?;
            let mut earlier = None;
            for mut commands in kernel.submissions(to.unwrap_or(from)) {
                commands.before.extend(fetch.take());
                wait_for_room(job, &mut earlier).await;
                // SAFETY: the stream was acquired for this job. Both sides are in its buffers, or in memory that the
                // leaves use in turn and that is noted below.
                let submitted =
                    unsafe { submit(job, &stream, &commands, |_| kernel.target.leaf as usize) };
                fetched.iter().zip(job.last()).for_each(|(block, event)| block.note_use(event));
                submitted?;
            }
            count(job, Route::Kernel, kernel.target.len, 1);
        }
        Ok(())
    }
}
