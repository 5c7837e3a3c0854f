//! Runs transfers. [`Engine::start`] is the way in for memory, and what it cannot issue at once becomes a
//! [`Job`](job::Job). A transfer of files is many jobs, which `file` starts.

mod bound;
mod copy;
mod cost;
mod cpu;
mod download;
#[cfg(feature = "checkpoint")]
mod file;
mod hold;
mod job;
mod kernels;
mod lanes;
mod leg;
mod memory;
mod registry;
mod relay;
mod ring;
mod running;
mod short;
mod sizes;
mod spill;
mod start;
mod streams;
mod trace;
mod trace_file;
mod unclaimed;
mod upload;

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Instant;

use bufferry_backend::runtime::{Mutex, WaitQueue, WorkQueue, follow_process_affinity};
use bufferry_backend::{Block, Device, DeviceError, Event, Kernels, Stream, StreamPool};
use bufferry_literal::relayout::{PlanCache, Workers};
use bufferry_shape::Shape;

pub(crate) use self::copy::CopyChoices;
use self::cost::CostModel;
use self::cpu::Cpu;
pub(crate) use self::download::Readback;
#[cfg(feature = "checkpoint")]
pub use self::file::Progress;
#[cfg(feature = "checkpoint")]
pub(crate) use self::file::{Controls, FileTransfer, Sources};
pub(crate) use self::hold::HostHold;
use self::lanes::Helpers;
pub(crate) use self::memory::{WhenFull, has_users_memory};
pub use self::registry::CopyRange;
use self::registry::Registry;
use self::ring::Ring;
use self::running::Running;
pub use self::running::Wait;
use self::sizes::Sizes;
use self::spill::SpillBudget;
pub(crate) use self::start::{Call, Handle, PlanRef, Request};
use self::streams::Streams;
use self::trace_file::TraceFile;
pub(crate) use self::trace_file::TraceSpan;
use crate::buffer::{BufferView, Packing};
use crate::order::block_until;
use crate::plan::{Batcher, Casts, Direction, MOST_RUNS, Plan, Planning};
use crate::stats::Counters;
use crate::{Error, Result, TransferOptions};

/// What a manager's handles and its jobs share.
#[derive(Debug)]
pub(crate) struct Engine {
    pub device: Device,
    pub options: TransferOptions,
    packing: Packing,
    sizes: Sizes,
    pub up: Channel,
    pub down: Channel,
    /// The streams of copies between buffers.
    pub across: Streams,
    /// Runs the copies between buffers that had to park or need the CPU.
    copies: WorkQueue,
    /// The relays from this device, by the address of their target's engine.
    relays: Mutex<HashMap<usize, Arc<WaitQueue>>>,
    /// Runs tasks that only watch other work, which must not wait behind a long copy.
    pub outcomes: WorkQueue,
    plans: PlanCache,
    workers: Arc<Workers>,
    #[cfg(feature = "checkpoint")]
    file_threads: file::Threads,
    sharers: Sharers,
    pub spill: SpillBudget,
    pub running: Running,
    pub counters: Arc<Counters>,
    pub registry: Registry,
    pub trace_file: Option<Arc<TraceFile>>,
    /// Why the trace's file could not be opened. All work is then refused.
    trace_refusal: Option<Box<DeviceError>>,
}

/// What one direction has to itself, so that uploads and downloads overlap.
#[derive(Debug)]
pub(crate) struct Channel {
    pub streams: Streams,
    pub ring: Arc<Ring>,
    /// Runs the jobs that nobody is blocked on.
    queue: WorkQueue,
    helpers: Helpers,
    cost: CostModel,
    host_addressable: bool,
}

/// Counts the engines that still need the same workers and helpers.
#[derive(Debug)]
struct Sharers {
    own: Mutex<Option<Arc<()>>>,
    all: Weak<()>,
}

impl Sharers {
    fn join(others: Option<&Self>) -> Self {
        let own = others.and_then(|others| others.all.upgrade()).unwrap_or_default();
        Self { all: Arc::downgrade(&own), own: Mutex::new(Some(own)) }
    }

    /// Says whether others are left.
    fn leave(&self) -> bool {
        self.own.lock().take();
        self.all.strong_count() > 0
    }
}

impl Channel {
    /// Whether copies can go behind unfinished work without the driver making the issuing thread wait for that work.
    fn may_queue(&self, stream: &Stream, ops: usize) -> bool {
        ops <= MOST_RUNS
            && stream.has_room_for(ops)
            && (self.host_addressable || self.ring.is_pinned())
    }

    /// Whether the CPU can do all of a plan, once earlier work has stopped, without passing work on a fixed stream.
    #[inline]
    fn works_in_place(&self, plan: &Plan) -> bool {
        !plan.has_device_leaves || self.host_addressable && self.streams.has_nothing_ahead()
    }
}

