//! Leaves that are used region by region, against a model that is exact by bytes.
//!
//! The model also knows which bytes are parked. A program blocks on the others with its duties undone, so a region
//! that waits for a disjoint one shows as a hang, or as a launch that is refused.

mod arena;
mod array;
mod copies;
mod host;
mod large;
mod launches;
mod leaves;
mod place;
mod stops;
mod transfers;
mod value;

use bufferry::{PINNED_HOST_SPACE, Transfer, TransferManager};

pub use self::arena::Arena;
use self::place::{Access, Place};
use self::value::Value;
use super::Checked;
use super::program::Program;
use super::transfers::outcome;

/// What a soak must meet.
pub const KINDS: &[&[&str]] = &[
    &[TRANSPOSED, TILED, PACKED, PINNED, BESIDE_PARKED, BESIDE_FAILURE, FAILED],
    copies::KINDS,
    host::KINDS,
    large::KINDS,
    launches::KINDS,
    place::KINDS,
    stops::KINDS,
];
const TRANSPOSED: &str = "region of a transposed leaf";
const TILED: &str = "region of a tiled leaf";
const PACKED: &str = "region of a packed leaf";
const PINNED: &str = "region of a pinned leaf";
const BESIDE_PARKED: &str = "wait for a region beside a parked one";
const BESIDE_FAILURE: &str = "read of a region beside a failed one";
const FAILED: &str = "read of a failed region";

/// A region of one of a program's arenas.
#[derive(Clone)]
struct Spot {
    arena: usize,
    place: Place,
}

/// A write that has begun, and that the model has yet to learn of.
struct Write {
    to: Spot,
    value: Value,
    is_parked: bool,
}

impl<'w> Program<'w> {
    fn pick_arena(&mut self) -> usize {
        self.random.usize(..self.arenas.len())
    }

    fn draw_spot(&mut self, access: Access) -> Spot {
        let arena = self.pick_arena();
        Spot { arena, place: self.arenas[arena].whole.draw(access, &mut self.random) }
    }

    fn manager_of(&self, arena: usize) -> &'w TransferManager {
        &self.side(self.arenas[arena].side).manager
    }

    /// Counts a use that is about to begin, and says whether it will be parked. One that `blocks` never is.
    fn enter(&mut self, spot: &Spot, access: Access, blocks: bool) -> Checked<bool> {
        let (arena, place) = (&self.arenas[spot.arena], &spot.place);
        let (leaf, is_parked) = (&arena.whole.array, arena.is_parked(place, access));
        if !place.kinds.is_empty() {
            let has_failed =
                |place| access == Access::Read && arena.history(place).failure.is_some();
            let facts = [
                (TRANSPOSED, !leaf.layout().is_row_major()),
                (TILED, array::is_tiled(leaf)),
                (PACKED, array::is_packed(leaf)),
                (PINNED, arena.space == PINNED_HOST_SPACE),
                (BESIDE_PARKED, blocks && !is_parked && arena.has_parked_work()),
                (BESIDE_FAILURE, has_failed(&arena.whole) && !has_failed(place)),
                (FAILED, has_failed(place)),
            ];
            facts.iter().for_each(|&(kind, holds)| self.tally.count(kind, holds.into()));
            place.kinds.iter().for_each(|kind| self.tally.count(kind, 1));
        }
        if blocks && is_parked {
            self.do_all_duties()?;
        }
        Ok(is_parked && !blocks)
    }

    fn park(&mut self, spot: &Spot, access: Access, is_parked: bool) {
        if is_parked {
            self.arenas[spot.arena].park(&spot.place, access);
        }
    }

    fn apply(&mut self, Write { to, value, is_parked }: &Write) {
        self.arenas[to.arena].write(&to.place, value);
        self.park(to, Access::Write, *is_parked);
    }

    /// Cancels a write, checks it later, or forgets it.
    fn follow(&mut self, write: Write, transfer: Transfer) -> Checked<bool> {
        let arena = write.to.arena;
        if self.random.u8(..if write.is_parked { 3 } else { 8 }) == 0 {
            return self.cancel_region_write(write, transfer).map(|()| true);
        }
        self.apply(&write);
        if self.random.u8(..4) == 0 {
            self.add_check(write.is_parked, move |random| {
                write.value.history.check(outcome(transfer, random)?).map(drop)
            });
        }
        self.maybe_check_arena(arena)
    }

    /// A read of the whole leaf orders the writes before it and after it, so it does not follow each of them.
    fn maybe_check_arena(&mut self, arena: usize) -> Checked<bool> {
        if self.random.u8(..3) == 0 { self.check_arena(arena) } else { Ok(()) }.map(|()| true)
    }
}
