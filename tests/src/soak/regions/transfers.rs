//! Uploads and downloads of regions.

use std::thread;

use bufferry::{Error, Transfer};

use super::copies::check_overlap;
use super::host::{Host, Memory};
use super::place::{Access, Place};
use super::value::Value;
use super::{Spot, Write, array};
use crate::soak::Checked;
use crate::soak::program::Program;
use crate::soak::transfers::outcome;

impl Program<'_> {
    pub(super) fn draw_host(&mut self, device: &Place, access: Access) -> Host {
        let host = Host::draw(&device.array, access, &mut self.random, &self.began);
        host.count(&mut self.tally);
        host
    }

    pub fn upload_region(&mut self) -> Checked<bool> {
        let to = self.draw_spot(Access::Write);
        match self.start_upload(to)? {
            Some((write, transfer)) => self.follow(write, transfer),
            None => Ok(false),
        }
    }

    /// `None` if a fault had it refused.
    fn start_upload(&mut self, to: Spot) -> Checked<Option<(Write, Transfer)>> {
        let (host, side) =
            (self.draw_host(&to.place, Access::Read), self.side(self.arenas[to.arena].side));
        let blocks = host.memory == Memory::Borrowed && !side.spills;
        let is_parked = self.enter(&to, Access::Write, blocks)?;
        let started = host.upload(&side.manager, self.arenas[to.arena].view_mut(&to.place)?)?;
        let transfer = host.whole.history.check(started)?;
        Ok(transfer.map(|transfer| (Write { to, value: host.value(), is_parked }, transfer)))
    }

    /// Overwrites what has failed, piece by piece, and looks at the leaf after each.
    pub fn mend(&mut self) -> Checked<bool> {
        let arena = self.pick_arena();
        let (_, mut failed) = self.arenas[arena].settled_bytes();
        if failed.len() < 2 {
            return Ok(false);
        }
        if self.random.bool() {
            self.random.shuffle(&mut failed);
        }
        let rest = failed.split_off(self.random.usize(1..failed.len()));
        for piece in [failed, rest] {
            let started = self.start_upload(Spot { arena, place: Place::bytes(piece) })?;
            started.inspect(|(write, _)| self.apply(write));
            self.check_arena(arena)?;
        }
        Ok(true)
    }

    pub fn download_region(&mut self) -> Checked<bool> {
        let from = self.draw_spot(Access::Read);
        let (host, manager) =
            (self.draw_host(&from.place, Access::Write), self.manager_of(from.arena));
        let blocks = host.memory == Memory::Borrowed;
        let is_parked = self.enter(&from, Access::Read, blocks)?;
        self.park(&from, Access::Read, is_parked);
        let arena = &self.arenas[from.arena];
        let (view, expected) = (arena.view(&from.place)?, arena.read(&from.place));
        let subject = format!("{} of {}", from.place, arena.buffer.shape());
        let about = move |difference| format!("in {subject}: {difference}").into();
        if blocks {
            return host.expect(manager, view, &expected).map(|()| true).map_err(about);
        }
        let (transfer, cancels) = (host.download(manager, view)?, self.random.u8(..8) == 0);
        self.add_check(is_parked && !cancels, move |random| {
            if cancels {
                transfer.cancel();
            }
            match outcome(transfer, random)? {
                Err(Error::Cancelled) if cancels => Ok(()),
                download => host.check(download, &expected).map_err(about),
            }
        });
        Ok(true)
    }

    /// One plan serves several regions of one shape, in both directions.
    pub fn prepared_regions(&mut self) -> Checked<bool> {
        let (arena, mut random) = (self.pick_arena(), self.random.fork());
        let (base, manager) =
            (self.arenas[arena].whole.draw_base(&mut random), self.manager_of(arena));
        let sizes = base.draw_sizes(&mut random);
        let first = base.cut(&sizes, Access::Write, &mut random);
        let element = array::draw_kin(first.array.element_type(), &mut random);
        let mut host = Host::dense(element, &first.array, &mut random, &self.began);
        let shape = self.arenas[arena].view(&first)?.shape().clone();
        let prepared = match host.casts() {
            true => manager.prepare_cast(&host.shape(), &shape)?,
            false => manager.prepare(&host.shape(), &shape)?,
        };
        let others = [(); 2].map(|()| base.cut(&sizes, Access::Write, &mut random));
        for place in [first].into_iter().chain(others) {
            let spot = Spot { arena, place };
            if *self.arenas[arena].view(&spot.place)?.shape() != shape {
                continue;
            }
            if random.bool() {
                self.enter(&spot, Access::Read, true)?;
                let (arena, mut back) = (&self.arenas[arena], host.whole.bytes.clone());
                let done = prepared.from_device_into(arena.view(&spot.place)?, [&mut back[..]]);
                let expected = arena.read(&spot.place);
                if expected.history.check(done)?.is_some() {
                    host.check_bytes(&back, &expected)
                        .map_err(|it| arena.blame(&spot.place, it))?;
                }
                continue;
            }
            let blocks = !self.side(self.arenas[arena].side).spills;
            let is_parked = self.enter(&spot, Access::Write, blocks)?;
            host.whole = Value::draw(&host.whole.array, &mut random, &self.began);
            let to = self.arenas[arena].view_mut(&spot.place)?;
            let started = prepared.to_device_into([&host.whole.bytes.clone()[..]], to);
            if host.whole.history.check(started)?.is_some() {
                self.apply(&Write { to: spot, value: host.value(), is_parked });
            }
        }
        self.maybe_check_arena(arena)
    }

    /// Threads write disjoint regions at once, and each reads its own back.
    pub fn split(&mut self) -> Checked<bool> {
        let (arena, mut random) = (self.pick_arena(), self.random.fork());
        let (base, manager) =
            (self.arenas[arena].whole.draw_base(&mut random), self.manager_of(arena));
        let mut places = Vec::<Place>::new();
        for _ in 0..8 {
            let place = base.cut(&base.draw_sizes(&mut random), Access::Write, &mut random);
            match places.iter().find(|other| other.overlaps(&place)) {
                Some(other) => {
                    let split =
                        self.arenas[arena].view_mut(&base)?.split([other.last(), place.last()]);
                    check_overlap(split.map(drop), true)?;
                }
                None => places.push(place),
            }
        }
        if places.len() < 2 {
            return Ok(false);
        }
        let mut hosts = Vec::new();
        for place in &places {
            self.enter(&Spot { arena, place: place.clone() }, Access::Write, true)?;
            hosts.push([Access::Read, Access::Write].map(|access| self.draw_host(place, access)));
        }
        let views = self.arenas[arena].view_mut(&base)?.split(places.iter().map(Place::last))?;
        let written = thread::scope(|scope| {
            let parts = views.into_iter().zip(&places).zip(&hosts);
            let threads = Vec::from_iter(parts.map(|((mut view, place), [source, back])| {
                scope.spawn(move || {
                    let started = source.upload(manager, (&mut view).into())?;
                    let Some(_) = source.whole.history.check(started)? else { return Ok(None) };
                    let value = source.value().held_as(&place.array);
                    back.expect(manager, view.as_view(), &value).map(|()| Some(value))
                })
            }));
            let join = |thread: thread::ScopedJoinHandle<'_, _>| {
                thread.join().or(Err("a thread panicked"))?
            };
            threads.into_iter().map(join).collect::<Checked<Vec<_>>>()
        })?;
        for (place, value) in places.iter().zip(written) {
            value.inspect(|value| self.arenas[arena].write(place, value));
        }
        self.check_arena(arena).map(|()| true)
    }
}
