//! The mode in which the bus is free, so that a program shows only its own cost.
//!
//! A function's `free` block in `exports.rs` then runs in place of its body, ahead of the gate and its lock.

use std::cell::Cell;
use std::ffi::CStr;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use cudarc::driver::sys::CUevent;

use super::settings;

pub const NAME: &CStr = c"stand-in with a free bus, not a GPU";
/// The only device. Its context is current on every thread.
pub const DEVICE: usize = 0;

thread_local! {
    /// Set from finding a kernel until the next wait for a stream. Launches then run, so that the trial passes.
    pub static IS_TRYING_KERNEL: Cell<bool> = const { Cell::new(false) };
}

#[inline]
pub fn is_on() -> bool {
    static ON: LazyLock<bool> = LazyLock::new(|| settings::read(settings::FREE_BUS) == Some(1));
    *ON
}

/// An event is only a handle, since it is always complete.
pub fn new_event() -> CUevent {
    static NEXT: AtomicUsize = AtomicUsize::new(1);
    std::ptr::without_provenance_mut(NEXT.fetch_add(1, Ordering::Relaxed))
}
