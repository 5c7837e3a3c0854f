//! The host arrays that fill a buffer. XLA has their callbacks run before anybody learns that the buffer is ready.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use bufferry::{Source, Transfer};

use super::count::{Count, Hold};
use super::host_array::HostArray;
use super::loan::Loan;
use super::local_device::LocalDevice;
use crate::sync::lock;
use crate::xla_abi::Result;

/// A source's callback can be given only once its upload's call has returned, when the copy may be over. Other threads
/// wait this long for that, and no longer, since a caller may also keep the event unused.
const GRACE: Duration = Duration::from_millis(100);
const GRACE_STEP: Duration = Duration::from_micros(50);

#[derive(Debug, Default)]
pub(super) struct Sources {
    /// Those that are not known to be over, oldest first.
    uploads: Mutex<VecDeque<Arc<Upload>>>,
    /// The callbacks that have yet to return, and the uploads that have yet to be listed.
    unfinished: Count,
    running: Mutex<Vec<(ThreadId, Hold)>>,
}

#[derive(Debug)]
pub(super) struct Upload {
    pub loan: Loan,
    caller: ThreadId,
    grace_ends: Instant,
    may_get_callback: AtomicBool,
}

impl Upload {
    /// Says that the caller has had its chance to give a callback.
    pub fn end_grace(&self) {
        self.may_get_callback.store(false, Ordering::Release);
    }

    fn is_in_grace(&self) -> bool {
        self.may_get_callback.load(Ordering::Acquire)
            && self.caller != thread::current().id()
            && Instant::now() < self.grace_ends
    }

    async fn over(&self) {
        self.loan.ends_free().await;
        poll_fn(|cx| {
            if !self.is_in_grace() {
                return Poll::Ready(());
            }
            thread::sleep(GRACE_STEP);
            cx.waker().wake_by_ref();
            Poll::Pending
        })
        .await;
    }
}

impl Sources {
    /// # Safety
    /// `host` is at `first`, and stays there unchanged until the upload's loan has ended with it free.
    pub unsafe fn upload(
        &self,
        device: &LocalDevice,
        (host, first): (HostArray, *const u8),
        start: impl FnOnce(Source<'static>) -> bufferry::Result<Transfer>,
    ) -> Result<Arc<Upload>> {
        let mut _unlisted = None;
        let loan = Loan::new(device, |release| {
            _unlisted = Some(self.unfinished.hold());
            // SAFETY: the caller's promise.
            Ok(start(unsafe { Source::raw(host.borrow(first)?, release) })?)
        })?;
        let (caller, grace_ends) = (thread::current().id(), Instant::now() + GRACE);
        let upload = Arc::new(Upload { loan, caller, grace_ends, may_get_callback: true.into() });
        lock(&self.uploads).push_back(Arc::clone(&upload));
        while let Some(oldest) = self.oldest()
            && !oldest.may_get_callback.load(Ordering::Acquire)
            && matches!(oldest.loan.transfer.status(), Some(Ok(())))
        {
            self.forget(&oldest);
        }
        Ok(upload)
    }

    fn oldest(&self) -> Option<Arc<Upload>> {
        lock(&self.uploads).front().cloned()
    }

    fn forget(&self, oldest: &Arc<Upload>) {
        let mut uploads = lock(&self.uploads);
        if uploads.front().is_some_and(|front| Arc::ptr_eq(front, oldest)) {
            uploads.pop_front();
        }
    }

    /// Waits until the uploads so far are over, and their callbacks have returned.
    pub async fn released(&self) {
        self.unfinished.zero().await;
        while let Some(oldest) = self.oldest() {
            oldest.over().await;
            self.forget(&oldest);
        }
        self.unfinished.zero().await;
    }

    /// Wraps a source's callback, which the buffer waits for from now on.
    pub fn await_callback<T, F: FnOnce(T)>(
        self: &Arc<Self>,
        callback: F,
    ) -> impl FnOnce(T) + use<T, F> {
        let (this, hold) = (Arc::clone(self), self.unfinished.hold());
        move |outcome| {
            lock(&this.running).push((thread::current().id(), hold));
            callback(outcome);
            this.take_callers_hold();
        }
    }

    /// If the caller is in callbacks of these sources, the buffer no longer waits for them.
    pub fn excuse_caller(&self) {
        while self.take_callers_hold().is_some() {}
    }

    fn take_callers_hold(&self) -> Option<Hold> {
        let (mut running, caller) = (lock(&self.running), thread::current().id());
        let position = running.iter().rposition(|(thread, _)| *thread == caller)?;
        Some(running.remove(position).1)
    }
}
