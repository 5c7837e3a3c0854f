//! The messages of XLA's `xla_data.proto` that describe a shape.

use prost::Message;
use prost::bytes::Bytes;

// The numbers in XLA's `PrimitiveType` enum that are not element types.
pub(super) const TUPLE: i32 = 13;
pub(super) const OPAQUE: i32 = 14;
pub(super) const TOKEN: i32 = 17;
pub(super) const BUFFER: i32 = 34;

/// Stands for `?` among dimensions, and for `*` in a tile.
pub(super) const SENTINEL: i64 = i64::MIN;

#[derive(Message)]
pub(super) struct ShapeProto {
    #[prost(int32, tag = "2")]
    pub element_type: i32,
    #[prost(int64, repeated, tag = "3")]
    pub dimensions: Vec<i64>,
    /// Left encoded, since prost gives up at a depth below [`crate::MAX_DEPTH`].
    #[prost(bytes = "bytes", repeated, tag = "4")]
    pub tuple_shapes: Vec<Bytes>,
    #[prost(message, optional, tag = "5")]
    pub layout: Option<LayoutProto>,
    #[prost(bool, repeated, tag = "6")]
    pub is_dynamic_dimension: Vec<bool>,
}

/// Counts the children of a [`ShapeProto`] without allocating.
#[derive(Message)]
pub(super) struct Census {
    #[prost(message, repeated, tag = "4")]
    pub tuple_shapes: Vec<()>,
}

#[derive(Message)]
pub(super) struct LayoutProto {
    #[prost(int64, repeated, tag = "1")]
    pub minor_to_major: Vec<i64>,
    #[prost(message, repeated, tag = "6")]
    pub tiles: Vec<TileProto>,
    #[prost(int64, tag = "7")]
    pub element_size_in_bits: i64,
    #[prost(int64, tag = "8")]
    pub memory_space: i64,
    #[prost(int32, repeated, tag = "9")]
    pub dim_level_types: Vec<i32>,
    #[prost(message, optional, tag = "10")]
    pub physical_shape: Option<()>,
    #[prost(int32, tag = "11")]
    pub index_primitive_type: i32,
    #[prost(int32, tag = "12")]
    pub pointer_primitive_type: i32,
    #[prost(int64, tag = "15")]
    pub dynamic_shape_metadata_prefix_bytes: i64,
    #[prost(int64, tag = "16")]
    pub tail_padding_alignment_in_elements: i64,
    #[prost(message, repeated, tag = "17")]
    pub split_configs: Vec<SplitConfigProto>,
}

#[derive(Message)]
pub(super) struct TileProto {
    #[prost(int64, repeated, tag = "1")]
    pub dimensions: Vec<i64>,
}

#[derive(Message)]
pub(super) struct SplitConfigProto {
    #[prost(int64, tag = "1")]
    pub dimension: i64,
    #[prost(int64, repeated, tag = "2")]
    pub split_indices: Vec<i64>,
}
