//! A large strided copy, cut into blocks that fit the cache.
//!
//! Memory is fast only in long runs, so a block is shaped to have them on both sides. While one
//! block is copied, the source of the next is prefetched. A block whose destination is far apart
//! is put together in scratch memory and then written out run by run, in whole cache lines.
//! One whose runs already make whole lines goes straight from the source past the cache.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use super::copy::Ends;
use super::kernels::{LINE, Lookahead, Loop, prefetch_near};
use super::nest::{Kernel, Loops, Nest, for_each_step};
use super::runner::Runner;

/// From this length, the partial lines at the ends of a run no longer matter.
const LONG_RUN: usize = 32 * LINE;
/// From this length, a run is worth moving on its own, without a stage.
const MEDIUM_RUN: usize = 4 * LINE;
/// This many runs can be written at once without their lines evicting each other.
const FEW_RUNS: usize = 8;
/// The smallest page of memory.
const PAGE: usize = 4096;
/// A block spreads over no more pages than this, so that it and the next fit the TLB.
const MANY_PAGES: usize = 256;
/// A line that a run writes only part of is fetched this many runs ahead.
const RUNS_AHEAD: isize = 16;

/// One number for each loop of the nest.
type PerLoop = SmallVec<[usize; 8]>;

/// How a nest is cut into blocks, and how each is copied.
pub(super) struct Blocks<'a> {
    nest: &'a Nest,
    runner: Runner<'a>,
    /// The extents of a typical block.
    extents: PerLoop,
    /// The number of blocks along each loop.
    counts: PerLoop,
    route: Route,
    /// Offsets that touch each source line of a block, if it is to be prefetched.
    lines: Vec<isize>,
}

enum Route {
    Direct(Kernel),
    Staged(Kernel, Stage),
}

/// How blocks pass through scratch memory.
///
/// A line that two blocks share would have to be read in before it is written, so their runs meet
/// at line boundaries. `shift` gets there if all runs are aligned alike, and `overlap` otherwise.
struct Stage {
    /// The outermost loop of a destination run. The loops inside it are whole in every block.
    cut: usize,
    /// The first block along `cut` has this many more indices.
    shift: usize,
    /// Blocks also gather this many indices of the next one, to finish each run's last line.
    overlap: usize,
    /// The strides in scratch memory.
    strides: PerLoop,
    len: usize,
}

/// One block: where it starts, and its loops.
struct Block {
    ends: Ends,
    loops: Loops,
    /// Its own indices along [`Stage::cut`].
    along_cut: Range<usize>,
}

impl<'a> Blocks<'a> {
    pub fn new(nest: &'a Nest, runner: Runner<'a>) -> Self {
        let extents = block_extents(nest, runner.tuning.block);
        let mut typical: Loops = nest
            .loops
            .iter()
            .zip(&extents)
            .map(|(each, &extent)| Loop { extent, ..*each })
            .collect();
        let mut counts: PerLoop =
            nest.loops.iter().zip(&extents).map(|(each, &n)| each.extent.div_ceil(n)).collect();
        let kernel = Kernel::choose(nest.width, &typical, runner.tuning.kernels);
        let route = if runner.bypass && fills_lines(nest, &typical) {
            Route::Direct(Kernel::bypassing(runner.tuning.kernels))
        } else if let Some(stage) = Stage::new(nest, &extents, runner.bypass) {
            let (cut, extent) = (stage.cut, nest.loops[stage.cut].extent);
            counts[cut] = (extent - stage.shift).div_ceil(extents[cut]);
            typical[cut].extent += stage.overlap;
            Route::Staged(kernel, stage)
        } else {
            Route::Direct(kernel)
        };
        let lines = if reads_in_order(nest, &typical) {
            Vec::new()
        } else {
            source_lines(nest.width, typical)
        };
        Self { nest, runner, extents, counts, route, lines }
    }

    /// Copies every block.
    ///
    /// # Safety
    ///
    /// As for [`Nest::copy`].
    pub unsafe fn copy(&self) {
        self.runner.share(self.counts.iter().product(), self.nest.bytes(), |numbers| {
            // SAFETY: tasks have different blocks, and blocks write different bytes.
            unsafe { self.copy_some(numbers) }
        });
    }

    unsafe fn copy_some(&self, numbers: Range<usize>) {
        let (passes, scratch_len) = match &self.route {
            Route::Staged(_, stage) => (2, stage.len + LINE),
            _ => (1, 0),
        };
        let mut scratch = Box::<[u8]>::new_uninit_slice(scratch_len);
        let scratch = scratch.as_mut_ptr().cast::<u8>();
        let scratch = scratch.wrapping_add(scratch.addr().wrapping_neg() % LINE);
        let work = passes * self.nest.width * self.extents.iter().product::<usize>();

        let mut blocks = numbers.map(|number| self.block(number)).peekable();
        if let Some(first) = blocks.peek() {
            Lookahead::new(first.ends.src, &self.lines, 1).advance(1);
        }
        while let Some(block) = blocks.next() {
            let ahead = &mut match blocks.peek() {
                Some(next) => Lookahead::new(next.ends.src, &self.lines, work),
                None => Lookahead::idle(),
            };
            // SAFETY: the block is part of the nest, and `scratch` has `Stage::len` bytes.
            unsafe {
                match &self.route {
                    Route::Direct(kernel) => kernel.copy(block.ends, &block.loops, ahead),
                    Route::Staged(kernel, stage) => {
                        let mut loops = block.loops.clone();
                        loops.iter_mut().zip(&stage.strides).for_each(|(l, &s)| l.dst = s as isize);
                        kernel.copy(Ends { dst: scratch, ..block.ends }, &loops, ahead);
                        self.write_out(block, stage, scratch, ahead);
                    }
                }
            }
        }
    }

