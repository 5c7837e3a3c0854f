//! The memory that a pool holds and has not lent. It makes no backend call.
//!
//! A range is busy until the host has seen all its uses reached, and idle from then on. Small idle ranges wait
//! unmerged in lists of one size, so that a loop of small buffers never reaches the arena.

use super::arena::{Arena, Extent};
use super::sizing::{GRANULE, Request};
use crate::Frontier;

/// There is a list for each multiple of the granule up to 16 KiB.
const LISTS: usize = 64;
/// The most ranges in one list.
const LONGEST_LIST: usize = 128;
/// The device is asked about busy ranges once this many have come back, or this many bytes.
const BATCH: usize = 16;
const BATCH_BYTES: usize = 1 << 20;

#[derive(Debug)]
pub(super) struct Cache {
    pub arena: Arena,
    lists: [Vec<Extent>; LISTS],
    busy: Vec<(Extent, Frontier)>,
    busy_bytes: usize,
    /// What has happened since the busy ranges were last looked at.
    news: News,
}

#[derive(Debug, Default)]
struct News {
    ranges: usize,
    bytes: usize,
    misses: usize,
}

/// A free range, with its position among the busy ones if it is one of them.
type Piece = (Extent, Option<usize>);

impl Default for Cache {
    fn default() -> Self {
        let (arena, busy, busy_bytes, news) = Default::default();
        Self { arena, lists: [const { Vec::new() }; LISTS], busy, busy_bytes, news }
    }
}

#[inline]
fn list_for(lists: &mut [Vec<Extent>], len: usize) -> Option<&mut Vec<Extent>> {
    lists.get_mut((len / GRANULE).wrapping_sub(1)).filter(|_| len.is_multiple_of(GRANULE))
}

#[inline]
fn make_idle(lists: &mut [Vec<Extent>], arena: &mut Arena, extent: Extent) {
    match list_for(lists, extent.len) {
        Some(list) if list.len() < LONGEST_LIST => list.push(extent),
        _ => arena.insert(extent),
    }
}

impl Cache {
    pub fn busy_bytes(&self) -> usize {
        self.busy_bytes
    }

    #[inline]
    pub fn insert(&mut self, extent: Extent, uses: Frontier) {
        if uses.is_reached() {
            make_idle(&mut self.lists, &mut self.arena, extent);
        } else {
            self.news.ranges += 1;
            self.news.bytes = self.news.bytes.saturating_add(extent.len);
            self.busy_bytes += extent.len;
            self.busy.push((extent, uses));
        }
    }

    /// The small range of just this size that was used last, and so is likeliest to be in a CPU cache.
    #[inline]
    pub fn take_listed(&mut self, request: Request) -> Option<Extent> {
        list_for(&mut self.lists, request.rounded)?.pop()
    }

    /// An idle range. An empty segment is split only if it has at most `largest` bytes.
    pub fn take(&mut self, request: Request, largest: usize) -> Option<Extent> {
        self.take_listed(request).or_else(|| {
            let found = self.arena.find(request.len, largest)?;
            self.arena.remove(found);
            Some(self.cut(found, request))
        })
    }

    /// The start of an idle range that is in no list. The rest stays here.
    pub fn cut(&mut self, extent: Extent, request: Request) -> Extent {
        let (taken, rest) = extent.split(request.rounded);
        rest.into_iter().for_each(|rest| self.arena.insert(rest));
        taken
    }

    /// Merges the listed ranges with their neighbours.
    pub fn merge(&mut self) {
        let listed = self.lists.iter_mut().flat_map(|list| list.drain(..));
        listed.for_each(|extent| self.arena.insert(extent));
    }

    /// Whether there will be a range of `len` bytes once the busy ones are idle. Empty segments do not count.
    pub fn will_have(&mut self, len: usize) -> bool {
        self.find_run(len).is_some()
    }

