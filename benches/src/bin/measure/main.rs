//! Times bufferry side by side with what it replaces. `benches/README.md` defines the groups.

mod blocks;
#[cfg(target_os = "linux")]
mod checkpoint;
mod copy;
mod driver;
mod extra;
mod goal;
mod gpu;
mod heap;
mod int4;
mod overhead;
mod prepared;
mod probe;
mod race;
mod raw;
#[cfg(target_os = "linux")]
mod remote;
mod report;
mod sweep;
mod transfer;
mod transpose;
mod upload;

use std::path::PathBuf;

use anyhow::Result;
use bufferry::{ArrayShape, Device, Platform, Shape};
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
    #[cfg(target_os = "linux")]
    #[command(flatten)]
    checkpoint: checkpoint::Settings,
}

impl Options {
    /// A device of its own, with empty pools.
    pub fn open_device(&self) -> Result<Device> {
        Ok(match self.backend {
            None => Device::open_default()?,
            Some(Backend::Host) => Device::open(Platform::Host, 0)?,
            Some(Backend::Cuda) => Device::open(Platform::Cuda, 0)?,
        })
    }

    /// Whether a case is to be run.
    pub fn wants(&self, case: &str) -> bool {
        self.only.as_ref().is_none_or(|text| case.contains(text))
    }

    /// A count or a size, made much smaller by `--quick`.
    pub fn shrink(&self, full: usize) -> usize {
        if self.quick { full.div_ceil(32) } else { full }
    }

    /// A shape, whose arrays `--quick` cuts short in their first dimension.
    pub fn shrink_shape(&self, shape: &Shape) -> Result<Shape> {
        Ok(shape.try_map_arrays(|_, array| {
            let mut sizes = array.dimensions().to_vec();
            sizes.iter_mut().take(1).for_each(|size| *size = self.shrink(*size));
            ArrayShape::new(array.element_type(), sizes)?.with_layout(array.layout().clone())
        })?)
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum Backend {
    Host,
    Cuda,
}

#[derive(Clone, Copy, ValueEnum)]
enum Group {
    /// Arrays and tuples to the device and back, as XLA's transfer manager is timed.
    Transfer,
    /// Scattered blocks, a write after a million, and on CUDA the work of the kernel.
    Blocks,
    /// A safetensors file into new memory, cached and cold, and back to disk.
    #[cfg(target_os = "linux")]
    Checkpoint,
    /// Pulls from a second process, beside NIXL alone. It follows UCX_TLS, and is skipped without NIXL.
    #[cfg(target_os = "linux")]
    Remote,
    /// That second process.
    #[cfg(target_os = "linux")]
    #[value(hide = true)]
    RemoteSender,
    /// Changes of layout, on one thread and on two.
    Transpose,
    /// Packing and unpacking of 4-bit elements.
    Int4,
    /// Plain copies of host memory.
    Copy,
    /// A first transfer, one through a stream, two threads at once, and a model.
    Extra,
    /// Prepared transfers, through Rust and through C.
    Prepared,
    /// The library's own cost on the CUDA path. It needs a free bus, which `cargo xtask overhead` sets up.
    Overhead,
    /// The goals for a GPU, each beside the raw driver. It needs CUDA.
    Gpu,
    /// The best value of each setting whose default depends on the machine.
    Sweep,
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
        Group::Transfer => transfer::run(&options),
        Group::Blocks => blocks::run(&options),
        #[cfg(target_os = "linux")]
        Group::Checkpoint => checkpoint::run(&options),
        #[cfg(target_os = "linux")]
        Group::Remote => remote::run(&options),
        #[cfg(target_os = "linux")]
        Group::RemoteSender => remote::sender::serve(&options),
        Group::Extra => extra::run(&options),
        Group::Prepared => prepared::run(&options),
        Group::Overhead => overhead::run(&options),
        Group::Gpu => gpu::run(&options),
        Group::Sweep => sweep::run(&options),
        Group::Transpose => transpose::run(&options),
        Group::Driver => driver::run(&options),
        Group::DriverFault => driver::run_fault(&options),
        Group::Copy => copy::run(&options),
        Group::Int4 => int4::run(&options),
    })
}
