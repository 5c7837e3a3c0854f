//! How long a small or an urgent upload takes beside one of 1 GiB.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use bufferry::{Priority, TransferManager, TransferOptions};
use bufferry_benches::HostTree;
use bufferry_benches::shapes::vector;

use crate::Options;
use crate::goal::{self, Goal};
use crate::probe::{LATENCY_GOAL, Probes};
use crate::raw::{Memory, RawTree, make_context_current};
use crate::report::Timing;
use crate::upload::Upload;

const LARGE_BYTES: usize = 1 << 30;
const URGENT_BYTES: usize = 64 << 20;

pub fn run(options: &Options) -> Result<()> {
    type Scenario = fn(&str, Memory, &Options) -> Result<()>;
    for (name, run) in [("4B", small as Scenario), ("64MiB", urgent)] {
        for (kind, memory) in [("pinned", Memory::Pinned), ("pageable", Memory::Pageable)] {
            let case = format!("gpu {name} beside 1GiB {kind}");
            if options.wants(&case) {
                run(&case, memory, options)?;
            }
        }
    }
    Ok(())
}

/// One manager makes both uploads. The raw driver has a stream for each, and sends the large one in one piece.
fn small(case: &str, memory: Memory, options: &Options) -> Result<()> {
    let (shape, probes) = (vector(options.shrink(LARGE_BYTES))?, Probes::throughout(1000));
    let raw = {
        let (large, mut word) = (RawTree::new(&shape)?, RawTree::new(&vector(4)?)?);
        let word = &mut word;
        let probe = move || make_context_current().and_then(|()| word.upload(Memory::Pinned));
        probes.time("raw_one_piece", || large.upload(memory), probe, options)?
    };

    let (manager, host) =
        (TransferManager::new(options.open_device()?), HostTree::random(&shape, 0));
    let (large, mut buffer) = (Upload::new(&host, memory, &manager)?, manager.allocate(&shape)?);
    let upload = || large.run(&manager, &mut buffer);
    let timings = [raw, probes.time_four_bytes("bufferry", upload, &manager, options)?];
    options.report_latencies(case, &timings)?;
    goal::judge(case, &[Goal::Latency(LATENCY_GOAL)], &timings, options)?;
    host.check(&manager, &buffer)
}

/// Two managers share a device, and the second starts its upload just after the first.
fn urgent(case: &str, memory: Memory, options: &Options) -> Result<()> {
    let (large_shape, shape) =
        (vector(options.shrink(LARGE_BYTES))?, vector(options.shrink(URGENT_BYTES))?);
    let (large_host, host) = (HostTree::random(&large_shape, 0), HostTree::random(&shape, 1));
    let first = TransferManager::new(options.open_device()?);
    let (large, urgent) =
        (Upload::new(&large_host, memory, &first)?, Upload::new(&host, memory, &first)?);
    let mut large_buffer = first.allocate(&large_shape)?;

    let mut time = |variant, priority, is_alone| -> Result<Timing> {
        let settings = TransferOptions::default().priority(priority);
        let second = TransferManager::with_options(first.device().clone(), settings)?;
        let mut buffer = second.allocate(&shape)?;
        let other_work = || {
            if is_alone {
                thread::sleep(Duration::from_millis(10));
                return Ok(());
            }
            large.run(&first, &mut large_buffer)
        };
        let probes = Probes { total: 15, most_per_upload: 1 };
        let timing =
            probes.time(variant, other_work, || urgent.run(&second, &mut buffer), options)?;
        host.check(&second, &buffer).map(|()| timing)
    };
    let timings = [
        time("equal_priorities", Priority::Default, false)?,
        time("highest_priority", Priority::Highest, false)?,
        time("alone", Priority::Default, true)?,
    ];
    options.report_times(case, host.bytes(), &timings)?;
    large_host.check(&first, &large_buffer)
}
