//! A manager with nothing to do wakes no thread. Each test has a process to itself, so all new threads are its own.
#![cfg(target_os = "linux")]

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, thread};

use bufferry::{Device, OwnedLiteral, Priority, TransferManager};
use stand_in::{StandIn, rerun};

/// By then every thread that is going to leave has left, on any machine.
const PATIENCE: Duration = Duration::from_secs(60);
/// How long nothing may stir. It finds wake-ups that come from elsewhere than a thread's own timer.
const QUIET: Duration = Duration::from_secs(3);

#[derive(Debug, PartialEq)]
struct Activity {
    /// The thread's name and state, and how often it has left a CPU.
    status: Vec<String>,
    is_parked: bool,
}

/// Whether only another thread can wake this one. A thread that polls has a timer, however long its period.
fn is_parked(thread: &Path, status: &str) -> bool {
    // Some sandboxes hide the call. Only the quiet time then tells.
    let Ok(call) = fs::read_to_string(thread.join("syscall")) else {
        return status.contains("sleeping");
    };
    let words: Vec<_> = call.split(' ').collect();
    matches!(words[..], [number, _, _, _, "0x0", ..] if number.parse() == Ok(libc::SYS_futex))
}

fn activity() -> BTreeMap<PathBuf, Activity> {
    let threads = fs::read_dir("/proc/self/task").unwrap().map(|thread| thread.unwrap().path());
    let activities = threads.filter_map(|thread| {
        let status = fs::read_to_string(thread.join("status")).ok()?;
        let is_parked = is_parked(&thread, &status);
        let is_kept = |line: &&str| ["Name", "State", "ctxt"].iter().any(|key| line.contains(key));
        let status = status.lines().filter(is_kept).map(String::from).collect();
        Some((thread, Activity { status, is_parked }))
    });
    activities.collect()
}

fn work_and_then_rest() {
    let harness = activity();
    let new_threads = || {
        let mut threads = activity();
        threads.retain(|thread, _| !harness.contains_key(thread));
        threads
    };
    let options = bufferry::TransferOptions::default().threads(2);
    let manager = TransferManager::with_options(Device::open_default().unwrap(), options).unwrap();
    let shape = "(u8[4], u8[20000000])".parse().unwrap();
    let buffer = manager.to_device(OwnedLiteral::zeroed(&shape).unwrap()).unwrap();
    manager.from_device_async(&manager.copy(&buffer).to(&manager).unwrap()).wait().unwrap();

    // Nor does work that waits for the user, or for the device.
    let (promised, _producer) = manager.promise(&shape).unwrap();
    manager.from_device_async(&promised).on_ready(drop);
    let stream = manager.device().create_stream(Priority::Default).unwrap();
    let _hold = stream.hold().unwrap();
    let late = manager.copy(buffer.view([0]).unwrap()).on(&stream).to(&manager).unwrap();
    manager.from_device_async(&late).on_ready(drop);
    assert!(!new_threads().is_empty(), "the work started threads");

    let start = Instant::now();
    loop {
        let before = new_threads();
        let are_parked = before.values().all(|thread| thread.is_parked);
        thread::sleep(if are_parked { QUIET } else { Duration::from_millis(100) });
        if are_parked && new_threads() == before {
            return;
        }
        assert!(start.elapsed() < PATIENCE, "they never rest: {before:#?}");
    }
}

#[test]
fn on_the_host() {
    rerun(|command| _ = command.env("BUFFERRY_BACKEND", "host"), work_and_then_rest);
}

#[test]
fn on_cuda() {
    StandIn::new().rerun(work_and_then_rest);
}
