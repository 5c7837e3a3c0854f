//! What users call. Each entry point checks and plans its transfer, and hands it to the engine.

mod bound;
#[cfg(feature = "checkpoint")]
mod checkpoint;
mod copy;
mod destination;
mod feed;
mod group;
mod launch;
mod manager;
mod prepared;
mod producer;
mod scope;
mod sizes;
mod source;

pub use self::bound::{BoundDownload, BoundUpload};
#[cfg(feature = "checkpoint")]
pub use self::checkpoint::{Load, Save, Saving, Selection};
pub use self::copy::DeviceCopy;
pub use self::destination::Destination;
pub use self::feed::{Infeed, Outfeed};
pub use self::group::{DeviceGroup, Sharding};
pub use self::launch::{Launch, Operand};
pub use self::manager::TransferManager;
pub use self::prepared::Prepared;
pub use self::producer::Producer;
pub use self::scope::Scope;
pub use self::source::Source;
