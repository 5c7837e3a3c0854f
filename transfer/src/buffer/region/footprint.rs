//! Exactly which of a leaf's bytes a region has.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;
use std::sync::Arc;

use bufferry_shape::{ArrayShape, Pick, Picks};
use smallvec::{SmallVec, smallvec};

use super::Placement;

/// A set of bytes. A window is never written out as ranges, since it may have one for each element.
#[derive(Clone, Debug)]
pub(crate) struct Footprint {
    /// From its first byte to past its last.
    pub cover: Range<usize>,
    form: Form,
}

#[derive(Clone, Debug)]
enum Form {
    Solid,
    /// In order, and with no byte twice.
    Ranges(Arc<[Range<usize>]>),
    Window(Arc<Window>),
}

#[derive(Debug)]
struct Window {
    /// The array that it is a window of, its start, and the sorted indices of each of its axes.
    of: (ArrayShape, usize),
    picks: Picks,
    /// It keeps its tiles, and they hold more than the picked elements.
    has_padding: bool,
    origin: usize,
    unit: usize,
    /// The same bytes as units, in the order of their addresses.
    unit_picks: Picks,
    levels: Vec<Level>,
}

/// One digit of the index on one of the units' axes. Each level lies within one step of the level before it.
#[derive(Debug)]
struct Level {
    axis: usize,
    weight: usize,
    radix: usize,
    stride: usize,
}

impl Footprint {
    pub fn solid(cover: Range<usize>) -> Self {
        Self { cover, form: Form::Solid }
    }

    /// Ranges that are in order and do not overlap.
    pub fn of_ranges(ranges: Vec<Range<usize>>) -> Self {
        let cover = ranges.first().zip(ranges.last()).map_or(0..0, |(a, b)| a.start..b.end);
        Self {
            cover,
            form: if ranges.len() > 1 { Form::Ranges(ranges.into()) } else { Form::Solid },
        }
    }

    /// The bytes of `units`, which are the sorted `picks` of an array at `start`. `None` if an axis's tiles are not
    /// in the order of their indices.
    pub(super) fn window(
        (array, start): (&ArrayShape, usize),
        picks: Picks,
        has_padding: bool,
        units: &Placement,
    ) -> Option<Self> {
        let mut levels = Vec::new();
        for (axis, along) in units.axes.iter().enumerate() {
            let digits = along.tiles.iter().map(|digit| (digit.radix, digit.stride));
            let (first, mut weight) = (levels.len(), 1);
            for (radix, stride) in digits.chain([(usize::MAX, along.stride)]) {
                levels.push(Level { axis, weight, radix, stride: stride as usize });
                weight = weight.saturating_mul(radix);
            }
            if !levels[first..].is_sorted_by_key(|level| level.stride) {
                return None;
            }
        }
        levels.sort_by_key(|level| Reverse(level.stride));
        let window = Window {
            of: (array.clone(), start),
            picks,
            has_padding,
            origin: units.origin as usize,
            unit: units.unit,
            unit_picks: units.axes.iter().map(|axis| axis.pick.clone()).collect(),
            levels,
        };
        let reach = units.reach();
        let cover = reach.start as usize..reach.end as usize;
        let form = if units.axes.is_empty() { Form::Solid } else { Form::Window(Arc::new(window)) };
        Some(Self { cover, form })
    }

    /// Whether it is all of a leaf of `len` bytes.
    pub fn is_all(&self, len: usize) -> bool {
        matches!(self.form, Form::Solid) && self.cover == (0..len)
    }

    /// Its first run of bytes from `from` on. Two runs may touch.
    fn next(&self, from: usize) -> Option<Range<usize>> {
        let run = match &self.form {
            _ if from >= self.cover.end => return None,
            Form::Solid => self.cover.clone(),
            Form::Ranges(ranges) => ranges[ranges.partition_point(|run| run.end <= from)].clone(),
            Form::Window(window) => {
                window.seek(0, window.origin, &mut smallvec![0; window.unit_picks.len()], from)?
            }
        };
        Some(run.start.max(from)..run.end).filter(|run| !run.is_empty())
    }

    /// The first run from `from` on that both have.
    fn next_shared(&self, other: &Self, mut from: usize) -> Option<Range<usize>> {
        loop {
            let ours = self.next(from)?;
            let theirs = other.next(ours.start)?;
            if theirs.start < ours.end {
                return Some(theirs.start..theirs.end.min(ours.end));
            }
            from = theirs.start;
        }
    }

