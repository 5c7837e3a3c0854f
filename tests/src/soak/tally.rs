//! What a round really did, so that a test can tell when a kind of operation is no longer reached.

use std::collections::BTreeMap;

/// Counts of what happened, by name.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    /// The operations of all programs together.
    pub operations: u64,
    kinds: BTreeMap<&'static str, u64>,
}

impl Tally {
    /// A count of zero still lists the kind, so that no second list of kinds has to be kept.
    pub(super) fn count(&mut self, kind: &'static str, times: u64) {
        *self.kinds.entry(kind).or_default() += times;
    }

    /// Adds another program's counts, or another round's.
    pub fn add(&mut self, other: Self) {
        self.operations += other.operations;
        other.kinds.into_iter().for_each(|(kind, times)| self.count(kind, times));
    }

    /// The kinds that never happened.
    pub fn missing(&self) -> Vec<&'static str> {
        self.kinds.iter().filter(|(_, times)| **times == 0).map(|(kind, _)| *kind).collect()
    }
}
