//! Short downloads that are on their stream, and are drained by whoever first asks for their outcome.
//!
//! Their handles own them, so one that nobody asks about costs no thread, and ends when its handles are dropped.

use std::future::poll_fn;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Instant;

use bufferry_backend::Event;
use bufferry_backend::runtime::{Mutex, WorkQueue};
use bufferry_shape::Shape;

use super::cpu::Cpu;
use super::ring::Slot;
use super::{Engine, HostHold, Wait};
use crate::buffer::BufferView;
use crate::order::{
    Completion, Deferred, DefinitionEvent, Dependencies, Label, Promise, WaitMode, Work,
};
use crate::plan::{Batch, Direction, Plan};
use crate::{Error, Result};

/// What draining takes.
pub(super) struct Drain {
    pub plan: Plan,
    pub batch: Batch,
    pub slot: Slot,
    pub hold: Option<HostHold>,
}

pub(super) struct Download {
    copy: Event,
    tree: Shape,
    first_leaf: usize,
    producers: Vec<Completion>,
    /// Taken by whoever ends the download.
    drain: Mutex<Option<Drain>>,
    done: Promise,
}

/// A manager's unclaimed downloads: for listing them, and for getting their staging back.
#[derive(Debug)]
pub(super) struct Unclaimed {
    lists: Mutex<Lists>,
    queue: WorkQueue,
}

#[derive(Debug, Default)]
struct Lists {
    fresh: Vec<Weak<Download>>,
    /// Those that a task will drain, unless a handle does so first.
    watched: Vec<Weak<Download>>,
}

/// Pruning only when full, and leaving room behind, keeps a long list linear.
#[inline]
fn add(list: &mut Vec<Weak<Download>>, download: Weak<Download>) {
    if list.len() == list.capacity() {
        list.retain(|download| download.strong_count() > 0);
        list.reserve(list.len());
    }
    list.push(download);
}

impl Engine {
    /// Gives the event of a download whose `copy` is on its stream. `submitted` says whether the stream took all of it.
    /// With no hold the host side is borrowed, so this waits for the download.
    ///
    /// # Safety
    /// The slot is that of the copy. The plan's host side is valid and the download's alone, until the hold is released
    /// or, with no hold, until this returns.
    #[inline]
    pub(super) unsafe fn leave_to_handle(
        &self,
        drain: Drain,
        from: &BufferView<'_>,
        copy: Event,
        submitted: Result<()>,
        dependencies: &Dependencies,
        deadline: Option<Instant>,
    ) -> Result<DefinitionEvent> {
        let done = Promise::recorded(Label::new(Work::Download), copy.clone().into());
        from.note_use(&copy);
        from.note_read(done.completion());
        let is_private = drain.hold.as_ref().map(HostHold::is_private);
        let download = Arc::new(Download {
            copy,
            tree: from.tree().clone(),
            first_leaf: drain.batch.runs[0].leaf,
            producers: dependencies.producers().to_vec(),
            drain: Mutex::new(Some(drain)),
            done,
        });
        let unclaimed = &self.down.ring.unclaimed;
        match submitted {
            Ok(()) => add(&mut unclaimed.lists.lock().fresh, Arc::downgrade(&download)),
            failure => download.end(failure),
        }
        // A shutdown that has begun may have missed it in the list.
        if is_private == Some(false) || self.running.check_open().is_err() {
            let download = Arc::clone(&download);
            unclaimed.queue.spawn(poll_fn(move |cx| download.poll_end(cx)));
        }
        let event = DefinitionEvent::of_deferred(
            &self.device,
            download.done.completion().clone(),
            download,
        );
        if is_private.is_some() { Ok(event) } else { wait_here(event, deadline) }
    }
}

/// Returns only when no thread will write the host side any more.
#[cold]
fn wait_here(mut event: DefinitionEvent, deadline: Option<Instant>) -> Result<DefinitionEvent> {
    if let Some(deadline) = deadline
        && matches!(event.wait_deadline(deadline), Err(Error::TimedOut))
    {
        event.cancel();
        _ = event.wait();
        return Err(Error::TimedOut);
    }
    event.wait_alone().map(|()| event)
}

impl Unclaimed {
    pub fn new(queue: &WorkQueue) -> Self {
        Self { lists: Mutex::default(), queue: queue.clone() }
    }

