//! Prepared transfers, whose plans all programs share.

use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex};

use bufferry::{Error, OwnedLiteral, Prepared, Shape, TransferManager};

use super::Checked;
use super::model::{Leaf, Tree};
use super::part::Part;
use super::program::{Entry, Program};
use super::transfers::outcome;

const MOST_PLANS: usize = 256;

/// One manager's plans, by host shape and device shape. They are kept so that one meets many buffers and threads.
#[derive(Default)]
pub struct Plans(Mutex<HashMap<[Shape; 2], Arc<Prepared>>>);

impl Plans {
    /// `None` for a dynamic shape, which must be refused.
    pub fn get(
        &self,
        manager: &TransferManager,
        host: &Tree,
        device: &Shape,
    ) -> Checked<Option<Arc<Prepared>>> {
        let (key, mut plans) = ([host.shape(), device.clone()], self.0.lock().unwrap());
        if let Some(prepared) = plans.get(&key) {
            return Ok(Some(Arc::clone(prepared)));
        }
        let prepared = match (manager.prepare(&key[0], device), device.is_static()) {
            (Err(Error::InvalidUse(_)), false) => return Ok(None),
            (Ok(_), false) => return Err("a dynamic shape should have been refused".into()),
            (prepared, _) => Arc::new(prepared?),
        };
        if plans.len() == MOST_PLANS {
            plans.clear();
        }
        plans.insert(key, Arc::clone(&prepared));
        Ok(Some(prepared))
    }
}

impl Program<'_> {
    pub fn prepared_upload(&mut self) -> Checked<bool> {
        let Some(position) = self.pick_own() else { return Ok(false) };
        let (mut random, side) = (self.random.fork(), self.side(self.held[position].entry.side));
        if !side.spills {
            self.unpark(position)?;
        }
        let Entry { buffer, model, .. } = self.own(position);
        let part = Part::draw(model, &mut random);
        let (value, to) = (part.read(model).refilled(&mut random), part.view_mut(buffer)?);
        let Some(prepared) = side.plans.get(&side.manager, &value, to.as_view().shape())? else {
            return Ok(false);
        };
        // The copy is freed as soon as the call returns.
        let started =
            prepared.to_device_into(value.clone().leaves.iter().filter_map(Leaf::bytes), to);
        part.overwrite(model, &value, started).map(|_| true)
    }

    pub fn prepared_download(&mut self) -> Checked<bool> {
        let (position, blocks) = (self.pick(), self.random.bool());
        if blocks {
            self.unpark(position)?;
        }
        let entry = Arc::clone(&self.held[position].entry);
        let (side, part) = (self.side(entry.side), Part::draw(&entry.model, &mut self.random));
        let from = part.view(&entry.buffer)?;
        let expected = part.read(&entry.model).relaid(&mut self.random);
        let Some(prepared) = side.plans.get(&side.manager, &expected, from.shape())? else {
            return Ok(false);
        };
        // A program that meets a difference drops its checks, and must not free this under a download.
        let mut literal = ManuallyDrop::new(OwnedLiteral::zeroed(&expected.shape())?);
        let leaves = literal.leaves_mut().map(|leaf| leaf.into_bytes());
        let started = match blocks {
            true => prepared.from_device_into(from, leaves).map(|()| None),
            // SAFETY: the leaves do not move with the literal, which is left alone until there is an outcome.
            false => unsafe { prepared.from_device_into_raw(from, leaves) }.map(Some),
        };
        let check = move |done: bufferry::Result<()>| {
            let literal = ManuallyDrop::into_inner(literal);
            expected.check(done.map(|()| literal))
        };
        match started {
            Ok(Some(transfer)) => {
                let is_parked = self.held[position].is_parked;
                self.add_check(is_parked, move |random| check(outcome(transfer, random)?));
            }
            done => check(done.map(drop))?,
        }
        Ok(true)
    }
}
