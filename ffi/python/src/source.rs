//! Finds the elements of whatever a program calls an array.

use std::ffi::CStr;
use std::ptr::NonNull;

use bufferry::{Priority, Stream};
use bufferry_ffi::dlpack::{
    self, Access, Copying, DEVICE_CUDA, DEVICE_CUDA_MANAGED, DLManagedTensor,
    DLManagedTensorVersioned, Foreign, HostTensor, Managed, Terms,
};
use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyComplex, PyDict, PyFloat, PyInt, PyMemoryView};
use pyo3::{ffi, intern};

use crate::array::Array;
use crate::error::{Failure, Result};
use crate::host::HostArray;
use crate::manager::{Manager, Shared};
use crate::wait;

pub const LEGACY: &CStr = c"dltensor";
pub const VERSIONED: &CStr = c"dltensor_versioned";

/// A leaf of a tree that is to be read.
pub enum Input {
    Host(HostArray),
    /// One of ours, or another library's memory that has been imported.
    Array(Array),
}

impl Input {
    /// `manager` imports what is on its own device.
    pub fn of(object: &Bound<'_, PyAny>, manager: &Bound<'_, Manager>) -> Result<Self> {
        let py = object.py();
        if let Ok(array) = object.cast::<PyUntypedArray>() {
            return Self::of_numpy(array);
        }
        if let Ok(array) = object.cast_exact::<Array>() {
            return Ok(Self::Array(array.get().clone()));
        }
        let numpy = || py.import(intern!(py, "numpy"));
        // NumPy's scalars have DLPack only of late, and the buffer protocol only for some types.
        let is_number = object.is_instance_of::<PyInt>()
            || object.is_instance_of::<PyFloat>()
            || object.is_instance_of::<PyComplex>()
            || object.is_instance(&numpy()?.getattr(intern!(py, "generic"))?)?;
        if !is_number && object.hasattr(intern!(py, "__dlpack__"))? {
            let tensor = Tensor::ask(object, Some(manager))?;
            return match tensor.in_host_memory()? {
                Some(host) => Ok(Self::Host(host)),
                None => {
                    tensor.wait()?;
                    tensor.import(Copying::IfNeeded, Some(Access::Read)).map(Self::Array)
                }
            };
        }
        let plain = match is_number {
            true => object.clone(),
            false => {
                PyMemoryView::from(object).map_err(|error| not_an_array(object, error))?.into_any()
            }
        };
        Self::of_numpy(
            numpy()?.call_method1(intern!(py, "asarray"), (plain,))?.cast().map_err(PyErr::from)?,
        )
    }

    fn of_numpy(array: &Bound<'_, PyUntypedArray>) -> Result<Self> {
        if !array.is_exact_instance_of::<PyUntypedArray>()
            && array.hasattr(intern!(array.py(), "mask"))?
        {
            return Err(PyTypeError::new_err(
                "a masked array would lose its mask; pass array.filled()",
            )
            .into());
        }
        let dtype = array.dtype();
        if dtype.is_native_byteorder() == Some(false) {
            let swapped =
                array.call_method1("astype", (dtype.call_method1("newbyteorder", ("=",))?,))?;
            return HostArray::of_numpy(swapped.cast().map_err(PyErr::from)?).map(Self::Host);
        }
        HostArray::of_numpy(array).map(Self::Host)
    }
}

fn not_an_array(object: &Bound<'_, PyAny>, error: PyErr) -> PyErr {
    match object.get_type().fully_qualified_name() {
        Ok(name) if error.is_instance_of::<PyTypeError>(object.py()) => {
            PyTypeError::new_err(format!(
                "a {name} is not an array: it is no number, and has neither DLPack nor the buffer protocol"
            ))
        }
        _ => error,
    }
}

/// A DLPack capsule that nobody has taken yet.
struct Tensor<'py> {
    capsule: Bound<'py, PyCapsule>,
    /// One of the tensor's own device.
    manager: Bound<'py, Manager>,
    /// On CUDA, the stream that the producer has made to wait for the data.
    stream: Option<Stream>,
}

impl<'py> Tensor<'py> {
    fn ask(producer: &Bound<'py, PyAny>, preferred: Option<&Bound<'py, Manager>>) -> Result<Self> {
        let py = producer.py();
        // PyTorch exports such a view's memory, and forgets the sign.
        if let Some(is_negated) = producer.getattr_opt(intern!(py, "is_neg"))?
            && is_negated.call0()?.is_truthy()?
        {
            return Err(Failure::unsupported(
                "DLPack cannot say that a tensor is negated; pass tensor.resolve_neg()",
            ));
        }
        let (kind, ordinal): (i32, usize) =
            producer.call_method0(intern!(py, "__dlpack_device__"))?.extract()?;
        // The host refuses any other kind of device by name.
        let home = if [DEVICE_CUDA, DEVICE_CUDA_MANAGED].contains(&kind) {
            Shared::Cuda(ordinal)
        } else {
            Shared::Host
        };
        let manager =
            home.unless(py, preferred.filter(|manager| home.is_served_by(manager.get())).cloned())?;

        // Each exchange has its own stream, so that none waits for another's producer.
        let device = manager.get().0.device();
        let stream =
            (home != Shared::Host).then(|| device.create_stream(Priority::Default)).transpose()?;
        let options = PyDict::new(py);
        if let Some(stream) = &stream {
            options.set_item(intern!(py, "stream"), stream.raw().0)?;
        }
        options
            .set_item(intern!(py, "max_version"), (dlpack::VERSION.major, dlpack::VERSION.minor))?;
        let ask = || match stream {
            Some(_) => py.import("bufferry._streams")?.call_method(
                "export",
                (producer, ordinal),
                Some(&options),
            ),
            None => producer.call_method(intern!(py, "__dlpack__"), (), Some(&options)),
        };
        let capsule = ask().or_else(|error| {
            if !error.is_instance_of::<PyTypeError>(py) {
                return Err(error);
            }
            // As the array API prescribes for a producer from before that keyword.
            options.del_item(intern!(py, "max_version"))?;
            ask()
        })?;
        Ok(Self { capsule: capsule.cast_into().map_err(PyErr::from)?, manager, stream })
    }

