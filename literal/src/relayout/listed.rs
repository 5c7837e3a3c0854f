//! A cuboid whose places on the host come from lists of indices.
//!
//! The loops that lie behind every list on the host make a *block*, which is a strided copy like any
//! other. The remaining loops are walked in the device's order, with a block at each step.

use std::ops::Range;
use std::ptr::copy_nonoverlapping;

use smallvec::SmallVec;

use super::Workers;
use super::copy::Ends;
use super::grid::{Cuboid, Grid};
use super::kernels::{LINE, prefetch_near};
use super::nest::{Loops, Nest};
use super::pass::{Direction, Pass};
use super::runner::Runner;

/// From this length, a run is worth all that a plain copy does to be fast.
const LONG_RUN: usize = 32 * LINE;
/// Blocks that interleave on the device are moved together, until they make runs of this length there.
const DEVICE_RUN: usize = 16 * LINE;
/// The hardware cannot guess a list, so the start of a block is fetched this many steps ahead.
const STEPS_AHEAD: usize = 8;

/// One loop of a cuboid. Strides are in bytes.
#[derive(Clone, Copy)]
struct Level {
    extent: usize,
    host: isize,
    device: isize,
    /// For a listed dimension: which it is, and how many entries of its list a step passes.
    list: Option<(usize, usize)>,
}

type Levels = SmallVec<[Level; 8]>;

/// Consecutive steps of the innermost loop of the walk.
#[derive(Clone, Copy)]
struct Steps<'a> {
    count: usize,
    host: isize,
    device: isize,
    level: Level,
    /// The entries from the first step's on, if the loop has a list. `level.host` is then the stride of an index.
    list: Option<&'a [usize]>,
}

impl Steps<'_> {
    /// The offsets of a step's block on the host and on the device.
    #[inline(always)]
    fn at(&self, step: usize) -> (isize, isize) {
        let entry = self.list.zip(self.level.list).map(|(list, (_, weight))| list[step * weight]);
        let host = self.level.host.wrapping_mul(entry.unwrap_or(step) as isize);
        (self.host.wrapping_add(host), self.device + step as isize * self.level.device)
    }
}

/// A cuboid of elements, ready to be moved.
pub(super) struct Listed<'a> {
    /// Its addresses are those of the cuboid's first slot, without what the lists add.
    pass: Pass<'a>,
    /// Each listed dimension, and the cuboid's first entry in its list.
    entries: SmallVec<[(usize, usize); 2]>,
    /// In the order of the host's memory, innermost first.
    block: Levels,
    /// In the order of the device's memory, innermost first. There is at least one.
    walk: Levels,
}

impl<'a> Listed<'a> {
    pub fn new(pass: Pass<'a>, grid: &Grid, cuboid: &Cuboid) -> Self {
        let strides = pass.plan.host.strides.byte_strides();
        let mut entries: SmallVec<_> = grid.listed_dimensions().map(|listed| (listed, 0)).collect();
        let mut levels = Levels::new();
        for (axis, range) in grid.axes.iter().zip(cuboid).rev() {
            let list = grid.list_of(axis);
            for (dimension, entry) in &mut entries {
                *entry += weight_in(list, *dimension) * range.start;
            }
            let host = list.map_or(axis.host, |(dimension, _)| strides[dimension]);
            let device = axis.slots.wrapping_mul(pass.plan.width) as isize;
            levels.push(Level { extent: range.len(), host, device, list });
        }
        levels.retain(|level| level.extent > 1);
        let listed = levels.iter().filter(|level| level.list.is_some());
        let nearest = listed.map(|level| level.host.unsigned_abs()).min().unwrap_or(usize::MAX);
        let (mut block, mut walk): (Levels, Levels) =
            levels.into_iter().partition(|level| level.host.unsigned_abs() < nearest);
        block.sort_unstable_by_key(|level| level.host.unsigned_abs());
        if walk.is_empty() {
            walk.push(Level { extent: 1, host: 0, device: isize::MAX, list: None });
        }
        Self { pass, entries, block, walk }
    }

