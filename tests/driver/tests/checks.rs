//! Other tests assert that these counters stay at zero, so each must be seen to move.

#![cfg(target_os = "linux")]
#![allow(clippy::undocumented_unsafe_blocks, reason = "the driver checks what it is given")]

use std::os::unix::process::ExitStatusExt;
use std::{env, ptr};

use cudarc::driver::sys::{self, CUresult::*};
use stand_in::{StandIn, counters};

const NULL_STREAM: sys::CUstream = ptr::null_mut();

/// Starts the driver, and allocates 64 bytes of device memory.
fn start() -> sys::CUdeviceptr {
    let (mut context, mut address) = (ptr::null_mut(), 0);
    unsafe {
        sys::cuInit(0).result().unwrap();
        sys::cuDevicePrimaryCtxRetain(&mut context, 0).result().unwrap();
        sys::cuCtxSetCurrent(context).result().unwrap();
        sys::cuMemAlloc_v2(&mut address, 64).result().unwrap();
    }
    address
}

#[test]
fn wasteful_calls_are_counted() {
    StandIn::new().rerun(|| unsafe {
        let (device, pageable, mut pinned) = (start(), [0u8; 64], ptr::null_mut());
        sys::cuMemHostAlloc(&mut pinned, 64, sys::CU_MEMHOSTALLOC_WRITECOMBINED).result().unwrap();
        let hold = stand_in::hold();
        for (from, len) in [(pageable.as_ptr().cast(), 64), (pinned.cast_const(), 64), (pinned, 0)]
        {
            sys::cuMemcpyHtoDAsync_v2(device, from, len, NULL_STREAM).result().unwrap();
        }
        drop(hold);
        sys::cuStreamSynchronize(NULL_STREAM).result().unwrap();
        let seen = counters();
        assert_eq!((seen.copies, seen.pageable_copies, seen.zero_byte_calls), (3, 1, 1));
        assert_eq!((seen.write_combined_allocations, seen.unportable_allocations), (1, 1));
        assert_eq!((seen.peak_copies_in_flight, seen.live.copies), (3, 0));
        stand_in::reset_counters();
        assert_eq!((counters().total_calls(), counters().peak_pinned_bytes), (0, 64));
    });
}

#[test]
fn a_free_bus_finishes_at_once_and_moves_nothing() {
    StandIn::new().free_bus().rerun(|| unsafe {
        let (device, mut host, mut event) = (start(), [7u8; 64], ptr::null_mut());
        let (before, _hold) = (counters(), stand_in::hold());
        assert_eq!((before.calls("cuMemAlloc"), before.live.device_bytes), (1, 64));
        let codes = [
            sys::cuEventCreate(&mut event, 0),
            sys::cuMemsetD8Async(device, 0, 64, NULL_STREAM),
            sys::cuMemcpyDtoHAsync_v2(host.as_mut_ptr().cast(), device, 64, NULL_STREAM),
            sys::cuEventRecord(event, NULL_STREAM),
            sys::cuStreamWaitEvent(NULL_STREAM, event, 0),
            sys::cuEventQuery(event),
            sys::cuStreamSynchronize(NULL_STREAM),
        ];
        assert_eq!((codes, host), ([CUDA_SUCCESS; 7], [7; 64]));
        assert_eq!(counters().total_calls(), before.total_calls());
    });
}

#[test]
fn only_a_fatal_failure_sticks() {
    StandIn::new().rerun(|| {
        let device = start();
        stand_in::fail("cuMemsetD8Async", 2, stand_in::code::INVALID_VALUE);
        stand_in::fail(stand_in::ANY_CALL, 4, stand_in::code::ILLEGAL_ADDRESS);
        let codes = [(); 5].map(|()| unsafe { sys::cuMemsetD8Async(device, 0, 1, NULL_STREAM) });
        let fatal = CUDA_ERROR_ILLEGAL_ADDRESS;
        assert_eq!(codes, [CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE, CUDA_SUCCESS, fatal, fatal]);
    });
}

#[test]
fn misuse_aborts_the_process() {
    const MISUSE: &str = "STAND_IN_TEST_MISUSE";
    const SIGABRT: i32 = 6;
    if let Ok(misuse) = env::var(MISUSE) {
        let (device, _hold) = (start(), stand_in::hold());
        let len = if misuse == "not in one allocation" { 65 } else { 64 };
        unsafe { sys::cuMemsetD8Async(device, 0, len, NULL_STREAM) }.result().unwrap();
        let offset = u64::from(misuse == "no Device memory starts at");
        unsafe { sys::cuMemFree_v2(device + offset) }.result().unwrap();
        return;
    }
    let driver = StandIn::new();
    for misuse in
        ["not in one allocation", "freed while queued work uses it", "no Device memory starts at"]
    {
        let mut child = driver.command(env::current_exe().unwrap());
        let output = child.arg("misuse_aborts").env(MISUSE, misuse).output().unwrap();
        assert_eq!(output.status.signal(), Some(SIGABRT));
        assert!(String::from_utf8_lossy(&output.stderr).contains(misuse));
    }
}
