//! Parts of a buffer, borrowed to read.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bufferry_backend::runtime::WorkQueue;
use bufferry_backend::{Address, Device, Event, MemoryKind};
use bufferry_shape::{ArrayShape, PrimitiveType, Region, RegionProblem, Shape, ShapeIndex};
use smallvec::SmallVec;

use super::allocate::memory_kind;
use super::hazards::Definition;
use super::{Blocks, Footprint, LeafMemory, LeafRegion, ShapedBuffer};
use crate::error::leaf_index;
use crate::order::{Completion, DefinitionEvent, Dependencies};
use crate::{DynamicForm, Error, Result};

/// Which part of a buffer a view covers.
#[derive(Clone)]
pub(super) struct Part {
    pub index: ShapeIndex,
    pub leaves: Range<usize>,
    /// With this, there is one leaf.
    pub region: Option<Arc<LeafRegion>>,
}

impl Part {
    #[inline]
    pub fn whole(buffer: &ShapedBuffer) -> Self {
        Self { index: ShapeIndex::root(), leaves: 0..buffer.memory.len(), region: None }
    }

    /// Its bytes and the length of their leaf, unless it is whole leaves.
    #[inline]
    pub fn footprint(&self, buffer: &ShapedBuffer) -> Option<(&Footprint, usize)> {
        let (region, len) = (self.region.as_ref()?, buffer.memory[self.leaves.start].len);
        // A leaf that was taken has no bytes left.
        (len > 0 && !region.footprint.is_all(len)).then_some((&region.footprint, len))
    }
}

struct Watcher(WorkQueue);

impl Default for Watcher {
    fn default() -> Self {
        Self(WorkQueue::new("bufferry-watch"))
    }
}

/// A subtree of a [`ShapedBuffer`], or a region of one leaf, to read. `&ShapedBuffer` converts to a view of
/// the whole.
///
/// ```
/// use bufferry::{Device, Literal, TransferManager};
///
/// let manager = TransferManager::new(Device::open_default()?);
/// let pair = Literal::tuple([Literal::scalar(&1u8), Literal::scalar(&0x0302u16)])?;
/// let buffer = manager.to_device(&pair)?;
///
/// let high_byte = buffer.view([1])?.bytes(1..2)?;
/// assert_eq!(manager.from_device(high_byte)?.to_vec::<u8>(&[])?, [3]);
/// # Ok::<(), bufferry::Error>(())
/// ```
#[derive(Clone)]
pub struct BufferView<'a> {
    pub(super) buffer: &'a ShapedBuffer,
    pub(super) part: Cow<'a, Part>,
}

/// What the planner needs to know of a view.
#[derive(Clone, Copy)]
pub(crate) struct BufferSide<'a> {
    pub shape: &'a Shape,
    /// The whole buffer's shape, and the view's place in it. Errors name leaves by these.
    pub tree: &'a Shape,
    pub index: &'a ShapeIndex,
    pub first_leaf: usize,
    pub memory: &'a [LeafMemory],
    pub region: Option<&'a Arc<LeafRegion>>,
    /// `None` where its leaves are never merged, and never given to a kernel.
    pub device: Option<&'a Device>,
}

impl BufferSide<'_> {
    /// Where the view starts within each leaf.
    #[inline]
    pub fn offset(&self) -> usize {
        self.region.map_or(0, |region| region.start)
    }
}

impl<'a> BufferView<'a> {
    /// The subtree at `index` within this one.
    pub fn view(&self, index: impl AsRef<[usize]>) -> Result<Self> {
        let index = index.as_ref();
        let within = self.shape().leaf_range(index)?;
        let first = self.part.leaves.start;
        let leaves = first + within.start..first + within.end;
        let part =
            Part { index: self.part.index.join(index), leaves, region: self.part.region.clone() };
        Ok(Self { buffer: self.buffer, part: Cow::Owned(part) })
    }

