//! Where the units of an array lie in memory, when they are not simply one after another.

use bufferry_backend::Address;
use bufferry_literal::Strides;
use bufferry_shape::tiling::{Step, Tiling};
use bufferry_shape::{ArrayShape, Pick};
use smallvec::{SmallVec, smallvec};

/// An array of units, each a run of bytes. A unit's offset is the origin, plus one term for each axis.
///
/// Its *compact form* is the same units without gaps, in row-major order.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Placement {
    pub origin: isize,
    pub unit: usize,
    /// Major first. None is empty.
    pub axes: Vec<Axis>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Axis {
    pub pick: Pick,
    /// The digits of an index within tiles, least significant first.
    pub tiles: SmallVec<[Digit; 2]>,
    /// The stride of what is left of the index after those.
    pub stride: isize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Digit {
    pub radix: usize,
    pub stride: isize,
}

impl Axis {
    pub fn new(pick: Pick, stride: isize) -> Self {
        Self { pick, tiles: SmallVec::new(), stride }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.pick.len()
    }

    pub fn is_list(&self) -> bool {
        matches!(self.pick, Pick::List(_))
    }

    #[inline]
    pub fn offset(&self, position: usize) -> isize {
        let (mut index, mut offset) = (self.pick.at(position), 0);
        for digit in &self.tiles {
            offset += (index % digit.radix) as isize * digit.stride;
            index /= digit.radix;
        }
        offset + index as isize * self.stride
    }

    /// The distance between any two neighbours, if it is always the same.
    pub fn even_stride(&self) -> Option<isize> {
        match self.pick {
            _ if self.len() == 1 => Some(0),
            Pick::Steps { step, .. } if self.tiles.is_empty() => Some(self.stride * step as isize),
            _ => None,
        }
    }

    /// How many units from `position` on touch each other, up to `most`.
    #[inline]
    fn adjacent(&self, position: usize, unit: usize, most: usize) -> usize {
        let (first, mut most) = (self.pick.at(position), most.min(self.len() - position));
        let stride = self.tiles.first().map_or(self.stride, |digit| {
            most = most.min(digit.radix - first % digit.radix);
            digit.stride
        });
        match &self.pick {
            _ if stride != unit as isize => 1,
            Pick::Steps { step: 1, .. } => most,
            Pick::Steps { .. } => 1,
            Pick::List(indices) => {
                let pairs = indices[position..][..most].iter().zip(first..);
                pairs.take_while(|(index, next)| *index == next).count()
            }
        }
    }
}

impl Placement {
    /// The elements of a device array that is not empty, by its own axes. `None` if they are packed, or if its tiles
    /// fold axes or cut each other unevenly.
    pub fn of_array(array: &ArrayShape) -> Option<Self> {
        let (unit, tiling) =
            (array.element_type().byte_width(), Tiling::new(array.dimensions(), array.layout())?);
        if array.device_element_bits() < 8 {
            return None;
        }
        // The variables that stand for each axis, least significant first.
        let mut digits: Vec<SmallVec<[usize; 4]>> =
            (0..array.rank()).map(|axis| smallvec![axis]).collect();
        for step in &tiling.steps {
            let Step::Split { whole, outer, inner } = *step else { return None };
            for vars in &mut digits {
                let Some(position) = vars.iter().position(|var| *var == whole) else { continue };
                let is_even = tiling.extents[whole].is_multiple_of(tiling.extents[inner]);
                if !is_even && position + 1 < vars.len() {
                    return None;
                }
                vars[position] = outer;
                vars.insert(position, inner);
            }
        }
        let (mut strides, mut stride) = (vec![0; tiling.extents.len()], unit as isize);
        for &var in tiling.physical.iter().rev() {
            strides[var] = stride;
            stride *= tiling.extents[var] as isize;
        }
        let axes = digits.iter().zip(array.dimensions()).map(|(vars, &size)| {
            let mut tiles = SmallVec::<[Digit; 2]>::new();
            for &var in vars.iter().filter(|&&var| tiling.extents[var] > 1) {
                let (radix, stride) = (tiling.extents[var], strides[var]);
                match tiles.last_mut() {
                    Some(last) if last.stride * last.radix as isize == stride => {
                        last.radix *= radix
                    }
                    _ => tiles.push(Digit { radix, stride }),
                }
            }
            let stride = tiles.pop().map_or(0, |top| top.stride);
            Axis { pick: Pick::all(size), tiles, stride }
        });
        Some(Self { origin: 0, unit, axes: axes.collect() })
    }

    /// The elements of a host array that is not empty, by its own axes.
    pub fn of_strides(array: &ArrayShape, strides: &Strides) -> Self {
        let axes = array.dimensions().iter().zip(strides.byte_strides()).enumerate();
        let axes = axes.map(|(axis, (&size, &stride))| {
            // A list may be longer than its axis.
            let listed = strides.indices(axis).map(|list| Pick::list(list[..size].into()));
            Axis::new(listed.unwrap_or(Pick::all(size)), stride)
        });
        let (origin, unit) = (strides.origin() as isize, array.element_type().byte_width());
        Self { origin, unit, axes: axes.collect() }
    }

    /// Its compact form, with units of another size.
    pub fn compact(&self, unit: usize) -> Self {
        let (mut axes, mut stride) = (Vec::with_capacity(self.axes.len()), unit as isize);
        for axis in self.axes.iter().rev() {
            axes.push(Axis::new(Pick::all(axis.len()), stride));
            stride *= axis.len() as isize;
        }
        axes.reverse();
        Self { origin: 0, unit, axes }
    }

    /// The same units with the axes in another order.
    pub fn in_order(&self, minor_to_major: &[usize]) -> Self {
        let axes = minor_to_major.iter().rev().map(|&axis| self.axes[axis].clone()).collect();
        Self { axes, ..*self }
    }

    /// The same bytes in the same order, with as few axes and as large a unit as can be.
    pub fn merged(self) -> Self {
        let (mut origin, mut unit, mut axes) = (self.origin, self.unit, Vec::<Axis>::new());
        for axis in self.axes.into_iter().rev() {
            let Some(stride) = axis.even_stride() else {
                axes.push(axis);
                continue;
            };
            origin += axis.offset(0);
            let turn = |minor: &Axis| minor.even_stride()?.checked_mul(minor.len() as isize);
            match axes.last_mut() {
                _ if axis.len() == 1 => {}
                None if stride == unit as isize => unit *= axis.len(),
                Some(minor) if turn(minor) == Some(stride) => {
                    minor.pick = Pick::all(minor.len() * axis.len());
                }
                _ => axes.push(Axis::new(Pick::all(axis.len()), stride)),
            }
        }
        axes.reverse();
        Self { origin, unit, axes }
    }

    pub fn units(&self) -> usize {
        self.axes.iter().map(Axis::len).product()
    }

    /// The bytes of its compact form.
    pub fn len(&self) -> usize {
        self.units() * self.unit
    }

    /// The offset of its first unit.
    pub fn first(&self) -> isize {
        self.origin + self.axes.iter().map(|axis| axis.offset(0)).sum::<isize>()
    }

    /// From its lowest byte to past its highest. Tiles must be in the order of their indices, as a region's are.
    pub fn reach(&self) -> std::ops::Range<isize> {
        let first = self.origin..self.origin + self.unit as isize;
        self.axes.iter().fold(first, |reach, axis| {
            let sorted = Axis { pick: axis.pick.sorted().0, ..axis.clone() };
            let [a, b] = [0, sorted.len() - 1].map(|end| sorted.offset(end));
            reach.start + a.min(b)..reach.end + a.max(b)
        })
    }

    /// The mean length of its [runs](Self::runs).
    pub fn mean_run(&self) -> usize {
        let Some(axis) = self.axes.last() else { return self.unit };
        // The start of a long axis is sample enough.
        let (mut position, mut runs) = (0, 0);
        while position < axis.len() && runs < 256 {
            position += axis.adjacent(position, self.unit, usize::MAX);
            runs += 1;
        }
        position * self.unit / runs
    }

    /// Where the bytes in a `range` of the compact form lie. Units that touch along the last axis are one run.
    pub fn runs(&self, base: Address, range: std::ops::Range<usize>) -> Runs<'_> {
        let (mut rest, skip) = (range.start / self.unit, range.start % self.unit);
        let mut positions: SmallVec<[usize; 4]> = smallvec![0; self.axes.len()];
        for (position, axis) in positions.iter_mut().zip(&self.axes).rev() {
            (rest, *position) = (rest / axis.len(), rest % axis.len());
        }
        let (start, left) = (displace(base, self.origin), range.len());
        let mut runs =
            Runs { axes: &self.axes, unit: self.unit, start, row: start, positions, skip, left };
        runs.find_row();
        runs
    }

    /// The end of the largest [window](Self::window) of at most `most` units that starts at the unit `start`.
    pub fn window_end(&self, start: usize, most: usize) -> usize {
        let mut inner = self.units();
        for axis in &self.axes {
            inner /= axis.len();
            if start.is_multiple_of(inner) && inner <= most {
                return start + inner * (most / inner).min(axis.len() - start / inner % axis.len());
            }
        }
        start + 1
    }

    /// The units from `start` to an `end` that [`window_end`](Self::window_end) gave.
    pub fn window(&self, start: usize, end: usize) -> Self {
        let mut inner = self.units();
        let axes = self.axes.iter().map(|axis| {
            inner /= axis.len();
            let len = ((end - start) / inner).clamp(1, axis.len());
            let pick = axis.pick.then(&Pick::steps(start / inner % axis.len(), len, 1));
            Axis { pick, tiles: axis.tiles.clone(), stride: axis.stride }
        });
        Self { axes: axes.collect(), ..*self }
    }
}

