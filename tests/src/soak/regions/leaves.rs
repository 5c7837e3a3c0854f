//! What is done to an arena as a whole, with work on its regions in flight.

use bufferry::{
    ArrayShape, PINNED_HOST_SPACE, PrimitiveType, Region, ShapedBuffer, UNPINNED_HOST_SPACE,
};
use fastrand::Rng;

use super::arena::{Arena, LEAF};
use super::host::Host;
use super::place::{Access, Place};
use super::value::{Value, compare};
use super::{Spot, array};
use crate::soak::Checked;
use crate::soak::launches::commit;
use crate::soak::program::Program;

const MOST_ARENAS: usize = 3;

/// Small, so that regions meet.
fn draw_array(random: &mut Rng) -> ArrayShape {
    let rank = random.usize(1..=3);
    let longest = [[12, 300], [6, 48], [4, 16]][rank - 1][random.usize(..3).min(1)];
    let sizes = Vec::from_iter((0..rank).map(|_| random.usize(2..=longest)));
    array::draw_for_device(array::draw_type(random), &sizes, random)
}

impl Program<'_> {
    pub fn new_arena(&mut self) -> Checked<bool> {
        if self.arenas.len() == MOST_ARENAS {
            let dropped = self.pick_arena();
            self.drop_arena(dropped)?;
        }
        let array = draw_array(&mut self.random);
        let space = [0, 0, 0, 0, PINNED_HOST_SPACE, UNPINNED_HOST_SPACE][self.random.usize(..6)];
        self.add_arena(&array, space)
    }

    pub(super) fn add_arena(&mut self, array: &ArrayShape, space: u32) -> Checked<bool> {
        let side = self.random.usize(..2);
        let zeroed = self.side(side).manager.allocate_zeroed(&Arena::shape(array, space)?);
        let Some(buffer) = self.unless_unlucky(zeroed).transpose()? else { return Ok(false) };
        self.arenas.push(Arena::new(side, buffer, array, &self.began));
        // Zeros would not show that a gap has been cleared.
        if self.random.u8(..8) > 0 { self.refill(self.arenas.len() - 1) } else { Ok(true) }
    }

    pub(super) fn drop_arena(&mut self, position: usize) -> Checked {
        self.check_arena(position).map(|()| drop(self.arenas.swap_remove(position)))
    }

    pub fn refill_arena(&mut self) -> Checked<bool> {
        let arena = self.pick_arena();
        self.refill(arena)
    }

    /// One upload to the leaf and both of its neighbours.
    fn refill(&mut self, position: usize) -> Checked<bool> {
        let (all, manager) = (self.all_of(position), self.manager_of(position));
        self.enter(&all, Access::Write, true)?;
        let (array, random) = (&all.place.array, &mut self.random);
        let value = Host::dense(array.element_type(), array, random, &self.began).whole;
        let (guard, arena) = (Arena::draw_guard(random, &self.began), &mut self.arenas[position]);
        match manager.to_device_into(Arena::tuple(&guard, &value)?, &mut arena.buffer) {
            Err(refusal) => value.history.explain(&refusal)?,
            Ok(_) => {
                arena.write(&all.place, &value);
                arena.guard = guard;
            }
        }
        Ok(true)
    }

    /// Takes the leaf out of its tuple and puts it back as a row of bytes, at times by way of a donation.
    pub fn move_arena(&mut self) -> Checked<bool> {
        let (position, donates) = (self.pick_arena(), self.random.bool());
        let (all, side) = (self.all_of(position), self.side(self.arenas[position].side));
        self.enter(&all, Access::Write, donates)?;
        let arena = &mut self.arenas[position];
        let row = array::row(PrimitiveType::U8, all.place.array.device_byte_size());
        let shape = Arena::shape(&row, arena.space)?.leaves()[LEAF[0]].clone();
        let leaf = if donates {
            let (history, mut launch) =
                (arena.history(&all.place), side.manager.launch(&side.compute[0])?);
            if let Err(refusal) =
                launch.donate(arena.buffer.view_mut(LEAF)?.region(&Region::bitcast(&shape))?)
            {
                return history.explain(&refusal).map(|()| true);
            }
            arena.set_history(&all.place, history);
            let outputs = commit(launch, &[], &self.began);
            let Some(mut outputs) = self.unless_unlucky(outputs).transpose()? else {
                self.arenas.swap_remove(position);
                return Ok(false);
            };
            outputs.remove(0)
        } else {
            let mut leaf = arena.buffer.take(LEAF)?;
            leaf.bitcast(&shape)?;
            leaf
        };
        let arena = &mut self.arenas[position];
        let leaves = [arena.buffer.take([0])?, leaf, arena.buffer.take([2])?];
        arena.buffer = ShapedBuffer::tuple(side.manager.device(), leaves)?;
        arena.whole = Place::whole(&row);
        Ok(true)
    }

    pub fn check_some_arena(&mut self) -> Checked<bool> {
        let arena = self.pick_arena();
        self.check_arena(arena).map(|()| true)
    }

    /// Reads every byte that is neither parked nor failed, and both neighbours. Some failed bytes are tried too.
    pub fn check_arena(&mut self, position: usize) -> Checked {
        let (arena, manager) = (&self.arenas[position], self.manager_of(position));
        let ((good, failed), len) = (arena.settled_bytes(), arena.whole.array.device_byte_size());
        let mut places = Vec::from_iter(
            [failed.first(), self.random.choice(&failed), failed.last()]
                .into_iter()
                .flatten()
                .map(|&byte| Place::range(byte..byte + 1)),
        );
        places.push(if good.len() == len { Place::range(0..len) } else { Place::bytes(good) });
        let expect = |view, expected: &Value| {
            let Some(got) = expected.history.check(manager.from_device(view))? else {
                return Ok(());
            };
            got.leaves().try_for_each(|got| compare(got.bytes(), &expected.bytes))
        };
        for place in &places {
            let checked = expect(arena.view(place)?, &arena.read(place));
            checked.map_err(|difference| arena.blame(place, difference))?;
        }
        [0, 2].into_iter().try_for_each(|guard| {
            let checked = expect(arena.buffer.view([guard])?, &arena.guard);
            checked
                .map_err(|it| format!("in leaf {guard} of {}: {it}", arena.buffer.shape()).into())
        })
    }

    pub(super) fn all_of(&self, arena: usize) -> Spot {
        Spot { arena, place: self.arenas[arena].whole.clone() }
    }
}
