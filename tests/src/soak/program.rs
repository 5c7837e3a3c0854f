//! One thread's buffers, and the choice of what to do with them next.
//!
//! A program has *duties*: promised buffers to fill, launches to end, exports to drop. Work behind one is *parked*,
//! and the program does its duties before it blocks on such work, or lets another thread depend on it.

use std::iter::repeat_n;
use std::sync::Arc;

use bufferry::{Error, ShapedBuffer};
use fastrand::Rng;

use super::faults::Since;
use super::model::{Content, Form, Tree};
use super::regions::Arena;
use super::world::{Side, World};
use super::{Checked, Tally, cancellations, deadlines, regions};

const MOST_BUFFERS: usize = 12;
const MOST_SHELVED: usize = 6;
const MOST_DUTIES: usize = 4;
const MOST_CHECKS: usize = 16;
const MOST_CANCELLATIONS: usize = 4;

/// A buffer, and what it must hold.
pub struct Entry {
    pub side: usize,
    pub buffer: ShapedBuffer,
    pub model: Tree,
}

/// One of a program's buffers. If it is parked, it is that program's alone.
pub struct Held {
    pub entry: Arc<Entry>,
    pub is_parked: bool,
}

/// Its weight in the draw, its name, and its code, which says whether it found anything to run on.
type Operation<'w> = (usize, &'static str, fn(&mut Program<'w>) -> Checked<bool>);
type Deferred<'w> = Box<dyn FnOnce(&mut Rng) -> Checked + 'w>;
type Cancellation<'w> = Box<dyn FnOnce(&mut Program<'w>) -> Checked + 'w>;

pub struct Program<'w> {
    pub world: &'w World,
    pub random: Rng,
    pub held: Vec<Held>,
    pub arenas: Vec<Arena>,
    /// The start of the current operation.
    pub began: Since,
    pub tally: Tally,
    duties: Vec<Deferred<'w>>,
    /// Each waits for a transfer, which may be parked, and compares its outcome with the model.
    checks: Vec<(Deferred<'w>, bool)>,
    /// Each cancels a transfer that began some steps ago.
    cancellations: Vec<Cancellation<'w>>,
}

impl<'w> Program<'w> {
    const OPERATIONS: [Operation<'w>; 42] = [
        (8, "upload", Self::upload),
        (3, "new arena", Self::new_arena),
        (2, "allocate", Self::allocate),
        (12, "overwrite", Self::overwrite),
        (4, "overwrite of an export", Self::overwrite_exported),
        (20, "download", Self::download),
        (5, "prepared upload", Self::prepared_upload),
        (6, "prepared download", Self::prepared_download),
        (4, "upload with a deadline", Self::upload_with_deadline),
        (4, "download with a deadline", Self::download_with_deadline),
        (2, "current shape", Self::current_shape),
        (6, "copy", Self::copy),
        (10, "copy over", Self::copy_over),
        (6, "launch", Self::launch),
        (6, "donate", Self::donate),
        (4, "promise", Self::promise),
        (2, "export", Self::export),
        (3, "regroup", Self::regroup),
        (5, "share", Self::share),
        (4, "drop", Self::drop_buffer),
        (4, "duty", Self::do_duty),
        (3, "check", Self::do_check),
        (8, "later cancellation", Self::do_cancellation),
        (1, "trim", Self::trim),
        (4, "fault", Self::inject_fault),
        (16, "upload of a region", Self::upload_region),
        (16, "download of a region", Self::download_region),
        (3, "prepared transfers of regions", Self::prepared_regions),
        (3, "upload of a region with a deadline", Self::upload_region_with_deadline),
        (8, "copy of a region", Self::copy_region),
        (5, "copy within a leaf", Self::copy_within),
        (3, "copy of a region to new memory", Self::copy_region_out),
        (3, "copy of a promise to a region", Self::copy_promise),
        (10, "launch in place", Self::launch_in_place),
        (4, "launch tried on a region", Self::try_launch),
        (4, "doomed writes of regions", Self::doomed_writes),
        (2, "threads on a split leaf", Self::split),
        (4, "failure mended in pieces", Self::mend),
        (1, "large pinned regions", Self::large_regions),
        (1, "arena refilled", Self::refill_arena),
        (1, "arena moved", Self::move_arena),
        (2, "arena checked", Self::check_some_arena),
    ];

