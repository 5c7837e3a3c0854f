//! A value that borrows host memory to write.

use bufferry_shape::Shape;
use bytemuck::Pod;

use crate::table::Table;
use crate::{Element, Leaf, LeafMut, Literal, LiteralError, Strides, check, element};

/// A value that borrows host memory to write: a host shape, and a [`LeafMut`] for each of its
/// leaves. It treats shapes as a [`Literal`] does.
///
/// Any bytes may be written to it, so it cannot borrow `bool`s. Lend `u8`s for `pred`.
///
/// ```compile_fail,E0277
/// bufferry_literal::LiteralMut::array(&mut [true, false], [2]);
/// ```
#[doc(alias = "MutableBorrowingLiteral")]
pub struct LiteralMut<'a> {
    pub(crate) shape: Shape,
    pub(crate) leaves: Table<LeafMut<'a>>,
}

impl<'a> LiteralMut<'a> {
    /// A row-major array.
    pub fn array<T: Element + Pod>(
        elements: &'a mut [T],
        dimensions: impl AsRef<[usize]>,
    ) -> Result<Self, LiteralError> {
        let shape = Shape::array(T::TYPE, dimensions)?;
        check::typed_slice(&shape, elements.len(), element::check_bits::<T>)?;
        Ok(Self::dense(shape, bytemuck::cast_slice_mut(elements)))
    }

    /// An array of rank 0.
    pub fn scalar<T: Element + Pod>(value: &'a mut T) -> Self {
        Self::dense(Shape::scalar(T::TYPE), bytemuck::bytes_of_mut(value))
    }

    /// A token.
    pub fn token() -> Self {
        Self::dense(Shape::token(), &mut [])
    }

    /// A tuple of literals. No element is copied.
    pub fn tuple(children: impl IntoIterator<Item = Self>) -> Result<Self, LiteralError> {
        let mut leaves = Vec::new();
        let shape = Shape::tuple(children.into_iter().map(|child| {
            child.leaves.append_to(&mut leaves);
            child.shape
        }))?;
        Ok(Self { shape, leaves: Table::Many(leaves) })
    }

    /// An array whose elements lie among `elements` where `strides`, in bytes, puts them.
    /// They may not overlap, and the bytes between them are never written.
    pub fn strided<T: Element + Pod>(
        elements: &'a mut [T],
        dimensions: impl AsRef<[usize]>,
        strides: Strides,
    ) -> Result<Self, LiteralError> {
        let leaf = LeafMut::new(bytemuck::cast_slice_mut(elements)).with_strides(strides);
        Self::from_leaves(&Shape::array(T::TYPE, dimensions)?, [leaf])
    }

    /// A static array of this shape, with `elements` in the shape's dimension order.
    pub fn from_slice<T: Element + Pod>(
        shape: &Shape,
        elements: &'a mut [T],
    ) -> Result<Self, LiteralError> {
        check::typed_slice(shape, elements.len(), element::check_bits::<T>)?;
        Self::from_bytes(shape, [bytemuck::cast_slice_mut(elements)])
    }

    /// A static value from one slice for each of the shape's leaves, at any alignment.
    /// A token's slice is empty.
    pub fn from_bytes(
        shape: &Shape,
        leaves: impl IntoIterator<Item = &'a mut [u8]>,
    ) -> Result<Self, LiteralError> {
        Self::from_leaves(shape, leaves.into_iter().map(LeafMut::new))
    }

    /// Any value, from one [`LeafMut`] for each of the shape's leaves. They may be strided or
    /// dynamic.
    pub fn from_leaves(
        shape: &Shape,
        leaves: impl IntoIterator<Item = LeafMut<'a>>,
    ) -> Result<Self, LiteralError> {
        let shape = check::host_shape(shape)?;
        Ok(Self { leaves: check::leaves(&shape, leaves.into_iter(), check::destination)?, shape })
    }

    #[inline]
    fn dense(shape: Shape, bytes: &'a mut [u8]) -> Self {
        Self { shape, leaves: Table::One(LeafMut::new(bytes)) }
    }

    /// The host shape.
    #[inline]
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The memory of each of the shape's leaves, in order.
    #[inline]
    pub fn leaves(&self) -> &[LeafMut<'a>] {
        &self.leaves
    }

    /// The memory of each of the shape's leaves, in order, to write.
    ///
    /// It lends views and not the table itself, so no leaf can be swapped for one that does not
    /// fit the shape.
    #[inline]
    pub fn leaves_mut(&mut self) -> impl ExactSizeIterator<Item = LeafMut<'_>> {
        self.leaves.iter_mut().map(LeafMut::reborrow)
    }

    /// [`shape`](Self::shape) and [`leaves_mut`](Self::leaves_mut), to use at the same time.
    #[inline]
    #[doc(hidden)]
    pub fn shape_and_leaves_mut(&mut self) -> (&Shape, impl ExactSizeIterator<Item = LeafMut<'_>>) {
        (&self.shape, self.leaves.iter_mut().map(LeafMut::reborrow))
    }

    /// A view to read.
    #[inline]
    pub fn as_literal(&self) -> Literal<'_> {
        let leaves = Table::from_exact(self.leaves.iter().map(LeafMut::as_leaf));
        Literal { shape: self.shape.clone(), leaves }
    }

    /// A view of the part at and below `index`, to write. The empty index reborrows the whole.
    pub fn subtree_mut(&mut self, index: &[usize]) -> Result<LiteralMut<'_>, LiteralError> {
        let leaves = self.leaves[self.shape.leaf_range(index)?].iter_mut().map(LeafMut::reborrow);
        let leaves = Table::from_exact(leaves);
        Ok(LiteralMut { shape: self.shape.subshape(index)?.clone(), leaves })
    }

    /// A view of the part at and below `index`, to read.
    pub fn subtree(&self, index: &[usize]) -> Result<Literal<'_>, LiteralError> {
        let leaves = self.leaves[self.shape.leaf_range(index)?].iter().map(LeafMut::as_leaf);
        Ok(Literal {
            shape: self.shape.subshape(index)?.clone(),
            leaves: Table::from_exact(leaves),
        })
    }

    #[inline]
    pub(crate) fn leaf(&self, position: usize) -> Leaf<'_> {
        self.leaves[position].as_leaf()
    }

    #[inline]
    pub(crate) fn shape_and_leaf_mut(&mut self, position: usize) -> (&Shape, LeafMut<'_>) {
        (&self.shape, self.leaves[position].reborrow())
    }
}
