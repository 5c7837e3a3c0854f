//! `cancel`, for the transfers that a call has left running.

use std::sync::{Arc, Mutex};

use bufferry::DefinitionEvent;
use bufferry_ffi::sync::lock;
use pyo3::prelude::*;

use crate::array::Array;
use crate::error::Result;
use crate::part::Part;
use crate::tree::Tree;

/// A leaf's transfers from `non_blocking` calls, oldest first, each with the part that it writes.
#[derive(Default)]
pub struct Writes(Mutex<Vec<(Option<Arc<Part>>, DefinitionEvent)>>);

/// Lets `cancel` find the transfer that writes these arrays.
pub fn note<'a>(arrays: impl IntoIterator<Item = &'a Array>, transfer: &DefinitionEvent) {
    for array in arrays {
        let mut writes = lock(&array.leaf.writes.0);
        // Only when the list is full, so that many writes stay linear.
        if writes.len() == writes.capacity() {
            writes.retain(|(_, earlier)| earlier.status().is_none());
        }
        writes.push((array.part.clone(), transfer.clone()));
    }
}

#[pyfunction]
pub fn cancel(tree: &Bound<'_, PyAny>) -> Result<()> {
    let arrays = Tree::new(tree)?.try_map(Array::of)?;
    tree.py().detach(|| {
        let mut transfers = Vec::new();
        for Array { leaf, part } in &arrays {
            let buffer = leaf.storage.lock()?;
            // The latest first, or it could start in the place of an earlier one.
            for (written, transfer) in lock(&leaf.writes.0).iter().rev() {
                if leaf.overlap(&buffer, written.as_deref(), part.as_deref())? {
                    transfers.push(transfer.clone());
                }
            }
        }
        transfers.iter().for_each(DefinitionEvent::cancel);
        Ok(())
    })
}
