//! How large a block is, and how large the segment that it is cut from.
//!
//! Large segments save driver calls and the driver's rounding. But one live block keeps its whole segment, so a
//! segment is never far larger than its first block, nor a large share of the limit.

/// Blocks are multiples of this, or of the device's alignment if that is more.
pub(super) const GRANULE: usize = 256;
/// What a GPU's driver rounds to, and the size of a huge page.
const PAGE: usize = 2 << 20;
/// A new segment is this many times what the pool holds, up to [`USUAL`].
const GROWTH: usize = 8;
const USUAL: usize = 64 << 20;
/// Beyond that it is this fraction of what the pool holds.
const LATE_GROWTH: usize = 16;
/// A segment of more than a page has room for at most this many of its first block.
const MOST_BLOCKS: usize = 1024;

/// The bytes that a block must have, and those that it takes where there is room.
#[derive(Clone, Copy, Debug)]
pub(super) struct Request {
    pub len: usize,
    pub rounded: usize,
}

impl Request {
    /// `alignment` is a power of two.
    #[inline]
    pub fn new(len: usize, alignment: usize) -> Option<Self> {
        let (len, mask) = (len.max(1), alignment.max(GRANULE) - 1);
        Some(Self { len, rounded: len.checked_add(mask)? & !mask })
    }

    /// The largest segment that it may be the first block of, with at most `spare` bytes to spare.
    pub fn largest_segment(self, spare: usize) -> usize {
        let spare = if spare < PAGE { spare.min(self.rounded / 8) } else { spare };
        self.rounded.saturating_mul(MOST_BLOCKS).max(PAGE).min(self.rounded.saturating_add(spare))
    }

    /// The size of a new segment, for a pool that holds `held` bytes and may take `room` more.
    ///
    /// It is whole pages that hold a whole number of such blocks, since sizes repeat. Where the limits leave no
    /// room for that, it is the block alone.
    pub fn new_segment(self, spare: usize, held: usize, room: usize) -> usize {
        let target = held.saturating_mul(GROWTH).min(USUAL.max(held / LATE_GROWTH));
        let pages = if spare < PAGE { 0 } else { self.largest_segment(spare).min(room) / PAGE };
        match target.div_ceil(self.rounded).max(1).min(pages * PAGE / self.rounded) {
            0 => self.rounded.min(room),
            blocks => (blocks * self.rounded).next_multiple_of(PAGE),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SPARE: usize = 5 << 30;

    #[test]
    fn a_pool_of_like_blocks_wastes_little_at_every_count() {
        for len in [4, 5000, 300_000, 9 << 18, 5_000_000, 33 << 20, 200_000_000] {
            let request = Request::new(len, 256).unwrap();
            let (mut held, mut blocks) = (0, 0);
            while held < 2 << 30 {
                let segment = request.new_segment(SPARE, held, usize::MAX - held);
                assert!(segment.is_multiple_of(PAGE) && segment <= request.largest_segment(SPARE));
                held += segment;
                // The worst moment is just after a segment has been taken.
                let used = (blocks + 1) * request.rounded;
                assert!(held - used <= used / 10 + 2 * USUAL, "{len}: {held} for {used}");
                blocks += segment / request.rounded;
            }
        }
    }

    #[test]
    fn a_first_segment_is_small_and_a_last_one_fits() {
        let size =
            |len, spare, held, room| Request::new(len, 64).unwrap().new_segment(spare, held, room);
        assert_eq!(size(4, SPARE, 0, usize::MAX), PAGE);
        assert_eq!(size(4, SPARE, 1 << 40, 1 << 40), PAGE);
        assert_eq!(size(PAGE + 1, SPARE, 1 << 30, 3 * PAGE - 1), 2 * PAGE);
        assert_eq!(size(PAGE + 1, SPARE, 1 << 30, PAGE + 2), PAGE + 2);
        assert_eq!(size(PAGE + 1, PAGE - 1, 0, usize::MAX), PAGE + GRANULE);
        assert!(Request::new(usize::MAX, 256).is_none());
    }
}
