//! Typed reads and writes, the same on all three kinds of literal.

use std::fmt;

use bufferry_shape::{ArrayShape, PrimitiveType, Shape};
use bytemuck::checked::{self, CheckedCastError};

use crate::error::try_with_capacity;
use crate::positions::Positions;
use crate::{
    Element, Leaf, LeafError, LeafMut, Literal, LiteralError, LiteralMut, OwnedLiteral, element,
};

/// How much `Debug` shows of a literal.
const DEBUG_LEAVES: usize = 4;
const DEBUG_BYTES: usize = 16;

macro_rules! reads {
    ($($literal:ty: $name:literal),*) => {$(
        impl $literal {
            /// The elements of the array at `index` as they are stored: in the shape's dimension
            /// order, up to the bounds. The leaf must be dense, and aligned for `T`.
            #[doc(alias = "data")]
            pub fn slice<T: Element>(&self, index: &[usize]) -> Result<&[T], LiteralError> {
                let (array, position) = find(self.shape(), index)?;
                slice(array, &self.leaf(position)).map_err(at(self.shape(), index))
            }

            /// One element of the array at `index`, by its index in each dimension.
            pub fn get<T: Element>(
                &self,
                index: &[usize],
                element: &[usize],
            ) -> Result<T, LiteralError> {
                let (array, position) = find(self.shape(), index)?;
                get(array, &self.leaf(position), element).map_err(at(self.shape(), index))
            }

            /// The elements of the array at `index` within its current sizes, in row-major order.
            pub fn to_vec<T: Element>(&self, index: &[usize]) -> Result<Vec<T>, LiteralError> {
                let (array, position) = find(self.shape(), index)?;
                let leaf = self.leaf(position);
                let positions = locate::<T>(array, &leaf).map_err(at(self.shape(), index))?;
                gather(array.element_type(), leaf.bytes(), &positions)
            }

            /// The current size of each dimension of the array at `index`, checked against its
            /// bounds.
            #[doc(alias = "GetDynamicSize")]
            pub fn sizes(&self, index: &[usize]) -> Result<Vec<usize>, LiteralError> {
                let (array, position) = find(self.shape(), index)?;
                let positions = Positions::of(array, &self.leaf(position));
                Ok(positions.map_err(at(self.shape(), index))?.sizes().to_vec())
            }
        }

        impl fmt::Debug for $literal {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({}", $name, self.shape().brief())?;
                let count = self.shape().leaf_count();
                for position in 0..count.min(DEBUG_LEAVES) {
                    preview(f, &self.leaf(position))?;
                }
                f.write_str(if count > DEBUG_LEAVES { ", ...)" } else { ")" })
            }
        }
    )*};
}

macro_rules! writes {
    ($($literal:ty),*) => {$(
        impl $literal {
            /// Like [`slice`](Self::slice), to write.
            pub fn slice_mut<T: Element>(
                &mut self,
                index: &[usize],
            ) -> Result<&mut [T], LiteralError> {
                let (shape, leaf) = self.shape_and_leaf_mut(find(self.shape(), index)?.1);
                slice_mut(find(shape, index)?.0, leaf).map_err(at(shape, index))
            }

            /// Sets one element of the array at `index`, by its index in each dimension.
            pub fn set<T: Element>(
                &mut self,
                index: &[usize],
                element: &[usize],
                value: T,
            ) -> Result<(), LiteralError> {
                let (shape, leaf) = self.shape_and_leaf_mut(find(self.shape(), index)?.1);
                set(find(shape, index)?.0, leaf, element, value).map_err(at(shape, index))
            }

            /// Sets the size of every dimension of the dynamic array at `index`. No element moves.
            #[doc(alias = "SetDynamicSize")]
            pub fn set_sizes(&mut self, index: &[usize], sizes: &[i32]) -> Result<(), LiteralError> {
                let (shape, leaf) = self.shape_and_leaf_mut(find(self.shape(), index)?.1);
                set_sizes(find(shape, index)?.0, leaf, sizes).map_err(at(shape, index))
            }
        }
    )*};
}

