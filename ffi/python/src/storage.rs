//! The buffers behind arrays.
//!
//! The arrays of one transfer share its buffer, so that they can also come back as one. Each takes its leaf out when
//! it goes, and so frees its own bytes.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use bufferry::{ArrayShape, BufferView, BufferViewMut, Region, Shape, ShapedBuffer};
use bufferry_ffi::sync::lock;
use pyo3::prelude::*;

use crate::cancel::Writes;
use crate::error::{Failure, Result};
use crate::loans::{Borrower, Loan, Loans};
use crate::manager::Manager;
use crate::part::Part;

/// One array, or a flat tuple of them.
pub struct Storage {
    pub manager: Py<Manager>,
    pub shape: Shape,
    /// Whether the memory is another library's, whose own uses of it no event knows of.
    pub is_foreign: bool,
    /// Held only to start work, and never to wait for it.
    buffer: Mutex<ShapedBuffer>,
}

impl Storage {
    pub fn lock(&self) -> Result<MutexGuard<'_, ShapedBuffer>> {
        // In a forked child, a thread that is gone may hold it.
        self.manager.get().0.device().check_process()?;
        Ok(lock(&self.buffer))
    }
}

/// Several storages, locked in the order of their addresses.
pub struct Locked<'a>(Vec<(*const Storage, MutexGuard<'a, ShapedBuffer>)>);

impl<'a> Locked<'a> {
    pub fn new(leaves: impl IntoIterator<Item = &'a Leaf>) -> Result<Self> {
        let mut storages: Vec<_> = leaves.into_iter().map(|leaf| &leaf.storage).collect();
        storages.sort_by_key(|storage| Arc::as_ptr(storage));
        storages.dedup_by_key(|storage| Arc::as_ptr(storage));
        let locked =
            storages.into_iter().map(|storage| Ok((Arc::as_ptr(storage), storage.lock()?)));
        locked.collect::<Result<_>>().map(Self)
    }

    /// The buffer of one of those leaves.
    pub fn buffer(&self, leaf: &Leaf) -> &ShapedBuffer {
        &self.0[self.0.partition_point(|(storage, _)| *storage < Arc::as_ptr(&leaf.storage))].1
    }
}

/// One array of a storage, which it shares with its slices.
pub struct Leaf {
    pub storage: Arc<Storage>,
    /// `None` if the storage is no tuple.
    pub position: Option<usize>,
    /// Taken after the storage's lock.
    loans: Mutex<Loans>,
    /// Locked as the loans are.
    pub writes: Writes,
}

impl Leaf {
    /// A leaf for each array of the buffer.
    pub fn all_of(
        manager: &Bound<'_, Manager>,
        buffer: ShapedBuffer,
        is_foreign: bool,
    ) -> impl Iterator<Item = Arc<Self>> + use<> {
        let (shape, manager) = (buffer.shape().clone(), manager.clone().unbind());
        let (count, is_tuple) = (shape.leaf_count(), shape.is_tuple());
        let storage = Arc::new(Storage { manager, shape, is_foreign, buffer: Mutex::new(buffer) });
        (0..count).map(move |position| {
            let (storage, position) = (Arc::clone(&storage), is_tuple.then_some(position));
            Arc::new(Self { storage, position, loans: Mutex::default(), writes: Writes::default() })
        })
    }

    pub fn array(&self) -> &ArrayShape {
        let shape = &self.storage.shape;
        let leaf = self.position.map_or(shape, |position| &shape.children()[position]);
        leaf.as_array().expect("a storage holds only arrays")
    }

    /// Regions of the leaf, of which each is within the one before. `buffer` is its storage's.
    pub fn view<'a>(&self, buffer: &'a ShapedBuffer, regions: &[Region]) -> Result<BufferView<'a>> {
        let whole = buffer.view(self.position.as_slice())?;
        Ok(regions.iter().try_fold(whole, |view, region| view.region(region))?)
    }

    pub fn view_mut<'a>(
        &self,
        buffer: BufferViewMut<'a>,
        regions: &[Region],
    ) -> Result<BufferViewMut<'a>> {
        let whole = buffer.view_mut(self.position.as_slice())?;
        Ok(regions.iter().try_fold(whole, BufferViewMut::region)?)
    }

    /// Whether work on one of two parts follows work on the other. `None` is all of the leaf.
    pub fn overlap(
        &self,
        buffer: &ShapedBuffer,
        one: Option<&Part>,
        other: Option<&Part>,
    ) -> Result<bool> {
        // A leaf with no bytes is still ordered, as a whole.
        if self.array().element_count() == 0 {
            return Ok(true);
        }
        let view = |part: Option<&Part>| self.view(buffer, part.map_or(&[], |part| &part.regions));
        let is_apart = one.zip(other).is_some_and(|(one, other)| one.is_apart_from(other));
        Ok(!is_apart && view(one)?.overlaps(&view(other)?))
    }

    fn span(&self, part: Option<&Part>) -> Range<usize> {
        match self.array().element_count() {
            0 => 0..1,
            count => part.map_or(0..count, |part| part.span(self.array().dimensions())),
        }
    }

    /// Notes a loan, which lasts as long as `token`.
    pub fn lend(&self, part: Option<Arc<Part>>, borrower: Borrower, token: &Arc<()>) {
        let span = self.span(part.as_deref());
        lock(&self.loans).add(span, Loan { part, borrower, token: Arc::downgrade(token) });
    }

    /// Refuses a use that would wait for the caller itself.
    pub fn check_loans(
        &self,
        buffer: &ShapedBuffer,
        part: Option<&Part>,
        is_write: bool,
    ) -> Result<()> {
        for loan in lock(&self.loans).near(self.span(part)) {
            if let Some(refusal) = loan.refusal(is_write)
                && self.overlap(buffer, loan.part.as_deref(), part)?
            {
                return Err(Failure::invalid_state(refusal));
            }
        }
        Ok(())
    }
}

impl Drop for Leaf {
    fn drop(&mut self) {
        if let Some(position) = self.position.filter(|_| Arc::strong_count(&self.storage) > 1) {
            let taken = self.storage.lock().map(|mut buffer| buffer.take([position]));
            drop(taken);
        }
    }
}
