//! What a compiled program calls to use a manager: infeed, outfeed, offload and reload, on the program's own arrays.
//!
//! [`xla_ffi`](crate::xla_ffi) serves these to XLA, and the Python package to PyTorch. A program names its manager, and
//! holds no address, because it may outlive both the manager and the process.
//!
//! ```
//! use bufferry::{Address, Device, PrimitiveType, TransferManager};
//! use bufferry_ffi::calls::{self, ProgramArray, Call, Place};
//!
//! calls::attach_feeds("train", Some(TransferManager::new(Device::open_default()?)));
//! let (saved, mut restored) = ([1u8, 2, 3], [0u8; 3]);
//! let from = ProgramArray::new(PrimitiveType::U8, &[3], Address::of_host(saved.as_ptr()))?;
//! let to = ProgramArray::new(PrimitiveType::U8, &[3], Address::of_host(restored.as_mut_ptr()))?;
//!
//! let call = Call::new("train", Place::Host { ordinal: 0 });
//! // SAFETY: both arrays are host memory that nothing else uses during the calls.
//! unsafe {
//!     call.offload("activations", &[from])?;
//!     call.reload("activations", &[to])?;
//! }
//! assert_eq!(restored, saved);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod array;
mod attached;
mod cuda;
mod error;
mod followers;
mod host;

use std::fmt;
use std::time::{Duration, Instant};

use bufferry::{Error, PINNED_HOST_SPACE, RawStream, Shape, ShapedBuffer, TransferManager};

pub use self::array::ProgramArray;
use self::attached::Attached;
pub use self::attached::{attach_feeds, discard_offloaded, offloaded};
use self::cuda::ProgramStream;
pub use self::error::CallError;
use crate::wait;

type Result<T, E = CallError> = std::result::Result<T, E>;

/// A call may run on the very thread that would fill the queue next, so by default it does not wait for ever.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

/// Where a program runs, and so where its arrays are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// On the CPU. A call is done with the arrays when it returns.
    Host {
        /// Which of the framework's CPU devices it is.
        ordinal: usize,
    },
    /// On a GPU. A call puts its copies on the program's stream, and returns without waiting for that.
    Cuda {
        /// The GPU's number among those that the process can see.
        ordinal: usize,
        /// A `CUstream` of its primary context. It may be destroyed as soon as the call returns.
        stream: RawStream,
    },
}

/// One call from a program.
///
/// # Safety
/// The methods share these terms. On the host, the arrays stay valid during the call, and operands are initialised.
/// On CUDA, they are that GPU's memory and stay valid for the work that the call leaves on the stream, also after an
/// error; the stream is live during the call, and no other thread begins a capture on it meanwhile. Either way, for that
/// long nothing writes an operand, and nothing else uses a result, not even as another result.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Call<'a> {
    /// The name under which a manager is [attached](attach_feeds).
    pub name: &'a str,
    /// Where the program runs.
    pub place: Place,
    /// When to stop waiting for a value, for room or for memory. It does not cut a copy short.
    pub deadline: Option<Instant>,
    /// Asked now and then during a wait for a value or for room. If it says yes, the call is [`Error::Cancelled`].
    pub is_interrupted: Option<&'a dyn Fn() -> bool>,
}

impl<'a> Call<'a> {
    /// A call that waits for at most [`DEFAULT_TIMEOUT`].
    pub fn new(name: &'a str, place: Place) -> Self {
        let deadline = Instant::now().checked_add(DEFAULT_TIMEOUT);
        Self { name, place, deadline, is_interrupted: None }
    }

    /// Fills `results` with the arrays of the infeed's oldest value, in order. After an error that value is still
    /// the oldest, unless its own upload has failed.
    ///
    /// # Safety
    /// See [`Call`].
    pub unsafe fn infeed(&self, results: &[ProgramArray]) -> Result<()> {
        let attached = Attached::find(self.name)?;
        // SAFETY: the caller's promise.
        let stream = unsafe { self.stream(&attached) }?;
        let manager = &attached.manager;
        self.wait(|deadline| {
            manager.infeed().pop_with(deadline, |value| {
                let wanted = array::tree_like(value.shape(), results, "oldest")?;
                // SAFETY: the caller's promise.
                unsafe { self.fill(stream.as_ref(), (manager, value), (&wanted, results)) }
            })
        })
    }

