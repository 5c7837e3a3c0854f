//! Sends batches to the device: each slot is filled while the ones before it are on the bus.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bufferry_backend::{Block, Event};
use bufferry_shape::Shape;

use super::Engine;
use super::job::Job;
use super::leg::{Group, Leg};
use crate::Result;
use crate::order::WaitMode;
use crate::plan::{Batch, Direction, Plan};

/// A tree gets a definition event for about every this many chunks, so that its first leaves can be used early.
const CHUNKS_PER_GROUP: usize = 2;

/// An upload's batches that may still be in their slots, oldest first. It waits for those rather than take a whole
/// ring, so that a stream that is held up stops no other upload.
#[derive(Default)]
pub(super) struct InFlight {
    batches: VecDeque<(Event, usize)>,
    bytes: usize,
}

/// How much of the ring a batch may keep others from using: two that are over half a chunk cannot share one.
fn room_for(batch: &Batch) -> usize {
    if batch.staged == 0 { 0 } else { batch.staged.next_power_of_two() }
}

impl InFlight {
    async fn drain_to(&mut self, bytes: usize, mode: WaitMode) {
        while self.bytes > bytes
            && let Some((oldest, staged)) = self.batches.pop_front()
        {
            // A failure is reported with the job's other submissions.
            _ = mode.wait(&oldest).await;
            self.bytes -= staged;
        }
    }
}

impl Leg {
    /// An upload, cut into groups and batches. With `pinned`, it uses pinned host memory directly.
    ///
    /// # Safety
    /// As [`Leg::new`].
    pub unsafe fn upload(
        engine: &Arc<Engine>,
        tree: &Shape,
        plan: Plan,
        pinned: Option<&mut Vec<Block>>,
    ) -> Self {
        // SAFETY: the caller's promise.
        let mut leg = unsafe { Self::new(engine, Direction::ToDevice, tree, plan) };
        let (Self { plan, batches, groups, .. }, mut batcher) = (&mut leg, engine.batcher(pinned));
        let group_bytes = CHUNKS_PER_GROUP * batcher.chunk_bytes;
        let mut close = |end_leaf, segments: Range<usize>| {
            let first = batches.len();
            batches.append(&mut batcher.cut(&plan.segments[segments.clone()]));
            groups.push(Group { end_leaf, segments, batches: first..batches.len() });
        };
        let (mut first, mut bytes) = (0, 0);
        for (position, pair) in plan.segments.windows(2).enumerate() {
            bytes += pair[0].len;
            if bytes >= group_bytes && pair[0].leaf != pair[1].leaf {
                close(pair[1].leaf as usize, first..position + 1);
                (first, bytes) = (position + 1, 0);
            }
        }
        close(usize::MAX, first..plan.segments.len());
        leg
    }

    /// Whether it leaves the CPU nothing to copy.
    pub fn is_all_direct(&self) -> bool {
        !self.channel().host_addressable
            && !self.plan.has_host_leaves
            && self.batches.iter().all(|batch| batch.staged == 0)
    }

    /// Issues an upload that has been acquired, and defines each group of leaves as it goes.
    pub async fn send_whole(&mut self, job: &mut Job) -> Result<()> {
        let room: usize = self.batches.iter().map(room_for).sum();
        let mut in_flight = (room > self.channel().most_in_flight()).then(InFlight::default);
        for group in 0..self.groups.len() {
            if group > 0 {
                // The job's end concludes the last group, after the stream has gone back.
                job.conclude_writes(group - 1);
                job.mode.yield_if_async().await;
            }
            self.send(job, group, in_flight.as_mut()).await?;
        }
        Ok(())
    }

    /// Issues a part of a copy, which has been acquired.
    pub async fn send_part(&mut self, job: &mut Job, in_flight: &mut InFlight) -> Result<()> {
        for group in 0..self.groups.len() {
            self.send(job, group, Some(in_flight)).await?;
            job.mode.yield_if_async().await;
        }
        Ok(())
    }

    /// On return, only host memory that went by direct DMA is still in use.
    async fn send(
        &mut self,
        job: &mut Job,
        group: usize,
        mut in_flight: Option<&mut InFlight>,
    ) -> Result<()> {
        let (segments, batches) =
            (self.groups[group].segments.clone(), self.groups[group].batches.clone());
        self.run_in_place(job, &self.plan.segments[segments.clone()]).await?;
        if self.stream.is_none() {
            return Ok(());
        }
        for position in batches.clone() {
            if position > batches.start {
                job.mode.yield_if_async().await;
            }
            let (staged, room) = (self.batches[position].staged, room_for(&self.batches[position]));
            let mut slot = None;
            if staged > 0 {
                if let Some(in_flight) = in_flight.as_mut().filter(|_| self.reserved.is_empty()) {
                    in_flight.drain_to(self.channel().most_in_flight() - room, job.mode).await;
                }
                let slot = slot.insert(self.take_slot(staged).await?).address();
                let (batch, segments) =
                    (&self.batches[position], &self.plan.segments[segments.clone()]);
                let _sample = self.channel().cost.sample_batch(segments, batch);
                // SAFETY: the slot is ours, and a leg's host side is valid.
                unsafe { self.cpu().through_slot(batch, segments, slot) }?;
            }
            self.submit(job, position, slot.as_mut())?;
            if let Some((in_flight, last)) = in_flight.as_mut().zip(job.last()) {
                in_flight.batches.push_back((last.event.clone(), room));
                in_flight.bytes += room;
            }
        }
        Ok(())
    }
}
