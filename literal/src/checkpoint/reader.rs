//! Reads ranges of one file, through the page cache or past it.
//!
//! Direct reads (`O_DIRECT`) always go to the disk, so they can win only for a file that is not cached. Whether they do
//! depends on the disk and the memory, so such a file gets a trial of each kind.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::file::OpenFile;
use super::{CheckpointProblem as Problem, StoredTensor};
use crate::sync::lock;

/// What a direct read's offset, length and memory are multiples of. It suits disks with sectors up to this size.
const BLOCK: usize = 4096;
const SAMPLES: u64 = 16;
/// Less of a file than this is not worth a sample.
const FEWEST_SAMPLED_BYTES: u64 = 8 << 20;
/// How much is read each way in a trial.
const TRIAL_BYTES: usize = 32 << 20;
/// For less than this of a file, a trial would cost more than the choice could save.
const FEWEST_DIRECT_BYTES: u64 = 4 * TRIAL_BYTES as u64;
/// Direct reads leave the file uncached, so they must take less than this share of the others' time.
const DIRECT_WINS_BELOW: f64 = 0.9;

/// How a load reads its files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReadMode {
    /// Buffered reads, except for a large file that is not in the page cache and that direct reads prove faster for.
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
    /// What the next read is to be.
    is_direct: AtomicBool,
    /// Most of it was seen in the page cache.
    is_cached: bool,
    trial: Mutex<Option<Trial>>,
}

/// The bytes that have been moved, and how long the lanes took for them: first by direct reads, then by buffered ones.
#[derive(Debug, Default)]
struct Trial([(usize, Duration); 2]);

impl Trial {
    /// Says whether reads are to be direct now, and whether that is final.
    fn note(&mut self, was_direct: bool, len: usize, took: Duration) -> (bool, bool) {
        let (bytes, time) = &mut self.0[usize::from(!was_direct)];
        (*bytes, *time) = (*bytes + len, *time + took);
        let pace = |(bytes, time): (usize, Duration)| {
            (bytes >= TRIAL_BYTES).then(|| time.as_secs_f64() / bytes as f64)
        };
        match self.0.map(pace) {
            [Some(direct), Some(buffered)] => (direct < DIRECT_WINS_BELOW * buffered, true),
            [direct, _] => (direct.is_none(), false),
        }
    }
}

/// Times some bytes' way from the file, until it is dropped.
#[derive(Debug)]
pub struct Timer<'a> {
    reader: &'a Reader,
    was_direct: bool,
    len: usize,
    started: Instant,
}

impl Drop for Timer<'_> {
    fn drop(&mut self) {
        let mut trial = lock(&self.reader.trial);
        if let Some((is_direct, is_final)) =
            trial.as_mut().map(|it| it.note(self.was_direct, self.len, self.started.elapsed()))
        {
            self.reader.is_direct.store(is_direct, Ordering::Relaxed);
            trial.take_if(|_| is_final);
        }
    }
}

impl Reader {
    /// The room that a direct read needs beyond its bytes: to align the memory, and both ends of the range.
    pub const MARGIN: usize = 3 * BLOCK;

    /// For the `wanted` ranges of a tensor's file.
    pub fn new(tensor: &StoredTensor, wanted: &[Range<u64>], mode: ReadMode) -> Self {
        let file = Arc::clone(tensor.file());
        let total = wanted.iter().map(|range| range.end - range.start).sum();
        let is_cached = is_cached(&file.file, wanted, total);
        let is_direct = match mode {
            ReadMode::Auto => is_cached == Some(false) && total >= FEWEST_DIRECT_BYTES,
            mode => mode == ReadMode::Direct,
        };
        let direct = is_direct.then(|| system::open_direct(&file.file)).flatten();
        let trial = (mode == ReadMode::Auto && direct.is_some()).then(Trial::default);
        let (is_direct, is_cached) = (direct.is_some().into(), is_cached == Some(true));
        Self { file, direct, is_direct, is_cached, trial: Mutex::new(trial) }
    }

