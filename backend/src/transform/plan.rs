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
    unit: Unit,
    /// Innermost first, and never empty.
    loops: Loops,
    /// The loop that launches share out. Those before it are the kernel's, and those after it make more blocks.
    cut: usize,
    /// How many of that loop's steps a launch takes.
    piece: usize,
}

/// The work of one launch.
#[derive(Debug)]
pub(crate) struct Part<'a> {
    pub unit: Unit,
    /// Innermost first. Their counts multiply to at most [`MAX_UNITS`], and all but the last are two or more.
    pub loops: &'a [Loop],
    /// The addresses of each block's first unit, in the source and in the destination.
    pub starts: &'a [[u64; 2]],
}

impl<'a> Plan<'a> {
    pub fn new(transform: &'a Transform) -> Self {
        Self::with_limit(transform, MAX_UNITS)
    }

    fn with_limit(transform: &'a Transform, max_units: usize) -> Self {
        let mut loops: Loops =
            transform.loops.iter().copied().filter(|each| each.count != 1).collect();
        loops.sort_unstable_by_key(|each| each.to.unsigned_abs());
        let mut unit = match transform.unit {
            Unit::Cast { from, to } if from == to => Unit::Bytes(from.width()),
            unit => unit,
        };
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
        let (mut cut, mut piece) = (0, max_units);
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

    pub fn try_for_each_part<E>(
        &self,
        mut visit: impl FnMut(&Part) -> Result<(), E>,
    ) -> Result<(), E> {
        const MOST: usize = Transform::BLOCKS_PER_LAUNCH;
        let (whole, blocks) = (self.loops[self.cut].count, self.block_count());
        let (mut loops, mut starts) = (Loops::from(&self.loops[..=self.cut]), [[0; 2]; MOST]);
        for step in (0..whole).step_by(self.piece) {
            loops[self.cut].count = self.piece.min(whole - step);
            for first in (0..blocks).step_by(MOST) {
                let starts = &mut starts[..MOST.min(blocks - first)];
                for (start, block) in starts.iter_mut().zip(first..) {
                    *start = self.start(block, step);
                }
                visit(&Part { unit: self.unit, loops: &loops, starts })?;
            }
        }
        Ok(())
    }

    /// Where a block is after so many steps of the loop that is cut.
    fn start(&self, block: usize, step: usize) -> [u64; 2] {
        let Transform { from, to, blocks, .. } = self.transform;
        let (offsets, mut rest) = (blocks[block % blocks.len()], block / blocks.len());
        let start = [from.shifted(offsets[0]).0, to.shifted(offsets[1]).0];
        let mut start = self.loops[self.cut].advance(start, step);
        for outer in &self.loops[self.cut + 1..] {
            start = outer.advance(start, rest % outer.count);
            rest /= outer.count;
        }
        start
    }

    fn block_count(&self) -> usize {
        let outer = self.loops[self.cut + 1..].iter().map(|each| each.count);
        outer.fold(self.transform.blocks.len(), usize::saturating_mul)
    }
}

impl Loop {
    fn advance(self, [from, to]: [u64; 2], steps: usize) -> [u64; 2] {
        [(from, self.from), (to, self.to)]
            .map(|(start, stride)| start.wrapping_add((stride as u64).wrapping_mul(steps as u64)))
    }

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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Address;

    fn copy(len: usize, loops: &[(usize, isize, isize)], blocks: Vec<[isize; 2]>) -> Transform {
        let loops = loops.iter().map(|&(count, from, to)| Loop { count, from, to }).collect();
        let (from, to) = (Address(1 << 40), Address(1 << 41));
        Transform { from, to, unit: Unit::Bytes(len), loops, blocks }
    }

    /// The source and destination of every byte.
    fn bytes(Part { unit, loops, starts }: &Part) -> Vec<[u64; 2]> {
        let run = Loop { count: unit.widths()[0], from: 1, to: 1 };
        loops.iter().chain([&run]).fold(starts.to_vec(), |starts, each| {
            let steps = |start| (0..each.count).map(move |step| each.advance(start, step));
            starts.into_iter().flat_map(steps).collect()
        })
    }

    #[test]
    fn loops_merge_and_the_unit_is_as_wide_as_alignment_allows() {
        let plan = |len, loops: &[_], block| {
            let transform = copy(len, loops, vec![[0, 0], block]);
            let Plan { unit, loops, .. } = Plan::new(&transform);
            (unit.widths()[0], loops.iter().map(|each| each.count).collect::<Vec<_>>())
        };
        let dense = [(5, 32, 32), (1, 3, 7), (8, 4, 4)];
        assert_eq!(plan(4, &dense, [1600, 160]), (16, vec![10]));
        assert_eq!(plan(4, &dense, [1602, 160]), (2, vec![80]));
        assert_eq!(plan(24, &[(3, -48, 24)], [0, 72]), (8, vec![3, 3]));
        assert_eq!(plan(4, &[(5, 4, 28), (7, 20, 4)], [0, 140]), (4, vec![7, 5]));
        assert_eq!(plan(16, &[], [16, 16]), (16, vec![1]));
    }

    #[test]
    fn the_parts_move_each_byte_once_however_they_are_cut() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let (len, mut loops) = (random.usize(1..7), Vec::new());
            let mut span = len as isize;
            for _ in 0..random.usize(0..5) {
                let count = random.usize(1..6);
                let from = if random.bool() { span } else { random.isize(-99..99) };
                loops.push((count, from, span));
                span *= count as isize;
            }
            let blocks = (0..random.isize(1..4)).map(|at| [at * 6, at * span]).collect();
            let (transform, limit) = (copy(len, &loops, blocks), random.usize(1..20));
            let (plan, mut moved, mut parts) = (Plan::with_limit(&transform, limit), vec![], 0);
            let Ok(()) = plan.try_for_each_part(|part| {
                assert!(part.loops.iter().map(|each| each.count).product::<usize>() <= limit);
                moved.extend(bytes(part));
                parts += 1;
                Ok::<_, std::convert::Infallible>(())
            });
            let Transform { from, to, unit, loops, blocks } = &transform;
            let start = |block: &[isize; 2]| [from.shifted(block[0]).0, to.shifted(block[1]).0];
            let starts: Vec<_> = blocks.iter().map(start).collect();
            let mut expected = bytes(&Part { unit: *unit, loops, starts: &starts });
            moved.sort_unstable();
            expected.sort_unstable();
            assert_eq!((moved, parts), (expected, plan.launch_count()), "{transform:?}");
        }
    }
}
