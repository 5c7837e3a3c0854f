//! A new file that leaves nothing behind unless it is finished.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::TempPath;

use super::{in_step, random_tag, sync_folder, system};

pub(crate) struct Draft {
    file: File,
    folder: PathBuf,
    /// Where the system allows, it has no name until it needs one, so that a killed process leaves none.
    name: Option<TempPath>,
}

impl Draft {
    /// A private draft is its owner's alone from the start: whoever has opened a file can go on reading it.
    pub fn new(folder: &Path, is_private: bool) -> io::Result<Self> {
        let mut options = File::options();
        options.read(true).write(true);
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(
            &mut options,
            if is_private { 0o600 } else { 0o666 },
        );
        if let Some(file) = system::create_unnamed(folder, options.clone()) {
            return Ok(Self { file, folder: folder.into(), name: None });
        }
        let (file, name) = with_new_name(folder, |path| options.create_new(true).open(path))
            .map_err(in_step(format_args!("cannot create a file in the folder {folder:?}")))?;
        Ok(Self { file, folder: folder.into(), name: Some(name) })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Its temporary name, which goes when it is dropped.
    pub fn name(&mut self) -> io::Result<&Path> {
        let name = match self.name.take() {
            Some(name) => name,
            None => with_new_name(&self.folder, |path| system::link(&self.file, path))?.1,
        };
        Ok(self.name.insert(name))
    }

    /// Lets its temporary name stay.
    pub fn keep(&mut self) {
        self.name.iter_mut().for_each(|name| name.disable_cleanup(true));
    }

    /// Gives it all of the access of `old` that this process may, and syncs it.
    #[cfg(feature = "checkpoint")]
    pub fn finish(&self, old: Option<&File>) -> io::Result<()> {
        old.map(|old| super::access::copy_what_is_allowed(old, &self.file)).transpose()?;
        super::sync(&self.file)
    }

    pub fn rename(&mut self, target: &Path) -> io::Result<()> {
        // A link cannot replace a file, but needs no temporary name.
        if self.name.is_none() && system::link(&self.file, target).is_ok() {
            return Ok(());
        }
        let renamed = self.name().and_then(|name| fs::rename(name, target));
        renamed.map_err(in_step("cannot put the new file in its place"))?;
        // The name is free again, and somebody else's to remove.
        self.keep();
        Ok(())
    }

    pub fn sync_folder(&self) -> io::Result<()> {
        sync_folder(&self.folder, &self.file)
    }

    /// The last step, after the [rename](Self::rename).
    pub fn sync_new_name(&self) -> io::Result<()> {
        self.sync_folder().map_err(in_step(
            "the new file is in place, but may not survive a crash, since syncing its folder failed",
        ))
    }
}

/// `tempfile` could choose the name, but its generator leaks a few bytes of a thread that Rust did not start.
fn with_new_name<T>(
    folder: &Path,
    create: impl FnOnce(&Path) -> io::Result<T>,
) -> io::Result<(T, TempPath)> {
    let path = folder.join(format!(".bufferry-{}", random_tag()));
    Ok((create(&path)?, TempPath::try_from_path(path)?))
}
