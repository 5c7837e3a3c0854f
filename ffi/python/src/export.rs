//! Arrays for other libraries: lent through `__dlpack__`, or given away for `like=`.

use std::ffi::{CStr, c_void};
use std::sync::Arc;

use bufferry::{MemoryKind, Priority, RawStream, Region, Stream};
use bufferry_ffi::c::bufferry_dlpack_delete_capsule;
use bufferry_ffi::dlpack::{
    self, Access, Copying, DEVICE_CPU, DLManagedTensor, DLManagedTensorVersioned, Terms,
};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use pyo3::{ffi, intern};

use crate::array::Array;
use crate::dtype::Cast;
use crate::error::{Failure, Result};
use crate::host::{self, Memory};
use crate::manager::{Manager, Shared};
use crate::source::{LEGACY, VERSIONED, copying};
use crate::storage::Borrower;
use crate::tree::Tree;
use crate::{copy, download, wait};

/// The array API's numbers for CUDA streams that are no handles.
const NO_SYNCHRONIZATION: i64 = -1;
const LEGACY_STREAM: i64 = 1;
const PER_THREAD_STREAM: i64 = 2;

/// The arguments of `__dlpack__`.
pub struct Request {
    pub stream: Option<i64>,
    pub max_version: Option<(u32, u32)>,
    pub dl_device: Option<(i32, i32)>,
    pub copy: Option<bool>,
    /// Whether nothing else will ever use the array.
    pub is_gift: bool,
}

pub fn capsule<'py>(
    py: Python<'py>,
    array: &Array,
    request: Request,
) -> Result<Bound<'py, PyCapsule>> {
    let here = array.owner().dlpack_device();
    let place = request.dl_device.unwrap_or(here);
    if place != here && place != (DEVICE_CPU, 0) {
        return Err(Failure::unsupported(format!(
            "an array on DLPack device {here:?} cannot go to {place:?}"
        )));
    }
    let stream = consumer_stream(array.owner(), place, request.stream)?;
    let mut array = without_dropped_axes(py, array, request.copy)?;
    let (mut copying, mut is_gift) = (copying(request.copy), request.is_gift);
    if place != here && copying != Copying::Never {
        // Here and not in the export, which would wait for the copy without answering Ctrl-C.
        array = copy::to_new(&array, &Shared::Host.get(py)?, Cast::default())?.0;
        (copying, is_gift) = (Copying::IfNeeded, true);
    }
    let (event, token) = (array.event()?, Arc::new(()));
    match stream {
        Some(_) => wait::until_recorded(py, &event)?,
        None => wait::for_outcome(py, &event, None)?,
    }

    let (tensor, name) = py.detach(|| {
        array.read(|view| {
            // A legacy tensor cannot say that it is read-only. Every framework shares one all the same.
            let access = if is_gift {
                Some(Access::Own)
            } else {
                (!view.is_frozen()?).then_some(Access::Read)
            };
            let memory =
                (place != array.owner().dlpack_device()).then_some(MemoryKind::UnpinnedHost);
            let terms = Terms {
                copying,
                access,
                memory,
                stream: stream.as_ref(),
                owns_stream: false,
                deadline: None,
            };
            array.leaf.lend(array.regions(), Borrower::Consumer, &token);
            // SAFETY: only a gift may be written, and nothing else uses that.
            let exported: (usize, &CStr) = unsafe {
                match request.max_version {
                    Some((1.., _)) => {
                        let tensor = dlpack::export::<DLManagedTensorVersioned, _>(
                            array.transfers(),
                            &view,
                            terms,
                            token,
                        );
                        (tensor?.as_ptr().expose_provenance(), VERSIONED)
                    }
                    _ => {
                        let tensor = dlpack::export::<DLManagedTensor, _>(
                            array.transfers(),
                            &view,
                            terms,
                            token,
                        );
                        (tensor?.as_ptr().expose_provenance(), LEGACY)
                    }
                }
            };
            Ok(exported)
        })
    })?;
    // SAFETY: the name is static, and the destructor knows what a capsule of that name holds.
    unsafe {
        let tensor = std::ptr::with_exposed_provenance_mut(tensor);
        let capsule = ffi::PyCapsule_New(tensor, name.as_ptr(), Some(delete_unless_taken));
        Ok(Bound::from_owned_ptr_or_err(py, capsule)?.cast_into_unchecked())
    }
}

unsafe extern "C" fn delete_unless_taken(capsule: *mut ffi::PyObject) {
    // SAFETY: Python is destroying one of our capsules.
    unsafe { bufferry_dlpack_delete_capsule(capsule.cast::<c_void>()) }
}

/// The stream that is to wait for the data. With `None` the caller waits.
fn consumer_stream(
    manager: &Manager,
    place: (i32, i32),
    number: Option<i64>,
) -> Result<Option<Stream>> {
    let device = manager.0.device();
    Ok(match (place.0 == DEVICE_CPU, number.unwrap_or(LEGACY_STREAM)) {
        (true, _) if number.is_none() => None,
        // A stream that nobody uses does the waiting.
        (false, NO_SYNCHRONIZATION) => Some(device.create_stream(Priority::Default)?),
        // Every per-thread stream follows the legacy stream, and is followed by it.
        (false, number @ LEGACY_STREAM..) => {
            let number = if number == PER_THREAD_STREAM { LEGACY_STREAM } else { number };
            // SAFETY: the consumer lends it for the call, and an export does not use a lent stream afterwards.
            Some(unsafe { device.adopt_stream(RawStream(number.unsigned_abs())) }?)
        }
        (_, number) => {
            return Err(Failure::invalid(format!(
                "{number} is not a stream of DLPack device {place:?}"
            )));
        }
    })
}

