//! Why a region does not fit.

use super::Region;
use crate::{Shape, ShapeError};

/// A [`Region`] that was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot take {region} from {}: {problem}", of.brief())]
#[non_exhaustive]
pub struct RegionError {
    /// What was asked for.
    pub region: Region,
    /// What it was asked of.
    pub of: Shape,
    /// Why not.
    pub problem: RegionProblem,
}

impl Region {
    /// The error that names this region.
    #[cold]
    #[doc(hidden)]
    pub fn refusal(&self, of: &Shape, problem: RegionProblem) -> Box<RegionError> {
        Box::new(RegionError { region: self.clone(), of: of.clone(), problem })
    }
}

/// What is wrong with a [`Region`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message explains its variant and its fields")]
pub enum RegionProblem {
    #[error("a region is one array within another; choose a leaf of the tuple first")]
    NotAnArray,
    #[error("the sizes of a dynamic array are not known yet")]
    Dynamic,
    #[error("there is no axis {axis} in an array of rank {rank}")]
    NoSuchAxis { axis: usize, rank: usize },
    #[error("a list has {given} entries, and needs one for each of {rank} axes")]
    Rank { given: usize, rank: usize },
    #[error("the step of axis {axis} is 0")]
    ZeroStep { axis: usize },
    #[error("the range ends before it starts")]
    Reversed,
    #[error("index {index} is out of bounds for axis {axis}, whose size is {size}")]
    OutOfBounds { axis: usize, index: usize, size: usize },
    #[error("its bytes {start}..{end} are out of bounds, since there are {len}")]
    OutOfBytes { start: i128, end: i128, len: usize },
    #[error("byte {offset} is misaligned for elements of {width} bytes")]
    Misaligned { offset: usize, width: usize },
    #[error("it has {wanted} elements, and the array has {actual}")]
    ElementCount { wanted: usize, actual: usize },
    #[error("it has {wanted} bytes, and the array has {actual}")]
    ByteCount { wanted: usize, actual: usize },
    #[error("only a row-major array without tiles can be reshaped with no copy")]
    NotRowMajor,
    #[error("the array is not one run of bytes, so its bytes cannot be given another meaning")]
    NotContiguous,
    #[error("the layout here can only be a dimension order")]
    LayoutAttributes,
    #[error("it is misaligned for packed elements: it must consist of whole bytes")]
    CutsByte,
    #[error("tiles of this form cannot be cut; take all of each tiled axis")]
    CutsTile,
    #[error("index {index} of axis {axis} is repeated in a destination")]
    RepeatedIndex { axis: usize, index: usize },
    #[error("a region with strides of its own can only be read")]
    ReadOnly,
    #[error("it overlaps {0}")]
    Overlaps(Region),
    #[error(transparent)]
    Shape(#[from] ShapeError),
}
