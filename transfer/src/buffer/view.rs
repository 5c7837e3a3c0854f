//! Parts of a buffer, borrowed to read or to write.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bufferry_backend::{Address, Device, Event, MemoryKind};
use bufferry_shape::{PrimitiveType, Shape, ShapeIndex};
use smallvec::SmallVec;

use super::allocate::memory_kind;
use super::hazards::{Definition, Hazards};
use super::{Blocks, LeafMemory, ShapedBuffer};
use crate::error::leaf_index;
use crate::order::{
    Blame, Completion, DefinitionEvent, Dependencies, Issued, Label, Work, unregister_on_drop,
};
use crate::{Error, Result};

/// Which part of a buffer a view covers.
#[derive(Clone)]
struct Part {
    index: ShapeIndex,
    leaves: Range<usize>,
    window: Option<Box<Window>>,
}

/// Some of one leaf's bytes, seen as a `u8` array.
#[derive(Clone)]
struct Window {
    start: usize,
    shape: Shape,
    len: usize,
}

impl Part {
    #[inline]
    fn whole(buffer: &ShapedBuffer) -> Self {
        Self { index: ShapeIndex::root(), leaves: 0..buffer.memory.len(), window: None }
    }
}

/// A subtree of a [`ShapedBuffer`], or some bytes of one leaf, to read. `&ShapedBuffer` converts to a view of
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
    buffer: &'a ShapedBuffer,
    part: Cow<'a, Part>,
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
    /// Where the view starts within each leaf.
    pub offset: usize,
    pub alignment: usize,
}

impl<'a> BufferView<'a> {
    /// The subtree at `index` within this one.
    pub fn view(&self, index: impl AsRef<[usize]>) -> Result<Self> {
        let index = index.as_ref();
        let within = self.shape().leaf_range(index)?;
        let first = self.part.leaves.start;
        let leaves = first + within.start..first + within.end;
        let part =
            Part { index: self.part.index.join(index), leaves, window: self.part.window.clone() };
        Ok(Self { buffer: self.buffer, part: Cow::Owned(part) })
    }

    /// Some of an array's bytes as the device holds them, seen as a `u8` array. Any transfer takes it.
    #[doc(alias = "CopyRawToHost")]
    pub fn bytes(&self, range: Range<usize>) -> Result<Self> {
        let index = self.part.index.clone();
        let (offset, len) = match (&self.part.window, self.shape().as_array()) {
            (Some(window), _) => (window.start, window.len),
            (None, array) => (0, array.map_or(0, |array| array.device_byte_size())),
        };
        if range.start > range.end || range.end > len || self.shape().as_array().is_none() {
            return Err(Error::Range { index, shape: self.shape().clone(), range, len });
        }
        let shape = Shape::array(PrimitiveType::U8, [range.len()])?;
        let window =
            Some(Box::new(Window { start: offset + range.start, shape, len: range.len() }));
        let part = Part { index, leaves: self.leaves(), window };
        Ok(Self { buffer: self.buffer, part: Cow::Owned(part) })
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
        match &self.part.window {
            Some(window) => &window.shape,
            None => tree.subshape(&self.part.index).unwrap_or(tree),
        }
    }

