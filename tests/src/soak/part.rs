//! Views, of a buffer and of its model.

use std::ops::Range;

use bufferry::{BufferView, BufferViewMut, ShapedBuffer};
use fastrand::Rng;

use super::Checked;
use super::model::{Content, Form, Tree};

/// The whole of a buffer, one leaf of a tuple, or some bytes of a static leaf.
#[derive(Clone, Debug)]
pub struct Part {
    pub leaf: Option<usize>,
    pub bytes: Option<Range<usize>>,
}

impl Part {
    pub const WHOLE: Self = Self { leaf: None, bytes: None };

    pub fn draw(tree: &Tree, random: &mut Rng) -> Self {
        let (kind, position) = (random.u8(..6), random.usize(..tree.leaves.len()));
        let matrix = tree.leaves[position].matrix;
        let start = random.usize(..=matrix.len());
        Self {
            leaf: (tree.form == Form::Tuple && kind < 3).then_some(position),
            bytes: (kind == 0 && matrix.is_static())
                .then(|| start..random.usize(start..=matrix.len())),
        }
    }

    /// A range of one leaf of each tree, both of one length. `None` if a leaf is dynamic.
    pub fn draw_equal_ranges(trees: [&Tree; 2], random: &mut Rng) -> Option<[Self; 2]> {
        let leaves = trees.map(|tree| random.usize(..tree.leaves.len()));
        let matrices = [0, 1].map(|side| trees[side].leaves[leaves[side]].matrix);
        let lengths = matrices.map(|matrix| matrix.len());
        let len = lengths[0].min(lengths[1]) / random.usize(1..3);
        let parts = [0, 1].map(|side| {
            let start = random.usize(..=lengths[side] - len);
            let leaf = (trees[side].form == Form::Tuple).then_some(leaves[side]);
            Self { leaf, bytes: Some(start..start + len) }
        });
        matrices.iter().all(|matrix| matrix.is_static()).then_some(parts)
    }

    pub fn view<'a>(&self, buffer: &'a ShapedBuffer) -> Checked<BufferView<'a>> {
        let view = buffer.view(self.leaf.as_slice())?;
        Ok(self.bytes.clone().map_or(Ok(view.clone()), |range| view.bytes(range))?)
    }

    pub fn view_mut<'a>(&self, buffer: &'a mut ShapedBuffer) -> Checked<BufferViewMut<'a>> {
        let view = buffer.view_mut(self.leaf.as_slice())?;
        Ok(match self.bytes.clone() {
            Some(range) => view.bytes(range)?,
            None => view,
        })
    }

    pub fn read(&self, tree: &Tree) -> Tree {
        let leaf = &tree.leaves[self.leaf.unwrap_or(0)];
        match (self.leaf, self.bytes.clone()) {
            (None, None) => tree.clone(),
            (_, None) => Tree { leaves: vec![leaf.clone()], form: Form::Matrix },
            (_, Some(range)) => Tree { leaves: vec![leaf.range(range)], form: Form::Range },
        }
    }

    /// The positions of its leaves.
    pub fn leaves(&self, tree: &Tree) -> Range<usize> {
        self.leaf.map_or(0..tree.leaves.len(), |leaf| leaf..leaf + 1)
    }

    /// Whether a write leaves some of its leaf as it was.
    pub fn is_partial(&self, tree: &Tree) -> bool {
        let len = tree.leaves[self.leaf.unwrap_or(0)].matrix.len();
        self.bytes.as_ref().is_some_and(|range| range.len() < len)
    }

    /// Whether a write is refused outright.
    pub fn is_unwritable(&self, tree: &Tree) -> bool {
        let old = self.read(tree);
        old.has(&Content::Taken) || self.is_partial(tree) && old.is_unreadable()
    }

    pub fn write(&self, tree: &mut Tree, value: &Tree) {
        let (mut new, is_partial) = (self.read(tree), self.is_partial(tree));
        new.assign(value);
        let old = &mut tree.leaves[self.leaf.unwrap_or(0)..];
        if is_partial {
            new.leaves[0].since = new.since().earlier(old[0].since.clone());
        }
        for (old, new) in old.iter_mut().zip(&new.leaves) {
            (old.sizes, old.since) = (new.sizes, new.since.clone());
        }
        match (&mut old[0].content, new.leaves[0].bytes(), self.bytes.clone()) {
            (Content::Bytes(old), Some(new), Some(range)) => old[range].copy_from_slice(new),
            (Content::Failed(old), ..) if is_partial => {
                *old = new.failure().map_or(*old, |new| new.or(*old));
            }
            _ => old.iter_mut().zip(new.leaves).for_each(|(old, new)| old.content = new.content),
        }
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
            Err(error) if self.is_unwritable(tree) || self.is_partial(tree) => {
                self.read(tree).explain(&error).map(|()| None)
            }
            Err(error) => value.explain(&error).map(|()| None),
        }
    }
}
