//! The public face of uploads and downloads.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use bufferry_backend::runtime::WorkQueue;
use bufferry_backend::{Block, Device, Event, MemoryKind, Released};
use bufferry_literal::{Literal, LiteralMut, OwnedLiteral};
use bufferry_shape::Shape;

use super::feed::Feeds;
use super::{Destination, Source};
use crate::buffer::{BufferView, BufferViewMut, ShapedBuffer};
use crate::engine::{Call, Engine, Handle, PlanRef, Request, Wait, WhenFull, check_stream};
use crate::order::Transfer;
use crate::plan::{Casts, Plan, check_transferable};
use crate::{Error, Result, TransferOptions, TransferStats};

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
pub struct TransferManager {
    pub(super) engine: Arc<Engine>,
    /// Jobs do not share these, so what is queued goes with the last handle.
    pub(super) feeds: Arc<Feeds>,
    pub(super) deadline: Option<Instant>,
}

impl TransferManager {
    /// A manager with the default options. It allocates nothing and starts no thread until it is used.
    ///
    /// If `BUFFERRY_TRACE` names a file that cannot take a [trace](TransferOptions::trace), the manager refuses all
    /// work with that error. [`with_options`](Self::with_options) gives it at once.
    pub fn new(device: Device) -> Self {
        Self::checked(None, device, TransferOptions::default())
    }

    /// A manager with these options, if they are valid and their streams are the device's.
    pub fn with_options(device: Device, options: TransferOptions) -> Result<Self> {
        Self::beside(None, device, options)
    }

    /// A manager that shares the threads of `sibling`, which has the same options.
    pub(super) fn beside(
        sibling: Option<&Self>,
        device: Device,
        options: TransferOptions,
    ) -> Result<Self> {
        options.check()?;
        for stream in options.policy.fixed_streams().into_iter().flatten() {
            check_stream(&device, stream)?;
        }
        let manager = Self::checked(sibling, device, options);
        manager.engine.check_trace_file().map(|()| manager)
    }

    fn checked(sibling: Option<&Self>, device: Device, options: TransferOptions) -> Self {
        let feeds = Arc::new(Feeds::new(options.feed_capacity));
        let engine = Engine::new(device, options, sibling.map(|sibling| &*sibling.engine));
        Self { engine: Arc::new(engine), feeds, deadline: None }
    }

    /// A handle on the same manager whose blocking calls give [`Error::TimedOut`](crate::Error::TimedOut) at
    /// `deadline`. So do those of the scopes, launches, producers, feeds and prepared transfers that it makes.
    ///
    /// A call that times out has [cancelled](Transfer::cancel) its transfer, and no longer uses the caller's
    /// memory. Calls that never block take no notice of the deadline.
    ///
    /// ```
    /// use std::time::{Duration, Instant};
    /// use bufferry::{Device, Error, TransferManager};
    ///
    /// let manager = TransferManager::new(Device::open_default()?);
    /// let (never_filled, _producer) = manager.promise(&"u8[]".parse()?)?;
    /// let soon = manager.with_deadline(Instant::now() + Duration::from_millis(10));
    /// assert!(matches!(soon.from_device(&never_filled), Err(Error::TimedOut)));
    /// # Ok::<(), bufferry::Error>(())
    /// ```
    #[must_use = "only the handle that it returns has the deadline"]
    pub fn with_deadline(&self, deadline: Instant) -> Self {
        Self { deadline: Some(deadline), ..self.clone() }
    }

