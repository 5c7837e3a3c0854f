//! The caller's callbacks.

use std::ffi::c_void;
use std::ops::Range;
use std::process;
use std::sync::{Arc, OnceLock};

use bufferry::{Error, Fault, Released};

use super::BufferryError;
use super::arguments::deadline;
use super::call::call;
use super::loans::Loan;
use crate::callbacks;

/// Gives lent memory back. It is called exactly once, also when the call that it was passed to fails: on the
/// device's callback thread, or else during that call. An allocator's, a layout rule's and a copy function's may run on
/// any thread. A forked child does not call those of its parent.
///
/// `may_be_in_use` says that a lost device may still touch the memory, which must then be leaked.
pub type BufferryRelease =
    Option<unsafe extern "C" fn(user_data: *mut c_void, may_be_in_use: bool)>;

/// For a language runtime that is shutting down, as from Python's `atexit`. Once this has succeeded, no release
/// callback, `BufferryOnReady`, `BufferryOnProgress`, `BufferryDeallocate` or deleter of an imported tensor runs in
/// this process again, and what they would have freed is leaked. It waits for those that are running, so hold no lock
/// that they take. Transfers go on, with the callbacks that they need.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_stop_callbacks(timeout_ns: i64) -> Option<Box<BufferryError>> {
    call(|| Ok(callbacks::stop(deadline(timeout_ns)).then_some(()).ok_or(Error::TimedOut)?))
}

/// What a callback is given, which the header lets any thread use.
#[derive(Debug)]
pub(super) struct UserData(pub *mut c_void);

// SAFETY: it is only handed back to the caller, who knows that callbacks run on other threads.
unsafe impl Send for UserData {}
// SAFETY: likewise.
unsafe impl Sync for UserData {}

impl UserData {
    /// A method, so that a closure captures the wrapper and not its field.
    pub fn get(&self) -> *mut c_void {
        self.0
    }
}

/// Calls a [`BufferryRelease`] when it is dropped, so that no early return or panic can skip it.
#[derive(Debug)]
pub(super) struct Release {
    function: BufferryRelease,
    user_data: UserData,
    /// The process that was given the function. A forked child must not call it as well.
    process: Option<u32>,
    loan: Option<Loan>,
    /// Why the memory may still be in use.
    lost: OnceLock<Fault>,
}

impl Release {
    /// # Safety
    /// `function` may be called once with `user_data`, on any thread.
    pub unsafe fn new(function: BufferryRelease, user_data: *mut c_void) -> Self {
        let process = function.map(|_| process::id());
        Self {
            function,
            user_data: UserData(user_data),
            process,
            loan: None,
            lost: OnceLock::new(),
        }
    }

    /// Makes `bufferry_reclaim` wait for this release, given the start and the length of each piece of its memory.
    pub fn of(mut self, memory: impl IntoIterator<Item = (u64, usize)>) -> Self {
        self.loan = Some(Loan::begin(memory.into_iter().map(range).collect()));
        self
    }

    /// For the caller's other functions, which may be given it for as long as this lasts.
    pub fn user_data(&self) -> *mut c_void {
        self.user_data.get()
    }

    pub fn is_null(&self) -> bool {
        self.function.is_none()
    }

    pub fn into_callback(self) -> impl FnOnce(Released) + Send {
        move |released| self.note(&released)
    }

    /// One of several callbacks, the last of which releases.
    pub fn share(self: &Arc<Self>) -> impl FnOnce(Released) + Send + use<> {
        let shared = Arc::clone(self);
        move |released| shared.note(&released)
    }

    fn note(&self, released: &Released) {
        if let Released::MayBeInUse(fault) = released {
            _ = self.lost.set(fault.clone());
        }
    }
}

impl Drop for Release {
    fn drop(&mut self) {
        let lost = self.lost.take();
        let may_be_in_use = lost.is_some();
        if let Some(loan) = self.loan.take() {
            loan.end(lost);
        }
        if let Some(function) = self.function.filter(|_| self.process == Some(process::id())) {
            // SAFETY: the promise of `new`.
            unsafe { callbacks::notify(function, (self.user_data.get(), may_be_in_use)) };
        }
    }
}

pub(super) fn range((start, len): (u64, usize)) -> Range<u64> {
    start..start.saturating_add(len as u64)
}
