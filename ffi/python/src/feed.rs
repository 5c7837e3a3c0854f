//! A manager's queues to and from its compiled programs.

use bufferry::ShapedBuffer;
use numpy::PyUntypedArray;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::array::Array;
use crate::error::Result;
use crate::host::{self, HostValue};
use crate::manager::Manager;
use crate::pending::Lent;
use crate::source::Input;
use crate::tree::Tree;
use crate::{copy, wait};

#[pyclass(frozen, module = "bufferry")]
pub struct Infeed(pub Py<Manager>);

#[pymethods]
impl Infeed {
    #[pyo3(signature = (tree, timeout = None))]
    fn push(&self, tree: &Bound<'_, PyAny>, timeout: Option<f64>) -> Result<()> {
        let (py, deadline) = (tree.py(), wait::deadline(timeout)?);
        let arrays = Tree::new(tree)?.try_map(|leaf| match Input::of(leaf, self.0.bind(py))? {
            Input::Host(array) => Ok(array),
            _ => Err(PyTypeError::new_err("an infeed takes arrays in host memory").into()),
        })?;
        let (value, infeed) = (HostValue::new(arrays)?, self.0.get().0.infeed());
        let kept = value.keep(py);
        // A lent source is read in the background, so only the waits for room and memory are cut into slices.
        let mut lent = wait::in_slices(py, deadline, |end| {
            let (lent, source) = Lent::new(&value, kept.clone())?;
            infeed.push(source, Some(end))?;
            Ok(lent)
        })?;
        lent.wait(py)
    }

    #[pyo3(signature = (timeout = None))]
    fn pop(&self, py: Python<'_>, timeout: Option<f64>) -> Result<Vec<Array>> {
        let infeed = self.0.get().0.infeed();
        let value =
            wait::in_slices(py, wait::deadline(timeout)?, |end| Ok(infeed.pop(Some(end))?))?;
        Ok(Array::all_of(self.0.bind(py), value).collect())
    }

    fn close(&self) {
        self.0.get().0.infeed().close();
    }
}

#[pyclass(frozen, module = "bufferry")]
pub struct Outfeed(pub Py<Manager>);

#[pymethods]
impl Outfeed {
    #[pyo3(signature = (tree, timeout = None))]
    fn push(&self, tree: &Bound<'_, PyAny>, timeout: Option<f64>) -> Result<()> {
        let (py, deadline, manager) = (tree.py(), wait::deadline(timeout)?, &self.0.get().0);
        // Copies, so that the wait for room holds no array's lock.
        let copies = Tree::new(tree)?.try_map(|leaf| {
            let array = copy::squeezed(py, &Array::of(leaf)?)?;
            py.detach(|| array.read(|view| Ok(array.transfers().copy(view).to(manager)?)))
        })?;
        let value = ShapedBuffer::tuple(manager.device(), copies)?;
        wait::in_slices(py, deadline, |end| Ok(manager.outfeed().push(&value, Some(end))?))
    }

    #[pyo3(signature = (timeout = None))]
    fn pop<'py>(
        &self,
        py: Python<'py>,
        timeout: Option<f64>,
    ) -> Result<Vec<Bound<'py, PyUntypedArray>>> {
        let outfeed = self.0.get().0.outfeed();
        host::arrays_of(
            py,
            wait::in_slices(py, wait::deadline(timeout)?, |end| Ok(outfeed.pop(Some(end))?))?,
        )
    }

    fn close(&self) {
        self.0.get().0.outfeed().close();
    }
}
