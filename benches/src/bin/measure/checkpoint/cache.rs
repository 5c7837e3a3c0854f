//! Puts one file into the page cache, or takes it out. No other file is touched.

use std::fs::File;
use std::io::{self, BufReader};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use memmap2::MmapOptions;

/// The share of a file's pages that may be in the wrong state.
const TOLERANCE: f64 = 0.01;
/// Pages that are still being read ahead cannot be dropped, so it may take a few tries.
const TRIES: usize = 20;

#[derive(Clone, Copy)]
pub enum Cache {
    Warm,
    Cold,
}

impl Cache {
    /// Brings a file into this state, or says why it cannot.
    pub fn prepare(self, path: &Path) -> Result<()> {
        let file = File::open(path)?;
        match self {
            Self::Warm => read_in(&file),
            Self::Cold => evict(&file),
        }
    }
}

fn read_in(file: &File) -> Result<()> {
    if cached_share(file)? < 1.0 {
        io::copy(&mut BufReader::with_capacity(1 << 20, file), &mut io::sink())?;
    }
    let share = cached_share(file)?;
    ensure!(share >= 1.0 - TOLERANCE, "the page cache keeps only {:.0}% of it", share * 100.0);
    Ok(())
}

fn evict(file: &File) -> Result<()> {
    file.sync_all()?;
    let mut share = 1.0;
    for _ in 0..TRIES {
        // SAFETY: this is only advice, about an open file. The count below shows whether it was taken.
        unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED) };
        share = cached_share(file)?;
        if share == 0.0 {
            break;
        }
        sleep(Duration::from_millis(10));
    }
    ensure!(share <= TOLERANCE, "this file system keeps {:.0}% of it in memory", share * 100.0);
    Ok(())
}

fn cached_share(file: &File) -> Result<f64> {
    let map = MmapOptions::new().map_raw_read_only(file)?;
    // SAFETY: `sysconf` has no preconditions.
    let page = usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) })?;
    let mut pages = vec![0; map.len().div_ceil(page)];
    // SAFETY: the range is mapped, and `pages` has a byte for each of its pages.
    if unsafe { libc::mincore(map.as_mut_ptr().cast(), map.len(), pages.as_mut_ptr()) } != 0 {
        return Err(io::Error::last_os_error().into());
    }
    Ok(pages.iter().filter(|&state| state & 1 == 1).count() as f64 / pages.len() as f64)
}
