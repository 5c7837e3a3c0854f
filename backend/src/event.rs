//! Points on streams, alone and in sets.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use smallvec::SmallVec;

use crate::runtime::{Waiter, poll_for};
use crate::timeline::{FaultSlot, Timeline};
use crate::{Fault, StreamId};

/// How long any wait polls before it sleeps: about what a sleep and a wake-up cost.
const SHORTEST_POLL: Duration = Duration::from_micros(50);
/// Beside a longer wait than this, a wake-up costs too little to keep a core busy for.
const LONGEST_POLL: Duration = Duration::from_millis(2);
/// 10 GB/s, the speed of a slow bus.
const BYTES_PER_NANOSECOND: u64 = 10;

/// A point on a stream: it is reached when all work submitted before it has stopped.
///
/// Only a successful record makes one, so unlike a bare CUDA event it never passes for complete by mistake.
/// Its outcome is that of the one submission that made it. It can be polled, waited on or awaited.
pub struct Event {
    timeline: Arc<Timeline>,
    pub(crate) seq: u64,
    slot: Option<FaultSlot>,
    waiter: Waiter,
}

impl Event {
    #[inline]
    pub(crate) fn new(timeline: &Arc<Timeline>, seq: u64, slot: Option<FaultSlot>) -> Self {
        Self { timeline: Arc::clone(timeline), seq, slot, waiter: Waiter::default() }
    }

    #[inline]
    pub(crate) fn timeline(&self) -> &Arc<Timeline> {
        &self.timeline
    }

    /// Adds the fault of this point's own work to what the timeline says of it.
    #[inline]
    fn outcome(&self, reached: Result<(), Fault>) -> Result<(), Fault> {
        reached?;
        let fault = match &self.slot {
            Some(slot) => slot.get().cloned(),
            None => self.timeline.fault(self.seq),
        };
        fault.map_or(Ok(()), Err)
    }

    /// Whether it is `other`, or a later point of the same stream.
    #[doc(hidden)]
    #[inline]
    pub fn covers(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.timeline, &other.timeline) && self.seq >= other.seq
    }

    /// Whether it can fail only by the loss of its device, so that any later point of its stream answers for it.
    #[doc(hidden)]
    #[inline]
    pub fn fails_only_with_device(&self) -> bool {
        self.slot.is_none() && !self.timeline.driver.reports_failed_work
    }

    /// The stream that it was recorded on.
    #[inline]
    pub fn stream_id(&self) -> StreamId {
        self.timeline().id
    }

    /// Whether the host has seen the work stop, well or badly. It asks the device nothing.
    ///
    /// Work on a lost device never counts as stopped.
    #[inline]
    pub fn is_reached(&self) -> bool {
        self.seq <= self.timeline().reached()
    }

    /// The outcome, if there is one yet. It never blocks.
    #[inline]
    pub fn status(&self) -> Option<Result<(), Fault>> {
        self.timeline().poll(self.seq).map(|reached| self.outcome(reached))
    }

    /// Blocks until there is an outcome. It polls for about as long as the copies ahead should take, and then sleeps.
    #[inline]
    pub fn wait(&self) -> Result<(), Fault> {
        self.poll_briefly().unwrap_or_else(|| self.outcome(self.timeline.wait(self.seq)))
    }

    /// The part of [`wait`](Self::wait) that comes before the sleep.
    #[doc(hidden)]
    #[inline]
    pub fn poll_briefly(&self) -> Option<Result<(), Fault>> {
        self.status().or_else(|| self.poll_again())
    }

    #[inline(never)]
    fn poll_again(&self) -> Option<Result<(), Fault>> {
        let nanos = self.timeline.bytes_until(self.seq) / BYTES_PER_NANOSECOND;
        poll_for((SHORTEST_POLL + Duration::from_nanos(nanos)).min(LONGEST_POLL), || self.status())
    }

    /// The outcome, if the host has already seen it. It asks the device nothing.
    #[doc(hidden)]
    #[inline]
    pub fn known_status(&self) -> Option<Result<(), Fault>> {
        self.timeline().outcome(self.seq).map(|reached| self.outcome(reached))
    }

    /// [`status`](Self::status) for a future: if there is no outcome yet, the task is woken when there is.
    #[doc(hidden)]
    pub fn poll_outcome(&self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        if let Some(outcome) = self.status() {
            return Poll::Ready(outcome);
        }
        self.timeline().watch(self.seq, cx.waker());
        Poll::Pending
    }

    /// Like polling the event, but only the stream's waiter thread asks the device. A host function may call it.
    #[doc(hidden)]
    pub fn poll_known(&self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        if let Some(outcome) = self.known_status() {
            return Poll::Ready(outcome);
        }
        self.timeline().watch(self.seq, cx.waker());
        Poll::Pending
    }
}

