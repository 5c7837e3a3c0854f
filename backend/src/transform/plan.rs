//! Puts a transform into the form that suits one thread for each unit, and cuts it into launches.

use smallvec::SmallVec;

use super::{Loop, Transform, Unit};

/// The most that one thread loads or stores at once.
const WIDEST_UNIT: usize = 16;
/// The most units of one block in one launch, so that the kernel counts in 32 bits.
const MAX_UNITS: usize = 1 << 31;

type Loops = SmallVec<[Loop; 6]>;

/// A transform whose loops are merged, and ordered so that neighbouring threads write neighbouring units.
#[derive(Debug)]
pub(crate) struct Plan<'a> {
    transform: &'a Transform,
    /// A cast, or a run that is a power of two long and aligned to its length.
    pub unit: Unit,
    /// Innermost first, and never empty.
    loops: Loops,
    /// The loop that launches share out. Those before it are the kernel's, and those after it make more blocks.
    cut: usize,
    /// How many of that loop's steps a launch takes.
    piece: usize,
}

impl<'a> Plan<'a> {
    pub fn new(transform: &'a Transform) -> Self {
        let mut loops: Loops =
            transform.loops.iter().copied().filter(|each| each.count != 1).collect();
        loops.sort_unstable_by_key(|each| each.to.unsigned_abs());
        let mut unit = transform.unit;
        if let Unit::Bytes(len) = unit {
            // A run is a loop over bytes, which merges like any other.
            loops.insert(0, Loop { count: len, from: 1, to: 1 });
        }
        loops.dedup_by(|outer, inner| inner.absorb(*outer));
        if let Unit::Bytes(_) = unit {
            let bits = |side| offset_bits(transform, &loops[1..], side);
            let width = 1 << (bits(0) | bits(1) | loops[0].count | WIDEST_UNIT).trailing_zeros();
            unit = Unit::Bytes(width);
            loops[0] =
                Loop { count: loops[0].count / width, from: width as isize, to: width as isize };
            loops.retain(|each| each.count != 1);
        }
        if loops.is_empty() {
            loops.push(Loop { count: 1, from: 0, to: 0 });
        }
        let (mut cut, mut piece) = (0, MAX_UNITS);
        while cut + 1 < loops.len() && (1..=piece).contains(&loops[cut].count) {
            piece /= loops[cut].count;
            cut += 1;
        }
        Self { transform, unit, loops, cut, piece }
    }

    pub fn launch_count(&self) -> usize {
        let pieces = self.loops[self.cut].count.div_ceil(self.piece);
        pieces.saturating_mul(self.block_count().div_ceil(Transform::BLOCKS_PER_LAUNCH))
    }

    fn block_count(&self) -> usize {
        let outer = self.loops[self.cut + 1..].iter().map(|each| each.count);
        outer.fold(self.transform.blocks.len(), usize::saturating_mul)
    }
}

impl Loop {
    /// Takes in the loop around it, if that only carries on where this one ends.
    fn absorb(&mut self, outer: Self) -> bool {
        let span = |stride: isize| stride.checked_mul(self.count.try_into().ok()?);
        let carries_on = span(self.from) == Some(outer.from) && span(self.to) == Some(outer.to);
        let count = self.count.checked_mul(outer.count).filter(|_| carries_on);
        count.inspect(|&count| self.count = count).is_some()
    }
}

/// The union of the bits of one side's block addresses and strides. Its lowest is their common alignment.
fn offset_bits(transform: &Transform, loops: &[Loop], side: usize) -> usize {
    let base = [transform.from, transform.to][side].0 as usize;
    let starts = transform.blocks.iter().map(|block| base.wrapping_add_signed(block[side]));
    let strides = loops.iter().map(|each| [each.from, each.to][side] as usize);
    starts.chain(strides).fold(0, |bits, more| bits | more)
}
