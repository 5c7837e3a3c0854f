//! Copies between buffers: on one device, between peers, or through the host.

use std::fmt;
use std::sync::Arc;

use bufferry_backend::{Device, Event, Fault, Stream};
use bufferry_shape::{PrimitiveType, Region};

use super::TransferManager;
use crate::Result;
use crate::buffer::{BufferView, BufferViewMut, ShapedBuffer};
use crate::engine::{Call, CopyChoices, CopyRange, Request, WhenFull, check_stream};
use crate::order::Transfer;
use crate::plan::{Casts, check_copyable};

/// A copy of a whole tree to another buffer, which [`to`](Self::to) or [`over`](Self::over) starts. It never blocks.
///
/// Leaves go by a copy on the device where both sides are its own or a peer's, and otherwise through the host in
/// bounded, overlapped chunks. The destination's kernel changes a layout or a type; without one, that leaf passes
/// through the host whole.
///
/// ```
/// use bufferry::{Device, Literal, Platform, TransferManager};
///
/// let first = TransferManager::new(Device::open_default()?);
/// let second = TransferManager::new(Device::open(Platform::Host, 1)?);
/// let here = first.to_device(Literal::array(&[1i32, 2, 3], [3])?)?;
///
/// let there = first.copy(&here).to(&second)?;
/// assert_eq!(second.from_device(&there)?.to_vec::<i32>(&[])?, [1, 2, 3]);
/// # Ok::<(), bufferry::Error>(())
/// ```
#[must_use = "nothing is copied until `to` or `over` is called"]
#[doc(alias = "CopyToDevice", alias = "DeviceToDeviceCopy")]
pub struct DeviceCopy<'a> {
    manager: &'a TransferManager,
    from: BufferView<'a>,
    choices: CopyChoices<'a>,
}

impl TransferManager {
    /// Prepares a copy of one of this device's buffers.
    pub fn copy<'a>(&'a self, from: impl Into<BufferView<'a>>) -> DeviceCopy<'a> {
        DeviceCopy { manager: self, from: from.into(), choices: CopyChoices::default() }
    }

    /// Copies one region of an array over another of the same array, which shares no byte with it. It never blocks.
    ///
    /// For a cast or a stream of your own, [split](BufferViewMut::split) the array and [`copy`](Self::copy) one part.
    ///
    /// ```
    /// use bufferry::{Device, Literal, Region, TransferManager};
    ///
    /// let manager = TransferManager::new(Device::open_default()?);
    /// let mut pages = manager.to_device(Literal::array(&[1u8, 2, 3, 4], [4, 1])?)?;
    /// manager.copy_within(&mut pages, &Region::indices(0, [2, 2]), &Region::indices(0, [3, 0]))?;
    /// assert_eq!(manager.from_device(&pages)?.to_vec::<u8>(&[])?, [3, 2, 3, 3]);
    /// # Ok::<(), bufferry::Error>(())
    /// ```
    pub fn copy_within<'b>(
        &self,
        array: impl Into<BufferViewMut<'b>>,
        from: &Region,
        to: &Region,
    ) -> Result<Transfer> {
        let (from, to) = array.into().split_for_copy(from, to)?;
        self.copy(from).over(self, to)
    }

    /// Makes `function` do this manager's copies from another device of the [platform](crate::DeviceInfo::platform)
    /// `from` to one of `to`. The newest function for a pair wins, and the source's manager over the destination's.
    ///
    /// It is called on a thread of its own with the two devices, once both sides are ready. It returns when the
    /// bytes have been copied, or with an event that follows the copying.
    ///
    /// # Safety
    /// `function` copies every range and touches no other memory of ours. When it fails or panics, or its event is
    /// reached, it has stopped.
    pub unsafe fn register_copy(
        &self,
        from: &str,
        to: &str,
        function: impl Fn(&Device, &Device, &[CopyRange]) -> Result<Option<Event>, Fault>
        + Send
        + Sync
        + 'static,
    ) {
        if self.device().check_process().is_ok() {
            self.engine.registry.add(from, to, Arc::new(function));
        }
    }
}

impl<'a> DeviceCopy<'a> {
    /// Runs the device's copies on this stream, which is either device's. By default the destination's manager
    /// picks one by its policy.
    pub fn on(mut self, stream: &'a Stream) -> Self {
        self.choices.stream = Some(stream);
        self
    }

    /// Goes through the host even where the devices could copy directly.
    pub fn relayed(mut self) -> Self {
        self.choices.relayed = true;
        self
    }

    /// Casts floating-point leaves to this type, as [`Source::cast`](crate::Source::cast) does.
    pub fn cast(mut self, to: PrimitiveType) -> Self {
        self.choices.casts = Casts::To(to);
        self
    }

    /// Copies to a new buffer of the same shape on `manager`'s device, which may be the source's.
    pub fn to(self, manager: &TransferManager) -> Result<ShapedBuffer> {
        check_copyable(&self.from, manager.device())?;
        manager.engine.check()?;
        let shape = self.choices.casts.apply(self.from.shape().clone())?;
        let mut buffer = manager.engine.allocate(&shape, WhenFull::TakeBusy)?;
        self.over(manager, &mut buffer)?;
        Ok(buffer)
    }

    /// Overwrites a buffer of `manager`'s device, or part of one. Layouts and kinds of memory may differ.
    ///
    /// An error means that the input was refused and nothing has changed. The tree has one completion.
    pub fn over<'b>(
        self,
        manager: &TransferManager,
        to: impl Into<BufferViewMut<'b>>,
    ) -> Result<Transfer> {
        let (source, target, from, mut to) =
            (&self.manager.engine, &manager.engine, &self.from, to.into());
        source.check_for(from)?;
        target.check_for(&to.as_view())?;
        if let Some(stream) = self.choices.stream.filter(|stream| !source.device.owns(stream)) {
            check_stream(&target.device, stream)?;
        }
        source
            .start(Request::copy((source, from), (target, &mut to), self.choices)?, Call::default())
    }
}

impl fmt::Debug for DeviceCopy<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceCopy")
            .field("from", &self.from)
            .field("relayed", &self.choices.relayed)
            .finish_non_exhaustive()
    }
}
