//! A stand-in CUDA driver, so that tests reach the real CUDA backend on any Linux machine.
//!
//! The crate is built twice over: as the driver library, and as the helpers below. [`StandIn`] offers that library
//! to a child process as `libcuda.so.1`. In the child, [`counters`], [`hold`] and [`fail`] watch and steer it.
//!
//! ```no_run
//! // The body of a `#[test]`:
//! stand_in::StandIn::new().peer_access(false).rerun(|| {
//!     stand_in::fail("cuMemAlloc", 1, stand_in::code::OUT_OF_MEMORY);
//!     // Open a CUDA device and use it.
//!     assert_eq!(stand_in::counters().pageable_copies, 0);
//! });
//! ```
//!
//! It has two devices whose memory the CPU cannot touch, and each stream is a thread. A dead handle, a range
//! outside its allocation, a free of memory with queued work, or a call from a host function aborts the process.
//! It runs bufferry's own kernel, compiled for the CPU, and no other. It captures one stream's work into a graph, and
//! replays that. It does not order the null stream with others, and says nothing about a GPU's speed.
//! [`StandIn::free_bus`] takes its own cost away, to show that of its caller.

#![cfg(target_os = "linux")]

mod child;
mod control;
mod counters;
mod driver;

pub use bufferry_settle::settle;
pub use child::{StandIn, is_rerun, rerun};
pub use control::{
    ANY_CALL, Hold, clear_failures, counters, fail, fail_copy_late, hold, is_loaded, reset_counters,
};
pub use counters::{Counters, Live};

/// The `CUresult` values that the driver gives. [`fail`] takes any other too.
#[allow(missing_docs, reason = "the names are those of `cuda.h`")]
pub mod code {
    pub const INVALID_VALUE: u32 = 1;
    pub const OUT_OF_MEMORY: u32 = 2;
    pub const NOT_INITIALIZED: u32 = 3;
    pub const DEVICE_UNAVAILABLE: u32 = 46;
    pub const INVALID_DEVICE: u32 = 101;
    pub const INVALID_CONTEXT: u32 = 201;
    pub const PEER_ACCESS_UNSUPPORTED: u32 = 217;
    pub const INVALID_PTX: u32 = 218;
    pub const INVALID_HANDLE: u32 = 400;
    pub const ILLEGAL_STATE: u32 = 401;
    pub const NOT_FOUND: u32 = 500;
    pub const NOT_READY: u32 = 600;
    /// The one code that sticks: after it no work runs, and nearly every call gives it.
    pub const ILLEGAL_ADDRESS: u32 = 700;
    pub const PEER_ACCESS_ALREADY_ENABLED: u32 = 704;
    pub const HOST_MEMORY_ALREADY_REGISTERED: u32 = 712;
    pub const HOST_MEMORY_NOT_REGISTERED: u32 = 713;
    pub const STREAM_CAPTURE_UNSUPPORTED: u32 = 900;
    pub const STREAM_CAPTURE_INVALIDATED: u32 = 901;
    pub const STREAM_CAPTURE_ISOLATION: u32 = 905;
    pub const STREAM_CAPTURE_WRONG_THREAD: u32 = 908;
}
