//! The host's memory, which the default limits of all devices share.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::usable_bytes;
use crate::{Fault, FaultKind, MemoryKind, MemoryLimits};

/// By default, the most of the host's memory that all pools of this kind hold together.
pub(crate) fn default_limit(kind: MemoryKind) -> usize {
    if kind == MemoryKind::PinnedHost { usable_bytes() / 4 } else { usable_bytes() }
}

/// By default, the most of the host's memory that all pools keep for reuse together.
pub(crate) fn default_cache() -> usize {
    (usable_bytes() / 8).max(1 << 30).min(usable_bytes() / 4)
}

/// What the pools hold.
#[derive(Debug, Default)]
pub(super) struct Budget {
    /// Those that share a limit, and the pinned ones among them.
    all: AtomicUsize,
    pinned: AtomicUsize,
    /// Those that share the cache's limit.
    caching: AtomicUsize,
}

impl Budget {
    /// Counts a new segment of a pool, unless that would pass a limit that it shares.
    pub fn take(&self, kind: MemoryKind, limits: &MemoryLimits, len: usize) -> Result<(), Fault> {
        if limits.shares_limit {
            take(&self.all, len, default_limit(MemoryKind::UnpinnedHost), "host")?;
            if kind == MemoryKind::PinnedHost {
                take(&self.pinned, len, default_limit(kind), "pinned")
                    .inspect_err(|_| _ = self.all.fetch_sub(len, Ordering::Relaxed))?;
            }
        }
        if limits.shares_cache {
            self.caching.fetch_add(len, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Undoes one [`take`](Self::take).
    pub fn give_back(&self, kind: MemoryKind, limits: &MemoryLimits, len: usize) {
        for (count, is_counted) in [
            (&self.all, limits.shares_limit),
            (&self.pinned, limits.shares_limit && kind == MemoryKind::PinnedHost),
            (&self.caching, limits.shares_cache),
        ] {
            if is_counted {
                count.fetch_sub(len, Ordering::Relaxed);
            }
        }
    }

    /// Whether the caches would pass their limit if all blocks came back.
    pub fn may_overfill_cache(&self) -> bool {
        self.caching.load(Ordering::Relaxed) > default_cache()
    }
}

fn take(held: &AtomicUsize, len: usize, limit: usize, kind: &str) -> Result<(), Fault> {
    let grow = |held: usize| held.checked_add(len).filter(|held| *held <= limit);
    held.fetch_update(Ordering::Relaxed, Ordering::Relaxed, grow).map(drop).map_err(|held| {
        let why = format!(
            "all devices share a default limit of {limit} bytes of {kind} memory, and hold {held}"
        );
        Fault::new(FaultKind::OutOfMemory, why)
    })
}

/// The most that each pool may keep, so that pools of these sizes keep at most `total`. What a small one cannot use
/// goes to the others.
pub(super) fn fair_share(mut sizes: Vec<usize>, total: usize) -> usize {
    sizes.sort_unstable();
    let mut left = total;
    for (position, size) in sizes.iter().enumerate() {
        let even = left / (sizes.len() - position);
        if *size > even {
            return even;
        }
        left -= size;
    }
    total
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_pools_split_what_small_ones_leave() {
        assert_eq!(fair_share(vec![500, 0, 10, 90], 100), 45);
        assert_eq!(fair_share(vec![60, 40], 100), 100);
        assert_eq!(fair_share(vec![101], 100), 100);
    }
}
