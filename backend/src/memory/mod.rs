//! Blocks of device, pinned and ordinary host memory: from caching pools, or lent by other code.

mod arena;
mod block;
pub(crate) mod budget;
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
mod usable;

pub use block::Block;
#[cfg(feature = "cuda")]
pub(crate) use foreign::Access;
pub use foreign::Released;
pub(crate) use pinned::PinnedRanges;
pub use pool::{MemoryLimits, MemoryPool, MemoryStats};
pub use source::Allocator;
pub(crate) use usable::usable_bytes;
