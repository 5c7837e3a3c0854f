//! The leaves of a copy that the destination's kernel moves.

use bufferry_backend::runtime::yield_now;
use bufferry_backend::{Kernels, MemoryKind};

use super::{BufferCopy, count, op, submit};
use crate::engine::CopyRange;
use crate::engine::job::Job;
use crate::engine::streams::Streams;
use crate::plan::{Commands, OnDevice, Reshaped};
use crate::{Result, Route};

impl BufferCopy {
    /// Takes the leaves that the destination's kernel will copy out of the plan. Each comes with the way through the
    /// host, if it has one.
    pub(super) async fn take_kernels(
        &mut self,
        job: &mut Job,
    ) -> Vec<(OnDevice, Option<[Reshaped; 2]>)> {
        let (plan, device) = (&mut self.plan, &self.target.device);
        let is_wanted = plan.reshaped.iter().any(|(_, kernel)| kernel.is_some())
            || matches!(plan.scattered, Some((_, Some(_))));
        let is_theirs =
            matches!(&self.stream, Some(Streams::Fixed(stream)) if !device.owns(stream));
        if !is_wanted || is_theirs || job.load_kernels(device).await == Kernels::None {
            return Vec::new();
        }
        let scattered = plan.scattered.take_if(|(_, kernel)| kernel.is_some());
        let scattered = scattered.and_then(|(_, kernel)| Some((kernel?, None)));
        let reshaped = plan.reshaped.extract_if(.., |(_, kernel)| kernel.is_some());
        reshaped
            .filter_map(|(sides, kernel)| Some((kernel?, Some(sides))))
            .chain(scattered)
            .collect()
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
        let commands = leaves.iter().map(|(kernel, _)| {
            let ((from, len), mut commands) = (kernel.source, Commands::default());
            let to = fetched.as_ref().map(|block| block.address());
            commands
                .before
                .extend(to.map(|to| op(&here, there, CopyRange { from, to, len })).transpose()?);
            kernel.add_to(&mut commands, to.unwrap_or(from));
            Ok(commands)
        });
        let commands: Vec<_> = commands.collect::<Result<_>>()?;
        let stream = self.stream(job, commands.iter().map(Commands::entries).sum()).await?;
        for ((OnDevice { target, .. }, _), commands) in leaves.iter().zip(&commands) {
            // SAFETY: the stream was acquired for this job. Both sides are in its buffers, or in memory that the
            // leaves use in turn and that is noted below.
            let submitted = unsafe { submit(job, &stream, commands, |_| target.leaf as usize) };
            fetched.iter().zip(job.last()).for_each(|(block, event)| block.note_use(event));
            submitted?;
            count(job, Route::Kernel, target.len, 1);
        }
        Ok(())
    }
}
