//! Devices, streams, events and memory pools for bufferry, on the host and on CUDA.

mod backend;
#[cfg(feature = "cuda")]
pub mod cuda;
mod fault;

pub use backend::{
    Address, Backend, DeviceInfo, EnqueueFault, HostFn, MemoryKind, Op, Priority, RawEvent,
    RawStream,
};
pub use fault::{Fault, FaultKind};
