//! What waits for what: completions of pieces of work, and the handles through which users watch them.
//!
//! This is the lowest layer. It knows nothing of buffers.

mod cancel;
mod completion;
mod deferred;
mod dependencies;
mod event;
mod external;
mod label;
mod promise;
mod transfer;
mod wait;

pub(crate) use cancel::CancelToken;
pub(crate) use completion::{Blame, Completion, Issued};
pub(crate) use deferred::Deferred;
pub(crate) use dependencies::Dependencies;
pub use event::DefinitionEvent;
pub use external::ExternalTransfer;
pub(crate) use label::{Label, Work};
pub(crate) use promise::Promise;
pub use transfer::Transfer;
pub(crate) use transfer::{Delivery, Value};
pub(crate) use wait::{WaitMode, block_until, check_may_block, unregister_on_drop};
