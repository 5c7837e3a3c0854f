//! A device layout as nested loops, in each of which the host address has a constant stride.
//!
//! Splitting a loop by a tile keeps that form, and so does any reordering. Padding becomes linear
//! bounds on the loop indices. Only a `*` that is then cut unevenly has no such form.
//!
//! A dimension that is smaller on the host has such a bound too. So has one with a list of indices:
//! its loops have no stride, and the sum that is bounded is the entry of the list.
//!
//! Host offsets wrap: those of padding may overflow and are never used, and those of elements come
//! out right because their true values fit.

use std::mem::take;
use std::ops::Range;

use bufferry_shape::tiling::{Step, Tiling};
use smallvec::{SmallVec, smallvec};

use super::host::HostView;

/// One loop over device slots. Its extent is at least 2.
#[derive(Clone, Debug, Default)]
pub(super) struct Axis {
    pub extent: usize,
    /// Slots from one index to the next.
    pub slots: usize,
    /// Host bytes from one index to the next.
    pub host: isize,
    /// What an index counts for in each of the grid's bounds.
    weights: Vec<usize>,
}

impl Axis {
    fn weight(&self, bound: usize) -> usize {
        self.weights.get(bound).copied().unwrap_or(0)
    }

    /// The axis that takes `step` indices of this one at a time.
    fn coarser(&self, step: usize) -> Self {
        Self {
            extent: self.extent.div_ceil(step),
            slots: 0,
            host: self.host.wrapping_mul(step as isize),
            weights: self.weights.iter().map(|weight| weight * step).collect(),
        }
    }

    /// Whether one step of this axis is the same as a whole turn of `minor`.
    fn continues(&self, minor: &Self) -> bool {
        let bounds = self.weights.len().max(minor.weights.len());
        self.host == minor.host.wrapping_mul(minor.extent as isize)
            && (0..bounds)
                .all(|b| Some(self.weight(b)) == minor.weight(b).checked_mul(minor.extent))
    }
}

/// Adjacent axes, major first.
type Axes = Vec<Axis>;

/// A range of indices on each axis.
pub(super) type Cuboid = SmallVec<[Range<usize>; 8]>;

/// What the slots of a cuboid hold.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Content {
    Elements,
    Padding,
}

/// The loops of a layout, major first, with neighbours merged wherever they can be.
#[derive(Debug, Default)]
pub(super) struct Grid {
    pub axes: Axes,
    /// A slot holds an element if each weighted sum of its indices is below its bound.
    bounds: Vec<usize>,
    /// Each dimension that has a list, and its bound.
    lists: Vec<(usize, usize)>,
}

impl Grid {
    /// Returns `None` if the layout has no such form with these host strides.
    pub fn new(tiling: &Tiling, host: &HostView) -> Option<Self> {
        let mut grid = Self::default();
        let mut vars = vec![Axes::new(); tiling.extents.len()];
        for (dimension, &size) in host.shape.dimensions().iter().enumerate() {
            let (extent, stride) =
                (tiling.extents[dimension], host.strides.byte_strides()[dimension]);
            let mut axis = Axis { extent, host: stride, ..Axis::default() };
            if host.strides.indices(dimension).is_some() {
                axis.host = 0;
                grid.lists.push((dimension, grid.bounds.len()));
                grid.bound(&mut axis, size);
            } else if size < extent {
                grid.bound(&mut axis, size);
            }
            append(&mut vars[dimension], [axis]);
        }
        for &step in &tiling.steps {
            match step {
                Step::Fold { major, minor, whole } => {
                    vars[whole] = take(&mut vars[major]);
                    let minor = take(&mut vars[minor]);
                    append(&mut vars[whole], minor);
                }
                Step::Split { whole, outer, inner } => {
                    let axes = take(&mut vars[whole]);
                    (vars[outer], vars[inner]) = grid.split(axes, tiling.extents[inner])?;
                }
            }
        }
        for &var in &tiling.physical {
            append(&mut grid.axes, take(&mut vars[var]));
        }
        let mut slots = 1;
        for axis in grid.axes.iter_mut().rev() {
            axis.slots = slots;
            slots *= axis.extent;
        }
        Some(grid)
    }

    /// Makes padding of the indices of `axis` from `limit` on.
    fn bound(&mut self, axis: &mut Axis, limit: usize) {
        axis.weights.resize(self.bounds.len(), 0);
        axis.weights.push(1);
        self.bounds.push(limit);
    }

    /// The dimensions that have a list of indices.
    pub fn listed_dimensions(&self) -> impl Iterator<Item = usize> {
        self.lists.iter().map(|&(dimension, _)| dimension)
    }

    /// The listed dimension that `axis` is part of, if any, and how many entries one of its steps passes.
    pub fn list_of(&self, axis: &Axis) -> Option<(usize, usize)> {
        let mut weights = self.lists.iter().map(|&(listed, bound)| (listed, axis.weight(bound)));
        weights.find(|&(_, weight)| weight > 0)
    }

