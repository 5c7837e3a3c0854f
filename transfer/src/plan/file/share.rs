//! The elements of a tensor that one leaf has, and which of them are in a band.

use std::ops::Range;
use std::sync::Arc;

use bufferry_backend::{Address, Device, MemoryKind};
use bufferry_literal::{Literal, LiteralMut};
use bufferry_shape::{ArrayShape, Pick, Picks, PrimitiveType, Region, Shape, ShapeIndex};
use smallvec::SmallVec;

use super::Band;
use crate::buffer::{BufferSide, BufferView, LeafMemory, LeafRegion};
use crate::plan::{Direction, HostForm, Plan, Planning, Segment};
use crate::{Error, Result, StoredTensor};

/// A leaf, or a region of one, that holds some of a tensor. It has been checked against that part's shape.
#[derive(Debug)]
pub(crate) struct Share {
    /// The tensor's indices, in the leaf's order.
    picks: Picks,
    /// For each axis with a list: its indices and their positions, in the order of the indices.
    sorted: Vec<Vec<(usize, usize)>>,
    /// The tensor's elements whose bytes in the file are exactly the leaf's, if it is so.
    straight: Option<Range<usize>>,
    device: Device,
    tree: Shape,
    index: ShapeIndex,
    leaf: usize,
    /// Its job keeps it alive.
    memory: LeafMemory,
    region: Option<Arc<LeafRegion>>,
}

/// What a band and a share have in common, as regions of each that are taken one after the other.
struct Overlap {
    of_band: SmallVec<[Region; 2]>,
    of_leaf: SmallVec<[Region; 2]>,
}

impl Share {
    /// `view` is one array. With no `picks` it has all of the tensor.
    pub fn new(
        direction: Direction,
        tensor: &StoredTensor,
        picks: Option<Picks>,
        view: &BufferView<'_>,
    ) -> Option<Self> {
        let (stored, array) = tensor.shape().as_array().zip(view.shape().as_array())?;
        let picks =
            picks.unwrap_or_else(|| stored.dimensions().iter().copied().map(Pick::all).collect());
        let sorted = picks.iter().filter_map(|pick| {
            let Pick::List(list) = pick else { return None };
            let mut pairs = Vec::from_iter(list.iter().copied().zip(0..));
            pairs.sort_unstable();
            Some(pairs)
        });
        let sorted = sorted.collect();
        // A saved `pred` must be 0 or 1, and a narrow element that has a whole byte must fit its bits.
        let needs_look = match stored.element_type() {
            PrimitiveType::Pred => direction == Direction::FromDevice,
            other => other.bit_width() < 8 && tensor.bits() == 8,
        };
        let is_alike =
            !needs_look && view.is_contiguous() && has_same_bytes(stored, tensor.bits(), array);
        let is_whole_bytes = |range: &Range<usize>| {
            [range.start, range.end].iter().all(|at| (at % 8 * tensor.bits()).is_multiple_of(8))
        };
        Some(Self {
            straight: is_alike.then(|| one_run(stored, &picks)).flatten().filter(is_whole_bytes),
            picks,
            sorted,
            device: view.device().clone(),
            tree: view.tree().clone(),
            index: view.index().clone(),
            leaf: view.leaves().start,
            memory: view.memory()[0].unowned(),
            region: view.leaf_region().cloned(),
        })
    }

    pub(super) fn has_bytes(&self) -> bool {
        self.array().is_some_and(|array| array.device_byte_size() > 0)
    }

    pub(super) fn is_dynamic(&self) -> bool {
        self.array().is_some_and(|array| !array.is_static())
    }

    fn array(&self) -> Option<&ArrayShape> {
        self.side(self.region.as_ref()).shape.as_array()
    }

    pub(super) fn pick(&self, axis: usize) -> &Pick {
        &self.picks[axis]
    }

    /// Whether the leaf's bytes are one range of the file's.
    pub fn is_straight(&self) -> bool {
        self.straight.is_some()
    }

    /// Whether the CPU reaches the leaf.
    pub fn is_on_host(&self) -> bool {
        self.memory.kind != MemoryKind::Device || self.device.info().host_addressable
    }

