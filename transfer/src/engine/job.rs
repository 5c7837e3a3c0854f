//! A transfer that does not finish inline: what it waits for, what it holds, and what it has issued.
//!
//! A job owns its promises, and ends them in one place, also when it is dropped by a panic. Its work is a future
//! that borrows it, so cancelling is dropping that future.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::task::Context;
use std::time::Instant;

use bufferry_backend::{Block, Event, Frontier, Stream, SubmitError};
use bufferry_shape::Shape;
use smallvec::{SmallVec, smallvec};

use super::running::Registration;
use super::start::{Body, Buffers};
use super::streams::{Borrowed, Streams};
use super::trace::Trace;
use super::{Engine, HostHold};
use crate::buffer::{Blocks, BufferView, PendingWrite};
use crate::order::{
    Blame, CancelToken, Completion, DefinitionEvent, Dependencies, Issued, Label, Promise,
    Transfer, WaitMode, Work, block_until,
};
use crate::plan::Commands;
use crate::{Error, Result};

pub(super) struct Job {
    pub engine: Arc<Engine>,
    /// What it must follow.
    pub dependencies: Dependencies,
    /// What it has set going.
    pub own: Dependencies,
    pub mode: WaitMode,
    pub trace: Trace,
    /// Keeps the host side alive, unless that is borrowed by a caller who waits.
    pub hold: Option<HostHold>,
    /// The shape against which errors name leaves: the destination's, if it writes a buffer.
    pub tree: Shape,
    pub cancel: CancelToken,
    /// The whole job, and so also its read of a source. `None` once it has ended.
    done: Option<Promise>,
    /// The definitions of the leaves that it has yet to issue, in order, each with the group that it is issued in.
    writes: VecDeque<(usize, PendingWrite)>,
    /// Promises that stand for earlier work on the destination, which was not recorded when the job began.
    displaced: Vec<(Promise, Dependencies)>,
    /// It writes a buffer, and so ends when its copies are issued. A download waits for its own.
    defines: bool,
    /// It has begun to write.
    pub touched: bool,
    pub issued: SmallVec<[Issued; 1]>,
    /// The newest of those. Lanes may issue batches out of order.
    last: Option<Event>,
    /// The submissions before this one belong to writes that have been concluded.
    concluded: usize,
    /// Its entry with each manager whose buffers it uses. Those hold the buffers' memory.
    registrations: SmallVec<[Registration; 2]>,
}

impl Job {
    /// Takes on the memory of the buffers, and notes the read of the source. Until it [defines](Self::define) the
    /// destination, dropping it leaves that unchanged. `target` is the destination's engine.
    pub fn new(
        engine: &Arc<Engine>,
        target: &Arc<Engine>,
        buffers: &Buffers<'_, '_>,
        dependencies: Dependencies,
        trace: Trace,
    ) -> Result<Self> {
        let work = match buffers {
            Buffers::From(_) => Work::Download,
            Buffers::To(_) => Work::Upload,
            Buffers::Both(..) => Work::DeviceCopy,
        };
        let named = buffers.named();
        let (tree, done) =
            (named.tree().clone(), Promise::after(Label::new(work), dependencies.promised()));
        let enter = |engine, views: &[&BufferView<'_>]| {
            let mut blocks = Blocks::new();
            views.iter().for_each(|view| view.retain(&mut blocks));
            Registration::new(engine, done.completion(), &tree, &dependencies, blocks)
        };
        let registrations = match buffers {
            Buffers::Both(from, _) if Arc::ptr_eq(engine, target) => {
                smallvec![enter(engine, &[from, &named])?]
            }
            Buffers::Both(from, _) => smallvec![enter(engine, &[from])?, enter(target, &[&named])?],
            _ => smallvec![enter(engine, &[&named])?],
        };
        buffers.source().inspect(|from| from.note_read(done.completion()));
        let mut job = Self::detached(engine, tree, trace, CancelToken::new());
        (job.dependencies, job.done, job.registrations) = (dependencies, Some(done), registrations);
        Ok(job)
    }

