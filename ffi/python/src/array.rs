//! `bufferry.Array`.

use std::ops::Range;
use std::sync::Arc;

use bufferry::{
    ArrayShape, BufferView, BufferViewMut, DefinitionEvent, PrimitiveType, Region, Shape,
    ShapedBuffer, TransferManager,
};
use numpy::PyArrayDescr;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyTuple};

use crate::error::{Failure, Result};
use crate::export::{self, Request};
use crate::loans::Borrower;
use crate::manager::{Manager, Shared};
use crate::part::Part;
use crate::storage::Leaf;
use crate::tree::Tree;
use crate::{download, dtype, wait, write};

#[pyclass(frozen, weakref, module = "bufferry")]
#[derive(Clone)]
pub struct Array {
    pub leaf: Arc<Leaf>,
    /// `None` for all of the leaf.
    pub part: Option<Arc<Part>>,
}

impl Array {
    /// The arrays of a buffer that is one static array, or a flat tuple of them.
    pub fn all_of(
        manager: &Bound<'_, Manager>,
        buffer: ShapedBuffer,
    ) -> impl Iterator<Item = Self> + use<> {
        Leaf::all_of(manager, buffer, false).map(|leaf| Self { leaf, part: None })
    }

    /// The array of a buffer over another library's memory.
    pub fn foreign(manager: &Bound<'_, Manager>, buffer: ShapedBuffer) -> Self {
        Self {
            leaf: Leaf::all_of(manager, buffer, true).next().expect("the buffer is an array"),
            part: None,
        }
    }

    /// The addresses of its leaf, if other arrays may have them without our knowing.
    pub fn foreign_range(&self) -> Result<Option<Range<u64>>> {
        if !self.leaf.storage.is_foreign {
            return Ok(None);
        }
        let start = self.leaf.storage.lock()?.as_view().addresses().next().unwrap_or_default().0;
        Ok(Some(start..start + self.leaf.array().device_byte_size() as u64))
    }

    /// The array of a buffer that is one.
    pub fn new(manager: &Bound<'_, Manager>, buffer: ShapedBuffer) -> Self {
        Self::all_of(manager, buffer).next().expect("the buffer is an array")
    }

    /// The array that an argument must be.
    pub fn of(object: &Bound<'_, PyAny>) -> Result<Self> {
        match object.cast_exact::<Self>() {
            Ok(array) => Ok(array.get().clone()),
            Err(_) => {
                let found = object.get_type().fully_qualified_name()?;
                Err(PyTypeError::new_err(format!("expected a bufferry.Array, not {found}")).into())
            }
        }
    }