    /// For a straight share, what it has of some elements of `tensor`. The host address counts from the first's.
    pub fn segment(&self, tensor: &StoredTensor, elements: &Range<usize>) -> Option<Segment> {
        let ours = self.straight.as_ref()?;
        let common = ours.start.max(elements.start)..ours.end.min(elements.end);
        let len = |elements: Range<usize>| {
            let bytes = tensor.bytes_of(elements);
            (bytes.end - bytes.start) as usize
        };
        (!common.is_empty()).then(|| {
            let host = Address::default().offset(len(elements.start..common.start));
            let start = self.side(self.region.as_ref()).offset() + len(ours.start..common.start);
            Segment::plain(self.leaf, host, &self.memory, start, len(common.clone()))
        })
    }

    /// Whether it may have any of these elements.
    pub fn may_have(&self, elements: &Range<usize>) -> bool {
        let overlaps = |ours: &Range<usize>| ours.start < elements.end && elements.start < ours.end;
        self.has_bytes() && self.straight.as_ref().is_none_or(overlaps)
    }

    /// Whether its part of a band is a region of the leaf. One that cuts a byte, or some tiles, is not.
    pub(super) fn can_take(&self, band: &Band) -> bool {
        self.overlap(band).is_none_or(|overlap| self.narrow(&overlap).is_ok())
    }

    /// The upload of its part of a band, whose elements are `from`.
    pub fn upload(&self, planning: Planning<'_>, band: &Band, from: &Literal<'_>) -> Result<Plan> {
        let Some(overlap) = self.overlap(band) else { return Ok(Plan::EMPTY) };
        let from = overlap.of_band.iter().try_fold(from.clone(), |from, it| from.region(it))?;
        let region = self.narrow(&overlap)?;
        Plan::upload(planning, from.shape(), from.leaves(), &self.side(region.as_ref()))
    }

    /// The download of its part of a band, whose elements are `to`.
    pub fn download(
        &self,
        planning: Planning<'_>,
        band: &Band,
        to: LiteralMut<'_>,
    ) -> Result<Plan> {
        let Some(overlap) = self.overlap(band) else { return Ok(Plan::EMPTY) };
        let mut to = overlap.of_band.iter().try_fold(to, LiteralMut::region)?;
        let ((shape, leaves), region) = (to.shape_and_leaves_mut(), self.narrow(&overlap)?);
        Plan::download(planning, shape, leaves, &self.side(region.as_ref()))
    }

    /// Whether its layout has padding, which the regions of bands would not write.
    pub fn has_padding(&self) -> bool {
        self.array().is_some_and(|array| array.padded_element_count() > array.element_count())
    }

    /// An upload that sets all its bytes to zero.
    pub fn zeros(&self) -> Plan {
        let zeros = |(device, len): (Address, usize)| {
            let segment = Segment::plain(self.leaf, Address::default(), &self.memory, 0, len);
            Segment { device, ..segment }.with_host_form(HostForm::Zeros)
        };
        match &self.region {
            Some(region) => {
                region.runs_from(self.memory.address.offset(region.start)).map(zeros).collect()
            }
            None => std::iter::once(zeros((self.memory.address, self.memory.len))).collect(),
        }
    }

    fn leaf_shape(&self) -> &Shape {
        &self.tree.leaves()[self.leaf]
    }

    fn side<'a>(&'a self, region: Option<&'a Arc<LeafRegion>>) -> BufferSide<'a> {
        BufferSide {
            shape: region.map_or(self.leaf_shape(), |region| &region.shape),
            tree: &self.tree,
            index: &self.index,
            first_leaf: self.leaf,
            memory: std::slice::from_ref(&self.memory),
            region,
            device: Some(&self.device),
        }
    }