    fn is_versioned(&self) -> bool {
        self.capsule.is_valid_checked(Some(VERSIONED))
    }

    fn pointer<T>(&self, name: &CStr) -> Result<NonNull<T>> {
        let pointer = self.capsule.pointer_checked(Some(name));
        Ok(pointer
            .map_err(|_| Failure::invalid("__dlpack__ gave a capsule that holds no unused tensor"))?
            .cast())
    }

    /// The capsule stays its owner, and so deletes it under Python's lock.
    fn in_host_memory(&self) -> Result<Option<HostArray>> {
        let device = self.manager.get().0.device();
        // SAFETY: a capsule of that name keeps a live tensor of that type, and its memory.
        unsafe {
            let tensor = match self.is_versioned() {
                true => {
                    HostTensor::of::<DLManagedTensorVersioned>(self.pointer(VERSIONED)?, device)
                }
                false => HostTensor::of::<DLManagedTensor>(self.pointer(LEGACY)?, device),
            }?;
            Ok(tensor
                .map(|tensor| HostArray::new(tensor, self.capsule.clone().into_any().unbind())))
        }
    }

    fn import(&self, copying: Copying, access: Option<Access>) -> Result<Array> {
        // SAFETY: DLPack gives each struct this name.
        unsafe {
            match self.is_versioned() {
                true => self.import_as::<DLManagedTensorVersioned>(
                    [VERSIONED, c"used_dltensor_versioned"],
                    copying,
                    access,
                ),
                false => {
                    self.import_as::<DLManagedTensor>([LEGACY, c"used_dltensor"], copying, access)
                }
            }
        }
    }

    /// # Safety
    /// A capsule of the first name holds a `T`.
    unsafe fn import_as<T: Managed>(
        &self,
        [name, used]: [&'static CStr; 2],
        copying: Copying,
        access: Option<Access>,
    ) -> Result<Array> {
        let (py, stream, transfers) =
            (self.capsule.py(), self.stream.as_ref(), &self.manager.get().0);
        let tensor = self.pointer::<T>(name)?;
        // SAFETY: the name is static. Once it has changed, the tensor is ours to delete.
        let tensor = unsafe {
            ffi::PyCapsule_SetName(self.capsule.as_ptr(), used.as_ptr());
            Foreign::new(tensor)
        };
        let terms =
            Terms { copying, access, memory: None, stream, owns_stream: true, deadline: None };
        let buffer = py.detach(|| dlpack::import(transfers, tensor, terms))?;
        Ok(Array::foreign(&self.manager, buffer))
    }

    /// Waits for the producer here, where Ctrl-C is answered, and not in an import that copies.
    fn wait(&self) -> Result<()> {
        let Some(stream) = &self.stream else { return Ok(()) };
        let ready = stream.record().map_err(|error| error.cause)?;
        Ok(wait::for_future(self.capsule.py(), ready)?.map_err(bufferry::DeviceError::from)?)
    }
}

#[pyfunction]
#[pyo3(signature = (array, /, *, copy = None, manager = None))]
pub fn from_dlpack(
    array: &Bound<'_, PyAny>,
    copy: Option<bool>,
    manager: Option<Bound<'_, Manager>>,
) -> Result<Array> {
    if !array.hasattr("__dlpack__")? {
        return Err(PyTypeError::new_err(format!(
            "a {} has no __dlpack__",
            array.get_type().fully_qualified_name()?
        ))
        .into());
    }
    if let Ok(ours) = Array::of(array)
        && copy != Some(true)
        && manager.as_ref().is_none_or(|manager| manager.is(ours.manager(array.py())))
    {
        return Ok(ours);
    }
    let tensor = Tensor::ask(array, manager.as_ref())?;
    if manager.is_some_and(|manager| !manager.is(&tensor.manager)) {
        let device = tensor.manager.get().0.device();
        return Err(Failure::unsupported(format!(
            "the array is on {device}, which is not the manager's device; use to_device"
        )));
    }
    if copy == Some(true) {
        tensor.wait()?;
    }
    tensor.import(copying(copy), None)
}

/// The array API's `copy`.
fn copying(copy: Option<bool>) -> Copying {
    match copy {
        None => Copying::IfNeeded,
        Some(false) => Copying::Never,
        Some(true) => Copying::Always,
    }
}
