//! Opening devices.

use std::ffi::{CString, c_char, c_void};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bufferry::backend::Kernels;
use bufferry::cuda::CudaBackend;
use bufferry::{
    Address, AddressSpace, Backend, Device, DeviceError, DeviceOptions, MemoryKind, Platform,
};

use super::arguments::{apply, required, text, unknown};
use super::call::{call, create, free};
use super::claim::{Claim, give_up_when_leaked};
use super::error::{Failure, Result};
use super::release::Release;
use super::stats::check_not_forked;
use super::versioned::Versioned;
use super::{
    BUFFERRY_DEVICE_FAILED, BUFFERRY_UNAVAILABLE, BUFFERRY_UNSUPPORTED, BufferryAllocator,
    BufferryError, BufferryRelease,
};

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

/// The bounds of a device's pools. A field that is zero keeps its default, so ask for the least with 1.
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
    /// The most streams that `bufferry_stream_borrow` lends. By default 16.
    pub max_streams: usize,
    /// How long a call waits on a full pool for freed memory that is still in use. By default 10 seconds, and for ever
    /// if it is negative.
    pub allocation_patience_ns: i64,
    /// Where device memory comes from, in place of the driver. Nothing is then kept for reuse, unless `cache_limit`
    /// is set.
    pub allocator: *const BufferryAllocator,
}

// SAFETY: it is all words.
unsafe impl Versioned for BufferryDeviceOptions {}
// SAFETY: any thread may use an allocator.
unsafe impl Send for BufferryDeviceOptions {}
// SAFETY: likewise.
unsafe impl Sync for BufferryDeviceOptions {}

impl BufferryDeviceOptions {
    /// `claims` are those that the backend has.
    ///
    /// # Safety
    /// The allocator is null or live.
    unsafe fn open(
        self,
        backend: Arc<dyn Backend>,
        mut claims: Vec<Weak<Claim>>,
    ) -> BufferryDevice {
        let mut options = apply(
            DeviceOptions::default(),
            [
                (self.memory_limit, DeviceOptions::memory_limit),
                (self.pinned_limit, DeviceOptions::pinned_limit),
                (self.host_limit, DeviceOptions::host_limit),
                (self.cache_limit, DeviceOptions::cache_limit),
                (self.no_kernels, |options, _| options.kernels(false)),
                (self.max_streams, DeviceOptions::max_streams),
            ],
        );
        if self.allocation_patience_ns != 0 {
            let patience = self.allocation_patience_ns.try_into();
            options =
                options.allocation_patience(patience.map_or(Duration::MAX, Duration::from_nanos));
        }
        // SAFETY: the caller's promise.
        if let Some(allocator) = unsafe { self.allocator.as_ref() } {
            let allocator = allocator.for_device();
            claims.push(Arc::downgrade(&allocator.claim));
            options = options.allocator(Arc::new(allocator));
        }
        let device = Device::new(backend, options);
        give_up_when_leaked(&device, claims);
        device.into()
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

/// The argument `platform`, or the default one for null.
///
/// # Safety
/// As [`text`].
unsafe fn read_platform(platform: *const c_char) -> Result<Platform> {
    if platform.is_null() {
        return Ok(Platform::detect()?);
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { text(platform, "platform") }?.parse()?)
}

/// How many devices `platform` has, which is as in `bufferry_device_open`. The host has one, though any ordinal of it
/// can be opened.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_device_count(
    platform: *const c_char,
    count: Option<&mut usize>,
) -> Option<Box<BufferryError>> {
    call(|| {
        // SAFETY: the header's rules.
        *required(count, "count")? = unsafe { read_platform(platform) }?.device_count()?;
        Ok(())
    })
}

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
    // SAFETY: the header's rules.
    create(device, "device", || unsafe {
        let options = Versioned::read_or_default(options, "options")?;
        let backend = match (read_platform(platform)?, ordinal) {
            (default, 0) if platform.is_null() => default.usable_backends(1)?.remove(0),
            (platform, _) => platform.backend(ordinal)?,
        };
        Ok(options.open(backend, Vec::new()))
    })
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
        let owner = Claim::new(Arc::new(release));
        let claims = vec![Arc::downgrade(&owner)];
        // SAFETY: the caller keeps the context until the release.
        let backend =
            unsafe { CudaBackend::adopt(AddressSpace(context), owner) }.map_err(|why| {
                DeviceError::Unavailable { platform: "cuda", reason: why.to_string() }
            })?;
        // SAFETY: the header's rules.
        Ok(unsafe { options.open(Arc::new(backend), claims) })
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

/// Fails if the device is lost, or belongs to the process that this one was forked from.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_device_check(
    device: Option<&BufferryDevice>,
) -> Option<Box<BufferryError>> {
    call(|| Ok(required(device, "device")?.device.check()?))
}

/// Gives `BUFFERRY_DEVICE_FAILED` if the freeing of memory, streams or events has failed since the last such call,
/// with a line for each failure. No other call is blamed for those.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_device_take_cleanup_faults(
    device: Option<&BufferryDevice>,
) -> Option<Box<BufferryError>> {
    call(|| {
        let device = &required(device, "device")?.device;
        check_not_forked(device)?;
        let lines = Vec::from_iter(device.take_cleanup_faults().iter().map(ToString::to_string));
        match lines.is_empty() {
            true => Ok(()),
            false => Err(Failure::new(BUFFERRY_DEVICE_FAILED, lines.join("\n"))),
        }
    })
}

/// Says whether copies between the two devices need not pass through the host. That is so on the same hardware, and
/// where there is peer access, which this turns on.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_device_can_copy_from(
    device: Option<&BufferryDevice>,
    other: Option<&BufferryDevice>,
    is_direct: Option<&mut bool>,
) -> Option<Box<BufferryError>> {
    call(|| {
        let (device, other) = (required(device, "device")?, required(other, "other")?);
        *required(is_direct, "is_direct")? = device.device.can_copy_from(&other.device);
        Ok(())
    })
}

/// Says whether the `size` bytes at `data` lie within one piece of memory that the library has pinned for this device.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_device_is_pinned(
    device: Option<&BufferryDevice>,
    data: *const c_void,
    size: usize,
    is_pinned: Option<&mut bool>,
) -> Option<Box<BufferryError>> {
    call(|| {
        let device = &required(device, "device")?.device;
        *required(is_pinned, "is_pinned")? = device.is_pinned(Address::of_host(data.cast()), size);
        Ok(())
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
