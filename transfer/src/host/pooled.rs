//! Owned literals in a device's pools of host memory, which are warm and may be pinned.

use std::any::Any;
use std::ptr::NonNull;

use bufferry_backend::{Block, MemoryKind};
use bufferry_literal::{HostMemory, OwnedLiteral};
use bufferry_shape::{Shape, ShapeIndex};

use crate::core::Core;
use crate::{Error, Result};

struct Pooled(Block);

// SAFETY: a pool's host memory is initialised, lies elsewhere, and is this block's alone until it is dropped.
unsafe impl HostMemory for Pooled {
    fn bytes(&self) -> NonNull<[u8]> {
        let start = NonNull::new(self.0.address().as_ptr()).unwrap_or(NonNull::dangling());
        NonNull::slice_from_raw_parts(start, self.0.size())
    }
}

/// A literal in memory of a host `kind`. Unless `zeroed`, it holds an earlier block's bytes.
pub(crate) fn pooled_literal(
    core: &Core,
    kind: MemoryKind,
    shape: &Shape,
    zeroed: bool,
) -> Result<OwnedLiteral> {
    let len = OwnedLiteral::byte_size_for(shape)?;
    let refused =
        |cause| Error::Allocation { index: ShapeIndex::root(), shape: shape.clone(), cause };
    let block = core.allocate(kind, len).map_err(refused)?;
    if zeroed {
        // SAFETY: the block is host memory of this length, and is ours.
        unsafe { block.address().as_ptr().write_bytes(0, len) };
    }
    Ok(OwnedLiteral::in_memory(shape, Box::new(Pooled(block)))?)
}

/// Whether dropping the literal runs code that is not ours.
pub(crate) fn has_users_memory(literal: &OwnedLiteral) -> bool {
    !literal.is_on_heap() && !(literal.memory() as &dyn Any).is::<Pooled>()
}
