//! A runtime's allocator of device memory.

use std::ffi::c_void;
use std::sync::Arc;

use bufferry::{Address, Allocator, Fault, FaultKind};

use super::arguments::required;
use super::call::{self, create};
use super::claim::Claim;
use super::release::Release;
use super::{BufferryError, BufferryRelease};
use crate::callbacks;

/// Sets `*address` to `size` bytes of the device's memory, never none, at a multiple of `alignment`. They overlap no
/// other allocation, no unfinished work on any stream uses them, and on a host device they are initialised.
///
/// It returns null, or an error from `bufferry_error_new`. After `BUFFERRY_OUT_OF_MEMORY` the pool gives back what it
/// can, and asks again. `BUFFERRY_DEVICE_LOST` ends the device, and any other code becomes `BUFFERRY_DEVICE_FAILED`.
pub type BufferryAllocate = Option<
    unsafe extern "C" fn(
        user_data: *mut c_void,
        size: usize,
        alignment: usize,
        address: *mut u64,
    ) -> Option<Box<BufferryError>>,
>;

/// Takes back one whole allocation, once all work that used it has stopped.
pub type BufferryDeallocate =
    Option<unsafe extern "C" fn(user_data: *mut c_void, address: u64, size: usize)>;

/// A source of device memory, for `BufferryDeviceOptions`.
#[derive(Debug)]
pub struct BufferryAllocator {
    functions: Functions,
    release: Arc<Release>,
}

#[derive(Clone, Copy, Debug)]
struct Functions {
    allocate:
        unsafe extern "C" fn(*mut c_void, usize, usize, *mut u64) -> Option<Box<BufferryError>>,
    deallocate: unsafe extern "C" fn(*mut c_void, u64, usize),
}

/// An allocator, as one device uses it.
#[derive(Debug)]
pub(super) struct DeviceAllocator {
    functions: Functions,
    pub claim: Arc<Claim>,
}

impl BufferryAllocator {
    pub(super) fn for_device(&self) -> DeviceAllocator {
        DeviceAllocator { functions: self.functions, claim: Claim::new(Arc::clone(&self.release)) }
    }
}

// SAFETY: the header asks the same of `BufferryAllocate`.
unsafe impl Allocator for DeviceAllocator {
    fn allocate(&self, len: usize, alignment: usize) -> Result<Address, Fault> {
        let released = || Fault::new(FaultKind::Lost, "the allocator has been released");
        let (held, mut address) = (self.claim.hold().ok_or_else(released)?, 0);
        let arguments = (held.user_data(), len, alignment, &raw mut address);
        // SAFETY: the caller asked for these calls, until the release.
        match unsafe { callbacks::run(self.functions.allocate, arguments) } {
            Some(error) => Err(error.to_fault("the allocator")),
            None => Ok(Address(address)),
        }
    }

    unsafe fn free(&self, start: Address, len: usize) {
        if let Some(held) = self.claim.hold() {
            // SAFETY: as above.
            unsafe {
                callbacks::notify(self.functions.deallocate, (held.user_data(), start.0, len))
            }
        }
    }
}

/// An allocator for any number of devices. Its functions run on any thread, the caller's too, and several at once.
/// They must not use a device that has it. `release` may be null.
///
/// Ownership: `user_data` lasts until `release`, which follows the freeing of `*allocator`, and of each such device and
/// all of its memory. It runs on whichever thread lets go last. If it is told `may_be_in_use`, the allocations that
/// have not come back must be leaked.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_allocator_new(
    allocate: BufferryAllocate,
    deallocate: BufferryDeallocate,
    release: BufferryRelease,
    user_data: *mut c_void,
    allocator: Option<&mut *mut BufferryAllocator>,
) -> Option<Box<BufferryError>> {
    // SAFETY: the header's rules.
    let release = Arc::new(unsafe { Release::new(release, user_data) });
    create(allocator, "allocator", move || {
        let functions = Functions {
            allocate: required(allocate, "allocate")?,
            deallocate: required(deallocate, "deallocate")?,
        };
        Ok(BufferryAllocator { functions, release })
    })
}

/// Frees the handle. The devices that have the allocator go on using it.
///
/// Ownership: takes `allocator`.
/// Threads: exclusive use of `allocator`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_allocator_free(allocator: Option<Box<BufferryAllocator>>) {
    call::free(allocator);
}
