//! [`Backend`] on one CUDA device.

use std::ffi::{c_int, c_uint};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{fmt, ptr};

use cudarc::driver::sys::{CUevent, CUevent_flags, CUstream, CUstream_flags};

use super::api::{Api, Refusal, check, code};
use super::context::{ATTEMPTS, Context, cu_context, relaxed};
use super::driver::CudaDriver;
use super::kernel::Kernel;
use super::peers::Peers;
use super::pinned::PinnedMemory;
use super::{Unavailable, enqueue, process, registrations};
use crate::memory::Access;
use crate::runtime::{host_function, log};
use crate::{
    Address, AddressSpace, Backend, DeviceInfo, EnqueueFault, Fault, FaultKind, HostFn, Kernels,
    MemoryKind, Op, Priority, RawEvent, RawStream, Transform,
};

/// Not ordered with the null stream, so that others' use of it does not stall our copies.
const STREAM_FLAGS: c_uint = CUstream_flags::CU_STREAM_NON_BLOCKING as c_uint;
/// Timing slows every record, and without blocking sync a waiter spins.
const EVENT_FLAGS: c_uint = CUevent_flags::CU_EVENT_DISABLE_TIMING as c_uint
    | CUevent_flags::CU_EVENT_BLOCKING_SYNC as c_uint;
/// `CU_STREAM_PER_THREAD`.
const PER_THREAD_STREAM: RawStream = RawStream(2);
/// How long to leave a graph capture, before trying again what it forbids.
const CAPTURE_PAUSE: Duration = Duration::from_millis(10);

/// One CUDA device, through its primary context or a runtime's own.
///
/// Every method leaves the calling thread's current context and capture mode as it found them.
///
/// Dropping the backend releases the primary context. If nothing else in the process holds it, the driver then
/// destroys all that is left in it, pinned memory included.
pub struct CudaBackend {
    context: Arc<Context>,
    info: DeviceInfo,
    lowest_priority: c_int,
    highest_priority: c_int,
    peers: Peers,
    pinned: PinnedMemory,
    kernel: OnceLock<Result<Kernel, Fault>>,
}

impl CudaBackend {
    /// Opens the device with this number, counted from zero among those that the process can see.
    ///
    /// # Errors
    /// Says what is missing, and what to do about it.
    pub fn open(ordinal: usize) -> Result<Self, Unavailable> {
        let driver = CudaDriver::get()?;
        let count = driver.device_count()?;
        if ordinal >= count {
            return Err(Unavailable::NoSuchDevice { ordinal, count });
        }
        let opened = driver.device(ordinal).and_then(|device| Context::retain(driver, device));
        opened.and_then(|context| Self::over(context, ordinal)).map_err(Unavailable::CallFailed)
    }

    /// Works in a runtime's own context, a `CUcontext`, which is never destroyed or released here.
    ///
    /// A device lets go of its backend on a background thread, after its last work has stopped. `owner` is
    /// dropped then, so let it hold the context or signal that it may go. It is leaked if a lost device may
    /// still touch memory.
    ///
    /// # Safety
    /// The context is live, and stays so until `owner` is dropped.
    pub unsafe fn adopt(
        context: AddressSpace,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self, Unavailable> {
        let refused = |why| Unavailable::CallFailed(Fault::new(FaultKind::Failed, why));
        let driver = CudaDriver::get()?;
        if context.0 == 0 {
            return Err(refused("the context to adopt is null"));
        }
        // SAFETY: the caller keeps the context live until `owner` is dropped.
        let context = unsafe { Context::adopt(driver, cu_context(context), Box::new(owner)) }
            .map_err(Unavailable::CallFailed)?;
        let ordinal = (0..driver.device_count()?)
            .find(|&ordinal| driver.device(ordinal) == Ok(context.device))
            .ok_or_else(|| refused("the context's device is not among those of this process"))?;
        Self::over(context, ordinal).map_err(Unavailable::CallFailed)
    }

    fn over(context: Context, ordinal: usize) -> Result<Self, Fault> {
        let (mut name, mut memory_bytes) = ([0u8; 256], 0);
        // SAFETY: each call writes only to the local that it is given, the name within its length.
        context.driver.call(|api| unsafe {
            api.cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int, context.device)?;
            api.cuDeviceTotalMem_v2(&mut memory_bytes, context.device)
        })?;
        let name = name.split(|&byte| byte == 0).next().unwrap_or_default();
        let name = String::from_utf8_lossy(name).into_owned();
        let info = DeviceInfo::new("cuda", ordinal, name, memory_bytes);

        let (mut lowest_priority, mut highest_priority) = (0, 0);
        // SAFETY: it writes two integers.
        context.enter(|api| unsafe {
            api.cuCtxGetStreamPriorityRange(&mut lowest_priority, &mut highest_priority)
        })?;
        let (peers, pinned, kernel) = Default::default();
        Ok(Self {
            context: Arc::new(context),
            info,
            lowest_priority,
            highest_priority,
            peers,
            pinned,
            kernel,
        })
    }