reads!(Literal<'_>: "Literal", LiteralMut<'_>: "LiteralMut", OwnedLiteral: "OwnedLiteral");
writes!(LiteralMut<'_>, OwnedLiteral);

/// The array at `index`, and its position among the leaves.
fn find<'s>(shape: &'s Shape, index: &[usize]) -> Result<(&'s ArrayShape, usize), LiteralError> {
    let array = shape.subshape(index)?.as_array();
    let array = array.ok_or(LeafError::NotAnArray).map_err(at(shape, index))?;
    Ok((array, shape.leaf_range(index)?.start))
}

fn at(shape: &Shape, index: &[usize]) -> impl FnOnce(LeafError) -> LiteralError {
    move |cause| cause.at_index(shape, index)
}

fn slice<'a, T: Element>(array: &ArrayShape, leaf: &Leaf<'a>) -> Result<&'a [T], LeafError> {
    element::check_bits::<T>(array.element_type())?;
    match leaf.bytes() {
        _ if leaf.strides().is_some() => Err(LeafError::Strided),
        [] => Ok(&[]),
        bytes => checked::try_cast_slice(bytes).map_err(cast_error::<T>),
    }
}

fn slice_mut<'a, T: Element>(
    array: &ArrayShape,
    leaf: LeafMut<'a>,
) -> Result<&'a mut [T], LeafError> {
    element::check_bits::<T>(array.element_type())?;
    match leaf.into_parts() {
        (_, Some(_strides), _) => Err(LeafError::Strided),
        ([], ..) => Ok(&mut []),
        (bytes, ..) => checked::try_cast_slice_mut(bytes).map_err(cast_error::<T>),
    }
}

fn cast_error<T>(error: CheckedCastError) -> LeafError {
    match error {
        CheckedCastError::InvalidBitPattern => LeafError::NotBool,
        CheckedCastError::PodCastError(_) => LeafError::Misaligned { alignment: align_of::<T>() },
    }
}

fn locate<T: Element>(array: &ArrayShape, leaf: &Leaf<'_>) -> Result<Positions, LeafError> {
    element::check_value::<T>(array.element_type())?;
    Positions::of(array, leaf)
}

fn get<T: Element>(array: &ArrayShape, leaf: &Leaf<'_>, element: &[usize]) -> Result<T, LeafError> {
    let range = locate::<T>(array, leaf)?.element(element)?;
    Ok(element::decode(array.element_type(), &leaf.bytes()[range]))
}

fn set<T: Element>(
    array: &ArrayShape,
    leaf: LeafMut<'_>,
    element: &[usize],
    value: T,
) -> Result<(), LeafError> {
    let range = locate::<T>(array, &leaf.as_leaf())?.element(element)?;
    element::encode(array.element_type(), value, &mut leaf.into_bytes()[range])
}

fn set_sizes(array: &ArrayShape, mut leaf: LeafMut<'_>, sizes: &[i32]) -> Result<(), LeafError> {
    let stored = leaf.dynamic_sizes_mut().unwrap_or_default();
    if stored.len() != sizes.len() {
        return Err(LeafError::DynamicSizeCount { expected: stored.len(), given: sizes.len() });
    }
    crate::check::dynamic_sizes(array, sizes)?;
    stored.copy_from_slice(sizes);
    Ok(())
}

fn gather<T: Element>(
    stored: PrimitiveType,
    bytes: &[u8],
    positions: &Positions,
) -> Result<Vec<T>, LiteralError> {
    let mut values = try_with_capacity(positions.element_count())?;
    let decode = |element| element::decode::<T>(stored, element);
    for row in positions.rows() {
        match row.contiguous() {
            Some(range) => values.extend(bytes[range].chunks_exact(size_of::<T>()).map(decode)),
            None => values.extend(row.elements().map(|range| decode(&bytes[range]))),
        }
    }
    Ok(values)
}

/// Writes the first bytes of a leaf in hexadecimal, and its dynamic sizes.
fn preview(f: &mut fmt::Formatter<'_>, leaf: &Leaf<'_>) -> fmt::Result {
    f.write_str(", <")?;
    leaf.bytes().iter().take(DEBUG_BYTES).try_for_each(|byte| write!(f, "{byte:02x}"))?;
    f.write_str(if leaf.bytes().len() > DEBUG_BYTES { "...>" } else { ">" })?;
    leaf.dynamic_sizes().map_or(Ok(()), |sizes| write!(f, " sized {sizes:?}"))
}