    /// Gives `operands` to the outfeed: one as an array, and any other number as a tuple.
    ///
    /// # Safety
    /// See [`Call`].
    pub unsafe fn outfeed(&self, operands: &[ProgramArray]) -> Result<()> {
        let attached = Attached::find(self.name)?;
        let (manager, shape) = (&attached.manager, array::tree_of(operands)?);
        // SAFETY: the caller's promise.
        let value = unsafe {
            match self.stream(&attached)? {
                None => {
                    host::copy_of(operands, manager, &manager.device_shape(&shape)?, self.deadline)?
                }
                // A copy on the GPU holds the program's stream up for less than one over the bus would.
                Some(stream) => {
                    let copy = stream.copy_of(operands, &shape, self.deadline)?;
                    stream.hand_over(copy, manager, self.deadline)?
                }
            }
        };
        self.wait(|deadline| manager.outfeed().push(&value, deadline))
    }

    /// Copies `operands` to pinned host memory, as one value on top of a stack. Each key has a stack for each of the
    /// program's devices.
    ///
    /// # Safety
    /// See [`Call`].
    pub unsafe fn offload(&self, key: &str, operands: &[ProgramArray]) -> Result<()> {
        let attached = Attached::find(self.name)?;
        let shape = array::in_space(&array::tree_of(operands)?, PINNED_HOST_SPACE)?;
        // SAFETY: the caller's promise.
        let value = unsafe {
            match self.stream(&attached)? {
                None => host::copy_of(operands, &attached.manager, &shape, self.deadline)?,
                Some(stream) => stream.copy_of(operands, &shape, self.deadline)?,
            }
        };
        attached.push(key, self.place, value);
        Ok(())
    }

    /// Fills `results` with the newest value that this device has [offloaded](Self::offload) under `key`, and frees
    /// that. After an error it is still the newest, unless its own copy has failed.
    ///
    /// # Safety
    /// See [`Call`].
    pub unsafe fn reload(&self, key: &str, results: &[ProgramArray]) -> Result<()> {
        let attached = Attached::find(self.name)?;
        // SAFETY: the caller's promise.
        let stream = unsafe { self.stream(&attached) }?;
        let manager = stream.as_ref().map_or(&attached.manager, ProgramStream::manager);
        let value = attached.pop(key, self.place)?;
        let filled = array::tree_like(value.shape(), results, "newest").and_then(|wanted| {
            // SAFETY: the caller's promise.
            unsafe { self.fill(stream.as_ref(), (manager, &value), (&wanted, results)) }
        });
        if filled.is_err() && !matches!(value.definition_event().status(), Some(Err(_))) {
            attached.push(key, self.place, value);
        }
        Ok(filled?)
    }

    /// The program's stream, if it is on a GPU.
    ///
    /// # Safety
    /// The result is dropped before the call returns.
    unsafe fn stream(&self, attached: &Attached) -> bufferry::Result<Option<ProgramStream>> {
        let Place::Cuda { ordinal, stream } = self.place else { return Ok(None) };
        // SAFETY: the stream is live during the call.
        unsafe { ProgramStream::adopt(&*attached.gpu(ordinal)?, stream) }.map(Some)
    }

    /// Copies a manager's value to the program's arrays, which make up a tree of the given shape.
    ///
    /// # Safety
    /// See [`Call`].
    unsafe fn fill(
        &self,
        stream: Option<&ProgramStream>,
        from: (&TransferManager, &ShapedBuffer),
        to: (&Shape, &[ProgramArray]),
    ) -> bufferry::Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match stream {
                None => host::fill(from, to),
                Some(stream) => stream.fill(from, to, self.deadline),
            }
        }
    }

    /// Runs a queue's operation, which changes nothing if it times out, until the deadline or an interruption.
    fn wait(&self, mut attempt: impl FnMut(Option<Instant>) -> bufferry::Result<()>) -> Result<()> {
        let Some(is_interrupted) = self.is_interrupted else { return Ok(attempt(self.deadline)?) };
        let is_timeout = |error: &Error| matches!(error, Error::TimedOut);
        let go_on = || if is_interrupted() { Err(Error::Cancelled) } else { Ok(()) };
        Ok(wait::in_slices(self.deadline, |end| attempt(Some(end)), is_timeout, go_on)?)
    }
}

/// A handle on `manager` whose waits for memory end at the deadline, or at its own.
fn until(manager: &TransferManager, deadline: Option<Instant>) -> TransferManager {
    let earlier = deadline.into_iter().chain(manager.deadline()).min();
    earlier.map_or_else(|| manager.clone(), |deadline| manager.with_deadline(deadline))
}

impl fmt::Debug for Call<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call")
            .field("name", &self.name)
            .field("place", &self.place)
            .field("deadline", &self.deadline)
            .finish_non_exhaustive()
    }
}
