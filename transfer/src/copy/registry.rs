//! Copy functions that a runtime supplies for pairs of backends.

use std::fmt;
use std::sync::Arc;

use bufferry_backend::runtime::{Mutex, WorkQueue};
use bufferry_backend::{Address, Device, Event, Fault};

use crate::TransferManager;

/// Bytes for a [registered function](TransferManager::register_copy) to copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CopyRange {
    /// Where they are, in the source's device memory.
    pub from: Address,
    /// Where they go, in the destination's device memory.
    pub to: Address,
    /// How many there are, never zero.
    pub len: usize,
}

pub(super) type CopyFunction =
    dyn Fn(&Device, &Device, &[CopyRange]) -> Result<Option<Event>, Fault> + Send + Sync;

pub(crate) struct Registry {
    functions: Mutex<Vec<([String; 2], Arc<CopyFunction>)>>,
    /// The functions may block, so they have a thread of their own.
    pub queue: WorkQueue,
}

impl Default for Registry {
    fn default() -> Self {
        Self { functions: Mutex::default(), queue: WorkQueue::new("bufferry-custom") }
    }
}

impl Registry {
    pub(super) fn find(&self, from: &Device, to: &Device) -> Option<Arc<CopyFunction>> {
        let wanted = [from.info().platform, to.info().platform];
        self.functions
            .lock()
            .iter()
            .rfind(|(pair, _)| *pair == wanted)
            .map(|(_, function)| Arc::clone(function))
    }
}

impl TransferManager {
    /// Makes `function` do this manager's copies from another device of the [platform](crate::DeviceInfo::platform)
    /// `from` to one of `to`. The newest function for a pair wins, and the source's manager over the destination's.
    ///
    /// It is called on a thread of its own with the two devices, once both sides are ready. It returns when the
    /// bytes have been copied, or with an event that follows the copying.
    ///
    /// # Safety
    /// `function` copies every range and touches no other memory of ours. When it fails or panics, or its event is
    /// reached, it has stopped.
    pub unsafe fn register_copy(
        &self,
        from: &str,
        to: &str,
        function: impl Fn(&Device, &Device, &[CopyRange]) -> Result<Option<Event>, Fault>
        + Send
        + Sync
        + 'static,
    ) {
        if self.device().check_process().is_ok() {
            self.0.registry.functions.lock().push(([from.into(), to.into()], Arc::new(function)));
        }
    }
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registry").finish_non_exhaustive()
    }
}
