//! Why a device, a stream or memory could not be had.

use crate::{Address, Fault, MemoryKind};

/// Why a device, a stream or memory could not be had.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DeviceError {
    /// The platform cannot be used on this machine.
    #[error("the {platform} backend is unavailable: {reason}")]
    Unavailable {
        /// The platform asked for.
        platform: &'static str,
        /// What is missing.
        reason: String,
    },
    /// An option or an environment variable has a value that makes no sense.
    #[error("{name} is {value:?}, but must be {expected}")]
    InvalidSetting {
        /// The option or variable.
        name: &'static str,
        /// What it was set to.
        value: String,
        /// What it may be.
        expected: String,
    },
    /// A memory pool is full.
    #[error(transparent)]
    OutOfMemory(Box<OutOfMemory>),
    /// Every stream of a pool is on lease.
    #[error(
        "all {limit} streams of the pool are on lease; return one, or raise DeviceOptions::max_streams"
    )]
    StreamsExhausted {
        /// The pool's bound.
        limit: usize,
    },
    /// The stream is capturing a graph, so work on it would be recorded and not run. The capture is unharmed.
    #[error("the stream is capturing a graph; end the capture, or use another stream")]
    Capturing,
    /// Some of a range to be pinned is pinned already.
    #[error("the {len} bytes at {:#x} overlap memory that is already pinned", start.0)]
    AlreadyPinned {
        /// Where the range starts.
        start: Address,
        /// Its length.
        len: usize,
    },
    /// A range of foreign memory is null, or runs past the last address.
    #[error("the {len} bytes at {:#x} are not a range of memory", start.0)]
    InvalidRange {
        /// Where the range starts.
        start: Address,
        /// Its length.
        len: usize,
    },
    /// The device or its driver failed.
    #[error(transparent)]
    Fault(#[from] Fault),
    /// The device was opened before this process was forked.
    #[error("this device belongs to the parent process and cannot be used after fork")]
    Forked,
}

/// A request that a memory pool could not meet. Smaller requests may still succeed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[error("out of {kind} memory on {device}: asked for {requested} bytes with {in_use} in use; {}", self.advice())]
pub struct OutOfMemory {
    /// The device, such as `cuda:0`.
    pub device: String,
    /// The kind of memory.
    pub kind: MemoryKind,
    /// The bytes asked for.
    pub requested: usize,
    /// The bytes that were held by live blocks and by unfinished work.
    pub in_use: usize,
    /// The bytes that were idle, but in pieces between those, none of them large enough.
    pub scattered: usize,
    /// The pool's limit.
    pub limit: usize,
    /// The option that sets the limit.
    pub setting: &'static str,
    /// The driver's refusal, if the request was within the limit.
    pub refusal: Option<Fault>,
}

impl OutOfMemory {
    fn advice(&self) -> String {
        let Self { limit, setting, .. } = self;
        let advice = match &self.refusal {
            Some(fault) => format!("that is within the limit of {limit} ({setting}), but {fault}"),
            None => format!("the limit is {limit} ({setting})"),
        };
        match self.scattered {
            0 => advice,
            bytes => format!("{bytes} more are idle in smaller pieces; {advice}"),
        }
    }
}
