//! Stands between the library and the kernel, for the files in one folder.
//!
//! The linker prefers these definitions to the C library's, so `std` calls them.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use libc::{AT_FDCWD, syscall};
use tempfile::TempDir;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    OpenDirect,
    Read { offset: u64, len: usize, is_direct: bool },
    Write,
    Sync,
    Rename,
    Remove,
}

/// It gives the error that the call is to fail with.
type Hook = Arc<dyn Fn(Call) -> Option<c_int> + Send + Sync>;

static HOOKS: Mutex<Vec<(PathBuf, Hook)>> = Mutex::new(Vec::new());

/// Until it is dropped, a hook sees each call on a folder and on what is in it.
pub struct Watch(PathBuf);

impl Watch {
    pub fn new(
        folder: &Path,
        hook: impl Fn(Call) -> Option<c_int> + Send + Sync + 'static,
    ) -> Self {
        let folder = folder.canonicalize().unwrap();
        HOOKS.lock().unwrap().push((folder.clone(), Arc::new(hook)));
        Self(folder)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        HOOKS.lock().unwrap().retain(|(folder, _)| *folder != self.0);
    }
}

/// A new folder beside the test program, since /tmp may be in memory.
pub fn folder() -> TempDir {
    TempDir::new_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap()
}

fn intercept(path: Option<PathBuf>, call: Call, real: impl FnOnce() -> libc::c_long) -> isize {
    let is_ours =
        |(folder, _): &&(PathBuf, Hook)| path.as_ref().is_some_and(|it| it.starts_with(folder));
    let hook = HOOKS.lock().unwrap().iter().find(is_ours).map(|(_, hook)| Arc::clone(hook));
    let Some(error) = hook.and_then(|hook| hook(call)) else { return real() as isize };
    // SAFETY: it is this thread's own.
    unsafe { *libc::__errno_location() = error };
    -1
}

fn path_of(fd: c_int) -> Option<PathBuf> {
    std::fs::read_link(format!("/proc/self/fd/{fd}")).ok()
}

/// # Safety
/// `path` is a C string.
unsafe fn resolved(path: *const c_char) -> Option<PathBuf> {
    // SAFETY: the caller's promise.
    Path::new(unsafe { CStr::from_ptr(path) }.to_str().ok()?).canonicalize().ok()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn open64(path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
    // SAFETY: as in each of these, the arguments are the caller's own for the same call.
    let (real, direct) = unsafe {
        let direct = (flags & libc::O_DIRECT != 0).then(|| resolved(path));
        (|| syscall(libc::SYS_openat, AT_FDCWD, path, flags, mode), direct)
    };
    direct.map_or_else(|| real() as isize, |path| intercept(path, Call::OpenDirect, real)) as c_int
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pread64(fd: c_int, to: *mut c_void, len: usize, offset: u64) -> isize {
    // SAFETY: as above.
    unsafe {
        let is_direct = libc::fcntl(fd, libc::F_GETFL) & libc::O_DIRECT != 0;
        intercept(path_of(fd), Call::Read { offset, len, is_direct }, || {
            syscall(libc::SYS_pread64, fd, to, len, offset)
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pwrite64(fd: c_int, from: *const c_void, len: usize, offset: u64) -> isize {
    // SAFETY: as above.
    intercept(path_of(fd), Call::Write, || unsafe {
        syscall(libc::SYS_pwrite64, fd, from, len, offset)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn write(fd: c_int, from: *const c_void, len: usize) -> isize {
    // SAFETY: as above.
    intercept(path_of(fd), Call::Write, || unsafe { syscall(libc::SYS_write, fd, from, len) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fsync(fd: c_int) -> c_int {
    // SAFETY: as above.
    intercept(path_of(fd), Call::Sync, || unsafe { syscall(libc::SYS_fsync, fd) }) as c_int
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rename(from: *const c_char, to: *const c_char) -> c_int {
    // SAFETY: as above.
    unsafe {
        intercept(resolved(from), Call::Rename, || {
            syscall(libc::SYS_renameat2, AT_FDCWD, from, AT_FDCWD, to, 0)
        }) as c_int
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn unlink(path: *const c_char) -> c_int {
    // SAFETY: as above.
    unsafe {
        intercept(resolved(path), Call::Remove, || syscall(libc::SYS_unlinkat, AT_FDCWD, path, 0))
            as c_int
    }
}
