//! Checkpoints against the file system: calls that fail, files that change, processes that die, and memory.

#![cfg(target_os = "linux")]

mod bounds;
mod reads;
mod replacing;
#[expect(dead_code, reason = "the fault tests use the rest")]
#[path = "../faults/rig.rs"]
mod rig;
mod sweep;
mod system;

use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use bufferry::testing::TestBackend;
use bufferry::{
    Backend, Checkpoint, Device, DeviceOptions, HostBackend, Literal, Result, Save, Selection,
    ShapedBuffer, TransferManager, TransferOptions,
};

use self::rig::{bytes_of, pattern, row};

const NAMES: [&str; 4] = ["a", "b", "c", "d"];

/// On the host, and on a device that takes staging.
fn managers(options: TransferOptions) -> [TransferManager; 2] {
    let backends: [Arc<dyn Backend>; 2] =
        [Arc::new(HostBackend::new(0)), Arc::new(TestBackend::discrete_host(0))];
    backends.map(|it| {
        TransferManager::with_options(Device::new(it, DeviceOptions::default()), options.clone())
            .unwrap()
    })
}

/// The bytes of four tensors: two short ones, and two of 3 KiB.
fn model(seed: u64) -> Vec<u8> {
    pattern(6400, seed)
}

fn tree(model: &[u8]) -> Literal<'_> {
    Literal::tuple([0..100, 100..256, 256..3328, 3328..6400].map(|leaf| row(&model[leaf]))).unwrap()
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Format {
    File,
    Shards,
    StoredLiteral,
}

impl Format {
    const ALL: [Self; 3] = [Self::File, Self::Shards, Self::StoredLiteral];

    fn save<'a>(
        self,
        manager: &TransferManager,
        folder: &Path,
        buffer: &'a ShapedBuffer,
    ) -> Save<'a> {
        let mut save = match self {
            Self::File => Save::safetensors(folder.join("model.safetensors")),
            Self::Shards => Save::shards(folder, 3100),
            Self::StoredLiteral => {
                return Save::stored_literal(folder.join("model.literal"), manager, buffer);
            }
        };
        save.add(manager, buffer, NAMES).unwrap();
        save
    }

    fn write(self, manager: &TransferManager, folder: &Path, model: &[u8]) -> Result<()> {
        self.save(manager, folder, &manager.to_device(tree(model))?).start()?.durable.wait()
    }

    fn open(self, folder: &Path) -> Result<Checkpoint> {
        let path =
            if self == Self::StoredLiteral { folder.join("model.literal") } else { folder.into() };
        Ok(Checkpoint::open(path)?)
    }

    fn read(self, manager: &TransferManager, folder: &Path) -> Result<Vec<u8>> {
        Ok(bytes_of(&manager.from_device(&manager.load(&self.open(folder)?, Selection::all())?)?))
    }
}

/// The running test again, in a process of its own.
fn child() -> Command {
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args([
        std::thread::current().name().unwrap(),
        "--exact",
        "--include-ignored",
        "--nocapture",
    ]);
    child
}
