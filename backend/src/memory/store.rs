//! A pool's memory: lending it, taking it back, and getting more. Nothing here sleeps, or frees a segment.
//!
//! A request takes an idle range, or else a new segment within the limit. What it may do after that is in
//! [`relief`](super::relief). No backend call is made under the lock.

use std::collections::VecDeque;
use std::sync::Arc;

use super::arena::Extent;
use super::budget;
use super::cache::Cache;
use super::siblings::Siblings;
use super::sizing::Request;
use super::source;
use crate::driver::Driver;
use crate::runtime::{Mutex, MutexGuard, Wakers};
use crate::{
    Address, DeviceError, Fault, FaultKind, Frontier, MemoryKind, MemoryLimits, MemoryStats,
    OutOfMemory,
};

/// A slab goes into holes once they add up to this many times its size, unless it would be in more pieces than this.
const HOLES_PER_SLAB: usize = 4;
const MOST_PIECES: usize = 16;

#[derive(Debug)]
pub(super) struct Store {
    pub driver: Arc<Driver>,
    pub kind: MemoryKind,
    pub limits: MemoryLimits,
    pub siblings: Arc<Siblings>,
    pub state: Mutex<State>,
}

#[derive(Debug, Default)]
pub(super) struct State {
    pub cache: Cache,
    /// Its `reserved` includes the segments that are being allocated or freed.
    pub stats: MemoryStats,
    /// The most bytes to keep in segments that hold no live block.
    pub keep: usize,
    /// Its pool has gone.
    is_closed: bool,
    /// How many segments are being allocated.
    pub growing: usize,
    /// Segments that have left the cache, for the clean-up thread to free.
    pub condemned: VecDeque<Extent>,
    /// All bytes that have ever been condemned, and those of them that have been freed.
    pub condemned_bytes: u64,
    pub freed_bytes: u64,
    /// A clean-up task is bringing the cache down to `keep`.
    pub shrinking: bool,
    pub returns: u64,
    /// How often memory has come back, become idle, been added or been freed.
    pub changes: u64,
    pub wakers: Wakers,
}

impl State {
    #[inline]
    fn lend(&mut self, extent: Extent) -> Extent {
        self.cache.arena.note_lent(extent);
        let stats = &mut self.stats;
        stats.allocations += 1;
        stats.in_use += extent.len;
        stats.peak_in_use = stats.peak_in_use.max(stats.in_use);
        extent
    }

    fn take(&mut self, request: Request, largest: usize) -> Option<Extent> {
        self.cache.take(request, largest).map(|extent| self.lend(extent))
    }

    /// Like [`take`](Self::take), after merging all that is idle.
    fn merge_and_take(&mut self, request: Request, largest: usize) -> Option<Extent> {
        self.take(request, largest).or_else(|| {
            self.cache.merge();
            self.take(request, largest)
        })
    }

    pub fn promote(&mut self) {
        self.changes += u64::from(self.cache.promote());
    }

    /// Bytes on their way back to the backend.
    pub fn freeing(&self) -> usize {
        (self.condemned_bytes - self.freed_bytes) as usize
    }

    /// What the limit leaves for new segments.
    pub fn room(&self) -> usize {
        self.stats.limit - self.stats.reserved
    }

    /// The same, once every segment without a live block has been freed.
    pub fn eventual_room(&self) -> usize {
        self.room() + self.freeing() + self.cache.arena.unlent_bytes()
    }

    /// Says whether the caller must start the task that shrinks the cache.
    #[inline]
    fn starts_shrinking(&mut self) -> bool {
        self.cache.arena.unlent_bytes() > self.keep && !std::mem::replace(&mut self.shrinking, true)
    }
}

impl Store {
    pub fn new(driver: &Arc<Driver>, kind: MemoryKind, limits: MemoryLimits) -> Arc<Self> {
        let stats = MemoryStats { limit: limits.bytes, ..MemoryStats::default() };
        let state = Mutex::new(State { stats, keep: limits.cached_bytes, ..State::default() });
        let siblings = Siblings::of(driver, kind);
        let store = Arc::new(Self { driver: Arc::clone(driver), kind, limits, siblings, state });
        store.siblings.join(&store);
        store
    }

