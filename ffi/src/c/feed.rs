//! A manager's bounded queues between the host and running programs.

use std::ffi::{c_char, c_void};

use super::arguments::{deadline, required, text};
use super::call::{call, create};
use super::error::Failure;
use super::feed_names;
use super::part::view;
use super::release::Release;
use super::transfer::source;
use super::{
    BufferryBuffer, BufferryError, BufferryLiteral, BufferryManager, BufferryOwnedLiteral,
    BufferryPart, BufferryRelease,
};
use crate::callbacks;

/// Looks at a buffer that lasts until it returns. It returns null, or an error for its caller to return.
pub type BufferryReadBuffer = Option<
    unsafe extern "C" fn(
        user_data: *mut c_void,
        buffer: *const BufferryBuffer,
    ) -> Option<Box<BufferryError>>,
>;

/// Waits for room in the manager's infeed, and starts an upload as `bufferry_to_device` does. Here and in the other
/// calls on a feed, a timeout leaves the queue as it was.
///
/// Ownership: the host memory stays unchanged until `release`, if there is one.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_infeed_push(
    manager: Option<&BufferryManager>,
    literal: *const BufferryLiteral,
    release: BufferryRelease,
    user_data: *mut c_void,
    timeout_ns: i64,
) -> Option<Box<BufferryError>> {
    // SAFETY: the header's rules.
    let release = unsafe { Release::new(release, user_data) };
    call(move || {
        // SAFETY: the header's rules.
        let source = unsafe { source(literal, release) }?;
        Ok(required(manager, "manager")?.0.infeed().push(source, deadline(timeout_ns))?)
    })
}

/// Waits for the infeed's oldest value. Its upload may still be running.
///
/// Ownership: the caller frees `*buffer`.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_infeed_pop(
    manager: Option<&BufferryManager>,
    timeout_ns: i64,
    buffer: Option<&mut *mut BufferryBuffer>,
) -> Option<Box<BufferryError>> {
    create(buffer, "buffer", || {
        Ok(BufferryBuffer(required(manager, "manager")?.0.infeed().pop(deadline(timeout_ns))?))
    })
}

/// Waits for the infeed's oldest value, and shows it to `read` on the calling thread. If that gives an error, the value
/// stays the oldest, unless its own upload has failed. Other pops wait meanwhile, so `read` must not make one.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_infeed_pop_with(
    manager: Option<&BufferryManager>,
    timeout_ns: i64,
    read: BufferryReadBuffer,
    user_data: *mut c_void,
) -> Option<Box<BufferryError>> {
    call(|| {
        let (infeed, read) = (required(manager, "manager")?.0.infeed(), required(read, "read")?);
        infeed.pop_with(deadline(timeout_ns), |oldest| {
            // SAFETY: the caller asked for this call.
            let error =
                unsafe { callbacks::run(read, (user_data, BufferryBuffer::from_ref(oldest))) };
            error.map_or(Ok(()), |error| Err(Failure(error)))
        })
    })
}

/// Refuses further values with `BUFFERRY_CLOSED`, which a pop too gives once it has taken the rest.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_infeed_close(
    manager: Option<&BufferryManager>,
) -> Option<Box<BufferryError>> {
    call(|| required(manager, "manager").map(|manager| manager.0.infeed().close()))
}

/// Waits for room in the manager's outfeed, and starts to download a part, whose data need not be there yet.
///
/// Ownership: borrows; `buffer` may be freed at once.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_outfeed_push(
    manager: Option<&BufferryManager>,
    buffer: Option<&BufferryBuffer>,
    part: *const BufferryPart,
    timeout_ns: i64,
) -> Option<Box<BufferryError>> {
    call(|| {
        // SAFETY: the header's rules.
        let from = unsafe { view(buffer, part) }?;
        Ok(required(manager, "manager")?.0.outfeed().push(from, deadline(timeout_ns))?)
    })
}

/// Waits for the outfeed's oldest value, and gives it or its producer's failure.
///
/// Ownership: the caller frees `*owned`.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_outfeed_pop(
    manager: Option<&BufferryManager>,
    timeout_ns: i64,
    owned: Option<&mut *mut BufferryOwnedLiteral>,
) -> Option<Box<BufferryError>> {
    create(owned, "owned", || {
        Ok(required(manager, "manager")?.0.outfeed().pop(deadline(timeout_ns))?.into())
    })
}

/// As `bufferry_infeed_close`, for the outfeed.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_outfeed_close(
    manager: Option<&BufferryManager>,
) -> Option<Box<BufferryError>> {
    call(|| required(manager, "manager").map(|manager| manager.0.outfeed().close()))
}

/// Lets XLA programs reach the manager's feeds as `name`, through the FFI handlers `BufferryInfeed` and
/// `BufferryOutfeed`. It replaces any other manager of that name, and a null `manager` only removes that one.
///
/// Ownership: borrows. Freeing the manager's last handle closes its infeed and removes the name. If values are left
/// there for programs to take, the name goes at the first attach, or freeing of a manager, after they have.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_feeds_attach(
    name: *const c_char,
    manager: Option<&BufferryManager>,
) -> Option<Box<BufferryError>> {
    call(|| {
        // SAFETY: the header's rules.
        let name = unsafe { text(name, "name") }?;
        feed_names::attach(name, manager);
        Ok(())
    })
}
