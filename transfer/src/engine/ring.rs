//! A bounded set of pinned chunks that copies pass through.
//!
//! A chunk is cut into slots from front to back. It is reused from the front once nobody holds one of its slots
//! and the host has seen all its copies stop, since the CPU does not obey stream order. Chunks are reused in any
//! order, so a slow copy keeps only its own. Slots that may be held for long, behind a producer or for a download
//! that nobody asks about, are *stalled*. They are kept apart, in at most half of the chunks.
//! The lock is never held across a backend call.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use bufferry_backend::runtime::{Mutex, WaitQueue, Wakers, WorkQueue, contain_panic};
use bufferry_backend::{
    Address, Block, Device, DeviceError, Event, Fault, Frontier, MemoryKind, MemoryPool,
};

use super::unclaimed::Unclaimed;
use crate::StagingStats;

/// Slots start on a boundary that suits both vector stores and copy engines.
pub(super) const SLOT_ALIGNMENT: usize = 256;

#[derive(Debug)]
pub(crate) struct Ring {
    device: Device,
    pinned: MemoryPool,
    /// Serves when the driver refuses to pin: slower, but still right.
    unpinned: MemoryPool,
    chunk_bytes: usize,
    max_chunks: usize,
    state: Mutex<State>,
    waiting: WaitQueue,
    /// The downloads that hold a slot until they are asked about.
    pub(super) unclaimed: Unclaimed,
}

#[derive(Debug, Default)]
struct State {
    chunks: Vec<Chunk>,
    /// For each chunk that is being allocated, whether it is for stalled copies.
    growing: Vec<bool>,
    unpinned_chunks: u64,
    wakers: Wakers,
}

#[derive(Debug)]
struct Chunk {
    block: Block,
    used: usize,
    holders: usize,
    copies: Frontier,
    stalled: bool,
}

impl Chunk {
    #[inline]
    fn is_free(&self) -> bool {
        self.holders == 0 && self.copies.is_reached()
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        self.copies.iter().for_each(|copy| self.block.note_use(copy));
    }
}

impl Ring {
    pub fn new(
        device: &Device,
        chunk_bytes: usize,
        max_chunks: usize,
        queue: &WorkQueue,
    ) -> Arc<Self> {
        let pool = |kind| MemoryPool::for_staging(device, kind);
        let (pinned, unpinned) = (pool(MemoryKind::PinnedHost), pool(MemoryKind::UnpinnedHost));
        Arc::new(Self {
            device: device.clone(),
            pinned,
            unpinned,
            chunk_bytes,
            max_chunks,
            state: Mutex::default(),
            waiting: WaitQueue::default(),
            unclaimed: Unclaimed::new(queue),
        })
    }

    pub fn chunk_bytes(&self) -> usize {
        self.chunk_bytes
    }

    /// Whether all of its chunks are pinned. CUDA may make the caller wait for the stream to copy through any other.
    pub fn is_pinned(&self) -> bool {
        self.state.lock().chunks.iter().all(|chunk| chunk.block.kind() == MemoryKind::PinnedHost)
    }

    /// The chunks that stalled copies, or one transfer, may hold.
    pub fn half(&self) -> usize {
        self.max_chunks / 2
    }

    /// The same in bytes.
    pub fn half_bytes(&self) -> usize {
        self.half() * self.chunk_bytes
    }

    /// How much of the ring a slot keeps from others: two that are over half a chunk cannot share one.
    pub fn room_for(&self, len: usize) -> usize {
        let in_a_chunk = self.chunk_bytes.checked_div(len.next_multiple_of(SLOT_ALIGNMENT));
        in_a_chunk.map_or(0, |slots| self.chunk_bytes / slots)
    }

    pub fn all_but_a_chunk(&self) -> usize {
        (self.max_chunks - 1) * self.chunk_bytes
    }

