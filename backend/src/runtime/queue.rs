//! A queue of jobs with one thread, which exists only while there is work.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io};

use super::sync::{spawn, thread_local};
use super::{Condvar, Mutex, Process, contain_panic};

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

struct Shared {
    name: &'static str,
    process: Process,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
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

    /// Adds a job. If no thread can be started the caller runs it, since dropping it would hang its waiters.
    pub fn push(&self, job: impl FnOnce() + Send + 'static) {
        if let Err((job, _)) = self.try_push(Box::new(job)) {
            contain_panic(job);
        }
    }

    /// Adds a job, or hands it back if no thread can be started.
    pub fn try_push(&self, job: Job) -> Result<(), (Job, io::Error)> {
        let shared = &self.0.0;
        if shared.process.has_forked() {
            std::mem::forget(job);
            return Ok(());
        }
        let mut state = shared.state.lock();
        if !state.has_thread {
            let served = Arc::clone(shared);
            match spawn(shared.name, move || served.serve()) {
                Ok(()) => state.has_thread = true,
                Err(error) => return Err((job, error)),
            }
        }
        state.jobs.push_back(job);
        let asleep = std::mem::take(&mut state.asleep);
        drop(state);
        if asleep {
            shared.changed.notify_all();
        }
        Ok(())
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

impl Shared {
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
