//! Copies to and from a program's arrays on a GPU.
//!
//! A framework reuses an array's memory in the order of its stream, as soon as the call returns. So that memory is
//! touched only by plain copies on that stream, which are all enqueued during the call. A launch on the stream's
//! [follower](super::followers) brackets them, and orders our side. Whatever else must happen, such as a change of
//! layout, happens between buffers of ours.

use std::time::Instant;

use bufferry::{
    Address, ArrayShape, DeviceError, Frontier, Launch, Op, Operand, PINNED_HOST_SPACE, RawStream,
    Result, Shape, ShapedBuffer, Stream, TransferManager,
};

use super::followers::Followers;
use super::{ProgramArray, until};

/// What serves the programs on one GPU.
pub(super) struct Gpu {
    manager: TransferManager,
    followers: Followers,
}

impl Gpu {
    pub fn new(manager: TransferManager) -> Self {
        Self { manager, followers: Followers::default() }
    }
}

/// A program's stream, for the length of one call.
pub(super) struct ProgramStream {
    manager: TransferManager,
    adopted: Stream,
    follower: Stream,
}

impl ProgramStream {
    /// # Safety
    /// As [`Device::adopt_stream`](bufferry::Device::adopt_stream).
    pub unsafe fn adopt(gpu: &Gpu, raw: RawStream) -> Result<Self> {
        let device = gpu.manager.device();
        // SAFETY: the caller's promise.
        let adopted = unsafe { device.adopt_stream(raw) }?;
        Ok(Self { manager: gpu.manager.clone(), adopted, follower: gpu.followers.of(device, raw)? })
    }

    /// The manager on its GPU.
    pub fn manager(&self) -> &TransferManager {
        &self.manager
    }

    /// A new buffer of `shape`, which is that of `operands`, in device memory or in pinned memory.
    ///
    /// # Safety
    /// The operands are this GPU's memory, and the stream's next work may read them.
    pub unsafe fn copy_of(
        &self,
        operands: &[ProgramArray],
        shape: &Shape,
        deadline: Option<Instant>,
    ) -> Result<ShapedBuffer> {
        let mut launch = until(&self.manager, deadline).launch(&self.follower)?;
        // New memory is idle, so the program's stream has nothing to wait for.
        let output = launch.output(shape)?;
        let copies = pairs(&output, operands).map(|(is_pinned, to, operand)| {
            let (from, len) = (operand.address, operand.len());
            if is_pinned { Op::Download { from, to, len } } else { Op::Copy { from, to, len } }
        });
        // SAFETY: the copies write all of the output, and the caller vouches for what they read.
        Ok(unsafe { self.run(launch, copies) }?.remove(0))
    }

    /// Gives a buffer of this GPU's to `manager`, which may be on another device. It does not wait for the data.
    pub fn hand_over(
        &self,
        value: ShapedBuffer,
        manager: &TransferManager,
        deadline: Option<Instant>,
    ) -> Result<ShapedBuffer> {
        if manager.device() == value.device() {
            return Ok(value);
        }
        let mut copy = until(manager, deadline).allocate(value.shape())?;
        self.manager.copy(&value).over(manager, &mut copy)?;
        Ok(copy)
    }

    /// # Safety
    /// The results are this GPU's memory, and the stream's next work may write them. They are the arrays of `wanted`.
    pub unsafe fn fill(
        &self,
        (manager, mut value): (&TransferManager, &ShapedBuffer),
        (wanted, results): (&Shape, &[ProgramArray]),
        deadline: Option<Instant>,
    ) -> Result<()> {
        let mut arrays = value.shape().leaves().iter().filter_map(Shape::as_array).zip(results);
        let mut converted;
        if value.device() != self.manager.device()
            || !arrays.all(|(ours, result)| is_plain_copy(ours, &result.shape))
        {
            // This also refuses a value of another type or size.
            converted = until(&self.manager, deadline).allocate(wanted)?;
            manager.copy(value).over(&self.manager, &mut converted)?;
            value = &converted;
        }
        let mut launch = self.manager.launch(&self.follower)?;
        let input = launch.read(value)?;
        value.definition_event().hold_back(&self.adopted)?;
        let copies = pairs(&input, results).map(|(is_pinned, from, result)| {
            let (to, len) = (result.address, result.len());
            if is_pinned { Op::Upload { from, to, len } } else { Op::Copy { from, to, len } }
        });
        // SAFETY: the copies read only the input, and the caller vouches for what they write.
        unsafe { self.run(launch, copies) }.map(drop)
    }

    /// After an error the launch is dropped, which keeps its buffers until the copies that were enqueued have stopped.
    ///
    /// # Safety
    /// As [`Launch::commit`] for our side of the copies, and as [`Stream::submit`] for the program's.
    unsafe fn run(
        &self,
        launch: Launch,
        copies: impl Iterator<Item = Op>,
    ) -> Result<Vec<ShapedBuffer>> {
        // SAFETY: the caller's promise.
        let submitted =
            unsafe { self.adopted.submit(&Frontier::default(), &Vec::from_iter(copies)) };
        if let Some(end) = submitted.as_ref().map_or_else(|error| error.enqueued.as_ref(), Some)
            && self.follower.wait_for(&end.clone().into()).is_err()
        {
            // Only the host is left to keep the launch from ending before the copies do.
            end.wait().map_err(DeviceError::from)?;
        }
        submitted.map_err(|error| error.cause)?;
        // SAFETY: the follower is behind the copies, for which the caller vouches.
        unsafe { launch.commit() }
    }
}

/// Whether a stream's copy of the bytes of `ours` makes a `theirs`.
fn is_plain_copy(ours: &ArrayShape, theirs: &ArrayShape) -> bool {
    let space = ours.layout().memory_space();
    [0, PINNED_HOST_SPACE].contains(&space)
        && ours.is_static()
        && ours.element_type() == theirs.element_type()
        && ours.dimensions() == theirs.dimensions()
        && *ours.layout() == theirs.layout().clone().with_memory_space(space)
}

/// For each array that has bytes: whether ours is in pinned memory, its address, and the program's array.
fn pairs<'a>(
    ours: &'a Operand,
    theirs: &'a [ProgramArray],
) -> impl Iterator<Item = (bool, Address, &'a ProgramArray)> {
    let leaves = ours.shape().leaves().iter().zip(ours.addresses());
    let arrays = leaves.filter_map(|(leaf, &address)| Some((leaf.as_array()?, address)));
    arrays.zip(theirs).filter(|(_, theirs)| theirs.len() > 0).map(|((ours, address), theirs)| {
        (ours.layout().memory_space() == PINNED_HOST_SPACE, address, theirs)
    })
}
