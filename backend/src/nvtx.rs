//! Ranges for NVIDIA's profilers, if `libnvToolsExt` can be loaded. Otherwise they cost one load and a branch.
//!
//! ```
//! let _range = bufferry_backend::nvtx::range(|| format!("upload of {} leaves", 122));
//! ```

use std::ffi::c_char;
use std::sync::OnceLock;

type Start = unsafe extern "C" fn(*const c_char) -> u64;
type End = unsafe extern "C" fn(u64);

#[inline]
fn library() -> Option<(Start, End)> {
    static LIBRARY: OnceLock<Option<(Start, End)>> = OnceLock::new();
    *LIBRARY.get_or_init(load)
}

#[cfg(target_os = "linux")]
fn load() -> Option<(Start, End)> {
    use std::ffi::c_void;
    use std::mem::transmute;

    // SAFETY: this runs the initialisers of what the system offers as NVTX, and never unloads it. The types are
    // those of `nvToolsExt.h`, and a missing symbol becomes `None`.
    unsafe {
        let library = [c"libnvToolsExt.so.1", c"libnvToolsExt.so"]
            .into_iter()
            .map(|name| libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL))
            .find(|library| !library.is_null())?;
        let [start, end] =
            [c"nvtxRangeStartA", c"nvtxRangeEnd"].map(|name| libc::dlsym(library, name.as_ptr()));
        transmute::<*mut c_void, Option<Start>>(start)
            .zip(transmute::<*mut c_void, Option<End>>(end))
    }
}

#[cfg(not(target_os = "linux"))]
fn load() -> Option<(Start, End)> {
    None
}

/// Whether the library is present. The first call looks for it.
#[inline]
pub fn is_active() -> bool {
    library().is_some()
}

/// Starts a range. The label is built only if the library is present.
#[inline]
pub fn range(label: impl FnOnce() -> String) -> Range {
    Range(library().map(|(start, end)| {
        let label = label().replace('\0', " ") + "\0";
        // SAFETY: the label ends in a zero, and NVTX copies it.
        (unsafe { start(label.as_ptr().cast()) }, end)
    }))
}

/// A range that ends when it is dropped, on any thread.
#[derive(Debug)]
#[must_use = "the range ends as soon as this is dropped"]
pub struct Range(Option<(u64, End)>);

impl Drop for Range {
    #[inline]
    fn drop(&mut self) {
        if let Some((id, end)) = self.0 {
            // SAFETY: the id is of a range that has not been ended.
            unsafe { end(id) };
        }
    }
}
