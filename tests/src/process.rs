//! What this process holds, as Linux tells it.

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
