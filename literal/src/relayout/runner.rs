//! Cuts one pass into tasks for the workers.

use super::Workers;
use super::tuning::Tuning;

/// How one pass is to be run.
#[derive(Clone, Copy)]
pub(super) struct Runner<'a> {
    pub tuning: &'a Tuning,
    pub workers: &'a Workers,
    /// Whether writes should bypass the cache.
    pub bypass: bool,
}

impl Runner<'_> {
    /// Calls `task` on ranges that cover `0..items`, on as many threads as `bytes` of work merit.
    pub fn share(&self, items: usize, bytes: usize, task: impl Fn(std::ops::Range<usize>) + Sync) {
        // Several tasks to a thread even out helpers that start late or are preempted.
        const TASKS_PER_THREAD: usize = 8;
        let run = |items| {
            task(items);
            if self.bypass {
                super::kernels::fence();
            }
        };
        let threads = self.workers.threads();
        let tasks = (bytes / self.tuning.task).min(threads.saturating_mul(TASKS_PER_THREAD));
        if threads == 1 || tasks.min(items) < 2 {
            return run(0..items);
        }
        let each = items.div_ceil(tasks);
        self.workers.for_each(items.div_ceil(each), &|i| run(i * each..items.min((i + 1) * each)));
    }
}
