//! Buffers over memory that other code has filled.

use std::sync::Arc;

use bufferry_backend::{Block, Device, Event};
use bufferry_shape::Shape;
use smallvec::SmallVec;

use super::allocate::{check_holdable, storage_for};
use super::hazards::{Definition, Hazards};
use super::{LeafMemory, ShapedBuffer};
use crate::error::{leaf_index, named};
use crate::order::{Completion, Label, Work};
use crate::{DynamicForm, Error, Result};

impl ShapedBuffer {
    /// A buffer with one of `blocks` for each leaf that has bytes, defined once `ready` has been reached.
    pub(crate) fn import(
        device: &Device,
        shape: &Shape,
        form: DynamicForm,
        blocks: Vec<Block>,
        ready: Option<&Event>,
    ) -> Result<Self> {
        check_holdable(shape)?;
        let (wanted, given) = (shape.leaves().iter().filter_map(storage_for).count(), blocks.len());
        if wanted != given {
            let shape = shape.brief();
            return Err(Error::InvalidUse(format!(
                "{shape} has {wanted} leaves with bytes, but {given} blocks were given"
            )));
        }

        let mut blocks = blocks.into_iter();
        let mut memory = SmallVec::<[LeafMemory; 1]>::new();
        for (position, leaf) in shape.leaves().iter().enumerate() {
            let Some(((len, kind), block)) =
                storage_for(leaf).and_then(|storage| Some((storage, blocks.next()?)))
            else {
                memory.push(LeafMemory::default());
                continue;
            };
            if !device.owns_block(&block) {
                return Err(Error::wrong_device("block", "another device".into(), device));
            }
            if block.is_second_handle() {
                return Err(Error::InvalidUse(format!(
                    "the block for {} came from Device::pinned_block, and its memory is another's to use",
                    named(&leaf_index(shape, position))
                )));
            }
            if block.is_pooled() {
                return Err(Error::InvalidUse(format!(
                    "the block for {} came from a memory pool, so it may hold another buffer's bytes; \
                     use TransferManager::allocate, or fill the block and pass it through Device::import_memory",
                    named(&leaf_index(shape, position))
                )));
            }
            if block.size() < len || block.kind() != kind {
                let (index, size, has) =
                    (named(&leaf_index(shape, position)), block.size(), block.kind());
                return Err(Error::InvalidUse(format!(
                    "{index}, {leaf}, needs {len} bytes of {kind} memory, but its block is {size} bytes of {has} memory"
                )));
            }
            let address = block.address();
            memory.push(LeafMemory { block: Some(Arc::new(block)), address, len, kind, form });
        }

        let filled = ready.map(|event| Completion::of(Label::new(Work::Import), event));
        let definition = filled.map_or(Definition::Complete, Definition::By);
        let hazards = memory.iter().map(|leaf| {
            let mut hazards = Hazards::new(definition.clone());
            if let Some(block) = &leaf.block {
                hazards.is_frozen = block.is_read_only();
                // The lender's own work may still be reading the memory.
                let uses = block.uses();
                if uses.iter().any(|event| Some(event) != ready && !event.is_reached()) {
                    hazards.note_read(&Completion::at(Label::new(Work::EarlierUse), uses));
                }
            }
            hazards
        });
        let hazards = hazards.collect();
        Ok(ShapedBuffer::from_parts(device, shape.clone(), memory, hazards))
    }
}
