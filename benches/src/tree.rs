//! A tree of host arrays, as a program that loads them one by one has it.

use anyhow::{Result, ensure};
use bufferry::{Literal, LiteralMut, OwnedLiteral, Shape, ShapedBuffer, TransferManager};

use crate::Bytes;

/// Noise for each leaf of a shape, each in an allocation of its own.
#[derive(Debug)]
pub struct HostTree {
    shape: Shape,
    /// The bytes of each leaf, in order.
    pub leaves: Vec<Bytes>,
}

impl HostTree {
    /// Different seeds give different bytes.
    pub fn random(shape: &Shape, seed: usize) -> Self {
        let len = |leaf: &Shape| leaf.as_array().map_or(0, |array| array.payload_byte_size());
        let seeds = seed * shape.leaf_count()..;
        let leaves =
            shape.leaves().iter().zip(seeds).map(|(leaf, seed)| Bytes::random(len(leaf), seed));
        Self { shape: shape.clone(), leaves: leaves.collect() }
    }

    /// The bytes in all leaves.
    pub fn bytes(&self) -> usize {
        self.leaves.iter().map(|leaf| leaf.len()).sum()
    }

    /// The tree as a source.
    pub fn literal(&self) -> Result<Literal<'_>> {
        Ok(Literal::from_bytes(&self.shape, self.leaves.iter().map(|leaf| &**leaf))?)
    }

    /// The tree as a destination.
    pub fn literal_mut(&mut self) -> Result<LiteralMut<'_>> {
        Ok(LiteralMut::from_bytes(&self.shape, self.leaves.iter_mut().map(|leaf| &mut **leaf))?)
    }

    /// A copy of the tree in pinned memory.
    pub fn pinned(&self, manager: &TransferManager) -> Result<OwnedLiteral> {
        let mut pinned = manager.pinned_literal(&self.shape)?;
        for (to, from) in pinned.leaves_mut().zip(&self.leaves) {
            to.into_bytes().copy_from_slice(from);
        }
        Ok(pinned)
    }

    /// Fails unless downloading `buffer` gives this tree's bytes.
    pub fn check(&self, manager: &TransferManager, buffer: &ShapedBuffer) -> Result<()> {
        let mut back = Self::random(&self.shape, 1000);
        manager.from_device_into(buffer, &mut back.literal_mut()?)?;
        let changed =
            self.leaves.iter().zip(&back.leaves).position(|(sent, back)| **sent != **back);
        ensure!(changed.is_none(), "leaf {changed:?} came back changed");
        Ok(())
    }
}
