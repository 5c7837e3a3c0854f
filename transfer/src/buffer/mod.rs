//! Trees of arrays in device memory.

mod allocate;
mod export;
mod external;
mod fixed;
mod hazards;
mod import;
mod overlap;
mod region;
mod slab;
mod table;
mod view;
mod view_mut;

use std::fmt;
use std::sync::Arc;

use bufferry_backend::runtime::Mutex;
use bufferry_backend::{Address, Block, Device, MemoryKind};
use bufferry_shape::{Region, Shape};
use smallvec::SmallVec;

pub(crate) use self::allocate::{Allocation, Packing, storage_for};
pub use self::allocate::{PINNED_HOST_SPACE, UNPINNED_HOST_SPACE};
pub use self::export::Export;
pub(crate) use self::export::end_unrecorded;
pub use self::external::{ExternalGroup, ExternalWrite, WriteHold};
pub(crate) use self::fixed::Place;
pub(crate) use self::hazards::PendingWrite;
use self::hazards::{Definition, Hazards};
pub(crate) use self::region::{Axis, Footprint, LeafRegion, Placement, Runs, displace, gcd};
pub(crate) use self::table::OperandTable;
pub(crate) use self::view::BufferSide;
pub use self::view::BufferView;
pub use self::view_mut::BufferViewMut;
use crate::error::leaf_index;
use crate::order::{DefinitionEvent, Dependencies};
use crate::{DynamicForm, Error, Result};

/// A tree of arrays on a device, with a definition event on each leaf.
///
/// It owns its leaves: reads take `&self` and writes take `&mut self`. To share one, put it in an [`Arc`].
/// Dropping it never waits; its memory is reused once the work that touches it has stopped.
///
/// ```
/// use bufferry::{Device, Literal, TransferManager};
///
/// let manager = TransferManager::new(Device::open_default()?);
/// let pair = Literal::tuple([Literal::scalar(&1u8), Literal::scalar(&2.5f32)])?;
/// let mut buffer = manager.to_device(&pair)?;
///
/// assert_eq!(manager.from_device(buffer.view([1])?)?.to_vec::<f32>(&[])?, [2.5]);
/// let first = buffer.take([0])?;
/// assert_eq!(first.shape().to_string(), "u8[]");
/// assert!(manager.from_device(&buffer).is_err());
/// # Ok::<(), bufferry::Error>(())
/// ```
#[doc(alias = "ScopedShapedBuffer")]
pub struct ShapedBuffer {
    device: Device,
    shape: Shape,
    /// One for each of `shape.leaves()`, as in `hazards`.
    memory: SmallVec<[LeafMemory; 1]>,
    /// The lock only serves readers, who share the buffer and yet must leave their mark.
    hazards: Mutex<SmallVec<[Hazards; 1]>>,
    /// Made for the first launch that uses the buffer.
    table: Mutex<Option<Arc<OperandTable>>>,
    /// Its leaves only pretend to be defined, so a cancelled write has no old value to leave them with.
    is_draft: bool,
}

/// Where one leaf's bytes are. A leaf without bytes has no memory.
#[derive(Clone, Debug, Default)]
pub(crate) struct LeafMemory {
    pub block: Option<Arc<Block>>,
    pub address: Address,
    pub len: usize,
    pub kind: MemoryKind,
    pub form: DynamicForm,
}

/// Keeps memory alive for work in flight. Neighbours in a slab count once.
pub(crate) type Blocks = SmallVec<[Arc<Block>; 2]>;

impl LeafMemory {
    /// The same place, without keeping it alive.
    pub fn unowned(&self) -> Self {
        Self { block: None, ..*self }
    }

    pub fn retain_all(leaves: &[Self], blocks: &mut Blocks) {
        for block in leaves.iter().filter_map(|leaf| leaf.block.as_ref()) {
            if !blocks.last().is_some_and(|last| Arc::ptr_eq(last, block)) {
                blocks.push(Arc::clone(block));
            }
        }
    }
}

impl ShapedBuffer {
    #[inline]
    fn from_parts(
        device: &Device,
        shape: Shape,
        memory: SmallVec<[LeafMemory; 1]>,
        hazards: SmallVec<[Hazards; 1]>,
    ) -> Self {
        let (hazards, table) = (Mutex::new(hazards), Mutex::default());
        Self { device: device.clone(), shape, memory, hazards, table, is_draft: false }
    }

    /// Joins buffers of one device into a tuple, without copying.
    ///
    /// # Errors
    /// If an element is on another device, or the tuple is not a valid [`Shape`]. The elements are then dropped.
    pub fn tuple(
        device: &Device,
        elements: impl IntoIterator<Item = ShapedBuffer>,
    ) -> Result<Self> {
        let (mut shapes, mut memory, mut hazards) = (Vec::new(), SmallVec::new(), SmallVec::new());
        for mut element in elements {
            element.as_view().check_device(device)?;
            shapes.push(element.shape);
            memory.append(&mut element.memory);
            hazards.append(element.hazards.get_mut());
        }
        Ok(Self::from_parts(device, Shape::tuple(shapes)?, memory, hazards))
    }

    /// The size and kind of the memory that a leaf of this shape takes, or `None` if it has no bytes.
    pub fn memory_for(leaf: &Shape) -> Option<(usize, MemoryKind)> {
        storage_for(leaf)
    }

    /// The device that holds it.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Its shape, with the layouts that the device holds it in.
    #[doc(alias = "on_device_shape")]
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// Says when every leaf holds its data. For one leaf or subtree, ask a [view](Self::view).
    pub fn definition_event(&self) -> DefinitionEvent {
        self.as_view().definition_event()
    }