    fn block(&self, mut number: usize) -> Block {
        let mut block = Block { ends: self.nest.ends, loops: Loops::new(), along_cut: 0..0 };
        for (i, each) in self.nest.loops.iter().enumerate() {
            let position = number % self.counts[i];
            number /= self.counts[i];
            let mut start = position * self.extents[i];
            let mut end = start + self.extents[i];
            if let Route::Staged(_, stage) = &self.route
                && stage.cut == i
            {
                start += if position > 0 { stage.shift } else { 0 };
                block.along_cut = start..each.extent.min(end + stage.shift);
                end += stage.shift + stage.overlap;
            }
            block.ends = block.ends.offset(start as isize * each.src, start as isize * each.dst);
            block.loops.push(Loop { extent: end.min(each.extent) - start, ..*each });
        }
        block
    }

    /// Moves the runs of a block from `scratch` to the destination.
    unsafe fn write_out(
        &self,
        block: Block,
        stage: &Stage,
        scratch: *mut u8,
        ahead: &mut Lookahead,
    ) {
        let Block { ends, mut loops, along_cut } = block;
        loops.iter_mut().zip(&stage.strides).for_each(|(l, &s)| l.src = s as isize);
        let step = stage.strides[stage.cut];
        let (own, gathered) = (along_cut.len() * step, loops[stage.cut].extent * step);
        let runs = &loops[stage.cut + 1..];
        let later = runs.first().map_or(0, |each| each.dst.wrapping_mul(RUNS_AHEAD));
        // At the edges of the nest no other block finishes the line, so it has to be read in.
        let is_last = along_cut.end == self.nest.loops[stage.cut].extent;
        let edges = [(along_cut.start == 0).then_some(0), is_last.then_some(own)];
        for_each_step(Ends { src: scratch, ..ends }, runs, &mut |Ends { src, dst }| {
            for &edge in edges.iter().flatten() {
                let edge = dst.wrapping_offset(later).wrapping_add(edge);
                if !edge.addr().is_multiple_of(LINE) {
                    prefetch_near(edge);
                }
            }
            let boundary = |at: usize| gathered.min(at + (dst.addr() + at).wrapping_neg() % LINE);
            let start = if stage.overlap > 0 && along_cut.start > 0 { boundary(0) } else { 0 };
            let len = boundary(own) - start;
            // SAFETY: these bytes were gathered and are dense in the destination. The blocks on
            // either side find the same boundaries, so each byte is written by one block.
            unsafe {
                let (src, dst) = (src.add(start), dst.add(start));
                if self.runner.bypass {
                    (self.runner.tuning.kernels.bypass)(src, dst, len, ahead);
                } else {
                    ahead.advance(len);
                    std::ptr::copy_nonoverlapping(src, dst, len);
                }
            }
        });
    }
}

impl Stage {
    /// Returns `None` where writing directly is as fast.
    fn new(nest: &Nest, extents: &[usize], bypass: bool) -> Option<Self> {
        let loops = &nest.loops;
        if loops[0].dst != nest.width as isize {
            return None;
        }
        let run_goes_on = |i: usize| {
            let (inner, outer) = (loops[i], loops.get(i + 1));
            extents[i] == inner.extent
                && outer.is_some_and(|outer| outer.dst == inner.dst * inner.extent as isize)
        };
        let cut = (0..loops.len()).find(|&i| !run_goes_on(i))?;
        let (step, extent) = (loops[cut].dst as usize, extents[cut]);
        let run = step * extent;
        let is_scattered = run < LONG_RUN && nest.dense_run().is_none();
        // A few long runs, such as the planes of an image, are written faster side by side.
        let runs: usize = extents[cut + 1..].iter().product();
        let is_planes = run >= LONG_RUN && (2..=FEW_RUNS).contains(&runs);
        // A single line is worth staging only if the next is so far off that nothing prefetches it.
        let is_far = loops.get(cut + 1).is_some_and(|next| next.dst as usize >= PAGE);
        let is_short = run < if is_far { LINE } else { 2 * LINE };
        if is_short || is_planes || !(bypass || is_scattered) {
            return None;
        }

        let (mut shift, mut overlap) = (0, 0);
        if bypass && run < LONG_RUN && extent < loops[cut].extent {
            let to_line = nest.ends.dst.addr().wrapping_neg() % LINE;
            let alike = run.is_multiple_of(LINE)
                && loops[cut + 1..].iter().all(|each| each.dst % LINE as isize == 0);
            if alike && to_line.is_multiple_of(step) {
                shift = to_line / step;
            } else if 2 * LINE.div_ceil(step) <= extent {
                overlap = LINE.div_ceil(step);
            }
        }

        let mut strides: PerLoop = loops[..=cut].iter().map(|each| each.dst as usize).collect();
        // An odd number of lines spreads the runs over all sets of the cache.
        let mut len = (((extent + shift + overlap) * step).div_ceil(LINE) | 1) * LINE;
        for &extent in &extents[cut + 1..] {
            strides.push(len);
            len *= extent;
        }
        Some(Self { cut, shift, overlap, strides, len })
    }
}

