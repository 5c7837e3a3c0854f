//! The `checkpoint` group: a safetensors file into new memory, and back to disk.

mod cache;
mod model;
mod ours;
mod peer;
mod plain;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bufferry::PrimitiveType::{BF16, F16, F32};
use bufferry::ReadMode;
use bufferry_benches::Bytes;
use tempfile::TempDir;

use self::cache::Cache;
use self::model::Model;
use self::peer::{Peer, Peers};
use crate::Options;
use crate::goal::Goal;
use crate::race::Race;
use crate::raw::{DeviceBytes, PinnedBytes, Stream};

const CACHED: &str = "checkpoint cached";
const COLD: &str = "checkpoint cold";
const CAST: &str = "checkpoint cast";
const SAVE: &str = "checkpoint save";
/// As in the default of `TransferOptions::threads`.
const MOST_THREADS: usize = 8;
/// The raw driver copies this much again and again, since pinning a whole model would take seconds.
const RAW_PIECE: usize = 256 << 20;

#[derive(clap::Args)]
#[command(next_help_heading = "For the checkpoint group")]
pub struct Settings {
    /// Write the files under this folder, whose disk is then the one timed. The default is the temporary folder.
    #[arg(long)]
    folder: Option<PathBuf>,
    /// The model's size. The default is 1000 on the host, 4000 on CUDA, and 4 with --quick.
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..))]
    megabytes: Option<u32>,
    /// Also time Python's loaders, through this program: benches/peers/loaders.py.
    #[arg(long, value_name = "FILE")]
    loaders: Option<PathBuf>,
}

struct Bench<'a> {
    options: &'a Options,
    folder: TempDir,
    /// For bufferry and for the plain reads alike.
    threads: usize,
    is_cuda: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let parent = options.checkpoint.folder.clone().unwrap_or_else(std::env::temp_dir);
    let folder = TempDir::with_prefix_in("bufferry-measure-", &parent)
        .with_context(|| format!("cannot write in {}", parent.display()))?;
    // While it is open, the devices of the samples need not set up a CUDA context.
    let device = options.open_device()?;
    let threads = std::thread::available_parallelism()?.get().min(MOST_THREADS);
    let bench = Bench { options, folder, threads, is_cuda: device.info().platform == "cuda" };
    let facts = [
        ("device", device.info().name.clone()),
        ("threads", threads.to_string()),
        ("folder", parent.display().to_string()),
    ];
    options
        .report_facts("checkpoint", facts.map(|(question, answer)| (question.into(), answer)))?;
    bench.large_model()?;
    bench.small_tensors()
}

