//! Brings batches from the device: later ones are on the bus while the oldest is drained.

use std::collections::VecDeque;

use bufferry_backend::Address;

use super::ring::Slot;
use super::{Batch, Flight};
use crate::Result;
use crate::order::{Issued, Promise};
use crate::plan::{Direction, LeafCopy};

const DOWN: Direction = Direction::FromDevice;

#[derive(Debug)]
pub(crate) struct Fetcher<'a> {
    unissued: &'a [Batch],
    window: VecDeque<(Arrival<'a>, Issued)>,
    /// There may be a producer for each leaf, so they are asked for the first batch alone.
    producers_succeeded: bool,
}

/// A batch, and the slot that holds its bytes for as long as this lasts.
#[derive(Debug)]
pub(crate) struct Arrival<'a> {
    pub batch: &'a Batch,
    slot: Option<Slot>,
}

impl Arrival<'_> {
    pub fn slot(&self) -> Address {
        self.slot.as_ref().map_or(Address::default(), Slot::address)
    }
}

impl<'a> Fetcher<'a> {
    pub fn new(batches: &'a [Batch]) -> Self {
        Self { unissued: batches, window: VecDeque::new(), producers_succeeded: false }
    }

    /// Issues as many batches as there is room for, and says whether that was the last of them.
    ///
    /// # Safety
    /// As [`Flight::submit_batch`], for all the batches.
    pub async unsafe fn fill_window(&mut self, flight: &mut Flight) -> Result<bool> {
        let room = flight.core.down.ring.half();
        while let Some((batch, rest)) = self.unissued.split_first() {
            let mut slot = if batch.staged == 0 {
                None
            } else if self.window.is_empty() {
                Some(flight.take_slot(DOWN, batch.staged).await?)
            } else if self.window.len() >= room && !flight.has_reserved_slots() {
                return Ok(false);
            } else {
                // Waiting for the ring now could mean waiting for our own slots.
                let Some(slot) = flight.try_take_slot(DOWN, batch.staged)? else {
                    return Ok(false);
                };
                Some(slot)
            };
            // SAFETY: the caller's promise.
            unsafe { flight.submit_batch(DOWN, batch, slot.as_mut()) }?;
            self.window.extend(
                flight.issued.last().map(|issued| (Arrival { batch, slot }, issued.clone())),
            );
            self.unissued = rest;
        }
        Ok(true)
    }

    /// Waits for the oldest batch. It gives no bytes of a producer that failed.
    pub async fn next(&mut self, flight: &Flight) -> Result<Option<Arrival<'a>>> {
        let Some((arrival, issued)) = self.window.pop_front() else { return Ok(None) };
        let copied = issued.outcome(flight.pace).await;
        // A lost device may leave a producer without an outcome, so only a sound copy waits for one.
        match copied {
            Ok(()) if self.producers_succeeded => {}
            Ok(()) => flight.gate.producers_outcome(flight.pace).await?,
            Err(error) => return flight.gate.check_producers().and(Err(error)),
        }
        self.producers_succeeded = true;
        Ok(Some(arrival))
    }
}

impl Flight {
    /// Runs `copies`, which were cut into `batches`, to their end. `read` is recorded once the last is issued.
    ///
    /// # Safety
    /// The flight has been admitted for these batches. The copies' host side is alive and the transfer's alone
    /// until this returns, and until [`last`](Self::last) is reached where it is used directly.
    pub async unsafe fn fetch(
        &mut self,
        copies: &[LeafCopy],
        batches: &[Batch],
        mut read: Option<&Promise>,
    ) -> Result<()> {
        let total = copies.iter().map(|copy| copy.len).sum();
        if self.works_in_place() || copies.iter().any(LeafCopy::is_host_leaf) {
            self.gate.producers_outcome(self.pace).await?;
            // SAFETY: the caller's promise.
            unsafe { self.run_unstreamed(DOWN, copies, total) }?;
        }
        let mut fetcher = Fetcher::new(if self.works_in_place() { &[] } else { batches });
        loop {
            // SAFETY: the caller's promise.
            if unsafe { fetcher.fill_window(self) }.await?
                && let Some(read) = read.take()
            {
                read.record(self.points());
            }
            if !fetcher.window.is_empty() {
                // A task starts on its caller's thread, so that its copies are issued at once, but drains on its own.
                self.pace.breathe().await;
            }
            let Some(arrival) = fetcher.next(self).await? else { return Ok(()) };
            let _sample = self.core.down.cost.sample_batch(copies, arrival.batch);
            // SAFETY: the slot is ours and its copy is over, and the caller vouches for the host side.
            unsafe { self.cpu(DOWN, total).through_slot(arrival.batch, copies, arrival.slot()) }?;
        }
    }
}
