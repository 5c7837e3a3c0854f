//! Finds the arrays of a pull's `out` that share bytes.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use bufferry::BufferView;

use crate::array::Array;
use crate::error::Result;
use crate::storage::Locked;

pub enum Sharing {
    /// For each array, the first one with just the same range of bytes, if that is an earlier one. Tied weights have this.
    Ties(Vec<Option<usize>>),
    /// The array at this position shares bytes with an earlier one in any other way.
    Overlap(usize),
}

impl Sharing {
    pub fn of(arrays: &[Array]) -> Result<Self> {
        let foreign = arrays.iter().map(Array::foreign_range).collect::<Result<Vec<_>>>()?;
        let locked = Locked::new(arrays.iter().map(|array| &*array.leaf))?;
        let (mut ties, mut firsts) = (Vec::new(), HashMap::new());
        let (mut positions, mut views) = (Vec::new(), Vec::new());
        for (position, array) in arrays.iter().enumerate() {
            let view = array.view_of(locked.buffer(&array.leaf))?;
            // Each import has a leaf of its own, so only addresses tell another library's arrays apart.
            let leaf = foreign[position].is_none().then_some(Arc::as_ptr(&array.leaf));
            let range = view.runs().next().filter(|&(_, len)| view.is_contiguous() && len > 0);
            let first =
                range.map(|(start, len)| *firsts.entry((leaf, start.0, len)).or_insert(position));
            ties.push(first.filter(|&first| first != position));
            if ties[position].is_none() {
                positions.push(position);
                views.push(view);
            }
        }
        if let Some([_, later]) = BufferView::find_overlap(&views) {
            return Ok(Self::Overlap(positions[later]));
        }

        // Runs can be many, so they are listed only if whole imports overlap.
        let mut seen = HashSet::new();
        let imports = positions.iter().filter(|&&at| seen.insert(Arc::as_ptr(&arrays[at].leaf)));
        if later_of_two(imports.filter_map(|&at| Some((foreign[at].clone()?, at)))).is_none() {
            return Ok(Self::Ties(ties));
        }
        let views = views.iter().zip(positions).filter(|(_, at)| foreign[*at].is_some());
        let runs = views.flat_map(|(view, at)| {
            view.runs().map(move |(start, len)| (start.0..start.0 + len as u64, at))
        });
        Ok(later_of_two(runs).map_or(Self::Ties(ties), Self::Overlap))
    }
}

/// Of two ranges that overlap, the higher of the positions that come with them.
fn later_of_two(ranges: impl Iterator<Item = (Range<u64>, usize)>) -> Option<usize> {
    let mut ranges = Vec::from_iter(ranges.filter(|(range, _)| !range.is_empty()));
    ranges.sort_by_key(|(range, _)| range.start);
    let pair = ranges.windows(2).find(|pair| pair[1].0.start < pair[0].0.end)?;
    Some(pair[0].1.max(pair[1].1))
}
