//! Waits that may have a deadline.

use std::pin::Pin;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Instant;

use bufferry::{DefinitionEvent, Error, Event, Result, Transfer};

pub(crate) fn until(event: &DefinitionEvent, deadline: Option<Instant>) -> Result<()> {
    deadline.map_or_else(|| event.wait(), |at| event.wait_deadline(at))
}

/// Waits for a call's own transfer. It is cancelled at the deadline, since nobody else will see its result.
pub(crate) fn finish<T>(transfer: Transfer<T>, deadline: Option<Instant>) -> Result<T> {
    until(transfer.event(), deadline).inspect_err(|_| transfer.cancel())?;
    transfer.wait()
}

/// Parking would give a C thread a handle that is never freed, which leak checkers report.
#[derive(Default)]
struct Signal {
    is_set: Mutex<bool>,
    changed: Condvar,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        *self.is_set.lock().unwrap_or_else(PoisonError::into_inner) = true;
        self.changed.notify_one();
    }
}

/// Waits for a point on a stream. Only as a future can that be given up.
pub(crate) fn reach(mut point: Event, deadline: Option<Instant>) -> Result<()> {
    let Some(deadline) = deadline else { return Ok(point.wait()?) };
    let signal = Arc::<Signal>::default();
    let waker = Waker::from(Arc::clone(&signal));
    loop {
        if let Poll::Ready(outcome) = Pin::new(&mut point).poll(&mut Context::from_waker(&waker)) {
            return Ok(outcome?);
        }
        let left = deadline.checked_duration_since(Instant::now()).ok_or(Error::TimedOut)?;
        let is_set = signal.is_set.lock().unwrap_or_else(PoisonError::into_inner);
        let waited = signal.changed.wait_timeout_while(is_set, left, |is_set| !*is_set);
        *waited.unwrap_or_else(PoisonError::into_inner).0 = false;
    }
}
