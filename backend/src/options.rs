//! The settings of a device.

use std::sync::Arc;
use std::time::Duration;

use crate::driver::Driver;
use crate::memory::budget;
use crate::{Allocator, MemoryKind, MemoryLimits};

/// A new segment is larger than its first block by at most this fraction of the limit.
const SPARE_SHARE: usize = 16;

/// The bounds of a [`Device`](crate::Device)'s pools.
///
/// "The host's memory" is the machine's, or the limit of the process's cgroup if that is less. The defaults for it bound
/// all devices of the process together. A limit that you set is one device's own.
#[derive(Clone, Debug)]
#[must_use]
pub struct DeviceOptions {
    memory_limit: Option<usize>,
    pinned_limit: Option<usize>,
    host_limit: Option<usize>,
    cache_limit: Option<usize>,
    pub(crate) max_streams: usize,
    pub(crate) kernels: bool,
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
            kernels: true,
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
    /// Pools of the host's memory then also share that much of it, and never more than a quarter.
    ///
    /// The free part of a segment that still holds a live block cannot be given back, and does not count.
    pub fn cache_limit(self, bytes: usize) -> Self {
        Self { cache_limit: Some(bytes), ..self }
    }

    /// The bound of [`Device::streams`](crate::Device::streams). By default 16.
    pub fn max_streams(self, count: usize) -> Self {
        Self { max_streams: count, ..self }
    }

    /// Whether the device may change layouts and cast with [kernels](crate::Device::kernels). By default it may.
    /// Without them the CPU does that work.
    pub fn kernels(self, allowed: bool) -> Self {
        Self { kernels: allowed, ..self }
    }

    /// How long a full pool waits for dropped memory that unfinished work still uses. By default 10 seconds.
    ///
    /// It covers all the blocks of one call, and the wait for running transfers to let go of such memory.
    pub fn allocation_patience(self, patience: Duration) -> Self {
        Self { allocation_patience: patience, ..self }
    }

    /// Takes device memory from a runtime's allocator. Unless a [`cache_limit`](Self::cache_limit) is set, each
    /// block goes back to it as soon as its work has stopped.
    pub fn allocator(self, allocator: Arc<dyn Allocator>) -> Self {
        Self { allocator: Some(allocator), ..self }
    }

    pub(crate) fn limits(&self, kind: MemoryKind, driver: &Driver) -> MemoryLimits {
        let (limit, setting) = match kind {
            MemoryKind::Device => (self.memory_limit, "DeviceOptions::memory_limit"),
            MemoryKind::PinnedHost => (self.pinned_limit, "DeviceOptions::pinned_limit"),
            MemoryKind::UnpinnedHost => (self.host_limit, "DeviceOptions::host_limit"),
        };
        let bytes = limit.unwrap_or_else(|| match kind {
            MemoryKind::Device => driver.info.memory_bytes,
            _ => budget::default_limit(kind),
        });
        let is_host = driver.is_host_memory(kind);
        let cached_bytes = self.cache_limit.unwrap_or_else(|| match (bytes / 8).max(1 << 30) {
            usual if is_host => usual.min(budget::default_cache()),
            _ if self.allocator.is_some() => 0,
            usual => usual,
        });
        MemoryLimits {
            bytes,
            cached_bytes,
            shares_limit: is_host && limit.is_none(),
            shares_cache: is_host && self.cache_limit.is_none(),
            spare_bytes: cached_bytes.min(bytes / SPARE_SHARE),
            patience: self.allocation_patience,
            setting,
        }
    }
}
