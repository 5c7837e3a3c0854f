//! Runs a leg's batches on several threads, with no barrier between them.
//!
//! A *lane* is a thread that takes the next batch, fills or drains a slot for it, and issues its copy. The job's own
//! thread is the first lane, and could do all of the work alone. It calls the others once, and passes on what they
//! have issued to the job.

mod helpers;
mod pipeline;

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Poll;
use std::time::{Duration, Instant};

use bufferry_backend::Stream;
use bufferry_backend::runtime::block_on_until;

use self::helpers::Answer;
pub(super) use self::helpers::Helpers;
use self::pipeline::{Pipeline, Step, Submission};
use super::job::Job;
use super::leg::Leg;
use super::ring::Slot;
use crate::order::{WaitMode, unregister_on_drop};
use crate::plan::{Batch, Direction};
use crate::{Error, Result};

/// How long a helper stays with a transfer that is held up. After that other transfers may have it.
const HELPERS_PATIENCE: Duration = Duration::from_secs(1);

/// The first lane. Dropping it stops the others, and leaves the job with all that was issued.
pub(super) struct Lanes<'a> {
    leg: &'a mut Leg,
    job: &'a mut Job,
    shared: Arc<Shared>,
    /// The leg is all of its job, so it defines the job's leaves or ends its reads.
    is_whole: bool,
    /// The batches and the groups that the job has been told of.
    reported: usize,
    concluded: usize,
}

struct Shared {
    pipeline: Pipeline,
    /// How many more helpers it could use.
    vacancies: AtomicUsize,
}

impl<'a> Lanes<'a> {
    /// For a leg that has acquired a stream.
    pub fn new(leg: &'a mut Leg, job: &'a mut Job, is_whole: bool) -> Result<Self> {
        let stream = Stream::clone(leg.stream.as_ref().ok_or(Error::Abandoned)?);
        job.check_issued(&stream)?;
        let staged = leg.batches.iter().map(|batch| batch.staged).sum();
        // One lane issues its batches in order.
        let is_ordered = leg.batches.iter().any(|batch| batch.goes_first);
        let vacancies =
            AtomicUsize::new(if is_ordered { 0 } else { leg.engine.sizes.lanes_for(staged) - 1 });
        // SAFETY: `drop` stops it and reports the rest, while the leg and the job are still borrowed.
        let pipeline = unsafe { Pipeline::new(leg, stream, job) };
        let shared = Arc::new(Shared { pipeline, vacancies });
        Ok(Self { leg, job, shared, is_whole, reported: 0, concluded: 0 })
    }

    /// Returns once an upload has been issued, or a download's host side has been written.
    pub async fn run(mut self) -> Result<()> {
        let (shared, mode) = (Arc::clone(&self.shared), self.job.mode);
        let (pipeline, mut spare) = (&shared.pipeline, None);
        // Staged bytes of a producer that failed must not reach the host side.
        let mut may_help = self.leg.direction == Direction::ToDevice
            || self.job.dependencies.producers().iter().all(|producer| producer.has_succeeded());
        // A task starts on its caller's thread, so that its copies are issued at once, but drains on its own.
        let mut may_drain = may_help && mode == WaitMode::Blocking;
        // A copy for each of many runs is long work too.
        let has_many_runs = pipeline.batches.iter().any(Batch::has_many_runs);
        loop {
            if has_many_runs {
                mode.yield_if_async().await;
            }
            if may_help {
                self.call_helpers();
            }
            let seen = pipeline.changes();
            let step = pipeline.step(spare.take(), may_drain);
            self.report();
            match step {
                Step::Issued => {}
                Step::Copied if !pipeline.has_work() => {}
                Step::Copied => mode.yield_if_async().await,
                Step::Arrived => {
                    mode.yield_if_async().await;
                    // A lost device may leave a producer without an outcome, so only a sound copy waits for one.
                    self.job.dependencies.producers_outcome(mode).await?;
                    (may_help, may_drain) = (true, true);
                }
                Step::WaitFor(event) if mode == WaitMode::Blocking => _ = event.wait(),
                Step::Ended(Ok(())) => return Ok(()),
                Step::Ended(Err(Error::Cancelled)) => return Err(Error::Cancelled),
                Step::Ended(failure) => {
                    return self.job.dependencies.check_producers().and(failure);
                }
                Step::WaitForLanes | Step::Exhausted if pipeline.changes_soon(seen) => {}
                step => spare = wait(pipeline, step, seen).await?,
            }
        }
    }

