//! The relayout engine.

mod copy;
mod workers;

pub use copy::{copy, copy_streaming};
pub use workers::Workers;
