//! The public face of uploads and downloads.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use bufferry_backend::runtime::{Mutex, block_on_until};
use bufferry_backend::{Device, MemoryKind, Released};
use bufferry_literal::{LiteralMut, OwnedLiteral};
use bufferry_shape::Shape;

use crate::core::{Core, check_stream};
use crate::host::{Keeper, pooled_literal};
use crate::plan::{Plan, check_transferable};
use crate::{
    BufferView, BufferViewMut, Error, Result, ShapedBuffer, Source, Transfer, TransferOptions,
    TransferStats, Wait,
};

/// Moves trees of arrays between the host and one device, and keeps track of when each leaf may be used.
///
/// Clones share it, any thread may use it, and dropping it never waits: work in flight goes on.
///
/// ```
/// use bufferry::{Device, Literal, TransferManager};
///
/// let manager = TransferManager::new(Device::open_default()?);
/// let weights = [1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0];
/// let input = Literal::tuple([Literal::array(&weights, [2, 3])?, Literal::scalar(&7u32)])?;
///
/// let buffer = manager.to_device(&input)?; // `weights` is free again; the copy may still be running
/// assert_eq!(manager.from_device(&buffer)?, input);
/// # Ok::<(), bufferry::Error>(())
/// ```
#[derive(Clone)]
pub struct TransferManager(pub(crate) Arc<Core>);

impl TransferManager {
    /// A manager with the default options. It allocates nothing and starts no thread until it is used.
    pub fn new(device: Device) -> Self {
        Self(Arc::new(Core::new(device, TransferOptions::default())))
    }

    /// A manager with these options, if they are valid and their streams are the device's.
    pub fn with_options(device: Device, options: TransferOptions) -> Result<Self> {
        options.check()?;
        for stream in options.policy.fixed_streams().into_iter().flatten() {
            check_stream(&device, stream)?;
        }
        Ok(Self(Arc::new(Core::new(device, options))))
    }

    /// The device.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The shape that [`to_device`](Self::to_device) gives a literal of this shape.
    #[doc(alias = "HostShapeToDeviceShape")]
    #[inline]
    pub fn device_shape(&self, host_shape: &Shape) -> Result<Shape> {
        let shape = host_shape.to_device_shape();
        match &self.0.options.device_layout {
            Some(choose) => shape.try_map_arrays(|index, array| choose(index, array)),
            None => Ok(shape),
        }
    }

    /// A buffer of exactly this shape and these layouts. Its leaves cannot be read until something writes them.
    ///
    /// A layout's memory space picks the kind of memory: see [`PINNED_HOST_SPACE`](crate::PINNED_HOST_SPACE).
    #[doc(alias = "AllocateScopedShapedBuffer")]
    pub fn allocate(&self, shape: &Shape) -> Result<ShapedBuffer> {
        self.0.check()?;
        ShapedBuffer::allocate(&self.0, shape.clone())
    }

    /// A literal of zeros in pinned memory, which needs no staging when a transfer owns it.
    /// It counts against [`DeviceOptions::pinned_limit`](crate::DeviceOptions::pinned_limit).
    pub fn pinned_literal(&self, shape: &Shape) -> Result<OwnedLiteral> {
        pooled_literal(&self.0, MemoryKind::PinnedHost, &shape.to_host_shape(), true)
    }

