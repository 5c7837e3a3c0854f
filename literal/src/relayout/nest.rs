//! A strided copy of any rank, and the choice of a kernel for it.

use smallvec::SmallVec;

use super::blocks::Blocks;
use super::copy::{Ends, copy_bytes};
use super::kernels::{Kernels, Lookahead, Loop, Plane, PlaneKernel, STRIDED, suits_vectors};
use super::runner::Runner;

/// Loops, innermost first.
pub(super) type Loops = SmallVec<[Loop; 8]>;

/// The widest element that kernels move as one.
const MAX_WIDTH: usize = 16;

/// A copy of elements of `width` bytes, with its loops in the order of the destination's memory.
#[derive(Debug)]
pub(super) struct Nest {
    pub ends: Ends,
    pub width: usize,
    pub loops: Loops,
}

impl Nest {
    /// Brings loops in any order into the simplest equivalent form.
    pub fn new(mut ends: Ends, mut width: usize, mut loops: Loops) -> Self {
        loops.retain(|each| each.extent > 1);
        for each in loops.iter_mut().filter(|each| each.dst < 0) {
            let last = each.extent as isize - 1;
            ends = ends.offset(last * each.src, last * each.dst);
            (each.src, each.dst) = (-each.src, -each.dst);
        }
        loops.sort_unstable_by_key(|each| each.dst);
        loops.dedup_by(|outer, inner| {
            let turn = |stride: isize| stride.checked_mul(inner.extent as isize);
            let merges = turn(inner.src) == Some(outer.src) && turn(inner.dst) == Some(outer.dst);
            if merges {
                inner.extent *= outer.extent;
            }
            merges
        });
        if let Some(run) = dense_run(width, &loops)
            && run <= MAX_WIDTH
            && run.is_power_of_two()
        {
            width = run;
            loops.remove(0);
        }
        Self { ends, width, loops }
    }

    pub fn bytes(&self) -> usize {
        self.loops.iter().fold(self.width, |bytes, each| bytes * each.extent)
    }

    /// The bytes of the innermost loop, if it is dense on both sides.
    pub fn dense_run(&self) -> Option<usize> {
        dense_run(self.width, &self.loops)
    }

    /// Whether all elements are one dense run on both sides.
    #[inline]
    pub fn is_one_run(&self) -> bool {
        self.loops.is_empty() || self.loops.len() == 1 && self.dense_run().is_some()
    }

    /// Copies every element.
    ///
    /// # Safety
    ///
    /// Every element must be readable in the source and writable in the destination. Those in the
    /// destination must overlap neither each other nor the source.
    pub unsafe fn copy(&self, runner: Runner) {
        let bytes = self.bytes();
        // SAFETY: each of these touches the nest's elements and no others.
        unsafe {
            if self.is_one_run() {
                copy_bytes(self.ends, bytes, runner);
            } else if bytes <= runner.tuning.block {
                let kernel = Kernel::choose(self.width, &self.loops, runner.tuning.kernels);
                kernel.copy(self.ends, &self.loops, &mut Lookahead::idle());
            } else {
                Blocks::new(self, runner).copy();
            }
        }
    }

    /// Writes zeros to the elements that the `dst` strides of `loops` reach.
    ///
    /// # Safety
    ///
    /// Those elements must be writable, and must not overlap.
    pub unsafe fn zero(dst: *mut u8, width: usize, mut loops: Loops, runner: Runner) {
        static ZEROS: [u8; 4096] = [0; _];
        loops.iter_mut().for_each(|each| each.src = each.dst);
        let mut nest = Self::new(Ends { src: dst, dst }, width, loops);
        let run = nest.dense_run();
        let outer = usize::from(run.is_some());
        nest.loops[outer..].iter_mut().for_each(|each| each.src = 0);
        nest.ends.src = ZEROS.as_ptr();
        // SAFETY: the caller vouches for the destination. A copy reads one run or element of `ZEROS`.
        unsafe {
            match run {
                Some(run) if run > ZEROS.len() => {
                    for_each_step(nest.ends, &nest.loops[1..], &mut |at| {
                        at.dst.write_bytes(0, run)
                    });
                }
                _ => nest.copy(runner),
            }
        }
    }
}

fn dense_run(width: usize, loops: &[Loop]) -> Option<usize> {
    let inner = loops.first()?;
    (inner.src == width as isize && inner.dst == inner.src).then_some(width * inner.extent)
}

/// A plane kernel, and which two loops of a nest it takes.
#[derive(Clone, Copy)]
pub(super) struct Kernel {
    run: PlaneKernel,
    inner: usize,
    outer: usize,
}

impl Kernel {
    /// The choice stays valid for loops with other extents, and the same dense strides.
    pub fn choose(width: usize, loops: &[Loop], kernels: &Kernels) -> Self {
        // A loop this short costs more to enter than to run.
        const SHORT: usize = 8;
        let by_width = width.ilog2() as usize;
        // The innermost loop that is not short, or else the longest.
        let long_except = |taken| {
            let others = (0..loops.len()).filter(|&i| i != taken);
            others.min_by_key(|&i| SHORT.saturating_sub(loops[i].extent)).unwrap_or(loops.len())
        };
        if dense_run(width, loops).is_some() {
            return Self { run: kernels.runs, inner: 0, outer: long_except(0) };
        }
        if loops[0].dst == width as isize
            && let Some(outer) = loops.iter().position(|each| each.src == width as isize)
            && suits_vectors(width, loops[0], loops[outer])
        {
            return Self { run: kernels.transpose[by_width], inner: 0, outer };
        }
        let inner = long_except(loops.len());
        Self { run: STRIDED[by_width], inner, outer: long_except(inner) }
    }

    /// Takes dense runs past the cache, in the order of the destination.
    pub fn bypassing(kernels: &Kernels) -> Self {
        Self { run: kernels.bypass_runs, inner: 0, outer: 1 }
    }

    /// Copies the elements that `loops` reach from `ends`.
    ///
    /// # Safety
    ///
    /// As for [`Nest::copy`], with loops that this kernel was chosen for.
    pub unsafe fn copy(self, ends: Ends, loops: &[Loop], ahead: &mut Lookahead) {
        let (inner, outer) = (loops[self.inner], *loops.get(self.outer).unwrap_or(&Loop::ONCE));
        let others = (0..loops.len()).filter(|&i| i != self.inner && i != self.outer);
        let others: Loops = others.map(|i| loops[i]).filter(|each| each.extent > 1).collect();
        for_each_step(ends, &others, &mut |Ends { src, dst }| {
            // SAFETY: the plane is part of the nest, and `choose` matched its strides.
            unsafe { (self.run)(&Plane { src, dst, inner, outer }, ahead) }
        });
    }
}

/// Calls `visit` with the addresses at each step of `loops`.
pub(super) fn for_each_step(mut ends: Ends, loops: &[Loop], visit: &mut impl FnMut(Ends)) {
    let Some((outer, inner)) = loops.split_last() else { return visit(ends) };
    for _ in 0..outer.extent {
        if inner.is_empty() {
            visit(ends);
        } else {
            for_each_step(ends, inner, visit);
        }
        ends = ends.offset(outer.src, outer.dst);
    }
}
