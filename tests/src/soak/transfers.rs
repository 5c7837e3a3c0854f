//! Uploads, downloads and copies, in every form.

use std::sync::{Arc, mpsc};
use std::time::Instant;

use bufferry::{OwnedLiteral, Result, Shape, Source, Transfer, TransferManager};
use bufferry_backend::runtime::block_on;
use fastrand::Rng;

use super::faults::Since;
use super::model::Tree;
use super::part::Part;
use super::program::{Entry, Program};
use super::{Checked, PATIENCE};

/// Zeros, in ordinary memory if a fault stands in the way.
pub fn pinned_literal(
    manager: &TransferManager,
    shape: &Shape,
    began: &Since,
) -> Checked<OwnedLiteral> {
    match manager.pinned_literal(shape) {
        Err(error) if began.excuses(&error) => Ok(OwnedLiteral::zeroed(shape)?),
        pinned => Ok(pinned?),
    }
}

/// A source that the transfer owns.
pub fn owned_source(
    manager: &TransferManager,
    value: &Tree,
    random: &mut Rng,
) -> Checked<Source<'static>> {
    Ok(match random.u8(..3) {
        0 => OwnedLiteral::from_literal(&value.literal())?.into(),
        1 => Source::owned(value.clone(), |value| Ok(value.literal()))?,
        _ => {
            let mut pinned = pinned_literal(manager, &value.shape(), &value.since())?;
            for (mut to, from) in pinned.leaves_mut().zip(value.literal().leaves()) {
                to.bytes_mut().copy_from_slice(from.bytes());
                if let Some((to, from)) = to.dynamic_sizes_mut().zip(from.dynamic_sizes()) {
                    to.copy_from_slice(from);
                }
            }
            Arc::new(pinned).into()
        }
    })
}

/// Waits in any of the ways that there are.
pub fn outcome<T: Send + 'static>(transfer: Transfer<T>, random: &mut Rng) -> Checked<Result<T>> {
    Ok(match random.u8(..4) {
        0 => transfer.wait(),
        1 => block_on(transfer),
        2 => transfer.wait_deadline(Instant::now() + 2 * PATIENCE).and_then(|()| transfer.wait()),
        _ => {
            let (sender, receiver) = mpsc::channel();
            transfer.on_ready(move |result| _ = sender.send(result));
            receiver.recv()?
        }
    })
}

