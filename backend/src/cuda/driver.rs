//! Loads and starts the driver, once for the process, and words its errors.

use std::ffi::{CStr, c_char, c_int};
use std::fmt::Write;
use std::ptr;
use std::sync::OnceLock;

use cudarc::driver::sys::CUdevice;

use super::Unavailable;
use super::api::{Api, GetStreamContexts, GetVersion, KernelApi, Refusal, check, code};
use super::batch::BatchCopy;
use super::library::Library;
use super::process::{self, ExitGuard};
use crate::{Fault, FaultKind};

const OLDEST_VERSION: u32 = 12_000;

/// A driver that has been started.
pub(super) struct CudaDriver {
    pub api: Api,
    pub kernel_api: Result<KernelApi, Unavailable>,
    pub batch: Option<BatchCopy>,
    pub get_stream_contexts: Option<GetStreamContexts>,
    pub version: u32,
    /// The first error that spoils all CUDA work in the process, whichever device met it.
    pub sticky: OnceLock<Fault>,
}

impl CudaDriver {
    pub fn get() -> Result<&'static Self, Unavailable> {
        static DRIVER: OnceLock<Result<CudaDriver, Unavailable>> = OnceLock::new();
        if let Some(Err(unavailable)) = DRIVER.get() {
            return Err(unavailable.clone());
        }
        // First, since a child would wait for ever on a load that a thread of its parent had begun.
        if !process::claim_driver() {
            return Err(Unavailable::Forked);
        }
        DRIVER.get_or_init(Self::load).as_ref().map_err(Clone::clone)
    }

    fn load() -> Result<Self, Unavailable> {
        let library = &Library::load()?;
        let mut version: c_int = 0;
        // SAFETY: that is the symbol's type. It writes one integer and needs no `cuInit`.
        let status = unsafe { library.function::<GetVersion>("cuDriverGetVersion")?(&mut version) };
        let version = u32::try_from(version).unwrap_or(0);
        match status {
            code::STUB_LIBRARY => return Err(Unavailable::StubLibrary),
            code::SUCCESS if version < OLDEST_VERSION => {
                return Err(Unavailable::DriverTooOld { version });
            }
            _ => {}
        }

        let api = Api::resolve(library)?;
        let batch = BatchCopy::resolve(library, version);
        // SAFETY: the field has the type of that symbol.
        let get_stream_contexts = unsafe { library.function("cuStreamGetCtx_v2") }.ok();
        let (kernel_api, sticky) = (KernelApi::resolve(library), OnceLock::new());
        let driver = Self { api, kernel_api, batch, get_stream_contexts, version, sticky };
        // SAFETY: zero is the only flag value.
        let init = || unsafe { driver.api.cuInit(0) };
        if let Err(refusal) = check("cuDriverGetVersion", status).and_then(|()| init()) {
            return Err(match refusal.code {
                code::STUB_LIBRARY => Unavailable::StubLibrary,
                code::NO_DEVICE => Unavailable::NoDevice,
                _ => Unavailable::CallFailed(driver.fault(refusal)),
            });
        }
        process::watch_for_exit();
        Ok(driver)
    }

    pub fn device_count(&self) -> Result<usize, Unavailable> {
        let mut count = 0;
        // SAFETY: it writes one integer.
        self.call(|api| unsafe { api.cuDeviceGetCount(&mut count) })
            .map_err(Unavailable::CallFailed)?;
        usize::try_from(count).ok().filter(|&count| count > 0).ok_or(Unavailable::NoDevice)
    }

    /// The driver's handle for a device whose ordinal is below the count.
    pub fn device(&self, ordinal: usize) -> Result<CUdevice, Fault> {
        let mut device = 0;
        // SAFETY: it writes one integer.
        self.call(|api| unsafe { api.cuDeviceGet(&mut device, ordinal as c_int) })?;
        Ok(device)
    }

    /// A `CUdevice_attribute` of a device. The driver refuses one that it does not know.
    pub fn attribute(&self, device: CUdevice, which: u32) -> Result<c_int, Fault> {
        let mut value = 0;
        // SAFETY: it writes one integer.
        self.call(|api| unsafe { api.cuDeviceGetAttribute(&mut value, which, device) })?;
        Ok(value)
    }

    /// Runs driver calls, unless the process is exiting. Every call after `cuInit` goes through here.
    pub fn call<T>(&self, calls: impl FnOnce(&Api) -> Result<T, Refusal>) -> Result<T, Fault> {
        let _guard = ExitGuard::take();
        self.call_within(calls)
    }

    /// The same, inside another [`call`](Self::call), whose guard keeps an exit waiting.
    #[inline]
    pub fn call_within<T>(
        &self,
        calls: impl FnOnce(&Api) -> Result<T, Refusal>,
    ) -> Result<T, Fault> {
        if process::is_exiting() {
            return Err(exiting());
        }
        calls(&self.api).map_err(|refusal| self.fault(refusal))
    }

    #[cold]
    fn fault(&self, Refusal { symbol, code }: Refusal) -> Fault {
        let kind = match code {
            code::OUT_OF_MEMORY => FaultKind::OutOfMemory,
            _ if code::is_fatal(code) => FaultKind::Lost,
            _ => FaultKind::Failed,
        };
        let mut message =
            format!("{} failed with CUDA error {code}", symbol.trim_end_matches("_v2"));
        if let Some(name) = self.error_text(Api::cuGetErrorName, code) {
            let _ = write!(message, " ({name})");
        }
        if let Some(words) = self.error_text(Api::cuGetErrorString, code) {
            let _ = write!(message, ": {words}");
        }
        let fault = Fault::with_code(kind, code, message);
        if code::STICKY.contains(&code) {
            _ = self.sticky.set(fault.clone());
        }
        fault
    }

    fn error_text(
        &self,
        look_up: unsafe fn(&Api, u32, *mut *const c_char) -> Result<(), Refusal>,
        code: u32,
    ) -> Option<String> {
        // Exit waits only briefly for an `ExitGuard`, so the driver may have shut down during a long call.
        if process::is_exiting() {
            return None;
        }
        let mut text = ptr::null();
        // SAFETY: both functions accept any code and write one pointer.
        unsafe { look_up(&self.api, code, &mut text) }.ok()?;
        // SAFETY: a pointer that is not null is to one of the driver's static C strings.
        (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
    }
}

#[cold]
fn exiting() -> Fault {
    let message = "the process is exiting, so the CUDA driver was not called";
    Fault::with_code(FaultKind::Lost, code::DEINITIALIZED, message)
}
