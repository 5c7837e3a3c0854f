//! The user's view of when data is there.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Instant;

use bufferry_backend::runtime::{Waiter, block_on, block_on_until};
use bufferry_backend::{Device, Event, Priority, Stream, StreamPool};
use smallvec::SmallVec;

use super::cancel::JobHandle;
use super::{
    CancelToken, Completion, Deferred, Dependencies, Label, WaitMode, Work, check_may_block,
    unregister_on_drop,
};
use crate::{Error, Result};

/// Streams that a device keeps for [`DefinitionEvent::to_event`].
const KEPT_STREAMS: usize = 4;

/// Says when some leaves of a buffer hold their data, or why they never will.
///
/// It is *promised* while the producer has yet to reach a stream, then *recorded*, then complete or failed.
/// Transfers wait for it by themselves. A buffer's event only observes, so dropping it changes nothing.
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
    completions: SmallVec<[Completion; 1]>,
    succeeded: Prefix,
    recorded: Prefix,
    waiter: Waiter,
    /// What is left to do of the transfer that this is the event of.
    rest: Rest,
}

#[derive(Clone)]
enum Rest {
    Nothing,
    Job(JobHandle),
    Deferred(Arc<dyn Deferred>),
}

/// How many of the first completions are known to be past some stage, so that polling does not ask them again.
#[derive(Default)]
struct Prefix(AtomicUsize);

impl Prefix {
    /// Passes over the completions for which `check` gives `None`, and gives its first other answer.
    fn find<T>(
        &self,
        all: &[Completion],
        mut check: impl FnMut(&Completion) -> Option<T>,
    ) -> Option<T> {
        let known = self.0.load(Ordering::Acquire);
        all.iter().enumerate().skip(known).find_map(|(position, completion)| {
            let found = check(completion);
            if found.is_none() {
                self.0.store(position + 1, Ordering::Release);
            }
            found
        })
    }
}

impl Clone for Prefix {
    fn clone(&self) -> Self {
        Self(self.0.load(Ordering::Acquire).into())
    }
}

impl DefinitionEvent {
    #[inline]
    pub(crate) fn new(device: &Device, completions: SmallVec<[Completion; 1]>) -> Self {
        let (succeeded, recorded, waiter) = Default::default();
        Self {
            device: device.clone(),
            completions,
            succeeded,
            recorded,
            waiter,
            rest: Rest::Nothing,
        }
    }

    /// The event of the work up to a point on a stream, such as one from [`Stream::record`] or
    /// [`Device::adopt_event`]. Its callbacks run on `device`'s callback thread.
    pub fn from_event(device: &Device, event: &Event) -> Self {
        Self::new(device, [Completion::of(Label::new(Work::Import), event)].into())
    }

    pub(crate) fn failed(device: &Device, error: Error) -> Self {
        Self::new(device, [Completion::failed(error)].into())
    }

    pub(crate) fn of_job(self, job: &CancelToken) -> Self {
        Self { rest: Rest::Job(JobHandle::new(job)), ..self }
    }

    /// The event of work that `deferred` ends by resolving `done`.
    #[inline]
    pub(crate) fn of_deferred(
        device: &Device,
        done: Completion,
        deferred: Arc<dyn Deferred>,
    ) -> Self {
        Self { rest: Rest::Deferred(deferred), ..Self::new(device, [done].into()) }
    }

    /// Cancels its job when this event and all its clones have been dropped.
    #[inline]
    pub(super) fn cancel_on_drop(&self) {
        if let Rest::Job(job) = &self.rest {
            job.cancel_on_drop();
        }
    }

    /// The step that is left to this event's holders. A forked child must not take it.
    #[inline]
    fn deferred(&self) -> Option<&Arc<dyn Deferred>> {
        match &self.rest {
            Rest::Deferred(deferred) if self.check_process().is_ok() => Some(deferred),
            _ => None,
        }
    }

    /// [`Transfer::cancel`](crate::Transfer::cancel), if this is a transfer's [event](crate::Transfer::event). Keep a
    /// clone of that to cancel a transfer that has a callback. A buffer's or a launch's event cancels nothing.
    pub fn cancel(&self) {
        if let Rest::Job(job) = &self.rest {
            job.0.cancel();
        }
        self.deferred().inspect(|deferred| deferred.cancel());
    }

    /// The outcome, if there is one yet. It never blocks.
    pub fn status(&self) -> Option<Result<()>> {
        self.deferred().inspect(|deferred| deferred.advance(None));
        let polled =
            self.first_failure(|completion| completion.status().map_or(Poll::Pending, Poll::Ready));
        if let Poll::Ready(outcome) = polled { Some(outcome) } else { None }
    }

    /// Blocks until there is an outcome.
    #[inline]
    pub fn wait(&self) -> Result<()> {
        if self.has_succeeded() { Ok(()) } else { self.block() }
    }

    /// [`wait`](Self::wait), for the holder of a handle that nobody else borrows.
    #[inline]
    pub(crate) fn wait_alone(&mut self) -> Result<()> {
        if let Some(deferred) = self.deferred().filter(|rest| Arc::strong_count(rest) == 1) {
            // With no other handle to cancel it through, it can sleep in the driver, unless it has ended already.
            if deferred.event().status().is_none() && self.status().is_none() {
                _ = deferred.event().wait();
            }
            deferred.advance(None);
        }
        self.wait()
    }

