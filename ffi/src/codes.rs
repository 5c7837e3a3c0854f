//! What C and XLA call each error.

// The enums may grow, and this lint names each variant that has no row yet.
#![deny(clippy::wildcard_enum_match_arm)]

use bufferry::{DeviceError, Error, FaultKind, LiteralError};

use crate::c::*;
use crate::xla_abi::Code;

const INVALID: Codes = Codes(BUFFERRY_INVALID_ARGUMENT, Code::INVALID_ARGUMENT);
const WRONG_STATE: Codes = Codes(BUFFERRY_INVALID_STATE, Code::FAILED_PRECONDITION);
const NO_MEMORY: Codes = Codes(BUFFERRY_OUT_OF_MEMORY, Code::RESOURCE_EXHAUSTED);
/// An error without a row is our mistake, and not the caller's.
const UNLISTED: Codes = Codes(BUFFERRY_INTERNAL, Code::INTERNAL);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Codes(pub BufferryCode, pub Code);

/// The error to report. A refusal's own message names a function that only Rust has.
pub(crate) fn reported(error: &Error) -> &Error {
    if let Error::Refused { cause, .. } = error { reported(cause) } else { error }
}

pub(crate) fn of(error: &Error) -> Codes {
    match error {
        Error::Refused { cause, .. } | Error::Tensor { cause, .. } => of(cause),
        Error::Checkpoint(_) => INVALID,
        Error::Allocation { cause, .. }
        | Error::Copy { cause, .. }
        | Error::Kernel { cause }
        | Error::Device(cause) => of_device(cause),
        Error::Literal(LiteralError::OutOfMemory { .. }) => NO_MEMORY,
        Error::Shape(_)
        | Error::Parse(_)
        | Error::Literal(_)
        | Error::Mismatch { .. }
        | Error::DynamicSize { .. }
        | Error::WrongDevice { .. }
        | Error::Range { .. }
        | Error::Region { .. }
        | Error::InvalidUse(_) => INVALID,
        Error::Undefined { .. }
        | Error::Taken { .. }
        | Error::Exported { .. }
        | Error::ReadOnly { .. }
        | Error::Consumed => WRONG_STATE,
        Error::NotCopyable { .. } | Error::Relayout { .. } => {
            Codes(BUFFERRY_UNSUPPORTED, Code::UNIMPLEMENTED)
        }
        Error::NotRecorded { .. } => Codes(BUFFERRY_NOT_RECORDED, Code::FAILED_PRECONDITION),
        Error::WouldDeadlock => Codes(BUFFERRY_WOULD_DEADLOCK, Code::FAILED_PRECONDITION),
        Error::TimedOut => Codes(BUFFERRY_TIMED_OUT, Code::DEADLINE_EXCEEDED),
        Error::Cancelled => Codes(BUFFERRY_CANCELLED, Code::CANCELLED),
        Error::ShutDown => Codes(BUFFERRY_CLOSED, Code::CANCELLED),
        Error::Closed => Codes(BUFFERRY_CLOSED, Code::OUT_OF_RANGE),
        Error::Producer(_) | Error::Abandoned => Codes(BUFFERRY_PRODUCER_FAILED, Code::ABORTED),
        _ => UNLISTED,
    }
}

fn of_device(error: &DeviceError) -> Codes {
    match error {
        DeviceError::Unavailable { .. } => Codes(BUFFERRY_UNAVAILABLE, Code::UNAVAILABLE),
        DeviceError::InvalidSetting { .. } | DeviceError::InvalidRange { .. } => INVALID,
        DeviceError::OutOfMemory(_) => NO_MEMORY,
        DeviceError::StreamsExhausted { .. } => {
            Codes(BUFFERRY_INVALID_STATE, Code::RESOURCE_EXHAUSTED)
        }
        DeviceError::Capturing => WRONG_STATE,
        DeviceError::AlreadyPinned { .. } => Codes(BUFFERRY_INVALID_STATE, Code::ALREADY_EXISTS),
        DeviceError::Forked => Codes(BUFFERRY_FORKED, Code::FAILED_PRECONDITION),
        DeviceError::Fault(fault) => match fault.kind() {
            FaultKind::OutOfMemory => NO_MEMORY,
            FaultKind::Failed => Codes(BUFFERRY_DEVICE_FAILED, Code::INTERNAL),
            FaultKind::Lost => Codes(BUFFERRY_DEVICE_LOST, Code::INTERNAL),
            _ => UNLISTED,
        },
        _ => UNLISTED,
    }
}

#[cfg(test)]
mod tests {
    use bufferry::ShapeIndex;

    use super::*;
    use crate::xla_abi::Status;

    #[test]
    fn a_sound_request_is_never_called_an_invalid_argument() {
        for error in [Error::ReadOnly { index: ShapeIndex::root() }, Error::Consumed] {
            assert_eq!(of(&error).0, BUFFERRY_INVALID_STATE);
            assert_eq!(Status::from(error).code, Code::FAILED_PRECONDITION);
        }
    }
}
