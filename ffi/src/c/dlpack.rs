//! DLPack exchange, versioned and legacy.

use std::ffi::c_void;
use std::ptr::{self, NonNull};

use super::arguments::{required, unknown};
use super::call::{call, create};
use super::error::{Failure, Result};
use super::part::view;
use super::{
    BUFFERRY_UNSUPPORTED, BufferryBuffer, BufferryError, BufferryManager, BufferryPart,
    BufferryStream,
};
use crate::dlpack::{
    self, Access, Copying, DLManagedTensor, DLManagedTensorVersioned, Managed, Refusal, Terms,
};

/// How a tensor is exchanged. With no flag, memory is shared where the layout allows, and otherwise copied within
/// the same kind of memory.
pub type BufferryDLPackFlags = u32;
/// Refuse what would need a copy, and say why.
pub const BUFFERRY_DLPACK_MUST_SHARE: BufferryDLPackFlags = 1;
/// Copy even what could be shared.
pub const BUFFERRY_DLPACK_MUST_COPY: BufferryDLPackFlags = 2;
/// The result must be in the device's own memory.
pub const BUFFERRY_DLPACK_ON_DEVICE: BufferryDLPackFlags = 4;
/// The result must be in ordinary host memory, as a host device's is.
pub const BUFFERRY_DLPACK_ON_CPU: BufferryDLPackFlags = 8;
/// The result will be written, so memory that is read-only is copied. For a legacy import, which cannot tell, the caller
/// vouches that the producer allows it.
pub const BUFFERRY_DLPACK_WRITABLE: BufferryDLPackFlags = 16;
/// The result will only be read. For a legacy export, which cannot say so, the caller vouches for the consumer.
pub const BUFFERRY_DLPACK_READ_ONLY: BufferryDLPackFlags = 32;

fn terms<'a>(
    manager: &BufferryManager,
    flags: BufferryDLPackFlags,
    stream: Option<&'a BufferryStream>,
) -> Result<Terms<'a>> {
    let invalid = || unknown("flags", flags, "valid combination of BufferryDLPackFlags");
    let copying_flags = BUFFERRY_DLPACK_MUST_SHARE | BUFFERRY_DLPACK_MUST_COPY;
    let copying = match flags & copying_flags {
        0 => Copying::IfNeeded,
        BUFFERRY_DLPACK_MUST_SHARE => Copying::Never,
        BUFFERRY_DLPACK_MUST_COPY => Copying::Always,
        _ => return Err(invalid()),
    };
    let access_flags = BUFFERRY_DLPACK_WRITABLE | BUFFERRY_DLPACK_READ_ONLY;
    let access = match flags & access_flags {
        0 => None,
        BUFFERRY_DLPACK_WRITABLE => Some(Access::Write),
        BUFFERRY_DLPACK_READ_ONLY => Some(Access::Read),
        _ => return Err(invalid()),
    };
    let memory = match flags & !(copying_flags | access_flags) {
        0 => None,
        BUFFERRY_DLPACK_ON_DEVICE => Some(bufferry::MemoryKind::Device),
        BUFFERRY_DLPACK_ON_CPU => Some(bufferry::MemoryKind::UnpinnedHost),
        _ => return Err(invalid()),
    };
    Ok(Terms {
        copying,
        access,
        memory,
        stream: stream.map(|stream| &stream.0),
        owns_stream: stream.is_some_and(BufferryStream::is_owned),
        deadline: manager.0.deadline(),
    })
}

fn failure(refusal: Refusal) -> Failure {
    match refusal {
        Refusal::Unsupported(message) => Failure::new(BUFFERRY_UNSUPPORTED, message),
        Refusal::Malformed(message) => Failure::invalid(message),
        Refusal::Transfer(error) => error.into(),
    }
}

/// # Safety
/// `tensor` is null, or a live tensor that is ours from now on.
unsafe fn import<T: Managed>(
    manager: Option<&BufferryManager>,
    tensor: *mut T,
    flags: BufferryDLPackFlags,
    stream: Option<&BufferryStream>,
    buffer: Option<&mut *mut BufferryBuffer>,
) -> Option<Box<BufferryError>> {
    // SAFETY: the caller's promise.
    let tensor = NonNull::new(tensor).map(|tensor| unsafe { dlpack::Foreign::new(tensor) });
    create(buffer, "buffer", move || {
        let (manager, tensor) = (required(manager, "manager")?, required(tensor, "tensor")?);
        dlpack::import(&manager.0, tensor, terms(manager, flags, stream)?)
            .map(BufferryBuffer)
            .map_err(failure)
    })
}

