//! Whatever the caller lends comes back at a point that it can know.

use std::ffi::c_void;
use std::ptr;
use std::sync::mpsc::channel;

use bufferry::testing::Call;
use bufferry::{FaultKind, Literal, Priority, TransferOptions};
use bufferry_ffi::c::*;

use crate::tensor::{Exported, address, counting};
use crate::{
    Outcome, PATIENCE, Released, assert_refused, discrete, host, made, on_cuda, outcome, shape,
};

fn device_of(manager: &BufferryManager) -> BufferryDevice {
    manager.0.device().clone().into()
}

/// Imports 8 bytes with no release callback.
fn import(manager: &BufferryManager, start: u64) -> BufferryBuffer {
    let (shape, nothing) = (BufferryShape(shape("u8[8]")), ptr::null_mut());
    made(|out| unsafe {
        bufferry_import(Some(manager), Some(&shape), &start, 1, None, None, nothing, out)
    })
    .unwrap()
}

fn reclaim(device: &BufferryDevice, start: u64, size: usize, timeout_ns: i64) -> Outcome<()> {
    outcome(bufferry_reclaim(Some(device), start, size, timeout_ns))
}

#[test]
fn imported_memory_is_reclaimed_after_its_last_copy() {
    on_cuda(|manager| {
        let (device, owner) = (device_of(manager), counting(manager, &shape("u8[8]")));
        owner.0.definition_event().wait().unwrap();
        let (start, hold) = (address(&owner.0), stand_in::hold());
        let _copy = manager.0.copy(&import(manager, start).0).to(&manager.0).unwrap();
        stand_in::settle();
        assert_refused(reclaim(&device, start + 7, 9, 0), BUFFERRY_TIMED_OUT, "");
        reclaim(&device, start + 8, 9, 0).unwrap();
        drop(hold);
        reclaim(&device, start, 8, BUFFERRY_FOREVER).unwrap();
    });
}

#[test]
fn memory_that_a_lost_device_may_touch_is_never_reclaimed() {
    on_cuda(|manager| {
        let owner = counting(manager, &shape("u8[8]"));
        owner.0.definition_event().wait().unwrap();
        let start = address(&owner.0);
        stand_in::fail_copy_late(1);
        let _copy = manager.0.copy(&import(manager, start).0).to(&manager.0);
        let reclaimed = reclaim(&device_of(manager), start, 8, BUFFERRY_FOREVER);
        assert_refused(reclaimed, BUFFERRY_DEVICE_LOST, "");
    });
}

#[test]
fn a_callback_does_not_wait_for_memory_that_comes_back_behind_it() {
    let (manager, mut bytes) = (host(), [0u8; 8]);
    let (device, start) = (device_of(&manager), bytes.as_mut_ptr() as u64);
    let (buffer, (sender, answer)) = (import(&manager, start), channel());
    let ready = buffer.0.definition_event();
    ready.on_ready(move |_| _ = sender.send(reclaim(&device, start, 8, BUFFERRY_FOREVER)));
    assert_refused(answer.recv_timeout(PATIENCE).unwrap(), BUFFERRY_WOULD_DEADLOCK, "callback");
}

#[test]
fn a_lost_device_gives_a_host_functions_data_back_and_never_runs_it() {
    unsafe extern "C" fn never(_: *mut c_void) {
        std::process::abort();
    }
    let (backend, manager) = discrete(TransferOptions::default());
    let device = device_of(&manager);
    let stream = BufferryStream(manager.0.device().create_stream(Priority::Default).unwrap());
    let (hold, (released, data)) = (stream.0.hold().unwrap(), Released::new());
    let (on, release) = (Some(&stream), Some(Released::callback as _));
    outcome(unsafe {
        bufferry_stream_run_on_host_with_release(Some(&device), on, Some(never), release, data)
    })
    .unwrap();
    released.assert_not_yet();

    backend.inject(Call::Enqueue, 1, FaultKind::Lost);
    _ = manager.0.to_device(Literal::scalar(&1u8));
    assert!(!released.wait());
    hold.release();
    stand_in::settle();
}

#[test]
fn a_kept_tensor_or_launch_stalls_nothing_on_a_lost_device() {
    let (backend, manager) = discrete(TransferOptions::default());
    let stream = manager.0.device().create_stream(Priority::Default).unwrap();
    let mut exported = counting(&manager, &shape("u8[]{:S(6)}"));
    let _tensor = Exported::new(&manager, &exported, 0, None).unwrap();
    let write = manager.0.to_device_into(Literal::scalar(&1u8), &mut exported.0).unwrap();
    let mut launch = manager.0.launch(&stream).unwrap();
    let output = launch.output(&shape("u8[]")).unwrap();
    let read = manager.0.from_device_async(&launch.take_output(&output).unwrap());

    backend.inject(Call::Enqueue, 1, FaultKind::Lost);
    _ = manager.0.to_device(Literal::scalar(&1u8));
    for parked in [write.event(), read.event()] {
        let parked = BufferryEvent(parked.clone());
        let waited = bufferry_event_wait(Some(&parked), PATIENCE.as_nanos() as i64);
        assert_refused(outcome(waited), BUFFERRY_DEVICE_LOST, "");
    }
}

#[test]
fn a_context_that_a_lost_device_keeps_is_released_with_a_warning() {
    stand_in::StandIn::new().rerun(|| {
        let runtime = bufferry::Platform::Cuda.backend(0).unwrap();
        let (context, (released, data)) = (runtime.address_space().0, Released::new());
        let device = made(|out| unsafe {
            bufferry_device_adopt_cuda_context(
                context,
                ptr::null(),
                Some(Released::callback),
                data,
                out,
            )
        });
        let manager =
            made(|out| unsafe { bufferry_manager_new(Some(&device.unwrap()), ptr::null(), out) })
                .unwrap();
        stand_in::fail_copy_late(1);
        let buffer = manager.0.to_device(Literal::scalar(&1u8)).unwrap();
        buffer.definition_event().wait().unwrap_err();
        drop((buffer, manager));
        assert!(released.wait());
    });
}
