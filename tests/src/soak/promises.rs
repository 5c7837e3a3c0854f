//! Promised buffers and exports, behind which other work parks.

use bufferry::{Error, Literal, Producer, TransferManager};
use fastrand::Rng;

use super::Checked;
use super::model::{Content, Reasons, Tree};
use super::part::Part;
use super::program::Program;
use super::transfers::owned_source;

impl Program<'_> {
    /// The model knows from the start what the producer will do.
    pub fn promise(&mut self) -> Checked<bool> {
        let side = self.random.usize(..2);
        let manager = &self.side(side).manager;
        let mut model = Tree::draw(&mut self.random, &self.began).reallocated(&mut self.random);
        model.assign(&model.refilled(&mut self.random));
        for leaf in model.leaves.iter_mut().filter(|leaf| leaf.matrix.len() > 0) {
            if self.random.u8(..16) == 0 {
                leaf.content = Content::Failed(Reasons::PRODUCER);
            }
        }
        let promised = self.unless_unlucky(manager.promise(&model.shape())).transpose()?;
        let Some((buffer, mut producer)) = promised else { return Ok(false) };
        self.keep(side, buffer, model.clone(), true);
        self.add_duty(move |random| {
            (0..model.leaves.len()).rev().try_for_each(|leaf| {
                let part = Part::leaf(&model, leaf);
                let (index, value) = (part.leaf.as_slice(), part.read(&model));
                let Err(refusal) = produce(manager, &mut producer, index, &value, random) else {
                    return Ok(());
                };
                match *refusal.downcast::<Error>()? {
                    fault if value.since().excuses(&fault) => Ok(producer.fail(index, fault)?),
                    refusal => Err(refusal.into()),
                }
            })
        });
        Ok(true)
    }

    pub fn export(&mut self) -> Checked<bool> {
        self.pick_own().map_or(Ok(false), |position| self.export_at(position))
    }

    /// Few other uploads are still waiting when they are cancelled.
    pub fn overwrite_exported(&mut self) -> Checked<bool> {
        let Some(position) = self.pick_own() else { return Ok(false) };
        self.export_at(position)?;
        self.overwrite_at(position)
    }

    fn export_at(&mut self, position: usize) -> Checked<bool> {
        let entry = &self.held[position].entry;
        let stream = &self.side(entry.side).compute[1];
        match entry.buffer.as_view().export() {
            Err(error) => entry.model.explain(&error)?,
            Ok(mut export) => {
                self.held[position].is_parked = true;
                let began = self.began.clone();
                self.add_duty(move |_| match export.note_use(stream) {
                    Err(error) if began.excuses(&error) => Ok(()),
                    noted => Ok(noted?),
                });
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
    let leaf = &value.leaves[0];
    // Raw bytes would have to be in the device's dynamic form.
    match (leaf.bytes(), random.bool() || !leaf.matrix.is_static()) {
        (Some([]), _) => {}
        (Some(_), true) => {
            producer.fill(index, owned_source(manager, &value.relaid(random), random)?)?;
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
