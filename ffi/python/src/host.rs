//! Arrays in host memory, which transfers read and write where they lie.

use std::any::Any;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex};

use bufferry::{
    Address, ArrayShape, Leaf, LeafMut, Literal, LiteralMut, MemoryKind, OwnedLiteral, Released,
    Shape, Strides, TransferManager,
};
use bufferry_ffi::dlpack::HostTensor;
use bufferry_ffi::sync::lock;
use numpy::npyffi::{self, NPY_ARRAY_WRITEABLE, NpyTypes, PY_ARRAY_API};
use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;

use crate::array::{Array, Sizes};
use crate::error::{Failure, Result};
use crate::manager::{Manager, Shared};
use crate::{dtype, wait};

/// From this size a download's result comes from the library's pool, since fresh pages cost more than the copy.
const POOLED_BYTES: usize = 1 << 20;

/// The elements of a Python object.
pub struct HostArray {
    /// Its memory lasts as long as `owner`.
    tensor: HostTensor,
    owner: Py<PyAny>,
}

impl HostArray {
    /// # Safety
    /// `owner` keeps the tensor's elements alive and in place.
    pub unsafe fn new(tensor: HostTensor, owner: Py<PyAny>) -> Self {
        Self { tensor, owner }
    }

    /// One in the machine's byte order.
    pub fn of_numpy(array: &Bound<'_, PyUntypedArray>) -> Result<Self> {
        let shape = ArrayShape::new(dtype::element_type(&array.dtype())?, array.shape())?;
        // SAFETY: it is a live array.
        let start = Address::of_host(unsafe { (*array.as_array_ptr()).fields.data }.cast());
        let byte_strides = (!array.is_c_contiguous()).then(|| array.strides().to_vec());
        Ok(Self {
            tensor: HostTensor { array: shape, start, byte_strides },
            owner: array.clone().into_any().unbind(),
        })
    }

    pub fn array(&self) -> &ArrayShape {
        &self.tensor.array
    }

    /// Where it starts, if it is dense and row-major.
    pub fn dense_start(&self) -> Option<Address> {
        self.tensor.byte_strides.is_none().then_some(self.tensor.start)
    }

    /// The same elements in the dimensions of the view of `array`. They are repeated as NumPy broadcasts them.
    pub fn fit_to(mut self, array: &Array) -> Result<Self> {
        let (ours, wanted, kept) =
            (self.array().dimensions(), array.dimensions(), array.kept_axes());
        if ours == wanted && kept.is_none() {
            return Ok(self);
        }
        let dense = Strides::dense(self.array());
        let strides = self.tensor.byte_strides.as_deref().unwrap_or(dense.byte_strides());
        let mismatch = || {
            Failure::invalid(format!(
                "a value of shape {ours:?} does not fit an array of shape {wanted:?}"
            ))
        };
        let mut own_axes = ours.iter().zip(strides).rev();
        let mut wanted_sizes = wanted.iter().rev();
        let (mut sizes, mut steps) = (Vec::new(), Vec::new());
        for is_kept in kept.unwrap_or_else(|| vec![true; wanted.len()]).into_iter().rev() {
            let size =
                if is_kept { *wanted_sizes.next().expect("one for each kept axis") } else { 1 };
            let step = match is_kept.then(|| own_axes.next()).flatten() {
                Some((&own, &stride)) if own == size => stride,
                Some((1, _)) | None => 0,
                Some(_) => return Err(mismatch()),
            };
            sizes.insert(0, size);
            steps.insert(0, step);
        }
        if own_axes.any(|(&size, _)| size != 1) {
            return Err(mismatch());
        }
        let fitted = ArrayShape::new(self.array().element_type(), sizes)?;
        let is_dense = self.tensor.byte_strides.is_none()
            && fitted.element_count() == self.array().element_count();
        (self.tensor.array, self.tensor.byte_strides) = (fitted, (!is_dense).then_some(steps));
        Ok(self)
    }

    /// The addresses from its lowest byte to its highest.
    pub fn range(&self) -> Result<Range<u64>> {
        let bytes = self.extent()?.0;
        let start = bytes.addr().get() as u64;
        Ok(start..start + bytes.len() as u64)
    }

