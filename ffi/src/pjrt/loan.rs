//! The caller's memory while a transfer has it.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bufferry::{DefinitionEvent, Released, Transfer};

use super::count::Count;
use super::local_device::LocalDevice;
use crate::xla_abi::Result;

/// What a transfer calls when it lets go of the memory.
pub(super) type Release = Box<dyn FnOnce(Released) + Send>;

#[derive(Clone, Debug)]
pub(super) struct Loan {
    pub transfer: DefinitionEvent,
    end: Arc<End>,
}

#[derive(Debug, Default)]
struct End {
    unreleased: Count,
    may_be_in_use: AtomicBool,
}

impl Loan {
    pub fn new(
        device: &LocalDevice,
        start: impl FnOnce(Release) -> Result<Transfer>,
    ) -> Result<Self> {
        // A forked child must not take the count's lock.
        device.manager.device().check()?;
        let end = Arc::<End>::default();
        // The device's hold is dropped first: dropping the other starts a callback, which may wait for the device's loans.
        let (holds, theirs) = ([device.loans.hold(), end.unreleased.hold()], Arc::clone(&end));
        let transfer = start(Box::new(move |released| {
            if let Released::MayBeInUse(fault) = released {
                theirs.may_be_in_use.store(true, Ordering::Relaxed);
                // PJRT has no other way to say why.
                let note =
                    "a copy may still use its pinned host memory, so its event will never fire";
                _ = writeln!(io::stderr(), "bufferry: {note}: {fault}");
            }
            drop(holds);
        }))?;
        Ok(Self { transfer: transfer.event().clone(), end })
    }

    /// Waits until the transfer has let go of the memory, and says whether that is free. It is not if a copy engine
    /// had it, as happens only to pinned memory, and the device was lost before that copy was seen to end.
    pub async fn ends_free(&self) -> bool {
        if self.transfer.clone().await.is_ok() {
            return true;
        }
        self.end.unreleased.zero().await;
        !self.end.may_be_in_use.load(Ordering::Relaxed)
    }
}
