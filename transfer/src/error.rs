//! Everything that can go wrong, by what the caller can do about it.

use std::ops::Range;
use std::sync::Arc;

use bufferry_backend::{Device, DeviceError, Fault, OutOfMemory, SubmitError};
use bufferry_literal::LiteralError;
use bufferry_literal::relayout::RelayoutError;
use bufferry_shape::{ParseError, Shape, ShapeError, ShapeIndex};

/// The result of anything that bufferry does.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call was refused or a transfer failed. An index counts from the root of the buffer concerned.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A shape is invalid, too large, or cannot be held by a device.
    #[error(transparent)]
    Shape(#[from] ShapeError),
    /// Text is not a shape.
    #[error(transparent)]
    Parse(#[from] ParseError),
    /// Host memory does not fit its shape.
    #[error(transparent)]
    Literal(#[from] LiteralError),
    /// The two sides of a transfer differ in structure, element type or dimensions.
    #[error(
        "shapes differ at {index}: the source is {} and the destination is {}",
        describe(from),
        describe(to)
    )]
    Mismatch {
        /// Where they first differ.
        index: ShapeIndex,
        /// The source there.
        from: Shape,
        /// The destination there.
        to: Shape,
    },
    /// The run-time sizes of a dynamic leaf do not fit a shape that has to hold them.
    #[error("leaf {index} has the dynamic sizes {sizes:?}, which do not fit {}", shape.brief())]
    DynamicSize {
        /// The leaf.
        index: ShapeIndex,
        /// Its sizes.
        sizes: Vec<i32>,
        /// The shape that they exceed, or whose static dimensions they differ from.
        shape: Shape,
    },
    /// A leaf cannot be brought from one layout into the other.
    #[error("leaf {index} cannot change layout: {cause}")]
    Relayout {
        /// The leaf.
        index: ShapeIndex,
        /// Why not.
        cause: RelayoutError,
    },
    /// A buffer or a stream belongs to another device.
    #[error("the {what} belongs to {found}, but is used with {expected}")]
    WrongDevice {
        /// What was passed.
        what: &'static str,
        /// Its device.
        found: String,
        /// The device that it was used with.
        expected: String,
    },
    /// A leaf was read before anything wrote it.
    #[error("leaf {index} cannot be read, because nothing has written it")]
    Undefined {
        /// The leaf.
        index: ShapeIndex,
    },
    /// A leaf's memory has moved to another buffer.
    #[error("leaf {index} was donated, or taken out of this buffer")]
    Taken {
        /// The leaf.
        index: ShapeIndex,
    },
    /// A leaf's memory may not be written. See [`ShapedBuffer::freeze`](crate::ShapedBuffer::freeze).
    #[error("leaf {index} is read-only, so it can be neither overwritten nor donated")]
    ReadOnly {
        /// The leaf.
        index: ShapeIndex,
    },
    /// A byte range does not lie within one array leaf.
    #[error("bytes {range:?} are not within {index}, which is {} and has {len} bytes of its own", shape.brief())]
    Range {
        /// What the range was asked of.
        index: ShapeIndex,
        /// Its shape.
        shape: Shape,
        /// The range.
        range: Range<usize>,
        /// The bytes that there are. A tuple has none.
        len: usize,
    },
    /// A leaf cannot be donated while an [`Export`](crate::Export) of it lasts.
    #[error("leaf {index} cannot be donated while it is exported")]
    Exported {
        /// The leaf.
        index: ShapeIndex,
    },
    /// A stream cannot wait for work that is only promised. [`DefinitionEvent::recorded`](crate::DefinitionEvent::recorded)
    /// says when it can.
    #[error("a stream cannot wait for {waiting_for} yet, because that has not reached a stream")]
    NotRecorded {
        /// The work, named as in [`TransferManager::waits`](crate::TransferManager::waits).
        waiting_for: String,
    },
    /// A leaf means something only on its own device.
    #[error("leaf {index} is {}, which cannot be copied from {from} to {to}", shape.brief())]
    NotCopyable {
        /// The leaf.
        index: ShapeIndex,
        /// Its shape.
        shape: Shape,
        /// The source's device.
        from: String,
        /// The destination's device.
        to: String,
    },
    /// The arguments are each valid, but the call makes no sense with them.
    #[error("{0}")]
    InvalidUse(String),
    /// There was no memory for a leaf. Nothing stays allocated.
    #[error("cannot allocate leaf {index}, {}: {cause}", shape.brief())]
    Allocation {
        /// The leaf, or the first of the small leaves that were to share the memory.
        index: ShapeIndex,
        /// Its shape.
        shape: Shape,
        /// What the pool said.
        cause: DeviceError,
    },
    /// The device failed a copy. Whatever depends on the leaf gets this error until the leaf is overwritten.
    #[error("the copy of leaf {index} failed: {cause}")]
    Copy {
        /// The leaf, or the first of the leaves that travelled together.
        index: ShapeIndex,
        /// What the device said.
        cause: DeviceError,
    },
    /// The work of a launch failed, or that which was to fill imported memory.
    #[error("the kernel failed: {cause}")]
    Kernel {
        /// What the device said, or the message of a host kernel's panic.
        cause: DeviceError,
    },
    /// The cause that a producer gave to [`Producer::fail`](crate::Producer::fail) or
    /// [`Launch::fail`](crate::Launch::fail).
    #[error("the producer failed: {0}")]
    Producer(Arc<dyn std::error::Error + Send + Sync>),
    /// The device cannot be opened or used.
    #[error(transparent)]
    Device(#[from] DeviceError),
    /// Whatever was to write a buffer went away without doing so.
    #[error("the producer was dropped before it wrote the buffer")]
    Abandoned,
    /// The manager was shut down before the work could start.
    #[error("the transfer manager has been shut down")]
    ShutDown,
    /// The feed has been closed, and has nothing left to give.
    #[error("the feed is closed")]
    Closed,
    /// The deadline passed. The work goes on.
    #[error("the deadline passed with the work unfinished")]
    TimedOut,
    /// A callback tried to block on something that may need a later callback.
    #[error(
        "a callback cannot block on work that may itself wait for a callback; use on_ready instead"
    )]
    WouldDeadlock,
    /// A transfer was polled again after it had given its result.
    #[error("the transfer has already given its result")]
    Consumed,
}

