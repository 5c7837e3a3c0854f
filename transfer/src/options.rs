//! The settings of a transfer manager.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use bufferry_backend::runtime::usable_cores;
use bufferry_backend::{DeviceError, Priority, Stream};
use bufferry_shape::{ArrayShape, ShapeIndex};

/// Two directions, each with four chunks: two on the bus, and two for transfers behind a producer.
const FEWEST_CHUNKS: usize = 8;
const SMALLEST_CHUNK: usize = 1 << 10;
/// More threads than this only fight over memory bandwidth.
const MOST_DEFAULT_THREADS: usize = 8;

/// Which streams a manager's copies run on.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub enum StreamPolicy {
    /// Streams from a pool of the manager's own for each direction, so that a slow producer delays nobody else.
    #[default]
    Pooled,
    /// One stream for each direction. Copies of one direction run in the order that they were issued in.
    Dedicated {
        /// For uploads.
        to_device: Stream,
        /// For downloads.
        from_device: Stream,
        /// For copies between buffers.
        device_to_device: Stream,
    },
    /// Every copy runs on the compute stream, so no wait is ever issued between the two.
    Merged(Stream),
}

impl StreamPolicy {
    /// The streams for uploads, downloads and copies between buffers.
    pub(crate) fn fixed_streams(&self) -> Option<[&Stream; 3]> {
        match self {
            Self::Pooled => None,
            Self::Dedicated { to_device, from_device, device_to_device } => {
                Some([to_device, from_device, device_to_device])
            }
            Self::Merged(compute) => Some([compute; 3]),
        }
    }
}

/// How a device holds the valid elements of a bounded dynamic array. The sizes follow the full payload in both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DynamicForm {
    /// Where they would be if every size were at its bound, as XLA's transfer manager has them.
    #[default]
    Bounded,
    /// At the front, laid out as a static array of the current sizes, as XLA's compiled programs have them.
    Compact,
}

pub(crate) type ChooseLayout =
    dyn Fn(&ShapeIndex, &ArrayShape) -> crate::Result<ArrayShape> + Send + Sync;

/// The settings of a [`TransferManager`](crate::TransferManager).
///
/// ```
/// use bufferry::{Device, TransferManager, TransferOptions};
///
/// let options = TransferOptions::default().staging_bytes(16 << 20).threads(2);
/// let manager = TransferManager::with_options(Device::open_default()?, options)?;
/// assert_eq!(manager.stats().upload_staging.limit, 8 << 20);
/// # Ok::<(), bufferry::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct TransferOptions {
    pub(crate) staging_bytes: usize,
    chunk_bytes: usize,
    pub(crate) lane_bytes: usize,
    pub(crate) in_flight_bytes: usize,
    pub(crate) streaming_bytes: usize,
    pub(crate) small_leaf_bytes: usize,
    pub(crate) spill_bytes: usize,
    threads: Option<usize>,
    pub(crate) policy: StreamPolicy,
    pub(crate) pooled_streams: usize,
    pub(crate) priority: Priority,
    pub(crate) feed_capacity: usize,
    pub(crate) timing: bool,
    pub(crate) trace: Option<PathBuf>,
    pub(crate) dynamic_form: DynamicForm,
    pub(crate) device_layout: Option<Arc<ChooseLayout>>,
}

impl Default for TransferOptions {
    fn default() -> Self {
        Self {
            staging_bytes: 64 << 20,
            chunk_bytes: 4 << 20,
            lane_bytes: 1 << 20,
            in_flight_bytes: 16 << 20,
            streaming_bytes: 16 << 20,
            small_leaf_bytes: 256 << 10,
            spill_bytes: 64 << 20,
            threads: None,
            policy: StreamPolicy::Pooled,
            pooled_streams: 4,
            priority: Priority::Default,
            feed_capacity: 8,
            timing: false,
            trace: None,
            dynamic_form: DynamicForm::Bounded,
            device_layout: None,
        }
    }
}

impl TransferOptions {
    /// The most pinned memory for staging, half for each direction. By default 64 MiB, and at least 8 KiB.
    pub fn staging_bytes(self, bytes: usize) -> Self {
        Self { staging_bytes: bytes, ..self }
    }

    /// The most that one staged copy carries. By default 4 MiB, and at least 1 KiB.
    ///
    /// It is lowered to an eighth of the staging memory, and rounded down to a power of two.
    pub fn chunk_bytes(self, bytes: usize) -> Self {
        Self { chunk_bytes: bytes, ..self }
    }

    /// A staged transfer gets a lane, which is a thread that fills or drains chunks, for every this many bytes.
    /// Its chunks shrink with it, down to a quarter of this. By default 1 MiB, and at least 4 KiB.
    pub fn lane_bytes(self, bytes: usize) -> Self {
        Self { lane_bytes: bytes, ..self }
    }

    /// The most that one transfer of pinned memory has queued on a pooled stream, in four pieces, or two for
    /// a region with gaps or a kernel. Other copies
    /// wait behind no more of it than this. By default 16 MiB, and at least 4 KiB.
    pub fn in_flight_bytes(self, bytes: usize) -> Self {
        Self { in_flight_bytes: bytes, ..self }
    }

