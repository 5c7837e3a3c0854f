//! The handle of a transfer in flight.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use bufferry_backend::Device;
use bufferry_backend::runtime::Mutex;
use smallvec::SmallVec;

use super::DefinitionEvent;
use crate::{Error, Result};

/// A transfer in flight, which gives a `T` when it is done. Wait for it, poll it, await it or give it a callback.
///
/// It completes once, after the last copy that touches the caller's memory. The transfer owns what it needs, so
/// dropping or forgetting this handle neither stops it nor waits for it.
///
/// ```
/// use bufferry::{Device, Literal, TransferManager};
///
/// let manager = TransferManager::new(Device::open_default()?);
/// let buffer = manager.to_device(Literal::scalar(&3u8))?;
///
/// let (sender, receiver) = std::sync::mpsc::channel();
/// manager.from_device_async(&buffer).on_ready(move |result| _ = sender.send(result));
/// assert_eq!(receiver.recv().unwrap()?.to_vec::<u8>(&[])?, [3]);
/// # Ok::<(), bufferry::Error>(())
/// ```
pub struct Transfer<T = ()> {
    done: DefinitionEvent,
    value: Value<T>,
}

enum Value<T> {
    Here(Option<T>),
    /// The task puts it there before it signals success.
    Delivered(Arc<Mutex<Option<T>>>),
}

impl<T> Transfer<T> {
    /// A transfer that ran on the caller's thread.
    #[inline]
    pub(crate) fn finished(device: &Device, value: T) -> Self {
        Self::new(DefinitionEvent::new(device, SmallVec::new()), value)
    }

    #[inline]
    pub(crate) fn new(done: DefinitionEvent, value: T) -> Self {
        Self { done, value: Value::Here(Some(value)) }
    }

    pub(crate) fn delivered(done: DefinitionEvent, slot: Arc<Mutex<Option<T>>>) -> Self {
        Self { done, value: Value::Delivered(slot) }
    }

    pub(crate) fn refused(device: &Device, error: Error) -> Self {
        Self { done: DefinitionEvent::failed(device, error), value: Value::Here(None) }
    }

    /// An event that has this transfer's outcome, and can be cloned.
    pub fn event(&self) -> &DefinitionEvent {
        &self.done
    }

    /// The outcome, if there is one yet. It never blocks.
    pub fn status(&self) -> Option<Result<()>> {
        self.done.status()
    }

    /// Blocks until the transfer is done.
    #[inline]
    pub fn wait(mut self) -> Result<T> {
        self.done.wait()?;
        self.take()
    }

    /// Blocks until the transfer is done, or gives [`Error::TimedOut`] at the deadline.
    /// After success, [`wait`](Self::wait) gives the value at once.
    pub fn wait_deadline(&self, deadline: Instant) -> Result<()> {
        self.done.wait_deadline(deadline)
    }

    /// Calls `callback` once with the result, on the device's callback thread and outside every lock.
    pub fn on_ready(self, callback: impl FnOnce(Result<T>) + Send + 'static)
    where
        T: Send + 'static,
    {
        self.done.clone().then(self, callback);
    }

    #[inline]
    fn take(&mut self) -> Result<T> {
        let value = match &mut self.value {
            Value::Here(value) => value.take(),
            Value::Delivered(slot) => slot.lock().take(),
        };
        value.ok_or(Error::Consumed)
    }
}

// The value is never pinned.
impl<T> Unpin for Transfer<T> {}

impl<T> Future for Transfer<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        ready!(Pin::new(&mut self.done).poll(cx))?;
        Poll::Ready(self.take())
    }
}

impl<T> fmt::Debug for Transfer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").field("status", &self.status()).finish()
    }
}