    /// A job that follows nothing, holds nothing and promises nothing. It runs legs for one that does.
    pub fn detached(engine: &Arc<Engine>, tree: Shape, trace: Trace, cancel: CancelToken) -> Self {
        Self {
            engine: Arc::clone(engine),
            dependencies: Dependencies::default(),
            own: Dependencies::default(),
            mode: WaitMode::Async,
            trace,
            hold: None,
            tree,
            cancel,
            done: None,
            writes: VecDeque::new(),
            displaced: Vec::new(),
            defines: false,
            touched: false,
            issued: SmallVec::new(),
            last: None,
            concluded: 0,
            registrations: SmallVec::new(),
        }
    }

    /// Makes the job the definition of the destination, in groups of leaves that end at these positions in the tree.
    pub fn define(
        &mut self,
        buffers: &mut Buffers<'_, '_>,
        group_ends: impl IntoIterator<Item = usize>,
    ) {
        let Some((done, to)) = self.done.as_ref().zip(buffers.destination()) else { return };
        let (label, done) = (done.completion().label(), std::slice::from_ref(done.completion()));
        let mut leaves = to.as_view().leaves();
        self.defines = true;
        for (group, end) in group_ends.into_iter().enumerate() {
            let end = end.min(leaves.end);
            to.redefine(
                std::mem::replace(&mut leaves.start, end)..end,
                &mut self.displaced,
                || Promise::after(label, done),
                |write| self.writes.push_back((group, write)),
            );
        }
    }

    /// The user's handle. It is ready only when the leaves' own events are too.
    pub fn transfer(&self) -> Transfer {
        let completions = self.completions().cloned().collect();
        let device = self.registrations.last().map_or(&self.engine.device, Registration::device);
        Transfer::new(DefinitionEvent::new(device, completions).of_job(&self.cancel))
    }

    /// Its own, and then those of the leaves that it defines.
    pub fn completions(&self) -> impl Iterator<Item = &Completion> {
        let promises = self.done.iter().chain(self.writes.iter().map(|(_, write)| &write.promise));
        promises.map(Promise::completion)
    }

