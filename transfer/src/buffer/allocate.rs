//! Finds memory for a tree: small leaves share slabs, and large ones get blocks of their own.

use std::sync::Arc;

use bufferry_backend::{Block, MemoryKind};
use bufferry_shape::{Shape, ShapeError, ShapeKind};
use smallvec::SmallVec;

use super::hazards::{Definition, Hazards};
use super::{Place, ShapedBuffer};
use crate::core::Core;
use crate::error::leaf_index;
use crate::{DynamicForm, Error, Result};

/// The memory space, `S(5)`, in which XLA's layouts put a leaf in pinned host memory.
pub const PINNED_HOST_SPACE: u32 = 5;
/// The memory space, `S(6)`, in which XLA's layouts put a leaf in ordinary host memory.
pub const UNPINNED_HOST_SPACE: u32 = 6;

/// How leaves are placed. One live leaf keeps its whole slab alive, hence both bounds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Packing {
    /// The largest leaf that shares a slab.
    pub small_leaf: usize,
    /// The largest slab.
    pub slab_bytes: usize,
    pub dynamic_form: DynamicForm,
}

/// The size and kind of memory of a leaf that has bytes.
#[inline]
pub(crate) fn need(leaf: &Shape) -> Option<(usize, MemoryKind)> {
    let array = match leaf.kind() {
        ShapeKind::Array(array) => array,
        ShapeKind::Opaque => return Some((size_of::<u64>(), MemoryKind::Device)),
        _ => return None,
    };
    Some((array.device_byte_size(), memory_kind(leaf))).filter(|(len, _)| *len > 0)
}

/// Spaces other than the two host spaces are on the device.
#[inline]
pub(super) fn memory_kind(leaf: &Shape) -> MemoryKind {
    match leaf.as_array().map(|array| array.layout().memory_space()) {
        Some(PINNED_HOST_SPACE) => MemoryKind::PinnedHost,
        Some(UNPINNED_HOST_SPACE) => MemoryKind::UnpinnedHost,
        _ => MemoryKind::Device,
    }
}

/// A device holds all that can be transferred, and also opaque values, which only kernels touch.
#[inline]
pub(super) fn check_holdable(shape: &Shape) -> Result<()> {
    if shape.check_transferable().is_ok() {
        return Ok(());
    }
    let leaves = shape.leaves().iter().enumerate();
    for (position, leaf) in leaves.filter(|(_, leaf)| leaf.kind() != ShapeKind::Opaque) {
        if let Err(ShapeError::Untransferable { shape: leaf, reason, .. }) =
            leaf.check_transferable()
        {
            let index = leaf_index(shape, position);
            return Err(ShapeError::Untransferable { index, shape: leaf, reason }.into());
        }
    }
    Ok(())
}

impl Packing {
    fn shares(self, len: usize, kind: MemoryKind) -> bool {
        len <= self.small_leaf && kind == MemoryKind::Device
    }

    /// The size of the slab that takes the first of `leaves` and as many later small ones as fit.
    fn measure(self, leaves: &[Shape], alignment: usize) -> usize {
        let mut end = 0usize;
        for (len, _) in leaves.iter().filter_map(need).filter(|&(len, kind)| self.shares(len, kind))
        {
            let next = align(end, alignment) + len;
            if end > 0 && next > self.slab_bytes {
                break;
            }
            end = next;
        }
        end
    }
}

#[inline]
fn align(offset: usize, alignment: usize) -> usize {
    (offset + alignment - 1) & !(alignment - 1)
}

impl ShapedBuffer {
    /// A buffer of exactly this shape, whose leaves nothing has written.
    pub(crate) fn allocate(core: &Core, shape: Shape) -> Result<Self> {
        check_holdable(&shape)?;
        let (device, packing) = (&core.device, core.packing);
        let (leaves, alignment) = (shape.leaves(), device.info().alignment);
        let allocate = |leaf: usize, kind, len| {
            core.allocate(kind, len).map(Arc::new).map_err(|cause| Error::Allocation {
                index: leaf_index(&shape, leaf),
                shape: leaves[leaf].clone(),
                cause,
            })
        };

        let mut places = SmallVec::<[Place; 1]>::with_capacity(leaves.len());
        // The slab being filled, and where its next leaf goes.
        let mut open: Option<(Arc<Block>, usize)> = None;
        for (position, leaf) in leaves.iter().enumerate() {
            let Some((len, kind)) = need(leaf) else {
                places.push(Place::default());
                continue;
            };
            let (memory, offset) = if leaves.len() > 1 && packing.shares(len, kind) {
                let (slab, next) = match &mut open {
                    Some(open) if open.1 + len <= open.0.size() => open,
                    _ => {
                        let size = packing.measure(&leaves[position..], alignment);
                        open.insert((allocate(position, kind, size)?, 0))
                    }
                };
                (Arc::clone(slab), std::mem::replace(next, align(*next + len, alignment)))
            } else {
                (allocate(position, kind, len)?, 0)
            };
            let address = memory.address().offset(offset);
            places.push(Place {
                memory: Some(memory),
                address,
                len,
                kind,
                form: packing.dynamic_form,
            });
        }

        // A leaf with no bytes has nothing stale to hide.
        let fresh = |place: &Place| {
            Hazards::new(if place.len == 0 { Definition::Complete } else { Definition::Undefined })
        };
        let hazards = places.iter().map(fresh).collect();
        Ok(Self::from_parts(device, shape, places, hazards))
    }
}
