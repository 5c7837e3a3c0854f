//! Keeps a transfer's host memory alive, and lets go of it exactly once.

use std::fmt;

use bufferry_backend::{Block, Device, Event, Fault, FaultKind, Released};

use crate::order::Pace;

type Release = Box<dyn FnOnce(Released) + Send>;

pub(crate) struct Keeper {
    /// `None` for memory that a scope has borrowed: the scope's own frame keeps it.
    release: Option<Release>,
    /// The release is the user's code, which belongs on the callback thread.
    is_users: bool,
    /// The pinned blocks that the transfer may hand to a DMA engine.
    pinned: Vec<Block>,
    /// Set once the transfer is accepted.
    device: Option<Device>,
}

impl Keeper {
    pub fn scoped() -> Self {
        Self { release: None, is_users: false, pinned: Vec::new(), device: None }
    }

    /// The library's own `release` runs on the transfer's thread, before the transfer completes.
    pub fn new(is_users: bool, release: impl FnOnce(Released) + Send + 'static) -> Self {
        Self { release: Some(Box::new(release)), is_users, pinned: Vec::new(), device: None }
    }

    /// Drops `owner`, or leaks it if a lost device may still touch its memory.
    pub fn owning(is_users: bool, owner: impl Send + 'static) -> Self {
        Self::new(is_users, move |released| match released {
            Released::Unused => drop(owner),
            Released::MayBeInUse(_) => std::mem::forget(owner),
        })
    }

    pub fn accept(&mut self, device: &Device) {
        self.device = self.is_users.then(|| device.clone());
    }

    /// Where to put the pinned blocks that are used directly, unless the memory is a safe borrow.
    pub fn pinned(&mut self) -> Option<&mut Vec<Block>> {
        self.release.is_some().then_some(&mut self.pinned)
    }

    /// Lets go once no DMA engine can touch the memory, which is at once unless one was given it.
    pub async fn release_after(mut self, last: Option<&Event>, pace: Pace) {
        let mut released = Released::Unused;
        if let Some(last) = last.filter(|_| !self.pinned.is_empty()) {
            self.pinned.iter().for_each(|block| block.note_use(last));
            if let Some(fault) = pace.wait(last).await.err().filter(Fault::is_fatal) {
                released = Released::MayBeInUse(fault);
            }
        }
        self.release(released);
    }

    fn release(&mut self, released: Released) {
        self.pinned.clear();
        let Some(release) = self.release.take() else { return };
        match &self.device {
            Some(device) => device.callbacks().push(move || release(released)),
            None => release(released),
        }
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        if self.pinned.is_empty() {
            return self.release(Released::Unused);
        }
        // The transfer was cut short, perhaps between a submission and the wait for it.
        std::mem::forget(std::mem::take(&mut self.pinned));
        self.release(Released::MayBeInUse(Fault::new(
            FaultKind::Failed,
            "the transfer was cut short",
        )));
    }
}

impl fmt::Debug for Keeper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Keeper").field("is_users", &self.is_users).finish_non_exhaustive()
    }
}
