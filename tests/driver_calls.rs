//! What a warm transfer costs on CUDA, in calls that the stand-in driver counts.

use std::sync::Arc;

use bufferry::{
    Destination, Device, OwnedLiteral, Region, Shape, Source, TransferManager, TransferOptions,
};
use stand_in::{Counters, StandIn};

fn literal(text: &str) -> OwnedLiteral {
    OwnedLiteral::zeroed(&text.parse::<Shape>().unwrap()).unwrap()
}

/// The counters of `work` once it has been done often enough for every pool to be full.
fn warm(mut work: impl FnMut()) -> Counters {
    (0..5).for_each(|_| work());
    stand_in::reset_counters();
    work();
    stand_in::counters()
}

fn check_a_thousand_leaves(driver: StandIn) {
    driver.rerun(|| {
        let manager = TransferManager::new(Device::open_default().unwrap());
        let value = literal(&format!("({})", ["u8[256]"; 1000].join(", ")));
        let buffer = manager.to_device(&value).unwrap();
        let up = warm(|| manager.to_device(&value).unwrap().definition_event().wait().unwrap());
        let down = warm(|| drop(manager.from_device(&buffer).unwrap()));
        let unblocked = warm(|| drop(manager.from_device_async(&buffer).wait().unwrap()));
        for counters in [up, down, unblocked] {
            let calls = counters.by_function();
            assert!(counters.calls_besides_polls() <= 12, "{calls:?}");
            assert_eq!((counters.copies, counters.pageable_copies), (1, 0), "{calls:?}");
            let made =
                [counters.events_created, counters.streams_created, counters.pinned_allocations];
            assert_eq!((made, counters.calls("cuMemHostRegister")), ([0; 3], 0), "{calls:?}");
        }
    });
}

#[test]
fn a_thousand_leaves_take_a_dozen_calls_and_create_nothing() {
    check_a_thousand_leaves(StandIn::new());
}

#[test]
fn a_version_12_driver_needs_no_more() {
    check_a_thousand_leaves(StandIn::new().driver_version(12000));
}

#[test]
fn a_large_pageable_transfer_keeps_chunks_in_flight() {
    StandIn::new().rerun(|| {
        let manager = TransferManager::new(Device::open_default().unwrap());
        let mut buffer = manager.to_device(literal("u8[50000000]")).unwrap();
        buffer.definition_event().wait().unwrap();
        let overlaps = |start: &mut dyn FnMut() -> bufferry::DefinitionEvent| {
            stand_in::reset_counters();
            let (hold, started) = (stand_in::hold(), std::time::Instant::now());
            let done = start();
            while stand_in::counters().live.copies < 2 {
                assert!(started.elapsed().as_secs() < 60, "the second chunk waits for the first");
                std::thread::yield_now();
            }
            drop(hold);
            done.wait().unwrap();
            assert_eq!(stand_in::counters().pageable_copies, 0);
        };
        overlaps(&mut || manager.from_device_async(&buffer).event().clone());
        overlaps(&mut || {
            manager.to_device_into(literal("u8[50000000]"), &mut buffer).unwrap().event().clone()
        });
    });
}

/// A list of 4,096 of a cache's 8,192 pages, in no order.
fn scattered(seed: u64) -> Region {
    let mut pages = Vec::from_iter(0..8192);
    fastrand::Rng::with_seed(seed).shuffle(&mut pages);
    Region::indices(0, &pages[..4096])
}

/// A thread that has polled for long sleeps in `cuEventSynchronize`, with the context and the capture mode set around it.
const CALLS_OF_A_SLEEP: u64 = 5;

/// More than four lanes make the chunks shorter. The sleeps for those are left out, since they depend on the bus.
fn check_scattered_blocks(driver: StandIn, lanes: usize) {
    driver.rerun(|| {
        let options = TransferOptions::default().threads(lanes);
        let manager =
            TransferManager::with_options(Device::open_default().unwrap(), options).unwrap();
        let (cache_shape, pages) = ("u8[8192,16384]".parse().unwrap(), scattered(1));
        let mut cache = manager.allocate_zeroed(&cache_shape).unwrap();
        let blocks = literal("u8[4096,16384]");
        let hosts = [
            (manager.pinned_literal(blocks.shape()).unwrap(), Region::slice(0, 0..4096), 100),
            (manager.pinned_literal(&cache_shape).unwrap(), scattered(2), 100),
            (blocks, Region::slice(0, 0..4096), 250),
        ];
        for (host, region, most) in hosts {
            let (counts_sleeps, host) = (lanes <= 4 || most == 100, Arc::new(host));
            let up = warm(|| {
                let source = Source::from(Arc::clone(&host)).region(&region).unwrap();
                manager
                    .to_device_into(source, cache.region_mut(&pages).unwrap())
                    .unwrap()
                    .wait()
                    .unwrap();
            });
            let mut host = Arc::into_inner(host);
            let down = warm(|| {
                let to = Destination::from(host.take().unwrap()).region(&region);
                host = Some(manager.download(cache.region(&pages).unwrap(), to).wait().unwrap());
            });
            for counters in [up, down] {
                let sleeps = if counts_sleeps { 0 } else { counters.calls("cuEventSynchronize") };
                let calls = counters.calls_besides_polls() - CALLS_OF_A_SLEEP * sleeps;
                println!("{calls} calls, of at most {most}: {:?}", counters.by_function());
                assert!((1..=most).contains(&calls) && counters.pageable_copies == 0);
            }
        }
    });
}

#[test]
fn scattered_blocks_take_few_calls() {
    check_scattered_blocks(StandIn::new(), 4);
}

#[test]
fn so_they_do_without_the_kernel() {
    check_scattered_blocks(StandIn::new().kernels(false), 4);
}

#[test]
fn so_they_do_with_the_most_lanes() {
    check_scattered_blocks(StandIn::new(), 8);
}

#[test]
fn neighbours_in_a_list_are_one_copy() {
    StandIn::new().rerun(|| {
        let manager = TransferManager::new(Device::open_default().unwrap());
        let mut cache = manager.allocate_zeroed(&"u8[64,1024]".parse().unwrap()).unwrap();
        let pages = Region::indices(0, Vec::from_iter((40..60).chain(3..13).chain([30])));
        let value = literal("u8[31,1024]");
        let up =
            warm(|| _ = manager.to_device_into(&value, cache.region_mut(&pages).unwrap()).unwrap());
        let down = warm(|| drop(manager.from_device(cache.region(&pages).unwrap()).unwrap()));
        assert_eq!([up, down].map(|it| (it.copies, it.calls("cuEventRecord"))), [(3, 1); 2]);
    });
}
