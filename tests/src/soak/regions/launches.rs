//! Kernels that read one region and write another in place.

use bufferry::{Address, Error, Launch, Op, Operand, Result};

use super::place::{Access, Place};
use super::value::History;
use super::{Spot, Write};
use crate::soak::Checked;
use crate::soak::faults::Since;
use crate::soak::launches::commit;
use crate::soak::model::Reasons;
use crate::soak::program::Program;

/// The launches that a soak must meet.
pub const KINDS: &[&str] = &[OVERWRITE, UPDATE, ONE_LEAF, OVERLAP, PARKED, FAILED, CANCELLED];
const OVERWRITE: &str = "launch that overwrites a region";
const UPDATE: &str = "launch that updates a region";
const ONE_LEAF: &str = "launch that reads and writes one leaf";
const OVERLAP: &str = "launch refused for an overlap";
const PARKED: &str = "launch refused for a parked region";
const FAILED: &str = "launch that fails a region";
const CANCELLED: &str = "cancelled launch on a region";

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Run,
    Fail,
    Drop,
    Cancel,
}

/// Copies the start of its input over that of its output, byte for byte, and fills the rest or leaves it.
#[derive(Clone, Copy)]
struct Kernel {
    copied: usize,
    fill: Option<u8>,
}

impl Kernel {
    fn apply(self, input: &[u8], output: &mut [u8]) {
        let (start, rest) = output.split_at_mut(self.copied);
        start.copy_from_slice(&input[..self.copied]);
        self.fill.inspect(|&byte| rest.fill(byte));
    }

    /// The same as operations, given the address of each byte.
    fn ops(self, input: &[Address], output: &[Address]) -> Vec<Op> {
        let follows = |earlier: Address, later| earlier.offset(1) == later;
        let pairs =
            Vec::from_iter(input.iter().copied().zip(output.iter().copied()).take(self.copied));
        let copies = pairs.chunk_by(|a, b| follows(a.0, b.0) && follows(a.1, b.1));
        let copies = copies.map(|run| Op::Copy { from: run[0].0, to: run[0].1, len: run.len() });
        let rest = output[self.copied..].chunk_by(|a, b| follows(*a, *b));
        let fills =
            rest.filter_map(|run| Some(Op::Fill { byte: self.fill?, to: run[0], len: run.len() }));
        copies.chain(fills).collect()
    }
}

/// The address of each of an operand's bytes, which must be those of `place` in the leaf at `leaf`.
fn addresses(operand: &Operand, place: &Place, leaf: Address) -> Checked<Vec<Address>> {
    let bytes =
        operand.runs().flat_map(|(start, len)| (0..len).map(move |byte| start.offset(byte)));
    let bytes = Vec::from_iter(bytes);
    match place.offsets().map(|offset| leaf.offset(offset)).eq(bytes.iter().copied()) {
        true => Ok(bytes),
        false => Err(format!("a kernel is given other bytes for {place}").into()),
    }
}

