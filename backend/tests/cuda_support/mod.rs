//! A process loads one driver, once, so tests that need a particular one run in a child.

use std::env;
use std::io::Read;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

const CHILD: &str = "BUFFERRY_CUDA_TEST_CHILD";
const FINISHED: &str = "the child's test body finished";
const PATIENCE: Duration = Duration::from_secs(60);

pub fn is_child() -> bool {
    env::var_os(CHILD).is_some()
}

/// Runs the calling test again in a child, set up by `prepare`, where `body` runs. The child must
/// exit with status 0 and print no panic. Returns its output, or `None` in the child itself.
pub fn in_child(prepare: impl FnOnce(&mut Command), body: impl FnOnce()) -> Option<String> {
    if is_child() {
        body();
        println!("{FINISHED}");
        return None;
    }
    let test = thread::current().name().expect("the harness names each test's thread").to_owned();
    let (mut pipe, writer) = std::io::pipe().unwrap();
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([&test, "--exact", "--nocapture"]).env(CHILD, "1");
    command.stdin(Stdio::null()).stdout(writer.try_clone().unwrap()).stderr(writer);
    prepare(&mut command);
    let mut child = command.spawn().unwrap();
    drop(command);
    let reader = thread::spawn(move || {
        let mut output = String::new();
        pipe.read_to_string(&mut output).map(|_| output)
    });

    let start = Instant::now();
    let status = loop {
        match child.try_wait().unwrap() {
            Some(status) => break status,
            None if start.elapsed() > PATIENCE => child.kill().unwrap(),
            None => thread::sleep(Duration::from_millis(2)),
        }
    };
    let output = reader.join().unwrap().unwrap();
    assert!(status.success() && output.contains(FINISHED), "the child: {status}\n{output}");
    assert!(!output.contains("panicked"), "{output}");
    Some(output)
}

/// Runs `body` in a fork of this process, which then exits through its exit handlers.
pub fn in_fork(body: impl FnOnce() -> bool) {
    // SAFETY: callers are single tests in a process of their own, where no other thread holds a lock.
    let pid = unsafe { libc::fork() };
    assert!(pid >= 0);
    if pid == 0 {
        // SAFETY: the alarm only ends this process, should it hang.
        unsafe { libc::alarm(30) };
        std::process::exit(i32::from(!body()));
    }
    let mut status = -1;
    // SAFETY: it writes one integer.
    assert_eq!(unsafe { libc::waitpid(pid, &mut status, 0) }, pid);
    assert_eq!(status, 0, "the wait status of the forked child");
}
