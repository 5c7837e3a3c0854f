//! Copies between arrays, on one device or between two.

use bufferry::{
    ArrayShape, BufferView, BufferViewMut, DeviceCopy, Region, Transfer, TransferManager,
};
use pyo3::prelude::*;

use crate::array::Array;
use crate::dtype::Cast;
use crate::error::Result;
use crate::manager::Manager;
use crate::storage::Locked;
use crate::wait;

fn prepare<'a>(manager: &'a TransferManager, from: BufferView<'a>, cast: Cast) -> DeviceCopy<'a> {
    cast.0.into_iter().fold(manager.copy(from), DeviceCopy::cast)
}

/// A dense, row-major copy on the manager's device.
pub fn to_new(from: &Array, manager: &Bound<'_, Manager>, cast: Cast) -> Result<(Array, Transfer)> {
    let (py, transfers) = (manager.py(), &manager.get().0);
    let shape = ArrayShape::new(cast.apply(from.element()), from.view_dimensions())?;
    let shape = transfers.device_shape(&shape.into())?;
    let mut buffer = wait::for_memory(py, transfers, |soon| Ok(soon.allocate(&shape)?))?;
    let transfer = py.detach(|| {
        from.read(|view| Ok(prepare(from.transfers(), view, cast).over(transfers, &mut buffer)?))
    })?;
    if from.kept_axes().is_some() {
        buffer.reshape(from.dimensions())?;
    }
    Ok((Array::new(manager, buffer), transfer))
}

/// Overwrites an array of the same dimensions. The two may overlap.
pub fn over(py: Python<'_>, from: &Array, to: &Array, cast: Cast) -> Result<Transfer> {
    let dimensions = to.view_dimensions();
    let reshaped =
        (from.view_dimensions() != dimensions).then(|| from.recast(Region::reshape(&dimensions)));
    // A view with gaps cannot be reshaped, and so goes the long way.
    if let Ok(reshaped) = reshaped.transpose()
        && let Some(transfer) =
            py.detach(|| unless_overlapping(reshaped.as_ref().unwrap_or(from), to, cast))?
    {
        return Ok(transfer);
    }
    let (between, _) = to_new(from, to.manager(py), cast)?;
    over(py, &between.recast(Region::reshape(&dimensions))?, to, Cast::default())
}

fn unless_overlapping(from: &Array, to: &Array, cast: Cast) -> Result<Option<Transfer>> {
    let locked = Locked::new([&*from.leaf, &*to.leaf])?;
    let (source, buffer) = (from.to_read(locked.buffer(&from.leaf))?, locked.buffer(&to.leaf));
    to.check_loans(buffer, true)?;
    if source.overlaps(&to.view_of(buffer)?) {
        return Ok(None);
    }
    // SAFETY: the lock keeps other calls away, and this one reads none of the bytes that it writes.
    let target = to.leaf.view_mut(unsafe { BufferViewMut::shared(buffer) }, to.regions())?;
    Ok(Some(prepare(from.transfers(), source, cast).over(to.transfers(), target)?))
}

/// The array, or else a copy, with a view that has just its own dimensions.
pub fn squeezed(py: Python<'_>, array: &Array) -> Result<Array> {
    let copy = || Ok(to_new(array, array.manager(py), Cast::default())?.0);
    array.squeezed().map_or_else(copy, Ok)
}

/// A copy that has been made by the time that this returns, so that its source may be written by any means.
pub fn snapshot(py: Python<'_>, array: &Array) -> Result<Array> {
    let (copy, transfer) = to_new(array, array.manager(py), Cast::default())?;
    wait::finish(py, &transfer).map(|()| copy)
}
