//! Replaces the checkpoint in a folder with shards and an index, in one step.
//!
//! New shards never take the names of earlier ones. So renaming the index is the step: whoever reads either index
//! finds that save's shards, or none. The earlier files go afterwards.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::file::OpenFile;
use super::index::{FILE_NAME, INDEX_NAME, Index};
use super::{CheckpointError as Error, CheckpointProblem as Problem, Result};
use crate::file::replace::{self, Draft, open_to_replace};

/// How long a save waits for another to finish with the folder. That takes only renames and two syncs.
const LOCK_PATIENCE: Duration = Duration::from_secs(60);

pub(super) struct Shards {
    folder: PathBuf,
    /// Each shard, and the names of its tensors.
    drafts: Vec<(Draft, Vec<String>)>,
    total_size: u64,
    /// A file of the earlier checkpoint, whose owner and mode the new ones get.
    earlier: Option<File>,
}

impl Shards {
    /// Creates the folder if need be, and an unnamed file for each list of names.
    pub fn begin(
        folder: &Path,
        names: Vec<Vec<String>>,
        total_size: u64,
    ) -> Result<(Self, Vec<Arc<OpenFile>>)> {
        let absolute = create(folder).map_err(Error::at(folder))?;
        let mut earlier = None;
        for path in [INDEX_NAME, FILE_NAME].map(|name| folder.join(name)) {
            if fs::metadata(&path).is_ok_and(|found| !found.is_file()) {
                return Err(Error::new(&path, Problem::NotAFile));
            }
            earlier = open_to_replace(&path).map_err(Error::at(&path))?.or(earlier);
        }
        let (count, mut drafts, mut files) = (names.len(), Vec::new(), Vec::new());
        for (position, names) in names.into_iter().enumerate() {
            let path = &folder.join(shard_name(position, count, ""));
            let draft = Draft::new(&absolute, earlier.is_some()).map_err(Error::at(path))?;
            let file = draft.file().try_clone().and_then(|file| OpenFile::new(path, file));
            files.push(Arc::new(file.map_err(Error::at(path))?));
            drafts.push((draft, names));
        }
        Ok((Self { folder: absolute, drafts, total_size, earlier }, files))
    }

    /// The shards have been synced.
    pub fn commit<E: From<Error>>(self, may_go_on: impl Fn() -> Result<(), E>) -> Result<(), E> {
        let lock = Lock::take(&self.folder, may_go_on)?;
        Ok(self.replace(lock.as_ref())?)
    }

    fn replace(mut self, lock: Option<&Lock>) -> Result<()> {
        let (index_path, one_file) = (self.folder.join(INDEX_NAME), self.folder.join(FILE_NAME));
        let replaced = Index::read(&index_path).unwrap_or_default();
        let mut index = Index::default();
        let draft = self.put_in_place(&mut index, lock.is_some()).inspect_err(|_| {
            index.0.keys().for_each(|shard| _ = fs::remove_file(self.folder.join(shard)));
        })?;
        draft.sync_new_name().map_err(Error::at(&index_path))?;
        // Readers prefer it to any index, so for them this is the step.
        if one_file.symlink_metadata().is_ok() {
            fs::remove_file(&one_file)
                .and_then(|()| draft.sync_new_name())
                .map_err(Error::at(&one_file))?;
        }

        // Under the lock no other save has named its shards yet, so any others are from one that was killed.
        let listed = lock.iter().flat_map(|_| fs::read_dir(&self.folder)).flatten().flatten();
        let left =
            listed.map(|entry| PathBuf::from(entry.file_name())).filter(|name| is_tagged(name));
        // An index can name any file, and a subfolder may be a link to another checkpoint.
        let is_shard = |path: &PathBuf| {
            path.components().count() == 1 && path.extension().is_some_and(|it| it == "safetensors")
        };
        for stale in replaced.0.into_keys().filter(is_shard).chain(left) {
            if !index.0.contains_key(&stale) {
                // The save has succeeded, and a file that stays only takes room.
                _ = fs::remove_file(self.folder.join(stale));
            }
        }
        Ok(())
    }

