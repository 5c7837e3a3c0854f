//! A pool's segments, and the idle ranges in them: best fit, split on the way out, merged on the way in.
//!
//! A segment is one backend allocation. Two of them never merge, even if they are neighbours, since no copy may
//! span both.

use std::collections::BTreeMap;

use crate::Address;

/// Some or all of one segment.
#[derive(Clone, Copy, Debug)]
pub(super) struct Extent {
    pub start: Address,
    pub len: usize,
    pub segment: u32,
}

impl Extent {
    pub fn end(self) -> Address {
        self.start.offset(self.len)
    }

    /// Whether `next` starts where this ends, in the same segment.
    pub fn adjoins(self, next: Self) -> bool {
        self.segment == next.segment && self.end() == next.start
    }

    /// Its first `len` bytes, and the rest if there is any.
    pub fn split(self, len: usize) -> (Self, Option<Self>) {
        if len >= self.len {
            return (self, None);
        }
        let rest = Self { start: self.start.offset(len), len: self.len - len, ..self };
        (Self { len, ..self }, Some(rest))
    }
}

#[derive(Debug, Default)]
struct Segment {
    len: usize,
    /// Its bytes in live blocks.
    lent: usize,
    /// When it last became empty.
    since: u64,
}

/// Idle ranges by size, and then by address.
#[derive(Debug, Default)]
struct BySize {
    segments: BTreeMap<(usize, Address), u32>,
    bytes: usize,
}

impl BySize {
    fn insert(&mut self, extent: Extent) {
        self.segments.insert((extent.len, extent.start), extent.segment);
        self.bytes += extent.len;
    }

    fn remove(&mut self, extent: Extent) {
        self.segments.remove(&(extent.len, extent.start));
        self.bytes -= extent.len;
    }

    fn at_least(&self, len: usize) -> impl DoubleEndedIterator<Item = Extent> {
        let fits = self.segments.range((len, Address(0))..);
        fits.map(|(&(len, start), &segment)| Extent { start, len, segment })
    }
}

#[derive(Debug, Default)]
pub(super) struct Arena {
    segments: Vec<Segment>,
    vacant: Vec<u32>,
    /// Segments that are idle from end to end, and so can go back to the backend.
    empty: BySize,
    /// The idle ranges of the other segments.
    holes: BySize,
    /// The lengths of the holes, by segment and start.
    hole_at: BTreeMap<(u32, Address), usize>,
    clock: u64,
    bytes: usize,
    unlent_bytes: usize,
}

impl Arena {
    /// The size of all segments.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The size of the segments that hold no live block. They become empty once their work has stopped.
    pub fn unlent_bytes(&self) -> usize {
        self.unlent_bytes
    }

    pub fn empty_bytes(&self) -> usize {
        self.empty.bytes
    }

    pub fn hole_bytes(&self) -> usize {
        self.holes.bytes
    }

    pub fn holes(&self) -> impl DoubleEndedIterator<Item = Extent> {
        self.holes.at_least(0)
    }

    /// Adds a segment, and gives all of it to the caller.
    pub fn add(&mut self, start: Address, len: usize) -> Extent {
        let segment = self.vacant.pop().unwrap_or_else(|| {
            self.segments.push(Segment::default());
            self.segments.len() as u32 - 1
        });
        self.segments[segment as usize].len = len;
        self.bytes += len;
        self.unlent_bytes += len;
        Extent { start, len, segment }
    }

    /// Removes the segments that have been empty longest, until they add up to `bytes` or none is left.
    pub fn evict(&mut self, bytes: usize) -> Vec<Extent> {
        let mut evicted: Vec<_> = self.empty.at_least(0).collect();
        evicted.sort_unstable_by_key(|extent| self.segments[extent.segment as usize].since);
        let goal = self.bytes.saturating_sub(bytes);
        evicted.retain(|&extent| {
            let is_needed = self.bytes > goal;
            if is_needed {
                self.empty.remove(extent);
                self.vacant.push(extent.segment);
                self.bytes -= extent.len;
                self.unlent_bytes -= extent.len;
            }
            is_needed
        });
        evicted
    }

    #[inline]
    pub fn note_lent(&mut self, extent: Extent) {
        let segment = &mut self.segments[extent.segment as usize];
        if segment.lent == 0 {
            self.unlent_bytes -= segment.len;
        }
        segment.lent += extent.len;
    }

    #[inline]
    pub fn note_returned(&mut self, extent: Extent) {
        let segment = &mut self.segments[extent.segment as usize];
        segment.lent -= extent.len;
        if segment.lent == 0 {
            self.unlent_bytes += segment.len;
        }
    }

    /// The smallest hole of at least `len` bytes, or else the smallest such empty segment of at most `largest`.
    pub fn find(&self, len: usize, largest: usize) -> Option<Extent> {
        let empty = || self.empty.at_least(len).next().filter(|segment| segment.len <= largest);
        self.holes.at_least(len).next().or_else(empty)
    }

    /// Takes out one whole hole or empty segment.
    pub fn remove(&mut self, extent: Extent) {
        match self.hole_at.remove(&(extent.segment, extent.start)) {
            Some(_) => self.holes.remove(extent),
            None => self.empty.remove(extent),
        }
    }

    /// Adds an idle range, and merges it with its neighbours.
    pub fn insert(&mut self, mut extent: Extent) {
        let hole = |(&(segment, start), &len)| Extent { start, len, segment };
        let place = (extent.segment, extent.start);
        let before = self.hole_at.range(..place).next_back().map(hole);
        let after = self.hole_at.range(place..).next().map(hole);
        if let Some(after) = after.filter(|after| extent.adjoins(*after)) {
            self.remove(after);
            extent.len += after.len;
        }
        if let Some(before) = before.filter(|before| before.adjoins(extent)) {
            self.remove(before);
            extent = Extent { len: before.len + extent.len, ..before };
        }
        let segment = &mut self.segments[extent.segment as usize];
        if extent.len == segment.len {
            self.clock += 1;
            segment.since = self.clock;
            self.empty.insert(extent);
        } else {
            self.hole_at.insert((extent.segment, extent.start), extent.len);
            self.holes.insert(extent);
        }
    }
}
