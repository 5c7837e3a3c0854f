//! The library's threads run wherever the process may, whichever thread starts them.

use std::fs;

use bufferry::testing::TestBackend;
use bufferry::{DeviceOptions, HostBackend, TransferOptions};

use crate::rig::*;

/// A thread's name and its list of CPUs.
fn name_and_cpus(status: &str) -> [String; 2] {
    ["Name:", "Cpus_allowed_list:"].map(|key| {
        status.lines().find_map(|line| line.strip_prefix(key)).unwrap().trim().to_owned()
    })
}

fn cpus_of(thread: &str) -> String {
    let [_, cpus] = name_and_cpus(&fs::read_to_string(format!("/proc/{thread}/status")).unwrap());
    cpus
}

#[test]
fn a_caller_that_is_bound_to_one_core_binds_no_other_thread() {
    let body = || {
        let cores = std::thread::available_parallelism().unwrap().get();
        // SAFETY: zeros are an empty set, and the call reads only that set.
        unsafe {
            let mut one = std::mem::zeroed();
            libc::CPU_SET(libc::sched_getcpu() as usize, &mut one);
            assert_eq!(libc::sched_setaffinity(0, size_of_val(&one), &one), 0);
        }
        let bound = cpus_of("thread-self");
        let host = TestBackend::new(std::sync::Arc::new(HostBackend::new(0)));
        let rigs =
            [Rig::new(), Rig::over(host, DeviceOptions::default(), TransferOptions::default())];
        rigs.iter().for_each(|rig| drop(rig.holding(&pattern(16 * MIB, 1))));
        settle();

        let tasks = fs::read_dir("/proc/self/task").unwrap();
        let statuses =
            tasks.filter_map(|task| fs::read_to_string(task.ok()?.path().join("status")).ok());
        let ours: Vec<_> = statuses
            .map(|status| name_and_cpus(&status))
            .filter(|[name, _]| name.starts_with("bufferry-"))
            .collect();
        assert!(ours.iter().all(|[_, cpus]| *cpus == cpus_of("self")), "{ours:?}");
        for helper in ["bufferry-lane", "bufferry-copy0"] {
            assert_eq!(ours.iter().any(|[name, _]| name == helper), cores > 1, "{ours:?}");
        }
        assert_eq!(cpus_of("thread-self"), bound);
    };
    // The harness may run a test on the main thread, whose affinity is the process's.
    stand_in::rerun(|_| {}, || std::thread::spawn(body).join().unwrap());
}
