//! The `gpu` group: the goals for a GPU, each beside the raw driver.
//!
//! Uploads allocate their buffers, as the Python peers' do. A goal that is missed is not an error.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bufferry::{LiteralMut, OwnedLiteral, Shape, ShapedBuffer, TransferManager};
use bufferry_benches::HostTree;
use bufferry_benches::shapes::{distilgpt2, vector, vectors};

use self::Goal::{Speed, Within};
use crate::Options;
use crate::race::Race;
use crate::raw::Memory::{Pageable, Pinned};
use crate::raw::RawTree;
use crate::report::Timing;

/// How the `bufferry` variant should compare with the one that is named.
#[derive(Clone, Copy)]
enum Goal {
    /// At least this many times as fast.
    Speed(&'static str, f64),
    /// At most this many microseconds slower.
    Within(&'static str, f64),
}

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
    let goals = [Speed("raw_pageable", 3.0), Speed("raw_pinned", 0.75)];
    bench.pageable("gpu 256MiB pageable", &large, &large, &goals)?;
    bench.pageable("gpu 256MiB transposed", &large, &transposed, &[Speed("raw_pinned", 0.6)])?;
    let (small, model) = (vectors(1000, 256)?, distilgpt2()?);
    bench.pageable(
        "gpu 1000x256B",
        &small,
        &small,
        &[Speed("raw_pageable", 20.0), Speed("raw_pinned", 20.0)],
    )?;
    bench.there_and_back("gpu 4B there and back", &vector(4)?)?;
    bench.pageable("gpu distilgpt2", &model, &model, &[])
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
        let (host, mut source) = (HostTree::random(shape, 0), manager.pinned_literal(shape)?);
        source
            .leaves_mut()
            .zip(&host.leaves)
            .for_each(|(to, from)| to.into_bytes().copy_from_slice(from));
        let source = Arc::new(source);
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
        self.judge(race, targets, &[Speed("raw_pinned", 0.97)])?;

        let mut race = Race::<PinnedTargets>::new(format!("{case} down"), host.bytes());
        race.add("raw_pinned", |to| to.raw[0].download(Pinned));
        race.add("bufferry", download);
        self.judge(race, targets, &[Speed("raw_pinned", 0.97)])?;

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
        self.judge(race, targets, &[Speed("raw_pinned", 0.9)])?;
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
        self.judge(race, targets, goals)?;

        let mut race = Race::<PageableTargets>::new(format!("{case} down"), host.bytes());
        race.add("raw_pinned", |to| to.raw.download(Pinned));
        race.add("raw_pageable", |to| to.raw.download(Pageable));
        race.add("bufferry", |to| Ok(manager.from_device_into(&to.buffer, &mut to.back)?));
        self.judge(race, targets, goals)?;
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
        self.judge(race, targets, &[Within("raw_pinned", 3.0), Within("raw_pageable", 3.0)])?;
        ensure!(targets.back.as_literal() == source, "{case}: the bytes came back changed");
        Ok(())
    }

    fn judge<S>(&self, race: Race<S>, targets: &mut S, goals: &[Goal]) -> Result<()> {
        let case = format!("{}: goals", race.case());
        let timings = race.run(targets, self.options)?;
        if goals.is_empty() {
            return Ok(());
        }
        let verdicts: Result<Vec<_>> =
            goals.iter().map(|goal| goal.judge(&timings, self.options)).collect();
        self.options.report_facts(&case, verdicts?)
    }
}

impl Goal {
    fn judge(self, timings: &[Timing], options: &Options) -> Result<(String, String)> {
        let median =
            |name| timings.iter().find(|row| row.variant == name).map(Timing::median).context(name);
        let verdict = |is_met| match is_met {
            _ if options.quick => "not judged",
            true => "met",
            false => "SHORT",
        };
        Ok(match self {
            Speed(other, least) => {
                let ratio = median(other)? / median("bufferry")?;
                (
                    format!("{least} times the speed of {other}"),
                    format!("{ratio:.2}, {}", verdict(ratio >= least)),
                )
            }
            Within(other, most) => {
                let extra = (median("bufferry")? - median(other)?) * 1e6;
                (
                    format!("within {most} µs of {other}"),
                    format!("{extra:+.2}, {}", verdict(extra <= most)),
                )
            }
        })
    }
}
