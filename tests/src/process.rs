//! What this process holds, as Linux tells it, and forks of it.

/// A reading of `/proc/self/status`. Elsewhere than on Linux it is all zeros.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// Resident memory.
    pub bytes: usize,
    /// The most that `bytes` has been.
    pub peak_bytes: usize,
    /// Threads.
    pub threads: usize,
}

impl Usage {
    /// Takes a reading.
    pub fn now() -> Self {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let field = |name| -> Option<usize> {
            let rest = status.lines().find_map(|line| line.strip_prefix(name))?;
            rest.split_whitespace().next()?.parse().ok()
        };
        Self {
            bytes: field("VmRSS:").unwrap_or(0) << 10,
            peak_bytes: field("VmHWM:").unwrap_or(0) << 10,
            threads: field("Threads:").unwrap_or(0),
        }
    }
}

/// Runs `body` in a fork of this process, and panics unless it gives `true`.
#[cfg(unix)]
pub fn in_fork(body: impl FnOnce() -> bool) {
    // SAFETY: the child only runs `body`, under an alarm, and then ends without unwinding.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(60);
            libc::_exit(i32::from(!body()));
        }
        let mut status = -1;
        assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
    }
}
