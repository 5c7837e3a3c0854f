//! The pools of this process that draw on the same memory, so that one can ask the others to give some back.
//!
//! These locks are the standard library's, since they outlive any one of loom's models.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use super::budget::Budget;
use super::store::Store;
use crate::MemoryKind;
use crate::driver::Driver;
use crate::runtime::Process;

#[derive(Debug, PartialEq, Eq)]
struct Memory {
    domain: u64,
    /// The platform and the ordinal. `None` for the host's memory, which all devices share.
    device: Option<(&'static str, usize)>,
}

#[derive(Debug)]
pub(super) struct Siblings {
    memory: Memory,
    stores: Mutex<Vec<Weak<Store>>>,
    frees: AtomicU64,
    pub budget: Budget,
}

struct Registry {
    process: Process,
    known: Mutex<Vec<Weak<Siblings>>>,
    /// A forked child starts afresh, since a thread that is gone may hold the lock.
    child: OnceLock<Box<Self>>,
}

impl Registry {
    fn current() -> &'static Self {
        static FIRST: OnceLock<Box<Registry>> = OnceLock::new();
        let new = || {
            let (known, child) = Default::default();
            Box::new(Self { process: Process::current(), known, child })
        };
        let mut registry = FIRST.get_or_init(new);
        while registry.process.has_forked() {
            registry = registry.child.get_or_init(new);
        }
        registry
    }
}

/// Locks a list, and forgets its members that have gone.
fn pruned<T>(list: &Mutex<Vec<Weak<T>>>) -> MutexGuard<'_, Vec<Weak<T>>> {
    let mut list = list.lock().unwrap_or_else(PoisonError::into_inner);
    list.retain(|member| member.strong_count() > 0);
    list
}

impl Siblings {
    pub fn of(driver: &Driver, kind: MemoryKind) -> Arc<Self> {
        let device = (driver.info.platform, driver.info.ordinal);
        let memory = Memory {
            domain: driver.backend().memory_domain(),
            device: (!driver.is_host_memory(kind)).then_some(device),
        };
        let mut known = pruned(&Registry::current().known);
        let found = known.iter().filter_map(Weak::upgrade).find(|known| known.memory == memory);
        found.unwrap_or_else(|| {
            let (stores, frees, budget) = Default::default();
            let new = Arc::new(Self { memory, stores, frees, budget });
            known.push(Arc::downgrade(&new));
            new
        })
    }

    pub fn join(&self, store: &Arc<Store>) {
        pruned(&self.stores).push(Arc::downgrade(store));
    }

    /// All of them. That includes a dropped pool, until its memory has been freed.
    pub fn stores(&self) -> Vec<Arc<Store>> {
        pruned(&self.stores).iter().filter_map(Weak::upgrade).collect()
    }

    /// How many segments they have freed.
    pub fn frees(&self) -> u64 {
        self.frees.load(Ordering::Acquire)
    }

    pub fn note_free(&self) {
        self.frees.fetch_add(1, Ordering::Release);
    }
}
