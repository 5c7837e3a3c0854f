//! Finds memory for a tree: small leaves share slabs, and large ones get blocks of their own.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bufferry_backend::{Block, Device, DeviceError, MemoryKind};
use bufferry_shape::{Shape, ShapeError, ShapeKind};
use smallvec::SmallVec;

use super::hazards::{Definition, Hazards};
use super::{LeafMemory, ShapedBuffer};
use crate::error::leaf_index;
use crate::order::Completion;
use crate::{DynamicForm, Error, Result, TransferOptions};

/// The memory space, `S(5)`, in which XLA's layouts put a leaf in pinned host memory.
pub const PINNED_HOST_SPACE: u32 = 5;
/// The memory space, `S(6)`, in which XLA's layouts put a leaf in ordinary host memory.
pub const UNPINNED_HOST_SPACE: u32 = 6;

/// A slab is at most this many times the one before it.
const SLAB_GROWTH: usize = 64;

/// How leaves are placed.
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
pub(crate) fn storage_for(leaf: &Shape) -> Option<(usize, MemoryKind)> {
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
    pub fn new(options: &TransferOptions) -> Self {
        let slab_bytes = options.chunk();
        let small_leaf = options.small_leaf_bytes.min(slab_bytes);
        Self { small_leaf, slab_bytes, dynamic_form: options.dynamic_form }
    }

    fn shares(self, len: usize, kind: MemoryKind) -> bool {
        len <= self.small_leaf && kind == MemoryKind::Device
    }

    /// The size of the slab that takes the first of `leaves`, and as many later small ones as fit in `most` bytes.
    fn measure(self, leaves: &[Shape], alignment: usize, most: usize) -> usize {
        let mut end = 0usize;
        for (len, _) in
            leaves.iter().filter_map(storage_for).filter(|&(len, kind)| self.shares(len, kind))
        {
            let next = align(end, alignment) + len;
            if end > 0 && next > most {
                break;
            }
            end = next;
        }
        end
    }

    /// A slab for the first of `leaves` and later small ones, and its size, which is at most `most` or that leaf's.
    ///
    /// A leaf that was kept from an earlier slab leaves holes that are just too small for another, so a slab gives
    /// way to what the pool has.
    fn slab(
        self,
        device: &Device,
        leaves: &[Shape],
        most: usize,
        mut allocate: impl FnMut(usize) -> Result<Arc<Block>>,
    ) -> Result<(Arc<Block>, usize)> {
        let measure = |most| self.measure(leaves, device.info().alignment, most);
        let (least, mut size) = (measure(0), measure(most));
        let piece = device.memory(MemoryKind::Device).first_piece(size);
        if (least..size).contains(&piece) {
            size = measure(piece);
        }
        loop {
            match allocate(size) {
                Err(error) if size > least && error.out_of_memory().is_some() => {
                    size = measure(size / 2);
                }
                result => return result.map(|block| (block, size)),
            }
        }
    }
}

#[inline]
fn align(offset: usize, alignment: usize) -> usize {
    (offset + alignment - 1) & !(alignment - 1)
}

/// Memory for some leaves.
pub(crate) struct Allocation {
    pub block: Arc<Block>,
    /// The work of its last owner, which the first write must follow.
    pub busy_with: Vec<Completion>,
}

impl Allocation {
    #[inline]
    pub fn idle(block: Block) -> Self {
        Self { block: Arc::new(block), busy_with: Vec::new() }
    }
}

impl ShapedBuffer {
    /// The quick case of [`allocate`](Self::allocate): one array with bytes, for which the pool has idle memory.
    #[inline(always)]
    pub(crate) fn allocate_array(
        device: &Device,
        shape: &Shape,
        form: DynamicForm,
    ) -> Option<Self> {
        let (len, kind) = storage_for(shape).filter(|_| shape.check_transferable().is_ok())?;
        let block = device.memory(kind).allocate_idle(len)?;
        let memory = LeafMemory { address: block.address(), block: Some(block), len, kind, form };
        let hazards = Hazards::new(Definition::Undefined);
        Some(Self::from_parts(device, shape.clone(), [memory].into(), [hazards].into()))
    }

    /// A buffer of exactly this shape, whose leaves nothing has written.
    #[inline]
    pub(crate) fn allocate(
        device: &Device,
        shape: Shape,
        packing: Packing,
        allocator: impl Fn(MemoryKind, usize) -> Result<Allocation, DeviceError>,
    ) -> Result<Self> {
        check_holdable(&shape)?;
        let (leaves, alignment) = (shape.leaves(), device.info().alignment);
        let mut busy = BTreeMap::new();
        let mut allocate = |leaf: usize, kind, len| match allocator(kind, len) {
            Ok(Allocation { block, busy_with }) => {
                if !busy_with.is_empty() {
                    busy.insert(Arc::as_ptr(&block), busy_with);
                }
                Ok(block)
            }
            Err(cause) => Err(Error::Allocation {
                index: leaf_index(&shape, leaf),
                shape: leaves[leaf].clone(),
                cause,
            }),
        };

        let mut memory = SmallVec::<[LeafMemory; 1]>::with_capacity(leaves.len());
        // The slab being filled, and the part of it that is still free.
        let mut slab: Option<(Arc<Block>, Range<usize>)> = None;
        let mut most = packing.slab_bytes;
        for (position, leaf) in leaves.iter().enumerate() {
            let Some((len, kind)) = storage_for(leaf) else {
                memory.push(LeafMemory::default());
                continue;
            };
            let (block, offset) = if leaves.len() > 1 && packing.shares(len, kind) {
                let (slab, free) = match &mut slab {
                    Some(slab) if len <= slab.1.len() => slab,
                    _ => {
                        let allocate = |size| allocate(position, kind, size);
                        let (block, size) =
                            packing.slab(device, &leaves[position..], most, allocate)?;
                        // After a small piece the next will be small too, and measuring a whole slab would be wasted.
                        most = packing.slab_bytes.min(size.saturating_mul(SLAB_GROWTH));
                        slab.insert((block, 0..size))
                    }
                };
                let next = align(free.start + len, alignment);
                (Arc::clone(slab), std::mem::replace(&mut free.start, next))
            } else {
                (allocate(position, kind, len)?, 0)
            };
            let (address, form) = (block.address().offset(offset), packing.dynamic_form);
            memory.push(LeafMemory { block: Some(block), address, len, kind, form });
        }

        // A leaf with no bytes has nothing stale to hide.
        let fresh = |leaf: &LeafMemory| {
            Hazards::new(if leaf.len == 0 { Definition::Complete } else { Definition::Undefined })
        };
        let mut hazards: SmallVec<[Hazards; 1]> = memory.iter().map(fresh).collect();
        if !busy.is_empty() {
            for (leaf, hazards) in memory.iter().zip(&mut hazards) {
                let earlier = leaf.block.as_ref().and_then(|block| busy.get(&Arc::as_ptr(block)));
                earlier.into_iter().flatten().for_each(|earlier| hazards.note_read(earlier));
            }
        }
        Ok(Self::from_parts(device, shape, memory, hazards))
    }
}
