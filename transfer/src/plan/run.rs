//! A stretch of a batch that travels as one, and the commands that a stream gets for it.

use std::ops::Range;

use bufferry_backend::{Address, Op, Transform, Unit};
use smallvec::SmallVec;

use super::kernel::{most_units, transforms};
use super::{Direction, HostForm, Segment};
use crate::Route;
use crate::buffer::{Placement, Runs};

/// Each run's part of the scratch memory starts where the kernel's widest loads may.
const SCRATCH_ALIGNMENT: usize = 256;

/// Part of a segment, and where it lies in the slot.
#[derive(Clone, Debug)]
pub(crate) struct Part {
    /// The position in the plan's segments.
    pub segment: usize,
    /// Counted in the segment's device bytes.
    pub range: Range<usize>,
    pub offset: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Run {
    pub(super) host: HostSide,
    pub(super) via: Via,
    pub device: Address,
    /// Counted in the bytes that cross the bus.
    pub len: usize,
    /// The first leaf in it.
    pub leaf: usize,
    pub route: Route,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum HostSide {
    /// It holds the bytes of `count` segments, the first of them from `start` on.
    Slot { offset: usize, first: u32, count: u32, start: usize },
    /// Pinned memory, or the source of a copy between buffers.
    At(Address),
    /// Pinned memory, wherever a segment has its bytes from `start` on.
    Pinned { segment: u32, start: usize },
}

/// How a run's bytes get across.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Via {
    Copy,
    /// The device writes zeros, and nothing crosses.
    Fill,
    /// A copy for each stretch in which neither side has a gap.
    Pieces,
    /// They cross in the host's order, to or from scratch memory on the device. The kernel does the rest.
    Scratch,
    /// The kernel reads or writes the pinned memory itself.
    Mapped,
}

/// One submission. The three lists run in order.
#[derive(Debug, Default)]
pub(crate) struct Commands {
    pub before: SmallVec<[Op; 1]>,
    pub transforms: Vec<Transform>,
    pub then: Vec<Op>,
}

impl Commands {
    pub fn len(&self) -> usize {
        self.before.len() + self.transforms.len() + self.then.len()
    }
}

/// The units that a kernel moves for a segment, in the order in which they cross the bus.
pub(super) struct Units<'a> {
    /// Where they lie, and from where that counts.
    pub placement: &'a Placement,
    base: Address,
    /// The bytes of one on the bus.
    pub width: usize,
    unit: Unit,
}

impl<'a> Units<'a> {
    /// Those on the device, if they are not one run. A `staged` segment has had its layout changed by the CPU.
    pub fn of(segment: &'a Segment, staged: bool) -> Option<Self> {
        match segment.host_form() {
            HostForm::Relayout { on_device: Some(it), .. } if !staged => {
                Some(Self { placement: &it.device, base: it.base, width: it.width, unit: it.unit })
            }
            _ => segment.scatter().map(|scatter| Self::bytes(&scatter.runs, scatter.base)),
        }
    }

    pub fn bytes(placement: &'a Placement, base: Address) -> Self {
        Self { placement, base, width: placement.unit, unit: Unit::Bytes(placement.unit) }
    }

    /// Where a chunk that begins at the byte `start` ends, if it is to be at most `longest` bytes.
    pub fn chunk_end(&self, start: usize, longest: usize) -> usize {
        let most = most_units(self.placement.axes.iter().map(|axis| (axis.len(), axis.is_list())));
        self.placement.window_end(start / self.width, most.min(longest / self.width)) * self.width
    }

    fn window(&self, chunk: &Range<usize>) -> Placement {
        self.placement.window(chunk.start / self.width, chunk.end / self.width)
    }
}

impl Run {
    /// A segment that travels without staging.
    #[inline]
    pub(super) fn direct(segment: &Segment, route: Route) -> Self {
        let (host, leaf) = (HostSide::At(segment.host), segment.leaf as usize);
        Self { host, via: Via::Copy, device: segment.device, len: segment.len, leaf, route }
    }

    /// Whether it carries any bytes. Zeros are no traffic.
    #[inline]
    pub fn is_traffic(&self) -> bool {
        self.via != Via::Fill
    }

