//! Buffers that are handed out before their data exists.

use std::fmt;
use std::ops::Range;
use std::time::Instant;

use bufferry_literal::relayout::{Plan, Workers};
use bufferry_literal::{Literal, Strides};
use bufferry_shape::{ArrayShape, Shape};

use super::{Source, TransferManager};
use crate::buffer::{BufferViewMut, ShapedBuffer};
use crate::error::{Cause, leaf_index, named};
use crate::order::{Dependencies, Label, Promise, Transfer, Work};
use crate::{Error, Result};

/// The right, and the duty, to fill a promised buffer. Dropping it fails the leaves that it has not finished.
///
/// ```
/// use bufferry::{Device, Literal, TransferManager};
///
/// let manager = TransferManager::new(Device::open_default()?);
/// let (buffer, mut producer) = manager.promise(&"(u8[4], f32[])".parse()?)?;
/// let result = manager.from_device_async(&buffer); // parks until the data is there
///
/// producer.fill([1], Literal::scalar(&1.5f32))?;
/// producer.write([0], 2, Literal::array(&[3u8, 4], [2])?)?;
/// producer.write([0], 0, Literal::array(&[1u8, 2], [2])?)?;
/// producer.finish([0])?;
/// assert_eq!(result.wait()?.to_vec::<u8>(&[0])?, [1, 2, 3, 4]);
/// # Ok::<(), bufferry::Error>(())
/// ```
#[doc(alias = "AsyncHostToDeviceTransferManager")]
pub struct Producer {
    manager: TransferManager,
    /// The same memory as the promised buffer. Its leaves' definitions are our own writes.
    draft: ShapedBuffer,
    /// `None` for a leaf that is finished.
    leaves: Vec<Option<Unfinished>>,
}

struct Unfinished {
    promise: Promise,
    written: Vec<Range<usize>>,
}

impl TransferManager {
    /// A buffer of exactly this shape that can be given to consumers at once. They park until the [`Producer`] has
    /// finished the leaves that they read. Leaves without bytes are finished from the start.
    pub fn promise(&self, shape: &Shape) -> Result<(ShapedBuffer, Producer)> {
        let mut buffer = self.allocate(shape)?;
        // SAFETY: all work through `buffer` follows the promises, which follow all work through the draft, and
        // succeed only once every byte is written.
        let draft = unsafe { buffer.draft() };
        let (label, mut whole) =
            (Label::new(Work::PromisedBuffer), BufferViewMut::from(&mut buffer));
        let leaves = draft.as_view().memory().iter().enumerate().map(|(leaf, memory)| {
            let promise = (memory.len > 0).then(|| Promise::by_user(label))?;
            whole.define(leaf..leaf + 1, promise.completion());
            Some(Unfinished { promise, written: Vec::new() })
        });
        let leaves = leaves.collect();
        Ok((buffer, Producer { manager: self.clone(), draft, leaves }))
    }
}

impl Producer {
    /// The promised buffer's shape.
    pub fn shape(&self) -> &Shape {
        self.draft.shape()
    }

    /// Sets or removes the [deadline](TransferManager::with_deadline) of its uploads from borrowed memory.
    pub fn set_deadline(&mut self, deadline: Option<Instant>) {
        self.manager.deadline = deadline;
    }

