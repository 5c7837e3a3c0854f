//! Work that keeps a stream busy, or makes it fail.

use std::ffi::{CStr, CString, c_void};
use std::time::Duration;

use anyhow::Result;
use cudarc::driver::{DriverError, result, sys};

use crate::raw::Stream;

/// How long [`Kernels::occupy`] keeps a stream busy.
pub const BUSY: Duration = Duration::from_millis(200);

/// The module, or `None` if the driver runs no kernels, as stand-in drivers do not.
pub struct Kernels(Option<sys::CUmodule>);

impl Kernels {
    pub fn load(_context: &Stream) -> Result<Self> {
        let source = CString::new(include_str!("kernels.ptx"))?;
        // SAFETY: a context is current, and the image is terminated text.
        match unsafe { result::module::load_data(source.as_ptr().cast()) } {
            Err(DriverError(sys::CUresult::CUDA_ERROR_NOT_SUPPORTED)) => Ok(Self(None)),
            module => Ok(Self(Some(module?))),
        }
    }

    pub fn are_supported(&self) -> bool {
        self.0.is_some()
    }

    /// Keeps `stream` busy with a kernel, or failing that with a host function.
    pub fn occupy(&self, stream: &Stream) -> Result<()> {
        extern "C" fn sleep(_: *mut c_void) {
            std::thread::sleep(BUSY);
        }
        if !self.launch(c"spin", stream)? {
            // SAFETY: the stream is live, and the function neither calls the driver nor has data.
            unsafe { result::stream::launch_host_function(stream.0, sleep, std::ptr::null_mut()) }?;
        }
        Ok(())
    }

    /// Runs a kernel that traps, which ends this process's use of CUDA. Says whether it could.
    pub fn fault(&self, stream: &Stream) -> Result<bool> {
        self.launch(c"fault", stream)
    }

    fn launch(&self, name: &CStr, stream: &Stream) -> Result<bool> {
        let Some(module) = self.0 else { return Ok(false) };
        let mut nanoseconds = BUSY.as_nanos() as u64;
        let arguments = &mut [(&raw mut nanoseconds).cast()];
        // SAFETY: the module is never unloaded. Each kernel takes one `u64` and touches no memory.
        unsafe {
            let kernel = result::module::get_function(module, name.into())?;
            result::launch_kernel(kernel, (1, 1, 1), (1, 1, 1), 0, stream.0, arguments)?;
        }
        Ok(true)
    }
}
