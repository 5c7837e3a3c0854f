//! Parts of a literal, which borrow the same memory.

use std::ptr::NonNull;

use bufferry_shape::{ArrayShape, Pick, Region, RegionProblem, Resolved};
use smallvec::SmallVec;

use crate::table::Table;
use crate::{Leaf, LeafMut, Literal, LiteralError, LiteralMut, Strides};

impl<'a> Literal<'a> {
    /// A part of this array, or another way to see its bytes. No element is copied.
    ///
    /// A part that is dense in its shape's dimension order has no strides. Any other has, and its
    /// bytes are those from its lowest element to its highest.
    ///
    /// ```
    /// use bufferry_literal::Literal;
    /// use bufferry_shape::Region;
    ///
    /// let table = Literal::array(&[1u8, 2, 3, 4, 5, 6], [3, 2])?;
    /// let rows = table.region(&Region::indices(0, [2, 0]))?;
    /// assert_eq!(rows.to_vec::<u8>(&[])?, [5, 6, 1, 2]);
    /// assert_eq!(rows.region(&Region::slice(1, 1..2))?.to_vec::<u8>(&[])?, [6, 2]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[doc(alias = "Slice", alias = "Reshape", alias = "BitcastConvert")]
    pub fn region(&self, region: &Region) -> Result<Literal<'a>, LiteralError> {
        let part = Part::of(self, region, Access::Read)?;
        // SAFETY: the part's elements lie within ours, and its gaps within our elements and gaps.
        let leaf = unsafe { Leaf::from_raw(part.bytes) };
        let leaf = part.strides.into_iter().fold(leaf, Leaf::with_strides);
        Ok(Literal { shape: part.array.into(), leaves: Table::One(leaf) })
    }
}

impl<'a> LiteralMut<'a> {
    /// Like [`Literal::region`], to write. It refuses a repeated index and [`Region::strided`].
    ///
    /// To use the whole again afterwards, take the region from `subtree_mut(&[])`.
    pub fn region(self, region: &Region) -> Result<LiteralMut<'a>, LiteralError> {
        let part = Part::of(&self.as_literal(), region, Access::Write)?;
        // SAFETY: as in `Literal::region`. No element is taken twice, and `self` is given up.
        let leaf = unsafe { LeafMut::from_raw(part.bytes) };
        let leaf = part.strides.into_iter().fold(leaf, LeafMut::with_strides);
        Ok(LiteralMut { shape: part.array.into(), leaves: Table::One(leaf) })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Access {
    Read,
    Write,
}

/// A static array among the bytes of a leaf. It holds no reference, since the gaps may be somebody else's.
struct Part {
    array: ArrayShape,
    bytes: NonNull<[u8]>,
    strides: Option<Strides>,
}

impl Part {
    fn of(whole: &Literal<'_>, region: &Region, access: Access) -> Result<Self, LiteralError> {
        let part = || {
            let resolved = region.resolve(whole.shape(), ArrayShape::host_byte_size)?;
            let array = whole.shape().as_array().ok_or(RegionProblem::NotAnArray)?;
            Self::resolved(array, &whole.leaves()[0], resolved, access)
        };
        part().map_err(|problem| region.refusal(whole.shape(), problem).into())
    }

    fn resolved(
        whole: &ArrayShape,
        leaf: &Leaf<'_>,
        region: Resolved<'_>,
        access: Access,
    ) -> Result<Self, RegionProblem> {
        let strides = leaf.strides().cloned().unwrap_or_else(|| Strides::dense(whole));
        let (array, part) = match region {
            Resolved::Picks(picks) => {
                if access == Access::Write {
                    check_no_repeats(&picks)?;
                }
                let sizes: SmallVec<[usize; 4]> = picks.iter().map(Pick::len).collect();
                let array = ArrayShape::new(whole.element_type(), sizes)?;
                let array = array.with_layout(whole.layout().clone())?;
                return Ok(Self::narrowed(array, leaf.as_raw(), strides.pick(&picks)));
            }
            Resolved::At { offset, array } => {
                let width = array.element_type().byte_width();
                if !offset.is_multiple_of(width) {
                    return Err(RegionProblem::Misaligned { offset, width });
                }
                let part = Strides::new(offset, Strides::dense(&array).byte_strides());
                (array, part)
            }
            Resolved::Strided { .. } if access == Access::Write => {
                return Err(RegionProblem::ReadOnly);
            }
            Resolved::Strided { offset, array, byte_strides } => {
                (array, Strides::new(offset, byte_strides))
            }
        };
        if !whole.is_static() || !array.is_static() {
            return Err(RegionProblem::Dynamic);
        }
        // Dropping an `E(n)`, as the constructors do, would misread packed bytes.
        let order = array.layout().clone().with_memory_space(0);
        if !order.is_order_only() {
            return Err(RegionProblem::LayoutAttributes);
        }
        match Self::narrowed(whole.clone(), leaf.as_raw(), strides) {
            Self { bytes, strides: None, .. } => {
                Ok(Self::narrowed(array.with_layout(order)?, bytes, part))
            }
            _ => Err(RegionProblem::NotContiguous),
        }
    }

    /// The array that `strides` place within `bytes`, with no byte before its first element or after its last.
    fn narrowed(array: ArrayShape, bytes: NonNull<[u8]>, strides: Strides) -> Self {
        let (span, strides) = strides.narrow(&array);
        assert!(span.end <= bytes.len(), "a region lies within its leaf");
        // SAFETY: that is within the leaf, which lies in one allocation.
        let start = unsafe { bytes.cast::<u8>().add(span.start) };
        Self { array, bytes: NonNull::slice_from_raw_parts(start, span.len()), strides }
    }
}

fn check_no_repeats(picks: &[Pick]) -> Result<(), RegionProblem> {
    let repeat = |(axis, pick): (usize, &Pick)| {
        pick.sorted().1.map(|index| RegionProblem::RepeatedIndex { axis, index })
    };
    picks.iter().enumerate().find_map(repeat).map_or(Ok(()), Err)
}
