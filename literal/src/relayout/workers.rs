//! The threads that share a large copy with its caller.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rayon_core::{ThreadBuilder, ThreadPool, ThreadPoolBuilder};

use crate::sync::lock;

/// How long a caller polls for its helpers' last tasks before it sleeps: about one task.
const POLL_TIME: Duration = Duration::from_micros(50);

/// A private pool of threads that help their caller.
///
/// The threads start on first use and sleep when idle. If they cannot be started, or were left
/// behind by a fork, callers do all the work themselves. Any number of callers may share a pool,
/// and dropping it never blocks.
#[derive(Debug)]
pub struct Workers {
    threads: usize,
    on_start: fn(),
    /// The process that first asked for helpers, or zero.
    owner: AtomicU32,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    pool: Option<Arc<ThreadPool>>,
    helpers: Option<Arc<Helpers>>,
    is_shut_down: bool,
}

/// The threads that have been started, so that they can be joined.
#[derive(Debug, Default)]
struct Helpers {
    /// Their handles, and how many of them are still serving the pool.
    threads: Mutex<(Vec<JoinHandle<()>>, usize)>,
    left: Condvar,
}

impl Helpers {
    fn start(self: &Arc<Self>, helper: ThreadBuilder) -> std::io::Result<()> {
        let (handles, serving) = &mut *lock(&self.threads);
        // A pool that could start only some of its threads leaves finished ones.
        handles.retain(|handle| !handle.is_finished());
        let this = Arc::clone(self);
        let name = format!("bufferry-copy{}", helper.index());
        handles.push(thread::Builder::new().name(name).spawn(move || {
            helper.run();
            lock(&this.threads).1 -= 1;
            this.left.notify_all();
        })?);
        *serving += 1;
        Ok(())
    }

    fn join(&self, deadline: Option<Instant>) -> bool {
        let patience =
            deadline.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
        let waited =
            self.left.wait_timeout_while(lock(&self.threads), patience, |threads| threads.1 > 0);
        let (handles, serving) = &mut *waited.unwrap_or_else(PoisonError::into_inner).0;
        if *serving == 0 {
            handles.drain(..).for_each(|handle| _ = handle.join());
        }
        *serving == 0
    }
}

impl Workers {
    /// A pool in which up to `threads` threads, the caller among them, work on one copy.
    ///
    /// Zero counts as one.
    pub const fn new(threads: usize) -> Self {
        let threads = if threads == 0 { 1 } else { threads };
        let state = State { pool: None, helpers: None, is_shut_down: false };
        Self { threads, on_start: || (), owner: AtomicU32::new(0), state: Mutex::new(state) }
    }

    /// Makes each thread call `prepare` when it starts.
    #[doc(hidden)]
    #[must_use]
    pub const fn on_start(mut self, prepare: fn()) -> Self {
        self.on_start = prepare;
        self
    }

    /// A pool without helpers, which costs nothing to make.
    pub const fn serial() -> Self {
        Self::new(1)
    }

    /// The most threads that work on one copy, counting the caller.
    pub const fn threads(&self) -> usize {
        self.threads
    }

    /// Calls `task` once with each index below `count`, and returns when all calls have.
    ///
    /// The caller claims indices as its helpers do, so it only ever waits for calls that are
    /// running. It runs no other work meanwhile, even if it belongs to a rayon pool.
    ///
    /// # Panics
    ///
    /// If a call panics, the panic resumes here once no call is running. Indices may be skipped.
    #[doc(hidden)]
    pub fn for_each(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        let helpers = self.threads.min(count).saturating_sub(1);
        let Some(pool) = (helpers > 0).then(|| self.pool()).flatten() else {
            return (0..count).for_each(task);
        };
        // SAFETY: this only erases a lifetime from a raw pointer; `Loop::work` says when it is used.
        let task = unsafe { std::mem::transmute::<*const Task<'_>, *const Task<'static>>(task) };
        let shared = Arc::new(Loop {
            task,
            count,
            next: AtomicUsize::new(0),
            unfinished: AtomicUsize::new(count),
            first_panic: Mutex::new(None),
            finished: Condvar::new(),
        });
        // Nothing unwinds between here and the end of `wait`, so `task` outlives its calls.
        for _ in 0..helpers {
            let shared = Arc::clone(&shared);
            pool.spawn(move || shared.work());
        }
        shared.work();
        if let Some(payload) = shared.wait() {
            panic::resume_unwind(payload);
        }
    }

