//! The threads, locks, wakers and pages that bufferry's crates share. Not part of the public API.

mod cpus;
mod fork;
pub(crate) mod host_function;
mod queue;
mod sync;
mod task;
mod wait_queue;
mod wakers;

pub use cpus::{follow_process_affinity, usable_cores};
pub use fork::Process;
pub(crate) use queue::QueueWatch;
pub use queue::WorkQueue;
#[cfg(feature = "testing")]
pub use sync::without_new_threads;
pub use sync::{Condvar, Mutex, MutexGuard, atomic};
pub use task::{block_on, block_on_until, poll_for, yield_now};
pub use wait_queue::{Ticket, WaitQueue};
pub use wakers::{Waiter, Wakers};

pub use crate::memory::pages::Pages;

/// Runs code that is not ours. The panic hook has already reported a panic, and our threads must outlive it.
pub fn contain_panic(code: impl FnOnce()) {
    if let Err(payload) = std::panic::catch_unwind(std::panic::AssertUnwindSafe(code)) {
        // Dropping the payload could panic again.
        std::mem::forget(payload);
    }
}

/// A `tracing` event. A subscriber is user code, and its panic must not cut short a release or a submission.
macro_rules! log {
    ($level:ident, $($event:tt)+) => {
        $crate::runtime::contain_panic(|| tracing::$level!($($event)+))
    };
}
pub(crate) use log;