    /// The scratch memory that it takes.
    #[inline]
    pub(super) fn scratch(&self) -> usize {
        if self.via == Via::Scratch { self.len.next_multiple_of(SCRATCH_ALIGNMENT) } else { 0 }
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

    /// The address of its other side, where that is one run of bytes.
    #[inline]
    pub fn host(&self, slot: Address) -> Address {
        match self.host {
            HostSide::Slot { offset, .. } => slot.offset(offset),
            HostSide::At(address) => address,
            HostSide::Pinned { .. } => Address::default(),
        }
    }

    /// What a staged run carries, in order. Only padding lies between two parts.
    #[inline]
    pub fn parts<'a>(&self, segments: &'a [Segment]) -> impl Iterator<Item = Part> + use<'a> {
        let (offset, first, count, mut start) = match self.host {
            HostSide::Slot { offset, first, count, start } => {
                (offset, first as usize, count as usize, start)
            }
            _ => Default::default(),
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

    /// Adds what the stream does for it. Its part of the scratch memory starts at `scratch`.
    #[inline(always)]
    pub(super) fn add_to(
        &self,
        commands: &mut Commands,
        direction: Direction,
        segments: &[Segment],
        [slot, scratch]: [Address; 2],
    ) {
        match (self.via, self.host) {
            (Via::Fill, _) => commands.before.push(zeros((self.device, self.len))),
            (Via::Copy, _) | (_, HostSide::At(_)) => {
                commands.before.push(copy(direction, (self.host(slot), self.device, self.len)));
            }
            (
                _,
                HostSide::Slot { first: segment, start, .. } | HostSide::Pinned { segment, start },
            ) => {
                let chunk = (&segments[segment as usize], start..start + self.len);
                self.add_scattered(commands, direction, chunk, [slot, scratch]);
            }
        }
    }

    #[inline(never)]
    fn add_scattered(
        &self,
        commands: &mut Commands,
        direction: Direction,
        (segment, chunk): (&Segment, Range<usize>),
        [slot, scratch]: [Address; 2],
    ) {
        let staged = matches!(self.host, HostSide::Slot { .. });
        let host = match segment.host_form() {
            _ if staged => Runs::one(self.host(slot), self.len),
            HostForm::Relayout { on_device: Some(it), .. } => {
                if it.has_padding && direction == Direction::ToDevice && chunk.start == 0 {
                    commands.before.extend(segment.device_runs(0..segment.len).map(zeros));
                }
                it.host.runs(segment.host, chunk.clone())
            }
            _ => segment.host_runs(chunk.clone()),
        };
        let copies = |device| host.paired(device).map(|piece| copy(direction, piece));
        let mut launch = |host: (Address, &Placement), device: (Address, &Placement), unit| {
            let (from, to) =
                if direction == Direction::ToDevice { (host, device) } else { (device, host) };
            commands.transforms.extend(transforms(from, to, unit));
        };
        match (self.via, Units::of(segment, staged), segment.host_form()) {
            (Via::Scratch, Some(units), _) => {
                let window = units.window(&chunk);
                launch((scratch, &window.compact(units.width)), (units.base, &window), units.unit);
                match direction {
                    Direction::ToDevice => {
                        commands.before.extend(copies(Runs::one(scratch, self.len)))
                    }
                    Direction::FromDevice => {
                        commands.then.extend(copies(Runs::one(scratch, self.len)))
                    }
                }
            }
            (Via::Mapped, device, HostForm::Runs(runs)) => {
                let units = Units::bytes(runs, segment.host);
                let window = units.window(&chunk);
                let (base, device) = device.map_or_else(
                    || (segment.device.offset(chunk.start), window.compact(units.width)),
                    |device| (device.base, device.window(&chunk)),
                );
                launch((segment.host, &window), (base, &device), units.unit);
            }
            (via, ..) => {
                debug_assert_eq!(via, Via::Pieces);
                commands.before.extend(copies(segment.device_runs(chunk)));
            }
        }
    }
}

#[inline]
fn copy(direction: Direction, (host, device, len): (Address, Address, usize)) -> Op {
    match direction {
        Direction::ToDevice => Op::Upload { from: host, to: device, len },
        Direction::FromDevice => Op::Download { from: device, to: host, len },
    }
}

pub(super) fn zeros((to, len): (Address, usize)) -> Op {
    Op::Fill { byte: 0, to, len }
}
