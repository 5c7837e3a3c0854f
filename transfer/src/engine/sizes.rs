//! How a transfer is cut up, and how many threads work on it.

use crate::{StreamPolicy, TransferOptions};

/// A lane gets at least this many chunks, so that filling one overlaps with sending another.
const CHUNKS_PER_LANE: usize = 4;
/// Each lane can have one chunk on the bus while it works on another.
pub(super) const SLOTS_PER_LANE: usize = 2;
/// The pieces of pinned memory in flight. The others keep the bus busy while the host replaces one.
const PIECES_IN_FLIGHT: usize = 4;

#[derive(Clone, Copy, Debug)]
pub(super) struct Sizes {
    /// Below this a chunk's calls cost more than the overlap saves. A transfer that fits one is *small*.
    pub shortest_chunk: usize,
    longest_chunk: usize,
    /// The staging that one transfer has in flight: half of a ring.
    staging: usize,
    pub most_lanes: usize,
    /// The most pinned memory in one submission.
    pub piece: usize,
}

impl Sizes {
    pub fn new(options: &TransferOptions, staging: usize) -> Self {
        let longest_chunk = options.chunk();
        let shortest_chunk =
            power_of_two_below(options.lane_bytes / CHUNKS_PER_LANE).min(longest_chunk);
        let most_lanes = options.thread_count().min(staging / SLOTS_PER_LANE / shortest_chunk);
        let piece = match options.policy {
            StreamPolicy::Pooled => options.in_flight_bytes / PIECES_IN_FLIGHT,
            // The user has asked for copies in the order of their calls, so nothing is to get in between.
            _ => usize::MAX,
        };
        Self { shortest_chunk, longest_chunk, staging, most_lanes, piece }
    }

    /// Whether a transfer is too short for a second lane, and fits one slot.
    #[inline]
    pub fn fits_one_slot(&self, bytes: usize) -> bool {
        bytes < 2 * CHUNKS_PER_LANE * self.shortest_chunk && bytes <= self.longest_chunk
    }

    pub fn lanes_for(&self, staged_bytes: usize) -> usize {
        (staged_bytes / CHUNKS_PER_LANE / self.shortest_chunk).clamp(1, self.most_lanes)
    }

    /// It is at least `wanted`, if the staging has room for that.
    ///
    /// A chunk with gaps takes more calls of the driver, so there a lane gets one long slot in place of two.
    pub fn chunk_for(&self, bytes: usize, wanted: usize, has_gaps: bool) -> usize {
        let (lanes, slots) = (self.lanes_for(bytes), if has_gaps { 1 } else { SLOTS_PER_LANE });
        let wanted = wanted.min(self.longest_chunk).next_power_of_two();
        let chunk = (bytes / CHUNKS_PER_LANE / lanes).max(wanted).min(self.staging / slots / lanes);
        power_of_two_below(chunk).clamp(self.shortest_chunk, self.longest_chunk)
    }

    /// The chunk of a transfer of files, of which each lane has two slots.
    #[cfg(feature = "checkpoint")]
    pub fn file_chunk(&self) -> usize {
        power_of_two_below(self.staging / SLOTS_PER_LANE / self.most_lanes).min(self.longest_chunk)
    }

    /// The most pinned memory that one kernel moves, and so the most scratch memory that a transfer has. The bus rests
    /// while a kernel runs, so such a piece is twice as long as a plain one.
    pub fn scratch(&self) -> usize {
        2 * power_of_two_below(self.piece.min(self.longest_chunk))
    }

    /// The most pinned memory that one transfer has in flight.
    pub fn direct_in_flight(&self) -> usize {
        self.piece.saturating_mul(PIECES_IN_FLIGHT)
    }
}

/// Such chunks fill the ring's without a gap.
fn power_of_two_below(bytes: usize) -> usize {
    1 << bytes.max(1).ilog2()
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn chunks_shrink_and_lanes_leave_with_the_transfer() {
        let sizes = Sizes::new(&TransferOptions::default().threads(8), 16 * MIB);
        let cut = |bytes| (sizes.lanes_for(bytes), sizes.chunk_for(bytes, 0, false));
        let expected = [(1, MIB / 4), (1, MIB / 4), (4, MIB / 4), (8, MIB / 2), (8, MIB)];
        assert_eq!([0, MIB, 4 * MIB, 16 * MIB, 256 * MIB].map(cut), expected);
        assert_eq!(sizes.chunk_for(16 * MIB, MIB - 1, false), MIB);
        assert_eq!(sizes.chunk_for(256 * MIB, 0, true), 2 * MIB);
    }

    #[test]
    fn every_lane_has_room_for_its_slots() {
        for (staging, threads) in [(8 << 10, 8), (100_000, 3), (64 * MIB, 1), (64 * MIB, 1000)] {
            let options = TransferOptions::default().staging_bytes(staging).threads(threads);
            let sizes = Sizes::new(&options, staging / 4);
            for bytes in (0..40).flat_map(|shift| [1 << shift, 3 << shift]) {
                assert!(
                    SLOTS_PER_LANE * sizes.lanes_for(bytes) * sizes.chunk_for(bytes, bytes, false)
                        <= staging / 4
                );
            }
        }
    }
}
