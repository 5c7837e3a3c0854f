//! The settings of a device.

use std::sync::Arc;
use std::time::Duration;

use crate::{Allocator, MemoryKind, MemoryLimits};

/// A new segment is larger than its first block by at most this fraction of the limit.
const SPARE_SHARE: usize = 16;

/// The bounds of a [`Device`](crate::Device)'s pools.
#[derive(Clone, Debug)]
#[must_use]
pub struct DeviceOptions {
    pub(crate) memory_limit: Option<usize>,
    pub(crate) pinned_limit: Option<usize>,
    pub(crate) host_limit: Option<usize>,
    cache_limit: Option<usize>,
    pub(crate) max_streams: usize,
    pub(crate) allocation_patience: Duration,
    pub(crate) allocator: Option<Arc<dyn Allocator>>,
}

impl Default for DeviceOptions {
    fn default() -> Self {
        Self {
            memory_limit: None,
            pinned_limit: None,
            host_limit: None,
            cache_limit: None,
            max_streams: 16,
            allocation_patience: Duration::from_secs(10),
            allocator: None,
        }
    }
}

impl DeviceOptions {
    /// The most device memory to hold. By default, all of it.
    pub fn memory_limit(self, bytes: usize) -> Self {
        Self { memory_limit: Some(bytes), ..self }
    }

    /// The most pinned memory for literals and buffers, staging aside. By default, a quarter of the host's memory.
    pub fn pinned_limit(self, bytes: usize) -> Self {
        Self { pinned_limit: Some(bytes), ..self }
    }

    /// The most ordinary host memory for downloaded literals and buffers. By default, all of the host's.
    pub fn host_limit(self, bytes: usize) -> Self {
        Self { host_limit: Some(bytes), ..self }
    }

    /// The most that each pool keeps for reuse. By default an eighth of its limit, and at least 1 GiB.
    ///
    /// The free part of a segment that still holds a live block cannot be given back, and does not count.
    pub fn cache_limit(self, bytes: usize) -> Self {
        Self { cache_limit: Some(bytes), ..self }
    }

    /// The bound of [`Device::streams`](crate::Device::streams). By default 16.
    pub fn max_streams(self, count: usize) -> Self {
        Self { max_streams: count, ..self }
    }

    /// How long a full pool waits for dropped memory that unfinished work still uses. By default 10 seconds.
    ///
    /// A transfer manager may wait as long again for its running transfers to let go of such memory.
    pub fn allocation_patience(self, patience: Duration) -> Self {
        Self { allocation_patience: patience, ..self }
    }

    /// Takes device memory from a runtime's allocator. Unless a [`cache_limit`](Self::cache_limit) is set, each
    /// block goes back to it as soon as its work has stopped.
    pub fn allocator(self, allocator: Arc<dyn Allocator>) -> Self {
        Self { allocator: Some(allocator), ..self }
    }

    pub(crate) fn limits(
        &self,
        kind: MemoryKind,
        bytes: usize,
        setting: &'static str,
    ) -> MemoryLimits {
        let borrowed = kind == MemoryKind::Device && self.allocator.is_some();
        let cached_bytes =
            self.cache_limit.unwrap_or(if borrowed { 0 } else { (bytes / 8).max(1 << 30) });
        let spare_bytes = cached_bytes.min(bytes / SPARE_SHARE);
        MemoryLimits {
            bytes,
            cached_bytes,
            spare_bytes,
            patience: self.allocation_patience,
            setting,
        }
    }
}
