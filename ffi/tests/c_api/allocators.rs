//! A runtime's allocator on the stand-in driver, with its copies held and its device lost.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use bufferry::{Address, Backend, Literal, MemoryKind, Platform};
use bufferry_ffi::c::*;
use stand_in::StandIn;

use crate::faults::{download, upload};
use crate::{Released, assert_refused, eventually, made, outcome, sized};

struct Arena {
    backend: Arc<dyn Backend>,
    live: AtomicUsize,
    released: *mut c_void,
}

unsafe extern "C" fn allocate(
    arena: *mut c_void,
    size: usize,
    _: usize,
    address: *mut u64,
) -> Option<Box<BufferryError>> {
    let arena = unsafe { &*arena.cast::<Arena>() };
    unsafe { *address = arena.backend.allocate(MemoryKind::Device, size).unwrap().0 };
    arena.live.fetch_add(1, SeqCst);
    None
}

unsafe extern "C" fn deallocate(arena: *mut c_void, address: u64, size: usize) {
    let arena = unsafe { &*arena.cast::<Arena>() };
    // The stand-in aborts if queued work still uses it.
    _ = unsafe { arena.backend.free(MemoryKind::Device, Address(address), size) };
    arena.live.fetch_sub(1, SeqCst);
}

unsafe extern "C" fn release(arena: *mut c_void, may_be_in_use: bool) {
    unsafe { Released::callback((*arena.cast::<Arena>()).released, may_be_in_use) };
}

fn arena() -> (&'static Arena, BufferryAllocator, Released) {
    let ((released, sender), backend) = (Released::new(), Platform::Cuda.backend(0).unwrap());
    let arena = &*Box::leak(Box::new(Arena { backend, live: 0.into(), released: sender }));
    let data = ptr::from_ref(arena).cast_mut().cast();
    let allocator = made(|out| unsafe {
        bufferry_allocator_new(Some(allocate), Some(deallocate), Some(release), data, out)
    });
    (arena, allocator.unwrap(), released)
}

fn manager_of(device: BufferryDevice) -> BufferryManager {
    made(|out| unsafe { bufferry_manager_new(Some(&device), ptr::null(), out) }).unwrap()
}

fn open(options: BufferryDeviceOptions) -> BufferryManager {
    let device = made(|out| unsafe { bufferry_device_open(c"cuda".as_ptr(), 0, &options, out) });
    manager_of(device.unwrap())
}

#[test]
fn memory_goes_back_after_its_copy_and_the_allocator_after_its_last_device() {
    StandIn::new().rerun(|| {
        let (arena, allocator, released) = arena();
        let options = BufferryDeviceOptions { allocator: &allocator, ..sized() };
        let (first, second) = (open(options), open(options));
        drop(allocator);

        let hold = stand_in::hold();
        drop((upload(&first, &mut [1; 100]).unwrap(), first));
        released.assert_not_yet();
        assert_eq!(arena.live.load(SeqCst), 1);
        drop(hold);
        eventually(|| arena.live.load(SeqCst) == 0);

        released.assert_not_yet();
        let buffer = upload(&second, &mut [2]).unwrap();
        assert_eq!((download(&second, &buffer).unwrap(), arena.live.load(SeqCst)), (vec![2], 1));
        drop((buffer, second));
        assert!(!released.wait());
        assert_eq!(arena.live.load(SeqCst), 0);
    });
}

#[test]
fn a_lost_device_keeps_its_memory_and_warns_both_the_allocator_and_the_context() {
    StandIn::new().rerun(|| {
        let ((arena, allocator, released), (context_released, data)) = (arena(), Released::new());
        let options = BufferryDeviceOptions { allocator: &allocator, ..sized() };
        let (context, release) = (arena.backend.address_space().0, Some(Released::callback as _));
        let device = made(|out| unsafe {
            bufferry_device_adopt_cuda_context(context, &options, release, data, out)
        });
        let manager = manager_of(device.unwrap());
        stand_in::fail_copy_late(1);
        let buffer = manager.0.to_device(Literal::scalar(&1u8)).unwrap();
        buffer.definition_event().wait().unwrap_err();
        drop((buffer, manager, allocator));
        assert!(released.wait() && context_released.wait());
        assert_eq!(arena.live.load(SeqCst), 1);
    });
}

#[test]
fn the_patience_of_a_full_pool_is_the_one_that_was_set() {
    StandIn::new().rerun(|| {
        for (patience, code) in [(1, BUFFERRY_OUT_OF_MEMORY), (-1, BUFFERRY_TIMED_OUT)] {
            let manager = open(BufferryDeviceOptions {
                memory_limit: 1 << 20,
                allocation_patience_ns: patience,
                ..sized()
            });
            let (_hold, shape) = (stand_in::hold(), BufferryShape(crate::shape("u8[1048576]")));
            drop(manager.0.allocate_zeroed(&shape.0).unwrap());
            // The default patience would outlast this deadline.
            let soon = made(|out| bufferry_manager_with_deadline(Some(&manager), 2e9 as i64, out));
            let refused =
                made(|out| bufferry_buffer_allocate(soon.as_ref().ok(), Some(&shape), out));
            assert_refused(refused, code, "");
        }
    });
}

#[test]
fn a_drivers_failure_keeps_its_number_and_a_failed_free_is_told_once() {
    StandIn::new().rerun(|| {
        let (manager, mut buffer) = (open(sized()), ptr::null_mut());
        let shape = BufferryShape(crate::shape("u8[100]"));
        stand_in::fail("cuMemAlloc", 1, stand_in::code::INVALID_VALUE);
        let error = bufferry_buffer_allocate(Some(&manager), Some(&shape), Some(&mut buffer));
        assert_eq!(bufferry_error_driver_code(error.as_deref()), stand_in::code::INVALID_VALUE);

        drop(manager.0.allocate(&shape.0).unwrap());
        stand_in::fail("cuMemFree", 1, stand_in::code::INVALID_VALUE);
        manager.0.trim();
        let device = manager.0.device().clone().into();
        let take = || outcome(bufferry_device_take_cleanup_faults(Some(&device)));
        assert_refused(take(), BUFFERRY_DEVICE_FAILED, "cuMemFree");
        take().unwrap();
        outcome(bufferry_device_check(Some(&device))).unwrap();

        stand_in::fail_copy_late(1);
        download(&manager, &upload(&manager, &mut [1]).unwrap()).unwrap_err();
        assert_refused(outcome(bufferry_device_check(Some(&device))), BUFFERRY_DEVICE_LOST, "");
    });
}
