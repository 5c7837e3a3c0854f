//! Lists of wakers, which forget the futures that have been dropped.
//!
//! A [`Waiter`] leaves a [`Forwarder`] in each list in place of its task's waker. Dropping the waiter empties
//! the forwarder, which frees the task at once. The lists remove empty forwarders as they grow.

use std::collections::HashSet;
use std::sync::Arc;
use std::task::{Context, Poll, RawWaker, RawWakerVTable, Waker};

use super::atomic::{AtomicBool, Ordering};
use super::{Mutex, Process, contain_panic};

/// Who waits for some state. Fill it under that state's lock, and wake it after unlocking.
#[derive(Debug, Default)]
pub struct Wakers(Vec<Waker>);

impl Wakers {
    /// How far back to look for a waker that polls again. A full search would make many waiters quadratic.
    const RECENT: usize = 8;

    /// Adds a waker.
    pub fn register(&mut self, waker: &Waker) {
        if self.0.iter().rev().take(Self::RECENT).any(|known| known.will_wake(waker)) {
            return;
        }
        if self.0.len() == self.0.capacity() && self.0.len() > Self::RECENT {
            self.prune();
        }
        self.0.push(waker.clone());
    }

    /// Removes closed and repeated forwarders. Neither owns a task, so no user code runs under the caller's lock.
    #[cold]
    fn prune(&mut self) {
        let mut seen = HashSet::new();
        self.0.retain(|waker| match Forwarder::of(waker) {
            Some(forwarder) => !forwarder.is_closed() && seen.insert(waker.data()),
            None => true,
        });
        // Room for as many again, so that the cost for each waker is constant.
        self.0.shrink_to(2 * self.0.len());
        self.0.reserve(self.0.len());
    }

    /// Whether nobody waits.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Takes all wakers out.
    #[inline]
    #[must_use]
    pub fn take(&mut self) -> Self {
        std::mem::take(self)
    }

    /// Wakes them all.
    #[inline]
    pub fn wake(self) {
        if !self.is_empty() {
            self.wake_each();
        }
    }

    #[inline(never)]
    fn wake_each(self) {
        self.0.into_iter().for_each(|waker| contain_panic(|| waker.wake()));
    }
}

/// What a future holds so that the wakers it registered are forgotten when it is dropped.
///
/// It allocates when first polled. A clone is empty, since it belongs to another future.
#[derive(Debug, Default)]
pub struct Waiter(Option<Arc<Forwarder>>);

impl Waiter {
    /// Calls `poll` with a waker that stands for `cx`'s, until the result is ready or this is dropped.
    pub fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        // In a forked child, a thread that is gone may hold the old forwarder's lock.
        std::mem::forget(self.0.take_if(|forwarder| forwarder.process.has_forked()));
        let forwarder = self.0.get_or_insert_with(Forwarder::new);
        forwarder.set_task(Some(cx.waker().clone()));
        let polled = poll(&mut Context::from_waker(&Forwarder::waker(forwarder)));
        if polled.is_ready() {
            *self = Self::default();
        }
        polled
    }
}

impl Clone for Waiter {
    #[inline]
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl Drop for Waiter {
    #[inline]
    fn drop(&mut self) {
        if let Some(forwarder) = &self.0 {
            forwarder.close();
        }
    }
}

/// A waker that passes a wake-up on to the task that last polled its [`Waiter`].
#[derive(Debug)]
struct Forwarder {
    /// Taken by a wake-up. The poll that follows sets it again.
    task: Mutex<Option<Waker>>,
    closed: AtomicBool,
    process: Process,
}

/// A static has one address, by which a list can tell a forwarder from other wakers.
static VTABLE: RawWakerVTable = RawWakerVTable::new(
    |data| {
        // SAFETY: `data` is from `Arc::into_raw`, and the waker being cloned owns a count.
        unsafe { Arc::increment_strong_count(data.cast::<Forwarder>()) };
        RawWaker::new(data, &VTABLE)
    },
    // SAFETY: the waker is consumed, and hands over its count.
    |data| unsafe { Arc::from_raw(data.cast::<Forwarder>()) }.wake(),
    // SAFETY: the borrowed waker's count keeps the forwarder alive.
    |data| unsafe { &*data.cast::<Forwarder>() }.wake(),
    // SAFETY: the waker is dropped, and hands over its count.
    |data| drop(unsafe { Arc::from_raw(data.cast::<Forwarder>()) }),
);

impl Forwarder {
    fn new() -> Arc<Self> {
        Arc::new(Self { task: Mutex::default(), closed: false.into(), process: Process::current() })
    }

    fn waker(this: &Arc<Self>) -> Waker {
        // SAFETY: `VTABLE` treats the pointer as one count of an `Arc<Forwarder>`, which is `Send` and `Sync`.
        unsafe { Waker::new(Arc::into_raw(Arc::clone(this)).cast(), &VTABLE) }
    }

    fn of(waker: &Waker) -> Option<&Self> {
        // SAFETY: only a forwarder's waker has this table, and its count lasts as long as the borrow.
        std::ptr::eq(waker.vtable(), &VTABLE).then(|| unsafe { &*waker.data().cast::<Self>() })
    }

    /// Gives back the former waker, whose destructor is user code and so must run outside the lock.
    fn set_task(&self, task: Option<Waker>) -> Option<Waker> {
        std::mem::replace(&mut *self.task.lock(), task)
    }

    fn wake(&self) {
        if let Some(task) = self.set_task(None) {
            task.wake();
        }
    }

    fn close(&self) {
        // In a forked child, a thread that is gone may hold the lock.
        if !self.process.has_forked() {
            let task = self.set_task(None);
            self.closed.store(true, Ordering::Release);
            drop(task);
        }
    }

    fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Acquire)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::sync::atomic::AtomicUsize;
    use std::task::Wake;

    use super::*;

    #[derive(Default)]
    struct Task(AtomicUsize);

    impl Wake for Task {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Ordering::Relaxed);
        }
    }

    fn park(waiter: &mut Waiter, task: &Arc<Task>, list: &mut Wakers) {
        let waker = Waker::from(Arc::clone(task));
        _ = waiter.poll(&mut Context::from_waker(&waker), |cx| {
            list.register(cx.waker());
            Poll::<()>::Pending
        });
    }

    #[test]
    fn dropped_waiters_leave_the_list_and_a_live_one_stays() {
        let (mut list, mut live) = (Wakers::default(), Waiter::default());
        let [kept, gone] = [(); 2].map(|()| Arc::<Task>::default());
        park(&mut live, &kept, &mut list);
        (0..10_000).for_each(|_| park(&mut Waiter::default(), &gone, &mut list));
        assert_eq!(Arc::strong_count(&gone), 1);
        assert!(list.0.len() <= 32);
        list.wake();
        assert_eq!([kept, gone].map(|task| task.0.load(Ordering::Relaxed)), [1, 0]);
    }

    #[test]
    fn waiters_that_poll_in_turn_do_not_pile_up_and_wake_their_last_task() {
        let (mut list, mut waiters) = (Wakers::default(), vec![Waiter::default(); 100]);
        let [former, last] = [(); 2].map(|()| Arc::<Task>::default());
        for task in [&former; 100].into_iter().chain([&last]) {
            waiters.iter_mut().for_each(|waiter| park(waiter, task, &mut list));
        }
        assert!(list.0.len() <= 400);
        list.wake();
        assert_eq!([former, last].map(|task| task.0.load(Ordering::Relaxed)), [0, 100]);
    }
}
