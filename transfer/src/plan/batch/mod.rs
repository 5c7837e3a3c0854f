//! Cuts a plan's segments into batches. A batch is one slot of staging memory and one submission.
//!
//! Small leaves that lie side by side on the device do so in the slot too, and travel as one copy. A large leaf
//! is cut into chunks. Pinned host memory needs no slot, and is cut into pieces. Where a side has many gaps, or pinned
//! memory another layout, the device's kernel does that part.

mod direct;
#[cfg(all(test, not(loom)))]
mod tests;

use std::ops::Range;

use bufferry_backend::{Address, Block, Device, Kernels, Transform};
use smallvec::SmallVec;

use super::kernel::beats_copies;
use super::run::{Commands, HostSide, Run, Units, Via};
use super::{Direction, FEW_ENTRIES, MOST_RUNS, Segment};
use crate::Route;
use crate::buffer::Axis;

/// Up to this many small pinned leaves go directly. More are quicker packed than sent one by one.
const MOST_SMALL_DIRECT: usize = 4;
/// Runs start on a cache line of their own. It also holds the widest element.
const RUN_ALIGNMENT: usize = 64;

#[derive(Debug, Default)]
pub(crate) struct Batch {
    /// Never empty.
    pub runs: SmallVec<[Run; 1]>,
    /// The size of its slot.
    pub staged: usize,
    /// The bytes that need no slot.
    pub direct: usize,
    /// The scratch memory that it needs on the device.
    pub scratch: usize,
    /// About how many entries it makes in a stream's queue.
    pub entries: usize,
    /// It zeroes padding among bytes that later batches write, so it must be issued before them.
    pub goes_first: bool,
}

impl Batch {
    #[inline]
    fn staging(run: Run) -> Self {
        let (staged, scratch) = (run.len, run.scratch());
        Self { staged, direct: 0, scratch, entries: 1, goes_first: false, runs: [run].into() }
    }

    /// All of a segment that fits a slot, is one run on the device, and is a plan by itself.
    #[inline]
    pub fn of(segment: &Segment, small_leaf: usize) -> Self {
        let host = HostSide::Slot { offset: 0, first: 0, count: 1, start: 0 };
        Self::staging(Run { host, ..Run::direct(segment, staged_route(segment, small_leaf)) })
    }

    /// Cuts [such a batch](Self::of) of a plain segment into chunks, which keep their places in its slot.
    #[inline]
    pub fn chunks(&self, chunk_bytes: usize) -> impl Iterator<Item = Self> + use<> {
        let whole = self.runs[0];
        (0..whole.len).step_by(chunk_bytes).map(move |start| {
            let host = HostSide::Slot { offset: start, first: 0, count: 1, start };
            let (device, len) = (whole.device.offset(start), chunk_bytes.min(whole.len - start));
            Self::staging(Run { host, device, len, ..whole })
        })
    }

    /// What its stream is given, once it has a slot and scratch memory. It was cut from `segments`.
    #[inline(always)]
    pub fn commands(
        &self,
        direction: Direction,
        segments: &[Segment],
        slot: Address,
        mut scratch: Address,
    ) -> Commands {
        let mut commands = Commands::default();
        for run in &self.runs {
            run.add_to(&mut commands, direction, segments, [slot, scratch]);
            scratch = scratch.offset(run.scratch());
        }
        commands
    }

    /// Whether gaps make it many more copies than it has leaves.
    pub fn has_many_runs(&self) -> bool {
        self.entries > self.runs.len() + FEW_ENTRIES
    }

    /// The leaf to name if the command at this position is refused.
    pub fn blame(&self, position: usize) -> usize {
        let is_one_each = self.runs.iter().all(|run| matches!(run.via, Via::Copy | Via::Fill));
        self.runs[if is_one_each { position } else { 0 }].leaf
    }
}

pub(crate) type Batches = SmallVec<[Batch; 1]>;

/// What batching needs to know.
#[derive(Debug)]
pub(crate) struct Batcher<'a> {
    pub device: &'a Device,
    pub direction: Direction,
    /// The most that a batch stages.
    pub chunk_bytes: usize,
    /// The most that it sends directly.
    pub piece_bytes: usize,
    pub small_leaf: usize,
    pub kernels: Kernels,
    /// The most that it gives a kernel.
    pub scratch_bytes: usize,
    /// Takes the pinned blocks that are used directly. `None` if the host memory is a safe borrow, which is never
    /// handed to a DMA engine.
    pub pinned: Option<&'a mut Vec<Block>>,
}

