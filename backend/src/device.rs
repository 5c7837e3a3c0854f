//! An open device with its pools.

use std::any::Any;
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::time::{Duration, Instant};

use crate::driver::Driver;
use crate::fence::Fence;
use crate::runtime::{Mutex, WorkQueue, host_function};
use crate::{
    Address, Backend, DeviceError, DeviceInfo, DeviceOptions, Fault, Kernels, MemoryKind,
    MemoryPool, MemoryStats, Op, Platform, Priority, Stream, StreamPool, StreamPoolStats,
};

/// Streams kept for adopting and exporting events.
const EVENT_STREAMS: usize = 4;

/// What a [`Device`]'s pools hold and have done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceStats {
    /// Device memory.
    pub memory: MemoryStats,
    /// Pinned host memory, staging aside.
    pub pinned: MemoryStats,
    /// Ordinary host memory.
    pub host: MemoryStats,
    /// The streams of [`Device::streams`].
    pub streams: StreamPoolStats,
    /// Waits between streams that were handed to the device.
    pub waits_issued: u64,
    /// Waits left out because the event was complete, on the same stream, or covered by an earlier wait.
    pub waits_skipped: u64,
}

/// An open device. Clones share it and compare equal.
///
/// Opening the same hardware again gives another *logical* device, with its own streams, limits and buffers.
///
/// ```
/// use bufferry_backend::{Device, DeviceOptions, MemoryKind, Platform};
///
/// let device = Device::new(Platform::Host.backend(0)?, DeviceOptions::default().memory_limit(1 << 20));
/// let block = device.memory(MemoryKind::Device).allocate(4096)?;
/// assert_eq!(device.stats().memory.in_use, block.size());
/// assert!(device.memory(MemoryKind::Device).allocate(1 << 20).is_err());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Device(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    id: u64,
    driver: Arc<Driver>,
    streams: StreamPool,
    memory: MemoryPool,
    pinned: MemoryPool,
    host: MemoryPool,
    pub event_streams: StreamPool,
    pub fence: Fence,
    pub patience: Duration,
    kernels: OnceLock<Result<Kernels, Fault>>,
    shared: Mutex<Vec<Arc<dyn Any + Send + Sync>>>,
}

impl Device {
    /// Opens the first usable device of the [default platform](Platform::detect).
    ///
    /// # Errors
    /// CUDA is installed but broken, or none of its devices can be opened. The host never stands in for those.
    pub fn open_default() -> Result<Self, DeviceError> {
        let backend = Platform::detect()?.usable_backends(1)?.remove(0);
        Ok(Self::new(backend, DeviceOptions::default()))
    }

    /// Opens one device with the default options.
    pub fn open(platform: Platform, ordinal: usize) -> Result<Self, DeviceError> {
        Ok(Self::new(platform.backend(ordinal)?, DeviceOptions::default()))
    }

