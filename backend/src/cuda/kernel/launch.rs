//! The kernel's one parameter. It carries the blocks too, so a launch needs no upload and no memory of its own.

use crate::transform::format::Format;
use crate::transform::plan::Part;
use crate::{Fault, FaultKind, Transform, Unit};

/// Each loop but the last at least doubles the count of units, which fits 32 bits.
const MAX_RANK: usize = 32;
const THREADS: u32 = 256;

/// `Launch` in transform.cu. Each pair is the source's and then the destination's.
#[repr(C)]
pub(super) struct Launch {
    /// The lowest address at which a block starts.
    base: [u64; 2],
    /// The product of the counts.
    units: u32,
    rank: u32,
    /// The bytes that a thread copies, or zero for a cast.
    width: u32,
    formats: [Format; 2],
    /// Innermost first.
    counts: [u32; MAX_RANK],
    strides: [[i64; 2]; MAX_RANK],
    blocks: [Block; Transform::BLOCKS_PER_LAUNCH],
}

/// Offsets from the base. With more than 48 bits each they would not fit.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Block {
    low: [u32; 2],
    high: [u16; 2],
}

const _: () = assert!(size_of::<Launch>() <= 4096, "the most that a kernel's parameters may take");

impl Launch {
    pub fn new(part: &Part) -> Result<Self, Fault> {
        let (width, formats) = match part.unit {
            Unit::Bytes(width) => (width as u32, [Format::default(); 2]),
            Unit::Cast { from, to } => (0, [from, to].map(Format::of)),
        };
        let lowest = |side: usize| part.starts.iter().map(|start| start[side]).min().unwrap_or(0);
        let mut launch = Self {
            base: [0, 1].map(lowest),
            units: part.loops.iter().map(|each| each.count as u32).product(),
            rank: part.loops.len() as u32,
            width,
            formats,
            counts: [0; _],
            strides: [[0; 2]; _],
            blocks: [Block::default(); _],
        };
        for (at, each) in part.loops.iter().enumerate() {
            launch.counts[at] = each.count as u32;
            launch.strides[at] = [each.from as i64, each.to as i64];
        }
        for (block, start) in launch.blocks.iter_mut().zip(part.starts) {
            for (side, base) in launch.base.into_iter().enumerate() {
                let offset = start[side] - base;
                block.low[side] = offset as u32;
                block.high[side] = (offset >> 32).try_into().map_err(|_| {
                    Fault::new(FaultKind::Failed, "a transform's blocks are over 256 TiB apart")
                })?;
            }
        }
        Ok(launch)
    }

    /// How many groups of threads each block takes, and the size of a group.
    pub fn threads(&self) -> [u32; 2] {
        [self.units.div_ceil(THREADS), THREADS]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernel_takes_a_parameter_of_this_size() {
        let declared = format!("bufferry_transform_param_0[{}]", size_of::<Launch>());
        assert!(super::super::PTX.contains(&declared));
    }
}
