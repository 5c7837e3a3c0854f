//! Blocking calls with deadlines that may or may not pass. They are made on parked buffers too, where only the
//! deadline ends them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bufferry::{Error, OwnedLiteral, Result};
use fastrand::Rng;

use super::Checked;
use super::cancellations::Write;
use super::model::Leaf;
use super::part::Part;
use super::program::{Entry, Program};
use super::transfers::outcome;

/// The outcomes that a soak must meet.
pub const KINDS: &[&str] = &[LATE_UPLOAD, LATE_DOWNLOAD, LATE_SCOPE, IN_TIME];
const LATE_UPLOAD: &str = "upload that timed out";
const LATE_DOWNLOAD: &str = "download that timed out";
const LATE_SCOPE: &str = "scope that timed out";
const IN_TIME: &str = "deadline that was met";

/// From one that has passed to one that outlasts a few late copies.
pub fn draw_deadline(random: &mut Rng) -> Instant {
    Instant::now() + Duration::from_micros([0, 0, 50, 400, 3000][random.usize(..5)])
}

impl Program<'_> {
    pub fn upload_with_deadline(&mut self) -> Checked<bool> {
        let Some(position) = self.pick_own() else { return Ok(false) };
        let (mut random, side) = (self.random.fork(), self.side(self.held[position].entry.side));
        let Entry { buffer, model, .. } = self.own(position);
        let (part, old) = (Part::draw(model, &mut random), model.clone());
        let (value, to) = (part.read(model).refilled(&mut random), part.view_mut(buffer)?);
        let prepared = side.plans.get(&side.manager, &value, to.as_view().shape())?;
        // The copy is freed as soon as the call returns.
        let (lent, deadline, mut scoped) = (value.clone(), draw_deadline(&mut random), None);
        let manager = side.manager.with_deadline(deadline);
        let done = match (random.u8(..3), prepared) {
            (0, _) => manager.scope("soak", |scope| {
                scope.to_device_into(lent.literal(), to).map(|transfer| scoped = Some(transfer))
            }),
            (1, Some(prepared)) => prepared
                .with_deadline(deadline)
                .to_device_into(lent.leaves.iter().filter_map(Leaf::bytes), to),
            _ => manager.to_device_into(lent.literal(), to).map(drop),
        };
        drop(lent);

        let is_late = matches!(done, Err(Error::TimedOut));
        let started = if is_late || scoped.is_some() { Ok(()) } else { done.clone() };
        if part.overwrite(model, &value, started)?.is_none() {
            return Ok(true);
        }
        let write = Write { part, old, new: model.clone() };
        let kind = if scoped.is_some() { LATE_SCOPE } else { LATE_UPLOAD };
        let states = match (self.has_timed_out(kind, &done, deadline)?, scoped) {
            (true, Some(transfer)) => write.states(outcome(transfer, &mut random)?)?,
            (true, None) => {
                let mut states = write.if_stopped();
                // It may have given up before it took the leaves over.
                states.push((states[0].0, write.old));
                states
            }
            (false, Some(_)) => {
                return write.part.read(&write.new).check_outcome(done).map(|_| true);
            }
            (false, None) => return Ok(true),
        };
        let held = self.held.swap_remove(position);
        self.take_back(held, states).map(|_| true)
    }

    pub fn download_with_deadline(&mut self) -> Checked<bool> {
        let position = self.pick();
        let entry = Arc::clone(&self.held[position].entry);
        let (side, part) = (self.side(entry.side), Part::draw(&entry.model, &mut self.random));
        let (from, model) = (part.view(&entry.buffer)?, part.read(&entry.model));
        let form = self.random.u8(..4);
        let expected = if form == 0 { model } else { model.relaid(&mut self.random) };
        let prepared = side.plans.get(&side.manager, &expected, from.shape())?;
        let (mut to, deadline) =
            (OwnedLiteral::zeroed(&expected.shape())?, draw_deadline(&mut self.random));
        let manager = side.manager.with_deadline(deadline);
        let done = match (form, prepared) {
            (0, _) => manager.from_device(from).map(|literal| to = literal),
            (1, _) => manager.scope("soak", |scope| {
                drop(scope.download(from, &mut to));
                Ok(())
            }),
            (2, Some(prepared)) => prepared
                .with_deadline(deadline)
                .from_device_into(from, to.leaves_mut().map(|leaf| leaf.into_bytes())),
            _ => manager.download(from, &mut to).wait(),
        };
        if !self.has_timed_out(
            if form == 1 { LATE_SCOPE } else { LATE_DOWNLOAD },
            &done,
            deadline,
        )? {
            return expected.check(done.map(|()| to)).map(|()| true);
        }

        let mark = self.random.u8(..);
        to.leaves_mut().for_each(|leaf| leaf.into_bytes().fill(mark));
        self.add_check(false, move |_| {
            match to.leaves().all(|leaf| leaf.bytes().iter().all(|&byte| byte == mark)) {
                true => Ok(()),
                false => Err("a download wrote after its call had timed out".into()),
            }
        });
        Ok(true)
    }

    /// Counts a call's outcome, and checks that it did not give up early.
    fn has_timed_out(
        &mut self,
        kind: &'static str,
        done: &Result<()>,
        deadline: Instant,
    ) -> Checked<bool> {
        let is_late = matches!(done, Err(Error::TimedOut));
        if is_late && Instant::now() < deadline {
            return Err("a call timed out before its deadline".into());
        }
        self.tally.count(kind, is_late.into());
        self.tally.count(IN_TIME, done.is_ok().into());
        Ok(is_late)
    }
}
