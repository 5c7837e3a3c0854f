//! The sizes at which the engine changes method.

use super::Workers;
use super::kernels::Kernels;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// The kernels and thresholds of a plan. They affect only speed, and tests shrink them so that
/// small arrays take every path.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tuning {
    pub kernels: &'static Kernels,
    /// The bytes at which a block stops growing: it and the next fit a second-level cache.
    pub block: usize,
    /// The fewest bytes that are worth a task. Waking a helper costs about as much as moving them.
    pub task: usize,
    /// The size from which an array would push itself out of the cache, so writes bypass it.
    pub stream_from: usize,
    /// How many sub-byte elements are held unpacked between reordering and packing. A transpose
    /// may hold four times as many.
    pub unpacked: usize,
}

impl Tuning {
    pub fn native() -> Self {
        Self {
            kernels: Kernels::best(),
            block: 64 * KIB,
            task: 256 * KIB,
            stream_from: 8 * MIB,
            unpacked: 512 * KIB,
        }
    }
}

/// How one job is to be run.
#[derive(Clone, Copy)]
pub(super) struct Runner<'a> {
    pub tuning: &'a Tuning,
    pub workers: &'a Workers,
    /// Whether writes should bypass the cache.
    pub stream: bool,
}

impl Runner<'_> {
    /// Calls `task` on ranges that cover `0..items`, on as many threads as `bytes` of work merit.
    pub fn share(&self, items: usize, bytes: usize, task: impl Fn(std::ops::Range<usize>) + Sync) {
        // Several tasks to a thread even out helpers that start late or are preempted.
        const TASKS_PER_THREAD: usize = 8;
        let run = |items| {
            task(items);
            if self.stream {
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
