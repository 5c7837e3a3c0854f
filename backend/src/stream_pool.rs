//! A bounded set of streams to borrow.
//!
//! A stream is on lease, draining (returned with work on it) or idle. Only an idle one is lent exclusively.
//! The lock is never held across a backend call: whoever finds no stream polls outside it and looks again.

use std::future::poll_fn;
use std::ops::Deref;
use std::sync::Arc;
use std::task::{Context, Poll};

use smallvec::SmallVec;

use crate::driver::Driver;
use crate::runtime::{Mutex, MutexGuard, Wakers, block_on};
use crate::{Device, DeviceError, Event, Frontier, Priority, Stream, StreamId};

/// Lends streams and takes them back. Clones share the pool, and leases may outlive it.
///
/// ```
/// use bufferry_backend::{Device, Priority, StreamPool};
///
/// let pool = StreamPool::new(&Device::open_default()?, 4);
/// let first = pool.borrow(Priority::Default)?.id();
/// assert_eq!(pool.borrow(Priority::Default)?.id(), first, "an idle stream is reused");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct StreamPool(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    driver: Arc<Driver>,
    limit: usize,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// The most recently returned stream is last.
    entries: Vec<Entry>,
    /// The claims of streams that are being created.
    creating: Vec<Claim>,
    created: u64,
    discarded: u64,
    wakers: Wakers,
}

#[derive(Debug)]
struct Entry {
    stream: Stream,
    leases: usize,
    exclusive: bool,
    /// Other streams' work that this one was lent to wait for.
    stalled_by: Frontier,
}

/// What a borrower wants a stream for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Claim {
    Exclusive,
    Shared,
    /// Shared, for work that has to wait for a producer.
    Stalling,
}

/// What a [`StreamPool`] holds and has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StreamPoolStats {
    /// The most streams that it may hold.
    pub limit: usize,
    /// The streams that it holds.
    pub streams: usize,
    /// Those that are on lease.
    pub leased: usize,
    /// Streams created so far.
    pub created: u64,
    /// Streams thrown away because they failed.
    pub discarded: u64,
}

/// What a search of the pool came to.
enum Found {
    Stream(Stream),
    /// Room for a new stream, perhaps made by evicting an idle one.
    Room(Option<Entry>),
}

impl Entry {
    #[inline]
    fn is_free(&self) -> bool {
        self.leases == 0 && self.stream.is_drained() && !self.stream.has_failed()
    }

    #[inline]
    fn fits(&self, priority: Priority) -> bool {
        self.stream.priority() == priority && self.is_free()
    }

    fn is_shareable(&self, priority: Priority) -> bool {
        !self.exclusive && self.stream.priority() == priority && !self.stream.has_failed()
    }

    #[inline]
    fn lend(&mut self, claim: Claim) -> Stream {
        self.leases += 1;
        self.exclusive = claim == Claim::Exclusive;
        self.stream.clone()
    }
}

impl StreamPool {
    /// An empty pool that will hold at most `limit` streams, and at least one.
    pub fn new(device: &Device, limit: usize) -> Self {
        Self::on(device.driver(), limit)
    }

    pub(crate) fn on(driver: &Arc<Driver>, limit: usize) -> Self {
        Self(Arc::new(Inner {
            driver: Arc::clone(driver),
            limit: limit.max(1),
            state: Mutex::default(),
        }))
    }

    /// Borrows an idle stream that nobody else has. At the bound it waits for a returned stream to drain.
    ///
    /// # Errors
    /// [`DeviceError::StreamsExhausted`] if all are on lease, since waiting for that might never end.
    #[doc(alias = "BorrowStream")]
    pub fn borrow(&self, priority: Priority) -> Result<StreamLease, DeviceError> {
        loop {
            if let Some(lease) = self.try_borrow(priority)? {
                return Ok(lease);
            }
            block_on(poll_fn(|cx| self.poll_drained(cx)))?;
        }
    }

