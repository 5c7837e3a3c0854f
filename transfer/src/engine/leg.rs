//! One plan's way over the bus, in one direction. An upload or a download is one leg, and a copy through the host
//! has several.
//!
//! A leg parks holding no stream and no staging. Behind unfinished work it goes ahead only if it can have all that
//! it needs at once, so it never keeps a resource while a producer makes it wait for another.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bufferry_backend::{Block, Kernels, MemoryKind};
use bufferry_shape::Shape;
use smallvec::SmallVec;

use super::cpu::Cpu;
use super::job::Job;
use super::ring::Slot;
use super::streams::Borrowed;
use super::{Channel, Engine, kernels};
use crate::order::WaitMode;
use crate::plan::{Batch, Batches, Direction, Plan, Segment};
use crate::{Result, Route};

/// Work in place stops for other tasks, and for a cancellation, after about this many chunks' worth.
const CHUNKS_PER_STEP: usize = 8;

pub(super) struct Leg {
    pub engine: Arc<Engine>,
    pub direction: Direction,
    /// The shape against which errors name leaves.
    pub tree: Shape,
    pub plan: Plan,
    pub batches: Batches,
    /// The leaves that are issued together. Those of an upload share a definition event.
    pub groups: SmallVec<[Group; 1]>,
    pub dma: Dma,
    /// The memory on the device that all its batches use in turn, since they are on one stream.
    pub scratch: Option<Block>,
    /// The batches were cut with what the device turned out to have.
    pub has_route: bool,
    /// False for a part of a copy, which is counted with the whole.
    pub is_counted: bool,
    /// It writes the job's destination buffer.
    pub touches: bool,
    /// `None` until it has been acquired, and if the leg works in place.
    pub stream: Option<Borrowed>,
    /// Slots for the batches that are still to be issued, if it took them all at once.
    pub reserved: VecDeque<Slot>,
}

/// Whether a DMA engine may be given the host side, where that is pinned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Dma {
    Never,
    /// If the job's hold allows it, which then keeps the pinned blocks.
    Held,
    /// The host side is in one of the job's buffers.
    InBuffer,
}

pub(super) struct Group {
    /// The position in the tree at which the next group starts.
    pub end_leaf: usize,
    pub segments: Range<usize>,
    /// The position at which the next group's batches start.
    pub end_batch: usize,
}

impl Leg {
    /// A leg with no batches yet.
    ///
    /// # Safety
    /// The leg is run by one job, which holds the plan's device side and depends on all earlier work on it. The
    /// host side is valid and free of conflicting use while the leg lasts, and where it is used directly, until
    /// the job's copies have stopped.
    pub unsafe fn new(
        engine: &Arc<Engine>,
        direction: Direction,
        tree: &Shape,
        plan: Plan,
        dma: Dma,
    ) -> Self {
        let (engine, tree) = (Arc::clone(engine), tree.clone());
        let (batches, groups, reserved) = Default::default();
        Self {
            engine,
            direction,
            tree,
            plan,
            batches,
            groups,
            dma,
            scratch: None,
            has_route: false,
            is_counted: true,
            touches: direction == Direction::ToDevice,
            stream: None,
            reserved,
        }
    }

    /// The same leg as a part of a copy, which is counted with the whole.
    pub fn uncounted(self) -> Self {
        Self { is_counted: false, ..self }
    }

    pub fn channel(&self) -> &Channel {
        self.engine.channel(self.direction)
    }

