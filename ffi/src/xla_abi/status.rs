//! Errors as XLA has them: one of Abseil's codes, and a message.

use std::fmt;

use bufferry::{DeviceError, Error, LeafError, LiteralError, ShapeError};

use super::c_enum;
use crate::{codes, panic};

pub(crate) type Result<T, E = Status> = std::result::Result<T, E>;

c_enum! {
    /// The kind of an error. PJRT and the FFI number them alike.
    Code, "Error_Code_" {
        OK = 0,
        CANCELLED = 1,
        UNKNOWN = 2,
        INVALID_ARGUMENT = 3,
        DEADLINE_EXCEEDED = 4,
        NOT_FOUND = 5,
        ALREADY_EXISTS = 6,
        PERMISSION_DENIED = 7,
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
        panic::catch(call).unwrap_or_else(|message| Err(Self::new(Code::INTERNAL, message)))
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
        let error = codes::reported(&error);
        if let Error::Producer(cause) = error
            && let Some(status) = cause.downcast_ref::<Self>()
        {
            return status.clone();
        }
        Self::new(codes::of(error).1, error.to_string())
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
