//! What waits for what: signals between pieces of work, and the handles through which users watch them.

mod event;
mod gate;
mod label;
mod signal;
mod transfer;

pub use event::DefinitionEvent;
pub(crate) use event::check_may_block;
pub(crate) use gate::Gate;
pub(crate) use label::{Label, Work};
pub(crate) use signal::{Blame, Issued, Pace, Promise, Signal};
pub use transfer::Transfer;
