//! Runs futures: on the caller's thread, or as tasks on a [`WorkQueue`].
//!
//! Waking a task only queues it, so a chain of any length resolves without recursion.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use super::sync::thread_local;
use super::{Condvar, Mutex, WorkQueue, contain_panic};

struct Task {
    state: Mutex<State>,
    queue: WorkQueue,
}

struct State {
    /// Taken out while it is polled, so that a future that panics is dropped and fails what it promised.
    future: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
    /// Only a waiting task is queued by a wake-up. Any other is queued already, being polled, or finished.
    is_waiting: bool,
    /// It has been woken since its last poll began.
    is_woken: bool,
}

impl Task {
    fn new(queue: &WorkQueue, future: impl Future<Output = ()> + Send + 'static) -> Arc<Self> {
        let state = State { future: Some(Box::pin(future)), is_waiting: false, is_woken: false };
        Arc::new(Self { state: Mutex::new(state), queue: queue.clone() })
    }

    fn schedule(self: Arc<Self>) {
        self.queue.clone().push(move || self.run());
    }

    fn run(self: Arc<Self>) {
        if self.poll() {
            self.schedule();
        }
    }

    /// Says whether the task was woken meanwhile, and so has to be polled again.
    fn poll(self: &Arc<Self>) -> bool {
        let mut state = self.state.lock();
        state.is_woken = false;
        let Some(mut future) = state.future.take() else { return false };
        drop(state);
        let waker = Waker::from(Arc::clone(self));
        if future.as_mut().poll(&mut Context::from_waker(&waker)).is_ready() {
            return false;
        }
        let mut state = self.state.lock();
        (state.future, state.is_waiting) = (Some(future), !state.is_woken);
        state.is_woken
    }
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        let mut state = self.state.lock();
        state.is_woken = true;
        let was_waiting = std::mem::take(&mut state.is_waiting);
        drop(state);
        if was_waiting {
            self.schedule();
        }
    }
}

impl WorkQueue {
    /// Runs a future on this queue's thread.
    pub fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) {
        Task::new(self, future).schedule();
    }

    /// Runs a future on the caller's thread until it first has to wait, and on this queue's from then on.
    pub fn spawn_started(&self, future: impl Future<Output = ()> + Send + 'static) {
        let task = Task::new(self, future);
        contain_panic(|| task.run());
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

/// Asks again and again, for at most `time`. That answers sooner than a sleep, but keeps a core busy.
pub fn poll_for<T>(time: Duration, mut ask: impl FnMut() -> Option<T>) -> Option<T> {
    /// After this long it yields between two asks, in case the thread that it waits for needs this core.
    const SPIN: Duration = Duration::from_micros(20);
    let started = Instant::now();
    loop {
        if let Some(answer) = ask() {
            return Some(answer);
        }
        match started.elapsed() {
            waited if waited >= time || cfg!(loom) => return None,
            waited if waited >= SPIN => std::thread::yield_now(),
            _ => std::hint::spin_loop(),
        }
    }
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
