//! Detaches a manager's feeds from their names once nothing more can pass through them.
//!
//! Only a handle can give to the infeed or take from the outfeed. So after the last one has gone, a name is good for
//! nothing but the values that are still in the infeed.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::{Arc, Weak};

use bufferry::TransferManager;

use super::BufferryManager;
use crate::per_process::PerProcess;
use crate::xla_ffi::attach_feeds;

#[derive(Default)]
struct Names {
    /// By address, the handles that C has made. Those of one manager share their count.
    handles: BTreeMap<usize, Arc<()>>,
    attached: BTreeMap<String, (TransferManager, Weak<()>)>,
}

static NAMES: PerProcess<Names> = PerProcess::new();

fn address(handle: &BufferryManager) -> usize {
    ptr::from_ref(handle).addr()
}

/// A counted handle on a new manager, or on that of `sibling`.
pub(super) fn new_handle(
    manager: TransferManager,
    sibling: Option<&BufferryManager>,
) -> Box<BufferryManager> {
    let (handle, handles) = (Box::new(BufferryManager(manager)), &mut NAMES.lock().handles);
    let count = match sibling {
        Some(sibling) => handles.get(&address(sibling)).cloned(),
        None => Some(Arc::default()),
    };
    handles.extend(count.map(|count| (address(&handle), count)));
    handle
}

pub(super) fn free_handle(handle: Box<BufferryManager>) {
    NAMES.lock().handles.remove(&address(&handle));
    drop(handle);
    detach_spent();
}

/// A handle that Rust made is not counted, so its name stays.
pub(super) fn attach(name: &str, handle: Option<&BufferryManager>) {
    let mut names = NAMES.lock();
    let counted = handle.and_then(|handle| {
        Some((handle.0.clone(), Arc::downgrade(names.handles.get(&address(handle))?)))
    });
    let replaced = names.attached.remove(name);
    names.attached.extend(counted.map(|counted| (name.into(), counted)));
    attach_feeds(name, handle.map(|handle| handle.0.clone()));
    drop((names, replaced));
    detach_spent();
}

fn detach_spent() {
    let mut names = NAMES.lock();
    let spent = names.attached.extract_if(.., |_, (manager, handles)| {
        handles.strong_count() == 0 && {
            // A program that waits for a value would wait in vain.
            manager.infeed().close();
            manager.stats().infeed == 0
        }
    });
    let spent: Vec<_> = spent.inspect(|(name, _)| attach_feeds(name, None)).collect();
    drop((names, spent));
}
