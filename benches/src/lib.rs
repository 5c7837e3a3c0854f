//! What the `measure` program and the criterion benches share.

mod bytes;
pub mod shapes;
mod tree;

pub use bytes::Bytes;
pub use tree::HostTree;
