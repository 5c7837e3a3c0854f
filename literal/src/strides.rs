//! Where the elements of a host array lie when it is not dense.

use bufferry_shape::{ArrayShape, Layout};
use smallvec::SmallVec;

use crate::LeafError;
use crate::positions::Positions;

/// Where the elements of a host array lie in a slice of bytes.
///
/// Element `[i, j]` starts at byte `origin + i * byte_strides[0] + j * byte_strides[1]`, whatever
/// the shape's dimension order. Strides may be negative or unaligned. In a source they may also be
/// zero, or make elements overlap.
///
/// ```
/// use bufferry_literal::{Literal, Strides};
///
/// let backwards = Literal::strided(&[1u16, 2, 3], [3], Strides::new(4, [-2]))?;
/// assert_eq!(backwards.to_vec::<u16>(&[])?, [3, 2, 1]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Strides {
    origin: usize,
    byte_strides: SmallVec<[isize; 4]>,
}

impl Strides {
    /// Strides in bytes, one a dimension, from the element at byte `origin`.
    /// They are checked when a literal takes them.
    pub fn new(origin: usize, byte_strides: impl AsRef<[isize]>) -> Self {
        Self { origin, byte_strides: SmallVec::from_slice(byte_strides.as_ref()) }
    }

    /// The strides of a dense host array in its dimension order. Those of an empty array are 0.
    pub fn dense(array: &ArrayShape) -> Self {
        let unit = if array.element_count() > 0 { array.element_type().byte_width() } else { 0 };
        Self {
            origin: 0,
            byte_strides: Self::dense_steps(array.dimensions(), array.layout(), unit),
        }
    }

    /// The stride of each of `dimensions` when they lie in `order` without gaps. `unit` is that of the most minor:
    /// 1 for strides in elements, or an element's width for strides in bytes.
    ///
    /// A size of 0 counts as 1, as in PyTorch.
    ///
    /// ```
    /// # use bufferry_literal::Strides;
    /// # use bufferry_shape::Layout;
    /// assert_eq!(*Strides::dense_steps(&[2, 0, 3], &Layout::row_major(3), 1), [3, 3, 1]);
    /// assert_eq!(*Strides::dense_steps(&[2, 3], &Layout::column_major(2), 4), [4, 8]);
    /// ```
    #[doc(hidden)]
    pub fn dense_steps(dimensions: &[usize], order: &Layout, unit: usize) -> SmallVec<[isize; 4]> {
        let (mut steps, mut step) = (SmallVec::from_elem(0, dimensions.len()), unit as isize);
        for &dimension in order.minor_to_major() {
            steps[dimension] = step;
            // Only an empty array's product can overflow, and its strides mean nothing.
            step = step.checked_mul(dimensions[dimension].max(1) as isize).unwrap_or(unit as isize);
        }
        steps
    }

    /// Strides in bytes as C libraries give them, from a pointer to the element whose indices are all 0, and the
    /// length of the shortest slice that holds every element. It starts [`origin`](Self::origin) bytes before
    /// that pointer.
    ///
    /// ```
    /// use bufferry_literal::Strides;
    /// use bufferry_shape::{ArrayShape, PrimitiveType};
    ///
    /// let array = ArrayShape::new(PrimitiveType::F32, [2, 3])?;
    /// assert_eq!(Strides::enclosing(&array, [-16, 4])?, (Strides::new(16, [-16, 4]), 28));
    /// assert!(Strides::enclosing(&array, [isize::MIN, 4]).is_err());
    /// assert!(Strides::enclosing(&array, [4]).is_err());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn enclosing(
        array: &ArrayShape,
        byte_strides: impl AsRef<[isize]>,
    ) -> Result<(Self, usize), LeafError> {
        let mut strides = Self::new(0, byte_strides);
        let (start, end) = strides.reach(array);
        strides.origin = start.unsigned_abs().min(isize::MAX as u128) as usize;
        strides.check_bounds(array, isize::MAX as usize)?;
        Ok((strides, (end - start) as usize))
    }

    /// The byte at which the element whose indices are all 0 starts.
    #[inline]
    pub fn origin(&self) -> usize {
        self.origin
    }

    /// The distance in bytes between neighbours, for each dimension.
    #[inline]
    pub fn byte_strides(&self) -> &[isize] {
        &self.byte_strides
    }

    /// Checks that every element of `array` lies in a slice of `length` bytes.
    pub(crate) fn check_bounds(&self, array: &ArrayShape, length: usize) -> Result<(), LeafError> {
        if self.byte_strides.len() != array.rank() {
            let given = self.byte_strides.len();
            return Err(LeafError::StrideCount { expected: array.rank(), given });
        }
        let (start, end) = self.reach(array);
        if start >= 0 && end <= length as i128 {
            return Ok(());
        }
        let saturate = |byte: i128| byte.clamp(isize::MIN as i128, isize::MAX as i128) as isize;
        Err(LeafError::StridesOutOfBounds { start: saturate(start), end: saturate(end), length })
    }

    /// The lowest byte of any element, and one past the highest.
    fn reach(&self, array: &ArrayShape) -> (i128, i128) {
        let (mut start, mut end) = (self.origin as i128, self.origin as i128);
        if array.element_count() > 0 {
            // The steps sum to less than the element count, so this stays below 2^127.
            for (&size, &stride) in array.dimensions().iter().zip(&self.byte_strides) {
                let distance = (size - 1) as i128 * stride as i128;
                start += distance.min(0);
                end += distance.max(0);
            }
            end += array.element_type().byte_width() as i128;
        }
        (start, end)
    }

    /// Checks that no two elements share a byte. The bounds must have been checked.
    pub(crate) fn check_disjoint(&self, array: &ArrayShape) -> Result<(), LeafError> {
        if array.element_count() == 0 || self.nests(array) || self.interleaves(array) {
            Ok(())
        } else {
            Err(LeafError::OverlappingStrides)
        }
    }

    /// Whether each stride steps over all that the smaller ones span, as in any sliced array.
    fn nests(&self, array: &ArrayShape) -> bool {
        let steps = self.byte_strides.iter().map(|stride| stride.unsigned_abs());
        let mut steps: SmallVec<[(usize, usize); 8]> =
            steps.zip(array.dimensions().iter().copied()).filter(|&(_, size)| size > 1).collect();
        steps.sort_unstable();
        let mut span = array.element_type().byte_width();
        steps.into_iter().all(|(stride, size)| {
            let clears = stride >= span;
            span += stride * (size - 1);
            clears
        })
    }

    /// Whether elements are disjoint although strides do not nest. No formula decides this, so it
    /// marks each byte, in time and memory that the slice's length bounds.
    fn interleaves(&self, array: &ArrayShape) -> bool {
        let (start, end) = self.reach(array);
        let (start, span) = (start as usize, (end - start) as usize);
        let mut taken = Vec::<u8>::new();
        if array.host_byte_size() > span || taken.try_reserve_exact(span.div_ceil(8)).is_err() {
            return false;
        }
        taken.resize(span.div_ceil(8), 0);
        let positions = Positions::at_bounds(array, Some(self));
        positions.rows().flat_map(|row| row.elements()).flatten().all(|byte| {
            let (slot, bit) = (&mut taken[(byte - start) / 8], 1 << ((byte - start) % 8));
            std::mem::replace(slot, *slot | bit) & bit == 0
        })
    }
}
