//! Keeps driver calls out of a process that is exiting, and out of a forked child.
//!
//! The driver tears itself down in exit handlers while other threads still run. Ours is registered later,
//! so it runs first: it turns new calls away and gives those in progress a moment to return.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::time::{Duration, Instant};

use crate::runtime::log;

/// Ample for a call that does not wait for the device, and all that one which does can add to an exit.
const EXIT_GRACE: Duration = Duration::from_millis(200);

/// The id of the process that first reached for the driver, or zero.
static OWNER: AtomicU32 = AtomicU32::new(0);
static EXITING: AtomicBool = AtomicBool::new(false);
static GUARDS: AtomicUsize = AtomicUsize::new(0);

/// Claims the driver for this process, unless an ancestor had done so before forking it.
pub(super) fn claim_driver() -> bool {
    let us = std::process::id();
    OWNER.compare_exchange(0, us, SeqCst, SeqCst).map_or_else(|owner| owner == us, |_| true)
}

/// Costs a system call.
pub(super) fn is_forked_child() -> bool {
    OWNER.load(SeqCst) != std::process::id()
}

pub(super) fn is_exiting() -> bool {
    EXITING.load(SeqCst)
}

/// Puts our exit handler ahead of all that the driver has registered so far.
pub(super) fn watch_for_exit() {
    // SAFETY: the handler does not unwind, and may run any number of times.
    if unsafe { libc::atexit(on_exit) } != 0 {
        log!(warn, "no exit handler could be registered: CUDA calls may race with exit");
    }
}

extern "C" fn on_exit() {
    // A forked child inherits the count of guards, but not the threads that would drop them.
    if EXITING.swap(true, SeqCst) || is_forked_child() {
        return;
    }
    let start = Instant::now();
    while GUARDS.load(SeqCst) != 0 && start.elapsed() < EXIT_GRACE {
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// Held during driver calls. The exit handler waits for all of them to be dropped, for at most [`EXIT_GRACE`].
pub(super) struct ExitGuard(());

impl ExitGuard {
    /// Ask [`is_exiting`] afterwards. The handler sets, then counts, so one of the two sees the other.
    #[inline]
    pub fn take() -> Self {
        GUARDS.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for ExitGuard {
    fn drop(&mut self) {
        GUARDS.fetch_sub(1, SeqCst);
    }
}
