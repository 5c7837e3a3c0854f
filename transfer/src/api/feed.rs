//! Bounded queues between the host and running programs.

use std::collections::VecDeque;
use std::fmt;
use std::time::Instant;

use bufferry_backend::runtime::{Condvar, Mutex, MutexGuard};
use bufferry_literal::OwnedLiteral;

use super::{Destination, Source, TransferManager};
use crate::buffer::{BufferView, ShapedBuffer};
use crate::engine::WhenFull;
use crate::order::{Transfer, check_may_block};
use crate::{Error, Result};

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
        (self.infeed.state.lock().len(), self.outfeed.state.lock().len())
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
    /// Places held for values that are being made.
    reserved: usize,
    /// The oldest value is not among `values`, but with a reader who may give it back.
    is_lent: bool,
    /// How many values have been taken.
    taken: u64,
    closed: bool,
}

impl<T> State<T> {
    fn len(&self) -> usize {
        self.values.len() + usize::from(self.is_lent)
    }
}

/// A queue's oldest value. If it is still here when this is dropped, it goes back to the front.
struct Loan<'a, T>(&'a Queue<T>, Option<T>);

impl<T> Drop for Loan<'_, T> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.is_lent = false;
        match self.1.take() {
            Some(value) => state.values.push_front(value),
            None => state.taken += 1,
        }
        drop(state);
        self.0.changed.notify_all();
    }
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
        let state =
            State { values: VecDeque::new(), reserved: 0, is_lent: false, taken: 0, closed: false };
        Self { capacity, state: Mutex::new(state), changed: Condvar::default() }
    }

    /// Waits for room first, so that a value that cannot be queued is never made.
    fn push(&self, manager: &TransferManager, make: impl FnOnce() -> Result<T>) -> Result<()> {
        let has_room =
            |state: &State<T>| state.closed || state.len() + state.reserved < self.capacity;
        let mut state = self.wait(manager, has_room)?;
        if state.closed {
            return Err(Error::Closed);
        }
        state.reserved += 1;
        drop(state);
        let _place = Reservation(self);
        let value = make()?;
        self.state.lock().values.push_back(value);
        Ok(())
    }

    /// Waits until there is a value, or there will never be one.
    fn wait_for_value(&self, manager: &TransferManager) -> Result<MutexGuard<'_, State<T>>> {
        self.wait(manager, |state| {
            !state.is_lent && (!state.values.is_empty() || state.closed && state.reserved == 0)
        })
    }

    fn take(&self, mut state: MutexGuard<'_, State<T>>) -> Result<T> {
        let value = state.values.pop_front().ok_or(Error::Closed)?;
        state.taken += 1;
        drop(state);
        self.changed.notify_all();
        Ok(value)
    }

    fn wait(
        &self,
        manager: &TransferManager,
        is_ready: impl Fn(&State<T>) -> bool,
    ) -> Result<MutexGuard<'_, State<T>>> {
        manager.device().check_process()?;
        let state = self.state.lock();
        check_may_block(manager.device(), || manager.deadline.is_none() && !is_ready(&state))?;
        let state = self.changed.wait_until(state, manager.deadline, &is_ready);
        if is_ready(&state) { Ok(state) } else { Err(Error::TimedOut) }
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

    /// This handle, with the earlier of its own deadline and a call's.
    fn until(&self, deadline: Option<Instant>) -> Self {
        Self { deadline: self.deadline.into_iter().chain(deadline).min(), ..self.clone() }
    }
}

impl Infeed {
    /// Waits for room, and starts the upload.
    #[doc(alias = "TransferLiteralToInfeed")]
    pub fn push<'a>(&self, source: impl Into<Source<'a>>, deadline: Option<Instant>) -> Result<()> {
        let (source, manager) = (source.into(), self.0.until(deadline));
        let upload = || manager.upload_new(source, WhenFull::Wait(manager.deadline));
        manager.feeds.infeed.push(&manager, upload)
    }

    /// Waits for the oldest value. Its upload may still be running.
    pub fn pop(&self, deadline: Option<Instant>) -> Result<ShapedBuffer> {
        let queue = &self.0.feeds.infeed;
        queue.take(queue.wait_for_value(&self.0.until(deadline))?)
    }

    /// Waits for the oldest value and shows it to `read`. If that gives an error or panics, the value stays the oldest,
    /// unless its own upload has failed. Other pops wait meanwhile, so `read` must not make one.
    ///
    /// ```
    /// use bufferry::{Device, Literal, LiteralMut, TransferManager};
    ///
    /// let manager = TransferManager::new(Device::open_default()?);
    /// manager.infeed().push(Literal::array(&[1u8, 2], [2])?, None)?;
    /// let take = |to: &mut [u8]| {
    ///     let len = to.len();
    ///     let mut to = LiteralMut::array(to, [len])?;
    ///     manager.infeed().pop_with(None, |value| manager.from_device_into(value, &mut to))
    /// };
    /// assert!(take(&mut [0; 3]).is_err());
    /// take(&mut [0; 2])?;
    /// # Ok::<(), bufferry::Error>(())
    /// ```
    pub fn pop_with<T, E: From<Error>>(
        &self,
        deadline: Option<Instant>,
        read: impl FnOnce(&ShapedBuffer) -> Result<T, E>,
    ) -> Result<T, E> {
        let queue = &self.0.feeds.infeed;
        let mut state = queue.wait_for_value(&self.0.until(deadline))?;
        let oldest = state.values.pop_front().ok_or(Error::Closed)?;
        state.is_lent = true;
        drop(state);
        let mut loan = Loan(queue, None);
        let oldest = loan.1.insert(oldest);
        let result = read(oldest);
        if result.is_ok() || matches!(oldest.definition_event().status(), Some(Err(_))) {
            loan.1 = None;
        }
        result
    }

    /// Refuses further values with [`Error::Closed`], which `pop` too gives once it has taken the rest.
    pub fn close(&self) {
        if self.0.device().check_process().is_ok() {
            self.0.feeds.infeed.close();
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
        let (from, manager) = (from.into(), self.0.until(deadline));
        manager
            .feeds
            .outfeed
            .push(&manager, || Destination::allocated().try_start(&manager, &from, manager.call()))
    }

    /// Waits for the oldest value, and gives it or its producer's failure.
    #[doc(alias = "TransferLiteralFromOutfeed")]
    pub fn pop(&self, deadline: Option<Instant>) -> Result<OwnedLiteral> {
        let (queue, manager) = (&self.0.feeds.outfeed, self.0.until(deadline));
        loop {
            // The value stays in the queue until it is there, so that a timeout changes nothing.
            let state = queue.wait_for_value(&manager)?;
            let (oldest, taken) =
                (state.values.front().ok_or(Error::Closed)?.event().clone(), state.taken);
            drop(state);
            // The value itself may have failed with a timeout, and then it leaves the queue as any other does.
            if let Err(error) = oldest.wait_until(manager.deadline)
                && oldest.status().is_none()
            {
                return Err(error);
            }
            let state = queue.state.lock();
            if state.taken == taken {
                return queue.take(state)?.wait();
            }
        }
    }

    /// Refuses further values with [`Error::Closed`], which `pop` too gives once it has taken the rest.
    pub fn close(&self) {
        if self.0.device().check_process().is_ok() {
            self.0.feeds.outfeed.close();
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
