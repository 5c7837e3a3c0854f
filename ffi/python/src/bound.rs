//! Transfers that a CUDA graph can capture.

use std::sync::Mutex;

use bufferry::{OwnedLiteral, Prepared, RawStream};
use numpy::PyUntypedArray;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::array::Array;
use crate::error::{Failure, Result};
use crate::host::{self, HostValue};
use crate::launch::cuda_stream;
use crate::source::Input;
use crate::storage::lock;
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
    let to = array.get();
    let bound = array
        .py()
        .detach(|| to.write(|view| Ok(prepare(to, &view.as_view())?.bind_upload(view)?)))?;
    Ok(BoundUpload { bound: bound.into(), array: array.unbind() })
}

#[pyfunction]
pub fn bind_download(array: Bound<'_, Array>) -> Result<BoundDownload> {
    let from = array.get();
    let bound =
        array.py().detach(|| from.read(|view| Ok(prepare(from, &view)?.bind_download(view)?)))?;
    Ok(BoundDownload { bound: bound.into(), array: array.unbind() })
}

fn prepare(array: &Array, view: &bufferry::BufferView<'_>) -> Result<Prepared> {
    if !array.owner().is_cuda() {
        return Err(Failure::unsupported(
            "only CUDA has graphs; on the host, use to_device and from_device with out",
        ));
    }
    let rows = bufferry::Shape::array(array.element(), array.view_dimensions())?;
    Ok(array.transfers().prepare(&rows, view.shape())?)
}

fn stream_of(
    array: &Py<Array>,
    py: Python<'_>,
    stream: Option<&Bound<'_, PyAny>>,
) -> Result<RawStream> {
    array.get().transfers().device().check_process()?;
    let handle = cuda_stream(array.get().manager(py), stream)?;
    Ok(RawStream(handle.expect("a binding is on CUDA")))
}

#[pymethods]
impl BoundUpload {
    #[pyo3(signature = (stream = None))]
    fn enqueue(&self, py: Python<'_>, stream: Option<&Bound<'_, PyAny>>) -> Result<()> {
        let stream = stream_of(&self.array, py, stream)?;
        // SAFETY: as with an operand's address, the Python code answers for the launch around each run.
        py.detach(|| Ok(unsafe { lock(&self.bound).enqueue(stream) }?))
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
        let stream = stream_of(&self.array, py, stream)?;
        // SAFETY: as for an upload.
        py.detach(|| Ok(unsafe { lock(&self.bound).enqueue(stream) }?))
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
