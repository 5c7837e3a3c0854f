//! All that one piece of work must wait for.

use std::future::poll_fn;
use std::time::Instant;

use bufferry_backend::{Frontier, Stream};
use smallvec::SmallVec;

use super::{Completion, Label, Promise, WaitMode, Work, block_until};
use crate::{Error, Result};

#[derive(Clone, Debug, Default)]
pub(crate) struct Dependencies {
    /// Earlier work that has no points yet.
    promised: Vec<Completion>,
    /// The points of the rest.
    pub points: Frontier,
    /// Work whose output is read, so that its failure is ours too.
    producers: SmallVec<[Completion; 1]>,
    /// Neighbouring leaves mostly share their completions, so the last one seen is not looked at again.
    last_followed: Option<Completion>,
}

impl Dependencies {
    /// Orders the work after `earlier`, however that ends.
    #[inline]
    pub fn after(&mut self, earlier: &Completion) {
        if earlier.has_succeeded()
            || self.last_followed.as_ref().is_some_and(|last| last.is(earlier))
        {
            return;
        }
        if !earlier.order_into(&mut self.points) {
            self.promised.push(earlier.clone());
        }
        self.last_followed = Some(earlier.clone());
    }

    /// Orders the work after `producer`, and fails it if that fails.
    #[inline]
    pub fn reads(&mut self, producer: &Completion) {
        if !producer.has_succeeded() && !self.producers.last().is_some_and(|last| last.is(producer))
        {
            self.after(producer);
            self.producers.push(producer.clone());
        }
    }

    /// The work whose failure is ours too.
    pub fn producers(&self) -> &[Completion] {
        &self.producers
    }

    /// The earlier work that had no points when it was last looked at.
    pub fn promised(&self) -> &[Completion] {
        &self.promised
    }

    /// At most two completions that stand for all of it, so that a chain of writes does not pass on a growing list.
    /// If that takes a new promise, the caller finds it in `promises` and must record it after its dependencies.
    pub fn condense(self, promises: &mut Vec<(Promise, Self)>) -> SmallVec<[Completion; 2]> {
        let label = || Label::new(Work::EarlierUse);
        if self.promised.len() > 1 {
            let promise = Promise::after(label(), &self.promised);
            let all = std::iter::once(promise.completion().clone()).collect();
            promises.push((promise, self));
            return all;
        }
        let recorded = (!self.points.is_reached()).then(|| Completion::at(label(), self.points));
        self.promised.into_iter().chain(recorded).collect()
    }

    /// Takes on all that `other` waits for.
    pub fn absorb(&mut self, other: &mut Self) {
        self.promised.append(&mut other.promised);
        self.producers.append(&mut other.producers);
        self.points.merge(&other.points);
    }

    #[inline]
    pub fn is_recorded(&self) -> bool {
        self.promised.is_empty()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.is_recorded() && self.producers.is_empty() && self.points.is_reached()
    }

    /// Takes in the points that have been recorded meanwhile, and says whether that is all.
    pub fn refresh(&mut self) -> bool {
        while self.promised.pop_if(|earlier| earlier.order_into(&mut self.points)).is_some() {}
        self.is_recorded()
    }

    /// Whether there is nothing left to wait for, and nothing failed. It never blocks.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.is_recorded()
            && self.points.refresh()
            && self.producers.iter().all(|producer| matches!(producer.status(), Some(Ok(()))))
    }

    pub fn needs_user(&self) -> bool {
        self.promised.iter().any(Completion::needs_user)
    }

    /// Waits until `points` covers all earlier work.
    pub async fn recorded(&mut self) {
        while let Some(earlier) = self.promised.last() {
            poll_fn(|cx| earlier.poll_order_into(&mut self.points, cx)).await;
            self.promised.pop();
        }
    }

    /// Waits until all recorded earlier work has stopped.
    pub async fn reached(&self, mode: WaitMode) -> Result<()> {
        for event in self.points.iter() {
            // Only order matters here, so the one error is a lost device.
            mode.wait(event)
                .await
                .or_else(|fault| if fault.is_fatal() { Err(fault) } else { Ok(()) })?;
        }
        Ok(())
    }

    /// Makes later work on `stream` follow all of it, and refuses if some of it needs the user.
    ///
    /// It blocks while the library is still issuing earlier work, and for work on another platform.
    pub fn hold_back(&mut self, stream: &Stream, deadline: Option<Instant>) -> Result<()> {
        if let Some(earlier) = self.promised.iter().find(|earlier| earlier.needs_user()) {
            return Err(Error::NotRecorded { waiting_for: earlier.label().to_string() });
        }
        if !self.refresh() {
            block_until(deadline, async |_| {
                self.recorded().await;
                Ok(())
            })?;
        }
        let mut elsewhere = Self::default();
        for event in self.points.iter().filter(|event| !stream.can_wait_for(event)) {
            elsewhere.points.insert(event);
        }
        if !elsewhere.points.is_reached() {
            block_until(deadline, async |mode| elsewhere.reached(mode).await)?;
        }
        self.check_producers()?;
        Ok(stream.wait_for(&self.points)?)
    }

    /// Fails if a producer is already known to have failed. It never blocks.
    #[inline(always)]
    pub fn check_producers(&self) -> Result<()> {
        self.producers.iter().try_for_each(|producer| producer.status().unwrap_or(Ok(())))
    }

    /// Waits for the producers' outcomes. Being ordered after work does not say that it went well.
    pub async fn producers_outcome(&self, mode: WaitMode) -> Result<()> {
        for producer in &self.producers {
            producer.outcome(mode).await?;
        }
        Ok(())
    }
}
