//! From a checkpoint's files to buffers.

use std::fmt;
use std::time::Instant;

use bufferry_shape::{ArrayShape, Shape};

use super::Selection;
use super::selection::Found;
use crate::api::TransferManager;
use crate::buffer::{BufferView, BufferViewMut, ShapedBuffer};
use crate::engine::{Controls, FileTransfer, Sources};
use crate::error::TensorName;
use crate::order::{Dependencies, Transfer};
use crate::plan::{Direction, Plan};
use crate::{Checkpoint, Error, Progress, ReadMode, Result};

/// Tensors of one [`Checkpoint`] and the buffers that they go to, on any number of devices.
///
/// The files are read once, in order, and each leaf is ready as soon as its own tensor has landed. A tensor that fails
/// spoils only its own leaves.
///
/// ```
/// # use bufferry::{Literal, Save};
/// use bufferry::{Checkpoint, Device, Load, Region, Selection, TransferManager};
///
/// let manager = TransferManager::new(Device::open_default()?);
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("model.safetensors");
/// # let weight = manager.to_device(Literal::array(&[1u8, 2, 3, 4, 5, 6], [3, 2])?)?;
/// # let mut save = Save::safetensors(&path);
/// # save.add(&manager, &weight, ["weight"])?;
/// # save.start()?.durable.wait()?;
/// let checkpoint = Checkpoint::open(&path)?;
/// let mut last_row = manager.allocate(&"u8[1,2]".parse()?)?;
///
/// let mut load = Load::new(&checkpoint);
/// load.add(&manager, "weight")?;
/// load.add_into(&manager, Selection::tensor("weight").region(&Region::slice(0, 2..3)), &mut last_row)?;
/// let (buffers, transfer) = load.start()?;
///
/// transfer.wait()?;
/// assert_eq!(buffers[0].shape().to_string(), "u8[3,2]{1,0}");
/// assert_eq!(manager.from_device(&last_row)?.to_vec::<u8>(&[])?, [5, 6]);
/// # Ok::<(), bufferry::Error>(())
/// ```
#[must_use = "nothing is read until it is started"]
pub struct Load<'a> {
    checkpoint: Checkpoint,
    entries: Vec<(TransferManager, Sources, Target<'a>)>,
    new_buffers: usize,
    mode: ReadMode,
    controls: Controls,
}

enum Target<'a> {
    New(ShapedBuffer),
    Given(BufferViewMut<'a>),
}

impl TransferManager {
    /// Allocates a buffer for some of a checkpoint, or [all](Selection::all), and starts to fill it.
    ///
    /// The buffer can be used at once, as that of [`to_device`](Self::to_device) can. A [`Load`] has more choices.
    pub fn load(
        &self,
        checkpoint: &Checkpoint,
        selection: impl Into<Selection>,
    ) -> Result<ShapedBuffer> {
        let mut load = Load::new(checkpoint);
        load.add(self, selection)?;
        Ok(load.start()?.0.swap_remove(0))
    }
}

impl<'a> Load<'a> {
    /// A load of nothing so far.
    pub fn new(checkpoint: &Checkpoint) -> Self {
        let (entries, new_buffers, mode, controls) = Default::default();
        Self { checkpoint: checkpoint.clone(), entries, new_buffers, mode, controls }
    }

    /// Allocates a buffer for a selection, as [`allocate`](TransferManager::allocate) does.
    /// It gives that buffer's position among those that [`start`](Self::start) returns.
    pub fn add(
        &mut self,
        manager: &TransferManager,
        selection: impl Into<Selection>,
    ) -> Result<usize> {
        let found = selection.into().find(&self.checkpoint)?;
        let cast = self.map_leaves(&found, &found.shape, |leaf, array| {
            let cast = found.casts[leaf].apply(array.clone().into())?;
            Ok(cast.as_array().unwrap_or(array).clone())
        })?;
        let shape = self.map_leaves(&found, &manager.device_shape(&cast)?, |leaf, array| {
            Ok(found.layouts[leaf].clone().map_or(Ok(array.clone()), |it| array.with_layout(it))?)
        })?;
        let buffer = manager.allocate(&shape).map_err(|error| match &error {
            Error::Allocation { index, .. } => match shape.leaf_range(index) {
                Ok(leaves) if !leaves.is_empty() => self.blame(&found, leaves.start, error),
                _ => error,
            },
            _ => error,
        })?;
        self.check(manager, &found, &buffer.as_view())?;
        self.entries.push((manager.clone(), found.sources, Target::New(buffer)));
        self.new_buffers += 1;
        Ok(self.new_buffers - 1)
    }

