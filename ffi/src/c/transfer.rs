//! Uploads, downloads and copies between buffers.

use std::ffi::c_void;

use bufferry::{BufferViewMut, Destination, DeviceCopy, Source};

use super::arguments::required;
use super::call::{call, create, create_if_wanted};
use super::error::{Failure, Result};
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
    let (literal, cast) = unsafe { BufferryLiteral::source(literal) }?;
    let source = match release.is_null() {
        true => literal.into(),
        // SAFETY: the caller's promise.
        false => unsafe { Source::raw(literal, release.into_callback()) },
    };
    Ok(cast.into_iter().fold(source, Source::cast))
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
        let to = part.cast.into_iter().fold(to, Destination::cast);
        Ok(manager.try_download(part.of(buffer)?, to)?.into())
    })
}

/// Starts to copy a part to a new buffer of the same shape on the device of `to_manager`, which may be `manager`.
/// It never blocks, and treats a full pool as `bufferry_to_device` does with a `release`.
///
/// Ownership: the caller frees `*copy`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_copy(
    manager: Option<&BufferryManager>,
    buffer: Option<&BufferryBuffer>,
    part: *const BufferryPart,
    to_manager: Option<&BufferryManager>,
    copy: Option<&mut *mut BufferryBuffer>,
) -> Option<Box<BufferryError>> {
    create(copy, "copy", || {
        // SAFETY: the header's rules.
        let part = unsafe { Part::with_cast(part, "part") }?;
        let copy = required(manager, "manager")?.0.copy(part.of(buffer)?);
        let copy = part.cast.into_iter().fold(copy, DeviceCopy::cast);
        Ok(BufferryBuffer(copy.to(&required(to_manager, "to_manager")?.0)?))
    })
}

/// Starts to copy a part over another, which may be of the same buffer if they share no byte. Devices, layouts and
/// kinds of memory may differ. It never blocks. `done` may be null.
///
/// Ownership: the caller frees `*done`.
/// Threads: exclusive use of `to_part`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_copy_into(
    manager: Option<&BufferryManager>,
    buffer: *const BufferryBuffer,
    part: *const BufferryPart,
    to_manager: Option<&BufferryManager>,
    to_buffer: *mut BufferryBuffer,
    to_part: *const BufferryPart,
    done: Option<&mut *mut BufferryEvent>,
) -> Option<Box<BufferryError>> {
    create_if_wanted(done, || {
        // SAFETY: the header's rules. Parts that overlap are refused before either is used.
        let (buffer, part, whole, to_part) = unsafe {
            let whole = BufferViewMut::shared(&required(to_buffer.as_ref(), "to_buffer")?.0);
            (buffer.as_ref(), Part::with_cast(part, "part")?, whole, Part::new(to_part, "to_part")?)
        };
        let (from, to) = (part.of(buffer)?, to_part.of_mut(whole)?);
        if from.overlaps(&to.as_view()) {
            return Err(Failure::invalid(format_args!(
                "cannot copy {part} over {to_part}: they overlap, and a copy may not read and write the same byte"
            )));
        }
        let copy = required(manager, "manager")?.0.copy(from);
        let copy = part.cast.into_iter().fold(copy, DeviceCopy::cast);
        Ok(copy.over(&required(to_manager, "to_manager")?.0, to)?.into())
    })
}
