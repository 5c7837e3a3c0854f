//! The calls that only Linux has.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::buffer::spare_capacity;
use rustix::fs::{AtFlags, CWD, XattrFlags, fgetxattr, fremovexattr, fsetxattr, linkat};
use rustix::io::Errno;

/// The extended attributes that say who may use a file. Others may describe the old contents.
const ACCESS_LISTS: [&str; 3] = ["security.selinux", "system.nfs4_acl", "system.posix_acl_access"];
/// `XATTR_SIZE_MAX`.
const MAX_ATTRIBUTE_BYTES: usize = 64 << 10;

/// A file without a name, if the folder's file system has those and it can be given one later.
pub(super) fn create_unnamed(folder: &Path, mut options: OpenOptions) -> Option<File> {
    let file = options.custom_flags(libc::O_TMPFILE).open(folder).ok()?;
    in_proc(&file).exists().then_some(file)
}

/// Gives a name to a file of [`create_unnamed`].
pub(super) fn link(file: &File, name: &Path) -> io::Result<()> {
    Ok(linkat(CWD, in_proc(file), CWD, name, AtFlags::SYMLINK_FOLLOW)?)
}

pub(crate) fn in_proc(file: &File) -> PathBuf {
    format!("/proc/thread-self/fd/{}", file.as_raw_fd()).into()
}

pub(super) fn copy_access_lists(old: &File, new: &File) -> io::Result<()> {
    for name in ACCESS_LISTS {
        match attribute(old, name)? {
            same if same == attribute(new, name)? => {}
            Some(list) => fsetxattr(new, name, &list, XattrFlags::empty())?,
            // The new file has inherited it from the folder.
            None => fremovexattr(new, name)?,
        }
    }
    Ok(())
}

fn attribute(file: &File, name: &str) -> io::Result<Option<Vec<u8>>> {
    let mut value = Vec::with_capacity(MAX_ATTRIBUTE_BYTES);
    match fgetxattr(file, name, spare_capacity(&mut value)) {
        Ok(_) => Ok(Some(value)),
        Err(Errno::NODATA | Errno::NOTSUP) => Ok(None),
        Err(error) => Err(error.into()),
    }
}
