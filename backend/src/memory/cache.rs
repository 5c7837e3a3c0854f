//! The blocks that a pool keeps for reuse. It makes no backend call.
//!
//! A block is busy until the host has seen all its uses reached, and idle from then on. Only idle blocks leave.

use std::collections::{BTreeMap, VecDeque};

use crate::{Address, Frontier};

const SMALLEST_CLASS: usize = 256;
const LARGEST_STEP: usize = 2 << 20;

/// The size that a request is rounded up to: by at most an eighth, or 256 bytes if that is more, and under 2 MiB.
pub(super) fn size_class(len: usize) -> Option<usize> {
    let len = len.max(1);
    let step = ((1 << len.ilog2()) / 8).clamp(SMALLEST_CLASS, LARGEST_STEP);
    len.checked_add(step - 1).map(|padded| padded & !(step - 1))
}

/// One backend allocation.
#[derive(Clone, Copy, Debug)]
pub(super) struct Extent {
    pub start: Address,
    pub len: usize,
}

#[derive(Debug, Default)]
pub(super) struct Cache {
    /// Starts by size, each with the time that it came back. The newest is last.
    idle: BTreeMap<usize, VecDeque<(Address, u64)>>,
    busy: Vec<(Extent, Frontier)>,
    clock: u64,
    /// Misses since the busy blocks were last looked at.
    misses: usize,
    pub idle_bytes: usize,
    pub busy_bytes: usize,
}

impl Cache {
    pub fn bytes(&self) -> usize {
        self.idle_bytes + self.busy_bytes
    }

    pub fn insert(&mut self, extent: Extent, uses: Frontier) {
        if uses.is_reached() {
            self.clock += 1;
            self.idle_bytes += extent.len;
            self.idle.entry(extent.len).or_default().push_back((extent.start, self.clock));
        } else {
            self.busy_bytes += extent.len;
            self.busy.push((extent, uses));
        }
    }

    /// The idle block of this size that was used last, and so is likeliest to be in a CPU cache.
    pub fn take(&mut self, len: usize) -> Option<Extent> {
        let (start, _) = self.idle.get_mut(&len)?.pop_back()?;
        self.idle_bytes -= len;
        Some(Extent { start, len })
    }

    /// The smallest busy block of at least this size that can still become idle, and what it waits for.
    pub fn take_busy(&mut self, len: usize) -> Option<(Extent, Frontier)> {
        let fits = self
            .busy
            .iter()
            .enumerate()
            .filter(|(_, (extent, uses))| extent.len >= len && !uses.is_stranded());
        let (position, _) = fits.min_by_key(|(_, (extent, _))| extent.len)?;
        let (extent, uses) = self.busy.remove(position);
        self.busy_bytes -= extent.len;
        Some((extent, uses))
    }

    /// The block that has been idle longest.
    pub fn evict(&mut self) -> Option<Extent> {
        self.idle.retain(|_, starts| !starts.is_empty());
        let (&len, starts) = self
            .idle
            .iter_mut()
            .min_by_key(|(_, starts)| starts.front().map(|(_, since)| *since))?;
        let (start, _) = starts.pop_front()?;
        self.idle_bytes -= len;
        Some(Extent { start, len })
    }

    /// Counts a miss, and says whether the busy blocks are due a look. A long list gets one less often.
    pub fn note_miss(&mut self) -> bool {
        self.misses += 1;
        !self.busy.is_empty() && self.misses > self.busy.len() / 64
    }

    /// What each busy block waits for.
    pub fn busy_uses(&self) -> impl Iterator<Item = &Frontier> {
        self.busy.iter().map(|(_, uses)| uses)
    }

    /// The same, for the busy blocks that can still become idle.
    pub fn awaited_uses(&self) -> impl Iterator<Item = &Frontier> {
        self.busy_uses().filter(|uses| !uses.is_stranded())
    }

    /// Makes idle the busy blocks whose uses have been seen to end.
    pub fn promote(&mut self) {
        self.misses = 0;
        let finished: Vec<_> = self.busy.extract_if(.., |(_, uses)| uses.is_reached()).collect();
        for (extent, uses) in finished {
            self.busy_bytes -= extent.len;
            self.insert(extent, uses);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_waste_little() {
        assert_eq!(size_class(0), Some(256));
        assert_eq!(size_class(65 << 20), Some(66 << 20));
        assert_eq!(size_class(usize::MAX), None);
        for len in (1..1 << 30).step_by(999_983).chain(1..5000) {
            let waste = size_class(len).unwrap() - len;
            assert!(waste < (len / 8).clamp(SMALLEST_CLASS, LARGEST_STEP), "{len} wastes {waste}");
        }
    }
}