    /// The size of transfer from which the CPU's plain copies bypass its caches. By default 16 MiB.
    pub fn streaming_bytes(self, bytes: usize) -> Self {
        Self { streaming_bytes: bytes, ..self }
    }

    /// The largest leaf that shares memory and a copy with its neighbours. By default 256 KiB.
    pub fn small_leaf_bytes(self, bytes: usize) -> Self {
        Self { small_leaf_bytes: bytes, ..self }
    }

    /// The most heap memory for borrowed sources whose uploads cannot start yet. By default 64 MiB.
    /// Past it, such an upload blocks its caller.
    pub fn spill_bytes(self, bytes: usize) -> Self {
        Self { spill_bytes: bytes, ..self }
    }

    /// The most threads on one large copy, and so the most lanes, counting the one that runs the transfer.
    /// By default one for each core, up to 8.
    pub fn threads(self, count: usize) -> Self {
        Self { threads: Some(count), ..self }
    }

    /// Which streams copies run on. By default [`StreamPolicy::Pooled`].
    pub fn stream_policy(self, policy: StreamPolicy) -> Self {
        Self { policy, ..self }
    }

    /// The most pooled streams for each direction. By default 4.
    pub fn pooled_streams(self, count: usize) -> Self {
        Self { pooled_streams: count, ..self }
    }

    /// How this manager's transfers rank against those of the device's other managers.
    ///
    /// A copy engine ignores a stream's priority. So while a large transfer is running, those of a lower rank in its
    /// direction keep only one piece queued. A small transfer never waits for its turn. Pooled streams get this
    /// priority too.
    pub fn priority(self, priority: Priority) -> Self {
        Self { priority, ..self }
    }

    /// The most values that the infeed, and the outfeed, hold. By default 8.
    pub fn feed_capacity(self, values: usize) -> Self {
        Self { feed_capacity: values, ..self }
    }

    /// Whether to measure [`Traffic::time`](crate::Traffic::time). Off by default, since it wakes a thread for
    /// each transfer.
    pub fn timing(self, on: bool) -> Self {
        Self { timing: on, ..self }
    }

    /// Adds each transfer, launch and step to a trace in this file, which [Perfetto](https://ui.perfetto.dev) opens.
    /// By default it is the file that `BUFFERRY_TRACE` names, if any.
    ///
    /// The file is whole at all times, and any managers and processes may share it. It is never overwritten, so
    /// remove it to start anew. A file that cannot be written, or that holds anything but such a trace, is refused.
    pub fn trace(self, path: impl Into<PathBuf>) -> Self {
        Self { trace: Some(path.into()), ..self }
    }

    /// How the buffers that the manager allocates hold dynamic arrays. By default [`DynamicForm::Bounded`].
    pub fn dynamic_form(self, form: DynamicForm) -> Self {
        Self { dynamic_form: form, ..self }
    }

    /// Chooses each array's layout when the manager allocates for a literal. `choose` is given the default,
    /// which keeps the dimension order and packs 1, 2 and 4 bit elements.
    #[doc(alias = "DeviceShapeRepresentationFn")]
    pub fn device_layout(
        self,
        choose: impl Fn(&ShapeIndex, &ArrayShape) -> crate::Result<ArrayShape> + Send + Sync + 'static,
    ) -> Self {
        Self { device_layout: Some(Arc::new(choose)), ..self }
    }

    pub(crate) fn check(&self) -> Result<(), DeviceError> {
        let minimums = [
            ("TransferOptions::staging_bytes", self.staging_bytes, FEWEST_CHUNKS * SMALLEST_CHUNK),
            ("TransferOptions::chunk_bytes", self.chunk_bytes, SMALLEST_CHUNK),
            ("TransferOptions::lane_bytes", self.lane_bytes, 4 * SMALLEST_CHUNK),
            ("TransferOptions::in_flight_bytes", self.in_flight_bytes, 4 * SMALLEST_CHUNK),
            ("TransferOptions::threads", self.threads.unwrap_or(1), 1),
            ("TransferOptions::pooled_streams", self.pooled_streams, 1),
            ("TransferOptions::feed_capacity", self.feed_capacity, 1),
        ];
        match minimums.into_iter().find(|(_, value, least)| value < least) {
            Some((name, value, least)) => Err(DeviceError::InvalidSetting {
                name,
                value: value.to_string(),
                expected: format!("at least {least}"),
            }),
            None => Ok(()),
        }
    }

    /// A power of two is a pool's size class, so the staging cap holds to the byte.
    pub(crate) fn chunk(&self) -> usize {
        1 << self.chunk_bytes.min(self.staging_bytes / FEWEST_CHUNKS).ilog2()
    }

    pub(crate) fn thread_count(&self) -> usize {
        self.threads.unwrap_or_else(|| usable_cores().min(MOST_DEFAULT_THREADS))
    }
}

impl fmt::Debug for TransferOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TransferOptions")
            .field("staging_bytes", &self.staging_bytes)
            .field("chunk_bytes", &self.chunk_bytes)
            .field("small_leaf_bytes", &self.small_leaf_bytes)
            .field("threads", &self.threads)
            .field("policy", &self.policy)
            .finish_non_exhaustive()
    }
}
