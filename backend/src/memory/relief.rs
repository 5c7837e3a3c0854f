//! Makes room: by freeing empty segments, this pool's or a sibling's, and by waiting for busy ranges.
//!
//! A driver's free may wait for the whole device, so only the clean-up thread makes one. Others condemn a segment,
//! and may wait to hear that it has gone. It counts against the limit until then.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use super::arena::Extent;
use super::sizing::Request;
use super::source;
use super::store::{State, Store};
use crate::runtime::block_on_until;
use crate::{DeviceError, Event, Frontier};

/// What a request that has been refused waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Awaits {
    /// Only the driver's frees and allocations that are under way.
    Driver,
    /// Also the work on dropped memory.
    Work,
}

impl State {
    /// Sets aside empty segments that add up to `bytes`, or all of them, and returns their size.
    fn condemn(&mut self, bytes: usize) -> usize {
        if bytes == 0 {
            return 0;
        }
        self.cache.merge();
        let segments = self.cache.arena.evict(bytes);
        let size: usize = segments.iter().map(|segment| segment.len).sum();
        self.condemned.extend(segments);
        self.condemned_bytes += size as u64;
        size
    }
}

impl Store {
    /// Tries for memory until it gets some, or nothing that it `awaits` can make room.
    pub async fn wait_for(
        self: &Arc<Self>,
        request: Request,
        awaits: Awaits,
    ) -> Result<Extent, DeviceError> {
        loop {
            let (seen, frees) = (self.state.lock().changes, self.siblings.frees());
            let result = self.reuse(request).map_or_else(|| self.grow(request), Ok);
            let Err(DeviceError::OutOfMemory(refused)) = &result else { return result };
            let is_relieved = match refused.refusal {
                None => {
                    let relief = |cx: &mut Context<'_>| {
                        self.poll_change(cx, seen, awaits, Some(request.len))
                    };
                    self.make_room(request.len) && poll_fn(relief).await
                }
                Some(_) => self.ask_siblings(request.len, seen, frees, awaits).await,
            };
            self.driver.check()?;
            if !is_relieved {
                return self.take_any(request).map_or(result, Ok);
            }
        }
    }

    /// Frees what keeps `len` bytes from fitting the limit, and says whether they may come to fit.
    fn make_room(self: &Arc<Self>, len: usize) -> bool {
        let mut state = self.state.lock();
        state.cache.merge();
        let missing = len.saturating_sub(state.room() + state.freeing());
        // Emptying the cache for a request that would still not fit would only slow the next ones.
        let is_enough = missing <= state.cache.arena.empty_bytes();
        let condemned = if is_enough { state.condemn(missing) } else { 0 };
        let may_fit =
            state.eventual_room() >= len || state.growing > 0 || state.cache.will_have(len);
        drop(state);
        self.start_freeing(condemned);
        may_fit
    }

    /// After the backend has refused `len` bytes, has every pool on the same memory free some. It gives `true` when
    /// another try may succeed. This pool had `seen` changes before the refusal, and all of them `frees`.
    async fn ask_siblings(
        self: &Arc<Self>,
        len: usize,
        seen: u64,
        frees: u64,
        awaits: Awaits,
    ) -> bool {
        let helps = |store: Arc<Self>| {
            let (mut state, is_ours) =
                (store.reclaim(store.state.lock()), Arc::ptr_eq(&store, self));
            let condemned = state.condemn(len);
            let will_free = state.freeing() > 0
                || (awaits == Awaits::Work && state.cache.arena.unlent_bytes() > 0);
            let helps = will_free || (is_ours && state.cache.will_have(len));
            let seen = if is_ours { seen } else { state.changes };
            drop(state);
            store.start_freeing(condemned);
            helps.then_some((store, seen))
        };
        let helpers: Vec<_> = self.siblings.stores().into_iter().filter_map(helps).collect();
        poll_fn(|cx| {
            let mut verdict = Poll::Ready(false);
            for (store, seen) in &helpers {
                match store.poll_change(cx, *seen, awaits, None) {
                    Poll::Ready(true) => return Poll::Ready(true),
                    Poll::Ready(false) => {}
                    Poll::Pending => verdict = Poll::Pending,
                }
            }
            if self.siblings.frees() == frees { verdict } else { Poll::Ready(true) }
        })
        .await
    }

    /// Ready with `true` after more than `seen` changes or once the limit leaves the room that is `wanted`, and with
    /// `false` if nothing that it `awaits` is under way.
    fn poll_change(
        &self,
        cx: &mut Context<'_>,
        seen: u64,
        awaits: Awaits,
        wanted: Option<usize>,
    ) -> Poll<bool> {
        let mut state = self.state.lock();
        state.promote();
        if state.changes != seen || wanted.is_some_and(|len| len <= state.room()) {
            return Poll::Ready(true);
        }
        let awaited = || state.cache.awaited_uses().filter(|_| awaits == Awaits::Work);
        let oldest = oldest_on_each_stream(awaited());
        // A use may have ended since we looked.
        if awaited().any(Frontier::is_reached) {
            return Poll::Ready(true);
        }
        if oldest.is_empty() && state.freeing() == 0 && (wanted.is_none() || state.growing == 0) {
            return Poll::Ready(false);
        }
        state.wakers.register(cx.waker());
        drop(state);
        match oldest.iter().any(|event| event.poll_outcome(cx).is_ready()) {
            true => Poll::Ready(true),
            false => Poll::Pending,
        }
    }

    /// Frees every empty segment. It returns their size once they and all earlier ones have gone, and `None` at the
    /// deadline.
    pub fn trim(self: &Arc<Self>, deadline: Option<Instant>) -> Option<usize> {
        let mut state = self.reclaim(self.state.lock());
        let (condemned, goal) = (state.condemn(usize::MAX), state.condemned_bytes);
        let is_done = state.freeing() == 0;
        drop(state);
        self.start_freeing(condemned);
        // A clean-up thread would wait for itself.
        if is_done || self.driver.cleanup.is_current() {
            return Some(condemned);
        }
        let freed = poll_fn(|cx| {
            let mut state = self.state.lock();
            if state.freed_bytes >= goal {
                return Poll::Ready(condemned);
            }
            state.wakers.register(cx.waker());
            Poll::Pending
        });
        block_on_until(freed, deadline)
    }

    fn start_freeing(self: &Arc<Self>, condemned: usize) {
        if self.driver.cleanup.is_current() {
            self.free_condemned();
        } else if condemned > 0 {
            let store = Arc::clone(self);
            self.driver.cleanup.push(move || store.free_condemned());
        }
    }

    fn free_condemned(&self) {
        let next = || self.state.lock().condemned.pop_front();
        while let Some(Extent { start, len, .. }) = next() {
            // SAFETY: this is a whole segment, which was idle and has left the cache.
            unsafe { source::release(&self.driver, self.kind, start, len) };
            self.siblings.budget.give_back(self.kind, &self.limits, len);
            self.siblings.note_free();
            self.update(|state| {
                state.stats.reserved -= len;
                state.freed_bytes += len as u64;
                state.changes += 1;
            });
        }
    }

    #[cold]
    pub fn start_shrinking(self: &Arc<Self>) {
        self.driver.cleanup.spawn(Arc::clone(self).shrink());
    }

    /// Brings the cache down to its limit, waiting for busy ranges if it must.
    async fn shrink(self: Arc<Self>) {
        loop {
            let (condemned, seen) = {
                let mut state = self.reclaim(self.state.lock());
                let excess = state.cache.arena.unlent_bytes().saturating_sub(state.keep);
                let condemned = state.condemn(excess);
                if condemned == 0 && (excess == 0 || state.cache.awaited_uses().next().is_none()) {
                    state.shrinking = false;
                    return;
                }
                (condemned, state.changes)
            };
            match condemned {
                0 => _ = poll_fn(|cx| self.poll_change(cx, seen, Awaits::Work, None)).await,
                _ => self.free_condemned(),
            }
        }
    }
}

/// Each stream's oldest unfinished use, which is its next chance to make a range idle.
fn oldest_on_each_stream<'a>(uses: impl Iterator<Item = &'a Frontier>) -> Vec<Event> {
    let mut oldest: Vec<Event> = Vec::new();
    for event in uses.flat_map(Frontier::iter).filter(|event| !event.is_reached()) {
        match oldest.iter_mut().find(|known| known.stream_id() == event.stream_id()) {
            Some(known) if event.seq < known.seq => known.clone_from(event),
            Some(_) => {}
            None => oldest.push(event.clone()),
        }
    }
    oldest
}
