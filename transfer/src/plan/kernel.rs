//! Turns a copy between two placements into the loops and blocks of the device's kernel.

use std::ops::Range;

use bufferry_backend::{Address, Device, Float, Kernels, Loop, Transform, Unit};
use bufferry_literal::Strides;
use bufferry_shape::{ArrayShape, Pick, PrimitiveType};

use super::FEW_ENTRIES;
use crate::buffer::{Axis, LeafRegion, Placement, displace, gcd};

/// A driver spends about half a microsecond on each copy of a batch, in which the bus moves some 25 KiB.
const SHORT_RUN: usize = 64 << 10;
/// Fewer runs than this are issued in about the time of one launch.
const FEW_RUNS: usize = 16;
/// Shorter runs of pinned memory are quicker gathered by the CPU than copied one by one.
pub(super) const SHORTEST_DIRECT_RUN: usize = 4 << 10;
/// The CPU changes the layout of a smaller array before a launch would have begun.
const SMALLEST_PERMUTATION: usize = 64 << 10;
/// The most blocks in one submission, which bounds its memory and its launches.
const MOST_BLOCKS: usize = FEW_ENTRIES * Transform::BLOCKS_PER_LAUNCH;

/// How many units a window may have, so that its lists make at most [`MOST_BLOCKS`]. `axes` gives each one's length and
/// whether it is a list, major first.
pub(super) fn most_units(axes: impl DoubleEndedIterator<Item = (usize, bool)>) -> usize {
    let (mut units, mut blocks) = (1, 1);
    for (len, is_list) in axes.rev() {
        if is_list && len > MOST_BLOCKS / blocks {
            return units * (MOST_BLOCKS / blocks);
        }
        (units, blocks) = (units * len, if is_list { blocks * len } else { blocks });
    }
    units
}

/// Whether one kernel is quicker than a copy for each run, where `len` bytes lie in runs of about `run`.
pub(super) fn beats_copies(run: usize, len: usize) -> bool {
    run < SHORT_RUN && len >= FEW_RUNS * run
}

/// Whether the device has kernels, or has yet to try them.
pub(super) fn may_have_kernels(device: &Device) -> bool {
    device.known_kernels() != Some(Kernels::None)
}

/// What the kernel moves for each element. `None` for sub-byte types, whose values have to be checked.
pub(super) fn element_unit(from: PrimitiveType, to: PrimitiveType) -> Option<Unit> {
    let float = |element_type| match element_type {
        PrimitiveType::F32 => Some(Float::F32),
        PrimitiveType::F16 => Some(Float::F16),
        PrimitiveType::BF16 => Some(Float::BF16),
        PrimitiveType::F8E4M3FN => Some(Float::F8E4M3FN),
        PrimitiveType::F8E5M2 => Some(Float::F8E5M2),
        _ => None,
    };
    match from == to {
        true => (from.bit_width() >= 8).then(|| Unit::Bytes(from.byte_width())),
        false => Some(Unit::Cast { from: float(from)?, to: float(to)? }),
    }
}

/// Whether the kernel, which writes only elements, leaves some bytes of the array unwritten.
pub(super) fn has_padding(array: &ArrayShape) -> bool {
    array.padded_element_count() > array.element_count()
}

/// A change of layout or type, for host memory that crosses the bus in the order that it lies in.
#[derive(Debug)]
pub(crate) struct Permutation {
    /// The host's runs, whose compact form is what crosses.
    pub(super) host: Placement,
    /// The bytes of an element there.
    pub(super) width: usize,
    /// The elements on the device, in the same order, counted from `base`.
    pub(super) device: Placement,
    pub(super) base: Address,
    pub(super) unit: Unit,
    pub(super) has_padding: bool,
}

impl Permutation {
    /// Between a static host array and one of the same dimensions, which is `region` of the leaf at `base`.
    pub(super) fn new(
        (host, strides): (&ArrayShape, Option<&Strides>),
        (array, region): (&ArrayShape, Option<&LeafRegion>),
        base: Address,
        unit: Unit,
    ) -> Option<Self> {
        if host.host_byte_size() < SMALLEST_PERMUTATION {
            return None;
        }
        let elements = Placement::of_strides(host, strides.unwrap_or(&Strides::dense(host)));
        let mut order: Vec<_> = (0..host.rank()).collect();
        order.sort_by_key(|&axis| elements.axes[axis].stride.unsigned_abs());
        let (width, host) = (elements.unit, elements.in_order(&order).merged());
        let device = LeafRegion::elements(region, array)?.in_order(&order);
        let has_padding = has_padding(array);
        (host.mean_run() >= SHORTEST_DIRECT_RUN).then_some(Self {
            host,
            width,
            device,
            base,
            unit,
            has_padding,
        })
    }
}

