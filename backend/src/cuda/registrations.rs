//! Users' ranges that are pinned in place.
//!
//! A portable registration serves every device, and the driver refuses a second one. So the process keeps one for each
//! range, until the last device that pinned it has unpinned it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys;

use super::context::Context;
use crate::memory::Access;
use crate::{Address, Fault};

struct Registration {
    len: usize,
    access: Access,
    pins: usize,
    /// The one that made it. The driver would undo the registration with it.
    context: Arc<Context>,
}

/// Held across the driver's calls, so that a range is registered once.
fn registrations() -> MutexGuard<'static, BTreeMap<Address, Registration>> {
    static BY_START: Mutex<BTreeMap<Address, Registration>> = Mutex::new(BTreeMap::new());
    BY_START.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Only the very same range is shared. With a part, the owner of the whole could free pages that are still pinned.
///
/// # Safety
/// The range stays allocated, and allows that access, until it is unpinned.
pub(super) unsafe fn pin(
    context: &Arc<Context>,
    start: Address,
    len: usize,
    access: Access,
) -> Result<(), Fault> {
    let mut registrations = registrations();
    if let Some(known) = registrations.get_mut(&start)
        && known.len == len
        && (known.access == access || access == Access::Read)
    {
        known.pins += 1;
        return Ok(());
    }
    let read_only = if access == Access::Read { sys::CU_MEMHOSTREGISTER_READ_ONLY } else { 0 };
    // Mapped, so that the kernel reaches it.
    let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP | read_only;
    // SAFETY: the caller's promise. The driver refuses a range that overlaps another.
    context.enter_relaxed(|api| unsafe {
        api.cuMemHostRegister_v2(start.as_ptr().cast(), len, flags)
    })?;
    registrations
        .insert(start, Registration { len, access, pins: 1, context: Arc::clone(context) });
    Ok(())
}

/// # Safety
/// It undoes one [`pin`], and the caller's device has no unfinished work that uses the range.
pub(super) unsafe fn unpin(context: &Context, start: Address) -> Result<(), Fault> {
    let mut registrations = registrations();
    let Some(known) = registrations.get_mut(&start) else { return Ok(()) };
    if known.pins > 1 {
        known.pins -= 1;
        return Ok(());
    }
    // SAFETY: the range is registered, and each device that pinned it is done with it.
    let outcome =
        known.context.release(|api| unsafe { api.cuMemHostUnregister(start.as_ptr().cast()) });
    if outcome.as_ref().is_err_and(|fault| !fault.is_fatal()) {
        return outcome;
    }
    // A lost context takes its registrations with it, and says nothing of the caller's.
    let is_callers = known.context.handle == context.handle;
    let _last = registrations.remove(&start);
    // Letting go of a context may wait for its device.
    drop(registrations);
    if is_callers { outcome } else { Ok(()) }
}
