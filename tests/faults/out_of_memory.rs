//! "Out of memory" means that the bytes are not to be had, whoever held them last.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use bufferry::testing::{Call, TestBackend};
use bufferry::{Device, DeviceOptions, Error, OwnedLiteral, TransferManager, TransferOptions};

use crate::rig::*;

fn owned(bytes: &[u8]) -> OwnedLiteral {
    OwnedLiteral::from_literal(&row(bytes)).unwrap()
}

/// A GPU of 24 MiB, and a way to open logical devices on it.
fn small_gpu() -> (Arc<TestBackend>, impl Fn() -> TransferManager) {
    let backend = Arc::new(TestBackend::discrete_host(0).capacity(24 * MIB));
    let options = DeviceOptions::default().allocation_patience(PATIENCE);
    (backend.clone(), move || TransferManager::new(Device::new(backend.clone(), options.clone())))
}

#[test]
fn what_is_left_of_a_small_limit_can_be_had() {
    let limit = DeviceOptions::default().memory_limit(10_000_000);
    let (rig, data) = (Rig::with(limit, TransferOptions::default()), pattern(5_800_000, 1));
    let _used = rig.holding(&data[..4 * MIB]);
    assert!(rig.read(&rig.holding(&data)) == data);
}

#[test]
fn a_call_that_never_blocks_gets_idle_segments_that_are_each_too_small() {
    let rig = Rig::with(DeviceOptions::default().memory_limit(64 * KIB), tiny_staging());
    let data = pattern(60 * KIB, 1);
    drop([20 * KIB; 3].map(|len| rig.holding(&data[..len])));
    assert!(rig.read(&rig.to_device(owned(&data)).unwrap()) == data);
}

#[test]
fn a_call_that_never_blocks_takes_what_there_is_rather_than_wait_for_a_free() {
    let rig = Rig::with(DeviceOptions::default().memory_limit(64 * KIB), tiny_staging());
    let data = pattern(20 * KIB, 1);
    drop(rig.holding(&[0; 60 * KIB]));
    let _hold = rig.backend.hold_frees();
    assert!(rig.read(&rig.to_device(owned(&data)).unwrap()) == data);
    assert_eq!(rig.calls(Call::Free), 0);
}

#[test]
fn another_logical_devices_cache_is_given_up() {
    let ((_, open), data) = (small_gpu(), pattern(20 * MIB, 1));
    let (first, second) = (open(), open());
    first.to_device(row(&data)).unwrap().definition_event().wait().unwrap();
    let buffer = second.to_device(row(&data)).unwrap();
    buffer.definition_event().wait().unwrap();
    drop(buffer);
    // And back, by a call that never blocks.
    let buffer = first.to_device(owned(&data)).unwrap();
    assert!(bytes_of(&first.from_device(&buffer).unwrap()) == data);
}

#[test]
fn a_second_model_loads_right_after_the_first() {
    let data = pattern(9 * MIB / 4, 1);
    for (shuts_down, drops) in [(true, false), (true, true), (false, true), (false, false)] {
        let ((backend, open), mut kept) = (small_gpu(), Vec::new());
        for _ in 0..3 {
            let manager = open();
            let model: Vec<_> = (0..8).map(|_| manager.to_device(row(&data)).unwrap()).collect();
            drop(model);
            if shuts_down {
                manager.shutdown(Instant::now() + PATIENCE).unwrap();
                let counters = backend.counters();
                assert_eq!((counters.live_device_bytes, counters.live_pinned_bytes), (0, 0));
            }
            kept.extend((!drops).then_some(manager));
        }
    }
}

#[test]
fn a_shutdown_waits_for_slow_frees_until_its_deadline() {
    let rig = Rig::new();
    drop(rig.from_device(&rig.holding(&[1; KIB])).unwrap());
    let hold = rig.backend.hold_frees();
    let early = rig.shutdown(Instant::now() + Duration::from_millis(100));
    assert!(matches!(early, Err(Error::TimedOut)), "{early:?}");
    hold.release();
    rig.shutdown(Instant::now() + PATIENCE).unwrap();
    let (counters, host) = (rig.backend.counters(), rig.stats().device.host);
    assert_eq!((counters.live_device_bytes, counters.live_pinned_bytes, host.reserved), (0, 0, 0));
}

#[test]
fn memory_that_another_managers_transfer_holds_is_waited_for_or_taken() {
    let [old, new] = [1, 2].map(|seed| pattern(20 * KIB, seed));
    for blocks in [true, false] {
        let limits = DeviceOptions::default().memory_limit(32 * KIB).allocation_patience(PATIENCE);
        let rig = Rig::with(limits, tiny_staging());
        let (other, buffer) = (TransferManager::new(rig.device().clone()), rig.holding(&old));
        let (hold, download) = (rig.backend.hold_next(), rig.from_device_async(&buffer));
        drop(buffer);
        settle();
        assert_eq!((rig.stats().running, other.stats().running, other.waits().len()), (1, 0, 0));
        let next = thread::scope(|threads| {
            let next = threads.spawn(|| match blocks {
                true => other.to_device(row(&new)),
                false => other.to_device(owned(&new)),
            });
            settle();
            assert_eq!(next.is_finished(), !blocks);
            hold.release();
            next.join().unwrap().unwrap()
        });
        assert!(bytes_of(&download.wait().unwrap()) == old);
        assert!(rig.read(&next) == new);
    }
}

#[test]
fn a_shutdown_leaves_another_managers_transfers_alone() {
    let rig = Rig::new();
    let (promised, mut producer) = rig.promise(&shape("u8[1]")).unwrap();
    let parked = rig.from_device_async(&promised);
    TransferManager::new(rig.device().clone()).shutdown(Instant::now() + PATIENCE).unwrap();
    producer.fill([], row(&[7])).unwrap();
    assert_eq!(bytes_of(&parked.wait().unwrap()), [7]);
}

#[cfg(target_os = "linux")]
#[test]
fn huge_pages_do_not_take_a_host_device_past_its_limit() {
    let resident = || {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
        line.trim().trim_end_matches(" kB").parse::<usize>().unwrap() * KIB
    };
    // In a child, where all that grows is ours.
    let child = || {
        let data = vec![1; 9 * MIB / 4];
        for limit in [128 * MIB, 30 * MIB] {
            let host = bufferry::Platform::Host.backend(0).unwrap();
            let device = Device::new(host, DeviceOptions::default().memory_limit(limit));
            let (manager, before) = (TransferManager::new(device), resident());
            let kept: Vec<_> = std::iter::from_fn(|| manager.to_device(row(&data)).ok()).collect();
            assert!(kept.len() * data.len() > limit * 3 / 4);
            assert!(resident() - before < limit * 9 / 8);
            drop(kept);
            manager.trim();
        }
    };
    stand_in::rerun(|_| {}, child);
}
