//! The sizes at which the engine changes method.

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
    pub bypass_from: usize,
    /// How many bytes of host elements are held between two steps, such as reordering and packing.
    /// A transpose may hold four times as many.
    pub unpacked: usize,
}

impl Tuning {
    pub fn native() -> Self {
        Self {
            kernels: Kernels::best(),
            block: 64 * KIB,
            task: 256 * KIB,
            bypass_from: 8 * MIB,
            unpacked: 512 * KIB,
        }
    }
}
