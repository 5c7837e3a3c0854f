//! Moves trees of arrays between host and device for a compiler runtime, and keeps track of when each one may be
//! read, written or freed.
//!
//! ```
//! use bufferry::{Device, Literal, TransferManager};
//!
//! let manager = TransferManager::new(Device::open_default()?); // CUDA when there is one, else the host
//! let weights = [1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0];
//! let input = Literal::tuple([Literal::array(&weights, [2, 3])?, Literal::scalar(&7u32)])?;
//!
//! let buffer = manager.to_device(&input)?;
//! let output = manager.from_device_async(&buffer).wait()?;
//! assert_eq!(output, input);
//! # Ok::<(), bufferry::Error>(())
//! ```
//!
//! | To | Start at |
//! |---|---|
//! | describe a value | [`Shape`], [`Layout`] |
//! | lend or own host memory | [`Literal`], [`LiteralMut`], [`OwnedLiteral`], [`Source`], [`Destination`], [`Scope`] |
//! | move it | [`TransferManager`], [`Prepared`], [`DeviceCopy`], [`Producer`], [`Infeed`] |
//! | use a part of it | [`Region`], [`BufferView::region`], [`BufferViewMut::split`] |
//! | spread it over several devices | [`DeviceGroup`], [`Sharding`] |
//! | load it from files, or save it | [`Checkpoint`], [`Load`], [`Save`] |
//! | run a kernel on it | [`Launch`] |
//! | move it inside a CUDA graph | [`BoundUpload`], [`BoundDownload`] |
//! | wait for it | [`Transfer`], [`DefinitionEvent`] |
//! | share a device with other code | [`Device`], [`Export`], [`TransferManager::import`] |
//! | write a backend, or use streams and pools directly | [`backend`] |

// The layers, from the top. Each uses only those below it.
mod api;

mod engine;

mod plan;

mod buffer;

mod order;

// What all layers share.
mod error;
mod options;
mod stats;

pub mod backend {
    //! What lies below transfers: the [`Backend`] trait that a new kind of device implements, and the streams, events
    //! and memory pools that are built on it.

    #[cfg(feature = "cuda")]
    pub use bufferry_backend::cuda;
    #[cfg(feature = "testing")]
    pub use bufferry_backend::testing;
    pub use bufferry_backend::{
        Address, AddressSpace, Allocator, Backend, Block, DeviceInfo, EnqueueFault, Event,
        ExportedEvent, Fault, FaultKind, Float, Frontier, HostBackend, HostFn, Kernels, Loop,
        MemoryKind, MemoryPool, MemoryStats, Op, Priority, RawEvent, RawStream, Stream, StreamId,
        StreamLease, StreamPool, StreamPoolStats, SubmitError, Transform, Unit, nvtx,
    };
}

pub use bufferry_backend::{
    Device, DeviceError, DeviceOptions, DeviceStats, OutOfMemory, Platform, Released,
};
#[cfg(feature = "proto")]
pub use bufferry_literal::LiteralProtoError;
#[cfg(feature = "checkpoint")]
pub use bufferry_literal::checkpoint::{
    Checkpoint, CheckpointError, CheckpointProblem, ReadMode, StoredTensor,
};
pub use bufferry_literal::{
    Complex, Element, HostMemory, Leaf, LeafError, LeafMut, Literal, LiteralDisplay, LiteralError,
    LiteralMut, OwnedLiteral, Strides, bf16, f8e4m3fn, f8e5m2, f16, relayout,
};
#[cfg(feature = "safetensors")]
pub use bufferry_literal::{Safetensors, SafetensorsError};
#[cfg(feature = "file")]
pub use bufferry_literal::{StoredLiteral, StoredLiteralError};
#[cfg(feature = "proto")]
pub use bufferry_shape::ShapeProtoError;
pub use bufferry_shape::{
    ArrayShape, Dimension, Layout, MAX_DEPTH, MAX_NODES, MAX_RANK, MAX_TEXT_BYTES, MAX_TILE_LEVELS,
    ParseError, ParseErrorKind, PrimitiveType, Region, RegionError, RegionProblem, Shape,
    ShapeError, ShapeIndex, ShapeKind, ShapeMismatch, ShapeTree, SplitConfig, Tile, TileDimension,
    Untransferable,
};

pub use self::api::{
    BoundDownload, BoundUpload, Destination, DeviceCopy, DeviceGroup, Infeed, Launch, Operand,
    Outfeed, Prepared, Producer, Scope, Sharding, Source, TransferManager,
};
#[cfg(feature = "checkpoint")]
pub use self::api::{Load, Save, Saving, Selection};
#[cfg(feature = "checkpoint")]
pub use self::engine::Progress;
// The manual uses these by their short names. They are documented with their kin in `backend`.
#[cfg(feature = "cuda")]
#[doc(no_inline)]
pub use self::backend::cuda;
#[cfg(feature = "testing")]
#[doc(no_inline)]
pub use self::backend::testing;
#[doc(no_inline)]
pub use self::backend::{
    Address, AddressSpace, Allocator, Backend, Block, DeviceInfo, EnqueueFault, Event,
    ExportedEvent, Fault, FaultKind, Frontier, HostBackend, HostFn, MemoryKind, MemoryPool,
    MemoryStats, Op, Priority, RawEvent, RawStream, Stream, StreamId, StreamLease, StreamPool,
    StreamPoolStats, SubmitError, nvtx,
};
pub use self::buffer::{
    BufferView, BufferViewMut, Export, ExternalGroup, ExternalWrite, PINNED_HOST_SPACE,
    ShapedBuffer, UNPINNED_HOST_SPACE, WriteHold,
};
pub use self::engine::{CopyRange, Wait};
pub use self::error::{Cause, Error, HandedBack, RemoteError, Result};
pub use self::options::{DynamicForm, StreamPolicy, TransferOptions};
pub use self::order::{DefinitionEvent, ExternalTransfer, Transfer};
pub use self::stats::{Operation, Route, StagingStats, Traffic, TransferStats};
