//! Gives a path new contents, so that it never loses the old ones before the new ones are on disk.

mod access;
mod draft;
#[cfg_attr(not(target_os = "linux"), path = "portable.rs")]
#[cfg_attr(target_os = "linux", path = "linux.rs")]
mod system;

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Seek};
use std::path::{Path, PathBuf};

use super::StoredLiteralError as Error;
use draft::Draft;

/// Linux's limit.
const MAX_LINKS: usize = 40;

pub(super) fn replace(
    path: &Path,
    write: impl FnOnce(&File) -> Result<(), Error>,
) -> Result<(), Error> {
    // A rename asks only the folder's leave, so ask the file's.
    let old = match File::options().write(true).open(path) {
        Ok(old) => Some(old),
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        Err(error) => return Err(error.into()),
    };
    let target = follow_links(path)?;
    if let Some(mut old) = old.as_ref() {
        let is_file = old.metadata()?.is_file();
        // A pipe, a device, or a file that only a link in /proc leads to.
        if !is_file || !target.try_exists()? {
            write(old)?;
            if is_file {
                old.set_len(old.stream_position()?)?;
            }
            return Ok(sync(old)?);
        }
    }

    let folder = target.parent().unwrap_or(&target);
    let mut draft = Draft::new(folder, old.is_some())
        .map_err(in_step(format_args!("cannot create a file in the folder {folder:?}")))?;
    write(draft.file())?;
    let is_alike = old.as_ref().map_or(Ok(true), |old| access::copy(old, draft.file()))?;
    sync(draft.file())?;
    match old {
        Some(old) if !is_alike => overwrite(&old, draft, folder)?,
        _ => match (draft.rename(&target), old) {
            // The file is a mount point.
            (Err(error), Some(old)) if error.kind() == ErrorKind::ResourceBusy => {
                overwrite(&old, draft, folder)?;
            }
            (renamed, _) => {
                renamed.map_err(in_step("cannot put the new file in its place"))?;
                sync_folder(folder, draft.file()).map_err(in_step(
                    "the new file is in place, but may not survive a crash, since syncing its folder failed",
                ))?;
            }
        },
    }
    Ok(())
}

/// Where `path` leads. Unlike `fs::canonicalize`, it follows a link to a file that does not exist.
fn follow_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = std::path::absolute(path)?;
    for _ in 0..=MAX_LINKS {
        if !path.is_symlink() {
            return Ok(path);
        }
        path = path.with_file_name(fs::read_link(&path)?);
    }
    Err(io::Error::other("too many levels of symbolic links"))
}

/// Copies the draft over a file that it cannot take the place of. Until that is done, the draft has a name.
fn overwrite(mut old: &File, mut draft: Draft<'_>, folder: &Path) -> io::Result<()> {
    let name = draft.name()?.to_owned();
    sync_folder(folder, draft.file())?;
    let mut new = draft.file();
    let copied = new.rewind().and_then(|()| io::copy(&mut new, &mut old));
    copied.and_then(|length| old.set_len(length)).and_then(|()| sync(old)).map_err(|error| {
        draft.keep();
        in_step(format_args!("writing over the file failed; its new contents are in {name:?}"))(
            error,
        )
    })
}

/// Pipes and some file systems have nothing to sync, and say so.
fn sync(file: &File) -> io::Result<()> {
    file.sync_all().or_else(|error| match error.kind() {
        ErrorKind::InvalidInput | ErrorKind::Unsupported => Ok(()),
        _ => Err(error),
    })
}

/// Makes the name of `file` durable. If the folder may not be read, syncing the file is all that can be done.
fn sync_folder(folder: &Path, file: &File) -> io::Result<()> {
    match File::open(folder) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => sync(file),
        opened => sync(&opened?),
    }
}

/// Says which step failed, since the system's words alone would seem to be about the path.
fn in_step(step: impl Display) -> impl FnOnce(io::Error) -> io::Error {
    move |cause| io::Error::new(cause.kind(), format!("{step}: {cause}"))
}
