//! What a user sees of a whole load or save: its progress, its deadline and its outcome.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Instant;

use bufferry_backend::runtime::{Mutex, WorkQueue, contain_panic};
use bufferry_literal::checkpoint::{Summary, Writer};

use crate::engine::Engine;
use crate::order::{CancelToken, Completion, DefinitionEvent, Dependencies, Label, Promise, Work};
use crate::{Error, Result};

/// How far a load or a save has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The bytes of tensors that have been read from the files, or written to them.
    pub bytes: u64,
    /// The same, when all has gone well.
    pub total_bytes: u64,
}

type Callback = Box<dyn FnMut(Progress) + Send>;

/// What a user may add to a load or a save.
#[derive(Default)]
pub(crate) struct Controls {
    pub progress: Option<Callback>,
    pub deadline: Option<Instant>,
}

/// The first failure of a whole transfer, and the means to stop it.
pub(super) struct Verdict {
    pub cancel: CancelToken,
    failure: Mutex<Option<Error>>,
}

impl Verdict {
    pub fn new() -> Self {
        Self { cancel: CancelToken::new(), failure: Mutex::default() }
    }

    /// The transfer fails, but goes on.
    pub fn fail(&self, error: &Error) {
        self.failure.lock().get_or_insert_with(|| error.clone());
    }

    pub fn stop(&self, error: &Error) {
        self.fail(error);
        self.cancel.cancel();
    }

    fn so_far(&self) -> Result<()> {
        self.failure.lock().clone().map_or(Ok(()), Err)
    }

    fn may_go_on(&self) -> Result<()> {
        self.so_far().and(if self.cancel.is_cancelled() { Err(Error::Cancelled) } else { Ok(()) })
    }
}

/// Dropping it, after the last tensor, ends the transfer.
pub(super) struct Ending {
    engine: Arc<Engine>,
    pub verdict: Arc<Verdict>,
    /// `None` once it is being dropped.
    report: Option<Report>,
    /// `None` in a load.
    save: Option<Commit>,
}

/// What is left of a save after its last tensor.
struct Commit {
    writer: Writer,
    summaries: Mutex<Vec<Summary>>,
    /// Its reads of all buffers.
    read: Promise,
}

/// Tells the user.
struct Report {
    done: Promise,
    meter: Option<Arc<Meter>>,
}

/// Passes progress on to the callback thread. While one call waits there, no other is queued.
struct Meter {
    bytes: AtomicU64,
    total_bytes: u64,
    is_queued: AtomicBool,
    /// It is taken out while it runs.
    callback: Mutex<Option<Callback>>,
    callbacks: WorkQueue,
}

impl Ending {
    pub fn of_load(engine: &Arc<Engine>, verdict: &Arc<Verdict>, jobs: &[Completion]) -> Self {
        Self::new(engine, verdict, jobs, None)
    }

    /// It also gives the completion of the save's reads.
    pub fn of_save(
        engine: &Arc<Engine>,
        verdict: &Arc<Verdict>,
        jobs: &[Completion],
        writer: Writer,
        tensors: usize,
    ) -> (Self, Completion) {
        let read = Promise::after(Label::new(Work::Download), jobs);
        let (completion, summaries) =
            (read.completion().clone(), vec![Summary::default(); tensors]);
        let save = Commit { writer, summaries: Mutex::new(summaries), read };
        (Self::new(engine, verdict, jobs, Some(save)), completion)
    }

    fn new(
        engine: &Arc<Engine>,
        verdict: &Arc<Verdict>,
        jobs: &[Completion],
        save: Option<Commit>,
    ) -> Self {
        let work = if save.is_some() { Work::Download } else { Work::Upload };
        // Until `watch` says otherwise, its end may have to follow a progress callback.
        let done = Promise::by_user(Label::new(work));
        done.also_after(jobs);
        let report = Some(Report { done, meter: None });
        Self { engine: Arc::clone(engine), verdict: Arc::clone(verdict), report, save }
    }

