//! Names a part of an array, or another way to see its bytes. Host literals and device buffers both take it.

mod error;
mod pick;
mod resolve;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

pub use self::error::{RegionError, RegionProblem};
pub use self::pick::{Pick, Picks};
pub use self::resolve::Resolved;
use crate::Shape;

/// A part of an array, which is an array itself. It is checked when a literal or a buffer's view takes it.
///
/// | Region | Of `f32[8,6]` | Gives |
/// |---|---|---|
/// | [`slice`](Self::slice) | `Region::slice(0, 2..5)` | `f32[3,6]` |
/// | [`window`](Self::window) | `Region::window([0, 1], [4, 2], [2, 3])` | `f32[4,2]` |
/// | [`indices`](Self::indices) | `Region::indices(0, [7, 2, 3])` | `f32[3,6]` |
/// | [`at`](Self::at) | `Region::at(64, &"s16[4,4]{0,1}".parse()?)` | `s16[4,4]{0,1}` |
/// | [`reshape`](Self::reshape) | `Region::reshape([2, 24])` | `f32[2,24]` |
/// | [`bitcast`](Self::bitcast) | `Region::bitcast(&"u8[192]".parse()?)` | `u8[192]` |
///
/// The first three choose elements, and work on any static array. The others give bytes another meaning, so the array
/// must be one run of bytes. A region of a region counts from that region's start.
#[derive(Clone, PartialEq, Eq)]
pub struct Region(Kind);

#[derive(Clone, PartialEq, Eq)]
enum Kind {
    Slice { axis: usize, range: Range<usize> },
    Window { starts: Box<[usize]>, sizes: Box<[usize]>, steps: Box<[usize]> },
    Indices { axis: usize, indices: Arc<[usize]> },
    At { offset: usize, shape: Shape },
    Strided { offset: usize, shape: Shape, byte_strides: Box<[isize]> },
    Reshape(Box<[usize]>),
    Bitcast(Shape),
}

impl Region {
    /// A range of one axis, and all of the others.
    pub fn slice(axis: usize, range: Range<usize>) -> Self {
        Self(Kind::Slice { axis, range })
    }

    /// On each axis, `size` elements from `start` on, `step` apart. A step is at least 1.
    #[doc(alias = "Slice", alias = "DynamicSlice")]
    pub fn window(
        starts: impl AsRef<[usize]>,
        sizes: impl AsRef<[usize]>,
        steps: impl AsRef<[usize]>,
    ) -> Self {
        let (starts, sizes, steps) =
            (starts.as_ref().into(), sizes.as_ref().into(), steps.as_ref().into());
        Self(Kind::Window { starts, sizes, steps })
    }

    /// These indices of one axis, in this order, and all of the other axes. Only a source may repeat an index.
    #[doc(alias = "gather", alias = "scatter", alias = "take")]
    pub fn indices(axis: usize, indices: impl AsRef<[usize]>) -> Self {
        Self(Kind::Indices { axis, indices: indices.as_ref().into() })
    }

    /// An array of any type and layout, `offset` bytes in. It must start on a multiple of its element's width.
    pub fn at(offset: usize, shape: &Shape) -> Self {
        Self(Kind::At { offset, shape: shape.clone() })
    }

    /// An array to read, whose first element is `offset` bytes in and whose neighbours are `byte_strides` apart.
    ///
    /// Strides may be negative or zero, and need no alignment. The shape's layout is only a dimension order: the
    /// one that a copy of the region gets.
    pub fn strided(offset: usize, shape: &Shape, byte_strides: impl AsRef<[isize]>) -> Self {
        let (shape, byte_strides) = (shape.clone(), byte_strides.as_ref().into());
        Self(Kind::Strided { offset, shape, byte_strides })
    }

    /// The same elements in row-major order, with other dimensions. The array must be row-major, without tiles.
    pub fn reshape(dimensions: impl AsRef<[usize]>) -> Self {
        Self(Kind::Reshape(dimensions.as_ref().into()))
    }

    /// All of the bytes, as an array of any type and layout that has as many.
    pub fn bitcast(shape: &Shape) -> Self {
        Self(Kind::Bitcast(shape.clone()))
    }
}

impl fmt::Display for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Slice { axis, range } => write!(f, "the slice {range:?} of axis {axis}"),
            Kind::Window { starts, sizes, steps } => {
                let [starts, sizes, steps] = [starts, sizes, steps].map(|list| Brief(list));
                write!(f, "the window with starts {starts}, sizes {sizes} and steps {steps}")
            }
            Kind::Indices { axis, indices } => {
                write!(f, "the indices {} of axis {axis}", Brief(indices))
            }
            Kind::At { offset, shape } => write!(f, "the {} at byte {offset}", shape.brief()),
            Kind::Strided { offset, shape, byte_strides } => {
                let (shape, strides) = (shape.brief(), Brief(byte_strides));
                write!(f, "the {shape} at byte {offset} with byte strides {strides}")
            }
            Kind::Reshape(dimensions) => write!(f, "the reshape to {}", Brief(dimensions)),
            Kind::Bitcast(shape) => write!(f, "the bitcast to {}", shape.brief()),
        }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A list, cut short so that a message stays a line.
struct Brief<'a, T>(&'a [T]);

impl<T: fmt::Debug> fmt::Display for Brief<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 8;
        let mut list = f.debug_list();
        list.entries(self.0.iter().take(SHOWN));
        if self.0.len() > SHOWN {
            list.entry(&format_args!("and {} more", self.0.len() - SHOWN));
        }
        list.finish()
    }
}
