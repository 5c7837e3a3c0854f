//! Why a shape cannot be built, indexed or transferred.

use crate::{
    Layout, MAX_DEPTH, MAX_NODES, MAX_RANK, MAX_SIZE, MAX_TILE_LEVELS, PrimitiveType, Shape,
    ShapeIndex, Tile,
};

/// Why a shape cannot be built, indexed or transferred.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ShapeError {
    /// An array or a tile has more than [`MAX_RANK`] dimensions.
    #[error("more than {MAX_RANK} dimensions")]
    RankTooHigh,
    /// A layout has more than [`MAX_TILE_LEVELS`] tiles.
    #[error("more than {MAX_TILE_LEVELS} levels of tiles")]
    TooManyTiles,
    /// Tuples nest more than [`MAX_DEPTH`] deep.
    #[error("tuples nest more than {MAX_DEPTH} deep")]
    TooDeep,
    /// A tuple has more than [`MAX_NODES`] nodes.
    #[error("more than {MAX_NODES} tuples and leaves in one shape")]
    TooManyNodes,
    /// A dimension, or the array's size with its padding, is above `isize::MAX`.
    #[error("the size of {shape} overflows: the limit is {MAX_SIZE}")]
    TooLarge {
        /// The text of the array that was asked for.
        shape: String,
    },
    /// The layout orders another number of dimensions than the array has.
    #[error("the layout orders {layout_rank} dimensions, but the array has {rank}")]
    LayoutRank {
        /// The array's rank.
        rank: usize,
        /// The length of the layout's dimension order.
        layout_rank: usize,
    },
    /// The dimension order repeats a dimension or names one that does not exist.
    #[error("layout {layout} must name each dimension below {} once", layout.rank())]
    NotAPermutation {
        /// The layout at fault.
        layout: Layout,
    },
    /// A tile is empty, has an extent of 0 or above `isize::MAX`, or ends in `*`.
    #[error("tile T{tile} must have positive extents and end in a number")]
    InvalidTile {
        /// The tile at fault.
        tile: Tile,
    },
    /// Another part of the layout has a value that it may not have.
    #[error("layout attribute {attribute} is out of range: {value}")]
    InvalidAttribute {
        /// The attribute, as XLA's text spells it.
        attribute: &'static str,
        /// The value at fault.
        value: usize,
    },
    /// An index leads to no subshape.
    #[error("{} has no subshape at {index}", shape.brief())]
    NoSuchIndex {
        /// The index at fault.
        index: ShapeIndex,
        /// The shape that was indexed.
        shape: Shape,
    },
    /// The shape is valid, but no device holds it.
    #[error("cannot transfer {} at {index}: {reason}", shape.brief())]
    Untransferable {
        /// Where the leaf is in the shape that was checked.
        index: ShapeIndex,
        /// The leaf.
        shape: Shape,
        /// What no device holds.
        reason: Untransferable,
    },
}

/// A form that parses and prints, but that no device holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Untransferable {
    /// A `?` dimension.
    #[error("an unbounded dimension has no size; give it a bound, as in <=8")]
    Unbounded,
    /// A dynamic array with a dimension that its 32-bit sizes cannot express.
    #[error("the sizes of a dynamic array are 32-bit, and a dimension is larger")]
    BoundTooLarge,
    /// An `E(n)` that is neither the type's whole bytes nor the packing of a 1, 2 or 4 bit type.
    #[error("{element_type} elements cannot be stored with E({bits})")]
    ElementSize {
        /// The array's element type.
        element_type: PrimitiveType,
        /// The size that the layout asks for.
        bits: u32,
    },
    /// `M(n)`.
    #[error("dynamic sizes are stored after the data, not in an M(..) prefix")]
    MetadataPrefix,
    /// `SC(..)`.
    #[error("an array cannot be split across memories with SC(..)")]
    Split,
    /// `b(..)`.
    #[error("a buffer type b(..) exists only inside a compiled program")]
    Buffer,
    /// `opaque[]`.
    #[error("an opaque value has no defined contents")]
    Opaque,
}
