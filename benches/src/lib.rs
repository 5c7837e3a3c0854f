//! What the `measure` program and the criterion benches share.

mod bytes;

pub use bytes::Bytes;
