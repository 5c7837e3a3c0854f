//! Loads a checkpoint onto one device or several, compares every byte with the files, and may save it again.

mod built_in;
#[path = "../common/mod.rs"]
mod common;
mod verify;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use bufferry::{
    Checkpoint, Device, DeviceGroup, DeviceOptions, Load, Platform, PrimitiveType, Progress,
    Region, Save, Selection, ShapedBuffer, StoredTensor,
};
use clap::Parser;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use self::common::{Result, exit, say};

/// Loads a checkpoint onto one device or several, compares every byte with the files, and may save it again.
#[derive(Parser)]
struct Arguments {
    /// A .safetensors file, an index of shards, a folder that holds either, or a stored literal.
    /// Without one, a built-in model shaped like a small transformer.
    path: Option<PathBuf>,
    /// Casts floating-point tensors to f32, f16, bf16, f8e4m3fn or f8e5m2.
    #[arg(long, value_name = "TYPE", value_parser = element_type)]
    cast: Option<PrimitiveType>,
    /// Gives each of so many devices its rows of every matrix, and a copy of the other tensors.
    /// If the machine has fewer, they share its hardware.
    #[arg(long, value_name = "COUNT", default_value = "1", value_parser = clap::value_parser!(u16).range(1..=256))]
    devices: u16,
    /// Saves what was loaded: as one file if this ends in .safetensors, and otherwise as a folder of shards.
    #[arg(long, value_name = "OUT")]
    save: Option<PathBuf>,
    /// The most bytes of tensors in one shard.
    #[arg(long, value_name = "BYTES", default_value_t = 5_000_000_000, requires = "save")]
    shard_bytes: u64,
}

fn element_type(text: &str) -> std::result::Result<PrimitiveType, &'static str> {
    let known = PrimitiveType::from_name(&text.to_lowercase());
    known
        .filter(|it| bufferry::relayout::is_castable(*it))
        .ok_or("casts are to f32, f16, bf16, f8e4m3fn or f8e5m2")
}

fn main() -> ExitCode {
    exit(run(Arguments::parse()))
}

fn run(arguments: Arguments) -> Result<()> {
    let backends = Platform::detect()?.usable_backends(arguments.devices.into())?;
    let devices = backends.iter().cycle().take(arguments.devices.into());
    let group =
        DeviceGroup::new(devices.map(|it| Device::new(it.clone(), DeviceOptions::default())))?;
    let (checkpoint, _folder) = match &arguments.path {
        Some(path) => (Checkpoint::open(path)?, None),
        None => {
            built_in::checkpoint(&group.managers()[0]).map(|(it, folder)| (it, Some(folder)))?
        }
    };
    let leaves = checkpoint.tensors().len();
    let bytes: u64 = checkpoint.tensors().iter().map(|it| it.bytes().end - it.bytes().start).sum();
    for manager in group.managers() {
        say(format_args!("device    {} ({})", manager.device(), manager.device().info().name))?;
    }
    say(format_args!("tree      {leaves} leaves, {bytes} bytes"))?;

    let buffers = load(&group, &checkpoint, arguments.cast)?;
    let bar = progress_bar("comparing", bytes)?;
    for (position, tensor) in checkpoint.tensors().iter().enumerate() {
        for (device, (manager, buffer)) in group.managers().iter().zip(&buffers).enumerate() {
            let rows = rows_of(tensor, device, buffers.len());
            verify::compare(manager, &buffer.view([position])?, tensor, rows)?;
        }
        bar.inc(tensor.bytes().end - tensor.bytes().start);
    }
    drop(bar);
    if let Some(out) = &arguments.save {
        save(&group, &checkpoint, &buffers, out, arguments.shard_bytes)?;
    }

    let stats = group.managers().iter().map(|manager| manager.stats());
    let staging = Vec::from_iter(stats.flat_map(|it| [it.upload_staging, it.download_staging]));
    say(format_args!(
        "staging   {} of at most {} pinned bytes",
        staging.iter().map(|it| it.peak_pinned).sum::<usize>(),
        staging.iter().map(|it| it.limit).sum::<usize>()
    ))?;
    Ok(say(format_args!("verified {leaves} leaves, {bytes} bytes"))?)
}

