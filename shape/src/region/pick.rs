//! The indices that a region takes from one axis.

use std::sync::Arc;

use smallvec::SmallVec;

/// One for each axis of an array.
pub type Picks = SmallVec<[Pick; 4]>;

/// Indices of one axis, in order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "shared between our crates")]
pub enum Pick {
    /// The step is at least 1, and is 1 unless there are two indices or more.
    Steps { start: usize, len: usize, step: usize },
    /// Indices that do not rise evenly.
    List(Arc<[usize]>),
}

impl Pick {
    /// Every index of an axis of this size.
    pub fn all(size: usize) -> Self {
        Self::steps(0, size, 1)
    }

    /// `len` indices from `start` on.
    pub fn steps(start: usize, len: usize, step: usize) -> Self {
        let start = if len == 0 { 0 } else { start };
        Self::Steps { start, len, step: if len > 1 { step } else { 1 } }
    }

    /// These indices, as steps if they rise evenly.
    pub fn list(indices: Arc<[usize]>) -> Self {
        let start = indices.first().copied().unwrap_or(0);
        let step = indices.get(1).map_or(1, |second| second.saturating_sub(start));
        match step > 0 && indices.windows(2).all(|pair| pair[0].checked_add(step) == Some(pair[1]))
        {
            true => Self::steps(start, indices.len(), step),
            false => Self::List(indices),
        }
    }

    /// How many indices there are.
    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Self::Steps { len, .. } => *len,
            Self::List(indices) => indices.len(),
        }
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether they are all of an axis of this size, in order.
    pub fn is_all(&self, size: usize) -> bool {
        *self == Self::all(size)
    }

    /// The index at a position below [`len`](Self::len).
    #[inline]
    pub fn at(&self, position: usize) -> usize {
        match self {
            Self::Steps { start, step, .. } => start + position * step,
            Self::List(indices) => indices[position],
        }
    }

    /// The indices at the positions that `inner` picks.
    #[must_use]
    pub fn then(&self, inner: &Self) -> Self {
        match (self, inner) {
            _ if inner.is_all(self.len()) => self.clone(),
            (Self::Steps { start: 0, step: 1, .. }, _) => inner.clone(),
            (Self::Steps { step: outer, .. }, &Self::Steps { start, len, step }) => {
                Self::steps(self.at(start), len, outer * step)
            }
            _ => Self::list((0..inner.len()).map(|position| self.at(inner.at(position))).collect()),
        }
    }

    /// The same indices in rising order and each once, and one that was repeated if any was.
    pub fn sorted(&self) -> (Self, Option<usize>) {
        let Self::List(indices) = self else { return (self.clone(), None) };
        let mut sorted = indices.to_vec();
        sorted.sort_unstable();
        let repeated = sorted.windows(2).find(|pair| pair[0] == pair[1]).map(|pair| pair[0]);
        sorted.dedup();
        (Self::list(sorted.into()), repeated)
    }
}
