//! Text that may hold a NUL, as the names in a file can, and paths.

use std::ffi::{CStr, OsStr, c_char};
use std::fmt::Display;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::arguments::{array, check_array};
use super::error::{Failure, Result};

/// UTF-8 that may hold a NUL. The library's has a terminator after its `size` bytes. The caller's needs none.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct BufferryText {
    /// Its first byte.
    pub data: *const c_char,
    /// Its length in bytes.
    pub size: usize,
}

impl BufferryText {
    /// # Safety
    /// Unless `data` is null, it points to `size` bytes that last for `'a`.
    pub(super) unsafe fn read<'a>(self, name: impl Display + Copy) -> Result<&'a str> {
        // SAFETY: the caller's promise.
        let text = str::from_utf8(unsafe { array(self.data.cast(), self.size, name) }?);
        text.map_err(|error| Failure::invalid(format_args!("`{name}` is not UTF-8: {error}")))
    }

    /// The `names` of the argument `owner`.
    ///
    /// # Safety
    /// There are `count` of them, each as [`read`](Self::read) asks.
    pub(super) unsafe fn names<'a>(
        start: *const Self,
        count: usize,
        owner: &str,
    ) -> Result<Vec<&'a str>> {
        // SAFETY: the caller's promise.
        unsafe {
            let names = array(start, count, format_args!("{owner}.names"))?.iter().enumerate();
            names.map(|(at, name)| name.read(format_args!("{owner}.names[{at}]"))).collect()
        }
    }
}

/// A copy with a terminator, for a handle to lend.
#[derive(Debug)]
pub(super) struct Terminated(Box<[u8]>);

impl Terminated {
    pub fn new(text: impl AsRef<OsStr>) -> Self {
        Self([text.as_ref().as_bytes(), &[0]].concat().into())
    }

    pub fn lend(&self) -> BufferryText {
        BufferryText { data: self.0.as_ptr().cast(), size: self.0.len() - 1 }
    }
}

/// The argument `path`, which need not be UTF-8.
///
/// # Safety
/// Unless it is null, `start` is terminated and lasts for `'a`.
pub(super) unsafe fn read_path<'a>(start: *const c_char) -> Result<&'a Path> {
    check_array(start, 1, "path")?;
    // SAFETY: the caller's promise.
    Ok(OsStr::from_bytes(unsafe { CStr::from_ptr(start) }.to_bytes()).as_ref())
}
