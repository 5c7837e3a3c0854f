//! What `save` does to the file that is there, and what it says when the system refuses.
//!
//! Three of libc's functions are defined here, so that a test can watch its own thread's calls and make them fail.

use std::cell::RefCell;
use std::ffi::{OsString, c_char, c_int};
use std::fs::{self, File, Permissions};
use std::io::{ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use bufferry_literal::{Literal, OwnedLiteral, StoredLiteralError as Error};
use rustix::fs::{XattrFlags, getxattr, setxattr};
use tempfile::TempDir;

const NOBODY: u32 = 65534;
const ACL: &str = "system.posix_acl_access";
/// Longer than what replaces it.
const OLD: &[u8] = &[7; 1000];

#[derive(Clone, Copy)]
enum Call<'a> {
    Sync(&'a fs::Metadata),
    ChangeMode(&'a fs::Metadata),
    Rename,
}

/// Gives the error number with which a call is to fail.
type Hook = Box<dyn FnMut(Call<'_>) -> Option<c_int>>;

thread_local!(static HOOK: RefCell<Option<Hook>> = const { RefCell::new(None) });

fn on_calls(hook: impl FnMut(Call<'_>) -> Option<c_int> + 'static) {
    HOOK.set(Some(Box::new(hook)));
}

fn intercept(call: Call<'_>, real: impl FnOnce() -> libc::c_long) -> c_int {
    let Some(error) = HOOK.with_borrow_mut(|hook| hook.as_mut()?(call)) else {
        return real() as c_int;
    };
    // SAFETY: each thread has its own `errno`.
    unsafe { *libc::__errno_location() = error };
    -1
}

fn about(file: c_int) -> fs::Metadata {
    fs::metadata(format!("/proc/self/fd/{file}")).unwrap()
}

#[unsafe(no_mangle)]
extern "C" fn fsync(file: c_int) -> c_int {
    // SAFETY: it takes no pointer.
    intercept(Call::Sync(&about(file)), || unsafe { libc::syscall(libc::SYS_fsync, file) })
}

#[unsafe(no_mangle)]
extern "C" fn fchmod(file: c_int, mode: libc::mode_t) -> c_int {
    // SAFETY: it takes no pointer.
    intercept(Call::ChangeMode(&about(file)), || unsafe {
        libc::syscall(libc::SYS_fchmod, file, mode)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rename(from: *const c_char, to: *const c_char) -> c_int {
    // SAFETY: the caller gives two paths.
    let real = || unsafe { libc::renameat(libc::AT_FDCWD, from, libc::AT_FDCWD, to) };
    intercept(Call::Rename, || real().into())
}

fn is_root() -> bool {
    // SAFETY: it takes nothing.
    unsafe { libc::geteuid() == 0 }
}

/// Runs `work` on a thread that permissions bind.
fn as_a_user<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let unprivileged = || {
        // SAFETY: these affect only this thread, and do nothing unless it is root's.
        unsafe { (libc::setfsgid(NOBODY), libc::setfsuid(NOBODY)) };
        work()
    };
    std::thread::scope(|scope| scope.spawn(unprivileged).join().unwrap())
}

fn value() -> Literal<'static> {
    Literal::scalar(&2u8)
}

fn set_mode(path: impl AsRef<Path>, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

/// A folder that anybody may write, with one file in it.
fn old_file(mode: u32) -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("value");
    fs::write(&path, OLD).unwrap();
    set_mode(&folder, 0o777);
    set_mode(&path, mode);
    (folder, path)
}

fn names(folder: impl AsRef<Path>) -> Vec<OsString> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name()).collect()
}

fn access(path: &Path) -> (u32, u32, u32, Option<Vec<u8>>) {
    let (metadata, mut acl) = (fs::metadata(path).unwrap(), [0; 256]);
    let acl = getxattr(path, ACL, &mut acl[..]).ok().map(|length| acl[..length].to_vec());
    (metadata.uid(), metadata.gid(), metadata.mode(), acl)
}

#[track_caller]
fn assert_saved_alone(path: &Path) {
    assert_eq!(OwnedLiteral::load(path).unwrap(), value());
    assert_eq!(names(path.parent().unwrap()), [path.file_name().unwrap()]);
}

#[track_caller]
fn denial(result: Result<(), Error>) -> String {
    let error = result.unwrap_err();
    assert!(
        matches!(&error, Error::Io { cause, .. } if cause.kind() == ErrorKind::PermissionDenied)
    );
    error.to_string()
}

#[test]
fn a_read_only_file_is_refused() {
    let (folder, path) = old_file(0o444);
    denial(as_a_user(|| value().save(&path)));
    assert_eq!((&fs::read(&path).unwrap()[..], names(&folder).len()), (OLD, 1));
}

#[test]
fn a_folder_that_takes_no_new_file_is_named_as_the_cause() {
    let (folder, path) = old_file(0o666);
    set_mode(&folder, 0o555);
    let message = denial(as_a_user(|| value().save(&path)));
    set_mode(&folder, 0o755);
    assert!(message.contains(&format!("in the folder {:?}", folder.path())), "{message}");
    assert_eq!(fs::read(&path).unwrap(), OLD);
}

#[test]
fn a_folder_need_not_be_readable() {
    let (folder, path) = old_file(0o666);
    fs::remove_file(&path).unwrap();
    set_mode(&folder, 0o333);
    as_a_user(|| value().save(&path)).unwrap();
    set_mode(&folder, 0o755);
    assert_saved_alone(&path);
}

#[test]
fn a_file_keeps_its_owner_group_and_mode_whoever_saves_it() {
    let (_folder, path) = old_file(0o666);
    if is_root() {
        chown(&path, Some(1234), Some(5678)).unwrap();
    }
    let before = access(&path);
    as_a_user(|| value().save(&path)).unwrap();
    assert_eq!(access(&path), before);
    assert_saved_alone(&path);

    let inode = fs::metadata(&path).unwrap().ino();
    value().save(&path).unwrap();
    assert_eq!(access(&path), before);
    assert_ne!(fs::metadata(&path).unwrap().ino(), inode, "it was not replaced in one step");
}

#[test]
fn a_file_keeps_its_acl_and_gains_none_from_its_folder() {
    // The owner may write, and one other user may read. The tags are those of acl(5).
    let entries: [(u16, u16, u32); 5] =
        [(1, 6, 0), (2, 4, 1234), (4, 0, 0), (16, 4, 0), (32, 0, 0)];
    let mut acl = 2u32.to_le_bytes().to_vec();
    for (tag, rights, user) in entries {
        acl.extend([&tag.to_le_bytes()[..], &rights.to_le_bytes(), &user.to_le_bytes()].concat());
    }
    for is_on_file in [true, false] {
        let (folder, path) = old_file(0o640);
        let (holder, name) =
            if is_on_file { (&*path, ACL) } else { (folder.path(), "system.posix_acl_default") };
        match setxattr(holder, name, &acl, XattrFlags::empty()) {
            Err(error) => return eprintln!("skipped: this file system takes no ACL: {error}"),
            Ok(()) => assert_eq!(access(&path).3.is_some(), is_on_file),
        }
        let before = access(&path);
        value().save(&path).unwrap();
        assert_eq!(access(&path), before);
    }
}

#[test]
fn the_new_file_is_private_until_it_gets_the_old_ones_mode() {
    let ((_folder, path), modes) = (old_file(0o640), Rc::new(RefCell::new(Vec::new())));
    let seen = Rc::clone(&modes);
    on_calls(move |call| {
        if let Call::ChangeMode(file) = call {
            seen.borrow_mut().push(file.mode() & 0o777);
        }
        None
    });
    value().save(&path).unwrap();
    assert_eq!(*modes.borrow(), [0o600]);
}

#[test]
fn a_save_that_is_killed_before_its_data_is_on_disk_leaves_nothing() {
    let ((folder, path), listed) = (old_file(0o644), Rc::new(RefCell::new(Vec::new())));
    let (seen, folder) = (Rc::clone(&listed), folder.path().to_owned());
    on_calls(move |call| {
        if matches!(call, Call::Sync(file) if file.is_file()) {
            *seen.borrow_mut() = names(&folder);
        }
        None
    });
    value().save(&path).unwrap();
    assert_eq!(*listed.borrow(), ["value"]);
}

#[test]
fn a_chain_of_links_is_followed_to_a_file_that_does_not_exist_yet() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name| folder.path().join(name);
    ["links", "disk"].into_iter().for_each(|name| fs::create_dir(at(name)).unwrap());
    let links = [
        ("latest", "links/next"),
        ("links/next", "../disk/value"),
        ("astray", "unmounted/value"),
        ("loop", "loop"),
    ];
    links.into_iter().for_each(|(link, target)| symlink(target, at(link)).unwrap());

    value().save(at("latest")).unwrap();
    assert_saved_alone(&at("disk/value"));
    let message = value().save(at("astray")).unwrap_err().to_string();
    assert!(message.contains(&format!("folder {:?}", at("unmounted"))), "{message}");
    assert!(value().save(at("loop")).is_err());
    assert!(links.into_iter().all(|(link, _)| at(link).is_symlink()));
}

#[test]
fn a_failed_sync_is_reported() {
    let (_folder, path) = old_file(0o644);
    let failing = |is_folder: bool, error| {
        on_calls(move |call| {
            matches!(call, Call::Sync(file) if file.is_dir() == is_folder).then_some(error)
        });
        value().save(&path).map_err(|error| error.to_string())
    };
    assert!(failing(false, libc::EIO).unwrap_err().contains("Input/output error"));
    assert_eq!(fs::read(&path).unwrap(), OLD);
    assert!(failing(true, libc::EIO).unwrap_err().contains("syncing its folder failed"));
    assert_saved_alone(&path);
    assert_eq!(failing(true, libc::EINVAL), Ok(()), "this file system cannot sync folders");
}

#[test]
fn a_mount_point_is_written_over() {
    let (_folder, path) = old_file(0o644);
    let inode = fs::metadata(&path).unwrap().ino();
    on_calls(|call| matches!(call, Call::Rename).then_some(libc::EBUSY));
    value().save(&path).unwrap();
    assert_saved_alone(&path);
    assert_eq!(fs::metadata(&path).unwrap().ino(), inode);
}

#[test]
fn the_new_contents_outlive_a_failure_to_write_over_a_file() {
    let (folder, path) = old_file(0o644);
    let inode = fs::metadata(&path).unwrap().ino();
    on_calls(move |call| match call {
        Call::Rename => Some(libc::EBUSY),
        Call::Sync(file) if file.ino() == inode => Some(libc::ENOSPC),
        _ => None,
    });
    let message = value().save(&path).unwrap_err().to_string();
    let spare = folder.path().join(names(&folder).iter().find(|name| *name != "value").unwrap());
    assert!(message.contains(&format!("are in {spare:?}: No space")), "{message}");
    assert_eq!(OwnedLiteral::load(spare).unwrap(), value());
}

#[test]
fn a_pipe_and_a_file_without_a_name_are_written_in_place() {
    let in_proc = |file: &dyn AsRawFd| format!("/proc/self/fd/{}", file.as_raw_fd());
    let (reader, writer) = std::io::pipe().unwrap();
    value().save(in_proc(&writer)).unwrap();
    assert_eq!(OwnedLiteral::read_from(reader).unwrap(), value());

    let mut unnamed: File = tempfile::tempfile().unwrap();
    unnamed.write_all(OLD).unwrap();
    value().save(in_proc(&unnamed)).unwrap();
    assert_eq!(OwnedLiteral::load(in_proc(&unnamed)).unwrap(), value());
}