    /// The handle's [deadline](Self::with_deadline), if it has one.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    #[inline]
    pub(super) fn call(&self) -> Call<'static> {
        Call { step: None, deadline: self.deadline }
    }

    /// The device.
    pub fn device(&self) -> &Device {
        &self.engine.device
    }

    /// The shape that [`to_device`](Self::to_device) gives a literal of this shape.
    #[doc(alias = "HostShapeToDeviceShape")]
    #[inline]
    pub fn device_shape(&self, host_shape: &Shape) -> Result<Shape> {
        let shape = host_shape.to_device_shape();
        match &self.engine.options.device_layout {
            Some(choose) => shape.try_map_arrays(|index, array| choose(index, array)),
            None => Ok(shape),
        }
    }

    /// A buffer of exactly this shape and these layouts. Its leaves cannot be read until something writes them.
    ///
    /// If the pool is full, it waits for dropped memory that is still in use.
    ///
    /// A layout's memory space picks the kind of memory: see [`PINNED_HOST_SPACE`](crate::PINNED_HOST_SPACE).
    #[doc(alias = "AllocateScopedShapedBuffer")]
    #[inline]
    pub fn allocate(&self, shape: &Shape) -> Result<ShapedBuffer> {
        self.engine.check()?;
        self.engine.allocate(shape, WhenFull::Wait(self.deadline))
    }

    /// [`allocate`](Self::allocate), and then every byte is set to zero, by the device where it has its own memory.
    /// This is how a cache or an arena starts, since a [region](BufferViewMut::region) needs a leaf that has been written.
    pub fn allocate_zeroed(&self, shape: &Shape) -> Result<ShapedBuffer> {
        let mut buffer = self.allocate(shape)?;
        let (mut plan, mut to) = (Plan::zeros(&buffer.as_view().side()), (&mut buffer).into());
        // SAFETY: the plan was made for this buffer, and has no host side.
        let request = unsafe { Request::upload(PlanRef::Own(&mut plan), None, &mut to) };
        self.engine.start::<()>(request, self.call())?;
        Ok(buffer)
    }

    /// A buffer over memory that already holds, or by `ready` will hold, a value of exactly this shape.
    ///
    /// `blocks` has one block for each leaf that has bytes, in order; see [`Device::import_memory`]. Each is given
    /// back after the buffer has been dropped and all work on it, `ready`'s included, has stopped. That is also so
    /// if the call is refused. A block from a memory pool is refused, since it may hold another buffer's bytes.
    ///
    /// A write to the buffer also follows the [uses](Block::note_use) that were noted on its block.
    #[doc(alias = "CreateViewOfDeviceBuffer")]
    pub fn import(
        &self,
        shape: &Shape,
        blocks: impl IntoIterator<Item = Block>,
        ready: Option<&Event>,
    ) -> Result<ShapedBuffer> {
        let blocks: Vec<_> = blocks.into_iter().collect();
        self.device().check_process()?;
        ready.into_iter().for_each(|ready| blocks.iter().for_each(|block| block.note_use(ready)));
        self.engine.check()?;
        ShapedBuffer::import(self.device(), shape, self.engine.options.dynamic_form, blocks, ready)
    }

    /// A literal of zeros in pinned memory, which needs no staging when a transfer owns it.
    /// It counts against [`DeviceOptions::pinned_limit`](crate::DeviceOptions::pinned_limit).
    pub fn pinned_literal(&self, shape: &Shape) -> Result<OwnedLiteral> {
        self.engine.allocate_literal(
            MemoryKind::PinnedHost,
            &shape.to_host_shape(),
            true,
            self.deadline,
        )
    }

    /// Allocates a buffer and starts to fill it. [`Source`] says when the host memory is free again.
    ///
    /// The buffer can be used at once: whatever reads it waits for its definition event, and gets any failure.
    ///
    /// On a full pool, a borrowed source waits as [`allocate`](Self::allocate) does. The others never block: they
    /// take a dropped block that is still in use and wait their turn for it, or are refused if none is large enough.
    #[doc(alias = "BufferFromHostLiteral")]
    pub fn to_device<'a>(&self, source: impl Into<Source<'a>>) -> Result<ShapedBuffer> {
        let source = source.into();
        let when_full = self.when_full(&source);
        self.upload_new(source, when_full)
    }

    #[inline]
    pub(super) fn when_full(&self, source: &Source<'_>) -> WhenFull {
        if source.is_borrowed() { WhenFull::Wait(self.deadline) } else { WhenFull::TakeBusy }
    }

    #[inline(always)]
    pub(super) fn upload_new(
        &self,
        source: Source<'_>,
        when_full: WhenFull,
    ) -> Result<ShapedBuffer> {
        let mut buffer = self.allocate_for(&source, when_full)?;
        self.upload::<()>(source, (&mut buffer).into(), self.call())?;
        Ok(buffer)
    }

    #[inline(always)]
    pub(super) fn allocate_for(
        &self,
        source: &Source<'_>,
        when_full: WhenFull,
    ) -> Result<ShapedBuffer> {
        self.engine.check()?;
        let shape = match (source.literal().shape(), source.casts) {
            (shape, Casts::None) => self.device_shape(shape),
            (shape, casts) => self.device_shape(&casts.apply(shape.clone())?),
        };
        self.engine.allocate(&shape?, when_full)
    }

    #[inline(always)]
    pub(super) fn upload<H: Handle>(
        &self,
        mut source: Source<'_>,
        mut to: BufferViewMut<'_>,
        call: Call<'_>,
    ) -> Result<H> {
        let mut plan = self.plan_upload(source.literal(), &to.as_view(), source.casts)?;
        // SAFETY: a source's memory is kept by its hold, or else borrowed for all of this call.
        self.engine.start(
            unsafe { Request::upload(PlanRef::Own(&mut plan), source.take_hold(), &mut to) },
            call,
        )
    }

    #[inline(always)]
    pub(super) fn plan_upload(
        &self,
        from: &Literal<'_>,
        to: &BufferView<'_>,
        casts: Casts,
    ) -> Result<Plan> {
        self.engine.check_for(to)?;
        Plan::upload(self.engine.planning(casts), from.shape(), from.leaves(), &to.side())
    }

    /// Starts to overwrite a buffer, or part of one, after all earlier work on it. The layouts may differ.
    ///
    /// An error means that the input was refused and nothing has changed, unless a [deadline](Self::with_deadline)
    /// passed or a sub-byte element did not fit midway, which may fail the leaves. A later failure goes to the transfer
    /// and to the leaves' definition events, so the transfer may be dropped unread.
    #[doc(alias = "TransferLiteralToDevice")]
    #[inline]
    pub fn to_device_into<'a, 'b>(
        &self,
        source: impl Into<Source<'a>>,
        to: impl Into<BufferViewMut<'b>>,
    ) -> Result<Transfer> {
        self.upload(source.into(), to.into(), self.call())
    }

    /// Waits for the data, and returns it in the device's dimension order.
    #[doc(alias = "TransferLiteralFromDevice", alias = "ToLiteralSync")]
    pub fn from_device<'b>(&self, from: impl Into<BufferView<'b>>) -> Result<OwnedLiteral> {
        let (from, engine) = (from.into(), &self.engine);
        let side = from.side();
        engine.check_for(&from)?;
        check_transferable(&side)?;
        let shape = side.shape.to_host_shape();
        let mut literal =
            engine.allocate_literal(MemoryKind::UnpinnedHost, &shape, false, self.deadline)?;
        let mut plan =
            Plan::download(engine.planning(Casts::None), &shape, literal.leaves_mut(), &side)?;
        // SAFETY: the literal is ours until this returns.
        let request = unsafe { Request::download(&from, PlanRef::Own(&mut plan), None) };
        engine.start::<()>(request, self.call())?;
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
        let mut plan = self.plan_download(&from, to, Casts::None)?;
        // SAFETY: we borrow `to` exclusively until this returns.
        self.engine
            .start(unsafe { Request::download(&from, PlanRef::Own(&mut plan), None) }, self.call())
    }

    /// Downloads to any [`Destination`], which says whether the call blocks. A refusal too comes through the transfer.
    #[must_use = "the data, or the error, comes through the transfer"]
    pub fn download<'a, 'b, T>(
        &self,
        from: impl Into<BufferView<'b>>,
        to: impl Into<Destination<'a, T>>,
    ) -> Transfer<T> {
        to.into().start(self, &from.into(), self.call(), Ok(()))
    }

    /// Like [`from_device`](Self::from_device), but never blocks. A refusal too comes through the transfer, and
    /// dropping the transfer cancels it.
    #[doc(alias = "ToLiteral")]
    #[must_use = "the data, or the error, comes through the transfer"]
    pub fn from_device_async<'b>(&self, from: impl Into<BufferView<'b>>) -> Transfer<OwnedLiteral> {
        self.download(from, Destination::allocated())
    }

    /// Fills a literal that the transfer owns meanwhile, and gives it back. A pinned one goes by direct DMA.
    /// It never blocks. A refusal comes through the transfer. After any error, [`Transfer::take_back`] has the literal.
    #[must_use = "the data, or the error, comes through the transfer"]
    pub fn from_device_into_owned<'b>(
        &self,
        from: impl Into<BufferView<'b>>,
        to: OwnedLiteral,
    ) -> Transfer<OwnedLiteral> {
        self.download(from, to)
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
        to: LiteralMut<'_>,
        release: impl FnOnce(Released) + Send + 'static,
    ) -> Result<Transfer> {
        // SAFETY: the caller's promise.
        self.try_download(from.into(), unsafe { Destination::raw(to, release) })
    }

    /// [`download`](Self::download), but it returns a refusal.
    #[doc(hidden)]
    pub fn try_download<T>(
        &self,
        from: BufferView<'_>,
        to: Destination<'_, T>,
    ) -> Result<Transfer<T>> {
        to.try_start(self, &from, self.call())
    }

    /// What it has moved, and what it and its device hold. In a forked child they hold nothing.
    pub fn stats(&self) -> TransferStats {
        let engine = &*self.engine;
        let ((running, parked), (infeed, outfeed)) = match engine.device.check_process() {
            Ok(()) => (engine.counts(), self.feeds.lengths()),
            Err(_) => Default::default(),
        };
        TransferStats {
            traffic: engine.counters.traffic(),
            launches: engine.counters.launches.load(Ordering::Relaxed),
            handed_off: engine.counters.handed_off.load(Ordering::Relaxed),
            lanes_woken: engine.counters.lanes_woken.load(Ordering::Relaxed),
            running,
            parked,
            spilled: engine.spill.used(),
            infeed,
            outfeed,
            upload_staging: engine.up.ring.stats(),
            download_staging: engine.down.ring.stats(),
            upload_streams: engine.up.streams.stats(),
            download_streams: engine.down.streams.stats(),
            copy_streams: engine.across.stats(),
            device: engine.device.stats(),
        }
    }

    /// The transfers that still need the host, and what each waits for. Print it when a program seems stuck.
    pub fn waits(&self) -> Vec<Wait> {
        self.engine.device.check_process().map_or_else(|_| Vec::new(), |()| self.engine.waits())
    }

    /// Frees the idle staging memory and the device's idle pools, and returns the bytes freed. They are free
    /// when it returns, for which it may wait for the device on CUDA.
    ///
    /// A pool's segment that still holds a live buffer stays, and its idle part with it.
    pub fn trim(&self) -> usize {
        let engine = &*self.engine;
        engine
            .device
            .check_process()
            .map_or(0, |()| engine.up.ring.trim() + engine.down.ring.trim() + engine.device.trim())
    }

    /// Refuses new work, closes the feeds, fails parked work, and waits for the rest and for the manager's threads.
    /// That includes copies to and from its device, whichever manager began them. Then it [trims](Self::trim).
    /// The threads that a [group](crate::DeviceGroup) shares go with the last of its managers.
    ///
    /// # Errors
    /// [`Error::TimedOut`](crate::Error::TimedOut) if work is left at the deadline. It goes on, and this may be called again.
    pub fn shutdown(&self, deadline: Instant) -> Result<()> {
        self.device().check_process()?;
        self.feeds.close();
        self.engine.shut_down(deadline)?;
        let in_time = self.trim_staging(deadline) && self.device().trim_until(deadline);
        if in_time { Ok(()) } else { Err(Error::TimedOut) }
    }

    /// On a thread of its own, since a driver's free may wait for the device past any deadline.
    fn trim_staging(&self, deadline: Instant) -> bool {
        let rings = [&self.engine.up.ring, &self.engine.down.ring].map(Arc::clone);
        if rings.iter().all(|ring| ring.stats().reserved == 0) {
            return true;
        }
        let queue = WorkQueue::new("bufferry-trim");
        queue.push(move || rings.iter().for_each(|ring| _ = ring.trim()));
        queue.drain(deadline)
    }
}

impl fmt::Debug for TransferManager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TransferManager")
            .field("device", &self.engine.device)
            .field("options", &self.engine.options)
            .finish()
    }
}
