//! All that one piece of work must wait for.

use std::future::poll_fn;

use bufferry_backend::runtime::block_on;
use bufferry_backend::{Frontier, Stream};
use smallvec::SmallVec;

use super::{Pace, Signal};
use crate::{Error, Result};

#[derive(Clone, Debug, Default)]
pub(crate) struct Gate {
    /// Earlier work that has no points yet.
    promised: Vec<Signal>,
    /// The points of the rest.
    pub after: Frontier,
    /// Work whose output is read, so that its failure is ours too.
    producers: SmallVec<[Signal; 1]>,
    /// Neighbouring leaves mostly share their signals, so the last one seen is not looked at again.
    last_followed: Option<Signal>,
}

impl Gate {
    /// Orders the work after `earlier`, however that ends.
    #[inline]
    pub fn follow(&mut self, earlier: &Signal) {
        if earlier.has_succeeded()
            || self.last_followed.as_ref().is_some_and(|last| last.is(earlier))
        {
            return;
        }
        if !earlier.order_into(&mut self.after) {
            self.promised.push(earlier.clone());
        }
        self.last_followed = Some(earlier.clone());
    }

    /// Orders the work after `producer`, and fails it if that fails.
    #[inline]
    pub fn consume(&mut self, producer: &Signal) {
        if !producer.has_succeeded() && !self.producers.last().is_some_and(|last| last.is(producer))
        {
            self.follow(producer);
            self.producers.push(producer.clone());
        }
    }

    /// The work whose failure is ours too.
    pub fn producers(&self) -> &[Signal] {
        &self.producers
    }

    /// The earlier work that had no points when it was last looked at.
    pub fn promised(&self) -> &[Signal] {
        &self.promised
    }

    /// Takes on another gate's duties.
    pub fn absorb(&mut self, mut other: Self) {
        self.promised.append(&mut other.promised);
        self.producers.append(&mut other.producers);
        self.after.merge(&other.after);
    }

    #[inline]
    pub fn is_recorded(&self) -> bool {
        self.promised.is_empty()
    }

    /// Whether there is nothing left to wait for, and nothing failed. It never blocks.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.is_recorded()
            && self.after.refresh()
            && self.producers.iter().all(|producer| matches!(producer.status(), Some(Ok(()))))
    }

    pub fn needs_user(&self) -> bool {
        self.promised.iter().any(Signal::needs_user)
    }

    /// Waits until `after` covers all earlier work.
    pub async fn recorded(&mut self) {
        while let Some(earlier) = self.promised.last() {
            poll_fn(|cx| earlier.poll_order_into(&mut self.after, cx)).await;
            self.promised.pop();
        }
    }

    /// Waits until all recorded earlier work has stopped.
    pub async fn reached(&self, pace: Pace) -> Result<()> {
        for event in self.after.iter() {
            // Only order matters here, so the one error is a lost device.
            pace.wait(event)
                .await
                .or_else(|fault| if fault.is_fatal() { Err(fault) } else { Ok(()) })?;
        }
        Ok(())
    }

    /// Makes later work on `stream` follow the gate, which must not depend on the user.
    ///
    /// It blocks while the library is still issuing earlier work, and for work on another platform.
    pub fn hold_back(&mut self, stream: &Stream) -> Result<()> {
        if let Some(earlier) = self.promised.iter().find(|earlier| earlier.needs_user()) {
            return Err(Error::NotRecorded { waiting_for: earlier.label().to_string() });
        }
        if !self.is_recorded() {
            block_on(self.recorded());
        }
        if !self.after.iter().all(|event| stream.can_wait_for(event)) {
            block_on(self.reached(Pace::Caller))?;
        }
        self.check_producers()?;
        Ok(stream.wait_for(&self.after)?)
    }

    /// Fails if a producer is already known to have failed. It never blocks.
    pub fn check_producers(&self) -> Result<()> {
        self.producers.iter().try_for_each(|producer| producer.status().unwrap_or(Ok(())))
    }

    /// Waits for the producers' outcomes. Being ordered after work does not say that it went well.
    pub async fn producers_outcome(&self, pace: Pace) -> Result<()> {
        for producer in &self.producers {
            producer.outcome(pace).await?;
        }
        Ok(())
    }
}
