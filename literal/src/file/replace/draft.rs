//! A new file that leaves nothing behind unless it is finished.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use tempfile::{NamedTempFile, TempPath};

use super::system;

pub(super) struct Draft<'a> {
    file: File,
    folder: &'a Path,
    /// Where the system allows, it has no name until it needs one, so that a killed process leaves none.
    name: Option<TempPath>,
}

impl<'a> Draft<'a> {
    /// A private draft is its owner's alone from the start: whoever has opened a file can go on reading it.
    pub fn new(folder: &'a Path, is_private: bool) -> io::Result<Self> {
        let mut options = File::options();
        options.read(true).write(true);
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(
            &mut options,
            if is_private { 0o600 } else { 0o666 },
        );
        if let Some(file) = system::create_unnamed(folder, options.clone()) {
            return Ok(Self { file, folder, name: None });
        }
        let (file, name) = with_new_name(folder, |path| options.create_new(true).open(path))?;
        Ok(Self { file, folder, name: Some(name) })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Its temporary name, which goes when it is dropped.
    pub fn name(&mut self) -> io::Result<&Path> {
        let name = match self.name.take() {
            Some(name) => name,
            None => with_new_name(self.folder, |path| system::link(&self.file, path))?.1,
        };
        Ok(self.name.insert(name))
    }

    /// Lets its temporary name stay.
    pub fn keep(&mut self) {
        self.name.iter_mut().for_each(|name| name.disable_cleanup(true));
    }

    pub fn rename(&mut self, target: &Path) -> io::Result<()> {
        // A link cannot replace a file, but needs no temporary name.
        if self.name.is_none() && system::link(&self.file, target).is_ok() {
            return Ok(());
        }
        fs::rename(self.name()?, target)?;
        // The name is free again, and somebody else's to remove.
        self.keep();
        Ok(())
    }
}

fn with_new_name<T>(
    folder: &Path,
    create: impl FnMut(&Path) -> io::Result<T>,
) -> io::Result<(T, TempPath)> {
    tempfile::Builder::new()
        .prefix(".bufferry-")
        .make_in(folder, create)
        .map(NamedTempFile::into_parts)
}
