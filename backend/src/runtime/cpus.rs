//! The CPUs that this process may use.
//!
//! On Linux each thread has an affinity of its own, and a new one starts with its creator's. Ours must not all end up
//! on the one core that some caller is bound to. So they follow the process's: its main thread's, as `taskset -p` has it.

#[cfg(target_os = "linux")]
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// How many threads can run at once, by the process's affinity and its cgroup's quota.
pub fn usable_cores() -> usize {
    // The standard library knows the quota, but goes by the calling thread's affinity.
    #[cfg(target_os = "linux")]
    let callers = take_process_affinity();
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    #[cfg(target_os = "linux")]
    callers.inspect(|callers| _ = sched_setaffinity(None, callers));
    cores
}

/// Lets the calling thread, which is one of ours, run wherever the process may.
pub fn follow_process_affinity() {
    #[cfg(target_os = "linux")]
    take_process_affinity();
}

/// Returns the thread's former affinity, if that was another.
#[cfg(target_os = "linux")]
fn take_process_affinity() -> Option<CpuSet> {
    let process = sched_getaffinity(Some(rustix::process::getpid())).ok()?;
    let former = sched_getaffinity(None).ok().filter(|former| *former != process)?;
    sched_setaffinity(None, &process).ok().map(|()| former)
}
