//! An upload that can be repeated, from pinned or pageable memory.

use std::sync::Arc;

use anyhow::Result;
use bufferry::{Literal, OwnedLiteral, ShapedBuffer, TransferManager};
use bufferry_benches::HostTree;

use crate::raw::Memory;

/// A tree in the kind of host memory that is to be timed.
pub enum Upload<'a> {
    Pinned(Arc<OwnedLiteral>),
    Pageable(Literal<'a>),
}

impl<'a> Upload<'a> {
    /// It serves every manager on the device of this one.
    pub fn new(tree: &'a HostTree, from: Memory, manager: &TransferManager) -> Result<Self> {
        Ok(match from {
            Memory::Pinned => Self::Pinned(Arc::new(tree.pinned(manager)?)),
            Memory::Pageable => Self::Pageable(tree.literal()?),
        })
    }

    /// Returns when the data has arrived.
    pub fn run(&self, manager: &TransferManager, to: &mut ShapedBuffer) -> Result<()> {
        let transfer = match self {
            Self::Pinned(pinned) => manager.to_device_into(Arc::clone(pinned), to)?,
            Self::Pageable(literal) => manager.to_device_into(literal, to)?,
        };
        Ok(transfer.wait()?)
    }
}
