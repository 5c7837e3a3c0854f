//! Memory that other code lends us, and gets back through a callback.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::time::Instant;

use super::block::Lender;
use crate::driver::Driver;
use crate::runtime::Mutex;
use crate::{Address, Block, Device, DeviceError, Fault, Frontier, MemoryKind};

/// What the lender of some memory may do with it, now that bufferry has let go.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Released {
    /// Anything: all work that used it has stopped.
    Unused,
    /// Leak it: a device was lost with work that may still touch it, or the driver would not unpin it.
    MayBeInUse(Fault),
}

/// Tries at unpinning a range, before its owner is told to leak it.
const UNPIN_ATTEMPTS: usize = 3;

/// What a device may do with pinned memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    ReadWrite,
}

type Release = Box<dyn FnOnce(Released) + Send>;

pub(super) struct Foreign {
    pub driver: Arc<Driver>,
    pub kind: MemoryKind,
    /// `None` unless we pinned it, and so must unpin it.
    pub pinned_for: Option<Access>,
    /// Behind a lock only so that blocks can be shared between threads.
    release: Mutex<Option<Release>>,
}

impl Device {
    /// Wraps memory that other code owns. [`MemoryKind::PinnedHost`] is for memory that is pinned already.
    ///
    /// `release` runs exactly once, also if this fails, on the callback thread and outside every lock: after the
    /// block has been dropped and its [uses](Block::note_use) have stopped. It does not run in a forked child.
    /// While the system refuses to start that thread, the thread that lets go of the memory stands in for it.
    ///
    /// # Safety
    /// The range is memory of that kind for this device, and stays so until `release` is told
    /// [`Released::Unused`]. If the CPU may address it, its bytes are initialised.
    ///
    /// A buffer made of the block (by `TransferManager::import`) has **exclusive** use of the range: safe calls on
    /// it write the memory, and lend it to host kernels as `&[u8]` and `&mut [u8]`. Until `release`, nothing else
    /// may read the range, write it or hold a reference to it, unless you order that with all of the buffer's work.
    /// That includes another buffer over the same bytes. Only a frozen buffer may share them, and only with readers.
    pub unsafe fn import_memory(
        &self,
        kind: MemoryKind,
        start: Address,
        len: usize,
        release: impl FnOnce(Released) + Send + 'static,
    ) -> Result<Block, DeviceError> {
        let admitted = self.check_range(start, len);
        let lender = self.lender(admitted, kind, None, Box::new(release))?;
        self.driver().backend().note_foreign(kind, start, len);
        Ok(match kind {
            MemoryKind::PinnedHost => Block::pinned(start, len, lender),
            _ => Block::new(start, len, lender),
        })
    }

    /// Pins ordinary host memory where it is, so that copies to and from it need no staging.
    ///
    /// Each of several devices may pin the very same range.
    ///
    /// It is unpinned once, in the background, before `release` runs as for
    /// [`import_memory`](Self::import_memory). Pinning it again meanwhile waits for that, for at most
    /// [`DeviceOptions::allocation_patience`](crate::DeviceOptions::allocation_patience).
    ///
    /// # Safety
    /// The range is initialised, writable host memory, and stays so until `release` is told [`Released::Unused`].
    ///
    /// While you only hold the block, the memory stays yours to use. If it becomes a buffer (by
    /// `TransferManager::import`), that buffer has **exclusive** use of the range, as for
    /// [`import_memory`](Self::import_memory): not even a `&[u8]` to it may be kept.
    #[doc(alias = "DmaMap", alias = "cuMemHostRegister")]
    pub unsafe fn pin(
        &self,
        start: *mut u8,
        len: usize,
        release: impl FnOnce(Released) + Send + 'static,
    ) -> Result<Block, DeviceError> {
        // SAFETY: the contract is the same.
        unsafe { self.pin_for(Access::ReadWrite, Address::of_host(start), len, Box::new(release)) }
    }

    /// [`pin`](Self::pin) for memory that is only uploaded from, such as a read-only mapping of a file.
    ///
    /// A buffer made of the block is frozen, and a download into the range is staged.
    ///
    /// # Safety
    /// The range is initialised host memory, and stays so until `release` is told [`Released::Unused`]. If it
    /// becomes a buffer, nothing writes it meanwhile.
    pub unsafe fn pin_read_only(
        &self,
        start: *const u8,
        len: usize,
        release: impl FnOnce(Released) + Send + 'static,
    ) -> Result<Block, DeviceError> {
        // SAFETY: the contract is the same.
        unsafe { self.pin_for(Access::Read, Address::of_host(start), len, Box::new(release)) }
    }

