//! Where a pool's memory comes from: the operating system, the backend or a runtime's allocator.

use std::fmt;

use super::pages;
use crate::driver::Driver;
use crate::{Address, Fault, FaultKind, MemoryKind};

/// A runtime's allocator of device memory, for [`DeviceOptions::allocator`](crate::DeviceOptions::allocator).
///
/// Any thread may call it, and the pool is not locked then. A panic in it becomes a fault.
///
/// # Safety
/// Each allocation must be memory of the device that overlaps no other, that no unfinished work on any stream
/// uses, and that holds initialised bytes if the CPU may address it.
pub unsafe trait Allocator: Send + Sync + fmt::Debug {
    /// Allocates `len` bytes, never zero, at a multiple of `alignment`.
    ///
    /// After [`FaultKind::OutOfMemory`] the pool gives back what it can, and asks again.
    fn allocate(&self, len: usize, alignment: usize) -> Result<Address, Fault>;

    /// Takes an allocation back.
    ///
    /// # Safety
    /// The arguments are those of one live allocation, and no work that uses it is unfinished.
    unsafe fn free(&self, start: Address, len: usize);
}

pub(super) fn acquire(driver: &Driver, kind: MemoryKind, len: usize) -> Result<Address, Fault> {
    let acquired = match (kind, &driver.allocator) {
        (MemoryKind::UnpinnedHost, _) => pages::allocate(len),
        (MemoryKind::Device, Some(allocator)) => borrow(driver, &**allocator, len),
        _ => driver.backend().allocate(kind, len),
    };
    acquired.map_err(|fault| driver.observe(fault))
}

fn borrow(driver: &Driver, allocator: &dyn Allocator, len: usize) -> Result<Address, Fault> {
    let alignment = driver.info.alignment;
    let start = Fault::catch("the allocator", || allocator.allocate(len, alignment))??;
    if start.0 == 0 {
        return Err(Fault::new(FaultKind::OutOfMemory, "the allocator gave a null address"));
    }
    driver.backend().note_foreign(MemoryKind::Device, start, len);
    if !start.0.is_multiple_of(alignment as u64) {
        // SAFETY: it was allocated just now, and never used.
        unsafe { release(driver, MemoryKind::Device, start, len) };
        let why = format!("the allocator gave {:#x}, not aligned to {alignment} bytes", start.0);
        return Err(Fault::new(FaultKind::Failed, why));
    }
    Ok(start)
}

/// # Safety
/// `acquire` gave the range for this kind, and nothing uses it any more.
pub(super) unsafe fn release(driver: &Driver, kind: MemoryKind, start: Address, len: usize) {
    match (kind, &driver.allocator) {
        // SAFETY: the caller vouches for the range.
        (MemoryKind::UnpinnedHost, _) => unsafe { pages::free(start, len) },
        (MemoryKind::Device, Some(allocator)) => {
            driver.backend().forget_foreign(kind, start, len);
            // SAFETY: as above.
            let free = || unsafe { allocator.free(start, len) };
            driver.note_cleanup(Fault::catch("the allocator", free));
        }
        // SAFETY: as above.
        _ => driver.note_cleanup(unsafe { driver.backend().free(kind, start, len) }),
    }
}
