//! The C API. `include/bufferry.h` is generated from this module, and opens with the rules that all of it follows.
//!
//! The header is every function's safety contract. Handles are references and boxes here, so that most functions
//! need `unsafe` only for the caller's arrays and structs. A Rust program that hosts generated code makes handles
//! from its own values, as in `BufferryManager(manager)`.

#![allow(clippy::missing_safety_doc, reason = "the header's rules are the contract")]

// In the header's order, which the blank lines keep rustfmt from sorting.
mod arguments;

mod versioned;

mod call;

mod error;

mod loans;

mod release;

mod symbols;

mod claim;

mod allocator;

mod device;

mod element;

mod shape;

mod region;

mod literal;

mod proto;

mod stream;

mod event;

mod layout_rule;

mod manager;

mod raw_event;

mod buffer;

mod part;

mod transfer;

mod download;

mod copy;

mod copy_function;

mod promise;

mod scope;

mod prepared;

mod group;

mod text;

mod checkpoint;

mod progress;

mod load;

mod save;

mod launch;

mod bound;

mod foreign;

mod dlpack;

mod feed;

mod feed_names;

mod endpoint;

mod ticket;

mod offer;

mod pull;

mod stats;

pub use self::allocator::*;
pub use self::bound::*;
pub use self::buffer::*;
pub use self::checkpoint::*;
pub use self::copy::*;
pub use self::copy_function::*;
pub use self::device::*;
pub use self::dlpack::*;
pub use self::download::*;
pub use self::element::*;
pub use self::endpoint::*;
pub use self::error::*;
pub use self::event::*;
pub use self::feed::*;
pub use self::foreign::*;
pub use self::group::*;
pub use self::launch::*;
pub use self::layout_rule::*;
pub use self::literal::*;
pub use self::load::*;
pub use self::manager::*;
pub use self::offer::*;
pub use self::part::BufferryPart;
pub use self::prepared::*;
pub use self::progress::BufferryOnProgress;
pub use self::promise::*;
pub use self::proto::*;
pub use self::pull::*;
pub use self::raw_event::*;
pub use self::region::*;
pub use self::release::{BufferryRelease, bufferry_stop_callbacks};
pub use self::save::*;
pub use self::scope::*;
pub use self::shape::*;
pub use self::stats::*;
pub use self::stream::*;
pub use self::symbols::*;
pub use self::text::BufferryText;
pub use self::ticket::*;
pub use self::transfer::*;