    /// Where each leaf starts, in the order of [`Shape::leaves`]. A leaf that has no bytes, or was taken, is at 0.
    /// This orders nothing: it is for telling memory apart, not for using it.
    pub fn addresses(&self) -> impl ExactSizeIterator<Item = Address> + use<'a> {
        let offset = self.offset();
        self.memory().iter().map(move |leaf| leaf.address.offset(offset))
    }

    /// The kind of memory of each leaf, in the same order. A range of bytes has that of its leaf.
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

    /// Where the view starts within each of its [`memory`](Self::memory).
    #[inline]
    pub(crate) fn offset(&self) -> usize {
        self.part.window.as_ref().map_or(0, |window| window.start)
    }

    pub(crate) fn is_window(&self) -> bool {
        self.part.window.is_some()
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
            offset: self.offset(),
            alignment: self.device().info().alignment,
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

    #[inline]
    pub(crate) fn check_device(&self, expected: &Device) -> Result<()> {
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
        let hazards = &mut self.buffer.hazards.lock()[self.leaves()];
        hazards.iter_mut().for_each(|hazards| hazards.note_read(read));
    }

    #[inline(always)]
    fn for_each_producer(&self, mut visit: impl FnMut(&Completion)) -> Result<()> {
        self.device().check_process()?;
        for (leaf, hazards) in self.leaves().zip(&self.buffer.hazards.lock()[self.leaves()]) {
            let index = || leaf_index(self.tree(), leaf);
            match &hazards.definition {
                Definition::Complete => {}
                Definition::By(producer) => visit(producer),
                Definition::Undefined => return Err(Error::Undefined { index: index() }),
                Definition::Taken => return Err(Error::Taken { index: index() }),
            }
        }
        Ok(())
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

/// A subtree of a [`ShapedBuffer`], or some bytes of one leaf, to write. `&mut ShapedBuffer` converts to a view
/// of the whole.
pub struct BufferViewMut<'a> {
    buffer: &'a mut ShapedBuffer,
    part: Part,
}

impl BufferViewMut<'_> {
    /// The subtree at `index` within this one.
    pub fn view_mut(self, index: impl AsRef<[usize]>) -> Result<Self> {
        let part = self.as_view().view(index)?.part.into_owned();
        Ok(Self { part, ..self })
    }

    /// Some of an array's bytes as the device holds them, seen as a `u8` array. Any transfer takes it.
    ///
    /// The other bytes keep their meaning, so unless the range is all of the leaf, the leaf must have been
    /// written before, and stays failed if it had failed. To fill one piece by piece, see
    /// [`TransferManager::promise`](crate::TransferManager::promise).
    pub fn bytes(self, range: Range<usize>) -> Result<Self> {
        let part = self.as_view().bytes(range)?.part.into_owned();
        Ok(Self { part, ..self })
    }

    /// The same part, to read.
    #[inline]
    pub fn as_view(&self) -> BufferView<'_> {
        BufferView { buffer: self.buffer, part: Cow::Borrowed(&self.part) }
    }

    /// Resolves once all work so far on the view, reads included, has reached its stream. A
    /// [donation](crate::Launch::donate) then gets no [`Error::NotRecorded`].
    pub fn recorded(&mut self) -> impl Future<Output = Result<()>> + Send + use<> {
        let mut dependencies = Dependencies::default();
        let collected = self.as_view().device().check_process().map_err(Error::from);
        let collected = collected.and_then(|()| self.add_write_dependencies(&mut dependencies));
        async move {
            collected?;
            unregister_on_drop(dependencies.recorded()).await;
            Ok(())
        }
    }

    /// What a write of the view must wait for.
    #[inline(always)]
    pub(crate) fn add_write_dependencies(&mut self, dependencies: &mut Dependencies) -> Result<()> {
        let leaves = self.part.leaves.clone();
        if self
            .part
            .window
            .as_ref()
            .is_some_and(|window| window.len < self.buffer.memory[leaves.start].len)
        {
            self.as_view().add_read_dependencies(dependencies)?;
        }
        for (leaf, hazards) in leaves.clone().zip(&self.buffer.hazards.get_mut()[leaves]) {
            if hazards.is_taken() {
                return Err(Error::Taken { index: leaf_index(&self.buffer.shape, leaf) });
            }
            if hazards.is_frozen {
                return Err(Error::ReadOnly { index: leaf_index(&self.buffer.shape, leaf) });
            }
            hazards.add_write_dependencies(dependencies);
        }
        Ok(())
    }

    /// Makes `producer` the definition of some leaves of the tree. It must follow all that a write had to.
    pub(crate) fn define(&mut self, leaves: Range<usize>, producer: &Completion) {
        let defined = || Hazards::new(Definition::By(producer.clone()));
        self.buffer.hazards.get_mut()[leaves].fill_with(defined);
    }

    /// Makes an upload's one submission the definition of the whole view, and gives that. It must follow all that a
    /// write had to.
    ///
    /// A definition that only these leaves hold is used again, so that uploads in a loop allocate nothing.
    #[inline]
    pub(crate) fn define_by_upload(&mut self, copy: &Event, first_leaf: usize) -> Completion {
        let leaves = self.part.leaves.clone();
        let hazards = &mut self.buffer.hazards.get_mut()[leaves.clone()];
        if let Some(Hazards { definition: Definition::By(former), .. }) = hazards.first()
            && former.has_only(hazards.len())
            && hazards.iter().all(|leaf| leaf.is_defined_by(former))
        {
            let upload = former.clone();
            upload.reissue(copy, &self.buffer.shape, first_leaf);
            hazards.iter_mut().for_each(Hazards::forget_reads);
            return upload;
        }
        let blame = Blame::Copy { tree: self.buffer.shape.clone(), leaf: first_leaf };
        let upload =
            Completion::issued(Label::new(Work::Upload), Issued { event: copy.clone(), blame });
        self.define(leaves, &upload);
        upload
    }

    /// Gives some leaves of the tree to a write that may yet be cancelled.
    ///
    /// For each run of leaves with the same history, `define` is told their old definition and all the work on them.
    /// It gives their new definition, and what later writes must follow besides.
    pub(crate) fn redefine(
        &mut self,
        leaves: Range<usize>,
        mut define: impl FnMut(Definition, Dependencies) -> (Completion, SmallVec<[Completion; 2]>),
    ) {
        let mut run: Option<(_, Hazards)> = None;
        for hazards in &mut self.buffer.hazards.get_mut()[leaves] {
            hazards.forget_succeeded();
            run.take_if(|(_, last)| !last.is(hazards));
            let ((new, earlier), _) = run.get_or_insert_with(|| {
                let (old, mut work) = (hazards.clone(), Dependencies::default());
                old.add_write_dependencies(&mut work);
                let definition = if self.buffer.is_draft {
                    Definition::Undefined
                } else {
                    old.definition.clone()
                };
                (define(definition, work), old)
            });
            hazards.redefine(new, earlier);
        }
    }

    /// Notes that the caller has just written the whole view, after all earlier work on it had stopped.
    #[inline]
    pub(crate) fn define_complete(&mut self) {
        let hazards = &mut self.buffer.hazards.get_mut()[self.part.leaves.clone()];
        hazards.iter_mut().for_each(Hazards::complete);
    }

    /// Fails if a leaf is exported.
    pub(crate) fn check_unexported(&mut self) -> Result<()> {
        let leaves = self.part.leaves.clone();
        match self.buffer.hazards.get_mut()[leaves.clone()].iter().position(Hazards::is_exported) {
            Some(leaf) => {
                Err(Error::Exported { index: leaf_index(&self.buffer.shape, leaves.start + leaf) })
            }
            None => Ok(()),
        }
    }

    /// Moves the subtree out of its buffer.
    pub(crate) fn take(self) -> Result<ShapedBuffer> {
        self.buffer.take(&*self.part.index)
    }
}

impl<'a> From<&'a mut ShapedBuffer> for BufferViewMut<'a> {
    #[inline]
    fn from(buffer: &'a mut ShapedBuffer) -> Self {
        Self { part: Part::whole(buffer), buffer }
    }
}

impl fmt::Debug for BufferViewMut<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_view().fmt(f)
    }
}
