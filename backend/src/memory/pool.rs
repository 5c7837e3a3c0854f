//! A caching allocator that never hands out memory which queued work may still touch.
//!
//! A request takes, in order: an idle block of its size, new memory within the limit, room made by freeing idle
//! blocks, and room made by waiting for busy ones. No backend call is made under the lock.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::block::Lender;
use super::cache::{Cache, Extent, size_class};
use super::source;
use crate::driver::Driver;
use crate::runtime::{Mutex, Wakers, block_on_until};
use crate::{
    Block, Device, DeviceError, Event, Fault, FaultKind, Frontier, MemoryKind, OutOfMemory,
};

/// The bounds of a [`MemoryPool`].
#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
pub struct MemoryLimits {
    /// The most that the pool may hold, in use and cached together.
    pub bytes: usize,
    /// The most that it keeps for reuse.
    pub cached_bytes: usize,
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
#[derive(Clone, Debug)]
pub struct MemoryPool(Arc<Pool>);

#[derive(Debug)]
pub(super) struct Pool {
    pub driver: Arc<Driver>,
    pub kind: MemoryKind,
    limits: MemoryLimits,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    cache: Cache,
    stats: MemoryStats,
    /// Bytes that some thread is giving back to the backend.
    freeing: usize,
    /// A clean-up task is bringing the cache down to its limit.
    shrinking: bool,
    returns: u64,
    wakers: Wakers,
}

impl State {
    fn lend(&mut self, len: usize) {
        let stats = &mut self.stats;
        stats.allocations += 1;
        stats.in_use += len;
        stats.peak_in_use = stats.peak_in_use.max(stats.in_use);
    }
}

impl MemoryPool {
    /// An empty pool, apart from the device's own.
    #[doc(hidden)]
    pub fn new(device: &Device, kind: MemoryKind, limits: MemoryLimits) -> Self {
        Self::on(device.driver(), kind, limits)
    }

    /// A pool for staging, whose owner bounds it. It holds exactly the powers of two that it is asked for.
    #[doc(hidden)]
    pub fn for_staging(device: &Device, kind: MemoryKind) -> Self {
        let limits = MemoryLimits {
            bytes: usize::MAX,
            cached_bytes: usize::MAX,
            patience: Duration::ZERO,
            setting: "TransferOptions::staging_bytes",
        };
        Self::on(device.driver(), kind, limits)
    }

    pub(crate) fn on(driver: &Arc<Driver>, kind: MemoryKind, limits: MemoryLimits) -> Self {
        Self(Arc::new(Pool { driver: Arc::clone(driver), kind, limits, state: Mutex::default() }))
    }

    /// A block of `len` bytes that no queued work can touch. It may hold an earlier block's bytes.
    ///
    /// At the limit it waits, for at most the [allocation patience](crate::DeviceOptions::allocation_patience), for dropped blocks that are still busy.
    pub fn allocate(&self, len: usize) -> Result<Block, DeviceError> {
        let first = self.try_allocate(len);
        if !matches!(first, Err(DeviceError::OutOfMemory(_))) {
            return first;
        }
        let deadline = Instant::now().checked_add(self.0.limits.patience);
        block_on_until(self.retry(len, first), deadline).unwrap_or_else(|| self.try_allocate(len))
    }

    /// Like [`allocate`](Self::allocate), but it does not wait for busy memory.
    pub fn try_allocate(&self, len: usize) -> Result<Block, DeviceError> {
        let (pool, class) = (&self.0, self.0.class(len)?);
        let extent = match pool.reuse(class) {
            Some(extent) => extent,
            None => pool.obtain(class, len)?,
        };
        Ok(self.block(extent, len))
    }

    /// Like [`allocate`](Self::allocate), but it waits as a future, for as long as busy memory may make room.
    #[doc(hidden)]
    pub async fn allocate_async(&self, len: usize) -> Result<Block, DeviceError> {
        self.retry(len, self.try_allocate(len)).await
    }

    /// Tries again after a refusal, each time that busy memory has become idle.
    async fn retry(
        &self,
        len: usize,
        mut result: Result<Block, DeviceError>,
    ) -> Result<Block, DeviceError> {
        let pool = &self.0;
        while let Err(DeviceError::OutOfMemory(request)) = &result {
            let class = pool.class(len)?;
            let wanted = request.refusal.is_none().then_some(class);
            if !pool.can_fit(class) || !poll_fn(|cx| pool.poll_relief(cx, wanted)).await {
                return pool.driver.check().and(result);
            }
            result = self.try_allocate(len);
        }
        result
    }

