//! Promised buffers and exports, behind which other work parks.

use bufferry::{Literal, Producer, TransferManager};
use fastrand::Rng;

use super::Checked;
use super::model::{Content, Form, Tree};
use super::part::Part;
use super::program::{Program, unless_full};
use super::transfers::owned_source;

impl Program<'_> {
    /// The model knows from the start what the producer will do.
    pub fn promise(&mut self) -> Checked<bool> {
        let side = self.random.usize(..2);
        let manager = &self.side(side).manager;
        let mut model = Tree::draw(&mut self.random).reallocated(&mut self.random);
        model.assign(&model.refilled(&mut self.random));
        for leaf in model.leaves.iter_mut().filter(|leaf| leaf.matrix.len() > 0) {
            if self.random.u8(..16) == 0 {
                leaf.content = Content::Failed;
            }
        }
        let promised = unless_full(manager.promise(&model.shape())).transpose()?;
        let Some((buffer, mut producer)) = promised else { return Ok(false) };
        self.keep(side, buffer, model.clone(), true);
        self.add_duty(move |random| {
            (0..model.leaves.len()).rev().try_for_each(|leaf| {
                let part = Part { leaf: (model.form == Form::Tuple).then_some(leaf), bytes: None };
                produce(manager, &mut producer, part.leaf.as_slice(), &part.read(&model), random)
            })
        });
        Ok(true)
    }

    pub fn export(&mut self) -> Checked<bool> {
        let Some(position) = self.pick_own() else { return Ok(false) };
        let entry = &self.held[position].entry;
        let stream = &self.side(entry.side).compute[1];
        match entry.buffer.as_view().export() {
            Err(error) => entry.model.explain(&error)?,
            Ok(mut export) => {
                self.held[position].is_parked = true;
                self.add_duty(move |_| Ok(export.note_use(stream)?));
            }
        }
        Ok(true)
    }
}

fn produce(
    manager: &TransferManager,
    producer: &mut Producer,
    index: &[usize],
    value: &Tree,
    random: &mut Rng,
) -> Checked {
    match (value.leaves[0].bytes(), random.bool()) {
        (Some([]), _) => {}
        (Some(_), true) => {
            let mut relaid = value.refilled(random);
            relaid.assign(value);
            producer.fill(index, owned_source(manager, &relaid, random)?)?;
        }
        (Some(bytes), false) => {
            let middle = random.usize(..=bytes.len());
            for (offset, piece) in [(middle, &bytes[middle..]), (0, &bytes[..middle])] {
                producer.write(index, offset, Literal::array(piece, [piece.len()])?)?;
            }
            producer.finish(index)?;
        }
        (None, true) => producer.fail(index, "as planned")?,
        // The producer is dropped with the leaf begun.
        (None, false) => _ = producer.write(index, 0, Literal::array(&[1u8], [1])?)?,
    }
    Ok(())
}