impl Program<'_> {
    pub fn launch_in_place(&mut self) -> Checked<bool> {
        let (to, updates) = (self.draw_spot(Access::Write), self.random.bool());
        let from = self.draw_input(&to);
        let overlaps = from.arena == to.arena && from.place.overlaps(&to.place);
        self.enter(&from, Access::Read, true)?;
        self.enter(&to, Access::Write, true)?;
        let side = self.side(self.arenas[to.arena].side);
        let (input, old) =
            (self.arenas[from.arena].read(&from.place), self.arenas[to.arena].read(&to.place));

        let mut launch = side.manager.launch(&side.compute[self.random.usize(..2)])?;
        let read = match launch.read(self.arenas[from.arena].view(&from.place)?) {
            Ok(operand) => operand,
            Err(refusal) => return input.history.explain(&refusal).map(|()| true),
        };
        let view = self.arenas[to.arena].view_mut(&to.place)?;
        let written = match if updates { launch.update(view) } else { launch.overwrite(view) } {
            Err(Error::InvalidUse(_)) if overlaps => {
                self.tally.count(OVERLAP, 1);
                return Ok(true);
            }
            Ok(_) if overlaps => return Err("a launch was let write what it reads".into()),
            Ok(operand) => operand,
            Err(refusal) if updates => return old.history.explain(&refusal).map(|()| true),
            Err(refusal) => return History::good(&self.began).explain(&refusal).map(|()| false),
        };

        let copied = input.bytes.len().min(self.random.usize(..=old.bytes.len()));
        let kernel = Kernel { copied, fill: (!updates).then(|| self.random.u8(..)) };
        let bytes = [(&read, &from), (&written, &to)].map(|(operand, Spot { arena, place })| {
            let leaf = self.arenas[*arena].view(&self.arenas[*arena].whole)?.addresses().next();
            addresses(operand, place, leaf.unwrap_or_default())
        });
        let [inputs, outputs] = bytes;
        let ops = kernel.ops(&inputs?, &outputs?);
        let is_host = side.manager.device().info().platform == "host";
        let is_on_device = [&from, &to].iter().all(|spot| self.arenas[spot.arena].space == 0);
        let ops = (is_on_device && (!is_host || self.random.bool())).then_some(ops);
        let ending = match self.random.u8(..8) {
            0 => Ending::Fail,
            1 => Ending::Drop,
            2 => Ending::Cancel,
            _ if is_host || is_on_device => Ending::Run,
            // No kernel of the soak's reaches host memory from a GPU.
            _ => Ending::Cancel,
        };

        let is_parked = self.random.bool();
        let mut value = old;
        kernel.apply(&input.bytes, &mut value.bytes);
        value.history = if updates { input.history.and(&value.history) } else { input.history };
        value.history.since = value.history.since.earlier(self.began.clone());
        let kind = match ending {
            Ending::Run if updates => UPDATE,
            Ending::Run => OVERWRITE,
            Ending::Cancel => CANCELLED,
            Ending::Fail | Ending::Drop => {
                value.history = value.history.failing(Reasons::PRODUCER);
                FAILED
            }
        };
        self.tally.count(kind, 1);
        self.tally.count(ONE_LEAF, (ending == Ending::Run && from.arena == to.arena).into());
        self.park(&from, Access::Read, is_parked);
        self.park(&to, Access::Write, is_parked);
        let arena = to.arena;
        if ending != Ending::Cancel {
            self.apply(&Write { to, value, is_parked });
        }

        let began = self.began.clone();
        let end = move || match ending.end(launch, kernel, ops, &began) {
            Err(error) if !began.excuses(&error) => Err(error.into()),
            _ => Ok(()),
        };
        if is_parked {
            self.add_duty(move |_| end())
        } else {
            end()?
        };
        self.maybe_check_arena(arena)
    }

    /// A launch never waits for a duty. It may only be refused, and only if its operand is parked.
    pub fn try_launch(&mut self) -> Checked<bool> {
        let access = if self.random.bool() { Access::Read } else { Access::Write };
        let spot = self.draw_spot(access);
        let is_parked = self.enter(&spot, access, false)?;
        let side = self.side(self.arenas[spot.arena].side);
        let (arena, mut launch) =
            (&mut self.arenas[spot.arena], side.manager.launch(&side.compute[0])?);
        let named = match access {
            Access::Read => launch.read(arena.view(&spot.place)?),
            Access::Write => launch.update(arena.view_mut(&spot.place)?),
        };
        launch.cancel();
        match named {
            Err(Error::NotRecorded { .. }) if is_parked => self.tally.count(PARKED, 1),
            Err(refusal) => arena.history(&spot.place).explain(&refusal)?,
            Ok(_) => {}
        }
        Ok(true)
    }

    /// A region on the same device, which seldom overlaps `output`.
    fn draw_input(&mut self, output: &Spot) -> Spot {
        let other = self.pick_arena();
        let is_near = self.arenas[other].side == self.arenas[output.arena].side;
        let arena = if is_near { other } else { output.arena };
        let mut draw = || self.arenas[arena].whole.draw(Access::Read, &mut self.random);
        let apart = (0..3)
            .map(|_| draw())
            .find(|place| arena != output.arena || !place.overlaps(&output.place));
        Spot { arena, place: apart.unwrap_or_else(draw) }
    }
}

impl Ending {
    /// Without `ops`, the kernel runs as a closure.
    fn end(
        self,
        launch: Launch,
        kernel: Kernel,
        ops: Option<Vec<Op>>,
        began: &Since,
    ) -> Result<()> {
        match (self, ops) {
            (Self::Run, Some(ops)) => drop(commit(launch, &ops, began)?),
            (Self::Run, None) => {
                drop(launch.run(move |inputs, outputs| kernel.apply(inputs[0], outputs[0]))?)
            }
            (Self::Fail, _) => launch.fail("as planned"),
            (Self::Drop, _) => drop(launch),
            (Self::Cancel, _) => drop(launch.cancel()),
        }
        Ok(())
    }
}
