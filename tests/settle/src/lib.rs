//! Gives work that is wrongly free to run the time to show itself.
//!
//! A sleep would prove nothing on a busy machine, where that work may get no CPU meanwhile. So time
//! is counted in rounds, and a round lasts until every other thread has either had nothing to do or
//! been given some CPU.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, thread};

/// More than the hand-offs between threads in any one transfer.
const ROUNDS: u32 = 12;
/// Outlasts a late stream's delay. Where `/proc` is missing, these sleeps are all that is left.
const SHORTEST_ROUND: Duration = Duration::from_millis(5);
/// Well below any test's own time limit. Stopping early fails no test.
const LONGEST: Duration = Duration::from_secs(5);

/// Lets the other threads run, so that a check that something is still waiting can fail on a busy
/// machine too.
pub fn settle() {
    let deadline = Instant::now() + LONGEST;
    for _ in 0..ROUNDS {
        let mut starved = runnable_threads();
        thread::sleep(SHORTEST_ROUND);
        loop {
            starved.retain(|(thread, ticks)| ticks_if_runnable(thread) == Some(*ticks));
            if starved.is_empty() || Instant::now() > deadline {
                break;
            }
            thread::sleep(SHORTEST_ROUND);
        }
    }
}

/// The other threads that want a CPU, with their CPU time so far.
fn runnable_threads() -> Vec<(PathBuf, u64)> {
    let Ok(this) = fs::read_link("/proc/thread-self") else { return Vec::new() };
    let threads = fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    let others = threads.map(|entry| entry.path()).filter(|it| it.file_name() != this.file_name());
    others.filter_map(|thread| ticks_if_runnable(&thread).map(|ticks| (thread, ticks))).collect()
}

/// A thread's CPU time in clock ticks, unless it sleeps or has ended.
fn ticks_if_runnable(thread: &Path) -> Option<u64> {
    let stat = fs::read_to_string(thread.join("stat")).ok()?;
    // The name may hold spaces, so fields are counted from its end.
    let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
    let (state, user_and_system) = (fields[0], fields.get(11..13)?);
    let ticks = user_and_system.iter().filter_map(|ticks| ticks.parse::<u64>().ok()).sum();
    matches!(state, "R" | "D").then_some(ticks)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};

    use super::*;

    /// Work that needs 60 ms of CPU is as late as small work on a busy machine.
    #[test]
    fn it_outlasts_work_that_a_sleep_would_miss() {
        let is_done = AtomicBool::new(false);
        thread::scope(|threads| {
            threads.spawn(|| {
                while ticks_if_runnable("/proc/thread-self".as_ref()).unwrap() < 6 {}
                is_done.store(true, Ordering::Relaxed);
            });
            let start = Instant::now();
            settle();
            assert!(is_done.load(Ordering::Relaxed) || start.elapsed() > LONGEST);
        });
    }
}
