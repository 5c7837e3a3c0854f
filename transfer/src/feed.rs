//! Bounded queues between the host and running programs.

use std::collections::VecDeque;
use std::fmt;
use std::time::Instant;

use bufferry_backend::runtime::{Condvar, Mutex};
use bufferry_literal::OwnedLiteral;

use crate::order::check_may_block;
use crate::{BufferView, Error, Result, ShapedBuffer, Source, Transfer, TransferManager};

#[derive(Debug)]
pub(crate) struct Feeds {
    infeed: Queue<ShapedBuffer>,
    outfeed: Queue<Transfer<OwnedLiteral>>,
}

impl Feeds {
    pub fn new(capacity: usize) -> Self {
        Self { infeed: Queue::new(capacity), outfeed: Queue::new(capacity) }
    }

    pub fn lengths(&self) -> (usize, usize) {
        (self.infeed.state.lock().values.len(), self.outfeed.state.lock().values.len())
    }

    pub fn close(&self) {
        self.infeed.close();
        self.outfeed.close();
    }
}

#[derive(Debug)]
struct Queue<T> {
    capacity: usize,
    state: Mutex<State<T>>,
    changed: Condvar,
}

#[derive(Debug)]
struct State<T> {
    values: VecDeque<T>,
    /// Places held for values that are being made, or that were taken and may come back.
    reserved: usize,
    closed: bool,
}

/// A place in a queue, which is given up when this is dropped.
struct Reservation<'a, T>(&'a Queue<T>);

impl<T> Drop for Reservation<'_, T> {
    fn drop(&mut self) {
        self.0.state.lock().reserved -= 1;
        self.0.changed.notify_all();
    }
}

impl<T> Queue<T> {
    fn new(capacity: usize) -> Self {
        let state = State { values: VecDeque::new(), reserved: 0, closed: false };
        Self { capacity, state: Mutex::new(state), changed: Condvar::default() }
    }

    /// Waits for room first, so that a value that cannot be queued is never made.
    fn push(
        &self,
        manager: &TransferManager,
        deadline: Option<Instant>,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<()> {
        let is_ready =
            |state: &State<T>| state.closed || state.values.len() + state.reserved < self.capacity;
        let place = self.reserve(manager, deadline, is_ready, |state| {
            if state.closed { Err(Error::Closed) } else { Ok(()) }
        })?;
        let value = make()?;
        self.state.lock().values.push_back(value);
        drop(place);
        Ok(())
    }

    fn pop(
        &self,
        manager: &TransferManager,
        deadline: Option<Instant>,
    ) -> Result<(Reservation<'_, T>, T)> {
        let is_ready =
            |state: &State<T>| !state.values.is_empty() || state.closed && state.reserved == 0;
        self.reserve(manager, deadline, is_ready, |state| {
            state.values.pop_front().ok_or(Error::Closed)
        })
    }

    fn reserve<R>(
        &self,
        manager: &TransferManager,
        deadline: Option<Instant>,
        is_ready: impl Fn(&State<T>) -> bool,
        claim: impl FnOnce(&mut State<T>) -> Result<R>,
    ) -> Result<(Reservation<'_, T>, R)> {
        manager.device().check_process()?;
        let state = self.state.lock();
        check_may_block(manager.device(), || deadline.is_none() && !is_ready(&state))?;
        let mut state = self.changed.wait_until(state, deadline, &is_ready);
        if !is_ready(&state) {
            return Err(Error::TimedOut);
        }
        let claimed = claim(&mut state)?;
        state.reserved += 1;
        Ok((Reservation(self), claimed))
    }

    fn close(&self) {
        self.state.lock().closed = true;
        self.changed.notify_all();
    }
}

/// A manager's queue of values from the host to its programs. Clones share it.
///
/// Each call waits until its deadline, or for ever if that is `None`. One that gives [`Error::TimedOut`] has left
/// the queue as it was.
///
/// ```
/// use bufferry::{Device, Literal, TransferManager};
///
/// let manager = TransferManager::new(Device::open_default()?);
/// manager.infeed().push(Literal::scalar(&42u32), None)?;
///
/// let batch = manager.infeed().pop(None)?; // the program's side
/// manager.outfeed().push(&batch, None)?;
///
/// assert_eq!(manager.outfeed().pop(None)?.to_vec::<u32>(&[])?, [42]);
/// # Ok::<(), bufferry::Error>(())
/// ```
#[derive(Clone)]
pub struct Infeed(TransferManager);

/// A manager's queue of values from its programs to the host. It works as the [`Infeed`] does.
#[derive(Clone)]
pub struct Outfeed(TransferManager);

impl TransferManager {
    /// The queue of values from the host to programs.
    pub fn infeed(&self) -> Infeed {
        Infeed(self.clone())
    }

    /// The queue of values from programs to the host.
    pub fn outfeed(&self) -> Outfeed {
        Outfeed(self.clone())
    }
}

impl Infeed {
    /// Waits for room, and starts the upload.
    #[doc(alias = "TransferLiteralToInfeed")]
    pub fn push<'a>(&self, source: impl Into<Source<'a>>, deadline: Option<Instant>) -> Result<()> {
        let source = source.into();
        self.0.0.feeds.infeed.push(&self.0, deadline, || self.0.to_device(source))
    }

    /// Waits for the oldest value. Its upload may still be running.
    pub fn pop(&self, deadline: Option<Instant>) -> Result<ShapedBuffer> {
        self.0.0.feeds.infeed.pop(&self.0, deadline).map(|(_, buffer)| buffer)
    }

    /// Refuses further values with [`Error::Closed`], which `pop` too gives once it has taken the rest.
    pub fn close(&self) {
        if self.0.device().check_process().is_ok() {
            self.0.0.feeds.infeed.close();
        }
    }
}

impl Outfeed {
    /// Waits for room, and starts the download. The data need not be there yet.
    pub fn push<'b>(
        &self,
        from: impl Into<BufferView<'b>>,
        deadline: Option<Instant>,
    ) -> Result<()> {
        let from = from.into();
        self.0.0.feeds.outfeed.push(&self.0, deadline, || self.0.download_new(&from, None))
    }

    /// Waits for the oldest value, and gives it or its producer's failure.
    #[doc(alias = "TransferLiteralFromOutfeed")]
    pub fn pop(&self, deadline: Option<Instant>) -> Result<OwnedLiteral> {
        let queue = &self.0.0.feeds.outfeed;
        let (_place, transfer) = queue.pop(&self.0, deadline)?;
        let waited = deadline
            .map_or_else(|| transfer.event().wait(), |deadline| transfer.wait_deadline(deadline));
        if let Err(unfinished @ (Error::TimedOut | Error::WouldDeadlock)) = waited {
            queue.state.lock().values.push_front(transfer);
            return Err(unfinished);
        }
        transfer.wait()
    }

    /// Refuses further values with [`Error::Closed`], which `pop` too gives once it has taken the rest.
    pub fn close(&self) {
        if self.0.device().check_process().is_ok() {
            self.0.0.feeds.outfeed.close();
        }
    }
}

impl fmt::Debug for Infeed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the infeed of {}", self.0.device())
    }
}

impl fmt::Debug for Outfeed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the outfeed of {}", self.0.device())
    }
}
