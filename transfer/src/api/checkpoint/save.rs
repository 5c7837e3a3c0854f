//! From buffers to a checkpoint's files.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::time::Instant;

use bufferry_literal::checkpoint::Writer;
use bufferry_shape::{Pick, Picks, Shape};

use crate::api::group::sharding::join;
use crate::api::{DeviceGroup, TransferManager};
use crate::buffer::BufferView;
use crate::engine::{Controls, FileTransfer, Sources};
use crate::order::{DefinitionEvent, Dependencies, Transfer};
use crate::plan::{Direction, check_transferable};
use crate::{Error, Progress, Result};

/// Buffers, on any number of devices, that are to be one checkpoint.
///
/// The path keeps its earlier checkpoint until the new one is whole and on disk, also if the process is killed.
///
/// ```
/// use bufferry::{Checkpoint, Device, Literal, Save, TransferManager};
///
/// let manager = TransferManager::new(Device::open_default()?);
/// let layer = Literal::tuple([Literal::array(&[1.0f32, 2.0], [1, 2])?, Literal::scalar(&0.5f32)])?;
/// let layer = manager.to_device(&layer)?;
///
/// # let folder = tempfile::tempdir().unwrap();
/// let mut save = Save::shards(folder.path(), 5_000_000_000);
/// save.add(&manager, &layer, ["weight", "bias"])?.metadata("format", "pt");
/// let saving = save.start()?;
///
/// saving.released.wait()?; // The buffer has been read.
/// saving.durable.wait()?; // The files are on disk.
/// assert_eq!(Checkpoint::open(folder.path())?.tensors().len(), 2);
/// # Ok::<(), bufferry::Error>(())
/// ```
#[must_use = "nothing is written until it is started"]
pub struct Save<'a> {
    path: PathBuf,
    format: Format,
    /// Those of safetensors.
    tensors: Vec<(String, Shape)>,
    metadata: BTreeMap<String, String>,
    entries: Vec<(TransferManager, Sources, BufferView<'a>)>,
    controls: Controls,
}

enum Format {
    Safetensors { shard_bytes: Option<u64> },
    StoredLiteral(Shape),
}

/// A save that has started. It goes on if this is dropped.
#[derive(Debug)]
#[must_use = "a failure comes only through it"]
#[non_exhaustive]
pub struct Saving {
    /// Says when the buffers have been read, and so may be written again. Transfers and launches wait for that by
    /// themselves.
    pub released: DefinitionEvent,
    /// Says when the new checkpoint is in place and on disk. Until it is in place, cancelling leaves the earlier one.
    pub durable: Transfer,
}

impl<'a> Save<'a> {
    fn new(path: PathBuf, format: Format) -> Self {
        let (tensors, metadata, entries, controls) = Default::default();
        Self { path, format, tensors, metadata, entries, controls }
    }

    /// One safetensors file.
    pub fn safetensors(path: impl Into<PathBuf>) -> Self {
        Self::new(path.into(), Format::Safetensors { shard_bytes: None })
    }

    /// A folder of safetensors files and their index. Each has at most `shard_bytes` of tensors, or one that is longer.
    pub fn shards(folder: impl Into<PathBuf>, shard_bytes: u64) -> Self {
        Self::new(folder.into(), Format::Safetensors { shard_bytes: Some(shard_bytes) })
    }

    /// A stored literal of one tree, which may be of any shape that a literal has. Nothing can be added to it.
    pub fn stored_literal(
        path: impl Into<PathBuf>,
        manager: &TransferManager,
        from: impl Into<BufferView<'a>>,
    ) -> Self {
        let from = from.into();
        let mut save = Self::new(path.into(), Format::StoredLiteral(from.shape().to_host_shape()));
        let sources = (0..from.leaves().len()).map(|leaf| (leaf, None)).collect();
        save.entries.push((manager.clone(), sources, from));
        save
    }