    /// Allocates a buffer and starts to fill it. [`Source`] says when the host memory is free again.
    ///
    /// The buffer can be used at once: whatever reads it waits for its definition event, and gets any failure.
    #[doc(alias = "BufferFromHostLiteral")]
    pub fn to_device<'a>(&self, source: impl Into<Source<'a>>) -> Result<ShapedBuffer> {
        self.upload_new(source.into(), None).map(|(buffer, _)| buffer)
    }

    #[inline]
    pub(crate) fn upload_new(
        &self,
        source: Source<'_>,
        step: Option<&str>,
    ) -> Result<(ShapedBuffer, Transfer)> {
        self.0.check()?;
        let shape = self.device_shape(source.literal().shape())?;
        let mut buffer = ShapedBuffer::allocate(&self.0, shape)?;
        let transfer = self.0.upload(source, (&mut buffer).into(), step)?;
        Ok((buffer, transfer))
    }

    /// Starts to overwrite a buffer, or part of one, after all earlier work on it. The layouts may differ.
    ///
    /// An error means that the input was refused and nothing has changed. A later failure goes to the transfer and
    /// to the leaves' definition events, so the transfer may be dropped unread.
    #[doc(alias = "TransferLiteralToDevice")]
    #[inline]
    pub fn to_device_into<'a, 'b>(
        &self,
        source: impl Into<Source<'a>>,
        to: impl Into<BufferViewMut<'b>>,
    ) -> Result<Transfer> {
        self.0.upload(source.into(), to.into(), None)
    }

    /// Waits for the data, and returns it in the device's dimension order.
    #[doc(alias = "TransferLiteralFromDevice", alias = "ToLiteralSync")]
    pub fn from_device<'b>(&self, from: impl Into<BufferView<'b>>) -> Result<OwnedLiteral> {
        let from = from.into();
        let mut literal = self.new_destination(&from)?;
        let shape = literal.shape().clone();
        let plan = Plan::download(&self.0.plans, &shape, literal.leaves_mut(), &from)?;
        // SAFETY: the literal is ours until this returns.
        unsafe { self.0.download(&from, plan) }?;
        Ok(literal)
    }

    /// Waits for the data, and writes it to `to` in that literal's own layout. Gaps between strides stay untouched.
    ///
    /// If a copy fails, some of `to` may have been written. To download into borrowed memory without blocking, use
    /// a [`scope`](Self::scope).
    #[inline]
    pub fn from_device_into<'b>(
        &self,
        from: impl Into<BufferView<'b>>,
        to: &mut LiteralMut<'_>,
    ) -> Result<()> {
        let from = from.into();
        let plan = self.plan_download(&from, to)?;
        // SAFETY: we borrow `to` exclusively until this returns.
        unsafe { self.0.download(&from, plan) }
    }

    /// Like [`from_device`](Self::from_device), but never blocks. A refusal too comes through the transfer.
    #[doc(alias = "ToLiteral")]
    #[must_use = "the data, or the error, comes through the transfer"]
    pub fn from_device_async<'b>(&self, from: impl Into<BufferView<'b>>) -> Transfer<OwnedLiteral> {
        self.download_new(&from.into(), None)
            .unwrap_or_else(|error| Transfer::refused(self.device(), error))
    }

    /// Fills a literal that the transfer owns meanwhile, and gives it back. A pinned one goes by direct DMA.
    /// It never blocks. A refusal comes through the transfer, and on any error the literal is dropped.
    #[must_use = "the data, or the error, comes through the transfer"]
    pub fn from_device_into_owned<'b>(
        &self,
        from: impl Into<BufferView<'b>>,
        to: OwnedLiteral,
    ) -> Transfer<OwnedLiteral> {
        self.download_owned(&from.into(), to, None)
            .unwrap_or_else(|error| Transfer::refused(self.device(), error))
    }

    /// Fills memory that the caller keeps until `release` says that it may stop. It never blocks.
    ///
    /// `release` runs exactly once, also on failure: on the callback thread, or on the caller's if the input is
    /// refused.
    ///
    /// # Safety
    /// Nothing else uses `to`'s memory until the transfer has succeeded or `release` is told [`Released::Unused`].
    pub unsafe fn from_device_into_raw<'b>(
        &self,
        from: impl Into<BufferView<'b>>,
        mut to: LiteralMut<'_>,
        release: impl FnOnce(Released) + Send + 'static,
    ) -> Result<Transfer> {
        let (from, keeper) = (from.into(), Keeper::new(true, release));
        let plan = self.plan_download(&from, &mut to)?;
        // SAFETY: the caller's promise.
        Ok(Transfer::new(unsafe { self.0.start_download(&from, plan, keeper, None) }?, ()))
    }

    /// Reads only the run-time sizes of the dynamic leaves, and gives the static shape that they make.
    #[doc(alias = "ReadDynamicShapes")]
    #[must_use = "the shape, or the error, comes through the transfer"]
    pub fn current_shape<'b>(&self, of: impl Into<BufferView<'b>>) -> Transfer<Shape> {
        self.0
            .read_sizes(&of.into())
            .unwrap_or_else(|error| Transfer::refused(self.device(), error))
    }

    #[inline]
    pub(crate) fn plan_download(
        &self,
        from: &BufferView<'_>,
        to: &mut LiteralMut<'_>,
    ) -> Result<Plan> {
        self.0.check_for(from)?;
        let (shape, leaves) = to.shape_and_leaves_mut();
        Plan::download(&self.0.plans, shape, leaves, from)
    }

    pub(crate) fn download_new(
        &self,
        from: &BufferView<'_>,
        step: Option<&str>,
    ) -> Result<Transfer<OwnedLiteral>> {
        self.download_owned(from, self.new_destination(from)?, step)
    }

    fn download_owned(
        &self,
        from: &BufferView<'_>,
        mut to: OwnedLiteral,
        step: Option<&str>,
    ) -> Result<Transfer<OwnedLiteral>> {
        let plan = self.plan_download(from, &mut to.as_literal_mut())?;
        let slot = Arc::new(Mutex::new(None));
        let (delivery, device) = (Arc::clone(&slot), self.device().clone());
        let keeper = Keeper::new(false, move |released| match released {
            Released::Unused => deliver(delivery, to, &device),
            Released::MayBeInUse(_) => std::mem::forget(to),
        });
        // SAFETY: the keeper has the literal, whose leaves did not move with it.
        Ok(Transfer::delivered(unsafe { self.0.start_download(from, plan, keeper, step) }?, slot))
    }

    /// A download writes every byte, except the unused tails of dynamic leaves.
    fn new_destination(&self, from: &BufferView<'_>) -> Result<OwnedLiteral> {
        self.0.check_for(from)?;
        check_transferable(from)?;
        let shape = from.shape().to_host_shape();
        pooled_literal(&self.0, MemoryKind::UnpinnedHost, &shape, !shape.is_static())
    }

    /// What it has moved, and what it and its device hold. In a forked child they hold nothing.
    pub fn stats(&self) -> TransferStats {
        let core = &*self.0;
        let ((running, parked), (infeed, outfeed)) = match core.device.check_process() {
            Ok(()) => (core.lifecycle.counts(), core.feeds.lengths()),
            Err(_) => Default::default(),
        };
        TransferStats {
            traffic: core.counters.traffic(),
            launches: core.counters.launches.load(Ordering::Relaxed),
            handed_off: core.counters.handed_off.load(Ordering::Relaxed),
            running,
            parked,
            spilled: core.spill.used(),
            infeed,
            outfeed,
            upload_staging: core.up.ring.stats(),
            download_staging: core.down.ring.stats(),
            upload_streams: core.up.streams.stats(),
            download_streams: core.down.streams.stats(),
            copy_streams: core.across.stats(),
            device: core.device.stats(),
        }
    }

    /// The transfers that still need the host, and what each waits for. Print it when a program seems stuck.
    pub fn waits(&self) -> Vec<Wait> {
        self.0.device.check_process().map_or_else(|_| Vec::new(), |()| self.0.lifecycle.waits())
    }

    /// Frees the idle staging memory and the device's idle pools, and returns the bytes freed.
    /// On CUDA this may wait for the device.
    pub fn trim(&self) -> usize {
        let core = &*self.0;
        core.device
            .check_process()
            .map_or(0, |()| core.up.ring.trim() + core.down.ring.trim() + core.device.trim())
    }

    /// Refuses new work, closes the feeds, fails parked work, and waits for the rest and for the manager's threads.
    ///
    /// # Errors
    /// [`Error::TimedOut`] if work is left at the deadline. It goes on, and this may be called again.
    pub fn shutdown(&self, deadline: Instant) -> Result<()> {
        let core = &*self.0;
        core.device.check_process()?;
        core.feeds.close();
        let mut in_time = core.lifecycle.close(deadline);
        for streams in [&core.up.streams, &core.down.streams, &core.across] {
            let frontier = streams.frontier();
            in_time &= block_on_until(poll_fn(|cx| frontier.poll_reached(cx)), Some(deadline))
                .transpose()?
                .is_some();
        }
        for queue in [&core.up.queue, &core.down.queue, &core.copies, &core.outcomes] {
            in_time &= queue.drain(deadline);
        }
        if in_time { Ok(()) } else { Err(Error::TimedOut) }
    }
}

/// Hands a literal to its transfer's handle. If that has gone, a user's memory is dropped on the callback thread.
fn deliver(slot: Arc<Mutex<Option<OwnedLiteral>>>, literal: OwnedLiteral, device: &Device) {
    let is_users = crate::host::has_users_memory(&literal);
    *slot.lock() = Some(literal);
    if let Some(orphan) = Arc::into_inner(slot).filter(|_| is_users) {
        device.callbacks().push(move || drop(orphan));
    }
}

impl fmt::Debug for TransferManager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TransferManager")
            .field("device", &self.0.device)
            .field("options", &self.0.options)
            .finish()
    }
}
