//! Errors as XLA has them: one of Abseil's codes, and a message.

use std::fmt;
use std::panic::{self, AssertUnwindSafe};

use bufferry::{DeviceError, Error, FaultKind, LeafError, LiteralError, ShapeError};

use super::c_enum;

pub(crate) type Result<T, E = Status> = std::result::Result<T, E>;

c_enum! {
    /// The kind of an error. PJRT and the FFI number them alike.
    Code, "Error_Code_" {
        OK = 0,
        CANCELLED = 1,
        INVALID_ARGUMENT = 3,
        DEADLINE_EXCEEDED = 4,
        NOT_FOUND = 5,
        ALREADY_EXISTS = 6,
        RESOURCE_EXHAUSTED = 8,
        FAILED_PRECONDITION = 9,
        ABORTED = 10,
        OUT_OF_RANGE = 11,
        UNIMPLEMENTED = 12,
        INTERNAL = 13,
        UNAVAILABLE = 14,
        DATA_LOSS = 15,
        UNAUTHENTICATED = 16,
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Status {
    pub code: Code,
    pub message: String,
}

impl Status {
    #[cold]
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Code::INVALID_ARGUMENT, message)
    }

    /// Runs `call`, and turns a panic into a status, since none may unwind into C.
    #[inline]
    pub fn catch(call: impl FnOnce() -> Result<()>) -> Result<()> {
        panic::catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|payload| {
            let text = payload.downcast_ref::<String>().map(String::as_str);
            let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
            Err(Self::new(Code::INTERNAL, format!("bufferry panicked: {text}")))
        })
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Status {}

impl From<Error> for Status {
    #[cold]
    fn from(error: Error) -> Self {
        let code = match &error {
            // Its own message names a function that only Rust has.
            Error::Refused { cause, .. } => return Self::from(Error::clone(cause)),
            Error::Producer(cause) => match cause.downcast_ref::<Self>() {
                Some(status) => return status.clone(),
                None => Code::ABORTED,
            },
            Error::Allocation { cause, .. }
            | Error::Copy { cause, .. }
            | Error::Kernel { cause }
            | Error::Device(cause) => device_code(cause),
            Error::Literal(LiteralError::OutOfMemory { .. }) => Code::RESOURCE_EXHAUSTED,
            Error::Undefined { .. }
            | Error::Taken { .. }
            | Error::Exported { .. }
            | Error::NotRecorded { .. }
            | Error::WouldDeadlock => Code::FAILED_PRECONDITION,
            Error::Abandoned => Code::ABORTED,
            Error::Cancelled | Error::ShutDown => Code::CANCELLED,
            Error::Closed => Code::OUT_OF_RANGE,
            Error::TimedOut => Code::DEADLINE_EXCEEDED,
            _ => Code::INVALID_ARGUMENT,
        };
        Self::new(code, error.to_string())
    }
}

fn device_code(error: &DeviceError) -> Code {
    match error {
        DeviceError::Unavailable { .. } => Code::UNAVAILABLE,
        DeviceError::OutOfMemory(_) | DeviceError::StreamsExhausted { .. } => {
            Code::RESOURCE_EXHAUSTED
        }
        DeviceError::AlreadyPinned { .. } => Code::ALREADY_EXISTS,
        DeviceError::Capturing | DeviceError::Forked => Code::FAILED_PRECONDITION,
        DeviceError::Fault(fault) if fault.kind() == FaultKind::OutOfMemory => {
            Code::RESOURCE_EXHAUSTED
        }
        DeviceError::Fault(_) => Code::INTERNAL,
        _ => Code::INVALID_ARGUMENT,
    }
}

impl From<LeafError> for Status {
    fn from(error: LeafError) -> Self {
        Self::invalid(format!("the host array is invalid: {error}"))
    }
}

macro_rules! through_error {
    ($($cause:ty),*) => {$(
        impl From<$cause> for Status {
            fn from(cause: $cause) -> Self {
                Error::from(cause).into()
            }
        }
    )*};
}

through_error!(DeviceError, LiteralError, ShapeError);

#[cfg(test)]
pub(super) mod tests {
    use bufferry::{Device, Literal, Platform, Priority, TransferManager};

    use super::*;

    /// Only a launch on CUDA can make the rest of this error, so this needs the stand-in driver.
    pub(crate) fn refused_for(cause: Error) -> Error {
        let device = Device::open(Platform::Cuda, 0).unwrap();
        let stream = device.create_stream(Priority::Default).unwrap();
        let manager = TransferManager::new(device);
        let mut input = manager.to_device(Literal::scalar(&1u8)).unwrap();
        let mut launch = manager.launch(&stream).unwrap();
        launch.donate(&mut input).unwrap();
        let Err(Error::Refused { donated, .. }) = launch.run(|_, _| {}) else {
            panic!("a closure was not refused as a GPU's kernel");
        };
        Error::Refused { cause: Box::new(cause), donated }
    }

    #[test]
    fn a_cancellation_has_its_code() {
        assert_eq!(Status::from(Error::Cancelled).code, Code::CANCELLED);
    }

    #[test]
    fn a_refusal_is_reported_as_its_cause() {
        stand_in::StandIn::new().rerun(|| {
            let Status { code, message } = refused_for(Error::TimedOut).into();
            assert_eq!((code, message), (Code::DEADLINE_EXCEEDED, Error::TimedOut.to_string()));
        });
    }
}