    /// Adds each leaf of a buffer, or part of one, under a name.
    pub fn add(
        &mut self,
        manager: &TransferManager,
        from: impl Into<BufferView<'a>>,
        names: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<&mut Self> {
        let (from, names) = (from.into(), Vec::from_iter(names.into_iter().map(Into::into)));
        let (leaves, first) = (from.shape().leaves(), self.tensors.len());
        if names.len() != leaves.len() {
            return Err(Error::InvalidUse(format!(
                "a save needs a name for each of the buffer's {} leaves, but was given {}",
                leaves.len(),
                names.len()
            )));
        }
        self.tensors.extend(names.into_iter().zip(leaves.iter().cloned()));
        let sources = (first..self.tensors.len()).map(|position| (position, None)).collect();
        self.entries.push((manager.clone(), sources, from));
        Ok(self)
    }

    /// Adds one tensor that is [split](crate::Sharding::Split) along `axis` among a group's devices.
    pub fn add_split(
        &mut self,
        group: &DeviceGroup,
        from: impl IntoIterator<Item = impl Into<BufferView<'a>>>,
        axis: usize,
        name: impl Into<String>,
    ) -> Result<&mut Self> {
        let from = Vec::from_iter(from.into_iter().map(Into::into));
        let (whole, _) = join(&group.shapes_of(&from)?, axis)?;
        let mut start = 0;
        for (manager, from) in group.managers().iter().zip(from) {
            let len = from.shape().as_array().map_or(0, |array| array.dimensions()[axis]);
            let mut picks: Picks = whole.dimensions().iter().copied().map(Pick::all).collect();
            (picks[axis], start) = (Pick::steps(start, len, 1), start + len);
            self.entries.push((manager.clone(), vec![(self.tensors.len(), Some(picks))], from));
        }
        self.tensors.push((name.into(), whole.into()));
        Ok(self)
    }

    /// Sets an entry of each safetensors file's `__metadata__`.
    pub fn metadata(&mut self, key: impl Into<String>, value: impl Into<String>) -> &mut Self {
        self.metadata.insert(key.into(), value.into());
        self
    }

    /// As [`Load::on_progress`](crate::Load::on_progress), for the bytes that have been written.
    pub fn on_progress(&mut self, callback: impl FnMut(Progress) + Send + 'static) -> &mut Self {
        self.controls.progress = Some(Box::new(callback));
        self
    }

    /// Has the save cancelled if it is not in place by then. It then gives [`Error::TimedOut`].
    pub fn deadline(&mut self, deadline: Instant) -> &mut Self {
        self.controls.deadline = Some(deadline);
        self
    }

    /// Creates the new files and starts to fill them, on the first manager's threads. It waits for no buffer.
    pub fn start(self) -> Result<Saving> {
        let Some((first, ..)) = self.entries.first() else {
            return Err(Error::InvalidUse("nothing has been added to the save".into()));
        };
        for (manager, _, from) in &self.entries {
            manager.engine.check_for(from)?;
            check_transferable(&from.side())?;
            from.add_read_dependencies(&mut Dependencies::default())?;
        }
        let (writer, tensors) = match &self.format {
            Format::Safetensors { shard_bytes } => {
                let named =
                    Vec::from_iter(self.tensors.iter().map(|(name, shape)| (&**name, shape)));
                Writer::safetensors(&self.path, *shard_bytes, &named, &self.metadata)?
            }
            Format::StoredLiteral(_) if self.entries.len() > 1 || !self.metadata.is_empty() => {
                return Err(Error::InvalidUse(
                    "a stored literal is one tree, with no names or metadata".into(),
                ));
            }
            Format::StoredLiteral(shape) => Writer::stored_literal(&self.path, shape)?,
        };
        let mut transfer = FileTransfer::new(&first.engine, Direction::FromDevice);
        for (manager, sources, from) in self.entries {
            transfer.read(&manager.engine, (&tensors, sources), &from)?;
        }
        let (released, durable) = transfer.save(writer, tensors.len(), self.controls);
        Ok(Saving { released, durable })
    }
}

impl fmt::Debug for Save<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Save")
            .field("path", &self.path)
            .field("buffers", &self.entries.len())
            .finish()
    }
}
