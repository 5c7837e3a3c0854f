//! Everything that can go wrong, by what the caller can do about it.

use std::any::Any;
use std::fmt;
use std::net::SocketAddr;
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;

use bufferry_backend::runtime::{Mutex, WorkQueue};
use bufferry_backend::{Device, DeviceError, Fault, OutOfMemory, SubmitError};
use bufferry_literal::LiteralError;
use bufferry_literal::relayout::{RelayoutError, is_castable};
use bufferry_shape::{ParseError, RegionError, Shape, ShapeError, ShapeIndex};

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
        "{} differ{}: the source is {} and the destination is {}; {}",
        difference(from, to).0,
        if index.is_empty() { String::new() } else { format!(" at {index}") },
        describe(from),
        describe(to),
        difference(from, to).1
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
    #[error("{} has the dynamic sizes {sizes:?}, which do not fit {}", named(index), shape.brief())]
    DynamicSize {
        /// The leaf.
        index: ShapeIndex,
        /// Its sizes.
        sizes: Vec<i32>,
        /// The shape that they exceed, or whose static dimensions they differ from.
        shape: Shape,
    },
    /// A leaf cannot be brought from one layout into the other.
    #[error("{} cannot change layout: {cause}", named(index))]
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
    /// A leaf was read, or written in part, before anything wrote it.
    #[error(
        "nothing has written {} yet; write all of it, or allocate it zeroed, before you read it or write a part of it",
        named(index)
    )]
    Undefined {
        /// The leaf.
        index: ShapeIndex,
    },
    /// A leaf's memory has moved to another buffer.
    #[error(
        "{} was donated or taken; use the buffer that it moved to, or swap it back",
        named(index)
    )]
    Taken {
        /// The leaf.
        index: ShapeIndex,
    },
    /// A leaf's memory may not be written. See [`ShapedBuffer::freeze`](crate::ShapedBuffer::freeze).
    #[error(
        "{} is read-only, so it can be neither overwritten nor donated; copy it first",
        named(index)
    )]
    ReadOnly {
        /// The leaf.
        index: ShapeIndex,
    },
    /// A byte range does not lie within one array leaf.
    #[error("bytes {range:?} are not within {}, which is {} and has {len} bytes of its own", named(index), shape.brief())]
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
    /// A region does not fit its leaf, cannot be written, or overlaps another that is used with it.
    #[error("{}{cause}", if index.is_empty() { String::new() } else { format!("at leaf {index}, ") })]
    Region {
        /// What the region was asked of.
        index: ShapeIndex,
        /// The region, and what is wrong with it.
        cause: Box<RegionError>,
    },
    /// A leaf cannot be donated while an [`Export`](crate::Export) of it lasts.
    #[error("{} cannot be donated while it is exported; drop the export first", named(index))]
    Exported {
        /// The leaf.
        index: ShapeIndex,
    },
    /// A stream cannot wait for work that is only promised. [`DefinitionEvent::recorded`](crate::DefinitionEvent::recorded)
    /// says when it can.
    #[error(
        "a stream cannot wait for {waiting_for} yet, because that has not reached a stream; wait until it is recorded"
    )]
    NotRecorded {
        /// The work, named as in [`TransferManager::waits`](crate::TransferManager::waits).
        waiting_for: String,
    },
    /// A leaf means something only on its own device.
    #[error("{} is {}, which cannot be copied from {from} to {to}", named(index), shape.brief())]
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
    #[error("cannot allocate {}, {}: {cause}", named(index), shape.brief())]
    Allocation {
        /// The leaf, or the first of the small leaves that were to share the memory.
        index: ShapeIndex,
        /// Its shape.
        shape: Shape,
        /// What the pool said.
        cause: DeviceError,
    },
    /// The device failed a copy. Whatever reads the bytes that it was to write gets this error, until they are overwritten.
    #[error("the copy {} failed: {cause}", copied(index))]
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
    #[error("the producer{} failed: {}", .0.subject(), .0)]
    Producer(Cause),
    /// [`Launch::run`](crate::Launch::run) refused a launch that had donated inputs. [`Error::take_donated`] has them.
    #[error("{cause}; Error::take_donated gives back the donated inputs")]
    Refused {
        /// Why.
        cause: Box<Error>,
        /// The inputs.
        donated: HandedBack,
    },
    /// A checkpoint's file cannot be read or written, or is not what it should be.
    #[cfg(feature = "checkpoint")]
    #[error(transparent)]
    Checkpoint(#[from] bufferry_literal::checkpoint::CheckpointError),
    /// Any other error that is about one tensor of a checkpoint.
    #[error("{path:?}: tensor {name:?}: {cause}")]
    Tensor {
        /// Its file.
        path: Arc<Path>,
        /// Its name.
        name: Arc<str>,
        /// What went wrong.
        cause: Box<Error>,
    },
    /// A transfer between processes was refused or failed.
    #[error(transparent)]
    Remote(#[from] RemoteError),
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
    /// The transfer, or the one that was to write the buffer, was [cancelled](crate::Transfer::cancel).
    #[error("the transfer was cancelled")]
    Cancelled,
    /// The deadline passed. Work that was only waited for goes on, and a blocking call's own transfer is cancelled.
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

/// Why `bufferry-remote` refused or failed a transfer between processes. It is here because buffers carry it to
/// their readers.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RemoteError {
    /// NIXL is missing, is of another version, or does not load. The text says how to install it.
    #[error("{0}")]
    Unavailable(String),
    /// The endpoint cannot be opened, or NIXL refused a call on this side.
    #[error("{0}")]
    Endpoint(String),
    /// The bytes are not a whole ticket, or it is not one that this endpoint may use.
    #[error("the ticket {0}")]
    BadTicket(String),
    /// A ticket or a sender is of another version.
    #[error(
        "the sender has version {found} of bufferry's remote protocol, and this program has version {supported}; \
         use the same release on both sides"
    )]
    Version {
        /// The sender's.
        found: u32,
        /// This library's.
        supported: u32,
    },
    /// The offer's lifetime ran out. A receiver also gets this for an offer that has ended otherwise, or never existed.
    #[error("the offer has expired, was withdrawn, has had all its pulls, or was never made")]
    Expired,
    /// A pull's own deadline passed.
    #[error("the pull's deadline passed before all of its data had arrived")]
    Deadline,
    /// The sender cannot be reached, has gone, or broke the protocol.
    #[error("the sender at {address} {problem}")]
    Peer {
        /// Where its ticket says that it listens.
        address: SocketAddr,
        /// What happened.
        problem: String,
    },
    /// The offered leaves failed on the sender, with an error of this text.
    #[error("the sender's buffer failed: {0}")]
    Producer(String),
    /// Too much memory is held back for peers that have stopped answering.
    #[error(
        "{bytes} bytes are held back for silent peers, and the limit is {limit}; \
         new transfers are refused until those peers answer or exit"
    )]
    HeldBack {
        /// How much is.
        bytes: usize,
        /// The endpoint's limit.
        limit: usize,
    },
}

