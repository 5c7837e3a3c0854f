//! The flat table of a literal's leaves.

use std::ops::{Deref, DerefMut};

/// A list that holds a single item inline.
///
/// A `SmallVec` would do, but it is invariant in its item, and a `Literal<'long>` must be usable
/// as a `Literal<'short>`.
#[derive(Clone)]
pub(crate) enum Table<T> {
    One(T),
    Many(Vec<T>),
}

impl<T> Table<T> {
    /// The table of `item(0)` to `item(length - 1)`.
    #[inline]
    pub(crate) fn try_from_fn<E>(
        length: usize,
        mut item: impl FnMut(usize) -> Result<T, E>,
    ) -> Result<Self, E> {
        if length == 1 {
            return item(0).map(Self::One);
        }
        let mut items = Vec::with_capacity(length);
        for position in 0..length {
            items.push(item(position)?);
        }
        Ok(Self::Many(items))
    }

    #[inline]
    pub(crate) fn from_exact(mut items: impl ExactSizeIterator<Item = T>) -> Self {
        if items.len() == 1
            && let Some(item) = items.next()
        {
            return Self::One(item);
        }
        Self::Many(items.collect())
    }

    #[inline]
    pub(crate) fn append_to(self, items: &mut Vec<T>) {
        match self {
            Self::One(item) => items.push(item),
            Self::Many(mut more) => items.append(&mut more),
        }
    }
}

impl<T> Deref for Table<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        match self {
            Self::One(item) => std::slice::from_ref(item),
            Self::Many(items) => items,
        }
    }
}

impl<T> DerefMut for Table<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        match self {
            Self::One(item) => std::slice::from_mut(item),
            Self::Many(items) => items,
        }
    }
}
