//! Imported memory, pinning in place, and a runtime's allocator.

use std::sync::mpsc::{self, Receiver};

use bufferry_backend::testing::Call;
use bufferry_backend::{Address, Allocator, Backend, DeviceError, FaultKind, Released};

use crate::*;

/// A release callback that checks its thread, and where it reports.
fn callback(device: &Device) -> (impl FnOnce(Released) + Send + 'static, Receiver<Released>) {
    let (callbacks, (report, reports)) = (device.callbacks().clone(), mpsc::channel());
    let release = move |released| {
        assert!(callbacks.is_current());
        _ = report.send(released);
    };
    (release, reports)
}

fn memory(len: usize) -> *mut u8 {
    vec![0; len].leak().as_mut_ptr()
}

fn import(
    device: &Device,
    start: Address,
    len: usize,
) -> (Result<Block, DeviceError>, Receiver<Released>) {
    let (release, reports) = callback(device);
    (unsafe { device.import_memory(MemoryKind::Device, start, len, release) }, reports)
}

fn pin(
    device: &Device,
    start: *mut u8,
    len: usize,
) -> (Result<Block, DeviceError>, Receiver<Released>) {
    let (release, reports) = callback(device);
    (unsafe { device.pin(start, len, release) }, reports)
}

#[test]
fn imported_memory_is_released_after_its_last_use() {
    let (backend, device) = open();
    let start = memory(64);
    let (block, released) = import(&device, Address::of_host(start), 64);
    let hold = backend.hold_next();
    fill(&stream(&device), &block.unwrap(), 9);
    drop(device);
    settle();
    assert!(released.try_recv().is_err());
    hold.release();
    assert_eq!(released.recv_timeout(PATIENCE), Ok(Released::Unused));
    assert_eq!(unsafe { start.cast::<[u8; 64]>().read() }, [9; 64]);
    eventually(|| Arc::strong_count(&backend) == 1);
}

#[test]
fn the_lender_is_told_of_a_lost_device() {
    let (backend, device) = open();
    let (block, released) = import(&device, Address::of_host(memory(64)), 64);
    let _hold = backend.hold_next();
    fill(&stream(&device), &block.unwrap(), 9);
    backend.inject(Call::CreateStream, 1, FaultKind::Lost);
    device.create_stream(Priority::Default).unwrap_err();
    let told = released.recv_timeout(PATIENCE).unwrap();
    assert!(matches!(told, Released::MayBeInUse(fault) if fault.is_fatal()));
}

#[test]
fn a_range_that_cannot_be_is_refused_and_released() {
    let (_, device) = open();
    for (start, len) in [(Address(0), 1), (Address(4096), usize::MAX)] {
        let (block, released) = import(&device, start, len);
        assert_eq!(block.unwrap_err(), DeviceError::InvalidRange { start, len });
        assert_eq!(released.recv_timeout(PATIENCE), Ok(Released::Unused));
    }
    assert_eq!(pin(&device, std::ptr::null_mut(), 0).0.unwrap().size(), 0);
}

#[test]
fn a_pinned_range_is_unpinned_once_after_its_last_copy() {
    let (backend, device) = open();
    let (start, target) = (memory(256), block(&device, 64));
    let (pinned, released) = pin(&device, start, 256);
    let from = Address::of_host(start).offset(192);
    assert!(device.is_pinned(from, 64));
    assert!(!device.is_pinned(from, 65) && !device.is_pinned(from, usize::MAX));
    let found = device.pinned_block(from, 64).unwrap();
    drop(pinned);
    assert!(!device.is_pinned(from, 64));

    let hold = backend.hold_next();
    let upload = Op::Upload { from, to: target.address(), len: 64 };
    found.note_use(&unsafe { stream(&device).submit(&nothing(), &[upload]) }.unwrap());
    drop(found);
    settle();
    assert!(released.try_recv().is_err());
    assert_eq!(backend.counters().calls(Call::Unpin), 0);
    hold.release();
    // Pinning again waits for the unpinning that is under way.
    let _again = pin(&device, start, 256).0.unwrap();
    assert_eq!(released.recv_timeout(PATIENCE), Ok(Released::Unused));
    assert_eq!((backend.counters().calls(Call::Unpin), backend.counters().pageable_copies), (1, 0));
}