    /// Names the shards, and then the index. `index` gets each shard that has been named.
    fn put_in_place(&mut self, index: &mut Index, is_alone: bool) -> Result<Draft> {
        let (count, index_path) = (self.drafts.len(), self.folder.join(INDEX_NAME));
        let plain = (0..count).map(|position| self.folder.join(shard_name(position, count, "")));
        let is_first =
            plain.chain([index_path.clone()]).all(|path| path.symlink_metadata().is_err());
        let tag = match is_first && is_alone {
            true => String::new(),
            false => format!("-{}", replace::random_tag()),
        };
        for (position, (draft, names)) in self.drafts.iter_mut().enumerate() {
            // An index can name only a shard that has a tensor.
            if !names.is_empty() {
                let name = shard_name(position, count, &tag);
                let path = &self.folder.join(&name);
                let named = draft.finish(self.earlier.as_ref()).and_then(|()| draft.rename(path));
                named.map_err(Error::at(path))?;
                index.0.insert(name.into(), std::mem::take(names));
            }
        }
        let write_index = || {
            let mut draft = Draft::new(&self.folder, self.earlier.is_some())?;
            draft.file().write_all(index.to_json(self.total_size).as_bytes())?;
            draft.finish(self.earlier.as_ref())?;
            // The shards' names must be durable before the index is.
            draft.sync_folder()?;
            // If the old index is a link, as into Hugging Face's cache, only the link is replaced.
            draft.rename(&index_path)?;
            Ok::<_, io::Error>(draft)
        };
        write_index().map_err(Error::at(&index_path))
    }
}

/// Makes a folder and those above it durably, and gives its absolute path.
fn create(folder: &Path) -> io::Result<PathBuf> {
    let folder = std::path::absolute(folder)?;
    if folder.exists() && !folder.is_dir() {
        return Err(io::Error::new(
            io::ErrorKind::NotADirectory,
            "it is a file, and shards need a folder",
        ));
    }
    let missing: Vec<_> = folder.ancestors().take_while(|path| !path.exists()).collect();
    fs::create_dir_all(&folder)?;
    for new in missing {
        replace::sync_folder(new.parent().unwrap_or(new), &File::open(new)?)?;
    }
    Ok(folder)
}

/// Keeps other saves out of a folder.
struct Lock(File);

impl Lock {
    /// `None` where the file system has no locks for folders.
    fn take<E: From<Error>>(
        folder: &Path,
        may_go_on: impl Fn() -> Result<(), E>,
    ) -> Result<Option<Self>, E> {
        let (Ok(file), started) = (File::open(folder), Instant::now()) else { return Ok(None) };
        while started.elapsed() < LOCK_PATIENCE {
            may_go_on()?;
            match file.try_lock() {
                Ok(()) => return Ok(Some(Self(file))),
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(2)),
                Err(TryLockError::Error(_)) => return Ok(None),
            }
        }
        let cause =
            io::Error::new(io::ErrorKind::TimedOut, "another program keeps the folder locked");
        Err(Error::new(folder, cause).into())
    }
}

impl Drop for Lock {
    /// Closing the file would not do, since a child that was forked meanwhile has it open too.
    fn drop(&mut self) {
        _ = self.0.unlock();
    }
}

fn shard_name(position: usize, count: usize, tag: &str) -> String {
    format!("model-{:05}-of-{count:05}{tag}.safetensors", position + 1)
}

/// Whether it is the name of a shard with a tag.
fn is_tagged(name: &Path) -> bool {
    let middle =
        name.to_str().and_then(|it| it.strip_prefix("model-")?.strip_suffix(".safetensors"));
    middle.is_some_and(|middle| match Vec::from_iter(middle.split('-'))[..] {
        [position, "of", count, tag] => {
            [position, count].iter().all(|number| number.parse::<usize>().is_ok())
                && tag.len() == 16
                && u64::from_str_radix(tag, 16).is_ok()
        }
        _ => false,
    })
}