/// The array, with a view that has just its own dimensions. Only one without gaps can be reshaped in place.
pub fn without_dropped_axes(py: Python<'_>, array: &Array, copy: Option<bool>) -> Result<Array> {
    if array.kept_axes().is_none() {
        return Ok(array.clone());
    }
    array.recast(Region::reshape(array.dimensions())).or_else(|_| match copy {
        Some(false) => Err(Failure::unsupported(
            "the array cannot be shared without a copy, because it has gaps",
        )),
        _ => Ok(copy::to_new(array, array.leaf.storage.manager.bind(py), Cast::default())?.0),
    })
}

/// The argument `like`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Framework {
    NumPy,
    Torch,
    Jax,
}

impl Framework {
    pub fn parse(like: Option<&str>) -> Result<Option<Self>> {
        like.map(|like| match like {
            "numpy" => Ok(Self::NumPy),
            "torch" => Ok(Self::Torch),
            "jax" => Ok(Self::Jax),
            _ => Err(Failure::invalid(format!(
                "like is 'torch', 'jax', 'numpy' or None, and not {like:?}"
            ))),
        })
        .transpose()
    }

    /// The manager for a call. NumPy's arrays are always the host's.
    pub fn manager<'py>(
        like: Option<Self>,
        py: Python<'py>,
        given: Option<Bound<'py, Manager>>,
    ) -> Result<Bound<'py, Manager>> {
        if like != Some(Self::NumPy) {
            return Shared::Default.unless(py, given);
        }
        let manager = Shared::Host.unless(py, given)?;
        if manager.get().is_cuda() {
            return Err(Failure::unsupported(
                "NumPy cannot use a GPU's memory; leave out the manager, or like",
            ));
        }
        Ok(manager)
    }

    /// New arrays as a call returns them. `blame` is told the position of one that the framework refuses.
    pub fn give_all<'py>(
        like: Option<Self>,
        py: Python<'py>,
        arrays: impl Iterator<Item = Array>,
        blame: impl Fn(usize, Failure) -> Failure,
    ) -> Result<Vec<Bound<'py, PyAny>>> {
        let module = match like {
            None => return arrays.map(|array| array.into_object(py)).collect(),
            Some(Self::NumPy) => None,
            Some(Self::Torch) => Some(py.import(intern!(py, "torch"))?),
            Some(Self::Jax) => Some(py.import(intern!(py, "jax.dlpack"))?),
        };
        let from_dlpack =
            module.map(|module| module.getattr(intern!(py, "from_dlpack"))).transpose()?;
        let give = |array| match &from_dlpack {
            Some(from_dlpack) => Ok(from_dlpack.call1((Gift(array),))?),
            None => to_numpy(py, array),
        };
        arrays
            .enumerate()
            .map(|(position, array)| give(array).map_err(|failure| blame(position, failure)))
            .collect()
    }
}

/// Not through DLPack, in which NumPy knows none of the types of `ml_dtypes`.
fn to_numpy(py: Python<'_>, array: Array) -> Result<Bound<'_, PyAny>> {
    let shape = array.leaf.array();
    if shape.device_element_bits() < 8 {
        return download::from_device(&array.into_object(py)?, None);
    }
    let event = array.event()?;
    event.status().map_or_else(|| wait::for_outcome(py, &event, None), |outcome| Ok(outcome?))?;
    let start = array.read(|view| Ok(view.addresses().next().unwrap_or_default()))?;
    // SAFETY: the leaf is in the host's memory, its work is over, and nobody else has it.
    Ok(unsafe {
        host::new_numpy(py, shape, Some((start, Memory::new(py, Arc::clone(&array.leaf))?)))
    }?
    .into_any())
}

/// A new array on its way to a framework.
#[pyclass(frozen, module = "bufferry")]
struct Gift(Array);

#[pymethods]
impl Gift {
    fn __dlpack_device__(&self) -> (i32, i32) {
        self.0.owner().dlpack_device()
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
        capsule(py, &self.0, Request { stream, max_version, dl_device, copy, is_gift: true })
    }
}

/// For `prefetch`, which uploads on one thread and converts on the consumer's, whose stream must wait.
#[pyfunction]
pub fn hand_over<'py>(tree: &Bound<'py, PyAny>, like: Option<&str>) -> Result<Bound<'py, PyAny>> {
    let (py, tree, like) = (tree.py(), Tree::new(tree)?, Framework::parse(like)?);
    let arrays = tree.try_map(Array::of)?;
    tree.rebuild(
        py,
        Framework::give_all(like, py, arrays.into_iter(), |leaf, failure| {
            tree.blame(leaf, failure)
        })?,
    )
}

/// The manager that `to_device` would use.
#[pyfunction]
pub fn manager_for<'py>(
    py: Python<'py>,
    like: Option<&str>,
    manager: Option<Bound<'py, Manager>>,
) -> Result<Bound<'py, Manager>> {
    Framework::manager(Framework::parse(like)?, py, manager)
}