/// The rows of a tensor that one of `count` devices gets, or `None` if each gets all of it.
fn rows_of(tensor: &StoredTensor, device: usize, count: usize) -> Option<Range<usize>> {
    let array = tensor.shape().as_array()?;
    let is_matrix = array.rank() >= 2 && array.is_static() && array.layout().is_row_major();
    // Rows of packed elements need not end on a byte.
    let splits = count > 1 && is_matrix && array.element_type().bit_width() >= 8;
    let start = |device: usize| {
        array.dimensions()[0] / count * device + device.min(array.dimensions()[0] % count)
    };
    splits.then(|| start(device)..start(device + 1))
}

/// A flat tuple on each device.
fn load(
    group: &DeviceGroup,
    checkpoint: &Checkpoint,
    cast: Option<PrimitiveType>,
) -> Result<Vec<ShapedBuffer>> {
    let (started, mut load) = (Instant::now(), Load::new(checkpoint));
    for (device, manager) in group.managers().iter().enumerate() {
        let shares = checkpoint.tensors().iter().map(|tensor| {
            let whole = Selection::tensor(tensor.name());
            let rows = rows_of(tensor, device, group.managers().len());
            rows.into_iter().fold(whole, |whole, rows| whole.region(&Region::slice(0, rows)))
        });
        load.add(manager, cast.into_iter().fold(Selection::tuple(shares), Selection::cast))?;
    }
    let bar = progress_bar("loading", 0)?;
    load.on_progress(show_on(&bar));
    let (buffers, transfer) = load.start()?;
    transfer.wait()?;
    report("load", &bar, started)?;
    Ok(buffers)
}

fn save(
    group: &DeviceGroup,
    checkpoint: &Checkpoint,
    buffers: &[ShapedBuffer],
    out: &Path,
    shard_bytes: u64,
) -> Result<()> {
    let is_file = out.as_os_str().as_encoded_bytes().ends_with(b".safetensors");
    let mut save = if is_file { Save::safetensors(out) } else { Save::shards(out, shard_bytes) };
    // With no tensors, this still says which device the save is on.
    if checkpoint.tensors().is_empty() {
        save.add(&group.managers()[0], &buffers[0], [""; 0])?;
    }
    for (position, tensor) in checkpoint.tensors().iter().enumerate() {
        let views = buffers.iter().map(|buffer| buffer.view([position]));
        let mut views = views.collect::<bufferry::Result<Vec<_>>>()?;
        match rows_of(tensor, 0, buffers.len()) {
            Some(_) => save.add_split(group, views, 0, tensor.name())?,
            None => save.add(&group.managers()[0], views.swap_remove(0), [tensor.name()])?,
        };
    }
    checkpoint.metadata().iter().for_each(|(key, value)| _ = save.metadata(key, value));
    let (started, bar) = (Instant::now(), progress_bar("saving", 0)?);
    save.on_progress(show_on(&bar));
    save.start()?.durable.wait()?;
    report("save", &bar, started)
}

/// It draws only on a terminal.
fn progress_bar(phase: &'static str, bytes: u64) -> Result<ProgressBar> {
    let style =
        ProgressStyle::with_template("{msg:9} {wide_bar} {decimal_bytes}/{decimal_total_bytes}")?;
    Ok(ProgressBar::new(bytes)
        .with_style(style)
        .with_message(phase)
        .with_finish(ProgressFinish::AndClear))
}

fn show_on(bar: &ProgressBar) -> impl FnMut(Progress) + use<> {
    let bar = bar.clone();
    move |progress| {
        bar.set_length(progress.total_bytes);
        bar.set_position(progress.bytes);
    }
}

fn report(phase: &str, bar: &ProgressBar, started: Instant) -> Result<()> {
    let (bytes, seconds) = (bar.position(), started.elapsed().as_secs_f64());
    bar.finish_and_clear();
    let rate = bytes as f64 / seconds / 1e9;
    Ok(say(format_args!("{phase:<9} {bytes} bytes in {seconds:.3} s, {rate:.2} GB/s"))?)
}
