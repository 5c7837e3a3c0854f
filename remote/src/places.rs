//! Where one side keeps the bytes of an offer.

use std::ops::Range;
use std::sync::Arc;

use bufferry::{Address, Block, BufferView};

use crate::plan::{LARGE_LEAF, Plan};

/// A read of a shorter run costs more than gathering it on the device first.
const SHORTEST_RUN: usize = 4096;

/// Whether a view is a region that is better moved through a compact copy.
pub fn has_short_runs(view: &BufferView<'_>) -> bool {
    !view.is_contiguous() && view.runs().any(|(_, len)| len < SHORTEST_RUN)
}

/// Bytes that are neighbours both in memory and in the [plan](crate::plan).
#[derive(Clone, Copy, Debug)]
pub struct Run {
    pub offset: usize,
    pub address: Address,
    pub len: usize,
    block: usize,
}

/// The runs of some views, by rising offset. It keeps their memory alive.
#[derive(Debug, Default)]
pub struct Places {
    runs: Vec<Run>,
    blocks: Vec<Arc<Block>>,
}

impl Places {
    /// Adds the next view. `blocks` are those of its export or its external write, and `offsets` those of its leaves.
    pub fn add(&mut self, view: &BufferView<'_>, blocks: &[Arc<Block>], offsets: &[usize]) {
        let (is_tuple, alignment) = (view.shape().is_tuple(), view.device().info().alignment);
        let (mut block, mut end) = (self.blocks.len(), offsets.first().copied().unwrap_or(0));
        self.blocks.extend_from_slice(blocks);
        for (position, (address, len)) in view.runs().enumerate().filter(|(_, run)| run.1 > 0) {
            // A tuple has a run for each leaf, and a region's runs follow each other.
            let offset = if is_tuple { offsets[position] } else { end };
            let gap = offset - std::mem::replace(&mut end, offset + len);
            while !holds(&self.blocks[block], address, len) {
                block += 1;
            }
            match self.runs.last_mut() {
                // Every leaf starts at a multiple of the alignment, so a shorter gap within a block is padding.
                Some(last)
                    if last.block == block
                        && gap < alignment
                        && last.address.offset(last.len + gap) == address =>
                {
                    last.len += gap + len;
                }
                _ => self.runs.push(Run { offset, address, len, block }),
            }
        }
    }

    /// The parts of runs that have these offsets.
    pub fn runs(&self, bytes: Range<usize>) -> impl Iterator<Item = Run> {
        let first = self.runs.partition_point(|run| run.offset + run.len <= bytes.start);
        self.runs[first..].iter().take_while(move |run| run.offset < bytes.end).map(move |run| {
            let offset = run.offset.max(bytes.start);
            let len = (run.offset + run.len).min(bytes.end) - offset;
            Run { offset, address: run.address.offset(offset - run.offset), len, ..*run }
        })
    }

    pub fn block(&self, run: &Run) -> &Arc<Block> {
        &self.blocks[run.block]
    }

    /// The block that NIXL can use for a piece as it lies: that of a large leaf, or one in which enough small leaves lie
    /// just as they do in the plan. Other pieces are staged.
    pub fn direct_block(&self, plan: &Plan, chunks: &Range<usize>) -> Option<&Arc<Block>> {
        let bytes = plan.bytes(chunks);
        let first = self.runs(bytes.clone()).next()?;
        let is_one_long_run = first.len == bytes.len() && first.len >= LARGE_LEAF;
        (plan.chunks[chunks.start].is_of_large_leaf || is_one_long_run).then(|| self.block(&first))
    }
}

fn holds(block: &Block, address: Address, len: usize) -> bool {
    block.address() <= address && address.offset(len) <= block.address().offset(block.size())
}