    /// A range made of busy and idle neighbours, and what it waits for.
    pub fn take_busy(&mut self, request: Request) -> Option<(Extent, Frontier)> {
        let mut run = self.find_run(request.len)?;
        let (&(first, _), &(last, last_position)) = (run.first()?, run.last()?);
        let whole = Extent { len: (last.end().0 - first.start.0) as usize, ..first };
        let (taken, rest) = whole.split(request.rounded);
        let last_uses = last_position.map(|position| self.busy[position].1.clone());
        // From the back, so that the other positions stay right.
        run.sort_unstable_by_key(|(_, position)| std::cmp::Reverse(*position));
        let mut all = Frontier::default();
        for (extent, position) in run {
            match position {
                Some(position) => {
                    all.merge(&self.busy.swap_remove(position).1);
                    self.busy_bytes -= extent.len;
                }
                None => self.arena.remove(extent),
            }
        }
        rest.into_iter().for_each(|rest| self.insert(rest, last_uses.clone().unwrap_or_default()));
        Some((taken, all))
    }

    /// The tightest run of neighbours with at least `len` bytes, among the ranges that are or can become idle.
    fn find_run(&mut self, len: usize) -> Option<Vec<Piece>> {
        self.merge();
        let busy = self.busy.iter().enumerate().filter(|(_, (_, uses))| !uses.is_stranded());
        let mut pieces: Vec<Piece> = busy.map(|(at, (extent, _))| (*extent, Some(at))).collect();
        pieces.extend(self.arena.holes().map(|hole| (hole, None)));
        pieces.sort_unstable_by_key(|(extent, _)| extent.start);
        let (mut best, mut first, mut bytes) = (None::<(usize, &[Piece])>, 0, 0);
        for (last, (extent, _)) in pieces.iter().enumerate() {
            if last > first && !pieces[last - 1].0.adjoins(*extent) {
                (first, bytes) = (last, 0);
            }
            bytes += extent.len;
            while bytes >= len {
                if best.is_none_or(|(least, _)| bytes < least) {
                    best = Some((bytes, &pieces[first..=last]));
                }
                bytes -= pieces[first].0.len;
                first += 1;
            }
        }
        best.map(|(_, run)| run.to_vec())
    }

    /// Whether the list of busy ranges is short, and the oldest is already known to be idle.
    pub fn has_stopped_range(&self) -> bool {
        self.busy.len() < BATCH && self.busy.first().is_some_and(|(_, uses)| uses.is_reached())
    }

    /// Whether enough has come back to be worth asking the device. A long list is looked at less often.
    pub fn has_batch(&self) -> bool {
        let News { ranges, bytes, .. } = self.news;
        ranges >= BATCH.max(self.busy.len() / 4)
            || (bytes >= BATCH_BYTES && ranges > self.busy.len() / 64)
    }

    /// Counts a request that found no idle range, and says whether the busy ones are due a look.
    pub fn note_miss(&mut self) -> bool {
        self.news.misses += 1;
        !self.busy.is_empty() && self.news.misses > self.busy.len() / 64
    }

    /// What all the busy ranges wait for.
    pub fn newest_uses(&self) -> Frontier {
        let mut all = Frontier::default();
        // Newest first, so that few events are cloned.
        self.busy.iter().rev().for_each(|(_, uses)| all.merge(uses));
        all
    }

    /// What each busy range that can still become idle waits for.
    pub fn awaited_uses(&self) -> impl Iterator<Item = &Frontier> {
        self.busy.iter().map(|(_, uses)| uses).filter(|uses| !uses.is_stranded())
    }

    /// Makes idle the busy ranges whose uses have been seen to end, and says whether there were any.
    pub fn promote(&mut self) -> bool {
        let Self { arena, lists, busy, busy_bytes, news } = self;
        let before = busy.len();
        *news = News::default();
        busy.retain(|(extent, uses)| {
            let has_stopped = uses.is_reached();
            if has_stopped {
                *busy_bytes -= extent.len;
                make_idle(lists, arena, *extent);
            }
            !has_stopped
        });
        busy.len() < before
    }
}
