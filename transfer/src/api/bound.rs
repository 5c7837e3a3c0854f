//! Prepared transfers with fixed memory on both sides, whose copies a graph can capture.
//!
//! The staging is a buffer of its own, in pinned memory. So the hazards that order any leaf also keep the CPU and the
//! replays apart: a launch reads or overwrites it, and filling or reading it is a prepared transfer in place.

use std::fmt;
use std::time::Instant;

use bufferry_backend::{Op, RawStream};

use super::Prepared;
use crate::buffer::{BufferView, BufferViewMut, Place, ShapedBuffer};
use crate::order::{Dependencies, block_until};
use crate::plan::Direction;
use crate::{Error, Result};

/// An upload from pinned staging of its own to fixed device memory, which a CUDA graph can capture.
///
/// [`enqueue`](Self::enqueue) it once, in the capture. For each replay, [`fill`](Self::fill) it, name it with
/// [`Launch::replay_upload`](crate::Launch::replay_upload), launch the graph and commit. Without a graph, enqueue it
/// in the graph's place.
///
/// It keeps the buffer's memory for as long as it lives. Dropping it never waits: neither that memory nor the staging
/// is reused before the launches that named it have stopped.
///
/// ```
/// use bufferry::{Device, Priority, Shape, TransferManager};
///
/// let manager = TransferManager::new(Device::open_default()?);
/// let (shape, stream): (Shape, _) = ("u8[3]".parse()?, manager.device().create_stream(Priority::Default)?);
/// let (prepared, mut buffer) = (manager.prepare(&shape, &shape)?, manager.allocate(&shape)?);
/// let (mut upload, mut download) = (prepared.bind_upload(&mut buffer)?, prepared.bind_download(&buffer)?);
///
/// for batch in [[1, 2, 3], [4, 5, 6]] {
///     upload.fill([&batch[..]])?;
///     let mut launch = manager.launch(&stream)?;
///     launch.replay_upload(&upload, &mut buffer)?;
///     launch.replay_download(&mut download, &buffer)?;
///     // SAFETY: the launch has named both, and the upload writes all of the buffer.
///     unsafe {
///         // With a graph that has captured these two, launch that instead.
///         upload.enqueue(stream.raw())?;
///         download.enqueue(stream.raw())?;
///         launch.commit()?;
///     }
///     let mut back = [0; 3];
///     download.read([&mut back[..]])?;
///     assert_eq!(back, batch);
/// }
/// # Ok::<(), bufferry::Error>(())
/// ```
pub struct BoundUpload(pub(super) Binding);

/// A download from fixed device memory to pinned staging of its own, which a CUDA graph can capture.
///
/// It is used as a [`BoundUpload`] is, with [`Launch::replay_download`](crate::Launch::replay_download). Each replay
/// replaces the staging's value, so [`read`](Self::read) it before the next.
pub struct BoundDownload(pub(super) Binding);

pub(super) struct Binding {
    prepared: Prepared,
    pub place: Place,
    pub staging: ShapedBuffer,
    copies: Vec<Op>,
}

impl Prepared {
    /// Binds an upload to a buffer, a subtree or a region. It takes pinned memory for all of that, and enqueues nothing.
    /// The binding's blocking calls have this handle's [deadline](Self::with_deadline).
    ///
    /// # Errors
    /// [`Error::InvalidUse`] for another shape than the prepared one, for a leaf in host memory, and for a region of more
    /// than 65,536 runs. [`Error::Allocation`] if the pinned pool is full.
    pub fn bind_upload<'b>(&self, to: impl Into<BufferViewMut<'b>>) -> Result<BoundUpload> {
        let mut to = to.into();
        self.manager().engine.check_for(&to.as_view())?;
        match to.add_write_dependencies(&mut Dependencies::default()) {
            // The rest of a region's leaf may yet be written before the first replay.
            Ok(()) | Err(Error::Undefined { .. }) => {}
            Err(refusal) => return Err(refusal),
        }
        Binding::new(self, Direction::ToDevice, &to.as_view()).map(BoundUpload)
    }

    /// [`bind_upload`](Self::bind_upload), for a download. Nothing need have written the buffer yet.
    pub fn bind_download<'b>(&self, from: impl Into<BufferView<'b>>) -> Result<BoundDownload> {
        Binding::new(self, Direction::FromDevice, &from.into()).map(BoundDownload)
    }
}

impl Binding {
    fn new(prepared: &Prepared, direction: Direction, view: &BufferView<'_>) -> Result<Self> {
        let (plan, manager) = (prepared.plan_for(view)?, prepared.manager());
        let place = Place::of(view)?;
        let (staging, copies) =
            manager.engine.stage_whole(direction, &plan, view, manager.deadline)?;
        Ok(Self { prepared: prepared.clone(), place, staging, copies })
    }

