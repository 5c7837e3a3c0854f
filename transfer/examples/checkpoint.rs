//! Moves a model's tensors to the device and back, and compares every byte.

mod common;

use std::error::Error;
use std::fs::File;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use bufferry::{
    Device, Literal, Operation, OwnedLiteral, PrimitiveType, Route, Safetensors, Shape,
    TransferManager,
};
use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};
use memmap2::Mmap;

use self::common::{Result, exit, say};

/// Moves a model's tensors to the device and back, and compares every byte.
#[derive(Parser)]
struct Arguments {
    /// A safetensors file. Without one, a built-in tree shaped like a small transformer.
    file: Option<PathBuf>,
}

fn main() -> ExitCode {
    exit(run(Arguments::parse()))
}

fn run(arguments: Arguments) -> Result<()> {
    let Some(path) = arguments.file else {
        let model = built_in_model()?;
        return round_trip(&model.as_literal(), &[]);
    };
    let about_file = |error: &dyn Error| format!("{path:?}: {error}");
    if path.is_dir() {
        return Err(format!("{path:?} is a folder; name the .safetensors file in it").into());
    }
    let file = File::open(&path).map_err(|error| about_file(&error))?;
    // SAFETY: as with any mapped file, nobody must change it while we run.
    let bytes = unsafe { Mmap::map(&file) }.map_err(|error| about_file(&error))?;
    let checkpoint = Safetensors::parse(&bytes).map_err(|error| about_file(&error))?;
    round_trip(checkpoint.literal(), checkpoint.names())
}

fn round_trip(model: &Literal<'_>, names: &[String]) -> Result<()> {
    let manager = TransferManager::new(Device::open_default()?);
    let leaves = model.leaves().len();
    let bytes: usize = model.leaves().iter().map(|leaf| leaf.bytes().len()).sum();
    say(format_args!("device    {} ({})", manager.device(), manager.device().info().name))?;
    say(format_args!("tree      {leaves} leaves, {bytes} bytes"))?;

    // It draws only on a terminal.
    let progress = ProgressBar::new(leaves as u64).with_style(ProgressStyle::with_template(
        "{spinner} {msg:12} {wide_bar} {pos}/{len} leaves",
    )?);
    progress.enable_steady_tick(Duration::from_millis(80));
    let moved = move_both_ways(&manager, model, names, &progress);
    progress.finish_and_clear();

    for (way, [first, warm]) in ["upload", "download"].into_iter().zip(moved?) {
        let rate = |took: Duration| bytes as f64 / took.as_secs_f64() / 1e9;
        say(format_args!(
            "{way:<9} {:.2} GB/s into new memory, {:.2} GB/s again",
            rate(first),
            rate(warm)
        ))?;
    }
    let stats = manager.stats();
    let (up, down) = (stats.upload_staging, stats.download_staging);
    say(format_args!(
        "staging   {} of at most {} pinned bytes",
        up.peak_pinned + down.peak_pinned,
        up.limit + down.limit
    ))?;
    if stats.lanes_woken > 0 {
        let chunks = stats.traffic(Operation::ToDevice, Route::Chunked).copies
            + stats.traffic(Operation::FromDevice, Route::Chunked).copies;
        say(format_args!(
            "lanes     {chunks} chunks, for which helpers were woken {} times",
            stats.lanes_woken
        ))?;
    }
    say(format_args!("verified {leaves} leaves, {bytes} bytes"))?;
    Ok(())
}

/// Each way twice: the first pass also pays for allocating, and for reading the file.
fn move_both_ways(
    manager: &TransferManager,
    model: &Literal<'_>,
    names: &[String],
    progress: &ProgressBar,
) -> Result<[[Duration; 2]; 2]> {
    let (mut buffer, first_upload) = timed(progress, "uploading", || {
        let buffer = manager.to_device(model)?;
        buffer.definition_event().wait().map(|()| buffer)
    })?;
    let (mut copy, first_download) =
        timed(progress, "downloading", || manager.from_device(&buffer))?;
    compare(model, &copy, names, progress)?;
    copy.leaves_mut().for_each(|leaf| leaf.into_bytes().fill(0));
    let ((), upload) =
        timed(progress, "uploading", || manager.to_device_into(model, &mut buffer)?.wait())?;
    let ((), download) = timed(progress, "downloading", || {
        manager.from_device_into(&buffer, &mut copy.as_literal_mut())
    })?;
    compare(model, &copy, names, progress)?;
    Ok([[first_upload, upload], [first_download, download]])
}

fn timed<T>(
    progress: &ProgressBar,
    phase: &'static str,
    work: impl FnOnce() -> bufferry::Result<T>,
) -> Result<(T, Duration)> {
    progress.set_position(0);
    progress.set_message(phase);
    let started = Instant::now();
    Ok((work()?, started.elapsed()))
}

fn compare(
    sent: &Literal<'_>,
    received: &OwnedLiteral,
    names: &[String],
    progress: &ProgressBar,
) -> Result<()> {
    progress.set_message("comparing");
    for (position, (sent, received)) in sent.leaves().iter().zip(received.leaves()).enumerate() {
        if sent.bytes() != received.bytes() {
            let name = names.get(position).map_or_else(String::new, |name| format!(" ({name:?})"));
            return Err(format!("leaf {position}{name} came back changed").into());
        }
        progress.set_position(position as u64 + 1);
    }
    Ok(())
}

/// An embedding and six blocks, each with a few large matrices among many small vectors.
fn built_in_model() -> Result<OwnedLiteral> {
    const WIDTH: usize = 384;
    let weights = |dimensions: &[usize]| Shape::array(PrimitiveType::F32, dimensions);
    let dense =
        |inputs, outputs| Shape::tuple([weights(&[inputs, outputs])?, weights(&[outputs])?]);
    let norm = Shape::tuple([weights(&[WIDTH])?, weights(&[WIDTH])?])?;
    let attention = Shape::tuple([norm.clone(), dense(WIDTH, 3 * WIDTH)?, dense(WIDTH, WIDTH)?])?;
    let perceptron =
        Shape::tuple([norm.clone(), dense(WIDTH, 4 * WIDTH)?, dense(4 * WIDTH, WIDTH)?])?;
    let blocks = Shape::tuple(vec![Shape::tuple([attention, perceptron])?; 6])?;
    let embedding = Shape::array(PrimitiveType::BF16, [32_000, WIDTH])?;
    let step = Shape::scalar(PrimitiveType::S64);

    let mut model = OwnedLiteral::zeroed(&Shape::tuple([embedding, blocks, norm, step])?)?;
    let mut state = 0x9E37_79B9_7F4A_7C15_u64;
    for word in model.leaves_mut().flat_map(|leaf| leaf.into_bytes().chunks_mut(8)) {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        word.copy_from_slice(&state.to_be_bytes()[..word.len()]);
    }
    Ok(model)
}