    /// Stops the threads and joins them, and says whether they all ended before the deadline.
    ///
    /// Calls in progress finish first. Later callers do all the work themselves.
    #[doc(hidden)]
    pub fn shut_down(&self, deadline: Option<Instant>) -> bool {
        if self.is_inherited() {
            return true;
        }
        let mut state = lock(&self.state);
        (state.pool, state.is_shut_down) = (None, true);
        let helpers = state.helpers.clone();
        drop(state);
        helpers.is_none_or(|helpers| helpers.join(deadline))
    }

    /// Starts the threads if need be. After a failure the next caller tries again.
    fn pool(&self) -> Option<Arc<ThreadPool>> {
        if self.is_inherited() {
            return None;
        }
        let state = &mut *lock(&self.state);
        if state.pool.is_none() && !state.is_shut_down {
            let helpers = state.helpers.get_or_insert_default();
            let prepare = self.on_start;
            let builder = ThreadPoolBuilder::new().num_threads(self.threads - 1);
            let builder = builder.start_handler(move |_| prepare());
            let built = builder.spawn_handler(|helper| helpers.start(helper)).build();
            state.pool = built.ok().map(Arc::new);
        }
        state.pool.clone()
    }

    /// Whether this is a forked child, which has the pool's locks but not the threads that hold
    /// them. The system call is nothing beside waking a helper.
    fn is_inherited(&self) -> bool {
        let process = std::process::id();
        let owner = self.owner.compare_exchange(0, process, Ordering::SeqCst, Ordering::SeqCst);
        owner.is_err_and(|owner| owner != process)
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        if *self.owner.get_mut() != 0 && self.is_inherited() {
            // Telling the threads to stop would take their locks.
            let state = self.state.get_mut().unwrap_or_else(PoisonError::into_inner);
            std::mem::forget((state.pool.take(), state.helpers.take()));
        }
    }
}

type Task<'a> = dyn Fn(usize) + Sync + 'a;
type Panic = Box<dyn Any + Send>;

/// One call of [`Workers::for_each`]. A helper that starts late finds nothing left to claim.
struct Loop {
    task: *const Task<'static>,
    count: usize,
    next: AtomicUsize,
    unfinished: AtomicUsize,
    /// Its lock also orders `finished` with `unfinished`.
    first_panic: Mutex<Option<Panic>>,
    finished: Condvar,
}

// SAFETY: `task` stands for a shared reference to a `Sync` closure; the other fields are `Send`.
unsafe impl Send for Loop {}
// SAFETY: as for `Send`.
unsafe impl Sync for Loop {}

impl Loop {
    fn claim(&self) -> Option<usize> {
        let advance = |index| (index < self.count).then(|| index + 1);
        self.next.fetch_update(Ordering::Relaxed, Ordering::Relaxed, advance).ok()
    }

    fn work(&self) {
        while let Some(index) = self.claim() {
            // SAFETY: `index` is unfinished, so the caller that lent `task` is still waiting.
            let call = || unsafe { (*self.task)(index) };
            if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(call)) {
                self.keep_first(payload);
            }
            if self.unfinished.fetch_sub(1, Ordering::Release) == 1 {
                drop(self.first_panic.lock());
                self.finished.notify_one();
            }
        }
    }

    fn keep_first(&self, payload: Panic) {
        let mut first = lock(&self.first_panic);
        match *first {
            None => *first = Some(payload),
            // Its destructor could panic too, and unwind past the wait.
            Some(_) => std::mem::forget(payload),
        }
    }

    fn wait(&self) -> Option<Panic> {
        let running = || self.unfinished.load(Ordering::Acquire) > 0;
        let start = Instant::now();
        while running() && start.elapsed() < POLL_TIME {
            std::hint::spin_loop();
        }
        let guard = self.finished.wait_while(lock(&self.first_panic), |_| running());
        guard.unwrap_or_else(PoisonError::into_inner).take()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn shutting_down_waits_for_the_helpers_and_leaves_the_work_to_callers() {
        let workers = Workers::new(3);
        let (running, finish) = (Barrier::new(4), Barrier::new(4));
        thread::scope(|scope| {
            scope.spawn(|| workers.for_each(3, &|_| _ = (running.wait(), finish.wait())));
            running.wait();
            let has_ended = workers.shut_down(Some(Instant::now()));
            finish.wait();
            assert!(!has_ended);
            assert!(workers.shut_down(None));
        });
        let (caller, calls) = (thread::current().id(), AtomicUsize::new(0));
        workers.for_each(100, &|_| {
            assert_eq!(thread::current().id(), caller);
            calls.fetch_add(1, Ordering::Relaxed);
        });
        assert_eq!(calls.into_inner(), 100);
        assert!(lock(&workers.state).pool.is_none());
    }
}
