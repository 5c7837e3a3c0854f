//! The thread on which a device calls its client back.
//!
//! It is not the library's callback thread, since a PJRT callback may wait for anything, even for a later callback.
//! One that is about to wait [steps aside](step_aside), and a new thread takes over.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;
use std::{fmt, thread};

use crate::sync::lock;
use crate::xla_abi::Status;

/// How long an idle thread stays, so that steady work does not pay for a new one each time.
const LINGER: Duration = Duration::from_secs(2);

thread_local! {
    static SERVING: RefCell<Option<Arc<Callbacks>>> = const { RefCell::new(None) };
}

#[derive(Default)]
pub(super) struct Callbacks {
    queue: Mutex<Queue>,
    added: Condvar,
}

#[derive(Default)]
struct Queue {
    woken: VecDeque<Arc<Task>>,
    is_served: bool,
}

type Callback = Box<dyn FnOnce() + Send>;

struct Task {
    /// `None` once it has given its callback.
    due: Mutex<Option<Pin<Box<dyn Future<Output = Callback> + Send>>>>,
    callbacks: Arc<Callbacks>,
}

impl Callbacks {
    /// Calls `callback` with the result of `due`.
    pub fn call_when<T: Send + 'static>(
        self: &Arc<Self>,
        due: impl Future<Output = T> + Send + 'static,
        callback: impl FnOnce(T) + Send + 'static,
    ) {
        let due = async move {
            let result = due.await;
            Box::new(move || callback(result)) as Callback
        };
        Arc::new(Task { due: Mutex::new(Some(Box::pin(due))), callbacks: Arc::clone(self) }).wake();
    }

    /// If no thread can be started the caller serves the queue, since its waiters would hang otherwise.
    fn ensure_served(self: &Arc<Self>, mut queue: MutexGuard<'_, Queue>) {
        let was_served = std::mem::replace(&mut queue.is_served, true);
        drop(queue);
        if was_served {
            return self.added.notify_one();
        }
        let (builder, this) =
            (thread::Builder::new().name("bufferry-pjrt".into()), Arc::clone(self));
        if builder.spawn(move || this.serve(LINGER)).is_err() {
            self.serve(Duration::ZERO);
        }
    }

    fn serve(self: &Arc<Self>, linger: Duration) {
        let outer = SERVING.replace(Some(Arc::clone(self)));
        while SERVING.with_borrow(Option::is_some)
            && let Some(task) = self.next(linger)
        {
            _ = Status::catch(|| {
                task.run();
                Ok(())
            });
        }
        SERVING.set(outer);
    }

    fn next(&self, linger: Duration) -> Option<Arc<Task>> {
        let waited = self
            .added
            .wait_timeout_while(lock(&self.queue), linger, |queue| queue.woken.is_empty());
        let mut queue = waited.unwrap_or_else(PoisonError::into_inner).0;
        queue.is_served = !queue.woken.is_empty();
        queue.woken.pop_front()
    }
}

/// If the caller is a callback, lets later ones run beside it.
pub(super) fn step_aside() {
    if let Ok(Some(callbacks)) = SERVING.try_with(RefCell::take) {
        callbacks.ensure_served({
            let mut queue = lock(&callbacks.queue);
            queue.is_served = false;
            queue
        });
    }
}

impl Task {
    fn run(self: Arc<Self>) {
        let waker = Waker::from(Arc::clone(&self));
        let Ok(mut due) = self.due.lock() else { return };
        let polled = due.as_mut().map(|due| due.as_mut().poll(&mut Context::from_waker(&waker)));
        if let Some(Poll::Ready(callback)) = polled {
            *due = None;
            drop(due);
            callback();
        }
    }
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        let callbacks = Arc::clone(&self.callbacks);
        let mut queue = lock(&callbacks.queue);
        queue.woken.push_back(self);
        callbacks.ensure_served(queue);
    }
}

impl fmt::Debug for Callbacks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Callbacks").finish_non_exhaustive()
    }
}
