//! Global state that a forked child starts afresh, since a thread that it lacks may have held the lock.

use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Instant;
use std::{process, ptr};

use crate::sync::lock;

pub(crate) struct PerProcess<T>(AtomicPtr<Shared<T>>);

#[derive(Default)]
struct Shared<T> {
    process: u32,
    value: Mutex<T>,
    changed: Condvar,
}

impl<T: Default + Send + 'static> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    fn shared(&self) -> &'static Shared<T> {
        let process = process::id();
        loop {
            let seen = self.0.load(Ordering::Acquire);
            // SAFETY: whatever has been stored is never freed.
            if let Some(shared) = unsafe { seen.as_ref() }.filter(|seen| seen.process == process) {
                return shared;
            }
            let fresh = Box::into_raw(Box::new(Shared { process, ..Shared::default() }));
            if self.0.compare_exchange(seen, fresh, Ordering::Release, Ordering::Relaxed).is_err() {
                // SAFETY: it was not stored, so nobody else has it.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }

    pub fn lock(&self) -> MutexGuard<'static, T> {
        lock(&self.shared().value)
    }

    /// Changes the value, and wakes those who wait.
    pub fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let result = change(&mut self.lock());
        self.shared().changed.notify_all();
        result
    }

    /// Locks the value once `holds` is true of it, or at the deadline.
    pub fn wait_until(
        &self,
        deadline: Option<Instant>,
        holds: impl Fn(&T) -> bool,
    ) -> MutexGuard<'static, T> {
        let (changed, waits) = (&self.shared().changed, |value: &mut T| !holds(value));
        let Some(deadline) = deadline else {
            return changed.wait_while(self.lock(), waits).unwrap_or_else(PoisonError::into_inner);
        };
        let left = deadline.saturating_duration_since(Instant::now());
        let waited = changed.wait_timeout_while(self.lock(), left, waits);
        waited.unwrap_or_else(PoisonError::into_inner).0
    }
}
