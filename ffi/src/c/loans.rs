//! Which of the caller's memory is imported or pinned, so that it can be had back without a callback.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Instant;

use bufferry::{Error, Fault};

use crate::per_process::PerProcess;

#[derive(Default)]
struct Loans {
    by_number: BTreeMap<u64, Entry>,
    next_number: u64,
}

struct Entry {
    ranges: Vec<Range<u64>>,
    /// Why the memory will never come back.
    lost: Option<Fault>,
}

static LOANS: PerProcess<Loans> = PerProcess::new();

impl Loans {
    fn overlapping(&self, wanted: &Range<u64>) -> impl Iterator<Item = &Entry> {
        let overlaps = |lent: &Range<u64>| lent.start.max(wanted.start) < lent.end.min(wanted.end);
        self.by_number.values().filter(move |entry| entry.ranges.iter().any(overlaps))
    }
}

/// The memory of one import or pin.
#[derive(Debug)]
pub(super) struct Loan(u64);

impl Loan {
    pub fn begin(ranges: Vec<Range<u64>>) -> Self {
        let mut loans = LOANS.lock();
        let number = loans.next_number;
        loans.next_number += 1;
        loans.by_number.insert(number, Entry { ranges, lost: None });
        Self(number)
    }

    /// With a fault, a lost device may still touch the memory.
    pub fn end(self, lost: Option<Fault>) {
        LOANS.update(|loans| {
            let entry = loans.by_number.remove(&self.0).filter(|_| lost.is_some());
            loans.by_number.extend(entry.map(|entry| (self.0, Entry { lost, ..entry })));
        });
    }
}

/// Waits until none of `range` is on loan.
pub(super) fn wait_for(range: &Range<u64>, deadline: Option<Instant>) -> bufferry::Result<()> {
    let outcome = |loans: &Loans| match loans.overlapping(range).find_map(|lent| lent.lost.clone())
    {
        Some(fault) => Some(Err(fault.into())),
        None => loans.overlapping(range).next().is_none().then_some(Ok(())),
    };
    let loans = LOANS.wait_until(deadline, |loans| outcome(loans).is_some());
    outcome(&loans).unwrap_or(Err(Error::TimedOut))
}
