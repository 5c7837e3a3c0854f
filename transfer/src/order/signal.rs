//! One piece of work, as others see it.
//!
//! A signal has two halves that become known separately. Its *order* is promised, then recorded as a frontier:
//! whoever follows that frontier cannot race with the work, even if it failed. Its *outcome* is pending, then
//! success or the first cause of failure. Signals never point at each other, so no chain is dropped recursively.
//! The lock is a leaf: wakers and the backend are called outside it.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bufferry_backend::runtime::atomic::{AtomicBool, Ordering};
use bufferry_backend::runtime::{Mutex, Process, Wakers, WorkQueue, yield_now};
use bufferry_backend::{Event, Fault, Frontier};
use bufferry_shape::Shape;
use smallvec::SmallVec;

use super::{Gate, Label, Work};
use crate::{Error, Result};

/// The most unfinished submissions that an outcome inherits from its producers. Past that a task watches them,
/// since a long chain would otherwise copy its list at every link.
const MAX_INHERITED: usize = 16;

/// Whose thread runs a piece of work, which decides how it waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pace {
    /// The caller's, which is blocked anyway and may wait in the driver with no hand-off.
    Caller,
    /// One that other tasks share.
    Task,
}

impl Pace {
    pub async fn wait(self, event: &Event) -> Result<(), Fault> {
        match self {
            Self::Caller => event.wait(),
            Self::Task => poll_fn(|cx| event.poll_outcome(cx)).await,
        }
    }

    /// Lets other tasks in between two long steps.
    pub async fn breathe(self) {
        if self == Self::Task {
            yield_now().await;
        }
    }
}

/// A submission whose outcome is still to be learned.
#[derive(Clone, Debug)]
pub(crate) struct Issued {
    pub event: Event,
    pub blame: Blame,
}

/// What to name if a submission fails.
#[derive(Clone, Debug)]
pub(crate) enum Blame {
    Copy { tree: Shape, leaf: usize },
    Kernel,
}

impl Issued {
    pub fn error(&self, fault: Fault) -> Error {
        match &self.blame {
            Blame::Copy { tree, leaf } => Error::copy(tree, *leaf, fault),
            Blame::Kernel => Error::Kernel { cause: fault.into() },
        }
    }

    pub async fn outcome(&self, pace: Pace) -> Result<()> {
        pace.wait(&self.event).await.map_err(|fault| self.error(fault))
    }
}

type Submissions = SmallVec<[Issued; 1]>;

#[derive(Clone, Debug)]
pub(crate) struct Signal(Arc<Node>);

#[derive(Debug)]
struct Node {
    label: Label,
    /// The work is over and went well, so there is nothing to order after and nothing to inherit.
    succeeded: AtomicBool,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    order: Order,
    outcome: Outcome,
    wakers: Wakers,
}

#[derive(Debug)]
enum Order {
    /// `needs_user` says that it may stay so until the user does something.
    Promised {
        needs_user: bool,
    },
    Recorded(Frontier),
}

#[derive(Clone, Debug)]
enum Outcome {
    /// The promise's holder will say.
    Pending,
    /// It is that of these submissions, and whoever wants it asks them. No thread is needed to deliver it.
    Of(Submissions),
    Known(Result<()>),
}

impl Signal {
    fn new(label: Label, order: Order, outcome: Outcome) -> Self {
        let state = Mutex::new(State { order, outcome, wakers: Wakers::default() });
        Self(Arc::new(Node { label, succeeded: false.into(), state }))
    }

    /// Work that failed before it touched anything.
    pub fn failed(error: Error) -> Self {
        let order = Order::Recorded(Frontier::default());
        Self::new(Label::new(Work::Refusal), order, Outcome::Known(Err(error)))
    }

