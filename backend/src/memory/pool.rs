//! The face of an allocator that never hands out memory which queued work may still touch, and how long each call
//! waits.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::arena::Extent;
use super::block::Lender;
use super::relief::Awaits;
use super::sizing::Request;
use super::store::Store;
use crate::driver::Driver;
use crate::runtime::block_on_until;
use crate::{Block, Device, DeviceError, MemoryKind};

/// The bounds of a [`MemoryPool`].
#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
pub struct MemoryLimits {
    /// The most that the pool may hold, in use and cached together.
    pub bytes: usize,
    /// The most that it keeps in segments that hold no live block.
    pub cached_bytes: usize,
    /// Whether `bytes` is the default for the host's memory, which bounds all such pools together.
    pub shares_limit: bool,
    /// The same for `cached_bytes`.
    pub shares_cache: bool,
    /// The most by which a segment is larger than its first block.
    pub spare_bytes: usize,
    /// How long a request waits for dropped blocks that unfinished work still uses.
    pub patience: Duration,
    /// The option that sets `bytes`, for error messages.
    pub setting: &'static str,
}

/// What a [`MemoryPool`] holds and has done. Sizes include rounding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// The most that the pool may hold.
    pub limit: usize,
    /// Bytes in live blocks.
    pub in_use: usize,
    /// Bytes in dropped blocks that unfinished work may still touch.
    pub busy: usize,
    /// Bytes ready for reuse.
    pub idle: usize,
    /// All bytes held from the backend.
    pub reserved: usize,
    /// The most that `in_use` has been.
    pub peak_in_use: usize,
    /// The most that `reserved` has been.
    pub peak_reserved: usize,
    /// Requests met.
    pub allocations: u64,
    /// Requests that had to go to the backend.
    pub backend_allocations: u64,
}

/// A caching allocator for one kind of memory. Clones share the pool, and blocks may outlive it.
///
/// It takes large segments from the backend, cuts blocks from them, and merges those again as they come back.
#[derive(Clone, Debug)]
pub struct MemoryPool(Arc<Pool>);

/// What the handles and the blocks share. The store outlives it, until its memory has been freed.
#[derive(Debug)]
pub(super) struct Pool {
    pub store: Arc<Store>,
    /// Whether [`Device::pinned_block`] finds its blocks.
    is_findable: bool,
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.store.close();
    }
}

impl MemoryPool {
    /// How long a call that waits for no work gives the driver to free idle memory.
    #[doc(hidden)]
    pub const DRIVER_PATIENCE: Duration = Duration::from_secs(1);

    /// A pool for staging, whose owner bounds it. It holds exactly the powers of two that it is asked for.
    #[doc(hidden)]
    pub fn for_staging(device: &Device, kind: MemoryKind) -> Self {
        let limits = MemoryLimits {
            bytes: usize::MAX,
            cached_bytes: usize::MAX,
            shares_limit: false,
            shares_cache: false,
            spare_bytes: 0,
            patience: Duration::ZERO,
            setting: "TransferOptions::staging_bytes",
        };
        Self(Arc::new(Pool {
            store: Store::new(device.driver(), kind, limits),
            is_findable: false,
        }))
    }

    pub(crate) fn on(driver: &Arc<Driver>, kind: MemoryKind, limits: MemoryLimits) -> Self {
        let is_findable = kind == MemoryKind::PinnedHost;
        Self(Arc::new(Pool { store: Store::new(driver, kind, limits), is_findable }))
    }

    /// A block of `len` bytes that no queued work can touch. It may hold an earlier block's bytes.
    ///
    /// At the limit it waits, for at most the [allocation patience](crate::DeviceOptions::allocation_patience), for dropped blocks that are still busy.
    #[inline]
    pub fn allocate(&self, len: usize) -> Result<Block, DeviceError> {
        self.reuse_or(len, |store, request| {
            let deadline = Instant::now().checked_add(store.limits.patience);
            block_on_until(store.wait_for(request, Awaits::Work), deadline)
                .unwrap_or_else(|| wait_for_driver(store, request, None))
        })
    }

    /// Like [`allocate`](Self::allocate), but it does not wait for busy memory.
    ///
    /// If idle memory must be freed to make room, it gives the driver a second to do that.
    #[inline]
    pub fn try_allocate(&self, len: usize) -> Result<Block, DeviceError> {
        self.try_allocate_until(len, None)
    }

    /// Like [`try_allocate`](Self::try_allocate), but it also stops waiting for the driver at the deadline.
    #[doc(hidden)]
    #[inline]
    pub fn try_allocate_until(
        &self,
        len: usize,
        deadline: Option<Instant>,
    ) -> Result<Block, DeviceError> {
        self.reuse_or(len, |store, request| wait_for_driver(store, request, deadline))
    }

