//! What a manager's handles and its work in flight share.

use std::sync::Arc;

use bufferry_backend::runtime::WorkQueue;
use bufferry_backend::{Block, Device, DeviceError, Event, MemoryKind, Stream, StreamPool};
use bufferry_literal::relayout::{PlanCache, Workers};

use crate::buffer::Packing;
use crate::copy::Registry;
use crate::feed::Feeds;
use crate::host::SpillBudget;
use crate::lifecycle::Lifecycle;
use crate::observe::{CostModel, Counters};
use crate::plan::Direction;
use crate::route::{Channel, Ring, Schedule, Streams};
use crate::{BufferView, Error, Result, StreamPolicy, TransferOptions};

#[derive(Debug)]
pub(crate) struct Core {
    pub device: Device,
    pub options: TransferOptions,
    pub packing: Packing,
    pub up: Channel,
    pub down: Channel,
    /// The streams of copies between buffers.
    pub across: Streams,
    /// Runs the copies between buffers that had to park or need the CPU.
    pub copies: WorkQueue,
    /// Runs tasks that only watch other work, which must not wait behind a long copy.
    pub outcomes: WorkQueue,
    pub plans: PlanCache,
    pub workers: Workers,
    pub spill: SpillBudget,
    pub lifecycle: Lifecycle,
    pub counters: Arc<Counters>,
    pub registry: Registry,
    pub feeds: Feeds,
}

impl Core {
    /// The options must have been checked.
    pub fn new(device: Device, options: TransferOptions) -> Self {
        let pooled =
            || Streams::Pooled(StreamPool::new(&device, options.pooled_streams), options.priority);
        let [up, down, across] = options.policy.fixed_streams().map_or_else(
            || [pooled(), pooled(), pooled()],
            |streams| streams.map(|stream| Streams::Fixed(stream.clone())),
        );
        let chunk = options.chunk();
        let channel = |streams, name| Channel {
            streams,
            ring: Ring::new(&device, chunk, options.staging_bytes / 2 / chunk),
            queue: WorkQueue::new(name),
            cost: CostModel::default(),
            host_addressable: device.info().host_addressable,
        };
        Self {
            packing: options.packing(),
            up: channel(up, "bufferry-upload"),
            down: channel(down, "bufferry-fetch"),
            across,
            copies: WorkQueue::new("bufferry-copy"),
            outcomes: WorkQueue::new("bufferry-watch"),
            plans: PlanCache::default(),
            workers: Workers::new(options.thread_count()),
            spill: SpillBudget::new(options.spill_bytes),
            lifecycle: Lifecycle::default(),
            counters: Arc::default(),
            registry: Registry::default(),
            feeds: Feeds::new(options.feed_capacity),
            device,
            options,
        }
    }

    #[inline]
    pub fn channel(&self, direction: Direction) -> &Channel {
        match direction {
            Direction::ToDevice => &self.up,
            Direction::FromDevice => &self.down,
        }
    }

    pub fn schedule<'a>(&'a self, pinned: Option<&'a mut Vec<Block>>) -> Schedule<'a> {
        let (chunk_bytes, small_leaf) = (self.up.ring.chunk_bytes(), self.packing.small_leaf);
        Schedule { device: &self.device, chunk_bytes, small_leaf, pinned }
    }

    /// A block from one of the device's pools.
    ///
    /// A pool waits only for memory that it has got back. What a running transfer holds of a dropped buffer still
    /// counts as in use, so a full pool is asked again as those transfers end.
    #[inline]
    pub fn allocate(&self, kind: MemoryKind, len: usize) -> Result<Block, DeviceError> {
        let pool = self.device.memory(kind);
        let may_fit_later = |result: &Result<_, _>| {
            matches!(result, Err(DeviceError::OutOfMemory(_)))
                && len <= pool.limits().bytes
                // A copy that allocates would wait for itself.
                && !self.copies.is_current()
        };
        self.lifecycle.retry(pool.limits().patience, || pool.allocate(len), may_fit_later)
    }

    /// Drops `value` once `event` has an outcome.
    pub fn keep_until(&self, event: Option<&Event>, value: impl Send + 'static) {
        if let Some(event) = event.filter(|event| !event.is_reached()).cloned() {
            self.outcomes.spawn(async move {
                _ = event.await;
                drop(value);
            });
        }
    }

    /// Refuses new work after a shutdown, a fork or the loss of the device.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.device.check()?;
        self.lifecycle.check_open()
    }

    /// What to tell the dependents of a producer that has been dropped. If the device is lost, that came first.
    pub fn abandonment(&self) -> Error {
        self.device.check().map_or_else(Error::from, |()| Error::Abandoned)
    }

    /// [`check`](Self::check), for work on a buffer.
    #[inline]
    pub fn check_for(&self, view: &BufferView<'_>) -> Result<()> {
        self.check()?;
        view.check_device(&self.device)
    }
}

pub(crate) fn check_stream(device: &Device, stream: &Stream) -> Result<()> {
    if device.owns(stream) {
        return Ok(());
    }
    Err(Error::wrong_device("stream", format!("another device ({stream:?})"), device))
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
