//! A training-style loop: it prefetches batch n+1, computes on batch n with donated state, and reads back n-1.
//!
//! Device copies and fills stand in for kernels, so the same program runs on every backend. The "model" is a delay
//! line: each step stores its batch in the state, and gives back the oldest batch there with the step's number.

#[path = "../common/mod.rs"]
mod common;

use std::fs::File;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Instant;

use bufferry::{
    Device, Frontier, Op, OwnedLiteral, PrimitiveType, Priority, Shape, ShapedBuffer, Stream,
    StreamPolicy, Transfer, TransferManager, TransferOptions,
};
use clap::Parser;

use self::common::{Result, exit, say};

const BATCH_BYTES: usize = 2 << 20;
/// The batches that the state remembers.
const HISTORY: usize = 3;
/// The data set repeats after this many batches.
const BATCHES: usize = 7;
/// By then the pools hold all that the loop needs.
const WARM_UP: u32 = 4;

/// Runs a training-style loop with pooled and with merged streams, and checks it against a plain loop.
#[derive(Parser)]
struct Arguments {
    /// The steps to run in each mode.
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u32).range(i64::from(WARM_UP) + 1..))]
    steps: u32,
    /// Writes a trace to open at ui.perfetto.dev.
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

fn main() -> ExitCode {
    exit(run(Arguments::parse()))
}

fn run(Arguments { steps, trace }: Arguments) -> Result<()> {
    let mut options = TransferOptions::default();
    if let Some(path) = trace {
        // The library would add to an earlier run's trace.
        File::create(&path).map_err(|error| format!("{}: {error}", path.display()))?;
        options = options.trace(path);
    }
    let device = Device::open_default()?;
    say(format_args!("device  {device} ({})", device.info().name))?;

    let compute = device.create_stream(Priority::Default)?;
    let merged = StreamPolicy::Merged(compute.clone());
    for (mode, policy) in [("pooled", StreamPolicy::Pooled), ("merged", merged)] {
        let options = options.clone().stream_policy(policy);
        let manager = TransferManager::with_options(device.clone(), options)?;
        let waits_before = device.stats().waits_issued;
        let rate = train(&manager, &compute, steps)?;
        let waits = device.stats().waits_issued - waits_before;
        say(format_args!(
            "{mode}  {rate:.0} steps a second, {waits} waits issued, no new memory once warm"
        ))?;
        manager.shutdown(Instant::now() + std::time::Duration::from_secs(10))?;
    }
    say(format_args!("verified {steps} steps in each mode"))?;
    Ok(())
}

/// A step whose result is on its way back.
struct InFlight {
    number: usize,
    result: Transfer<OwnedLiteral>,
    /// Kept until then, so that the loop holds the same memory however fast the device is.
    _buffers: [ShapedBuffer; 2],
}

/// Returns the steps a second, once warm.
fn train(manager: &TransferManager, compute: &Stream, steps: u32) -> Result<f64> {
    let data = data_set(manager)?;
    let batch = |number: usize| Arc::clone(&data[number % BATCHES]);
    let mut plain = PlainModel::default();
    let mut state = manager.to_device(OwnedLiteral::zeroed(&bytes(HISTORY * BATCH_BYTES)?)?)?;
    let (mut spare_results, mut previous) = (Vec::new(), None);
    let mut next = manager.to_device(batch(0))?;
    let mut warm = (Instant::now(), 0);

    for number in 0..steps as usize {
        if number == WARM_UP as usize {
            warm = (Instant::now(), memory_requests(manager));
        }
        let input = std::mem::replace(&mut next, manager.to_device(batch(number + 1))?);
        let output = step(manager, compute, number, &input, &mut state)?;
        let spare =
            spare_results.pop().map_or_else(|| manager.pinned_literal(output.shape()), Ok)?;
        let result = manager.from_device_into_owned(&output, spare);

        let current = InFlight { number, result, _buffers: [input, output] };
        if let Some(InFlight { number, result, _buffers }) = previous.replace(current) {
            let result = result.wait()?;
            plain.check_step(number, &data, &result)?;
            spare_results.push(result);
        }
    }
    if let Some(InFlight { number, result, _buffers }) = previous {
        plain.check_step(number, &data, &result.wait()?)?;
    }
    let rate = f64::from(steps - WARM_UP) / warm.0.elapsed().as_secs_f64();
    if memory_requests(manager) != warm.1 {
        return Err(format!("the warm loop asked for more memory:\n{}", manager.stats()).into());
    }
    if manager.from_device(&state)?.slice::<u8>(&[])? != plain.state(&data)? {
        return Err("the final state differs from the plain loop's".into());
    }
    Ok(rate)
}

