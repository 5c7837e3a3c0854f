//! A borrowed upload that would have to wait copies its source to the heap, so that its call can return.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use bufferry_backend::Address;
use bufferry_backend::runtime::contain_panic;
use bufferry_literal::OwnedLiteral;
use bufferry_shape::{PrimitiveType, Shape};

use super::HostHold;
use super::job::Job;
use super::leg::{Dma, Leg};
use crate::order::check_may_block;
use crate::plan::{Plan, Segment};
use crate::{Error, Result};

/// How long an upload past the limit waits for work that the user has yet to end. The user may be its own caller,
/// and nothing tells the two cases apart, so after that it is spilled all the same.
const PATIENCE_WITH_USER: Duration = Duration::from_secs(1);
/// Each segment's copy starts on a multiple of the widest element.
const ALIGNMENT: usize = 16;

/// Bounds the spilled bytes.
#[derive(Debug)]
pub(crate) struct SpillBudget {
    limit: usize,
    used: Arc<AtomicUsize>,
}

struct Share {
    bytes: usize,
    used: Arc<AtomicUsize>,
}

impl Drop for Share {
    fn drop(&mut self) {
        self.used.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

impl SpillBudget {
    pub fn new(limit: usize) -> Self {
        Self { limit, used: Arc::default() }
    }

    pub fn used(&self) -> usize {
        self.used.load(Ordering::Relaxed)
    }

    fn take(&self, bytes: usize, limit: usize) -> Option<Share> {
        let grow = |used: usize| used.checked_add(bytes).filter(|used| *used <= limit);
        self.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, grow).ok()?;
        Some(Share { bytes, used: Arc::clone(&self.used) })
    }
}

impl Leg {
    /// Either acquires a borrowed upload, or gives it a host side that the job holds. It says whether it spilled.
    pub fn acquire_or_spill(&mut self, job: &mut Job, deadline: Option<Instant>) -> Result<bool> {
        if job.dependencies.is_recorded() && !self.awaits_kernel() && self.try_acquire(job)? {
            return Ok(false);
        }
        let limit = self.engine.spill.limit;
        if self.spill(job, limit)? {
            return Ok(true);
        }
        if deadline.is_none() && job.dependencies.needs_user() {
            check_may_block(&self.engine.device, || true)?;
            let patience = Some(Instant::now() + PATIENCE_WITH_USER);
            _ = job.block_on(patience, async |job| job.wait_for_records().await);
            if job.dependencies.needs_user() {
                let bytes = self.plan.bytes;
                contain_panic(|| {
                    tracing::warn!(bytes, limit, "spilling an upload past spill_bytes")
                });
                return self.spill(job, usize::MAX)?.then_some(true).ok_or_else(|| {
                    Error::InvalidUse(format!(
                        "a borrowed upload of {bytes} bytes waits for work that the program has yet to end, and \
                         there is no memory for a copy; give the transfer an owned source"
                    ))
                });
            }
        }
        job.block_on(deadline, async |job| self.acquire(job).await).map(|()| false)
    }

    /// Writes the device's form of every segment to the heap, if the budget and the heap have room.
    fn spill(&mut self, job: &mut Job, limit: usize) -> Result<bool> {
        let Some(share) = self.engine.spill.take(self.plan.moved(), limit) else {
            return Ok(false);
        };
        let span = |segment: &Segment| segment.moved().next_multiple_of(ALIGNMENT);
        let shape = Shape::array(PrimitiveType::U8, [self.plan.segments.iter().map(span).sum()])?;
        let Ok(mut heap) = OwnedLiteral::zeroed(&shape) else { return Ok(false) };
        let start = heap.leaves_mut().next().map(|leaf| leaf.into_parts().0.as_mut_ptr());
        let mut next = start.map_or(Address::default(), |start| Address::of_host(start));

        let (mut encoding, mut spilled) = (Vec::new(), Vec::new());
        for segment in &self.plan.segments {
            if segment.moved() == 0 {
                spilled.push(segment.clone());
                continue;
            }
            let (first, second) = segment.by_way_of(next);
            encoding.push(first);
            spilled.push(second);
            next = next.offset(span(segment));
        }
        // SAFETY: a leg's host side is valid, and each segment has its own part of the heap.
        unsafe { self.cpu().in_place(&encoding, self.plan.moved()) }?;
        job.hold = Some(HostHold::owning(false, (heap, share)));
        // SAFETY: the device side is unchanged, and the job now holds the host side.
        *self = unsafe {
            Self::upload(&self.engine, &self.tree, Plan::from_iter(spilled), Dma::Never, job)
        };
        Ok(true)
    }
}
