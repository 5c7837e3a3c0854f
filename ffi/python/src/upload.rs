//! `to_device`.

use bufferry::{ArrayShape, MemoryKind, Shape, ShapedBuffer, Source, TransferManager};
use pyo3::prelude::*;

use crate::array::Array;
use crate::dtype::Cast;
use crate::error::{Failure, Result};
use crate::host::{HostArray, HostValue, Kept};
use crate::like::Framework;
use crate::manager::Manager;
use crate::pending::Pending;
use crate::source::Input;
use crate::tree::Tree;
use crate::{copy, wait, write};

/// Up to this size the caller's thread stages an upload itself. It seldom waits, and has little to do again if it must.
const BORROWED_BYTES: usize = 16 << 20;

#[pyfunction]
#[pyo3(signature = (tree, *, like = None, cast = None, out = None, non_blocking = false, manager = None))]
pub fn to_device<'py>(
    tree: &Bound<'py, PyAny>,
    like: Option<&str>,
    cast: Option<&Bound<'py, PyAny>>,
    out: Option<Bound<'py, PyAny>>,
    non_blocking: bool,
    manager: Option<Bound<'py, Manager>>,
) -> Result<Bound<'py, PyAny>> {
    let (py, tree) = (tree.py(), Tree::new(tree)?);
    if let Some(out) = out {
        if like.is_some() || cast.is_some() || manager.is_some() {
            return Err(Failure::invalid(
                "out decides the device and the types, so it goes without like, cast and manager",
            ));
        }
        write::overwrite(&tree, &out, non_blocking)?;
        return Ok(out);
    }
    let (like, cast) = (Framework::parse(like)?, Cast::parse(cast)?);
    let manager = Framework::manager(like, py, manager)?;

    let (mut hosts, mut pending) = (Vec::with_capacity(tree.leaves.len()), Pending::default());
    let copies = tree.try_map(|leaf| match Input::of(leaf, &manager)? {
        Input::Host(host) => {
            hosts.push(host);
            Ok(None)
        }
        Input::Array(array) => {
            let (copy, transfer) = copy::to_new(&array, &manager, cast)?;
            pending.add_copy(&array, transfer);
            Ok(Some(copy))
        }
    })?;
    let buffer = (!hosts.is_empty())
        .then(|| upload_new(py, &manager.get().0, &HostValue::new(hosts)?, cast, non_blocking))
        .transpose()?;
    pending.finish(py, non_blocking)?;

    let mut uploaded = buffer.into_iter().flat_map(|buffer| Array::all_of(&manager, buffer));
    let arrays = copies.into_iter().filter_map(|copy| copy.or_else(|| uploaded.next()));
    tree.rebuild(
        py,
        Framework::give_all(like, py, arrays, |leaf, failure| tree.blame(leaf, failure))?,
    )
}

/// One transfer into new memory.
pub fn upload_new(
    py: Python<'_>,
    manager: &TransferManager,
    value: &HostValue,
    cast: Cast,
    non_blocking: bool,
) -> Result<ShapedBuffer> {
    let recast = |_: &_, array: &ArrayShape| {
        ArrayShape::new(cast.apply(array.element_type()), array.dimensions())
    };
    let shape: Shape =
        if cast.0.is_some() { value.shape.try_map_arrays(recast)? } else { value.shape.clone() };
    let shape = manager.device_shape(&shape)?;
    if !non_blocking
        && let Some(buffer) = try_borrowed(py, manager, value, |soon, source| {
            let mut buffer = soon.allocate(&shape)?;
            soon.to_device_into(with_cast(source, cast), &mut buffer)?;
            Ok(buffer)
        })?
    {
        return Ok(buffer);
    }
    let mut buffer = wait::for_memory(py, manager, |soon| Ok(soon.allocate(&shape)?))?;
    let mut pending = Pending::default();
    pending.upload(py, value, |source| {
        Ok(manager.to_device_into(with_cast(source, cast), &mut buffer)?)
    })?;
    pending.finish(py, non_blocking)?;
    Ok(buffer)
}

/// A host array as a read-only one of ours. It is copied only for a GPU, or if it has gaps or another order.
pub fn shared_if_possible(
    manager: &Bound<'_, Manager>,
    array: HostArray,
    borrowed: &mut Vec<Kept>,
) -> Result<Array> {
    let (py, transfers, shape) = (manager.py(), &manager.get().0, array.array());
    // An upload also checks that sub-byte elements are in range.
    let start = array
        .dense_start()
        .filter(|_| !manager.get().is_cuda())
        .filter(|_| shape.element_count() > 0 && shape.element_type().bit_width() >= 8);
    let value = HostValue::array(array);
    let Some(start) = start else {
        return Ok(Array::new(manager, upload_new(py, transfers, &value, Cast::default(), false)?));
    };
    let kept = value.keep(py);
    borrowed.push(kept.clone());
    // SAFETY: `kept` holds the memory, and the buffer is frozen before anything sees it.
    let block = unsafe {
        transfers.device().import_memory(MemoryKind::Device, start, value.bytes(), move |outcome| {
            kept.release(&outcome)
        })
    }?;
    let mut buffer = transfers.import(&value.shape, [block], None)?;
    buffer.freeze();
    Ok(Array::new(manager, buffer))
}

/// The quick way for a small value. `None` if it is large, or had to wait for longer than a signal may.
pub fn try_borrowed<T: Send>(
    py: Python<'_>,
    manager: &TransferManager,
    value: &HostValue,
    upload: impl FnOnce(&TransferManager, Source<'_>) -> Result<T> + Send,
) -> Result<Option<T>> {
    if value.bytes() > BORROWED_BYTES {
        return Ok(None);
    }
    match py
        .detach(|| upload(&manager.with_deadline(wait::end_of_slice()), value.literal()?.into()))
    {
        Err(failure) if failure.is_timeout() => Ok(None),
        result => result.map(Some),
    }
}

pub fn with_cast(source: Source<'_>, cast: Cast) -> Source<'_> {
    cast.0.into_iter().fold(source, Source::cast)
}
