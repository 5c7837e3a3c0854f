//! Moves trees of arrays between host and device for a compiler runtime, and keeps track of when each one may be
//! read, written or freed.
//!
//! ```
//! use bufferry::{Device, Literal, TransferManager};
//!
//! let manager = TransferManager::new(Device::open_default()?); // CUDA when there is one, else the host
//! let weights = [1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0];
//! let input = Literal::tuple([Literal::array(&weights, [2, 3])?, Literal::scalar(&7u32)])?;
//!
//! let buffer = manager.to_device(&input)?;
//! let output = manager.from_device_async(&buffer).wait()?;
//! assert_eq!(output, input);
//! # Ok::<(), bufferry::Error>(())
//! ```
//!
//! | To | Start at |
//! |---|---|
//! | describe a value | [`Shape`], [`Layout`] |
//! | lend or own host memory | [`Literal`], [`LiteralMut`], [`OwnedLiteral`], [`Source`], [`Scope`] |
//! | move it | [`TransferManager`], [`Prepared`], [`DeviceCopy`], [`Producer`], [`Infeed`] |
//! | run a kernel on it | [`Launch`] |
//! | wait for it | [`Transfer`], [`DefinitionEvent`] |
//! | share a device with other code | [`Device`], [`Export`], [`TransferManager::import`] |

mod buffer;
mod copy;
mod core;
mod download;
mod error;
mod feed;
mod host;
mod launch;
mod lifecycle;
mod manager;
mod observe;
mod options;
mod order;
mod plan;
mod prepared;
mod producer;
mod route;
mod scope;
mod sizes;
mod upload;

pub use bufferry_backend::*;
pub use bufferry_literal::*;
pub use bufferry_shape::*;

pub use self::buffer::{
    BufferView, BufferViewMut, Export, PINNED_HOST_SPACE, ShapedBuffer, UNPINNED_HOST_SPACE,
};
pub use self::copy::{CopyRange, DeviceCopy};
pub use self::error::{Error, Result};
pub use self::feed::{Infeed, Outfeed};
pub use self::host::Source;
pub use self::launch::{Launch, Operand};
pub use self::lifecycle::Wait;
pub use self::manager::TransferManager;
pub use self::observe::{Operation, Route, Traffic, TransferStats};
pub use self::options::{DynamicForm, StreamPolicy, TransferOptions};
pub use self::order::{DefinitionEvent, Transfer};
pub use self::prepared::Prepared;
pub use self::producer::Producer;
pub use self::route::StagingStats;
pub use self::scope::Scope;