    pub fn new(world: &'w World, random: Rng) -> Self {
        let (began, mut tally) = (world.faults.now(), Tally::default());
        Self::OPERATIONS.iter().for_each(|(_, name, _)| tally.count(name, 0));
        let kinds = [&[cancellations::KINDS, deadlines::KINDS], regions::KINDS].concat().concat();
        kinds.iter().for_each(|kind| tally.count(kind, 0));
        Self {
            world,
            random,
            began,
            tally,
            held: Vec::new(),
            arenas: Vec::new(),
            duties: Vec::new(),
            checks: Vec::new(),
            cancellations: Vec::new(),
        }
    }

    /// Draws an operation, and says whether there was a buffer to run it on.
    pub fn step(&mut self) -> Checked<bool> {
        if self.held.len() > MOST_BUFFERS {
            return self.drop_buffer();
        }
        if self.duties.len() > MOST_DUTIES {
            return self.do_duty();
        }
        if self.checks.len() > MOST_CHECKS {
            return self.do_check();
        }
        if self.cancellations.len() > MOST_CANCELLATIONS {
            return self.do_cancellation();
        }
        // Until there are two buffers and an arena, only the operations that make them are drawn.
        let is_short = self.held.len() < 2 || self.arenas.is_empty();
        let operations = if is_short { &Self::OPERATIONS[..2] } else { &Self::OPERATIONS };
        let mut lots = operations.iter().flat_map(|operation| repeat_n(operation, operation.0));
        let lot = self.random.usize(..lots.clone().count());
        let (_, name, operation) = lots.nth(lot).unwrap();
        self.began = self.world.faults.now();
        let ran = operation(self).map_err(|difference| format!("{name}: {difference}"))?;
        self.tally.count(name, ran.into());
        Ok(ran)
    }

    /// Does all that is outstanding, and reads every buffer once more.
    pub fn end(mut self) -> Checked<Tally> {
        while self.do_cancellation()? {}
        self.do_all_duties()?;
        while self.do_check()? {}
        (0..self.arenas.len()).try_for_each(|arena| self.check_arena(arena))?;
        self.held.iter().try_for_each(|Held { entry, .. }| {
            entry.model.check(self.world.sides[entry.side].manager.from_device(&entry.buffer))
        })?;
        Ok(self.tally)
    }

