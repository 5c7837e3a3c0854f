//! Copies between literals.

use std::ops::Range;

use bufferry_shape::ArrayShape;

use crate::grid::Grid;
use crate::{Leaf, LeafMut, Literal, LiteralError, LiteralMut, check};

impl LiteralMut<'_> {
    /// Copies the value and the dynamic sizes of `source`, whose shape must be compatible.
    /// Layouts and strides may differ. On an error nothing has been written.
    pub fn copy_from(&mut self, source: &Literal<'_>) -> Result<(), LiteralError> {
        self.shape.check_compatible(source.shape())?;
        source.check_dynamic_sizes()?;
        let arrays = self.shape.leaves().iter().zip(source.shape().leaves()).enumerate();
        let arrays = arrays.filter_map(|(position, (to, from))| {
            Some((position, to.as_array()?, from.as_array()?))
        });
        for (position, to, _) in arrays.clone() {
            if let Some(sizes) = source.leaves()[position].dynamic_sizes() {
                check::dynamic_sizes(to, sizes)
                    .map_err(|cause| cause.at_position(&self.shape, position))?;
            }
        }
        for (position, to, from) in arrays {
            copy_array(to, self.leaves[position].reborrow(), from, &source.leaves()[position]);
        }
        Ok(())
    }
}

fn copy_array(to: &ArrayShape, destination: LeafMut<'_>, from: &ArrayShape, source: &Leaf<'_>) {
    let (bytes, strides, sizes) = destination.into_parts();
    match (sizes, source.dynamic_sizes()) {
        (Some(sizes), Some(given)) => sizes.copy_from_slice(given),
        (Some(sizes), None) => fill_with_bounds(sizes, to),
        (None, _) => {}
    }
    if strides.is_none() && source.strides().is_none() && to.layout() == from.layout() {
        return bytes.copy_from_slice(source.bytes());
    }
    let (to, from) =
        (Grid::at_bounds(to, strides.as_ref()), Grid::at_bounds(from, source.strides()));
    let mut copy = |(to, from): (Range<usize>, Range<usize>)| {
        bytes[to].copy_from_slice(&source.bytes()[from]);
    };
    for (to, from) in to.rows().zip(from.rows()) {
        match to.contiguous().zip(from.contiguous()) {
            Some(ranges) => copy(ranges),
            None => to.elements().zip(from.elements()).for_each(&mut copy),
        }
    }
}

/// Sets the sizes of a dynamic host array to its bounds, which are known to fit.
pub(crate) fn fill_with_bounds(sizes: &mut [i32], array: &ArrayShape) {
    sizes.iter_mut().zip(array.dimensions()).for_each(|(size, &bound)| *size = bound as i32);
}
