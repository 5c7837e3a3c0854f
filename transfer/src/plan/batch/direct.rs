//! The segments that need no slot: pinned memory, and zeros.

use bufferry_backend::{Address, Block, Kernels};

use super::{Batch, Batcher, Open, launches};
use crate::Route;
use crate::buffer::{Axis, Placement, displace};
use crate::plan::kernel::{SHORTEST_DIRECT_RUN, beats_copies};
use crate::plan::run::{HostSide, Run, Units, Via};
use crate::plan::{Direction, HostForm, MOST_RUNS, Segment};

/// Fewer zeros than this are staged, so that they travel with their neighbours.
const SHORTEST_FILL: usize = 4 << 10;
/// A kernel that reaches pinned memory in shorter runs wastes most of each packet on the bus.
const SHORTEST_MAPPED_RUN: usize = 128;

impl Batcher<'_> {
    /// How a segment travels, if it needs no slot.
    #[inline]
    pub(super) fn direct_way(&mut self, segment: &Segment, few: bool) -> Option<Via> {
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
        let via = if by_kernel { Via::Scratch } else { Via::Pieces };
        (host.is_none() || host_run >= SHORTEST_DIRECT_RUN).then_some(via)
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
    pub(super) fn add_direct(
        &self,
        open: &mut Open<'_>,
        position: usize,
        segment: &Segment,
        via: Via,
    ) {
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
