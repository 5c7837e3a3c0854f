//! The driver's C functions: those that the CUDA backend, its tests and cudarc's slices call.

#![allow(non_snake_case, reason = "functions keep the driver's names")]

use std::ffi::{CStr, c_char, c_int, c_uchar, c_uint, c_void};
use std::ptr;
use std::sync::MutexGuard;

use cudarc::driver::sys::{
    self, CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent, CUfunction, CUgraph,
    CUgraphExec, CUhostFn, CUmodule, CUresult, CUstream, CUstreamCaptureMode,
    CUstreamCaptureStatus,
};

use super::kernel::Launch;
use super::memory::{DEVICE_BYTES, Kind, Side, takes_host_addresses};
use super::streams::Latch;
use super::{DEVICES, Outcome, State, free_bus, gate, require, settings, state, thread};
use crate::code;

const NAME: &CStr = c"stand-in, not a GPU";
const TAKES_HOST_ADDRESSES: u32 =
    CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM as u32;

/// Exports each function through the gate, and checks its signature against cudarc's.
///
/// `ours as theirs` marks an argument where cudarc has an enum and we take the number behind it. `= unchecked`
/// marks a function that cudarc's CUDA 12.0 bindings lack. A `free` block is all that the function does on a free bus.
macro_rules! exports {
    (@first $first:ty $(, $second:ty)?) => { $first };
    (@check $name:ident $signature:ty) => { const _: $signature = sys::$name; };
    (@check $name:ident $signature:ty, unchecked) => {};
    ($state:ident; $(
        fn $name:ident $(= $mark:ident)? ($($argument:ident: $ours:ty $(as $theirs:ty)?),*) $body:block
        $(free $free:block)?
    )*) => {
        pub(crate) const FUNCTIONS: &[&str] = &[$(stringify!($name)),*];
        $(
            #[unsafe(no_mangle)]
            #[allow(unused_mut, unused_unsafe, unused_variables, reason = "varies with the body")]
            unsafe extern "C" fn $name($($argument: $ours),*) -> u32 {
                $(if free_bus::is_on() {
                    // SAFETY: as for the body.
                    unsafe { $free };
                    return 0;
                })?
                // SAFETY: a body only follows pointers that `cuda.h` makes its caller vouch for.
                gate(stringify!($name), |mut $state| unsafe {
                    $body;
                    Ok(())
                })
            }
            exports!(@check $name unsafe fn($(exports!(@first $($theirs,)? $ours)),*) -> CUresult $(, $mark)?);
        )*
    };
}