    /// A slot of at most a chunk's size, if one can be had without waiting.
    #[inline(always)]
    pub fn try_take(
        self: &Arc<Self>,
        len: usize,
        stalled: bool,
    ) -> Result<Option<Slot>, DeviceError> {
        if let Some(slot) = self.cut(&mut self.state.lock(), len, stalled) {
            return Ok(Some(slot));
        }
        self.make_room(len, stalled)
    }

    #[inline(never)]
    fn make_room(self: &Arc<Self>, len: usize, stalled: bool) -> Result<Option<Slot>, DeviceError> {
        self.copies().refresh();
        let mut state = self.state.lock();
        if let Some(slot) = self.cut(&mut state, len, stalled) {
            return Ok(Some(slot));
        }
        if state.chunks.len() + state.growing.len() >= self.max_chunks
            || (stalled && !self.may_stall(&state))
        {
            drop(state);
            let may_have_room = self.unclaimed.claim_all();
            return Ok(may_have_room
                .then(|| self.cut(&mut self.state.lock(), len, stalled))
                .flatten());
        }
        state.growing.push(stalled);
        drop(state);
        self.grow(len, stalled).map(Some)
    }

    /// A slot for a copy that waits for no producer. The caller must hold no other slot.
    pub async fn take(self: &Arc<Self>, len: usize) -> Result<Slot, DeviceError> {
        let mut turn = None;
        loop {
            self.device.check()?;
            if let Some(slot) = self.try_take(len, false)? {
                return Ok(slot);
            }
            match turn {
                None => turn = Some(self.waiting.wait().await),
                Some(_) => poll_fn(|cx| self.poll_free(cx)).await,
            }
        }
    }

    /// Resolves once nobody holds a slot, and the copies through all slots have stopped.
    pub async fn idle(&self) -> Result<(), Fault> {
        self.unclaimed.claim_all();
        poll_fn(|cx| {
            let mut state = self.state.lock();
            if state.growing.is_empty() && state.chunks.iter().all(|chunk| chunk.holders == 0) {
                return Poll::Ready(());
            }
            state.wakers.register(cx.waker());
            Poll::Pending
        })
        .await;
        let copies = self.copies();
        poll_fn(|cx| copies.poll_reached(cx)).await
    }

    /// Frees the chunks that nothing uses, and returns their bytes.
    pub fn trim(&self) -> usize {
        self.unclaimed.settle();
        self.copies().refresh();
        let free: Vec<_> =
            self.update(|state| state.chunks.extract_if(.., |chunk| chunk.is_free()).collect());
        drop(free);
        self.pinned.trim() + self.unpinned.trim()
    }

    pub fn stats(&self) -> StagingStats {
        if self.device.check_process().is_err() {
            return StagingStats::default();
        }
        let pinned = self.pinned.stats();
        StagingStats {
            limit: self.chunk_bytes * self.max_chunks,
            reserved: pinned.reserved + self.unpinned.stats().reserved,
            peak_pinned: pinned.peak_reserved,
            unpinned_chunks: self.state.lock().unpinned_chunks,
        }
    }

    /// Follows every copy through the ring.
    fn copies(&self) -> Frontier {
        let mut all = Frontier::default();
        self.state.lock().chunks.iter().for_each(|chunk| all.merge(&chunk.copies));
        all
    }

    fn may_stall(&self, state: &State) -> bool {
        let held = state.chunks.iter().filter(|chunk| chunk.stalled && !chunk.is_free()).count();
        held + state.growing.iter().filter(|stalled| **stalled).count() < self.half()
    }

    #[inline(always)]
    fn cut(self: &Arc<Self>, state: &mut State, len: usize, stalled: bool) -> Option<Slot> {
        let may_start = !stalled || self.may_stall(state);
        let chunk = state.chunks.iter_mut().find_map(|chunk| {
            if !chunk.is_free() {
                return (chunk.stalled == stalled && chunk.used + len <= self.chunk_bytes)
                    .then_some(chunk);
            }
            (chunk.used, chunk.stalled) = (0, stalled);
            may_start.then_some(chunk)
        })?;
        Some(self.cut_from(chunk, len))
    }

