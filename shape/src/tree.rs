//! A value for every node of a shape.

use crate::{Shape, ShapeError, ShapeIndex};

/// A shape with a `T` at every node, tuples included. The values lie flat, in pre-order.
///
/// ```
/// use bufferry_shape::ShapeTree;
///
/// let depths = ShapeTree::from_fn("(u8[], (f32[2]))".parse()?, |index, _| index.len());
/// assert_eq!((depths.values(), depths.get(&[1, 0])?), (&[0, 1, 1, 2][..], &2));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShapeTree<T> {
    shape: Shape,
    values: Vec<T>,
}

impl<T> ShapeTree<T> {
    /// A tree with a clone of `value` at every node.
    pub fn new(shape: Shape, value: T) -> Self
    where
        T: Clone,
    {
        Self { values: vec![value; shape.node_count()], shape }
    }

    /// A tree with what `value` returns for each node, asked in pre-order.
    pub fn from_fn(shape: Shape, mut value: impl FnMut(&ShapeIndex, &Shape) -> T) -> Self {
        let mut values = Vec::with_capacity(shape.node_count());
        values.extend(shape.subshapes().map(|(index, subshape)| value(&index, subshape)));
        Self { shape, values }
    }

    /// The shape.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The value at `index`.
    #[doc(alias = "element")]
    pub fn get(&self, index: &[usize]) -> Result<&T, ShapeError> {
        Ok(&self.values[self.shape.locate(index)?.1.node as usize])
    }

    /// The value at `index`, to change.
    pub fn get_mut(&mut self, index: &[usize]) -> Result<&mut T, ShapeError> {
        Ok(&mut self.values[self.shape.locate(index)?.1.node as usize])
    }

    /// Every value, in pre-order.
    pub fn values(&self) -> &[T] {
        &self.values
    }

    /// Every node's index and value, in pre-order.
    pub fn iter(&self) -> impl Iterator<Item = (ShapeIndex, &T)> {
        self.shape.subshapes().map(|(index, _)| index).zip(&self.values)
    }

    /// Like [`iter`](Self::iter), with values that can be changed.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (ShapeIndex, &mut T)> {
        self.shape.subshapes().map(|(index, _)| index).zip(&mut self.values)
    }

    /// Every leaf's index and value, in pre-order. An empty tuple is not a leaf.
    pub fn leaves(&self) -> impl Iterator<Item = (ShapeIndex, &T)> {
        only_leaves(&self.shape, &self.values)
    }

    /// Like [`leaves`](Self::leaves), with values that can be changed.
    pub fn leaves_mut(&mut self) -> impl Iterator<Item = (ShapeIndex, &mut T)> {
        only_leaves(&self.shape, &mut self.values)
    }

    /// A tree of the same shape with `map` applied to every value.
    pub fn map<U>(&self, map: impl FnMut(&T) -> U) -> ShapeTree<U> {
        ShapeTree { shape: self.shape.clone(), values: self.values.iter().map(map).collect() }
    }

    /// Like [`map`](Self::map), stopping at the first error.
    pub fn try_map<U, E>(&self, map: impl FnMut(&T) -> Result<U, E>) -> Result<ShapeTree<U>, E> {
        let values = self.values.iter().map(map).collect::<Result<_, _>>()?;
        Ok(ShapeTree { shape: self.shape.clone(), values })
    }

    /// A copy of the part of the tree at and below `index`.
    #[doc(alias = "SubShapeTree")]
    pub fn subtree(&self, index: &[usize]) -> Result<Self, ShapeError>
    where
        T: Clone,
    {
        let (shape, start) = self.shape.locate(index)?;
        let values = self.values[start.node as usize..][..shape.node_count()].to_vec();
        Ok(Self { shape: shape.clone(), values })
    }
}

fn only_leaves<V>(
    shape: &Shape,
    values: impl IntoIterator<Item = V>,
) -> impl Iterator<Item = (ShapeIndex, V)> {
    shape
        .subshapes()
        .zip(values)
        .filter_map(|((index, shape), value)| (!shape.is_tuple()).then_some((index, value)))
}
