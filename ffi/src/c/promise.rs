//! Buffers that are handed out before their data exists.

use std::ffi::{c_char, c_void};
use std::ptr;

use bufferry::{Literal, Producer};

use super::arguments::{array, deadline, escaped, required, text};
use super::call::{call, create, create_if_wanted, free};
use super::error::Result;
use super::release::Release;
use super::transfer::{lend, source};
use super::{
    BufferryBuffer, BufferryError, BufferryEvent, BufferryLiteral, BufferryManager,
    BufferryRelease, BufferryShape,
};

/// The right, and the duty, to fill a promised buffer. Its functions name a subtree by the `depth` tuple positions at
/// `index`, and refuse one that has a finished leaf.
#[derive(Debug)]
pub struct BufferryProducer(pub Producer);

/// # Safety
/// `index` follows the header's rules, and outlasts the result.
unsafe fn subtree(
    producer: Option<&mut BufferryProducer>,
    index: *const usize,
    depth: usize,
) -> Result<(&mut Producer, &[usize])> {
    // SAFETY: the caller's promise.
    Ok((&mut required(producer, "producer")?.0, unsafe { array(index, depth, "index") }?))
}

/// A buffer of exactly this shape that can be given to consumers at once. They park, holding no stream and no staging,
/// until the producer has finished the leaves that they read. It blocks only as `bufferry_buffer_allocate` does.
///
/// Ownership: the caller frees `*buffer` and `*producer`.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_promise(
    manager: Option<&BufferryManager>,
    shape: Option<&BufferryShape>,
    buffer: Option<&mut *mut BufferryBuffer>,
    mut producer: Option<&mut *mut BufferryProducer>,
) -> Option<Box<BufferryError>> {
    if let Some(producer) = &mut producer {
        **producer = ptr::null_mut();
    }
    create(buffer, "buffer", || {
        let (manager, place) = (required(manager, "manager")?, required(producer, "producer")?);
        let (buffer, producer) = manager.0.promise(&required(shape, "shape")?.0)?;
        *place = Box::into_raw(Box::new(BufferryProducer(producer)));
        Ok(BufferryBuffer(buffer))
    })
}

/// Starts to upload a subtree, and finishes it. `release` and `done` are as in `bufferry_to_device_into`.
///
/// Ownership: the host memory stays unchanged until `release`, if there is one. The caller frees `*done`.
/// Threads: exclusive use of `producer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_producer_fill(
    producer: Option<&mut BufferryProducer>,
    index: *const usize,
    depth: usize,
    literal: *const BufferryLiteral,
    release: BufferryRelease,
    user_data: *mut c_void,
    done: Option<&mut *mut BufferryEvent>,
) -> Option<Box<BufferryError>> {
    // SAFETY: the header's rules.
    let release = unsafe { Release::new(release, user_data) };
    // SAFETY: the header's rules.
    create_if_wanted(done, move || unsafe {
        let (producer, index) = subtree(producer, index, depth)?;
        Ok(producer.fill(index, source(literal, release)?)?.into())
    })
}

/// Starts to upload the `size` bytes at `data` to `offset` among one leaf's bytes on the device. Writes may come in any
/// order, and may overlap. `release` and `done` are as in `bufferry_to_device_into`.
///
/// Ownership: the host memory stays unchanged until `release`, if there is one. The caller frees `*done`.
/// Threads: exclusive use of `producer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_producer_write(
    producer: Option<&mut BufferryProducer>,
    index: *const usize,
    depth: usize,
    offset: usize,
    data: *const c_void,
    size: usize,
    release: BufferryRelease,
    user_data: *mut c_void,
    done: Option<&mut *mut BufferryEvent>,
) -> Option<Box<BufferryError>> {
    // SAFETY: the header's rules.
    let release = unsafe { Release::new(release, user_data) };
    // SAFETY: the header's rules.
    create_if_wanted(done, move || unsafe {
        let (producer, index) = subtree(producer, index, depth)?;
        let bytes = Literal::array(array(data.cast::<u8>(), size, "data")?, [size])?;
        Ok(producer.write(index, offset, lend(bytes, release))?.into())
    })
}

/// Finishes a subtree's leaves. Padding that was left out becomes zeros, and so does a leaf that `index` itself names,
/// if nothing was written to it. If any other byte is missing, it is refused and finishes nothing.
///
/// Ownership: borrows.
/// Threads: exclusive use of `producer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_producer_finish(
    producer: Option<&mut BufferryProducer>,
    index: *const usize,
    depth: usize,
) -> Option<Box<BufferryError>> {
    call(|| {
        // SAFETY: the header's rules.
        let (producer, index) = unsafe { subtree(producer, index, depth) }?;
        Ok(producer.finish(index)?)
    })
}

/// Finishes a subtree's leaves, of which all bytes that nothing has written become zeros.
///
/// Ownership: borrows.
/// Threads: exclusive use of `producer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_producer_finish_with_zeros(
    producer: Option<&mut BufferryProducer>,
    index: *const usize,
    depth: usize,
) -> Option<Box<BufferryError>> {
    call(|| {
        // SAFETY: the header's rules.
        let (producer, index) = unsafe { subtree(producer, index, depth) }?;
        Ok(producer.finish_with_zeros(index)?)
    })
}

/// Fails a subtree's leaves, as `bufferry_launch_fail` does a launch's outputs.
///
/// Ownership: borrows.
/// Threads: exclusive use of `producer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_producer_fail(
    producer: Option<&mut BufferryProducer>,
    index: *const usize,
    depth: usize,
    message: *const c_char,
) -> Option<Box<BufferryError>> {
    // SAFETY: the header's rules.
    call(|| unsafe {
        let (producer, index) = subtree(producer, index, depth)?;
        Ok(producer.fail(index, escaped(text(message, "message")?))?)
    })
}

/// Makes its uploads without a `release` give up once `timeout_ns` have passed from now, or never if that is negative.
/// Until this is called, it has the deadline of the manager handle that made it.
///
/// Ownership: borrows.
/// Threads: exclusive use of `producer`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_producer_set_deadline(
    producer: Option<&mut BufferryProducer>,
    timeout_ns: i64,
) -> Option<Box<BufferryError>> {
    call(|| required(producer, "producer").map(|it| it.0.set_deadline(deadline(timeout_ns))))
}

/// Frees a producer. Its uploads go on, and the leaves that it has not finished fail with `BUFFERRY_PRODUCER_FAILED`.
///
/// Ownership: takes `producer`.
/// Threads: exclusive use of `producer`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_producer_free(producer: Option<Box<BufferryProducer>>) {
    free(producer);
}
