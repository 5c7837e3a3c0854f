//! A manager with nothing to do wakes no thread. Each test has a process to itself, so all threads are its own.
#![cfg(target_os = "linux")]

use std::collections::BTreeMap;
use std::time::Duration;
use std::{fs, thread};

use bufferry::{Device, OwnedLiteral, TransferManager};
use stand_in::{StandIn, rerun};

/// The state of each of the library's threads, and how often it has left a CPU.
fn activity() -> BTreeMap<String, Vec<String>> {
    let tasks = fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path());
    let statuses = tasks.filter_map(|task| {
        let status = fs::read_to_string(task.join("status")).ok()?;
        let lines =
            status.lines().filter(|line| line.starts_with("State") || line.contains("ctxt"));
        let ours = status.starts_with("Name:\tbufferry");
        ours.then(|| (task.display().to_string(), lines.map(String::from).collect()))
    });
    statuses.collect()
}

fn work_and_then_rest() {
    let options = bufferry::TransferOptions::default().threads(2);
    let manager = TransferManager::with_options(Device::open_default().unwrap(), options).unwrap();
    let shape = "(u8[4], u8[20000000])".parse().unwrap();
    let buffer = manager.to_device(OwnedLiteral::zeroed(&shape).unwrap()).unwrap();
    manager.from_device_async(&manager.copy(&buffer).to(&manager).unwrap()).wait().unwrap();
    let (promised, _producer) = manager.promise(&shape).unwrap();
    manager.from_device_async(&promised).on_ready(drop);
    assert!(!activity().is_empty(), "the work started threads");

    // Threads finish up, and most then leave. One that polls or spins never gives a quiet second.
    let is_quiet = |_| {
        let before = activity();
        thread::sleep(Duration::from_secs(1));
        activity() == before && before.values().all(|lines| lines[0].contains("sleeping"))
    };
    assert!((0..20).any(is_quiet), "{:#?}", activity());
}

#[test]
fn on_the_host() {
    rerun(|command| _ = command.env("BUFFERRY_BACKEND", "host"), work_and_then_rest);
}

#[test]
fn on_cuda() {
    StandIn::new().rerun(work_and_then_rest);
}
