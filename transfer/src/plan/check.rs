//! Whether one shape's value can go into another.

use bufferry_literal::relayout::is_castable;
use bufferry_shape::{ArrayShape, PrimitiveType, Shape, ShapeError, ShapeIndex, ShapeKind};

use crate::buffer::BufferSide;
use crate::{Error, Result};

/// The changes of element type that a transfer was asked for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Casts {
    #[default]
    None,
    To(PrimitiveType),
    Any,
}

impl Casts {
    fn permit(self, from: PrimitiveType, to: PrimitiveType) -> bool {
        from == to
            || is_castable(from) && is_castable(to) && (self == Self::Any || self == Self::To(to))
    }

    /// Refuses a cast that could do nothing for a source of this shape.
    pub fn check(self, source: &Shape) -> Result<()> {
        let Self::To(to) = self else { return Ok(()) };
        let mut arrays = source.leaves().iter().filter_map(Shape::as_array);
        if is_castable(to) && arrays.any(|array| is_castable(array.element_type())) {
            return Ok(());
        }
        Err(Error::InvalidUse(format!(
            "{} cannot be cast to {to}: casts are among f32, f16, bf16, f8e4m3fn and f8e5m2",
            source.brief()
        )))
    }

    /// The shape of new memory for a source of this shape.
    #[inline]
    pub fn apply(self, source: Shape) -> Result<Shape> {
        let Self::To(to) = self else { return Ok(source) };
        self.check(&source)?;
        source.try_map_arrays(|_, array| {
            if !is_castable(array.element_type()) {
                return Ok(array.clone());
            }
            // An `E(n)` of the old type would not fit the new one.
            let layout = array.layout().clone().with_element_size_in_bits(0);
            Ok(ArrayShape::from_dimensions(to, array.dimension_kinds())?.with_layout(layout)?)
        })
    }
}

pub(crate) fn check_transferable(side: &BufferSide<'_>) -> Result<()> {
    side.shape.check_transferable().map_err(|error| match error {
        ShapeError::Untransferable { index, shape, reason } => {
            ShapeError::Untransferable { index: side.index.join(&index), shape, reason }.into()
        }
        error => error.into(),
    })
}

/// Names a difference by its index in `side`'s buffer. Dynamic sizes are checked when they are known.
pub(super) fn check_fits(
    from: &Shape,
    to: &Shape,
    casts: Casts,
    side: &BufferSide<'_>,
) -> Result<()> {
    casts.check(from)?;
    match from.check_compatible(to) {
        Ok(()) => Ok(()),
        Err(_) => check_subtree(from, to, casts, &mut side.index.clone()),
    }
}

/// A shape's depth limit bounds the recursion.
fn check_subtree(from: &Shape, to: &Shape, casts: Casts, index: &mut ShapeIndex) -> Result<()> {
    match (from.kind(), to.kind()) {
        (ShapeKind::Tuple(from), ShapeKind::Tuple(to)) if from.len() == to.len() => {
            for (position, (from, to)) in from.iter().zip(to).enumerate() {
                index.push(position);
                check_subtree(from, to, casts, index)?;
                index.pop();
            }
            Ok(())
        }
        (ShapeKind::Array(from), ShapeKind::Array(to)) if may_fit(from, to, casts) => Ok(()),
        _ if from.check_compatible(to).is_ok() => Ok(()),
        _ => Err(Error::Mismatch { index: index.clone(), from: from.clone(), to: to.clone() }),
    }
}

/// Whether some sizes suit both arrays: the larger of two dimensions must be a bound.
fn may_fit(from: &ArrayShape, to: &ArrayShape, casts: Casts) -> bool {
    let mut dimensions = from.dimensions().iter().zip(to.dimensions()).enumerate();
    casts.permit(from.element_type(), to.element_type())
        && from.rank() == to.rank()
        && dimensions.all(|(axis, (ours, theirs))| {
            ours == theirs || if ours < theirs { to } else { from }.is_dynamic_dimension(axis)
        })
}