    /// Whether its reads are direct for now.
    pub fn is_direct(&self) -> bool {
        self.is_direct.load(Ordering::Relaxed)
    }

    /// Whether reads may depend on the kernel's readahead, which follows only those that come nearly in order.
    pub fn needs_readahead(&self) -> bool {
        !self.is_cached && !self.is_direct()
    }

    /// The room that [`read`](Self::read) wants for so many bytes.
    pub fn room_for(&self, len: usize) -> usize {
        if self.direct.is_some() { len + Self::MARGIN } else { len }
    }

    /// Take one around a read and the copy that follows it, which only some reads need.
    pub fn time(&self, len: usize) -> Option<Timer<'_>> {
        self.direct.as_ref()?;
        Some(Timer { reader: self, was_direct: self.is_direct(), len, started: Instant::now() })
    }

    /// Fills `bytes` from `offset`, through the page cache.
    pub fn read_buffered(&self, offset: u64, bytes: &mut [u8]) -> Result<(), Problem> {
        self.file.read_at(bytes, offset)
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
        self.read_buffered(offset, &mut room[..len])?;
        Ok(&room[..len])
    }

    /// Where the bytes start in `room`. After `None`, a buffered read gets them or finds the cause.
    fn read_direct(&self, offset: u64, len: usize, room: &mut [u8]) -> Option<usize> {
        let direct = self.direct.as_ref().filter(|_| self.is_direct())?;
        let (start, before) = (room.as_ptr().align_offset(BLOCK), (offset % BLOCK as u64) as usize);
        let blocks = room.get_mut(start..start + (before + len).next_multiple_of(BLOCK))?;
        let read = system::read_at(direct, blocks, offset - before as u64);
        if read.is_err() {
            // Some file systems open a file for direct reads, and then refuse them.
            let mut trial = lock(&self.trial);
            *trial = None;
            self.is_direct.store(false, Ordering::Relaxed);
        }
        (read.ok()? >= before + len).then_some(start + before)
    }
}

/// Whether at least half of the `total` wanted bytes seem to be in the page cache, if that can be told.
fn is_cached(file: &File, wanted: &[Range<u64>], total: u64) -> Option<bool> {
    if total < FEWEST_SAMPLED_BYTES {
        return None;
    }
    // Asking about a page has it read ahead, so the next load must ask about other ones.
    let (stride, random) = (total / SAMPLES, RandomState::new());
    let ask = |sample: u64| {
        let mut at = sample * stride + random.hash_one(sample) % stride;
        let offset = wanted.iter().find_map(|range| {
            let offset = range.start + at;
            at = at.saturating_sub(range.end - range.start);
            (offset < range.end).then_some(offset)
        });
        system::is_cached(file, offset?).map(u64::from)
    };
    Some((0..SAMPLES).map(ask).sum::<Option<u64>>()? >= SAMPLES / 2)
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
    pub fn is_cached(file: &File, offset: u64) -> Option<bool> {
        match preadv2(file, &mut [IoSliceMut::new(&mut [0])], offset, ReadWriteFlags::NOWAIT) {
            Ok(_) => Some(true),
            Err(Errno::AGAIN) => Some(false),
            Err(_) => None,
        }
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

    pub fn is_cached(_: &File, _: u64) -> Option<bool> {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trial_tries_each_kind_and_keeps_direct_reads_only_if_they_are_clearly_faster() {
        for (direct_millis, wins) in [(8, true), (10, false), (40, false)] {
            let (mut trial, half, millis) =
                (Trial::default(), TRIAL_BYTES / 2, Duration::from_millis);
            assert_eq!(trial.note(true, half, millis(direct_millis)), (true, false));
            assert_eq!(trial.note(true, half, millis(direct_millis)), (false, false));
            assert_eq!(trial.note(false, half, millis(10)), (false, false));
            assert_eq!(trial.note(false, half, millis(10)), (wins, true));
        }
    }
}
