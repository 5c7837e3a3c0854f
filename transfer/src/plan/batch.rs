//! Cuts a plan's segments into batches. A batch is one slot of staging memory and one submission.
//!
//! Small leaves that lie side by side on the device do so in the slot too, and travel as one copy. A large leaf
//! is cut into chunks. Pinned host memory needs no slot, and is cut into pieces.

use std::ops::Range;

use bufferry_backend::{Address, Block, Device, Op};
use smallvec::SmallVec;

use super::{Conversion, Direction, Segment};
use crate::Route;

/// Up to this many small pinned leaves go directly. More are quicker packed than sent one by one.
const MOST_SMALL_DIRECT: usize = 4;
/// Runs start on a cache line of their own. It also holds the widest element.
const RUN_ALIGNMENT: usize = 64;

/// Part of a segment, and where it lies in the slot.
#[derive(Clone, Debug)]
pub(crate) struct Part {
    /// The position in the plan's segments.
    pub segment: usize,
    /// Counted in the segment's device bytes.
    pub range: Range<usize>,
    pub offset: usize,
}

/// One operation on the stream.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Run {
    host: HostSide,
    pub device: Address,
    pub len: usize,
    /// The first leaf in it.
    pub leaf: usize,
    pub route: Route,
}

#[derive(Clone, Copy, Debug)]
enum HostSide {
    /// It holds the bytes of `count` segments, the first of them from `start` on.
    Slot { offset: usize, first: u32, count: u32, start: usize },
    /// Pinned memory, or the source of a copy between buffers.
    At(Address),
}

impl Run {
    /// A segment that travels without staging.
    #[inline]
    pub(super) fn direct(segment: &Segment, route: Route) -> Self {
        let (host, leaf) = (HostSide::At(segment.host), segment.leaf as usize);
        Self { host, device: segment.device, len: segment.len, leaf, route }
    }

    /// Takes in the segment after its last, if only padding lies between them and it adds at most `room` bytes.
    /// It says whether it did. This is the only place where neighbours are merged.
    #[inline]
    pub(super) fn merge(&mut self, segment: &Segment, room: usize) -> bool {
        let gap = segment.device.0.wrapping_sub(self.device.offset(self.len).0) as usize;
        let merges = segment.follows_padding && gap + segment.len <= room;
        if merges {
            self.len += gap + segment.len;
        }
        merges
    }

    /// The address of its other side.
    #[inline]
    pub fn host(&self, slot: Address) -> Address {
        match self.host {
            HostSide::Slot { offset, .. } => slot.offset(offset),
            HostSide::At(address) => address,
        }
    }

