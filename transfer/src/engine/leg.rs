//! One plan's way over the bus, in one direction. An upload or a download is one leg, and a copy through the host
//! has several.
//!
//! A leg parks holding no stream and no staging. Behind unfinished work it goes ahead only if it can have all that
//! it needs at once, so it never keeps a resource while a producer makes it wait for another.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bufferry_backend::Block;
use bufferry_shape::Shape;
use smallvec::SmallVec;

use super::cpu::Cpu;
use super::job::Job;
use super::ring::Slot;
use super::streams::Borrowed;
use super::{Channel, Engine};
use crate::order::WaitMode;
use crate::plan::{Batch, Batches, Direction, Plan, Segment, chunk_end};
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
    /// An upload's leaves that share a definition event.
    pub groups: SmallVec<[Group; 1]>,
    /// False for a part of a copy, which is counted with the whole.
    pub is_counted: bool,
    /// It writes the job's destination buffer.
    pub touches: bool,
    /// `None` until it has been acquired, and if the leg works in place.
    pub stream: Option<Borrowed>,
    /// Slots for the batches that are still to be issued, if it took them all at once.
    pub reserved: VecDeque<Slot>,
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
            is_counted: true,
            touches: direction == Direction::ToDevice,
            stream: None,
            reserved,
        }
    }

    pub fn channel(&self) -> &Channel {
        self.engine.channel(self.direction)
    }

    pub fn cpu(&self) -> Cpu<'_> {
        self.engine.cpu(self.direction, &self.tree, self.plan.bytes)
    }

    /// Cuts all of the plan into batches. With `pinned`, it uses pinned host memory directly.
    pub fn cut(&mut self, pinned: Option<&mut Vec<Block>>) {
        let (segments, chunk_bytes) = (&self.plan.segments, self.engine.chunk_for(&self.plan));
        self.engine.batcher(self.direction, chunk_bytes, pinned).cut(
            segments,
            0..segments.len(),
            &mut self.batches,
        );
    }

    /// Takes a stream, or decides to work in place, if that needs no waiting. The dependencies must be recorded.
    pub fn try_acquire(&mut self, job: &Job) -> Result<bool> {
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
        let Some(stream) = channel.streams.try_borrow(&job.dependencies.points)? else {
            return Ok(false);
        };
        if !is_open {
            let ops = self.batches.iter().map(|batch| batch.runs.len()).sum();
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
        if !self.try_acquire(job)? {
            job.wait_for_dependencies().await?;
            if !self.try_acquire(job)? {
                self.stream = Some(self.channel().streams.borrow().await?);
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
                if count > 0 {
                    let whole = &rest[..count];
                    let converts = whole.iter().any(|segment| segment.conversion.is_some());
                    let _sample = self.channel().cost.sample(whole, bytes, converts);
                    // SAFETY: a leg's memory is valid, and it is acquired for such segments only once the
                    // dependencies have stopped.
                    unsafe { self.cpu().in_place(whole, bytes) }?;
                } else {
                    let end = chunk_end(first, start, longest);
                    // SAFETY: as above.
                    unsafe { self.cpu().part_in_place(first, start..end) }?;
                    (count, bytes, start) =
                        (usize::from(end == first.len), end - start, end % first.len);
                }
                self.count(job, Route::InPlace, bytes, count);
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
        batch.runs.iter().for_each(|run| self.count(job, run.route, run.len, 1));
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
