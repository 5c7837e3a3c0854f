//! Cuts a plan's segments into batches. A batch is one slot of staging memory and one submission.
//!
//! Small leaves that lie side by side on the device do so in the slot too, and travel as one copy. A large leaf
//! is cut into chunks. Pinned host memory needs no slot, and is cut into pieces. Where a side has many gaps, or pinned
//! memory another layout, the device's kernel does that part.

use std::ops::Range;

use bufferry_backend::{Address, Block, Device, Kernels, Transform};
use bufferry_shape::Pick;
use smallvec::SmallVec;

use super::kernel::{SHORTEST_DIRECT_RUN, beats_copies};
use super::run::{Commands, HostSide, Run, Units, Via};
use super::{Direction, HostForm, MOST_RUNS, Segment};
use crate::Route;
use crate::buffer::{Axis, Placement, displace};

/// Fewer zeros than this are staged, so that they travel with their neighbours.
const SHORTEST_FILL: usize = 4 << 10;
/// A kernel that reaches pinned memory in shorter runs wastes most of each packet on the bus.
const SHORTEST_MAPPED_RUN: usize = 128;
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
    #[inline]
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

    /// How a segment travels, if it needs no slot.
    #[inline]
    fn direct_way(&mut self, segment: &Segment, few: bool) -> Option<Via> {
        let may_be_pinned = self.pinned.is_some() && (few || segment.len > self.small_leaf);
        match segment.conversion {
            None => {
                (may_be_pinned && self.hold_pinned(segment.host, segment.len)).then_some(Via::Copy)
            }
            Some(_) => self.direct_way_converting(segment, may_be_pinned),
        }
    }

    fn direct_way_converting(&mut self, segment: &Segment, may_be_pinned: bool) -> Option<Via> {
        let (via, host) = match segment.host_form() {
            HostForm::Zeros => return (segment.len >= SHORTEST_FILL).then_some(Via::Fill),
            _ if !may_be_pinned => return None,
            HostForm::Relayout { on_device: Some(it), .. } if self.kernels != Kernels::None => {
                (Via::Scratch, it.host.reach())
            }
            HostForm::Same => (self.way_of_runs(segment, None)?, 0..segment.len as isize),
            HostForm::Runs(runs) => (self.way_of_runs(segment, Some(runs))?, runs.reach()),
            HostForm::Relayout { .. } | HostForm::Constant(_) => return None,
        };
        self.hold_pinned(displace(segment.host, host.start), host.len()).then_some(via)
    }

    /// For pinned memory that has the device's bytes, when one side or both have gaps.
    fn way_of_runs(&self, segment: &Segment, host: Option<&Placement>) -> Option<Via> {
        let ([host_run, device_run], device) = (segment.mean_runs(), Units::of(segment, false));
        let is_mappable = |host: &Placement| {
            let has_same_units = |device: &Units<'_>| {
                let (ours, theirs) = (host.axes.iter(), device.placement.axes.iter());
                host.unit == device.width && ours.map(Axis::len).eq(theirs.map(Axis::len))
            };
            self.kernels == Kernels::AlsoPinnedMemory
                && beats_copies(host_run, segment.len)
                && (SHORTEST_MAPPED_RUN..=self.scratch_bytes).contains(&host.unit)
                && device.as_ref().is_none_or(has_same_units)
        };
        if host.is_some_and(is_mappable) {
            return Some(Via::Mapped);
        }
        let by_kernel = self.kernels != Kernels::None
            && beats_copies(device_run, segment.len)
            && device.is_some_and(|device| device.width <= self.scratch_bytes);
        (host.is_none() || host_run >= SHORTEST_DIRECT_RUN).then_some(if by_kernel {
            Via::Scratch
        } else {
            Via::Pieces
        })
    }

    fn hold_pinned(&mut self, start: Address, len: usize) -> bool {
        let Some(held) = self.pinned.as_mut() else { return false };
        let covers = |block: &Block| {
            block.address() <= start && start.offset(len) <= block.address().offset(block.size())
        };
        held.last().is_some_and(covers)
            || self
                .device
                .pinned_block(start, len)
                .filter(|block| self.direction == Direction::ToDevice || !block.is_read_only())
                .map(|block| held.push(block))
                .is_some()
    }

    /// Cuts a segment that needs no slot into pieces.
    fn add_direct(&self, open: &mut Open<'_>, position: usize, segment: &Segment, via: Via) {
        let whole = Run { via, ..Run::direct(segment, Route::Direct) };
        if via == Via::Fill {
            return self.add_piece(open, whole, 1, false);
        }
        let [mut host_run, device_run] = segment.mean_runs();
        let (mut total, mut pads) = (segment.len, false);
        let units = match (via, segment.host_form()) {
            (Via::Mapped, HostForm::Runs(runs)) => Some(Units::bytes(runs, segment.host)),
            (Via::Scratch, HostForm::Relayout { on_device: Some(it), .. }) => {
                (total, host_run) = (it.host.len(), it.host.mean_run());
                pads = it.has_padding && self.direction == Direction::ToDevice;
                Units::of(segment, false)
            }
            _ => Units::of(segment, false).filter(|_| via == Via::Scratch),
        };
        // Pieces with gaps are as long without a kernel as with one.
        let piece_bytes =
            self.piece_bytes.max(if via == Via::Copy { 0 } else { self.scratch_bytes });
        let (shortest_run, mut start) = (host_run.min(device_run), 0);
        while start < total {
            let longest =
                piece_bytes.min(MOST_RUNS.saturating_mul(shortest_run)).min(total - start);
            let len = units
                .as_ref()
                .map_or(longest, |it| it.chunk_end(start, self.scratch_bytes) - start);
            let host = match via {
                Via::Copy => HostSide::At(segment.host.offset(start)),
                _ => HostSide::Pinned { segment: position as u32, start },
            };
            let (route, entries) = match &units {
                Some(units) if via == Via::Mapped => (Route::Kernel, launches(units, len)),
                Some(units) => (Route::Kernel, launches(units, len) + len / host_run),
                None => (Route::Direct, len.div_ceil(shortest_run)),
            };
            let run = Run { host, device: segment.device.offset(start), len, route, ..whole };
            self.add_piece(open, run, entries, pads && start == 0);
            start += len;
        }
    }

    fn add_piece(&self, open: &mut Open<'_>, run: Run, entries: usize, goes_first: bool) {
        let direct = if run.is_traffic() { run.len } else { 0 };
        let has_room = |batch: &&mut Batch| {
            batch.direct + direct <= self.piece_bytes
                && batch.scratch + run.scratch() <= self.scratch_bytes
                && batch.entries + entries <= MOST_RUNS
        };
        if open.last().filter(has_room).is_none() {
            open.batches.push(Batch::default());
        }
        if let Some(batch) = open.last() {
            batch.direct += direct;
            batch.scratch += run.scratch();
            batch.entries += entries;
            batch.goes_first |= goes_first;
            batch.runs.push(run);
        }
    }
}

