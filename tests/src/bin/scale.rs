//! Measures how time and memory grow with the number of leaves, and with the number of parked consumers.

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Instant;

use bufferry::testing::TestBackend;
use bufferry::{
    Device, DeviceOptions, Error, Literal, OwnedLiteral, Priority, Result, ShapedBuffer,
    TransferManager, TransferOptions,
};
use bufferry_tests::heap::Heap;
use clap::Parser;

#[global_allocator]
static HEAP: Heap = Heap;

/// Prints the time and the peak heap for each item, at sizes that grow tenfold. Linear growth gives level rows.
#[derive(Parser)]
struct Arguments {
    /// The largest size. The smallest is 10,000.
    #[arg(long, default_value_t = 1_000_000)]
    up_to: u32,
    /// Runs only the cases whose names contain this.
    #[arg(default_value = "")]
    filter: String,
}

type Case = fn(&TransferManager, &[u32]) -> Result<()>;

const CASES: &[(&str, Case)] = &[
    ("leaves: upload, copy, download", round_trip),
    ("leaves: launch", launch),
    ("leaves: promised one by one", promised_leaves),
    ("parked: chain of copies", chain),
    ("parked: chain, abandoned", abandoned_chain),
    ("parked: readers of one promise", readers),
    ("parked: writers and readers", writers),
];

fn main() -> ExitCode {
    let Arguments { up_to, filter } = Arguments::parse();
    println!("{:<32}{:<10}{:>9}{:>12}{:>12}", "case", "device", "items", "ns/item", "bytes/item");
    for (name, case) in CASES.iter().filter(|(name, _)| name.contains(&filter)) {
        for device in ["default", "discrete"] {
            let sizes = std::iter::successors(Some(10_000u32), |size| size.checked_mul(10));
            for size in sizes.take_while(|size| *size <= up_to) {
                match measure(*case, device == "discrete", size) {
                    Ok((nanos, bytes)) => {
                        println!("{name:<32}{device:<10}{size:>9}{nanos:>12}{bytes:>12}")
                    }
                    Err(error) => {
                        eprintln!("scale: {name}: {error}");
                        return ExitCode::FAILURE;
                    }
                }
            }
        }
    }
    ExitCode::SUCCESS
}

fn measure(case: Case, is_discrete: bool, size: u32) -> Result<(u128, usize)> {
    let device = match is_discrete {
        true => Device::new(Arc::new(TestBackend::discrete_host(0)), DeviceOptions::default()),
        false => Device::open_default()?,
    };
    // Small staging weighs little beside the items, and makes them queue for it.
    let manager =
        TransferManager::with_options(device, TransferOptions::default().staging_bytes(256 << 10))?;
    let values: Vec<u32> = (0..size).collect();
    let start = Instant::now();
    let (outcome, growth) = HEAP.peak_growth(|| case(&manager, &values));
    let took = start.elapsed();
    outcome?;
    manager.shutdown(Instant::now() + 10 * took.max(std::time::Duration::from_secs(1)))?;
    manager.trim();
    Ok((took.as_nanos() / u128::from(size), growth / size as usize))
}

fn tree(values: &[u32]) -> Result<Literal<'_>> {
    Ok(Literal::tuple(values.iter().map(Literal::scalar))?)
}

fn check(literal: &OwnedLiteral, values: &[u32]) {
    let leaves = literal.leaves().map(|leaf| leaf.bytes());
    assert!(
        leaves.eq(tree(values).unwrap().leaves().iter().map(|leaf| leaf.bytes())),
        "wrong data"
    );
}

fn round_trip(manager: &TransferManager, values: &[u32]) -> Result<()> {
    let copy = manager.copy(&manager.to_device(tree(values)?)?).to(manager)?;
    check(&manager.from_device_async(&copy).wait()?, values);
    Ok(())
}

fn launch(manager: &TransferManager, values: &[u32]) -> Result<()> {
    let mut buffer = manager.to_device(tree(values)?)?;
    let mut launch = manager.launch(&manager.device().create_stream(Priority::Default)?)?;
    let operands = (0..values.len()).map(|leaf| launch.donate(buffer.view_mut([leaf])?));
    let operands = operands.collect::<Result<Vec<_>>>()?;
    let outputs = operands.iter().map(|operand| launch.take_output(operand));
    let outputs = ShapedBuffer::tuple(manager.device(), outputs.collect::<Result<Vec<_>>>()?)?;
    // SAFETY: there is no kernel, and no new output.
    unsafe { launch.commit() }?;
    check(&manager.from_device(&outputs)?, values);
    Ok(())
}

fn promised_leaves(manager: &TransferManager, values: &[u32]) -> Result<()> {
    let (buffer, mut producer) = manager.promise(tree(values)?.shape())?;
    let download = manager.from_device_async(&buffer);
    for (leaf, value) in values.iter().enumerate() {
        producer.write([leaf], 0, Literal::array(&value.to_ne_bytes(), [4])?)?;
        producer.finish([leaf])?;
    }
    check(&download.wait()?, values);
    Ok(())
}

fn parked_chain(
    manager: &TransferManager,
    len: usize,
) -> Result<(ShapedBuffer, bufferry::Producer)> {
    let (first, producer) = manager.promise(Literal::scalar(&0u32).shape())?;
    Ok(((0..len).try_fold(first, |last, _| manager.copy(&last).to(manager))?, producer))
}

fn chain(manager: &TransferManager, values: &[u32]) -> Result<()> {
    let (last, mut producer) = parked_chain(manager, values.len())?;
    producer.fill([], Literal::scalar(&7u32))?;
    check(&manager.from_device(&last)?, &[7]);
    Ok(())
}

fn abandoned_chain(manager: &TransferManager, values: &[u32]) -> Result<()> {
    let (last, _) = parked_chain(manager, values.len())?;
    assert!(matches!(manager.from_device(&last), Err(Error::Abandoned)));
    Ok(())
}

fn readers(manager: &TransferManager, values: &[u32]) -> Result<()> {
    let (buffer, mut producer) = parked_chain(manager, 0)?;
    let downloads: Vec<_> = values.iter().map(|_| manager.from_device_async(&buffer)).collect();
    producer.fill([], Literal::scalar(&7u32))?;
    downloads.into_iter().try_for_each(|download| download.wait().map(|seven| check(&seven, &[7])))
}

fn writers(manager: &TransferManager, values: &[u32]) -> Result<()> {
    let (mut buffer, mut producer) = parked_chain(manager, 0)?;
    let write_and_read = |value| {
        manager
            .to_device_into(OwnedLiteral::from_literal(&Literal::scalar(value))?, &mut buffer)?;
        Ok(manager.from_device_async(&buffer))
    };
    let downloads = values.iter().map(write_and_read).collect::<Result<Vec<_>>>()?;
    producer.finish([])?;
    for (download, value) in downloads.into_iter().zip(values) {
        check(&download.wait()?, &[*value]);
    }
    Ok(())
}
