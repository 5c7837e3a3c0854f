//! Cuts an offer into the groups that become ready and the chunks that travel.
//!
//! Both sides see the leaves laid end to end, each at a multiple of [`ALIGNMENT`], and name bytes by their *offset* in that
//! layout. They make the same plan from the ticket, so a message needs only the numbers of chunks.

use std::ops::Range;

use bufferry::{Shape, ShapedBuffer};

/// A GPU's slabs have their leaves this far apart, so small neighbours are one copy with their padding.
const ALIGNMENT: usize = 256;

/// A leaf of this size is worth a registration and a read of its own. Smaller ones travel together.
pub const LARGE_LEAF: usize = 64 << 10;

/// The longest chunk, and the size of a slot of staging.
pub const CHUNK: usize = 2 << 20;

#[derive(Debug, Default)]
pub struct Plan {
    /// Where each leaf starts.
    pub offsets: Vec<usize>,
    pub groups: Vec<Group>,
    pub chunks: Vec<Chunk>,
    /// The chunks of each stretch of leaves that the sender produces together.
    pub stretches: Vec<Range<usize>>,
}

/// One large leaf, or small neighbours of one stretch that fit a chunk.
#[derive(Debug)]
pub struct Group {
    pub leaves: Range<usize>,
    pub chunks: Range<usize>,
}

#[derive(Debug)]
pub struct Chunk {
    pub bytes: Range<usize>,
    pub group: usize,
    pub is_of_large_leaf: bool,
}

impl Plan {
    /// `stretches` counts the leaves of each. The shape is that of a buffer that exists, so no size overflows.
    pub fn new(shape: &Shape, stretches: &[usize]) -> Self {
        let mut plan = Self { offsets: Vec::with_capacity(shape.leaf_count()), ..Self::default() };
        let (mut leaves, mut end) = (shape.leaves().iter(), 0usize);
        for &count in stretches {
            let first = plan.chunks.len();
            // The small leaves that are in no group yet, and their bytes.
            let (mut small, mut bytes) = (0, end..end);
            for leaf in leaves.by_ref().take(count) {
                let len = ShapedBuffer::memory_for(leaf).map_or(0, |(len, _)| len);
                let start = end.next_multiple_of(ALIGNMENT);
                end = start + len;
                plan.offsets.push(start);
                if small > 0 && (len >= LARGE_LEAF || end - bytes.start > CHUNK) {
                    plan.add_group(std::mem::take(&mut small), bytes.clone(), false);
                }
                if len >= LARGE_LEAF {
                    plan.add_group(1, start..end, true);
                } else {
                    bytes = if small == 0 { start } else { bytes.start }..end;
                    small += 1;
                }
            }
            // Even an empty tuple has a chunk, so that its pull hears from the sender.
            if small > 0 || count == 0 {
                plan.add_group(small, bytes, false);
            }
            plan.stretches.push(first..plan.chunks.len());
        }
        plan
    }

    fn add_group(&mut self, leaves: usize, bytes: Range<usize>, is_of_large_leaf: bool) {
        let (group, first) = (self.groups.len(), self.chunks.len());
        for chunk in 0..bytes.len().div_ceil(CHUNK).max(1) {
            let start = bytes.start + chunk * CHUNK;
            let bytes = start..bytes.end.min(start + CHUNK);
            self.chunks.push(Chunk { bytes, group, is_of_large_leaf });
        }
        let first_leaf = self.groups.last().map_or(0, |last| last.leaves.end);
        self.groups.push(Group {
            leaves: first_leaf..first_leaf + leaves,
            chunks: first..self.chunks.len(),
        });
    }

    /// The offsets of some chunks, of which there is at least one.
    pub fn bytes(&self, chunks: &Range<usize>) -> Range<usize> {
        self.chunks[chunks.start].bytes.start..self.chunks[chunks.end - 1].bytes.end
    }

    /// The first of `chunks`, and as many of the next as can travel with it: those of the same large leaf, or else small
    /// leaves that fit one slot.
    pub fn first_piece(&self, chunks: &Range<usize>) -> Range<usize> {
        let first = &self.chunks[chunks.start];
        if first.is_of_large_leaf {
            return chunks.start..chunks.end.min(self.groups[first.group].chunks.end);
        }
        let fits = |chunk: &&Chunk| {
            !chunk.is_of_large_leaf && chunk.bytes.end - first.bytes.start <= CHUNK
        };
        chunks.start..chunks.start + self.chunks[chunks.clone()].iter().take_while(fits).count()
    }
}

#[cfg(test)]
mod tests {
    use bufferry::PrimitiveType;

    use super::*;

    fn plan(lengths: &[usize], stretches: &[usize]) -> Plan {
        let leaves = lengths.iter().map(|&len| Shape::array(PrimitiveType::U8, [len]).unwrap());
        Plan::new(&Shape::tuple(leaves).unwrap(), stretches)
    }

    #[test]
    fn small_neighbours_share_a_chunk_and_large_leaves_are_cut() {
        let plan = plan(&[1, 0, 300, CHUNK + 1, 2], &[5]);
        assert_eq!(plan.offsets, [0, 256, 256, 768, CHUNK + 1024]);
        assert_eq!(Vec::from_iter(plan.groups.iter().map(|group| group.leaves.len())), [3, 1, 1]);
        let chunks = Vec::from_iter(plan.chunks.iter().map(|chunk| chunk.bytes.len()));
        assert_eq!(chunks, [556, CHUNK, 1, 2]);
        assert_eq!([0..4, 1..4, 3..4].map(|rest| plan.first_piece(&rest)), [0..1, 1..3, 3..4]);
    }

    #[test]
    fn stretches_are_ready_apart_but_may_travel_together() {
        let plan = plan(&[LARGE_LEAF / 2; 100], &[1, 2, 97]);
        assert_eq!(
            Vec::from_iter(plan.groups.iter().map(|group| group.leaves.len())),
            [1, 2, 64, 33]
        );
        assert_eq!(plan.stretches, [0..1, 1..2, 2..4]);
        assert_eq!(plan.first_piece(&(0..4)), 0..2);
    }

    #[test]
    fn an_empty_tuple_has_one_empty_chunk() {
        let plan = plan(&[], &[0]);
        assert_eq!((plan.chunks.len(), plan.bytes(&plan.stretches[0])), (1, 0..0));
    }
}