    /// The whole buffer, to read.
    #[inline]
    pub fn as_view(&self) -> BufferView<'_> {
        self.into()
    }

    /// The subtree at `index`, to read.
    #[doc(alias = "SubShapedBuffer")]
    pub fn view(&self, index: impl AsRef<[usize]>) -> Result<BufferView<'_>> {
        self.as_view().view(index)
    }

    /// The subtree at `index`, to write.
    pub fn view_mut(&mut self, index: impl AsRef<[usize]>) -> Result<BufferViewMut<'_>> {
        BufferViewMut::from(self).view_mut(index)
    }

    /// A region of a buffer that is one array, to read. For a leaf of a tuple, take a [`view`](Self::view) first.
    pub fn region(&self, region: &Region) -> Result<BufferView<'_>> {
        self.as_view().region(region)
    }

    /// A region of a buffer that is one array, to write. [`BufferViewMut::split`] gives several at once.
    pub fn region_mut(&mut self, region: &Region) -> Result<BufferViewMut<'_>> {
        BufferViewMut::from(self).region(region)
    }

    /// Gives a row-major array other dimensions, with no copy. Its work and its events stay.
    pub fn reshape(&mut self, dimensions: impl AsRef<[usize]>) -> Result<()> {
        self.set_shape(self.region(&Region::reshape(dimensions))?.shape().clone());
        Ok(())
    }

    /// Makes an array one of any type and layout that has as many bytes, with no copy. Its work and its events stay.
    pub fn bitcast(&mut self, shape: &Shape) -> Result<()> {
        self.set_shape(self.region(&Region::bitcast(shape))?.shape().clone());
        Ok(())
    }

    /// The shape must have as many bytes, in the same kind of memory.
    pub(crate) fn set_shape(&mut self, shape: Shape) {
        (self.shape, self.table) = (shape, Mutex::default());
    }

    /// Moves the subtree at `index` into a buffer of its own, with its addresses and its events.
    /// This buffer keeps its shape, and using those leaves through it gives [`Error::Taken`].
    #[doc(alias = "TakeSubTree")]
    pub fn take(&mut self, index: impl AsRef<[usize]>) -> Result<Self> {
        let shape = self.shape.subshape(index.as_ref())?.clone();
        let leaves = self.shape.leaf_range(index.as_ref())?;
        let hazards = &mut self.hazards.get_mut()[leaves.clone()];
        if let Some(taken) = hazards.iter().position(Hazards::is_taken) {
            return Err(Error::Taken { index: leaf_index(&self.shape, leaves.start + taken) });
        }
        let take = |hazards| std::mem::replace(hazards, Hazards::new(Definition::Taken));
        let hazards = hazards.iter_mut().map(take).collect();
        slab::separate(&mut self.memory, leaves.clone());
        let memory = self.memory[leaves].iter_mut().map(std::mem::take).collect();
        Ok(Self::from_parts(&self.device, shape, memory, hazards))
    }

    /// Swaps the subtree at `index`, taken or not, with `other`, which has the same shape and layouts.
    /// It undoes [`take`](Self::take).
    pub fn swap(&mut self, index: impl AsRef<[usize]>, other: &mut Self) -> Result<()> {
        other.as_view().check_device(&self.device)?;
        let (index, here) = (index.as_ref(), self.shape.subshape(index.as_ref())?);
        if *here != other.shape {
            return Err(Error::Mismatch {
                index: index.into(),
                from: other.shape.clone(),
                to: here.clone(),
            });
        }
        let leaves = self.shape.leaf_range(index)?;
        self.hazards.get_mut()[leaves.clone()].swap_with_slice(other.hazards.get_mut());
        slab::separate(&mut self.memory, leaves.clone());
        self.memory[leaves].swap_with_slice(&mut other.memory);
        Ok(())
    }

    /// Makes every leaf read-only for good, wherever it is later moved: a write or a donation gets
    /// [`Error::ReadOnly`]. Use it on [imported](crate::TransferManager::import) memory that was lent only to read.
    pub fn freeze(&mut self) {
        self.hazards.get_mut().iter_mut().for_each(|hazards| hazards.is_frozen = true);
    }

    /// A second handle on the same memory, through which a producer writes it piece by piece.
    ///
    /// # Safety
    /// The caller keeps work through the two handles from conflicting, and lets nobody read stale bytes.
    pub(crate) unsafe fn draft(&self) -> Self {
        let hazards = self.memory.iter().map(|_| Hazards::new(Definition::Complete)).collect();
        let draft =
            Self::from_parts(&self.device, self.shape.clone(), self.memory.clone(), hazards);
        Self { is_draft: true, ..draft }
    }

    /// Lets go of one leaf's memory, and leaves all the work on it in `dependencies`.
    pub(crate) fn release_leaf(&mut self, leaf: usize, dependencies: &mut Dependencies) {
        // A draft's leaves count as defined, and its process has been checked.
        _ = self.as_view().stretch(leaf..leaf + 1).add_read_dependencies(dependencies);
        let hazards =
            std::mem::replace(&mut self.hazards.get_mut()[leaf], Hazards::new(Definition::Taken));
        hazards.add_write_dependencies(None, dependencies);
        // While the buffer holds the slab whole, cutting it would free nothing.
        if self.memory[leaf].block.as_ref().is_some_and(|block| !block.parts().is_empty()) {
            slab::separate(&mut self.memory, leaf..leaf + 1);
        }
        self.memory[leaf].block = None;
    }
}

impl fmt::Debug for ShapedBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_view().fmt(f)
    }
}
