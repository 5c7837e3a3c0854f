//! Finds the pinned block that holds a host address. Ranges here never overlap.

use std::collections::BTreeMap;
use std::sync::Weak;
use std::time::Instant;

use super::block::Loan;
use crate::Address;
use crate::runtime::{Condvar, Mutex};

#[derive(Debug, Default)]
pub(crate) struct PinnedRanges {
    by_start: Mutex<Ranges>,
    /// A claim has been given up or filled.
    settled: Condvar,
}

type Ranges = BTreeMap<Address, Range>;

#[derive(Debug)]
struct Range {
    end: Address,
    /// `None` for a claim: a range that is being pinned or unpinned.
    loan: Option<Weak<Loan>>,
}

fn overlapping(ranges: &Ranges, start: Address, len: usize) -> impl Iterator<Item = &Range> {
    let before_end = ranges.range(..start.offset(len)).rev().map(|(_, range)| range);
    before_end.take_while(move |range| range.end > start)
}

impl PinnedRanges {
    pub(super) fn find(&self, start: Address, len: usize) -> Option<Weak<Loan>> {
        let end = start.0.checked_add(len as u64)?;
        let ranges = self.by_start.lock();
        let (_, range) = ranges.range(..=start).next_back()?;
        range.loan.as_ref().filter(|_| end <= range.end.0).cloned()
    }

    /// Reserves a range that is about to be pinned, if it is free once others' claims have settled.
    pub(super) fn claim(&self, start: Address, len: usize, deadline: Option<Instant>) -> bool {
        let settled =
            |ranges: &Ranges| overlapping(ranges, start, len).all(|range| range.loan.is_some());
        let mut ranges = self.settled.wait_until(self.by_start.lock(), deadline, settled);
        let free = overlapping(&ranges, start, len).next().is_none();
        if free {
            ranges.insert(start, Range { end: start.offset(len), loan: None });
        }
        free
    }

    /// Makes a range findable, if it is free or the caller has `claimed` it.
    pub(super) fn list(&self, start: Address, len: usize, loan: Weak<Loan>, claimed: bool) -> bool {
        let mut ranges = self.by_start.lock();
        let free = claimed || (len > 0 && overlapping(&ranges, start, len).next().is_none());
        if free {
            ranges.insert(start, Range { end: start.offset(len), loan: Some(loan) });
        }
        drop(ranges);
        if claimed {
            self.settled.notify_all();
        }
        free
    }

    /// Turns a range back into a claim.
    pub(super) fn hide(&self, start: Address) {
        self.by_start.lock().entry(start).and_modify(|range| range.loan = None);
    }

    pub(super) fn remove(&self, start: Address) {
        let removed = self.by_start.lock().remove(&start);
        if removed.is_some_and(|range| range.loan.is_none()) {
            self.settled.notify_all();
        }
    }
}