/// # Safety
/// `part` follows the header's rules.
unsafe fn export<T: Managed>(
    manager: Option<&BufferryManager>,
    buffer: Option<&BufferryBuffer>,
    part: *const BufferryPart,
    flags: BufferryDLPackFlags,
    stream: Option<&BufferryStream>,
    tensor: Option<&mut *mut T>,
) -> Option<Box<BufferryError>> {
    call(|| {
        let tensor = required(tensor, "tensor")?;
        *tensor = ptr::null_mut();
        // SAFETY: the caller's promise.
        let (view, manager) = (unsafe { view(buffer, part) }?, required(manager, "manager")?);
        let terms = terms(manager, flags, stream)?;
        // SAFETY: the header's rules.
        *tensor =
            unsafe { dlpack::export(&manager.0, &view, terms, ()) }.map_err(failure)?.as_ptr();
        Ok(())
    })
}

/// A buffer over a DLPack 1.x tensor, or a copy of it. A shared read-only tensor gives a frozen buffer. A copy has
/// read the tensor when this returns.
///
/// `stream` is the one that the producer was told of: the data is there once the work now on it is done. For CUDA's
/// kinds of memory, null means the legacy default stream. For `kDLCPU` it means that the data is there already.
///
/// Ownership: takes `tensor`, also on failure, and calls its deleter once, after the last handle and all work: on a
/// thread of the library's, or during this or a later import. So hold no lock that any deleter takes, but Python's.
/// The caller frees `*buffer`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_dlpack_import(
    manager: Option<&BufferryManager>,
    tensor: *mut DLManagedTensorVersioned,
    flags: BufferryDLPackFlags,
    stream: Option<&BufferryStream>,
    buffer: Option<&mut *mut BufferryBuffer>,
) -> Option<Box<BufferryError>> {
    // SAFETY: the header's rules.
    unsafe { import(manager, tensor, flags, stream, buffer) }
}

/// As `bufferry_dlpack_import`, for the struct that has no version. It cannot say whether it may be written, so a
/// buffer that shares it is frozen, unless `flags` has `BUFFERRY_DLPACK_WRITABLE`.
///
/// Ownership: takes `tensor`, also on failure. The caller frees `*buffer`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_dlpack_import_legacy(
    manager: Option<&BufferryManager>,
    tensor: *mut DLManagedTensor,
    flags: BufferryDLPackFlags,
    stream: Option<&BufferryStream>,
    buffer: Option<&mut *mut BufferryBuffer>,
) -> Option<Box<BufferryError>> {
    // SAFETY: the header's rules.
    unsafe { import(manager, tensor, flags, stream, buffer) }
}

/// A DLPack 1.1 tensor of a part that is one static array. A shared one is marked read-only, and is a hold as
/// `bufferry_export` gives. A copy is marked as one, and is the consumer's to write. A region with gaps is copied.
///
/// `stream` is the consumer's, and is made to wait for the data. If it is null, the call blocks until the data is
/// there. Data that has failed is refused. Data behind a launch that has not ended gives a stream
/// `BUFFERRY_NOT_RECORDED`, unless `manager` has a deadline: then the call waits for the launch.
///
/// The memory outlasts the work that is on `stream` when the deleter runs. For CUDA's kinds of memory, null means the
/// legacy default stream. Any other adopted stream may be destroyed once this returns, so the memory then outlasts
/// all of the work in the device's context.
///
/// Ownership: the consumer calls the deleter of `*tensor` once, on any thread. `buffer` may go first.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_dlpack_export(
    manager: Option<&BufferryManager>,
    buffer: Option<&BufferryBuffer>,
    part: *const BufferryPart,
    flags: BufferryDLPackFlags,
    stream: Option<&BufferryStream>,
    tensor: Option<&mut *mut DLManagedTensorVersioned>,
) -> Option<Box<BufferryError>> {
    // SAFETY: the header's rules.
    unsafe { export(manager, buffer, part, flags, stream, tensor) }
}

/// As `bufferry_dlpack_export`, for the struct that has no version. It cannot say that shared memory is read-only, so
/// it is a copy, unless `flags` has `BUFFERRY_DLPACK_READ_ONLY`. `BUFFERRY_DLPACK_MUST_SHARE` makes the same promise
/// for the consumer, but for a leaf that is not frozen.
///
/// Ownership: the consumer calls the deleter of `*tensor` once, on any thread. `buffer` may go first.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_dlpack_export_legacy(
    manager: Option<&BufferryManager>,
    buffer: Option<&BufferryBuffer>,
    part: *const BufferryPart,
    flags: BufferryDLPackFlags,
    stream: Option<&BufferryStream>,
    tensor: Option<&mut *mut DLManagedTensor>,
) -> Option<Box<BufferryError>> {
    // SAFETY: the header's rules.
    unsafe { export(manager, buffer, part, flags, stream, tensor) }
}

/// The destructor to give Python's `PyCapsule_New` with an exported tensor. It deletes one that no consumer took,
/// which would otherwise hold back its buffer's writers for ever. In a process without Python it does nothing.
///
/// Ownership: takes the tensor of `capsule`, if that is still named `dltensor` or `dltensor_versioned`.
/// Threads: the one on which Python destroys the capsule.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_dlpack_delete_capsule(capsule: *mut c_void) {
    // SAFETY: the header's rules.
    unsafe { dlpack::delete_capsule(capsule) }
}
