//! Exchanges arrays with other libraries through DLPack 1.x and its legacy struct, sharing memory where it can.

mod abi;
mod capsule;
mod consumer;
mod deleters;
mod export;
mod import;
mod types;

use std::time::Instant;

use bufferry::{
    Device, DeviceError, MemoryKind, PINNED_HOST_SPACE, RawStream, Stream, UNPINNED_HOST_SPACE,
};

pub use self::abi::*;
pub(crate) use self::capsule::delete_capsule;
pub use self::export::export;
pub use self::import::{Foreign, HostTensor, import};

const LEGACY_STREAM: RawStream = RawStream(1);

/// Whether an exchange copies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Copying {
    /// Only what cannot be shared.
    IfNeeded,
    /// What cannot be shared is refused.
    Never,
    /// The result has memory of its own.
    Always,
}

/// What will be done with the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// It is only read.
    Read,
    /// It may be written.
    Write,
    /// For an export: the buffer will never be used again, so the consumer may write its memory, on any stream.
    Own,
}

/// What the caller asks of an exchange.
#[derive(Clone, Copy, Debug)]
pub struct Terms<'a> {
    /// Whether to copy.
    pub copying: Copying,
    /// What the other side is trusted to do. By default, what the tensor's flags can say.
    pub access: Option<Access>,
    /// Where the result must be. By default, where the source is.
    pub memory: Option<MemoryKind>,
    /// The consumer's stream.
    pub stream: Option<&'a Stream>,
    /// Whether a clone of `stream` keeps it alive.
    pub owns_stream: bool,
    /// When to stop waiting for the data.
    pub deadline: Option<Instant>,
}

/// Why an exchange failed.
#[derive(Debug)]
pub enum Refusal {
    /// One side cannot express what the other has.
    Unsupported(String),
    /// The tensor breaks DLPack's rules.
    Malformed(String),
    /// The library refused, or a copy failed.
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

/// Whether DLPack calls its memory `kDLCUDA`.
pub fn is_cuda(device: &Device) -> bool {
    device.info().platform == "cuda"
}

/// Whether naming no stream for a tensor at `location` names the legacy default stream, as the array API has it.
fn uses_legacy_stream(device: &Device, location: DLDevice) -> bool {
    is_cuda(device) && location.device_type != DEVICE_CPU
}

fn legacy_stream(device: &Device) -> std::result::Result<Stream, DeviceError> {
    // SAFETY: it is used only on CUDA, where every context has this stream and no capture can begin on it.
    unsafe { device.adopt_stream(LEGACY_STREAM) }
}
