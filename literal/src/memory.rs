//! The blocks that owned literals live in.

use std::alloc::{self, Layout};
use std::any::Any;
use std::ptr::NonNull;

use crate::{LiteralError, OwnedLiteral};

/// A block of host memory that an [`OwnedLiteral`] can own: heap, pooled, pinned or foreign.
/// Dropping it releases the block.
///
/// # Safety
///
/// From when a literal takes the value until it drops it, the bytes that [`bytes`](Self::bytes)
/// points to must:
///
/// - be initialised, valid to read and write from any thread, and at most `isize::MAX` long;
/// - lie outside the value itself, and stay where they are when it moves;
/// - be used only through that literal, and not through any method of the value.
pub unsafe trait HostMemory: Any + Send + Sync {
    /// The block. A literal refuses one that is not aligned to [`OwnedLiteral::ALIGNMENT`].
    fn bytes(&self) -> NonNull<[u8]>;
}

/// Zeroed memory from the global allocator.
pub(crate) struct HeapMemory {
    allocation: NonNull<u8>,
    layout: Layout,
}

impl HeapMemory {
    pub(crate) fn zeroed(bytes: usize) -> Result<Self, LiteralError> {
        // Asked for a large alignment, the system allocator writes the zeros itself. With slack to
        // align in, it can hand out fresh pages untouched.
        let padded = bytes.saturating_add(OwnedLiteral::ALIGNMENT);
        let allocated = Layout::array::<u8>(padded).ok().and_then(|layout| {
            // SAFETY: the slack makes the size non-zero.
            let allocation = NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?;
            Some(Self { allocation, layout })
        });
        allocated.ok_or(LiteralError::OutOfMemory { bytes })
    }
}

// SAFETY: the allocation is zeroed, is this value's alone, and lasts until it is dropped.
unsafe impl HostMemory for HeapMemory {
    fn bytes(&self) -> NonNull<[u8]> {
        let skipped = self.allocation.addr().get().wrapping_neg() % OwnedLiteral::ALIGNMENT;
        // SAFETY: `skipped` is less than the slack.
        let start = unsafe { self.allocation.add(skipped) };
        NonNull::slice_from_raw_parts(start, self.layout.size() - OwnedLiteral::ALIGNMENT)
    }
}

// SAFETY: it owns its allocation, which any thread may free.
unsafe impl Send for HeapMemory {}
// SAFETY: a shared reference only tells the address.
unsafe impl Sync for HeapMemory {}

impl Drop for HeapMemory {
    fn drop(&mut self) {
        // SAFETY: `zeroed` allocated this with this layout, and nothing else frees it.
        unsafe { alloc::dealloc(self.allocation.as_ptr(), self.layout) }
    }
}
