//! The side that pulls.

mod link;
mod peer;
mod pull;
mod read;

pub use self::link::Senders;
pub use self::pull::Pull;
