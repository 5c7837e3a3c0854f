//! The CUDA driver with nothing in between: the yardstick on a GPU.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};

use anyhow::Result;
use bufferry::Shape;
use bufferry_benches::{Bytes, HostTree};
use cudarc::driver::{result, sys};

/// Makes the first device's primary context current on this thread, the first time that the thread asks.
///
/// The context is never released, so it outlives everything else in this module.
pub fn make_context_current() -> Result<()> {
    thread_local!(static IS_CURRENT: Cell<bool> = const { Cell::new(false) });
    if !IS_CURRENT.get() {
        // cudarc would panic on a driver that is missing. This says what is wrong instead.
        bufferry::cuda::device_count()?;
        // SAFETY: the device has just been looked up, and its context is retained.
        unsafe { result::ctx::set_current(result::primary_ctx::retain(result::device::get(0)?)?)? };
        IS_CURRENT.set(true);
    }
    Ok(())
}

/// A non-blocking stream of the first device, whose primary context is current on this thread.
pub struct Stream(pub sys::CUstream);

impl Stream {
    pub fn new() -> Result<Self> {
        make_context_current()?;
        Ok(Self(result::stream::create(result::stream::StreamKind::NonBlocking)?))
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is live.
        Ok(unsafe { result::stream::synchronize(self.0) }?)
    }

    /// Issues one copy for each pair of leaves, calls `meanwhile`, and waits.
    fn upload_while<'a>(
        &self,
        leaves: impl IntoIterator<Item = (&'a [u8], &'a DeviceBytes)>,
        meanwhile: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let issued = leaves.into_iter().try_for_each(|(host, device)| {
            // SAFETY: the device has room, and both sides stay borrowed until the wait below.
            unsafe { result::memcpy_htod_async(device.start(host.len()), host, self.0) }
        });
        self.finish(issued, meanwhile)
    }

    /// Issues one copy for each pair of leaves, and waits.
    fn download_all<'a>(
        &self,
        leaves: impl IntoIterator<Item = (&'a mut [u8], &'a DeviceBytes)>,
    ) -> Result<()> {
        let issued = leaves.into_iter().try_for_each(|(host, device)| {
            let start = device.start(host.len());
            // SAFETY: the device has the bytes, and both sides stay borrowed until the wait below.
            unsafe { result::memcpy_dtoh_async(host, start, self.0) }
        });
        self.finish(issued, || Ok(()))
    }

    pub fn upload(&self, host: &[u8], device: &DeviceBytes) -> Result<()> {
        self.upload_while([(host, device)], || Ok(()))
    }

    pub fn download(&self, host: &mut [u8], device: &DeviceBytes) -> Result<()> {
        self.download_all([(host, device)])
    }

    fn finish(
        &self,
        issued: Result<(), result::DriverError>,
        meanwhile: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let outcome = issued.map_err(Into::into).and_then(|()| meanwhile());
        self.wait().and(outcome)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is live, and is not used again.
        _ = unsafe { result::stream::destroy(self.0) };
    }
}

/// One `cuMemAlloc`.
pub struct DeviceBytes {
    address: sys::CUdeviceptr,
    len: usize,
}

impl DeviceBytes {
    pub fn new(_context: &Stream, len: usize) -> Result<Self> {
        // SAFETY: a context is current, and the CPU never sees this memory.
        Ok(Self { address: unsafe { result::malloc_sync(len) }?, len })
    }

    /// The address of the first `len` bytes.
    pub fn start(&self, len: usize) -> sys::CUdeviceptr {
        assert!(len <= self.len, "{len} bytes do not fit {}", self.len);
        self.address
    }
}

impl Drop for DeviceBytes {
    fn drop(&mut self) {
        // SAFETY: every copy is waited for while it borrows `self`.
        _ = unsafe { result::free_sync(self.address) };
    }
}

/// One `cuMemHostAlloc`.
pub struct PinnedBytes(*mut [u8]);

impl PinnedBytes {
    pub fn copy_of(_context: &Stream, bytes: &[u8]) -> Result<Self> {
        // SAFETY: a context is current, and the new block is filled before it is used.
        unsafe {
            let start =
                result::malloc_host(bytes.len(), sys::CU_MEMHOSTALLOC_PORTABLE)?.cast::<u8>();
            start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            Ok(Self(std::ptr::slice_from_raw_parts_mut(start, bytes.len())))
        }
    }
}

impl Deref for PinnedBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: `self` owns these initialised bytes.
        unsafe { &*self.0 }
    }
}

impl DerefMut for PinnedBytes {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: `self` owns these initialised bytes.
        unsafe { &mut *self.0 }
    }
}

impl Drop for PinnedBytes {
    fn drop(&mut self) {
        // SAFETY: every copy is waited for while it borrows `self`.
        _ = unsafe { result::free_host(self.0.cast()) };
    }
}

/// A tree as the raw driver moves it: one allocation and one copy for each leaf.
pub struct RawTree {
    stream: Stream,
    device: Vec<DeviceBytes>,
    /// The leaves, end to end.
    pinned: PinnedBytes,
    pageable: HostTree,
}

// SAFETY: it owns its memory, and the driver's handles belong to a context, not to a thread.
unsafe impl Send for RawTree {}

/// Which host memory a copy uses.
#[derive(Clone, Copy)]
pub enum Memory {
    Pinned,
    Pageable,
}

impl RawTree {
    pub fn new(shape: &Shape) -> Result<Self> {
        let (stream, pageable) = (Stream::new()?, HostTree::random(shape, 0));
        let device = pageable.leaves.iter().map(|leaf| DeviceBytes::new(&stream, leaf.len()));
        let device = device.collect::<Result<_>>()?;
        let pinned = PinnedBytes::copy_of(&stream, &Bytes::random(pageable.bytes(), 0))?;
        let tree = Self { stream, device, pinned, pageable };
        tree.upload(Memory::Pinned)?;
        Ok(tree)
    }

    pub fn upload(&self, from: Memory) -> Result<()> {
        self.upload_while(from, || Ok(()))
    }

    /// Issues the copies, calls `meanwhile`, and waits.
    pub fn upload_while(&self, from: Memory, meanwhile: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut pinned = &*self.pinned;
        let leaves = self.pageable.leaves.iter().map(|leaf| match from {
            Memory::Pinned => pinned.split_off(..leaf.len()).expect("it holds every leaf"),
            Memory::Pageable => &**leaf,
        });
        self.stream.upload_while(leaves.zip(&self.device), meanwhile)
    }

    pub fn download(&mut self, to: Memory) -> Result<()> {
        let mut pinned = &mut *self.pinned;
        let leaves = self.pageable.leaves.iter_mut().map(|leaf| match to {
            Memory::Pinned => pinned.split_off_mut(..leaf.len()).expect("it holds every leaf"),
            Memory::Pageable => &mut **leaf,
        });
        self.stream.download_all(leaves.zip(&self.device))
    }

    /// Uploads the first leaf and downloads it again, with one wait.
    pub fn there_and_back(&mut self, memory: Memory) -> Result<()> {
        let (leaf, on) = (&mut self.pageable.leaves[0], self.stream.0);
        let at = self.device[0].start(leaf.len());
        let host = match memory {
            Memory::Pinned => &mut self.pinned[..leaf.len()],
            Memory::Pageable => &mut **leaf,
        };
        // SAFETY: both sides have these bytes, the stream orders the copies, and `finish` waits.
        let issued = unsafe {
            result::memcpy_htod_async(at, host, on)
                .and_then(|()| result::memcpy_dtoh_async(host, at, on))
        };
        self.stream.finish(issued, || Ok(()))
    }
}
