//! The side that offers.

mod connection;
mod offer;
mod serve;
mod write;

pub(crate) use self::connection::listen;
pub use self::offer::Offer;
pub(crate) use self::offer::{Offers, offer};