    pub fn into_object(self, py: Python<'_>) -> Result<Bound<'_, PyAny>> {
        Ok(Bound::new(py, self)?.into_any())
    }

    pub fn owner(&self) -> &Manager {
        self.leaf.storage.manager.get()
    }

    pub fn transfers(&self) -> &TransferManager {
        &self.owner().0
    }

    pub fn is_on(&self, manager: &Manager) -> bool {
        self.transfers().device() == manager.0.device()
    }

    pub fn element(&self) -> PrimitiveType {
        self.part.as_ref().map_or_else(|| self.leaf.array().element_type(), |part| part.element)
    }

    pub fn dimensions(&self) -> &[usize] {
        self.part.as_ref().map_or_else(|| self.leaf.array().dimensions(), |part| &part.dimensions)
    }

    /// Its shape as a plain row-major array.
    pub fn row_major(&self) -> Result<ArrayShape> {
        Ok(ArrayShape::new(self.element(), self.dimensions())?)
    }

    pub fn regions(&self) -> &[Region] {
        self.part.as_ref().map_or(&[], |part| &part.regions)
    }

    /// For each axis of its view, whether Python sees it. `None` if it sees them all.
    pub fn kept_axes(&self) -> Option<Vec<bool>> {
        let kept: Vec<_> = self.part.as_ref()?.kept_axes().collect();
        kept.contains(&false).then_some(kept)
    }

    /// Refuses an array whose elements a kernel could not find from one address and strides.
    pub fn check_strided(&self) -> Result<()> {
        if self.element().bit_width() < 8 {
            return Err(Failure::unsupported("a launch takes only types of whole bytes"));
        }
        if self.part.as_ref().is_some_and(|part| part.has_lists()) {
            return Err(Failure::unsupported(
                "a launch has no strides for a list of indices or a negative step; name a slice that covers it",
            ));
        }
        Ok(())
    }

    /// The dimensions of its view, which still has the axes that integers picked.
    pub fn view_dimensions(&self) -> Vec<usize> {
        self.part
            .as_ref()
            .map_or_else(|| self.dimensions().to_vec(), |part| part.region_dimensions())
    }

    /// Its view of its storage's `buffer`.
    pub fn view_of<'a>(&self, buffer: &'a ShapedBuffer) -> Result<BufferView<'a>> {
        self.leaf.view(buffer, self.regions())
    }

    pub fn lend(&self, borrower: Borrower, token: &Arc<()>) {
        self.leaf.lend(self.part.clone(), borrower, token);
    }

    pub fn check_loans(&self, buffer: &ShapedBuffer, is_write: bool) -> Result<()> {
        self.leaf.check_loans(buffer, self.part.as_deref(), is_write)
    }

    /// [`view_of`](Self::view_of), for work that will wait for the data.
    pub fn to_read<'a>(&self, buffer: &'a ShapedBuffer) -> Result<BufferView<'a>> {
        self.check_loans(buffer, false)?;
        self.view_of(buffer)
    }

    /// Starts work that reads it.
    pub fn read<T>(&self, start: impl FnOnce(BufferView<'_>) -> Result<T>) -> Result<T> {
        start(self.to_read(&*self.leaf.storage.lock()?)?)
    }

    /// Starts work that writes it.
    pub fn write<T>(&self, start: impl FnOnce(BufferViewMut<'_>) -> Result<T>) -> Result<T> {
        let buffer = &mut *self.leaf.storage.lock()?;
        self.check_loans(buffer, true)?;
        start(self.leaf.view_mut(buffer.into(), self.regions())?)
    }

    pub fn event(&self) -> Result<DefinitionEvent> {
        self.read(|view| Ok(view.definition_event()))
    }

    /// The same bytes as another array.
    pub fn recast(&self, region: Region) -> Result<Self> {
        let buffer = self.leaf.storage.lock()?;
        let view = self.view_of(&buffer)?.region(&region)?;
        Ok(self.with_part(self.part().recast(region, view.shape())))
    }

    /// The same array, with a view that has just its own dimensions. `None` if gaps rule that out.
    pub fn squeezed(&self) -> Option<Self> {
        if self.kept_axes().is_none() {
            return Some(self.clone());
        }
        let reshaped = |array: &Self| array.recast(Region::reshape(array.dimensions())).ok();
        reshaped(self).or_else(|| {
            // In `cache[layer, pages]` the gaps come only with the pages.
            let outer = reshaped(&self.with_part(self.part().integers_only()))?;
            Some(self.with_part(outer.part().picked_as(&self.part())))
        })
    }

    fn with_part(&self, part: Part) -> Self {
        Self { leaf: Arc::clone(&self.leaf), part: Some(Arc::new(part)) }
    }

    fn part(&self) -> Part {
        self.part.as_deref().cloned().unwrap_or_else(|| Part::all(self.leaf.array()))
    }
}

#[pymethods]
impl Array {
    #[getter]
    pub fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.dimensions())
    }

    #[getter]
    pub fn dtype<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyArrayDescr>> {
        dtype::dtype(py, self.element())
    }

    #[getter]
    fn ndim(&self) -> usize {
        self.dimensions().len()
    }

    #[getter]
    fn size(&self) -> usize {
        // Beside a size of zero, the others may be any.
        self.dimensions().iter().fold(1, |product, &size| size.wrapping_mul(product))
    }

    #[getter]
    fn nbytes(&self) -> usize {
        self.size() * self.element().byte_width()
    }

    #[getter]
    pub fn manager<'py>(&self, py: Python<'py>) -> &Bound<'py, Manager> {
        self.leaf.storage.manager.bind(py)
    }

    #[getter]
    fn address(&self) -> Result<u64> {
        Ok(self.view_of(&*self.leaf.storage.lock()?)?.addresses().next().unwrap_or_default().0)
    }

    fn is_ready(&self) -> Result<bool> {
        let event = self.view_of(&*self.leaf.storage.lock()?)?.definition_event();
        Ok(event.status().transpose()?.is_some())
    }

    #[pyo3(signature = (timeout = None))]
    fn block_until_ready(this: Bound<'_, Self>, timeout: Option<f64>) -> Result<Bound<'_, PyAny>> {
        wait_for(this.into_any(), timeout)
    }

    #[pyo3(signature = (*shape))]
    fn reshape(&self, shape: &Bound<'_, PyTuple>) -> Result<Self> {
        let sizes: Vec<isize> =
            shape.extract().or_else(|_| shape.extract().map(|(sizes,)| sizes))?;
        let known = sizes
            .iter()
            .filter(|&&size| size != -1)
            .fold(1, |product: usize, size| product.saturating_mul(size.unsigned_abs()));
        let resolve = |&size: &isize| match size {
            -1 if sizes.iter().filter(|&&size| size == -1).count() == 1 => {
                self.size().checked_div(known)
            }
            _ => usize::try_from(size).ok(),
        };
        let dimensions = sizes.iter().map(resolve).collect::<Option<Vec<_>>>();
        let dimensions =
            dimensions.ok_or_else(|| Failure::invalid(format!("cannot reshape to {sizes:?}")))?;
        self.recast(Region::reshape(dimensions))
    }

    fn view(&self, dtype: &Bound<'_, PyAny>) -> Result<Self> {
        let (from, to, mut dimensions) =
            (self.element(), dtype::parse(dtype)?, self.dimensions().to_vec());
        if from.bit_width().min(to.bit_width()) < 8 {
            return Err(Failure::unsupported("view needs types of whole bytes"));
        }
        if let Some(last) = dimensions.last_mut() {
            *last = last.saturating_mul(from.byte_width()) / to.byte_width();
        }
        // The reshape refuses any order but row-major, in which alone the last axis is the one that changes.
        self.recast(Region::reshape(self.dimensions()))?
            .recast(Region::bitcast(&Shape::array(to, dimensions)?))
    }

    fn __len__(&self) -> PyResult<usize> {
        self.dimensions()
            .first()
            .copied()
            .ok_or_else(|| PyTypeError::new_err("a scalar array has no length"))
    }

    fn __iter__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let builtins = this.py().import("builtins")?;
        let rows = builtins.call_method1("range", (this.get().__len__()?,))?;
        builtins.call_method1("map", (this.getattr("__getitem__")?, rows))
    }

    fn __bool__(&self) -> PyResult<bool> {
        Err(PyTypeError::new_err(
            "a bufferry.Array has no truth value; look at bufferry.from_device(array)",
        ))
    }

    fn __contains__(&self, _value: &Bound<'_, PyAny>) -> PyResult<bool> {
        Err(PyTypeError::new_err(
            "a bufferry.Array cannot be searched; look at bufferry.from_device(array)",
        ))
    }

    fn __getitem__(&self, key: &Bound<'_, PyAny>) -> Result<Self> {
        Ok(self.with_part(self.part().index(key)?))
    }

    fn __setitem__(&self, key: &Bound<'_, PyAny>, value: &Bound<'_, PyAny>) -> Result<()> {
        write::assign(&self.__getitem__(key)?, value)
    }

    #[pyo3(signature = (dtype = None, copy = None))]
    fn __array__<'py>(
        this: &Bound<'py, Self>,
        dtype: Option<&Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> Result<Bound<'py, PyAny>> {
        if copy == Some(false) {
            return Err(PyValueError::new_err(
                "a bufferry.Array is shared only through numpy.from_dlpack",
            )
            .into());
        }
        Ok(this
            .py()
            .import("numpy")?
            .call_method1("asarray", (download::from_device(this, None)?, dtype))?)
    }

    fn __reduce__<'py>(
        this: &Bound<'py, Self>,
    ) -> Result<(Bound<'py, PyAny>, (Bound<'py, PyAny>,))> {
        Ok((
            this.py().import("bufferry")?.getattr("to_device")?,
            (download::from_device(this, None)?,),
        ))
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        self.owner().dlpack_device()
    }

    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<i64>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> Result<Bound<'py, PyCapsule>> {
        export::capsule(py, self, Request { stream, max_version, dl_device, copy, is_gift: false })
    }

    fn __repr__(&self) -> String {
        let (name, device) = (dtype::name(self.element()), self.transfers().device());
        format!("<bufferry.Array {name}{:?} on {device}>", self.dimensions())
    }
}