    fn block(&self) -> Result<()> {
        self.finish_if_soon();
        if let [completion] = self.completions.as_slice()
            && self.check_process().is_ok()
            && let Some(outcome) = completion.wait_for_submissions()
        {
            return outcome;
        }
        // A job that has been cancelled ends without the user, so even a callback may wait for it.
        if let Err(refusal) = self.check_may_block()
            && !matches!(&self.rest, Rest::Job(job) if job.0.is_cancelled())
        {
            return self.status().unwrap_or(Err(refusal));
        }
        block_on(poll_fn(|cx| self.poll_outcome(WaitMode::Blocking, cx)))
    }

    /// Takes the deferred step, if its copy ends in about the time that it should take.
    #[inline]
    fn finish_if_soon(&self) {
        if let Some(deferred) = self.deferred().filter(|rest| rest.event().poll_briefly().is_some())
        {
            deferred.advance(None);
        }
    }

    /// Blocks until there is an outcome, or gives [`Error::TimedOut`] at the deadline.
    pub fn wait_deadline(&self, deadline: Instant) -> Result<()> {
        if Instant::now() < deadline {
            self.finish_if_soon();
        }
        let outcome = unregister_on_drop(poll_fn(|cx| self.poll_outcome(WaitMode::Async, cx)));
        block_on_until(outcome, Some(deadline)).unwrap_or(Err(Error::TimedOut))
    }

    pub(crate) fn wait_until(&self, deadline: Option<Instant>) -> Result<()> {
        deadline.map_or_else(|| self.wait(), |deadline| self.wait_deadline(deadline))
    }

    /// Calls `callback` once with the outcome, on the device's callback thread and outside every lock.
    pub fn on_ready(&self, callback: impl FnOnce(Result<()>) + Send + 'static) {
        self.then(self.clone(), callback);
    }

    /// Whether the producers have reached their streams, so that a device can be made to wait for them.
    pub fn is_recorded(&self) -> bool {
        let promised = |completion: &Completion| (!completion.is_recorded()).then_some(());
        self.check_process().is_ok() && self.recorded.find(&self.completions, promised).is_none()
    }

    /// Resolves once the event [is recorded](Self::is_recorded). That says nothing of its outcome.
    pub fn recorded(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        let dependencies = self.dependencies();
        async move {
            unregister_on_drop(dependencies?.recorded()).await;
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
        self.dependencies()?.hold_back(stream, None)
    }

    /// One point on a stream of `device` that follows all of this work, as for
    /// [`TransferManager::import`](crate::TransferManager::import) or [`Device::export_event`].
    ///
    /// It blocks and refuses as [`hold_back`](Self::hold_back) does. The point gives order, so ask this event for the outcome.
    pub fn to_event(&self, device: &Device) -> Result<Event> {
        #[derive(Default)]
        struct Streams(OnceLock<StreamPool>);

        device.check()?;
        // The stream has no other work, so that unrelated events never wait for each other.
        let streams = device.shared::<Streams>();
        let pool = streams.0.get_or_init(|| StreamPool::new(device, KEPT_STREAMS));
        let lease = pool.try_borrow(Priority::Default)?;
        let stream = match lease.as_deref() {
            Some(idle) => idle.clone(),
            None => device.create_stream(Priority::Default)?,
        };
        self.hold_back(&stream)?;
        Ok(stream.record().map_err(|error| error.cause)?)
    }

    pub(crate) fn dependencies(&self) -> Result<Dependencies> {
        self.check_process()?;
        let mut dependencies = Dependencies::default();
        self.completions.iter().for_each(|completion| dependencies.reads(completion));
        Ok(dependencies)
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

    #[inline]
    pub(crate) fn has_succeeded(&self) -> bool {
        self.completions.iter().all(Completion::has_succeeded)
    }

    pub(crate) fn check_may_block(&self) -> Result<()> {
        self.check_process()?;
        check_may_block(&self.device, || self.needs_user())
    }

    pub(crate) fn needs_user(&self) -> bool {
        self.completions.iter().any(Completion::needs_user)
    }

    fn poll_outcome(&self, mode: WaitMode, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.deferred().inspect(|deferred| deferred.advance(Some(cx)));
        self.first_failure(|completion| completion.poll_outcome(mode, cx))
    }

    fn first_failure(
        &self,
        mut ask: impl FnMut(&Completion) -> Poll<Result<()>>,
    ) -> Poll<Result<()>> {
        self.check_process()?;
        let unless_succeeded = |completion: &Completion| {
            Some(ask(completion)).filter(|polled| !matches!(polled, Poll::Ready(Ok(()))))
        };
        self.succeeded.find(&self.completions, unless_succeeded).unwrap_or(Poll::Ready(Ok(())))
    }

    /// A forked child must not touch a lock that one of its parent's threads may hold.
    #[inline]
    fn check_process(&self) -> Result<()> {
        Ok(self.device.check_process()?)
    }
}

impl Future for DefinitionEvent {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if self.completions.is_empty() {
            return Poll::Ready(self.check_process());
        }
        let mut waiter = std::mem::take(&mut self.waiter);
        let polled = waiter.poll(cx, |cx| self.poll_outcome(WaitMode::Async, cx));
        self.waiter = waiter;
        polled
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
