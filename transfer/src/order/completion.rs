//! One piece of work, as others see it.
//!
//! A completion has two halves that become known separately. Its *order* is promised, then recorded as a
//! frontier: whoever follows that frontier cannot race with the work, even if it failed. Its *outcome* is pending,
//! then success or the first cause of failure. Completions never own each other, so no chain is dropped
//! recursively. Wakers and the backend are called outside the lock.

use std::future::poll_fn;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker, ready};

use bufferry_backend::runtime::atomic::{AtomicBool, AtomicUsize, Ordering};
use bufferry_backend::runtime::{Mutex, Process, Wakers};
use bufferry_backend::{Event, Fault, Frontier};
use bufferry_shape::Shape;
use smallvec::SmallVec;

use super::{Label, WaitMode, Work};
use crate::{Error, Result};

/// The most unfinished submissions that an outcome inherits from its producers. Past that a task watches them,
/// since a long chain would otherwise copy its list at every link.
const MAX_INHERITED: usize = 16;

/// A submission whose outcome is still to be learned.
#[derive(Clone, Debug)]
pub(crate) struct Issued {
    pub event: Event,
    pub blame: Blame,
}

/// What to name if a submission fails.
#[derive(Clone, Debug)]
pub(crate) enum Blame {
    Copy {
        tree: Shape,
        leaf: usize,
    },
    Kernel,
    #[cfg(feature = "checkpoint")]
    Tensor(Arc<crate::error::TensorName>),
}

impl Issued {
    pub fn error(&self, fault: Fault) -> Error {
        match &self.blame {
            Blame::Copy { tree, leaf } => Error::copy(tree, *leaf, fault),
            Blame::Kernel => Error::Kernel { cause: fault.into() },
            #[cfg(feature = "checkpoint")]
            Blame::Tensor(tensor) => tensor.blame(fault.into()),
        }
    }

    /// Fails if the host has seen it fail.
    pub fn check(&self) -> Result<()> {
        self.event.known_status().unwrap_or(Ok(())).map_err(|fault| self.error(fault))
    }

    pub async fn outcome(&self, mode: WaitMode) -> Result<()> {
        mode.wait(&self.event).await.map_err(|fault| self.error(fault))
    }
}

pub(super) type Submissions = SmallVec<[Issued; 1]>;

#[derive(Clone, Debug)]
pub(crate) struct Completion(Arc<Node>);

#[derive(Debug)]
struct Node {
    label: Label,
    /// The work is over and went well, so there is nothing to order after and nothing to inherit.
    succeeded: AtomicBool,
    /// How many of the things that its order waits for can be ended only by the user. Zero is final.
    user_waits: AtomicUsize,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    /// `None` while it is only promised.
    order: Option<Frontier>,
    outcome: Outcome,
    wakers: Wakers,
    /// The work that counts this in its `user_waits`.
    dependents: Vec<Weak<Node>>,
}

#[derive(Clone, Debug)]
pub(super) enum Outcome {
    /// The promise's holder will say.
    Pending,
    /// It is that of these submissions, and whoever wants it asks them. No thread is needed to deliver it.
    Of(Submissions),
    Known(Result<()>),
}

impl Completion {
    #[inline]
    fn new(label: Label, needs_user: bool, order: Option<Frontier>, outcome: Outcome) -> Self {
        let (wakers, dependents) = Default::default();
        let state = Mutex::new(State { order, outcome, wakers, dependents });
        let user_waits = AtomicUsize::new(needs_user.into());
        Self(Arc::new(Node { label, succeeded: false.into(), user_waits, state }))
    }

    pub(super) fn promised(label: Label, needs_user: bool) -> Self {
        Self::new(label, needs_user, None, Outcome::Pending)
    }

    /// Work that failed before it touched anything.
    pub fn failed(error: Error) -> Self {
        let (label, outcome) = (Label::new(Work::Refusal), Outcome::Known(Err(error)));
        Self::new(label, false, Some(Frontier::default()), outcome)
    }

    /// Other code's work, which ends at `event` and has its outcome.
    pub fn of(label: Label, event: &Event) -> Self {
        Self::issued(label, Issued { event: event.clone(), blame: Blame::Kernel })
    }

    /// Work that is one submission, and has its outcome.
    #[inline]
    pub fn issued(label: Label, issued: Issued) -> Self {
        Self::new(label, false, Some(issued.event.clone().into()), Outcome::Of([issued].into()))
    }

    /// Work that is over at `points`, and has no outcome yet.
    #[inline]
    pub fn at(label: Label, points: Frontier) -> Self {
        Self::new(label, false, Some(points), Outcome::Pending)
    }

    /// Whether there are just `count` handles on it. If the caller has them all to itself, nobody else can look.
    #[inline]
    pub fn has_only(&self, count: usize) -> bool {
        Arc::strong_count(&self.0) == count && Arc::weak_count(&self.0) == 0 && !self.needs_user()
    }