#[test]
fn pins_may_touch_but_not_overlap() {
    let (backend, device) = open();
    let start = memory(300);
    let pin = |at, len| pin(&device, unsafe { start.add(at) }, len).0;
    let _middle = pin(100, 100).unwrap();
    for (at, len) in [(100, 100), (0, 101), (199, 2), (150, 1), (0, 300)] {
        assert!(matches!(pin(at, len), Err(DeviceError::AlreadyPinned { .. })), "{at}, {len}");
    }
    backend.inject(Call::Pin, 1, FaultKind::Failed);
    assert!(matches!(pin(0, 100), Err(DeviceError::Fault(_))));
    let _neighbours = [pin(0, 100).unwrap(), pin(200, 100).unwrap()];
    assert_eq!(backend.counters().live_pinned_bytes, 300);
}

#[test]
fn a_found_block_keeps_pooled_memory_from_reuse() {
    let (_, device) = open();
    let allocate = || device.memory(MemoryKind::PinnedHost).allocate(512).unwrap();
    let owner = allocate();
    let start = owner.address();
    let found = device.pinned_block(start.offset(10), 10).unwrap();
    drop(owner);
    let other = allocate();
    assert_ne!(other.address(), start);
    drop(found);
    assert_eq!(allocate().address(), start);
}

/// Lends a backend's memory, `skew` bytes from where it should be.
#[derive(Debug)]
struct Runtime {
    backend: TestBackend,
    skew: u64,
}

unsafe impl Allocator for Runtime {
    fn allocate(&self, len: usize, _alignment: usize) -> Result<Address, Fault> {
        assert!(len < 4096, "too much");
        self.backend.allocate(MemoryKind::Device, len).map(|start| Address(start.0 + self.skew))
    }

    unsafe fn free(&self, start: Address, len: usize) {
        unsafe { self.backend.free(MemoryKind::Device, Address(start.0 - self.skew), len) }
            .unwrap();
    }
}

fn with_allocator(skew: u64) -> (Arc<Runtime>, Arc<TestBackend>, Device) {
    let runtime = Arc::new(Runtime { backend: TestBackend::discrete_host(0), skew });
    let (backend, device) = open_with(DeviceOptions::default().allocator(runtime.clone()));
    (runtime, backend, device)
}

#[test]
fn a_runtimes_allocator_gets_its_memory_back_when_the_work_has_stopped() {
    let (runtime, backend, device) = with_allocator(0);
    let hold = backend.hold_next();
    let filled = fill(&stream(&device), &block(&device, 256), 1);
    settle();
    assert_eq!(runtime.backend.counters().live_device_bytes, 256);
    hold.release();
    eventually(|| runtime.backend.counters().live_device_bytes == 0);
    assert_eq!((filled.wait(), backend.counters().calls(Call::AllocateDevice)), (Ok(()), 0));
}

#[test]
fn a_panic_in_a_free_or_a_release_harms_no_other_block() {
    let (runtime, _, device) = with_allocator(0);
    runtime.backend.inject(Call::Free, 1, FaultKind::Failed);
    drop([block(&device, 256), block(&device, 256)]);
    eventually(|| device.stats().memory.reserved == 0);
    assert_eq!(runtime.backend.counters().live_device_bytes, 256);
    assert!(device.take_cleanup_faults()[0].to_string().starts_with("the allocator panicked"));

    let start = memory(64);
    drop(unsafe { device.pin(start, 64, |_| panic!("a bug in a release")) }.unwrap());
    let (again, reports) = pin(&device, start, 64);
    drop(again.unwrap());
    assert!(reports.recv_timeout(PATIENCE).is_ok());
}

#[test]
fn a_faulty_allocator_gives_errors() {
    let (runtime, _, device) = with_allocator(8);
    let refusal = |len| device.memory(MemoryKind::Device).allocate(len).unwrap_err().to_string();
    assert!(refusal(256).contains("not aligned to 256 bytes"));
    assert_eq!(refusal(4096), "the allocator panicked: too much");
    assert_eq!(
        (runtime.backend.counters().live_device_bytes, device.stats().memory.reserved),
        (0, 0)
    );
}
