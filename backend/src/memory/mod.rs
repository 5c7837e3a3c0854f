//! Caching pools for device, pinned and ordinary host memory.

mod cache;
pub(crate) mod pages;
mod pool;

pub use pool::{Block, MemoryLimits, MemoryPool, MemoryStats};
