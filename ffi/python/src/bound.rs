//! Transfers that a CUDA graph can capture.

use std::sync::Mutex;

use bufferry::{DeviceError, OwnedLiteral, Prepared, Priority, RawStream};
use bufferry_ffi::sync::lock;
use numpy::PyUntypedArray;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::array::Array;
use crate::error::Result;
use crate::host::{self, HostValue};
use crate::launch::cuda_stream;
use crate::source::Input;
use crate::{dtype, wait};

#[pyclass(frozen, module = "bufferry")]
pub struct BoundUpload {
    #[pyo3(get)]
    pub array: Py<Array>,
    /// Locked only without Python's lock, and before the array's.
    pub bound: Mutex<bufferry::BoundUpload>,
}

#[pyclass(frozen, module = "bufferry")]
pub struct BoundDownload {
    #[pyo3(get)]
    pub array: Py<Array>,
    /// Locked as an upload's is.
    pub bound: Mutex<bufferry::BoundDownload>,
}

#[pyfunction]
pub fn bind_upload(array: Bound<'_, Array>) -> Result<BoundUpload> {
    let (to, prepared) = (array.get(), prepare(&array)?);
    let mut bound = wait::for_memory_unlocked(array.py(), None, || {
        to.write(|view| Ok(prepared.with_deadline(wait::at_once()).bind_upload(view)?))
    })?;
    bound.set_deadline(None);
    Ok(BoundUpload { bound: bound.into(), array: array.unbind() })
}

#[pyfunction]
pub fn bind_download(array: Bound<'_, Array>) -> Result<BoundDownload> {
    let (from, prepared) = (array.get(), prepare(&array)?);
    let mut bound = wait::for_memory_unlocked(array.py(), None, || {
        from.read(|view| Ok(prepared.with_deadline(wait::at_once()).bind_download(view)?))
    })?;
    bound.set_deadline(None);
    Ok(BoundDownload { bound: bound.into(), array: array.unbind() })
}

fn prepare(array: &Bound<'_, Array>) -> Result<Prepared> {
    let (py, array) = (array.py(), array.get());
    let rows = bufferry::Shape::array(array.element(), array.view_dimensions())?;
    py.detach(|| array.read(|view| Ok(array.transfers().prepare(&rows, view.shape())?)))
}

/// Has `copies` put on the caller's stream. On the host, where the kernel is Python code, they are done on return.
fn enqueue_on(
    array: &Py<Array>,
    py: Python<'_>,
    stream: Option<&Bound<'_, PyAny>>,
    copies: impl FnOnce(RawStream) -> bufferry::Result<()> + Send,
) -> Result<()> {
    let device = array.get().transfers().device();
    device.check_process()?;
    let handle = cuda_stream(array.get().manager(py), stream)?;
    py.detach(|| {
        if let Some(handle) = handle {
            return Ok(copies(RawStream(handle))?);
        }
        let stream = device.create_stream(Priority::Default)?;
        let enqueued = copies(stream.raw());
        // Nothing is ahead of them, so this is as short as any other copy that Ctrl-C cannot stop.
        stream.record().map_err(|error| error.cause)?.wait().map_err(DeviceError::from)?;
        Ok(enqueued?)
    })
}

#[pymethods]
impl BoundUpload {
    #[pyo3(signature = (stream = None))]
    fn enqueue(&self, py: Python<'_>, stream: Option<&Bound<'_, PyAny>>) -> Result<()> {
        // SAFETY: as with an operand's address, the Python code answers for the launch around each run.
        enqueue_on(&self.array, py, stream, |stream| unsafe { lock(&self.bound).enqueue(stream) })
    }

    fn fill(&self, value: &Bound<'_, PyAny>) -> Result<()> {
        let (py, array) = (value.py(), self.array.get());
        array.transfers().device().check_process()?;
        let Input::Host(value) = Input::of(value, array.manager(py))? else {
            return Err(PyTypeError::new_err("a bound upload takes an array in host memory").into());
        };
        dtype::check_written(value.array().element_type(), array.element())?;
        let value = value.fit_to(array)?;
        let (is_dense, value) = (value.dense_start().is_some(), HostValue::array(value));
        wait::in_slices(py, None, |end| {
            let (mut bound, literal) = (lock(&self.bound), value.literal()?);
            bound.wait(Some(end))?;
            let copy = (!is_dense).then(|| OwnedLiteral::from_literal(&literal)).transpose()?;
            let dense = copy.as_ref().map_or(literal, OwnedLiteral::as_literal);
            Ok(bound.fill([dense.leaves()[0].bytes()])?)
        })
    }
}

#[pymethods]
impl BoundDownload {
    #[pyo3(signature = (stream = None))]
    fn enqueue(&self, py: Python<'_>, stream: Option<&Bound<'_, PyAny>>) -> Result<()> {
        // SAFETY: as for an upload.
        enqueue_on(&self.array, py, stream, |stream| unsafe { lock(&self.bound).enqueue(stream) })
    }

    fn read<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyUntypedArray>> {
        let array = self.array.get();
        array.transfers().device().check_process()?;
        let mut literal = OwnedLiteral::zeroed(&array.row_major()?.into())?;
        wait::in_slices(py, None, |end| {
            let bound = lock(&self.bound);
            bound.wait(Some(end))?;
            Ok(bound.read(literal.leaves_mut().map(|leaf| leaf.into_bytes()))?)
        })?;
        Ok(host::arrays_of(py, literal)?.remove(0))
    }
}
