//! Limits, reuse and clean-up of pooled memory.

use std::thread;

use bufferry_backend::testing::Call;
use bufferry_backend::{DeviceError, FaultKind};

use crate::*;

const MIB: usize = 1 << 20;

#[test]
fn a_full_pool_says_what_to_change() {
    let (_, device) = open_with(DeviceOptions::default().memory_limit(MIB).pinned_limit(MIB));
    for (kind, setting) in [(MemoryKind::Device, "memory"), (MemoryKind::PinnedHost, "pinned")] {
        let pool = device.memory(kind);
        let _half = pool.allocate(MIB / 2).unwrap();
        assert_eq!(
            pool.allocate(MIB).unwrap_err().to_string(),
            format!(
                "out of {kind} memory on host:0: asked for 1048576 bytes with 524288 in use; \
                 the limit is 1048576 (DeviceOptions::{setting}_limit)"
            )
        );
        assert!(matches!(pool.allocate(usize::MAX), Err(DeviceError::OutOfMemory(_))));
        assert_eq!(pool.allocate(MIB / 2).unwrap().size(), MIB / 2);
    }
}

#[test]
fn rounding_is_slight_and_unseen() {
    let (backend, device) = open();
    let block = device.memory(MemoryKind::PinnedHost).allocate(65 * MIB).unwrap();
    assert_eq!((block.size(), backend.counters().live_pinned_bytes), (65 * MIB, 66 * MIB));
}

#[test]
fn a_block_is_reused_only_after_all_its_uses() {
    let (_, device) = open();
    let (first, streams) = (block(&device, 512), [stream(&device), stream(&device)]);
    let [hold, last_hold] = streams.each_ref().map(|stream| stream.hold().unwrap());
    let uses = streams.each_ref().map(|stream| fill(stream, &first, 1));
    let address = first.address();
    drop((first, hold));
    uses[0].wait().unwrap();
    let second = block(&device, 512);
    assert_ne!(second.address(), address);
    last_hold.release();
    uses[1].wait().unwrap();
    assert_eq!(block(&device, 512).address(), address);
}

#[test]
fn trim_spares_a_busy_block_and_the_statistics_add_up() {
    let (backend, device) = open();
    let (stream, _live) = (stream(&device), block(&device, 256));
    let (busy, hold) = (block(&device, 2 * MIB), stream.hold().unwrap());
    let filled = fill(&stream, &busy, 1);
    drop((block(&device, 100 * MIB), busy));
    drop(block(&device, 100 * MIB));
    let (stats, reserved) = (device.stats().memory, backend.counters().live_device_bytes);
    assert_eq!((stats.in_use, stats.busy, stats.reserved), (256, 2 * MIB, reserved));
    assert_eq!(stats.in_use + stats.busy + stats.idle, reserved);
    assert_eq!((stats.allocations, stats.backend_allocations), (4, 3));
    assert_eq!(stats.peak_in_use, 102 * MIB + 256);
    assert_eq!(device.trim(), 100 * MIB);
    assert_eq!(backend.counters().live_device_bytes, reserved - 100 * MIB);
    hold.release();
    filled.wait().unwrap();
    assert_eq!(device.trim(), reserved - 102 * MIB);
    let stats = device.stats().memory;
    assert_eq!(
        (stats.idle, stats.reserved, stats.peak_reserved),
        (2 * MIB - 256, 2 * MIB, reserved)
    );
}

/// A device whose whole memory is in one dropped block, which a held stream still uses.
fn full_of_busy_memory(patience: Duration) -> (Device, bufferry_backend::testing::Hold) {
    let options = DeviceOptions::default().memory_limit(MIB).allocation_patience(patience);
    let (backend, device) = open_with(options);
    let hold = backend.hold_next();
    fill(&stream(&device), &block(&device, MIB), 1);
    (device, hold)
}

