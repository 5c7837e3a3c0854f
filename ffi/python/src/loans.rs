//! The parts of a leaf that Python code holds: through another library's array, an open launch or an offer.
//!
//! Work on such a part would park until the holder lets go, which it may never do while it waits for that work. So the
//! work is refused instead.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::thread::{self, ThreadId};

use crate::part::Part;
use crate::remote::Standing;

pub enum Borrower {
    /// Another library's array.
    Consumer,
    /// An open launch. Other threads can wait for it.
    Launch { thread: ThreadId, writes: bool },
    /// An offer, whose ticket the writer may not even have sent yet.
    Offer(Weak<Standing>),
}

pub struct Loan {
    /// `None` for all of the leaf.
    pub part: Option<Arc<Part>>,
    pub borrower: Borrower,
    /// The loan lasts as long as this has an owner.
    pub token: Weak<()>,
}

impl Loan {
    fn has_ended(&self) -> bool {
        self.token.strong_count() == 0
    }

    /// Why the calling thread may not read its bytes, or write them.
    pub fn refusal(&self, is_write: bool) -> Option<&'static str> {
        Some(match self.borrower {
            Borrower::Consumer if is_write => {
                "the array cannot be written while another library's array shares its memory; delete that one first"
            }
            Borrower::Launch { thread, writes }
                if (writes || is_write) && thread == thread::current().id() =>
            {
                "the array is an operand of a launch that is still open; use it after the with block"
            }
            Borrower::Offer(ref offer)
                if is_write && offer.upgrade().is_some_and(|offer| offer.takes_pulls()) =>
            {
                "the array cannot be written while it is on offer; call the offer's wait or withdraw first"
            }
            _ => return None,
        })
    }
}

/// One leaf's loans, sorted by their [spans](Part::span), so that using one page of a cache does not look at the loans
/// of all the others.
#[derive(Default)]
pub struct Loans {
    /// By the start and the length of the span, and a number that tells equal ones apart.
    sorted: BTreeMap<(usize, usize, u64), Loan>,
    /// No span is longer.
    longest: usize,
    made: u64,
    /// How many were left when the ended ones were last removed.
    pruned_len: usize,
}

impl Loans {
    pub fn add(&mut self, span: Range<usize>, loan: Loan) {
        // Only once they have doubled, so that many loans stay linear.
        if self.sorted.len() >= 2 * self.pruned_len {
            self.sorted.retain(|_, loan| !loan.has_ended());
            self.pruned_len = self.sorted.len();
            self.longest = self.sorted.keys().map(|&(_, len, _)| len).max().unwrap_or(0);
        }
        self.made += 1;
        self.longest = self.longest.max(span.len());
        self.sorted.insert((span.start, span.len(), self.made), loan);
    }

    /// The loans that last, and may have an element in `span`.
    pub fn near(&mut self, span: Range<usize>) -> impl Iterator<Item = &Loan> {
        let keys = (span.start.saturating_sub(self.longest), 0, 0)..(span.end, 0, 0);
        self.sorted.extract_if(keys.clone(), |_, loan| loan.has_ended()).for_each(drop);
        self.sorted.range(keys).map(|(_, loan)| loan)
    }
}
