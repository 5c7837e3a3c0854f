//! Times bufferry side by side with what it replaces. `benches/README.md` defines the groups.

mod copy;
mod driver;
mod int4;
mod race;
mod raw;
mod report;
mod transpose;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, ValueEnum};

/// Times bufferry beside memcpy and, on CUDA, beside the raw driver.
#[derive(Parser)]
#[command(name = "measure")]
struct Options {
    /// The device to use. The default is CUDA when it is usable, else the host.
    #[arg(long)]
    backend: Option<Backend>,
    /// Print one line of JSON for each row instead of a table.
    #[arg(long)]
    json: bool,
    /// Also append the lines of JSON to this file.
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Shrink the work, to check that everything runs. The times then mean nothing.
    #[arg(long)]
    quick: bool,
    /// Run only the cases whose names contain this text.
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
    #[arg(required = true, value_name = "GROUP")]
    groups: Vec<Group>,
}

impl Options {
    /// Whether a case is to be run.
    pub fn wants(&self, case: &str) -> bool {
        self.only.as_ref().is_none_or(|text| case.contains(text))
    }

    /// A count or a size, made much smaller by `--quick`.
    pub fn shrink(&self, full: usize) -> usize {
        if self.quick { full.div_ceil(32) } else { full }
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum Backend {
    Host,
    Cuda,
}

#[derive(Clone, Copy, ValueEnum)]
enum Group {
    /// Changes of layout, on one thread and on two.
    Transpose,
    /// Packing and unpacking of 4-bit elements.
    Int4,
    /// Plain copies of host memory.
    Copy,
    /// How the CUDA driver itself behaves and how fast it is.
    Driver,
    /// What the CUDA driver says after a kernel has failed. No group can follow it.
    DriverFault,
}

fn main() -> Result<()> {
    let options = Options::parse();
    if options.quick {
        eprintln!("--quick shrinks the work, so these times mean nothing");
    }
    options.groups.iter().try_for_each(|group| match group {
        Group::Transpose => transpose::run(&options),
        Group::Driver => driver::run(&options),
        Group::DriverFault => driver::run_fault(&options),
        Group::Copy => copy::run(&options),
        Group::Int4 => int4::run(&options),
    })
}