    /// Refuses a request that no amount of waiting would help.
    #[inline]
    pub fn admit(&self, len: usize) -> Result<Request, DeviceError> {
        self.driver.check()?;
        let request = Request::new(len, self.driver.info.alignment);
        request.filter(|_| len <= self.limits.bytes).ok_or_else(|| self.out_of_memory(len, None))
    }

    /// Idle memory, if some suits the request.
    #[inline]
    pub fn reuse(&self, request: Request) -> Option<Extent> {
        let mut state = self.state.lock();
        match state.cache.take_listed(request) {
            Some(extent) => Some(state.lend(extent)),
            None => self.reuse_unlisted(state, request),
        }
    }

    #[inline(never)]
    fn reuse_unlisted<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        request: Request,
    ) -> Option<Extent> {
        let largest = request.largest_segment(self.limits.spare_bytes);
        if !state.cache.has_batch() {
            if state.cache.has_stopped_range() {
                state.promote();
            }
            if let Some(extent) = state.take(request, largest) {
                return Some(extent);
            }
            if !state.cache.note_miss() {
                return state.merge_and_take(request, largest);
            }
        }
        self.reclaim(state).merge_and_take(request, largest)
    }

    /// A new segment's first block, or what has become idle by the time that one has been refused.
    #[cold]
    pub fn grow(&self, request: Request) -> Result<Extent, DeviceError> {
        let refusal = match self.add_segment(request) {
            Ok(extent) => return Ok(extent),
            Err(Some(fault)) if fault.kind() != FaultKind::OutOfMemory => return Err(fault.into()),
            Err(refusal) => refusal,
        };
        let largest = request.largest_segment(self.limits.spare_bytes);
        let found = self.reclaim(self.state.lock()).merge_and_take(request, largest);
        found.ok_or_else(|| self.out_of_memory(request.len, refusal))
    }

    /// Asks the backend for a segment, and for the block alone if that is refused. The error is `None` if the limit
    /// forbids asking.
    fn add_segment(&self, request: Request) -> Result<Extent, Option<Fault>> {
        let mut state = self.state.lock();
        if state.room() < request.len {
            return Err(None);
        }
        // Threads that miss together must not each take a large segment.
        let held = if state.growing == 0 { state.cache.arena.bytes() } else { 0 };
        let planned = request.new_segment(self.limits.spare_bytes, held, state.room());
        state.stats.reserved += planned;
        state.growing += 1;
        drop(state);

        let acquire = |len| self.acquire(len).map(|start| (start, len));
        let acquired = acquire(planned).or_else(|fault| match fault.kind() {
            FaultKind::OutOfMemory if planned > request.rounded => acquire(request.rounded),
            _ => Err(fault),
        });
        let added = self.update(|state| {
            state.growing -= 1;
            state.stats.reserved -= planned;
            let (start, len) = acquired?;
            state.stats.reserved += len;
            state.stats.peak_reserved = state.stats.peak_reserved.max(state.stats.reserved);
            state.stats.backend_allocations += 1;
            state.changes += 1;
            let segment = state.cache.arena.add(start, len);
            let extent = state.cache.cut(segment, request);
            Ok(state.lend(extent))
        });
        added.inspect(|_| self.share_cache())
    }

    fn acquire(&self, len: usize) -> Result<Address, Fault> {
        let budget = &self.siblings.budget;
        budget.take(self.kind, &self.limits, len)?;
        source::acquire(&self.driver, self.kind, len)
            .inspect_err(|_| budget.give_back(self.kind, &self.limits, len))
    }

    /// Divides the shared limit on caches anew. A cache is no larger than its pool, so this holds until one grows.
    fn share_cache(&self) {
        if !self.limits.shares_cache {
            return;
        }
        if !self.siblings.budget.may_overfill_cache() {
            return self.state.lock().keep = self.limits.cached_bytes;
        }
        let mut stores = self.siblings.stores();
        stores.retain(|store| store.limits.shares_cache);
        let sizes = stores.iter().map(|store| store.state.lock().stats.reserved).collect();
        let share = budget::fair_share(sizes, budget::default_cache());
        for store in stores {
            store.update_cache(|state| {
                if !state.is_closed {
                    state.keep = share.min(store.limits.cached_bytes);
                }
            });
        }
    }

    /// Any idle memory, even a little of a large empty segment.
    pub fn take_any(&self, request: Request) -> Option<Extent> {
        self.reclaim(self.state.lock()).merge_and_take(request, usize::MAX)
    }

    /// Any memory that is not lent, and the work that may still touch it.
    pub fn take_busy(&self, request: Request) -> Option<(Extent, Frontier)> {
        let mut state = self.reclaim(self.state.lock());
        if let Some(extent) = state.merge_and_take(request, usize::MAX) {
            return Some((extent, Frontier::default()));
        }
        let (extent, uses) = state.cache.take_busy(request)?;
        Some((state.lend(extent), uses))
    }

    /// How much of a request that can be met in pieces to ask for first.
    pub fn first_piece(&self, request: Request) -> usize {
        let largest = request.largest_segment(self.limits.spare_bytes);
        let mut state = self.state.lock();
        if state.cache.arena.find(request.len, largest).is_some() {
            return request.len;
        }
        if state.cache.note_miss() {
            state = self.reclaim(state);
        }
        state.cache.merge();
        let (arena, len) = (&state.cache.arena, request.len);
        let hole = arena.holes().next_back().map_or(0, |hole| hole.len);
        if state.eventual_room() < len {
            return hole.max(state.eventual_room()).min(len);
        }
        let fills_holes = arena.find(len, largest).is_none()
            && arena.hole_bytes() / HOLES_PER_SLAB >= len
            && hole >= len / MOST_PIECES;
        if fills_holes { hole } else { len }
    }

    /// Asks the device, with the lock let go, which busy ranges have become idle.
    pub fn reclaim<'a>(&'a self, state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
        if state.cache.busy_bytes() == 0 {
            return state;
        }
        let uses = state.cache.newest_uses();
        drop(state);
        uses.refresh();
        drop(uses);
        let mut state = self.state.lock();
        state.promote();
        state
    }

    /// Changes the state in a way that may make room, and tells those who wait for it.
    #[inline]
    pub fn update<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        let result = change(&mut state);
        let wakers = state.wakers.take();
        drop(state);
        wakers.wake();
        result
    }

    /// Takes back a block that has been dropped.
    #[inline]
    pub fn take_back(self: &Arc<Self>, extent: Extent, uses: Frontier) {
        self.update_cache(|state| {
            state.stats.in_use -= extent.len;
            state.returns += 1;
            state.cache.arena.note_returned(extent);
            state.cache.insert(extent, uses);
        });
    }

    /// Frees each segment from now on, as soon as its work has stopped.
    pub fn close(self: &Arc<Self>) {
        self.update_cache(|state| (state.keep, state.is_closed) = (0, true));
    }

    /// Makes a change that may leave the cache above its limit.
    #[inline]
    fn update_cache(self: &Arc<Self>, change: impl FnOnce(&mut State)) {
        if self.driver.process.has_forked() {
            return;
        }
        let starts_shrinking = self.update(|state| {
            change(state);
            state.changes += 1;
            state.starts_shrinking()
        });
        if starts_shrinking {
            self.start_shrinking();
        }
    }

    pub fn stats(&self) -> MemoryStats {
        let State { cache, stats, .. } = &*self.state.lock();
        let busy = cache.busy_bytes();
        MemoryStats { busy, idle: cache.arena.bytes() - stats.in_use - busy, ..*stats }
    }

    #[cold]
    fn out_of_memory(&self, requested: usize, refusal: Option<Fault>) -> DeviceError {
        let state = self.state.lock();
        DeviceError::OutOfMemory(Box::new(OutOfMemory {
            device: self.driver.info.to_string(),
            kind: self.kind,
            requested,
            in_use: state.stats.in_use + state.cache.busy_bytes(),
            scattered: state.cache.arena.hole_bytes(),
            limit: self.limits.bytes,
            setting: self.limits.setting,
            refusal,
        }))
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        // Closing has freed all but the segments that a lost device may still touch.
        let cache = &mut self.state.get_mut().cache;
        if cache.arena.bytes() > 0 {
            self.driver.leak_for(std::mem::take(cache));
        }
    }
}
