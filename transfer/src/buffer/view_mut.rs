//! Parts of a buffer, borrowed to write.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;

use bufferry_backend::Event;
use bufferry_shape::{Region, RegionProblem, Shape};

use super::hazards::{Definition, Hazards, PendingWrite, Previous};
use super::view::Part;
use super::{BufferView, Footprint, LeafRegion, ShapedBuffer};
use crate::error::leaf_index;
use crate::order::{
    Blame, Completion, Dependencies, Issued, Label, Promise, Work, unregister_on_drop,
};
use crate::{Error, Result};

/// A subtree of a [`ShapedBuffer`], or a region of one leaf, to write. `&mut ShapedBuffer` converts to a view
/// of the whole, and `&mut BufferViewMut` to the same view for a shorter time.
pub struct BufferViewMut<'a> {
    buffer: Access<'a>,
    part: Part,
}

enum Access<'a> {
    Alone(&'a mut ShapedBuffer),
    /// Other views have other bytes of the same leaf, so the hazards need their lock.
    Split(&'a ShapedBuffer),
}

/// What a write may look at and change.
struct Target<'a> {
    tree: &'a Shape,
    is_draft: bool,
    /// Those of the whole tree.
    hazards: &'a mut [Hazards],
    leaves: Range<usize>,
    /// Its bytes and the length of their leaf, unless it is whole leaves.
    region: Option<(&'a Footprint, usize)>,
}

impl<'a> BufferViewMut<'a> {
    /// All of a buffer that others use meanwhile, to be narrowed to a part of it.
    ///
    /// # Safety
    /// While a call has this view, no other call uses a byte that it writes.
    #[doc(hidden)]
    pub unsafe fn shared(buffer: &'a ShapedBuffer) -> Self {
        Self { part: Part::whole(buffer), buffer: Access::Split(buffer) }
    }

    /// The subtree at `index` within this one.
    pub fn view_mut(self, index: impl AsRef<[usize]>) -> Result<Self> {
        let part = self.as_view().view(index)?.part.into_owned();
        Ok(Self { part, ..self })
    }

    /// A [region](BufferView::region) of an array. It may not repeat an index.
    ///
    /// The other bytes keep their values, so unless the region is all of the leaf, the leaf must have been written
    /// before, as by [`allocate_zeroed`](crate::TransferManager::allocate_zeroed). A failed write spoils only its
    /// region, until that is overwritten.
    pub fn region(self, region: &Region) -> Result<Self> {
        Ok(Self { part: self.part_to_write(region)?, ..self })
    }

    /// Some of an array's bytes as the device holds them: a [`region`](Self::region) that is a `u8` array.
    ///
    /// To fill a new leaf piece by piece, see [`TransferManager::promise`](crate::TransferManager::promise).
    pub fn bytes(self, range: Range<usize>) -> Result<Self> {
        let part = self.as_view().bytes(range)?.part.into_owned();
        Ok(Self { part, ..self })
    }

    /// Several [regions](Self::region) of an array at once, which share no byte. Each can go to a thread of its own.
    ///
    /// ```
    /// use bufferry::{BufferViewMut, Device, Literal, Region, TransferManager};
    ///
    /// let manager = TransferManager::new(Device::open_default()?);
    /// let mut buffer = manager.allocate_zeroed(&"u8[2,2]".parse()?)?;
    ///
    /// let columns = [Region::slice(1, 0..1), Region::slice(1, 1..2)];
    /// for (column, values) in BufferViewMut::from(&mut buffer).split(&columns)?.into_iter().zip([[1u8, 3], [2, 4]]) {
    ///     manager.to_device_into(Literal::array(&values, [2, 1])?, column)?;
    /// }
    /// assert_eq!(manager.from_device(&buffer)?.to_vec::<u8>(&[])?, [1, 2, 3, 4]);
    /// # Ok::<(), bufferry::Error>(())
    /// ```
    pub fn split<'r>(self, regions: impl IntoIterator<Item = &'r Region>) -> Result<Vec<Self>> {
        let regions = Vec::from_iter(regions);
        let parts =
            regions.iter().map(|region| self.part_to_write(region)).collect::<Result<Vec<_>>>()?;
        let found = Vec::from_iter(parts.iter().filter_map(|part| part.region.as_deref()));
        if let Some([earlier, later]) = LeafRegion::find_overlap(&found) {
            let problem = RegionProblem::Overlaps(regions[earlier].clone());
            return Err(self.as_view().refusal(regions[later], problem));
        }
        let buffer = self.into_shared();
        Ok(parts.into_iter().map(|part| Self { buffer: Access::Split(buffer), part }).collect())
    }

    /// One region to read, which may repeat indices, and one to write that shares no byte with it.
    pub(crate) fn split_for_copy(
        self,
        from: &Region,
        to: &Region,
    ) -> Result<(BufferView<'a>, Self)> {
        let (source, part) = (self.as_view().region(from)?, self.part_to_write(to)?);
        if source.overlaps(&BufferView { buffer: source.buffer, part: Cow::Borrowed(&part) }) {
            return Err(self.as_view().refusal(to, RegionProblem::Overlaps(from.clone())));
        }
        let source = source.part.into_owned();
        let buffer = self.into_shared();
        Ok((
            BufferView { buffer, part: Cow::Owned(source) },
            Self { buffer: Access::Split(buffer), part },
        ))
    }

    fn part_to_write(&self, region: &Region) -> Result<Part> {
        let part = self.as_view().region(region)?.part.into_owned();
        let checked = part.region.iter().try_for_each(|found| found.check_writable());
        checked.map(|()| part).map_err(|problem| self.as_view().refusal(region, problem))
    }

    fn into_shared(self) -> &'a ShapedBuffer {
        match self.buffer {
            Access::Alone(buffer) => buffer,
            Access::Split(buffer) => buffer,
        }
    }

    /// The same part, to read.
    #[inline]
    pub fn as_view(&self) -> BufferView<'_> {
        let buffer = match &self.buffer {
            Access::Alone(buffer) => buffer,
            Access::Split(buffer) => *buffer,
        };
        BufferView { buffer, part: Cow::Borrowed(&self.part) }
    }

    /// Resolves once all work so far on the view, reads included, has reached its stream. A
    /// [donation](crate::Launch::donate) or a launch's write in place then gets no [`Error::NotRecorded`].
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

    #[inline(always)]
    fn with_target<R>(&mut self, change: impl FnOnce(Target<'_>) -> R) -> R {
        let (part, mut guard) = (&self.part, None);
        let (region, tree, is_draft, hazards) = match &mut self.buffer {
            Access::Alone(it) => (part.footprint(it), &it.shape, it.is_draft, it.hazards.get_mut()),
            Access::Split(it) => {
                (part.footprint(it), &it.shape, it.is_draft, &mut **guard.insert(it.hazards.lock()))
            }
        };
        change(Target { tree, is_draft, hazards, leaves: part.leaves.clone(), region })
    }

    /// What a write of the view must wait for.
    #[inline(always)]
    pub(crate) fn add_write_dependencies(&mut self, dependencies: &mut Dependencies) -> Result<()> {
        if let (Access::Alone(buffer), None) = (&mut self.buffer, &self.part.region) {
            // Most writes are of whole leaves, and this loop is a good part of their time.
            for hazards in &buffer.hazards.get_mut()[self.part.leaves.clone()] {
                if !hazards.add_plain_write_dependencies(dependencies) {
                    return self.add_any_write_dependencies(dependencies);
                }
            }
            return Ok(());
        }
        self.add_any_write_dependencies(dependencies)
    }

    #[inline(never)]
    fn add_any_write_dependencies(&mut self, dependencies: &mut Dependencies) -> Result<()> {
        self.with_target(|Target { tree, is_draft, hazards, leaves, region }| {
            for (leaf, hazards) in leaves.clone().zip(&hazards[leaves]) {
                let index = || leaf_index(tree, leaf);
                // A producer's pieces follow each other, so they share a stream, and none spills for want of one.
                if is_draft && let Definition::InParts(parts) = &hazards.definition {
                    parts.newest().into_iter().for_each(|last| dependencies.after(last));
                }
                match hazards.definition {
                    Definition::Taken => return Err(Error::Taken { index: index() }),
                    Definition::Undefined if region.is_some() => {
                        return Err(Error::Undefined { index: index() });
                    }
                    _ if hazards.is_frozen => return Err(Error::ReadOnly { index: index() }),
                    _ => {
                        hazards.add_write_dependencies(region.map(|(bytes, _)| bytes), dependencies)
                    }
                }
            }
            Ok(())
        })
    }

    /// Makes `producer` the definition of the view's part of some leaves of the tree. It must follow all that a write
    /// had to.
    pub(crate) fn define(&mut self, leaves: Range<usize>, producer: &Completion) {
        self.with_target(|target| Target { leaves, ..target }.define(producer));
    }

    /// Makes an upload's one submission the definition of the whole view, and gives that. It must follow all that a
    /// write had to.
    ///
    /// A definition that only these leaves hold is used again, so that uploads in a loop allocate nothing.
    #[inline]
    pub(crate) fn define_by_upload(&mut self, copy: &Event, first_leaf: usize) -> Completion {
        self.with_target(|target| {
            let hazards = &mut target.hazards[target.leaves.clone()];
            if let Some(Hazards { definition: Definition::By(former), .. }) = hazards.first()
                && target.region.is_none()
                && former.has_only(hazards.len())
                && hazards.iter().all(|leaf| leaf.is_defined_by(former))
            {
                let upload = former.clone();
                upload.reissue(copy, target.tree, first_leaf);
                hazards.iter_mut().for_each(Hazards::forget_reads);
                return upload;
            }
            let blame = Blame::Copy { tree: target.tree.clone(), leaf: first_leaf };
            let upload =
                Completion::issued(Label::new(Work::Upload), Issued { event: copy.clone(), blame });
            target.define(&upload);
            upload
        })
    }

    /// Gives the view's part of some leaves of the tree to a write that may yet be withdrawn.
    ///
    /// Each run of leaves with the same history gets a new `promise` as its definition, which goes to `begun`. The write
    /// may end without having followed their earlier work, so that stays on them, [condensed](Dependencies::condense)
    /// into `displaced`.
    pub(crate) fn redefine(
        &mut self,
        leaves: Range<usize>,
        displaced: &mut Vec<(Promise, Dependencies)>,
        promise: impl Fn() -> Promise,
        mut begun: impl FnMut(PendingWrite),
    ) {
        let mut merged = Vec::new();
        self.with_target(|Target { is_draft, hazards, region, .. }| {
            let mut promise = |hazards: &Hazards| {
                let mut work = Dependencies::default();
                hazards.add_write_dependencies(region.map(|(bytes, _)| bytes), &mut work);
                (promise(), work.condense(displaced))
            };
            let no_old_value = || Previous::Whole(Definition::Undefined);
            let mut run: Option<(_, _, Hazards)> = None;
            for hazards in &mut hazards[leaves] {
                hazards.forget_succeeded();
                if region.is_some() || matches!(hazards.definition, Definition::InParts(_)) {
                    let (promise, earlier) = promise(hazards);
                    let parts = hazards.parts(region.map_or(0, |(_, len)| len));
                    let undo = parts.map(|parts| {
                        let bytes = region.map_or_else(|| parts.all(), |(bytes, _)| bytes.clone());
                        let undo = parts.begin_write(&bytes, promise.completion().clone(), earlier);
                        parts.merge_reads(&bytes, &mut merged);
                        undo
                    });
                    let previous =
                        undo.filter(|_| !is_draft).map_or_else(no_old_value, Previous::Parts);
                    begun(PendingWrite { previous, promise });
                    continue;
                }
                run.take_if(|(_, _, last)| !last.is(hazards));
                let (new, earlier, _) = run.get_or_insert_with(|| {
                    let ((promise, earlier), old) = (promise(hazards), hazards.clone());
                    let previous = if is_draft {
                        no_old_value()
                    } else {
                        Previous::Whole(old.definition.clone())
                    };
                    let new = promise.completion().clone();
                    begun(PendingWrite { previous, promise });
                    (new, earlier, old)
                });
                hazards.redefine(new, earlier);
            }
        });
        for (promise, reads) in merged {
            promise.record_after(reads, &self.as_view().watcher());
        }
    }

    /// Notes that the caller has just written the whole view, after all earlier work on it had stopped.
    #[inline]
    pub(crate) fn define_complete(&mut self) {
        self.with_target(|Target { hazards, leaves, region, .. }| match region {
            None => hazards[leaves].iter_mut().for_each(Hazards::complete),
            Some((bytes, len)) => {
                let hazards = &mut hazards[leaves.start];
                hazards.forget_succeeded();
                if !hazards.is_idle() {
                    hazards.parts(len).into_iter().for_each(|parts| parts.write(bytes, None));
                }
            }
        });
    }

    /// Fails unless its memory can move to another buffer. It gives the shape that it has there, if that is a new one.
    pub(crate) fn check_donatable(&mut self) -> Result<Option<Shape>> {
        let Access::Alone(buffer) = &mut self.buffer else { return Err(self.only_a_part()) };
        let leaves = self.part.leaves.clone();
        let exported =
            buffer.hazards.get_mut()[leaves.clone()].iter().position(Hazards::is_exported);
        let view = self.as_view();
        // A list of all indices has every byte, but not in order.
        if self.part.footprint(view.buffer).is_some() || !view.is_contiguous() {
            return Err(self.only_a_part());
        }
        if let Some(leaf) = exported {
            return Err(Error::Exported { index: leaf_index(view.tree(), leaves.start + leaf) });
        }
        // The shape of a range of bytes lacks the leaf's memory space, which a bitcast gives it.
        let shape = |_| Ok(view.region(&Region::bitcast(view.shape()))?.shape().clone());
        view.leaf_region().map(shape).transpose()
    }

    #[cold]
    fn only_a_part(&self) -> Error {
        Error::InvalidUse(format!(
            "the region {} cannot be donated, since it is only a part of its leaf; let the launch update it in place",
            self.as_view().shape().brief()
        ))
    }

    /// Moves the leaves of a view that [can be donated](Self::check_donatable) out of their buffer, with their own shape.
    pub(crate) fn take(self) -> Result<ShapedBuffer> {
        match self.buffer {
            Access::Alone(buffer) => buffer.take(&*self.part.index),
            Access::Split(_) => Err(self.only_a_part()),
        }
    }
}