    /// Like [`borrow`](Self::borrow), but gives `None` rather than wait or fail at the bound.
    pub fn try_borrow(&self, priority: Priority) -> Result<Option<StreamLease>, DeviceError> {
        self.take_idle(priority, Claim::Exclusive, &Frontier::default())
    }

    /// Borrows a stream, perhaps along with others, for work that must follow `after`. It never waits.
    ///
    /// Work behind other streams' unfinished work gets at most half of the pool and is never mixed with other
    /// work, so a slow producer delays nobody else. Nor does other work go behind unfinished work, which may be held
    /// up. After `None`, wait for `after`, and then use [`share_next`](Self::share_next).
    #[doc(hidden)]
    pub fn share(
        &self,
        priority: Priority,
        after: &Frontier,
    ) -> Result<Option<StreamLease>, DeviceError> {
        self.0.driver.check()?;
        let mut unreached = after.iter().filter(|event| !event.is_reached());
        let Some(producer) = unreached.next().map(|event| event.stream_id()) else {
            let idle = self.take_idle(priority, Claim::Shared, after)?;
            return Ok(idle.or_else(|| {
                self.join(priority, |entry| {
                    entry.stalled_by.is_reached() && entry.stream.is_drained()
                })
            }));
        };
        // On the producer's own stream the wait is free.
        if unreached.next().is_none()
            && let Some(lease) = self.join(priority, |entry| entry.stream.id() == producer)
        {
            return Ok(Some(lease));
        }
        let idle = self.take_idle(priority, Claim::Stalling, after)?;
        // Nor does it cost anything to wait behind work that waits for less, once all of that has been issued.
        Ok(idle.or_else(|| {
            self.join(priority, |entry| {
                let is_earlier = |event: &Event| after.iter().any(|ours| ours.covers(event));
                let stalled_by = &entry.stalled_by;
                let joins = entry.leases == 0
                    && !stalled_by.is_reached()
                    && stalled_by.iter().all(|event| event.is_reached() || is_earlier(event));
                if joins {
                    entry.stalled_by.merge(after);
                }
                joins
            })
        }))
    }

    /// The quick case of [`share`](Self::share), for work that follows nothing: a stream that is known to be idle, or
    /// else the one that was returned longest ago if that turns out to be.
    #[doc(hidden)]
    #[inline]
    pub fn share_idle(&self, priority: Priority) -> Option<StreamLease> {
        let mut state = self.state()?;
        if !state.entries.iter().any(|entry| entry.fits(priority)) {
            let oldest = state.entries.iter().find(|entry| entry.leases == 0)?.stream.clone();
            drop(state);
            oldest.is_idle().then_some(())?;
            drop(oldest);
            state = self.0.state.lock();
        }
        let entry = state.entries.iter_mut().rfind(|entry| entry.fits(priority))?;
        entry.stalled_by.clear();
        Some(self.lease(entry.lend(Claim::Shared)))
    }

    /// Shares the first stream that finishes the work that it has now, for work that follows nothing.
    #[doc(hidden)]
    pub async fn share_next(&self, priority: Priority) -> Result<StreamLease, DeviceError> {
        loop {
            if let Some(lease) = self.share(priority, &Frontier::default())? {
                return Ok(lease);
            }
            let next_point = |entry: &Entry| {
                let producer = entry.stalled_by.iter().find(|event| !event.is_reached());
                (entry.stream.id(), producer.cloned().unwrap_or_else(|| entry.stream.tail()))
            };
            let (points, changes): (Vec<_>, _) = {
                let state = self.0.state.lock();
                (state.entries.iter().map(next_point).collect(), state.created + state.discarded)
            };
            let moved = poll_fn(|cx| {
                let mut state = self.0.state.lock();
                let has_room = state.entries.len() + state.creating.len() < self.0.limit;
                if has_room || state.created + state.discarded != changes {
                    return Poll::Ready(None);
                }
                state.wakers.register(cx.waker());
                drop(state);
                let reached = points.iter().find(|(_, point)| point.poll_outcome(cx).is_ready());
                reached.map_or(Poll::Pending, |(stream, point)| {
                    Poll::Ready((point.stream_id() == *stream).then_some(*stream))
                })
            })
            .await;
            let has_moved = |entry: &mut Entry| {
                Some(entry.stream.id()) == moved && entry.stalled_by.is_reached()
            };
            if let Some(lease) = self.join(priority, has_moved) {
                return Ok(lease);
            }
        }
    }

