//! The seam between bufferry and a device. A backend checks nothing and tracks nothing: the layers above do.

use std::any::Any;
use std::fmt;

use crate::{Fault, FaultKind, Kernels, Transform};

/// An address in a device's memory, or in pinned host memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub struct Address(pub u64);

impl Address {
    /// The address of host memory.
    pub fn of_host(pointer: *const u8) -> Self {
        Self(pointer.expose_provenance() as u64)
    }

    /// The address as a pointer, which is usable only if the CPU can address that memory.
    pub fn as_ptr(self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.0 as usize)
    }

    /// The address `bytes` further on.
    #[must_use]
    pub fn offset(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes as u64))
    }

    pub(crate) fn shifted(self, bytes: isize) -> Self {
        Self(self.0.wrapping_add_signed(bytes as i64))
    }
}

/// A backend's own name for a stream. On CUDA it is the `CUstream`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawStream(pub u64);

/// A backend's own name for an event. On CUDA it is the `CUevent`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawEvent(pub u64);

/// A backend's own name for the memory that its addresses belong to. On CUDA it is the `CUcontext`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct AddressSpace(pub u64);

/// Where memory lives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// The device's own memory.
    #[default]
    Device,
    /// Host memory that the device's copy engines can reach.
    PinnedHost,
    /// Ordinary host memory. It never reaches a [`Backend`].
    UnpinnedHost,
}

impl fmt::Display for MemoryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Device => "device",
            Self::PinnedHost => "pinned host",
            Self::UnpinnedHost => "unpinned host",
        })
    }
}

/// How a stream's work ranks against other streams'.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Priority {
    /// Runs when nothing else wants to.
    Lowest,
    /// The driver's default.
    #[default]
    Default,
    /// Runs first.
    Highest,
}

/// One operation on a stream. Its length is never zero, and its host side is pinned unless pinning failed.
///
/// Operations run in the order given, so a copy or a fill may overlap the ranges of those before it. Only
/// consecutive uploads, or consecutive downloads, of one list may run in any order among themselves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "`from`, `to` and `len` say it all")]
pub enum Op {
    /// Pinned host memory to the device.
    Upload { from: Address, to: Address, len: usize },
    /// The device to pinned host memory.
    Download { from: Address, to: Address, len: usize },
    /// Device memory to device memory that does not overlap it.
    Copy { from: Address, to: Address, len: usize },
    /// One device's memory to another's, on a stream of either. [`Device::peer_copy`](crate::Device::peer_copy)
    /// makes it.
    PeerCopy {
        from: Address,
        to: Address,
        len: usize,
        from_space: AddressSpace,
        to_space: AddressSpace,
    },
    /// Sets every byte of a range of device memory.
    Fill { byte: u8, to: Address, len: usize },
}

/// Why [`Backend::enqueue`] stopped, and where.
#[derive(Clone, Debug)]
pub struct EnqueueFault {
    /// The position of the operation that was refused. Those before it will run.
    pub position: usize,
    /// The cause.
    pub fault: Fault,
}

/// Facts about a device that never change.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The kind of backend: `host` or `cuda` for ours.
    pub platform: &'static str,
    /// The device's number within its platform.
    pub ordinal: usize,
    /// The name that the driver gives it.
    pub name: String,
    /// The size of its memory.
    pub memory_bytes: usize,
    /// Every allocation starts at a multiple of this power of two, and so does every leaf.
    pub alignment: usize,
    /// Whether the CPU may read and write the device's memory through [`Address::as_ptr`].
    pub host_addressable: bool,
}

impl DeviceInfo {
    /// A discrete device that aligns its allocations to 256 bytes.
    pub fn new(platform: &'static str, ordinal: usize, name: String, memory_bytes: usize) -> Self {
        Self { platform, ordinal, name, memory_bytes, alignment: 256, host_addressable: false }
    }
}

impl fmt::Display for DeviceInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.platform, self.ordinal)
    }
}

/// A closure that a stream runs on the host when its turn comes.
pub type HostFn = Box<dyn FnOnce() + Send>;

