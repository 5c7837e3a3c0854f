//! Marks the threads on which a GPU's stream runs a closure.
//!
//! The driver may be holding a lock while it waits for that stream, so a closure must not depend on a driver call. Safe
//! code would make some unawares, by asking about an event or by dropping a stream.

use std::cell::Cell;

std::thread_local! {
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

#[inline]
pub(crate) fn is_inside() -> bool {
    IS_INSIDE.get()
}

#[cfg(feature = "cuda")]
pub(crate) fn run(closure: impl FnOnce()) {
    IS_INSIDE.set(true);
    super::contain_panic(closure);
    IS_INSIDE.set(false);
}