exports! {
    driver;

    fn cuInit(flags: c_uint) { require(flags == 0, code::INVALID_VALUE)? }
    fn cuDriverGetVersion(version: *mut c_int) {
        *version = settings::read(settings::DRIVER_VERSION).unwrap_or(13_000) as c_int
    }
    fn cuGetErrorName(code: u32 as CUresult, text: *mut *const c_char) { *text = error_name(code)?.as_ptr() }
    fn cuGetErrorString(code: u32 as CUresult, text: *mut *const c_char) {
        *text = c"reported by the stand-in driver".as_ptr()
    }

    fn cuDeviceGetCount(count: *mut c_int) { *count = DEVICES as c_int } free { *count = 1 }
    fn cuDeviceGet(device: *mut CUdevice, ordinal: c_int) { *device = thread::device(ordinal)? as CUdevice }
    fn cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice) {
        let text = if free_bus::is_on() { free_bus::NAME } else { NAME };
        require(len as usize > text.count_bytes(), code::INVALID_VALUE)?;
        name.copy_from(text.as_ptr(), text.count_bytes() + 1)
    }
    fn cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice) { *bytes = DEVICE_BYTES }
    // It claims no other optional ability, such as memory pools.
    fn cuDeviceGetAttribute(value: *mut c_int, which: u32 as CUdevice_attribute, device: CUdevice) {
        *value = (which == TAKES_HOST_ADDRESSES && takes_host_addresses()).into()
    }
    fn cuDeviceCanAccessPeer(can: *mut c_int, device: CUdevice, peer: CUdevice) {
        *can = are_peers(thread::device(device)?, thread::device(peer)?).into()
    }

    fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice) {
        *context = thread::context_of(thread::device(device)?);
        driver.counters.live.contexts += 1
    }
    fn cuDevicePrimaryCtxRelease_v2(device: CUdevice) {
        let contexts = &mut driver.counters.live.contexts;
        *contexts = contexts.checked_sub(1).ok_or(code::INVALID_CONTEXT)?
    }
    fn cuCtxPushCurrent_v2(context: CUcontext) { thread::push(thread::device_of(context)?) } free {}
    fn cuCtxPopCurrent_v2(context: *mut CUcontext) {
        let popped = thread::context_of(thread::pop()?);
        if !context.is_null() { *context = popped }
    } free { if !context.is_null() { *context = thread::context_of(free_bus::DEVICE) } }
    fn cuCtxGetCurrent(context: *mut CUcontext) {
        *context = thread::current().map_or(ptr::null_mut(), thread::context_of)
    } free { *context = thread::context_of(free_bus::DEVICE) }
    fn cuCtxSetCurrent(context: CUcontext) {
        _ = thread::pop();
        if !context.is_null() { thread::push(thread::device_of(context)?) }
    } free {}
    fn cuCtxGetDevice(device: *mut CUdevice) { *device = thread::current()? as CUdevice }
    free { *device = free_bus::DEVICE as CUdevice }
    fn cuCtxGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int) { (*least, *greatest) = (0, -5) }
    fn cuCtxEnablePeerAccess(peer: CUcontext, flags: c_uint) {
        let (device, peer) = (thread::current()?, thread::device_of(peer)?);
        require(are_peers(device, peer), code::PEER_ACCESS_UNSUPPORTED)?;
        require(driver.peers.insert((device, peer)), code::PEER_ACCESS_ALREADY_ENABLED)?
    }
    fn cuCtxSynchronize() { let tails = driver.tails()?; sleep(driver, tails)? } free {}
    fn cuThreadExchangeStreamCaptureMode(mode: *mut u32 as *mut CUstreamCaptureMode) {
        *mode = thread::exchange_capture_mode(*mode)
    } free {}

    fn cuMemAlloc_v2(address: *mut CUdeviceptr, len: usize) { *address = driver.allocate(Kind::Device, len)? }
    fn cuMemFree_v2(address: CUdeviceptr) { driver.free(Kind::Device, address)? }
    fn cuMemHostAlloc(pointer: *mut *mut c_void, len: usize, flags: c_uint) {
        *pointer = ptr::with_exposed_provenance_mut(driver.allocate_pinned(len, flags)? as usize)
    }
    fn cuMemFreeHost(pointer: *mut c_void) { driver.free(Kind::Pinned, address(pointer))? }
    fn cuMemHostRegister_v2(pointer: *mut c_void, len: usize, flags: c_uint) {
        driver.register(address(pointer), len, flags)?
    }
    fn cuMemHostGetDevicePointer_v2(mapped: *mut CUdeviceptr, pointer: *mut c_void, flags: c_uint) {
        *mapped = driver.mapped_address(address(pointer))?
    }
    fn cuMemHostUnregister(pointer: *mut c_void) { driver.free(Kind::Registered, address(pointer))? }

    fn cuStreamCreate(stream: *mut CUstream, flags: c_uint) { *stream = driver.create_stream(flags, 0)? }
    fn cuStreamCreateWithPriority(stream: *mut CUstream, flags: c_uint, priority: c_int) {
        *stream = driver.create_stream(flags, priority)?
    }
    fn cuStreamDestroy_v2(stream: CUstream) { driver.destroy_stream(stream)? }
    fn cuStreamGetCtx(stream: CUstream, context: *mut CUcontext) {
        *context = thread::context_of(driver.streams.get(stream)?.device)
    } free { *context = thread::context_of(free_bus::DEVICE) }
    fn cuStreamGetFlags(stream: CUstream, flags: *mut c_uint) { *flags = driver.streams.get(stream)?.flags }
    fn cuStreamGetPriority(stream: CUstream, priority: *mut c_int) { *priority = driver.streams.get(stream)?.priority }
    fn cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint) { driver.wait(stream, event)? } free {}
    fn cuStreamSynchronize(stream: CUstream) { let tail = driver.tail(stream)?; sleep(driver, [tail])? }
    free { free_bus::IS_TRYING_KERNEL.set(false) }
    fn cuLaunchHostFunc(stream: CUstream, function: CUhostFn, data: *mut c_void) {
        driver.call_on_host(stream, function.ok_or(code::INVALID_VALUE)?, data.expose_provenance())?
    } free { if let Some(function) = function { function(data) } }

    fn cuStreamBeginCapture_v2(stream: CUstream, mode: u32 as CUstreamCaptureMode) {
        driver.begin_capture(stream, mode)?
    }
    fn cuStreamIsCapturing(stream: CUstream, status: *mut u32 as *mut CUstreamCaptureStatus) {
        *status = driver.capture_status(stream)?
    } free { *status = 0 }
    fn cuStreamEndCapture(stream: CUstream, graph: *mut CUgraph) {
        let ended = driver.end_capture(stream);
        *graph = ended.unwrap_or(ptr::null_mut());
        ended?
    }
    fn cuGraphInstantiateWithFlags(executable: *mut CUgraphExec, graph: CUgraph, flags: u64) {
        *executable = driver.instantiate(graph)?
    }
    fn cuGraphLaunch(executable: CUgraphExec, stream: CUstream) { driver.replay(executable, stream)? } free {}
    fn cuGraphExecDestroy(executable: CUgraphExec) { driver.destroy_executable(executable)? }
    fn cuGraphDestroy(graph: CUgraph) { driver.destroy_graph(graph)? }

    fn cuEventCreate(event: *mut CUevent, flags: c_uint) { *event = driver.create_event()? }
    free { *event = free_bus::new_event() }
    fn cuEventDestroy_v2(event: CUevent) { driver.destroy_event(event) } free {}
    fn cuEventRecord(event: CUevent, stream: CUstream) { driver.record(event, stream)? } free {}
    fn cuEventQuery(event: CUevent) {
        require(driver.streams.watch(event)?.is_none_or(|latch| latch.get().is_some()), code::NOT_READY)?
    } free {}
    fn cuEventSynchronize(event: CUevent) { let latch = driver.streams.watch(event)?; sleep(driver, latch)? } free {}

    fn cuMemcpyHtoDAsync_v2(to: CUdeviceptr, from: *const c_void, len: usize, stream: CUstream) {
        driver.copy(stream, vec![(Side::Device(to), Side::Host(address(from)), len)])?
    } free {}
    fn cuMemcpyDtoHAsync_v2(to: *mut c_void, from: CUdeviceptr, len: usize, stream: CUstream) {
        driver.copy(stream, vec![(Side::Host(address(to)), Side::Device(from), len)])?
    } free {}
    fn cuMemcpyDtoDAsync_v2(to: CUdeviceptr, from: CUdeviceptr, len: usize, stream: CUstream) {
        driver.copy(stream, vec![(Side::Device(to), Side::Device(from), len)])?
    } free {}
    fn cuMemcpyPeerAsync(
        to: CUdeviceptr, to_context: CUcontext, from: CUdeviceptr, from_context: CUcontext, len: usize,
        stream: CUstream
    ) {
        thread::device_of(to_context).and(thread::device_of(from_context))?;
        driver.copy(stream, vec![(Side::Device(to), Side::Device(from), len)])?
    } free {}
    fn cuMemcpyBatchAsync_v2 = unchecked(
        to: *mut CUdeviceptr, from: *mut CUdeviceptr, lens: *mut usize, count: usize, attributes: *mut c_void,
        starts: *mut usize, attribute_count: usize, stream: CUstream
    ) {
        require(count > 0 && attribute_count > 0 && stream.addr() > 1, code::INVALID_VALUE)?;
        // A capture cannot hold a batch, and goes on without it.
        require(driver.capture_status(stream)? == 0, code::STREAM_CAPTURE_UNSUPPORTED)?;
        let entry = |at| (Side::infer(*to.add(at)), Side::infer(*from.add(at)), *lens.add(at));
        driver.copy(stream, (0..count).map(entry).collect())?
    } free {}
    fn cuMemsetD8Async(to: CUdeviceptr, byte: c_uchar, len: usize, stream: CUstream) {
        driver.fill(stream, to, byte, len)?
    } free {}

    fn cuModuleLoadData(module: *mut CUmodule, image: *const c_void) {
        *module = driver.load_module(CStr::from_ptr(image.cast()))?
    }
    fn cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char) {
        *function = driver.function(module, CStr::from_ptr(name))?;
        free_bus::IS_TRYING_KERNEL.set(true)
    }
    fn cuModuleUnload(module: CUmodule) { driver.unload_module(module)? }
    fn cuLaunchKernel(
        function: CUfunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, x: c_uint, y: c_uint, z: c_uint,
        shared_bytes: c_uint, stream: CUstream, parameters: *mut *mut c_void, extra: *mut *mut c_void
    ) {
        driver.launch(function, stream, Launch::new([grid_x, grid_y, grid_z], [x, y, z], parameters)?)?
    } free {
        if free_bus::IS_TRYING_KERNEL.get() {
            Launch::new([grid_x, grid_y, grid_z], [x, y, z], parameters).iter().for_each(|launch| launch.run())
        }
    }
}

fn address(pointer: *const c_void) -> u64 {
    pointer.expose_provenance() as u64
}

fn are_peers(device: usize, peer: usize) -> bool {
    device != peer && settings::read(settings::PEER_ACCESS) != Some(0)
}

/// Waits without the lock, and then says whether the work was lost meanwhile.
fn sleep(driver: MutexGuard<State>, latches: impl IntoIterator<Item = Latch>) -> Outcome {
    drop(driver);
    latches.into_iter().for_each(|latch| _ = latch.wait());
    require(!state().faults.lost, code::ILLEGAL_ADDRESS)
}

fn error_name(code: u32) -> Outcome<&'static CStr> {
    match code {
        code::INVALID_VALUE => Ok(c"CUDA_ERROR_INVALID_VALUE"),
        code::OUT_OF_MEMORY => Ok(c"CUDA_ERROR_OUT_OF_MEMORY"),
        code::INVALID_PTX => Ok(c"CUDA_ERROR_INVALID_PTX"),
        code::ILLEGAL_ADDRESS => Ok(c"CUDA_ERROR_ILLEGAL_ADDRESS"),
        _ => Err(code::INVALID_VALUE),
    }
}
