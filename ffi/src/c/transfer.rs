//! Uploads and downloads.

use std::ffi::c_void;

use bufferry::{Destination, Literal, Source};

use super::arguments::required;
use super::call::{call, create, create_if_wanted};
use super::error::Result;
use super::part::{Part, view_mut};
use super::release::Release;
use super::{
    BufferryBuffer, BufferryError, BufferryEvent, BufferryLiteral, BufferryManager,
    BufferryOwnedLiteral, BufferryPart, BufferryRelease,
};
use crate::wait;

/// # Safety
/// `literal` follows the header's rules. Its memory is unchanged until the release, or if that is null during `'a`.
pub(super) unsafe fn source<'a>(
    literal: *const BufferryLiteral,
    release: Release,
) -> Result<Source<'a>> {
    // SAFETY: the caller's promise.
    unsafe {
        let (literal, cast) = BufferryLiteral::source(literal)?;
        Ok(cast.into_iter().fold(lend(literal, release), Source::cast))
    }
}

/// # Safety
/// The literal's memory is unchanged until the release, unless that is null.
#[inline]
pub(super) unsafe fn lend(literal: Literal<'_>, release: Release) -> Source<'_> {
    match release.is_null() {
        true => literal.into(),
        // SAFETY: the caller's promise.
        false => unsafe { Source::raw(literal, release.into_callback()) },
    }
}

/// Allocates a buffer and starts to fill it. It can be used at once: whatever reads it waits, and gets any failure.
///
/// With a null `release` the call is done with the host memory when it returns, and may block if that is larger
/// than the staging memory, or if the pool is full. Otherwise it never blocks, and pinned memory goes by direct DMA.
/// On a full pool it then takes freed memory that is still in use and waits its turn for it, or gives
/// `BUFFERRY_OUT_OF_MEMORY` if no such block is large enough.
///
/// Ownership: the host memory stays unchanged until `release`, if there is one. The caller frees `*buffer`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_to_device(
    manager: Option<&BufferryManager>,
    literal: *const BufferryLiteral,
    release: BufferryRelease,
    user_data: *mut c_void,
    buffer: Option<&mut *mut BufferryBuffer>,
) -> Option<Box<BufferryError>> {
    // SAFETY: the header's rules.
    let release = unsafe { Release::new(release, user_data) };
    create(buffer, "buffer", move || {
        // SAFETY: the header's rules.
        let source = unsafe { source(literal, release) }?;
        Ok(BufferryBuffer(required(manager, "manager")?.0.to_device(source)?))
    })
}

/// Starts to overwrite a part of a buffer, after all earlier work on it. The layouts may differ. `release` is as
/// in `bufferry_to_device`. `done` may be null, since a later failure also goes to the leaves.
///
/// Ownership: the host memory stays unchanged until `release`, if there is one. The caller frees `*done`.
/// Threads: exclusive use of `part`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_to_device_into(
    manager: Option<&BufferryManager>,
    literal: *const BufferryLiteral,
    release: BufferryRelease,
    user_data: *mut c_void,
    buffer: *mut BufferryBuffer,
    part: *const BufferryPart,
    done: Option<&mut *mut BufferryEvent>,
) -> Option<Box<BufferryError>> {
    // SAFETY: the header's rules.
    let release = unsafe { Release::new(release, user_data) };
    create_if_wanted(done, move || {
        // SAFETY: the header's rules.
        let (source, to) = unsafe { (source(literal, release)?, view_mut(buffer, part)?) };
        Ok(required(manager, "manager")?.0.to_device_into(source, to)?.into())
    })
}

/// Waits for a part's data, and returns it in new host memory, in the device's dimension order.
///
/// Ownership: the caller frees `*owned`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_from_device(
    manager: Option<&BufferryManager>,
    buffer: Option<&BufferryBuffer>,
    part: *const BufferryPart,
    owned: Option<&mut *mut BufferryOwnedLiteral>,
) -> Option<Box<BufferryError>> {
    create(owned, "owned", || {
        // SAFETY: the header's rules.
        let part = unsafe { Part::with_cast(part, "part") }?;
        let (from, manager) = (part.of(buffer)?, &required(manager, "manager")?.0);
        let Some(cast) = part.cast else { return Ok(manager.from_device(from)?.into()) };
        let download = manager.download(from, Destination::allocated().cast(cast));
        Ok(wait::finish(download, manager.deadline())?.into())
    })
}

/// Waits for a part's data, and writes it in the literal's own layout. Gaps between strides stay untouched.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_from_device_into(
    manager: Option<&BufferryManager>,
    buffer: Option<&BufferryBuffer>,
    part: *const BufferryPart,
    literal: *const BufferryLiteral,
) -> Option<Box<BufferryError>> {
    call(|| {
        // SAFETY: the header's rules.
        let (part, mut to) =
            unsafe { (Part::with_cast(part, "part")?, BufferryLiteral::destination(literal)?) };
        let (from, manager) = (part.of(buffer)?, &required(manager, "manager")?.0);
        Ok(match part.cast {
            None => manager.from_device_into(from, &mut to),
            Some(cast) => manager.download(from, Destination::from(to).cast(cast)).wait(),
        }?)
    })
}

/// Like `bufferry_from_device_into`, but never blocks. The data is there once `*done` has succeeded. Pinned memory
/// goes by direct DMA only if there is a `release`, since nothing else can say that a lost device may still write it.
///
/// Ownership: the host memory is the transfer's until `*done` has an outcome. After `BUFFERRY_DEVICE_LOST`, wait for
/// `release` too, if there is one. The caller frees `*done`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_from_device_async(
    manager: Option<&BufferryManager>,
    buffer: Option<&BufferryBuffer>,
    part: *const BufferryPart,
    literal: *const BufferryLiteral,
    release: BufferryRelease,
    user_data: *mut c_void,
    done: Option<&mut *mut BufferryEvent>,
) -> Option<Box<BufferryError>> {
    // SAFETY: the header's rules.
    let release = unsafe { Release::new(release, user_data) };
    create(done, "done", move || {
        let manager = &required(manager, "manager")?.0;
        // SAFETY: the header's rules, which leave the memory to the transfer.
        let (part, to) = unsafe {
            let (part, to) =
                (Part::with_cast(part, "part")?, BufferryLiteral::destination(literal)?);
            match release.is_null() {
                true => (part, Destination::staged(to)),
                false => (part, Destination::raw(to, release.into_callback())),
            }
        };
        let to = part.add_cast(to);
        Ok(manager.try_download(part.of(buffer)?, to)?.into())
    })
}
