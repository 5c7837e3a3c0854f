//! What belongs to the calling thread: its stack of contexts and its capture mode.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::{AtomicU64, Ordering};

use cudarc::driver::sys::{CUcontext, CUstreamCaptureMode};

use super::{DEVICES, Outcome, free_bus, require, violation};
use crate::code;

/// Each device has one context, its primary one.
const FIRST_CONTEXT: usize = 0xC000;
const DEEPEST_STACK: usize = 8;
pub const GLOBAL: u32 = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL as u32;
pub const RELAXED: u32 = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as u32;

// None has a destructor, so all still work while their thread exits.
thread_local! {
    static STACK: Cell<([usize; DEEPEST_STACK], usize)> = const { Cell::new(([0; DEEPEST_STACK], 0)) };
    static CAPTURE_MODE: Cell<u32> = const { Cell::new(0) };
    static ID: Cell<u64> = const { Cell::new(0) };
    static IN_HOST_FUNCTION: Cell<bool> = const { Cell::new(false) };
}

pub fn device(ordinal: c_int) -> Outcome<usize> {
    usize::try_from(ordinal).ok().filter(|device| *device < DEVICES).ok_or(code::INVALID_DEVICE)
}

pub fn context_of(device: usize) -> CUcontext {
    std::ptr::without_provenance_mut(FIRST_CONTEXT + device)
}

pub fn device_of(context: CUcontext) -> Outcome<usize> {
    let device = context.addr().wrapping_sub(FIRST_CONTEXT);
    require(device < DEVICES, code::INVALID_CONTEXT).map(|()| device)
}

/// The device of the current context.
pub fn current() -> Outcome<usize> {
    if free_bus::is_on() {
        return Ok(free_bus::DEVICE);
    }
    let (stack, depth) = STACK.get();
    stack[..depth].last().copied().ok_or(code::INVALID_CONTEXT)
}

pub fn push(device: usize) {
    let (mut stack, depth) = STACK.get();
    *stack.get_mut(depth).unwrap_or_else(|| violation("contexts are pushed and not popped")) =
        device;
    STACK.set((stack, depth + 1));
}

pub fn pop() -> Outcome<usize> {
    let (device, (stack, depth)) = (current()?, STACK.get());
    STACK.set((stack, depth - 1));
    Ok(device)
}

pub fn exchange_capture_mode(mode: u32) -> u32 {
    CAPTURE_MODE.replace(mode)
}

pub fn capture_mode() -> u32 {
    CAPTURE_MODE.get()
}

/// A number that no other thread has had.
pub fn id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    if ID.get() == 0 {
        ID.set(NEXT.fetch_add(1, Ordering::Relaxed));
    }
    ID.get()
}

pub fn is_in_host_function() -> bool {
    IN_HOST_FUNCTION.get()
}

pub fn run_host_function(function: impl FnOnce()) {
    IN_HOST_FUNCTION.set(true);
    function();
    IN_HOST_FUNCTION.set(false);
}