    /// # Safety
    /// As [`BoundUpload::enqueue`].
    unsafe fn enqueue(&self, stream: RawStream) -> Result<()> {
        let manager = self.prepared.manager();
        manager.engine.check()?;
        // SAFETY: the caller vouches for the stream, and for a launch that guards both sides whenever the copies run.
        Ok(unsafe { manager.device().enqueue_plain(stream, &self.copies) }?)
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>, what: &str) -> fmt::Result {
        write!(f, "bound {what} of {} on {}", self.staging.shape().brief(), self.staging.device())
    }
}

impl BoundUpload {
    /// The plan, which has the shapes and the length of each leaf's slice.
    pub fn prepared(&self) -> &Prepared {
        &self.0.prepared
    }

    /// Sets or removes the deadline of [`fill`](Self::fill), which is at first that of the plan.
    pub fn set_deadline(&mut self, deadline: Option<Instant>) {
        self.0.prepared.set_deadline(deadline);
    }

    /// Writes the staging from one dense slice for each leaf, changing layouts and types as planned. It first
    /// [waits](Self::wait) for the replays that still read it. Later replays all upload this value, until the next fill.
    pub fn fill<'a>(&mut self, leaves: impl IntoIterator<Item = &'a [u8]>) -> Result<()> {
        self.wait(self.0.prepared.manager().deadline)?;
        self.0.prepared.to_device_into(leaves, &mut self.0.staging)
    }

    /// Blocks until every replay so far has stopped, whatever its outcome.
    ///
    /// # Errors
    /// [`Error::InvalidUse`] while a launch that named it has not ended, and [`Error::TimedOut`] at the deadline.
    pub fn wait(&mut self, deadline: Option<Instant>) -> Result<()> {
        self.0.staging.device().check()?;
        let mut replays = Dependencies::default();
        BufferViewMut::from(&mut self.0.staging).add_write_dependencies(&mut replays)?;
        if replays.needs_user() {
            return Err(still_open());
        }
        block_until(deadline, async |mode| {
            replays.recorded().await;
            replays.reached(mode).await
        })
    }

    /// Puts the copies on a stream, which may be capturing a graph, and nothing else: no event, wait, allocation or
    /// query. The stream need not be [adopted](crate::Device::adopt_stream).
    ///
    /// # Errors
    /// The driver refused a copy. Those before it are on the stream, so give up the capture, or fail the launch.
    ///
    /// # Safety
    /// The stream is a live one of this device, to which no other thread adds work meanwhile. Each time that the
    /// copies run, at once or in a replay, they are part of the work of a [`Launch`](crate::Launch) that has named this
    /// binding: they are put on its stream after that, and before it ends.
    pub unsafe fn enqueue(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe { self.0.enqueue(stream) }
    }
}

impl BoundDownload {
    /// The plan, which has the shapes and the length of each leaf's slice.
    pub fn prepared(&self) -> &Prepared {
        &self.0.prepared
    }

    /// Sets or removes the deadline of [`read`](Self::read), which is at first that of the plan.
    pub fn set_deadline(&mut self, deadline: Option<Instant>) {
        self.0.prepared.set_deadline(deadline);
    }

    /// [Waits](Self::wait) for the latest replay, and writes its value to one dense slice for each leaf, changing
    /// layouts and types as planned.
    pub fn read<'a>(&self, leaves: impl IntoIterator<Item = &'a mut [u8]>) -> Result<()> {
        self.wait(self.0.prepared.manager().deadline)?;
        self.0.prepared.from_device_into(&self.0.staging, leaves)
    }

    /// Blocks until the latest replay has an outcome, and gives that.
    ///
    /// # Errors
    /// Also [`Error::InvalidUse`] before the first replay and while a launch that named it has not ended, and
    /// [`Error::TimedOut`] at the deadline.
    pub fn wait(&self, deadline: Option<Instant>) -> Result<()> {
        let replay = self.0.staging.definition_event();
        if replay.needs_user() && replay.status().is_none() {
            return Err(still_open());
        }
        if self.0.is_unwritten() {
            return Err(Error::InvalidUse(
                "the bound download has no value yet; replay it under a launch first".into(),
            ));
        }
        replay.wait_until(deadline)
    }

    /// As [`BoundUpload::enqueue`].
    ///
    /// # Safety
    /// As [`BoundUpload::enqueue`].
    pub unsafe fn enqueue(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe { self.0.enqueue(stream) }
    }
}

impl Binding {
    pub fn is_unwritten(&self) -> bool {
        let read = self.staging.as_view().add_read_dependencies(&mut Dependencies::default());
        matches!(read, Err(Error::Undefined { .. }))
    }
}

/// Waiting would hang if the launch is the caller's own.
fn still_open() -> Error {
    Error::InvalidUse(
        "the staging is in use by a launch that has not ended; commit that first".into(),
    )
}

impl fmt::Debug for BoundUpload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.describe(f, "upload")
    }
}

impl fmt::Debug for BoundDownload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.describe(f, "download")
    }
}
