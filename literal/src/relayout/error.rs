//! Why a plan cannot be made or run.

use std::ops::Range;

use bufferry_shape::{ArrayShape, PrimitiveType, ShapeError};

use crate::LeafError;

/// Why a [`Plan`](super::Plan) cannot be made or run. Nothing has been written, except after a [`Value`](Self::Value).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RelayoutError {
    /// No device holds arrays of this form.
    #[error(transparent)]
    Shape(Box<ShapeError>),
    /// The two sides differ in more than their layouts.
    #[error("host array {host} and device array {device} differ in element type or dimensions")]
    Incompatible {
        /// The host's shape.
        host: Box<ArrayShape>,
        /// The device's shape.
        device: Box<ArrayShape>,
    },
    /// The host's layout is more than a dimension order.
    #[error("host array {host} has layout attributes, but a host layout is only a dimension order")]
    HostLayout {
        /// The host's shape.
        host: Box<ArrayShape>,
    },
    /// There is not one stride for each dimension.
    #[error("{strides} strides were given for an array of rank {rank}")]
    StrideCount {
        /// The number of strides.
        strides: usize,
        /// The number of dimensions.
        rank: usize,
    },
    /// The strides place an element where no slice can hold it.
    #[error("the strides reach before the start of the host slice, or past isize::MAX bytes")]
    StridesOutOfRange,
    /// The strides cannot be written through.
    #[error("the strides of a destination make its elements overlap")]
    OverlappingDestination,
    /// The host slice ends before the array does.
    #[error("the host slice has {actual} bytes, but the array needs {needed}")]
    HostTooShort {
        /// The end of the last element.
        needed: usize,
        /// The length of the slice.
        actual: usize,
    },
    /// The range is reversed, passes the end, or cuts an element.
    #[error("{range:?} is not a range of whole {width}-byte elements within {len} device bytes")]
    Range {
        /// The range that was asked for.
        range: Range<usize>,
        /// The bytes of an element.
        width: usize,
        /// The length of the device payload.
        len: usize,
    },
    /// The slice of device bytes is not as long as its range.
    #[error("the chunk has {actual} bytes, but its range has {expected}")]
    ChunkLength {
        /// The length of the range.
        expected: usize,
        /// The length of the slice.
        actual: usize,
    },
    /// A sub-byte element does not fit its bits. The device bytes of the range are not to be used.
    #[error(transparent)]
    Value(LeafError),
    /// A list of indices in the strides is shorter than its dimension.
    #[error(transparent)]
    Indices(LeafError),
    /// The element types differ, and one of them is not [castable](super::is_castable).
    #[error(
        "there is no cast between {host} and {device}, only among f32, f16, bf16, f8e4m3fn and f8e5m2"
    )]
    NoCast {
        /// The host's element type.
        host: PrimitiveType,
        /// The device's element type.
        device: PrimitiveType,
    },
    /// The host array has another rank than the device's, or a larger dimension.
    #[error("host array {host} does not fit within device array {device}")]
    DoesNotFit {
        /// The host's shape.
        host: Box<ArrayShape>,
        /// The device's shape.
        device: Box<ArrayShape>,
    },
}
