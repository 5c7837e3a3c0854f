//! Strided copies, gathers and casts, which a kernel does on the device.

#![cfg_attr(not(feature = "cuda"), allow(dead_code, reason = "only CUDA has a kernel"))]

pub(crate) mod format;
pub(crate) mod plan;
pub(crate) mod reference;

use crate::Address;

/// One of a [`Transform`]'s nested loops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Loop {
    /// How many steps it takes: at least one.
    pub count: usize,
    /// The bytes that a step moves in the source. It may be negative or zero.
    pub from: isize,
    /// The bytes that a step moves in the destination. It may be negative.
    pub to: isize,
}

/// A floating-point format that a kernel casts from and to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Float {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an `F32`.
    BF16,
    /// Four bits of exponent and three of mantissa, with no infinity.
    F8E4M3FN,
    /// The upper half of an `F16`.
    F8E5M2,
}

impl Float {
    /// Its size in bytes.
    pub const fn width(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::BF16 => 2,
            Self::F8E4M3FN | Self::F8E5M2 => 1,
        }
    }
}

/// What a [`Transform`] moves at each index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    /// A run of so many bytes, never zero.
    Bytes(usize),
    /// One number, rounded to nearest even, bit for bit as `ml_dtypes` does.
    Cast {
        /// The source's format.
        from: Float,
        /// The destination's format.
        to: Float,
    },
}

impl Unit {
    /// Its bytes in the source and in the destination.
    pub(crate) fn widths(self) -> [usize; 2] {
        match self {
            Self::Bytes(len) => [len; 2],
            Self::Cast { from, to } => [from.width(), to.width()],
        }
    }
}

/// Moves one unit for each block and each index of the loops, in no particular order.
///
/// Nothing needs any alignment. Destinations overlap neither each other nor any source. Each side of a block lies
/// within one allocation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transform {
    /// Where the source's offsets count from.
    pub from: Address,
    /// Where the destination's offsets count from.
    pub to: Address,
    /// What moves.
    pub unit: Unit,
    /// Any number of loops, in any order.
    pub loops: Vec<Loop>,
    /// The byte offsets of each block in the source and in the destination. Never empty: one block is `[[0, 0]]`.
    pub blocks: Vec<[isize; 2]>,
}

impl Transform {
    /// The most blocks that one launch takes.
    pub const BLOCKS_PER_LAUNCH: usize = 256;

    /// How many launches of the kernel it takes. Each is an entry in the stream's queue.
    pub fn launches(&self) -> usize {
        plan::Plan::new(self).launch_count()
    }

    pub(crate) fn bytes_written(&self) -> u64 {
        let counts = self.loops.iter().map(|each| each.count).chain([self.blocks.len()]);
        counts.fold(self.unit.widths()[1], usize::saturating_mul) as u64
    }
}

/// What memory a device's kernels can reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernels {
    /// It runs no [`Transform`].
    None,
    /// Both sides are its own memory.
    DeviceMemory,
    /// Either side may also be host memory that is pinned for this device.
    AlsoPinnedMemory,
}
