//! How a thread may wait.

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll};
use std::time::Instant;

use bufferry_backend::runtime::{Waiter, block_on, block_on_until, yield_now};
use bufferry_backend::{Device, Event, Fault};

use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WaitMode {
    /// The thread has nothing else to do, so it waits in the driver, with no hand-off.
    Blocking,
    /// The thread is shared with other tasks, or has a deadline to keep.
    Async,
    /// The thread runs a host function, which must not call the backend.
    InHostFn,
}

impl WaitMode {
    pub fn poll(self, event: &Event, cx: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        match self {
            Self::Blocking => Poll::Ready(event.wait()),
            Self::Async => event.poll_outcome(cx),
            Self::InHostFn => event.poll_known(cx),
        }
    }

    pub async fn wait(self, event: &Event) -> Result<(), Fault> {
        poll_fn(|cx| self.poll(event, cx)).await
    }

    /// Lets other tasks run, and a cancellation be seen, between two long steps.
    pub async fn yield_if_async(self) {
        if self == Self::Async {
            yield_now().await;
        }
    }
}

/// Runs `future` so that, if it is dropped, what it was waiting for does not keep its task alive.
pub(crate) async fn unregister_on_drop<F: Future>(future: F) -> F::Output {
    let (mut future, mut waiter) = (pin!(future), Waiter::default());
    poll_fn(|cx| waiter.poll(cx, |cx| future.as_mut().poll(cx))).await
}

/// Blocks on `work`, and drops it with [`Error::TimedOut`] if the deadline comes first.
pub(crate) fn block_until<T>(
    deadline: Option<Instant>,
    work: impl AsyncFnOnce(WaitMode) -> Result<T>,
) -> Result<T> {
    if deadline.is_none() {
        return block_on(work(WaitMode::Blocking));
    }
    block_on_until(unregister_on_drop(work(WaitMode::Async)), deadline)
        .unwrap_or(Err(Error::TimedOut))
}

/// Refuses to block the callback thread on work that a later callback may have to release.
pub(crate) fn check_may_block(device: &Device, needs_user: impl FnOnce() -> bool) -> Result<()> {
    if device.callbacks().is_current() && needs_user() { Err(Error::WouldDeadlock) } else { Ok(()) }
}