    pub fn label(&self) -> Label {
        self.0.label
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    #[inline]
    pub fn has_succeeded(&self) -> bool {
        self.0.succeeded.load(Ordering::Acquire)
    }

    /// Whether the host has seen the work stop. It asks the device nothing.
    pub fn is_reached(&self) -> bool {
        self.has_succeeded()
            || matches!(&self.0.state.lock().order, Order::Recorded(points) if points.is_reached())
    }

    /// Whether waiting for it may mean waiting for the user.
    pub fn needs_user(&self) -> bool {
        matches!(self.0.state.lock().order, Order::Promised { needs_user: true })
    }

    /// Adds its points to `frontier`, and says whether it has any yet.
    pub fn order_into(&self, frontier: &mut Frontier) -> bool {
        self.0.state.lock().order.merge_into(frontier)
    }

    pub fn poll_order_into(&self, frontier: &mut Frontier, cx: &mut Context<'_>) -> Poll<()> {
        let mut state = self.0.state.lock();
        if state.order.merge_into(frontier) {
            return Poll::Ready(());
        }
        state.wakers.register(cx.waker());
        Poll::Pending
    }

    /// The outcome, if there is one yet. It never blocks.
    pub fn status(&self) -> Option<Result<()>> {
        let polled = self.resolve(None, |event| event.status().map_or(Poll::Pending, Poll::Ready));
        if let Poll::Ready(outcome) = polled { Some(outcome) } else { None }
    }

    pub fn poll_outcome(&self, pace: Pace, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let waker = cx.waker();
        self.resolve(Some(waker), |event| match pace {
            Pace::Caller => Poll::Ready(event.wait()),
            Pace::Task => event.poll_outcome(cx),
        })
    }

    pub async fn outcome(&self, pace: Pace) -> Result<()> {
        poll_fn(|cx| self.poll_outcome(pace, cx)).await
    }

    fn resolve(
        &self,
        waker: Option<&std::task::Waker>,
        mut ask: impl FnMut(&Event) -> Poll<Result<(), Fault>>,
    ) -> Poll<Result<()>> {
        if self.has_succeeded() {
            return Poll::Ready(Ok(()));
        }
        let mut state = self.0.state.lock();
        let submissions = match state.outcome.clone() {
            Outcome::Known(outcome) => return Poll::Ready(outcome),
            Outcome::Of(submissions) => submissions,
            Outcome::Pending => {
                waker.into_iter().for_each(|waker| state.wakers.register(waker));
                return Poll::Pending;
            }
        };
        drop(state);
        let mut outcome = Ok(());
        for issued in &submissions {
            if let Err(fault) = ready!(ask(&issued.event)) {
                outcome = Err(issued.error(fault));
                break;
            }
        }
        Poll::Ready(self.update(|state| state.settle(outcome)))
    }

    /// Adds the unfinished submissions that decide its outcome to `list`, and says whether that is all of it.
    fn bequeath(&self, list: &mut Submissions) -> Result<bool> {
        let outcome = self.0.state.lock().outcome.clone();
        let submissions = match outcome {
            Outcome::Pending => return Ok(false),
            Outcome::Known(outcome) => return outcome.map(|()| true),
            Outcome::Of(submissions) => submissions,
        };
        for issued in submissions {
            match issued.event.known_status() {
                Some(outcome) => outcome.map_err(|fault| issued.error(fault))?,
                None if list.len() == MAX_INHERITED => return Ok(false),
                None if list.iter().any(|known| known.event == issued.event) => {}
                None => list.push(issued),
            }
        }
        Ok(true)
    }

    fn update<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.0.state.lock();
        let result = change(&mut state);
        if matches!(state.outcome, Outcome::Known(Ok(()))) {
            state.order = Order::Recorded(Frontier::default());
            self.0.succeeded.store(true, Ordering::Release);
        }
        let wakers = state.wakers.take();
        drop(state);
        wakers.wake();
        result
    }
}

impl Order {
    fn merge_into(&self, frontier: &mut Frontier) -> bool {
        let Self::Recorded(points) = self else { return false };
        frontier.merge(points);
        true
    }
}