    pub fn cpu(&self) -> Cpu<'_> {
        self.engine.cpu(self.direction, &self.tree, self.plan.bytes)
    }

    /// Cuts all of the plan into batches, group by group if it has groups.
    pub fn cut(&mut self, job: &mut Job, kernels: Kernels) {
        let mut unkept = Vec::new();
        let pinned = match self.dma {
            Dma::Never => None,
            Dma::Held => job.pinned(),
            Dma::InBuffer => Some(&mut unkept),
        };
        let segments = &self.plan.segments;
        let mut batcher =
            self.engine.batcher(self.direction, self.engine.chunk_for(&self.plan), pinned);
        batcher.kernels = kernels;
        self.batches.clear();
        if self.groups.is_empty() {
            batcher.cut(segments, 0..segments.len(), &mut self.batches);
        }
        for group in &mut self.groups {
            batcher.cut(segments, group.segments.clone(), &mut self.batches);
            group.end_batch = self.batches.len();
        }
    }

    /// Cuts the plan again for the device's kernel, if that would help and there is memory for it to work in.
    fn choose_route(&mut self, job: &mut Job) {
        if !self.plan.suits_kernel || std::mem::replace(&mut self.has_route, true) {
            return;
        }
        let known = self.engine.device.known_kernels();
        self.cut(job, known.unwrap_or(Kernels::AlsoPinnedMemory));
        let mut runs = self.batches.iter().flat_map(|batch| &batch.runs);
        if known.is_none() && runs.any(|run| run.route == Route::Kernel) {
            // It is for later transfers. This one does without.
            kernels::load(&self.engine.device);
            return self.cut(job, Kernels::None);
        }
        if let Some(len) =
            self.batches.iter().map(|batch| batch.scratch).max().filter(|len| *len > 0)
        {
            self.scratch = self.engine.device.memory(MemoryKind::Device).allocate_at_once(len).ok();
            if self.scratch.is_none() {
                self.cut(job, Kernels::None);
            }
        }
    }

    /// Whether the kernel has yet to be loaded, and a copy for each run could take far longer than that.
    pub fn awaits_kernel(&self) -> bool {
        self.plan.suits_kernel
            && self.engine.device.known_kernels().is_none()
            && self.plan.segments.iter().any(Segment::has_short_runs_on_device)
    }

    /// Takes a stream, or decides to work in place, if that needs no waiting. The dependencies must be recorded.
    pub fn try_acquire(&mut self, job: &mut Job) -> Result<bool> {
        let acquired = self.try_take_stream(job);
        if !matches!(acquired, Ok(true)) {
            (self.scratch, self.has_route) = (None, false);
        }
        acquired
    }

    fn try_take_stream(&mut self, job: &mut Job) -> Result<bool> {
        job.dependencies.check_producers()?;
        let (channel, plan) = (self.engine.channel(self.direction), &self.plan);
        let is_open = job.dependencies.points.refresh();
        self.stream = None;
        if is_open && channel.works_in_place(plan) {
            return Ok(true);
        }
        if !is_open && (plan.has_host_leaves || !plan.has_device_leaves) {
            return Ok(false);
        }
        self.choose_route(job);
        let channel = self.engine.channel(self.direction);
        let Some(stream) = channel.streams.try_borrow(&job.dependencies.points)? else {
            return Ok(false);
        };
        if !is_open {
            let ops = self.batches.iter().map(|batch| batch.entries).sum();
            let slots = match channel.streams.is_stalled(&stream) {
                true => reserve(channel, &self.batches)?,
                false => Some(VecDeque::new()),
            };
            let Some(slots) = slots.filter(|_| channel.may_queue(&stream, ops)) else {
                return Ok(false);
            };
            self.reserved = slots;
        }
        self.stream = Some(stream);
        Ok(true)
    }

    /// [`try_acquire`](Self::try_acquire), waiting for as long as that says no.
    pub async fn acquire(&mut self, job: &mut Job) -> Result<()> {
        job.wait_for_records().await?;
        if self.awaits_kernel() {
            kernels::load(&self.engine.device).outcome(job.mode).await?;
        }
        if !self.try_acquire(job)? {
            job.wait_for_dependencies().await?;
            if !self.try_acquire(job)? {
                self.stream = Some(self.channel().streams.borrow().await?);
                self.choose_route(job);
            }
        }
        Ok(())
    }

    /// Runs those of the segments that go by no stream. The leg must have been acquired.
    pub async fn run_in_place(&self, job: &mut Job, segments: &[Segment]) -> Result<()> {
        let longest = match job.mode {
            WaitMode::Async => CHUNKS_PER_STEP * self.channel().ring.chunk_bytes(),
            _ => usize::MAX,
        };
        let streamed = |segment: &Segment| self.stream.is_some() && !segment.is_host_leaf();
        let mut is_first = true;
        for mut rest in segments.split(streamed) {
            // How much of the first segment has been done.
            let mut start = 0;
            while let Some(first) = rest.first() {
                if !std::mem::take(&mut is_first) {
                    job.mode.yield_if_async().await;
                }
                self.touch(job)?;
                let (mut count, mut bytes) = (0, 0);
                while rest.get(count).is_some_and(|next| next.len <= longest - bytes) {
                    (count, bytes) = (count + 1, bytes + rest[count].len);
                }
                let moved = if count > 0 {
                    let whole = &rest[..count];
                    let converts = whole.iter().any(|segment| segment.conversion.is_some());
                    let _sample = self.channel().cost.sample(whole, bytes, converts);
                    // SAFETY: a leg's memory is valid, and it is acquired for such segments only once the
                    // dependencies have stopped.
                    unsafe { self.cpu().in_place(whole, bytes) }?;
                    whole.iter().map(Segment::moved).sum()
                } else {
                    let end = first.chunk_end(start, longest);
                    // SAFETY: as above.
                    unsafe { self.cpu().part_in_place(first, start..end) }?;
                    (count, bytes, start) =
                        (usize::from(end == first.len), end - start, end % first.len);
                    bytes.min(first.moved())
                };
                self.count(job, Route::InPlace, moved, count);
                rest = &rest[count..];
            }
        }
        Ok(())
    }

    fn touch(&self, job: &mut Job) -> Result<()> {
        if self.touches { job.touch() } else { Ok(()) }
    }

    /// Counts a batch that has been issued.
    pub fn count_batch(&self, job: &Job, batch: &Batch) {
        let runs = batch.runs.iter().filter(|run| run.is_traffic());
        runs.for_each(|run| self.count(job, run.route, run.len, 1));
    }

    fn count(&self, job: &Job, route: Route, bytes: usize, copies: usize) {
        if self.is_counted {
            job.trace.count(&self.engine, self.direction.operation(), route, bytes, copies);
        }
    }
}

/// A slot for every batch, from the part of the ring that stalled copies may hold, or none at all.
fn reserve(channel: &Channel, batches: &[Batch]) -> Result<Option<VecDeque<Slot>>> {
    let lengths = batches.iter().map(|batch| batch.staged).filter(|len| *len > 0);
    if lengths.clone().sum::<usize>() > channel.ring.half_bytes() {
        return Ok(None);
    }
    lengths.map(|len| Ok(channel.ring.try_take(len, true)?)).collect()
}