    /// Splits off minor axes with `size` indices in all. Only the most major axis may be padded.
    fn split(&mut self, mut outer: Axes, mut size: usize) -> Option<(Axes, Axes)> {
        let mut inner = Axes::new();
        while size > 1 {
            let mut axis = outer.pop().unwrap_or(Axis { extent: 1, ..Axis::default() });
            if !outer.is_empty() && size.is_multiple_of(axis.extent) {
                size /= axis.extent;
                inner.insert(0, axis);
                continue;
            }
            if !axis.extent.is_multiple_of(size) {
                if !outer.is_empty() {
                    return None;
                }
                let extent = axis.extent;
                self.bound(&mut axis, extent);
            }
            if axis.extent > size {
                outer.push(axis.coarser(size));
            }
            inner.insert(0, Axis { extent: take(&mut size), ..axis });
        }
        Some((outer, inner))
    }

    /// How many leading slots match a dense host array, if all the others are padding.
    pub fn dense_prefix(&self, width: usize) -> Option<usize> {
        match &self.axes[..] {
            _ if !self.lists.is_empty() || self.bounds.contains(&0) => None,
            [] => Some(1),
            [axis] if axis.host == width as isize => {
                let limits = self.bounds.iter().enumerate();
                let limits = limits.filter(|&(bound, _)| axis.weight(bound) > 0);
                let limits = limits.map(|(bound, limit)| limit.div_ceil(axis.weight(bound)));
                Some(limits.fold(axis.extent, usize::min))
            }
            _ => None,
        }
    }

    /// How many consecutive slots it takes to reach runs of `bytes` on the host, or the longest
    /// runs that it has.
    pub fn slots_for_host_runs(&self, width: usize, bytes: usize) -> usize {
        let (mut run, mut slots) = (width, 1);
        while run < bytes
            && let Some(axis) = self.axes.iter().find(|axis| axis.host.unsigned_abs() == run)
        {
            let indices = axis.extent.min(bytes.div_ceil(run));
            slots = slots.max(indices * axis.slots);
            run *= indices;
        }
        slots
    }

    /// Covers `slots` with disjoint cuboids, each all elements or all padding.
    pub fn for_each_cuboid(&self, slots: Range<usize>, mut visit: impl FnMut(&Cuboid, Content)) {
        let mut pending: SmallVec<[Cuboid; 4]> = SmallVec::new();
        let mut start = slots.start;
        while start < slots.end {
            let (cuboid, len) = self.largest_cuboid(start, slots.end - start);
            start += len;
            pending.push(cuboid);
            while let Some(cuboid) = pending.pop() {
                if let Some(content) = self.sort_out(&cuboid, |part| pending.push(part)) {
                    visit(&cuboid, content);
                }
            }
        }
    }

    /// The cuboid of the most consecutive slots from `start`, up to `limit`, and their number.
    fn largest_cuboid(&self, start: usize, limit: usize) -> (Cuboid, usize) {
        let mut cuboid: Cuboid = smallvec![];
        let (mut rest, mut len) = (start, None);
        for axis in &self.axes {
            let first = rest / axis.slots;
            rest %= axis.slots;
            cuboid.push(if len.is_some() {
                0..axis.extent
            } else if rest == 0 && axis.slots <= limit {
                let count = (axis.extent - first).min(limit / axis.slots);
                len = Some(count * axis.slots);
                first..first + count
            } else {
                first..first + 1
            });
        }
        (cuboid, len.unwrap_or(1))
    }

    /// Says what a cuboid holds, or cuts it along a bound that crosses it.
    fn sort_out(&self, cuboid: &Cuboid, mut emit: impl FnMut(Cuboid)) -> Option<Content> {
        let mut crossing = None;
        for (bound, &limit) in self.bounds.iter().enumerate() {
            let terms = self.axes.iter().zip(cuboid).map(|(axis, r)| (axis.weight(bound), r));
            let (least, most) = terms.fold((0, 0), |(least, most), (weight, range)| {
                (least + weight * range.start, most + weight * (range.end - 1))
            });
            if least >= limit {
                return Some(Content::Padding);
            }
            if most >= limit {
                crossing = crossing.or(Some((bound, limit - least, most - least)));
            }
        }
        let Some((bound, room, spread)) = crossing else { return Some(Content::Elements) };

        let free = (0..cuboid.len()).filter(|&i| cuboid[i].len() > 1);
        let cut = free.max_by_key(|&i| self.axes[i].weight(bound)).expect("the sum varies");
        let (weight, range) = (self.axes[cut].weight(bound), &cuboid[cut]);
        let others = spread - weight * (range.len() - 1);
        let inside_end = range.start + room.saturating_sub(others).div_ceil(weight);
        let outside_start = range.end.min(range.start + room.div_ceil(weight));
        let crossed = (inside_end..outside_start).map(|index| index..index + 1);
        for part in crossed.chain([outside_start..range.end, range.start..inside_end]) {
            if !part.is_empty() {
                let mut cuboid = cuboid.clone();
                cuboid[cut] = part;
                emit(cuboid);
            }
        }
        None
    }
}

/// Adds minor axes, dropping those that do not loop and merging those that continue each other.
fn append(axes: &mut Axes, minor: impl IntoIterator<Item = Axis>) {
    for mut axis in minor.into_iter().filter(|axis| axis.extent > 1) {
        if let Some(major) = axes.pop_if(|major| major.continues(&axis)) {
            axis.extent *= major.extent;
        }
        axes.push(axis);
    }
}