    /// Like [`try_allocate`](Self::try_allocate), but a full pool gives dropped memory that is still busy. The
    /// caller must follow the block's [uses](Block::uses) before it touches it.
    #[doc(hidden)]
    pub fn allocate_busy(&self, len: usize) -> Result<Block, DeviceError> {
        let result = self.try_allocate(len);
        if !matches!(result, Err(DeviceError::OutOfMemory(_))) {
            return result;
        }
        let mut state = self.0.state.lock();
        let Some((extent, uses)) = state.cache.take_busy(len) else {
            drop(state);
            // Another thread may have found the busy memory idle meanwhile.
            return self.try_allocate(len);
        };
        state.lend(extent.len);
        drop(state);
        let block = self.block(extent, len);
        uses.iter().for_each(|event| block.note_use(event));
        Ok(block)
    }

    /// How many blocks have come back. In a forked child that is none.
    #[doc(hidden)]
    pub fn returns(&self) -> u64 {
        if self.0.driver.process.has_forked() { 0 } else { self.0.state.lock().returns }
    }

    /// Ready once more than `seen` blocks have come back.
    #[doc(hidden)]
    pub fn poll_return(&self, seen: u64, cx: &mut Context<'_>) -> Poll<()> {
        let mut state = self.0.state.lock();
        if state.returns != seen {
            return Poll::Ready(());
        }
        state.wakers.register(cx.waker());
        Poll::Pending
    }

    #[inline]
    fn block(&self, extent: Extent, len: usize) -> Block {
        let lender = Lender::Pool { pool: Arc::clone(&self.0), reserved: extent.len };
        match self.0.kind {
            MemoryKind::PinnedHost => Block::pinned(extent.start, len, lender),
            _ => Block::new(extent.start, len, lender),
        }
    }

    /// Frees every idle block, and returns the bytes freed. On CUDA this may wait for the device.
    pub fn trim(&self) -> usize {
        if self.0.driver.process.has_forked() {
            return 0;
        }
        self.0.reclaim();
        std::iter::from_fn(|| self.0.free_one(0)).sum()
    }

    /// Its bounds.
    #[doc(hidden)]
    pub fn limits(&self) -> &MemoryLimits {
        &self.0.limits
    }

    /// What the pool holds and has done. In a forked child that is nothing.
    pub fn stats(&self) -> MemoryStats {
        if self.0.driver.process.has_forked() {
            return MemoryStats::default();
        }
        let State { cache, stats, .. } = &*self.0.state.lock();
        MemoryStats {
            limit: self.0.limits.bytes,
            busy: cache.busy_bytes,
            idle: cache.idle_bytes,
            ..*stats
        }
    }
}

impl Pool {
    /// The size of the block that serves a request.
    #[inline]
    fn class(&self, len: usize) -> Result<usize, DeviceError> {
        self.driver.check()?;
        let class = size_class(len).filter(|_| len <= self.limits.bytes);
        Ok(class.ok_or_else(|| self.out_of_memory(len, None))?.min(self.limits.bytes).max(1))
    }

    /// Whether there would be room if the cache were empty.
    fn can_fit(&self, class: usize) -> bool {
        class <= self.limits.bytes.saturating_sub(self.state.lock().stats.in_use)
    }

    fn reuse(&self, class: usize) -> Option<Extent> {
        let mut state = self.state.lock();
        let extent = state.cache.take(class)?;
        state.lend(class);
        Some(extent)
    }

    fn obtain(&self, class: usize, requested: usize) -> Result<Extent, DeviceError> {
        let reclaimed = || {
            self.reclaim();
            self.reuse(class)
        };
        let looks_at_busy = self.state.lock().cache.note_miss();
        if let Some(extent) = looks_at_busy.then(reclaimed).flatten() {
            return Ok(extent);
        }
        loop {
            let refusal = match self.grow(class) {
                Ok(extent) => return Ok(extent),
                Err(Some(fault)) if fault.kind() != FaultKind::OutOfMemory => {
                    return Err(fault.into());
                }
                Err(refusal) => refusal,
            };
            // Emptying the cache for a request that cannot fit would only slow the next ones.
            let free_one = || self.can_fit(class) && self.free_one(0).is_some();
            if !free_one() {
                if let Some(extent) = reclaimed() {
                    return Ok(extent);
                }
                if !free_one() {
                    self.driver.check()?;
                    return Err(self.out_of_memory(requested, refusal));
                }
            }
        }
    }

    /// Asks the backend for memory. The error is `None` if the limit forbids asking.
    fn grow(&self, len: usize) -> Result<Extent, Option<Fault>> {
        {
            let stats = &mut self.state.lock().stats;
            if len > self.limits.bytes.saturating_sub(stats.reserved) {
                return Err(None);
            }
            stats.reserved += len;
        }
        let start = source::acquire(&self.driver, self.kind, len)
            .inspect_err(|_| self.update(|state| state.stats.reserved -= len))?;
        let mut state = self.state.lock();
        state.lend(len);
        state.stats.backend_allocations += 1;
        state.stats.peak_reserved = state.stats.peak_reserved.max(state.stats.reserved);
        Ok(Extent { start, len })
    }