    pub fn done(&self) -> &Completion {
        self.report.as_ref().expect("it has not been dropped").done.completion()
    }

    pub fn watch(&mut self, Controls { progress, deadline }: Controls, total_bytes: u64) {
        if let Some(deadline) = deadline {
            self.stop_at(deadline);
        }
        let Some(report) = &mut self.report else { return };
        if progress.is_none() {
            return report.done.hand_over(&[]);
        }
        let (bytes, is_queued) = Default::default();
        let (callback, callbacks) = (Mutex::new(progress), self.engine.device.callbacks().clone());
        report.meter = Some(Arc::new(Meter { bytes, total_bytes, is_queued, callback, callbacks }));
    }

    fn stop_at(&self, deadline: Instant) {
        if Instant::now() >= deadline {
            return self.verdict.stop(&Error::TimedOut);
        }
        let done = DefinitionEvent::new(&self.engine.device, [self.done().clone()].into());
        let verdict = Arc::clone(&self.verdict);
        let wait = move || {
            if matches!(done.wait_deadline(deadline), Err(Error::TimedOut)) {
                verdict.stop(&Error::TimedOut);
            }
        };
        if let Err((_, cause)) = WorkQueue::new("bufferry-deadline").try_push(Box::new(wait)) {
            let refusal = format!("a deadline needs a thread, and none can be started: {cause}");
            self.verdict.stop(&Error::InvalidUse(refusal));
        }
    }

    pub fn advance(&self, bytes: u64) {
        let Some(meter) = self.report.as_ref().and_then(|report| report.meter.as_ref()) else {
            return;
        };
        meter.bytes.fetch_add(bytes, Ordering::Relaxed);
        if !meter.is_queued.swap(true, Ordering::AcqRel) {
            let queued = Arc::clone(meter);
            meter.callbacks.push(move || queued.call());
        }
    }

    /// Keeps what a save's header will say of the tensor at `position`.
    pub fn summarize(&self, position: usize, summary: Summary) {
        if let Some(Commit { summaries, .. }) = &self.save {
            summaries.lock()[position] = summary;
        }
    }
}

impl Drop for Ending {
    fn drop(&mut self) {
        let Some(report) = self.report.take() else { return };
        let Some(Commit { writer, mut summaries, read }) = self.save.take() else {
            return report.tell(self.verdict.so_far(), &self.engine);
        };
        settle(read, self.verdict.so_far(), &self.engine.outcomes);
        let (engine, verdict) = (Arc::clone(&self.engine), Arc::clone(&self.verdict));
        self.engine.file_threads.syncs().push(move || {
            report.tell(writer.commit(summaries.get_mut(), || verdict.may_go_on()), &engine);
        });
    }
}

impl Report {
    /// The outcome follows the last call of the callback, and its destructor.
    fn tell(self, outcome: Result<()>, engine: &Engine) {
        let (Self { done, meter }, outcomes) = (self, engine.outcomes.clone());
        let Some(meter) = meter else { return settle(done, outcome, &outcomes) };
        engine.device.callbacks().push(move || {
            meter.call();
            let callback = meter.callback.lock().take();
            contain_panic(|| drop(callback));
            settle(done, outcome, &outcomes);
        });
    }
}

/// For work that leaves nothing on a stream.
fn settle(promise: Promise, outcome: Result<()>, queue: &WorkQueue) {
    match outcome {
        Ok(()) => promise.settle(Ok(())),
        Err(error) => promise.fail_after(error, Dependencies::default(), queue),
    }
}

impl Meter {
    fn call(&self) {
        self.is_queued.swap(false, Ordering::AcqRel);
        let Some(mut callback) = self.callback.lock().take() else { return };
        let bytes = self.bytes.load(Ordering::Relaxed);
        contain_panic(|| callback(Progress { bytes, total_bytes: self.total_bytes }));
        *self.callback.lock() = Some(callback);
    }
}
