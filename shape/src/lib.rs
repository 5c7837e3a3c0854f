//! XLA's shapes and layouts.
//!
//! A [`Shape`] is a tree of tuples whose leaves are arrays ([`ArrayShape`]), tokens or opaque
//! values. Every shape is valid by construction, so its sizes can be read without further checks.
//!
//! ```
//! use bufferry_shape::Shape;
//!
//! let shape: Shape = "(f32[3,5]{1,0:T(2,2)}, (token[], s4[7]))".parse()?;
//! let tiled = shape.leaves()[0].as_array().unwrap();
//! assert_eq!((tiled.host_byte_size(), tiled.device_byte_size()), (60, 96));
//! assert_eq!(shape.leaf_range(&[1])?, 1..3);
//! assert_eq!(shape.to_device_shape().to_string(), "(f32[3,5]{1,0}, (token[], s4[7]{0:E(4)}))");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod array;
mod compatible;
mod error;
mod index;
mod layout;
mod navigate;
mod parse;
mod primitive;
mod print;
#[cfg(feature = "proto")]
mod proto;
mod region;
#[cfg(feature = "serde")]
mod serde;
mod shape;
mod tile;
#[doc(hidden)]
pub mod tiling;
mod tree;

pub use array::{ArrayShape, Dimension};
pub use compatible::ShapeMismatch;
pub use error::{ShapeError, Untransferable};
pub use index::ShapeIndex;
pub use layout::{Layout, SplitConfig};
pub use parse::{ParseError, ParseErrorKind};
pub use primitive::PrimitiveType;
#[cfg(feature = "proto")]
pub use proto::ShapeProtoError;
#[doc(hidden)]
pub use region::{Pick, Picks, Resolved};
pub use region::{Region, RegionError, RegionProblem};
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
/// The longest text that is parsed as a shape.
pub const MAX_TEXT_BYTES: usize = 256 << 20;

/// The largest size or extent: Rust's limit on one allocation, and XLA's on 64-bit hosts.
const MAX_SIZE: usize = isize::MAX as usize;
