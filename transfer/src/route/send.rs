//! Sends batches to the device: each slot is filled while the ones before it are on the bus.

use super::{Batch, Flight};
use crate::Result;
use crate::plan::{Direction, LeafCopy};

const UP: Direction = Direction::ToDevice;

impl Flight {
    /// Issues `copies`, which were cut into `batches`, as part of a transfer of `total` bytes.
    /// On return, only host memory that went by direct DMA is still in use.
    ///
    /// # Safety
    /// The flight has been admitted for these batches. The copies' host side is alive and unchanged until this
    /// returns, and until [`last`](Self::last) is reached where it is used directly.
    pub async unsafe fn send(
        &mut self,
        copies: &[LeafCopy],
        batches: &[Batch],
        total: usize,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.run_unstreamed(UP, copies, total) }?;
        if self.works_in_place() {
            return Ok(());
        }
        for (position, batch) in batches.iter().enumerate() {
            if position > 0 {
                self.pace.breathe().await;
            }
            let mut slot = None;
            if batch.staged > 0 {
                let slot = slot.insert(self.take_slot(UP, batch.staged).await?).address();
                let _sample = self.core.up.cost.sample_batch(copies, batch);
                // SAFETY: the slot is ours, and the caller vouches for the host side.
                unsafe { self.cpu(UP, total).through_slot(batch, copies, slot) }?;
            }
            // SAFETY: the caller's promise.
            unsafe { self.submit_batch(UP, batch, slot.as_mut()) }?;
        }
        Ok(())
    }
}
