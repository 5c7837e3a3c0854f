//! Finds shared bytes among many views.

use std::collections::HashMap;
use std::ptr;

use super::{BufferView, LeafRegion};

impl BufferView<'_> {
    /// The positions of two views that [overlap](Self::overlaps), if any do. It does not compare every pair.
    #[doc(hidden)]
    pub fn find_overlap(views: &[Self]) -> Option<[usize; 2]> {
        let mut by_leaf = HashMap::<_, Vec<usize>>::new();
        for (position, view) in views.iter().enumerate() {
            let region = view.leaf_region();
            if region.is_some_and(|region| region.footprint.cover.is_empty()) {
                continue;
            }
            for leaf in view.leaves().filter(|&leaf| view.buffer.memory[leaf].len > 0) {
                let earlier = by_leaf.entry((ptr::from_ref(view.buffer), leaf)).or_default();
                // A whole leaf overlaps any part of itself.
                if let Some(&first) = earlier.first()
                    && region.and(views[first].leaf_region()).is_none()
                {
                    return Some([first, position]);
                }
                earlier.push(position);
            }
        }
        let within_leaf = |positions: &Vec<usize>| {
            let regions = positions.iter().filter_map(|&position| views[position].leaf_region());
            let regions = Vec::from_iter(regions.map(|region| &**region));
            Some(LeafRegion::find_overlap(&regions)?.map(|found| positions[found]))
        };
        by_leaf.values().filter(|positions| positions.len() > 1).filter_map(within_leaf).min()
    }
}
