//! A device's context, and the state that we borrow from the calling thread and give back.

use std::cell::Cell;
use std::ptr;
use std::sync::Once;

use cudarc::driver::sys::{CUcontext, CUdevice, CUdevice_attribute, CUstreamCaptureMode};

use super::api::{Api, Refusal, code};
use super::driver::CudaDriver;
use super::process;
use crate::runtime::log;
use crate::stream::Owner;
use crate::{AddressSpace, Fault};

/// How often a call that must not fail is tried, as long as its errors are not fatal.
pub(super) const ATTEMPTS: usize = 4;

const RELAXED: u32 = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as u32;
const TAKES_HOST_ADDRESSES: u32 =
    CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM as u32;

thread_local! {
    /// The context that an `enter` further up this thread's stack has made current.
    static ENTERED: Cell<Option<CUcontext>> = const { Cell::new(None) };
}

/// A runtime's context, or one reference to a primary context, which most libraries share.
pub(super) struct Context {
    pub driver: &'static CudaDriver,
    pub device: CUdevice,
    pub handle: CUcontext,
    /// Whether the device sees registered memory at the host's addresses. Under WSL it does not, and a batch of
    /// copies or a kernel that is given such an address faults.
    pub takes_host_addresses: bool,
    /// What keeps an adopted context alive.
    owner: Option<Owner>,
}

// SAFETY: the handle is only ever passed to the driver, and a context may be current on many threads.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub fn retain(driver: &'static CudaDriver, device: CUdevice) -> Result<Self, Fault> {
        let mut handle = ptr::null_mut();
        driver.call(|api| {
            // SAFETY: it writes one handle, and checks the device.
            relaxed(api, || unsafe { api.cuDevicePrimaryCtxRetain(&mut handle, device) })
        })?;
        Self::new(driver, device, handle, None).with_abilities()
    }

    /// # Safety
    /// The context stays live until `owner` is dropped.
    pub unsafe fn adopt(
        driver: &'static CudaDriver,
        handle: CUcontext,
        owner: Owner,
    ) -> Result<Self, Fault> {
        let mut context = Self::new(driver, 0, handle, Some(owner));
        let mut device = 0;
        // SAFETY: it writes one integer.
        context.enter(|api| unsafe { api.cuCtxGetDevice(&mut device) })?;
        context.device = device;
        context.with_abilities()
    }

    fn with_abilities(mut self) -> Result<Self, Fault> {
        self.takes_host_addresses = self.driver.attribute(self.device, TAKES_HOST_ADDRESSES)? != 0;
        Ok(self)
    }

    fn new(
        driver: &'static CudaDriver,
        device: CUdevice,
        handle: CUcontext,
        owner: Option<Owner>,
    ) -> Self {
        // The driver may register more exit handlers with its first context.
        static FIRST: Once = Once::new();
        FIRST.call_once(process::watch_for_exit);
        Self { driver, device, handle, takes_host_addresses: false, owner }
    }

    /// Runs `calls` with this context current. An error from outside `calls` means that they did not run.
    ///
    /// Push and pop are two calls whatever the thread had. Get, set and set back would be up to three.
    #[inline]
    pub fn enter<T>(&self, calls: impl FnOnce(&Api) -> Result<T, Refusal>) -> Result<T, Fault> {
        if ENTERED.get() == Some(self.handle) {
            return self.driver.call_within(calls);
        }
        self.driver.call(|api| {
            // SAFETY: we hold a reference to the context.
            unsafe { api.cuCtxPushCurrent_v2(self.handle) }?;
            let _pushed = Pushed { api, outer: ENTERED.replace(Some(self.handle)) };
            calls(api)
        })
    }

    /// As [`enter`](Self::enter), for calls that a graph capture would forbid.
    pub fn enter_relaxed<T>(
        &self,
        calls: impl FnOnce(&Api) -> Result<T, Refusal>,
    ) -> Result<T, Fault> {
        self.enter(|api| relaxed(api, || calls(api)))
    }

    /// Runs a call that gives a resource back.
    pub fn release(&self, call: impl FnOnce(&Api) -> Result<(), Refusal>) -> Result<(), Fault> {
        forgive_shutdown(self.enter_relaxed(call))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if process::is_forked_child() || process::is_exiting() {
            // Its destructor would call the driver.
            return std::mem::forget(self.owner.take());
        }
        if self.owner.is_some() {
            return;
        }
        // SAFETY: this gives back the one reference that `retain` took.
        let released = self
            .driver
            .call(|api| relaxed(api, || unsafe { api.cuDevicePrimaryCtxRelease_v2(self.device) }));
        if let Err(fault) = forgive_shutdown(released) {
            log!(warn, %fault, "the CUDA context was not released");
        }
    }
}

/// Pops the context that [`Context::enter`] pushed, even if the code in between panics.
struct Pushed<'a> {
    api: &'a Api,
    outer: Option<CUcontext>,
}

impl Drop for Pushed<'_> {
    fn drop(&mut self) {
        ENTERED.set(self.outer);
        let mut popped = ptr::null_mut();
        // SAFETY: it writes one handle, and undoes one push.
        restore(|| unsafe { self.api.cuCtxPopCurrent_v2(&mut popped) });
    }
}

pub(super) fn cu_context(space: AddressSpace) -> CUcontext {
    ptr::with_exposed_provenance_mut(space.0 as usize)
}

/// Runs `calls` in relaxed capture mode. Otherwise, while any thread captures a graph in global mode, an
/// allocation, query or wait of ours would fail and ruin that capture.
pub(super) fn relaxed<T>(
    api: &Api,
    calls: impl FnOnce() -> Result<T, Refusal>,
) -> Result<T, Refusal> {
    let exchange = |mut mode| {
        // SAFETY: the mode is ours or one that the driver gave.
        unsafe { api.cuThreadExchangeStreamCaptureMode(&mut mode) }.map(|()| mode)
    };
    let callers_mode = exchange(RELAXED)?;
    let outcome = calls();
    if callers_mode != RELAXED {
        restore(|| exchange(callers_mode).map(drop));
    }
    outcome
}

/// Gives thread state back. A failure is only logged: the work before it has been done, and must be
/// reported as done.
fn restore(mut call: impl FnMut() -> Result<(), Refusal>) {
    for attempt in 1..=ATTEMPTS {
        // Exit waits only briefly for an `ExitGuard`, so the driver may have shut down during a long call.
        if process::is_exiting() {
            return;
        }
        let Err(Refusal { symbol, code }) = call() else { return };
        if code::is_fatal(code) || attempt == ATTEMPTS {
            log!(warn, symbol, code, "the thread's CUDA state was not restored");
            return;
        }
    }
}

/// A driver that is shutting down takes everything back by itself.
fn forgive_shutdown(outcome: Result<(), Fault>) -> Result<(), Fault> {
    match outcome {
        Err(fault) if fault.code() == Some(code::DEINITIALIZED) => Ok(()),
        other => other,
    }
}