    /// What a staged run carries, in order. Only padding lies between two parts.
    #[inline]
    pub fn parts<'a>(&self, segments: &'a [Segment]) -> impl Iterator<Item = Part> + use<'a> {
        let (offset, first, count, mut start) = match self.host {
            HostSide::Slot { offset, first, count, start } => {
                (offset, first as usize, count as usize, start)
            }
            HostSide::At(_) => Default::default(),
        };
        let Self { device, len, .. } = *self;
        segments[first..first + count].iter().zip(first..).map(move |(whole, segment)| {
            let start = std::mem::take(&mut start);
            let within = whole.device.offset(start).0.wrapping_sub(device.0) as usize;
            Part {
                segment,
                range: start..whole.len.min(start + len - within),
                offset: offset + within,
            }
        })
    }

    #[inline]
    pub fn op(&self, direction: Direction, slot: Address) -> Op {
        let host = self.host(slot);
        match direction {
            Direction::ToDevice => Op::Upload { from: host, to: self.device, len: self.len },
            Direction::FromDevice => Op::Download { from: self.device, to: host, len: self.len },
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Batch {
    /// Never empty.
    pub runs: SmallVec<[Run; 1]>,
    /// The size of its slot.
    pub staged: usize,
    /// The bytes that need no slot.
    pub direct: usize,
}

impl Batch {
    /// All of a segment that fits a slot, and is a plan by itself.
    #[inline]
    pub fn of(segment: &Segment, small_leaf: usize) -> Self {
        let host = HostSide::Slot { offset: 0, first: 0, count: 1, start: 0 };
        let run = Run { host, ..Run::direct(segment, staged_route(segment, small_leaf)) };
        Self { staged: segment.len, direct: 0, runs: [run].into() }
    }

    /// Cuts [such a batch](Self::of) of a plain segment into chunks, which keep their places in its slot.
    #[inline]
    pub fn chunks(&self, chunk_bytes: usize) -> impl Iterator<Item = Self> + use<> {
        let whole = self.runs[0];
        (0..whole.len).step_by(chunk_bytes).map(move |start| {
            let host = HostSide::Slot { offset: start, first: 0, count: 1, start };
            let (device, len) = (whole.device.offset(start), chunk_bytes.min(whole.len - start));
            Self { staged: len, direct: 0, runs: [Run { host, device, len, ..whole }].into() }
        })
    }

    #[inline]
    pub fn ops(&self, direction: Direction, slot: Address) -> SmallVec<[Op; 1]> {
        match self.runs.as_slice() {
            [run] => [run.op(direction, slot)].into(),
            runs => runs.iter().map(|run| run.op(direction, slot)).collect(),
        }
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
            } else if self.is_direct(segment, few) {
                open.direct(segment, self.piece_bytes);
                position += 1;
            } else {
                position += self.stage(&mut open, position, segment, later, few);
            }
        }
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
            let len = chunk_end(segment, start, self.chunk_bytes) - start;
            let free = open.last().map(|batch| batch.staged.next_multiple_of(RUN_ALIGNMENT));
            let shared = free.filter(|free| free + len <= self.chunk_bytes);
            let (offset, device) = (shared.unwrap_or(0), segment.device.offset(start));
            let mut run = Run { device, len, ..Run::direct(segment, route) };
            let mut is_full = start + len < segment.len;
            for next in if is_full { &[] } else { later } {
                if !next.follows_padding || next.is_host_leaf() || self.is_direct(next, few) {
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
                    batch.staged = offset + run.len;
                    batch.runs.push(run);
                }
                None => open.batches.push(Batch { staged: run.len, direct: 0, runs: [run].into() }),
            }
            if is_full {
                open.first = open.batches.len();
            }
            start += len;
        }
        count
    }

    #[inline]
    fn is_direct(&mut self, segment: &Segment, few: bool) -> bool {
        self.pinned.is_some() && (few || segment.len > self.small_leaf) && self.hold_pinned(segment)
    }

    fn hold_pinned(&mut self, segment: &Segment) -> bool {
        let Some(held) = self.pinned.as_mut().filter(|_| segment.conversion.is_none()) else {
            return false;
        };
        let covers = |block: &Block| {
            block.address() <= segment.host
                && segment.host.offset(segment.len) <= block.address().offset(block.size())
        };
        held.last().is_some_and(covers)
            || self
                .device
                .pinned_block(segment.host, segment.len)
                .filter(|block| self.direction == Direction::ToDevice || !block.is_read_only())
                .map(|block| held.push(block))
                .is_some()
    }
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

    fn direct(&mut self, segment: &Segment, piece_bytes: usize) {
        for start in (0..segment.len).step_by(piece_bytes) {
            let len = piece_bytes.min(segment.len - start);
            let (host, device) =
                (HostSide::At(segment.host.offset(start)), segment.device.offset(start));
            let run = Run { host, device, len, ..Run::direct(segment, Route::Direct) };
            match self.last().filter(|batch| len <= piece_bytes - batch.direct) {
                Some(batch) => {
                    batch.direct += len;
                    batch.runs.push(run);
                }
                None => self.batches.push(Batch { staged: 0, direct: len, runs: [run].into() }),
            }
        }
    }
}

#[inline]
fn staged_route(segment: &Segment, small_leaf: usize) -> Route {
    if segment.len <= small_leaf { Route::Packed } else { Route::Chunked }
}

/// Where a chunk of `segment` that begins at `start` ends, if it is to be at most `longest` bytes.
#[inline]
pub(crate) fn chunk_end(segment: &Segment, start: usize, longest: usize) -> usize {
    match segment.conversion.as_deref() {
        _ if segment.len - start <= longest => segment.len,
        Some(Conversion::Relayout { plan, .. }) => plan.chunk_end(start, longest),
        _ => start + longest,
    }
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
