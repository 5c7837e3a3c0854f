//! Waits that may have a deadline.

use std::pin::pin;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use bufferry::{DefinitionEvent, Error, Event, Result, Transfer};

use crate::sync::lock;

/// How long an interruption, such as Ctrl-C, may go unanswered.
const SLICE: Duration = Duration::from_millis(50);

/// Stands in for no deadline, where a call must be given one.
pub fn never() -> Instant {
    Instant::now() + Duration::from_secs(100 * 365 * 24 * 60 * 60)
}

pub fn end_of_slice() -> Instant {
    Instant::now() + SLICE
}

/// Cuts a wait into short slices, so that it can be interrupted. `attempt` is given the end of its slice, and must have
/// changed nothing if it times out. `between` runs after each slice, and ends the wait by failing.
pub fn in_slices<T, E>(
    deadline: Option<Instant>,
    mut attempt: impl FnMut(Instant) -> Result<T, E>,
    is_timeout: impl Fn(&E) -> bool,
    between: impl Fn() -> Result<(), E>,
) -> Result<T, E> {
    loop {
        let end = deadline.map_or_else(end_of_slice, |deadline| deadline.min(end_of_slice()));
        match attempt(end) {
            // A timeout that comes early is not this slice's, and another try would meet it too.
            Err(error) if is_timeout(&error) && Some(end) != deadline && Instant::now() >= end => {
                between()?;
            }
            result => return result,
        }
    }
}

pub(crate) fn until(event: &DefinitionEvent, deadline: Option<Instant>) -> Result<()> {
    deadline.map_or_else(|| event.wait(), |at| event.wait_deadline(at))
}

/// Waits for a call's own transfer. It is cancelled at the deadline, since nobody else will see its result.
pub(crate) fn finish<T>(transfer: Transfer<T>, deadline: Option<Instant>) -> Result<T> {
    until(transfer.event(), deadline).inspect_err(|_| transfer.cancel())?;
    transfer.wait()
}

/// Wakes a blocked thread. `thread::park` would give a C thread a handle that is never freed, which leak checkers report.
#[derive(Default)]
struct Signal {
    is_set: Mutex<bool>,
    changed: Condvar,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        *lock(&self.is_set) = true;
        self.changed.notify_one();
    }
}

/// Waits for a point on a stream. Only as a future can that be given up.
pub(crate) fn reach(point: Event, deadline: Option<Instant>) -> Result<()> {
    let outcome = match deadline {
        None => point.wait(),
        Some(_) => block_on_until(point, deadline).ok_or(Error::TimedOut)?,
    };
    Ok(outcome?)
}

pub(crate) fn block_on<T>(future: impl Future<Output = T>) -> T {
    block_on_until(future, None).expect("only a deadline ends the wait early")
}

/// Runs a future on this thread, or gives up at the deadline.
pub fn block_on_until<T>(future: impl Future<Output = T>, deadline: Option<Instant>) -> Option<T> {
    let (mut future, signal) = (pin!(future), Arc::<Signal>::default());
    let waker = Waker::from(Arc::clone(&signal));
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Some(output);
        }
        let left = match deadline {
            Some(deadline) => deadline.checked_duration_since(Instant::now())?,
            None => Duration::MAX,
        };
        let is_set = lock(&signal.is_set);
        let waited = signal.changed.wait_timeout_while(is_set, left, |is_set| !*is_set);
        *waited.unwrap_or_else(PoisonError::into_inner).0 = false;
    }
}
