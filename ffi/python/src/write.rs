//! Writes to arrays that exist: assignment, and `to_device` with `out`.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use bufferry::{Region, Source, TransferManager};
use pyo3::prelude::*;
use pyo3::types::{PyComplex, PyFloat, PyInt, PyList, PyTuple};

use crate::array::Array;
use crate::dtype::{self, Cast};
use crate::error::{Failure, Result};
use crate::host::{HostArray, HostValue, overlaps_any};
use crate::pending::Pending;
use crate::source::Input;
use crate::storage::Leaf;
use crate::tree::Tree;
use crate::upload::{try_borrowed, upload_new, with_cast};
use crate::{cancel, copy, wait};

/// Writes each leaf over the array that `out` has in its place, as if all were read first.
pub fn overwrite<'py>(tree: &Tree<'py>, out: &Bound<'py, PyAny>, non_blocking: bool) -> Result<()> {
    let (py, mut targets, mut written) =
        (out.py(), tree.leaves_of(out)?.into_iter(), Written::default());
    // Types and shapes are all checked before anything is written.
    let writes = tree.try_map(|leaf| {
        Write::new(leaf, Array::of(&targets.next().expect("one for each leaf"))?)?
            .detached_from(py, &mut written)
    })?;
    run(py, writes, non_blocking, |leaf, failure| tree.blame(leaf, failure))
}

/// `to[...] = value`. Python's own numbers and lists take the array's type, as in NumPy.
pub fn assign(to: &Array, value: &Bound<'_, PyAny>) -> Result<()> {
    let (py, mut value) = (value.py(), value.clone());
    if value.is_instance_of::<PyInt>()
        || value.is_instance_of::<PyFloat>()
        || value.is_instance_of::<PyComplex>()
        || value.is_instance_of::<PyList>()
        || value.is_instance_of::<PyTuple>()
    {
        value = py.import("numpy")?.call_method1("asarray", (value, to.dtype(py)?))?;
    }
    let write = Write::new(&value, to.clone())?.detached_from(py, &mut Written::default())?;
    run(py, vec![write], false, |_, failure| failure)
}

fn run(
    py: Python<'_>,
    writes: Vec<Write>,
    non_blocking: bool,
    blame: impl Fn(usize, Failure) -> Failure,
) -> Result<()> {
    // The library that owns such memory cannot wait for it.
    let foreign = writes
        .iter()
        .map(|write| &write.to)
        .filter(|to| to.leaf.storage.is_foreign && !non_blocking);
    let (foreign, mut pending) = (Vec::from_iter(foreign.cloned()), Pending::default());
    for (position, write) in writes.into_iter().enumerate() {
        write.start(py, &mut pending, non_blocking).map_err(|failure| blame(position, failure))?;
    }
    pending.finish(py, non_blocking)?;
    foreign.iter().try_for_each(|to| wait::for_outcome(py, &to.event()?, None))
}

/// What a call writes.
#[derive(Default)]
struct Written {
    leaves: HashSet<*const Leaf>,
    foreign: Vec<Range<u64>>,
}

impl Written {
    fn may_have(&self, array: &Array) -> Result<bool> {
        let is_aliased =
            array.foreign_range()?.is_some_and(|range| overlaps_any(&range, &self.foreign));
        Ok(is_aliased || self.leaves.contains(&Arc::as_ptr(&array.leaf)))
    }
}

/// A value that fits an array.
struct Write {
    from: Input,
    to: Array,
    cast: Cast,
}

impl Write {
    fn new(value: &Bound<'_, PyAny>, to: Array) -> Result<Self> {
        let from = Input::of(value, to.manager(value.py()))?;
        let (from, element) = match from {
            Input::Host(host) => {
                let element = host.array().element_type();
                (Input::Host(HostArray::fit_to(host, &to)?), element)
            }
            Input::Array(ref array) => {
                if array.dimensions() != to.dimensions() {
                    let (found, wanted) = (array.dimensions(), to.dimensions());
                    return Err(Failure::invalid(format!(
                        "a value of shape {found:?} does not fit an array of shape {wanted:?}"
                    )));
                }
                let element = array.element();
                (from, element)
            }
        };
        let cast = Cast::between(element, to.element());
        dtype::check_written(cast.apply(element), to.element())?;
        Ok(Self { from, to, cast })
    }

    /// Reads the value now, if one of the call's writes so far may change it.
    fn detached_from(mut self, py: Python<'_>, written: &mut Written) -> Result<Self> {
        written.foreign.extend(self.to.foreign_range()?);
        self.from = match self.from {
            Input::Host(host)
                if !written.foreign.is_empty()
                    && overlaps_any(&host.range()?, &written.foreign) =>
            {
                let (manager, value) = (self.to.manager(py), HostValue::array(host));
                let buffer = upload_new(py, self.to.transfers(), &value, Cast::default())?;
                Input::Array(
                    Array::new(manager, buffer).recast(Region::reshape(self.to.dimensions()))?,
                )
            }
            Input::Array(array) if written.may_have(&array)? => {
                Input::Array(copy::snapshot(py, &array)?)
            }
            other => other,
        };
        // Only now, since a copy within one leaf minds its own overlap.
        written.leaves.insert(Arc::as_ptr(&self.to.leaf));
        Ok(self)
    }

    fn start(self, py: Python<'_>, pending: &mut Pending, non_blocking: bool) -> Result<()> {
        let Self { from, to, cast } = self;
        match from {
            Input::Host(host) => {
                let value = HostValue::array(host);
                let upload = |manager: &TransferManager, source: Source<'_>| {
                    to.write(|view| Ok(manager.to_device_into(with_cast(source, cast), view)?))
                };
                if non_blocking || try_borrowed(py, to.transfers(), &value, upload)?.is_none() {
                    let done =
                        pending.upload(py, &value, |source| upload(to.transfers(), source))?;
                    cancel::note(non_blocking.then_some(&to), &done);
                }
            }
            Input::Array(array) => {
                let transfer = copy::over(py, &array, &to, cast)?;
                cancel::note(non_blocking.then_some(&to), transfer.event());
                pending.add_copy(&array, transfer);
            }
        }
        Ok(())
    }
}
