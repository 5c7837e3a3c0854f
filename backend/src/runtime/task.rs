//! Runs futures: on the caller's thread, or as tasks on a [`WorkQueue`].
//!
//! Waking a task only queues it, so a chain of any length resolves without recursion.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Instant;

use super::atomic::{AtomicBool, Ordering};
use super::sync::thread_local;
use super::{Condvar, Mutex, WorkQueue, contain_panic};

struct Task {
    future: Mutex<Option<Pin<Box<dyn Future<Output = ()> + Send>>>>,
    queued: AtomicBool,
    queue: WorkQueue,
}

impl Task {
    fn new(queue: &WorkQueue, future: impl Future<Output = ()> + Send + 'static) -> Arc<Self> {
        Arc::new(Self {
            future: Mutex::new(Some(Box::pin(future))),
            queued: false.into(),
            queue: queue.clone(),
        })
    }

    fn poll(self: &Arc<Self>) {
        let waker = Waker::from(Arc::clone(self));
        let mut slot = self.future.lock();
        // Taken out, so that a future that panics is dropped and fails what it promised.
        let Some(mut future) = slot.take() else { return };
        if future.as_mut().poll(&mut Context::from_waker(&waker)).is_pending() {
            *slot = Some(future);
        }
    }
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        if !self.queued.swap(true, Ordering::AcqRel) {
            self.queue.clone().push(move || {
                self.queued.swap(false, Ordering::AcqRel);
                self.poll();
            });
        }
    }
}

impl WorkQueue {
    /// Runs a future on this queue's thread.
    pub fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) {
        Task::new(self, future).wake();
    }

    /// Runs a future on the caller's thread until it first has to wait, and on this queue's from then on.
    pub fn spawn_started(&self, future: impl Future<Output = ()> + Send + 'static) {
        let task = Task::new(self, future);
        contain_panic(|| task.poll());
    }
}

/// Lets the queue's other tasks run.
pub async fn yield_now() {
    let mut yielded = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

/// Counts wake-ups, so that nested waits on one thread cannot steal each other's.
#[derive(Default)]
struct Sleeper {
    wakes: Mutex<u64>,
    woken: Condvar,
}

impl Wake for Sleeper {
    fn wake(self: Arc<Self>) {
        *self.wakes.lock() += 1;
        self.woken.notify_all();
    }
}

thread_local! {
    static SLEEPER: Arc<Sleeper> = Arc::default();
}

/// Runs a future on the caller's thread.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    loop {
        if let Some(output) = block_on_until(future.as_mut(), None) {
            return output;
        }
    }
}

/// Runs a future on the caller's thread, or gives up at the deadline.
pub fn block_on_until<T>(future: impl Future<Output = T>, deadline: Option<Instant>) -> Option<T> {
    let mut future = pin!(future);
    // A thread that is exiting has lost its thread-locals.
    let sleeper = SLEEPER.try_with(Arc::clone).unwrap_or_default();
    let waker = Waker::from(Arc::clone(&sleeper));
    loop {
        let seen = *sleeper.wakes.lock();
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Some(output);
        }
        // Checked here, since a future that is woken again and again never lets the sleep time out.
        if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return None;
        }
        drop(sleeper.woken.wait_until(sleeper.wakes.lock(), deadline, |wakes| *wakes != seen));
    }
}
