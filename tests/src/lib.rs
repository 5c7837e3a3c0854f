//! Checks that run as tests and as programs.

pub mod process;
pub mod soak;
