//! A large strided copy, cut into blocks that fit the cache.
//!
//! Memory is fast only in long runs, so a block is shaped to have them on both sides. While one
//! block is copied, the source of the next is prefetched. A block whose destination is far apart
//! is put together in scratch memory and then written out run by run, in whole cache lines.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use super::copy::Ends;
use super::kernels::{LINE, Lookahead, Loop};
use super::nest::{Kernel, Loops, Nest, for_each_step};
use super::tuning::Runner;

/// From this length, the partial lines at the ends of a run no longer matter.
const LONG_RUN: usize = 32 * LINE;
/// This many runs can be written at once without their lines evicting each other.
const FEW_RUNS: usize = 8;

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
    /// Offsets that touch each source line of a block.
    lines: Vec<isize>,
}

enum Route {
    Direct(Kernel),
    /// Long runs, from the source straight past the cache.
    Streamed,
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
        let route = match nest.dense_run() {
            Some(LONG_RUN..) if runner.stream => Route::Streamed,
            _ => match Stage::new(nest, &extents, runner.stream) {
                None => Route::Direct(kernel),
                Some(stage) => {
                    let (cut, extent) = (stage.cut, nest.loops[stage.cut].extent);
                    counts[cut] = (extent - stage.shift).div_ceil(extents[cut]);
                    typical[cut].extent += stage.overlap;
                    Route::Staged(kernel, stage)
                }
            },
        };
        Self { nest, runner, extents, counts, route, lines: source_lines(nest.width, typical) }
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
                    Route::Streamed => self.stream(&block, ahead),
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

    unsafe fn stream(&self, block: &Block, ahead: &mut Lookahead) {
        let len = block.loops[0].extent * self.nest.width;
        for_each_step(block.ends, &block.loops[1..], &mut |Ends { src, dst }| {
            // SAFETY: this is one run of the block.
            unsafe { (self.runner.tuning.kernels.stream)(src, dst, len, ahead) }
        });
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
        for_each_step(Ends { src: scratch, ..ends }, runs, &mut |Ends { src, dst }| {
            let boundary = |at: usize| gathered.min(at + (dst.addr() + at).wrapping_neg() % LINE);
            let start = if stage.overlap > 0 && along_cut.start > 0 { boundary(0) } else { 0 };
            let len = boundary(own) - start;
            // SAFETY: these bytes were gathered and are dense in the destination. The blocks on
            // either side find the same boundaries, so each byte is written by one block.
            unsafe {
                let (src, dst) = (src.add(start), dst.add(start));
                if self.runner.stream {
                    (self.runner.tuning.kernels.stream)(src, dst, len, ahead);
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
    fn new(nest: &Nest, extents: &[usize], stream: bool) -> Option<Self> {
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
        if run < 2 * LINE || is_planes || !(stream || is_scattered) {
            return None;
        }

        let (mut shift, mut overlap) = (0, 0);
        if stream && run < LONG_RUN && extent < loops[cut].extent {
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
