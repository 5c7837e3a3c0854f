//! Keeps a transfer's host memory alive, and lets go of it exactly once.

use std::fmt;
use std::sync::Arc;

use bufferry_backend::runtime::Mutex;
use bufferry_backend::{Block, Device, Event, Fault, FaultKind, Released};
use bufferry_literal::{LiteralMut, OwnedLiteral};
use bufferry_shape::Region;

use super::memory::has_users_memory;
use crate::order::Delivery;
use crate::{Error, Result};

/// How a transfer ended, for the code that lets go of its host memory.
struct End<'a> {
    released: Released,
    outcome: Result<()>,
    used_dma: bool,
    /// `None` if the transfer was refused, and so this is still the caller's thread.
    device: Option<&'a Device>,
}

impl End<'_> {
    /// Runs the user's code on the callback thread, or on the caller's after a refusal.
    fn run_users(device: Option<&Device>, code: impl FnOnce() + Send + 'static) {
        match device {
            Some(device) => device.callbacks().push(code),
            None => code(),
        }
    }
}

/// It runs before the transfer completes, and gives the transfer's outcome.
type Release = Box<dyn FnOnce(End<'_>) -> Result<()> + Send>;

pub(crate) struct HostHold {
    release: Option<Release>,
    /// The pinned blocks that the transfer hands to a DMA engine. `None` for a safe borrow, which is only staged.
    pinned: Option<Vec<Block>>,
    /// Set once the transfer is accepted, if there may be user code to run.
    device: Option<Device>,
    /// The memory can be seen only through the transfer's handle, and nobody waits to hear of its release.
    is_private: bool,
}

impl HostHold {
    #[inline]
    fn new(release: impl FnOnce(End<'_>) -> Result<()> + Send + 'static) -> Self {
        let (release, pinned) = (Some(Box::new(release) as Release), Some(Vec::new()));
        Self { release, pinned, device: None, is_private: false }
    }

    /// Memory that stays borrowed until `loan` has been dropped.
    pub fn lent(loan: impl Send + 'static) -> Self {
        Self::then(|outcome| {
            drop(loan);
            outcome
        })
    }

    /// Memory that `finish` owns, and turns into the transfer's outcome. It is only staged.
    pub fn then(finish: impl FnOnce(Result<()>) -> Result<()> + Send + 'static) -> Self {
        let mut hold = Self::new(|end| finish(end.outcome));
        hold.pinned = None;
        hold
    }

    /// Memory that the user keeps until `release` is called.
    pub fn calling(release: impl FnOnce(Released) + Send + 'static) -> Self {
        Self::new(|End { released, outcome, device, .. }| {
            End::run_users(device, || release(released));
            outcome
        })
    }

    /// Drops `owner`, or leaks it if a lost device may still touch its memory.
    pub fn owning(is_users: bool, owner: impl Send + 'static) -> Self {
        Self::new(move |End { released, outcome, device, .. }| {
            match released {
                Released::Unused => End::run_users(device.filter(|_| is_users), || drop(owner)),
                Released::MayBeInUse(_) => std::mem::forget(owner),
            }
            outcome
        })
    }

    /// Hands a download's literal to its handle. After a failure it does so only if that is the caller's: a new one
    /// would show an earlier block's bytes. `callers` then has the regions that lead to the part that is written.
    #[inline]
    pub fn delivering(
        mut literal: OwnedLiteral,
        delivery: Delivery<OwnedLiteral>,
        callers: Option<Vec<Region>>,
    ) -> Self {
        let is_callers = callers.is_some();
        let is_private = !has_users_memory(&literal);
        let mut hold = Self::new(move |End { released, outcome, used_dma, device }| {
            let device = device.filter(|_| !is_private);
            match released {
                Released::MayBeInUse(_) => std::mem::forget(literal),
                Released::Unused if outcome.is_err() && !is_callers => drop(literal),
                Released::Unused => {
                    // A DMA engine does not ask whether the producer failed, and so may have brought stale bytes.
                    if outcome.is_err()
                        && used_dma
                        && let Ok(mut written) = callers
                            .iter()
                            .flatten()
                            .try_fold(literal.as_literal_mut(), LiteralMut::region)
                    {
                        written.fill_zeros();
                    }
                    *delivery.lock() = Some(literal);
                    if let Some(unclaimed) = Arc::into_inner(delivery) {
                        End::run_users(device, || drop(unclaimed));
                    }
                }
            }
            outcome
        });
        hold.is_private = is_private;
        if !is_callers {
            // A new literal is never pinned.
            hold.pinned = None;
        }
        hold
    }

    /// Lets several uploads read an owned source.
    pub fn shared(self) -> SharedHold {
        SharedHold(Arc::new(Mutex::new(Shared { hold: self, released: Released::Unused })))
    }

    pub(super) fn accept(&mut self, device: &Device) {
        self.device = (!self.is_private).then(|| device.clone());
    }

    pub(super) fn is_private(&self) -> bool {
        self.is_private
    }

    pub(super) fn pinned(&mut self) -> Option<&mut Vec<Block>> {
        self.pinned.as_mut()
    }

    pub(super) fn uses_dma(&self) -> bool {
        self.pinned.as_ref().is_some_and(|pinned| !pinned.is_empty())
    }

    /// Lets go of memory that no DMA engine was given.
    #[inline]
    pub(super) fn release(mut self, outcome: Result<()>) -> Result<()> {
        self.end(Released::Unused, outcome)
    }

    /// Lets go once `last`, which follows every use by a DMA engine, has been reached.
    pub(super) async fn release_after(mut self, last: Event, outcome: Result<()>) -> Result<()> {
        self.pinned.iter().flatten().for_each(|block| block.note_use(&last));
        let lost = last.await.err().filter(Fault::is_fatal);
        self.end(lost.map_or(Released::Unused, Released::MayBeInUse), outcome)
    }

    #[inline]
    fn end(&mut self, released: Released, outcome: Result<()>) -> Result<()> {
        let used_dma = self.uses_dma();
        self.pinned = None;
        match self.release.take() {
            Some(release) => {
                release(End { released, outcome, used_dma, device: self.device.as_ref() })
            }
            None => outcome,
        }
    }
}

impl Drop for HostHold {
    #[inline]
    fn drop(&mut self) {
        if self.release.is_none() {
            return;
        }
        let mut released = Released::Unused;
        if self.uses_dma() {
            // Nothing has waited for the DMA engine.
            std::mem::forget(self.pinned.take());
            released =
                Released::MayBeInUse(Fault::new(FaultKind::Failed, "the transfer was cut short"));
        }
        _ = self.end(released, Err(Error::Abandoned));
    }
}

/// A hold that is released once this and all its shares have gone.
pub(crate) struct SharedHold(Arc<Mutex<Shared>>);

struct Shared {
    hold: HostHold,
    /// The worst that a share was told.
    released: Released,
}

impl SharedHold {
    /// The hold of one transfer.
    pub fn share(&self) -> HostHold {
        let shared = Arc::clone(&self.0);
        HostHold::new(move |End { released, outcome, device, .. }| {
            let mut shared = shared.lock();
            device.inspect(|device| shared.hold.accept(device));
            if matches!(released, Released::MayBeInUse(_)) {
                shared.released = released;
            }
            outcome
        })
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        _ = self.hold.end(std::mem::replace(&mut self.released, Released::Unused), Ok(()));
    }
}

impl fmt::Debug for HostHold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostHold").finish_non_exhaustive()
    }
}
