//! Notices a fork without a system call.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process that made an object. A forked child inherits our locks, but not the threads that hold them.
#[derive(Clone, Copy, Debug)]
pub struct Process(u32);

impl Process {
    /// The running process.
    pub fn current() -> Self {
        #[cfg(unix)]
        {
            extern "C" fn in_child() {
                FORKS.fetch_add(1, Ordering::Relaxed);
            }
            static INSTALL: std::sync::Once = std::sync::Once::new();
            // SAFETY: the handler only touches an atomic, which is allowed between fork and exec.
            INSTALL.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        }
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Runs `code` under the one lock that all of this process shares.
    pub fn exclusively<R>(self, code: impl FnOnce() -> R) -> R {
        // A forked child takes the next lock, since one of its parent's threads may have held this one.
        static LOCKS: [Mutex<()>; 16] = [const { Mutex::new(()) }; 16];
        // loom runs all of its threads on one.
        let _held = cfg!(not(loom)).then(|| LOCKS[self.0 as usize % LOCKS.len()].lock());
        code()
    }

    /// Whether the caller is a forked child of this process.
    #[inline]
    pub fn has_forked(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }
}
