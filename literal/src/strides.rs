//! Where the elements of a host array lie when it is not dense.

use std::ops::Range;
use std::sync::Arc;

use bufferry_shape::{ArrayShape, Layout, Pick};
use smallvec::SmallVec;

use crate::LeafError;
use crate::positions::Positions;

/// Where the elements of a host array lie in a slice of bytes.
///
/// Element `[i, j]` starts at byte `origin + i * byte_strides[0] + j * byte_strides[1]`, whatever
/// the shape's dimension order. Strides may be negative or unaligned. In a source they may also be
/// zero, or make elements overlap.
///
/// A region that takes a list of indices leaves that list in the strides: see [`indices`](Self::indices).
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
    /// The dimensions that have a list, in order. Only `pick` makes one, so an index times its stride fits an `isize`.
    lists: Vec<(usize, Arc<[usize]>)>,
}

impl Strides {
    /// Strides in bytes, one a dimension, from the element at byte `origin`.
    /// They are checked when a literal takes them.
    pub fn new(origin: usize, byte_strides: impl AsRef<[isize]>) -> Self {
        Self {
            origin,
            byte_strides: SmallVec::from_slice(byte_strides.as_ref()),
            lists: Vec::new(),
        }
    }

    /// The strides of a dense host array in its dimension order. Those of an empty array are 0.
    pub fn dense(array: &ArrayShape) -> Self {
        let unit = if array.element_count() > 0 { array.element_type().byte_width() } else { 0 };
        Self {
            origin: 0,
            byte_strides: Self::dense_steps(array.dimensions(), array.layout(), unit),
            lists: Vec::new(),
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

    /// The byte from which strides count. Without lists, the element whose indices are all 0 starts there.
    #[inline]
    pub fn origin(&self) -> usize {
        self.origin
    }

    /// The distance in bytes between neighbours, for each dimension.
    #[inline]
    pub fn byte_strides(&self) -> &[isize] {
        &self.byte_strides
    }

    /// The list by which a dimension's stride is multiplied, if it has one: index `i` then lies
    /// `list[i] * stride` bytes on, and not `i * stride`.
    ///
    /// Only the strides of a region with [`Region::indices`](bufferry_shape::Region::indices) in it have lists.
    ///
    /// ```
    /// # use bufferry_literal::Literal;
    /// # use bufferry_shape::Region;
    /// let part = Literal::array(&[0u16; 8], [8])?.region(&Region::indices(0, [5, 2, 3]))?;
    /// let strides = part.leaves()[0].strides().unwrap();
    /// assert_eq!(**strides.indices(0).unwrap(), [3, 0, 1]); // The leaf's bytes start at element 2.
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[inline]
    pub fn indices(&self, dimension: usize) -> Option<&Arc<[usize]>> {
        self.lists.iter().find(|(listed, _)| *listed == dimension).map(|(_, list)| list)
    }

    /// Whether any dimension has a list of [`indices`](Self::indices).
    #[inline]
    pub fn has_indices(&self) -> bool {
        !self.lists.is_empty()
    }

    /// The bytes that an index of one dimension adds to an element's place.
    #[inline]
    pub(crate) fn distance(&self, dimension: usize, index: usize) -> isize {
        let steps = self.indices(dimension).map_or(index, |list| list[index]);
        (steps as isize).wrapping_mul(self.byte_strides[dimension])
    }

    /// The bytes from the origin to the element at a multi-index, which may have entries to spare.
    #[inline]
    pub(crate) fn offset(&self, index: &[usize]) -> isize {
        let entries = index.iter().take(self.byte_strides.len()).enumerate();
        entries.fold(0, |sum, (dimension, &at)| sum.wrapping_add(self.distance(dimension, at)))
    }

    /// The strides of these indices of each dimension. Every list starts from its lowest index, so that the
    /// origin stays among the bytes that the part spans. They mean nothing if the part is empty.
    pub(crate) fn pick(&self, picks: &[Pick]) -> Self {
        let mut part = Self::new(self.origin, &self.byte_strides);
        for (dimension, (pick, stride)) in picks.iter().zip(&mut part.byte_strides).enumerate() {
            let pick = match self.indices(dimension) {
                Some(list) => Pick::List(list.clone()).then(pick),
                None => pick.clone(),
            };
            let (lowest, step) = match pick {
                Pick::Steps { start, step, .. } => (start, step),
                Pick::List(_) if *stride == 0 => continue,
                Pick::List(mut list) => {
                    let lowest = list.iter().copied().min().unwrap_or(0);
                    if lowest > 0 {
                        list = list.iter().map(|index| index - lowest).collect();
                    }
                    part.lists.push((dimension, list));
                    (lowest, 1)
                }
            };
            part.origin = part.origin.wrapping_add_signed(stride.wrapping_mul(lowest as isize));
            *stride = stride.wrapping_mul(step as isize);
        }
        part
    }

    /// The bytes that `array` spans, and its strides within those unless it is dense. It must be in bounds or empty.
    pub(crate) fn narrow(mut self, array: &ArrayShape) -> (Range<usize>, Option<Self>) {
        if array.element_count() == 0 {
            return (0..0, None);
        }
        let (start, end) = self.reach(array);
        let dense = Self::dense(array);
        let is_dense = array.dimensions().iter().enumerate().all(|(dimension, &size)| {
            let is_even = self.indices(dimension).is_none();
            size == 1 || is_even && self.byte_strides[dimension] == dense.byte_strides[dimension]
        });
        self.origin = self.origin.wrapping_sub(start as usize);
        (start as usize..end as usize, (!is_dense).then_some(self))
    }

    /// Checks that every element of `array` lies in a slice of `length` bytes.
    pub(crate) fn check_bounds(&self, array: &ArrayShape, length: usize) -> Result<(), LeafError> {
        if self.byte_strides.len() != array.rank() {
            let given = self.byte_strides.len();
            return Err(LeafError::StrideCount { expected: array.rank(), given });
        }
        for (dimension, list) in &self.lists {
            let (dimension, expected, given) =
                (*dimension, array.dimensions()[*dimension], list.len());
            if given < expected {
                return Err(LeafError::IndexCount { dimension, expected, given });
            }
        }
        let (start, end) = self.reach(array);
        if start >= 0 && end <= length as i128 {
            return Ok(());
        }
        let saturate = |byte: i128| byte.clamp(isize::MIN as i128, isize::MAX as i128) as isize;
        Err(LeafError::StridesOutOfBounds { start: saturate(start), end: saturate(end), length })
    }

    /// The lowest byte of any element, and one past the highest.
    pub(crate) fn reach(&self, array: &ArrayShape) -> (i128, i128) {
        let (mut start, mut end) = (self.origin as i128, self.origin as i128);
        if array.element_count() > 0 {
            // The steps sum to less than the element count, so this stays below 2^127.
            for (dimension, &stride) in self.byte_strides.iter().enumerate() {
                let steps = self.least_and_most(array, dimension);
                let [first, last] = steps.map(|steps| steps as i128 * stride as i128);
                start += first.min(last);
                end += first.max(last);
            }
            end += array.element_type().byte_width() as i128;
        }
        (start, end)
    }

    /// The least and the most that a dimension's stride is multiplied by. The array is not empty.
    fn least_and_most(&self, array: &ArrayShape, dimension: usize) -> [usize; 2] {
        let size = array.dimensions()[dimension];
        self.indices(dimension).map_or([0, size - 1], |list| {
            list[..size]
                .iter()
                .fold([usize::MAX, 0], |[least, most], &at| [least.min(at), most.max(at)])
        })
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
        if self.lists.iter().any(|(_, list)| Pick::List(list.clone()).sorted().1.is_some()) {
            return false;
        }
        let steps = self.byte_strides.iter().enumerate().map(|(dimension, stride)| {
            let [least, most] = self.least_and_most(array, dimension);
            (stride.unsigned_abs(), most - least)
        });
        let mut steps: SmallVec<[_; 8]> = steps.filter(|&(_, count)| count > 0).collect();
        steps.sort_unstable();
        let mut span = array.element_type().byte_width();
        steps.into_iter().all(|(stride, count)| {
            let clears = stride >= span;
            span += stride * count;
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
