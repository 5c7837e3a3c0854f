//! What a warm transfer costs on CUDA, in calls that the stand-in driver counts.

use bufferry::{Device, OwnedLiteral, Shape, TransferManager};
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
