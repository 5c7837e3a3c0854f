//! Kernels that copy their input, and kernels that change a donated one in place.

use std::sync::Arc;

use bufferry::{Error, Frontier, Launch, Op, Operand, Result, ShapedBuffer};
use bufferry_backend::runtime::block_on;
use fastrand::Rng;

use super::Checked;
use super::faults::Since;
use super::model::{Content, Reasons, Tree};
use super::part::Part;
use super::program::{Entry, Program};

#[derive(Clone, Copy)]
enum Kernel {
    Copy,
    /// Sets the first half of each static leaf.
    Fill(u8),
}

impl Program<'_> {
    pub fn launch(&mut self) -> Checked<bool> {
        let position = self.pick();
        self.unpark(position)?;
        let is_own = self.is_own(position);
        let entry = Arc::clone(&self.held[position].entry);
        let part = Part::draw(&entry.model, &mut self.random);
        let value = part.read(&entry.model);
        let Some(mut launch) = self.begin(entry.side, &value)? else { return Ok(false) };
        let input = part.view(&entry.buffer)?;
        block_on(input.definition_event().recorded())?;
        let input = match launch.read(input) {
            Ok(_) if value.is_unreadable() => return Err("a read should have been refused".into()),
            Ok(input) => input,
            Err(error) => return value.explain(&error).map(|()| true),
        };
        let Some(output) = self.unless_unlucky(launch.output(input.shape())).transpose()? else {
            return Ok(false);
        };
        let is_deferred = is_own && self.random.u8(..4) == 0;
        self.held[position].is_parked = is_deferred;
        self.finish(entry.side, launch, Kernel::Copy, [input, output], &value, is_deferred)
    }

    pub fn donate(&mut self) -> Checked<bool> {
        let Some(position) = self.pick_own() else { return Ok(false) };
        self.unpark(position)?;
        let (mut random, side) = (self.random.fork(), self.held[position].entry.side);
        let part = Part::draw(&self.own(position).model, &mut random);
        let mut value = part.read(&self.own(position).model);
        let Some(mut launch) = self.begin(side, &value)? else { return Ok(false) };
        let Entry { buffer, model, .. } = self.own(position);
        let mut input = part.view_mut(buffer)?;
        let operand = match block_on(input.recorded()).and_then(|()| launch.donate(input)) {
            Ok(_) if value.is_unreadable() => return Err("a read should have been refused".into()),
            Ok(operand) => operand,
            Err(error) => return value.explain(&error).map(|()| true),
        };
        if random.u8(..8) == 0 {
            buffer.swap(part.leaf.as_slice(), &mut launch.cancel()[0])?;
            return Ok(true);
        }
        let donated = &mut model.leaves[part.leaf.unwrap_or(0)..][..value.leaves.len()];
        donated.iter_mut().for_each(|leaf| leaf.content = Content::Taken);
        let byte = random.u8(..);
        for leaf in value.leaves.iter_mut().filter(|leaf| leaf.matrix.is_static()) {
            if let Content::Bytes(bytes) = &mut leaf.content {
                bytes[..leaf.matrix.len() / 2].fill(byte);
            }
        }
        let operands = [operand.clone(), operand];
        self.finish(side, launch, Kernel::Fill(byte), operands, &value, random.u8(..4) == 0)
    }

    /// `None` if no kernel can reach the operand.
    fn begin(&mut self, side: usize, operand: &Tree) -> Checked<Option<Launch>> {
        let side = self.side(side);
        let can_run = side.manager.device().info().platform == "host" || is_on_device(operand);
        let stream = &side.compute[self.random.usize(..2)];
        Ok(can_run.then(|| side.manager.launch(stream)).transpose()?)
    }

    /// Ends the launch now, or hands its output out and leaves that for later.
    fn finish(
        &mut self,
        side: usize,
        mut launch: Launch,
        kernel: Kernel,
        operands: [Operand; 2],
        value: &Tree,
        is_deferred: bool,
    ) -> Checked<bool> {
        let mut model = value.clone();
        model.assign(value);
        self.tally.count("dynamic launch", value.has_dynamic_value().into());
        let is_host = self.side(side).manager.device().info().platform == "host";
        let as_closure = is_host && (!is_on_device(value) || self.random.bool());
        let began = self.began.clone();
        let run = move |launch, operands: &_| match kernel.run(launch, operands, as_closure, &began)
        {
            Err(error) if began.excuses(&error) => Ok(Vec::new()),
            outputs => outputs,
        };
        if !is_deferred {
            if let Some(output) = run(launch, &operands)?.pop() {
                self.keep(side, output, model, false);
            }
            return Ok(true);
        }
        let output = launch.take_output(&operands[1])?;
        if self.random.u8(..8) == 0 {
            model.set_all(&Content::Failed(Reasons::PRODUCER));
            self.add_duty(move |random: &mut Rng| {
                if random.bool() {
                    launch.fail("as planned")
                } else {
                    drop(launch)
                };
                Ok(())
            });
        } else {
            self.add_duty(move |_| Ok(run(launch, &operands).map(drop)?));
        }
        self.keep(side, output, model, true);
        Ok(true)
    }
}

fn is_on_device(tree: &Tree) -> bool {
    tree.leaves.iter().all(|leaf| leaf.matrix.space == 0)
}

impl Kernel {
    fn run(
        self,
        launch: Launch,
        [input, output]: &[Operand; 2],
        as_closure: bool,
        began: &Since,
    ) -> Result<Vec<ShapedBuffer>> {
        let arrays = output.shape().leaves().iter().filter_map(|leaf| leaf.as_array());
        let written = arrays.map(|array| match self {
            Self::Copy => array.device_byte_size(),
            Self::Fill(_) if array.is_static() => array.device_byte_size() / 2,
            Self::Fill(_) => 0,
        });
        let written: Vec<_> = written.collect();
        if as_closure {
            return launch.run(move |inputs, outputs| {
                for (leaf, output) in outputs.iter_mut().enumerate() {
                    match self {
                        Self::Copy => output.copy_from_slice(inputs[leaf]),
                        Self::Fill(byte) => output[..written[leaf]].fill(byte),
                    }
                }
            });
        }
        let leaves = written.into_iter().zip(input.addresses().iter().zip(output.addresses()));
        let ops = leaves.filter(|(len, _)| *len > 0).map(|(len, (&from, &to))| match self {
            Self::Copy => Op::Copy { from, to, len },
            Self::Fill(byte) => Op::Fill { byte, to, len },
        });
        commit(launch, &ops.collect::<Vec<_>>(), began)
    }
}

/// Runs operations as the kernel. They use only the launch's operands, and write all that it must.
pub(super) fn commit(launch: Launch, ops: &[Op], began: &Since) -> Result<Vec<ShapedBuffer>> {
    // SAFETY: the operations stay within the launch's operands.
    let kernel = unsafe { launch.stream().submit(&Frontier::default(), ops) };
    // A kernel that is a submission of its own has an outcome of its own, which the launch must be told.
    let ran = kernel.map_err(Error::from).and_then(|kernel| match began.saw_a_fault() {
        true => Ok(kernel.wait()?),
        false => Ok(()),
    });
    if let Err(error) = ran {
        launch.fail(error.clone());
        return Err(error);
    }
    // SAFETY: the operations write all of a new output.
    unsafe { launch.commit() }
}