    pub fn side(&self, side: usize) -> &'w Side {
        &self.world.sides[side]
    }

    /// Passes over the refusals that the model does not foresee: a full pool, and a fault during this operation.
    pub fn unless_unlucky<T>(&self, result: bufferry::Result<T>) -> Option<bufferry::Result<T>> {
        let is_unlucky =
            |error: &Error| error.out_of_memory().is_some() || self.began.excuses(error);
        Some(result).filter(|result| !result.as_ref().is_err_and(is_unlucky))
    }

    pub fn pick(&mut self) -> usize {
        self.random.usize(..self.held.len())
    }

    /// A buffer that no other thread has.
    pub fn pick_own(&mut self) -> Option<usize> {
        let (first, count) = (self.pick(), self.held.len());
        let mut positions = (first..first + count).map(|position| position % count);
        positions.find(|&position| self.is_own(position))
    }

    pub fn is_own(&mut self, position: usize) -> bool {
        Arc::get_mut(&mut self.held[position].entry).is_some()
    }

    pub fn own(&mut self, position: usize) -> &mut Entry {
        Arc::get_mut(&mut self.held[position].entry).expect("it was picked as our own")
    }

    pub fn keep(&mut self, side: usize, buffer: ShapedBuffer, model: Tree, is_parked: bool) {
        self.held.push(Held { entry: Arc::new(Entry { side, buffer, model }), is_parked });
    }

    pub fn add_duty(&mut self, duty: impl FnOnce(&mut Rng) -> Checked + 'w) {
        self.duties.push(Box::new(duty));
    }

    pub fn add_check(&mut self, is_parked: bool, check: impl FnOnce(&mut Rng) -> Checked + 'w) {
        self.checks.push((Box::new(check), is_parked));
    }

    /// Runs `cancel` at once, or some steps later.
    pub fn add_cancellation(&mut self, cancel: impl FnOnce(&mut Self) -> Checked + 'w) -> Checked {
        if self.random.bool() {
            return cancel(self);
        }
        self.cancellations.push(Box::new(cancel));
        Ok(())
    }

    /// Makes it safe to block on work that uses this buffer.
    pub fn unpark(&mut self, position: usize) -> Checked {
        if self.held[position].is_parked { self.do_all_duties() } else { Ok(()) }
    }

    pub fn do_all_duties(&mut self) -> Checked {
        while self.do_duty()? {}
        self.held.iter_mut().for_each(|held| held.is_parked = false);
        self.arenas.iter_mut().for_each(Arena::unpark);
        self.checks.iter_mut().for_each(|(_, is_parked)| *is_parked = false);
        Ok(())
    }

    fn do_duty(&mut self) -> Checked<bool> {
        let Some(position) = self.random.choice(0..self.duties.len()) else { return Ok(false) };
        self.duties.swap_remove(position)(&mut self.random).map(|()| true)
    }

    fn do_check(&mut self) -> Checked<bool> {
        let Some(position) = self.random.choice(0..self.checks.len()) else { return Ok(false) };
        let (check, is_parked) = self.checks.swap_remove(position);
        if is_parked {
            self.do_all_duties()?;
        }
        check(&mut self.random).map(|()| true)
    }

    fn do_cancellation(&mut self) -> Checked<bool> {
        let Some(position) = self.random.choice(0..self.cancellations.len()) else {
            return Ok(false);
        };
        self.cancellations.swap_remove(position)(self).map(|()| true)
    }

    fn drop_buffer(&mut self) -> Checked<bool> {
        let position = self.pick();
        self.held.swap_remove(position);
        Ok(true)
    }

    fn inject_fault(&mut self) -> Checked<bool> {
        Ok(self.world.faults.inject(&mut self.random))
    }

    fn trim(&mut self) -> Checked<bool> {
        let side = self.random.usize(..2);
        self.side(side).manager.trim();
        Ok(true)
    }

    /// Puts a buffer on the shelf, or picks one up. Whoever is left with the last handle may write it.
    fn share(&mut self) -> Checked<bool> {
        let (position, mut shelf) = (self.pick(), self.world.shelf.lock().unwrap());
        if shelf.len() < MOST_SHELVED && !self.held[position].is_parked {
            shelf.push(Arc::clone(&self.held[position].entry));
        } else if let Some(position) = self.random.choice(0..shelf.len()) {
            self.held.push(Held { entry: shelf.swap_remove(position), is_parked: false });
        }
        Ok(true)
    }

    /// Takes some leaves out of a tuple, and joins them in another order, with work on them in flight.
    fn regroup(&mut self) -> Checked<bool> {
        let Some(position) = self.pick_own() else { return Ok(false) };
        let mut order: Vec<_> = (0..self.own(position).model.leaves.len()).collect();
        self.random.shuffle(&mut order);
        order.truncate(self.random.usize(1..=order.len()));
        let is_parked = self.held[position].is_parked;
        let Entry { side, buffer, model } = self.own(position);
        if model.form != Form::Tuple || model.has(&Content::Taken) {
            return Ok(false);
        }
        let taken: Result<Vec<_>, _> = order.iter().map(|&leaf| buffer.take([leaf])).collect();
        let (side, joined) = (*side, ShapedBuffer::tuple(buffer.device(), taken?)?);
        let leaves = order.iter().map(|&leaf| model.leaves[leaf].clone()).collect();
        order.iter().for_each(|&leaf| model.leaves[leaf].content = Content::Taken);
        self.keep(side, joined, Tree { leaves, form: Form::Tuple }, is_parked);
        Ok(true)
    }
}
