//! Comparing shapes while ignoring layouts.

use std::fmt;

use crate::{Shape, ShapeIndex, ShapeKind};

/// The first place where two shapes differ in structure, element type or dimensions.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("shapes differ at {index}: {} and {}", Side(left), Side(right))]
#[non_exhaustive]
pub struct ShapeMismatch {
    /// Where they differ.
    pub index: ShapeIndex,
    /// The subshape there of the shape that was asked.
    pub left: Shape,
    /// The subshape there of the shape that it was compared with.
    pub right: Shape,
}

/// Tuples differ by their length, which abridged text would hide.
struct Side<'a>(&'a Shape);

impl fmt::Display for Side<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_tuple() {
            write!(f, "the {}-tuple ", self.0.children().len())?;
        }
        self.0.brief().fmt(f)
    }
}

impl Shape {
    /// Checks that both have the same tree, element types and dimensions. Layouts may differ, and
    /// a bound matches a static size. Takes constant time for clones.
    #[inline]
    #[doc(alias = "Compatible")]
    pub fn check_compatible(&self, other: &Shape) -> Result<(), ShapeMismatch> {
        match (self.kind(), other.kind()) {
            _ if self.ptr_eq(other) => Ok(()),
            (ShapeKind::Array(left), ShapeKind::Array(right))
            | (ShapeKind::Buffer(left), ShapeKind::Buffer(right))
                if left.is_compatible(right) =>
            {
                Ok(())
            }
            (ShapeKind::Tuple(left), ShapeKind::Tuple(right)) if left.len() == right.len() => {
                check_children(left, right)
            }
            (ShapeKind::Token, ShapeKind::Token) | (ShapeKind::Opaque, ShapeKind::Opaque) => Ok(()),
            _ => Err(mismatch(self, other)),
        }
    }
}

fn check_children(left: &[Shape], right: &[Shape]) -> Result<(), ShapeMismatch> {
    for (position, (left, right)) in left.iter().zip(right).enumerate() {
        if let Err(mut mismatch) = left.check_compatible(right) {
            mismatch.index = ShapeIndex::from([position]).join(&mismatch.index);
            return Err(mismatch);
        }
    }
    Ok(())
}

#[cold]
fn mismatch(left: &Shape, right: &Shape) -> ShapeMismatch {
    ShapeMismatch { index: ShapeIndex::root(), left: left.clone(), right: right.clone() }
}
