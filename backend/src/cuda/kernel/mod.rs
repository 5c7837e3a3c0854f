//! The one kernel: loading it, and launching it for a transform.

mod launch;
mod trial;

use std::ffi::CStr;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{CUfunction, CUmodule, CUstream};

use self::launch::Launch;
use super::api::KernelApi;
use super::context::Context;
use super::{CudaBackend, process};
use crate::runtime::log;
use crate::transform::plan::Plan;
use crate::{Fault, FaultKind, Kernels, Transform};

/// The driver compiles this for its device. It takes a C string.
const PTX: &str = concat!(include_str!("transform.ptx"), "\0");
const ENTRY: &CStr = c"bufferry_transform";

/// The kernel, loaded in one context.
pub(super) struct Kernel {
    context: Arc<Context>,
    api: &'static KernelApi,
    module: CUmodule,
    function: CUfunction,
}

// SAFETY: the handles are only ever passed to the driver, which takes them from any thread.
unsafe impl Send for Kernel {}
// SAFETY: as above.
unsafe impl Sync for Kernel {}

impl Kernel {
    /// Loads the kernel into `backend`'s context, and tries it there.
    pub fn load(backend: &CudaBackend, context: &Arc<Context>) -> Result<Self, Fault> {
        let api = context.driver.kernel_api.as_ref();
        let api = api.map_err(|missing| Fault::new(FaultKind::Failed, missing.to_string()))?;
        let mut module = ptr::null_mut();
        // SAFETY: it reads a C string, and writes one handle.
        let load = |_: &_| unsafe { api.cuModuleLoadData(&mut module, PTX.as_ptr().cast()) };
        context.enter_relaxed(load)?;
        let mut kernel =
            Self { context: Arc::clone(context), api, module, function: ptr::null_mut() };
        // SAFETY: the module is loaded. It reads a C string, and writes one handle.
        context.enter_relaxed(|_| unsafe {
            api.cuModuleGetFunction(&mut kernel.function, module, ENTRY.as_ptr())
        })?;
        trial::run(backend, &kernel)?;
        Ok(kernel)
    }

    pub fn reach(&self) -> Kernels {
        match self.context.takes_host_addresses {
            true => Kernels::AlsoPinnedMemory,
            false => Kernels::DeviceMemory,
        }
    }

    /// # Safety
    /// As [`Backend::enqueue_transform`](crate::Backend::enqueue_transform), for a stream of this context.
    pub unsafe fn enqueue(&self, stream: CUstream, transform: &Transform) -> Result<(), Fault> {
        Plan::new(transform).try_for_each_part(|part| {
            let mut launch = Launch::new(part)?;
            let ([groups, threads], blocks) = (launch.threads(), part.starts.len() as u32);
            let (mut parameter, extra) = ((&raw mut launch).cast(), ptr::null_mut());
            let (function, api) = (self.function, self.api);
            // SAFETY: the driver copies the parameter during the call. The caller vouches for what it names.
            self.context.enter(|_| unsafe {
                let parameters = &raw mut parameter;
                api.cuLaunchKernel(
                    function, groups, blocks, 1, threads, 1, 1, 0, stream, parameters, extra,
                )
            })
        })
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        if process::is_forked_child() {
            return;
        }
        // SAFETY: the module is ours, and is not used again.
        let unload = |_: &_| unsafe { self.api.cuModuleUnload(self.module) };
        if let Err(fault) = self.context.release(unload) {
            log!(warn, %fault, "the kernel was not unloaded");
        }
    }
}
