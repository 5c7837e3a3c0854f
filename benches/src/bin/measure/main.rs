//! Times bufferry side by side with what it replaces. `benches/README.md` defines the groups.

mod copy;
mod int4;
mod race;
mod transpose;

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
    /// Shrink the work, to check that everything runs. The times then mean nothing.
    #[arg(long)]
    quick: bool,
    /// Run only the cases whose names contain this text.
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
    #[arg(required = true, value_name = "GROUP")]
    groups: Vec<Group>,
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
}

fn main() -> Result<()> {
    let options = Options::parse();
    options.groups.iter().try_for_each(|group| match group {
        Group::Transpose => transpose::run(&options),
        Group::Copy => copy::run(&options),
        Group::Int4 => int4::run(&options),
    })
}
