//! The user's view of when data is there.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use bufferry_backend::runtime::{block_on, block_on_until};
use bufferry_backend::{Device, Frontier, Stream};
use smallvec::SmallVec;

use super::{Gate, Pace, Signal};
use crate::{Error, Result};

/// Says when some leaves of a buffer hold their data, or why they never will.
///
/// It is *promised* while the producer has yet to reach a stream, then *recorded*, then complete or failed.
/// Transfers wait for it by themselves. It only observes, so dropping or forgetting it changes nothing.
///
/// ```
/// use bufferry::{Device, Literal, TransferManager};
///
/// let manager = TransferManager::new(Device::open_default()?);
/// let (buffer, mut producer) = manager.promise(&"u8[]".parse()?)?;
/// let ready = buffer.definition_event();
/// assert!(ready.status().is_none());
///
/// producer.fill([], Literal::scalar(&1u8))?;
/// ready.wait()?;
/// # Ok::<(), bufferry::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias = "BufferSequencingEvent")]
pub struct DefinitionEvent {
    device: Device,
    signals: SmallVec<[Signal; 1]>,
    /// The signals before this one have succeeded.
    next: usize,
}

impl DefinitionEvent {
    #[inline]
    pub(crate) fn new(device: &Device, signals: SmallVec<[Signal; 1]>) -> Self {
        Self { device: device.clone(), signals, next: 0 }
    }

    pub(crate) fn failed(device: &Device, error: Error) -> Self {
        Self::new(device, [Signal::failed(error)].into())
    }

    /// The outcome, if there is one yet. It never blocks.
    pub fn status(&self) -> Option<Result<()>> {
        if let Err(error) = self.check_process() {
            return Some(Err(error));
        }
        self.signals
            .iter()
            .map(Signal::status)
            .find(|status| !matches!(status, Some(Ok(()))))
            .unwrap_or(Some(Ok(())))
    }

    /// Blocks until there is an outcome.
    #[inline]
    pub fn wait(&self) -> Result<()> {
        if self.has_succeeded() {
            return Ok(());
        }
        self.check_may_block()?;
        self.wait_regardless()
    }

    /// Blocks until there is an outcome, or gives [`Error::TimedOut`] at the deadline.
    pub fn wait_deadline(&self, deadline: Instant) -> Result<()> {
        block_on_until(self.clone(), Some(deadline)).unwrap_or(Err(Error::TimedOut))
    }

    /// Calls `callback` once with the outcome, on the device's callback thread and outside every lock.
    pub fn on_ready(&self, callback: impl FnOnce(Result<()>) + Send + 'static) {
        self.then(self.clone(), callback);
    }

    /// Whether the producers have reached their streams, so that a device can be made to wait for them.
    pub fn is_recorded(&self) -> bool {
        self.check_process().is_ok()
            && self.signals.iter().all(|signal| signal.order_into(&mut Frontier::default()))
    }

    /// Resolves once the event [is recorded](Self::is_recorded). That says nothing of its outcome.
    pub fn recorded(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        let gate = self.gate();
        async move {
            gate?.recorded().await;
            Ok(())
        }
    }

    /// Blocks until the event [is recorded](Self::is_recorded), or gives [`Error::TimedOut`] at the deadline.
    pub fn wait_recorded(&self, deadline: Option<Instant>) -> Result<()> {
        self.check_process()?;
        check_may_block(&self.device, || deadline.is_none() && self.needs_user())?;
        block_on_until(self.recorded(), deadline).unwrap_or(Err(Error::TimedOut))
    }

    /// Makes later work on `stream` wait for the data, and refuses as [`Launch::read`](crate::Launch::read) does.
    ///
    /// It does not keep the memory alive, and a failure that the device reports later does not stop the stream.
    /// Use a launch or an [`Export`](crate::Export) for the first, and ask this event for the second.
    #[doc(alias = "WaitForEventOnStream")]
    pub fn hold_back(&self, stream: &Stream) -> Result<()> {
        self.gate()?.hold_back(stream)
    }

    pub(crate) fn gate(&self) -> Result<Gate> {
        self.check_process()?;
        let mut gate = Gate::default();
        self.signals.iter().for_each(|signal| gate.consume(signal));
        Ok(gate)
    }

    pub(super) fn then<T>(
        &self,
        outcome: impl Future<Output = Result<T>> + Send + 'static,
        callback: impl FnOnce(Result<T>) + Send + 'static,
    ) {
        match self.check_process() {
            // A forked child has no callback thread.
            Err(error) => callback(Err(error)),
            Ok(()) => self.device.callbacks().spawn(async move { callback(outcome.await) }),
        }
    }

    /// Waits even on the callback thread, for those who must not return while the work runs.
    pub(crate) fn wait_regardless(&self) -> Result<()> {
        self.check_process()?;
        let mut outcome = Ok(());
        for signal in &self.signals {
            outcome = outcome.and(block_on(poll_fn(|cx| signal.poll_outcome(Pace::Caller, cx))));
        }
        outcome
    }

    pub(crate) fn check_may_block(&self) -> Result<()> {
        self.check_process()?;
        check_may_block(&self.device, || self.needs_user())
    }

    #[inline]
    pub(crate) fn has_succeeded(&self) -> bool {
        self.signals.iter().all(Signal::has_succeeded)
    }

    pub(crate) fn needs_user(&self) -> bool {
        self.signals.iter().any(Signal::needs_user)
    }

    /// A forked child must not touch a lock that one of its parent's threads may hold.
    fn check_process(&self) -> Result<()> {
        Ok(self.device.check_process()?)
    }
}

/// Refuses to block the callback thread on work that a later callback may have to release.
pub(crate) fn check_may_block(device: &Device, needs_user: impl FnOnce() -> bool) -> Result<()> {
    if device.callbacks().is_current() && needs_user() { Err(Error::WouldDeadlock) } else { Ok(()) }
}

impl Future for DefinitionEvent {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.check_process()?;
        while let Some(signal) = self.signals.get(self.next) {
            ready!(signal.poll_outcome(Pace::Task, cx))?;
            self.next += 1;
        }
        Poll::Ready(Ok(()))
    }
}

impl fmt::Debug for DefinitionEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DefinitionEvent")
            .field("device", &self.device)
            .field("status", &self.status())
            .finish()
    }
}
