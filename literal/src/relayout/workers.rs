//! The threads that share a large copy with its caller.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use rayon_core::{ThreadPool, ThreadPoolBuilder};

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
    /// The process that first asked for helpers, or zero.
    owner: AtomicU32,
    pool: OnceLock<Option<ThreadPool>>,
}

impl Workers {
    /// A pool in which up to `threads` threads, the caller among them, work on one job.
    ///
    /// Zero counts as one.
    pub const fn new(threads: usize) -> Self {
        let threads = if threads == 0 { 1 } else { threads };
        Self { threads, owner: AtomicU32::new(0), pool: OnceLock::new() }
    }

    /// A pool without helpers, which costs nothing to make.
    pub const fn serial() -> Self {
        Self::new(1)
    }

    /// The most threads that work on one job, counting the caller.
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
        // SAFETY: this only erases a lifetime from a raw pointer; `Job::work` says when it is used.
        let task = unsafe { std::mem::transmute::<*const Task<'_>, *const Task<'static>>(task) };
        let job = Arc::new(Job {
            task,
            count,
            next: AtomicUsize::new(0),
            unfinished: AtomicUsize::new(count),
            first_panic: Mutex::new(None),
            finished: Condvar::new(),
        });
        // Nothing unwinds between here and the end of `wait`, so `task` outlives its calls.
        for _ in 0..helpers {
            let job = Arc::clone(&job);
            pool.spawn(move || job.work());
        }
        job.work();
        if let Some(payload) = job.wait() {
            panic::resume_unwind(payload);
        }
    }

    fn pool(&self) -> Option<&ThreadPool> {
        let start = || {
            ThreadPoolBuilder::new()
                .num_threads(self.threads - 1)
                .thread_name(|index| format!("bufferry-copy{index}"))
                .build()
                .ok()
        };
        if self.is_inherited() { None } else { self.pool.get_or_init(start).as_ref() }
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
        if self.pool.get().is_some() && self.is_inherited() {
            // Telling the threads to stop would take their locks.
            std::mem::forget(self.pool.take());
        }
    }
}

type Task<'a> = dyn Fn(usize) + Sync + 'a;
type Panic = Box<dyn Any + Send>;

/// One call of [`Workers::for_each`]. A helper that starts late finds nothing left to claim.
struct Job {
    task: *const Task<'static>,
    count: usize,
    next: AtomicUsize,
    unfinished: AtomicUsize,
    /// Its lock also orders `finished` with `unfinished`.
    first_panic: Mutex<Option<Panic>>,
    finished: Condvar,
}

// SAFETY: `task` stands for a shared reference to a `Sync` closure; the other fields are `Send`.
unsafe impl Send for Job {}
// SAFETY: as for `Send`.
unsafe impl Sync for Job {}

impl Job {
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
        let mut first = self.first_panic.lock().unwrap_or_else(PoisonError::into_inner);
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
        let guard = self.first_panic.lock().unwrap_or_else(PoisonError::into_inner);
        let guard = self.finished.wait_while(guard, |_| running());
        guard.unwrap_or_else(PoisonError::into_inner).take()
    }
}
