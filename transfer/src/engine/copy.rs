//! Copies between buffers: on one device, between peers, by a registered function, or through the host.

use std::sync::Arc;

use bufferry_backend::runtime::{contain_panic, yield_now};
use bufferry_backend::{Address, Fault, FaultKind, Frontier, Op, Stream};
use bufferry_shape::Shape;

use super::Engine;
use super::download::Part;
use super::job::Job;
use super::leg::Leg;
use super::registry::{CopyFunction, CopyRange};
use super::relay::relay;
use super::start::{Buffers, Request, Task};
use super::streams::Streams;
use crate::buffer::{BufferView, BufferViewMut};
use crate::order::{Blame, Issued, Label, Promise, WaitMode, Work};
use crate::plan::{CopyPlan, Direction, Plan, Reshaped, Run};
use crate::{Error, Operation, Result, Route};

/// A copy whose job is started by the source's engine.
pub(super) struct BufferCopy {
    plan: CopyPlan,
    target: Arc<Engine>,
    source_tree: Shape,
    /// What copies the plan's direct runs: these operations, or else the function.
    ops: Vec<Op>,
    function: Option<Arc<CopyFunction>>,
    stream: Option<Streams>,
}

impl<'r, 'b> Request<'r, 'b> {
    /// A copy from a buffer of `source`'s device to one of `target`'s. `stream` is either device's.
    pub fn copy(
        (source, from): (&Engine, &'r BufferView<'r>),
        (target, to): (&Arc<Engine>, &'r mut BufferViewMut<'b>),
        stream: Option<&Stream>,
        relayed: bool,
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
        let plan = CopyPlan::new(from, &to.as_view(), route)?;
        let ops = plan.direct.iter().filter(|_| function.is_none()).map(|run| {
            let CopyRange { from, to, len } = range(run);
            let op = if here == there {
                Some(Op::Copy { from, to, len })
            } else {
                there.peer_copy(here, from, to, len)
            };
            op.ok_or_else(|| Error::InvalidUse(format!("{there} has lost its access to {here}")))
        });
        let copy = BufferCopy {
            ops: ops.collect::<Result<_>>()?,
            function: function.filter(|_| !plan.direct.is_empty()),
            plan,
            target: Arc::clone(target),
            source_tree: from.tree().clone(),
            stream: stream.cloned().map(Streams::Fixed),
        };
        Ok(Self { buffers: Buffers::Both(from, to), hold: None, task: Task::Copy(Box::new(copy)) })
    }
}

fn range(run: &Run) -> CopyRange {
    CopyRange { from: run.host(Address::default()), to: run.device, len: run.len }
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
        let needs_host =
            self.function.is_some() || !self.plan.reshaped.is_empty() || self.plan.relayed().0 > 0;
        if needs_host || self.ops.is_empty() {
            job.wait_for_dependencies().await?;
            job.dependencies.producers_outcome(job.mode).await?;
        }
        if needs_host {
            // The task began on its caller's thread.
            yield_now().await;
            // Boxed, since its state would otherwise make up most of every job's.
            Box::pin(self.through_host(job)).await?;
        }
        if !self.ops.is_empty() {
            let streams = self.stream.as_ref().unwrap_or(&self.target.across);
            let (stream, tree) =
                (job.acquire_stream(streams, self.ops.len()).await?, job.tree.clone());
            job.touch()?;
            // SAFETY: the stream was acquired for this job, and both sides of each operation are in its buffers.
            unsafe { job.submit(&stream, &self.ops, &tree, |op| self.plan.direct[op].leaf) }?;
        }
        if let Some(run) = self.plan.direct.first() {
            let bytes = self.plan.direct.iter().map(|run| run.len).sum();
            job.trace.count(
                &job.engine,
                Operation::DeviceToDevice,
                run.route,
                bytes,
                self.plan.direct.len(),
            );
        }
        Ok(())
    }

    /// Issues the leaves that need the host. The dependencies have stopped.
    async fn through_host(&mut self, job: &mut Job) -> Result<()> {
        if let Some(function) = self.function.take() {
            self.call(job, function).await?;
        }
        let (source, tree) = (Arc::clone(&job.engine), job.tree.clone());
        let (bytes, copies) = self.plan.relayed();
        // The job's buffers cover the pinned leaves that go by direct DMA, so these blocks need no keeping.
        let mut pinned = Vec::new();
        if self.plan.downloads.bytes > 0 {
            // SAFETY: the host side is the destination's memory, which the job has to itself.
            let leg = unsafe {
                Leg::new(
                    &source,
                    Direction::FromDevice,
                    &self.source_tree,
                    std::mem::take(&mut self.plan.downloads),
                )
            };
            Leg { touches: true, ..uncounted(leg) }
                .download(job, Part::OfCopy { pinned: Some(&mut pinned) })
                .await?;
        }
        if self.plan.uploads.bytes > 0 {
            let plan = std::mem::take(&mut self.plan.uploads);
            // SAFETY: the host side is the source's memory, which the job's read keeps writers away from.
            let mut leg =
                uncounted(unsafe { Leg::upload(&self.target, &tree, plan, Some(&mut pinned)) });
            leg.acquire(job).await?;
            leg.send_part(job).await?;
        }
        if self.plan.relay[0].bytes > 0 {
            let plans = std::mem::take(&mut self.plan.relay);
            // SAFETY: the plans were made for the job's two buffers.
            unsafe { relay(job, plans, &self.source_tree, &self.target) }.await?;
        }
        job.trace.count(&source, Operation::DeviceToDevice, Route::Relayed, bytes, copies);
        for leaf in &self.plan.reshaped {
            self.reshape(job, leaf).await?;
        }
        Ok(())
    }

    /// Runs a registered function on its own thread. That cannot be cancelled, so it holds the buffers' memory
    /// itself, and later work follows it even if the job has ended.
    async fn call(&self, job: &mut Job, function: Arc<CopyFunction>) -> Result<()> {
        job.touch()?;
        let ranges: Vec<_> = self.plan.direct.iter().map(range).collect();
        let (tree, leaf) = (job.tree.clone(), self.plan.direct.first().map_or(0, |run| run.leaf));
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

    /// An ordinary download and upload, which count as such.
    async fn reshape(&self, job: &mut Job, [from, to]: &[Reshaped; 2]) -> Result<()> {
        let (source, target, from, to) =
            (Arc::clone(&job.engine), &self.target, from.side(), to.side());
        let shape = from.shape.to_host_shape();
        let mut literal = job.allocate_literal(&shape).await?;
        let plan = Plan::download(&source.plans, &shape, literal.leaves_mut(), &from)?;
        // SAFETY: the literal outlasts both legs, and is only staged.
        unsafe { Leg::new(&source, Direction::FromDevice, from.tree, plan) }
            .download(job, Part::OfCopy { pinned: None })
            .await?;
        let plan = Plan::upload_again(&target.plans, &shape, literal.as_literal().leaves(), &to)?;
        // SAFETY: as above.
        let mut leg = unsafe { Leg::upload(target, to.tree, plan, None) };
        leg.acquire(job).await?;
        leg.send_part(job).await
    }
}

pub(super) fn uncounted(leg: Leg) -> Leg {
    Leg { is_counted: false, ..leg }
}
