//! Asking a job to stop.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use bufferry_backend::runtime::atomic::{AtomicBool, AtomicUsize, Ordering};
use bufferry_backend::runtime::{Mutex, Process, Wakers};

use super::unregister_on_drop;
use crate::{Error, Result};

/// Shared by a job and its handles.
#[derive(Clone, Debug)]
pub(crate) struct CancelToken(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    cancelled: AtomicBool,
    ignored: AtomicBool,
    cancels_on_drop: AtomicBool,
    handles: AtomicUsize,
    job: Mutex<Wakers>,
    process: Process,
}

impl CancelToken {
    pub fn new() -> Self {
        let (cancelled, ignored, cancels_on_drop, handles, job) = Default::default();
        Self(Arc::new(Shared {
            cancelled,
            ignored,
            cancels_on_drop,
            handles,
            job,
            process: Process::current(),
        }))
    }

    pub fn cancel(&self) {
        // A forked child has no job to wake, and a thread that is gone may hold the lock.
        if !self.0.cancelled.swap(true, Ordering::AcqRel) && !self.0.process.has_forked() {
            let job = self.0.job.lock().take();
            job.wake();
        }
    }

    pub fn is_cancelled(&self) -> bool {
        self.0.cancelled.load(Ordering::Acquire) && !self.0.ignored.load(Ordering::Acquire)
    }

    /// From now on the job runs to its end.
    pub fn ignore(&self) {
        self.0.ignored.store(true, Ordering::Release);
    }

    /// Calls `poll` until it is ready, or until a cancellation.
    pub fn guard<T>(
        self,
        mut poll: impl FnMut(&mut Context<'_>) -> Poll<Result<T>>,
    ) -> impl Future<Output = Result<T>> {
        unregister_on_drop(poll_fn(move |cx| {
            if !self.is_cancelled() {
                if let Poll::Ready(result) = poll(cx) {
                    return Poll::Ready(result);
                }
                self.0.job.lock().register(cx.waker());
            }
            if self.is_cancelled() { Poll::Ready(Err(Error::Cancelled)) } else { Poll::Pending }
        }))
    }
}

/// A user's share of a job.
#[derive(Debug)]
pub(super) struct JobHandle(pub CancelToken);

impl JobHandle {
    pub fn new(token: &CancelToken) -> Self {
        token.0.handles.fetch_add(1, Ordering::Relaxed);
        Self(token.clone())
    }

    /// Has the job cancelled when this handle and all its clones have been dropped.
    pub fn cancel_on_drop(&self) {
        self.0.0.cancels_on_drop.store(true, Ordering::Release);
    }
}

impl Clone for JobHandle {
    fn clone(&self) -> Self {
        Self::new(&self.0)
    }
}

impl Drop for JobHandle {
    fn drop(&mut self) {
        let shared = &self.0.0;
        if shared.handles.fetch_sub(1, Ordering::AcqRel) == 1
            && shared.cancels_on_drop.load(Ordering::Acquire)
        {
            self.0.cancel();
        }
    }
}