    /// Whether a stream of this pool was lent to wait for other work, which has not finished.
    #[doc(hidden)]
    pub fn is_stalled(&self, stream: StreamId) -> bool {
        let Some(state) = self.state() else { return false };
        state
            .entries
            .iter()
            .any(|entry| entry.stream.id() == stream && !entry.stalled_by.is_reached())
    }

    /// What the pool holds and has done. In a forked child that is nothing.
    pub fn stats(&self) -> StreamPoolStats {
        let Some(state) = self.state() else { return StreamPoolStats::default() };
        StreamPoolStats {
            limit: self.0.limit,
            streams: state.entries.len(),
            leased: state.entries.iter().filter(|entry| entry.leases > 0).count(),
            created: state.created,
            discarded: state.discarded,
        }
    }

    /// `None` in a forked child, where a thread that is gone may hold the lock.
    #[inline]
    fn state(&self) -> Option<MutexGuard<'_, State>> {
        (!self.0.driver.process.has_forked()).then(|| self.0.state.lock())
    }

    /// Shares the stream that was returned longest ago, which is the likeliest to finish first.
    fn join(&self, priority: Priority, wanted: impl Fn(&mut Entry) -> bool) -> Option<StreamLease> {
        let mut state = self.0.state.lock();
        let entry = state
            .entries
            .iter_mut()
            .find_map(|entry| (entry.is_shareable(priority) && wanted(entry)).then_some(entry))?;
        Some(self.lease(entry.lend(Claim::Shared)))
    }

    fn take_idle(
        &self,
        priority: Priority,
        claim: Claim,
        after: &Frontier,
    ) -> Result<Option<StreamLease>, DeviceError> {
        self.0.driver.check()?;
        let found = self.search(priority, claim, after, false).or_else(|| {
            self.refresh();
            self.search(priority, claim, after, true)
        });
        match found {
            None => Ok(None),
            Some(Found::Stream(stream)) => Ok(Some(self.lease(stream))),
            Some(Found::Room(evicted)) => {
                drop(evicted);
                self.create(priority, claim, after).map(Some)
            }
        }
    }

    fn search(
        &self,
        priority: Priority,
        claim: Claim,
        after: &Frontier,
        may_create: bool,
    ) -> Option<Found> {
        let state = &mut *self.0.state.lock();
        if claim == Claim::Stalling {
            let stalled =
                state.entries.iter().filter(|entry| !entry.stalled_by.is_reached()).count();
            if stalled + state.creating.iter().filter(|other| **other == claim).count()
                >= self.0.limit / 2
            {
                return None;
            }
        }
        if let Some(entry) = state.entries.iter_mut().rfind(|entry| entry.fits(priority)) {
            entry.stalled_by.clear();
            entry.stalled_by.merge(after);
            return Some(Found::Stream(entry.lend(claim)));
        }
        if !may_create {
            return None;
        }
        let evicted = match state.entries.len() + state.creating.len() < self.0.limit {
            true => None,
            false => Some(state.entries.remove(state.entries.iter().position(Entry::is_free)?)),
        };
        state.creating.push(claim);
        Some(Found::Room(evicted))
    }

    fn create(
        &self,
        priority: Priority,
        claim: Claim,
        after: &Frontier,
    ) -> Result<StreamLease, DeviceError> {
        let created = Stream::new(&self.0.driver, priority);
        let mut state = self.0.state.lock();
        if let Some(ours) = state.creating.iter().position(|other| *other == claim) {
            state.creating.swap_remove(ours);
        }
        let lease = created.map(|stream| {
            let mut entry =
                Entry { stream, leases: 0, exclusive: false, stalled_by: after.clone() };
            let lease = self.lease(entry.lend(claim));
            state.entries.push(entry);
            state.created += 1;
            lease
        });
        let wakers = state.wakers.take();
        drop(state);
        wakers.wake();
        lease
    }

    /// Learns which streams have drained, and discards those that failed or wait for a lost device.
    fn refresh(&self) {
        let (mut busy, mut awaited) = (SmallVec::<[Stream; 8]>::new(), Frontier::default());
        for entry in &self.0.state.lock().entries {
            if !entry.stream.is_drained() {
                busy.push(entry.stream.clone());
            }
            awaited.merge(&entry.stalled_by);
        }
        busy.into_iter().for_each(|stream| _ = stream.is_idle());
        awaited.refresh();
        let mut state = self.0.state.lock();
        let failed: Vec<_> = state
            .entries
            .extract_if(.., |entry| entry.stream.has_failed() || entry.stalled_by.is_stranded())
            .collect();
        state.discarded += failed.len() as u64;
        let wakers = if failed.is_empty() { Wakers::default() } else { state.wakers.take() };
        drop(state);
        wakers.wake();
    }

    fn poll_drained(&self, cx: &mut Context<'_>) -> Poll<Result<(), DeviceError>> {
        let mut state = self.0.state.lock();
        if state.entries.len() + state.creating.len() < self.0.limit {
            return Poll::Ready(Ok(()));
        }
        state.wakers.register(cx.waker());
        let returned = state.entries.iter().filter(|entry| entry.leases == 0);
        let tails: Vec<_> = returned.map(|entry| entry.stream.tail()).collect();
        drop(state);
        if tails.is_empty() {
            return Poll::Ready(Err(DeviceError::StreamsExhausted { limit: self.0.limit }));
        }
        if tails.iter().any(|tail| tail.poll_outcome(cx).is_ready()) {
            Poll::Ready(Ok(()))
        } else {
            Poll::Pending
        }
    }

    #[inline]
    fn lease(&self, stream: Stream) -> StreamLease {
        StreamLease { stream, pool: Arc::clone(&self.0) }
    }
}

