//! Who may use a file.

use std::fs::File;
use std::io::{self, ErrorKind};

use super::system;

/// Gives `new` the owner, group, ACL and mode of `old`, and says whether this process was allowed to.
///
/// In this order, nobody can open `new` at any step who cannot open `old`.
pub(super) fn copy(old: &File, new: &File) -> io::Result<bool> {
    let copied = copy_owner(old, new)
        .and_then(|()| system::copy_access_lists(old, new))
        .and_then(|()| copy_mode(old, new));
    was_allowed(copied)
}

/// Like [`copy`], for a file that takes the place of `old` whoever may own it. If it cannot have the group either, its
/// own group gets only what `old` gave to others.
#[cfg(feature = "checkpoint")]
pub(super) fn copy_what_is_allowed(old: &File, new: &File) -> io::Result<()> {
    if copy(old, new)? {
        return Ok(());
    }
    #[cfg(unix)]
    {
        use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};

        let (group, mut mode) = old.metadata().map(|old| (old.gid(), old.mode() & 0o777))?;
        let shared =
            fchown(new, None, Some(group)).and_then(|()| system::copy_access_lists(old, new));
        if !was_allowed(shared)? {
            mode &= 0o707 | (mode & 0o7) << 3;
        }
        was_allowed(new.set_permissions(PermissionsExt::from_mode(mode)))?;
    }
    Ok(())
}

fn was_allowed(change: io::Result<()>) -> io::Result<bool> {
    change.map(|()| true).or_else(|error| match error.kind() {
        // An owner that has no number in this user namespace is invalid.
        ErrorKind::PermissionDenied | ErrorKind::InvalidInput | ErrorKind::Unsupported => Ok(false),
        _ => Err(error),
    })
}

/// Like the other steps, it changes only what differs: some file systems refuse any change.
#[cfg(unix)]
fn copy_owner(old: &File, new: &File) -> io::Result<()> {
    use std::os::unix::fs::{MetadataExt, fchown};

    let owner = |file: &File| file.metadata().map(|metadata| (metadata.uid(), metadata.gid()));
    match owner(old)? {
        same if same == owner(new)? => Ok(()),
        (user, group) => fchown(new, Some(user), Some(group)),
    }
}

#[cfg(not(unix))]
fn copy_owner(_old: &File, _new: &File) -> io::Result<()> {
    Ok(())
}

fn copy_mode(old: &File, new: &File) -> io::Result<()> {
    match old.metadata()?.permissions() {
        same if same == new.metadata()?.permissions() => Ok(()),
        permissions => new.set_permissions(permissions),
    }
}
