//! The caller's callbacks.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bufferry::Released;

/// Gives lent memory back. It is called exactly once, also when the call that it was passed to fails: on the
/// device's callback thread, or else during that call. A forked child does not call those of its parent.
///
/// `may_be_in_use` says that a lost device may still touch the memory, which must then be leaked.
pub type BufferryRelease =
    Option<unsafe extern "C" fn(user_data: *mut c_void, may_be_in_use: bool)>;

/// What a callback is given, which the header lets any thread use.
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
pub(super) struct Release {
    function: BufferryRelease,
    user_data: UserData,
    may_be_in_use: AtomicBool,
}

impl Release {
    /// # Safety
    /// `function` may be called once with `user_data`, on any thread.
    pub unsafe fn new(function: BufferryRelease, user_data: *mut c_void) -> Self {
        Self { function, user_data: UserData(user_data), may_be_in_use: false.into() }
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
        self.may_be_in_use.fetch_or(*released != Released::Unused, Ordering::Relaxed);
    }
}

impl Drop for Release {
    fn drop(&mut self) {
        if let Some(function) = self.function {
            // SAFETY: the promise of `new`.
            unsafe { function(self.user_data.get(), *self.may_be_in_use.get_mut()) };
        }
    }
}