/// A borrowed stream. Dropping it never waits, and nobody borrows the stream again until its work is done.
#[derive(Debug)]
pub struct StreamLease {
    stream: Stream,
    pool: Arc<Inner>,
}

impl StreamLease {
    fn is_exclusive(&self) -> bool {
        let is_ours = |entry: &Entry| entry.stream.id() == self.stream.id();
        self.pool.state.lock().entries.iter().any(|entry| is_ours(entry) && entry.exclusive)
    }
}

impl Deref for StreamLease {
    type Target = Stream;

    #[inline]
    fn deref(&self) -> &Stream {
        &self.stream
    }
}

impl Drop for StreamLease {
    fn drop(&mut self) {
        if self.pool.driver.process.has_forked() {
            return;
        }
        // The borrower may have added work through the raw handle. A stream that we cannot follow is not kept.
        let untracked =
            self.stream.is_exposed() && self.is_exclusive() && self.stream.record().is_err();
        let mut state = self.pool.state.lock();
        let Some(ours) =
            state.entries.iter().position(|entry| entry.stream.id() == self.stream.id())
        else {
            return;
        };
        let entry = &mut state.entries[ours];
        entry.leases -= 1;
        entry.exclusive = false;
        if untracked || entry.stream.has_failed() {
            state.entries.remove(ours);
            state.discarded += 1;
        } else if ours + 1 < state.entries.len() {
            state.entries[ours..].rotate_left(1);
        }
        let wakers = state.wakers.take();
        drop(state);
        wakers.wake();
    }
}
