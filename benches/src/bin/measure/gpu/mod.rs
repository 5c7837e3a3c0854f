//! The `gpu` group: the goals for a GPU, each beside the raw driver.
//!
//! Uploads allocate their buffers, as the Python peers' do.

mod fairness;
mod pinning;

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bufferry::{LiteralMut, OwnedLiteral, Shape, ShapedBuffer, TransferManager};
use bufferry_benches::HostTree;
use bufferry_benches::shapes::{distilgpt2, vector, vectors};

use crate::Options;
use crate::goal::Goal::{self, Speed, Within};
use crate::race::Race;
use crate::raw::Memory::{Pageable, Pinned};
use crate::raw::RawTree;

struct Bench<'a> {
    manager: TransferManager,
    options: &'a Options,
}

pub fn run(options: &Options) -> Result<()> {
    let manager = TransferManager::new(options.open_device()?);
    ensure!(
        manager.device().info().platform == "cuda",
        "the gpu group needs CUDA; try --backend cuda"
    );
    let (bench, large) = (Bench { manager, options }, "f32[8192,8192]".parse()?);
    let transposed = "f32[8192,8192]{0,1}".parse()?;

    bench.pinned("gpu 256MiB pinned", &large)?;
    let goals = [Speed("raw_pageable", 3.0), Speed("raw_pinned", 0.9)];
    bench.pageable("gpu 256MiB pageable", &large, &large, &goals)?;
    let medium = vector(4 << 20)?;
    bench.pageable("gpu 4MiB pageable", &medium, &medium, &[Speed("raw_pinned", 0.6)])?;
    bench.pageable("gpu 256MiB transposed", &large, &transposed, &[Speed("raw_pinned", 0.6)])?;
    let (small, model) = (vectors(1000, 256)?, distilgpt2()?);
    bench.pageable(
        "gpu 1000x256B",
        &small,
        &small,
        &[Speed("raw_pageable", 50.0), Speed("raw_pinned", 50.0)],
    )?;
    bench.there_and_back("gpu 4B there and back", &vector(4)?)?;
    bench.pageable("gpu distilgpt2", &model, &model, &[])?;
    fairness::run(options)?;
    pinning::run(options)
}

struct PageableTargets<'a> {
    raw: RawTree,
    buffer: ShapedBuffer,
    back: LiteralMut<'a>,
}

struct PinnedTargets {
    raw: [RawTree; 2],
    /// The transfer has it while a download runs.
    back: Option<OwnedLiteral>,
}

impl Bench<'_> {
    fn pinned(&self, case: &str, shape: &Shape) -> Result<()> {
        let Self { manager, options } = self;
        if !options.wants(case) {
            return Ok(());
        }
        let shape = &options.shrink_shape(shape)?;
        let host = HostTree::random(shape, 0);
        let source = Arc::new(host.pinned(manager)?);
        let upload = || manager.to_device(Arc::clone(&source));
        let buffer = upload()?;
        let download = |to: &mut PinnedTargets| {
            let literal = to.back.take().context("an earlier download failed")?;
            to.back = Some(manager.from_device_into_owned(&buffer, literal).wait()?);
            Ok(())
        };
        let raw = [RawTree::new(shape)?, RawTree::new(shape)?];
        let targets = &mut PinnedTargets { raw, back: Some(manager.pinned_literal(shape)?) };

        let mut race = Race::<PinnedTargets>::new(format!("{case} up"), host.bytes());
        race.add("raw_pinned", |to| to.raw[0].upload(Pinned));
        race.add("bufferry", |_| Ok(upload()?.definition_event().wait()?));
        race.judge(targets, &[Speed("raw_pinned", 0.97)], options)?;

        let mut race = Race::<PinnedTargets>::new(format!("{case} down"), host.bytes());
        race.add("raw_pinned", |to| to.raw[0].download(Pinned));
        race.add("bufferry", download);
        race.judge(targets, &[Speed("raw_pinned", 0.97)], options)?;

        let mut race =
            Race::<PinnedTargets>::new(format!("{case} both ways at once"), 2 * host.bytes());
        race.add("raw_pinned", |to| {
            let [up, down] = &mut to.raw;
            up.upload_while(Pinned, || down.download(Pinned))
        });
        race.add("bufferry", |to| {
            let uploaded = upload()?;
            download(to)?;
            Ok(uploaded.definition_event().wait()?)
        });
        race.judge(targets, &[Speed("raw_pinned", 0.9)], options)?;
        ensure!(targets.back.as_ref() == Some(&*source), "{case}: the bytes came back changed");
        Ok(())
    }

    fn pageable(&self, case: &str, host: &Shape, device: &Shape, goals: &[Goal]) -> Result<()> {
        let Self { manager, options } = self;
        if !options.wants(case) {
            return Ok(());
        }
        let (shape, device) = (&options.shrink_shape(host)?, &options.shrink_shape(device)?);
        let (host, mut back) = (HostTree::random(shape, 0), HostTree::random(shape, 1));
        let (source, raw) = (host.literal()?, RawTree::new(shape)?);
        let upload = || -> Result<_> {
            let mut buffer = manager.allocate(device)?;
            manager.to_device_into(&source, &mut buffer)?.wait()?;
            Ok(buffer)
        };
        let targets = &mut PageableTargets { raw, buffer: upload()?, back: back.literal_mut()? };

        let mut race = Race::<PageableTargets>::new(format!("{case} up"), host.bytes());
        race.add("raw_pinned", |to| to.raw.upload(Pinned));
        race.add("raw_pageable", |to| to.raw.upload(Pageable));
        race.add("bufferry", |_| upload().map(drop));
        race.judge(targets, goals, options)?;

        let mut race = Race::<PageableTargets>::new(format!("{case} down"), host.bytes());
        race.add("raw_pinned", |to| to.raw.download(Pinned));
        race.add("raw_pageable", |to| to.raw.download(Pageable));
        race.add("bufferry", |to| Ok(manager.from_device_into(&to.buffer, &mut to.back)?));
        race.judge(targets, goals, options)?;
        ensure!(targets.back.as_literal() == source, "{case}: the bytes came back changed");
        Ok(())
    }

    /// Both sides wait only once, for the download.
    fn there_and_back(&self, case: &str, shape: &Shape) -> Result<()> {
        let Self { manager, options } = self;
        if !options.wants(case) {
            return Ok(());
        }
        let (host, mut back) = (HostTree::random(shape, 0), HostTree::random(shape, 1));
        let (source, raw) = (host.literal()?, RawTree::new(shape)?);
        let targets = &mut PageableTargets {
            raw,
            buffer: manager.allocate(shape)?,
            back: back.literal_mut()?,
        };

        let mut race = Race::<PageableTargets>::new(case, 2 * host.bytes());
        race.add("raw_pinned", |to| to.raw.there_and_back(Pinned));
        race.add("raw_pageable", |to| to.raw.there_and_back(Pageable));
        race.add("bufferry", |to| {
            drop(manager.to_device_into(&source, &mut to.buffer)?);
            Ok(manager.from_device_into(&to.buffer, &mut to.back)?)
        });
        race.judge(targets, &[Within("raw_pinned", 2.0), Within("raw_pageable", 2.0)], options)?;
        ensure!(targets.back.as_literal() == source, "{case}: the bytes came back changed");
        Ok(())
    }
}
