//! The `transfer` group: the rows that XLA's transfer manager is timed on.

use std::hint::black_box;

use anyhow::{Result, ensure};
use bufferry::{LiteralMut, PrimitiveType, Shape, ShapedBuffer, TransferManager};
use bufferry_benches::HostTree;
use bufferry_benches::shapes::{vector, vectors};

use crate::Options;
use crate::race::Race;
use crate::raw::{Memory, RawTree};

struct Targets<'a> {
    buffer: ShapedBuffer,
    back: LiteralMut<'a>,
    copy: HostTree,
    raw: Option<RawTree>,
}

pub fn run(options: &Options) -> Result<()> {
    let manager = TransferManager::new(options.open_device()?);
    for (name, shape) in [
        ("4B", Shape::scalar(PrimitiveType::F32)),
        ("1MiB", vector(1 << 20)?),
        ("64MiB", vector(64 << 20)?),
        ("256MiB", vector(256 << 20)?),
        ("1000x256B", vectors(1000, 256)?),
        ("1000x4KiB", vectors(1000, 4 << 10)?),
    ] {
        race(&format!("transfer {name}"), &manager, &shape, options)?;
    }
    Ok(())
}

/// Times each way, into memory that exists and into new memory, beside memcpy and the raw driver.
pub fn race(case: &str, manager: &TransferManager, shape: &Shape, options: &Options) -> Result<()> {
    if !options.wants(case) {
        return Ok(());
    }
    let shape = &options.shrink_shape(shape)?;
    let (host, mut back) = (HostTree::random(shape, 0), HostTree::random(shape, 1));
    let source = host.literal()?;
    let is_cuda = manager.device().info().platform == "cuda";
    let mut targets = Targets {
        buffer: manager.allocate(shape)?,
        back: back.literal_mut()?,
        copy: HostTree::random(shape, 2),
        raw: is_cuda.then(|| RawTree::new(shape)).transpose()?,
    };

    let mut race = Race::<Targets>::new(case, host.bytes());
    race.add("memcpy", |to| {
        to.copy.leaves.iter_mut().zip(&host.leaves).for_each(|(to, from)| to.copy_from_slice(from));
        Ok(())
    });
    race.add("to_device", |to| Ok(manager.to_device_into(&source, &mut to.buffer)?.wait()?));
    race.add("from_device", |to| Ok(manager.from_device_into(&to.buffer, &mut to.back)?));
    race.add("alloc_to_device", |_| Ok(manager.to_device(&source)?.definition_event().wait()?));
    race.add("from_device_new_literal", |to| {
        black_box(manager.from_device(&to.buffer)?);
        Ok(())
    });
    for (name, memory) in [("pinned", Memory::Pinned), ("pageable", Memory::Pageable)] {
        if is_cuda {
            race.add(format!("raw_{name}_to_device"), move |to| {
                to.raw.iter().try_for_each(|raw| raw.upload(memory))
            });
            race.add(format!("raw_{name}_from_device"), move |to| {
                to.raw.iter_mut().try_for_each(|raw| raw.download(memory))
            });
        }
    }
    race.run(&mut targets, options)?;

    ensure!(targets.back.as_literal() == source, "{case}: existing memory got other bytes");
    let fresh = manager.from_device(&manager.to_device(&source)?)?;
    ensure!(fresh == source, "{case}: new memory got other bytes");
    Ok(())
}
