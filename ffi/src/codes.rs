//! What C and XLA call each error.

// The enums may grow, and this lint names each variant that has no row yet.
#![deny(clippy::wildcard_enum_match_arm)]

use std::io::{self, ErrorKind};

use bufferry::{
    CheckpointProblem, DeviceError, Error, FaultKind, LiteralError, RemoteError, SafetensorsError,
    StoredLiteralError,
};

use crate::c::*;
use crate::xla_abi::Code;

const INVALID: Codes = Codes(BUFFERRY_INVALID_ARGUMENT, Code::INVALID_ARGUMENT);
const WRONG_STATE: Codes = Codes(BUFFERRY_INVALID_STATE, Code::FAILED_PRECONDITION);
const NO_MEMORY: Codes = Codes(BUFFERRY_OUT_OF_MEMORY, Code::RESOURCE_EXHAUSTED);
const UNSUPPORTED: Codes = Codes(BUFFERRY_UNSUPPORTED, Code::UNIMPLEMENTED);
const NOT_FOUND: Codes = Codes(BUFFERRY_NOT_FOUND, Code::NOT_FOUND);
const UNAVAILABLE: Codes = Codes(BUFFERRY_UNAVAILABLE, Code::UNAVAILABLE);
const TIMED_OUT: Codes = Codes(BUFFERRY_TIMED_OUT, Code::DEADLINE_EXCEEDED);
const PRODUCER_FAILED: Codes = Codes(BUFFERRY_PRODUCER_FAILED, Code::ABORTED);
/// An error without a row is our mistake, and not the caller's.
const UNLISTED: Codes = Codes(BUFFERRY_INTERNAL, Code::INTERNAL);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Codes(pub BufferryCode, pub Code);

/// The error to report. A refusal's own message names a function that only Rust has.
pub(crate) fn reported(error: &Error) -> &Error {
    if let Error::Refused { cause, .. } = error { reported(cause) } else { error }
}

/// The code that C gets for an error.
pub fn code_of(error: &Error) -> BufferryCode {
    of(error).0
}

pub(crate) fn of(error: &Error) -> Codes {
    match error {
        Error::Refused { cause, .. } | Error::Tensor { cause, .. } => of(cause),
        Error::Checkpoint(error) => of_checkpoint(error.problem()),
        Error::Remote(error) => of_remote(error),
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
        Error::NotCopyable { .. } | Error::Relayout { .. } => UNSUPPORTED,
        Error::NotRecorded { .. } => Codes(BUFFERRY_NOT_RECORDED, Code::FAILED_PRECONDITION),
        Error::WouldDeadlock => Codes(BUFFERRY_WOULD_DEADLOCK, Code::FAILED_PRECONDITION),
        Error::TimedOut => TIMED_OUT,
        Error::Cancelled => Codes(BUFFERRY_CANCELLED, Code::CANCELLED),
        Error::ShutDown => Codes(BUFFERRY_CLOSED, Code::CANCELLED),
        Error::Closed => Codes(BUFFERRY_CLOSED, Code::OUT_OF_RANGE),
        Error::Producer(_) | Error::Abandoned => PRODUCER_FAILED,
        _ => UNLISTED,
    }
}

fn of_device(error: &DeviceError) -> Codes {
    match error {
        DeviceError::Unavailable { .. } => UNAVAILABLE,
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

fn of_remote(error: &RemoteError) -> Codes {
    match error {
        RemoteError::Unavailable(_) => UNAVAILABLE,
        RemoteError::Endpoint(_) => Codes(BUFFERRY_IO_FAILED, Code::UNKNOWN),
        RemoteError::BadTicket(_) => INVALID,
        RemoteError::Version { .. } => UNSUPPORTED,
        RemoteError::Expired => Codes(BUFFERRY_EXPIRED, Code::NOT_FOUND),
        RemoteError::Deadline => TIMED_OUT,
        RemoteError::Peer { .. } => Codes(BUFFERRY_PEER_FAILED, Code::UNAVAILABLE),
        RemoteError::Producer(_) => PRODUCER_FAILED,
        RemoteError::HeldBack { .. } => NO_MEMORY,
        _ => UNLISTED,
    }
}

fn of_checkpoint(problem: &CheckpointProblem) -> Codes {
    use CheckpointProblem as Problem;
    match problem {
        Problem::Io(cause) | Problem::StoredLiteral(StoredLiteralError::Io { cause, .. }) => {
            of_io(cause)
        }
        Problem::Folder(_) | Problem::NoSuchTensor => NOT_FOUND,
        Problem::NotAFile
        | Problem::CannotSave(_)
        | Problem::StoredLiteral(StoredLiteralError::HeaderTooLarge { .. }) => INVALID,
        Problem::Safetensors(SafetensorsError::Dtype { .. })
        | Problem::StoredLiteral(StoredLiteralError::Newer { .. }) => UNSUPPORTED,
        // Nothing is lost: it may be opened again.
        Problem::Changed => Codes(BUFFERRY_BAD_FILE, Code::ABORTED),
        Problem::Safetensors(_)
        | Problem::StoredLiteral(_)
        | Problem::Index(_)
        | Problem::OutsideFolder(_)
        | Problem::NotInShard
        | Problem::NotInIndex
        | Problem::CutOff { .. }
        | Problem::Checksum
        | Problem::Value => Codes(BUFFERRY_BAD_FILE, Code::DATA_LOSS),
        _ => UNLISTED,
    }
}

#[expect(clippy::wildcard_enum_match_arm, reason = "the message tells the other kinds apart")]
fn of_io(error: &io::Error) -> Codes {
    match error.kind() {
        ErrorKind::NotFound => NOT_FOUND,
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => {
            Codes(BUFFERRY_IO_FAILED, Code::PERMISSION_DENIED)
        }
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
            Codes(BUFFERRY_IO_FAILED, Code::RESOURCE_EXHAUSTED)
        }
        _ => Codes(BUFFERRY_IO_FAILED, Code::UNKNOWN),
    }
}

#[cfg(test)]
mod tests {
    use bufferry::ShapeIndex;

    use super::*;
    use crate::xla_abi::Status;

    #[test]
    fn a_full_disk_is_neither_a_full_pool_nor_a_bad_file() {
        for (number, code) in [
            (libc::ENOSPC, Code::RESOURCE_EXHAUSTED),
            (libc::EACCES, Code::PERMISSION_DENIED),
            (libc::EIO, Code::UNKNOWN),
        ] {
            let problem = io::Error::from_raw_os_error(number).into();
            assert_eq!(of_checkpoint(&problem), Codes(BUFFERRY_IO_FAILED, code));
        }
    }

    #[test]
    fn a_sound_request_is_never_called_an_invalid_argument() {
        for error in [Error::ReadOnly { index: ShapeIndex::root() }, Error::Consumed] {
            assert_eq!(of(&error).0, BUFFERRY_INVALID_STATE);
            assert_eq!(Status::from(error).code, Code::FAILED_PRECONDITION);
        }
    }
}
