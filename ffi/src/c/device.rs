//! Opening devices.

use std::ffi::{CString, c_char, c_void};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::task::Wake;

use bufferry::backend::Kernels;
use bufferry::cuda::CudaBackend;
use bufferry::{
    AddressSpace, Device, DeviceError, DeviceOptions, Fault, FaultKind, MemoryKind, Platform,
    Released,
};

use super::arguments::{apply, required, text, unknown};
use super::call::{call, create, free};
use super::error::{Failure, Result};
use super::release::Release;
use super::versioned::Versioned;
use super::{BUFFERRY_UNAVAILABLE, BUFFERRY_UNSUPPORTED, BufferryError, BufferryRelease};

/// Where memory lives.
pub type BufferryMemoryKind = i32;
/// The device's own memory.
pub const BUFFERRY_MEMORY_DEVICE: BufferryMemoryKind = 0;
/// Host memory that the device's copy engines can reach. A layout asks for it with `S(5)`.
pub const BUFFERRY_MEMORY_PINNED_HOST: BufferryMemoryKind = 1;
/// Ordinary host memory. A layout asks for it with `S(6)`.
pub const BUFFERRY_MEMORY_UNPINNED_HOST: BufferryMemoryKind = 2;

pub(super) fn memory_kind(kind: BufferryMemoryKind) -> Result<MemoryKind> {
    match kind {
        BUFFERRY_MEMORY_DEVICE => Ok(MemoryKind::Device),
        BUFFERRY_MEMORY_PINNED_HOST => Ok(MemoryKind::PinnedHost),
        BUFFERRY_MEMORY_UNPINNED_HOST => Ok(MemoryKind::UnpinnedHost),
        _ => Err(unknown("kind", kind, "BufferryMemoryKind")),
    }
}

/// An open device. Opening the same hardware again gives another, with its own streams, limits and buffers.
#[derive(Debug)]
pub struct BufferryDevice {
    pub(super) device: Device,
    platform: CString,
    name: CString,
}

impl From<Device> for BufferryDevice {
    fn from(device: Device) -> Self {
        let [platform, name] = [device.info().platform, &device.info().name]
            .map(|text| CString::new(text).unwrap_or_default());
        Self { device, platform, name }
    }
}

/// The bounds of a device's pools. A field that is zero keeps its default.
///
/// "The host's memory" is the machine's, or the limit of the process's cgroup if that is less. The defaults for it
/// bound all devices of the process together, while a limit that you set is one device's own.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct BufferryDeviceOptions {
    /// `sizeof` this struct.
    pub struct_size: usize,
    /// The most device memory to hold. By default, all of it.
    pub memory_limit: usize,
    /// The most pinned memory, staging aside. By default, a quarter of the host's memory.
    pub pinned_limit: usize,
    /// The most ordinary host memory. By default, all of the host's.
    pub host_limit: usize,
    /// The most that each pool keeps for reuse. By default an eighth of its limit, and at least 1 GiB. Pools of
    /// the host's memory then share that much of it, and never more than a quarter.
    pub cache_limit: usize,
    /// Not zero, to leave layouts and casts to the CPU even where the device has kernels.
    pub no_kernels: usize,
}

// SAFETY: it is all words.
unsafe impl Versioned for BufferryDeviceOptions {}

impl BufferryDeviceOptions {
    fn to_options(self) -> DeviceOptions {
        apply(
            DeviceOptions::default(),
            [
                (self.memory_limit, DeviceOptions::memory_limit),
                (self.pinned_limit, DeviceOptions::pinned_limit),
                (self.host_limit, DeviceOptions::host_limit),
                (self.cache_limit, DeviceOptions::cache_limit),
                (self.no_kernels, |options, _| options.kernels(false)),
            ],
        )
    }
}

/// Facts about a device.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct BufferryDeviceInfo {
    /// `sizeof` this struct.
    pub struct_size: usize,
    /// `host` or `cuda`.
    pub platform: *const c_char,
    /// The name that the driver gives it.
    pub name: *const c_char,
    /// Its number within its platform.
    pub ordinal: usize,
    /// The size of its memory.
    pub memory_bytes: usize,
    /// Every leaf that it allocates starts at a multiple of this.
    pub alignment: usize,
    /// 1 if the CPU may use its addresses as pointers, and otherwise 0.
    pub host_addressable: usize,
}

// SAFETY: it is all words.
unsafe impl Versioned for BufferryDeviceInfo {}

