//! Finds a [`Region`] in a leaf: its shape, where its bytes lie, and which they are.

mod footprint;
mod placement;
#[cfg(all(test, not(loom)))]
mod tests;

use std::sync::Arc;

use bufferry_backend::Address;
use bufferry_literal::Strides;
use bufferry_shape::tiling::Tiling;
use bufferry_shape::{ArrayShape, Layout, Pick, Picks, Region, RegionProblem, Resolved, Shape};

pub(crate) use self::footprint::{Footprint, gcd};
pub(crate) use self::placement::{Axis, Placement, Runs, displace};

/// A region of one leaf. Offsets count from the leaf's start.
///
/// Its shape describes its *compact form*: its runs of bytes, one after another. So a transfer changes the layout
/// as it would for any leaf, and then only has to scatter or gather runs.
#[derive(Debug)]
pub(crate) struct LeafRegion {
    pub shape: Shape,
    /// Its first byte in the compact form.
    pub start: usize,
    pub footprint: Footprint,
    /// `None` if it is one run.
    scattered: Option<Scattered>,
}

#[derive(Debug)]
struct Scattered {
    of: Parent,
    picks: Picks,
    runs: Arc<Placement>,
    /// Why it cannot be written.
    read_only: Option<RegionProblem>,
}

/// The array that elements are picked from.
#[derive(Clone, Debug)]
struct Parent {
    start: usize,
    array: ArrayShape,
    /// They replace the array's layout, and come with all the bytes that they reach.
    strides: Option<(Strides, Footprint)>,
}

impl LeafRegion {
    pub fn contiguous(start: usize, array: ArrayShape) -> Self {
        let footprint = Footprint::solid(start..start + array.device_byte_size());
        Self { shape: array.into(), start, footprint, scattered: None }
    }

    /// A region of `within`, or else of all of `leaf`, whose first byte has the given `address`.
    pub fn new(
        region: &Region,
        within: Option<&Self>,
        leaf: &Shape,
        address: u64,
    ) -> Result<Self, RegionProblem> {
        let (shape, start) = within.map_or((leaf, 0), |within| (&within.shape, within.start));
        let scattered = within.and_then(|within| within.scattered.as_ref());
        let resolved = region.resolve(shape, ArrayShape::device_byte_size)?;
        let (Some(whole), Some(leaf)) = (shape.as_array(), leaf.as_array()) else {
            return Err(RegionProblem::NotAnArray);
        };
        let space = leaf.layout().memory_space();
        let here =
            |array: ArrayShape| array.with_layout(array.layout().clone().with_memory_space(space));
        match (resolved, scattered) {
            (Resolved::Picks(inner), Some(Scattered { of, picks, .. })) => {
                of.pick(picks.iter().zip(&inner).map(|(outer, inner)| outer.then(inner)).collect())
            }
            (Resolved::Picks(picks), None) => {
                Parent { start, array: here(whole.clone())?, strides: None }.pick(picks)
            }
            (_, Some(_)) => Err(RegionProblem::NotContiguous),
            (Resolved::At { offset, array }, None) => {
                let (start, width) = (start + offset, array.element_type().byte_width());
                let is_as_aligned = offset == 0 && array.element_type() == whole.element_type();
                if !is_as_aligned && !(address + start as u64).is_multiple_of(width as u64) {
                    return Err(RegionProblem::Misaligned { offset: start, width });
                }
                Ok(Self::contiguous(start, here(array)?))
            }
            (Resolved::Strided { offset, array, byte_strides }, None) => {
                let picks = array.dimensions().iter().copied().map(Pick::all).collect();
                // The region lies within the leaf, so its strides cannot overflow.
                let (strides, len) = Strides::enclosing(&array, byte_strides)
                    .map_err(|_| RegionProblem::NotContiguous)?;
                let start = start + offset - strides.origin();
                let strides = Some((strides, Footprint::solid(start..start + len)));
                Parent { start, array: here(array)?, strides }.pick(picks)
            }
        }
    }

    /// Where its runs lie, if there are several.
    pub fn runs(&self) -> Option<&Arc<Placement>> {
        self.scattered.as_ref().map(|scattered| &scattered.runs)
    }

    /// All of its runs, if its first byte is at `first`.
    pub fn runs_from(&self, first: Address) -> Runs<'_> {
        match self.runs() {
            Some(runs) => runs.runs(displace(first, -(self.start as isize)), 0..runs.len()),
            None => Runs::one(first, self.footprint.cover.len()),
        }
    }

    /// The positions of two regions that share a byte, if any do. It compares pairs or walks runs, whichever are fewer.
    pub fn find_overlap(regions: &[&Self]) -> Option<[usize; 2]> {
        let runs = |region: &&Self| region.runs().map_or(1, |runs| runs.len() / runs.mean_run());
        let footprints = regions.iter().map(|region| &region.footprint);
        if regions.iter().map(runs).sum::<usize>() < regions.len().saturating_pow(2) {
            return Footprint::find_overlap(&Vec::from_iter(footprints));
        }
        let earlier = footprints.clone();
        footprints.enumerate().find_map(|(later, bytes)| {
            Some([earlier.clone().take(later).position(|other| other.overlaps(bytes))?, later])
        })
    }

    pub fn check_writable(&self) -> Result<(), RegionProblem> {
        self.scattered
            .as_ref()
            .and_then(|scattered| scattered.read_only.clone())
            .map_or(Ok(()), Err)
    }

    /// Where the elements of a static `array` lie that is not empty, and is `region` or else a whole leaf.
    /// `None` as for [`Placement::of_array`].
    pub fn elements(region: Option<&Self>, array: &ArrayShape) -> Option<Placement> {
        match region.and_then(|region| region.scattered.as_ref()) {
            Some(Scattered { of, picks, .. }) => of.elements(picks),
            None => {
                let origin = region.map_or(0, |region| region.start) as isize;
                Some(Placement { origin, ..Placement::of_array(array)? })
            }
        }
    }
}

