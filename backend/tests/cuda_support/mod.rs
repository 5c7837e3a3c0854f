//! What the CUDA tests share.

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
