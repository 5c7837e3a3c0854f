//! A value that owns its host memory.

use std::ops::Range;
use std::ptr::NonNull;

use bufferry_shape::Shape;

use crate::copy::fill_with_bounds;
use crate::memory::HeapMemory;
use crate::table::Table;
use crate::{HostMemory, Leaf, LeafMut, Literal, LiteralError, LiteralMut, check};

/// A value that owns its host memory. It treats shapes as a [`Literal`] does.
///
/// Its leaves are dense, and lie in order in one block, each aligned to
/// [`ALIGNMENT`](Self::ALIGNMENT). Moving the literal does not move them.
///
/// ```
/// use bufferry_literal::OwnedLiteral;
///
/// let mut batch = OwnedLiteral::zeroed(&"(f32[3], s32[])".parse()?)?;
/// batch.slice_mut::<f32>(&[0])?.fill(0.5);
/// assert_eq!(batch.to_vec::<f32>(&[0])?, [0.5; 3]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct OwnedLiteral {
    shape: Shape,
    /// Disjoint, aligned, and inside the block.
    slots: Table<Slot>,
    /// The start of `memory`'s block, or a dangling aligned pointer if every slot is empty.
    base: NonNull<u8>,
    memory: Box<dyn HostMemory>,
}

// SAFETY: `base` points into `memory`, which is `Send`, and whose bytes any thread may use.
unsafe impl Send for OwnedLiteral {}
// SAFETY: through a shared reference the bytes are only read.
unsafe impl Sync for OwnedLiteral {}

/// Where a leaf lies in the block: its elements, then its dynamic sizes at the next multiple of 4.
#[derive(Clone, Copy)]
struct Slot {
    offset: usize,
    length: usize,
    size_count: usize,
}

impl Slot {
    #[inline]
    fn new(leaf: &Shape, offset: usize) -> Self {
        let (length, size_count) = leaf.as_array().map_or((0, 0), |array| {
            (array.host_byte_size(), if array.is_static() { 0 } else { array.rank() })
        });
        Self { offset, length, size_count }
    }

    #[inline]
    fn sizes_start(self) -> usize {
        self.length.next_multiple_of(align_of::<i32>())
    }

    /// Where the next slot starts, if a block can be that long.
    #[inline]
    fn end(self) -> Option<usize> {
        let used = self.sizes_start() + self.size_count * size_of::<i32>();
        let end = self.offset.checked_add(used.next_multiple_of(OwnedLiteral::ALIGNMENT))?;
        (end <= isize::MAX as usize).then_some(end)
    }

    /// # Safety
    ///
    /// `base` must be that of this slot's literal, and nothing may write the slot during `'a`.
    #[inline]
    unsafe fn leaf<'a>(self, base: NonNull<u8>) -> Leaf<'a> {
        // SAFETY: the slot lies in an initialised block that the caller lets us read. Its sizes
        // are aligned, since the block and the slot are.
        unsafe {
            let start = base.add(self.offset);
            let leaf = Leaf::new(NonNull::slice_from_raw_parts(start, self.length).as_ref());
            if self.size_count == 0 {
                return leaf;
            }
            let sizes = start.add(self.sizes_start()).cast();
            leaf.with_dynamic_sizes(NonNull::slice_from_raw_parts(sizes, self.size_count).as_ref())
        }
    }

    /// # Safety
    ///
    /// `base` must be that of this slot's literal, and nothing else may use the slot during `'a`.
    #[inline]
    unsafe fn leaf_mut<'a>(self, base: NonNull<u8>) -> LeafMut<'a> {
        // SAFETY: as in `leaf`, with exclusive use. The sizes start after the elements end.
        unsafe {
            let start = base.add(self.offset);
            let leaf = LeafMut::new(NonNull::slice_from_raw_parts(start, self.length).as_mut());
            if self.size_count == 0 {
                return leaf;
            }
            let sizes = start.add(self.sizes_start()).cast();
            leaf.with_dynamic_sizes(NonNull::slice_from_raw_parts(sizes, self.size_count).as_mut())
        }
    }
}

impl OwnedLiteral {
    /// The alignment of every leaf, and the one that a block must have.
    pub const ALIGNMENT: usize = 64;

    /// A literal of zeros on the heap. Dynamic sizes start at their bounds.
    #[doc(alias = "CreateFromShape")]
    pub fn zeroed(shape: &Shape) -> Result<Self, LiteralError> {
        Self::in_memory(shape, Box::new(HeapMemory::zeroed(Self::byte_size_for(shape)?)?))
    }

    /// A dense copy of `source` on the heap, with the same shape.
    pub fn from_literal(source: &Literal<'_>) -> Result<Self, LiteralError> {
        let mut copy = Self::zeroed(source.shape())?;
        copy.as_literal_mut().copy_from(source)?;
        Ok(copy)
    }

    /// The size of the block that a literal of `shape` needs.
    pub fn byte_size_for(shape: &Shape) -> Result<usize, LiteralError> {
        if !shape.is_plain() {
            check::host_shape(shape)?;
        }
        let end = shape.leaves().iter().try_fold(0, |end, leaf| Slot::new(leaf, end).end());
        end.ok_or_else(|| LiteralError::TooLarge { shape: shape.clone() })
    }