    /// The bytes that enclose its elements, and where those lie in them.
    fn extent(&self) -> Result<(NonNull<[u8]>, Option<Strides>)> {
        let HostTensor { array, start, byte_strides } = &self.tensor;
        let (strides, len) = match byte_strides {
            Some(strides) if array.element_count() > 0 => {
                let enclosing = Strides::enclosing(array, strides);
                enclosing
                    .map(|(strides, len)| (Some(strides), len))
                    .map_err(|why| Failure::invalid(why.to_string()))?
            }
            _ => (None, array.host_byte_size()),
        };
        let lowest = start.as_ptr().wrapping_sub(strides.as_ref().map_or(0, Strides::origin));
        Ok((
            NonNull::slice_from_raw_parts(NonNull::new(lowest).unwrap_or(NonNull::dangling()), len),
            strides,
        ))
    }
}

pub fn overlaps_any(range: &Range<u64>, others: &[Range<u64>]) -> bool {
    others.iter().any(|other| range.start < other.end && other.start < range.end)
}

/// Host arrays as one value: an array or a flat tuple.
pub struct HostValue {
    pub shape: Shape,
    arrays: Vec<HostArray>,
}

impl HostValue {
    pub fn array(array: HostArray) -> Self {
        Self { shape: array.array().clone().into(), arrays: vec![array] }
    }

    pub fn tuple(arrays: Vec<HostArray>) -> Result<Self> {
        Ok(Self {
            shape: Shape::tuple(arrays.iter().map(|array| array.array().clone().into()))?,
            arrays,
        })
    }

    /// One array as it is, and any other number as a tuple.
    pub fn new(arrays: Vec<HostArray>) -> Result<Self> {
        <[_; 1]>::try_from(arrays).map_or_else(Self::tuple, |[only]| Ok(Self::array(only)))
    }

    pub fn bytes(&self) -> usize {
        self.arrays.iter().fold(0, |sum, array| sum.saturating_add(array.array().host_byte_size()))
    }

    /// A literal that is only to be transferred.
    pub fn literal(&self) -> Result<Literal<'_>> {
        let leaves = self.arrays.iter().map(|array| {
            let (bytes, strides) = array.extent()?;
            // SAFETY: the owner keeps the elements. As for any call that releases Python's lock, it is the
            // program's fault if another thread writes them meanwhile.
            Ok(strides.into_iter().fold(unsafe { Leaf::from_raw(bytes) }, Leaf::with_strides))
        });
        Ok(Literal::from_leaves(&self.shape, leaves.collect::<Result<Vec<_>>>()?)?)
    }

    /// # Safety
    /// The arrays are writable.
    pub unsafe fn literal_mut(&self) -> Result<LiteralMut<'_>> {
        let leaves = self.arrays.iter().map(|array| {
            let (bytes, strides) = array.extent()?;
            // SAFETY: as in `literal`, and the caller's promise.
            Ok(strides.into_iter().fold(unsafe { LeafMut::from_raw(bytes) }, LeafMut::with_strides))
        });
        Ok(LiteralMut::from_leaves(&self.shape, leaves.collect::<Result<Vec<_>>>()?)?)
    }

    /// New references to the arrays' owners, for a transfer that may outlast this call.
    pub fn keep(&self, py: Python<'_>) -> Kept {
        Kept(Arc::new(Mutex::new(
            self.arrays.iter().map(|array| array.owner.clone_ref(py)).collect(),
        )))
    }
}

/// Python objects whose memory a transfer uses. Clones share them.
#[derive(Clone)]
pub struct Kept(Arc<Mutex<Vec<Py<PyAny>>>>);

impl Kept {
    /// For a release callback.
    pub fn release(self, released: &Released) {
        if !matches!(released, Released::Unused) {
            std::mem::forget(std::mem::take(&mut *lock(&self.0)));
        }
    }

    /// Releases the objects now. The release callback lacks Python's lock, so PyO3 would keep them until the next call.
    ///
    /// # Safety
    /// No transfer uses the memory any more.
    pub unsafe fn end(self, _py: Python<'_>) {
        let owners = std::mem::take(&mut *lock(&self.0));
        drop(owners);
    }
}

