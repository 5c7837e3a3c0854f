//! A value that borrows host memory to read.

use bufferry_shape::{PrimitiveType, Shape};

use crate::narrow::Allowed;
use crate::table::Table;
use crate::{Element, Leaf, LiteralError, Strides, check, element};

/// A value that borrows host memory to read: a host shape, and a [`Leaf`] for each of its leaves.
///
/// Sub-byte elements take one byte each, in the low bits. The other bits are zeros, or copies
/// of an integer's sign; uploading or storing any other byte is refused.
///
/// Constructors drop `E(n)`, `S(n)` and `SC(..)` from a shape. They refuse tiles, `L(n)`, `M(n)`,
/// unbounded dimensions, buffers and opaque values.
///
/// Literals of all three types compare by logical value, bit for bit: the same tree, element types,
/// current sizes and elements. Layouts, strides, bounds, unused bits and the spelling of a true
/// `pred` do not count. A leaf with impossible dynamic sizes equals nothing.
///
/// ```
/// use bufferry_literal::Literal;
///
/// let by_rows = Literal::array(&[1u8, 2, 3, 4], [2, 2])?;
/// let by_columns = Literal::from_slice(&"u8[2,2]{0,1}".parse()?, &[1u8, 3, 2, 4])?;
/// assert_eq!(by_rows, by_columns);
/// assert_eq!(by_columns.get::<u8>(&[], &[0, 1])?, 2);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
#[doc(alias = "LiteralSlice", alias = "BorrowingLiteral")]
pub struct Literal<'a> {
    pub(crate) shape: Shape,
    pub(crate) leaves: Table<Leaf<'a>>,
}

impl<'a> Literal<'a> {
    /// A row-major array.
    pub fn array<T: Element>(
        elements: &'a [T],
        dimensions: impl AsRef<[usize]>,
    ) -> Result<Self, LiteralError> {
        let shape = Shape::array(T::TYPE, dimensions)?;
        check::typed_slice(&shape, elements.len(), element::check_value::<T>)?;
        Ok(Self::dense(shape, bytemuck::cast_slice(elements)))
    }

    /// An array of rank 0.
    pub fn scalar<T: Element>(value: &'a T) -> Self {
        Self::dense(Shape::scalar(T::TYPE), bytemuck::bytes_of(value))
    }

    /// A token.
    pub fn token() -> Self {
        Self::dense(Shape::token(), &[])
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
    pub fn strided<T: Element>(
        elements: &'a [T],
        dimensions: impl AsRef<[usize]>,
        strides: Strides,
    ) -> Result<Self, LiteralError> {
        let leaf = Leaf::new(bytemuck::cast_slice(elements)).with_strides(strides);
        Self::from_leaves(&Shape::array(T::TYPE, dimensions)?, [leaf])
    }

    /// A static array of this shape, with `elements` in the shape's dimension order.
    /// Each must fit a sub-byte element type.
    pub fn from_slice<T: Element>(shape: &Shape, elements: &'a [T]) -> Result<Self, LiteralError> {
        check::typed_slice(shape, elements.len(), element::check_value::<T>)?;
        let literal = Self::from_bytes(shape, [bytemuck::cast_slice(elements)])?;
        let holds_values = T::TYPE == PrimitiveType::S8;
        literal.check_elements(if holds_values { Allowed::values } else { Allowed::bytes })?;
        Ok(literal)
    }

    /// A static value from one slice for each of the shape's leaves, at any alignment.
    /// A token's slice is empty.
    pub fn from_bytes(
        shape: &Shape,
        leaves: impl IntoIterator<Item = &'a [u8]>,
    ) -> Result<Self, LiteralError> {
        Self::from_leaves(shape, leaves.into_iter().map(Leaf::new))
    }

    /// Any value, from one [`Leaf`] for each of the shape's leaves. They may be strided or dynamic.
    pub fn from_leaves(
        shape: &Shape,
        leaves: impl IntoIterator<Item = Leaf<'a>>,
    ) -> Result<Self, LiteralError> {
        let shape = check::host_shape(shape)?;
        Ok(Self { leaves: check::leaves(&shape, leaves.into_iter(), check::source)?, shape })
    }

    #[inline]
    fn dense(shape: Shape, bytes: &'a [u8]) -> Self {
        Self { shape, leaves: Table::One(Leaf::new(bytes)) }
    }

    /// The host shape.
    #[inline]
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The memory of each of the shape's leaves, in order.
    #[inline]
    pub fn leaves(&self) -> &[Leaf<'a>] {
        &self.leaves
    }

    /// The part at and below `index`, which borrows the same memory.
    pub fn subtree(&self, index: &[usize]) -> Result<Self, LiteralError> {
        let leaves = Table::from_exact(self.leaves[self.shape.leaf_range(index)?].iter().cloned());
        Ok(Self { shape: self.shape.subshape(index)?.clone(), leaves })
    }

    /// Checks that every dynamic size is within its bound, which can fail for a view of a literal
    /// whose sizes were written. Takes constant time for a static shape.
    #[inline]
    pub fn check_dynamic_sizes(&self) -> Result<(), LiteralError> {
        if self.shape.is_static() {
            return Ok(());
        }
        for (position, (shape, leaf)) in self.shape.leaves().iter().zip(self.leaves()).enumerate() {
            if let Some((array, sizes)) = shape.as_array().zip(leaf.dynamic_sizes()) {
                check::dynamic_sizes(array, sizes)
                    .map_err(|cause| cause.at_position(&self.shape, position))?;
            }
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn leaf(&self, position: usize) -> Leaf<'a> {
        self.leaves[position].clone()
    }
}
