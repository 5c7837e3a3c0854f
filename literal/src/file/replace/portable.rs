//! Other systems have no files without names, and their access lists are not known here.

use std::fs::{File, OpenOptions};
use std::io;
use std::path::Path;

pub(super) fn create_unnamed(_folder: &Path, _options: OpenOptions) -> Option<File> {
    None
}

pub(super) fn link(_file: &File, _name: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(super) fn copy_access_lists(_old: &File, _new: &File) -> io::Result<()> {
    Ok(())
}
