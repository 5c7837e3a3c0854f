//! Keeps a process's saves to one path in the order in which they began, whichever is written first.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use crate::sync::lock;

/// The paths that are being saved to.
static PATHS: Mutex<BTreeMap<PathBuf, Weak<Saves>>> = Mutex::new(BTreeMap::new());

#[derive(Default)]
struct Saves {
    begun: AtomicU64,
    /// The number of the newest that is in place.
    in_place: Mutex<u64>,
}

pub(super) struct Turn {
    saves: Arc<Saves>,
    number: u64,
}

impl Turn {
    pub fn at(path: &Path) -> Self {
        let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
        let mut paths = lock(&PATHS);
        paths.retain(|_, saves| saves.strong_count() > 0);
        let saves = paths.get(&path).and_then(Weak::upgrade).unwrap_or_default();
        paths.insert(path, Arc::downgrade(&saves));
        Self { number: saves.begun.fetch_add(1, Ordering::Relaxed) + 1, saves }
    }

    /// Runs `replace`, unless a later save has had its turn.
    pub fn take<E>(self, replace: impl FnOnce() -> Result<(), E>) -> Result<(), E> {
        let mut in_place = lock(&self.saves.in_place);
        if *in_place < self.number {
            replace()?;
            *in_place = self.number;
        }
        Ok(())
    }
}