/// Opens device `ordinal` of `platform`, which is `host` or `cuda`. `options` may be null.
///
/// A null `platform` is the one that `BUFFERRY_BACKEND` names, or else CUDA. It is the host only where there is no
/// driver or no GPU: a driver that is broken gives its error. Ordinal 0 is then the first device that can be opened.
///
/// Ownership: the caller frees `*device`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_device_open(
    platform: *const c_char,
    ordinal: usize,
    options: *const BufferryDeviceOptions,
    device: Option<&mut *mut BufferryDevice>,
) -> Option<Box<BufferryError>> {
    create(device, "device", || {
        // SAFETY: the header's rules.
        let options = unsafe { Versioned::read_or_default(options, "options") }?;
        let backend = match (platform.is_null(), ordinal) {
            (true, 0) => Platform::detect()?.usable_backends(1)?.remove(0),
            (true, _) => Platform::detect()?.backend(ordinal)?,
            // SAFETY: the header's rules.
            _ => unsafe { text(platform, "platform") }?.parse::<Platform>()?.backend(ordinal)?,
        };
        Ok(Device::new(backend, options.to_options()).into())
    })
}

/// Gives an adopted context's release, which a backend that is never dropped would otherwise keep.
struct KeptContext(Weak<Mutex<Option<Release>>>);

impl Wake for KeptContext {
    fn wake(self: Arc<Self>) {
        let Some(owner) = self.0.upgrade() else { return };
        let Some(release) = owner.lock().unwrap_or_else(PoisonError::into_inner).take() else {
            return;
        };
        release.into_callback()(Released::MayBeInUse(Fault::new(
            FaultKind::Lost,
            "the context is kept",
        )));
    }
}

/// Opens the device of a runtime's own `CUcontext`. `options` and `release` may be null.
///
/// Ownership: the context stays live until `release`, and for good if that is told `may_be_in_use`.
/// The caller frees `*device`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_device_adopt_cuda_context(
    context: u64,
    options: *const BufferryDeviceOptions,
    release: BufferryRelease,
    user_data: *mut c_void,
    device: Option<&mut *mut BufferryDevice>,
) -> Option<Box<BufferryError>> {
    // SAFETY: the header's rules.
    let release = unsafe { Release::new(release, user_data) };
    create(device, "device", move || {
        // SAFETY: the header's rules.
        let options = unsafe { Versioned::read_or_default(options, "options") }?;
        required((context != 0).then_some(()), "context")?;
        let owner = Arc::new(Mutex::new(Some(release)));
        let kept = Arc::new(KeptContext(Arc::downgrade(&owner)));
        // SAFETY: the caller keeps the context until the release.
        let backend =
            unsafe { CudaBackend::adopt(AddressSpace(context), owner) }.map_err(|why| {
                DeviceError::Unavailable { platform: "cuda", reason: why.to_string() }
            })?;
        let device = Device::new(Arc::new(backend), options.to_options());
        device.wake_when_leaked(kept.into());
        Ok(device.into())
    })
}

/// Fills `info`.
///
/// Ownership: its texts live as long as `device`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_device_info(
    device: Option<&BufferryDevice>,
    info: *mut BufferryDeviceInfo,
) -> Option<Box<BufferryError>> {
    call(|| {
        let BufferryDevice { device, platform, name } = required(device, "device")?;
        let facts = device.info();
        let answer = BufferryDeviceInfo {
            struct_size: 0,
            platform: platform.as_ptr(),
            name: name.as_ptr(),
            ordinal: facts.ordinal,
            memory_bytes: facts.memory_bytes,
            alignment: facts.alignment,
            host_addressable: facts.host_addressable.into(),
        };
        // SAFETY: the header's rules.
        unsafe { answer.write(info, "info") }
    })
}

/// Succeeds if the device changes layouts, gathers and casts with a kernel. Otherwise the CPU does that work, and this
/// gives `BUFFERRY_UNSUPPORTED`, or `BUFFERRY_UNAVAILABLE` with the reason if the kernel failed to load or in its
/// trial. The first call may load it, and wait for the device.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_device_check_kernels(
    device: Option<&BufferryDevice>,
) -> Option<Box<BufferryError>> {
    call(|| {
        let device = &required(device, "device")?.device;
        device.check()?;
        if device.kernels() != Kernels::None {
            return Ok(());
        }
        Err(match device.kernel_failure() {
            Some(fault) => Failure::new(BUFFERRY_UNAVAILABLE, fault),
            None => Failure::new(BUFFERRY_UNSUPPORTED, format_args!("{device} runs no kernels")),
        })
    })
}

/// Frees the handle. The device stays open while anything made on it lasts.
///
/// Ownership: takes `device`.
/// Threads: exclusive use of `device`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_device_free(device: Option<Box<BufferryDevice>>) {
    free(device);
}
