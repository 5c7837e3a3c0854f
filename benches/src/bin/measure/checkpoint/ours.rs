//! bufferry's loads and saves, each on a new device and manager.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bufferry::PrimitiveType::{self, F32};
use bufferry::{
    Checkpoint, Load, ReadMode, Save, Selection, ShapedBuffer, TransferManager, TransferOptions,
};

use super::model::{Checksums, Model};
use super::{Bench, first_time, plain};

const PATIENCE: Duration = Duration::from_secs(60);

impl Bench<'_> {
    /// Each call opens the model, loads it into new memory, and gives the seconds. The first also checks the bytes.
    pub fn loader(
        &self,
        model: &Model,
        mode: ReadMode,
        element: PrimitiveType,
    ) -> impl FnMut() -> Result<f64> {
        let mut is_first = first_time();
        move || {
            self.with_manager(|manager| {
                let start = Instant::now();
                let (checkpoint, buffer) = load(manager, &model.path, mode, element)?;
                let seconds = start.elapsed().as_secs_f64();
                if is_first() {
                    model.check(&checksums(manager, &checkpoint, &buffer)?, element)?;
                }
                Ok(seconds)
            })
        }
    }

    /// Each call saves the model from a buffer, and gives the seconds until it is on disk. The first also checks it.
    pub fn saver(&self, model: &Model) -> impl FnMut() -> Result<f64> {
        let (path, mut is_first) = (self.folder.path().join("saved.safetensors"), first_time());
        move || {
            self.with_manager(|manager| {
                let (_, buffer) = load(manager, &model.path, ReadMode::Buffered, F32)?;
                let start = Instant::now();
                let mut save = Save::safetensors(&path);
                save.add(manager, &buffer, model.names())?;
                save.start()?.durable.wait()?;
                let seconds = start.elapsed().as_secs_f64();
                if is_first() {
                    let (saved, buffer) = load(manager, &path, ReadMode::Buffered, F32)?;
                    model.check(&checksums(manager, &saved, &buffer)?, F32)?;
                }
                plain::remove(&path)?;
                Ok(seconds)
            })
        }
    }

    /// Its memory has been freed when this returns, so that the next variant does not pay for that.
    fn with_manager(&self, work: impl FnOnce(&TransferManager) -> Result<f64>) -> Result<f64> {
        let settings = TransferOptions::default().threads(self.threads);
        let manager = TransferManager::with_options(self.options.open_device()?, settings)?;
        let seconds = work(&manager)?;
        manager.shutdown(Instant::now() + PATIENCE)?;
        Ok(seconds)
    }
}

fn load(
    manager: &TransferManager,
    path: &Path,
    mode: ReadMode,
    element: PrimitiveType,
) -> Result<(Checkpoint, ShapedBuffer)> {
    let checkpoint = Checkpoint::open(path)?;
    let selection = if element == F32 { Selection::all() } else { Selection::all().cast(element) };
    let mut load = Load::new(&checkpoint);
    load.read_mode(mode).add(manager, selection)?;
    let (mut buffers, transfer) = load.start()?;
    transfer.wait()?;
    Ok((checkpoint, buffers.swap_remove(0)))
}

fn checksums(
    manager: &TransferManager,
    checkpoint: &Checkpoint,
    buffer: &ShapedBuffer,
) -> Result<Checksums> {
    let mut checksums = Checksums::new();
    for (position, tensor) in checkpoint.tensors().iter().enumerate() {
        let back = manager.from_device(buffer.view([position])?)?;
        let leaf = back.leaves().next().context("a tensor has no leaf")?;
        checksums.insert(tensor.name().into(), crc32fast::hash(leaf.bytes()));
    }
    Ok(checksums)
}