/// One device, as its driver presents it.
///
/// Any thread may call any method. Calls that add work to one stream never overlap, unless the stream was
/// adopted. No method panics.
///
/// # Safety
///
/// Memory is freed and reused on this trait's word. An implementation must:
/// - run each stream's work in the order given;
/// - report an event as reached only when all work before it on its stream has stopped for good;
/// - return allocations that are aligned as [`DeviceInfo`] says and overlap no others, and that hold
///   initialised bytes wherever the CPU may address them;
/// - touch no memory but what an [`Op`] or a [`Transform`] names;
/// - share a [platform](DeviceInfo::platform) name only with backends that understand each other's events and
///   [address spaces](Self::address_space).
pub unsafe trait Backend: Any + Send + Sync + fmt::Debug {
    /// Facts about the device.
    fn info(&self) -> &DeviceInfo;

    /// Allocates `len` bytes, never zero, which any stream may use at once.
    fn allocate(&self, kind: MemoryKind, len: usize) -> Result<Address, Fault>;

    /// Frees an allocation. It may be slow.
    ///
    /// # Safety
    /// The arguments are those of one live allocation, and no work that uses it is unfinished.
    unsafe fn free(&self, kind: MemoryKind, address: Address, len: usize) -> Result<(), Fault>;

    /// Creates a stream that is ordered with no other.
    fn create_stream(&self, priority: Priority) -> Result<RawStream, Fault>;

    /// Destroys a stream without waiting. Work already on it still runs.
    ///
    /// # Safety
    /// The stream is live, and is not used again.
    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<(), Fault>;

    /// Creates an event.
    fn create_event(&self) -> Result<RawEvent, Fault>;

    /// Destroys an event without waiting. Waits already issued for it still hold.
    ///
    /// # Safety
    /// The event is live, and is not used again.
    unsafe fn destroy_event(&self, event: RawEvent) -> Result<(), Fault>;

    /// Adds operations to a stream, in order, and stops at the first that it cannot add.
    ///
    /// Consecutive uploads in one call may run in any order, and so may consecutive downloads. Their
    /// destinations must therefore not overlap.
    ///
    /// # Safety
    /// The stream is live. Each range is valid, and free of conflicting use, until its operation has run.
    unsafe fn enqueue(&self, stream: RawStream, ops: &[Op]) -> Result<(), EnqueueFault>;

    /// Makes the device's kernels ready, and says what they reach. Only the first call may be slow.
    ///
    /// A fault says why there are none after all. Unless it is fatal, the device works without them.
    fn kernels(&self) -> Result<Kernels, Fault> {
        Ok(Kernels::None)
    }

    /// Whether [`kernels`](Self::kernels) would answer at once.
    fn knows_kernels(&self) -> bool {
        true
    }

    /// Adds a transform to a stream. After a fault, a part of it may still run.
    ///
    /// # Safety
    /// The stream is live. The transform keeps [`Transform`]'s rules, and names only memory that
    /// [`kernels`](Self::kernels) allows, which is valid and free of conflicting use until it has run.
    unsafe fn enqueue_transform(
        &self,
        _stream: RawStream,
        _transform: &Transform,
    ) -> Result<(), Fault> {
        Err(Fault::new(FaultKind::Failed, format!("{} runs no kernels", self.info())))
    }

    /// Adds a closure to a stream. It must not call the backend, and a lost device may never run it.
    ///
    /// # Safety
    /// The stream is live.
    unsafe fn enqueue_host_fn(&self, stream: RawStream, function: HostFn) -> Result<(), Fault>;

    /// Makes `event` stand for all work now on `stream`. Waits issued earlier keep its old meaning.
    ///
    /// # Safety
    /// Both are live, and no other call is using the event.
    unsafe fn record(&self, stream: RawStream, event: RawEvent) -> Result<(), Fault>;

    /// Makes later work on `stream` wait for `event`, which may be of another device of this platform.
    ///
    /// # Safety
    /// Both are live, and the event has been recorded.
    unsafe fn wait(&self, stream: RawStream, event: RawEvent) -> Result<(), Fault>;

    /// Says, without blocking, whether an event has been reached.
    ///
    /// A fault that is not [fatal](Fault::is_fatal) means that it has been reached, and that work between it
    /// and the stream's previous event failed. A backend that cannot tell must report a fatal fault.
    ///
    /// # Safety
    /// The event is live and has been recorded.
    unsafe fn query(&self, event: RawEvent) -> Result<bool, Fault>;

