//! Kernels that copy their input, and kernels that change a donated one in place.

use std::sync::Arc;

use bufferry::runtime::block_on;
use bufferry::{Frontier, Launch, Op, Operand, ShapedBuffer};
use fastrand::Rng;

use super::Checked;
use super::model::{Content, Tree};
use super::part::Part;
use super::program::{Entry, Program, unless_full};

#[derive(Clone, Copy)]
enum Kernel {
    Copy,
    /// Sets the first half of each leaf.
    Fill(u8),
}

impl Program<'_> {
    pub fn launch(&mut self) -> Checked<bool> {
        let position = self.pick();
        self.unpark(position)?;
        let is_own = self.is_own(position);
        let entry = Arc::clone(&self.held[position].entry);
        let part = Part { bytes: None, ..Part::draw(&entry.model, &mut self.random) };
        let value = part.read(&entry.model);
        let Some(mut launch) = self.begin(entry.side, &value)? else { return Ok(false) };
        let input = part.view(&entry.buffer)?;
        block_on(input.definition_event().recorded())?;
        let input = match launch.read(input) {
            Ok(_) if value.is_unreadable() => return Err("a read should have been refused".into()),
            Ok(input) => input,
            Err(error) => return value.explain(&error).map(|()| true),
        };
        let Some(output) = unless_full(launch.output(input.shape())).transpose()? else {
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
        let part = Part { bytes: None, ..Part::draw(&self.own(position).model, &mut random) };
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
        for leaf in &mut value.leaves {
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
        let is_host = self.side(side).manager.device().info().platform == "host";
        let as_closure = is_host && (!is_on_device(value) || self.random.bool());
        if !is_deferred {
            let output = kernel.run(launch, &operands, as_closure)?.remove(0);
            self.keep(side, output, model, false);
            return Ok(true);
        }
        let output = launch.take_output(&operands[1])?;
        if self.random.u8(..8) == 0 {
            model.set_all(&Content::Failed);
            self.add_duty(move |random: &mut Rng| {
                if random.bool() {
                    launch.fail("as planned")
                } else {
                    drop(launch)
                };
                Ok(())
            });
        } else {
            self.add_duty(move |_| kernel.run(launch, &operands, as_closure).map(drop));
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
    ) -> Checked<Vec<ShapedBuffer>> {
        if as_closure {
            return Ok(launch.run(move |inputs, outputs| {
                for (leaf, output) in outputs.iter_mut().enumerate() {
                    let half = output.len() / 2;
                    match self {
                        Self::Copy => output.copy_from_slice(inputs[leaf]),
                        Self::Fill(byte) => output[..half].fill(byte),
                    }
                }
            })?);
        }
        let arrays = output.shape().leaves().iter().filter_map(|leaf| leaf.as_array());
        let leaves = arrays.zip(input.addresses().iter().zip(output.addresses()));
        let ops =
            leaves.filter_map(|(array, (&from, &to))| match (self, array.device_byte_size()) {
                (Self::Copy, len) => (len > 0).then_some(Op::Copy { from, to, len }),
                (Self::Fill(byte), len) => (len > 1).then_some(Op::Fill { byte, to, len: len / 2 }),
            });
        // SAFETY: the operations stay within the launch's operands, and write all of a new output.
        unsafe {
            launch.stream().submit(&Frontier::default(), &ops.collect::<Vec<_>>())?;
            Ok(launch.commit()?)
        }
    }
}
