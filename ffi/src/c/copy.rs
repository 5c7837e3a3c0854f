//! Copies between buffers.

use std::ptr;

use bufferry::{BufferViewMut, DeviceCopy, PrimitiveType};

use super::arguments::required;
use super::call::{create, create_if_wanted};
use super::error::{Failure, Result};
use super::part::Part;
use super::versioned::Versioned;
use super::{
    BufferryBuffer, BufferryError, BufferryEvent, BufferryManager, BufferryPart, BufferryStream,
};

/// How one copy goes. Zero gives each choice its default.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct BufferryCopyOptions {
    /// `sizeof` this struct.
    pub struct_size: usize,
    /// The stream of the device's copies, which is either device's. By default the destination's manager picks one.
    pub stream: *const BufferryStream,
    /// Not zero, to go through the host even where the devices, or a registered function, could copy directly.
    pub relayed: usize,
}

// SAFETY: it is all words.
unsafe impl Versioned for BufferryCopyOptions {}

/// # Safety
/// `options` follow the header's rules, and their stream lasts for `'a`.
unsafe fn choose<'a>(
    copy: DeviceCopy<'a>,
    cast: Option<PrimitiveType>,
    options: *const BufferryCopyOptions,
) -> Result<DeviceCopy<'a>> {
    // SAFETY: the caller's promise.
    let (stream, relayed) = unsafe {
        let options = Versioned::read_or_default(options, "options")?;
        (options.stream.as_ref(), options.relayed != 0)
    };
    let copy = cast.into_iter().fold(copy, DeviceCopy::cast);
    let copy = stream.into_iter().fold(copy, |copy, stream| copy.on(&stream.0));
    Ok(if relayed { copy.relayed() } else { copy })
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
    // SAFETY: the header's rules.
    unsafe { bufferry_copy_with_options(manager, buffer, part, to_manager, ptr::null(), copy) }
}

/// As `bufferry_copy`. `options` may be null.
///
/// Ownership: an adopted or borrowed stream is kept until the copy has an outcome. The caller frees `*copy`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_copy_with_options(
    manager: Option<&BufferryManager>,
    buffer: Option<&BufferryBuffer>,
    part: *const BufferryPart,
    to_manager: Option<&BufferryManager>,
    options: *const BufferryCopyOptions,
    copy: Option<&mut *mut BufferryBuffer>,
) -> Option<Box<BufferryError>> {
    // SAFETY: the header's rules.
    create(copy, "copy", || unsafe {
        let part = Part::with_cast(part, "part")?;
        let copy = required(manager, "manager")?.0.copy(part.of(buffer)?);
        let copy = choose(copy, part.cast, options)?;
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
    let (copy, options) = (bufferry_copy_into_with_options, ptr::null());
    // SAFETY: the header's rules.
    unsafe { copy(manager, buffer, part, to_manager, to_buffer, to_part, options, done) }
}

/// As `bufferry_copy_into`. `options` may be null.
///
/// Ownership: an adopted or borrowed stream is kept until the copy has an outcome. The caller frees `*done`.
/// Threads: exclusive use of `to_part`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_copy_into_with_options(
    manager: Option<&BufferryManager>,
    buffer: *const BufferryBuffer,
    part: *const BufferryPart,
    to_manager: Option<&BufferryManager>,
    to_buffer: *mut BufferryBuffer,
    to_part: *const BufferryPart,
    options: *const BufferryCopyOptions,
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
        // SAFETY: the header's rules.
        let copy =
            unsafe { choose(required(manager, "manager")?.0.copy(from), part.cast, options) }?;
        Ok(copy.over(&required(to_manager, "to_manager")?.0, to)?.into())
    })
}
