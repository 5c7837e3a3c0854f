//! From shapes to messages. Every number in a valid shape fits an `i64`.

use prost::Message;

use super::wire::{self, LayoutProto, SENTINEL, ShapeProto, SplitConfigProto, TileProto};
use crate::{ArrayShape, Dimension, Layout, Shape, ShapeKind, Tile, TileDimension};

pub(super) fn shape(node: &Shape) -> Vec<u8> {
    let (element_type, tuple_shapes) = match node.kind() {
        ShapeKind::Array(inner) => return array(inner),
        ShapeKind::Tuple(children) => {
            (wire::TUPLE, children.iter().map(|child| shape(child).into()).collect())
        }
        ShapeKind::Token => (wire::TOKEN, Vec::new()),
        ShapeKind::Opaque => (wire::OPAQUE, Vec::new()),
        ShapeKind::Buffer(inner) => (wire::BUFFER, vec![array(inner).into()]),
    };
    ShapeProto { element_type, tuple_shapes, ..ShapeProto::default() }.encode_to_vec()
}

fn array(array: &ArrayShape) -> Vec<u8> {
    let dimensions = array.dimension_kinds().map(|dimension| match dimension {
        Dimension::Static(size) | Dimension::Bounded(size) => size as i64,
        Dimension::Unbounded => SENTINEL,
    });
    let message = ShapeProto {
        element_type: array.element_type().xla_number(),
        dimensions: dimensions.collect(),
        tuple_shapes: Vec::new(),
        layout: Some(layout(array.layout())),
        is_dynamic_dimension: (0..array.rank()).map(|d| array.is_dynamic_dimension(d)).collect(),
    };
    message.encode_to_vec()
}

fn layout(layout: &Layout) -> LayoutProto {
    let splits = layout.split_configs().iter().map(|split| SplitConfigProto {
        dimension: split.dimension as i64,
        split_indices: signed(&split.split_indices),
    });
    LayoutProto {
        minor_to_major: signed(layout.minor_to_major()),
        tiles: layout.tiles().iter().map(tile).collect(),
        element_size_in_bits: layout.element_size_in_bits().map_or(0, i64::from),
        memory_space: layout.memory_space().into(),
        dynamic_shape_metadata_prefix_bytes: layout.metadata_prefix_bytes() as i64,
        tail_padding_alignment_in_elements: layout.tail_padding_alignment() as i64,
        split_configs: splits.collect(),
        ..LayoutProto::default()
    }
}

fn tile(tile: &Tile) -> TileProto {
    let dimensions = tile.dimensions().iter().map(|entry| match *entry {
        TileDimension::Size(size) => size as i64,
        TileDimension::Combine => SENTINEL,
    });
    TileProto { dimensions: dimensions.collect() }
}

fn signed(values: &[usize]) -> Vec<i64> {
    values.iter().map(|&value| value as i64).collect()
}