    /// A block from idle memory or a new segment. It makes no room, and so never sleeps.
    #[doc(hidden)]
    #[inline]
    pub fn allocate_at_once(&self, len: usize) -> Result<Block, DeviceError> {
        self.reuse_or(len, |store, request| store.grow(request))
    }

    /// A block from idle memory, to share.
    #[doc(hidden)]
    #[inline]
    pub fn allocate_idle(&self, len: usize) -> Option<Arc<Block>> {
        let store = &self.0.store;
        let extent = store.reuse(store.admit(len).ok()?)?;
        Some(Arc::new(self.block(extent, len)))
    }

    /// Like [`allocate`](Self::allocate), but it waits as a future, for as long as busy memory may make room.
    #[doc(hidden)]
    pub async fn allocate_async(&self, len: usize) -> Result<Block, DeviceError> {
        let store = &self.0.store;
        Ok(self.block(store.wait_for(store.admit(len)?, Awaits::Work).await?, len))
    }

    /// For a full pool: a block of any dropped memory, even if it is still busy. It never sleeps. The caller must
    /// follow the block's [uses](Block::uses) before it touches it.
    #[doc(hidden)]
    pub fn allocate_busy(&self, len: usize) -> Option<Block> {
        let store = &self.0.store;
        let (extent, uses) = store.take_busy(store.admit(len).ok()?)?;
        let block = self.block(extent, len);
        uses.iter().for_each(|event| block.note_use(event));
        Some(block)
    }

    /// For a caller that can use `len` bytes in several blocks, how large to make the first. It is less than `len`
    /// if the pool is full, or has much idle memory in pieces that are all too small.
    #[doc(hidden)]
    pub fn first_piece(&self, len: usize) -> usize {
        let store = &self.0.store;
        let request = store.admit(len.min(store.limits.bytes));
        request.map_or(len, |request| store.first_piece(request))
    }

    #[inline]
    fn reuse_or(
        &self,
        len: usize,
        otherwise: impl FnOnce(&Arc<Store>, Request) -> Result<Extent, DeviceError>,
    ) -> Result<Block, DeviceError> {
        let store = &self.0.store;
        let request = store.admit(len)?;
        let extent = match store.reuse(request) {
            Some(extent) => extent,
            None => otherwise(store, request)?,
        };
        Ok(self.block(extent, len))
    }

    #[inline]
    fn block(&self, Extent { start, len: reserved, segment }: Extent, len: usize) -> Block {
        let lender = Lender::Pool { pool: Arc::clone(&self.0), reserved, segment };
        match self.0.is_findable {
            true => Block::pinned(start, len, lender),
            false => Block::new(start, len, lender),
        }
    }

    /// How many blocks have come back. In a forked child that is none.
    #[doc(hidden)]
    pub fn returns(&self) -> u64 {
        self.unforked().map_or(0, |store| store.state.lock().returns)
    }

    /// Ready once more than `seen` blocks have come back.
    #[doc(hidden)]
    pub fn poll_return(&self, seen: u64, cx: &mut Context<'_>) -> Poll<()> {
        let mut state = self.0.store.state.lock();
        if state.returns != seen {
            return Poll::Ready(());
        }
        state.wakers.register(cx.waker());
        Poll::Pending
    }

    /// Frees every segment that holds no live or busy block, and returns the bytes freed. When it returns they are
    /// free, and so is all that the pool was already freeing. On CUDA this may wait for the device.
    pub fn trim(&self) -> usize {
        self.trim_until(None).unwrap_or(0)
    }

    /// Like [`trim`](Self::trim), but it gives `None` at the deadline. The frees go on.
    pub(crate) fn trim_until(&self, deadline: Option<Instant>) -> Option<usize> {
        self.unforked().map_or(Some(0), |store| store.trim(deadline))
    }

    /// Its bounds.
    #[doc(hidden)]
    pub fn limits(&self) -> &MemoryLimits {
        &self.0.store.limits
    }

    /// What the pool holds and has done. In a forked child that is nothing.
    pub fn stats(&self) -> MemoryStats {
        self.unforked().map_or_else(MemoryStats::default, |store| store.stats())
    }

    fn unforked(&self) -> Option<&Arc<Store>> {
        Some(&self.0.store).filter(|store| !store.driver.process.has_forked())
    }
}

/// Waits briefly for frees, which may in turn be waiting for work that only the caller can release.
#[cold]
fn wait_for_driver(
    store: &Arc<Store>,
    request: Request,
    deadline: Option<Instant>,
) -> Result<Extent, DeviceError> {
    let soon = Instant::now() + MemoryPool::DRIVER_PATIENCE;
    let until = deadline.map_or(soon, |deadline| deadline.min(soon));
    block_on_until(store.wait_for(request, Awaits::Driver), Some(until))
        .unwrap_or_else(|| store.take_any(request).map_or_else(|| store.grow(request), Ok))
}