    /// For when their slots are wanted: drains those that have arrived, and has a task drain each of the others when it
    /// does. It says whether there were any.
    pub fn claim_all(&self) -> bool {
        let mut lists = self.lists.lock();
        let fresh = std::mem::take(&mut lists.fresh);
        fresh.iter().for_each(|download| add(&mut lists.watched, download.clone()));
        drop(lists);
        let any = !fresh.is_empty();
        for download in fresh.into_iter().filter(|download| download.strong_count() > 0) {
            // The task is no handle, so dropping the last of those still cancels the download.
            let poll = move |cx: &mut Context<'_>| {
                download.upgrade().map_or(Poll::Ready(()), |it| it.poll_end(cx))
            };
            self.queue.spawn_started(poll_fn(poll));
        }
        any
    }

    pub fn waits(&self) -> Vec<Wait> {
        let wait = |download: Arc<Download>| Wait {
            waiter: download.done.completion().label().to_string(),
            shape: download.tree.clone(),
            waiting_for: download.waiting_for(),
        };
        self.settle().into_iter().map(wait).collect()
    }

    /// Drains the downloads that have arrived, and gives the others.
    pub fn settle(&self) -> Vec<Arc<Download>> {
        let lists = self.lists.lock();
        let mut downloads: Vec<_> =
            lists.watched.iter().chain(&lists.fresh).filter_map(Weak::upgrade).collect();
        drop(lists);
        downloads.retain(|download| {
            download.advance(None);
            !download.has_ended()
        });
        downloads
    }
}

impl Download {
    /// Whether its last step has at least begun.
    fn has_ended(&self) -> bool {
        self.drain.lock().is_none()
    }

    fn poll_end(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.advance(Some(cx));
        if self.has_ended() { Poll::Ready(()) } else { Poll::Pending }
    }

    fn waiting_for(&self) -> Vec<String> {
        let mut points = Dependencies::default();
        self.producers.iter().for_each(|producer| points.after(producer));
        points.points.iter().map(|event| format!("{event:?}")).collect()
    }

    /// The outcome of the copy and of the producers.
    fn poll_arrival(&self, mut cx: Option<&mut Context<'_>>) -> Poll<Result<()>> {
        let asked = |status: Option<_>| status.map_or(Poll::Pending, Poll::Ready);
        let copied = match &mut cx {
            Some(cx) => self.copy.poll_outcome(cx),
            None => self.copy.status().map_or(Poll::Pending, Poll::Ready),
        };
        let copied = copied.map_err(|fault| Error::copy(&self.tree, self.first_leaf, fault));
        // A lost device may leave a producer without an outcome, so only a sound copy waits for one.
        let is_sound = ready!(copied.clone()).is_ok();
        for producer in &self.producers {
            let outcome = match &mut cx {
                Some(cx) => producer.poll_outcome(WaitMode::Async, cx),
                None => asked(producer.status()),
            };
            if outcome?.is_pending() && is_sound {
                return Poll::Pending;
            }
        }
        copied
    }

    /// Drains the slot if all went well, and gives the outcome. Only the first call does anything.
    #[inline]
    fn end(&self, arrival: Result<()>) {
        let Some(Drain { plan, batch, slot, hold }) = self.drain.lock().take() else {
            return;
        };
        let cpu = Cpu::alone(Direction::FromDevice, &self.tree, false);
        // SAFETY: the copy into the slot is over. The host side is held, or its borrower waits for the outcome.
        let result = arrival
            .and_then(|()| unsafe { cpu.through_slot(&batch, &plan.segments, slot.address()) });
        drop(slot);
        self.done.settle(match hold {
            Some(hold) => hold.release(result),
            None => result,
        });
    }
}

impl Deferred for Download {
    fn event(&self) -> &Event {
        &self.copy
    }

    fn advance(&self, cx: Option<&mut Context<'_>>) {
        if self.done.completion().has_succeeded() {
            return;
        }
        if self.producers.is_empty() && matches!(self.copy.known_status(), Some(Ok(()))) {
            self.end(Ok(()));
        } else if let Poll::Ready(arrival) = self.poll_arrival(cx) {
            self.end(arrival);
        }
    }

    fn cancel(&self) {
        self.end(Err(Error::Cancelled));
    }
}