    /// # Safety
    /// As [`pin`](Self::pin), or for reading as [`pin_read_only`](Self::pin_read_only).
    unsafe fn pin_for(
        &self,
        access: Access,
        start: Address,
        len: usize,
        release: Release,
    ) -> Result<Block, DeviceError> {
        let driver = self.driver();
        if len == 0 {
            // SAFETY: an empty range is memory of any kind.
            return unsafe { self.import_memory(MemoryKind::PinnedHost, start, 0, release) };
        }
        let pinned = self.check_range(start, len).and_then(|()| {
            if !driver.pinned.claim(start, len, Instant::now().checked_add(self.0.patience)) {
                return Err(DeviceError::AlreadyPinned { start, len });
            }
            // SAFETY: the caller keeps the range until `release`, which follows the unpinning.
            let pinned = unsafe {
                match access {
                    Access::Read => driver.backend().pin_read_only(start, len),
                    Access::ReadWrite => driver.backend().pin(start, len),
                }
            };
            pinned.map_err(|fault| {
                driver.pinned.remove(start);
                driver.observe(fault).into()
            })
        });
        let lender = self.lender(pinned, MemoryKind::PinnedHost, Some(access), release)?;
        Ok(Block::pinned(start, len, lender))
    }

    fn check_range(&self, start: Address, len: usize) -> Result<(), DeviceError> {
        self.check()?;
        if (start.0 == 0 && len > 0) || start.0.checked_add(len as u64).is_none() {
            return Err(DeviceError::InvalidRange { start, len });
        }
        Ok(())
    }

    /// Keeps `release` for when the block goes, or lets it run now if there will be no block.
    fn lender(
        &self,
        admitted: Result<(), DeviceError>,
        kind: MemoryKind,
        pinned_for: Option<Access>,
        release: Release,
    ) -> Result<Lender, DeviceError> {
        if let Err(cause) = admitted {
            self.callbacks().push(move || release(Released::Unused));
            return Err(cause);
        }
        let (driver, release) = (Arc::clone(self.driver()), Mutex::new(Some(release)));
        Ok(Lender::Foreign(Box::new(Foreign { driver, kind, pinned_for, release })))
    }
}

impl Foreign {
    pub fn give_back(&mut self, start: Address, len: usize, uses: Frontier) {
        let Some(release) = self.release.get_mut().take() else { return };
        let (driver, kind, pinned_by_us) =
            (Arc::clone(&self.driver), self.kind, self.pinned_for.is_some());
        // Unpinning may be slow, and must not wait behind a callback that wants to pin the range again.
        let queue = if pinned_by_us { &self.driver.cleanup } else { &self.driver.callbacks };
        queue.spawn(async move {
            let released = match poll_fn(|cx| uses.poll_reached(cx)).await {
                // SAFETY: we pinned the range, and its uses have stopped.
                Ok(()) if pinned_by_us => unsafe { unpin(&driver, start, len) },
                Ok(()) => {
                    driver.backend().forget_foreign(kind, start, len);
                    Released::Unused
                }
                Err(fault) => {
                    driver.leak_for(uses);
                    Released::MayBeInUse(fault)
                }
            };
            // The callback may free memory of the backend's context, which must last until then.
            driver.callbacks.clone().push(move || {
                release(released);
                drop(driver);
            });
        });
    }
}

/// A range that stays pinned must not be freed: a copy from its address would then read the pages that it once had.
///
/// # Safety
/// As [`Backend::unpin`](crate::Backend::unpin).
unsafe fn unpin(driver: &Driver, start: Address, len: usize) -> Released {
    // SAFETY: the caller's promise, and a refusal leaves the range pinned.
    let attempt = || unsafe { driver.backend().unpin(start, len) };
    let mut unpinned = attempt();
    driver.note_cleanup(unpinned.clone());
    for _ in 1..UNPIN_ATTEMPTS {
        unpinned = unpinned.or_else(|fault| if fault.is_fatal() { Err(fault) } else { attempt() });
    }
    driver.pinned.remove(start);
    match unpinned.map_err(|fault| driver.observe(fault)) {
        // A lost device copies nothing more.
        Err(fault) if !fault.is_fatal() => Released::MayBeInUse(fault),
        _ => Released::Unused,
    }
}

impl fmt::Debug for Foreign {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "foreign {} memory of {}", self.kind, self.driver.info)
    }
}
