//! Waiting for data.

use std::ffi::c_void;

use bufferry::{DefinitionEvent, Transfer};

use super::arguments::{deadline, required};
use super::call::{call, free};
use super::release::UserData;
use super::{BufferryError, BufferryStream};
use crate::{callbacks, wait};

/// A timeout that never ends, as does any other below zero.
pub const BUFFERRY_FOREVER: i64 = -1;

/// Says when a transfer is done or some leaves hold their data, or why they never will.
#[derive(Debug)]
pub struct BufferryEvent(pub DefinitionEvent);

impl From<Transfer> for BufferryEvent {
    fn from(transfer: Transfer) -> Self {
        Self(transfer.event().clone())
    }
}

/// Is given an event's outcome: null, or an error that it must free.
pub type BufferryOnReady =
    Option<unsafe extern "C" fn(user_data: *mut c_void, error: Option<Box<BufferryError>>)>;

/// Says whether there is an outcome yet, and returns it if it is a failure. It never blocks.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_event_poll(
    event: Option<&BufferryEvent>,
    is_ready: Option<&mut bool>,
) -> Option<Box<BufferryError>> {
    call(|| {
        let status = required(event, "event")?.0.status();
        *required(is_ready, "is_ready")? = status.is_some();
        Ok(status.unwrap_or(Ok(()))?)
    })
}

/// Blocks until there is an outcome, and returns it.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_event_wait(
    event: Option<&BufferryEvent>,
    timeout_ns: i64,
) -> Option<Box<BufferryError>> {
    call(|| Ok(wait::until(&required(event, "event")?.0, deadline(timeout_ns))?))
}

/// Blocks until the work has reached its streams, so that another stream can wait for it. Work behind a launch
/// that has not ended has not. This says nothing of the outcome.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_event_wait_recorded(
    event: Option<&BufferryEvent>,
    timeout_ns: i64,
) -> Option<Box<BufferryError>> {
    call(|| Ok(required(event, "event")?.0.wait_recorded(deadline(timeout_ns))?))
}

/// Calls `callback` once with the outcome, on the device's callback thread, unless this returns an error.
///
/// Ownership: `user_data` lasts until then. `event` need not.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_event_on_ready(
    event: Option<&BufferryEvent>,
    callback: BufferryOnReady,
    user_data: *mut c_void,
) -> Option<Box<BufferryError>> {
    call(|| {
        let (callback, user_data) = (required(callback, "callback")?, UserData(user_data));
        required(event, "event")?.0.on_ready(move |outcome| {
            // SAFETY: the caller asked for this call.
            unsafe { callbacks::notify(callback, (user_data.get(), call(|| Ok(outcome?)))) }
        });
        Ok(())
    })
}

/// Makes later work on `stream` wait for the event. It keeps no memory alive: a launch or an export does.
/// It blocks while the library is still issuing the work. To limit that, call `bufferry_event_wait_recorded` first.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_event_hold_back(
    event: Option<&BufferryEvent>,
    stream: Option<&BufferryStream>,
) -> Option<Box<BufferryError>> {
    call(|| Ok(required(event, "event")?.0.hold_back(&required(stream, "stream")?.0)?))
}

/// Asks the transfer that gave `event` as its `*done` or `*durable` to stop, and returns at once. It ends with
/// `BUFFERRY_CANCELLED`, unless only the device had work left. Its host memory is free again as after any other
/// outcome, and not before. An event from `bufferry_buffer_event` cancels nothing.
///
/// A buffer that it had not begun to write keeps its old value. Otherwise the leaves that it did not finish fail
/// with the same code. A download may have written some of its host memory.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_event_cancel(
    event: Option<&BufferryEvent>,
) -> Option<Box<BufferryError>> {
    call(|| required(event, "event").map(|event| event.0.cancel()))
}

/// Frees an event. The work goes on, and its callbacks still run.
///
/// Ownership: takes `event`.
/// Threads: exclusive use of `event`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_event_free(event: Option<Box<BufferryEvent>>) {
    free(event);
}