/// Launches one step, which updates `state` in place, and returns its result.
fn step(
    manager: &TransferManager,
    compute: &Stream,
    number: usize,
    input: &ShapedBuffer,
    state: &mut ShapedBuffer,
) -> Result<ShapedBuffer> {
    let mut launch = manager.launch(compute)?;
    let batch = launch.read(input)?.address();
    let history = launch.donate(&mut *state)?.address();
    let output = launch.output(&Shape::tuple([bytes(BATCH_BYTES)?, bytes(1)?])?)?;

    let slot = history.offset(number % HISTORY * BATCH_BYTES);
    let kernel = [
        Op::Copy { from: slot, to: output.addresses()[0], len: BATCH_BYTES },
        Op::Copy { from: batch, to: slot, len: BATCH_BYTES },
        Op::Fill { byte: number as u8, to: output.addresses()[1], len: 1 },
    ];
    // SAFETY: the kernel stays within the launch's operands, and writes all of the new output.
    let mut outputs = unsafe {
        compute.submit(&Frontier::default(), &kernel)?;
        launch.commit()
    }?;
    *state = outputs.remove(0);
    Ok(outputs.remove(0))
}

/// The same model with no device: which batch is in each slot of the state.
#[derive(Default)]
struct PlainModel([Option<usize>; HISTORY]);

impl PlainModel {
    fn check_step(
        &mut self,
        number: usize,
        data: &[Arc<OwnedLiteral>],
        result: &OwnedLiteral,
    ) -> Result<()> {
        let oldest = self.0[number % HISTORY].replace(number % BATCHES);
        if result.slice::<u8>(&[0])? != slot_bytes(oldest, data)?
            || result.slice::<u8>(&[1])? != [number as u8]
        {
            return Err(format!("step {number} differs from the plain loop's").into());
        }
        Ok(())
    }

    fn state(&self, data: &[Arc<OwnedLiteral>]) -> Result<Vec<u8>> {
        let slots: Result<Vec<_>> = self.0.iter().map(|&batch| slot_bytes(batch, data)).collect();
        Ok(slots?.concat())
    }
}

fn slot_bytes(batch: Option<usize>, data: &[Arc<OwnedLiteral>]) -> Result<&[u8]> {
    static EMPTY: [u8; BATCH_BYTES] = [0; BATCH_BYTES];
    Ok(batch.map_or(Ok(&EMPTY[..]), |batch| data[batch].slice(&[]))?)
}

/// Batches in pinned memory, which go to the device by direct DMA.
fn data_set(manager: &TransferManager) -> Result<Vec<Arc<OwnedLiteral>>> {
    let batch = |seed: usize| {
        let mut batch = manager.pinned_literal(&bytes(BATCH_BYTES)?)?;
        for (position, byte) in batch.slice_mut::<u8>(&[])?.iter_mut().enumerate() {
            *byte = (position % 251 + 31 * seed) as u8;
        }
        Ok(Arc::new(batch))
    };
    (0..BATCHES).map(batch).collect()
}

fn bytes(len: usize) -> Result<Shape> {
    Ok(Shape::array(PrimitiveType::U8, [len])?)
}

/// Grows whenever any pool has to ask the backend for memory.
fn memory_requests(manager: &TransferManager) -> u64 {
    let stats = manager.stats();
    let pools = [stats.device.memory, stats.device.pinned, stats.device.host];
    let staging = stats.upload_staging.reserved + stats.download_staging.reserved;
    pools.iter().map(|pool| pool.backend_allocations).sum::<u64>() + staging as u64
}