impl Program<'_> {
    pub fn allocate(&mut self) -> Checked<bool> {
        let side = self.random.usize(..2);
        let model = Tree::draw(&mut self.random, &self.began).reallocated(&mut self.random);
        let buffer =
            self.unless_unlucky(self.side(side).manager.allocate(&model.shape())).transpose()?;
        Ok(buffer.map(|buffer| self.keep(side, buffer, model, false)).is_some())
    }

    pub fn upload(&mut self) -> Checked<bool> {
        let side = self.random.usize(..2);
        let manager = &self.side(side).manager;
        let value = Tree::draw(&mut self.random, &self.began).refilled(&mut self.random);
        let uploaded = match self.random.u8(..5) {
            // The copy is freed as soon as the call returns.
            0 | 1 => manager.to_device(value.clone().literal()),
            2 => manager.scope("soak", |scope| scope.to_device(value.literal())),
            _ => manager.to_device(owned_source(manager, &value, &mut self.random)?),
        };
        let buffer = self.unless_unlucky(uploaded).transpose()?;
        Ok(buffer.map(|buffer| self.keep(side, buffer, value, false)).is_some())
    }

    pub fn overwrite(&mut self) -> Checked<bool> {
        self.pick_own().map_or(Ok(false), |position| self.overwrite_at(position))
    }

    pub fn overwrite_at(&mut self, position: usize) -> Checked<bool> {
        let (mut random, side) = (self.random.fork(), self.side(self.held[position].entry.side));
        let is_borrowed = random.bool();
        if is_borrowed && !side.spills {
            self.unpark(position)?;
        }
        let Entry { buffer, model, .. } = self.own(position);
        let part = Part::draw(model, &mut random);
        let (value, to) = (part.read(model).refilled(&mut random), part.view_mut(buffer)?);
        let old = model.clone();
        let started = match is_borrowed {
            true => side.manager.to_device_into(value.clone().literal(), to),
            false => {
                side.manager.to_device_into(owned_source(&side.manager, &value, &mut random)?, to)
            }
        };
        if let Some(transfer) = part.overwrite(model, &value, started)? {
            self.follow_write("cancelled upload", position, transfer, part, old)?;
        }
        Ok(true)
    }

    pub fn download(&mut self) -> Checked<bool> {
        let (position, form) = (self.pick(), self.random.u8(..8));
        if form < 3 {
            self.unpark(position)?;
        }
        let entry = Arc::clone(&self.held[position].entry);
        let manager = &self.side(entry.side).manager;
        let part = Part::draw(&entry.model, &mut self.random);
        let (from, model) = (part.view(&entry.buffer)?, part.read(&entry.model));
        let relaid = model.relaid(&mut self.random);
        self.tally.count("dynamic download", model.has_dynamic_value().into());
        let (transfer, expected) = match form {
            0 => return model.check(manager.from_device(from)).map(|()| true),
            1 | 2 => {
                let mut literal = OwnedLiteral::zeroed(&relaid.shape())?;
                let mut to = literal.as_literal_mut();
                let done = match form {
                    1 => manager.from_device_into(from, &mut to),
                    _ => manager.scope("soak", |scope| scope.from_device_into(from, to).map(drop)),
                };
                return relaid.check(done.map(|()| literal)).map(|()| true);
            }
            3 | 4 => {
                let pinned = pinned_literal(manager, &relaid.shape(), &self.began)?;
                (manager.from_device_into_owned(from, pinned), relaid)
            }
            _ => (manager.from_device_async(from), model),
        };
        if self.random.u8(..5) == 0 {
            self.cancel_download(transfer, expected)?;
        } else if self.random.u8(..8) > 0 {
            let is_parked = self.held[position].is_parked;
            self.add_check(is_parked, move |random| expected.check(outcome(transfer, random)?));
        }
        Ok(true)
    }

    pub fn current_shape(&mut self) -> Checked<bool> {
        let position = self.pick();
        let entry = Arc::clone(&self.held[position].entry);
        let part = Part::draw(&entry.model, &mut self.random);
        let transfer = self.side(entry.side).manager.current_shape(part.view(&entry.buffer)?);
        let model = part.read(&entry.model);
        self.add_check(self.held[position].is_parked, move |random| {
            model.check_current_shape(outcome(transfer, random)?)
        });
        Ok(true)
    }

    pub fn copy(&mut self) -> Checked<bool> {
        let (position, side) = (self.pick(), self.random.usize(..2));
        let entry = Arc::clone(&self.held[position].entry);
        let part = Part::draw(&entry.model, &mut self.random);
        let value = part.read(&entry.model);
        self.tally.count("dynamic copy", value.has_dynamic_value().into());
        let copy = self.side(entry.side).manager.copy(part.view(&entry.buffer)?);
        let copy = if self.random.u8(..4) == 0 { copy.relayed() } else { copy };
        match self.unless_unlucky(copy.to(&self.side(side).manager)) {
            None => return Ok(false),
            Some(Err(error)) if value.is_unreadable() => value.explain(&error)?,
            Some(_) if value.is_unreadable() => {
                return Err("a read should have been refused".into());
            }
            Some(copied) => {
                let mut model = value.clone();
                model.assign(&value);
                self.keep(side, copied?, model, self.held[position].is_parked);
            }
        }
        Ok(true)
    }

    /// Copies into an older buffer that fits, or else into a new one of other layouts and kinds of memory.
    pub fn copy_over(&mut self) -> Checked<bool> {
        let (mut random, from) = (self.random.fork(), self.pick());
        let from_is_own = self.is_own(from);
        let source = Arc::clone(&self.held[from].entry);
        let older = (0..self.held.len())
            .find(|&to| self.is_own(to) && self.held[to].entry.model.fits(&source.model));
        let part =
            if older.is_some() { Part::draw(&source.model, &mut random) } else { Part::WHOLE };
        let to = if let Some(to) = older {
            to
        } else {
            let (side, model) = (random.usize(..2), source.model.reallocated(&mut random));
            let allocated = self.unless_unlucky(self.side(side).manager.allocate(&model.shape()));
            let Some(buffer) = allocated.transpose()? else { return Ok(false) };
            self.keep(side, buffer, model, false);
            self.held.len() - 1
        };
        if !from_is_own {
            self.unpark(to)?;
        }
        let is_parked = self.held[from].is_parked || self.held[to].is_parked;
        (self.held[from].is_parked, self.held[to].is_parked) = (is_parked, is_parked);

        let sides = [source.side, self.held[to].entry.side].map(|side| self.side(side));
        let copy = sides[0].manager.copy(part.view(&source.buffer)?);
        let copy = match random.u8(..5) {
            0 => copy.relayed(),
            1 => copy.on(&sides[random.usize(..2)].compute[random.usize(..2)]),
            _ => copy,
        };
        let (value, Entry { buffer, model, .. }) = (part.read(&source.model), self.own(to));
        let is_refused = value.is_unreadable() || part.is_unwritable(model);
        match copy.over(&sides[1].manager, part.view_mut(buffer)?) {
            Err(error) if is_refused => {
                value.explain(&error).or_else(|_| part.read(model).explain(&error))?
            }
            Ok(_) if is_refused => return Err("a copy should have been refused".into()),
            started => {
                let old = model.clone();
                part.write(model, &value);
                self.follow_write("cancelled copy", to, started?, part, old)?;
            }
        }
        Ok(true)
    }

    /// Cancels a write, checks it later, or forgets it. Left alone, it fails exactly if the model says that it leaves
    /// a failure behind. `old` is the buffer's model before it.
    fn follow_write(
        &mut self,
        if_cancelled: &'static str,
        position: usize,
        transfer: Transfer,
        part: Part,
        old: Tree,
    ) -> Checked {
        if self.random.u8(..if self.held[position].is_parked { 2 } else { 4 }) == 0 {
            return self.cancel_write(if_cancelled, position, transfer, part, old);
        }
        let written = part.read(&self.held[position].entry.model);
        if written.failure().is_some() || self.random.u8(..4) == 0 {
            self.add_check(self.held[position].is_parked, move |random| {
                written.check_outcome(outcome(transfer, random)?).map(drop)
            });
        }
        Ok(())
    }
}