    /// The picks of both, axis by axis, if they are windows of one array. That saves a walk over their runs.
    fn axes_with<'a>(
        &'a self,
        other: &'a Self,
    ) -> Option<impl Iterator<Item = (&'a Pick, &'a Pick)>> {
        let (Form::Window(ours), Form::Window(theirs)) = (&self.form, &other.form) else {
            return None;
        };
        (ours.of == theirs.of).then(|| ours.picks.iter().zip(&theirs.picks))
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let start = self.cover.start.max(other.cover.start);
        start < self.cover.end.min(other.cover.end)
            && match self.axes_with(other) {
                Some(mut axes) => axes.all(|(ours, theirs)| share_an_index(ours, theirs)),
                None => self.next_shared(other, start).is_some(),
            }
    }

    fn has_padding(&self) -> bool {
        matches!(&self.form, Form::Window(window) if window.has_padding)
    }

    /// Whether both have the same bytes.
    pub fn is(&self, other: &Self) -> bool {
        self.contains(other) && other.contains(self)
    }

    pub fn contains(&self, other: &Self) -> bool {
        if self.cover.start > other.cover.start || self.cover.end < other.cover.end {
            return false;
        }
        match self.axes_with(other) {
            _ if matches!(self.form, Form::Solid) => true,
            Some(_) if other.has_padding() && !self.has_padding() => false,
            Some(mut axes) => axes.all(|(ours, theirs)| has_all(ours, theirs)),
            None => other.shared_outside(other, &[self]).next().is_none(),
        }
    }

    /// The positions of two that share a byte, if any do. It walks all of their runs, in the order of their addresses.
    pub fn find_overlap(all: &[&Self]) -> Option<[usize; 2]> {
        let mut ahead: BinaryHeap<_> =
            (0..all.len()).filter_map(|it| next_of(all, it, 0)).collect();
        while let Some(Reverse((_, end, first))) = ahead.pop() {
            match ahead.peek() {
                Some(&Reverse((start, _, second))) if start < end => {
                    return Some([first.min(second), first.max(second)]);
                }
                _ => ahead.extend(next_of(all, first, end)),
            }
        }
        None
    }

    /// The runs that both have, and that none of `holes` has.
    pub fn shared_outside<'a>(
        &'a self,
        other: &'a Self,
        holes: &'a [&'a Self],
    ) -> impl Iterator<Item = Range<usize>> {
        let mut from = self.cover.start.max(other.cover.start);
        let mut ahead: BinaryHeap<_> =
            (0..holes.len()).filter_map(|hole| next_of(holes, hole, from)).collect();
        std::iter::from_fn(move || {
            loop {
                let mut run = self.next_shared(other, from)?;
                match ahead.peek() {
                    Some(&Reverse((start, end, hole))) if start <= run.start => {
                        from = end.max(run.start);
                        ahead.pop();
                        ahead.extend(next_of(holes, hole, from));
                    }
                    hole => {
                        run.end = hole.map_or(run.end, |Reverse((start, ..))| run.end.min(*start));
                        from = run.end;
                        return Some(run);
                    }
                }
            }
        })
    }
}

/// The next run of one of several, as an entry of a heap that gives the lowest first.
fn next_of(
    all: &[&Footprint],
    which: usize,
    from: usize,
) -> Option<Reverse<(usize, usize, usize)>> {
    all[which].next(from).map(|run| Reverse((run.start, run.end, which)))
}

impl Window {
    /// The first run that ends after `from`, among those at `base` whose higher digits add up to `indices`.
    fn seek(
        &self,
        depth: usize,
        base: usize,
        indices: &mut SmallVec<[usize; 4]>,
        from: usize,
    ) -> Option<Range<usize>> {
        let Some(&Level { axis, weight, radix, stride }) = self.levels.get(depth) else {
            return Some(base..base + self.unit).filter(|run| run.end > from);
        };
        let (pick, higher) = (&self.unit_picks[axis], indices[axis]);
        let mut digit = from.saturating_sub(base) / stride;
        loop {
            let index = next_index(pick, digit.checked_mul(weight)?.checked_add(higher)?)?;
            digit = Some((index - higher) / weight).filter(|digit| *digit < radix)?;
            indices[axis] = higher + digit * weight;
            let found = self.seek(depth + 1, base + digit * stride, indices, from);
            indices[axis] = higher;
            match (found, pick) {
                // A row of a tile is one run.
                (Some(run), Pick::Steps { start, len, step: 1 }) if stride == self.unit => {
                    let count = (start + len - index).div_ceil(weight).min(radix - digit);
                    return Some(run.start..run.start + count * stride);
                }
                (Some(run), _) => return Some(run),
                (None, _) => digit += 1,
            }
        }
    }
}

/// The first index of a sorted pick that is at least `least`.
fn next_index(pick: &Pick, least: usize) -> Option<usize> {
    let position = match pick {
        Pick::Steps { start, step, .. } => least.saturating_sub(*start).div_ceil(*step),
        Pick::List(indices) => indices.partition_point(|index| *index < least),
    };
    (position < pick.len()).then(|| pick.at(position))
}

fn share_an_index(ours: &Pick, theirs: &Pick) -> bool {
    if let (Pick::Steps { start: a, step: m, .. }, Pick::Steps { start: b, step: n, .. }) =
        (ours, theirs)
        && !a.abs_diff(*b).is_multiple_of(gcd(*m, *n))
    {
        return false;
    }
    let mut least = 0;
    while let Some(index) = next_index(ours, least) {
        match next_index(theirs, index) {
            Some(next) if next == index => return true,
            Some(next) => least = next,
            None => break,
        }
    }
    false
}

fn has_all(ours: &Pick, theirs: &Pick) -> bool {
    let has = |position| next_index(ours, theirs.at(position)) == Some(theirs.at(position));
    let last = theirs.len() - 1;
    match (ours, theirs) {
        (Pick::Steps { .. }, Pick::Steps { .. }) => [0, last.min(1), last].into_iter().all(has),
        _ => (0..=last).all(has),
    }
}

pub(crate) fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
