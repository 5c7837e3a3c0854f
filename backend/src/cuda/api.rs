//! The driver functions that we call, looked up once.
//!
//! cudarc's own wrappers panic on a missing symbol, and return a closed enum, which makes an error code
//! newer than cudarc undefined behaviour. Ours return a plain number.

#![allow(non_snake_case, reason = "functions keep the driver's names")]

use std::ffi::{c_char, c_int, c_uchar, c_uint, c_void};

use cudarc::driver::sys::{
    self, CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent, CUfunction, CUhostFn,
    CUmodule, CUresult, CUstream, CUstreamCaptureMode, CUstreamCaptureStatus,
};

use super::Unavailable;
use super::library::Library;

/// The `CUresult` values that we act on.
pub(super) mod code {
    pub const SUCCESS: u32 = 0;
    pub const OUT_OF_MEMORY: u32 = 2;
    pub const DEINITIALIZED: u32 = 4;
    pub const STUB_LIBRARY: u32 = 34;
    pub const NO_DEVICE: u32 = 100;
    pub const NOT_READY: u32 = 600;
    pub const PEER_ACCESS_ALREADY_ENABLED: u32 = 704;
    pub const NOT_SUPPORTED: u32 = 801;
    pub const STREAM_CAPTURE_UNSUPPORTED: u32 = 900;
    pub const STREAM_CAPTURE_IMPLICIT: u32 = 906;

    const ECC_UNCORRECTABLE: u32 = 214;
    const CONTEXT_IS_DESTROYED: u32 = 709;
    /// After these, `cuda.h` says, the process must restart to use CUDA again.
    pub const STICKY: [u32; 13] = [226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911];

    /// Whether nothing in the context can be trusted after this code.
    pub fn is_fatal(code: u32) -> bool {
        STICKY.contains(&code)
            || matches!(code, DEINITIALIZED | ECC_UNCORRECTABLE | CONTEXT_IS_DESTROYED)
    }
}

/// A driver call that did not succeed. Making one costs nothing, since "not ready" is one too.
#[derive(Clone, Copy, Debug)]
pub(super) struct Refusal {
    pub symbol: &'static str,
    pub code: u32,
}

pub(super) fn check(symbol: &'static str, code: u32) -> Result<(), Refusal> {
    if code == code::SUCCESS { Ok(()) } else { Err(Refusal { symbol, code }) }
}

