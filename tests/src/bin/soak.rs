//! Runs random programs against a model, on the backend that `BUFFERRY_BACKEND` or the machine chooses.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use bufferry::{Device, Platform};
use bufferry_tests::process::Usage;
use bufferry_tests::soak::{Difference, Round};
use clap::Parser;

const REPORT_EVERY: Duration = Duration::from_secs(10);

/// Runs random programs from several threads, and compares every result with a sequential model.
#[derive(Parser)]
struct Arguments {
    /// How long to run.
    #[arg(long, default_value_t = 10)]
    seconds: u32,
    /// Stops early after this many operations.
    #[arg(long, default_value_t = u64::MAX, hide_default_value = true)]
    operations: u64,
    /// The first round's seed. Each later round adds one.
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The programs that run at once.
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u16).range(1..=256))]
    threads: u16,
    /// The operations of one round, after which devices and options are drawn anew.
    #[arg(long, default_value_t = 3000, value_parser = clap::value_parser!(u64).range(1..))]
    round: u64,
}

fn main() -> ExitCode {
    match soak(&Arguments::parse()) {
        Ok(done) => println!("verified {done} operations"),
        Err(difference) => {
            eprintln!("soak: {difference}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}

fn soak(arguments: &Arguments) -> Result<u64, Difference> {
    // Kept open, so that a GPU's context is not made anew for each round.
    let device = Device::open_default()?;
    let platform: Platform = device.info().platform.parse()?;
    println!("soaking {device} ({})", device.info().name);
    let start = Instant::now();
    let deadline = start + Duration::from_secs(arguments.seconds.into());
    let (mut done, mut seed, mut next_report) = (0, arguments.seed, start + REPORT_EVERY);
    let mut report = |done: u64| {
        if Instant::now() >= next_report {
            next_report += REPORT_EVERY;
            let (seconds, Usage { bytes, threads, .. }) = (start.elapsed().as_secs(), Usage::now());
            println!(
                "{seconds:>6} s{done:>12} operations{:>6} MiB{threads:>5} threads",
                bytes >> 20
            );
        }
    };
    while done < arguments.operations && Instant::now() < deadline {
        let operations = arguments.round.min(arguments.operations - done);
        let threads = arguments.threads.into();
        let round = Round { platform, seed, threads, operations, deadline: Some(deadline) };
        done += round.run(|so_far| report(done + so_far))?.operations;
        report(done);
        seed = seed.wrapping_add(1);
    }
    Ok(done)
}