    /// Changes the state in a way that may make room, and tells those who wait for it.
    fn update<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        let result = change(&mut state);
        let wakers = state.wakers.take();
        drop(state);
        wakers.wake();
        result
    }

    /// Asks the device which busy blocks have become idle.
    fn reclaim(&self) {
        let mut all = Frontier::default();
        self.state.lock().cache.busy_uses().for_each(|uses| all.merge(uses));
        all.refresh();
        self.state.lock().cache.promote();
    }

    /// Ready with `true` when another try may find room for `wanted` bytes, and with `false` when none will.
    fn poll_relief(&self, cx: &mut Context<'_>, wanted: Option<usize>) -> Poll<bool> {
        let mut state = self.state.lock();
        state.cache.promote();
        let room = self.limits.bytes.saturating_sub(state.stats.reserved);
        if state.cache.idle_bytes > 0 || wanted.is_some_and(|len| len <= room) {
            return Poll::Ready(true);
        }
        if state.freeing == 0 && state.cache.awaited_uses().next().is_none() {
            return Poll::Ready(false);
        }
        state.wakers.register(cx.waker());
        // Each stream's oldest use is the next chance for a block to become idle.
        let mut oldest: Vec<Event> = Vec::new();
        for event in
            state.cache.awaited_uses().flat_map(Frontier::iter).filter(|event| !event.is_reached())
        {
            match oldest.iter_mut().find(|known| known.stream_id() == event.stream_id()) {
                Some(known) if event.seq < known.seq => known.clone_from(event),
                Some(_) => {}
                None => oldest.push(event.clone()),
            }
        }
        // A use may have ended, or its device been lost, since we looked.
        let missed = state.cache.busy_uses().any(Frontier::is_reached)
            || (oldest.is_empty() && state.freeing == 0);
        drop(state);
        if missed || oldest.iter().any(|event| event.poll_outcome(cx).is_ready()) {
            return Poll::Ready(true);
        }
        Poll::Pending
    }

    /// Frees the oldest idle block if the cache holds more than `keep` bytes, and returns its size.
    fn free_one(&self, keep: usize) -> Option<usize> {
        let mut state = self.state.lock();
        let extent = (state.cache.bytes() > keep).then(|| state.cache.evict())??;
        state.freeing += extent.len;
        drop(state);
        // SAFETY: the block was idle, and has left the cache.
        unsafe { source::release(&self.driver, self.kind, extent) };
        self.update(|state| {
            state.freeing -= extent.len;
            state.stats.reserved -= extent.len;
        });
        Some(extent.len)
    }

    /// Brings the cache down to its limit, waiting for busy blocks if it must.
    async fn shrink(self: Arc<Self>) {
        let keep = self.limits.cached_bytes;
        loop {
            self.reclaim();
            while self.free_one(keep).is_some() {}
            {
                let mut state = self.state.lock();
                let cache = &state.cache;
                state.shrinking = cache.bytes() > keep
                    && (cache.idle_bytes > 0 || cache.awaited_uses().next().is_some());
                if !state.shrinking {
                    return;
                }
            }
            poll_fn(|cx| self.poll_relief(cx, None)).await;
        }
    }

    /// Takes back a block that has been dropped.
    pub fn take_back(self: &Arc<Self>, extent: Extent, uses: Frontier) {
        if self.driver.process.has_forked() {
            return;
        }
        let start_shrinking = self.update(|state| {
            state.stats.in_use -= extent.len;
            state.returns += 1;
            state.cache.insert(extent, uses);
            state.cache.bytes() > self.limits.cached_bytes
                && !std::mem::replace(&mut state.shrinking, true)
        });
        if start_shrinking {
            self.driver.cleanup.spawn(Arc::clone(self).shrink());
        }
    }

    fn out_of_memory(&self, requested: usize, refusal: Option<Fault>) -> DeviceError {
        let state = self.state.lock();
        DeviceError::OutOfMemory(Box::new(OutOfMemory {
            device: self.driver.info.to_string(),
            kind: self.kind,
            requested,
            in_use: state.stats.in_use + state.cache.busy_bytes,
            limit: self.limits.bytes,
            setting: self.limits.setting,
            refusal,
        }))
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        let mut cache = std::mem::take(&mut self.state.get_mut().cache);
        if cache.bytes() == 0 {
            return;
        }
        let (driver, kind) = (Arc::clone(&self.driver), self.kind);
        self.driver.cleanup.spawn(async move {
            let mut all = Frontier::default();
            cache.busy_uses().for_each(|uses| all.merge(uses));
            for event in all.iter() {
                _ = poll_fn(|cx| event.poll_outcome(cx)).await;
            }
            cache.promote();
            while let Some(extent) = cache.evict() {
                // SAFETY: the block was idle, and has left the cache.
                unsafe { source::release(&driver, kind, extent) };
            }
            if cache.busy_bytes > 0 {
                driver.leak_for(cache);
            }
        });
    }
}
