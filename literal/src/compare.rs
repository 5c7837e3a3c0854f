//! Equality of logical values.

use bufferry_shape::{ArrayShape, Shape};

use crate::element::{canonical, has_many_spellings};
use crate::positions::Positions;
use crate::{Leaf, Literal, LiteralMut, OwnedLiteral};

macro_rules! equality {
    ($($left:ty),*) => {$(
        equality!($left => Literal<'_>, LiteralMut<'_>, OwnedLiteral);
    )*};
    ($left:ty => $($right:ty),*) => {$(
        impl PartialEq<$right> for $left {
            fn eq(&self, other: &$right) -> bool {
                let pairs = self.shape().leaves().iter().zip(other.shape().leaves());
                same_tree(self.shape(), other.shape())
                    && pairs.enumerate().all(|(position, (left, right))| {
                        same_leaf(left, &self.leaf(position), right, &other.leaf(position))
                    })
            }
        }
    )*};
}

equality!(Literal<'_>, LiteralMut<'_>, OwnedLiteral);

fn same_tree(left: &Shape, right: &Shape) -> bool {
    left.ptr_eq(right)
        || (left.is_tuple() == right.is_tuple()
            && left.children().len() == right.children().len()
            && left.children().iter().zip(right.children()).all(|(l, r)| same_tree(l, r)))
}

fn same_leaf(left_shape: &Shape, left: &Leaf<'_>, right_shape: &Shape, right: &Leaf<'_>) -> bool {
    match (left_shape.as_array(), right_shape.as_array()) {
        (Some(left_array), Some(right_array)) => same_array(left_array, left, right_array, right),
        (left_array, right_array) => left_array.is_none() && right_array.is_none(),
    }
}

fn same_array(array: &ArrayShape, left: &Leaf<'_>, other: &ArrayShape, right: &Leaf<'_>) -> bool {
    let stored = array.element_type();
    let exact = !has_many_spellings(stored);
    let dense = left.strides().is_none() && right.strides().is_none();
    if dense && array.is_static() && array == other {
        let identical = left.bytes() == right.bytes();
        if identical || exact {
            return identical;
        }
    }
    let (Ok(lefts), Ok(rights)) = (Positions::of(array, left), Positions::of(other, right)) else {
        return false;
    };
    if stored != other.element_type() || lefts.sizes() != rights.sizes() {
        return false;
    }
    let same = |left: &[u8], right: &[u8]| {
        if exact {
            left == right
        } else {
            left.iter().zip(right).all(|(&l, &r)| canonical(stored, l) == canonical(stored, r))
        }
    };
    let same_at = |(l, r)| same(&left.bytes()[l], &right.bytes()[r]);
    lefts.rows().zip(rights.rows()).all(|(left_row, right_row)| {
        match left_row.contiguous().zip(right_row.contiguous()) {
            Some(ranges) => same_at(ranges),
            None => left_row.elements().zip(right_row.elements()).all(same_at),
        }
    })
}
