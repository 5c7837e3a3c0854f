//! Copies between literals, and of zeros into them.

use std::ops::Range;

use bufferry_shape::{ArrayShape, Layout};

use crate::relayout::{Plan, Values, Workers};
use crate::{Leaf, LeafMut, Literal, LiteralError, LiteralMut, Strides, check};

/// How much of a strided array is made dense at a time: little enough to stay in cache.
const CHUNK_BYTES: usize = 256 << 10;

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
            copy_array(to, self.leaves[position].reborrow(), from, &source.leaves()[position])?;
        }
        Ok(())
    }

    /// Sets every element to zero, up to the bounds. Gaps between strides and dynamic sizes stay as they are.
    pub fn fill_zeros(&mut self) {
        for (shape, leaf) in self.shape.leaves().iter().zip(self.leaves.iter_mut()) {
            let (bytes, strides, _) = leaf.reborrow().into_raw_parts();
            // SAFETY: the leaf lends its elements, and a dense one has no other bytes.
            unsafe {
                match shape.as_array().zip(strides) {
                    Some((array, strides)) => scatter_zeros(array, &strides, bytes.as_ptr())
                        .expect("a destination's strides have been checked"),
                    None => bytes.cast::<u8>().write_bytes(0, bytes.len()),
                }
            }
        }
    }
}

/// # Safety
///
/// The elements are writable, and nothing else uses them.
unsafe fn scatter_zeros(
    array: &ArrayShape,
    strides: &Strides,
    host: *mut [u8],
) -> Result<(), LiteralError> {
    // Zeros in the order of the host's memory need no transposing.
    let mut order: Vec<usize> = (0..array.rank()).collect();
    order.sort_by_key(|&dimension| strides.byte_strides()[dimension].unsigned_abs());
    let plan = Plan::new(array, Some(strides), &array.with_layout(Layout::new(order))?)?;
    for_each_chunk(&plan, |range, zeros| {
        // SAFETY: the caller's promise.
        Ok(unsafe { plan.decode_raw(range, zeros, host, &Workers::serial()) }?)
    })
}

fn copy_array(
    to: &ArrayShape,
    destination: LeafMut<'_>,
    from: &ArrayShape,
    source: &Leaf<'_>,
) -> Result<(), LiteralError> {
    let (mut bytes, strides, sizes) = destination.into_raw_parts();
    match (sizes, source.dynamic_sizes()) {
        (Some(sizes), Some(given)) => sizes.copy_from_slice(given),
        (Some(sizes), None) => fill_with_bounds(sizes, to),
        (None, _) => {}
    }
    let (all, workers) = (0..to.host_byte_size(), Workers::serial());
    // SAFETY: each leaf lends its elements, and a dense one has no other bytes.
    unsafe {
        match (source.strides(), strides.as_ref()) {
            (None, None) if to.layout() == from.layout() => {
                bytes.as_mut().copy_from_slice(source.bytes())
            }
            (gather, None) => {
                let (plan, source) = (Plan::new(from, gather, to)?, source.as_raw().as_ptr());
                plan.encode_raw(source, all, bytes.as_mut(), Values::Unchecked, &workers)?;
            }
            (None, scatter) => {
                let plan = Plan::new(to, scatter, from)?;
                plan.decode_raw(all, source.bytes(), bytes.as_ptr(), &workers)?;
            }
            (Some(_), scatter) => {
                let plan = Plan::new(to, scatter, from)?;
                gather_chunks(from, source, |range, chunk| {
                    plan.decode_raw(range, chunk, bytes.as_ptr(), &workers)
                        .map_err(LiteralError::from)
                })?;
            }
        }
    }
    Ok(())
}

/// Shows `visit` each run of the dense bytes of `array`, and where it lies among them.
pub(crate) fn gather_chunks<E: From<LiteralError>>(
    array: &ArrayShape,
    leaf: &Leaf<'_>,
    mut visit: impl FnMut(Range<usize>, &mut [u8]) -> Result<(), E>,
) -> Result<(), E> {
    let plan = Plan::new(array, leaf.strides(), array).map_err(LiteralError::from)?;
    for_each_chunk(&plan, |range, chunk| {
        let (host, workers) = (leaf.as_raw().as_ptr(), Workers::serial());
        // SAFETY: the leaf lends its elements.
        unsafe { plan.encode_raw(host, range.clone(), chunk, Values::Unchecked, &workers) }
            .map_err(LiteralError::from)?;
        visit(range, chunk)
    })
}

/// Cuts a plan's payload into chunks, and lends `visit` one buffer for them all, which starts as zeros.
fn for_each_chunk<E>(
    plan: &Plan,
    mut visit: impl FnMut(Range<usize>, &mut [u8]) -> Result<(), E>,
) -> Result<(), E> {
    let (mut buffer, mut start) = (vec![0; plan.device_len().min(CHUNK_BYTES)], 0);
    while start < plan.device_len() {
        let end = plan.chunk_end(start, CHUNK_BYTES);
        visit(start..end, &mut buffer[..end - start])?;
        start = end;
    }
    Ok(())
}

/// Sets the sizes of a dynamic host array to its bounds, which are known to fit.
pub(crate) fn fill_with_bounds(sizes: &mut [i32], array: &ArrayShape) {
    sizes.iter_mut().zip(array.dimensions()).for_each(|(size, &bound)| *size = bound as i32);
}
