//! Locks without poisoning. No user code runs under them, so a panic elsewhere must not spread through them.

use std::sync::PoisonError;
use std::task::Waker;
use std::time::Instant;

pub use std::sync::MutexGuard;

/// [`std::sync::Mutex`] without poisoning.
#[derive(Debug, Default)]
pub struct Mutex<T>(std::sync::Mutex<T>);

impl<T> Mutex<T> {
    /// An unlocked mutex.
    pub fn new(value: T) -> Self {
        Self(std::sync::Mutex::new(value))
    }

    /// Takes the lock.
    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The value, for its only owner.
    #[inline]
    pub fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

/// [`std::sync::Condvar`] with optional deadlines.
#[derive(Debug, Default)]
pub struct Condvar(std::sync::Condvar);

impl Condvar {
    /// Sleeps until `done` holds or the deadline passes. The caller checks which.
    pub fn wait_until<'a, T>(
        &self,
        guard: MutexGuard<'a, T>,
        deadline: Option<Instant>,
        mut done: impl FnMut(&T) -> bool,
    ) -> MutexGuard<'a, T> {
        let pending = |state: &mut T| !done(state);
        match deadline {
            None => self.0.wait_while(guard, pending).unwrap_or_else(PoisonError::into_inner),
            Some(deadline) => {
                let timeout = deadline.saturating_duration_since(Instant::now());
                self.0
                    .wait_timeout_while(guard, timeout, pending)
                    .unwrap_or_else(PoisonError::into_inner)
                    .0
            }
        }
    }

    /// Wakes every sleeper.
    pub fn notify_all(&self) {
        self.0.notify_all();
    }
}

/// Who waits for some state. Fill it under that state's lock, and wake it after unlocking.
#[derive(Debug, Default)]
pub struct Wakers(Vec<Waker>);

impl Wakers {
    /// How far back to look for a waker that polls again. A full search would make many waiters quadratic.
    const RECENT: usize = 8;

    /// Adds a waker.
    pub fn register(&mut self, waker: &Waker) {
        if !self.0.iter().rev().take(Self::RECENT).any(|known| known.will_wake(waker)) {
            self.0.push(waker.clone());
        }
    }

    /// Takes all wakers out.
    #[must_use]
    pub fn take(&mut self) -> Self {
        std::mem::take(self)
    }

    /// Wakes them all.
    #[inline]
    pub fn wake(self) {
        for waker in self.0 {
            super::contain_panic(|| waker.wake());
        }
    }
}
