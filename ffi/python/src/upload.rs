//! `to_device`.

use bufferry::{ArrayShape, DefinitionEvent, Shape, ShapedBuffer, Source, TransferManager};
use bufferry_ffi::wait::end_of_slice;
use pyo3::prelude::*;

use crate::array::Array;
use crate::dtype::Cast;
use crate::error::{Failure, Result};
use crate::host::HostValue;
use crate::like::Framework;
use crate::manager::Manager;
use crate::pending::Pending;
use crate::source::Input;
use crate::tree::Tree;
use crate::{cancel, copy, wait, write};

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

    let arrays = to_arrays(&tree, &manager, cast, non_blocking, |_| None)?;
    tree.rebuild(
        py,
        Framework::give_all(like, py, arrays, |leaf, failure| tree.blame(leaf, failure))?,
    )
}

/// A copy of each leaf on the manager's device. `in_place` may give a stand-in for the copy of a `bufferry.Array`.
pub fn to_arrays(
    tree: &Tree<'_>,
    manager: &Bound<'_, Manager>,
    cast: Cast,
    non_blocking: bool,
    mut in_place: impl FnMut(&Array) -> Option<Array>,
) -> Result<impl Iterator<Item = Array>> {
    let py = manager.py();
    let (mut hosts, mut pending) = (Vec::with_capacity(tree.leaves.len()), Pending::default());
    let copies = tree.try_map(|leaf| match Input::of(leaf, manager)? {
        Input::Host(host) => {
            hosts.push(host);
            Ok(None)
        }
        Input::Array(array) => {
            if leaf.is_exact_instance_of::<Array>()
                && let Some(array) = in_place(&array)
            {
                return Ok(Some(array));
            }
            let (copy, transfer) = copy::to_new(&array, manager, cast)?;
            cancel::note(non_blocking.then_some(&copy), transfer.event());
            pending.add_copy(&array, transfer);
            Ok(Some(copy))
        }
    })?;
    let started = (!hosts.is_empty())
        .then(|| start_new(py, &manager.get().0, &HostValue::new(hosts)?, cast, non_blocking))
        .transpose()?;
    pending.finish(py, non_blocking)?;

    let mut uploaded = started.into_iter().flat_map(|(buffer, running)| {
        Array::all_of(manager, buffer)
            .inspect(move |array| running.iter().for_each(|done| cancel::note([array], done)))
    });
    Ok(copies.into_iter().filter_map(move |copy| copy.or_else(|| uploaded.next())))
}

/// One transfer into new memory. The value has been read when it returns.
pub fn upload_new(
    py: Python<'_>,
    manager: &TransferManager,
    value: &HostValue,
    cast: Cast,
) -> Result<ShapedBuffer> {
    Ok(start_new(py, manager, value, cast, false)?.0)
}

/// [`upload_new`], or with `non_blocking` its start and its event.
fn start_new(
    py: Python<'_>,
    manager: &TransferManager,
    value: &HostValue,
    cast: Cast,
    non_blocking: bool,
) -> Result<(ShapedBuffer, Option<DefinitionEvent>)> {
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
        return Ok((buffer, None));
    }
    let mut buffer = wait::for_memory(py, manager, |soon| Ok(soon.allocate(&shape)?))?;
    let mut pending = Pending::default();
    let done = pending.upload(py, value, |source| {
        Ok(manager.to_device_into(with_cast(source, cast), &mut buffer)?)
    })?;
    pending.finish(py, non_blocking)?;
    Ok((buffer, non_blocking.then_some(done)))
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
    match py.detach(|| upload(&manager.with_deadline(end_of_slice()), value.literal()?.into())) {
        Err(failure) if failure.is_timeout() => Ok(None),
        result => result.map(Some),
    }
}

pub fn with_cast(source: Source<'_>, cast: Cast) -> Source<'_> {
    cast.0.into_iter().fold(source, Source::cast)
}