    #[inline(always)]
    fn cut_from(self: &Arc<Self>, chunk: &mut Chunk, len: usize) -> Slot {
        let slot = Slot {
            ring: Arc::clone(self),
            chunk: Some(chunk.block.address()),
            address: chunk.block.address().offset(chunk.used),
            len,
            copy: None,
        };
        chunk.used = (chunk.used + len).next_multiple_of(SLOT_ALIGNMENT);
        chunk.holders += 1;
        slot
    }

    fn grow(self: &Arc<Self>, len: usize, stalled: bool) -> Result<Slot, DeviceError> {
        let block = self.pinned.allocate(self.chunk_bytes).or_else(|refusal| {
            contain_panic(|| tracing::warn!(%refusal, "staging through ordinary memory"));
            self.unpinned.allocate(self.chunk_bytes)
        });
        self.update(|state| {
            if let Some(ours) = state.growing.iter().position(|other| *other == stalled) {
                state.growing.swap_remove(ours);
            }
            let mut chunk =
                Chunk { block: block?, used: 0, holders: 0, copies: Frontier::default(), stalled };
            state.unpinned_chunks += u64::from(chunk.block.kind() != MemoryKind::PinnedHost);
            let slot = self.cut_from(&mut chunk, len);
            state.chunks.push(chunk);
            Ok(slot)
        })
    }

    /// Ready when another try may find a whole chunk.
    fn poll_free(&self, cx: &mut Context<'_>) -> Poll<()> {
        let mut state = self.state.lock();
        if state.chunks.len() + state.growing.len() < self.max_chunks {
            return Poll::Ready(());
        }
        state.wakers.register(cx.waker());
        let unheld = state.chunks.iter().filter(|chunk| chunk.holders == 0);
        let copies: Vec<_> = unheld.map(|chunk| chunk.copies.clone()).collect();
        drop(state);
        if copies.iter().any(|copies| copies.poll_reached(cx).is_ready()) {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }

    #[inline]
    fn update<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        let result = change(&mut state);
        let wakers = state.wakers.take();
        drop(state);
        wakers.wake();
        result
    }
}

/// Part of a chunk, which is its holder's alone.
#[derive(Debug)]
pub(crate) struct Slot {
    ring: Arc<Ring>,
    /// The start of its chunk, until it has been given back.
    chunk: Option<Address>,
    address: Address,
    len: usize,
    copy: Option<Event>,
}

impl Slot {
    pub fn holds(&self, len: usize) -> bool {
        len <= self.len
    }

    #[inline]
    pub fn address(&self) -> Address {
        self.address
    }

    /// Its memory.
    ///
    /// # Safety
    /// No copy that uses the slot runs while the slice is used.
    #[cfg(feature = "checkpoint")]
    pub unsafe fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: a pool's host memory is initialised, and this part of it is the holder's alone.
        unsafe { std::slice::from_raw_parts_mut(self.address.as_ptr(), self.len) }
    }

    /// Keeps the slot from being refilled until `copy` has been reached.
    #[inline]
    pub fn note_use(&mut self, copy: &Event) {
        self.copy = Some(copy.clone());
    }

    /// [`note_use`](Self::note_use) and a drop in one, which saves a clone of the event.
    #[inline]
    pub fn give_back_after(mut self, copy: Option<&Event>) {
        self.give_back(copy);
    }

    #[inline]
    fn give_back(&mut self, copy: Option<&Event>) {
        let Some(address) = self.chunk.take().filter(|_| self.ring.device.check_process().is_ok())
        else {
            return;
        };
        self.ring.update(|state| {
            if let Some(chunk) =
                state.chunks.iter_mut().find(|chunk| chunk.block.address() == address)
            {
                chunk.holders -= 1;
                self.copy.iter().chain(copy).for_each(|copy| chunk.copies.insert(copy));
            }
        });
    }
}

impl Drop for Slot {
    #[inline]
    fn drop(&mut self) {
        self.give_back(None);
    }
}
