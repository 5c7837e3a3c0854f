//! Copies between buffers: on one device, between peers, by a registered function, or through the host.

mod kernel;
mod through_host;

use std::sync::Arc;

use bufferry_backend::runtime::{contain_panic, yield_now};
use bufferry_backend::{Address, Device, Event, Fault, FaultKind, Frontier, Op, Stream};
use bufferry_shape::Shape;

use super::Engine;
use super::job::Job;
use super::registry::{CopyFunction, CopyRange};
use super::start::{Buffers, Request, Task};
use super::streams::{Borrowed, Streams};
use crate::buffer::{BufferView, BufferViewMut};
use crate::order::{Blame, Issued, Label, Promise, WaitMode, Work};
use crate::plan::{Casts, Commands, CopyPlan, FEW_ENTRIES, MOST_RUNS, Run, Segment};
use crate::{Error, Operation, Result, Route};

/// What a call chose for its copy.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct CopyChoices<'a> {
    /// It is either device's.
    pub stream: Option<&'a Stream>,
    pub relayed: bool,
    pub casts: Casts,
}

/// A copy whose job is started by the source's engine.
pub(super) struct BufferCopy {
    plan: CopyPlan,
    target: Arc<Engine>,
    source_tree: Shape,
    /// How bytes go between the devices' own memories.
    route: Route,
    /// What copies the plan's direct runs: these operations, or else the function.
    commands: Commands,
    function: Option<Arc<CopyFunction>>,
    stream: Option<Streams>,
}

impl<'r, 'b> Request<'r, 'b> {
    /// A copy from a buffer of `source`'s device to one of `target`'s. The two share no byte.
    pub fn copy(
        (source, from): (&Engine, &'r BufferView<'r>),
        (target, to): (&Arc<Engine>, &'r mut BufferViewMut<'b>),
        CopyChoices { stream, relayed, casts }: CopyChoices<'_>,
    ) -> Result<Self> {
        let (here, there) = (&source.device, &target.device);
        let registered =
            || source.registry.find(here, there).or_else(|| target.registry.find(here, there));
        let function = (here != there && !relayed).then(registered).flatten();
        let route = match function {
            Some(_) => Some(Route::Registered),
            None if relayed => None,
            None if here == there => Some(Route::OnDevice),
            None => there.can_copy_from(here).then_some(Route::Peer),
        };
        let plan = CopyPlan::new(from, &to.as_view(), route, casts)?;
        let ops = plan
            .direct
            .iter()
            .filter(|_| function.is_none())
            .map(|run| op(here, there, range(run)));
        let copy = BufferCopy {
            commands: Commands { before: ops.collect::<Result<_>>()?, ..Commands::default() },
            function: function.filter(|_| !plan.direct.is_empty() || plan.scattered.is_some()),
            plan,
            target: Arc::clone(target),
            source_tree: from.tree().clone(),
            route: route.unwrap_or(Route::Relayed),
            stream: stream.cloned().map(Streams::Fixed),
        };
        Ok(Self { buffers: Buffers::Both(from, to), hold: None, task: Task::Copy(Box::new(copy)) })
    }
}

fn range(run: &Run) -> CopyRange {
    CopyRange { from: run.host(Address::default()), to: run.device, len: run.len }
}

/// The ranges of a region that has gaps, so many at a time.
fn ranges_in_batches(segment: &Segment) -> impl Iterator<Item = Vec<CopyRange>> {
    let pieces = segment.host_runs(0..segment.len).paired(segment.device_runs(0..segment.len));
    let mut ranges = pieces.map(|(from, to, len)| CopyRange { from, to, len });
    std::iter::from_fn(move || {
        Some(Vec::from_iter(ranges.by_ref().take(MOST_RUNS))).filter(|it| !it.is_empty())
    })
}

fn op(here: &Device, there: &Device, CopyRange { from, to, len }: CopyRange) -> Result<Op> {
    let lost = || Error::InvalidUse(format!("{there} has lost its access to {here}"));
    there.peer_copy(here, from, to, len).ok_or_else(lost)
}

impl BufferCopy {
    pub fn bytes(&self) -> usize {
        self.plan.bytes
    }

    pub fn target(&self) -> &Arc<Engine> {
        &self.target
    }

