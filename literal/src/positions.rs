//! The positions of an array's elements in its bytes, in logical row-major order.

use std::ops::Range;

use bufferry_shape::ArrayShape;
use smallvec::SmallVec;

use crate::{Leaf, LeafError, Strides, check};

/// The elements within an array's current sizes.
///
/// Every offset that names an element is in bounds once the strides have been checked.
pub(crate) struct Positions {
    sizes: SmallVec<[usize; 4]>,
    strides: Strides,
    width: usize,
}

/// The elements whose indices differ only in the last dimension.
#[derive(Clone, Copy)]
pub(crate) struct Row<'a> {
    start: usize,
    axis: Axis<'a>,
    width: usize,
}

/// One dimension, at its current size.
#[derive(Clone, Copy)]
struct Axis<'a> {
    size: usize,
    stride: isize,
    list: Option<&'a [usize]>,
}

impl Positions {
    pub(crate) fn at_bounds(array: &ArrayShape, strides: Option<&Strides>) -> Self {
        Self {
            sizes: SmallVec::from_slice(array.dimensions()),
            strides: strides.cloned().unwrap_or_else(|| Strides::dense(array)),
            width: array.element_type().byte_width(),
        }
    }

    /// The positions of `leaf` within its dynamic sizes, which anyone may have written.
    pub(crate) fn of(array: &ArrayShape, leaf: &Leaf<'_>) -> Result<Self, LeafError> {
        let positions = Self::at_bounds(array, leaf.strides());
        let Some(sizes) = leaf.dynamic_sizes() else { return Ok(positions) };
        check::dynamic_sizes(array, sizes)?;
        Ok(Self { sizes: sizes.iter().map(|&size| size as usize).collect(), ..positions })
    }

    pub(crate) fn sizes(&self) -> &[usize] {
        &self.sizes
    }

    pub(crate) fn element_count(&self) -> usize {
        if self.sizes.contains(&0) { 0 } else { self.sizes.iter().product() }
    }

    /// The bytes of the element at a multi-index.
    pub(crate) fn element(&self, element: &[usize]) -> Result<Range<usize>, LeafError> {
        let inside = element.iter().zip(&self.sizes).all(|(index, size)| index < size);
        if !inside || element.len() != self.sizes.len() {
            let sizes = self.sizes().into();
            return Err(LeafError::NoSuchElement { element: element.into(), sizes });
        }
        let start = self.strides.origin().wrapping_add_signed(self.strides.offset(element));
        Ok(start..start + self.width)
    }

    /// The multi-index of the element that has `number` others before it.
    pub(crate) fn index_of(&self, mut number: usize) -> Box<[usize]> {
        let mut index = Box::<[usize]>::from(self.sizes());
        for entry in index.iter_mut().rev() {
            (number, *entry) = (number / *entry, number % *entry);
        }
        index
    }

    /// Every row, in order. A scalar is one row of one element.
    pub(crate) fn rows(&self) -> impl Iterator<Item = Row<'_>> {
        let (count, width) = (self.element_count(), self.width);
        let mut outer: SmallVec<[_; 4]> =
            (0..self.sizes.len()).map(|d| (0, self.axis(d))).collect();
        let last = outer.pop().map_or(Axis { size: 1, stride: 0, list: None }, |(_, axis)| axis);
        let firsts = outer.iter().filter(|_| count > 0).map(|(_, axis)| axis.distance(0));
        let mut next = firsts.fold(self.strides.origin(), usize::wrapping_add);
        (0..count / last.size.max(1)).map(move |_| {
            let row = Row { start: next, axis: last, width };
            for (index, axis) in outer.iter_mut().rev() {
                next = next.wrapping_sub(axis.distance(*index));
                *index = if *index + 1 < axis.size { *index + 1 } else { 0 };
                next = next.wrapping_add(axis.distance(*index));
                if *index > 0 {
                    break;
                }
            }
            row
        })
    }

    fn axis(&self, dimension: usize) -> Axis<'_> {
        Axis {
            size: self.sizes[dimension],
            stride: self.strides.byte_strides()[dimension],
            list: self.strides.indices(dimension).map(|list| &**list),
        }
    }
}

impl Axis<'_> {
    /// The bytes that an index adds to an element's place. Those of a negative stride wrap.
    #[inline]
    fn distance(self, index: usize) -> usize {
        self.list.map_or(index, |list| list[index]).wrapping_mul(self.stride as usize)
    }
}

impl Row<'_> {
    /// The bytes of each element.
    #[inline]
    pub(crate) fn elements(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.axis.size).map(move |index| {
            let start = self.start.wrapping_add(self.axis.distance(index));
            start..start + self.width
        })
    }

    /// The bytes of all elements, if they follow each other.
    #[inline]
    pub(crate) fn contiguous(self) -> Option<Range<usize>> {
        let Axis { size, stride, list } = self.axis;
        (stride == self.width as isize && list.is_none())
            .then(|| self.start..self.start + size * self.width)
    }
}
