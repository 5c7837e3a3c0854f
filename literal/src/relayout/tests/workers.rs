//! The promises of [`Workers`].

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Barrier, mpsc};
use std::thread;

use crate::relayout::Workers;

fn covers_each_index_once(workers: &Workers, count: usize) -> bool {
    let calls: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
    workers.for_each(count, &|index| _ = calls[index].fetch_add(1, Ordering::Relaxed));
    calls.into_iter().all(|calls| calls.into_inner() == 1)
}

#[test]
fn callers_share_a_pool() {
    for workers in [0, 1, 2, 7].map(Workers::new) {
        thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| assert!((0..100).all(|n| covers_each_index_once(&workers, n))));
            }
        });
    }
}

#[test]
fn a_caller_does_not_wait_for_busy_helpers() {
    let (workers, all_busy, release) = (Workers::new(2), Barrier::new(3), Barrier::new(3));
    thread::scope(|scope| {
        scope.spawn(|| workers.for_each(2, &|_| _ = [&all_busy, &release].map(Barrier::wait)));
        all_busy.wait();
        let finished = covers_each_index_once(&workers, 50);
        release.wait();
        assert!(finished);
    });
}

#[test]
fn a_caller_on_a_rayon_thread_runs_none_of_its_other_jobs() {
    let users_pool = rayon_core::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    let (workers, both) = (Workers::new(2), Barrier::new(2));
    let (sender, other_job) = mpsc::channel();
    users_pool.install(move || {
        rayon_core::spawn(move || _ = sender.send(()));
        let caller = thread::current().id();
        workers.for_each(2, &|_| {
            both.wait();
            if thread::current().id() != caller {
                thread::sleep(std::time::Duration::from_millis(20));
            }
        });
        assert!(other_job.try_recv().is_err());
    });
}

#[test]
fn a_panic_resumes_once_no_call_is_running() {
    let (workers, both, finished) = (Workers::new(2), Barrier::new(2), AtomicBool::new(false));
    let task = |index| {
        both.wait();
        if index == 0 {
            std::panic::resume_unwind(Box::new("planted"));
        }
        thread::sleep(std::time::Duration::from_millis(20));
        finished.store(true, Ordering::Relaxed);
    };
    let panic = catch_unwind(AssertUnwindSafe(|| workers.for_each(2, &task))).unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&"planted"));
    assert!(finished.into_inner());
    assert!(covers_each_index_once(&workers, 10));
}

/// Tests that look at the whole process, and so each get one of their own.
#[cfg(target_os = "linux")]
mod alone {
    use std::time::Duration;
    use std::{env, fs, process};

    use super::*;

    /// Runs `test` in a new process, which has `variables` set.
    fn in_own_process(variables: &[(&str, &str)], test: fn()) {
        const MARK: &str = "BUFFERRY_TEST_IS_ALONE";
        if env::var_os(MARK).is_some() {
            return test();
        }
        let mut child = process::Command::new(env::current_exe().unwrap());
        child.args(["--exact", thread::current().name().unwrap()]);
        let output = child.env(MARK, "1").envs(variables.iter().copied()).output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && text.contains(" 1 passed"), "{text}");
    }

    /// The kernel's status of each helper thread, which counts its context switches.
    fn helpers() -> Vec<String> {
        let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
        let statuses = tasks.filter_map(|task| fs::read_to_string(task.path().join("status")).ok());
        let activity = |status: String| {
            status.lines().filter(|line| line.contains("State") || line.contains("ctxt")).collect()
        };
        statuses.filter(|status| status.contains("bufferry-copy")).map(activity).collect()
    }

    fn eventually(mut holds: impl FnMut() -> bool) -> bool {
        (0..300).any(|_| {
            thread::sleep(Duration::from_millis(100));
            holds()
        })
    }

    #[test]
    fn threads_start_on_demand_then_sleep_then_end() {
        in_own_process(&[], || {
            let workers = Workers::new(3);
            assert!(covers_each_index_once(&workers, 1));
            thread::sleep(Duration::from_millis(50));
            assert!(helpers().is_empty());

            assert!(covers_each_index_once(&workers, 100));
            let mut before = Vec::new();
            assert!(eventually(|| {
                let now = helpers();
                let asleep = now.len() == 2 && now.iter().all(|status| status.contains("sleeping"));
                std::mem::replace(&mut before, now) == before && asleep
            }));

            drop(workers);
            assert!(eventually(|| helpers().is_empty()));
        });
    }

    #[test]
    fn work_is_done_when_no_thread_can_start() {
        in_own_process(&[("RUST_MIN_STACK", "1000000000000000000")], || {
            assert!(thread::Builder::new().spawn(|| ()).is_err());
            assert!(covers_each_index_once(&Workers::new(4), 100));
        });
    }

    #[test]
    fn a_forked_child_can_use_and_drop_the_pool() {
        in_own_process(&[], || {
            for _ in 0..200 {
                let workers = Workers::new(4);
                // The helpers are still starting, or taking their locks on the way to sleep.
                assert!(covers_each_index_once(&workers, 8));
                // SAFETY: the child makes only calls that are safe after a fork, and never returns.
                let child = unsafe { libc::fork() };
                if child == 0 {
                    // SAFETY: this only arranges for a child that hangs to be ended.
                    unsafe { libc::alarm(30) };
                    let sum = AtomicUsize::new(0);
                    workers.for_each(8, &|index| _ = sum.fetch_add(index, Ordering::Relaxed));
                    drop(workers);
                    // SAFETY: this ends the child without running the parent's exit handlers.
                    unsafe { libc::_exit(i32::from(sum.into_inner() != 28)) };
                }
                let mut status = -1;
                // SAFETY: `status` is valid for the write.
                assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
                assert_eq!(status, 0);
            }
        });
    }
}
