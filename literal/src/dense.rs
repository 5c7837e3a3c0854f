//! A leaf's bytes as every stored form has them: dense in the shape's dimension order, up to the
//! bounds, with `pred` as 0 or 1 and unused bits clear.

use bufferry_shape::{ArrayShape, Shape};

use crate::copy::gather_chunks;
use crate::element::{canonical, has_many_spellings};
use crate::{Leaf, LiteralError};

/// Shows `visit` the bytes of a leaf of this shape, a run at a time, in bounded memory.
pub(crate) fn for_each_run<E: From<LiteralError>>(
    shape: &Shape,
    leaf: &Leaf<'_>,
    mut visit: impl FnMut(&[u8]) -> Result<(), E>,
) -> Result<(), E> {
    let Some(array) = shape.as_array().filter(|array| needs_rewriting(array, leaf)) else {
        return visit(leaf.bytes());
    };
    let stored = array.element_type();
    gather_chunks(array, leaf, |_, chunk| {
        if has_many_spellings(stored) {
            chunk.iter_mut().for_each(|byte| *byte = canonical(stored, *byte));
        }
        visit(chunk)
    })
}

/// All the bytes of a leaf of this shape.
#[cfg(any(feature = "proto", feature = "serde"))]
pub(crate) fn bytes<'a>(
    shape: &Shape,
    leaf: &Leaf<'a>,
) -> Result<std::borrow::Cow<'a, [u8]>, LiteralError> {
    let Some(array) = shape.as_array().filter(|array| needs_rewriting(array, leaf)) else {
        return Ok(leaf.bytes().into());
    };
    let mut bytes = crate::error::try_with_capacity(array.host_byte_size())?;
    for_each_run(shape, leaf, |run| {
        bytes.extend_from_slice(run);
        Ok::<_, LiteralError>(())
    })?;
    Ok(bytes.into())
}

/// The leaf with these stored bytes and sizes. A static leaf has no sizes.
pub(crate) fn leaf<'a>(bytes: &'a [u8], sizes: &'a [i32]) -> Leaf<'a> {
    if sizes.is_empty() { Leaf::new(bytes) } else { Leaf::new(bytes).with_dynamic_sizes(sizes) }
}

fn needs_rewriting(array: &ArrayShape, leaf: &Leaf<'_>) -> bool {
    let stored = array.element_type();
    let any_bits = || leaf.bytes().iter().fold(0, |bits, byte| bits | byte);
    leaf.strides().is_some()
        || (has_many_spellings(stored) && any_bits() & !canonical(stored, u8::MAX) != 0)
}
