//! Asking a job to stop.

use std::sync::Arc;
use std::task::Waker;

use bufferry_backend::runtime::atomic::{AtomicBool, Ordering};
use bufferry_backend::runtime::{Mutex, Process, Wakers};

/// Shared by a job and its handles.
#[derive(Clone, Debug)]
pub(crate) struct CancelToken(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    cancelled: AtomicBool,
    ignored: AtomicBool,
    job: Mutex<Wakers>,
    process: Process,
}

impl CancelToken {
    pub fn new() -> Self {
        let process = Process::current();
        Self(Arc::new(Shared {
            cancelled: false.into(),
            ignored: false.into(),
            job: Mutex::default(),
            process,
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

    /// Has `waker` woken by a later cancellation. Check [`is_cancelled`](Self::is_cancelled) afterwards.
    pub fn register(&self, waker: &Waker) {
        self.0.job.lock().register(waker);
    }
}

/// Shared by the handles of a job whose result nobody else can see.
#[derive(Debug)]
pub(super) struct CancelOnDrop(pub CancelToken);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}