/// The error that a producer failed with. It dereferences to that error, so `is` and `downcast_ref` work.
#[derive(Clone)]
pub struct Cause(Arc<UsersError>);

struct UsersError {
    /// `None` once it is being dropped.
    error: Option<Box<dyn std::error::Error + Send + Sync>>,
    /// What was failed, if it was part of a promised buffer.
    index: Option<ShapeIndex>,
    callbacks: WorkQueue,
}

impl Cause {
    pub(crate) fn new(
        error: Box<dyn std::error::Error + Send + Sync>,
        index: Option<ShapeIndex>,
        device: &Device,
    ) -> Self {
        let callbacks = device.callbacks().clone();
        Self(Arc::new(UsersError { error: Some(error), index, callbacks }))
    }

    fn subject(&self) -> String {
        self.0
            .index
            .iter()
            .filter(|index| !index.is_empty())
            .map(|index| format!(" of {index}"))
            .collect()
    }
}

impl Deref for Cause {
    type Target = dyn std::error::Error + Send + Sync;

    fn deref(&self) -> &Self::Target {
        self.0.error.as_deref().unwrap_or(&fmt::Error)
    }
}

impl Drop for UsersError {
    /// The last clone may go under any of our locks, and the destructor is the user's code.
    fn drop(&mut self) {
        let error = self.error.take();
        // With no thread to take it, a leak is better than a deadlock.
        std::mem::forget(self.callbacks.try_push(Box::new(move || drop(error))));
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&**self, f)
    }
}

