//! The `overhead` group: the library's own cost on the CUDA path, on a driver whose bus is free.
//!
//! That driver moves no bytes, so nothing that comes back can be checked.

use std::hint::black_box;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bufferry::{Device, Literal, LiteralMut, Platform, Priority, TransferManager};
use serde_json::json;

use crate::Options;
use crate::report::{Timing, readable};

const MIB: usize = 1 << 20;
const YARDSTICK_BYTES: usize = 64 << 10;
const WARM_UP_ROUNDS: usize = 2;
const ROUNDS: usize = 21;
const REFUSAL: &str = "the overhead group runs only on a free bus; try `cargo xtask overhead`";

pub fn run(options: &Options) -> Result<()> {
    let cuda = TransferManager::new(Device::open(Platform::Cuda, 0).context(REFUSAL)?);
    let name = &cuda.device().info().name;
    ensure!(name.contains("free bus"), "the device is \"{name}\", and {REFUSAL}");
    let host = TransferManager::new(Device::open(Platform::Host, 0)?);
    let what = "the library's cost on the CPU: these are not a GPU's figures";
    options.report_facts("overhead", [("on a driver that moves nothing".into(), what.into())])?;

    let (mut table, data) = (Table { options, short: 0 }, vec![7; options.shrink(256 * MIB)]);
    table.heading("as a multiple of a memcpy of 64 KiB")?;
    small(&mut table, &cuda, &data)?;
    table.heading("as a multiple of the host backend")?;
    large(&mut table, [&cuda, &host], &data)?;
    let short = if options.quick { "not judged".into() } else { table.short.to_string() };
    options.report_facts("overhead: goals", [("rows short".into(), short)])
}

fn small(table: &mut Table, cuda: &TransferManager, data: &[u8]) -> Result<()> {
    let (word, mut copy, mut result) = (vector(&data[..4])?, vec![0; YARDSTICK_BYTES], [0u8; 4]);
    let memcpy = &mut || {
        black_box(&mut copy).copy_from_slice(&data[..YARDSTICK_BYTES]);
        Ok(())
    };
    let (mut buffer, mut to) = (cuda.to_device(&word)?, LiteralMut::array(&mut result, [4])?);
    table.row("4 B up, waited for", 0.4, 2000, memcpy, &mut || {
        cuda.to_device_into(&word, &mut buffer)?.wait()
    })?;
    table.row("4 B up, allocating", 0.6, 2000, memcpy, &mut || cuda.to_device(&word).map(drop))?;
    table.row("4 B down", 0.4, 2000, memcpy, &mut || cuda.from_device_into(&buffer, &mut to))?;
    table.row("4 B down, async then wait", 0.8, 500, memcpy, &mut || {
        cuda.from_device_async(&buffer).wait().map(drop)
    })?;
    let stream = cuda.device().create_stream(Priority::Default)?;
    table.row("a launch bracket", 0.6, 2000, memcpy, &mut || {
        let mut launch = cuda.launch(&stream)?;
        launch.read(&buffer)?;
        launch.output(buffer.shape())?;
        // SAFETY: nothing reads the output.
        drop(unsafe { launch.commit() }?);
        Ok(())
    })
}

/// The same transfer on the host backend is one pass over the bytes.
fn large(table: &mut Table, [cuda, host]: [&TransferManager; 2], data: &[u8]) -> Result<()> {
    let up = |table: &mut Table, name: &str, bar, repeats, from: &Literal| -> Result<_> {
        let (mut ours, mut theirs) = (cuda.to_device(from)?, host.to_device(from)?);
        let on_host = &mut || host.to_device_into(from, &mut theirs)?.wait();
        table.row(name, bar, repeats, on_host, &mut || {
            cuda.to_device_into(from, &mut ours)?.wait()
        })?;
        Ok((ours, theirs))
    };
    let leaves = data.chunks(256).take(1000).map(vector).collect::<Result<Vec<_>>>()?;
    up(table, "1,000 x 256 B up", 1.5, 100, &Literal::tuple(leaves)?)?;

    let (mut back, mut other) = (vec![1u8; data.len()], vec![1u8; data.len()]);
    for (mebi, repeats) in [(1, 50), (4, 10), (16, 3), (256, 1)] {
        let len = table.options.shrink(mebi * MIB);
        let from = vector(&data[..len])?;
        let (ours, theirs) = up(table, &format!("{mebi} MiB up"), 1.2, repeats, &from)?;
        let mut back = LiteralMut::array(&mut back[..len], [len])?;
        let mut other = LiteralMut::array(&mut other[..len], [len])?;
        let on_host = &mut || host.from_device_into(&theirs, &mut other);
        table.row(&format!("{mebi} MiB down"), 1.2, repeats, on_host, &mut || {
            cuda.from_device_into(&ours, &mut back)
        })?;
    }
    Ok(())
}

fn vector(data: &[u8]) -> Result<Literal<'_>> {
    Ok(Literal::array(data, [data.len()])?)
}

type Work<'a> = &'a mut dyn FnMut() -> bufferry::Result<()>;

struct Table<'a> {
    options: &'a Options,
    /// The rows so far that are over their bars.
    short: usize,
}

impl Table<'_> {
    fn heading(&self, text: &str) -> Result<()> {
        self.options.heading(text, &format!("{:>12}{:>9}{:>7}", "median", "ratio", "bar"))
    }

    /// Lets `work` and its yardstick take turns, and holds the median of their ratios to `bar`.
    fn row(
        &mut self,
        name: &str,
        bar: f64,
        repeats: usize,
        yardstick: Work,
        work: Work,
    ) -> Result<()> {
        let (options, case) = (self.options, format!("overhead {name}"));
        if !options.wants(&case) {
            return Ok(());
        }
        let repeats = options.shrink(repeats);
        let time = |work: Work| -> Result<f64> {
            let start = Instant::now();
            (0..repeats).try_for_each(|_| work())?;
            Ok(start.elapsed().as_secs_f64() / repeats as f64)
        };
        let (mut times, mut ratios) = (Vec::new(), Vec::new());
        for round in 0..WARM_UP_ROUNDS + options.shrink(ROUNDS) {
            let (ours, theirs) = (time(work)?, time(yardstick)?);
            if round >= WARM_UP_ROUNDS {
                times.push(ours);
                ratios.push(ours / theirs);
            }
        }
        let [median, ratio] = [times, ratios].map(|samples| Timing::new(name, samples).median());
        self.short += usize::from(ratio > bar);
        let verdict = options.verdict(ratio <= bar);
        let row = json!({
            "case": case, "variant": "free_bus", "quick": options.quick,
            "median_s": median, "ratio": ratio, "bar": bar, "verdict": verdict,
        });
        options
            .row(&row, &format!("{name:42}{:>12}{ratio:9.2}{bar:7.2}  {verdict}", readable(median)))
    }
}