#[test]
fn a_full_pool_waits_for_a_busy_block() {
    let (device, hold) = full_of_busy_memory(Duration::MAX);
    let allocator = thread::spawn(move || block(&device, MIB / 2).size());
    settle();
    assert!(!allocator.is_finished());
    hold.release();
    assert_eq!(allocator.join().unwrap(), MIB / 2);
}

#[test]
fn a_full_pool_does_not_wait_for_ever() {
    let (device, _hold) = full_of_busy_memory(MOMENT);
    let refusal = device.memory(MemoryKind::Device).allocate(1).unwrap_err();
    assert!(matches!(refusal, DeviceError::OutOfMemory(request) if request.in_use == MIB));
}

#[test]
fn the_drivers_refusal_empties_the_cache_before_it_is_passed_on() {
    let backend = Arc::new(TestBackend::discrete_host(0).capacity(4 * MIB));
    let device = Device::new(backend.clone(), DeviceOptions::default());
    drop(block(&device, 256));
    let _kept = block(&device, 4 * MIB);
    assert_eq!(backend.counters().live_device_bytes, 4 * MIB);
    let refusal = device.memory(MemoryKind::Device).allocate(2 * MIB).unwrap_err().to_string();
    assert!(refusal.contains("within the limit") && refusal.contains("is full"), "{refusal}");
    assert_eq!(device.stats().memory.reserved, 4 * MIB);
}

#[test]
fn the_cache_shrinks_to_its_limit_unasked() {
    let (backend, device) = open_with(DeviceOptions::default().cache_limit(1024));
    let (stream, hold) = (stream(&device), backend.hold_next());
    for block in [(); 4].map(|()| block(&device, 1024)) {
        fill(&stream, &block, 1);
    }
    settle();
    assert_eq!(backend.counters().live_device_bytes, 4096);
    hold.release();
    eventually(|| backend.counters().live_device_bytes == 1024);
}

#[test]
fn a_failed_free_is_not_blamed_on_the_next_call() {
    let (backend, device) = open_with(DeviceOptions::default().memory_limit(1024));
    drop(block(&device, 1024));
    backend.inject(Call::Free, 1, FaultKind::Failed);
    assert_eq!(fill(&stream(&device), &block(&device, 512), 1).wait(), Ok(()));
    let faults: Vec<_> = device.take_cleanup_faults().iter().map(Fault::to_string).collect();
    assert_eq!(faults, ["injected fault in Free"]);
    assert!(device.take_cleanup_faults().is_empty());
}

#[test]
fn memory_that_a_lost_device_may_touch_is_leaked_with_its_backend() {
    let (backend, device) = open();
    let hold = backend.hold_next();
    let filled = fill(&stream(&device), &block(&device, 1024), 1);
    // In a segment of its own.
    drop(block(&device, 2 * MIB));
    backend.inject(Call::Poll, 1, FaultKind::Lost);
    assert!(filled.wait().unwrap_err().is_fatal());
    drop((filled, device));
    eventually(|| backend.counters().calls(Call::Free) == 1);
    hold.release();
    settle();
    assert_eq!((backend.counters().calls(Call::Free), Arc::strong_count(&backend)), (1, 2));
}

#[test]
fn another_devices_loss_does_not_stop_a_pool_from_waiting() {
    let (device, hold) = {
        let (backend, device) = open_with(DeviceOptions::default().memory_limit(2048));
        (device, backend.hold_next())
    };
    let (other_backend, other) = open();
    let (other_stream, stranded) = (stream(&other), block(&device, 1024));
    let _other_hold = other_stream.hold().unwrap();
    stranded.note_use(&other_stream.tail());
    other_backend.inject(Call::Poll, 1, FaultKind::Lost);
    drop(stranded);
    fill(&stream(&device), &block(&device, 1024), 1);
    let allocator = thread::spawn(move || block(&device, 1024).size());
    settle();
    hold.release();
    assert_eq!(allocator.join().unwrap(), 1024);
}
