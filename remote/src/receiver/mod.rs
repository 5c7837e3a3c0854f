//! The side that pulls.

mod destination;
mod ledger;
mod link;
mod peer;
mod pull;
mod read;

pub use self::destination::{Destination, allocate, mismatch};
pub use self::link::Senders;
pub use self::pull::pull;