/// Whether a block has dense runs that, end to end, are long in the destination.
fn fills_lines(nest: &Nest, block: &[Loop]) -> bool {
    nest.dense_run().is_some_and(|run| {
        let adjacent = block.get(1).filter(|next| next.dst == run as isize);
        run >= MEDIUM_RUN && run * adjacent.map_or(1, |next| next.extent) >= LONG_RUN
    })
}

/// Whether a block takes dense runs in turn from a few long rows, as tiling does. The hardware
/// follows those by itself, and prefetches would only compete with the stores.
fn reads_in_order(nest: &Nest, block: &[Loop]) -> bool {
    let (Some(run), [_, rows, along, ..]) = (nest.dense_run(), block) else { return false };
    run >= MEDIUM_RUN
        && rows.extent <= FEW_RUNS
        && along.src == run as isize
        && run * along.extent > PAGE
}

/// Grows a block to at least `bytes`, each time doubling the run of the side that has the shorter.
fn block_extents(nest: &Nest, bytes: usize) -> PerLoop {
    let loops = &nest.loops;
    let by_dst: PerLoop = (0..loops.len()).collect();
    let mut by_src = by_dst.clone();
    by_src.retain(|&mut i| loops[i].src != 0);
    by_src.sort_by_key(|&i| loops[i].src.unsigned_abs());

    let mut extents: PerLoop = smallvec![1; loops.len()];
    loop {
        let run_and_loop = |order: &PerLoop| {
            let partial = order.iter().position(|&i| extents[i] < loops[i].extent)?;
            Some((order[..=partial].iter().map(|&i| extents[i]).product::<usize>(), order[partial]))
        };
        let sides = [&by_src, &by_dst].into_iter().filter_map(run_and_loop);
        let Some((run, i)) = sides.min_by_key(|&(run, _)| run) else { break };
        // A run of several short loops ends in the middle of lines, so it has to be longer.
        let is_ragged = run > extents[i] && run * nest.width < LONG_RUN;
        if nest.width * extents.iter().product::<usize>() >= bytes << u32::from(is_ragged) {
            break;
        }
        let spreads_too_far = |stride: fn(&Loop) -> isize| {
            let is_far = |&i: &usize| stride(&loops[i]).unsigned_abs() >= PAGE;
            let pages: usize = (0..loops.len()).filter(is_far).map(|i| extents[i]).product();
            is_far(&i) && pages >= MANY_PAGES
        };
        if spreads_too_far(|each| each.src) || spreads_too_far(|each| each.dst) {
            break;
        }
        // Taking a little more is better than leaving a sliver.
        extents[i] =
            if loops[i].extent <= 3 * extents[i] { loops[i].extent } else { 2 * extents[i] };
    }
    // Equal parts are best, except in loops that step within a line, where powers of two are.
    for (each, extent) in loops.iter().zip(&mut extents) {
        if each.src.unsigned_abs().min(each.dst as usize) >= LINE {
            *extent = each.extent.div_ceil(each.extent.div_ceil(*extent));
        }
    }
    extents
}

/// Offsets that touch each source line of a block, or none if it has too many to prefetch.
fn source_lines(width: usize, mut loops: Loops) -> Vec<isize> {
    const MAX_LINES: usize = 8192;
    loops.sort_unstable_by_key(|each| each.src.unsigned_abs());
    // Loops that skip no line make up one span.
    let (mut first, mut span, mut merged) = (0, width, 0);
    for each in &loops {
        if each.src.unsigned_abs() > span.max(LINE) {
            break;
        }
        let reach = each.src * (each.extent as isize - 1);
        first += reach.min(0);
        span += reach.unsigned_abs();
        merged += 1;
    }
    let spans: usize = loops[merged..].iter().map(|each| each.extent).product();
    if spans.saturating_mul(span.div_ceil(LINE)) > MAX_LINES {
        return Vec::new();
    }
    // A span that is not aligned ends in one more line.
    let within_span = (0..span - 1).step_by(LINE).chain([span - 1]);
    let mut lines: Vec<isize> = within_span.map(|at| first + at as isize).collect();
    for each in &loops[merged..] {
        let inner = lines.len();
        for step in 1..each.extent as isize {
            let start = lines.len();
            lines.extend_from_within(..inner);
            lines[start..].iter_mut().for_each(|line| *line += step * each.src);
        }
    }
    lines
}
