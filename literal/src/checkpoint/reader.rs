//! Reads ranges of one file, through the page cache or past it.
//!
//! Direct reads (`O_DIRECT`) spare a cold file a copy and the cache's readahead limit, but always go to the disk. So
//! they are chosen where a sample of the wanted pages is not in the cache.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::file::OpenFile;
use super::{CheckpointProblem as Problem, StoredTensor};

/// What a direct read's offset, length and memory are multiples of. It suits disks with sectors up to this size.
const BLOCK: usize = 4096;
const SAMPLES: u64 = 16;
/// For less than this of a file, the sample would cost more than the choice could save.
const FEWEST_DIRECT_BYTES: u64 = 32 << 20;

/// How a load reads its files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReadMode {
    /// Direct reads for each large file that is mostly not in the page cache, and buffered ones for the others.
    #[default]
    Auto,
    /// Through the page cache, which then has the file for the next load or for other processes.
    Buffered,
    /// Past the page cache, wherever the file system allows it.
    Direct,
}

/// One load's way to read one file.
#[derive(Debug)]
pub struct Reader {
    file: Arc<OpenFile>,
    direct: Option<File>,
    /// The file system opened the file for direct reads, but then refused one.
    is_refused: AtomicBool,
}

impl Reader {
    /// The room that a direct read needs beyond its bytes: to align the memory, and both ends of the range.
    pub const MARGIN: usize = 3 * BLOCK;

    /// For the `wanted` ranges of a tensor's file.
    pub fn new(tensor: &StoredTensor, wanted: &[Range<u64>], mode: ReadMode) -> Self {
        let file = Arc::clone(tensor.file());
        let is_direct = match mode {
            ReadMode::Auto => is_cold(&file.file, wanted),
            mode => mode == ReadMode::Direct,
        };
        let direct = is_direct.then(|| system::open_direct(&file.file)).flatten();
        Self { file, direct, is_refused: false.into() }
    }

    /// Whether it tries direct reads.
    pub fn is_direct(&self) -> bool {
        self.direct.is_some()
    }

    /// The room that [`read`](Self::read) wants for so many bytes.
    pub fn room_for(&self, len: usize) -> usize {
        if self.is_direct() { len + Self::MARGIN } else { len }
    }

    /// Reads `len` bytes at `offset` to somewhere in `room`, and gives them.
    pub fn read<'a>(
        &self,
        offset: u64,
        len: usize,
        room: &'a mut [u8],
    ) -> Result<&'a [u8], Problem> {
        if let Some(start) = self.read_direct(offset, len, room) {
            return Ok(&room[start..start + len]);
        }
        self.file.read_at(&mut room[..len], offset)?;
        Ok(&room[..len])
    }

    /// Where the bytes start in `room`. After `None`, a buffered read gets them or finds the cause.
    fn read_direct(&self, offset: u64, len: usize, room: &mut [u8]) -> Option<usize> {
        let direct = self.direct.as_ref().filter(|_| !self.is_refused.load(Ordering::Relaxed))?;
        let (start, before) = (room.as_ptr().align_offset(BLOCK), (offset % BLOCK as u64) as usize);
        let blocks = room.get_mut(start..start + (before + len).next_multiple_of(BLOCK))?;
        let read = system::read_at(direct, blocks, offset - before as u64);
        self.is_refused.fetch_or(read.is_err(), Ordering::Relaxed);
        (read.ok()? >= before + len).then_some(start + before)
    }
}

fn is_cold(file: &File, wanted: &[Range<u64>]) -> bool {
    let total: u64 = wanted.iter().map(|range| range.end - range.start).sum();
    if total < FEWEST_DIRECT_BYTES {
        return false;
    }
    // Asking about a page has it read ahead, so the next load must ask about other ones.
    let (stride, random) = (total / SAMPLES, RandomState::new());
    let is_missing = |sample: &u64| {
        let mut at = sample * stride + random.hash_one(sample) % stride;
        let offset = wanted.iter().find_map(|range| {
            let offset = range.start + at;
            at = at.saturating_sub(range.end - range.start);
            (offset < range.end).then_some(offset)
        });
        offset.is_some_and(|offset| system::is_uncached(file, offset))
    };
    (0..SAMPLES).filter(is_missing).count() as u64 > SAMPLES / 2
}

#[cfg(target_os = "linux")]
mod system {
    use std::fs::File;
    use std::io::{self, IoSliceMut};
    use std::os::unix::fs::{FileExt, OpenOptionsExt};

    use rustix::io::{Errno, ReadWriteFlags, preadv2};

    use crate::file::replace::system::in_proc;

    /// It goes by the open file, since the path may lead to a later save by now.
    pub fn open_direct(file: &File) -> Option<File> {
        File::options().read(true).custom_flags(libc::O_DIRECT).open(in_proc(file)).ok()
    }

    pub fn read_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<usize> {
        file.read_at(bytes, offset)
    }

    /// `mincore` would need a map, and tells nothing about a file that the caller may not write.
    pub fn is_uncached(file: &File, offset: u64) -> bool {
        let byte = &mut [0];
        preadv2(file, &mut [IoSliceMut::new(byte)], offset, ReadWriteFlags::NOWAIT)
            == Err(Errno::AGAIN)
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use std::fs::File;
    use std::io;

    pub fn open_direct(_: &File) -> Option<File> {
        None
    }

    pub fn read_at(_: &File, _: &mut [u8], _: u64) -> io::Result<usize> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn is_uncached(_: &File, _: u64) -> bool {
        false
    }
}
