//! Transfers that are planned once, and then called with only pointers.

use std::ffi::c_void;
use std::ptr::{self, NonNull};

use bufferry::{Prepared, Shape, TransferManager};

use super::arguments::{array, check_array, deadline, required};
use super::call::{call, create, free};
use super::error::Result;
use super::part::{view, view_mut};
use super::{
    BufferryBuffer, BufferryError, BufferryEvent, BufferryManager, BufferryPart, BufferryShape,
};

/// Uploads and downloads between one host shape and one device shape, planned ahead. Each call takes one pointer
/// for each of the shape's leaves, to dense memory at any alignment. That of a leaf with no bytes is ignored.
#[derive(Debug)]
pub struct BufferryPrepared(pub Prepared);

/// Each leaf's memory, none of which is null.
///
/// # Safety
/// `leaves` is null, or has a pointer for each leaf and lasts for `'a`.
#[inline]
pub(super) unsafe fn leaf_memory<'a>(
    prepared: &'a Prepared,
    leaves: *const *mut c_void,
) -> Result<impl Iterator<Item = *mut [u8]> + Clone + 'a> {
    let sizes = prepared.leaf_sizes();
    // SAFETY: the caller's promise.
    let starts = unsafe { array(leaves, sizes.len(), "leaves") }?;
    let memory = starts.iter().zip(sizes).map(|(start, size)| {
        let start = if size == 0 { NonNull::dangling().as_ptr() } else { start.cast() };
        ptr::slice_from_raw_parts_mut(start, size)
    });
    for (position, leaf) in memory.clone().enumerate() {
        check_array(leaf.cast::<u8>(), leaf.len(), format_args!("leaves[{position}]"))?;
    }
    Ok(memory)
}

fn plan(
    manager: Option<&BufferryManager>,
    host_shape: Option<&BufferryShape>,
    device_shape: Option<&BufferryShape>,
    prepare: fn(&TransferManager, &Shape, &Shape) -> bufferry::Result<Prepared>,
) -> Result<BufferryPrepared> {
    let device_shape = &required(device_shape, "device_shape")?.0;
    let host_shape =
        host_shape.map_or_else(|| device_shape.to_host_shape(), |shape| shape.0.clone());
    Ok(BufferryPrepared(prepare(&required(manager, "manager")?.0, &host_shape, device_shape)?))
}

/// Plans transfers between host memory of one static shape and buffers of another, which may differ from it in
/// layout alone. If `host_shape` is null, the host has the device's dimension orders.
///
/// Ownership: the caller frees `*prepared`.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_prepare(
    manager: Option<&BufferryManager>,
    host_shape: Option<&BufferryShape>,
    device_shape: Option<&BufferryShape>,
    prepared: Option<&mut *mut BufferryPrepared>,
) -> Option<Box<BufferryError>> {
    create(prepared, "prepared", || {
        plan(manager, host_shape, device_shape, TransferManager::prepare)
    })
}

/// As `bufferry_prepare`, for shapes that may also differ in their floating-point types. Those are then cast each
/// way, as `BufferryLiteral.cast` says.
///
/// Ownership: the caller frees `*prepared`.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_prepare_cast(
    manager: Option<&BufferryManager>,
    host_shape: Option<&BufferryShape>,
    device_shape: Option<&BufferryShape>,
    prepared: Option<&mut *mut BufferryPrepared>,
) -> Option<Box<BufferryError>> {
    let prepare = TransferManager::prepare_cast;
    create(prepared, "prepared", || plan(manager, host_shape, device_shape, prepare))
}

/// A second handle on the same plan, with a deadline as `bufferry_manager_with_deadline` sets one.
///
/// Ownership: the caller frees `*limited`, and still `prepared`.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_prepared_with_deadline(
    prepared: Option<&BufferryPrepared>,
    timeout_ns: i64,
    limited: Option<&mut *mut BufferryPrepared>,
) -> Option<Box<BufferryError>> {
    create(limited, "limited", || {
        let prepared = &required(prepared, "prepared")?.0;
        let limited = deadline(timeout_ns).map(|at| prepared.with_deadline(at));
        Ok(BufferryPrepared(limited.unwrap_or_else(|| prepared.clone())))
    })
}

/// Starts to overwrite a buffer of the prepared shape, and is done with the host memory when it returns.
///
/// Ownership: borrows.
/// Threads: exclusive use of `buffer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_prepared_to_device(
    prepared: Option<&BufferryPrepared>,
    leaves: *const *const c_void,
    buffer: Option<&mut BufferryBuffer>,
) -> Option<Box<BufferryError>> {
    let buffer = buffer.map_or(ptr::null_mut(), ptr::from_mut);
    // SAFETY: the header's rules.
    unsafe { bufferry_prepared_to_part(prepared, leaves, buffer, ptr::null()) }
}

/// As `bufferry_prepared_to_device`, for a part that has the prepared shape.
///
/// Ownership: borrows.
/// Threads: exclusive use of `part`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_prepared_to_part(
    prepared: Option<&BufferryPrepared>,
    leaves: *const *const c_void,
    buffer: *mut BufferryBuffer,
    part: *const BufferryPart,
) -> Option<Box<BufferryError>> {
    call(|| {
        let prepared = required(prepared, "prepared")?;
        // SAFETY: the header's rules.
        let (leaves, to) = unsafe {
            (leaf_memory(&prepared.0, leaves.cast())?.map(|leaf| &*leaf), view_mut(buffer, part)?)
        };
        Ok(prepared.0.to_device_into(leaves, to)?)
    })
}

/// Downloads a buffer of the prepared shape. With a null `done` it waits for the data, and otherwise never blocks.
///
/// Ownership: the host memory is the transfer's until `*done` has an outcome; the array of pointers is only
/// borrowed. The caller frees `*done`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_prepared_from_device(
    prepared: Option<&BufferryPrepared>,
    buffer: Option<&BufferryBuffer>,
    leaves: *const *mut c_void,
    done: Option<&mut *mut BufferryEvent>,
) -> Option<Box<BufferryError>> {
    // SAFETY: the header's rules.
    unsafe { bufferry_prepared_from_part(prepared, buffer, ptr::null(), leaves, done) }
}

/// As `bufferry_prepared_from_device`, for a part that has the prepared shape.
///
/// Ownership: as there. The caller frees `*done`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_prepared_from_part(
    prepared: Option<&BufferryPrepared>,
    buffer: Option<&BufferryBuffer>,
    part: *const BufferryPart,
    leaves: *const *mut c_void,
    done: Option<&mut *mut BufferryEvent>,
) -> Option<Box<BufferryError>> {
    let arguments = || -> Result<_> {
        let prepared = required(prepared, "prepared")?;
        // SAFETY: the header's rules.
        let (leaves, from) = unsafe {
            (leaf_memory(&prepared.0, leaves)?.map(|leaf| &mut *leaf), view(buffer, part)?)
        };
        Ok((&prepared.0, from, leaves))
    };
    if done.is_none() {
        return call(|| {
            let (prepared, from, leaves) = arguments()?;
            Ok(prepared.from_device_into(from, leaves)?)
        });
    }
    create(done, "done", || {
        let (prepared, from, leaves) = arguments()?;
        // SAFETY: the caller leaves the memory alone until the outcome.
        Ok(unsafe { prepared.from_device_into_raw(from, leaves) }?.into())
    })
}

/// Frees a plan. Its transfers go on.
///
/// Ownership: takes `prepared`.
/// Threads: exclusive use of `prepared`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_prepared_free(prepared: Option<Box<BufferryPrepared>>) {
    free(prepared);
}