impl Parent {
    fn pick(&self, picks: Picks) -> Result<LeafRegion, RegionProblem> {
        let (array, layout) = (&self.array, self.array.layout());
        let is_whole = |axis: usize| picks[axis].is_all(array.dimensions()[axis]);
        if self.strides.is_none() && (0..array.rank()).all(is_whole) {
            return Ok(LeafRegion::contiguous(self.start, array.clone()));
        }
        let sizes: Vec<_> = picks.iter().map(Pick::len).collect();
        let picked = ArrayShape::new(array.element_type(), sizes)?;
        let same_tiles = layout.clone().with_tail_padding_alignment(1);
        let tiling = Tiling::new(array.dimensions(), layout).filter(|_| picked.element_count() > 0);
        let Some(tiling) = tiling else {
            return Ok(LeafRegion::contiguous(self.start, picked.with_layout(same_tiles)?));
        };

        // The axes that no tile covers come first, and are variables of their own.
        let untiled =
            &tiling.physical[..tiling.physical.partition_point(|var| *var < array.rank())];
        let keeps_tiles = self.strides.is_none()
            && (0..array.rank()).all(|axis| untiled.contains(&axis) || is_whole(axis));
        let units = |picks: &Picks| match keeps_tiles {
            true => self.blocks(picks, untiled, tiling.slots),
            false => {
                let elements = self.elements(picks).ok_or(RegionProblem::CutsTile)?;
                Ok(elements.in_order(layout.minor_to_major()).merged())
            }
        };
        let no_tiles = || Layout::to_order_only(layout).with_memory_space(layout.memory_space());
        let picked = picked.with_layout(if keeps_tiles { same_tiles } else { no_tiles() })?;
        let runs = units(&picks)?;
        let start = runs.first() as usize;
        if runs.axes.is_empty() && self.strides.is_none() {
            return Ok(LeafRegion::contiguous(start, picked));
        }

        let (footprint, read_only) = match &self.strides {
            Some((_, reach)) => (reach.clone(), Some(RegionProblem::ReadOnly)),
            None => {
                let (sorted, repeated): (Picks, Vec<_>) = picks.iter().map(Pick::sorted).unzip();
                let repeated = repeated.into_iter().enumerate().find_map(|(axis, index)| {
                    Some(RegionProblem::RepeatedIndex { axis, index: index? })
                });
                let units = units(&sorted)?;
                let has_padding = keeps_tiles && tiling.slots > array.element_count();
                let footprint = Footprint::window((array, self.start), sorted, has_padding, &units);
                (footprint.ok_or(RegionProblem::CutsTile)?, repeated)
            }
        };
        let scattered =
            Some(Scattered { of: self.clone(), picks, runs: Arc::new(runs), read_only });
        Ok(LeafRegion { shape: picked.into(), start, footprint, scattered })
    }

    fn elements(&self, picks: &Picks) -> Option<Placement> {
        let mut elements = match &self.strides {
            Some((strides, _)) => Placement::of_strides(&self.array, strides),
            None => Placement::of_array(&self.array)?,
        };
        elements.origin += self.start as isize;
        elements.axes.iter_mut().zip(picks).for_each(|(axis, pick)| axis.pick = pick.clone());
        Some(elements)
    }

    /// The runs of picks that cut only the `untiled` axes, of an array with so many `slots`.
    fn blocks(
        &self,
        picks: &Picks,
        untiled: &[usize],
        slots: usize,
    ) -> Result<Placement, RegionProblem> {
        let sizes = self.array.dimensions();
        let mut axes: Vec<_> =
            untiled.iter().map(|&axis| (picks[axis].clone(), sizes[axis])).collect();
        while axes.pop_if(|(pick, size)| pick.is_all(*size)).is_some() {}
        let count: usize = axes.iter().map(|(_, size)| size).product();
        let mut bits = slots / count * self.array.device_element_bits() as usize;

        // Packed blocks share bytes, and are taken in groups that do not.
        let (group, is_alone) = (8 / gcd(bits, 8), axes.last().is_some_and(|last| last.1 == count));
        if let Some((pick, size)) = axes.last_mut().filter(|_| group > 1) {
            match *pick {
                Pick::Steps { start, len, step: 1 }
                    if start % group == 0
                        && len % group == 0
                        && (*size % group == 0 || is_alone) =>
                {
                    (*pick, *size) = (Pick::steps(start / group, len / group, 1), *size / group);
                    bits *= group;
                }
                _ => return Err(RegionProblem::CutsByte),
            }
        }

        let mut stride = bits / 8;
        let axes = axes.into_iter().rev().map(|(pick, size)| {
            let axis = Axis::new(pick, stride as isize);
            stride *= size;
            axis
        });
        let mut axes: Vec<_> = axes.collect();
        axes.reverse();
        Ok(Placement { origin: self.start as isize, unit: bits / 8, axes }.merged())
    }
}