    /// Runs `body` as a task, until it ends or the job is cancelled. An `async fn` would store the job twice in its future.
    pub fn run(mut self, body: Body) -> impl Future<Output = ()> {
        let (cancel, trace) = (self.cancel.clone(), self.trace.clone());
        self.hold.iter_mut().for_each(|hold| hold.accept(&self.engine.device));
        async move {
            let result = {
                let mut work = pin!(body.run(&mut self));
                let poll = move |cx: &mut Context<'_>| {
                    let _entered = trace.enter();
                    work.as_mut().poll(cx)
                };
                cancel.guard(poll).await
            };
            self.finish(result);
        }
    }

    /// Runs `body` on the caller's thread, and cancels the job at the deadline.
    pub fn run_blocking(
        mut self,
        deadline: Option<Instant>,
        body: impl AsyncFnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let result = self.block_on(deadline, body);
        let is_late = matches!(result, Err(Error::TimedOut));
        if is_late {
            self.cancel.cancel();
        }
        self.finish(if is_late { Err(Error::Cancelled) } else { result.clone() });
        result
    }

    /// Runs a step on the caller's thread.
    pub fn block_on(
        &mut self,
        deadline: Option<Instant>,
        step: impl AsyncFnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let trace = self.trace.clone();
        let _entered = trace.enter();
        let result = block_until(deadline, async |mode| {
            self.mode = mode;
            step(self).await
        });
        self.mode = WaitMode::Async;
        result
    }

    /// Its entry with the manager that started it.
    pub fn registration(&self) -> &Registration {
        &self.registrations[0]
    }

    /// The memory of the buffers that it uses.
    pub fn blocks(&self) -> Blocks {
        self.registrations.iter().flat_map(Registration::blocks).collect()
    }

    /// Where to keep the pinned blocks that it uses directly, if the host side allows that.
    pub fn pinned(&mut self) -> Option<&mut Vec<Block>> {
        self.hold.as_mut()?.pinned()
    }

    /// Parks until all that it must follow is on a stream.
    pub async fn wait_for_records(&mut self) -> Result<()> {
        if !self.dependencies.is_recorded() {
            self.dependencies.check_producers()?;
        }
        Registration::park(&self.registrations, self.dependencies.recorded()).await
    }

    /// Parks until all that it must follow has stopped. That must have been recorded.
    pub async fn wait_for_dependencies(&mut self) -> Result<()> {
        Registration::park(&self.registrations, self.dependencies.reached(self.mode)).await?
    }

    /// A stream that can take so many operations behind the dependencies, which must have been recorded. It may wait:
    /// for them, and then for its turn.
    pub async fn acquire_stream(&mut self, streams: &Streams, ops: usize) -> Result<Borrowed> {
        self.dependencies.check_producers()?;
        let is_open = self.dependencies.points.refresh();
        if let Some(stream) = streams.try_borrow(&self.dependencies.points)?
            && (is_open || stream.has_room_for(ops))
        {
            return Ok(stream);
        }
        self.wait_for_dependencies().await?;
        self.dependencies.check_producers()?;
        Ok(streams.borrow().await?)
    }

    /// Call this before each write of the destination. After it, a cancellation cannot leave the old value.
    pub fn touch(&mut self) -> Result<()> {
        if self.cancel.is_cancelled() {
            return Err(Error::Cancelled);
        }
        self.touched = true;
        Ok(())
    }

    /// Submits operations behind the dependencies, unless an earlier submission is known to have failed.
    /// `blame` names the leaf of each.
    ///
    /// # Safety
    /// The dependencies are recorded, and `stream` can follow them. Each range is in the job's buffers or its host
    /// side, or else stays valid and free of conflicting use until [`last`](Self::last) is reached.
    pub unsafe fn submit(
        &mut self,
        stream: &Stream,
        commands: &Commands,
        tree: &Shape,
        blame: impl Fn(usize) -> usize,
    ) -> Result<()> {
        self.check_issued(stream)?;
        let is_behind = self.last().is_some_and(|last| last.stream_id() == stream.id());
        let after = if is_behind { &Frontier::default() } else { &self.dependencies.points };
        // SAFETY: the caller's promise. `finish` notes the use of the buffers' memory.
        let (event, outcome) = unsafe { submit(stream, after, commands, tree, &blame) };
        if let Some(event) = event {
            self.note(event, tree, blame(0));
        }
        outcome
    }

    /// Fails if one of its submissions is known to have failed on `stream`.
    pub fn check_issued(&self, stream: &Stream) -> Result<()> {
        if stream.has_failed() { self.issued.iter().try_for_each(Issued::check) } else { Ok(()) }
    }

    /// Makes a submission the job's own. If it fails, the error names `leaf` of `tree`.
    pub fn note(&mut self, event: Event, tree: &Shape, leaf: usize) {
        self.note_with(event, || Blame::Copy { tree: tree.clone(), leaf });
    }

    pub fn note_with(&mut self, event: Event, blame: impl FnOnce() -> Blame) {
        self.own.points.insert(&event);
        if !self.last().is_some_and(|last| last.covers(&event)) {
            self.last = Some(event.clone());
        }
        // Where one event answers for several, a waiter has only that one to ask about.
        match self.issued[self.concluded..].last_mut().map(|issued| &mut issued.event) {
            Some(known) if event.fails_only_with_device() && known.covers(&event) => {}
            Some(known) if known.fails_only_with_device() && event.covers(known) => *known = event,
            _ => self.issued.push(Issued { event, blame: blame() }),
        }
    }

    /// Its newest submission.
    pub fn last(&self) -> Option<&Event> {
        self.last.as_ref()
    }

    /// Says that only the device has work left, so that a cancellation would gain nothing.
    pub fn ignore_cancellation(&self) {
        self.cancel.ignore();
    }

    /// Tells later writers that it has issued its last read of the source.
    pub fn end_reads(&self) {
        self.done.iter().for_each(|done| done.record(self.own.points.clone()));
    }

    /// Defines the leaves of the groups up to `last`, whose copies have all been issued.
    pub fn conclude_writes(&mut self, last: usize) {
        let own = &self.issued[std::mem::replace(&mut self.concluded, self.issued.len())..];
        let points =
            if self.issued.is_empty() { &self.dependencies.points } else { &self.own.points };
        let (producers, queue) = (self.dependencies.producers(), &self.engine.outcomes);
        let count = self.writes.partition_point(|(group, _)| *group <= last);
        let mut promises = self.writes.drain(..count).map(|(_, write)| write.keep());
        let Some(first) = promises.next() else { return };
        // The others take the first one's outcome, so that the producers are looked at once.
        let outcome = [first.completion().clone()];
        first.conclude(points.clone(), producers, own, queue);
        promises.for_each(|promise| promise.conclude(points.clone(), &outcome, &[], queue));
    }

    /// Ends the job. Its memory goes first, since whoever is told may want that at once.
    pub fn finish(&mut self, result: Result<()>) {
        let Some(done) = self.done.take() else { return };
        self.own.refresh();
        self.registrations.iter().for_each(|entry| entry.release_blocks(&self.own.points));
        std::mem::take(&mut self.trace).keep_until(&self.engine, self.last());
        match &result {
            Ok(()) => self.conclude_writes(usize::MAX),
            Err(error) => self.fail_writes(error),
        }

        for (promise, displaced) in self.displaced.drain(..) {
            promise.record_after(displaced, &self.engine.outcomes);
        }

        let ending = Ending {
            engine: Arc::clone(&self.engine),
            producers: if self.defines { self.dependencies.producers().into() } else { Vec::new() },
            registrations: std::mem::take(&mut self.registrations),
            issued: std::mem::take(&mut self.issued),
            awaits_copies: self.defines,
            own: std::mem::take(&mut self.own),
            done,
        };
        match (self.hold.take(), self.last.take()) {
            (Some(hold), Some(last)) if hold.uses_dma() => {
                ending.done.record(ending.own.points.clone());
                self.engine.outcomes.spawn_started(async move {
                    ending.tell(hold.release_after(last, result).await);
                });
            }
            (Some(hold), _) => ending.tell(hold.release(result)),
            (None, _) => ending.tell(result),
        }
    }

    /// Leaves that a cancelled job never touched keep their old definition. The others fail.
    fn fail_writes(&mut self, error: &Error) {
        // The error may also be that of a producer that was cancelled.
        let restores =
            self.cancel.is_cancelled() && matches!(error, Error::Cancelled) && !self.touched;
        let queue = &self.engine.outcomes;
        for (_, write) in self.writes.drain(..) {
            if let Err(promise) = if restores { write.withdraw(queue) } else { Err(write.keep()) } {
                promise.fail_after(error.clone(), self.own.clone(), queue);
            }
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.finish(Err(Error::Abandoned));
    }
}

