//! Watches and steers the driver from inside the process that has loaded it.
//!
//! That process also has an unused copy of the driver, linked in with these helpers. So they reach the live one
//! through a symbol of the library. Both copies come from one run of the compiler, and only plain values cross.

use cudarc::driver::sys;

use crate::Counters;
use crate::driver::{function_index, state};

/// For [`fail`]: counts calls of every function that can fail.
pub const ANY_CALL: &str = "*";

#[derive(Clone, Copy)]
enum Request {
    Look,
    Reset,
    Fail { function: Option<usize>, nth: u64, code: u32 },
    FailCopyLate { nth: u64 },
    ClearFailures,
    Hold,
    Release,
}

type Control = fn(Request) -> Counters;

#[unsafe(no_mangle)]
fn bufferry_stand_in_control(request: Request) -> Counters {
    let mut state = state();
    match request {
        Request::Look => {}
        Request::Reset => state.reset_counters(),
        Request::Fail { function, nth, code } => state.faults.plan(function, nth, code),
        Request::FailCopyLate { nth } => state.faults.plan_late(nth),
        Request::ClearFailures => state.faults.clear(),
        Request::Hold => state.streams.hold(),
        Request::Release => state.streams.release(),
    }
    state.counters
}

fn control() -> Option<Control> {
    // SAFETY: `culib` is called only if there is a driver library, and that is the symbol's type.
    unsafe {
        let library = sys::is_culib_present().then(|| sys::culib())?;
        library.get::<Control>(b"bufferry_stand_in_control").ok().map(|control| *control)
    }
}

#[track_caller]
fn ask(request: Request) -> Counters {
    control().expect("this process was not started by `StandIn`")(request)
}

/// Whether this process's CUDA driver is the stand-in. If not, the other functions that steer it panic.
pub fn is_loaded() -> bool {
    control().is_some()
}

/// What the driver has seen.
pub fn counters() -> Counters {
    ask(Request::Look)
}

/// Starts the counts from zero, and the peaks from what is live.
pub fn reset_counters() {
    ask(Request::Reset);
}

/// Makes the `nth` call from now of a function, or of [`ANY_CALL`], do nothing and give `code`. It counts from 1.
///
/// [`ILLEGAL_ADDRESS`](crate::code::ILLEGAL_ADDRESS) is fatal, for both devices and for the rest of the process.
pub fn fail(function: &str, nth: u64, code: u32) {
    let function = (function != ANY_CALL).then(|| function_index(function));
    ask(Request::Fail { function, nth, code });
}

/// Accepts the `nth` copy call or launch from now, and fails fatally when its turn comes.
pub fn fail_copy_late(nth: u64) {
    ask(Request::FailCopyLate { nth });
}

/// Forgets the failures that have not happened yet.
pub fn clear_failures() {
    ask(Request::ClearFailures);
}

/// Pauses every copy, fill and launch that is enqueued from now on, until all holds have been dropped.
pub fn hold() -> Hold {
    ask(Request::Hold);
    Hold(())
}

/// Keeps work paused until it is dropped.
#[derive(Debug)]
#[must_use = "the work goes on as soon as this is dropped"]
pub struct Hold(());

impl Drop for Hold {
    fn drop(&mut self) {
        ask(Request::Release);
    }
}
