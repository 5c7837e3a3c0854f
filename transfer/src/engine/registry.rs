//! Copy functions that a runtime supplies for pairs of backends.

use std::fmt;
use std::sync::Arc;

use bufferry_backend::runtime::{Mutex, WorkQueue};
use bufferry_backend::{Address, Device, Event, Fault};

/// Bytes for a [registered function](crate::TransferManager::register_copy) to copy.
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

pub(crate) type CopyFunction =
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
    pub fn add(&self, from: &str, to: &str, function: Arc<CopyFunction>) {
        self.functions.lock().push(([from.into(), to.into()], function));
    }

    pub(super) fn find(&self, from: &Device, to: &Device) -> Option<Arc<CopyFunction>> {
        let wanted = [from.info().platform, to.info().platform];
        self.functions
            .lock()
            .iter()
            .rfind(|(pair, _)| *pair == wanted)
            .map(|(_, function)| Arc::clone(function))
    }
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registry").finish_non_exhaustive()
    }
}
