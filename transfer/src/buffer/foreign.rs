//! Memory that comes from, or is lent to, code that knows nothing of definition events.

use std::fmt;
use std::sync::Arc;

use bufferry_backend::{Address, Block, Event, Frontier, Stream};
use bufferry_shape::Shape;
use smallvec::SmallVec;

use super::allocate::{check_holdable, need};
use super::hazards::{Definition, Hazards};
use super::{Blocks, BufferView, Place, ShapedBuffer};
use crate::error::leaf_index;
use crate::order::{Blame, Issued, Label, Promise, Work};
use crate::{DefinitionEvent, Error, Result, TransferManager};

impl TransferManager {
    /// A buffer over memory that already holds, or by `ready` will hold, a value of exactly this shape.
    ///
    /// `blocks` has one block for each leaf that has bytes, in order; see [`Device::import_memory`]. Each is given
    /// back after the buffer has been dropped and all work on it, `ready`'s included, has stopped. That is also so
    /// if the call is refused.
    ///
    /// [`Device::import_memory`]: crate::Device::import_memory
    #[doc(alias = "CreateViewOfDeviceBuffer")]
    pub fn import(
        &self,
        shape: &Shape,
        blocks: impl IntoIterator<Item = Block>,
        ready: Option<&Event>,
    ) -> Result<ShapedBuffer> {
        let (core, blocks) = (&*self.0, blocks.into_iter().collect::<Vec<_>>());
        core.device.check_process()?;
        blocks
            .iter()
            .zip(ready.into_iter().cycle())
            .for_each(|(block, ready)| block.note_use(ready));
        core.check()?;
        check_holdable(shape)?;
        let (wanted, given) = (shape.leaves().iter().filter_map(need).count(), blocks.len());
        if wanted != given {
            let shape = shape.brief();
            return Err(Error::InvalidUse(format!(
                "{shape} has {wanted} leaves with bytes, but {given} blocks were given"
            )));
        }

        let mut blocks = blocks.into_iter();
        let mut places = SmallVec::<[Place; 1]>::new();
        for (position, leaf) in shape.leaves().iter().enumerate() {
            let Some(((len, kind), block)) =
                need(leaf).and_then(|need| Some((need, blocks.next()?)))
            else {
                places.push(Place::default());
                continue;
            };
            if !core.device.owns_block(&block) {
                return Err(Error::wrong_device("block", "another device".into(), &core.device));
            }
            if block.is_second_handle() {
                return Err(Error::InvalidUse(format!(
                    "the block for leaf {} came from Device::pinned_block, and its memory is another's to use",
                    leaf_index(shape, position)
                )));
            }
            if block.size() < len || block.kind() != kind {
                let (index, size, has) = (leaf_index(shape, position), block.size(), block.kind());
                return Err(Error::InvalidUse(format!(
                    "leaf {index}, {leaf}, needs {len} bytes of {kind} memory, but its block is {size} bytes of {has} memory"
                )));
            }
            let (address, form) = (block.address(), core.packing.dynamic_form);
            places.push(Place { memory: Some(Arc::new(block)), address, len, kind, form });
        }

        let filled = ready.map(|event| {
            let promise = Promise::new(Label::new(Work::Import), false);
            let (signal, issued) =
                (promise.signal().clone(), Issued { event: event.clone(), blame: Blame::Kernel });
            promise.conclude(event.clone().into(), &[], &[issued], &core.outcomes);
            signal
        });
        let defined = |_| Hazards::new(filled.clone().map_or(Definition::Complete, Definition::By));
        let hazards = places.iter().map(defined).collect();
        Ok(ShapedBuffer::from_parts(&core.device, shape.clone(), places, hazards))
    }
}

/// A hold on a buffer's memory, for code that reads it by address.
///
/// While it lasts the memory stays alive even if the buffer is dropped, writes to it park, and donating it is
/// refused. Dropping it says that the outside reads are over.
///
/// ```
/// use bufferry::{Device, Literal, TransferManager};
///
/// let manager = TransferManager::new(Device::open_default()?);
/// let mut buffer = manager.to_device(Literal::scalar(&1u8))?;
/// let export = buffer.as_view().export()?;
/// export.ready().wait()?; // other code may now read at `export.addresses()`
///
/// let overwrite = manager.to_device_into(Literal::scalar(&2u8), &mut buffer)?;
/// assert!(overwrite.status().is_none());
/// drop(export);
/// overwrite.wait()?;
/// # Ok::<(), bufferry::Error>(())
/// ```
#[doc(alias = "ExternalReference")]
pub struct Export {
    shape: Shape,
    addresses: Vec<Address>,
    ready: DefinitionEvent,
    // Dropped before the hold ends, so that whoever it releases finds the memory free.
    memory: Blocks,
    hold: Hold,
}

struct Hold {
    promise: Promise,
    reads: Frontier,
    device: crate::Device,
}

impl BufferView<'_> {
    /// Lends the view's addresses under a hold. It does not wait: see [`Export::ready`].
    pub fn export(&self) -> Result<Export> {
        self.gate_read(&mut Default::default())?;
        let promise = Promise::new(Label::new(Work::Export), true);
        self.note_read(promise.signal());
        let mut memory = Blocks::new();
        Place::retain_all(self.places(), &mut memory);
        Ok(Export {
            shape: self.shape().clone(),
            addresses: self.addresses().collect(),
            ready: self.definition_event(),
            memory,
            hold: Hold { promise, reads: Frontier::default(), device: self.device().clone() },
        })
    }
}

impl Export {
    /// Its shape, with the layouts that the device holds it in.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// Where each leaf starts, in the order of [`Shape::leaves`]. A leaf that has no bytes is at 0.
    pub fn addresses(&self) -> &[Address] {
        &self.addresses
    }

    /// Says when the data is there. Wait for it, or [hold a stream back](DefinitionEvent::hold_back) with it.
    pub fn ready(&self) -> &DefinitionEvent {
        &self.ready
    }

    /// Makes the hold outlast the work that is now on `stream`, so that it can be dropped without waiting for that.
    pub fn note_use(&mut self, stream: &Stream) -> Result<()> {
        let (point, outcome) = match stream.record_foreign_work() {
            Ok(point) => (Some(point), Ok(())),
            Err(error) => (error.enqueued, Err(error.cause.into())),
        };
        if let Some(point) = &point {
            self.memory.iter().for_each(|block| block.note_use(point));
            self.hold.reads.insert(point);
        }
        outcome
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if self.device.check_process().is_ok() {
            self.promise.record(std::mem::take(&mut self.reads));
        }
    }
}

impl fmt::Debug for Export {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "export of {} on {}", self.shape.brief(), self.hold.device)
    }
}
