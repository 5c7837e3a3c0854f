//! The CUDA backend, against the machine's driver if it has one and against the stand-in otherwise. Cases that
//! count calls or inject faults always use the stand-in.

#![cfg(all(feature = "cuda", target_os = "linux", not(loom)))]
#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "each test keeps its memory and handles until their work has stopped"
)]

mod backend;
#[path = "../cuda_support/mod.rs"]
mod cuda_support;
mod device;
#[cfg(feature = "cudarc-interop")]
mod interop;
mod kernel;
mod memory;
mod nvtx;
mod panics;
mod pinning;

use std::{env, ptr};

use bufferry_backend::cuda;
use cudarc::driver::sys;
use stand_in::StandIn;

/// Each test gets a process of its own, since holds, captures and counters affect all of one.
fn with_driver(body: impl FnOnce()) {
    let required = env::var_os("BUFFERRY_BACKEND").is_some_and(|name| name == "cuda");
    if stand_in::is_rerun() || required || cuda::device_count().is_ok() {
        stand_in::rerun(|_| {}, body);
    } else {
        with_stand_in(body);
    }
}

fn with_stand_in(body: impl FnOnce()) {
    StandIn::new().shuffled(1).rerun(body);
}

fn current_context() -> sys::CUcontext {
    let mut context = ptr::null_mut();
    unsafe { sys::cuCtxGetCurrent(&mut context) }.result().unwrap();
    context
}

/// Makes a device's primary context current, as a host runtime would.
fn bind(ordinal: usize) -> sys::CUcontext {
    let mut context = ptr::null_mut();
    unsafe { sys::cuDevicePrimaryCtxRetain(&mut context, ordinal as i32) }.result().unwrap();
    unsafe { sys::cuCtxSetCurrent(context) }.result().unwrap();
    context
}