    pub async fn run(mut self: Box<Self>, job: &mut Job) -> Result<()> {
        job.wait_for_records().await?;
        self.target.device.check()?;
        let by_kernel = self.take_kernels(job).await?;
        let needs_host =
            self.function.is_some() || !self.plan.reshaped.is_empty() || self.plan.relayed().0 > 0;
        let needs_stream = self.commands.len() + by_kernel.len() > 0
            || self.plan.scattered.is_some() && self.function.is_none();
        if needs_host || !needs_stream {
            job.wait_for_dependencies().await?;
            job.dependencies.producers_outcome(job.mode).await?;
        }
        if needs_host {
            // The task began on its caller's thread.
            yield_now().await;
            // Boxed, since its state would otherwise make up most of every job's.
            Box::pin(self.through_host(job)).await?;
        }
        if self.commands.len() > 0 {
            let stream = self.stream(job, self.commands.len()).await?;
            // SAFETY: the stream was acquired for this job, and both sides of each operation are in its buffers.
            unsafe { submit(job, &stream, &self.commands, |op| self.plan.direct[op].leaf) }?;
        }
        if !self.plan.direct.is_empty() {
            let bytes = self.plan.direct.iter().map(|run| run.len).sum();
            count(job, self.route, bytes, self.plan.direct.len());
        }
        if let Some((segment, _)) = &self.plan.scattered {
            Box::pin(self.copy_runs(job, segment)).await?;
        }
        if !by_kernel.is_empty() {
            Box::pin(self.launch(job, by_kernel)).await?;
        }
        Ok(())
    }

    async fn stream(&self, job: &mut Job, entries: usize) -> Result<Borrowed> {
        job.acquire_stream(self.stream.as_ref().unwrap_or(&self.target.across), entries).await
    }

    /// Copies a region that has gaps run by run, with at most two batches queued.
    async fn copy_runs(&self, job: &mut Job, segment: &Segment) -> Result<()> {
        let (here, there, leaf) =
            (job.engine.device.clone(), &self.target.device, segment.leaf as usize);
        let (mut stream, mut earlier) = (None, None);
        for ranges in ranges_in_batches(segment) {
            let (bytes, copies) = (ranges.iter().map(|range| range.len).sum(), ranges.len());
            if copies > FEW_ENTRIES {
                job.mode.yield_if_async().await;
            }
            if let Some(function) = &self.function {
                self.call(job, function, ranges, leaf).await?;
            } else {
                let before = ranges.into_iter().map(|range| op(&here, there, range));
                let commands =
                    Commands { before: before.collect::<Result<_>>()?, ..Commands::default() };
                let stream = match &stream {
                    Some(stream) => stream,
                    None => stream.insert(self.stream(job, copies).await?),
                };
                wait_for_room(job, &mut earlier).await;
                // SAFETY: the stream was acquired for this job, and both sides of each run are in its buffers.
                unsafe { submit(job, stream, &commands, |_| leaf) }?;
            }
            count(job, self.route, bytes, copies);
        }
        Ok(())
    }

    /// Runs a registered function on its own thread. That cannot be cancelled, so it holds the buffers' memory
    /// itself, and later work follows it even if the job has ended.
    async fn call(
        &self,
        job: &mut Job,
        function: &Arc<CopyFunction>,
        ranges: Vec<CopyRange>,
        leaf: usize,
    ) -> Result<()> {
        job.touch()?;
        let (function, tree) = (Arc::clone(function), job.tree.clone());
        let (source, target, blocks) =
            (Arc::clone(&job.engine), self.target.device.clone(), job.blocks());
        let promise = Promise::after(Label::new(Work::DeviceCopy), &[]);
        let called = promise.completion().clone();
        job.own.after(&called);
        job.engine.registry.queue.push(move || {
            let mut result =
                Err(Fault::new(FaultKind::Failed, "the registered copy function panicked"));
            contain_panic(|| result = function(&source.device, &target, &ranges));
            let event = result.unwrap_or_else(|fault| {
                promise.settle(Err(Error::copy(&tree, leaf, fault)));
                None
            });
            let issued = event.map(|event| Issued { event, blame: Blame::Copy { tree, leaf } });
            let mut points = Frontier::default();
            if let Some(Issued { event, .. }) = &issued {
                blocks.iter().for_each(|block| block.note_use(event));
                points.insert(event);
            }
            drop(blocks);
            promise.conclude(points, &[], issued.as_slice(), &source.outcomes);
        });
        called.outcome(WaitMode::Async).await
    }
}

/// Call this before each of a series of long submissions, so that few are queued at once. `earlier` starts as `None`.
async fn wait_for_room(job: &mut Job, earlier: &mut Option<Event>) {
    if let Some(oldest) = std::mem::replace(earlier, job.last().cloned()) {
        // A failure is reported with the job's other submissions.
        _ = job.mode.wait(&oldest).await;
    }
}

/// Writes the job's destination.
///
/// # Safety
/// As [`Job::submit`].
unsafe fn submit(
    job: &mut Job,
    stream: &Stream,
    commands: &Commands,
    blame: impl Fn(usize) -> usize,
) -> Result<()> {
    job.touch()?;
    let tree = job.tree.clone();
    // SAFETY: the caller's promise.
    unsafe { job.submit(stream, commands, &tree, blame) }
}

fn count(job: &Job, route: Route, bytes: usize, copies: usize) {
    job.trace.count(&job.engine, Operation::DeviceToDevice, route, bytes, copies);
}
