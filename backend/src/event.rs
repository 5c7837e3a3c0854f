//! Points on streams, alone and in sets.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use crate::runtime::Waiter;
use crate::timeline::{Point, Timeline};
use crate::{Fault, StreamId};

/// How long a wait polls before it sleeps: about what a sleep and a wake-up cost.
const SPIN: Duration = Duration::from_micros(if cfg!(loom) { 0 } else { 50 });

/// A point on a stream: it is reached when all work submitted before it has stopped.
///
/// Only a successful record makes one, so unlike a bare CUDA event it never passes for complete by mistake.
/// Its outcome is that of the one submission that made it. It can be polled, waited on or awaited.
#[derive(Clone)]
pub struct Event {
    point: Arc<Point>,
    pub(crate) seq: u64,
    waiter: Waiter,
}

impl Event {
    pub(crate) fn new(point: Arc<Point>, seq: u64) -> Self {
        Self { point, seq, waiter: Waiter::default() }
    }

    #[inline]
    pub(crate) fn timeline(&self) -> &Arc<Timeline> {
        &self.point.timeline
    }

    /// Adds the fault of this point's own work to what the timeline says of it.
    fn outcome(&self, reached: Result<(), Fault>) -> Result<(), Fault> {
        reached?;
        self.point.fault.get().cloned().map_or(Ok(()), Err)
    }

    /// The stream that it was recorded on.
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
    pub fn status(&self) -> Option<Result<(), Fault>> {
        self.timeline().poll(self.seq).map(|reached| self.outcome(reached))
    }

    /// Blocks until there is an outcome.
    pub fn wait(&self) -> Result<(), Fault> {
        let mut spin_until = None;
        loop {
            if let Some(outcome) = self.status() {
                return outcome;
            }
            let now = Instant::now();
            if now >= *spin_until.get_or_insert(now + SPIN) {
                return self.outcome(self.timeline().wait(self.seq));
            }
            std::thread::yield_now();
        }
    }

    /// The outcome, if the host has already seen it. It asks the device nothing.
    #[doc(hidden)]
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
        let Self { point, seq, waiter } = self.get_mut();
        waiter.poll(cx, |cx| {
            point.timeline.watch(*seq, cx.waker());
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
    pub fn insert(&mut self, event: &Event) {
        if event.is_reached() {
            return;
        }
        match self.0.iter_mut().find(|known| known.stream_id() == event.stream_id()) {
            Some(known) if known.seq < event.seq => *known = event.clone(),
            Some(_) => {}
            None => {
                self.0.retain(|known| !known.is_reached());
                self.0.push(event.clone());
            }
        }
    }

    /// Adds all of another frontier.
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

    /// Asks the device about each, without blocking, and says whether all have been reached.
    #[inline]
    #[doc(hidden)]
    pub fn refresh(&self) -> bool {
        self.0.iter().for_each(|event| _ = event.status());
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
    fn from(event: Event) -> Self {
        Self(smallvec::smallvec![event])
    }
}