#[inline]
pub(crate) fn displace(base: Address, offset: isize) -> Address {
    Address(base.0.wrapping_add_signed(offset as i64))
}

/// The start and the length of each run of bytes, in order.
#[derive(Clone, Debug)]
pub(crate) struct Runs<'a> {
    axes: &'a [Axis],
    unit: usize,
    start: Address,
    /// `start`, plus the terms of all axes but the last.
    row: Address,
    positions: SmallVec<[usize; 4]>,
    /// The bytes of the next unit that come before the range.
    skip: usize,
    left: usize,
}

impl Runs<'_> {
    #[inline]
    pub fn one(start: Address, len: usize) -> Self {
        let positions = SmallVec::new();
        Self { axes: &[], unit: len, start, row: start, positions, skip: 0, left: len }
    }

    /// Cuts two lists of as many bytes wherever either has a gap, and gives both starts and the length of each piece.
    #[inline]
    pub fn paired(mut self, mut other: Self) -> impl Iterator<Item = (Address, Address, usize)> {
        let (mut ours, mut theirs) = ((Address(0), 0), (Address(0), 0));
        std::iter::from_fn(move || {
            if ours.1 == 0 {
                ours = self.next()?;
            }
            if theirs.1 == 0 {
                theirs = other.next()?;
            }
            let (piece, len) = ((ours.0, theirs.0), ours.1.min(theirs.1));
            ours = (ours.0.offset(len), ours.1 - len);
            theirs = (theirs.0.offset(len), theirs.1 - len);
            Some((piece.0, piece.1, len))
        })
    }

    fn find_row(&mut self) {
        let outer = self.axes.iter().zip(&self.positions).rev().skip(1);
        self.row = displace(self.start, outer.map(|(axis, &position)| axis.offset(position)).sum());
    }

    fn next_row(&mut self) {
        for (position, axis) in self.positions.iter_mut().zip(self.axes).rev() {
            *position += 1;
            if *position < axis.len() {
                break;
            }
            *position = 0;
        }
        self.find_row();
    }
}

impl Iterator for Runs<'_> {
    type Item = (Address, usize);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        if self.left == 0 {
            return None;
        }
        let skip = std::mem::take(&mut self.skip);
        let Some((axis, position)) = self.axes.last().zip(self.positions.last_mut()) else {
            return Some((self.row.offset(skip), std::mem::take(&mut self.left)));
        };
        let start = displace(self.row, axis.offset(*position)).offset(skip);
        // No more units than bytes are left, and that bound needs no division.
        let count = axis.adjacent(*position, self.unit, self.left);
        let len = self.left.min(count * self.unit - skip);
        self.left -= len;
        *position += count;
        if *position == axis.len() {
            self.next_row();
        }
        Some((start, len))
    }
}
