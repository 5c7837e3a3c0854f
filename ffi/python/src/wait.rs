//! Waits that release Python's lock and answer Ctrl-C.

use std::pin::pin;
use std::thread;
use std::time::{Duration, Instant};

use bufferry::{DefinitionEvent, Error, Transfer, TransferManager};
use bufferry_ffi::wait::{self, block_on_until};
use pyo3::prelude::*;

use crate::error::{Failure, OutOfMemoryError, Result};

/// How long a call waits for memory in all. It is the library's default, whose own clock would restart with each slice.
const ALLOCATION_PATIENCE: Duration = Duration::from_secs(10);
/// How long a call that takes locks stays away before it asks for memory again.
const PAUSE: Duration = Duration::from_millis(5);
/// How long a cancelled transfer may take to stop.
const LAST_PIECES: Duration = Duration::from_secs(1);

/// A deadline that allows no real wait. It is not yet past, or an allocation that can never succeed would be reported
/// as a timeout and not as out of memory.
pub fn at_once() -> Instant {
    Instant::now() + Duration::from_millis(1)
}

/// The deadline for a `timeout` in seconds.
pub fn deadline(timeout: Option<f64>) -> Result<Option<Instant>> {
    match timeout {
        Some(seconds) if seconds < 0.0 || seconds.is_nan() => {
            Err(Failure::invalid(format!("a timeout is None or at least 0 seconds, not {seconds}")))
        }
        _ => Ok(timeout.and_then(|seconds| {
            Instant::now().checked_add(Duration::try_from_secs_f64(seconds).ok()?)
        })),
    }
}

/// Calls `attempt` with a near deadline until it does not time out. One that does must have changed nothing.
pub fn in_slices<T: Send>(
    py: Python<'_>,
    deadline: Option<Instant>,
    mut attempt: impl FnMut(Instant) -> Result<T> + Send,
) -> Result<T> {
    let attempt = |end| py.detach(|| attempt(end));
    wait::in_slices(deadline, attempt, Failure::is_timeout, || Ok(py.check_signals()?))
}

/// [`in_slices`] for a call that waits for memory. It is given a handle on the manager with the slice's deadline.
pub fn for_memory<T: Send>(
    py: Python<'_>,
    manager: &TransferManager,
    mut allocate: impl FnMut(&TransferManager) -> Result<T> + Send,
) -> Result<T> {
    for_memory_until(py, None, |end| allocate(&manager.with_deadline(end)))
}

/// [`for_memory_until`] for a call that allocates under a storage's lock. It does so with the deadline
/// [`at_once`], and the wait is here, outside the lock.
pub fn for_memory_unlocked<T: Send>(
    py: Python<'_>,
    deadline: Option<Instant>,
    mut attempt: impl FnMut() -> Result<T> + Send,
) -> Result<T> {
    for_memory_until(py, deadline, |end| {
        loop {
            match attempt() {
                Err(failure) if failure.is_timeout() && Instant::now() < end => {
                    thread::sleep(PAUSE.min(end.saturating_duration_since(Instant::now())));
                }
                result => return result,
            }
        }
    })
}

/// [`for_memory`] for a call that takes the slice's deadline itself. It times out at `deadline`, if that comes first.
pub fn for_memory_until<T: Send>(
    py: Python<'_>,
    deadline: Option<Instant>,
    attempt: impl FnMut(Instant) -> Result<T> + Send,
) -> Result<T> {
    let patience = Instant::now() + ALLOCATION_PATIENCE;
    let deadline = deadline.filter(|deadline| *deadline <= patience);
    in_slices(py, deadline.or(Some(patience)), attempt).map_err(|failure| {
        if !failure.is_timeout() || deadline.is_some() {
            return failure;
        }
        let seconds = ALLOCATION_PATIENCE.as_secs();
        OutOfMemoryError::new_err(format!(
            "out of memory: unfinished work has held the only free memory for {seconds} seconds"
        ))
        .into()
    })
}

pub fn for_outcome(
    py: Python<'_>,
    event: &DefinitionEvent,
    deadline: Option<Instant>,
) -> Result<()> {
    // Work that is done already costs no release of Python's lock.
    match event.status() {
        Some(outcome) => Ok(outcome?),
        None => in_slices(py, deadline, |end| Ok(event.wait_deadline(end)?)),
    }
}

/// Waits until a stream can be made to wait for the event.
pub fn until_recorded(py: Python<'_>, event: &DefinitionEvent) -> Result<()> {
    in_slices(py, None, |end| Ok(event.wait_recorded(Some(end))?))
}

/// Waits for a call's own transfer, and cancels it if the call is interrupted.
pub fn finish(py: Python<'_>, transfer: &Transfer) -> Result<()> {
    for_outcome(py, transfer.event(), None).inspect_err(|_| transfer.cancel())
}

/// Cancels transfers into the caller's arrays, whose last pieces must not land after it has been told of an error.
pub fn stop<'a>(py: Python<'_>, transfers: impl IntoIterator<Item = &'a Transfer>) {
    let (transfers, deadline) = (Vec::from_iter(transfers), Instant::now() + LAST_PIECES);
    transfers.iter().for_each(|transfer| transfer.cancel());
    if !transfers.is_empty() {
        py.detach(|| transfers.iter().for_each(|transfer| _ = transfer.wait_deadline(deadline)));
    }
}

pub fn for_future<T: Send>(py: Python<'_>, future: impl Future<Output = T> + Send) -> Result<T> {
    let mut future = pin!(future);
    in_slices(
        py,
        None,
        |end| Ok(block_on_until(future.as_mut(), Some(end)).ok_or(Error::TimedOut)?),
    )
}