    /// Makes it stand for another copy of the same leaves, which follows its work so far. The caller has every handle.
    #[inline]
    pub fn reissue(&self, copy: &Event, tree: &Shape, leaf: usize) {
        let mut state = self.0.state.lock();
        state.order.get_or_insert_default().insert(copy);
        self.0.succeeded.store(false, Ordering::Release);
        if let Outcome::Of(submissions) = &mut state.outcome
            && let [Issued { event, blame: Blame::Copy { tree: known, leaf: first } }] =
                &mut submissions[..]
            && known.ptr_eq(tree)
            && *first == leaf
        {
            return event.clone_from(copy);
        }
        let issued =
            Issued { event: copy.clone(), blame: Blame::Copy { tree: tree.clone(), leaf } };
        let former = std::mem::replace(&mut state.outcome, Outcome::Of([issued].into()));
        // An error's destructor is not run under the lock.
        drop((state, former));
    }

    pub fn label(&self) -> Label {
        self.0.label
    }

    #[inline]
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    #[inline]
    pub fn has_succeeded(&self) -> bool {
        self.0.succeeded.load(Ordering::Acquire)
    }

    pub fn is_recorded(&self) -> bool {
        self.has_succeeded() || self.0.state.lock().order.is_some()
    }

    /// Whether the host has seen the work stop. It asks the device nothing.
    pub fn is_reached(&self) -> bool {
        self.has_succeeded() || self.0.state.lock().order.as_ref().is_some_and(Frontier::is_reached)
    }

    /// Whether it, or anything that it waits for, is still waiting for the user.
    #[inline]
    pub fn needs_user(&self) -> bool {
        self.0.user_waits.load(Ordering::Acquire) > 0
    }

    /// Adds its points to `frontier`, and says whether it has any yet.
    pub fn order_into(&self, frontier: &mut Frontier) -> bool {
        self.0.state.lock().order.as_ref().map(|points| frontier.merge(points)).is_some()
    }

    pub fn poll_order_into(&self, frontier: &mut Frontier, cx: &mut Context<'_>) -> Poll<()> {
        let mut state = self.0.state.lock();
        let Some(points) = &state.order else {
            state.wakers.register(cx.waker());
            return Poll::Pending;
        };
        frontier.merge(points);
        Poll::Ready(())
    }

    /// The outcome, if there is one yet. It never blocks.
    pub fn status(&self) -> Option<Result<()>> {
        let polled = self.resolve(None, |event| event.status().map_or(Poll::Pending, Poll::Ready));
        if let Poll::Ready(outcome) = polled { Some(outcome) } else { None }
    }

    /// Whether the host has seen it succeed. It asks the device nothing.
    pub fn is_known_to_have_succeeded(&self) -> bool {
        matches!(self.resolve(None, |_| Poll::Pending), Poll::Ready(Ok(())))
    }

    /// Whether the host has seen it fail. It asks the device nothing.
    pub fn is_known_to_have_failed(&self) -> bool {
        matches!(self.resolve(None, |_| Poll::Pending), Poll::Ready(Err(_)))
    }

    /// Blocks in the driver for the outcome. It gives `None` if that is still up to a promise.
    #[inline]
    pub fn wait_for_submissions(&self) -> Option<Result<()>> {
        let polled = self.resolve(None, |event| Poll::Ready(event.wait()));
        if let Poll::Ready(outcome) = polled { Some(outcome) } else { None }
    }

    pub fn poll_outcome(&self, mode: WaitMode, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.resolve(Some(cx.waker()), |event| mode.poll(event, cx))
    }

    pub async fn outcome(&self, mode: WaitMode) -> Result<()> {
        poll_fn(|cx| self.poll_outcome(mode, cx)).await
    }

    fn resolve(
        &self,
        waker: Option<&Waker>,
        mut ask: impl FnMut(&Event) -> Poll<Result<(), Fault>>,
    ) -> Poll<Result<()>> {
        loop {
            if self.has_succeeded() {
                return Poll::Ready(Ok(()));
            }
            let mut state = self.0.state.lock();
            let submissions = match &mut state.outcome {
                Outcome::Known(outcome) => return Poll::Ready(outcome.clone()),
                Outcome::Of(submissions) => submissions,
                Outcome::Pending => {
                    waker.into_iter().for_each(|waker| state.wakers.register(waker));
                    return Poll::Pending;
                }
            };
            // Only the oldest submission that is not known to have succeeded is looked at.
            while let Some(oldest) = submissions.last() {
                match oldest.event.known_status() {
                    Some(Ok(())) => submissions.truncate(submissions.len() - 1),
                    Some(Err(fault)) => {
                        let error = oldest.error(fault);
                        state.outcome = Outcome::Known(Err(error.clone()));
                        return Poll::Ready(Err(error));
                    }
                    None => break,
                }
            }
            let Some(event) = submissions.last().map(|oldest| oldest.event.clone()) else {
                // Nobody is to be woken: whoever waits for submissions has asked them.
                state.order.iter_mut().for_each(Frontier::clear);
                state.outcome = Outcome::Known(Ok(()));
                self.0.succeeded.store(true, Ordering::Release);
                return Poll::Ready(Ok(()));
            };
            let is_last = submissions.len() == 1;
            drop(state);
            if ready!(ask(&event)).is_ok() && is_last {
                // The state may stay as it is: all that it names has been reached, and went well.
                self.0.succeeded.store(true, Ordering::Release);
            }
        }
    }

