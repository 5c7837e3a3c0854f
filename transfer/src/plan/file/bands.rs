//! Cuts a tensor into the ranges of its file that are read or written.

use std::ops::Range;

use bufferry_shape::{ArrayShape, Pick};
use smallvec::SmallVec;

use super::Share;
use crate::{Result, StoredTensor};

/// Unwanted bytes are read too if they are fewer than this, since another call would cost more.
const SHORTEST_GAP: usize = 32 << 10;
/// Rows come in multiples of this, so that packed elements fill whole bytes on both sides.
const ROWS_TOGETHER: usize = 8;

/// A tensor's bands, in the order of the file.
///
/// Each is a box of the array: one index of each outer axis, a range of one axis, and all of the inner axes.
#[derive(Debug, Default)]
pub(crate) struct Bands {
    /// How many axes are outer. `None` if the one band is the whole tensor.
    depth: Option<usize>,
    elements: Vec<Range<usize>>,
}

/// One of them.
#[derive(Debug)]
pub(crate) struct Band {
    /// The indices of each axis. `None` if it is the whole tensor.
    pub indices: Option<SmallVec<[Range<usize>; 4]>>,
    /// Its elements as a host array of their own.
    pub array: ArrayShape,
}

/// An axis in the file's order, and the elements that one of its indices spans.
#[derive(Clone, Copy)]
struct Level {
    axis: usize,
    size: usize,
    inner: usize,
}

/// From the outermost axis to the innermost.
fn levels(array: &ArrayShape) -> SmallVec<[Level; 4]> {
    let mut inner = array.element_count();
    let level = |&axis: &usize| {
        let size = array.dimensions()[axis];
        inner /= size.max(1);
        Level { axis, size, inner }
    };
    array.layout().minor_to_major().iter().rev().map(level).collect()
}

impl Bands {
    /// Bands of at most `most_bytes` on the host, which hold all that `shares` take of a tensor.
    ///
    /// Where a share cannot be cut so, as a dynamic array cannot, all of it is in one band.
    pub fn cut(tensor: &StoredTensor, shares: &[&Share], most_bytes: usize) -> Self {
        let shares = Vec::from_iter(shares.iter().copied().filter(|share| share.has_bytes()));
        let Some(array) = tensor.shape().as_array() else { return Self::default() };
        if shares.is_empty() && (!tensor.has_checksum() || array.element_count() == 0) {
            return Self::default();
        }
        let all = 0..array.element_count();
        if array.rank() == 0 || !array.is_static() || shares.iter().any(|it| it.is_dynamic()) {
            return Self { depth: None, elements: vec![all] };
        }
        // A checksum is of all the bytes.
        let wanted = if tensor.has_checksum() { &[] } else { &shares[..] };
        let bands = Self::of_boxes(array, wanted, most_bytes);
        let suits = |position| {
            let Range { start, end } = bands.elements(position);
            let fits = |share: &&Share| {
                share.is_straight()
                    || bands.band(array, position).is_ok_and(|it| share.can_take(&it))
            };
            [start, end].iter().all(|at| (at % 8 * tensor.bits()).is_multiple_of(8))
                && shares.iter().all(fits)
        };
        if (0..bands.len()).all(suits) { bands } else { bands.joined(array) }
    }

    /// One band of whole rows that has all of these, and so all of every share.
    fn joined(&self, array: &ArrayShape) -> Self {
        let rows = ROWS_TOGETHER.saturating_mul(levels(array)[0].inner);
        let (start, end) = (self.elements[0].start, self.elements[self.len() - 1].end);
        let band = start - start % rows
            ..end.div_ceil(rows).saturating_mul(rows).min(array.element_count());
        Self { depth: Some(0), elements: vec![band] }
    }

    /// With no shares, all of the array is wanted.
    fn of_boxes(array: &ArrayShape, shares: &[&Share], most_bytes: usize) -> Self {
        let (levels, width) = (levels(array), array.element_type().byte_width());
        let wanted =
            levels.iter().map(|level| wanted(level, shares, SHORTEST_GAP / (level.inner * width)));
        let wanted = Vec::from_iter(wanted);
        let has_gap = |(level, wanted): (&Level, &Vec<Range<usize>>)| {
            let taken: usize = wanted.iter().map(Range::len).sum();
            (level.size - taken) * level.inner * width >= SHORTEST_GAP
        };
        let too_long = levels.iter().take_while(|level| level.inner * width > most_bytes).count();
        let depth = too_long.max(levels.iter().zip(&wanted).rposition(has_gap).unwrap_or(0));

        let mut starts = vec![0];
        for (level, wanted) in levels.iter().zip(&wanted).take(depth) {
            let within =
                |start| wanted.iter().cloned().flatten().map(move |at| start + at * level.inner);
            starts = starts.into_iter().flat_map(within).collect();
        }
        let inner = levels[depth].inner;
        let rows = match most_bytes / (inner * width) {
            few @ ..ROWS_TOGETHER => few,
            many => many - many % ROWS_TOGETHER,
        };
        let mut elements = Vec::new();
        for start in starts {
            for range in &wanted[depth] {
                let band =
                    |row: usize| start + row * inner..start + range.end.min(row + rows) * inner;
                elements.extend(range.clone().step_by(rows).map(band));
            }
        }
        Self { depth: Some(depth), elements }
    }

    pub fn len(&self) -> usize {
        self.elements.len()
    }

    pub fn elements(&self, position: usize) -> Range<usize> {
        self.elements[position].clone()
    }

    /// Where the file has each one's elements.
    pub fn bytes<'a>(&'a self, tensor: &'a StoredTensor) -> impl Iterator<Item = Range<u64>> {
        self.elements.iter().map(|elements| tensor.bytes_of(elements.clone()))
    }

    pub fn byte_count(&self, tensor: &StoredTensor) -> u64 {
        self.bytes(tensor).map(|bytes| bytes.end - bytes.start).sum()
    }

    /// `array` is that of the tensor.
    pub fn band(&self, array: &ArrayShape, position: usize) -> Result<Band> {
        let Some(depth) = self.depth else {
            return Ok(Band { indices: None, array: array.clone() });
        };
        let elements = self.elements(position);
        let mut indices: SmallVec<_> = array.dimensions().iter().map(|&size| 0..size).collect();
        for (at, Level { axis, size, inner }) in
            levels(array).into_iter().enumerate().take(depth + 1)
        {
            let first = elements.start / inner % size;
            indices[axis] = first..first + if at < depth { 1 } else { elements.len() / inner };
        }
        let sizes: SmallVec<[usize; 4]> = indices.iter().map(Range::len).collect();
        let array =
            ArrayShape::new(array.element_type(), sizes)?.with_layout(array.layout().clone())?;
        Ok(Band { indices: Some(indices), array })
    }
}

/// The indices of an axis that some share takes, in order, with gaps of up to `slack` indices filled in.
fn wanted(level: &Level, shares: &[&Share], slack: usize) -> Vec<Range<usize>> {
    let mut ranges = Vec::from_iter(shares.is_empty().then_some(0..level.size));
    for pick in shares.iter().map(|share| share.pick(level.axis)) {
        match *pick {
            Pick::Steps { start, len, step } if step - 1 <= slack => {
                ranges.push(start..pick.at(len - 1) + 1);
            }
            _ => ranges.extend((0..pick.len()).map(|at| pick.at(at)..pick.at(at) + 1)),
        }
    }
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, last| {
        let joins = next.start <= last.end + slack;
        if joins {
            last.end = last.end.max(next.end);
        }
        joins
    });
    ranges
}
