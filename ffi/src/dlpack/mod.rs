//! Exchanges arrays with other libraries through DLPack 1.x and its legacy struct, sharing memory where it can.

mod abi;
mod export;
mod import;
mod types;

use std::time::Instant;

use bufferry::{Device, MemoryKind, PINNED_HOST_SPACE, Stream, UNPINNED_HOST_SPACE};

pub use self::abi::*;
pub(crate) use self::export::export;
pub(crate) use self::import::{Foreign, import};

/// Whether an exchange copies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Copying {
    IfNeeded,
    Never,
    Always,
}

/// What the caller asks of an exchange.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms<'a> {
    pub copying: Copying,
    /// Where the result must be. By default, where the source is.
    pub memory: Option<MemoryKind>,
    /// The consumer's stream.
    pub stream: Option<&'a Stream>,
    /// When to stop waiting for the data.
    pub deadline: Option<Instant>,
}

#[derive(Debug)]
pub(crate) enum Refusal {
    /// One side cannot express what the other has.
    Unsupported(String),
    /// The tensor breaks DLPack's rules.
    Malformed(String),
    Transfer(bufferry::Error),
}

impl<E> From<E> for Refusal
where
    bufferry::Error: From<E>,
{
    fn from(error: E) -> Self {
        Self::Transfer(error.into())
    }
}

type Result<T> = std::result::Result<T, Refusal>;

impl Terms<'_> {
    /// What to call the source's memory, and the memory that the result must be in.
    fn memories(&self, device: &Device, source: MemoryKind) -> (MemoryKind, MemoryKind) {
        match (source, self.memory.filter(|_| !device.info().host_addressable)) {
            (MemoryKind::PinnedHost, Some(ordinary @ MemoryKind::UnpinnedHost)) => {
                (ordinary, ordinary)
            }
            (_, wanted) => (source, wanted.unwrap_or(source)),
        }
    }

    /// Whether to copy, given what stands in the way of sharing.
    fn copies(&self, obstacle: Option<String>) -> Result<bool> {
        match (self.copying, obstacle) {
            (Copying::Never, Some(why)) => Err(Refusal::Unsupported(format!(
                "the array cannot be shared without a copy, because {why}"
            ))),
            (copying, obstacle) => Ok(copying == Copying::Always || obstacle.is_some()),
        }
    }
}

fn wrong_memory(source: MemoryKind, target: MemoryKind) -> Option<String> {
    (source != target).then(|| format!("it is in {source} memory and is wanted in {target} memory"))
}

fn memory_space(kind: MemoryKind) -> u32 {
    match kind {
        MemoryKind::PinnedHost => PINNED_HOST_SPACE,
        MemoryKind::UnpinnedHost => UNPINNED_HOST_SPACE,
        _ => 0,
    }
}

fn is_cuda(device: &Device) -> bool {
    device.info().platform == "cuda"
}
