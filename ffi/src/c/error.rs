//! Errors as C sees them.

use std::borrow::Cow;
use std::ffi::{CString, c_char};
use std::fmt::Display;

use bufferry::{Error, Fault, FaultKind};

use super::arguments::{escaped, text, unknown};
use super::call::{call, free};
use crate::codes;

/// What kind of failure an error is. Later versions may add codes.
pub type BufferryCode = i32;
/// The code of a null error.
pub const BUFFERRY_OK: BufferryCode = 0;
/// The arguments are wrong, alone or together.
pub const BUFFERRY_INVALID_ARGUMENT: BufferryCode = 1;
/// The request is valid, but this library, or DLPack, cannot express it.
pub const BUFFERRY_UNSUPPORTED: BufferryCode = 2;
/// The platform, the device or NIXL cannot be used on this machine.
pub const BUFFERRY_UNAVAILABLE: BufferryCode = 3;
/// A pool is full, and a smaller request may succeed. Or an endpoint holds back more than its limit.
pub const BUFFERRY_OUT_OF_MEMORY: BufferryCode = 4;
/// A leaf is unwritten, taken, exported or read-only, a launch has ended, or a stream is capturing a graph.
pub const BUFFERRY_INVALID_STATE: BufferryCode = 5;
/// A stream cannot wait for the work yet. See `bufferry_event_wait_recorded`.
pub const BUFFERRY_NOT_RECORDED: BufferryCode = 6;
/// The time ran out. Work that was only waited for goes on, and a blocking call's own transfer is cancelled.
pub const BUFFERRY_TIMED_OUT: BufferryCode = 7;
/// The feed is closed, or the manager or the endpoint has been shut down.
pub const BUFFERRY_CLOSED: BufferryCode = 8;
/// A callback tried to block on work that may need a later callback.
pub const BUFFERRY_WOULD_DEADLOCK: BufferryCode = 9;
/// The launch or the producer that was to write the data failed, or was freed before it ended. Or the offered buffer
/// that a pull reads has failed.
pub const BUFFERRY_PRODUCER_FAILED: BufferryCode = 10;
/// One operation failed on the device, which goes on working.
pub const BUFFERRY_DEVICE_FAILED: BufferryCode = 11;
/// The device is unusable.
pub const BUFFERRY_DEVICE_LOST: BufferryCode = 12;
/// The device belongs to the process that this one was forked from.
pub const BUFFERRY_FORKED: BufferryCode = 13;
/// A bug in the library.
pub const BUFFERRY_INTERNAL: BufferryCode = 14;
/// The transfer, or the one that was to write the data, was cancelled. See `bufferry_event_cancel`.
pub const BUFFERRY_CANCELLED: BufferryCode = 15;
/// A file is missing, a folder has no checkpoint to choose, or a checkpoint has no tensor of that name.
pub const BUFFERRY_NOT_FOUND: BufferryCode = 16;
/// The system could not open, read, write or sync a file, as on a full disk. Or an endpoint has no such interface,
/// cannot listen, or was refused by NIXL. The message has the reason.
pub const BUFFERRY_IO_FAILED: BufferryCode = 17;
/// A file is cut off, corrupt or of another format, disagrees with its index, or has changed since it was opened.
pub const BUFFERRY_BAD_FILE: BufferryCode = 18;
/// The offer has expired, was withdrawn, has had all of its pulls, or never existed.
pub const BUFFERRY_EXPIRED: BufferryCode = 19;
/// The other endpoint cannot be reached, has died or shut down, or broke the protocol.
pub const BUFFERRY_PEER_FAILED: BufferryCode = 20;

/// A code and a message.
#[derive(Debug)]
pub struct BufferryError {
    code: BufferryCode,
    message: CString,
    driver_code: Option<u32>,
}

impl BufferryError {
    pub(super) fn message(&self) -> Cow<'_, str> {
        self.message.to_string_lossy()
    }

    /// What the device makes of an error that the callback `who` has returned.
    pub(super) fn to_fault(&self, who: &str) -> Fault {
        let kind = match self.code {
            BUFFERRY_OUT_OF_MEMORY => FaultKind::OutOfMemory,
            BUFFERRY_DEVICE_LOST => FaultKind::Lost,
            _ => FaultKind::Failed,
        };
        Fault::new(kind, format!("{who} failed: {}", self.message()))
    }
}

/// An error for a callback to return, in whose message what cannot be printed is escaped. It is never null: a bad
/// argument, such as `BUFFERRY_OK`, gives an error about that.
///
/// Ownership: the caller frees it, or returns it to the library.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_error_new(
    code: BufferryCode,
    message: *const c_char,
) -> Option<Box<BufferryError>> {
    call(|| {
        if !(BUFFERRY_INVALID_ARGUMENT..=BUFFERRY_PEER_FAILED).contains(&code) {
            return Err(unknown("code", code, "BufferryCode of an error"));
        }
        // SAFETY: the header's rules.
        Err(Failure::new(code, escaped(unsafe { text(message, "message") }?)))
    })
}

/// The code of `error`, or `BUFFERRY_OK` if that is null.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_error_code(error: Option<&BufferryError>) -> BufferryCode {
    error.map_or(BUFFERRY_OK, |error| error.code)
}

/// The message of `error`, which is empty if that is null.
///
/// Ownership: the text lives as long as `error`.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_error_message(error: Option<&BufferryError>) -> *const c_char {
    error.map_or(c"", |error| &error.message).as_ptr()
}

/// The driver's own number for what caused `error`, which on CUDA is a `CUresult`. It is 0 if there is none.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_error_driver_code(error: Option<&BufferryError>) -> u32 {
    error.and_then(|error| error.driver_code).unwrap_or(0)
}

/// Frees an error.
///
/// Ownership: takes `error`.
/// Threads: exclusive use of `error`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_error_free(error: Option<Box<BufferryError>>) {
    free(error);
}

/// An error on its way out.
#[derive(Debug)]
pub(super) struct Failure(pub Box<BufferryError>);

pub(super) type Result<T> = std::result::Result<T, Failure>;

impl Failure {
    #[cold]
    pub fn new(code: BufferryCode, message: impl Display) -> Self {
        let message = CString::new(message.to_string().replace('\0', "\\0")).unwrap_or_default();
        Self(Box::new(BufferryError { code, message, driver_code: None }))
    }

    fn with_driver_code(mut self, code: Option<u32>) -> Self {
        self.0.driver_code = code;
        self
    }

    #[cold]
    pub fn invalid(message: impl Display) -> Self {
        Self::new(BUFFERRY_INVALID_ARGUMENT, message)
    }

    /// For `map_err`, to say which of many arguments an error is about.
    pub fn about<E: Into<Self>>(name: &str) -> impl FnOnce(E) -> Self {
        move |error| {
            let Self(error) = error.into();
            Self::new(error.code, format_args!("`{name}`: {}", error.message()))
                .with_driver_code(error.driver_code)
        }
    }
}

impl<E> From<E> for Failure
where
    Error: From<E>,
{
    #[cold]
    fn from(error: E) -> Self {
        let error = Error::from(error);
        Self::new(codes::of(&error).0, codes::reported(&error))
            .with_driver_code(error.fault().and_then(Fault::code))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::xla_abi::refused_for;

    #[test]
    fn a_refusal_is_reported_as_its_cause() {
        stand_in::StandIn::new().rerun(|| {
            let Failure(error) = refused_for(Error::ShutDown).into();
            assert_eq!(error.code, BUFFERRY_CLOSED);
            assert_eq!(error.message.to_str().unwrap(), Error::ShutDown.to_string());
        });
    }
}
