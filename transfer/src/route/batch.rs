//! Cuts a plan's copies into batches. A batch is one slot of staging memory and one submission.
//!
//! Small leaves that lie side by side on the device do so in the slot too, and travel as one copy. A large leaf
//! is cut into chunks. Pinned host memory needs no slot.

use std::ops::Range;

use bufferry_backend::{Address, Block, Device, Op};
use smallvec::SmallVec;

use crate::Route;
use crate::plan::{Conversion, Direction, LeafCopy};

/// A leaf is cut into at least this many chunks, so that filling one overlaps with sending another...
const OVERLAP_CUTS: usize = 4;
/// ...unless they would be so short that the calls cost more than the overlap saves.
const SHORTEST_CUT: usize = 1 << 20;
/// Up to this many small pinned leaves go directly. More are quicker packed than sent one by one.
const MOST_SMALL_DIRECT: usize = 4;
/// Runs start on a cache line of their own. It also holds the widest element.
const RUN_ALIGNMENT: usize = 64;

/// Part of a copy, and where it lies in the slot.
#[derive(Clone, Debug)]
pub(crate) struct Piece {
    /// The position in the copies that were scheduled.
    pub copy: usize,
    /// Counted in the copy's device bytes.
    pub range: Range<usize>,
    pub offset: usize,
    /// The alignment padding just before it that travels along.
    pub gap: usize,
}

/// One operation on the stream.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Run {
    host: HostSide,
    device: Address,
    pub len: usize,
    /// The first leaf in it.
    pub leaf: usize,
    pub route: Route,
}

#[derive(Clone, Copy, Debug)]
enum HostSide {
    Slot(usize),
    Pinned(Address),
}

impl Run {
    pub fn op(&self, direction: Direction, slot: Address) -> Op {
        let host = match self.host {
            HostSide::Slot(offset) => slot.offset(offset),
            HostSide::Pinned(address) => address,
        };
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

/// What scheduling needs to know.
#[derive(Debug)]
pub(crate) struct Schedule<'a> {
    pub device: &'a Device,
    pub chunk_bytes: usize,
    pub small_leaf: usize,
    /// Takes the pinned blocks that are used directly. `None` if the host memory is a safe borrow, which is never
    /// handed to a DMA engine.
    pub pinned: Option<&'a mut Vec<Block>>,
}

impl Schedule<'_> {
    /// Batches for the copies of leaves that are in device memory.
    pub fn cut(&mut self, copies: &[LeafCopy]) -> Vec<Batch> {
        let mut cutter = Cutter {
            batches: Vec::new(),
            open: Batch {
                pieces: SmallVec::with_capacity(copies.len().min(1 << 10)),
                ..Batch::default()
            },
            chunk_bytes: self.chunk_bytes,
            alignment: self.device.info().alignment,
            may_extend: false,
        };
        for (position, copy) in copies.iter().enumerate() {
            let is_small = copy.len <= self.small_leaf;
            if copy.is_host_leaf() {
                cutter.may_extend = false;
            } else if (!is_small || copies.len() <= MOST_SMALL_DIRECT) && self.hold_pinned(copy) {
                cutter.direct(copy);
            } else {
                cutter.stage(position, copy, if is_small { Route::Packed } else { Route::Chunked });
            }
        }
        cutter.close();
        cutter.batches
    }

    fn hold_pinned(&mut self, copy: &LeafCopy) -> bool {
        let Some(held) = self.pinned.as_mut().filter(|_| copy.conversion.is_none()) else {
            return false;
        };
        let covers = |block: &Block| {
            block.address() <= copy.host
                && copy.host.offset(copy.len) <= block.address().offset(block.size())
        };
        held.last().is_some_and(covers)
            || self.device.pinned_block(copy.host, copy.len).map(|block| held.push(block)).is_some()
    }
}

struct Cutter {
    batches: Vec<Batch>,
    open: Batch,
    chunk_bytes: usize,
    alignment: usize,
    /// The open batch's last run is staged, and ends with the previous copy.
    may_extend: bool,
}

impl Cutter {
    fn direct(&mut self, copy: &LeafCopy) {
        let (host, leaf) = (HostSide::Pinned(copy.host), copy.leaf as usize);
        self.open.runs.push(Run {
            host,
            device: copy.device,
            len: copy.len,
            leaf,
            route: Route::Direct,
        });
        self.may_extend = false;
    }

    fn stage(&mut self, position: usize, copy: &LeafCopy, route: Route) {
        if self.extend(position, copy) {
            return;
        }
        let longest = (copy.len / OVERLAP_CUTS).max(SHORTEST_CUT).next_multiple_of(RUN_ALIGNMENT);
        let mut start = 0;
        while start < copy.len {
            let end = chunk_end(copy, start, longest.min(self.chunk_bytes));
            let len = end - start;
            if self.open.staged.next_multiple_of(RUN_ALIGNMENT) + len > self.chunk_bytes {
                self.close();
            }
            let offset = self.open.staged.next_multiple_of(RUN_ALIGNMENT);
            let (host, device) = (HostSide::Slot(offset), copy.device.offset(start));
            self.open.pieces.push(Piece { copy: position, range: start..end, offset, gap: 0 });
            self.open.runs.push(Run { host, device, len, leaf: copy.leaf as usize, route });
            self.open.staged = offset + len;
            self.may_extend = true;
            if end < copy.len {
                self.close();
            }
            start = end;
        }
    }

    /// Adds a copy to the last run, if nothing but padding lies between them on the device.
    ///
    /// Leaves start on multiples of the alignment, so a shorter gap within one block holds no other leaf.
    #[inline]
    fn extend(&mut self, position: usize, copy: &LeafCopy) -> bool {
        let batch = &mut self.open;
        let Some(run) = batch.runs.last_mut().filter(|_| self.may_extend && copy.same_block) else {
            return false;
        };
        let gap = copy.device.0.wrapping_sub(run.device.offset(run.len).0) as usize;
        if gap >= self.alignment || batch.staged + gap + copy.len > self.chunk_bytes {
            return false;
        }
        batch.pieces.push(Piece {
            copy: position,
            range: 0..copy.len,
            offset: batch.staged + gap,
            gap,
        });
        run.len += gap + copy.len;
        batch.staged += gap + copy.len;
        true
    }

    fn close(&mut self) {
        if !self.open.runs.is_empty() {
            self.batches.push(std::mem::take(&mut self.open));
        }
        self.may_extend = false;
    }
}

fn chunk_end(copy: &LeafCopy, start: usize, longest: usize) -> usize {
    match copy.conversion.as_deref() {
        _ if copy.len - start <= longest => copy.len,
        Some(Conversion::Relayout { plan, .. }) => plan.chunk_end(start, longest),
        _ => start + longest,
    }
}