/// Tuples differ by their length, which abridged text would hide.
fn describe(shape: &Shape) -> String {
    match shape.is_tuple() {
        true => format!("the {}-tuple {}", shape.children().len(), shape.brief()),
        false => shape.brief().to_string(),
    }
}

impl Error {
    /// The device's fault, if that is the cause.
    pub fn fault(&self) -> Option<&Fault> {
        match self.device_error()? {
            DeviceError::Fault(fault) => Some(fault),
            _ => None,
        }
    }

    /// The request that a pool could not meet, if that is the cause.
    pub fn out_of_memory(&self) -> Option<&OutOfMemory> {
        match self.device_error()? {
            DeviceError::OutOfMemory(request) => Some(request),
            _ => None,
        }
    }

    fn device_error(&self) -> Option<&DeviceError> {
        match self {
            Self::Allocation { cause, .. }
            | Self::Copy { cause, .. }
            | Self::Kernel { cause }
            | Self::Device(cause) => Some(cause),
            _ => None,
        }
    }

    #[cold]
    pub(crate) fn wrong_device(what: &'static str, found: String, expected: &Device) -> Self {
        Self::WrongDevice { what, found, expected: format!("{expected:#}") }
    }

    pub(crate) fn copy(tree: &Shape, leaf: usize, cause: impl Into<DeviceError>) -> Self {
        Self::Copy { index: leaf_index(tree, leaf), cause: cause.into() }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Self::Device(fault.into())
    }
}

/// Whatever was enqueued is forgotten. A [`Launch`](crate::Launch) that is then dropped still follows it.
impl From<SubmitError> for Error {
    fn from(error: SubmitError) -> Self {
        Self::Device(error.cause)
    }
}

/// Hot paths carry a leaf's position, and turn it into an index only for an error.
#[cold]
pub(crate) fn leaf_index(tree: &Shape, leaf: usize) -> ShapeIndex {
    tree.leaf_index(leaf).unwrap_or_default()
}
