//! Moves bufferry's buffers between processes and hosts. [NIXL](https://github.com/ai-dynamo/nixl) moves the bytes, and
//! is loaded at run time.
//!
//! A sender [offers](Endpoint::offer) a buffer, and passes the [`Ticket`] on over a channel of its own. A receiver
//! [pulls](Endpoint::pull) it, and has a buffer at once, whose leaves become ready as they land.
//!
//! ```no_run
//! use std::time::{Duration, Instant};
//! use bufferry::{Device, Literal, TransferManager};
//! use bufferry_remote::{Endpoint, Terms, Ticket};
//!
//! let manager = TransferManager::new(Device::open_default()?);
//! let endpoint = Endpoint::open(&manager)?;
//!
//! // In the sender:
//! let weights = manager.to_device(Literal::array(&[1.0f32, 2.0], [2])?)?;
//! let offer = endpoint.offer(&weights, Terms::default())?;
//! let message = offer.ticket().as_bytes();
//!
//! // In the receiver:
//! let ticket = Ticket::from_bytes(message)?;
//! let (copy, _pull) = endpoint.pull(&ticket, Instant::now() + Duration::from_secs(10))?;
//! assert_eq!(manager.from_device(&copy)?.to_vec::<f32>(&[])?, [1.0, 2.0]);
//! # Ok::<(), bufferry::Error>(())
//! ```
//!
//! **NIXL has no authentication.** Whoever can reach an endpoint is trusted with the memory of its process. An endpoint
//! serves only its own machine, unless it is given an [interface](EndpointOptions::interface).

mod endpoint;
mod flight;
mod held_back;
#[doc(hidden)]
pub mod nixl;
mod options;
mod peer;
mod places;
mod plan;
mod protocol;
mod receiver;
mod registry;
mod sender;
mod service;
mod staging;
mod stats;
mod ticket;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use bufferry::RemoteError;

pub use self::endpoint::Endpoint;
pub use self::nixl::NIXL_VERSION;
pub use self::options::{EndpointOptions, Terms};
pub use self::sender::Offer;
pub use self::stats::EndpointStats;
pub use self::ticket::Ticket;

/// No lock here guards a change that a panic could leave half made.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// 128 bits that nobody can guess.
fn secret() -> Result<[u8; 16], RemoteError> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes)
        .map_err(|error| RemoteError::Endpoint(format!("cannot get random bytes: {error}")))?;
    Ok(bytes)
}