    fn narrow(&self, overlap: &Overlap) -> Result<Option<Arc<LeafRegion>>> {
        overlap.of_leaf.iter().try_fold(self.region.clone(), |within, region| {
            let (leaf, address) = (self.leaf_shape(), self.memory.address.0);
            let found = LeafRegion::new(region, within.as_deref(), leaf, address);
            let refused = |problem| Error::Region {
                index: self.index.clone(),
                cause: region.refusal(leaf, problem),
            };
            Ok(Some(Arc::new(found.map_err(refused)?)))
        })
    }

    fn overlap(&self, band: &Band) -> Option<Overlap> {
        let Some(indices) = &band.indices else {
            let of_band = regions(&self.picks, band.array.dimensions().iter().copied());
            return Some(Overlap { of_band, of_leaf: SmallVec::new() });
        };
        let (mut of_band, mut of_leaf, mut lists) =
            (Picks::new(), Picks::new(), self.sorted.iter());
        for (pick, Range { start: low, end: high }) in self.picks.iter().zip(indices) {
            let (indices, positions) = match *pick {
                Pick::Steps { start, len, step } => {
                    let before =
                        |index: &usize| index.saturating_sub(start).div_ceil(step).min(len);
                    let (first, count) = (before(low), before(high) - before(low));
                    let index = (count > 0).then(|| pick.at(first) - low)?;
                    (Pick::steps(index, count, step), Pick::steps(first, count, 1))
                }
                Pick::List(_) => {
                    let sorted = lists.next()?;
                    let before = |index| sorted.partition_point(|(ours, _)| ours < index);
                    let mut pairs = sorted[before(low)..before(high)].to_vec();
                    pairs.first()?;
                    pairs.sort_unstable_by_key(|(_, position)| *position);
                    let indices = pairs.iter().map(|(index, _)| index - low).collect();
                    (Pick::list(indices), Pick::list(pairs.iter().map(|pair| pair.1).collect()))
                }
            };
            of_band.push(indices);
            of_leaf.push(positions);
        }
        Some(Overlap {
            of_band: regions(&of_band, indices.iter().map(Range::len)),
            of_leaf: regions(&of_leaf, self.picks.iter().map(Pick::len)),
        })
    }
}

/// The regions that take `picks` from an array of these sizes. There are none if that is all of it.
fn regions(picks: &Picks, sizes: impl Iterator<Item = usize>) -> SmallVec<[Region; 2]> {
    let (mut regions, mut window) = (SmallVec::new(), <[SmallVec<[usize; 4]>; 3]>::default());
    let mut is_all = true;
    for (axis, (pick, size)) in picks.iter().zip(sizes).enumerate() {
        let steps = match *pick {
            Pick::Steps { start, len, step } => [start, len, step],
            Pick::List(ref list) => {
                regions.push(Region::indices(axis, list));
                [0, size, 1]
            }
        };
        is_all &= steps == [0, size, 1];
        window.iter_mut().zip(steps).for_each(|(list, number)| list.push(number));
    }
    if !is_all {
        let [starts, sizes, steps] = window;
        regions.insert(0, Region::window(starts, sizes, steps));
    }
    regions
}

/// Whether a device holds `array` as a file does an array like `stored`, whose elements take `bits` there.
fn has_same_bytes(stored: &ArrayShape, bits: usize, array: &ArrayShape) -> bool {
    stored.is_static()
        && array.is_static()
        && array.element_type() == stored.element_type()
        && array.device_element_bits() as usize == bits
        && array.layout().minor_to_major() == stored.layout().minor_to_major()
        && array.layout().clone().with_element_size_in_bits(0).is_order_and_space_only()
}

/// The picked elements, if they lie together and in order.
fn one_run(array: &ArrayShape, picks: &Picks) -> Option<Range<usize>> {
    let (mut start, mut count, mut inner) = (0, 1, 1usize);
    for &axis in array.layout().minor_to_major() {
        let Pick::Steps { start: first, len, step: 1 } = picks[axis] else { return None };
        if len > 1 && count != inner {
            return None;
        }
        // Only an empty array's sizes can overflow.
        (start, count) = (inner.checked_mul(first)?.checked_add(start)?, len.checked_mul(count)?);
        inner = inner.checked_mul(array.dimensions()[axis])?;
    }
    Some(start..start + count)
}
