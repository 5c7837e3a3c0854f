//! Writes of regions that are cancelled, or run out of time.

use bufferry::{Error, Transfer};

use super::host::Memory;
use super::place::{Access, Place};
use super::{Spot, Write};
use crate::soak::Checked;
use crate::soak::deadlines::draw_deadline;
use crate::soak::model::Reasons;
use crate::soak::program::Program;
use crate::soak::transfers::outcome;

/// The outcomes that a soak must meet.
pub const KINDS: &[&str] = &[KEPT, FAILURE_KEPT, LATE];
const KEPT: &str = "old value of a region kept";
const FAILURE_KEPT: &str = "old failure of a region kept";
const LATE: &str = "upload of a region that timed out";
/// The soak cannot arrange this, so it does not require it.
const CUT_SHORT: &str = "write of a region cut short";

impl Program<'_> {
    /// Begins writes that will be cancelled while a launch still holds them up. The model never learns of them, so
    /// whatever is queued behind them meanwhile must find the old values and the old failures.
    pub fn doomed_writes(&mut self) -> Checked<bool> {
        let first = self.draw_spot(Access::Write);
        let (arena, offsets) = (first.arena, Vec::from_iter(first.place.offsets()));
        let Some(&byte) = self.random.choice(&offsets) else { return Ok(false) };
        let (held, side) = (
            Spot { arena, place: Place::range(byte..byte + 1) },
            self.side(self.arenas[arena].side),
        );
        self.enter(&held, Access::Write, true)?;
        let mut launch = side.manager.launch(&side.compute[1])?;
        let named = launch.overwrite(self.arenas[arena].view_mut(&held.place)?);
        let Some(_) = self.unless_unlucky(named).transpose()? else { return Ok(false) };
        self.park(&held, Access::Write, true);

        let mut spots =
            vec![first.clone(), first, self.all_of(arena), self.draw_spot(Access::Write)];
        spots.retain(|spot| spot.arena == arena && spot.place.overlaps(&held.place));
        self.random.shuffle(&mut spots);
        spots.truncate(self.random.usize(1..=3));
        let mut transfers = Vec::new();
        for to in spots {
            self.tally.count(
                FAILURE_KEPT,
                self.arenas[arena].history(&to.place).failure.is_some().into(),
            );
            transfers.extend(self.start_doomed(&to)?);
            self.park(&to, Access::Write, true);
        }
        let since = self.arenas[arena].history(&self.arenas[arena].whole).since;
        self.add_duty(move |random| {
            random.shuffle(&mut transfers);
            for transfer in transfers {
                transfer.cancel();
                match outcome(transfer, random)? {
                    Err(error) if matches!(error, Error::Cancelled) || since.excuses(&error) => {}
                    other => return Err(format!("a write that was held up gave {other:?}").into()),
                }
            }
            launch.cancel();
            Ok(())
        });
        Ok(true)
    }

    fn start_doomed(&mut self, to: &Spot) -> Checked<Option<Transfer>> {
        // A copy fails as soon as its source is known to have.
        let from = self.random.bool().then(|| self.draw_source(to)).flatten();
        let from =
            from.filter(|from| self.arenas[from.arena].history(&from.place).failure.is_none());
        if let Some(from) = from {
            let (write, transfer) = self.start_copy(&from, to.clone())?;
            self.arenas[to.arena].doubt(&write.value.history.since);
            return Ok(Some(transfer));
        }
        let mut host = self.draw_host(&to.place, Access::Read);
        if host.memory == Memory::Borrowed {
            host.memory = Memory::Owned;
        }
        let started =
            host.upload(self.manager_of(to.arena), self.arenas[to.arena].view_mut(&to.place)?)?;
        host.whole.history.check(started)
    }

    /// Queues a reader behind a write that has just begun, and cancels the write wherever it has got to.
    pub(super) fn cancel_region_write(&mut self, write: Write, transfer: Transfer) -> Checked {
        let (arena, manager) = (write.to.arena, self.manager_of(write.to.arena));
        self.park(&write.to, Access::Write, write.is_parked);
        let from =
            Spot { arena, place: self.arenas[arena].whole.draw(Access::Read, &mut self.random) };
        let (host, is_parked) =
            (self.draw_host(&from.place, Access::Write), self.enter(&from, Access::Read, false)?);
        self.park(&from, Access::Read, is_parked);
        let reader = host.download(manager, self.arenas[arena].view(&from.place)?)?;

        transfer.cancel();
        match outcome(transfer, &mut self.random)? {
            Err(Error::Cancelled) if !self.settle(&write)? => return Ok(()),
            Err(Error::Cancelled) => {}
            finished => {
                write.value.history.check(finished)?;
                self.apply(&write);
            }
        }
        let expected = self.arenas[arena].read(&from.place);
        self.add_check(is_parked, move |random| host.check(outcome(reader, random)?, &expected));
        self.check_arena(arena)
    }

    pub fn upload_region_with_deadline(&mut self) -> Checked<bool> {
        let to = self.draw_spot(Access::Write);
        let mut host = self.draw_host(&to.place, Access::Read);
        host.memory = Memory::Borrowed;
        let is_parked = self.enter(&to, Access::Write, false)?;
        let manager = self.manager_of(to.arena).with_deadline(draw_deadline(&mut self.random));
        let started = host.upload(&manager, self.arenas[to.arena].view_mut(&to.place)?)?;
        let write = Write { to, value: host.value(), is_parked };
        if !matches!(started, Err(Error::TimedOut)) {
            let transfer = write.value.history.check(started)?;
            return transfer.map_or(Ok(false), |transfer| self.follow(write, transfer));
        }
        self.tally.count(LATE, 1);
        self.park(&write.to, Access::Write, is_parked);
        if self.settle(&write)? {
            self.check_arena(write.to.arena)?;
        }
        Ok(true)
    }

    /// A stopped write has left all of its region as it was, or else spoiled all of it. One byte tells which.
    /// If a fault hides the answer, the arena is dropped and this gives false.
    fn settle(&mut self, Write { to, value, .. }: &Write) -> Checked<bool> {
        let spoiled = value.history.clone().failing(Reasons::CANCELLATION);
        let arena = &mut self.arenas[to.arena];
        arena.doubt(&value.history.since);
        let Some(byte) = to.place.offsets().find(|&byte| !arena.has_failed(byte)) else {
            arena.set_history(&to.place, spoiled.and(&arena.history(&to.place)));
            return Ok(true);
        };
        let probe = Spot { arena: to.arena, place: Place::range(byte..byte + 1) };
        if arena.is_parked(&probe.place, Access::Read) {
            self.do_all_duties()?;
        }
        let arena = &self.arenas[to.arena];
        match self.manager_of(to.arena).from_device(arena.view(&probe.place)?) {
            Ok(_) => self.tally.count(KEPT, 1),
            Err(Error::Cancelled) => {
                self.tally.count(CUT_SHORT, 1);
                self.arenas[to.arena].set_history(&to.place, spoiled);
            }
            Err(error) => {
                arena.history(&probe.place).explain(&error)?;
                self.arenas.swap_remove(to.arena);
                return Ok(false);
            }
        }
        Ok(true)
    }
}
