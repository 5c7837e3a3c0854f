//! The destructor of a Python capsule that holds a tensor. It finds Python's functions in the running process.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::transmute;
use std::ptr::NonNull;

use super::{DLManagedTensor, DLManagedTensorVersioned, Foreign, Managed};

type OfCapsule<R> = Option<unsafe extern "C" fn(*mut c_void, *const c_char) -> R>;

/// Deletes the tensor, unless a consumer has taken it and so renamed the capsule.
///
/// # Safety
/// `capsule` is null, or a capsule that Python is destroying on this thread.
pub(crate) unsafe fn delete_capsule(capsule: *mut c_void) {
    // SAFETY: the caller's promise, and DLPack gives each struct this name.
    unsafe {
        delete_if_named::<DLManagedTensor>(capsule, c"dltensor");
        delete_if_named::<DLManagedTensorVersioned>(capsule, c"dltensor_versioned");
    }
}

/// # Safety
/// As [`delete_capsule`], and a capsule of this name owns a `T`.
unsafe fn delete_if_named<T: Managed>(capsule: *mut c_void, name: &CStr) -> Option<()> {
    // SAFETY: these are the types of the two functions, and the caller vouches for the capsule.
    unsafe {
        let find = |symbol: &CStr| libc::dlsym(libc::RTLD_DEFAULT, symbol.as_ptr());
        let is_valid = transmute::<*mut c_void, OfCapsule<c_int>>(find(c"PyCapsule_IsValid"))?;
        let pointer = transmute::<*mut c_void, OfCapsule<*mut T>>(find(c"PyCapsule_GetPointer"))?;
        // Asked first, since it leaves alone an exception that is on its way up.
        if is_valid(capsule, name.as_ptr()) != 0 {
            drop(Foreign::new(NonNull::new(pointer(capsule, name.as_ptr()))?));
        }
    }
    Some(())
}