impl Batcher<'_> {
    /// Adds batches for the segments at `positions`, as far as their leaves are in device memory.
    #[inline]
    pub fn cut(&mut self, segments: &[Segment], positions: Range<usize>, batches: &mut Batches) {
        let few = positions.len() <= MOST_SMALL_DIRECT;
        let (mut open, mut position) = (Open { first: batches.len(), batches }, positions.start);
        while let Some((segment, later)) = segments[position..positions.end].split_first() {
            if segment.is_host_leaf() {
                position += 1;
            } else if let Some(via) = self.direct_way(segment, few) {
                self.add_direct(&mut open, position, segment, via);
                position += 1;
            } else if segment.scatter().is_some() {
                self.stage_scattered(&mut open, position, segment);
                position += 1;
            } else {
                position += self.stage(&mut open, position, segment, later, few);
            }
        }
    }

    /// Stages a segment that has gaps on the device. It shares its batches with no other.
    fn stage_scattered(&self, open: &mut Open<'_>, position: usize, segment: &Segment) {
        let [_, mean_run] = segment.mean_runs();
        let units = Units::of(segment, true).filter(|units| {
            self.kernels != Kernels::None
                && beats_copies(mean_run, segment.len)
                && units.width <= self.chunk_bytes
        });
        let (via, route) = match units {
            Some(_) => (Via::Scratch, Route::Kernel),
            None => (Via::Pieces, staged_route(segment, self.small_leaf)),
        };
        let mut start = 0;
        while start < segment.len {
            let end = match &units {
                Some(units) => units.chunk_end(start, self.chunk_bytes),
                None => segment.chunk_end(start, self.chunk_bytes.min(MOST_RUNS * mean_run)),
            };
            let host = HostSide::Slot { offset: 0, first: position as u32, count: 1, start };
            let (device, len) = (segment.device.offset(start), end - start);
            let run = Run { host, via, device, len, ..Run::direct(segment, route) };
            let entries =
                units.as_ref().map_or(len.div_ceil(mean_run), |units| launches(units, len));
            open.batches.push(Batch { entries, ..Batch::staging(run) });
            start = end;
        }
        open.first = open.batches.len();
    }

    /// Stages a segment, and as many `later` ones as can travel with its last chunk. It returns how many that is in all.
    #[inline]
    fn stage(
        &mut self,
        open: &mut Open<'_>,
        position: usize,
        segment: &Segment,
        later: &[Segment],
        few: bool,
    ) -> usize {
        let route = staged_route(segment, self.small_leaf);
        let (mut start, mut count) = (0, 1);
        open.batches.reserve(segment.len / self.chunk_bytes);
        while start < segment.len {
            let len = segment.chunk_end(start, self.chunk_bytes) - start;
            let free = open.last().map(|batch| batch.staged.next_multiple_of(RUN_ALIGNMENT));
            let shared = free.filter(|free| free + len <= self.chunk_bytes);
            let (offset, device) = (shared.unwrap_or(0), segment.device.offset(start));
            let mut run = Run { device, len, ..Run::direct(segment, route) };
            let mut is_full = start + len < segment.len;
            for next in if is_full { &[] } else { later } {
                if !next.follows_padding
                    || next.is_host_leaf()
                    || self.direct_way(next, few).is_some()
                {
                    break;
                }
                is_full = !run.merge(next, self.chunk_bytes - offset - run.len);
                if is_full {
                    break;
                }
                count += 1;
            }
            // A plan has fewer segments than a `u32` can count.
            run.host =
                HostSide::Slot { offset, first: position as u32, count: count as u32, start };
            match open.last().filter(|_| shared.is_some()) {
                Some(batch) => {
                    (batch.staged, batch.entries) = (offset + run.len, batch.entries + 1);
                    batch.runs.push(run);
                }
                None => open.batches.push(Batch::staging(run)),
            }
            if is_full {
                open.first = open.batches.len();
            }
            start += len;
        }
        count
    }
}

/// About how many entries in a stream's queue a kernel takes for `len` bytes of these units.
fn launches(units: &Units<'_>, len: usize) -> usize {
    let lists = units.placement.axes.iter().filter(|axis| axis.is_list());
    let blocks = lists.map(Axis::len).product::<usize>().min(len / units.width);
    4 + blocks / Transform::BLOCKS_PER_LAUNCH
}

/// A list of batches whose last is still being filled, unless it comes before `first`.
struct Open<'a> {
    batches: &'a mut Batches,
    first: usize,
}

impl Open<'_> {
    #[inline]
    fn last(&mut self) -> Option<&mut Batch> {
        self.batches[self.first..].last_mut()
    }
}

#[inline]
fn staged_route(segment: &Segment, small_leaf: usize) -> Route {
    if segment.len <= small_leaf { Route::Packed } else { Route::Chunked }
}
