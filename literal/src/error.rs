//! Why a literal cannot be built, read or written.

use bufferry_shape::{PrimitiveType, RegionError, Shape, ShapeError, ShapeIndex, ShapeMismatch};

use crate::OwnedLiteral;
use crate::relayout::RelayoutError;

/// Why a literal cannot be built, read or written.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LiteralError {
    /// The shape is not valid, has no values on the host, or lacks the index asked for.
    #[error(transparent)]
    Shape(#[from] ShapeError),
    /// The destination (left) and the source (right) of a copy differ.
    #[error(transparent)]
    Mismatch(#[from] ShapeMismatch),
    /// The relayout engine refused a copy.
    #[error(transparent)]
    Relayout(#[from] RelayoutError),
    /// A region does not fit the literal.
    #[error(transparent)]
    Region(#[from] Box<RegionError>),
    /// Something is wrong with one leaf.
    #[error("{} at {index}: {cause}", shape.brief())]
    Leaf {
        /// Where the leaf is.
        index: ShapeIndex,
        /// The leaf's shape.
        shape: Shape,
        /// What is wrong.
        cause: LeafError,
    },
    /// The number of leaves given is not the shape's.
    #[error("{} has {} leaves, but {given} were given", shape.brief(), shape.leaf_count())]
    LeafCount {
        /// The literal's shape.
        shape: Shape,
        /// How many were given. Counting stops at one too many, unless the iterator knows more.
        given: usize,
    },
    /// The leaves together take more than `isize::MAX` bytes.
    #[error("the total size of {} overflows", shape.brief())]
    TooLarge {
        /// The literal's shape.
        shape: Shape,
    },
    /// The host has no memory left.
    #[error("cannot allocate {bytes} bytes of host memory")]
    OutOfMemory {
        /// The size asked for.
        bytes: usize,
    },
    /// A block of [`HostMemory`](crate::HostMemory) is too small.
    #[error("the literal needs {needed} bytes, but its block has {given}")]
    BlockTooSmall {
        /// What [`OwnedLiteral::byte_size_for`] returns.
        needed: usize,
        /// The block's length.
        given: usize,
    },
    /// A block of [`HostMemory`](crate::HostMemory) is not aligned.
    #[error("the block at {address:#x} is not aligned to {} bytes", OwnedLiteral::ALIGNMENT)]
    BlockMisaligned {
        /// Where the block starts.
        address: usize,
    },
}

/// What is wrong with one leaf of a literal.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LeafError {
    /// The index names a tuple or a token where an array is needed.
    #[error("it is not an array")]
    NotAnArray,
    /// The layout has `T`, `L` or `M`, which move elements to where the host does not look.
    #[error("host arrays are dense, without tiles or padding; use the shape's to_host_shape()")]
    PaddedLayout,
    /// A byte slice has the wrong length.
    #[error("it takes {expected} bytes, but {given} were given")]
    ByteLength {
        /// The shape's size on the host.
        expected: usize,
        /// The slice's length.
        given: usize,
    },
    /// A typed slice has the wrong length.
    #[error("it has {expected} elements, but {given} were given")]
    ElementCount {
        /// The shape's element count.
        expected: usize,
        /// The slice's length.
        given: usize,
    },
    /// The Rust type does not stand for the array's element type.
    #[error("its elements are {expected}, not {given}")]
    ElementType {
        /// The array's element type.
        expected: PrimitiveType,
        /// The element type of the Rust type.
        given: PrimitiveType,
    },
    /// There is not one stride for each dimension.
    #[error("it needs {expected} strides, but {given} were given")]
    StrideCount {
        /// The array's rank.
        expected: usize,
        /// The number of strides.
        given: usize,
    },
    /// Strides lead outside the slice.
    #[error("its strides reach bytes {start}..{end} of a slice of {length}")]
    StridesOutOfBounds {
        /// The lowest byte of any element, saturated.
        start: isize,
        /// One past the highest byte of any element, saturated.
        end: isize,
        /// The slice's length.
        length: usize,
    },
    /// Two elements of a destination share a byte.
    #[error("its strides make elements overlap, which a destination may not")]
    OverlappingStrides,
    /// A dynamic array lacks a size for each dimension, or a static leaf has sizes.
    #[error("it needs {expected} dynamic sizes, but {given} were given")]
    DynamicSizeCount {
        /// The rank of a dynamic array, or else 0.
        expected: usize,
        /// The number of sizes.
        given: usize,
    },
    /// A dynamic size is negative, is beyond its bound, or differs from a static dimension.
    #[error("dimension {dimension} cannot have the size {size}")]
    DynamicSize {
        /// The dimension at fault.
        dimension: usize,
        /// The size that it was given.
        size: i32,
    },
    /// A multi-index is outside the array's current sizes.
    #[error("there is no element {element:?} within the sizes {sizes:?}")]
    NoSuchElement {
        /// The multi-index.
        element: Box<[usize]>,
        /// The sizes.
        sizes: Box<[usize]>,
    },
    /// A value needs more bits than a sub-byte element has.
    #[error("the value {value} does not fit an element")]
    ValueOutOfRange {
        /// The value.
        value: i16,
    },
    /// A strided leaf cannot be seen as a slice.
    #[error("it is strided, so it is no slice; use to_vec or get")]
    Strided,
    /// The bytes are not aligned for the Rust type.
    #[error("its bytes are not aligned to {alignment}, so it is no slice; use to_vec or get")]
    Misaligned {
        /// The Rust type's alignment.
        alignment: usize,
    },
    /// A `pred` byte is neither 0 nor 1, so it is not a Rust `bool`.
    #[error("it has bytes other than 0 and 1, so it is no slice of bool; use to_vec or get")]
    NotBool,
    /// The byte of a sub-byte element holds more than the element's bits, which packing or storing would lose.
    #[error("element {element:?} is {value}, which does not fit {element_type}")]
    ElementOutOfRange {
        /// The multi-index of the first such element.
        element: Box<[usize]>,
        /// Its byte, as a signed number if the type is a signed integer.
        value: i16,
        /// The array's element type.
        element_type: PrimitiveType,
    },
    /// Strides that came from a region list fewer indices than a dimension has.
    #[error("dimension {dimension} needs {expected} indices, but its strides list {given}")]
    IndexCount {
        /// The dimension at fault.
        dimension: usize,
        /// Its size.
        expected: usize,
        /// The length of its list.
        given: usize,
    },
}

impl LeafError {
    /// Names the leaf at `position` among the leaves of `root`.
    #[cold]
    pub(crate) fn at_position(self, root: &Shape, position: usize) -> LiteralError {
        self.at_index(root, &root.leaf_index(position).unwrap_or_default())
    }

    /// Names the subshape at `index` of `root`.
    #[cold]
    pub(crate) fn at_index(self, root: &Shape, index: &[usize]) -> LiteralError {
        match root.subshape(index) {
            Ok(shape) => {
                LiteralError::Leaf { index: index.into(), shape: shape.clone(), cause: self }
            }
            Err(error) => error.into(),
        }
    }
}

/// An empty vector with room for `capacity` items, or an error where `Vec` would abort.
pub(crate) fn try_with_capacity<T>(capacity: usize) -> Result<Vec<T>, LiteralError> {
    let mut items = Vec::new();
    match items.try_reserve_exact(capacity) {
        Ok(()) => Ok(items),
        Err(_) => Err(LiteralError::OutOfMemory { bytes: capacity.saturating_mul(size_of::<T>()) }),
    }
}