impl Clone for Event {
    #[inline]
    fn clone(&self) -> Self {
        Self::new(&self.timeline, self.seq, self.slot.clone())
    }

    /// Within one stream it changes no shared count.
    #[inline]
    fn clone_from(&mut self, source: &Self) {
        if !Arc::ptr_eq(&self.timeline, &source.timeline) {
            self.timeline = Arc::clone(&source.timeline);
        }
        (self.seq, self.slot, self.waiter) = (source.seq, source.slot.clone(), Waiter::default());
    }
}

impl PartialEq for Event {
    fn eq(&self, other: &Self) -> bool {
        self.seq == other.seq && self.stream_id() == other.stream_id()
    }
}

impl Eq for Event {}

impl Future for Event {
    type Output = Result<(), Fault>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if let Some(outcome) = self.status() {
            return Poll::Ready(outcome);
        }
        let Self { timeline, seq, waiter, .. } = self.get_mut();
        waiter.poll(cx, |cx| {
            timeline.watch(*seq, cx.waker());
            Poll::Pending
        })
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "point {} of {}", self.seq, self.timeline().id)
    }
}

/// What some work must be ordered after: the newest event of each stream.
#[derive(Clone, Debug, Default)]
pub struct Frontier(SmallVec<[Event; 2]>);

impl Frontier {
    /// Adds an event, unless it has been reached or a later one of its stream is here.
    #[inline]
    pub fn insert(&mut self, event: &Event) {
        if event.is_reached() {
            return;
        }
        match self.0.iter_mut().find(|known| Arc::ptr_eq(&known.timeline, &event.timeline)) {
            Some(known) if known.seq < event.seq => known.clone_from(event),
            Some(_) => {}
            None => {
                if !self.0.is_empty() {
                    self.0.retain(|known| !known.is_reached());
                }
                self.0.push(event.clone());
            }
        }
    }

    /// Empties it.
    #[doc(hidden)]
    #[inline]
    pub fn clear(&mut self) {
        if !self.0.is_empty() {
            self.0.clear();
        }
    }

    /// Adds all of another frontier.
    #[inline]
    pub fn merge(&mut self, other: &Self) {
        other.iter().for_each(|event| self.insert(event));
    }

    /// The events, one for each stream.
    pub fn iter(&self) -> impl Iterator<Item = &Event> {
        self.0.iter()
    }

    /// Whether the host has seen all of them reached. It asks the device nothing.
    #[inline]
    pub fn is_reached(&self) -> bool {
        self.0.iter().all(Event::is_reached)
    }

    /// Whether one of them never will be reached, because its device is lost.
    pub(crate) fn is_stranded(&self) -> bool {
        self.0.iter().any(|event| event.timeline().driver.lost().is_some() && !event.is_reached())
    }

    /// Asks the device how far each one's stream has got, without blocking, and says whether all have been reached.
    #[inline]
    #[doc(hidden)]
    pub fn refresh(&self) -> bool {
        self.0.iter().for_each(|event| _ = event.timeline.catch_up(event.seq));
        self.is_reached()
    }

    /// Ready once all have been reached. Only order matters here, so the one error is a lost device.
    #[doc(hidden)]
    pub fn poll_reached(&self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        for event in &self.0 {
            match ready!(event.poll_outcome(cx)) {
                Err(fault) if fault.is_fatal() => return Poll::Ready(Err(fault)),
                _ => {}
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl From<Event> for Frontier {
    #[inline]
    fn from(event: Event) -> Self {
        let mut frontier = Self::default();
        frontier.0.push(event);
        frontier
    }
}
