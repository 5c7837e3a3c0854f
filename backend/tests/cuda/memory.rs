//! What the pools ask of the driver.

use bufferry_backend::{Device, FaultKind, MemoryKind, Platform};
use stand_in::{code, counters, fail};

use crate::with_stand_in;

const MIB: usize = 1 << 20;

fn open() -> Device {
    Device::open(Platform::Cuda, 0).unwrap()
}

fn pinning_calls() -> [u64; 4] {
    ["cuMemHostRegister", "cuMemHostUnregister", "cuMemHostAlloc", "cuMemFreeHost"]
        .map(|function| counters().calls(function))
}

#[test]
fn a_models_tensors_take_a_dozen_allocations() {
    with_stand_in(|| {
        let (device, len) = (open(), 768 * 768 * 4);
        let pool = device.memory(MemoryKind::Device);
        let tensors: Vec<_> = (0..300).map(|_| pool.allocate(len).unwrap()).collect();
        assert!(counters().calls("cuMemAlloc") <= 12);
        assert!(counters().live.device_bytes < 300 * len * 11 / 10);
        drop(tensors);
        device.trim();
        assert_eq!(counters().live.device_bytes, 0);
    });
}

#[test]
fn pinned_segments_are_registered() {
    with_stand_in(|| {
        let device = open();
        let block = device.memory(MemoryKind::PinnedHost).allocate(40 * MIB).unwrap();
        unsafe { block.address().as_ptr().write_bytes(1, block.size()) };
        assert_eq!(counters().live.pinned_bytes, 40 * MIB);
        drop(block);
        device.trim();
        assert_eq!((pinning_calls(), counters().live.pinned_bytes), ([1, 1, 0, 0], 0));
    });
}

#[test]
fn the_driver_allocates_what_it_will_not_register() {
    with_stand_in(|| {
        let device = open();
        let pool = device.memory(MemoryKind::PinnedHost);
        fail("cuMemHostRegister_v2", 1, code::INVALID_VALUE);
        drop(pool.allocate(4 * MIB).unwrap());
        device.trim();
        assert_eq!((pinning_calls(), counters().live.pinned_bytes), ([1, 0, 1, 1], 0));

        fail("cuMemHostRegister_v2", 1, code::ILLEGAL_ADDRESS);
        let lost = pool.allocate(4 * MIB).unwrap_err();
        assert!(
            matches!(lost, bufferry_backend::DeviceError::Fault(it) if it.kind() == FaultKind::Lost)
        );
        assert_eq!(pinning_calls(), [2, 0, 1, 1]);
    });
}

#[test]
fn another_backend_of_the_gpu_gives_up_its_cache() {
    with_stand_in(|| {
        let (first, second) = (open(), open());
        drop(first.memory(MemoryKind::Device).allocate(4 * MIB).unwrap());
        fail("cuMemAlloc_v2", 1, code::OUT_OF_MEMORY);
        let _block = second.memory(MemoryKind::Device).allocate(6 * MIB).unwrap();
        assert_eq!((first.stats().memory.reserved, counters().live.device_bytes), (0, 6 * MIB));
    });
}
