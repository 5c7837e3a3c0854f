//! Finds the driver library.
//!
//! cudarc tries `libcuda.so` first. That name is for linkers, and on many search paths it is the toolkit's stub.

use std::error::Error;
use std::mem::ManuallyDrop;

use super::Unavailable;

const NAMES: &[&str] =
    if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so.1", "libcuda.so"] };

/// The driver library, which is never unloaded.
pub(super) struct Library(ManuallyDrop<libloading::Library>);

impl Library {
    pub fn load() -> Result<Self, Unavailable> {
        for &name in NAMES {
            // SAFETY: this runs the initialisers of the library that the system offers as the CUDA driver.
            let error = match unsafe { libloading::Library::new(name) } {
                Ok(library) => return Ok(Self(ManuallyDrop::new(library))),
                Err(error) => error,
            };
            let reason = error.source().unwrap_or(&error).to_string();
            if cfg!(unix) && was_found(name, &reason) {
                return Err(Unavailable::Unloadable { reason });
            }
        }
        Err(Unavailable::NoDriver)
    }

    /// # Safety
    /// `F` is the function pointer type of that symbol.
    pub unsafe fn function<F: Copy>(&self, symbol: &'static str) -> Result<F, Unavailable> {
        // SAFETY: the library stays loaded, and the caller vouches for `F`.
        let found = unsafe { self.0.get::<F>(symbol.as_bytes()) };
        found.map(|function| *function).map_err(|_| Unavailable::MissingSymbol { symbol })
    }
}

/// `dlopen` has no error codes. Its message blames the bare name if it found no such file, and otherwise the file's
/// path or a library that the file needs.
fn was_found(name: &str, message: &str) -> bool {
    !message.split([' ', ':', '(', ',']).any(|word| word == name)
}
