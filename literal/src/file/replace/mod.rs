//! Gives a path new contents, so that it never loses the old ones before the new ones are on disk.

mod access;
mod draft;
#[cfg_attr(not(target_os = "linux"), path = "portable.rs")]
#[cfg_attr(target_os = "linux", path = "linux.rs")]
pub(crate) mod system;

use std::fmt::Display;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Seek};
use std::path::{Path, PathBuf};

pub(crate) use draft::Draft;

/// Linux's limit.
const MAX_LINKS: usize = 40;

/// A path's new contents while they are written. Dropping it leaves the old ones.
pub(crate) enum Replacement {
    /// A pipe, a device, or a file that only a link in /proc leads to.
    InPlace(File),
    Beside {
        draft: Draft,
        target: PathBuf,
        old: Option<File>,
    },
}

impl Replacement {
    pub fn begin(path: &Path) -> io::Result<Self> {
        let (old, target) = (open_to_replace(path)?, follow_links(path)?);
        match old {
            Some(old) if !old.metadata()?.is_file() || !target.try_exists()? => {
                Ok(Self::InPlace(old))
            }
            old => {
                let draft = Draft::new(target.parent().unwrap_or(&target), old.is_some())?;
                Ok(Self::Beside { draft, target, old })
            }
        }
    }

    pub fn file(&self) -> &File {
        match self {
            Self::InPlace(file) => file,
            Self::Beside { draft, .. } => draft.file(),
        }
    }

    /// Makes the new contents durable, and the path's. They end at the file's cursor.
    ///
    /// Where a rename would change the file's owner, or cannot be done, it copies them over the old ones.
    pub fn commit(self) -> io::Result<()> {
        let (mut draft, target, old) = match self {
            Self::Beside { draft, target, old } => (draft, target, old),
            Self::InPlace(mut file) => {
                if file.metadata()?.is_file() {
                    let end = file.stream_position()?;
                    file.set_len(end)?;
                }
                return sync(&file);
            }
        };
        let is_alike = old.as_ref().map_or(Ok(true), |old| access::copy(old, draft.file()))?;
        sync(draft.file())?;
        match old {
            Some(old) if !is_alike => overwrite(&old, draft),
            _ => match (draft.rename(&target), old) {
                // The file is a mount point.
                (Err(error), Some(old)) if error.kind() == ErrorKind::ResourceBusy => {
                    overwrite(&old, draft)
                }
                (renamed, _) => {
                    renamed?;
                    draft.sync_new_name()
                }
            },
        }
    }

    /// Like [`commit`](Self::commit), but the path never has a mix of both contents. So a mount point is refused, and
    /// a file may get a new owner.
    #[cfg(feature = "checkpoint")]
    pub fn commit_in_one_step(self) -> io::Result<()> {
        let Self::Beside { mut draft, target, old } = self else { return self.commit() };
        draft.finish(old.as_ref())?;
        draft.rename(&target)?;
        draft.sync_new_name()
    }
}

/// The file at `path`, if there is one. A rename asks only the folder's leave, so this asks the file's.
pub(crate) fn open_to_replace(path: &Path) -> io::Result<Option<File>> {
    match File::options().write(true).open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        opened => opened.map(Some),
    }
}

/// 16 hexadecimal digits that no other file has in its name. A forked child has its parent's seeds, but not its id.
pub(crate) fn random_tag() -> String {
    format!("{:016x}", RandomState::new().hash_one(std::process::id()))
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
fn overwrite(mut old: &File, mut draft: Draft) -> io::Result<()> {
    let name = draft.name()?.to_owned();
    draft.sync_folder()?;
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
pub(crate) fn sync(file: &File) -> io::Result<()> {
    file.sync_all().or_else(|error| match error.kind() {
        ErrorKind::InvalidInput | ErrorKind::Unsupported => Ok(()),
        _ => Err(error),
    })
}

/// Makes the name of `file` durable. If the folder may not be read, syncing the file is all that can be done.
pub(crate) fn sync_folder(folder: &Path, file: &File) -> io::Result<()> {
    match File::open(folder) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => sync(file),
        opened => sync(&opened?),
    }
}

/// Says which step failed, since the system's words alone would seem to be about the path.
fn in_step(step: impl Display) -> impl FnOnce(io::Error) -> io::Error {
    move |cause| io::Error::new(cause.kind(), format!("{step}: {cause}"))
}
