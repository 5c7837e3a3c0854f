//! What a shutdown waits for.

use std::time::{Duration, Instant};

use bufferry::testing::TestBackend;
use bufferry::{DeviceOptions, Error};

use crate::rig::*;

/// A source and a target, and which of them is to be shut down.
fn pairs() -> impl Iterator<Item = ([Rig; 2], usize)> {
    let rig =
        |n| Rig::over(TestBackend::discrete_host(n), DeviceOptions::default(), tiny_staging());
    (0..2).map(move |side| ([0, 1].map(rig), side))
}

#[test]
fn either_side_waits_for_a_copy_between_devices() {
    for is_relayed in [false, true] {
        for (rigs, side) in pairs() {
            let ([source, target], data) = (&rigs, pattern(20 * KIB, 1));
            let (buffer, hold) = (source.holding(&data), target.backend.hold_all());
            let copy = source.copy(&buffer);
            let copy = if is_relayed { copy.relayed() } else { copy }.to(target).unwrap();
            settle();
            let early = rigs[side].shutdown(Instant::now() + Duration::from_millis(200));
            assert!(matches!(early, Err(Error::TimedOut)), "side {side}: {early:?}");
            hold.release();
            rigs[side].shutdown(Instant::now() + PATIENCE).unwrap();
            assert!(matches!(copy.definition_event().status(), Some(Ok(()))));
        }
    }
}

#[test]
fn either_side_fails_a_parked_copy_between_devices() {
    for (rigs, side) in pairs() {
        let [source, target] = &rigs;
        let (promised, _producer) = source.promise(&shape("u8[4]")).unwrap();
        let copy = source.copy(&promised).to(target).unwrap();
        assert_eq!(rigs[side].waits().len(), 1);
        rigs[side].shutdown(Instant::now() + PATIENCE).unwrap();
        assert!(matches!(copy.definition_event().wait(), Err(Error::ShutDown)));
        eventually(|| source.stats().running + target.stats().running == 0);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn no_thread_of_a_large_copy_outlasts_a_shutdown() {
    use std::fs;

    use bufferry::{Device, Platform, TransferManager, TransferOptions};

    let copy_threads = || {
        let threads = fs::read_dir("/proc/self/task").unwrap().flatten();
        let names = threads.filter_map(|it| fs::read_to_string(it.path().join("comm")).ok());
        names.filter(|name| name.starts_with("bufferry-copy")).count()
    };
    // In a child, where all such threads are this manager's.
    let child = || {
        let (device, options) = (Device::open(Platform::Host, 0), TransferOptions::default());
        let manager = TransferManager::with_options(device.unwrap(), options.threads(4)).unwrap();
        manager.to_device(row(&vec![1; 64 * MIB])).unwrap().definition_event().wait().unwrap();
        eventually(|| copy_threads() == 3);
        manager.shutdown(Instant::now() + PATIENCE).unwrap();
        // The system may list a thread for a moment after it has been joined.
        eventually(|| copy_threads() == 0);
    };
    stand_in::rerun(|_| {}, child);
}
