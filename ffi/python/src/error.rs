//! The library's errors as Python's exceptions.

use bufferry::{CheckpointError, DeviceError, Error, LiteralError, RemoteError, ShapeError};
use bufferry_ffi::dlpack::Refusal;
use bufferry_ffi::{c, code_of};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

macro_rules! exceptions {
    ($($class:ident: $($code:ident)|+;)*) => {
        $(pyo3::import_exception!(bufferry._errors, $class);)*

        /// The exception for one of C's codes.
        pub fn exception(code: c::BufferryCode, message: String) -> PyErr {
            match code {
                $($(c::$code)|+ => $class::new_err(message),)*
                _ => InternalError::new_err(message),
            }
        }
    };
}

exceptions! {
    InvalidArgumentError: BUFFERRY_INVALID_ARGUMENT;
    UnsupportedError: BUFFERRY_UNSUPPORTED;
    UnavailableError: BUFFERRY_UNAVAILABLE;
    OutOfMemoryError: BUFFERRY_OUT_OF_MEMORY;
    InvalidStateError: BUFFERRY_INVALID_STATE | BUFFERRY_NOT_RECORDED | BUFFERRY_WOULD_DEADLOCK;
    TimedOutError: BUFFERRY_TIMED_OUT;
    ClosedError: BUFFERRY_CLOSED;
    CancelledError: BUFFERRY_CANCELLED;
    ProducerFailedError: BUFFERRY_PRODUCER_FAILED;
    DeviceFailedError: BUFFERRY_DEVICE_FAILED;
    DeviceLostError: BUFFERRY_DEVICE_LOST;
    ForkedError: BUFFERRY_FORKED;
    NotFoundError: BUFFERRY_NOT_FOUND;
    IOFailedError: BUFFERRY_IO_FAILED;
    BadFileError: BUFFERRY_BAD_FILE;
    ExpiredError: BUFFERRY_EXPIRED;
    PeerFailedError: BUFFERRY_PEER_FAILED;
    InternalError: BUFFERRY_INTERNAL;
}

// These narrow the exception of their code.
pyo3::import_exception!(bufferry._errors, BadTicketError);
pyo3::import_exception!(bufferry._errors, DeadlineError);

pub type Result<T> = std::result::Result<T, Failure>;

/// An error from either side. The library's stay as they are until a call returns, so that they can be matched.
#[derive(Debug)]
pub enum Failure {
    Library(Box<Error>),
    Python(PyErr),
}

impl Failure {
    pub fn invalid(message: impl Into<String>) -> Self {
        InvalidArgumentError::new_err(message.into()).into()
    }

    pub fn unsupported(message: impl Into<String>) -> Self {
        UnsupportedError::new_err(message.into()).into()
    }

    pub fn invalid_state(message: impl Into<String>) -> Self {
        InvalidStateError::new_err(message.into()).into()
    }

    /// The same failure, with the place of its array before the message.
    #[cold]
    pub fn at(py: Python<'_>, place: &str, failure: Self) -> Self {
        let error = PyErr::from(failure);
        // An interrupt is about no array, and not every class of exception can be made from one message.
        let placed = error
            .is_instance_of::<PyException>(py)
            .then(|| error.get_type(py).call1((format!("at {place}: {}", error.value(py)),)));
        let Some(Ok(placed)) = placed else { return error.into() };
        let placed = PyErr::from_value(placed);
        placed.set_cause(py, error.traceback(py).is_some().then_some(error));
        placed.into()
    }

    pub fn is_timeout(&self) -> bool {
        matches!(self, Self::Library(error) if matches!(**error, Error::TimedOut))
    }
}

macro_rules! from_library {
    ($($error:ty),*) => {$(
        impl From<$error> for Failure {
            fn from(error: $error) -> Self {
                Self::Library(Box::new(error.into()))
            }
        }
    )*};
}

from_library!(Error, CheckpointError, DeviceError, LiteralError, RemoteError, ShapeError);

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Unsupported(message) => Self::unsupported(message),
            Refusal::Malformed(message) => Self::invalid(message),
            Refusal::Transfer(error) => error.into(),
        }
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Library(error) => match *error {
                Error::Remote(RemoteError::BadTicket(_)) => {
                    BadTicketError::new_err(error.to_string())
                }
                Error::Remote(RemoteError::Deadline) => DeadlineError::new_err(error.to_string()),
                _ => exception(code_of(&error), error.to_string()),
            },
            Failure::Python(error) => error,
        }
    }
}
