//! Pinned host memory.
//!
//! `cuMemHostAlloc` faults every page in on one thread, and holds a driver-wide lock meanwhile. So a large block is
//! mapped and touched here, near the GPU, and the driver only registers it.

use std::collections::HashSet;
use std::ffi::c_uint;
use std::ptr;

use cudarc::driver::sys;

use super::api::Api;
use super::context::Context;
use crate::memory::pages;
use crate::runtime::{Mutex, log};
use crate::{Address, Fault};

/// Pinned for every device. Never write-combined, which the CPU reads very slowly.
const ALLOCATE_FLAGS: c_uint = sys::CU_MEMHOSTALLOC_PORTABLE;
const REGISTER_FLAGS: c_uint = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
/// `CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID`, which cudarc has only under its newer version features.
const HOST_NUMA_ID: u32 = 134;

#[derive(Default)]
pub(super) struct PinnedMemory {
    registered: Mutex<HashSet<Address>>,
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
        let map = || pages::allocate_resident(len, || nearest_node(context));
        let Some(start) = context.takes_host_addresses.then(map).flatten() else { return Ok(None) };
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
        Ok(Some(start))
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
    usize::try_from(context.driver.attribute(context.device, HOST_NUMA_ID).ok()?).ok()
}
