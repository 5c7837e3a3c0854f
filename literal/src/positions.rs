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
    stride: isize,
    list: Option<&'a [usize]>,
    length: usize,
    width: usize,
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
        let length = self.sizes.last().copied().unwrap_or(1);
        let stride = self.strides.byte_strides().last().copied().unwrap_or(0);
        let mut outer = SmallVec::<[usize; 4]>::from_elem(0, self.sizes.len().saturating_sub(1));
        let list = self.strides.indices(outer.len()).map(|list| &**list);
        let count = self.element_count() / length.max(1);
        let mut offset = if count > 0 { self.strides.offset(&outer) } else { 0 };
        (0..count).map(move |_| {
            let start = self.strides.origin().wrapping_add_signed(offset);
            for (dimension, index) in outer.iter_mut().enumerate().rev() {
                offset = offset.wrapping_sub(self.strides.distance(dimension, *index));
                *index = if *index + 1 < self.sizes[dimension] { *index + 1 } else { 0 };
                offset = offset.wrapping_add(self.strides.distance(dimension, *index));
                if *index > 0 {
                    break;
                }
            }
            Row { start, stride, list, length, width: self.width }
        })
    }
}

impl Row<'_> {
    /// The bytes of each element.
    #[inline]
    pub(crate) fn elements(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.length).map(move |index| {
            let steps = self.list.map_or(index, |list| list[index]);
            let start = self.start.wrapping_add(steps.wrapping_mul(self.stride as usize));
            start..start + self.width
        })
    }

    /// The bytes of all elements, if they follow each other.
    #[inline]
    pub(crate) fn contiguous(self) -> Option<Range<usize>> {
        (self.stride == self.width as isize && self.list.is_none())
            .then(|| self.start..self.start + self.length * self.width)
    }
}