/// The same loops at each of some blocks.
#[derive(Clone)]
struct Piece {
    loops: Vec<Loop>,
    blocks: Vec<[isize; 2]>,
}

/// Moves each unit of `from` to the same index of `to`. Both have axes of the same lengths.
pub(super) fn transforms(
    (from_base, from): (Address, &Placement),
    (to_base, to): (Address, &Placement),
    unit: Unit,
) -> impl Iterator<Item = Transform> + use<> {
    let mut pieces = vec![Piece { loops: Vec::new(), blocks: vec![[0, 0]] }];
    for (from, to) in from.axes.iter().zip(&to.axes) {
        let inner = pieces_of_axis(from, to);
        pieces = pieces.iter().flat_map(|outer| inner.iter().map(|it| outer.times(it))).collect();
    }
    let (from, to) = (displace(from_base, from.origin), displace(to_base, to.origin));
    pieces.into_iter().map(move |Piece { loops, blocks }| Transform {
        from,
        to,
        unit,
        loops,
        blocks,
    })
}

impl Piece {
    fn times(&self, other: &Self) -> Self {
        let sums = |&[a, b]: &[isize; 2]| other.blocks.iter().map(move |[c, d]| [a + c, b + d]);
        let blocks = self.blocks.iter().flat_map(sums).collect();
        Self { loops: [&self.loops[..], &other.loops].concat(), blocks }
    }

    fn repeated(mut self, count: usize, [from, to]: [isize; 2]) -> Self {
        self.loops.extend((count > 1).then_some(Loop { count, from, to }));
        self
    }
}

/// An axis repeats itself once both sides have passed a whole number of tiles, so only one such period is looked at.
fn pieces_of_axis(from: &Axis, to: &Axis) -> Vec<Piece> {
    let at = |position| [from.offset(position), to.offset(position)];
    let points = |positions: Range<usize>| positions.map(at).collect();
    let Some((a, b)) = period(from).zip(period(to)) else {
        return vec![Piece { loops: Vec::new(), blocks: points(0..from.len()) }];
    };
    let period = (a / gcd(a, b)).saturating_mul(b).min(from.len());
    let turns = from.len() / period;
    let step = if turns > 1 { distance(at(0), at(period)) } else { [0, 0] };
    let whole = find_loops(points(0..period)).into_iter().map(|piece| piece.repeated(turns, step));
    whole.chain(find_loops(points(turns * period..from.len()))).collect()
}

/// After how many positions an axis's offsets repeat, but for a constant. A list's never do.
fn period(axis: &Axis) -> Option<usize> {
    let Pick::Steps { step, .. } = axis.pick else { return None };
    let tile: usize = axis.tiles.iter().map(|digit| digit.radix).product();
    Some(tile / gcd(tile, step))
}

fn distance([a, b]: [isize; 2], [c, d]: [isize; 2]) -> [isize; 2] {
    [c - a, d - b]
}

/// Makes loops of the points that are evenly spaced, and then of those loops' starts.
fn find_loops(points: Vec<[isize; 2]>) -> Vec<Piece> {
    let (mut rest, mut starts) = (&points[..], std::collections::BTreeMap::<_, Vec<_>>::new());
    while let [first, second, ..] = *rest {
        let step = distance(first, second);
        let count = 1 + rest.windows(2).take_while(|it| distance(it[0], it[1]) == step).count();
        starts.entry((count, step)).or_default().push(first);
        rest = &rest[count..];
    }
    let loops = starts.into_iter().flat_map(|((count, step), starts)| {
        find_loops(starts).into_iter().map(move |piece| piece.repeated(count, step))
    });
    loops.chain(rest.iter().map(|&last| Piece { loops: Vec::new(), blocks: vec![last] })).collect()
}
