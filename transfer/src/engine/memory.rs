//! Finds memory in a device's pools, for callers that may wait and for those that may not.
//!
//! A pool knows only of the memory that it has got back. What a running job holds of a dropped buffer still counts
//! as in use there, so a full pool is not the last word.

use std::any::Any;
use std::cell::OnceCell;
use std::future::poll_fn;
use std::ptr::NonNull;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use bufferry_backend::runtime::block_on_until;
use bufferry_backend::{Block, DeviceError, MemoryKind, MemoryPool};
use bufferry_literal::{HostMemory, OwnedLiteral};
use bufferry_shape::{Shape, ShapeIndex};

use super::Engine;
use super::job::Job;
use super::running::{Dropped, Registration};
use crate::buffer::{Allocation, ShapedBuffer};
use crate::order::{Completion, Label, Work, unregister_on_drop};
use crate::{Error, Result};

/// How often a call that may not wait looks again, while memory is on its way from a job back to the pool.
const MOST_LOOKS: usize = 1000;

/// What a call does when the pool is full.
#[derive(Clone, Copy, Debug)]
pub(crate) enum WhenFull {
    /// It waits for dropped memory to become idle, for the pool's patience or until the deadline.
    Wait(Option<Instant>),
    /// It takes dropped memory that is still busy. The buffer's first write follows that memory's last work.
    /// Failing that, it gives the driver a moment to free idle segments that are each too small.
    TakeBusy,
}

/// When one call stops waiting, however many blocks it asks for. The clock starts at its first wait.
#[derive(Default)]
struct Patience {
    deadline: Option<Instant>,
    for_work: OnceCell<Option<Instant>>,
    for_driver: OnceCell<Option<Instant>>,
}

impl Patience {
    #[inline]
    fn until(deadline: Option<Instant>) -> Self {
        Self { deadline, ..Self::default() }
    }

    fn end(&self, patience: Duration) -> Option<Instant> {
        Instant::now().checked_add(patience).into_iter().chain(self.deadline).min()
    }

    fn for_work(&self, pool: &MemoryPool) -> Option<Instant> {
        *self.for_work.get_or_init(|| self.end(pool.limits().patience))
    }

    fn for_driver(&self) -> Option<Instant> {
        *self.for_driver.get_or_init(|| self.end(MemoryPool::DRIVER_PATIENCE))
    }
}

impl Engine {
    /// A buffer of exactly this shape, whose leaves nothing has written.
    #[inline(always)]
    pub fn allocate(&self, shape: &Shape, when_full: WhenFull) -> Result<ShapedBuffer> {
        match ShapedBuffer::allocate_array(&self.device, shape, self.packing.dynamic_form) {
            Some(buffer) => Ok(buffer),
            None => self.allocate_tree(shape.clone(), when_full),
        }
    }

    #[inline(never)]
    fn allocate_tree(&self, shape: Shape, when_full: WhenFull) -> Result<ShapedBuffer> {
        let deadline = if let WhenFull::Wait(deadline) = when_full { deadline } else { None };
        let patience = Patience::until(deadline);
        let allocator = |kind, len| match self.device.memory(kind).allocate_at_once(len) {
            Err(DeviceError::OutOfMemory(_)) => match when_full {
                WhenFull::Wait(_) => {
                    self.block_for_memory(kind, len, &patience).map(Allocation::idle)
                }
                WhenFull::TakeBusy => self.take_busy(kind, len, &patience),
            },
            result => result.map(Allocation::idle),
        };
        let mut buffer = ShapedBuffer::allocate(&self.device, shape, self.packing, allocator);
        // In place, since `map_err` would move the whole buffer on success.
        if let Err(error) = &mut buffer {
            *error = or_timed_out(error.clone(), deadline);
        }
        buffer
    }

    /// A literal in memory of a host `kind`. Unless `zeroed`, it may hold an earlier block's bytes.
    #[inline]
    pub fn allocate_literal(
        &self,
        kind: MemoryKind,
        shape: &Shape,
        zeroed: bool,
        deadline: Option<Instant>,
    ) -> Result<OwnedLiteral> {
        let len = OwnedLiteral::byte_size_for(shape)?;
        let refused = |cause| or_timed_out(refusal(shape, cause), deadline);
        literal_in(
            self.block(kind, len, &Patience::until(deadline)).map_err(refused)?,
            shape,
            zeroed,
        )
    }

    /// An idle block, for which it waits if the pool is full.
    #[inline]
    fn block(
        &self,
        kind: MemoryKind,
        len: usize,
        patience: &Patience,
    ) -> Result<Block, DeviceError> {
        match self.device.memory(kind).allocate_at_once(len) {
            Err(DeviceError::OutOfMemory(_)) => self.block_for_memory(kind, len, patience),
            result => result,
        }
    }