    /// Moves every element.
    ///
    /// # Safety
    ///
    /// As for [`Pass::run`], for the cuboid's slots.
    pub unsafe fn copy(&self) {
        let (runner, inner) = (self.pass.runner, self.walk[0]);
        let count: usize = self.walk.iter().map(|level| level.extent).product();
        let block_len = self.len_of(&self.block);
        let interleave = inner.device < LINE as isize && block_len >= LINE;
        let copy = |numbers, runner: Runner| {
            // SAFETY: tasks have different steps, and steps write different elements.
            unsafe {
                match interleave {
                    true => self.copy_interleaved(numbers, runner),
                    false => self.copy_blocks(numbers, runner),
                }
            }
        };
        if !interleave && block_len / runner.tuning.task >= runner.workers.threads() {
            return copy(0..count, runner);
        }
        // Finding a block takes about as long as copying a part of a line.
        runner.share(count, count.saturating_mul(block_len.max(LINE / 4)), |numbers| {
            copy(numbers, Runner { workers: &Workers::serial(), ..runner });
        });
    }

    fn len_of(&self, block: &[Level]) -> usize {
        block.iter().fold(self.pass.plan.width, |len, level| len * level.extent)
    }

    /// Cuts these steps of the whole walk into those of its innermost loop, `most` at a time.
    fn steps(&self, numbers: Range<usize>, most: usize) -> impl Iterator<Item = Steps<'_>> {
        let (strides, level) = (&self.pass.plan.host.strides, self.walk[0]);
        let mut next = numbers.start;
        std::iter::from_fn(move || {
            let count = (level.extent - next % level.extent).min(numbers.end - next).min(most);
            let mut steps = Steps { count, host: 0, device: 0, level, list: None };
            let (mut entries, mut rest) = (self.entries.clone(), next);
            for level in &self.walk {
                let index = rest % level.extent;
                rest /= level.extent;
                steps.device += index as isize * level.device;
                if level.list.is_none() {
                    steps.host = steps.host.wrapping_add(index as isize * level.host);
                }
                for (dimension, entry) in &mut entries {
                    *entry += weight_in(level.list, *dimension) * index;
                }
            }
            next += count;
            (count > 0).then(|| {
                for (dimension, entry) in entries {
                    if weight_in(level.list, dimension) > 0 {
                        steps.list = strides.indices(dimension).map(|list| &list[entry..]);
                    } else {
                        steps.host = steps.host.wrapping_add(strides.distance(dimension, entry));
                    }
                }
                steps
            })
        })
    }

    /// Moves one block at a time.
    unsafe fn copy_blocks(&self, numbers: Range<usize>, runner: Runner) {
        let direction = self.pass.direction;
        let loops = self.block.iter().map(|at| direction.each(at.extent, at.host, at.device));
        let mut nest = Nest::new(self.pass.ends(0, 0), self.pass.plan.width, loops.collect());
        let (first, len) = (nest.ends, nest.bytes());
        // SAFETY: each step's block lies within the cuboid.
        unsafe {
            match len {
                _ if !nest.is_one_run() || len >= LONG_RUN => {
                    self.each(numbers, first, len, |ends| {
                        nest.ends = ends;
                        nest.copy(runner);
                    })
                }
                1 => self.copy_runs(numbers, first, 1),
                2 => self.copy_runs(numbers, first, 2),
                4 => self.copy_runs(numbers, first, 4),
                8 => self.copy_runs(numbers, first, 8),
                _ => self.copy_runs(numbers, first, len),
            }
        }
    }

    /// Moves blocks that are `len` dense bytes. It is inlined so that the length can be a constant.
    #[inline(always)]
    unsafe fn copy_runs(&self, numbers: Range<usize>, first: Ends, len: usize) {
        // SAFETY: each step's block lies within the cuboid.
        self.each(numbers, first, len, |Ends { src, dst }| unsafe {
            copy_nonoverlapping(src, dst, len)
        });
    }

    /// Prefetches the host's first lines for a later step, whose block has `len` bytes.
    #[inline(always)]
    fn fetch_ahead(&self, steps: &Steps, step: usize, len: usize) {
        if len >= LINE && step + STEPS_AHEAD < steps.count {
            let block = self.pass.host.wrapping_offset(steps.at(step + STEPS_AHEAD).0);
            (0..=len.min(4 * LINE))
                .step_by(LINE)
                .for_each(|at| prefetch_near(block.wrapping_add(at)));
        }
    }

    /// Calls `visit` with `first`, moved on to each step's block of `len` bytes.
    #[inline(always)]
    fn each(&self, numbers: Range<usize>, first: Ends, len: usize, mut visit: impl FnMut(Ends)) {
        for steps in self.steps(numbers, usize::MAX) {
            for step in 0..steps.count {
                self.fetch_ahead(&steps, step, len);
                let (host, device) = steps.at(step);
                let (src, dst) = self.pass.direction.order(host, device);
                visit(first.offset(src, dst));
            }
        }
    }

    /// Moves blocks that share lines on the device, as the rows of a transposed array do. They pass
    /// through scratch memory, where they are evenly spaced and so can be transposed in registers.
    unsafe fn copy_interleaved(&self, numbers: Range<usize>, runner: Runner) {
        let inner = self.walk[0];
        let together = (DEVICE_RUN / inner.device as usize).min(inner.extent);
        let most = (runner.tuning.unpacked / together).max(self.pass.plan.width);
        let most = most.min(self.len_of(&self.block));
        // An odd number of lines spreads the blocks over all sets of the cache.
        let pitch = (most.div_ceil(LINE) | 1) * LINE;
        let mut scratch = Box::<[u8]>::new_uninit_slice(together * pitch);
        let scratch = Scratch { start: scratch.as_mut_ptr().cast(), pitch, most };
        for steps in self.steps(numbers, together) {
            // SAFETY: the steps lie within the cuboid, and there is room for each.
            unsafe { self.copy_through(scratch, steps, self.block.clone(), runner) }
        }
    }

    unsafe fn copy_through(
        &self,
        scratch: Scratch,
        steps: Steps,
        mut block: Levels,
        runner: Runner,
    ) {
        // SAFETY: the halves make up the block, and one that is not halved fits its place in `scratch`.
        unsafe {
            if self.len_of(&block) <= scratch.most {
                return self.copy_piece(scratch, steps, &block, runner);
            }
            let cut = block.iter().rposition(|level| level.extent > 1).expect("an element fits");
            let Level { extent, host, device, .. } = block[cut];
            let half = extent.next_power_of_two() / 2;
            block[cut].extent = half;
            self.copy_through(scratch, steps, block.clone(), runner);
            block[cut].extent = extent - half;
            let host = steps.host.wrapping_add(half as isize * host);
            let rest = Steps { host, device: steps.device + half as isize * device, ..steps };
            self.copy_through(scratch, rest, block, runner);
        }
    }

    unsafe fn copy_piece(&self, scratch: Scratch, steps: Steps, block: &[Level], runner: Runner) {
        let (pass, width, pitch) = (self.pass, self.pass.plan.width, scratch.pitch as isize);
        let (mut near, mut far, mut dense) = (Loops::new(), Loops::new(), width as isize);
        for &Level { extent, host, device, .. } in block {
            near.push(pass.direction.each(extent, host, dense));
            far.push(pass.direction.each(extent, dense, device));
            dense *= extent as isize;
        }
        far.push(pass.direction.each(steps.count, pitch, steps.level.device));
        let mut near = Nest::new(Pass { device: scratch.start, ..pass }.ends(0, 0), width, near);
        let far_ends = Pass { host: scratch.start, ..pass }.ends(0, steps.device as usize);
        let (far, first) = (Nest::new(far_ends, width, far), near.ends);
        // SAFETY: whichever comes first fills the part of `scratch` that the other reads.
        unsafe {
            let mut move_host = || {
                for step in 0..steps.count {
                    self.fetch_ahead(&steps, step, dense as usize);
                    let (src, dst) = pass.direction.order(steps.at(step).0, step as isize * pitch);
                    near.ends = first.offset(src, dst);
                    near.copy(Runner { bypass: false, ..runner });
                }
            };
            let bypass = runner.bypass && pass.direction == Direction::Encode;
            let mut move_device = || far.copy(Runner { bypass, ..runner });
            let (fill, drain) =
                pass.direction.order::<&mut dyn FnMut()>(&mut move_host, &mut move_device);
            fill();
            drain();
        }
    }
}

/// Places for several blocks, `pitch` apart, of `most` bytes each.
#[derive(Clone, Copy)]
struct Scratch {
    start: *mut u8,
    pitch: usize,
    most: usize,
}

/// How many entries of a dimension's list are passed by a step of a loop that has `list`.
fn weight_in(list: Option<(usize, usize)>, dimension: usize) -> usize {
    list.filter(|&(listed, _)| listed == dimension).map_or(0, |(_, weight)| weight)
}