    /// Adds the unfinished submissions that decide its outcome to `list`, and says whether that is all of it.
    pub(super) fn collect_pending(&self, list: &mut Submissions) -> Result<bool> {
        let state = self.0.state.lock();
        let submissions = match &state.outcome {
            Outcome::Pending => return Ok(false),
            Outcome::Known(outcome) => return outcome.clone().map(|()| true),
            Outcome::Of(submissions) => submissions,
        };
        for issued in submissions.iter().rev() {
            match issued.event.known_status() {
                Some(outcome) => outcome.map_err(|fault| issued.error(fault))?,
                None if list.len() == MAX_INHERITED => return Ok(false),
                None if list.iter().any(|known| known.event == issued.event) => {}
                None => list.push(issued.clone()),
            }
        }
        Ok(true)
    }

    /// Sets the order, if one is given, and the outcome, unless it has a more definite one.
    pub(super) fn update(&self, mut order: Option<Frontier>, mut outcome: Outcome) {
        if order.is_some() {
            // First, so that whoever is woken below finds that later work no longer needs the user.
            self.end_user_waits(usize::MAX);
        }
        let mut state = self.0.state.lock();
        if let (Outcome::Pending, _) | (Outcome::Of(_), Outcome::Known(_)) =
            (&state.outcome, &outcome)
        {
            if let Outcome::Of(submissions) = &mut outcome {
                // The oldest goes last, so that each is removed cheaply once it has succeeded.
                submissions.reverse();
            }
            std::mem::swap(&mut state.outcome, &mut outcome);
        }
        if matches!(state.outcome, Outcome::Known(Ok(()))) {
            order = Some(Frontier::default());
            self.0.succeeded.store(true, Ordering::Release);
        }
        if order.is_some() {
            std::mem::swap(&mut state.order, &mut order);
        }
        let wakers = state.wakers.take();
        drop(state);
        wakers.wake();
    }

    /// [`update`](Self::update) for work that has stopped and gone well.
    #[inline]
    pub(super) fn succeed(&self) {
        self.end_user_waits(usize::MAX);
        let mut state = self.0.state.lock();
        state.order.get_or_insert_default().clear();
        if !matches!(state.outcome, Outcome::Known(_)) {
            state.outcome = Outcome::Known(Ok(()));
            self.0.succeeded.store(true, Ordering::Release);
        }
        let wakers = state.wakers.take();
        drop(state);
        wakers.wake();
    }

    /// Fails it if nothing else will give it an outcome.
    pub(super) fn abandon(&self) {
        let is_pending = matches!(self.0.state.lock().outcome, Outcome::Pending);
        if is_pending {
            self.update(None, Outcome::Known(Err(Error::Abandoned)));
        }
    }

    /// Counts `earlier` among its waits for the user, for as long as that needs the user.
    pub(super) fn inherit_user_wait(&self, earlier: &Self) {
        if !earlier.needs_user() {
            return;
        }
        let mut state = earlier.0.state.lock();
        if earlier.needs_user() {
            self.0.user_waits.fetch_add(1, Ordering::AcqRel);
            let dependents = &mut state.dependents;
            if dependents.len() == dependents.capacity() {
                dependents.retain(|dependent| dependent.strong_count() > 0);
                dependents.reserve(dependents.len());
            }
            dependents.push(Arc::downgrade(&self.0));
        }
    }

    /// Ends up to `count` of its waits for the user. If none is left, that ends one wait of each dependent.
    #[inline]
    pub(super) fn end_user_waits(&self, count: usize) {
        if !self.needs_user() {
            return;
        }
        let state = self.0.state.lock();
        if state.dependents.is_empty() {
            self.0.were_last_waits(count);
            return;
        }
        drop(state);
        // Only one thread at a time walks the dependents. Otherwise this walk could stop at a node that another has
        // reached first, and return while work beyond that node still counts as waiting for the user.
        let mut dropped = Vec::new();
        Process::current().exclusively(|| {
            let mut dependents = self.0.end_user_waits(count);
            while let Some(dependent) = dependents.pop() {
                let Some(node) = dependent.upgrade() else { continue };
                dependents.extend(node.end_user_waits(1));
                // An error's destructor is not run under the lock.
                dropped.extend(Arc::into_inner(node));
            }
        });
    }
}

impl Node {
    /// Ends up to `count` waits, and says whether none is left now.
    fn were_last_waits(&self, count: usize) -> bool {
        let fewer = |waits: usize| (waits > 0).then(|| waits.saturating_sub(count));
        let before = self.user_waits.fetch_update(Ordering::AcqRel, Ordering::Acquire, fewer);
        before.is_ok_and(|waits| waits <= count)
    }

    /// Returns the dependents if these were its last waits.
    fn end_user_waits(&self, count: usize) -> Vec<Weak<Self>> {
        match self.were_last_waits(count) {
            true => std::mem::take(&mut self.state.lock().dependents),
            false => Vec::new(),
        }
    }
}