    fn call_helpers(&self) {
        let Shared { pipeline, vacancies } = &*self.shared;
        while vacancies.load(Ordering::Relaxed) > 0 && pipeline.has_work() {
            let lane = || {
                let shared = Arc::clone(&self.shared);
                move || shared.help()
            };
            match pipeline.channel().helpers.start(lane) {
                Answer::AllTaken => return,
                Answer::NoThread => {}
                Answer::Started => {
                    _ = self.leg.engine.counters.lanes_woken.fetch_add(1, Ordering::Relaxed)
                }
            }
            vacancies.fetch_sub(1, Ordering::Relaxed);
        }
    }

    /// Gives the job the submissions that continue those it has, so that each group gets its own.
    fn report(&mut self) {
        let count = self.shared.pipeline.batches.len();
        self.conclude_groups();
        while self.reported < count
            && let Some(submission) = self.shared.pipeline.take_submission(self.reported)
        {
            if !self.note(self.reported, submission) {
                return;
            }
            self.reported += 1;
            self.conclude_groups();
            if self.reported == count && self.leg.direction == Direction::FromDevice {
                self.end_reads();
            }
        }
    }

    /// Says whether all of the batch was issued.
    fn note(&mut self, position: usize, Submission { event, is_whole }: Submission) -> bool {
        let batch = &self.shared.pipeline.batches[position];
        self.job.touched |= self.leg.touches;
        if let Some(event) = event {
            self.job.note(event, &self.leg.tree, batch.runs[0].leaf);
        }
        if is_whole {
            self.leg.count_batch(self.job, batch);
        }
        is_whole
    }

    /// The job's end concludes the last group, after the stream has gone back.
    fn conclude_groups(&mut self) {
        while self.is_whole
            && let [group, _, ..] = &self.leg.groups[self.concluded..]
            && group.end_batch == self.reported
        {
            self.job.conclude_writes(self.concluded);
            self.concluded += 1;
        }
    }

    fn end_reads(&mut self) {
        self.leg.stream = None;
        if self.is_whole {
            self.job.end_reads();
            if self.shared.pipeline.batches.iter().all(|batch| batch.staged == 0) {
                self.job.ignore_cancellation();
            }
        }
    }
}

impl Drop for Lanes<'_> {
    fn drop(&mut self) {
        self.shared.pipeline.stop();
        for position in self.reported..self.shared.pipeline.batches.len() {
            if let Some(submission) = self.shared.pipeline.take_submission(position) {
                self.note(position, submission);
            }
        }
        if let Some(scratch) = self.leg.scratch.take() {
            self.job.own.points.iter().for_each(|event| scratch.note_use(event));
        }
    }
}

impl Shared {
    /// A further lane.
    fn help(&self) {
        let (pipeline, mut spare) = (&self.pipeline, None);
        loop {
            let seen = pipeline.changes();
            match pipeline.step(spare.take(), true) {
                Step::Issued | Step::Copied => {}
                Step::Exhausted | Step::Ended(_) => return,
                Step::WaitFor(event) if event.poll_briefly().is_some() => {}
                Step::WaitForLanes if pipeline.changes_soon(seen) => {}
                step => {
                    let waiting = unregister_on_drop(wait(pipeline, step, seen));
                    let Some(Ok(slot)) =
                        block_on_until(waiting, Some(Instant::now() + HELPERS_PATIENCE))
                    else {
                        self.vacancies.fetch_add(1, Ordering::Relaxed);
                        return;
                    };
                    spare = slot;
                }
            }
        }
    }
}

/// Waits for what `step` lacks, or for a change after the first `seen`. The next step reports a failed copy.
async fn wait(pipeline: &Pipeline, step: Step, seen: u64) -> Result<Option<Slot>> {
    let mut lacking = pin!(async {
        match step {
            Step::WaitForSlot(len) => return Ok(Some(pipeline.channel().ring.take(len).await?)),
            Step::WaitFor(event) => _ = WaitMode::Async.wait(&event).await,
            _ => std::future::pending().await,
        }
        Ok(None)
    });
    poll_fn(|cx| match pipeline.poll_change(seen, cx) {
        Poll::Ready(()) => Poll::Ready(Ok(None)),
        Poll::Pending => lacking.as_mut().poll(cx),
    })
    .await
}