    /// A device over any backend. It allocates nothing and starts no thread until it is used.
    pub fn new(backend: Arc<dyn Backend>, options: DeviceOptions) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let driver = Arc::new(Driver::new(backend, options.allocator.clone()));
        let pool = |kind| MemoryPool::on(&driver, kind, options.limits(kind, &driver));
        let kernels = match options.kernels {
            false => Ok(Kernels::None).into(),
            true if driver.backend().knows_kernels() => driver.backend().kernels().into(),
            true => OnceLock::new(),
        };
        Self(Arc::new(Inner {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            streams: StreamPool::on(&driver, options.max_streams),
            memory: pool(MemoryKind::Device),
            pinned: pool(MemoryKind::PinnedHost),
            host: pool(MemoryKind::UnpinnedHost),
            event_streams: StreamPool::on(&driver, EVENT_STREAMS),
            fence: Fence::default(),
            patience: options.allocation_patience,
            kernels,
            shared: Mutex::default(),
            driver,
        }))
    }

    pub(crate) fn driver(&self) -> &Arc<Driver> {
        &self.0.driver
    }

    /// Facts about the hardware.
    #[inline]
    pub fn info(&self) -> &DeviceInfo {
        &self.0.driver.info
    }

    /// Fails if the device is lost, or was opened before this process was forked.
    #[inline]
    pub fn check(&self) -> Result<(), DeviceError> {
        let driver = &self.0.driver;
        driver.check()?;
        driver.backend().known_loss().map_or(Ok(()), |fault| Err(driver.observe(fault).into()))
    }

    /// Wakes `waker` on the callback thread, if a lost device's work ever makes us keep the backend for good.
    #[doc(hidden)]
    pub fn wake_when_leaked(&self, waker: Waker) {
        *self.0.driver.on_leak.lock() = Some(waker);
    }

    /// Wakes `waker` once, if the device is ever lost. It is kept until then.
    #[doc(hidden)]
    pub fn wake_when_lost(&self, waker: &Waker) {
        if self.check_process().is_ok() {
            self.0.driver.wake_when_lost(waker);
        }
    }

    /// Fails if the device was opened before this process was forked.
    #[doc(hidden)]
    #[inline]
    pub fn check_process(&self) -> Result<(), DeviceError> {
        if self.0.driver.process.has_forked() { Err(DeviceError::Forked) } else { Ok(()) }
    }

    /// [`Backend::reports_failed_work`].
    #[doc(hidden)]
    #[inline]
    pub fn reports_failed_work(&self) -> bool {
        self.0.driver.reports_failed_work
    }

    /// What memory [`Stream::submit_transforms`] can reach here, if any.
    ///
    /// On CUDA the first call loads the kernel and tries it, and may wait for the device. If either fails, the
    /// device works without kernels, and [`kernel_failure`](Self::kernel_failure) says why.
    pub fn kernels(&self) -> Kernels {
        let may_load = || self.check().is_ok() && !host_function::is_inside();
        if self.0.kernels.get().is_none() && may_load() {
            let driver = &self.0.driver;
            let loaded = driver.backend().kernels().map_err(|fault| driver.observe(fault));
            _ = self.0.kernels.set(loaded);
        }
        self.known_kernels().unwrap_or(Kernels::None)
    }

    /// The answer of [`kernels`](Self::kernels), unless that has yet to load them. It never blocks.
    #[inline]
    pub fn known_kernels(&self) -> Option<Kernels> {
        self.0.kernels.get().map(|loaded| *loaded.as_ref().unwrap_or(&Kernels::None))
    }

    /// Why loading or trying the kernel failed, if it has.
    pub fn kernel_failure(&self) -> Option<Fault> {
        self.0.kernels.get()?.clone().err()
    }

    /// Creates a stream outside any pool.
    pub fn create_stream(&self, priority: Priority) -> Result<Stream, DeviceError> {
        Stream::new(&self.0.driver, priority)
    }

    /// Whether `stream` was made on this logical device.
    #[doc(hidden)]
    pub fn owns(&self, stream: &Stream) -> bool {
        Arc::ptr_eq(&self.0.driver, stream.driver())
    }

    /// Streams to borrow.
    pub fn streams(&self) -> &StreamPool {
        &self.0.streams
    }

    /// The pool for one kind of memory.
    #[inline]
    pub fn memory(&self, kind: MemoryKind) -> &MemoryPool {
        match kind {
            MemoryKind::Device => &self.0.memory,
            MemoryKind::PinnedHost => &self.0.pinned,
            MemoryKind::UnpinnedHost => &self.0.host,
        }
    }

    /// Whether streams of either device can copy between the two devices' memory, without the host.
    ///
    /// They can on the same hardware, and where there is peer access, which the first call turns on.
    pub fn can_copy_from(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.0.driver.backend(), other.0.driver.backend());
        self == other
            || (self.info().platform == other.info().platform
                && self.check_process().and(other.check_process()).is_ok()
                && ours.enable_peer(theirs)
                && theirs.enable_peer(ours))
    }

    /// The operation that copies from `source`'s memory to this device's, to submit on a stream of either.
    /// `None` unless this device [can copy from](Self::can_copy_from) that one.
    pub fn peer_copy(&self, source: &Self, from: Address, to: Address, len: usize) -> Option<Op> {
        if self == source {
            return Some(Op::Copy { from, to, len });
        }
        let [from_space, to_space] =
            [source, self].map(|side| side.0.driver.backend().address_space());
        self.can_copy_from(source).then_some(Op::PeerCopy { from, to, len, from_space, to_space })
    }

    /// Where a closure given to [`Stream::run_on_host`] finds this device's memory. `None` on a GPU.
    ///
    /// A host device that only acts like a discrete one has a view too, for its kernels alone.
    #[doc(hidden)]
    pub fn host_view(&self, address: Address) -> Option<*mut u8> {
        self.0.driver.backend().host_view(address)
    }

    /// [Trims](MemoryPool::trim) every pool, and returns the bytes freed. On CUDA this may wait for the device.
    pub fn trim(&self) -> usize {
        self.0.memory.trim() + self.0.pinned.trim() + self.0.host.trim()
    }

    /// Like [`trim`](Self::trim), but it says whether that ended by the deadline. If not, the frees go on.
    #[doc(hidden)]
    pub fn trim_until(&self, deadline: Instant) -> bool {
        let pools = [&self.0.memory, &self.0.pinned, &self.0.host];
        pools.map(|pool| pool.trim_until(Some(deadline))).iter().all(Option::is_some)
    }

    /// The value of this type that the layer above keeps for all its users of this device. It must not own the device.
    #[doc(hidden)]
    pub fn shared<T: Any + Default + Send + Sync>(&self) -> Arc<T> {
        let mut values = self.0.shared.lock();
        values.iter().find_map(|value| Arc::clone(value).downcast().ok()).unwrap_or_else(|| {
            let value = Arc::<T>::default();
            values.push(value.clone());
            value
        })
    }

    /// What the pools hold and have done.
    pub fn stats(&self) -> DeviceStats {
        DeviceStats {
            memory: self.0.memory.stats(),
            pinned: self.0.pinned.stats(),
            host: self.0.host.stats(),
            streams: self.0.streams.stats(),
            waits_issued: self.0.driver.waits_issued.load(Ordering::Relaxed),
            waits_skipped: self.0.driver.waits_skipped.load(Ordering::Relaxed),
        }
    }

    /// Takes the faults met while freeing memory, streams and events, which are never blamed on another call.
    pub fn take_cleanup_faults(&self) -> Vec<Fault> {
        self.check_process().map_or(Vec::new(), |()| self.0.driver.take_cleanup_faults())
    }

    /// Whether the caller is one of this device's callbacks, which must not wait for a later one.
    pub fn is_in_callback(&self) -> bool {
        self.callbacks().is_current()
    }

    /// The thread on which users' callbacks and destructors run.
    #[doc(hidden)]
    pub fn callbacks(&self) -> &WorkQueue {
        &self.0.driver.callbacks
    }
}

impl PartialEq for Device {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

/// Prints the hardware, such as `cuda:0`. The alternate form also tells logical devices apart.
impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.info())?;
        if f.alternate() { write!(f, " (logical device {})", self.0.id) } else { Ok(()) }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self:#}")
    }
}
