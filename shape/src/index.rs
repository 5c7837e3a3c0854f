//! Paths into a shape.

use std::fmt;
use std::ops::Deref;

use smallvec::SmallVec;

use crate::print::Commas;

/// A path from the root of a shape to a subshape: one child position for each level.
///
/// It prints as `{1,2}` and sorts in pre-order. Functions take paths as `&[usize]`, which a
/// `&ShapeIndex` coerces to.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ShapeIndex(SmallVec<[usize; 2]>);

impl ShapeIndex {
    /// The empty path, which names the whole shape.
    #[inline]
    pub const fn root() -> Self {
        Self(SmallVec::new_const())
    }

    /// Descends to the child at `position`.
    #[inline]
    pub fn push(&mut self, position: usize) {
        self.0.push(position);
    }

    /// Ascends to the parent, and returns the position that was left.
    #[inline]
    pub fn pop(&mut self) -> Option<usize> {
        self.0.pop()
    }

    /// This path followed by `rest`.
    pub fn join(&self, rest: &[usize]) -> Self {
        self.iter().chain(rest).copied().collect()
    }
}

impl Clone for ShapeIndex {
    // The derived one goes through an iterator, which shows in the time of a launch.
    #[inline]
    fn clone(&self) -> Self {
        if self.is_empty() { Self::root() } else { Self(SmallVec::from_slice(&self.0)) }
    }
}

impl Deref for ShapeIndex {
    type Target = [usize];

    #[inline]
    fn deref(&self) -> &[usize] {
        &self.0
    }
}

impl AsRef<[usize]> for ShapeIndex {
    #[inline]
    fn as_ref(&self) -> &[usize] {
        self
    }
}

impl From<&[usize]> for ShapeIndex {
    fn from(path: &[usize]) -> Self {
        Self(SmallVec::from_slice(path))
    }
}

impl<const N: usize> From<[usize; N]> for ShapeIndex {
    fn from(path: [usize; N]) -> Self {
        Self::from(&path[..])
    }
}

impl FromIterator<usize> for ShapeIndex {
    fn from_iter<I: IntoIterator<Item = usize>>(path: I) -> Self {
        Self(path.into_iter().collect())
    }
}

impl fmt::Display for ShapeIndex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{{{}}}", Commas(self.iter()))
    }
}

impl fmt::Debug for ShapeIndex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
