//! Captures an upload, some device work and a download as one CUDA graph, and replays it with new data each time.
//!
//! Where there are no graphs, as on the host, each step enqueues the same work directly.

#[path = "../common/mod.rs"]
mod common;
mod driver;

use std::process::ExitCode;

use bufferry::{
    Address, BoundDownload, BoundUpload, Device, Op, Priority, Shape, ShapedBuffer, TransferManager,
};
use clap::Parser;

use self::common::{Result, exit, say};
use self::driver::Graph;

const ROWS: usize = 384;
const COLUMNS: usize = 256;
const WIDTH: usize = size_of::<u32>();

/// Replays transfers in a CUDA graph, and checks every byte.
#[derive(Parser)]
struct Arguments {
    /// How often to replay the graph.
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..))]
    steps: u32,
}

fn main() -> ExitCode {
    exit(run(Arguments::parse()))
}

fn run(Arguments { steps }: Arguments) -> Result<()> {
    let manager = TransferManager::new(Device::open_default()?);
    let (device, stream) = (manager.device(), manager.device().create_stream(Priority::Default)?);
    say(format_args!("device  {device} ({})", device.info().name))?;

    // The host has rows, and the device columns. The CPU changes the layout as it fills and reads the staging.
    let rows: Shape = format!("u32[{ROWS},{COLUMNS}]{{1,0}}").parse()?;
    let columns: Shape = format!("u32[{ROWS},{COLUMNS}]{{0,1}}").parse()?;
    let prepared = manager.prepare(&rows, &columns)?;
    let (mut x, mut y) = (manager.allocate(&columns)?, manager.allocate(&columns)?);
    let (mut upload, mut download) = (prepared.bind_upload(&mut x)?, prepared.bind_download(&y)?);

    let kernel = rotate_columns(address(&x), address(&y));
    let enqueue = |upload: &BoundUpload, download: &BoundDownload| {
        // SAFETY: this work only ever runs under the launch below, which names all of its memory.
        unsafe {
            upload.enqueue(stream.raw())?;
            device.enqueue_plain(stream.raw(), &kernel)?;
            Ok(download.enqueue(stream.raw())?)
        }
    };
    let graph = match device.info().platform {
        // SAFETY: the stream is the device's.
        "cuda" => unsafe { Graph::capture(device, stream.raw(), || enqueue(&upload, &download)) }?,
        _ => None,
    };
    say(match graph {
        Some(_) => "graph   captured an upload, two device copies and a download",
        None => "graph   this device launches no graphs, so each step is enqueued directly",
    })?;

    let (mut input, mut output) =
        (vec![0; ROWS * COLUMNS * WIDTH], vec![0; ROWS * COLUMNS * WIDTH]);
    for step in 1..=steps {
        fastrand::Rng::with_seed(step.into()).fill(&mut input);
        upload.fill([&input[..]])?;

        let mut launch = manager.launch(&stream)?;
        launch.replay_upload(&upload, &mut x)?;
        launch.overwrite(&mut y)?;
        launch.replay_download(&mut download, &y)?;
        match &graph {
            // SAFETY: the launch has named all that the graph touches.
            Some(graph) => unsafe { graph.launch(stream.raw()) }?,
            None => enqueue(&upload, &download)?,
        }
        // SAFETY: the work has both bound transfers, and writes all of `x` and `y`.
        unsafe { launch.commit() }?;

        download.read([&mut output[..]])?;
        input.chunks_mut(COLUMNS * WIDTH).for_each(|row| row.rotate_left(WIDTH));
        if output != input {
            return Err(format!("step {step} gave other bytes than the CPU").into());
        }
    }

    // The buffers stay ordinary ones, whose transfers follow the replays.
    output.fill(0);
    prepared.from_device_into(&y, [&mut output[..]])?;
    if output != input {
        return Err("the last step's buffer differs from its download".into());
    }
    let what = if graph.is_some() { "graph replays" } else { "steps without a graph" };
    Ok(say(format_args!("verified {steps} {what}, of {} bytes each way", input.len()))?)
}

fn address(array: &ShapedBuffer) -> Address {
    array.as_view().addresses().next().unwrap_or_default()
}

/// Stands in for a kernel: it moves each column one to the left, and the first to the end.
fn rotate_columns(from: Address, to: Address) -> [Op; 2] {
    let (column, rest) = (ROWS * WIDTH, ROWS * WIDTH * (COLUMNS - 1));
    [
        Op::Copy { from: from.offset(column), to, len: rest },
        Op::Copy { from, to: to.offset(rest), len: column },
    ]
}