    /// The newest CUDA version that the driver supports: 12080 is 12.8.
    pub fn driver_version(&self) -> u32 {
        self.context.driver.version
    }
}

impl fmt::Debug for CudaBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CudaBackend")
            .field("info", &self.info)
            .field("driver_version", &self.driver_version())
            .finish_non_exhaustive()
    }
}

// SAFETY: CUDA streams run in order, and a batch reorders only copies that the trait calls independent.
// An event counts as reached only when the driver says so: every other answer is fatal. Alignment is
// checked. Pinned pages come mapped from the driver or the system, so their bytes, though arbitrary, are initialised.
unsafe impl Backend for CudaBackend {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, kind: MemoryKind, len: usize) -> Result<Address, Fault> {
        let address = match kind {
            MemoryKind::Device => {
                let mut address = 0;
                // SAFETY: it writes one address.
                let allocate = |api: &Api| unsafe { api.cuMemAlloc_v2(&mut address, len) };
                self.context.enter_relaxed(allocate)?;
                Address(address)
            }
            MemoryKind::PinnedHost => self.pinned.allocate(&self.context, len)?,
            MemoryKind::UnpinnedHost => return Err(not_ours(kind)),
        };
        // `cuda.h` itself promises no particular alignment.
        let alignment = self.info.alignment;
        if !address.0.is_multiple_of(alignment as u64) {
            // SAFETY: it was allocated just now, and never used.
            unsafe { self.free(kind, address, len) }?;
            let message =
                format!("the CUDA driver gave {kind} memory not aligned to {alignment} bytes");
            return Err(Fault::new(FaultKind::Failed, message));
        }
        Ok(address)
    }

    unsafe fn free(&self, kind: MemoryKind, address: Address, len: usize) -> Result<(), Fault> {
        match kind {
            MemoryKind::Device => {
                // SAFETY: the caller says that the allocation is live and idle.
                self.context.release(|api| unsafe { api.cuMemFree_v2(address.0) })
            }
            // SAFETY: as above.
            MemoryKind::PinnedHost => unsafe { self.pinned.free(&self.context, address, len) },
            MemoryKind::UnpinnedHost => Err(not_ours(kind)),
        }
    }

    fn create_stream(&self, priority: Priority) -> Result<RawStream, Fault> {
        let priority = match priority {
            Priority::Lowest => self.lowest_priority,
            Priority::Default => 0,
            Priority::Highest => self.highest_priority,
        };
        let mut stream = ptr::null_mut();
        // SAFETY: it writes one handle.
        self.context.enter_relaxed(|api| unsafe {
            api.cuStreamCreateWithPriority(&mut stream, STREAM_FLAGS, priority)
        })?;
        Ok(RawStream(stream.expose_provenance() as u64))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<(), Fault> {
        // SAFETY: the caller gives up a live stream.
        self.context.release(|api| unsafe { api.cuStreamDestroy_v2(cu_stream(stream)) })
    }

    fn create_event(&self) -> Result<RawEvent, Fault> {
        let mut event = ptr::null_mut();
        // SAFETY: it writes one handle.
        self.context.enter_relaxed(|api| unsafe { api.cuEventCreate(&mut event, EVENT_FLAGS) })?;
        Ok(RawEvent(event.expose_provenance() as u64))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<(), Fault> {
        // SAFETY: the caller gives up a live event.
        self.context.release(|api| unsafe { api.cuEventDestroy_v2(cu_event(event)) })
    }

    unsafe fn enqueue(&self, stream: RawStream, ops: &[Op]) -> Result<(), EnqueueFault> {
        // SAFETY: the caller's duties are the same.
        unsafe { enqueue::ops(&self.context, cu_stream(stream), ops) }
    }

    fn kernels(&self) -> Result<Kernels, Fault> {
        // A child would wait for ever on a load that a thread of its parent had begun.
        if !self.knows_kernels() && process::is_forked_child() {
            return Err(Fault::new(FaultKind::Failed, Unavailable::Forked.to_string()));
        }
        let mut is_first = false;
        let kernel = self.kernel.get_or_init(|| {
            is_first = true;
            Kernel::load(self, &self.context)
        });
        if is_first && let Err(fault) = kernel {
            log!(warn, device = %self.info, %fault, "no kernels: the CPU will change layouts and cast");
        }
        kernel.as_ref().map(Kernel::reach).map_err(Fault::clone)
    }

    fn knows_kernels(&self) -> bool {
        self.kernel.get().is_some()
    }

    unsafe fn enqueue_transform(
        &self,
        stream: RawStream,
        transform: &Transform,
    ) -> Result<(), Fault> {
        match self.kernel.get() {
            // SAFETY: the caller's duties are the same.
            Some(Ok(kernel)) => unsafe { kernel.enqueue(cu_stream(stream), transform) },
            _ => Err(Fault::new(FaultKind::Failed, format!("{} has loaded no kernel", self.info))),
        }
    }

    unsafe fn enqueue_host_fn(&self, stream: RawStream, function: HostFn) -> Result<(), Fault> {
        // SAFETY: the caller's duties are the same.
        unsafe { enqueue::host_fn(&self.context, cu_stream(stream), function) }
    }

    unsafe fn record(&self, stream: RawStream, event: RawEvent) -> Result<(), Fault> {
        // SAFETY: the caller says that both are live.
        self.context.enter(|api| unsafe { api.cuEventRecord(cu_event(event), cu_stream(stream)) })
    }

    unsafe fn wait(&self, stream: RawStream, event: RawEvent) -> Result<(), Fault> {
        // SAFETY: the caller says that both are live.
        self.context
            .enter(|api| unsafe { api.cuStreamWaitEvent(cu_stream(stream), cu_event(event), 0) })
    }

    unsafe fn query(&self, event: RawEvent) -> Result<bool, Fault> {
        if host_function::is_inside() {
            return Ok(false);
        }
        // SAFETY: the caller says that the event is live.
        let poll = |api: &Api| match unsafe { api.cuEventQuery(cu_event(event)) } {
            Ok(()) => Ok(true),
            Err(Refusal { code: code::NOT_READY, .. }) => Ok(false),
            Err(refusal) => Err(refusal),
        };
        // A query is not documented to need a context, so only a second try pays for one.
        let first = self.context.driver.call(|api| relaxed(api, || poll(api)));
        retry_until_fatal(first, || self.context.enter_relaxed(poll))
    }

    unsafe fn synchronize(&self, event: RawEvent) -> Result<(), Fault> {
        // SAFETY: the caller says that the event is live.
        let sleep =
            || self.context.enter_relaxed(|api| unsafe { api.cuEventSynchronize(cu_event(event)) });
        retry_until_fatal(sleep(), sleep)
    }

    fn synchronize_all(&self) -> Result<(), Fault> {
        let sleep = || loop {
            // SAFETY: it takes no argument.
            match self.context.enter_relaxed(|api| unsafe { api.cuCtxSynchronize() }) {
                Err(fault) if fault.code() == Some(code::STREAM_CAPTURE_UNSUPPORTED) => {
                    std::thread::sleep(CAPTURE_PAUSE);
                }
                slept => return slept,
            }
        };
        retry_until_fatal(sleep(), sleep)
    }

    #[inline]
    fn known_loss(&self) -> Option<Fault> {
        self.context.driver.sticky.get().cloned()
    }

    fn reports_failed_work(&self) -> bool {
        false
    }

    fn enter(&self, calls: &mut dyn FnMut()) {
        let entered = self.context.enter(|_| {
            calls();
            Ok(())
        });
        if entered.is_err() {
            // Each will try to enter by itself, and report what it meets.
            calls();
        }
    }

    unsafe fn is_capturing(&self, stream: RawStream) -> Result<bool, Fault> {
        let mut status = 0;
        self.context.enter(|api| {
            // SAFETY: the caller says that the stream is live, and it writes one integer.
            match unsafe { api.cuStreamIsCapturing(cu_stream(stream), &mut status) } {
                // The legacy stream, while a stream that is ordered with it is capturing.
                Err(Refusal { code: code::STREAM_CAPTURE_IMPLICIT, .. }) => Ok(true),
                asked => asked.map(|()| status != 0),
            }
        })
    }

    unsafe fn check_foreign_stream(&self, stream: RawStream) -> Result<(), Fault> {
        let refused = |why: String| Err(Fault::new(FaultKind::Failed, why));
        if stream == PER_THREAD_STREAM {
            return refused(
                "the per-thread default stream is another stream on each thread, and cannot be \
                 adopted; record an event on it and adopt that, or create a stream"
                    .into(),
            );
        }
        let (stream, mut context) = (cu_stream(stream), ptr::null_mut());
        // SAFETY: the caller says that the stream is live, and each call writes the handles that it is given.
        self.context.enter(|api| unsafe {
            api.cuStreamGetCtx(stream, &mut context)?;
            // A green context is a part of the primary one, and shares its memory and events.
            match self.context.driver.get_stream_contexts.filter(|_| context != self.context.handle)
            {
                Some(get) => {
                    check("cuStreamGetCtx", get(stream, &mut context, &mut ptr::null_mut()))
                }
                None => Ok(()),
            }
        })?;
        if context != self.context.handle {
            return refused(format!(
                "the stream belongs to another context than that of {}",
                self.info
            ));
        }
        Ok(())
    }

    unsafe fn pin(&self, start: Address, len: usize) -> Result<(), Fault> {
        // SAFETY: the caller's duties are the same.
        unsafe { registrations::pin(&self.context, start, len, Access::ReadWrite) }
    }

    unsafe fn pin_read_only(&self, start: Address, len: usize) -> Result<(), Fault> {
        // SAFETY: the caller's duties are the same.
        unsafe { registrations::pin(&self.context, start, len, Access::Read) }
    }

    unsafe fn unpin(&self, start: Address, _len: usize) -> Result<(), Fault> {
        // SAFETY: the caller's duties are the same.
        unsafe { registrations::unpin(&self.context, start) }
    }

    fn address_space(&self) -> AddressSpace {
        AddressSpace(self.context.handle.expose_provenance() as u64)
    }

    fn enable_peer(&self, peer: &dyn Backend) -> bool {
        peer.info().platform == self.info.platform
            && (peer.info().ordinal == self.info.ordinal || self.peers.enable(&self.context, peer))
    }
}

/// Gets an answer about an event, or a fatal fault. An ordinary error says nothing about the work, yet
/// would be taken to mean that the work has stopped.
pub(super) fn retry_until_fatal<T>(
    first: Result<T, Fault>,
    again: impl Fn() -> Result<T, Fault>,
) -> Result<T, Fault> {
    let cause = match first {
        Err(fault) if !fault.is_fatal() => fault,
        settled => return settled,
    };
    for _ in 1..ATTEMPTS {
        std::thread::yield_now();
        match again() {
            Err(fault) if !fault.is_fatal() => {}
            settled => return settled,
        }
    }
    Err(cause.into_fatal())
}

fn not_ours(kind: MemoryKind) -> Fault {
    Fault::new(FaultKind::Failed, format!("the CUDA backend does not manage {kind} memory"))
}

pub(super) fn cu_stream(stream: RawStream) -> CUstream {
    ptr::with_exposed_provenance_mut(stream.0 as usize)
}

fn cu_event(event: RawEvent) -> CUevent {
    ptr::with_exposed_provenance_mut(event.0 as usize)
}
