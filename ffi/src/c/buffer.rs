//! Buffers.

use std::ptr;

use bufferry::{Error, Shape, ShapedBuffer};

use super::arguments::{array, deadline, null, required};
use super::call::{call, create, free};
use super::error::{Failure, Result};
use super::part::{view, view_mut};
use super::versioned::Versioned;
use super::{BufferryError, BufferryEvent, BufferryManager, BufferryPart, BufferryShape};
use crate::wait;

/// A tree of arrays on a device, with a definition event on each leaf.
#[derive(Debug)]
// Under a condition, so that cbindgen does not see it and keeps the type opaque.
#[cfg_attr(true, repr(transparent))]
pub struct BufferryBuffer(pub ShapedBuffer);

impl BufferryBuffer {
    pub(super) fn from_ref(buffer: &ShapedBuffer) -> &Self {
        // SAFETY: it is transparent.
        unsafe { &*ptr::from_ref(buffer).cast() }
    }
}

/// Facts about a part of a buffer.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct BufferryBufferInfo {
    /// `sizeof` this struct.
    pub struct_size: usize,
    /// 1 if some leaf is read-only, and otherwise 0.
    pub frozen: usize,
    /// 1 if each leaf's bytes lie together, and 0 for a region with gaps.
    pub contiguous: usize,
}

// SAFETY: it is all words.
unsafe impl Versioned for BufferryBufferInfo {}

/// A buffer of exactly this shape and these layouts. Its leaves cannot be read until something writes them.
/// If the pool is full, it waits for freed memory that is still in use.
///
/// Ownership: the caller frees `*buffer`.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_buffer_allocate(
    manager: Option<&BufferryManager>,
    shape: Option<&BufferryShape>,
    buffer: Option<&mut *mut BufferryBuffer>,
) -> Option<Box<BufferryError>> {
    create(buffer, "buffer", || {
        Ok(BufferryBuffer(required(manager, "manager")?.0.allocate(&required(shape, "shape")?.0)?))
    })
}

/// As `bufferry_buffer_allocate`, and then every byte is set to zero. This is how a cache or an arena starts.
///
/// Ownership: the caller frees `*buffer`.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_buffer_allocate_zeroed(
    manager: Option<&BufferryManager>,
    shape: Option<&BufferryShape>,
    buffer: Option<&mut *mut BufferryBuffer>,
) -> Option<Box<BufferryError>> {
    create(buffer, "buffer", || {
        let (manager, shape) = (&required(manager, "manager")?.0, &required(shape, "shape")?.0);
        Ok(BufferryBuffer(manager.allocate_zeroed(shape)?))
    })
}

/// The shape of a part, with the layouts that the device holds it in.
///
/// Ownership: the caller frees `*shape`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_buffer_shape(
    buffer: Option<&BufferryBuffer>,
    part: *const BufferryPart,
    shape: Option<&mut *mut BufferryShape>,
) -> Option<Box<BufferryError>> {
    // SAFETY: the header's rules.
    create(shape, "shape", || Ok(BufferryShape(unsafe { view(buffer, part) }?.shape().clone())))
}

/// Fills `info`.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_buffer_info(
    buffer: Option<&BufferryBuffer>,
    part: *const BufferryPart,
    info: *mut BufferryBufferInfo,
) -> Option<Box<BufferryError>> {
    // SAFETY: the header's rules.
    call(|| unsafe {
        let view = view(buffer, part)?;
        let (frozen, contiguous) = (view.is_frozen()?.into(), view.is_contiguous().into());
        BufferryBufferInfo { struct_size: 0, frozen, contiguous }.write(info, "info")
    })
}

/// Waits for the sizes of a part's dynamic leaves, and gives the static shape that they make.
///
/// Ownership: the caller frees `*shape`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_buffer_current_shape(
    manager: Option<&BufferryManager>,
    buffer: Option<&BufferryBuffer>,
    part: *const BufferryPart,
    shape: Option<&mut *mut BufferryShape>,
) -> Option<Box<BufferryError>> {
    create(shape, "shape", || {
        // SAFETY: the header's rules.
        let view = unsafe { view(buffer, part) }?;
        let manager = required(manager, "manager")?;
        Ok(BufferryShape(wait::finish(manager.0.current_shape(view), manager.0.deadline())?))
    })
}

/// The event that says when a part holds its data. It has already failed if a leaf cannot be read.
///
/// Ownership: the caller frees `*event`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_buffer_event(
    buffer: Option<&BufferryBuffer>,
    part: *const BufferryPart,
    event: Option<&mut *mut BufferryEvent>,
) -> Option<Box<BufferryError>> {
    // SAFETY: the header's rules.
    create(event, "event", || Ok(BufferryEvent(unsafe { view(buffer, part) }?.definition_event())))
}

/// Blocks until all work so far on a part, its readers too, has reached its streams. A launch that donates it or writes
/// it in place then gets no `BUFFERRY_NOT_RECORDED`.
///
/// Ownership: borrows.
/// Threads: exclusive use of `part`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_buffer_wait_recorded(
    buffer: *mut BufferryBuffer,
    part: *const BufferryPart,
    timeout_ns: i64,
) -> Option<Box<BufferryError>> {
    call(|| {
        // SAFETY: the header's rules.
        let mut view = unsafe { view_mut(buffer, part) }?;
        // That work may be waiting for a later callback.
        let (until, late) = match deadline(timeout_ns) {
            None if view.as_view().device().is_in_callback() => (deadline(0), Error::WouldDeadlock),
            until => (until, Error::TimedOut),
        };
        Ok(wait::block_on_until(view.recorded(), until).unwrap_or(Err(late))?)
    })
}