    /// Uploads the subtree at `index`, and finishes it.
    #[doc(alias = "TransferLiteralToBuffer")]
    pub fn fill<'a>(
        &mut self,
        index: impl AsRef<[usize]>,
        source: impl Into<Source<'a>>,
    ) -> Result<Transfer> {
        let (source, leaves) = (source.into(), self.unfinished(index.as_ref())?);
        let transfer = self.manager.to_device_into(source, self.draft.view_mut(index)?)?;
        self.resolve(leaves, Ok(()));
        Ok(transfer)
    }

    /// Uploads a `u8` array to `offset` in one leaf's device bytes. Writes may come in any order, and may overlap.
    #[doc(alias = "TransferRawDataToSubBuffer")]
    pub fn write<'a>(
        &mut self,
        index: impl AsRef<[usize]>,
        offset: usize,
        bytes: impl Into<Source<'a>>,
    ) -> Result<Transfer> {
        let (bytes, leaves) = (bytes.into(), self.unfinished(index.as_ref())?);
        let len = bytes.literal().shape().as_array().map_or(0, |array| array.element_count());
        let range = offset..offset.saturating_add(len);
        let transfer = self
            .manager
            .to_device_into(bytes, self.draft.view_mut(index)?.bytes(range.clone())?)?;
        if let Some(leaf) = &mut self.leaves[leaves.start] {
            match leaf.written.last_mut() {
                Some(last) if last.end == range.start => last.end = range.end,
                _ => leaf.written.push(range),
            }
        }
        Ok(transfer)
    }

    /// Finishes the leaves at and below `index`. Padding that was left out becomes zeros. So does a leaf that `index`
    /// itself names, if [`write`](Self::write) was never called for it.
    ///
    /// # Errors
    /// [`Error::InvalidUse`] if any other byte is missing. Nothing is finished then, so you can still write the rest
    /// or [`fail`](Self::fail).
    pub fn finish(&mut self, index: impl AsRef<[usize]>) -> Result<()> {
        let leaves = self.unfinished(index.as_ref())?;
        let is_named = !self.shape().subshape(index.as_ref())?.is_tuple();
        for leaf in leaves {
            if self.leaves[leaf].as_ref().is_some_and(|leaf| !(is_named && leaf.written.is_empty()))
            {
                self.check_whole(leaf)?;
            }
        }
        self.finish_with_zeros(index)
    }

    /// Finishes the leaves at and below `index`, of which all bytes that nothing has written become zeros.
    pub fn finish_with_zeros(&mut self, index: impl AsRef<[usize]>) -> Result<()> {
        let leaves = self.unfinished(index.as_ref())?;
        for leaf in leaves.clone() {
            let index = leaf_index(self.shape(), leaf);
            for gap in self.gaps(leaf) {
                let zeros = Source::owned(0u8, |zero| {
                    Ok(Literal::strided(
                        std::slice::from_ref(zero),
                        [gap.len()],
                        Strides::new(0, [0]),
                    )?)
                });
                self.write(&*index, gap.start, zeros?)?;
            }
        }
        self.resolve(leaves, Ok(()));
        Ok(())
    }

    /// Fails the leaves at and below `index`. Whatever reads them gets [`Error::Producer`] with this cause.
    #[doc(alias = "SetBufferError")]
    pub fn fail(
        &mut self,
        index: impl AsRef<[usize]>,
        cause: impl Into<Box<dyn std::error::Error + Send + Sync>>,
    ) -> Result<()> {
        let leaves = self.unfinished(index.as_ref())?;
        let cause = Cause::new(cause.into(), Some(index.as_ref().into()), self.manager.device());
        self.resolve(leaves, Err(Error::Producer(cause)));
        Ok(())
    }

    /// The leaves at and below `index`, if none that has bytes is finished.
    fn unfinished(&self, index: &[usize]) -> Result<Range<usize>> {
        self.manager.device().check_process()?;
        let (leaves, memory) = (self.shape().leaf_range(index)?, self.draft.as_view().memory());
        match leaves.clone().find(|&leaf| self.leaves[leaf].is_none() && memory[leaf].len > 0) {
            Some(leaf) => Err(Error::InvalidUse(format!(
                "{} is already finished",
                named(&leaf_index(self.shape(), leaf))
            ))),
            None => Ok(leaves),
        }
    }

    fn check_whole(&mut self, leaf: usize) -> Result<()> {
        let gaps = self.gaps(leaf);
        let array = self.shape().leaves()[leaf].as_array();
        let Some(gap) = array.and_then(|array| first_with_data(array, gaps)) else { return Ok(()) };
        let leaf = named(&leaf_index(self.shape(), leaf));
        Err(Error::InvalidUse(format!(
            "{leaf} is missing a piece: nothing has written its bytes {gap:?}"
        )))
    }

    fn gaps(&mut self, leaf: usize) -> Vec<Range<usize>> {
        let len = self.draft.as_view().memory()[leaf].len;
        let Some(Unfinished { written, .. }) = &mut self.leaves[leaf] else { return Vec::new() };
        written.sort_unstable_by_key(|range| range.start);
        let (mut gaps, mut end) = (Vec::new(), 0);
        for range in written.iter().chain([&(len..len)]) {
            gaps.extend((range.start > end).then_some(end..range.start));
            end = end.max(range.end);
        }
        gaps
    }

    /// Makes the leaves' promises follow the draft's writes, and lets go of their memory.
    fn resolve(&mut self, leaves: Range<usize>, verdict: Result<()>) {
        let queue = &self.manager.engine.outcomes;
        for leaf in leaves {
            let Some(Unfinished { promise, .. }) = self.leaves[leaf].take() else { continue };
            let mut dependencies = Dependencies::default();
            self.draft.release_leaf(leaf, &mut dependencies);
            promise.hand_over(dependencies.promised());
            match &verdict {
                Ok(()) => promise.end_with(dependencies, queue),
                Err(error) => promise.fail_after(error.clone(), dependencies, queue),
            }
        }
    }
}

/// The first of these ranges of an array's device bytes that holds more than padding.
fn first_with_data(array: &ArrayShape, ranges: Vec<Range<usize>>) -> Option<Range<usize>> {
    const STEP: usize = 4096;
    if ranges.is_empty() {
        return None;
    }
    // Encoding an array whose bits are all set leaves zeros only in the padding.
    let (ones, width) = ([u8::MAX; 16], array.element_type().byte_width());
    let plan = ArrayShape::new(array.element_type(), array.dimensions()).ok().and_then(|host| {
        Plan::new(&host, Some(&Strides::new(0, vec![0; array.rank()])), array).ok()
    });
    let workers = Workers::new(1);
    let is_padding = |plan: &Plan, range: &Range<usize>| {
        let (start, end) = (range.start / width * width, range.end.next_multiple_of(width));
        (start..end).step_by(STEP).all(|start| {
            let bytes = &mut [0; STEP][..STEP.min(end - start)];
            plan.encode(&ones, start..start + bytes.len(), bytes, &workers).is_ok()
                && bytes.iter().all(|&byte| byte == 0)
        })
    };
    ranges.into_iter().find(|range| !plan.as_ref().is_some_and(|plan| is_padding(plan, range)))
}

impl Drop for Producer {
    fn drop(&mut self) {
        if self.manager.device().check_process().is_ok() {
            self.resolve(0..self.leaves.len(), Err(self.manager.engine.abandonment()));
        }
    }
}

impl fmt::Debug for Producer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unfinished = self.leaves.iter().flatten().count();
        f.debug_struct("Producer")
            .field("shape", self.shape())
            .field("unfinished", &unfinished)
            .finish()
    }
}
