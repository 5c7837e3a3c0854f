//! Reads and writes with nothing in between: the yardsticks on the host.

use std::fs::File;
use std::io;
use std::ops::{Deref, Range};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::thread;

use anyhow::{Context, Result};
use memmap2::{Advice, MmapMut};

const SMALLEST_PAGE: usize = 4 << 10;
const HUGE_PAGE: usize = 2 << 20;

/// Memory of the kind that a host device's pool takes: a new mapping, aligned and advised for huge pages.
pub struct Pages {
    map: MmapMut,
    used: Range<usize>,
}

impl Deref for Pages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map[self.used.clone()]
    }
}

/// Reads a range of a file into new memory. Each thread has one stretch of it, so no two fault on one page.
pub fn read(path: &Path, range: Range<usize>, threads: usize) -> Result<Pages> {
    let mut map = map_huge(range.len() + HUGE_PAGE)?;
    let start = map.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
    let (used, stretch) = (start..start + range.len(), stretch(range.len(), threads));
    in_parallel(map[used.clone()].chunks_mut(stretch), |number, bytes| {
        // Readahead follows one reader for each open file.
        File::open(path)?.read_exact_at(bytes, (range.start + number * stretch) as u64)
    })?;
    Ok(Pages { map, used })
}

/// Touches this much memory and frees it.
///
/// A virtual machine may hand idle free pages to its host, and their next use then costs several times as much. That
/// would fall on whichever variant follows a slow one.
pub fn recycle_memory(len: usize) -> Result<()> {
    let mut map = map_huge(len)?;
    map.iter_mut().step_by(SMALLEST_PAGE).for_each(|byte| *byte = 1);
    std::hint::black_box(&map);
    Ok(())
}

fn map_huge(len: usize) -> io::Result<MmapMut> {
    let map = MmapMut::map_anon(len)?;
    // A kernel without huge pages refuses this, as it does for the pool.
    _ = map.advise(Advice::HugePage);
    Ok(map)
}

/// Writes a new file, and returns when it and its name are on disk.
pub fn write(path: &Path, bytes: &[u8], threads: usize) -> Result<()> {
    let (file, stretch) = (File::create_new(path)?, stretch(bytes.len(), threads));
    in_parallel(bytes.chunks(stretch), |number, bytes| {
        file.write_all_at(bytes, (number * stretch) as u64)
    })?;
    file.sync_all()?;
    sync_folder_of(path)
}

/// Removes a file, and waits for that, so that no later clock counts it.
pub fn remove(path: &Path) -> Result<()> {
    std::fs::remove_file(path)?;
    sync_folder_of(path)
}

fn sync_folder_of(path: &Path) -> Result<()> {
    Ok(File::open(path.parent().context("the file has no folder")?)?.sync_all()?)
}

fn stretch(len: usize, threads: usize) -> usize {
    len.div_ceil(threads).next_multiple_of(HUGE_PAGE)
}

/// Gives each part, with its number, to a thread of its own.
fn in_parallel<T: Send>(
    parts: impl Iterator<Item = T>,
    work: impl Fn(usize, T) -> io::Result<()> + Sync,
) -> io::Result<()> {
    let work = &work;
    thread::scope(|scope| {
        let spawn = |(number, part)| scope.spawn(move || work(number, part));
        let threads = Vec::from_iter(parts.enumerate().map(spawn));
        threads.into_iter().try_for_each(|thread| thread.join().expect("the work does not panic"))
    })
}
