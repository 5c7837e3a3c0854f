//! Arrays between processes, on `bufferry-remote`.

mod endpoint;
mod offer;
mod pull;
mod sharing;
mod structure;
mod ticket;

pub use endpoint::Endpoint;
pub use offer::{Offer, Standing};
pub use ticket::Ticket;
