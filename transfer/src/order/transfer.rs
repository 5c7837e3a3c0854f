//! The handle of a transfer in flight.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use bufferry_backend::Device;
use bufferry_backend::runtime::Mutex;

use super::DefinitionEvent;
use crate::{Error, Result};

/// A transfer in flight, which gives a `T` when it is done. Wait for it, poll it, await it or give it a callback.
///
/// It completes once, after the last copy that touches the caller's memory. The transfer owns what it needs, so
/// dropping or forgetting this handle does not wait for it. It goes on, unless nobody could see its result: a
/// download into memory that the library allocates is [cancelled](Self::cancel) once this handle and all clones
/// of its [event](Self::event) have been dropped.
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

/// What a transfer gives.
pub(crate) enum Value<T> {
    Here(Option<T>),
    Delivered(Delivery<T>),
}

/// Where a job leaves its transfer's value, before it gives an outcome.
pub(crate) type Delivery<T> = Arc<Mutex<Option<T>>>;

impl Transfer {
    #[inline]
    pub(crate) fn new(done: DefinitionEvent) -> Self {
        Self { done, value: Value::Here(Some(())) }
    }

    #[inline]
    pub(crate) fn with<T>(self, value: Value<T>) -> Transfer<T> {
        Transfer { done: self.done, value }
    }

    pub(crate) fn refused(device: &Device, error: Error) -> Self {
        Self::new(DefinitionEvent::failed(device, error))
    }
}

impl<T> Transfer<T> {
    pub(crate) fn cancelled_on_drop(self) -> Self {
        self.done.cancel_on_drop();
        self
    }

    /// Asks the transfer to stop, and returns at once. It ends with [`Error::Cancelled`], unless it is too
    /// late: work that is all on a stream cannot be called back. Only a staged download can still stop then.
    ///
    /// One that is still waiting drops its work and its memory, and a large one stops between two chunks. A
    /// destination buffer that it had not begun to write keeps its old value. Otherwise the leaves that it did not
    /// finish fail with the same error.
    ///
    /// ```
    /// use bufferry::{Device, Error, TransferManager};
    ///
    /// let manager = TransferManager::new(Device::open_default()?);
    /// let (buffer, _producer) = manager.promise(&"u8[]".parse()?)?;
    /// let download = manager.from_device_async(&buffer);
    /// download.cancel();
    /// assert!(matches!(download.wait(), Err(Error::Cancelled)));
    /// # Ok::<(), bufferry::Error>(())
    /// ```
    pub fn cancel(&self) {
        self.done.cancel();
    }

    /// Gives back the destination that a download was handed, even if it failed, was refused or was cancelled.
    /// It is `None` until the transfer has an outcome. After a failure, some or all of its bytes may have changed.
    pub fn take_back(&mut self) -> Option<T> {
        self.status().and_then(|_| self.take().ok())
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
        self.done.wait_alone()?;
        self.take()
    }

    /// Blocks until the transfer is done, or gives [`Error::TimedOut`] at the deadline.
    /// The transfer goes on. After success, [`wait`](Self::wait) gives the value at once.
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
        let Some(value) = value else { return Err(Error::Consumed) };
        Ok(value)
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