/// About how many entries in a stream's queue a kernel takes for `len` bytes of these units.
fn launches(units: &Units<'_>, len: usize) -> usize {
    let lists = units.placement.axes.iter().filter(|axis| matches!(axis.pick, Pick::List(_)));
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

#[cfg(all(test, not(loom)))]
mod tests {
    use bufferry_backend::{MemoryKind, Platform};

    use super::*;

    /// Segments at random distances, some with other data between them and some in pinned memory.
    fn segments(random: &mut fastrand::Rng, pinned: &Block) -> Vec<Segment> {
        let mut end = 0u64;
        let segment = |leaf| {
            let most = 1 << random.usize(1..14);
            let (len, follows_padding) = (random.usize(1..most), leaf > 0 && random.u8(..4) > 0);
            let device = Address(end.next_multiple_of(64) + if follows_padding { 0 } else { 640 });
            end = device.offset(len).0;
            let host = if random.u8(..4) == 0 { pinned.address() } else { Address(1) };
            let kind =
                if random.u8(..10) == 0 { MemoryKind::UnpinnedHost } else { MemoryKind::Device };
            Segment { host, device, len, conversion: None, leaf, kind, follows_padding }
        };
        (0..40).map(segment).collect()
    }

    #[test]
    fn batches_carry_each_byte_once_and_nothing_else_but_padding() {
        let device = Device::open(Platform::Host, 0).unwrap();
        let pinned = device.memory(MemoryKind::PinnedHost).allocate(1 << 14).unwrap();
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (segments, mut held, mut batches) =
                (segments(&mut random, &pinned), Vec::new(), Batches::new());
            let (chunk_bytes, piece_bytes) = (1 << random.usize(10..14), random.usize(1000..9000));
            let mut batcher = Batcher {
                direction: Direction::ToDevice,
                device: &device,
                chunk_bytes,
                piece_bytes,
                small_leaf: 500,
                kernels: Kernels::None,
                scratch_bytes: 0,
                pinned: Some(&mut held),
            };
            let cut = random.usize(..=segments.len());
            batcher.cut(&segments, 0..cut, &mut batches);
            batcher.cut(&segments, cut..segments.len(), &mut batches);

            let mut carried = vec![0; segments.len()];
            for batch in &batches {
                assert!(batch.staged <= chunk_bytes && batch.direct <= piece_bytes, "seed {seed}");
                let mut free = 0;
                for run in &batch.runs {
                    if run.route == Route::Direct {
                        let (segment, start) = (&segments[run.leaf], carried[run.leaf]);
                        assert_eq!(
                            (run.host(Address(0)), run.device),
                            (pinned.address().offset(start), segment.device.offset(start))
                        );
                        carried[run.leaf] += run.len;
                        continue;
                    }
                    let slot = run.host(Address(0)).0 as usize;
                    for (position, part) in run.parts(&segments).enumerate() {
                        let segment = &segments[part.segment];
                        assert!(
                            part.offset >= free && (position == 0 || segment.follows_padding),
                            "seed {seed}"
                        );
                        assert_eq!(
                            run.device.offset(part.offset - slot),
                            segment.device.offset(part.range.start)
                        );
                        assert_eq!(
                            std::mem::replace(&mut carried[part.segment], part.range.end),
                            part.range.start
                        );
                        free = part.offset + part.range.len();
                    }
                    assert_eq!(free, slot + run.len, "seed {seed}");
                }
                assert_eq!(free, batch.staged, "seed {seed}");
            }
            let wanted =
                segments.iter().map(|segment| if segment.is_host_leaf() { 0 } else { segment.len });
            assert!(wanted.eq(carried), "seed {seed}");
        }
    }
}