impl State {
    /// Sets the outcome unless there is one, and returns the one that stands.
    fn settle(&mut self, outcome: Result<()>) -> Result<()> {
        if let Outcome::Known(first) = &self.outcome {
            return first.clone();
        }
        self.outcome = Outcome::Known(outcome.clone());
        outcome
    }
}

/// The right, and the duty, to resolve a [`Signal`]. Dropping it fails the signal, so that nobody waits for ever.
#[derive(Debug)]
pub(crate) struct Promise {
    signal: Signal,
    process: Process,
}

impl Promise {
    pub fn new(label: Label, needs_user: bool) -> Self {
        let signal = Signal::new(label, Order::Promised { needs_user }, Outcome::Pending);
        Self { signal, process: Process::current() }
    }

    pub fn signal(&self) -> &Signal {
        &self.signal
    }

    /// From now on the work needs only the library and the device.
    pub fn stop_needing_user(&self) {
        if let Order::Promised { needs_user } = &mut self.signal.0.state.lock().order {
            *needs_user = false;
        }
    }

    /// Gives the order. The frontier must also cover all that the work was to follow.
    pub fn record(&self, points: Frontier) {
        self.signal.update(|state| state.order = Order::Recorded(points));
    }

    /// Gives the outcome. Success also says that the work is over.
    pub fn settle(&self, outcome: Result<()>) {
        _ = self.signal.update(|state| state.settle(outcome));
    }

    /// Gives both. The work fails if one of its `producers` does, or else one of its `own` submissions.
    pub fn conclude(
        self,
        points: Frontier,
        producers: &[Signal],
        own: &[Issued],
        queue: &WorkQueue,
    ) {
        let mut deciding = Submissions::new();
        let inherited = producers
            .iter()
            .try_fold(true, |whole, producer| Ok(whole && producer.bequeath(&mut deciding)?));
        let outcome = match inherited {
            Err(error) => Outcome::Known(Err(error)),
            Ok(true) if deciding.is_empty() && own.is_empty() => Outcome::Known(Ok(())),
            Ok(true) => {
                deciding.extend(own.iter().cloned());
                Outcome::Of(deciding)
            }
            Ok(false) => {
                self.record(points);
                let (producers, own) = (producers.to_vec(), own.to_vec());
                return queue
                    .spawn(async move { self.settle(first_failure(&producers, &own).await) });
            }
        };
        self.signal.update(|state| {
            state.order = Order::Recorded(points);
            if matches!(state.outcome, Outcome::Pending) {
                state.outcome = outcome;
            }
        });
    }

    /// Fails at once, but gives the order only when `gate` has its own: later work must still follow that.
    pub fn fail_after(self, error: Error, gate: Gate, queue: &WorkQueue) {
        self.settle(Err(error));
        self.end_with(gate, queue);
    }

    /// Stands for the work in `gate`, and adds none.
    pub fn end_with(self, mut gate: Gate, queue: &WorkQueue) {
        if gate.is_recorded() {
            return self.conclude(gate.after.clone(), gate.producers(), &[], queue);
        }
        let later = queue.clone();
        queue.spawn(async move {
            gate.recorded().await;
            self.end_with(gate, &later);
        });
    }
}

async fn first_failure(producers: &[Signal], own: &[Issued]) -> Result<()> {
    for producer in producers {
        producer.outcome(Pace::Task).await?;
    }
    for issued in own {
        issued.outcome(Pace::Task).await?;
    }
    Ok(())
}

impl Drop for Promise {
    fn drop(&mut self) {
        if self.signal.has_succeeded() || self.process.has_forked() {
            return;
        }
        self.signal.update(|state| {
            if matches!(state.outcome, Outcome::Pending) {
                state.outcome = Outcome::Known(Err(Error::Abandoned));
            }
            if matches!(state.order, Order::Promised { .. }) {
                state.order = Order::Recorded(Frontier::default());
            }
        });
    }
}