    /// A region of an array, which every transfer, copy and launch takes as it does a leaf.
    ///
    /// Work on it waits only for work on the same bytes, and fails only if the last write of one of them did.
    ///
    /// ```
    /// use bufferry::{Device, Literal, Region, TransferManager};
    ///
    /// let manager = TransferManager::new(Device::open_default()?);
    /// let buffer = manager.to_device(Literal::array(&[1u8, 2, 3, 4, 5, 6], [3, 2])?)?;
    ///
    /// let rows = buffer.region(&Region::indices(0, [2, 0]))?;
    /// let column = rows.region(&Region::slice(1, 1..2))?;
    /// assert_eq!(manager.from_device(column)?.to_vec::<u8>(&[])?, [6, 2]);
    /// # Ok::<(), bufferry::Error>(())
    /// ```
    pub fn region(&self, region: &Region) -> Result<Self> {
        let leaf = self.tree().subshape(self.index())?;
        let address = self.memory().first().map_or(0, |memory| memory.address.0);
        let found = LeafRegion::new(region, self.part.region.as_deref(), leaf, address);
        Ok(self.with_region(found.map_err(|problem| self.refusal(region, problem))?))
    }

    /// Some of an array's bytes as the device holds them, seen as a `u8` array. Any transfer takes it.
    #[doc(alias = "CopyRawToHost")]
    pub fn bytes(&self, range: Range<usize>) -> Result<Self> {
        let array = self.shape().as_array();
        let len = array.map_or(0, ArrayShape::device_byte_size);
        if range.start > range.end || range.end > len || array.is_none() {
            let (index, shape) = (self.index().clone(), self.shape().clone());
            return Err(Error::Range { index, shape, range, len });
        }
        let bytes = ArrayShape::new(PrimitiveType::U8, [range.len()])?;
        if !self.is_contiguous() {
            let region = Region::at(range.start, &bytes.into());
            return Err(self.refusal(&region, RegionProblem::NotContiguous));
        }
        Ok(self.with_region(LeafRegion::contiguous(self.side().offset() + range.start, bytes)))
    }

    fn with_region(&self, region: LeafRegion) -> Self {
        let (index, region) = (self.index().clone(), Some(Arc::new(region)));
        Self {
            buffer: self.buffer,
            part: Cow::Owned(Part { index, leaves: self.leaves(), region }),
        }
    }

    #[cold]
    pub(crate) fn refusal(&self, region: &Region, problem: RegionProblem) -> Error {
        Error::Region { index: self.index().clone(), cause: region.refusal(self.shape(), problem) }
    }