/// An argument that is a list of sizes, or one size.
#[derive(FromPyObject)]
pub enum Sizes {
    One(usize),
    Many(Vec<usize>),
}

impl Sizes {
    pub fn of(self, dtype: &Bound<'_, PyAny>) -> Result<ArrayShape> {
        let sizes = match self {
            Self::One(size) => vec![size],
            Self::Many(sizes) => sizes,
        };
        Ok(ArrayShape::new(dtype::parse(dtype)?, sizes)?)
    }
}

#[pyfunction]
#[pyo3(signature = (shape, dtype, *, manager = None))]
pub fn zeros(
    shape: Sizes,
    dtype: &Bound<'_, PyAny>,
    manager: Option<Bound<'_, Manager>>,
) -> Result<Array> {
    let manager = Shared::Default.unless(dtype.py(), manager)?;
    let transfers = &manager.get().0;
    let shape = transfers.device_shape(&shape.of(dtype)?.into())?;
    let buffer = wait::for_memory(dtype.py(), transfers, |soon| Ok(soon.allocate_zeroed(&shape)?))?;
    Ok(Array::new(&manager, buffer))
}

#[pyfunction(name = "block_until_ready")]
#[pyo3(signature = (tree, timeout = None))]
pub fn wait_for(tree: Bound<'_, PyAny>, timeout: Option<f64>) -> Result<Bound<'_, PyAny>> {
    let deadline = wait::deadline(timeout)?;
    Tree::new(&tree)?
        .try_map(|leaf| wait::for_outcome(tree.py(), &Array::of(leaf)?.event()?, deadline))?;
    Ok(tree)
}
