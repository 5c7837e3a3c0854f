//! Blocks of device, pinned and ordinary host memory: from caching pools, or lent by other code.

mod arena;
mod block;
mod cache;
mod foreign;
pub(crate) mod pages;
mod pinned;
mod pool;
mod relief;
#[cfg(all(feature = "cuda", target_os = "linux"))]
mod resident;
mod siblings;
mod sizing;
mod source;
mod store;

pub use block::Block;
pub use foreign::Released;
pub(crate) use pinned::PinnedRanges;
pub use pool::{MemoryLimits, MemoryPool, MemoryStats};
pub use source::Allocator;