/// Declares a table, and checks each signature against cudarc's.
///
/// `ours as theirs` marks an argument where cudarc has an enum and we pass the number behind it.
macro_rules! driver_api {
    (@theirs $ours:ty) => { $ours };
    (@theirs $ours:ty, $theirs:ty) => { $theirs };
    ($(#[$about:meta])* struct $table:ident;
     $(fn $name:ident($($argument:ident: $ours:ty $(as $theirs:ty)?),*);)*) => {
        $(#[$about])*
        pub(super) struct $table {
            $($name: unsafe extern "C" fn($($ours),*) -> u32,)*
        }

        #[allow(clippy::too_many_arguments, reason = "they are the driver's")]
        impl $table {
            pub fn resolve(library: &Library) -> Result<Self, Unavailable> {
                // SAFETY: each field has the signature that cudarc generated from `cuda.h`.
                unsafe { Ok(Self { $($name: library.function(stringify!($name))?,)* }) }
            }

            $(pub unsafe fn $name(&self, $($argument: $ours),*) -> Result<(), Refusal> {
                // SAFETY: the caller meets the driver's terms.
                check(stringify!($name), unsafe { (self.$name)($($argument),*) })
            })*
        }

        $(const _: unsafe fn($(driver_api!(@theirs $ours $(, $theirs)?)),*) -> CUresult = sys::$name;)*
    };
}

driver_api! {
    /// Functions that every driver since CUDA 12.0 has. Each is as unsafe as `cuda.h` says.
    struct Api;

    fn cuInit(flags: c_uint);
    fn cuGetErrorName(code: u32 as CUresult, text: *mut *const c_char);
    fn cuGetErrorString(code: u32 as CUresult, text: *mut *const c_char);

    fn cuDeviceGetCount(count: *mut c_int);
    fn cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    fn cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice);
    fn cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice);
    fn cuDeviceGetAttribute(value: *mut c_int, which: u32 as CUdevice_attribute, device: CUdevice);
    fn cuDeviceCanAccessPeer(can: *mut c_int, device: CUdevice, peer: CUdevice);

    fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    fn cuDevicePrimaryCtxRelease_v2(device: CUdevice);
    fn cuCtxPushCurrent_v2(context: CUcontext);
    fn cuCtxPopCurrent_v2(context: *mut CUcontext);
    fn cuCtxGetDevice(device: *mut CUdevice);
    fn cuCtxEnablePeerAccess(peer: CUcontext, flags: c_uint);
    fn cuCtxSynchronize();
    fn cuCtxGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int);
    fn cuThreadExchangeStreamCaptureMode(mode: *mut u32 as *mut CUstreamCaptureMode);

    fn cuMemAlloc_v2(address: *mut CUdeviceptr, len: usize);
    fn cuMemFree_v2(address: CUdeviceptr);
    fn cuMemHostAlloc(pointer: *mut *mut c_void, len: usize, flags: c_uint);
    fn cuMemFreeHost(pointer: *mut c_void);
    fn cuMemHostRegister_v2(pointer: *mut c_void, len: usize, flags: c_uint);
    fn cuMemHostUnregister(pointer: *mut c_void);

    fn cuStreamCreateWithPriority(stream: *mut CUstream, flags: c_uint, priority: c_int);
    fn cuStreamDestroy_v2(stream: CUstream);
    fn cuStreamGetCtx(stream: CUstream, context: *mut CUcontext);
    fn cuStreamIsCapturing(stream: CUstream, status: *mut u32 as *mut CUstreamCaptureStatus);
    fn cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);
    fn cuLaunchHostFunc(stream: CUstream, function: CUhostFn, data: *mut c_void);

    fn cuEventCreate(event: *mut CUevent, flags: c_uint);
    fn cuEventDestroy_v2(event: CUevent);
    fn cuEventRecord(event: CUevent, stream: CUstream);
    fn cuEventQuery(event: CUevent);
    fn cuEventSynchronize(event: CUevent);

    fn cuMemcpyHtoDAsync_v2(to: CUdeviceptr, from: *const c_void, len: usize, stream: CUstream);
    fn cuMemcpyDtoHAsync_v2(to: *mut c_void, from: CUdeviceptr, len: usize, stream: CUstream);
    fn cuMemcpyDtoDAsync_v2(to: CUdeviceptr, from: CUdeviceptr, len: usize, stream: CUstream);
    fn cuMemcpyPeerAsync(
        to: CUdeviceptr, to_context: CUcontext, from: CUdeviceptr, from_context: CUcontext, len: usize,
        stream: CUstream
    );
    fn cuMemsetD8Async(to: CUdeviceptr, byte: c_uchar, len: usize, stream: CUstream);
}

driver_api! {
    /// Functions that only the kernel needs, so that a driver without them still copies.
    struct KernelApi;

    fn cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    fn cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    fn cuModuleUnload(module: CUmodule);
    fn cuLaunchKernel(
        function: CUfunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, block_x: c_uint, block_y: c_uint,
        block_z: c_uint, shared_bytes: c_uint, stream: CUstream, parameters: *mut *mut c_void, extra: *mut *mut c_void
    );
    fn cuStreamSynchronize(stream: CUstream);
}

/// `cuDriverGetVersion`, which is not in the table because its answer explains an incomplete table.
pub(super) type GetVersion = unsafe extern "C" fn(*mut c_int) -> u32;

/// `cuStreamGetCtx_v2`, which newer drivers have. For a green context's stream it gives the primary context, and then
/// the green one.
pub(super) type GetStreamContexts =
    unsafe extern "C" fn(CUstream, *mut CUcontext, *mut *mut c_void) -> u32;

const _: unsafe fn(*mut c_int) -> CUresult = sys::cuDriverGetVersion;
const _: () = assert!(size_of::<CUresult>() == 4 && size_of::<CUstreamCaptureMode>() == 4);
const _: () = assert!(size_of::<CUstreamCaptureStatus>() == 4);
