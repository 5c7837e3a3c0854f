//! Runs transfers. [`Engine::start`] is the only way in, and a [`Job`](job::Job) is the only thing that it starts.

mod copy;
mod cost;
mod cpu;
mod download;
mod hold;
mod job;
mod leg;
mod memory;
mod registry;
mod ring;
mod running;
mod spill;
mod start;
mod streams;
mod trace;
mod upload;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use bufferry_backend::runtime::{Mutex, WaitQueue, WorkQueue};
use bufferry_backend::{Block, Device, Event, Stream, StreamPool};
use bufferry_literal::relayout::{PlanCache, Workers};
use bufferry_shape::Shape;

use self::cost::CostModel;
use self::cpu::Cpu;
pub(crate) use self::hold::HostHold;
pub(crate) use self::memory::{WhenFull, has_users_memory};
pub use self::registry::CopyRange;
use self::registry::Registry;
use self::ring::Ring;
use self::running::Running;
pub use self::running::Wait;
use self::spill::SpillBudget;
pub(crate) use self::start::{Call, Handle, PlanRef, Request};
use self::streams::Streams;
use crate::buffer::{BufferView, Packing};
use crate::order::block_until;
use crate::plan::{Batcher, Direction, Plan};
use crate::stats::Counters;
use crate::{Error, Result, TransferOptions};

/// What a manager's handles and its jobs share.
#[derive(Debug)]
pub(crate) struct Engine {
    pub device: Device,
    pub options: TransferOptions,
    packing: Packing,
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
    pub plans: PlanCache,
    workers: Workers,
    pub spill: SpillBudget,
    pub running: Running,
    pub counters: Arc<Counters>,
    pub registry: Registry,
}

/// What one direction has to itself, so that uploads and downloads overlap.
#[derive(Debug)]
pub(crate) struct Channel {
    pub streams: Streams,
    pub ring: Arc<Ring>,
    /// Runs the jobs that nobody is blocked on.
    queue: WorkQueue,
    cost: CostModel,
    host_addressable: bool,
}

impl Channel {
    /// Whether the CPU can do all of a plan, once earlier work has stopped, without passing work on a fixed stream.
    #[inline]
    fn works_in_place(&self, plan: &Plan) -> bool {
        !plan.has_device_leaves || self.host_addressable && self.streams.has_nothing_ahead()
    }

    /// The staging that one upload may fill. On a pooled stream it leaves a chunk for the others.
    fn most_in_flight(&self) -> usize {
        match self.streams {
            Streams::Pooled(..) => (self.ring.max_chunks() - 1) * self.ring.chunk_bytes(),
            Streams::Fixed(_) => usize::MAX,
        }
    }
}

impl Engine {
    /// The options must have been checked.
    pub fn new(device: Device, options: TransferOptions) -> Self {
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
        let channel = |streams, name| Channel {
            streams,
            ring: Ring::new(&device, chunk, options.staging_bytes / 2 / chunk),
            queue: WorkQueue::new(name),
            cost: CostModel::default(),
            host_addressable: device.info().host_addressable,
        };
        Self {
            packing: Packing::new(&options),
            up: channel(up, "bufferry-upload"),
            down: channel(down, "bufferry-fetch"),
            across,
            copies: WorkQueue::new("bufferry-copy"),
            relays: Mutex::default(),
            outcomes: WorkQueue::new("bufferry-watch"),
            plans: PlanCache::default(),
            workers: Workers::new(options.thread_count()),
            spill: SpillBudget::new(options.spill_bytes),
            running: Running::new(&device),
            counters: Arc::default(),
            registry: Registry::default(),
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

    fn batcher<'a>(&'a self, pinned: Option<&'a mut Vec<Block>>) -> Batcher<'a> {
        let (chunk_bytes, small_leaf) = (self.up.ring.chunk_bytes(), self.packing.small_leaf);
        Batcher { device: &self.device, chunk_bytes, small_leaf, pinned }
    }

    #[inline]
    fn cpu<'a>(&'a self, direction: Direction, tree: &'a Shape, total_bytes: usize) -> Cpu<'a> {
        Cpu::new(direction, &self.workers, tree, total_bytes)
    }

    /// Refuses new work, fails parked jobs, and waits for the others, for their copies and for its threads.
    pub fn shut_down(&self, deadline: Instant) -> Result<()> {
        block_until(Some(deadline), async |_| self.running.close().await)?;
        let queues =
            [&self.up.queue, &self.down.queue, &self.copies, &self.registry.queue, &self.outcomes];
        let in_time = queues.iter().all(|queue| queue.drain(deadline))
            && self.workers.shut_down(Some(deadline));
        if in_time { Ok(()) } else { Err(Error::TimedOut) }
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
        self.running.check_open()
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
