//! `cancel`, for the transfers that a call has left running.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use bufferry::DefinitionEvent;
use bufferry_ffi::sync::lock;
use pyo3::prelude::*;

use crate::array::Array;
use crate::error::Result;
use crate::part::Part;
use crate::tree::Tree;

/// A leaf's writes from `non_blocking` calls.
#[derive(Default)]
pub struct Writes(Mutex<Vec<Write>>);

struct Write {
    /// Later writes have greater numbers, across all leaves.
    number: u64,
    part: Option<Arc<Part>>,
    steps: Arc<[DefinitionEvent]>,
}

/// Lets `cancel` find the transfer that writes these arrays.
pub fn note<'a>(arrays: impl IntoIterator<Item = &'a Array>, transfer: &DefinitionEvent) {
    note_steps(arrays, || Arc::new([transfer.clone()]));
}

/// As [`note`], for a write that takes several transfers. They are cancelled together, in this order.
pub fn note_steps<'a>(
    arrays: impl IntoIterator<Item = &'a Array>,
    steps: impl FnOnce() -> Arc<[DefinitionEvent]>,
) {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    let shared = LazyCell::new(|| (COUNT.fetch_add(1, Ordering::Relaxed), steps()));
    for array in arrays {
        let mut writes = lock(&array.leaf.writes.0);
        // Only when the list is full, and then with room for as many again, so that many writes stay linear.
        if writes.len() == writes.capacity() {
            writes.retain(|write| write.steps.iter().any(|step| step.status().is_none()));
            let kept = writes.len();
            writes.reserve(kept);
        }
        let (number, steps) = shared.clone();
        writes.push(Write { number, part: array.part.clone(), steps });
    }
}

#[pyfunction]
pub fn cancel(tree: &Bound<'_, PyAny>) -> Result<()> {
    let arrays = Tree::new(tree)?.try_map(Array::of)?;
    tree.py().detach(|| {
        let mut found = BTreeMap::new();
        for Array { leaf, part } in &arrays {
            let buffer = leaf.storage.lock()?;
            for write in lock(&leaf.writes.0).iter() {
                if leaf.overlap(&buffer, write.part.as_deref(), part.as_deref())? {
                    found.insert(write.number, Arc::clone(&write.steps));
                }
            }
        }
        // The latest first, or it could start in the place of an earlier one.
        found.values().rev().flat_map(|steps| steps.iter()).for_each(DefinitionEvent::cancel);
        Ok(())
    })
}
