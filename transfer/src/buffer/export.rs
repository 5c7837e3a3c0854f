//! Memory that is lent to code that knows nothing of definition events.

use std::fmt;
use std::sync::Arc;

use bufferry_backend::runtime::WorkQueue;
use bufferry_backend::{Address, Block, Device, DeviceError, Event, Frontier, Stream, SubmitError};
use bufferry_shape::Shape;

use super::{Blocks, BufferView, slab};
use crate::order::{DefinitionEvent, Dependencies, Label, Promise, Work};
use crate::{Error, Result};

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
    memory: Blocks,
    /// `None` once it is being dropped.
    hold: Option<Promise>,
    /// The outside reads that it has been told of.
    reads: Dependencies,
    device: Device,
}

impl BufferView<'_> {
    /// Lends the view's addresses under a hold. It does not wait: see [`Export::ready`].
    ///
    /// A region must be [contiguous](Self::is_contiguous), since its address and its shape could not say where it is.
    pub fn export(&self) -> Result<Export> {
        if !self.is_contiguous() {
            return Err(Error::InvalidUse(format!(
                "the region {} is not one run of bytes, so it cannot be exported; export a slice that covers it, or a copy",
                self.shape().brief()
            )));
        }
        self.export_runs()
    }

    /// [`export`](Self::export), also of a region with gaps, for a reader that has the view's [runs](Self::runs).
    pub fn export_runs(&self) -> Result<Export> {
        self.add_read_dependencies(&mut Default::default())?;
        let promise = Promise::by_user(Label::new(Work::Export));
        self.note_read(promise.completion());
        let memory = slab::blocks_of(&self.buffer().memory, self.leaves());
        Ok(Export {
            shape: self.shape().clone(),
            addresses: self.addresses().collect(),
            ready: self.definition_event(),
            memory,
            hold: Some(promise),
            reads: Dependencies::default(),
            device: self.device().clone(),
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

    /// The blocks that hold its leaves and no others, in the order of the leaves. Neighbours may share one, and a region
    /// has that of its whole leaf. A clone keeps the memory alive, but holds back no write.
    pub fn blocks(&self) -> &[Arc<Block>] {
        &self.memory
    }

    /// Says when the data is there. Wait for it, or [hold a stream back](DefinitionEvent::hold_back) with it.
    pub fn ready(&self) -> &DefinitionEvent {
        &self.ready
    }

    /// Makes the hold outlast the work that is now on `stream`, so that it can be dropped without waiting for that.
    ///
    /// # Errors
    /// The stream is capturing a graph. The hold then lasts until the library next uses the stream after that.
    pub fn note_use(&mut self, stream: &Stream) -> Result<()> {
        self.device.check_process()?;
        match stream.record_foreign_work() {
            Ok(point) => {
                self.outlast(&point);
                Ok(())
            }
            Err(error) => {
                let reads = Promise::by_user(Label::new(Work::Launch));
                self.reads.after(reads.completion());
                end_unrecorded(reads, self.memory.clone(), stream, &error, Frontier::default());
                Err(error.cause.into())
            }
        }
    }

    /// [`note_use`](Self::note_use) for all work that is now on the device, for when the reader's stream may be gone.
    ///
    /// A background thread waits for that work, and may take in some that comes later. On CUDA this spoils a graph
    /// capture that is under way.
    pub fn note_device_use(&mut self) {
        // This fails only in a forked child, which has no work.
        self.device.record_all().iter().for_each(|point| self.outlast(point));
    }

    fn outlast(&mut self, point: &Event) {
        self.memory.iter().for_each(|block| block.note_use(point));
        self.reads.points.insert(point);
    }
}

/// Gives the order of other code's work on `stream`, behind which no point could be recorded. That work follows
/// `earlier`, and `memory` is not reused before it has stopped.
pub(crate) fn end_unrecorded(
    work: Promise,
    memory: Blocks,
    stream: &Stream,
    error: &SubmitError,
    earlier: Frontier,
) {
    let end = move |points: Frontier| {
        for block in memory {
            points.iter().for_each(|point| block.note_use(point));
        }
        work.record(points);
    };
    match (&error.enqueued, &error.cause) {
        (Some(point), _) => end(point.clone().into()),
        // What was enqueued before the capture began may still be running.
        (None, DeviceError::Capturing) => stream.on_next_point(|point| end(point.into())),
        (None, _) => end(earlier),
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        // First, so that whoever the hold releases finds the memory free.
        self.memory.clear();
        if let Some(hold) = self.hold.take().filter(|_| self.device.check_process().is_ok()) {
            hold.hand_over(self.reads.promised());
            let reads = std::mem::take(&mut self.reads);
            match reads.is_recorded() {
                true => hold.record(reads.points),
                // Not the callback thread, where a callback may be waiting for this.
                false => hold.record_after(reads, &WorkQueue::new("bufferry-watch")),
            }
        }
    }
}

impl fmt::Debug for Export {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "export of {} on {}", self.shape.brief(), self.device)
    }
}