    #[cold]
    fn block_for_memory(
        &self,
        kind: MemoryKind,
        len: usize,
        patience: &Patience,
    ) -> Result<Block, DeviceError> {
        let pool = self.device.memory(kind);
        let waiting = unregister_on_drop(self.wait_for_memory(kind, len, self.running.arrivals()));
        block_on_until(waiting, patience.for_work(pool))
            .unwrap_or_else(|| pool.try_allocate_until(len, patience.for_driver()))
    }

    /// Asks the pool again each time that memory comes back, while one of the first `jobs` may still let go of some.
    async fn wait_for_memory(
        &self,
        kind: MemoryKind,
        len: usize,
        jobs: u64,
    ) -> Result<Block, DeviceError> {
        let pool = self.device.memory(kind);
        loop {
            let (releases, returns) = (self.running.releases(), pool.returns());
            let result = pool.allocate_async(len).await;
            let may_fit =
                matches!(result, Err(DeviceError::OutOfMemory(_))) && len <= pool.limits().bytes;
            let has_come_back = poll_fn(|cx| match pool.poll_return(returns, cx) {
                Poll::Ready(()) => Poll::Ready(true),
                Poll::Pending => self.running.poll_release(releases, jobs, cx),
            });
            if !may_fit || !has_come_back.await {
                return result;
            }
        }
    }

    #[cold]
    fn take_busy(
        &self,
        kind: MemoryKind,
        len: usize,
        patience: &Patience,
    ) -> Result<Allocation, DeviceError> {
        let pool = self.device.memory(kind);
        let earlier_use = |uses| Completion::at(Label::new(Work::EarlierUse), uses);
        for _ in 0..MOST_LOOKS {
            let seen = self.running.releases();
            if let Some(block) = pool.allocate_busy(len) {
                return Ok(Allocation {
                    busy_with: vec![earlier_use(block.uses())],
                    block: Arc::new(block),
                });
            }
            if let Some(Dropped { block, mut jobs, uses }) =
                self.running.find_dropped_block(kind, len)
            {
                jobs.push(earlier_use(uses));
                return Ok(Allocation { block, busy_with: jobs });
            }
            if self.running.is_settled_at(seen) {
                break;
            }
            std::thread::yield_now();
        }
        pool.try_allocate_until(len, patience.for_driver()).map(Allocation::idle)
    }
}

impl Job {
    /// A literal for a download. It waits only for jobs that came earlier, so no two wait for each other.
    pub async fn allocate_literal(&mut self, shape: &Shape) -> Result<OwnedLiteral> {
        let (len, entry) = (OwnedLiteral::byte_size_for(shape)?, self.registration());
        let waiting =
            self.engine.wait_for_memory(MemoryKind::UnpinnedHost, len, entry.earlier_jobs());
        let block = Registration::park(std::slice::from_ref(entry), waiting).await?;
        literal_in(block.map_err(|cause| refusal(shape, cause))?, shape, false)
    }
}

fn refusal(shape: &Shape, cause: DeviceError) -> Error {
    Error::Allocation { index: ShapeIndex::root(), shape: shape.clone(), cause }
}

#[cold]
fn or_timed_out(error: Error, deadline: Option<Instant>) -> Error {
    let is_late = deadline.is_some_and(|deadline| Instant::now() >= deadline);
    let could_fit = error.out_of_memory().is_some_and(|request| request.requested <= request.limit);
    if is_late && could_fit { Error::TimedOut } else { error }
}

struct Pooled(Block);

// SAFETY: a pool's host memory is initialised, lies elsewhere, and is this block's alone until it is dropped.
unsafe impl HostMemory for Pooled {
    fn bytes(&self) -> NonNull<[u8]> {
        let start = NonNull::new(self.0.address().as_ptr()).unwrap_or(NonNull::dangling());
        NonNull::slice_from_raw_parts(start, self.0.size())
    }
}

/// A literal in an idle block from a host pool. A download writes every byte but the unused tails of dynamic
/// leaves, so those are always zeroed.
#[inline]
pub(super) fn literal_in(block: Block, shape: &Shape, zeroed: bool) -> Result<OwnedLiteral> {
    if zeroed || !shape.is_static() {
        // SAFETY: the block is host memory of this length, and is ours.
        unsafe { block.address().as_ptr().write_bytes(0, block.size()) };
    }
    Ok(OwnedLiteral::in_memory(shape, Box::new(Pooled(block)))?)
}

/// Whether dropping the literal runs code that is not ours.
pub(crate) fn has_users_memory(literal: &OwnedLiteral) -> bool {
    !literal.is_on_heap() && !(literal.memory() as &dyn Any).is::<Pooled>()
}
