//! Locks without poisoning, so that one thread's panic does not spread. Code that may panic under one, such as a
//! waker's `clone`, must find the state consistent.
//!
//! Under `--cfg loom` the locks, atomics and threads here are loom's, and a deadline that has not passed never does.

use std::sync::PoisonError;
use std::time::Instant;

#[cfg(loom)]
use loom as platform;
#[cfg(not(loom))]
use std as platform;

pub use platform::sync::{MutexGuard, atomic};
pub(super) use platform::thread_local;

/// Starts a thread that nobody joins.
pub(super) fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    #[cfg(feature = "testing")]
    if NO_THREADS.try_with(std::cell::Cell::get) == Ok(true) {
        return Err(std::io::ErrorKind::WouldBlock.into());
    }
    let builder = platform::thread::Builder::new().name(name.into());
    #[cfg(loom)]
    let builder = builder.stack_size(1 << 16);
    let started = builder.spawn(move || {
        #[cfg(not(loom))]
        super::follow_process_affinity();
        body();
    });
    started.map(drop)
}

#[cfg(feature = "testing")]
std::thread_local! {
    static NO_THREADS: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// Runs `code` as if the system had no thread to spare for the caller. Other threads are not affected.
#[cfg(feature = "testing")]
pub fn without_new_threads<R>(code: impl FnOnce() -> R) -> R {
    let outer = NO_THREADS.replace(true);
    let result = code();
    NO_THREADS.set(outer);
    result
}

/// [`std::sync::Mutex`] without poisoning.
#[derive(Debug, Default)]
pub struct Mutex<T>(platform::sync::Mutex<T>);

impl<T> Mutex<T> {
    /// An unlocked mutex.
    pub fn new(value: T) -> Self {
        Self(platform::sync::Mutex::new(value))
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
pub struct Condvar(platform::sync::Condvar);

impl Condvar {
    /// Sleeps until `done` holds or the deadline passes. The caller checks which.
    pub fn wait_until<'a, T>(
        &self,
        mut guard: MutexGuard<'a, T>,
        deadline: Option<Instant>,
        mut done: impl FnMut(&T) -> bool,
    ) -> MutexGuard<'a, T> {
        while !done(&guard) {
            guard = match deadline.map(|at| at.saturating_duration_since(Instant::now())) {
                None => self.0.wait(guard).unwrap_or_else(PoisonError::into_inner),
                Some(left) if left.is_zero() => break,
                Some(left) => {
                    self.0.wait_timeout(guard, left).unwrap_or_else(PoisonError::into_inner).0
                }
            };
        }
        guard
    }

    /// Wakes every sleeper.
    pub fn notify_all(&self) {
        self.0.notify_all();
    }
}
