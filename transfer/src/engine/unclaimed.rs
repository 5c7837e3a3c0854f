//! Small downloads that are on their stream, and are drained by whoever first asks for their outcome.
//!
//! Their handles own them, so one that nobody asks about costs no thread, and ends when its handles are dropped.

use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Instant;

use bufferry_backend::Event;
use bufferry_backend::runtime::Mutex;
use bufferry_shape::Shape;
use smallvec::SmallVec;

use super::cpu::Cpu;
use super::ring::Slot;
use super::trace::Trace;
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
    pub trace: Trace,
}

pub(super) struct Download {
    copy: Event,
    tree: Shape,
    first_leaf: usize,
    producers: SmallVec<[Completion; 1]>,
    /// Taken by whoever ends the download.
    drain: Mutex<Option<Drain>>,
    done: Promise,
}

/// A manager's unclaimed downloads: for listing them, and for getting their staging back.
#[derive(Debug, Default)]
pub(super) struct Unclaimed(Mutex<Vec<Weak<Download>>>);

impl Engine {
    /// Gives the event of a download whose `copy` is on its stream, as far as it was `submitted`. One with no hold
    /// is waited for here.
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
            producers: dependencies.producers().iter().cloned().collect(),
            drain: Mutex::new(Some(drain)),
            done,
        });
        match submitted {
            Ok(()) => self.unclaimed.add(&download),
            failure => download.end(failure),
        }
        let event = download.event_on(self);
        let Some(is_private) = is_private else { return wait_here(event, deadline) };
        // A shutdown that has begun may have missed it in the list.
        if !is_private || self.running.check_open().is_err() {
            self.claim(event.clone());
        }
        Ok(event)
    }

    /// Sees to it that a download ends, even if nobody else asks.
    fn claim(&self, download: DefinitionEvent) {
        self.down.queue.spawn(async move { _ = download.await });
    }

    /// Has all unclaimed downloads drained as they arrive.
    pub(super) fn claim_all(&self) {
        self.unclaimed
            .settle()
            .into_iter()
            .for_each(|download| self.claim(download.event_on(self)));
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
    #[inline]
    fn add(&self, download: &Arc<Download>) {
        let mut downloads = self.0.lock();
        // Pruning only when full, and leaving room behind, keeps a long list linear.
        if downloads.len() == downloads.capacity() {
            downloads.retain(|download| download.strong_count() > 0);
            let kept = downloads.len();
            downloads.reserve(kept);
        }
        downloads.push(Arc::downgrade(download));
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
        let mut downloads: Vec<_> = self.0.lock().iter().filter_map(Weak::upgrade).collect();
        downloads.retain(|download| {
            download.advance(None);
            download.drain.lock().is_some()
        });
        downloads
    }
}

impl Download {
    #[inline]
    fn event_on(self: Arc<Self>, engine: &Engine) -> DefinitionEvent {
        DefinitionEvent::of_deferred(&engine.device, self.done.completion().clone(), self)
    }

    fn waiting_for(&self) -> Vec<String> {
        let mut points = Dependencies::default();
        self.producers.iter().for_each(|producer| points.after(producer));
        points.points.iter().map(|event| format!("{event:?}")).collect()
    }

    /// The outcome of the copy and of the producers.
    #[inline]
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
        let Some(Drain { plan, batch, slot, hold, trace }) = self.drain.lock().take() else {
            return;
        };
        let cpu = Cpu::alone(Direction::FromDevice, &self.tree, false);
        // SAFETY: the copy into the slot is over. The host side is held, or its borrower waits for the outcome.
        let result = arrival
            .and_then(|()| unsafe { cpu.through_slot(&batch, &plan.segments, slot.address()) });
        drop((slot, trace));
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
        if !self.done.completion().has_succeeded()
            && let Poll::Ready(arrival) = self.poll_arrival(cx)
        {
            self.end(arrival);
        }
    }

    fn cancel(&self) {
        self.end(Err(Error::Cancelled));
    }
}