impl Bench<'_> {
    fn wants(&self, case: &str) -> bool {
        self.options.wants(case) && (case == CACHED || !self.is_cuda)
    }

    fn large_model(&self) -> Result<()> {
        if ![CACHED, COLD, CAST, SAVE].iter().any(|case| self.wants(case)) {
            return Ok(());
        }
        let Settings { megabytes, loaders, .. } = &self.options.checkpoint;
        let usual = if self.is_cuda { 4000 } else { 1000 };
        let megabytes = megabytes.unwrap_or(if self.options.quick { 4 } else { usual });
        let path = self.folder.path().join("model.safetensors");
        let model = Model::decoder(path, megabytes as usize * 1_000_000)?;

        let mut peers = match loaders {
            Some(program) => Peers::start(program, &model, self.is_cuda)?,
            None => Peers::default(),
        };
        let size = format!("{} tensors, {} bytes", model.names().len(), model.data.len());
        let facts = [("model".into(), size)].into_iter().chain(peers.facts);
        self.options.report_facts("checkpoint: the model and its loaders", facts)?;
        self.loads(CACHED, Cache::Warm, &model, &mut peers.ready)?;
        self.loads(COLD, Cache::Cold, &model, &mut peers.ready)?;
        self.casts(&model)?;
        self.saves(&model)?;
        ensure!(peers.failed.is_empty(), "{} failed", peers.failed.join(" and "));
        Ok(())
    }

    /// Whether a case is wanted and can be run. Otherwise it says why not.
    fn can_run(&self, case: &str, cache: Cache, model: &Model) -> Result<bool> {
        if !self.wants(case) {
            return Ok(false);
        }
        // A file system that hides its cache would seem cold, so the pages must first be seen there.
        match Cache::Warm.prepare(&model.path).and_then(|()| cache.prepare(&model.path)) {
            Ok(()) => Ok(true),
            Err(why) => {
                let answer = format!("{why:#}; choose another --folder");
                self.options.report_facts(case, [("skipped".into(), answer)]).map(|()| false)
            }
        }
    }

    fn loads(&self, case: &str, cache: Cache, model: &Model, peers: &mut [Peer]) -> Result<()> {
        if !self.can_run(case, cache, model)? {
            return Ok(());
        }
        let (mut race, mut goals) = (Race::new(case, model.data.len()), Vec::new());
        let mut modes = vec![("bufferry", ReadMode::Auto)];
        if self.is_cuda {
            race.add("raw_pinned", raw_uploader(model.data.len())?);
            goals.push(Goal::Speed("raw_pinned", 0.8));
        } else {
            race.keep_every_round();
            race.add_self_timed(
                "plain_reads",
                self.prepared(cache, model, self.plain_reader(model)),
            );
            goals.push(Goal::Time("plain_reads", 1.15));
            modes.push(("bufferry_buffered", ReadMode::Buffered));
            modes.push(("bufferry_direct", ReadMode::Direct));
        }
        for (name, mode) in modes {
            race.add_self_timed(name, self.prepared(cache, model, self.loader(model, mode, F32)));
        }
        for peer in peers {
            goals.push(Goal::Time(peer.name, 1.0));
            race.add_self_timed(peer.name, self.prepared(cache, model, || peer.load()));
        }
        race.judge(&mut (), &goals, self.options)
    }

    fn casts(&self, model: &Model) -> Result<()> {
        if !self.can_run(CAST, Cache::Warm, model)? {
            return Ok(());
        }
        let mut race = Race::new(CAST, model.data.len());
        for (name, element) in [("no_cast", F32), ("to_f16", F16), ("to_bf16", BF16)] {
            let load = self.loader(model, ReadMode::Auto, element);
            race.add_self_timed(name, self.prepared(Cache::Warm, model, load));
        }
        race.keep_every_round();
        race.run(&mut (), self.options).map(drop)
    }

    fn saves(&self, model: &Model) -> Result<()> {
        if !self.can_run(SAVE, Cache::Warm, model)? {
            return Ok(());
        }
        let data = &plain::read(&model.path, model.data.clone(), self.threads)?;
        let mut race = Race::new(SAVE, data.len());
        // Most file systems let one thread at a time write a file, so either may be the faster.
        for (name, threads) in [("plain_writes", self.threads), ("plain_writes_1t", 1)] {
            let (path, mut is_first) = (self.folder.path().join(name), first_time());
            let write = move || {
                let start = Instant::now();
                plain::write(&path, data, threads)?;
                let seconds = start.elapsed().as_secs_f64();
                if is_first() {
                    model.check_data(&std::fs::read(&path)?)?;
                }
                plain::remove(&path).map(|()| seconds)
            };
            race.add_self_timed(name, self.prepared(Cache::Warm, model, write));
        }
        race.add_self_timed("bufferry", self.prepared(Cache::Warm, model, self.saver(model)));
        race.keep_every_round();
        race.run(&mut (), self.options).map(drop)
    }

    /// Ten turns of one file beside one of a file with ten times the tensors. They take as long if time is linear.
    fn small_tensors(&self) -> Result<()> {
        let few = self.options.shrink(2000);
        for (case, is_save) in [("checkpoint linear load", false), ("checkpoint linear save", true)]
        {
            if !self.wants(case) {
                continue;
            }
            let write = |count| {
                Model::of_small_tensors(self.folder.path().join(format!("{case} {count}")), count)
            };
            let models = [(write(few)?, 10), (write(10 * few)?, 1)];
            let mut race = Race::new(case, models[1].0.data.len());
            for (model, times) in &models {
                let mut once: Box<dyn FnMut() -> _> = match is_save {
                    true => Box::new(self.saver(model)),
                    false => Box::new(self.loader(model, ReadMode::Auto, F32)),
                };
                let name = format!("{times}x{}_tensors", model.names().len());
                race.add_self_timed(name, move |_| (0..*times).map(|_| once()).sum());
            }
            let timings = race.run(&mut (), self.options)?;
            let question = format!("time per tensor, {} over {few}", 10 * few);
            let ratio = format!("{:.2}", timings[1].median() / timings[0].median());
            self.options.report_facts(&format!("{case}: growth"), [(question, ratio)])?;
        }
        Ok(())
    }

    /// A variant whose every run finds the model's file, and the free memory, in the same state.
    fn prepared(
        &self,
        cache: Cache,
        model: &Model,
        mut work: impl FnMut() -> Result<f64>,
    ) -> impl FnMut(&mut ()) -> Result<f64> {
        move |_| {
            cache.prepare(&model.path)?;
            if !self.is_cuda {
                // Enough for the tensors, and for the page cache that a cold load or a save fills.
                plain::recycle_memory(2 * model.data.len())?;
            }
            work()
        }
    }

    fn plain_reader(&self, model: &Model) -> impl FnMut() -> Result<f64> {
        let mut is_first = first_time();
        move || {
            let start = Instant::now();
            let data = plain::read(&model.path, model.data.clone(), self.threads)?;
            let seconds = start.elapsed().as_secs_f64();
            if is_first() {
                model.check_data(&data)?;
            }
            Ok(seconds)
        }
    }
}

/// Each call uploads this many pinned bytes, into memory that exists.
fn raw_uploader(bytes: usize) -> Result<impl FnMut(&mut ()) -> Result<()>> {
    let (stream, piece) = (Stream::new()?, bytes.min(RAW_PIECE));
    let host = PinnedBytes::copy_of(&stream, &Bytes::random(piece, 0))?;
    let device = DeviceBytes::new(&stream, piece)?;
    Ok(move |_: &mut ()| {
        let mut lens = (0..bytes).step_by(piece).map(|done| piece.min(bytes - done));
        lens.try_for_each(|len| stream.upload(&host[..len], &device))
    })
}

/// True at its first call only. A variant's first run is a warm-up, so it is the one to check.
fn first_time() -> impl FnMut() -> bool {
    let mut is_first = true;
    move || std::mem::take(&mut is_first)
}
