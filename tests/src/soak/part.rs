//! Views, of a buffer and of its model.

use std::ops::Range;

use bufferry::{BufferView, BufferViewMut, ShapedBuffer};
use fastrand::Rng;

use super::Checked;
use super::model::{Content, Form, Tree};

/// The whole of a buffer, or one leaf of a tuple.
#[derive(Clone, Copy, Debug)]
pub struct Part {
    pub leaf: Option<usize>,
}

impl Part {
    pub const WHOLE: Self = Self { leaf: None };

    pub fn draw(tree: &Tree, random: &mut Rng) -> Self {
        if random.bool() {
            Self::WHOLE
        } else {
            Self::leaf(tree, random.usize(..tree.leaves.len()))
        }
    }

    pub fn leaf(tree: &Tree, position: usize) -> Self {
        Self { leaf: (tree.form == Form::Tuple).then_some(position) }
    }

    pub fn view<'a>(&self, buffer: &'a ShapedBuffer) -> Checked<BufferView<'a>> {
        Ok(buffer.view(self.leaf.as_slice())?)
    }

    pub fn view_mut<'a>(&self, buffer: &'a mut ShapedBuffer) -> Checked<BufferViewMut<'a>> {
        Ok(buffer.view_mut(self.leaf.as_slice())?)
    }

    pub fn read(&self, tree: &Tree) -> Tree {
        match self.leaf {
            None => tree.clone(),
            Some(leaf) => Tree { leaves: vec![tree.leaves[leaf].clone()], form: Form::Matrix },
        }
    }

    /// The positions of its leaves.
    pub fn leaves(&self, tree: &Tree) -> Range<usize> {
        self.leaf.map_or(0..tree.leaves.len(), |leaf| leaf..leaf + 1)
    }

    /// Whether a write is refused outright.
    pub fn is_unwritable(&self, tree: &Tree) -> bool {
        self.read(tree).has(&Content::Taken)
    }

    pub fn write(&self, tree: &mut Tree, value: &Tree) {
        let (mut new, leaves) = (self.read(tree), self.leaves(tree));
        new.assign(value);
        tree.leaves.splice(leaves, new.leaves);
    }

    /// Checks whether an upload was rightly taken or refused, and writes its value if it was taken.
    pub fn overwrite<T>(
        &self,
        tree: &mut Tree,
        value: &Tree,
        started: bufferry::Result<T>,
    ) -> Checked<Option<T>> {
        match started {
            Ok(_) if self.is_unwritable(tree) => Err("a write should have been refused".into()),
            Ok(started) => {
                self.write(tree, value);
                Ok(Some(started))
            }
            Err(error) if self.is_unwritable(tree) => {
                self.read(tree).explain(&error).map(|()| None)
            }
            Err(error) => value.explain(&error).map(|()| None),
        }
    }
}
