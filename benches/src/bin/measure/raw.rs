//! The CUDA driver with nothing in between: the yardstick on a GPU.

use std::ops::{Deref, DerefMut};

use anyhow::Result;
use cudarc::driver::{result, sys};

/// A non-blocking stream of the first device, whose primary context is current on this thread.
pub struct Stream(pub sys::CUstream);

impl Stream {
    /// The context is never released, so it outlives everything else in this module.
    pub fn new() -> Result<Self> {
        // cudarc would panic on a driver that is missing. This says what is wrong instead.
        bufferry_backend::cuda::device_count()?;
        // SAFETY: the device has just been looked up, and its context is retained.
        unsafe { result::ctx::set_current(result::primary_ctx::retain(result::device::get(0)?)?)? };
        Ok(Self(result::stream::create(result::stream::StreamKind::NonBlocking)?))
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is live.
        Ok(unsafe { result::stream::synchronize(self.0) }?)
    }

    /// Issues one copy for each pair of leaves, calls `meanwhile`, and waits.
    pub fn upload_while<'a>(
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

    /// The same, the other way.
    pub fn download_while<'a>(
        &self,
        leaves: impl IntoIterator<Item = (&'a mut [u8], &'a DeviceBytes)>,
        meanwhile: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let issued = leaves.into_iter().try_for_each(|(host, device)| {
            let start = device.start(host.len());
            // SAFETY: the device has the bytes, and both sides stay borrowed until the wait below.
            unsafe { result::memcpy_dtoh_async(host, start, self.0) }
        });
        self.finish(issued, meanwhile)
    }

    pub fn upload(&self, host: &[u8], device: &DeviceBytes) -> Result<()> {
        self.upload_while([(host, device)], || Ok(()))
    }

    pub fn download(&self, host: &mut [u8], device: &DeviceBytes) -> Result<()> {
        self.download_while([(host, device)], || Ok(()))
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
