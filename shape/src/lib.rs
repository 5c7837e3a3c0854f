//! XLA's shapes and layouts.
//!
//! A [`Shape`] is a tree of tuples whose leaves are arrays ([`ArrayShape`]), tokens or opaque
//! values. Every shape is valid by construction, so its sizes can be read without further checks.

#![forbid(unsafe_code)]

mod array;
mod compatible;
mod error;
mod index;
mod layout;
mod navigate;
mod primitive;
mod print;
mod shape;
mod tile;
mod tree;

pub use array::{ArrayShape, Dimension};
pub use compatible::ShapeMismatch;
pub use error::{ShapeError, Untransferable};
pub use index::ShapeIndex;
pub use layout::{Layout, SplitConfig};
pub use primitive::PrimitiveType;
pub use shape::{Shape, ShapeKind};
pub use tile::{Tile, TileDimension};
pub use tree::ShapeTree;

/// The most dimensions that an array or a tile may have.
pub const MAX_RANK: usize = 64;
/// The most levels of tiling that a layout may have.
pub const MAX_TILE_LEVELS: usize = 16;
/// How deeply tuples may nest. It bounds every recursion over a shape.
pub const MAX_DEPTH: usize = 128;
/// The most nodes (tuples and leaves) in a shape. A shared subtree counts each time it appears.
pub const MAX_NODES: usize = 1 << 23;

/// The largest size or extent: Rust's limit on one allocation, and XLA's on 64-bit hosts.
const MAX_SIZE: usize = isize::MAX as usize;
