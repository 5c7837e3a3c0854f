//! Finds the entries whose bytes overlap a footprint.

use std::collections::BTreeMap;

use crate::buffer::Footprint;

/// The size class of an entry's cover, its start, and a number that tells equal ones apart.
pub(crate) type Key = (u32, usize, u64);

/// Entries are sorted by their start within classes of about one size. So a search looks back only as far as an entry
/// of each class can reach, and one large entry does not make it pass all the small ones.
#[derive(Clone, Debug)]
pub(crate) struct Index<T>(BTreeMap<Key, (Footprint, T)>);

impl<T> Default for Index<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> Index<T> {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// No two entries have the same `number`. Empty bytes overlap nothing, and are left out.
    pub fn insert(&mut self, number: u64, bytes: Footprint, value: T) {
        if let Some(class) = bytes.cover.len().checked_ilog2() {
            self.0.insert((class, bytes.cover.start, number), (bytes, value));
        }
    }

    pub fn remove(&mut self, key: &Key) -> Option<(Footprint, T)> {
        self.0.remove(key)
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&T) -> bool) {
        self.0.retain(|_, (_, value)| keep(value));
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.0.values().map(|(_, value)| value)
    }

    /// The entries whose covers may meet that of `bytes`.
    pub fn near(&self, bytes: &Footprint) -> impl Iterator<Item = (&Key, &Footprint, &T)> {
        let (start, end) = (bytes.cover.start, bytes.cover.end);
        let class_from = |least| self.0.range((least, 0, 0)..).next().map(|(key, _)| key.0);
        let classes = std::iter::successors(class_from(0), move |class| class_from(class + 1));
        let entries = classes.flat_map(move |class| {
            let reach = usize::MAX >> (usize::BITS - 1 - class);
            self.0.range((class, start.saturating_sub(reach), 0)..(class, end, 0))
        });
        entries.map(|(key, (bytes, value))| (key, bytes, value))
    }

    pub fn overlapping(&self, bytes: &Footprint) -> impl Iterator<Item = (&Key, &Footprint, &T)> {
        self.near(bytes).filter(|(_, other, _)| other.overlaps(bytes))
    }
}