impl Engine {
    /// The options must have been checked. It shares the workers and helpers of a `sibling` with the same options.
    pub fn new(device: Device, options: TransferOptions, sibling: Option<&Self>) -> Self {
        let pooled = || {
            Streams::Pooled(
                StreamPool::new(&device, options.pooled_streams),
                options.priority,
                WaitQueue::default(),
            )
        };
        let [up, down, across] = options.policy.fixed_streams().map_or_else(
            || [pooled(), pooled(), pooled()],
            |streams| streams.map(|stream| Streams::Fixed(stream.clone())),
        );
        let chunk = options.chunk();
        let chunks = options.staging_bytes / 2 / chunk;
        let sizes = Sizes::new(&options, chunks / 2 * chunk);
        let helpers = |direction| match sibling {
            Some(sibling) => sibling.channel(direction).helpers.clone(),
            None => Helpers::new(sizes.most_lanes - 1),
        };
        let workers = || Workers::new(options.thread_count()).on_start(follow_process_affinity);
        let channel = |direction, streams, queue| Channel {
            streams,
            ring: Ring::new(&device, chunk, chunks, &queue),
            helpers: helpers(direction),
            queue,
            cost: CostModel::default(),
            host_addressable: device.info().host_addressable,
        };
        let (trace_file, trace_refusal) = match TraceFile::open(&options, &device) {
            Ok(file) => (file, None),
            Err(refusal) => (None, Some(refusal.into())),
        };
        Self {
            packing: Packing::new(&options),
            up: channel(Direction::ToDevice, up, WorkQueue::new("bufferry-upload")),
            down: channel(Direction::FromDevice, down, WorkQueue::new("bufferry-fetch")),
            across,
            copies: WorkQueue::new("bufferry-copy"),
            relays: Mutex::default(),
            outcomes: WorkQueue::new("bufferry-watch"),
            plans: PlanCache::default(),
            workers: sibling.map_or_else(|| workers().into(), |it| Arc::clone(&it.workers)),
            #[cfg(feature = "checkpoint")]
            file_threads: sibling.map(|it| it.file_threads.clone()).unwrap_or_default(),
            sharers: Sharers::join(sibling.map(|sibling| &sibling.sharers)),
            spill: SpillBudget::new(options.spill_bytes),
            running: Running::new(&device),
            sizes,
            counters: Arc::default(),
            registry: Registry::default(),
            trace_file,
            trace_refusal,
            device,
            options,
        }
    }

    #[inline]
    fn channel(&self, direction: Direction) -> &Channel {
        match direction {
            Direction::ToDevice => &self.up,
            Direction::FromDevice => &self.down,
        }
    }

    #[inline]
    fn batcher<'a>(
        &'a self,
        direction: Direction,
        chunk_bytes: usize,
        pinned: Option<&'a mut Vec<Block>>,
    ) -> Batcher<'a> {
        let (piece_bytes, small_leaf) = (self.sizes.piece, self.packing.small_leaf);
        let (device, kernels, scratch_bytes) = (&self.device, Kernels::None, self.sizes.scratch());
        Batcher {
            device,
            direction,
            chunk_bytes,
            piece_bytes,
            small_leaf,
            kernels,
            scratch_bytes,
            pinned,
        }
    }

    #[inline]
    pub fn planning(&self, casts: Casts) -> Planning<'_> {
        Planning { cache: &self.plans, casts }
    }

    #[inline]
    fn cpu<'a>(&'a self, direction: Direction, tree: &'a Shape, total_bytes: usize) -> Cpu<'a> {
        Cpu::new(direction, &self.workers, tree, self.is_cold(total_bytes))
    }

    /// The most that one of a plan's batches stages. Small leaves take their padding along.
    fn chunk_for(&self, plan: &Plan) -> usize {
        let bytes = plan.bytes + plan.segments.len() * self.device.info().alignment;
        self.sizes.chunk_for(bytes, plan.efficient_chunk(), plan.has_gaps())
    }

    /// Whether a transfer is so large that it would only push everything else out of the cache.
    #[inline]
    fn is_cold(&self, total_bytes: usize) -> bool {
        total_bytes >= self.options.streaming_bytes
    }

    /// Refuses new work, fails parked jobs, and waits for the others, for their copies and for its threads.
    pub fn shut_down(&self, deadline: Instant) -> Result<()> {
        block_until(Some(deadline), async |_| {
            self.running.close().await?;
            self.up.ring.idle().await?;
            Ok(self.down.ring.idle().await?)
        })?;
        let queues =
            [&self.up.queue, &self.down.queue, &self.copies, &self.registry.queue, &self.outcomes];
        let in_time = queues.iter().all(|queue| queue.drain(deadline))
            && (self.sharers.leave() || self.stop_shared_threads(deadline));
        if in_time { Ok(()) } else { Err(Error::TimedOut) }
    }

    fn stop_shared_threads(&self, deadline: Instant) -> bool {
        #[cfg(feature = "checkpoint")]
        if !self.file_threads.drain(deadline) {
            return false;
        }
        [&self.up, &self.down].iter().all(|channel| channel.helpers.drain(deadline))
            && self.workers.shut_down(Some(deadline))
    }

    /// How many transfers still need the host, and how many of those are parked.
    pub fn counts(&self) -> (usize, usize) {
        let (jobs, parked) = self.running.counts();
        (jobs + self.down.ring.unclaimed.settle().len(), parked)
    }

    pub fn waits(&self) -> Vec<Wait> {
        let mut waits = self.running.waits();
        waits.extend(self.down.ring.unclaimed.waits());
        waits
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
        self.check_trace_file()?;
        self.running.check_open()
    }

    #[inline]
    pub fn check_trace_file(&self) -> Result<()> {
        self.trace_refusal.as_deref().map_or(Ok(()), |refusal| Err(refusal.clone().into()))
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
