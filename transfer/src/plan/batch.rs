//! Cuts a plan's segments into batches. A batch is one slot of staging memory and one submission.
//!
//! Small leaves that lie side by side on the device do so in the slot too, and travel as one copy. A large leaf
//! is cut into chunks. Pinned host memory needs no slot.

use std::ops::Range;

use bufferry_backend::{Address, Block, Device, Op};
use smallvec::SmallVec;

use super::{Conversion, Direction, Segment};
use crate::Route;

/// A leaf is cut into at least this many chunks, so that filling one overlaps with sending another...
const OVERLAP_CUTS: usize = 4;
/// ...unless they would be so short that the calls cost more than the overlap saves.
const SHORTEST_CUT: usize = 1 << 20;
/// Up to this many small pinned leaves go directly. More are quicker packed than sent one by one.
const MOST_SMALL_DIRECT: usize = 4;
/// Runs start on a cache line of their own. It also holds the widest element.
const RUN_ALIGNMENT: usize = 64;

/// Part of a segment, and where it lies in the slot.
#[derive(Clone, Debug)]
pub(crate) struct Piece {
    /// The position in the segments that were batched.
    pub segment: usize,
    /// Counted in the segment's device bytes.
    pub range: Range<usize>,
    pub offset: usize,
    /// The alignment padding just before it that travels along.
    pub gap: usize,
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
    Slot(usize),
    /// Pinned memory, or the source of a copy between buffers.
    At(Address),
}

impl Run {
    /// A segment that travels without staging.
    pub(super) fn direct(segment: &Segment, route: Route) -> Self {
        let (host, leaf) = (HostSide::At(segment.host), segment.leaf as usize);
        Self { host, device: segment.device, len: segment.len, leaf, route }
    }

    /// Takes in the segment after its last, if only padding lies between them and it adds at most `room` bytes.
    /// Returns the length of that padding. This is the only place where neighbours are merged.
    #[inline]
    pub(super) fn merge(&mut self, segment: &Segment, room: usize) -> Option<usize> {
        let gap = segment.device.0.wrapping_sub(self.device.offset(self.len).0) as usize;
        (segment.follows_padding && gap + segment.len <= room).then(|| {
            self.len += gap + segment.len;
            gap
        })
    }

    /// The address of its other side.
    pub fn host(&self, slot: Address) -> Address {
        match self.host {
            HostSide::Slot(offset) => slot.offset(offset),
            HostSide::At(address) => address,
        }
    }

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
    pub pieces: SmallVec<[Piece; 1]>,
    /// Never empty.
    pub runs: SmallVec<[Run; 1]>,
    /// The size of its slot.
    pub staged: usize,
}

/// What batching needs to know.
#[derive(Debug)]
pub(crate) struct Batcher<'a> {
    pub device: &'a Device,
    pub chunk_bytes: usize,
    pub small_leaf: usize,
    /// Takes the pinned blocks that are used directly. `None` if the host memory is a safe borrow, which is never
    /// handed to a DMA engine.
    pub pinned: Option<&'a mut Vec<Block>>,
}

impl Batcher<'_> {
    /// Batches for the segments of leaves that are in device memory.
    pub fn cut(&mut self, segments: &[Segment]) -> Vec<Batch> {
        let mut batches = Open {
            closed: Vec::new(),
            batch: Batch {
                pieces: SmallVec::with_capacity(segments.len().min(1 << 10)),
                ..Batch::default()
            },
            chunk_bytes: self.chunk_bytes,
            may_extend: false,
        };
        for (position, segment) in segments.iter().enumerate() {
            let is_small = segment.len <= self.small_leaf;
            if segment.is_host_leaf() {
                batches.may_extend = false;
            } else if (!is_small || segments.len() <= MOST_SMALL_DIRECT)
                && self.hold_pinned(segment)
            {
                batches.direct(segment);
            } else {
                batches.stage(
                    position,
                    segment,
                    if is_small { Route::Packed } else { Route::Chunked },
                );
            }
        }
        batches.close();
        batches.closed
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
                .map(|block| held.push(block))
                .is_some()
    }
}

/// The batch being filled, and those before it.
struct Open {
    closed: Vec<Batch>,
    batch: Batch,
    chunk_bytes: usize,
    /// The open batch's last run is staged, and ends with the previous segment.
    may_extend: bool,
}

impl Open {
    fn direct(&mut self, segment: &Segment) {
        self.batch.runs.push(Run::direct(segment, Route::Direct));
        self.may_extend = false;
    }

    fn stage(&mut self, position: usize, segment: &Segment, route: Route) {
        if self.extend(position, segment) {
            return;
        }
        let longest =
            (segment.len / OVERLAP_CUTS).max(SHORTEST_CUT).next_multiple_of(RUN_ALIGNMENT);
        let mut start = 0;
        while start < segment.len {
            let end = chunk_end(segment, start, longest.min(self.chunk_bytes));
            let len = end - start;
            if self.batch.staged.next_multiple_of(RUN_ALIGNMENT) + len > self.chunk_bytes {
                self.close();
            }
            let offset = self.batch.staged.next_multiple_of(RUN_ALIGNMENT);
            let (host, device) = (HostSide::Slot(offset), segment.device.offset(start));
            self.batch.pieces.push(Piece { segment: position, range: start..end, offset, gap: 0 });
            self.batch.runs.push(Run { host, device, len, leaf: segment.leaf as usize, route });
            self.batch.staged = offset + len;
            self.may_extend = true;
            if end < segment.len {
                self.close();
            }
            start = end;
        }
    }

    /// Adds a segment to the last run, if that can be done.
    #[inline]
    fn extend(&mut self, position: usize, segment: &Segment) -> bool {
        let batch = &mut self.batch;
        let run = batch.runs.last_mut().filter(|_| self.may_extend);
        let room = self.chunk_bytes.saturating_sub(batch.staged);
        let Some(gap) = run.and_then(|run| run.merge(segment, room)) else { return false };
        let (range, offset) = (0..segment.len, batch.staged + gap);
        batch.pieces.push(Piece { segment: position, range, offset, gap });
        batch.staged += gap + segment.len;
        true
    }

    fn close(&mut self) {
        if !self.batch.runs.is_empty() {
            self.closed.push(std::mem::take(&mut self.batch));
        }
        self.may_extend = false;
    }
}

/// Where a piece of `segment` that begins at `start` ends, if it is to be at most `longest` bytes.
pub(crate) fn chunk_end(segment: &Segment, start: usize, longest: usize) -> usize {
    match segment.conversion.as_deref() {
        _ if segment.len - start <= longest => segment.len,
        Some(Conversion::Relayout { plan, .. }) => plan.chunk_end(start, longest),
        _ => start + longest,
    }
}
