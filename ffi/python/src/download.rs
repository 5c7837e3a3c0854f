//! `from_device`.

use std::sync::Arc;

use bufferry::{BufferView, Transfer, TransferManager};
use numpy::npyffi::NPY_ARRAY_WRITEABLE;
use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::array::Array;
use crate::error::{Failure, Result};
use crate::host::{self, HostArray, HostValue, Kept};
use crate::tree::Tree;
use crate::{copy, dtype, wait};

#[pyfunction]
#[pyo3(signature = (tree, *, out = None))]
pub fn from_device<'py>(
    tree: &Bound<'py, PyAny>,
    out: Option<Bound<'py, PyAny>>,
) -> Result<Bound<'py, PyAny>> {
    let (py, tree) = (tree.py(), Tree::new(tree)?);
    let mut given = out.as_ref().map(|out| tree.leaves_of(out)).transpose()?.into_iter().flatten();
    let (mut arrays, mut results) = (Vec::new(), Vec::new());
    let hosts = tree.try_map(|leaf| {
        let array = Array::of(leaf)?;
        let result = match given.next() {
            Some(result) => check_out(result, &array)?,
            None => host::empty(py, array.transfers(), &array.row_major()?)?,
        };
        let host = HostArray::of_numpy(&result)?;
        arrays.push(array);
        results.push(result.into_any());
        Ok(host)
    })?;

    if out.is_some() {
        prepare_for_out(py, &mut arrays, &hosts)?;
    }

    let (mut downloads, mut hosts, mut first) =
        (Downloads { py, started: Vec::new() }, hosts.into_iter(), 0);
    while first < arrays.len() {
        let whole = whole_storage(&arrays[first..]);
        let started = match whole {
            Some(all) => downloads
                .start_all(all, &HostValue::tuple(hosts.by_ref().take(all.len()).collect())?),
            None => downloads.start_one(
                &arrays[first],
                &HostValue::array(
                    hosts.next().expect("one for each array").fit_to(&arrays[first])?,
                ),
            ),
        };
        started.map_err(
            |failure| if whole.is_some() { failure } else { tree.blame(first, failure) },
        )?;
        first += whole.map_or(1, <[_]>::len);
    }
    downloads.finish()?;
    out.map_or_else(|| tree.rebuild(py, results), Ok)
}

fn prepare_for_out(py: Python<'_>, arrays: &mut [Array], out: &[HostArray]) -> Result<()> {
    let written = out.iter().map(HostArray::range).collect::<Result<Vec<_>>>()?;
    for array in arrays {
        if array.foreign_range()?.is_some_and(|range| host::overlaps_any(&range, &written)) {
            *array = copy::snapshot(py, array)?;
        }
        // A copy that is queued behind its producer could not be called back on Ctrl-C.
        wait::for_outcome(py, &array.event()?, None)?;
    }
    Ok(())
}

/// An array of the caller's that a download may fill.
fn check_out<'py>(out: Bound<'py, PyAny>, from: &Array) -> Result<Bound<'py, PyUntypedArray>> {
    let out = out
        .cast_into::<PyUntypedArray>()
        .map_err(|_| PyTypeError::new_err("out must hold NumPy arrays"))?;
    let (dtype, element) = (out.dtype(), from.element());
    if out.shape() != from.dimensions()
        || dtype::element_type(&dtype)? != element
        || dtype.is_native_byteorder() == Some(false)
    {
        let (name, wanted) = (dtype::name(element), from.dimensions());
        return Err(Failure::invalid(format!(
            "out is {dtype}{:?}, but the array is {name}{wanted:?}",
            out.shape()
        )));
    }
    // SAFETY: it is a live array.
    if unsafe { (*out.as_array_ptr()).fields.flags } & NPY_ARRAY_WRITEABLE == 0 {
        return Err(Failure::invalid("out is read-only"));
    }
    Ok(out)
}

/// The first arrays, if they are all of one tuple in its own order.
fn whole_storage(arrays: &[Array]) -> Option<&[Array]> {
    let storage = &arrays[0].leaf.storage;
    let is_in_place = |(position, array): (usize, &Array)| {
        Arc::ptr_eq(&array.leaf.storage, storage)
            && array.leaf.position == Some(position)
            && array.regions().is_empty()
    };
    arrays.get(..storage.shape.leaf_count()).filter(|all| all.iter().enumerate().all(is_in_place))
}

/// Those that are dropped unfinished, as on Ctrl-C, are cancelled.
struct Downloads<'py> {
    py: Python<'py>,
    started: Vec<(Transfer, Kept)>,
}

impl Downloads<'_> {
    fn start_one(&mut self, from: &Array, to: &HostValue) -> Result<()> {
        let kept = to.keep(self.py);
        self.started
            .push(self.py.detach(|| from.read(|view| start(from.transfers(), view, to, kept)))?);
        Ok(())
    }

    fn start_all(&mut self, from: &[Array], to: &HostValue) -> Result<()> {
        let kept = to.keep(self.py);
        self.started.push(self.py.detach(|| {
            let buffer = from[0].leaf.storage.lock()?;
            from.iter().try_for_each(|array| array.check_loans(&buffer, false))?;
            start(from[0].transfers(), buffer.as_view(), to, kept)
        })?);
        Ok(())
    }

    fn finish(mut self) -> Result<()> {
        for (transfer, kept) in &self.started {
            wait::for_outcome(self.py, transfer.event(), None)?;
            // SAFETY: the download has succeeded.
            unsafe { kept.clone().end(self.py) };
        }
        self.started.clear();
        Ok(())
    }
}

impl Drop for Downloads<'_> {
    fn drop(&mut self) {
        wait::stop(self.py, self.started.iter().map(|(transfer, _)| transfer));
    }
}

fn start(
    manager: &TransferManager,
    from: BufferView<'_>,
    to: &HostValue,
    kept: Kept,
) -> Result<(Transfer, Kept)> {
    let owners = kept.clone();
    // SAFETY: the arrays are new or were found writable, and `kept` holds them until the transfer has let go.
    let transfer = unsafe {
        manager
            .from_device_into_raw(from, to.literal_mut()?, move |outcome| owners.release(&outcome))
    };
    Ok((transfer?, kept))
}
