//! Devices, streams, events and memory pools for bufferry, on the host and on CUDA.
//!
//! This crate knows bytes, never shapes. A [`Backend`] is a thin, unchecked view of one device's driver. A
//! [`Device`] adds what every backend needs: [`Stream`]s whose work is numbered by [`Event`]s, a [`StreamPool`],
//! and [`MemoryPool`]s that take a block back at once and reuse it only when its work has stopped.
//!
//! Most programs want the `bufferry` crate, which re-exports this one.

mod adopt;
mod backend;
mod bridge;
mod bus;
mod capture;
#[cfg(feature = "cuda")]
pub mod cuda;
mod device;
mod driver;
mod error;
mod event;
mod fault;
mod fence;
mod host;
mod memory;
pub mod nvtx;
mod options;
mod platform;
#[doc(hidden)]
pub mod runtime;
mod stream;
mod stream_pool;
#[cfg(feature = "testing")]
pub mod testing;
mod timeline;
mod transform;

pub use adopt::ExportedEvent;
pub use backend::{
    Address, AddressSpace, Backend, DeviceInfo, EnqueueFault, HostFn, MemoryKind, Op, Priority,
    RawEvent, RawStream,
};
pub use bus::BusUser;
pub use device::{Device, DeviceStats};
pub use error::{DeviceError, OutOfMemory};
pub use event::{Event, Frontier};
pub use fault::{Fault, FaultKind};
pub use host::HostBackend;
pub use memory::{Allocator, Block, MemoryLimits, MemoryPool, MemoryStats, Released};
pub use options::DeviceOptions;
pub use platform::Platform;
pub use stream::{Stream, StreamId, SubmitError};
pub use stream_pool::{StreamLease, StreamPool, StreamPoolStats};
pub use transform::{Float, Kernels, Loop, Transform, Unit};