impl Target<'_> {
    #[inline]
    fn define(self, producer: &Completion) {
        let hazards = &mut self.hazards[self.leaves];
        match self.region {
            None => hazards.fill_with(|| Hazards::new(Definition::By(producer.clone()))),
            Some((bytes, len)) => {
                let parts = hazards[0].parts(len);
                parts.into_iter().for_each(|parts| parts.write(bytes, Some(producer.clone())));
            }
        }
    }
}

impl<'a> From<&'a mut ShapedBuffer> for BufferViewMut<'a> {
    #[inline]
    fn from(buffer: &'a mut ShapedBuffer) -> Self {
        Self { part: Part::whole(buffer), buffer: Access::Alone(buffer) }
    }
}

impl<'a> From<&'a mut BufferViewMut<'_>> for BufferViewMut<'a> {
    fn from(view: &'a mut BufferViewMut<'_>) -> Self {
        let buffer = match &mut view.buffer {
            Access::Alone(buffer) => Access::Alone(buffer),
            Access::Split(buffer) => Access::Split(buffer),
        };
        Self { buffer, part: view.part.clone() }
    }
}

impl<'a> From<&'a BufferViewMut<'_>> for BufferView<'a> {
    #[inline]
    fn from(view: &'a BufferViewMut<'_>) -> Self {
        view.as_view()
    }
}

impl fmt::Debug for BufferViewMut<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_view().fmt(f)
    }
}
