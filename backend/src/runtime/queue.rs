//! A queue of jobs with one thread, which exists only while there is work.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{fmt, io};

use super::sync::{spawn, thread_local};
use super::{Condvar, Mutex, MutexGuard, Process, contain_panic};

/// How long an idle thread stays, so that steady work does not pay for a new one each time.
const LINGER: Duration = Duration::from_secs(2);

type Job = Box<dyn FnOnce() + Send>;

thread_local! {
    #[allow(clippy::missing_const_for_thread_local, reason = "loom has no `const` form")]
    static SERVING: Cell<Option<&'static str>> = Cell::new(None);
}

/// Runs jobs one at a time, in order. Jobs still run after the last handle is dropped.
#[derive(Clone)]
pub struct WorkQueue(Arc<Handle>);

struct Handle(Arc<Shared>);

/// Sees a queue for as long as it has a handle or a job.
#[derive(Clone, Debug)]
pub(crate) struct QueueWatch(Weak<Shared>);

struct Shared {
    name: &'static str,
    process: Process,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    /// A thread is serving the queue: its own, or a caller of `push`.
    has_thread: bool,
    asleep: bool,
    /// The thread leaves as soon as it runs out of jobs.
    closing: bool,
}

impl WorkQueue {
    /// An empty queue whose thread will have this name.
    pub fn new(name: &'static str) -> Self {
        let shared = Shared {
            name,
            process: Process::current(),
            state: Mutex::default(),
            changed: Condvar::default(),
        };
        Self(Arc::new(Handle(Arc::new(shared))))
    }

    /// Adds a job. If no thread can be started the caller serves the queue, since its waiters would hang otherwise.
    ///
    /// So hold no lock that a job may take.
    pub fn push(&self, job: impl FnOnce() + Send + 'static) {
        let shared = &self.0.0;
        if shared.process.has_forked() {
            return std::mem::forget(job);
        }
        let mut state = shared.state.lock();
        let started = state.has_thread || shared.start_thread().is_ok();
        state.has_thread = true;
        shared.add(state, Box::new(job));
        if !started {
            shared.serve_on_caller();
        }
    }

    /// Adds a job, or hands it back if no thread can be started. All earlier jobs have then run.
    pub fn try_push(&self, job: Job) -> Result<(), (Job, io::Error)> {
        let shared = &self.0.0;
        if shared.process.has_forked() {
            std::mem::forget(job);
            return Ok(());
        }
        let mut state = shared.state.lock();
        if !state.has_thread {
            match shared.start_thread() {
                Ok(()) => state.has_thread = true,
                Err(error) => return Err((job, error)),
            }
        }
        shared.add(state, job);
        Ok(())
    }

    pub(crate) fn watch(&self) -> QueueWatch {
        QueueWatch(Arc::downgrade(&self.0.0))
    }

    /// Whether a job is waiting for its turn.
    pub fn has_jobs(&self) -> bool {
        !self.0.0.state.lock().jobs.is_empty()
    }

    /// Whether the caller is a job of this queue, or of its namesake on another device.
    pub fn is_current(&self) -> bool {
        SERVING.with(Cell::get) == Some(self.0.0.name)
    }

    /// Waits until the jobs have run and the thread has left, and says whether that happened in time.
    pub fn drain(&self, deadline: Instant) -> bool {
        let shared = &self.0.0;
        let mut state = shared.state.lock();
        state.closing = state.has_thread;
        shared.changed.notify_all();
        !shared.changed.wait_until(state, Some(deadline), |state| !state.has_thread).has_thread
    }
}

impl QueueWatch {
    pub fn is_gone(&self) -> bool {
        self.0.strong_count() == 0
    }

    pub fn is_of(&self, queue: &WorkQueue) -> bool {
        self.0.as_ptr() == Arc::as_ptr(&queue.0.0)
    }

    /// Runs `then` once the jobs that the queue has now have run.
    pub fn after_jobs(&self, then: impl FnOnce() + Send + 'static) {
        if let Some(shared) = self.0.upgrade() {
            let state = shared.state.lock();
            if state.has_thread {
                return shared.add(state, Box::new(then));
            }
        }
        then();
    }
}

impl Shared {
    fn start_thread(self: &Arc<Self>) -> io::Result<()> {
        let served = Arc::clone(self);
        spawn(self.name, move || served.serve())
    }

    fn add(&self, mut state: MutexGuard<'_, State>, job: Job) {
        state.jobs.push_back(job);
        let asleep = std::mem::take(&mut state.asleep);
        drop(state);
        if asleep {
            self.changed.notify_all();
        }
    }

    /// Stands in for the queue's thread, until the jobs run out or one can be started.
    #[cold]
    fn serve_on_caller(self: &Arc<Self>) {
        let outer = SERVING.with(|serving| serving.replace(Some(self.name)));
        let mut state = self.state.lock();
        loop {
            let Some(job) = state.jobs.pop_front() else {
                (state.has_thread, state.closing) = (false, false);
                break;
            };
            drop(state);
            contain_panic(job);
            state = self.state.lock();
            if !state.jobs.is_empty() && self.start_thread().is_ok() {
                break;
            }
        }
        drop(state);
        self.changed.notify_all();
        SERVING.with(|serving| serving.set(outer));
    }

    fn serve(&self) {
        SERVING.with(|serving| serving.set(Some(self.name)));
        while let Some(job) = self.next_job() {
            contain_panic(job);
        }
        self.changed.notify_all();
    }

    fn next_job(&self) -> Option<Job> {
        let mut state = self.state.lock();
        if state.jobs.is_empty() {
            state.asleep = true;
            let leave_at = Some(Instant::now() + LINGER);
            state = self
                .changed
                .wait_until(state, leave_at, |state| state.closing || !state.jobs.is_empty());
            state.asleep = false;
        }
        let job = state.jobs.pop_front();
        if job.is_none() {
            (state.has_thread, state.closing) = (false, false);
        }
        job
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if !self.0.process.has_forked() {
            self.0.state.lock().closing = true;
            self.0.changed.notify_all();
        }
    }
}

impl fmt::Debug for WorkQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("WorkQueue").field(&self.0.0.name).finish()
    }
}