    /// Sleeps until an event has been reached, or the device is lost. Faults mean what they do for
    /// [`query`](Self::query).
    ///
    /// # Safety
    /// The event is live and has been recorded.
    unsafe fn synchronize(&self, event: RawEvent) -> Result<(), Fault>;

    /// Sleeps until all work now on any of the device's streams has stopped, other code's streams included.
    ///
    /// It is asked for when memory was lent to a stream that may be gone. Any fault counts as fatal.
    fn synchronize_all(&self) -> Result<(), Fault> {
        Err(Fault::new(
            FaultKind::Failed,
            format!("{} cannot wait for all of its work", self.info()),
        ))
    }

    /// A fatal fault that another backend has met, and that spoils this one too. It asks the device nothing.
    fn known_loss(&self) -> Option<Fault> {
        None
    }

    /// Whether [`query`](Self::query) and [`synchronize`](Self::synchronize) ever give a fault that is not fatal.
    /// If not, an event that has been reached answers for all earlier ones of its stream, and those are not asked.
    fn reports_failed_work(&self) -> bool {
        true
    }

    /// Runs `calls`, exactly once. They are calls of this backend, so it may set up the thread once for all.
    fn enter(&self, calls: &mut dyn FnMut()) {
        calls();
    }

    /// Whether work added to a stream would be captured into a graph rather than run. Asking harms no capture.
    ///
    /// # Safety
    /// The stream is live.
    unsafe fn is_capturing(&self, _stream: RawStream) -> Result<bool, Fault> {
        Ok(false)
    }

    /// Refuses a stream made by other code, unless it can stand in for one of this backend's.
    ///
    /// # Safety
    /// The stream is a live one of this platform.
    unsafe fn check_foreign_stream(&self, _stream: RawStream) -> Result<(), Fault> {
        Ok(())
    }

    /// Pins `len` bytes of ordinary host memory, never zero, where they are.
    ///
    /// # Safety
    /// The range stays allocated and writable until it is unpinned.
    unsafe fn pin(&self, _start: Address, _len: usize) -> Result<(), Fault> {
        Err(Fault::new(FaultKind::Failed, format!("{} cannot pin memory in place", self.info())))
    }

    /// [`pin`](Self::pin) for memory that operations only read.
    ///
    /// # Safety
    /// The range stays allocated and readable until it is unpinned.
    unsafe fn pin_read_only(&self, _start: Address, _len: usize) -> Result<(), Fault> {
        Err(Fault::new(FaultKind::Failed, format!("{} cannot pin read-only memory", self.info())))
    }

    /// Undoes either way of pinning. It may be slow, and is tried again after a fault that is not fatal.
    ///
    /// # Safety
    /// The arguments are those of one pinning that succeeded, and no work that uses the range is unfinished.
    unsafe fn unpin(&self, _start: Address, _len: usize) -> Result<(), Fault> {
        Ok(())
    }

    /// Announces memory that operations may name although this backend did not allocate it.
    fn note_foreign(&self, _kind: MemoryKind, _start: Address, _len: usize) {}

    /// Takes back one [`note_foreign`](Self::note_foreign) with the same arguments.
    fn forget_foreign(&self, _kind: MemoryKind, _start: Address, _len: usize) {}

    /// Tells apart backends that have the same platform and ordinal, and yet do not draw on the same memory.
    ///
    /// When one that does is refused memory, the pools of all such backends give back what they can. Backends with
    /// the same number also share the default limits on host memory.
    fn memory_domain(&self) -> u64 {
        0
    }

    /// What an [`Op::PeerCopy`] calls this device's memory.
    fn address_space(&self) -> AddressSpace {
        AddressSpace::default()
    }

    /// Prepares this device's streams to copy to and from `peer`'s memory, and says whether they can. Only the
    /// first call for a peer may be slow.
    fn enable_peer(&self, _peer: &dyn Backend) -> bool {
        false
    }

    /// Where a host closure finds device memory, if it can.
    fn host_view(&self, address: Address) -> Option<*mut u8> {
        self.info().host_addressable.then(|| address.as_ptr())
    }
}
