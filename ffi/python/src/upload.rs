//! `to_device`, and assignment to an array.

use std::sync::mpsc::{self, Receiver};
use std::time::Instant;

use bufferry::{
    ArrayShape, DefinitionEvent, Error, Shape, ShapedBuffer, Source, Transfer, TransferManager,
};
use pyo3::prelude::*;
use pyo3::types::{PyComplex, PyFloat, PyInt, PyList, PyTuple};

use crate::array::Array;
use crate::dtype::{self, Cast};
use crate::error::{Failure, Result};
use crate::host::{HostArray, HostValue, Kept};
use crate::like::Framework;
use crate::manager::Manager;
use crate::source::Input;
use crate::tree::Tree;
use crate::{copy, wait};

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
        overwrite(&tree, &out, non_blocking)?;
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
        Input::Ours(array) => Ok(Some(copy::to_new(&array, &manager, cast)?.0)),
        Input::Borrowed(array) => {
            let (copy, transfer) = copy::to_new(&array, &manager, cast)?;
            pending.copies.push(transfer);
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
    let mut buffer =
        wait::for_memory(py, |end| Ok(manager.with_deadline(end).allocate(&shape)?))?;
    let mut pending = Pending::default();
    pending.upload(py, value, |source| {
        Ok(manager.to_device_into(with_cast(source, cast), &mut buffer)?)
    })?;
    pending.finish(py, non_blocking)?;
    Ok(buffer)
}

/// The quick way for a small value. `None` if it is large, or had to wait for longer than a signal may.
fn try_borrowed<T: Send>(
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

fn with_cast(source: Source<'_>, cast: Cast) -> Source<'_> {
    cast.0.into_iter().fold(source, Source::cast)
}

/// Writes each leaf over the array that `out` has in its place.
fn overwrite<'py>(tree: &Tree<'py>, out: &Bound<'py, PyAny>, non_blocking: bool) -> Result<()> {
    let mut targets = tree.leaves_of(out)?.into_iter();
    // Types and shapes are all checked before anything is written.
    let writes = tree.try_map(|leaf| {
        Write::new(leaf, Array::of(&targets.next().expect("one for each leaf"))?)
    })?;
    let mut pending = Pending::default();
    for (position, write) in writes.into_iter().enumerate() {
        write
            .start(out.py(), &mut pending, non_blocking)
            .map_err(|failure| tree.blame(position, failure))?;
    }
    pending.finish(out.py(), non_blocking)
}

/// `to[...] = value`. Python's own numbers and lists take the array's type, as in NumPy.
pub fn assign(to: &Array, value: &Bound<'_, PyAny>) -> Result<()> {
    let py = value.py();
    let is_untyped = value.is_instance_of::<PyInt>()
        || value.is_instance_of::<PyFloat>()
        || value.is_instance_of::<PyComplex>()
        || value.is_instance_of::<PyList>()
        || value.is_instance_of::<PyTuple>();
    let typed = is_untyped.then(|| {
        Ok::<_, Failure>(py.import("numpy")?.call_method1("asarray", (value, to.dtype(py)?))?)
    });
    let mut pending = Pending::default();
    Write::new(typed.transpose()?.as_ref().unwrap_or(value), to.clone())?.start(
        py,
        &mut pending,
        false,
    )?;
    pending.finish(py, false)
}

/// A value that fits an array.
struct Write {
    from: Input,
    to: Array,
    cast: Cast,
}

impl Write {
    fn new(value: &Bound<'_, PyAny>, to: Array) -> Result<Self> {
        let from = Input::of(value, to.leaf.storage.manager.bind(value.py()))?;
        let (from, element) = match from {
            Input::Host(host) => {
                let element = host.array().element_type();
                (Input::Host(HostArray::fit_to(host, &to)?), element)
            }
            Input::Ours(ref array) | Input::Borrowed(ref array) => {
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

    fn start(self, py: Python<'_>, pending: &mut Pending, non_blocking: bool) -> Result<()> {
        let Self { from, to, cast } = self;
        match from {
            Input::Host(host) => {
                let value = HostValue::array(host);
                let upload = |manager: &TransferManager, source: Source<'_>| {
                    to.write(|view| Ok(manager.to_device_into(with_cast(source, cast), view)?))
                };
                if non_blocking || try_borrowed(py, to.transfers(), &value, upload)?.is_none() {
                    pending.upload(py, &value, |source| upload(to.transfers(), source))?;
                }
            }
            Input::Ours(array) => drop(copy::over(py, &array, &to, cast)?),
            Input::Borrowed(array) => pending.copies.push(copy::over(py, &array, &to, cast)?),
        }
        Ok(())
    }
}

/// Transfers that still read the caller's arrays. Those that are dropped unfinished, as on Ctrl-C, are cancelled.
#[derive(Default)]
pub struct Pending {
    uploads: Vec<(Lent, DefinitionEvent)>,
    copies: Vec<Transfer>,
}

impl Pending {
    fn upload(
        &mut self,
        py: Python<'_>,
        value: &HostValue,
        start: impl FnOnce(Source<'_>) -> Result<Transfer> + Send,
    ) -> Result<()> {
        let (lent, source) = Lent::new(value, value.keep(py))?;
        let event = py.detach(|| start(source))?.event().clone();
        self.uploads.push((lent, event));
        Ok(())
    }

    /// Waits until the caller may change its arrays, unless it has promised not to.
    fn finish(mut self, py: Python<'_>, non_blocking: bool) -> Result<()> {
        if !non_blocking {
            for (lent, event) in &mut self.uploads {
                lent.wait(py)?;
                event.status().transpose()?;
            }
            self.copies.iter().try_for_each(|copy| wait::for_outcome(py, copy.event(), None))?;
        }
        self.uploads.clear();
        self.copies.clear();
        Ok(())
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.uploads.iter().for_each(|(_, event)| event.cancel());
        self.copies.iter().for_each(Transfer::cancel);
    }
}

/// Host arrays that an upload reads in the background.
pub struct Lent {
    kept: Kept,
    /// Nothing is sent. Its sender is dropped once the arrays are free.
    released: Receiver<()>,
}

impl Lent {
    /// `kept` has the owners of the value's arrays.
    pub fn new(value: &HostValue, kept: Kept) -> Result<(Self, Source<'static>)> {
        let ((sender, released), owners) = (mpsc::channel(), kept.clone());
        let release = move |outcome| {
            owners.release(&outcome);
            drop(sender);
        };
        // SAFETY: the owners are kept until the release, or for ever.
        Ok((Self { kept, released }, unsafe { Source::raw(value.literal()?, release) }))
    }

    pub fn wait(&mut self, py: Python<'_>) -> Result<()> {
        let released = &mut self.released;
        wait::in_slices(py, None, move |end| {
            let outcome =
                Receiver::recv_timeout(released, end.saturating_duration_since(Instant::now()));
            if outcome == Err(mpsc::RecvTimeoutError::Timeout) {
                Err(Error::TimedOut.into())
            } else {
                Ok(())
            }
        })?;
        // SAFETY: the release callback has run.
        unsafe { self.kept.clone().end(py) };
        Ok(())
    }
}
