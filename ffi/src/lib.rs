//! bufferry for callers outside Rust. It uses the public API of the `bufferry` crate alone.

pub mod c;
mod callbacks;
pub mod calls;
mod codes;
pub mod dlpack;
mod panic;
mod per_process;
pub mod pjrt;
// These two are shared with the Python package.
#[doc(hidden)]
pub mod sync;
#[doc(hidden)]
pub mod wait;
pub mod xla_abi;
pub mod xla_ffi;

pub use self::codes::code_of;
