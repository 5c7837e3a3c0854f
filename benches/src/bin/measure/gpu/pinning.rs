//! What it costs to get a large block of pinned memory. Freeing it is outside the clock.

use std::time::Instant;

use anyhow::Result;
use bufferry::TransferManager;
use bufferry_benches::shapes::vector;
use cudarc::driver::{result, sys};

use crate::Options;
use crate::race::Race;
use crate::raw::make_context_current;

pub fn run(options: &Options) -> Result<()> {
    make_context_current()?;
    for (name, len) in [("64MiB", 64 << 20), ("1GiB", 1 << 30)] {
        let (case, len) = (format!("gpu pinning {name}"), options.shrink(len));
        if options.wants(&case) {
            let mut race = Race::new(case, len);
            race.add_self_timed("raw_cuMemHostAlloc", |()| raw(len));
            race.add_self_timed("bufferry", |()| literal(len, options));
            race.run(&mut (), options)?;
        }
    }
    Ok(())
}

fn raw(len: usize) -> Result<f64> {
    let start = Instant::now();
    // SAFETY: a context is current, and the block is freed unused.
    unsafe {
        let block = result::malloc_host(len, sys::CU_MEMHOSTALLOC_PORTABLE)?;
        let seconds = start.elapsed().as_secs_f64();
        result::free_host(block)?;
        Ok(seconds)
    }
}

fn literal(len: usize, options: &Options) -> Result<f64> {
    // A new device has nothing in its pool.
    let (manager, shape) = (TransferManager::new(options.open_device()?), vector(len)?);
    let start = Instant::now();
    let literal = manager.pinned_literal(&shape)?;
    let seconds = start.elapsed().as_secs_f64();
    drop(literal);
    // Or else the free could run during the next sample.
    manager.trim();
    Ok(seconds)
}
