//! The side of a completion that resolves it.

use bufferry_backend::Frontier;
use bufferry_backend::runtime::{Process, WorkQueue};

use super::completion::{Outcome, Submissions};
use super::{Completion, Dependencies, Issued, Label, WaitMode};
use crate::{Error, Result};

/// The right, and the duty, to resolve a [`Completion`].
///
/// Dropping it fails the outcome but gives no order, since only its owner knows what later work must follow.
/// So whatever owns one ends it in its own `Drop`.
#[derive(Debug)]
pub(crate) struct Promise {
    completion: Completion,
    process: Process,
}

impl Promise {
    /// Work that the library will issue once `earlier` has been recorded.
    pub fn after(label: Label, earlier: &[Completion]) -> Self {
        let promise = Self::new(label, false);
        promise.also_after(earlier);
        promise
    }

    /// Work that goes on until the user ends it.
    pub fn by_user(label: Label) -> Self {
        Self::new(label, true)
    }

    /// Work that is over at `points`, and whose outcome is still to be given.
    #[inline]
    pub fn recorded(label: Label, points: Frontier) -> Self {
        Self { completion: Completion::at(label, points), process: Process::current() }
    }

    fn new(label: Label, needs_user: bool) -> Self {
        Self { completion: Completion::promised(label, needs_user), process: Process::current() }
    }

    pub fn completion(&self) -> &Completion {
        &self.completion
    }

    /// Says that it needs the user for as long as `earlier` does.
    pub fn also_after(&self, earlier: &[Completion]) {
        earlier.iter().for_each(|earlier| self.completion.inherit_user_wait(earlier));
    }

    /// The user has done their part of a promise made [by them](Self::by_user). It now waits only for `earlier`.
    pub fn hand_over(&self, earlier: &[Completion]) {
        self.also_after(earlier);
        self.completion.end_user_waits(1);
    }

    /// Gives the order.
    pub fn record(&self, points: Frontier) {
        self.completion.update(Some(points), Outcome::Pending);
    }

    /// Gives the order of `earlier`, once that has one, for work whose outcome nobody asks for.
    pub fn record_after(self, mut earlier: Dependencies, queue: &WorkQueue) {
        if earlier.refresh() {
            return self.record(earlier.points);
        }
        queue.spawn(async move {
            earlier.recorded().await;
            self.record(earlier.points);
        });
    }

    /// Gives the outcome. Success also says that the work is over.
    #[inline]
    pub fn settle(&self, outcome: Result<()>) {
        match outcome {
            Ok(()) => self.completion.succeed(),
            failure => self.completion.update(None, Outcome::Known(failure)),
        }
    }

    /// Gives both. The work fails if one of its `producers` does, or else one of its `own` submissions.
    pub fn conclude(
        self,
        points: Frontier,
        producers: &[Completion],
        own: &[Issued],
        queue: &WorkQueue,
    ) {
        let mut deciding = Submissions::new();
        let inherited = producers.iter().try_fold(true, |whole, producer| {
            Ok(whole && producer.collect_pending(&mut deciding)?)
        });
        let outcome = match inherited {
            Err(error) => Outcome::Known(Err(error)),
            Ok(true) if deciding.is_empty() && own.is_empty() => Outcome::Known(Ok(())),
            Ok(true) => {
                deciding.extend(own.iter().cloned());
                Outcome::Of(deciding)
            }
            Ok(false) => {
                self.record(points);
                let (producers, own) = (producers.to_vec(), own.to_vec());
                return queue
                    .spawn(async move { self.settle(first_failure(&producers, &own).await) });
            }
        };
        self.completion.update(Some(points), outcome);
    }

    /// [`conclude`](Self::conclude) for work that is one submission.
    #[inline]
    pub fn conclude_with(self, own: Issued, producers: &[Completion], queue: &WorkQueue) {
        let points = own.event.clone().into();
        if !producers.is_empty() {
            return self.conclude(points, producers, &[own], queue);
        }
        self.completion.update(Some(points), Outcome::Of([own].into()));
    }

    /// Fails at once, but gives the order only when `earlier` has its own: later work must still follow that.
    pub fn fail_after(self, error: Error, mut earlier: Dependencies, queue: &WorkQueue) {
        if earlier.refresh() {
            // Both at once, so that whoever learns of the failure finds the order too.
            return self.completion.update(Some(earlier.points), Outcome::Known(Err(error)));
        }
        self.settle(Err(error));
        self.record_after(earlier, queue);
    }

    /// Stands for the work in `earlier`, and adds none.
    pub fn end_with(self, mut earlier: Dependencies, queue: &WorkQueue) {
        if earlier.refresh() {
            return self.conclude(earlier.points.clone(), earlier.producers(), &[], queue);
        }
        let later = queue.clone();
        queue.spawn(async move {
            earlier.recorded().await;
            self.end_with(earlier, &later);
        });
    }
}

async fn first_failure(producers: &[Completion], own: &[Issued]) -> Result<()> {
    for producer in producers {
        producer.outcome(WaitMode::Async).await?;
    }
    for issued in own {
        issued.outcome(WaitMode::Async).await?;
    }
    Ok(())
}

impl Drop for Promise {
    fn drop(&mut self) {
        if !self.completion.has_succeeded() && !self.process.has_forked() {
            self.completion.abandon();
        }
    }
}
