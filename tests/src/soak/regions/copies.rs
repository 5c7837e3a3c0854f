//! Copies of regions: within a leaf, between leaves and devices, to new memory, and from a promise.

use bufferry::{ArrayShape, DeviceCopy, Error, RegionProblem, Result, Transfer};
use fastrand::Rng;

use super::host::Host;
use super::place::Access;
use super::{Spot, Write, array};
use crate::soak::Checked;
use crate::soak::model::Reasons;
use crate::soak::program::Program;
use crate::soak::transfers::outcome;

/// The copies that a soak must meet.
pub const KINDS: &[&str] = &[BETWEEN_DEVICES, CAST, OVERLAP];
const BETWEEN_DEVICES: &str = "copy of a region between devices";
const CAST: &str = "cast in a copy of a region";
const OVERLAP: &str = "overlapping copy refused";

/// Checks that a call was refused for an overlap exactly if there is one.
pub fn check_overlap<T>(started: Result<T>, overlaps: bool) -> Checked<Option<T>> {
    match started {
        Err(Error::Region { cause, .. })
            if overlaps && matches!(cause.problem, RegionProblem::Overlaps(_)) =>
        {
            Ok(None)
        }
        Ok(_) if overlaps => Err("regions that overlap were not refused".into()),
        started => Ok(Some(started?)),
    }
}

/// Asks for the cast that the two arrays need, and at times for the way through the host.
fn choose<'a>(
    copy: DeviceCopy<'a>,
    [from, to]: [&ArrayShape; 2],
    random: &mut Rng,
) -> DeviceCopy<'a> {
    let casts = from.element_type() != to.element_type();
    let copy = if casts { copy.cast(to.element_type()) } else { copy };
    if random.u8(..5) == 0 { copy.relayed() } else { copy }
}

impl Program<'_> {
    pub fn copy_region(&mut self) -> Checked<bool> {
        let to = self.draw_spot(Access::Write);
        let Some(from) = self.draw_source(&to) else { return Ok(false) };
        let (write, transfer) = self.start_copy(&from, to)?;
        self.follow(write, transfer)
    }

    /// A region of another arena that fits `to`.
    pub(super) fn draw_source(&mut self, to: &Spot) -> Option<Spot> {
        let mut others = (1..self.arenas.len()).map(|step| (to.arena + step) % self.arenas.len());
        others.find_map(|arena| {
            let whole = &self.arenas[arena].whole;
            Some(Spot {
                arena,
                place: whole.draw_like(&to.place.array, Access::Read, &mut self.random)?,
            })
        })
    }

    pub(super) fn start_copy(&mut self, from: &Spot, to: Spot) -> Checked<(Write, Transfer)> {
        let write = self.enter_copy(from, to)?;
        let (to, random) = (&write.to, &mut self.random);
        let [source, target] = self.arenas.get_disjoint_mut([from.arena, to.arena])?;
        let sides = [source.side, target.side].map(|side| &self.world.sides[side]);
        let arrays = [&from.place.array, &to.place.array];
        self.tally.count(BETWEEN_DEVICES, (source.side != target.side).into());
        self.tally.count(CAST, (arrays[0].element_type() != arrays[1].element_type()).into());
        let copy = choose(sides[0].manager.copy(source.view(&from.place)?), arrays, random);
        let copy = match random.u8(..5) {
            0 => copy.on(&sides[random.usize(..2)].compute[random.usize(..2)]),
            _ => copy,
        };
        let transfer = copy.over(&sides[1].manager, target.view_mut(&to.place)?)?;
        Ok((write, transfer))
    }

    fn enter_copy(&mut self, from: &Spot, to: Spot) -> Checked<Write> {
        let is_parked =
            self.enter(from, Access::Read, false)? | self.enter(&to, Access::Write, false)?;
        self.park(from, Access::Read, is_parked);
        let mut value = self.arenas[from.arena].read(&from.place);
        value.history.since = value.history.since.earlier(self.began.clone());
        Ok(Write { to, value, is_parked })
    }

    pub fn copy_within(&mut self) -> Checked<bool> {
        let (arena, mut random) = (self.pick_arena(), self.random.fork());
        let (base, manager) =
            (self.arenas[arena].whole.draw_base(&mut random), self.manager_of(arena));
        for _ in 0..4 {
            let sizes = base.draw_sizes(&mut random);
            let [from, to] = [Access::Read, Access::Write]
                .map(|access| Spot { arena, place: base.cut(&sizes, access, &mut random) });
            let overlaps = from.place.overlaps(&to.place);
            let array = self.arenas[arena].view_mut(&base)?;
            let started = manager.copy_within(array, from.place.last(), to.place.last());
            self.tally.count(OVERLAP, overlaps.into());
            if let Some(transfer) = check_overlap(started, overlaps)? {
                let write = self.enter_copy(&from, to)?;
                return self.follow(write, transfer);
            }
        }
        Ok(false)
    }

    /// Copies a region to a new buffer, and reads that.
    pub fn copy_region_out(&mut self) -> Checked<bool> {
        let (from, side) = (self.draw_spot(Access::Read), self.random.usize(..2));
        let is_parked = self.enter(&from, Access::Read, false)?;
        self.park(&from, Access::Read, is_parked);
        let (manager, target) = (self.manager_of(from.arena), &self.side(side).manager);
        let (arena, own) = (&self.arenas[from.arena], &from.place.array);
        let element = array::draw_kin(own.element_type(), &mut self.random);
        let new = array::array(element, own.dimensions(), own.layout().clone());
        let copy = choose(manager.copy(arena.view(&from.place)?), [own, &new], &mut self.random);
        let Some(buffer) = self.unless_unlucky(copy.to(target)).transpose()? else {
            return Ok(false);
        };
        let expected = arena.read(&from.place).held_as(&new);
        let host = Host::dense(element, &new, &mut self.random, &self.began);
        let transfer = host.download(target, buffer.as_view())?;
        self.add_check(is_parked, move |random| host.check(outcome(transfer, random)?, &expected));
        Ok(true)
    }

    /// Copies a buffer over a region before anybody has filled it. The model knows what the producer will do.
    pub fn copy_promise(&mut self) -> Checked<bool> {
        let (to, side) = (self.draw_spot(Access::Write), self.random.usize(..2));
        let (manager, target) = (&self.side(side).manager, self.manager_of(to.arena));
        let array = &to.place.array;
        let host = Host::dense(array.element_type(), array, &mut self.random, &self.began);
        let promised = self.unless_unlucky(manager.promise(&host.shape())).transpose()?;
        let Some((buffer, mut producer)) = promised.filter(|_| array.element_count() > 0) else {
            return Ok(false);
        };
        self.enter(&to, Access::Write, false)?;
        let transfer =
            manager.copy(&buffer).over(target, self.arenas[to.arena].view_mut(&to.place)?)?;
        let (mut value, fails) = (host.value(), self.random.u8(..3) == 0);
        if fails {
            value.history = value.history.failing(Reasons::PRODUCER);
        }
        self.add_duty(move |_| {
            if fails {
                return Ok(producer.fail([], "as planned")?);
            }
            match producer.fill([], host.literal(manager)?) {
                Err(fault) if host.whole.history.since.excuses(&fault) => {
                    Ok(producer.fail([], fault)?)
                }
                filled => Ok(filled.map(drop)?),
            }
        });
        self.follow(Write { to, value, is_parked: true }, transfer)
    }
}
