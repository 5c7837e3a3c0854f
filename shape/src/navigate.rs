//! Moving between paths, subshapes and positions in the flat list of leaves.

use std::ops::Range;

use crate::shape::Start;
use crate::{Shape, ShapeError, ShapeIndex};

impl Shape {
    /// Every subshape that is not a tuple, in pre-order.
    ///
    /// Only a tuple that holds tuples allocates, and only the first time.
    #[inline]
    pub fn leaves(&self) -> &[Shape] {
        match self.nested() {
            Some(nested) => nested.leaves.get_or_init(|| {
                let mut leaves = Vec::with_capacity(self.leaf_count());
                self.collect_leaves(&mut leaves);
                leaves.into()
            }),
            None if self.is_tuple() => self.children(),
            None => std::slice::from_ref(self),
        }
    }

    fn collect_leaves(&self, leaves: &mut Vec<Shape>) {
        if self.nested().is_some() {
            self.children().iter().for_each(|child| child.collect_leaves(leaves));
        } else {
            leaves.extend_from_slice(self.leaves());
        }
    }

    /// The subshape at `index`.
    #[inline]
    #[doc(alias = "GetSubshape")]
    pub fn subshape(&self, index: &[usize]) -> Result<&Shape, ShapeError> {
        self.locate(index).map(|(shape, _)| shape)
    }

    /// The positions in [`leaves`](Self::leaves) of the leaves at or below `index`.
    #[inline]
    pub fn leaf_range(&self, index: &[usize]) -> Result<Range<usize>, ShapeError> {
        let (shape, start) = self.locate(index)?;
        Ok(start.leaf as usize..start.leaf as usize + shape.leaf_count())
    }

    /// The index of the leaf at `position` in [`leaves`](Self::leaves), if there is one.
    pub fn leaf_index(&self, position: usize) -> Option<ShapeIndex> {
        if position >= self.leaf_count() {
            return None;
        }
        let (mut index, mut shape, mut rest) = (ShapeIndex::root(), self, position);
        while let Some(nested) = shape.nested() {
            // The last child that starts at or before the leaf: this passes over empty tuples.
            let child = nested.starts.partition_point(|start| start.leaf as usize <= rest) - 1;
            index.push(child);
            rest -= nested.starts[child].leaf as usize;
            shape = &shape.children()[child];
        }
        if shape.is_tuple() {
            index.push(rest);
        }
        Some(index)
    }

    /// Every subshape with its index, in pre-order, starting with this one.
    #[doc(alias = "ForEachSubshape")]
    pub fn subshapes(&self) -> impl Iterator<Item = (ShapeIndex, &Shape)> {
        let (mut index, mut parents, mut next) = (ShapeIndex::root(), Vec::new(), Some(self));
        std::iter::from_fn(move || {
            let current = next.take()?;
            let item = (index.clone(), current);
            parents.push(current);
            let mut position = 0;
            while let Some(&parent) = parents.last() {
                next = parent.children().get(position);
                if next.is_some() {
                    index.push(position);
                    break;
                }
                parents.pop();
                position = index.pop().map_or(0, |left| left + 1);
            }
            Some(item)
        })
    }

    #[inline]
    pub(crate) fn locate(&self, index: &[usize]) -> Result<(&Shape, Start), ShapeError> {
        let (mut shape, mut start) = (self, Start::default());
        for &position in index {
            let child = shape.children().get(position).ok_or_else(|| self.no_such_index(index))?;
            let step = match shape.nested() {
                Some(nested) => nested.starts[position],
                None => Start { leaf: position as u32, node: position as u32 + 1 },
            };
            start = Start { leaf: start.leaf + step.leaf, node: start.node + step.node };
            shape = child;
        }
        Ok((shape, start))
    }

    #[cold]
    fn no_such_index(&self, index: &[usize]) -> ShapeError {
        ShapeError::NoSuchIndex { index: index.into(), shape: self.clone() }
    }
}
