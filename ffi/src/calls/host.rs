//! Copies to and from a program's arrays in host memory, which are only borrowed for the call.

use std::ptr::NonNull;
use std::time::Instant;

use bufferry::{LeafMut, Literal, LiteralMut, Result, Shape, ShapedBuffer, TransferManager};

use super::{ProgramArray, array, until};

fn bytes(array: &ProgramArray) -> NonNull<[u8]> {
    // Only an array with no bytes may be at null.
    let start = NonNull::new(array.address.as_ptr()).unwrap_or(NonNull::dangling());
    NonNull::slice_from_raw_parts(start, array.len())
}

/// A new buffer of `shape`, which is that of `operands` but for its layouts.
///
/// # Safety
/// The operands are initialised host memory, which nothing writes during the call.
pub(super) unsafe fn copy_of(
    operands: &[ProgramArray],
    manager: &TransferManager,
    shape: &Shape,
    deadline: Option<Instant>,
) -> Result<ShapedBuffer> {
    // SAFETY: the caller's promise.
    let leaves = operands.iter().map(|operand| unsafe { bytes(operand).as_ref() });
    let operands = Literal::from_bytes(&array::tree_of(operands)?, leaves)?;
    let mut value = until(manager, deadline).allocate(shape)?;
    manager.to_device_into(&operands, &mut value)?;
    Ok(value)
}

/// # Safety
/// The results are host memory, which nothing else uses during the call. They are the arrays of `wanted`.
pub(super) unsafe fn fill(
    (manager, value): (&TransferManager, &ShapedBuffer),
    (wanted, results): (&Shape, &[ProgramArray]),
) -> Result<()> {
    let mut results = results.iter();
    let leaves =
        wanted.leaves().iter().map(|leaf| match leaf.as_array().and_then(|_| results.next()) {
            // SAFETY: the caller's promise, and the literal is only transferred to.
            Some(result) => unsafe { LeafMut::from_raw(bytes(result)) },
            None => LeafMut::default(),
        });
    manager.from_device_into(value, &mut LiteralMut::from_leaves(wanted, leaves)?)
}