/// Gives the event that follows whatever was enqueued, and an error that names the leaf of a refused operation.
///
/// # Safety
/// As [`Stream::submit`]. There is at least one operation.
#[inline]
pub(super) unsafe fn submit(
    stream: &Stream,
    after: &Frontier,
    commands: &Commands,
    tree: &Shape,
    blame: impl Fn(usize) -> usize,
) -> (Option<Event>, Result<()>) {
    let Commands { before, transforms, then } = commands;
    // SAFETY: the caller's promise.
    let submitted = unsafe {
        match transforms.is_empty() && then.is_empty() {
            true => stream.submit(after, before),
            false => stream.submit_transforms(after, before, transforms, then),
        }
    };
    match submitted {
        Ok(event) => (Some(event), Ok(())),
        Err(SubmitError { cause, position, enqueued, .. }) => {
            (enqueued, Err(Error::copy(tree, blame(position.min(commands.len() - 1)), cause)))
        }
    }
}

/// What is left of a job until its host side has been released.
struct Ending {
    engine: Arc<Engine>,
    done: Promise,
    own: Dependencies,
    producers: Vec<Completion>,
    issued: SmallVec<[Issued; 1]>,
    /// The outcome of its copies is still to be learned.
    awaits_copies: bool,
    registrations: SmallVec<[Registration; 2]>,
}

impl Ending {
    fn tell(self, result: Result<()>) {
        drop(self.registrations);
        let queue = &self.engine.outcomes;
        match result {
            Ok(()) if self.awaits_copies => {
                self.done.conclude(self.own.points, &self.producers, &self.issued, queue)
            }
            Ok(()) => self.done.settle(Ok(())),
            Err(error) => self.done.fail_after(error, self.own, queue),
        }
    }
}
