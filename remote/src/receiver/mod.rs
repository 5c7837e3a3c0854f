//! The side that pulls.

mod destination;
mod ledger;
mod link;
mod piece;
mod pull;

pub use self::destination::{Destination, allocate, check_leaves, mismatch};
pub use self::link::Senders;
pub use self::pull::pull;
