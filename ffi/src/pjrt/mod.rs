//! A PJRT plugin without a compiler: devices, memories, buffers and the transfers between them.
//!
//! A client starts at [`GetPjrtApi`]. Each function of the table is an ordinary one here, which takes a checked copy
//! of its arguments. `docs/jax.md` says what they do where the header leaves a choice.

mod async_uploads;
mod buffer;
mod call;
mod callbacks;
mod client;
mod count;
mod create;
mod device;
mod dma;
mod error;
mod event;
mod host_array;
mod layouts;
mod loan;
mod local_device;
mod memory;
mod options;
mod processes;
mod shape;
mod sources;
pub mod sys;
mod table;
mod transfer;

pub use self::async_uploads::AsyncUploads;
pub use self::buffer::Buffer;
pub use self::call::Slot;
pub use self::client::Client;
pub use self::device::Device;
pub use self::error::Error;
pub use self::event::Event;
pub use self::layouts::LayoutText;
pub use self::memory::Memory;
pub use self::table::{Api, GetPjrtApi, LayoutsExtension};
