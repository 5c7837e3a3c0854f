//! The checks that let a shape and some memory become a literal.

use bufferry_shape::{ArrayShape, PrimitiveType, Shape};

use crate::table::Table;
use crate::{Leaf, LeafError, LeafMut, LiteralError};

/// The shape that a literal of `shape` has.
#[inline]
pub(crate) fn host_shape(shape: &Shape) -> Result<Shape, LiteralError> {
    if shape.is_plain() { Ok(shape.clone()) } else { strip_attributes(shape) }
}

fn strip_attributes(shape: &Shape) -> Result<Shape, LiteralError> {
    let is_padded = |array: &ArrayShape| {
        let layout = array.layout();
        !layout.tiles().is_empty()
            || layout.tail_padding_alignment() != 1
            || layout.metadata_prefix_bytes() != 0
    };
    match shape.leaves().iter().position(|leaf| leaf.as_array().is_some_and(is_padded)) {
        Some(position) => Err(LeafError::PaddedLayout.at_position(shape, position)),
        None => {
            let host = shape.to_host_shape();
            host.check_transferable()?;
            Ok(host)
        }
    }
}

/// Pairs the leaves of a host shape with `leaves`, each of which must pass `check`.
#[inline]
pub(crate) fn leaves<L>(
    shape: &Shape,
    mut leaves: impl Iterator<Item = L>,
    check: impl Fn(Option<&ArrayShape>, &L) -> Result<(), LeafError>,
) -> Result<Table<L>, LiteralError> {
    let miscounted = |given| LiteralError::LeafCount { shape: shape.clone(), given };
    let shapes = shape.leaves();
    let table = Table::try_from_fn(shapes.len(), |position| {
        let leaf = leaves.next().ok_or_else(|| miscounted(position))?;
        match check(shapes[position].as_array(), &leaf) {
            Ok(()) => Ok(leaf),
            Err(cause) => Err(cause.at_position(shape, position)),
        }
    })?;
    match leaves.next() {
        None => Ok(table),
        Some(_) => Err(miscounted(leaves.size_hint().0.saturating_add(shapes.len() + 1))),
    }
}

/// Checks a leaf that will be read. `array` is `None` for a token.
#[inline]
pub(crate) fn source(array: Option<&ArrayShape>, leaf: &Leaf<'_>) -> Result<(), LeafError> {
    extent(array, leaf)?;
    array.zip(leaf.dynamic_sizes()).map_or(Ok(()), |(array, sizes)| dynamic_sizes(array, sizes))
}

/// Checks a leaf that will be written, whose dynamic sizes are an output.
#[inline]
pub(crate) fn destination(array: Option<&ArrayShape>, leaf: &LeafMut<'_>) -> Result<(), LeafError> {
    extent(array, &leaf.as_leaf())?;
    array.zip(leaf.strides()).map_or(Ok(()), |(array, strides)| strides.check_disjoint(array))
}

#[inline]
fn extent(array: Option<&ArrayShape>, leaf: &Leaf<'_>) -> Result<(), LeafError> {
    let length = leaf.as_raw().len();
    if let Some(strides) = leaf.strides() {
        strides.check_bounds(array.ok_or(LeafError::NotAnArray)?, length)?;
    } else {
        let expected = array.map_or(0, ArrayShape::host_byte_size);
        if length != expected {
            return Err(LeafError::ByteLength { expected, given: length });
        }
    }
    let expected = array.filter(|array| !array.is_static()).map(ArrayShape::rank);
    match leaf.dynamic_sizes().map(<[i32]>::len) {
        given if given == expected => Ok(()),
        given => Err(LeafError::DynamicSizeCount {
            expected: expected.unwrap_or(0),
            given: given.unwrap_or(0),
        }),
    }
}

/// Checks that `array` can have these sizes, of which there is one for each dimension.
pub(crate) fn dynamic_sizes(array: &ArrayShape, sizes: &[i32]) -> Result<(), LeafError> {
    for (dimension, (&size, &bound)) in sizes.iter().zip(array.dimensions()).enumerate() {
        let least = if array.is_dynamic_dimension(dimension) { 0 } else { bound };
        if !usize::try_from(size).is_ok_and(|size| (least..=bound).contains(&size)) {
            return Err(LeafError::DynamicSize { dimension, size });
        }
    }
    Ok(())
}

/// Checks that `shape` is an array of `length` elements, of a type that `accepts` takes.
#[inline]
pub(crate) fn typed_slice(
    shape: &Shape,
    length: usize,
    accepts: impl FnOnce(PrimitiveType) -> Result<(), LeafError>,
) -> Result<(), LiteralError> {
    let checked = shape.as_array().ok_or(LeafError::NotAnArray).and_then(|array| {
        accepts(array.element_type())?;
        match array.element_count() {
            expected if expected == length => Ok(()),
            expected => Err(LeafError::ElementCount { expected, given: length }),
        }
    });
    checked.map_err(|cause| cause.at_index(shape, &[]))
}
