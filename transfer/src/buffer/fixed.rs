//! Memory that copies with fixed addresses use: a view's own, and its image in pinned memory.

use std::sync::Arc;

use bufferry_backend::{Address, MemoryKind};
use bufferry_shape::Shape;
use smallvec::SmallVec;

use super::hazards::{Definition, Hazards};
use super::{
    Blocks, BufferView, LeafMemory, LeafRegion, Placement, ShapedBuffer, slab, storage_for,
};
use crate::error::leaf_index;
use crate::{Error, Result};

/// Where a view's bytes are. It keeps that memory, so no other buffer can come to have its addresses.
pub(crate) struct Place {
    shape: Shape,
    addresses: SmallVec<[Address; 1]>,
    runs: Option<Arc<Placement>>,
    _memory: Blocks,
}

impl Place {
    /// Every leaf that has bytes must be in device memory.
    pub fn of(view: &BufferView<'_>) -> Result<Self> {
        check_not_taken(view)?;
        let is_on_host = |leaf: &LeafMemory| leaf.kind != MemoryKind::Device;
        if let Some(position) = view.memory().iter().position(is_on_host) {
            let leaf = &view.tree().leaves()[view.leaves().start + position];
            return Err(Error::InvalidUse(format!(
                "{} is in host memory, so no transfer can be bound to it",
                leaf.brief()
            )));
        }
        Ok(Self {
            shape: view.shape().clone(),
            addresses: view.addresses().collect(),
            runs: runs_of(view).cloned(),
            _memory: slab::blocks_of(&view.buffer().memory, view.leaves()),
        })
    }

    /// Refuses a view that has other bytes, or has them in another order.
    pub fn check(&self, view: &BufferView<'_>) -> Result<()> {
        check_not_taken(view)?;
        let is_same = *view.shape() == self.shape
            && view.addresses().eq(self.addresses.iter().copied())
            && runs_of(view) == self.runs.as_ref();
        if is_same {
            return Ok(());
        }
        Err(Error::InvalidUse(format!(
            "the transfer is bound to other memory than that of {view:?}; give it the buffer or the region that it was \
             bound to, or bind and capture anew"
        )))
    }
}

fn runs_of<'a>(view: &'a BufferView<'_>) -> Option<&'a Arc<Placement>> {
    view.leaf_region().and_then(|region| LeafRegion::runs(region))
}

fn check_not_taken(view: &BufferView<'_>) -> Result<()> {
    let hazards = view.buffer().hazards.lock();
    match view.leaves().find(|&leaf| hazards[leaf].is_taken()) {
        Some(leaf) => Err(Error::Taken { index: leaf_index(view.tree(), leaf) }),
        None => Ok(()),
    }
}

impl ShapedBuffer {
    /// Turns an idle array in host memory into a tree that nothing has written, whose leaves lie at `offsets` within
    /// it. They stay in that kind of memory, whatever `shape` says, so the result is not for users' hands.
    pub(crate) fn into_tree(self, shape: &Shape, offsets: &[usize]) -> Self {
        let whole = &self.memory[0];
        let place = |(leaf, &offset): (&Shape, &usize)| match storage_for(leaf) {
            Some((len, _)) => {
                assert!(offset + len <= whole.len);
                let memory =
                    LeafMemory { address: whole.address.offset(offset), len, ..whole.clone() };
                (memory, Hazards::new(Definition::Undefined))
            }
            None => (LeafMemory::default(), Hazards::new(Definition::Complete)),
        };
        let (memory, hazards) = shape.leaves().iter().zip(offsets).map(place).unzip();
        Self::from_parts(&self.device, shape.clone(), memory, hazards)
    }
}