impl fmt::Debug for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&**self, f)
    }
}

/// What a refused call was handed. Clones of the error share it.
#[derive(Clone, Debug)]
pub struct HandedBack(Arc<Mutex<Option<Box<dyn Any + Send>>>>);

impl HandedBack {
    pub(crate) fn new(value: impl Any + Send) -> Self {
        Self(Arc::new(Mutex::new(Some(Box::new(value)))))
    }

    pub(crate) fn take<T: Any>(&self) -> Option<T> {
        self.0.lock().take()?.downcast().ok().map(|value| *value)
    }
}

/// A leaf, in words. The index of a buffer that is one array, `{}`, would tell its reader nothing.
pub(crate) fn named(index: &ShapeIndex) -> String {
    if index.is_empty() { "the buffer".into() } else { format!("leaf {index}") }
}

/// A device tells only which submission failed, and that may have carried later leaves too.
fn copied(first: &ShapeIndex) -> String {
    if first.is_empty() { "of the buffer".into() } else { format!("that starts at leaf {first}") }
}

/// What differs between two shapes that are not compatible, and what to do about it.
fn difference(from: &Shape, to: &Shape) -> (&'static str, &'static str) {
    match from.as_array().zip(to.as_array()) {
        Some((from, to)) if from.element_type() != to.element_type() => {
            let advice = match is_castable(from.element_type()) && is_castable(to.element_type()) {
                true => {
                    "a transfer does not convert unless it is asked to cast to the destination's type"
                }
                false => "a transfer does not convert these, so give both sides one type",
            };
            ("the element types", advice)
        }
        Some((from, to)) if from.dimensions() != to.dimensions() => {
            ("the dimensions", "a transfer does not reshape, so give both sides the same")
        }
        Some(_) => ("the shapes", "only their layouts may"),
        None => ("the structures", "use a view to transfer a part of a tuple"),
    }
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
            Self::Tensor { cause, .. } => cause.device_error(),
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

/// What errors call a tensor. Unlike the tensor, it does not keep its file open.
#[cfg(feature = "checkpoint")]
#[derive(Debug)]
pub(crate) struct TensorName {
    path: Arc<Path>,
    name: Arc<str>,
}

#[cfg(feature = "checkpoint")]
impl TensorName {
    pub fn of(tensor: &crate::StoredTensor) -> Self {
        Self { path: tensor.path().into(), name: tensor.name().into() }
    }

    /// Names the tensor in an error, unless that is about the whole transfer or names one already.
    pub fn blame(&self, error: Error) -> Error {
        use Error::*;
        let cause = match error {
            Cancelled | TimedOut | ShutDown | Checkpoint(_) | Tensor { .. } => return error,
            Copy { cause, .. } => Device(cause),
            error => error,
        };
        Tensor { path: Arc::clone(&self.path), name: Arc::clone(&self.name), cause: cause.into() }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Self::Device(fault.into())
    }
}

/// It waits for whatever was [enqueued](SubmitError::enqueued) all the same, since `?` goes on to drop the memory
/// that this work uses.
impl From<SubmitError> for Error {
    fn from(error: SubmitError) -> Self {
        error.enqueued.inspect(|enqueued| _ = enqueued.wait());
        Self::Device(error.cause)
    }
}

/// Hot paths carry a leaf's position, and turn it into an index only for an error.
#[cold]
pub(crate) fn leaf_index(tree: &Shape, leaf: usize) -> ShapeIndex {
    tree.leaf_index(leaf).unwrap_or_default()
}
