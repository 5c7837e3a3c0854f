//! Waits that may have a deadline.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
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

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Waits for a point on a stream. Only as a future can that be given up.
pub(crate) fn reach(mut point: Event, deadline: Option<Instant>) -> Result<()> {
    let Some(deadline) = deadline else { return Ok(point.wait()?) };
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    loop {
        if let Poll::Ready(outcome) = Pin::new(&mut point).poll(&mut Context::from_waker(&waker)) {
            return Ok(outcome?);
        }
        thread::park_timeout(
            deadline.checked_duration_since(Instant::now()).ok_or(Error::TimedOut)?,
        );
    }
}