    /// A literal in a block of at least [`byte_size_for`](Self::byte_size_for) bytes.
    /// Its elements are whatever the block holds. Dynamic sizes start at their bounds.
    pub fn in_memory(shape: &Shape, memory: Box<dyn HostMemory>) -> Result<Self, LiteralError> {
        let shape = check::host_shape(shape)?;
        let (leaves, mut needed) = (shape.leaves(), 0);
        let slots = Table::try_from_fn(leaves.len(), |position| {
            let slot = Slot::new(&leaves[position], needed);
            needed = slot.end().ok_or(())?;
            Ok(slot)
        });
        let slots = slots.map_err(|()| LiteralError::TooLarge { shape: shape.clone() })?;

        let block = memory.bytes();
        if block.len() < needed {
            return Err(LiteralError::BlockTooSmall { needed, given: block.len() });
        }
        let base = if needed == 0 { NonNull::<Aligned>::dangling().cast() } else { block.cast() };
        if !base.cast::<Aligned>().is_aligned() {
            return Err(LiteralError::BlockMisaligned { address: base.addr().get() });
        }
        let mut literal = Self { shape, slots, base, memory };
        if !literal.shape.is_static() {
            literal.set_sizes_to_bounds();
        }
        Ok(literal)
    }

    fn set_sizes_to_bounds(&mut self) {
        for position in 0..self.slots.len() {
            let (shape, mut leaf) = self.shape_and_leaf_mut(position);
            if let Some((array, sizes)) =
                shape.leaves()[position].as_array().zip(leaf.dynamic_sizes_mut())
            {
                fill_with_bounds(sizes, array);
            }
        }
    }

    /// The host shape.
    #[inline]
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The owner of the block. Upcast it to `&dyn Any` to find out what kind it is.
    #[inline]
    pub fn memory(&self) -> &dyn HostMemory {
        &*self.memory
    }

    /// Whether the block is one that this crate allocated.
    #[doc(hidden)]
    pub fn is_on_heap(&self) -> bool {
        (self.memory() as &dyn std::any::Any).is::<HeapMemory>()
    }

    /// A view to read.
    #[inline]
    pub fn as_literal(&self) -> Literal<'_> {
        self.view(self.shape.clone(), 0..self.slots.len())
    }

    /// A view to write.
    #[inline]
    pub fn as_literal_mut(&mut self) -> LiteralMut<'_> {
        self.view_mut(self.shape.clone(), 0..self.slots.len())
    }

    /// A view of the part at and below `index`, to read.
    pub fn subtree(&self, index: &[usize]) -> Result<Literal<'_>, LiteralError> {
        Ok(self.view(self.shape.subshape(index)?.clone(), self.shape.leaf_range(index)?))
    }

    /// A view of the part at and below `index`, to write.
    pub fn subtree_mut(&mut self, index: &[usize]) -> Result<LiteralMut<'_>, LiteralError> {
        Ok(self.view_mut(self.shape.subshape(index)?.clone(), self.shape.leaf_range(index)?))
    }

    /// The memory of each of the shape's leaves, in order, without building a view.
    #[inline]
    pub fn leaves(&self) -> impl ExactSizeIterator<Item = Leaf<'_>> {
        self.leaves_in(0..self.slots.len())
    }

    /// Like [`leaves`](Self::leaves), to write.
    #[inline]
    pub fn leaves_mut(&mut self) -> impl ExactSizeIterator<Item = LeafMut<'_>> {
        self.leaves_in_mut(0..self.slots.len())
    }

    #[inline]
    fn view(&self, shape: Shape, positions: Range<usize>) -> Literal<'_> {
        Literal { shape, leaves: Table::from_exact(self.leaves_in(positions)) }
    }

    #[inline]
    fn view_mut(&mut self, shape: Shape, positions: Range<usize>) -> LiteralMut<'_> {
        LiteralMut { shape, leaves: Table::from_exact(self.leaves_in_mut(positions)) }
    }

    #[inline]
    fn leaves_in(&self, positions: Range<usize>) -> impl ExactSizeIterator<Item = Leaf<'_>> {
        // SAFETY: the leaves borrow `self`, so nothing writes the block while they last.
        self.slots[positions].iter().map(|slot| unsafe { slot.leaf(self.base) })
    }

    #[inline]
    fn leaves_in_mut(
        &mut self,
        positions: Range<usize>,
    ) -> impl ExactSizeIterator<Item = LeafMut<'_>> {
        let this = &*self;
        // SAFETY: the leaves borrow `self` exclusively, and each slot is lent once.
        this.slots[positions].iter().map(|slot| unsafe { slot.leaf_mut(this.base) })
    }

    #[inline]
    pub(crate) fn leaf(&self, position: usize) -> Leaf<'_> {
        // SAFETY: the leaf borrows `self`, so nothing writes the block while it lasts.
        unsafe { self.slots[position].leaf(self.base) }
    }

    #[inline]
    pub(crate) fn shape_and_leaf_mut(&mut self, position: usize) -> (&Shape, LeafMut<'_>) {
        // SAFETY: the leaf borrows `self` exclusively.
        (&self.shape, unsafe { self.slots[position].leaf_mut(self.base) })
    }
}

#[repr(align(64))]
struct Aligned;

const _: () = assert!(align_of::<Aligned>() == OwnedLiteral::ALIGNMENT);
