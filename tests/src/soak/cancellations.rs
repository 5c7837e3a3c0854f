//! Transfers that are asked to stop, and the few things that each may leave behind.
//!
//! Nobody knows how far a write had got. So its buffer is set aside until the transfer has a result, and is then
//! read leaf by leaf. It must be in one of the states that this result allows, which becomes its model.
//!
//! A cancelled transfer is waited for with the program's duties undone, since it must not need them.

use std::sync::Arc;

use bufferry::{Error, OwnedLiteral, Result, Transfer};

use super::Checked;
use super::model::{Content, Reasons, Tree};
use super::part::Part;
use super::program::{Entry, Held, Program};
use super::transfers::{outcome, owned_source};

/// The outcomes that a soak must meet.
pub const KINDS: &[&str] = &[
    "cancelled upload",
    "cancelled download",
    "cancelled copy",
    "cancelled write with another behind it",
    FINISHED,
    KEPT,
    CUT_SHORT,
];
const FINISHED: &str = "write that finished all the same";
const KEPT: &str = "old value kept";
const CUT_SHORT: &str = "write cut short";

/// What a buffer may hold, and its name in the tally.
pub type State = (&'static str, Tree);

/// A write to `part` that may have been stopped, and its buffer's models before it and after all of it.
pub struct Write {
    pub part: Part,
    pub old: Tree,
    pub new: Tree,
}

impl Write {
    /// It had touched nothing, or else it finished only some of the first leaves.
    pub fn if_stopped(&self) -> Vec<State> {
        let (leaves, cancelled) =
            (self.part.leaves(&self.old), Content::Failed(Reasons::CANCELLATION));
        let mut kept = self.old.clone();
        // There is no old value to keep, and the write's readers have been let in.
        for leaf in kept.leaves[leaves.clone()].iter_mut() {
            if leaf.content == Content::Undefined {
                leaf.content = cancelled.clone();
            }
        }
        let cut_short = leaves.clone().map(|first| {
            let mut tree = self.new.clone();
            tree.leaves[first..leaves.end].iter_mut().for_each(|it| it.content = cancelled.clone());
            (CUT_SHORT, tree)
        });
        [(KEPT, kept)].into_iter().chain(cut_short).collect()
    }

    /// The states that the transfer's own result allows.
    pub fn states(&self, result: Result<()>) -> Checked<Vec<State>> {
        let is_cancelled = matches!(result, Err(Error::Cancelled));
        let mut states = if is_cancelled { self.if_stopped() } else { Vec::new() };
        match self.part.read(&self.new).check_outcome(result) {
            Ok(_) => states.push((FINISHED, self.new.clone())),
            Err(_) if is_cancelled => {}
            Err(difference) => return Err(difference),
        }
        Ok(states)
    }
}

impl Program<'_> {
    pub fn cancel_download(&mut self, transfer: Transfer<OwnedLiteral>, expected: Tree) -> Checked {
        self.add_cancellation(move |program| {
            transfer.cancel();
            match outcome(transfer, &mut program.random)? {
                Err(Error::Cancelled) => program.tally.count("cancelled download", 1),
                download => expected.check(download)?,
            }
            Ok(())
        })
    }

    /// Queues a reader or another write behind a write that has just begun, and then cancels that.
    pub fn cancel_write(
        &mut self,
        kind: &'static str,
        position: usize,
        transfer: Transfer,
        part: Part,
        old: Tree,
    ) -> Checked {
        let write = Write { part, old, new: self.own(position).model.clone() };
        if self.random.u8(..4) == 0 {
            return self.cancel_overwritten(position, transfer, write);
        }
        let held = self.held.swap_remove(position);
        let manager = &self.side(held.entry.side).manager;
        let view = write.part.view(&held.entry.buffer)?;
        let reader = self.random.bool().then(|| manager.from_device_async(view));
        self.add_cancellation(move |program| {
            transfer.cancel();
            let result = outcome(transfer, &mut program.random)?;
            program.tally.count(kind, matches!(result, Err(Error::Cancelled)).into());
            let state = program.take_back(held, write.states(result)?)?;
            match reader.zip(state) {
                Some((reader, state)) => write.part.read(&state).check(reader.wait()),
                None => Ok(()),
            }
        })
    }

    /// The buffer stays in use, so other work queues behind a write that then drops out of the order.
    fn cancel_overwritten(&mut self, position: usize, transfer: Transfer, write: Write) -> Checked {
        let mut random = self.random.fork();
        let manager = &self.side(self.held[position].entry.side).manager;
        let Entry { buffer, model, .. } = self.own(position);
        let leaves = write.part;
        let value = leaves.read(model).refilled(&mut random);
        let source = owned_source(manager, &value, &mut random)?;
        manager.to_device_into(source, leaves.view_mut(buffer)?)?;
        leaves.write(model, &value);
        self.add_cancellation(move |program| {
            transfer.cancel();
            let result = outcome(transfer, &mut program.random)?;
            let is_cancelled = matches!(result, Err(Error::Cancelled));
            program.tally.count("cancelled write with another behind it", is_cancelled.into());
            write.states(result).map(drop)
        })
    }

    /// Finds which of the states a buffer is in, and holds it again. If a fault hides the answer, it is dropped.
    pub fn take_back(&mut self, held: Held, states: Vec<State>) -> Checked<Option<Tree>> {
        if held.is_parked {
            self.do_all_duties()?;
        }
        let Entry { side, buffer, model } =
            Arc::into_inner(held.entry).ok_or("a written buffer was shared")?;
        let parts = (0..model.leaves.len()).map(|leaf| Part::leaf(&model, leaf));
        let read =
            |part: Part| Ok((self.side(side).manager.from_device(part.view(&buffer)?), part));
        let reads = parts.map(read).collect::<Checked<Vec<_>>>()?;

        let mut differences = String::new();
        for (name, state) in states {
            let checked = reads.iter().try_for_each(|(read, part)| match read {
                Ok(literal) => part.read(&state).check_value(literal),
                Err(error) => part.read(&state).explain(error),
            });
            if let Err(difference) = checked {
                differences += &format!("\n  {name}: {difference}");
                continue;
            }
            let mut errors = reads.iter().filter_map(|(read, _)| read.as_ref().err());
            if errors.any(|error| state.since().excuses(error)) {
                return Ok(None);
            }
            self.tally.count(name, 1);
            self.keep(side, buffer, state.clone(), false);
            return Ok(Some(state));
        }
        Err(format!("a stopped write left its buffer in no allowed state:{differences}").into())
    }
}
