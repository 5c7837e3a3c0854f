//! Pinned host memory.
//!
//! `cuMemHostAlloc` faults every page in on one thread, and holds a driver-wide lock meanwhile. So a large block is
//! mapped and touched here, near the GPU, and the driver only registers it.

use std::collections::HashSet;
use std::ffi::{c_int, c_uint, c_void};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::sys::{self, CUdevice, CUdevice_attribute, CUdeviceptr, CUresult};

use super::api::{Api, check};
use super::context::Context;
use super::library::Library;
use crate::memory::pages;
use crate::runtime::{Mutex, log};
use crate::{Address, Fault};

/// Pinned for every device. Never write-combined, which the CPU reads very slowly.
const ALLOCATE_FLAGS: c_uint = sys::CU_MEMHOSTALLOC_PORTABLE;
const REGISTER_FLAGS: c_uint = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
/// `CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID`, which cudarc has only under its newer version features.
const HOST_NUMA_ID: u32 = 134;

/// Driver functions that we can do without.
pub(super) struct Queries {
    attribute: Option<unsafe extern "C" fn(*mut c_int, u32, CUdevice) -> u32>,
    device_pointer: Option<unsafe extern "C" fn(*mut CUdeviceptr, *mut c_void, c_uint) -> u32>,
}

const _: unsafe fn(*mut c_int, CUdevice_attribute, CUdevice) -> CUresult =
    sys::cuDeviceGetAttribute;
const _: unsafe fn(*mut CUdeviceptr, *mut c_void, c_uint) -> CUresult =
    sys::cuMemHostGetDevicePointer_v2;

impl Queries {
    pub fn resolve(library: Library) -> Self {
        // SAFETY: each field has the type of its symbol.
        unsafe {
            Self {
                attribute: library.function("cuDeviceGetAttribute").ok(),
                device_pointer: library.function("cuMemHostGetDevicePointer_v2").ok(),
            }
        }
    }
}

#[derive(Default)]
pub(super) struct PinnedMemory {
    registered: Mutex<HashSet<Address>>,
    /// The device sees registered memory at other addresses than the CPU does, as under WSL. A batch of copies
    /// faults on such memory, and so would a kernel.
    has_other_addresses: AtomicBool,
}

impl PinnedMemory {
    pub fn allocate(&self, context: &Context, len: usize) -> Result<Address, Fault> {
        if let Some(start) = self.register(context, len)? {
            self.registered.lock().insert(start);
            return Ok(start);
        }
        let mut pointer = ptr::null_mut();
        // SAFETY: it writes one pointer.
        let allocate = |api: &Api| unsafe { api.cuMemHostAlloc(&mut pointer, len, ALLOCATE_FLAGS) };
        context.enter_relaxed(allocate)?;
        Ok(Address::of_host(pointer.cast()))
    }

    /// # Safety
    /// The arguments are those of one live allocation, and no work that uses it is unfinished.
    pub unsafe fn free(&self, context: &Context, start: Address, len: usize) -> Result<(), Fault> {
        if self.registered.lock().remove(&start) {
            // SAFETY: the caller's promise, and `register` made it.
            return unsafe { unregister(context, start, len) };
        }
        // SAFETY: the caller's promise.
        context.release(|api| unsafe { api.cuMemFreeHost(start.as_ptr().cast()) })
    }

    /// Gives `None` where the driver should allocate instead.
    fn register(&self, context: &Context, len: usize) -> Result<Option<Address>, Fault> {
        let is_wanted = !self.has_other_addresses.load(Ordering::Relaxed);
        let mapped = is_wanted.then(|| pages::allocate_resident(len, || nearest_node(context)));
        let Some(start) = mapped.flatten() else { return Ok(None) };
        // SAFETY: the range stays mapped until it has been unregistered.
        let registered = context.enter_relaxed(|api| unsafe {
            api.cuMemHostRegister_v2(start.as_ptr().cast(), len, REGISTER_FLAGS)
        });
        if let Err(fault) = registered {
            // SAFETY: it was mapped just now, and never used.
            unsafe { pages::free(start, len) };
            log!(debug, %fault, "the driver will allocate the pinned memory instead");
            return if fault.is_fatal() { Err(fault) } else { Ok(None) };
        }
        if device_address(context, start).is_none_or(|address| address == start) {
            return Ok(Some(start));
        }
        self.has_other_addresses.store(true, Ordering::Relaxed);
        // SAFETY: it was registered just now, and never used.
        unsafe { unregister(context, start, len) }.map(|()| None)
    }
}

/// The pages stay mapped if the driver will not let go of them.
///
/// # Safety
/// The range came from [`pages::allocate_resident`], is registered, and nothing uses it any more.
unsafe fn unregister(context: &Context, start: Address, len: usize) -> Result<(), Fault> {
    // SAFETY: the caller's promise.
    unsafe {
        context.release(|api| api.cuMemHostUnregister(start.as_ptr().cast()))?;
        pages::free(start, len);
    }
    Ok(())
}

/// The NUMA node closest to the device, if the driver knows one. Before CUDA 12.2 none does.
fn nearest_node(context: &Context) -> Option<usize> {
    let (ask, mut node) = (context.driver.queries.attribute?, -1);
    // SAFETY: it writes one integer, and refuses an attribute that it does not know.
    let status = |_: &Api| Ok(unsafe { ask(&mut node, HOST_NUMA_ID, context.device) });
    check("cuDeviceGetAttribute", context.driver.call(status).ok()?).ok()?;
    usize::try_from(node).ok()
}

/// Where the device sees registered memory, if the driver says.
fn device_address(context: &Context, start: Address) -> Option<Address> {
    let (ask, mut address) = (context.driver.queries.device_pointer?, 0);
    // SAFETY: it writes one address, and zero is the only flag value.
    let status = |_: &Api| Ok(unsafe { ask(&mut address, start.as_ptr().cast(), 0) });
    check("cuMemHostGetDevicePointer", context.enter_relaxed(status).ok()?).ok()?;
    Some(Address(address))
}
