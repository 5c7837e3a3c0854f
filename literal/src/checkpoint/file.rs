//! An open file of a checkpoint, which many threads use at once.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use super::CheckpointProblem as Problem;

#[derive(Debug)]
pub(super) struct OpenFile {
    pub path: Arc<Path>,
    pub file: File,
    /// Its size and its last change, when it was opened.
    pub size: u64,
    modified: Option<SystemTime>,
}

impl OpenFile {
    pub fn open(path: &Path) -> Result<Self, Problem> {
        // Opening a pipe would wait for its writer.
        if !fs::metadata(path)?.is_file() {
            return Err(Problem::NotAFile);
        }
        Ok(Self::new(path, File::open(path)?)?)
    }

    pub fn new(path: &Path, file: File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self {
            path: path.into(),
            file,
            size: metadata.len(),
            modified: metadata.modified().ok(),
        })
    }

    /// Fails if its size or its time of change is no longer what it was.
    pub fn check_unchanged(&self) -> Result<(), Problem> {
        let now = self.file.metadata()?;
        match now.len() {
            size if size < self.size => Err(Problem::CutOff { size, needed: self.size }),
            size if size > self.size || now.modified().ok() != self.modified => {
                Err(Problem::Changed)
            }
            _ => Ok(()),
        }
    }

    pub fn read_at(&self, bytes: &mut [u8], offset: u64) -> Result<(), Problem> {
        read_exact_at(&self.file, bytes, offset).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => {
                self.check_unchanged().err().unwrap_or(Problem::Changed)
            }
            _ => error.into(),
        })
    }

    pub fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        write_all_at(&self.file, bytes, offset)
    }

    /// Has the disk start on bytes that were just written, so that the sync at the end finds little left.
    /// That sync reports any failure.
    #[cfg(target_os = "linux")]
    pub fn start_writeback(&self, offset: u64, len: usize) {
        /// Shorter writes are left to be merged.
        const SHORTEST: usize = 256 << 10;
        let fd = std::os::fd::AsRawFd::as_raw_fd(&self.file);
        if len >= SHORTEST {
            // SAFETY: the call takes no pointer, and the file is open.
            unsafe {
                libc::sync_file_range(fd, offset as _, len as _, libc::SYNC_FILE_RANGE_WRITE)
            };
        }
    }

    #[cfg(not(target_os = "linux"))]
    pub fn start_writeback(&self, _offset: u64, _len: usize) {}
}

#[cfg(unix)]
fn read_exact_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, bytes, offset)
}

#[cfg(unix)]
fn write_all_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::write_all_at(file, bytes, offset)
}

#[cfg(not(unix))]
fn read_exact_at(_: &File, _: &mut [u8], _: u64) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg(not(unix))]
fn write_all_at(_: &File, _: &[u8], _: u64) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