/// Gives a row-major array `rank` other dimensions, with no copy. Its work and its events stay.
///
/// Ownership: borrows.
/// Threads: exclusive use of `buffer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_buffer_reshape(
    buffer: Option<&mut BufferryBuffer>,
    dimensions: *const usize,
    rank: usize,
) -> Option<Box<BufferryError>> {
    call(|| {
        // SAFETY: the header's rules.
        let dimensions = unsafe { array(dimensions, rank, "dimensions") }?;
        Ok(required(buffer, "buffer")?.0.reshape(dimensions)?)
    })
}

/// Makes an array one of any type and layout that has as many bytes, with no copy. Its work and its events stay.
///
/// Ownership: borrows.
/// Threads: exclusive use of `buffer`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_buffer_bitcast(
    buffer: Option<&mut BufferryBuffer>,
    shape: Option<&BufferryShape>,
) -> Option<Box<BufferryError>> {
    call(|| Ok(required(buffer, "buffer")?.0.bitcast(&required(shape, "shape")?.0)?))
}

/// Moves the subtree at `index` into a buffer of its own, without copying. `buffer` keeps its shape, and refuses
/// any use of those leaves.
///
/// Ownership: the caller frees `*taken`, and still `buffer`.
/// Threads: exclusive use of `buffer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_buffer_take(
    buffer: Option<&mut BufferryBuffer>,
    index: *const usize,
    depth: usize,
    taken: Option<&mut *mut BufferryBuffer>,
) -> Option<Box<BufferryError>> {
    create(taken, "taken", || {
        // SAFETY: the header's rules.
        let index = unsafe { array(index, depth, "index") }?;
        Ok(BufferryBuffer(required(buffer, "buffer")?.0.take(index)?))
    })
}

/// Swaps the subtree at `index`, taken or not, with `other`, which has the same shape and layouts.
///
/// Ownership: borrows.
/// Threads: exclusive use of `buffer` and `other`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_buffer_swap(
    buffer: *mut BufferryBuffer,
    index: *const usize,
    depth: usize,
    other: *mut BufferryBuffer,
) -> Option<Box<BufferryError>> {
    call(|| {
        if buffer == other && !buffer.is_null() {
            let why = "the two buffers are the same; take one part out of it first";
            return Err(Failure::invalid(why));
        }
        // SAFETY: the header's rules, and the two differ.
        let (buffer, index, other) =
            unsafe { (buffer.as_mut(), array(index, depth, "index")?, other.as_mut()) };
        Ok(required(buffer, "buffer")?.0.swap(index, &mut required(other, "other")?.0)?)
    })
}

/// Moves the leaves of `count` buffers into one tuple, without copying.
///
/// Ownership: the caller frees `*tuple`, and still each element, whose leaves are taken.
/// Threads: exclusive use of the elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_buffer_tuple(
    manager: Option<&BufferryManager>,
    elements: *const *mut BufferryBuffer,
    count: usize,
    tuple: Option<&mut *mut BufferryBuffer>,
) -> Option<Box<BufferryError>> {
    create(tuple, "tuple", || {
        let device = required(manager, "manager")?.0.device();
        // SAFETY: the header's rules.
        let elements = unsafe { array(elements, count, "elements") }?;
        // A buffer may be listed twice, so no two of these references ever exist together.
        let element = |position: usize| {
            // SAFETY: the header's rules.
            let element = unsafe { elements[position].as_mut() }.map(|element| &mut element.0);
            element.ok_or_else(|| null(format_args!("elements[{position}]")))
        };

        let shapes = (0..count).map(|position| match element(position)? {
            element if element.device() == device => Ok(element.shape().clone()),
            element => {
                let (found, expected) = (format!("{:#}", element.device()), format!("{device:#}"));
                Err(Error::WrongDevice { what: "buffer", found, expected }.into())
            }
        });
        Shape::tuple(shapes.collect::<Result<Vec<_>>>()?)?;

        let mut taken = Vec::with_capacity(count);
        for position in 0..count {
            match element(position)?.take([]) {
                Ok(leaves) => taken.push(leaves),
                Err(error) => {
                    for (position, leaves) in taken.iter_mut().enumerate() {
                        element(position)?.swap([], leaves)?;
                    }
                    return Err(error.into());
                }
            }
        }
        Ok(BufferryBuffer(ShapedBuffer::tuple(device, taken)?))
    })
}

/// Makes every leaf read-only for good: an overwrite or a donation is refused.
///
/// Ownership: borrows.
/// Threads: exclusive use of `buffer`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_buffer_freeze(
    buffer: Option<&mut BufferryBuffer>,
) -> Option<Box<BufferryError>> {
    call(|| required(buffer, "buffer").map(|buffer| buffer.0.freeze()))
}

/// Frees a buffer without waiting. Its memory is reused once the work that touches it has stopped.
///
/// Ownership: takes `buffer`.
/// Threads: exclusive use of `buffer`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_buffer_free(buffer: Option<Box<BufferryBuffer>>) {
    free(buffer);
}
