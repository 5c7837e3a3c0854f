//! The side that pulls.

mod destination;
mod ledger;
mod link;
mod piece;
mod pull;

pub use self::destination::{Destination, allocate, mismatch};
pub use self::link::Senders;
pub use self::pull::pull;
