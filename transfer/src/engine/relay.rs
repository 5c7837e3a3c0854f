//! Passes bytes from one device's staging to another's, while later ones are still arriving.
//!
//! A relay holds a download slot while it waits for an upload slot. No upload waits for a download's, so the two
//! rings cannot deadlock.

use std::collections::VecDeque;
use std::sync::Arc;

use bufferry_backend::Address;
use bufferry_backend::runtime::WaitQueue;
use bufferry_shape::Shape;

use super::Engine;
use super::job::Job;
use super::leg::{Dma, Leg};
use super::ring::Slot;
use crate::order::{Blame, Issued};
use crate::plan::{Direction, Plan, Segment};
use crate::{Error, Result};

/// Runs the two plans of a relay, whose segments match. The job's producers must have succeeded.
///
/// # Safety
/// The job holds the device side of both plans, and depends on all earlier work on them.
pub(super) async unsafe fn relay(
    job: &mut Job,
    [sources, targets]: [Plan; 2],
    source_tree: &Shape,
    target: &Arc<Engine>,
) -> Result<()> {
    // A relay that is held up at its destination keeps some of the source's staging. Taking turns bounds that.
    let relays = job.engine.relays_to(target);
    let _turn = relays.wait().await;
    let tree = job.tree.clone();
    // SAFETY: neither host side is used. Batches arrive in slots, and each goes on as a leg of its own.
    let (mut down, mut up) = unsafe {
        (
            Leg::new(&job.engine, Direction::FromDevice, source_tree, sources, Dma::Never),
            Leg::new(target, Direction::ToDevice, &tree, targets, Dma::Never),
        )
    };
    let (segments, chunk_bytes) = (&down.plan.segments, down.channel().ring.chunk_bytes());
    down.engine.batcher(down.direction, chunk_bytes, None).cut(
        segments,
        0..segments.len(),
        &mut down.batches,
    );
    down.acquire(job).await?;
    up.acquire(job).await?;

    let (mut arriving, mut leaving) = (Arriving::default(), VecDeque::new());
    let most_leaving = (target.up.ring.half_bytes() / chunk_bytes).max(1);
    for batch in &down.batches {
        let slot = arriving.next(&down, job).await?;
        let onward = batch.runs.iter().flat_map(|run| run.parts(&down.plan.segments)).map(|part| {
            let whole = &up.plan.segments[part.segment];
            let (host, device) =
                (slot.address().offset(part.offset), whole.device.offset(part.range.start));
            Segment { host, device, len: part.range.len(), ..whole.clone() }
        });
        // SAFETY: the host side is the slot, which outlasts this leg and is only staged.
        let mut onward =
            unsafe { Leg::upload(target, &tree, onward.collect(), Dma::Never, job) }.uncounted();
        if leaving.len() == most_leaving
            && let Some(oldest) = leaving.pop_front()
        {
            // A failure is reported with the job's other submissions.
            _ = job.mode.wait(&oldest).await;
        }
        onward.stream = up.stream.take();
        onward.send_part(job).await?;
        up.stream = onward.stream;
        leaving.extend(job.last().filter(|_| up.stream.is_some()).cloned());
    }
    Ok(())
}

/// The source's batches that are on the bus, oldest first.
#[derive(Default)]
struct Arriving {
    slots: VecDeque<(Slot, Issued)>,
    issued: usize,
}

impl Arriving {
    /// Issues as many batches as there is room for, and waits for the oldest.
    async fn next(&mut self, leg: &Leg, job: &mut Job) -> Result<Slot> {
        let (ring, stream) = (&leg.channel().ring, leg.stream.as_ref().ok_or(Error::Abandoned)?);
        for batch in leg.batches[self.issued..].iter().take(ring.half() - self.slots.len()) {
            // Waiting for the ring now could mean waiting for our own slots. They may be kept waiting by the other
            // device, so all but one count as stalled.
            let mut slot = match self.slots.is_empty() {
                true => ring.take(batch.staged).await?,
                false => match ring.try_take(batch.staged, true)? {
                    Some(slot) => slot,
                    None => break,
                },
            };
            let (segments, leaf) = (&leg.plan.segments, |position| batch.blame(position));
            let commands =
                batch.commands(leg.direction, segments, slot.address(), Address::default());
            // SAFETY: the stream was acquired for this job, a leg's memory is valid, and the slot is noted below.
            let submitted = unsafe { job.submit(stream, &commands, &leg.tree, leaf) };
            let event = job.last().cloned();
            event.iter().for_each(|event| slot.note_use(event));
            submitted?;
            let blame = Blame::Copy { tree: leg.tree.clone(), leaf: leaf(0) };
            self.slots.extend(event.map(|event| (slot, Issued { event, blame })));
            self.issued += 1;
        }
        let (slot, issued) = self.slots.pop_front().ok_or(Error::Abandoned)?;
        issued.outcome(job.mode).await.map(|()| slot)
    }
}

impl Engine {
    /// The queue in which its relays to `target` take turns.
    fn relays_to(&self, target: &Arc<Self>) -> Arc<WaitQueue> {
        let mut relays = self.relays.lock();
        relays.retain(|_, queue| Arc::strong_count(queue) > 1);
        Arc::clone(relays.entry(Arc::as_ptr(target).addr()).or_default())
    }
}