/// The base of a NumPy array over the library's memory.
#[pyclass(frozen, module = "bufferry")]
pub struct Memory(#[expect(dead_code, reason = "held for its drop")] Box<dyn Any + Send + Sync>);

impl Memory {
    pub fn object(py: Python<'_>, owner: impl Any + Send + Sync) -> PyResult<Bound<'_, PyAny>> {
        Ok(Bound::new(py, Self(Box::new(owner)))?.into_any())
    }
}

/// A writable NumPy array in the shape's dimension order: over the memory of an owner, or else over its own.
///
/// # Safety
/// The owner keeps the shape's bytes at that address, and the array is their only user.
pub unsafe fn new_numpy<'py>(
    py: Python<'py>,
    array: &ArrayShape,
    memory: Option<(Address, Bound<'py, PyAny>)>,
) -> Result<Bound<'py, PyUntypedArray>> {
    let dtype = dtype::dtype(py, array.element_type())?;
    let mut sizes: Vec<_> = array.dimensions().iter().map(|&size| size as isize).collect();
    let mut strides = Strides::dense_steps(array.dimensions(), array.layout(), dtype.itemsize());
    let memory = memory.filter(|_| array.element_count() > 0);
    let (data, flags) = memory
        .as_ref()
        .map_or((ptr::null_mut(), 0), |(start, _)| (start.as_ptr(), NPY_ARRAY_WRITEABLE));
    // SAFETY: both lists have an entry for each dimension, and the caller vouches for the memory. NumPy takes over our
    // references to the dtype and to the base.
    unsafe {
        let made = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            npyffi::get_type_object(py, NpyTypes::PyArray_Type),
            dtype.into_dtype_ptr(),
            sizes.len() as i32,
            sizes.as_mut_ptr(),
            strides.as_mut_ptr(),
            data.cast(),
            flags,
            ptr::null_mut(),
        );
        let made = Bound::from_owned_ptr_or_err(py, made)?.cast_into_unchecked::<PyUntypedArray>();
        if let Some((_, base)) = memory
            && PY_ARRAY_API.PyArray_SetBaseObject(py, made.as_array_ptr(), base.into_ptr()) != 0
        {
            return Err(PyErr::fetch(py).into());
        }
        Ok(made)
    }
}

/// A NumPy array for a download to fill.
pub fn empty<'py>(
    py: Python<'py>,
    manager: &TransferManager,
    array: &ArrayShape,
) -> Result<Bound<'py, PyUntypedArray>> {
    let mut memory = None;
    if array.host_byte_size() >= POOLED_BYTES {
        let block = py.detach(|| {
            manager.device().memory(MemoryKind::UnpinnedHost).allocate(array.host_byte_size())
        })?;
        memory = Some((block.address(), Memory::object(py, block)?));
    }
    // SAFETY: the block is that large, and new.
    unsafe { new_numpy(py, array, memory) }
}

/// A NumPy array for each array of the literal, which they keep.
pub fn arrays_of(
    py: Python<'_>,
    mut literal: OwnedLiteral,
) -> Result<Vec<Bound<'_, PyUntypedArray>>> {
    let shape = literal.shape().clone();
    check_static_arrays(&shape)?;
    let starts: Vec<_> =
        literal.leaves_mut().map(|leaf| Address::of_host(leaf.into_bytes().as_mut_ptr())).collect();
    let base = Memory::object(py, literal)?;
    let arrays = shape
        .leaves()
        .iter()
        .zip(starts)
        .filter_map(|(leaf, start)| Some((leaf.as_array()?, start)));
    // SAFETY: a literal's leaves are dense, and do not move with it. Nothing uses the literal again.
    arrays
        .map(|(array, start)| unsafe { new_numpy(py, array, Some((start, base.clone()))) })
        .collect()
}

pub fn check_static_arrays(shape: &Shape) -> Result<()> {
    match shape.leaves().iter().find(|leaf| !leaf.as_array().is_some_and(ArrayShape::is_static)) {
        Some(leaf) => Err(Failure::unsupported(format!(
            "Python has only arrays of a fixed shape, and not {leaf}"
        ))),
        None => Ok(()),
    }
}

#[pyfunction]
#[pyo3(signature = (shape, dtype, *, manager = None))]
pub fn pinned_array<'py>(
    shape: Sizes,
    dtype: &Bound<'py, PyAny>,
    manager: Option<Bound<'py, Manager>>,
) -> Result<Bound<'py, PyUntypedArray>> {
    let (py, shape) = (dtype.py(), shape.of(dtype)?.into());
    let manager = Shared::Default.unless(py, manager)?;
    let transfers = &manager.get().0;
    let literal = wait::for_memory(py, transfers, |soon| Ok(soon.pinned_literal(&shape)?))?;
    Ok(arrays_of(py, literal)?.remove(0))
}