    /// Has a selection overwrite a buffer, or part of one, after all earlier work on it. The layouts may differ.
    pub fn add_into(
        &mut self,
        manager: &TransferManager,
        selection: impl Into<Selection>,
        to: impl Into<BufferViewMut<'a>>,
    ) -> Result<()> {
        let (found, to) = (selection.into().find(&self.checkpoint)?, to.into());
        if found.layouts.iter().any(Option::is_some) {
            return Err(Error::InvalidUse(
                "a layout is for new memory; a buffer keeps its own".into(),
            ));
        }
        self.check(manager, &found, &to.as_view())?;
        self.entries.push((manager.clone(), found.sources, Target::Given(to)));
        Ok(())
    }

    /// How to read the files. By default [`ReadMode::Auto`].
    pub fn read_mode(&mut self, mode: ReadMode) -> &mut Self {
        self.mode = mode;
        self
    }

    /// Has `callback` told as bytes are read, on the callback thread of the first manager's device. A slow one is called
    /// less often. Its last call, and its drop, come before the transfer's outcome.
    pub fn on_progress(&mut self, callback: impl FnMut(Progress) + Send + 'static) -> &mut Self {
        self.controls.progress = Some(Box::new(callback));
        self
    }

    /// Has the load [cancelled](Transfer::cancel) if it is still reading then. Its transfer gives [`Error::TimedOut`].
    pub fn deadline(&mut self, deadline: Instant) -> &mut Self {
        self.controls.deadline = Some(deadline);
        self
    }

    /// Starts it, on the first manager's threads, and never blocks. After an error no buffer has changed.
    ///
    /// It gives the new buffers, which can be used at once, and the transfer of the whole. That has the first failure,
    /// once every tensor has had its turn. The load goes on if the transfer is dropped.
    pub fn start(mut self) -> Result<(Vec<ShapedBuffer>, Transfer)> {
        let Some((first, ..)) = self.entries.first() else {
            return Err(Error::InvalidUse("nothing has been added to the load".into()));
        };
        let mut transfer = FileTransfer::new(&first.engine, Direction::ToDevice);
        for (manager, _, target) in &mut self.entries {
            manager.engine.check()?;
            target.view().add_write_dependencies(&mut Dependencies::default())?;
        }
        let mut buffers = Vec::new();
        for (manager, sources, mut target) in self.entries {
            transfer.write(
                &manager.engine,
                (self.checkpoint.tensors(), sources),
                &mut target.view(),
            )?;
            if let Target::New(buffer) = target {
                buffers.push(buffer);
            }
        }
        Ok((buffers, transfer.load(self.mode, self.controls)))
    }

    /// Checks each leaf as an upload of its elements would.
    fn check(&self, manager: &TransferManager, found: &Found, to: &BufferView<'_>) -> Result<()> {
        manager.engine.check_for(to)?;
        let (from, shape) = (&found.shape, to.shape());
        let is_leaf = |(index, shape): (_, &Shape)| (index, shape.is_tuple());
        if from.is_tuple() && !from.subshapes().map(is_leaf).eq(shape.subshapes().map(is_leaf)) {
            return Err(Error::Mismatch {
                index: to.index().clone(),
                from: from.clone(),
                to: shape.clone(),
            });
        }
        for (leaf, source) in from.leaves().iter().enumerate() {
            let to = to.view(from.leaf_index(leaf).unwrap_or_default())?;
            let planning = manager.engine.planning(found.casts[leaf]);
            let planned = Plan::template(Direction::ToDevice, planning, source, &to.side());
            planned.map_err(|error| self.blame(found, leaf, error))?;
        }
        Ok(())
    }

    fn map_leaves(
        &self,
        found: &Found,
        shape: &Shape,
        change: impl Fn(usize, &ArrayShape) -> Result<ArrayShape>,
    ) -> Result<Shape> {
        shape.try_map_arrays(|index, array| {
            let leaf = shape.leaf_range(index)?.start;
            change(leaf, array).map_err(|error| self.blame(found, leaf, error))
        })
    }

    fn blame(&self, found: &Found, leaf: usize, error: Error) -> Error {
        TensorName::of(&self.checkpoint.tensors()[found.sources[leaf].0]).blame(error)
    }
}

impl Target<'_> {
    fn view(&mut self) -> BufferViewMut<'_> {
        match self {
            Self::New(buffer) => buffer.into(),
            Self::Given(view) => view.into(),
        }
    }
}

impl fmt::Debug for Load<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (checkpoint, buffers) = (&self.checkpoint, self.entries.len());
        f.debug_struct("Load").field("checkpoint", checkpoint).field("buffers", &buffers).finish()
    }
}
