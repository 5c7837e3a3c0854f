//! DLPack's structs and numbers, as of version 1.1.

#![allow(missing_docs, reason = "the names are those of `dlpack.h`")]

use std::ffi::c_void;
use std::ptr;

pub const VERSION: DLPackVersion = DLPackVersion { major: 1, minor: 1 };

pub const DEVICE_CPU: i32 = 1;
pub const DEVICE_CUDA: i32 = 2;
pub const DEVICE_CUDA_HOST: i32 = 3;
pub const DEVICE_CUDA_MANAGED: i32 = 13;

pub const FLAG_READ_ONLY: u64 = 1;
pub const FLAG_IS_COPIED: u64 = 2;
/// Elements of fewer than 8 bits take a byte each. Without it they are packed, the first in the low bits.
pub const FLAG_IS_SUBBYTE_TYPE_PADDED: u64 = 4;

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DLPackVersion {
    pub major: u32,
    pub minor: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DLDevice {
    pub device_type: i32,
    pub device_id: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DLDataType {
    pub code: u8,
    pub bits: u8,
    pub lanes: u16,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct DLTensor {
    pub data: *mut c_void,
    pub device: DLDevice,
    pub ndim: i32,
    pub dtype: DLDataType,
    pub shape: *mut i64,
    /// In elements. Null means row-major.
    pub strides: *mut i64,
    pub byte_offset: u64,
}

#[repr(C)]
#[derive(Debug)]
pub struct DLManagedTensor {
    pub dl_tensor: DLTensor,
    pub manager_ctx: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

#[repr(C)]
#[derive(Debug)]
pub struct DLManagedTensorVersioned {
    pub version: DLPackVersion,
    pub manager_ctx: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
    pub flags: u64,
    pub dl_tensor: DLTensor,
}

/// Either of the two structs that own a tensor.
pub trait Managed: Sized + 'static {
    const HAS_FLAGS: bool;

    fn new(tensor: DLTensor, flags: u64, deleter: unsafe extern "C" fn(*mut Self)) -> Self;

    /// The tensor and its flags, or the version, if that is one whose struct may differ.
    ///
    /// # Safety
    /// `this` is a live struct of some version.
    unsafe fn contents(this: *const Self) -> Result<(DLTensor, u64), DLPackVersion>;

    /// Every version keeps the deleter in the same place.
    ///
    /// # Safety
    /// As [`contents`](Self::contents).
    unsafe fn deleter(this: *const Self) -> Option<unsafe extern "C" fn(*mut Self)>;
}

impl Managed for DLManagedTensor {
    const HAS_FLAGS: bool = false;

    fn new(dl_tensor: DLTensor, _: u64, deleter: unsafe extern "C" fn(*mut Self)) -> Self {
        Self { dl_tensor, manager_ctx: ptr::null_mut(), deleter: Some(deleter) }
    }

    unsafe fn contents(this: *const Self) -> Result<(DLTensor, u64), DLPackVersion> {
        // SAFETY: the caller's promise.
        Ok((unsafe { (*this).dl_tensor }, 0))
    }

    unsafe fn deleter(this: *const Self) -> Option<unsafe extern "C" fn(*mut Self)> {
        // SAFETY: the caller's promise.
        unsafe { (*this).deleter }
    }
}

impl Managed for DLManagedTensorVersioned {
    const HAS_FLAGS: bool = true;

    fn new(dl_tensor: DLTensor, flags: u64, deleter: unsafe extern "C" fn(*mut Self)) -> Self {
        Self {
            version: VERSION,
            manager_ctx: ptr::null_mut(),
            deleter: Some(deleter),
            flags,
            dl_tensor,
        }
    }

    unsafe fn contents(this: *const Self) -> Result<(DLTensor, u64), DLPackVersion> {
        // SAFETY: the caller's promise, and the later fields are read only in a version that has them.
        unsafe {
            match (*this).version {
                version if version.major == VERSION.major => Ok(((*this).dl_tensor, (*this).flags)),
                version => Err(version),
            }
        }
    }

    unsafe fn deleter(this: *const Self) -> Option<unsafe extern "C" fn(*mut Self)> {
        // SAFETY: the caller's promise.
        unsafe { (*this).deleter }
    }
}