    /// Whether the two share a byte of one buffer.
    #[doc(hidden)]
    pub fn overlaps(&self, other: &BufferView<'_>) -> bool {
        let (ours, theirs) = (self.leaves(), other.leaves());
        let footprint = |view: &BufferView<'_>, leaf: usize| match view.leaf_region() {
            Some(region) => region.footprint.clone(),
            None => Footprint::solid(0..self.buffer.memory[leaf].len),
        };
        std::ptr::eq(self.buffer, other.buffer)
            && (ours.start.max(theirs.start)..ours.end.min(theirs.end))
                .any(|leaf| footprint(self, leaf).overlaps(&footprint(other, leaf)))
    }

    /// Whether each leaf's bytes lie together, in its shape's layout. Only a region's may not.
    pub fn is_contiguous(&self) -> bool {
        self.leaf_region().is_none_or(|region| region.runs().is_none())
    }

    /// The device that holds it.
    #[inline]
    pub fn device(&self) -> &'a Device {
        &self.buffer.device
    }

    /// Its shape, with the layouts that the device holds it in.
    #[inline]
    pub fn shape(&self) -> &Shape {
        let tree = self.tree();
        match &self.part.region {
            Some(region) => &region.shape,
            None => tree.subshape(&self.part.index).unwrap_or(tree),
        }
    }

    /// Where each leaf starts, in the order of [`Shape::leaves`]. A leaf that has no bytes, or was taken, is at 0.
    /// This orders nothing: it is for telling memory apart, not for using it.
    pub fn addresses(&self) -> impl ExactSizeIterator<Item = Address> + use<'a> {
        let offset = self.leaf_region().map_or(0, |region| region.start);
        self.memory().iter().map(move |leaf| leaf.address.offset(offset))
    }

    /// The start and the length of each run of its bytes: one for each leaf, in the same order, unless it is a region
    /// with gaps. Like [`addresses`](Self::addresses), this orders nothing.
    pub fn runs(&self) -> impl Iterator<Item = (Address, usize)> {
        let (region, memory) = (self.leaf_region(), self.memory());
        let of_region = region.map(|it| it.runs_from(memory[0].address.offset(it.start)));
        let whole = if region.is_some() { &[] } else { memory };
        of_region.into_iter().flatten().chain(whole.iter().map(|leaf| (leaf.address, leaf.len)))
    }

    /// How each of its leaves that is a dynamic array holds its elements.
    pub fn dynamic_forms(&self) -> impl Iterator<Item = DynamicForm> {
        let leaves = if self.shape().is_static() { &[] } else { self.shape().leaves() };
        let leaves = leaves.iter().zip(self.memory());
        leaves.filter(|(leaf, _)| !leaf.is_static()).map(|(_, memory)| memory.form)
    }

    /// The kind of memory of each leaf, in the same order. A region has that of its leaf.
    pub fn memory_kinds(&self) -> impl ExactSizeIterator<Item = MemoryKind> + use<'a> {
        self.tree().leaves()[self.leaves()].iter().map(memory_kind)
    }

    /// Says when every leaf of the view holds its data. It has already failed if one cannot be read.
    pub fn definition_event(&self) -> DefinitionEvent {
        let mut completions = SmallVec::<[Completion; 1]>::new();
        let collected = self.for_each_producer(|producer| {
            if !completions.last().is_some_and(|last| last.is(producer)) {
                completions.push(producer.clone());
            }
        });
        match collected {
            Ok(()) => DefinitionEvent::new(self.device(), completions),
            Err(error) => DefinitionEvent::failed(self.device(), error),
        }
    }

    /// [`definition_event`](Self::definition_event) for each stretch of neighbouring leaves that become ready together,
    /// with the number of its leaves. There is at least one.
    pub fn definition_events(&self) -> Vec<(usize, DefinitionEvent)> {
        if self.leaves().len() <= 1 || self.device().check_process().is_err() {
            return vec![(self.leaves().len(), self.definition_event())];
        }
        let counts = Vec::from_iter(
            self.buffer.hazards.lock()[self.leaves()]
                .chunk_by(|left, right| left.definition.ends_with(&right.definition))
                .map(<[_]>::len),
        );
        let mut next = self.part.leaves.start;
        let stretch = |count: usize| {
            next += count;
            (count, self.stretch(next - count..next).definition_event())
        };
        counts.into_iter().map(stretch).collect()
    }

    /// Whether some leaf of the view is [frozen](ShapedBuffer::freeze).
    pub fn is_frozen(&self) -> Result<bool> {
        self.device().check_process()?;
        Ok(self.buffer.hazards.lock()[self.leaves()].iter().any(|hazards| hazards.is_frozen))
    }

    /// The shape of the whole buffer, against which errors name leaves.
    #[inline]
    pub(crate) fn tree(&self) -> &'a Shape {
        &self.buffer.shape
    }

    pub(crate) fn index(&self) -> &ShapeIndex {
        &self.part.index
    }

    /// The view's positions among the leaves of [`tree`](Self::tree).
    #[inline]
    pub(crate) fn leaves(&self) -> Range<usize> {
        self.part.leaves.clone()
    }

    #[inline]
    pub(crate) fn leaf_region(&self) -> Option<&Arc<LeafRegion>> {
        self.part.region.as_ref()
    }

    /// The queue of the tasks that watch the device's regions.
    pub(super) fn watcher(&self) -> WorkQueue {
        self.device().shared::<Watcher>().0.clone()
    }

    /// The leaves at these positions in the tree, for their hazards alone.
    pub(super) fn stretch(&self, leaves: Range<usize>) -> Self {
        let part = Part { index: ShapeIndex::root(), leaves, region: None };
        Self { buffer: self.buffer, part: Cow::Owned(part) }
    }

    #[inline]
    pub(crate) fn memory(&self) -> &'a [LeafMemory] {
        &self.buffer.memory[self.leaves()]
    }

    #[inline]
    pub(crate) fn reborrow(&self) -> BufferView<'_> {
        BufferView { buffer: self.buffer, part: Cow::Borrowed(&self.part) }
    }

    #[inline(always)]
    pub(crate) fn side(&self) -> BufferSide<'_> {
        BufferSide {
            shape: self.shape(),
            tree: self.tree(),
            index: self.index(),
            first_leaf: self.part.leaves.start,
            memory: self.memory(),
            region: self.leaf_region(),
            device: Some(self.device()),
        }
    }

    /// Adds the view's memory to `blocks`.
    pub(crate) fn retain(&self, blocks: &mut Blocks) {
        LeafMemory::retain_all(self.memory(), blocks);
    }

    /// Keeps the view's memory from being reused before `event` has been reached.
    #[inline]
    pub(crate) fn note_use(&self, event: &Event) {
        let mut last = std::ptr::null();
        for block in self.memory().iter().filter_map(|leaf| leaf.block.as_ref()) {
            if std::mem::replace(&mut last, Arc::as_ptr(block)) != Arc::as_ptr(block) {
                block.note_use(event);
            }
        }
    }

    pub(crate) fn buffer(&self) -> &'a ShapedBuffer {
        self.buffer
    }

    /// Fails with [`Error::WrongDevice`] unless it is on this device.
    #[inline]
    pub fn check_device(&self, expected: &Device) -> Result<()> {
        if self.device() == expected {
            return Ok(());
        }
        Err(Error::wrong_device("buffer", format!("{:#}", self.device()), expected))
    }

    /// What a read of the view must wait for.
    #[inline]
    pub(crate) fn add_read_dependencies(&self, dependencies: &mut Dependencies) -> Result<()> {
        self.for_each_producer(|producer| dependencies.reads(producer))
    }

    /// Makes later writes follow `read`. The borrow keeps writers away between taking its dependencies and this.
    pub(crate) fn note_read(&self, read: &Completion) {
        self.note_read_of(self.leaves(), read);
    }

    /// [`note_read`](Self::note_read) for the view's part of some leaves of the tree.
    #[inline]
    pub(super) fn note_read_of(&self, leaves: Range<usize>, read: &Completion) {
        let hazards = &mut self.buffer.hazards.lock()[leaves];
        match self.part.footprint(self.buffer).filter(|_| !hazards.is_empty()) {
            Some((bytes, len)) => {
                hazards[0].parts(len).into_iter().for_each(|parts| parts.note_read(bytes, read));
            }
            None => hazards.iter_mut().for_each(|hazards| hazards.note_read(read)),
        }
    }

    #[inline(always)]
    fn for_each_producer(&self, mut visit: impl FnMut(&Completion)) -> Result<()> {
        self.device().check_process()?;
        let mut rest = self.leaves();
        // Most reads are of whole leaves that are not in parts.
        if self.leaf_region().is_none() {
            for hazards in &self.buffer.hazards.lock()[self.leaves()] {
                match &hazards.definition {
                    Definition::Complete => {}
                    Definition::By(producer) => visit(producer),
                    _ => break,
                }
                rest.start += 1;
            }
        }
        if rest.is_empty() { Ok(()) } else { self.for_each_producer_of(rest, &mut visit) }
    }

    #[inline(never)]
    fn for_each_producer_of(
        &self,
        leaves: Range<usize>,
        mut visit: &mut dyn FnMut(&Completion),
    ) -> Result<()> {
        let mut histories = Vec::new();
        for (leaf, hazards) in leaves.clone().zip(&mut self.buffer.hazards.lock()[leaves]) {
            let index = || leaf_index(self.tree(), leaf);
            match &mut hazards.definition {
                Definition::Complete => {}
                Definition::By(_)
                    if self.leaf_region().is_some_and(|it| it.footprint.cover.is_empty()) => {}
                Definition::By(producer) => visit(producer),
                Definition::InParts(parts) => {
                    let all = parts.all();
                    let bytes = self.leaf_region().map_or(&all, |region| &region.footprint);
                    histories.push((leaf, parts.history(bytes)));
                }
                Definition::Undefined => return Err(Error::Undefined { index: index() }),
                Definition::Taken => return Err(Error::Taken { index: index() }),
            }
        }
        for (leaf, history) in histories {
            // The borrow keeps writers of these bytes away meanwhile.
            if let Some(watcher) = history.for_each_producer(|| self.watcher(), &mut visit)
                && let Definition::InParts(parts) = &mut self.buffer.hazards.lock()[leaf].definition
            {
                parts.note_watcher(watcher);
            }
        }
        Ok(())
    }
}

impl<'a> From<&'a BufferView<'_>> for BufferView<'a> {
    #[inline]
    fn from(view: &'a BufferView<'_>) -> Self {
        view.reborrow()
    }
}

impl<'a> From<&'a ShapedBuffer> for BufferView<'a> {
    #[inline]
    fn from(buffer: &'a ShapedBuffer) -> Self {
        Self { buffer, part: Cow::Owned(Part::whole(buffer)) }
    }
}

impl fmt::Debug for BufferView<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 8;
        write!(f, "{} on {} at [", self.shape().brief(), self.device())?;
        for (position, address) in self.addresses().take(SHOWN).enumerate() {
            write!(f, "{}{:#x}", if position == 0 { "" } else { ", " }, address.0)?;
        }
        f.write_str(if self.leaves().len() > SHOWN { ", ...]" } else { "]" })
    }
}
