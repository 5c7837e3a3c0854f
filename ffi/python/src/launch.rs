//! The bracket around a kernel, as a context manager.

use std::sync::{Arc, Mutex};
use std::thread;

use bufferry::{DeviceError, Error, Priority, RawStream, Stream};
use bufferry_ffi::sync::lock;
use numpy::PyArrayDescr;
use pyo3::exceptions::PyAttributeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::array::{Array, Sizes};
use crate::bound::{BoundDownload, BoundUpload};
use crate::error::{Failure, Result};
use crate::loans::Borrower;
use crate::manager::{Manager, Shared};
use crate::{dtype, wait};

#[pyclass(frozen, module = "bufferry")]
pub struct Launch {
    manager: Py<Manager>,
    /// The caller's CUDA stream.
    stream: Option<u64>,
    /// Locked only without Python's lock.
    open: Mutex<Option<Open>>,
}

/// A launch inside its `with` block.
struct Open {
    launch: bufferry::Launch,
    /// The loans of its operands last as long as this.
    token: Arc<()>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Read,
    Update,
    Overwrite,
}

#[pymethods]
impl Launch {
    #[getter]
    fn stream(&self) -> Option<u64> {
        self.stream
    }

    fn __enter__(this: Bound<'_, Self>) -> Result<Bound<'_, Self>> {
        let Self { manager, stream, open } = this.get();
        this.py().detach(|| {
            let mut open = lock(open);
            if open.is_some() {
                return Err(Failure::invalid_state("the launch is open already"));
            }
            let launch = manager.get().0.launch(&open_stream(manager.get(), *stream)?)?;
            *open = Some(Open { launch, token: Arc::default() });
            Ok(())
        })?;
        Ok(this)
    }

    fn __exit__(
        &self,
        py: Python<'_>,
        kind: Option<&Bound<'_, PyAny>>,
        exception: Option<&Bound<'_, PyAny>>,
        _traceback: Option<&Bound<'_, PyAny>>,
    ) -> Result<()> {
        let cause = kind.map(|_| {
            format!("the launch's block raised {:?}", exception.or(kind).expect("there is a kind"))
        });
        py.detach(|| {
            let Open { launch, token: _token } = lock(&self.open).take().ok_or_else(not_open)?;
            match cause {
                Some(cause) => launch.fail(cause),
                // SAFETY: Python code that is given addresses answers for what its kernel does with them.
                None => drop(unsafe { launch.commit() }?),
            }
            Ok(())
        })
    }

    fn read(&self, array: &Bound<'_, Array>) -> Result<Operand> {
        self.add(array, Role::Read)
    }

    fn update(&self, array: &Bound<'_, Array>) -> Result<Operand> {
        self.add(array, Role::Update)
    }

    fn overwrite(&self, array: &Bound<'_, Array>) -> Result<Operand> {
        self.add(array, Role::Overwrite)
    }

    fn replay_upload(&self, py: Python<'_>, upload: &BoundUpload) -> Result<()> {
        let (array, role) = (upload.array.get(), Role::Overwrite);
        self.name(py, (array, role), |launch| {
            let (bound, mut buffer) = (lock(&upload.bound), array.leaf.storage.lock()?);
            let to = array.leaf.view_mut((&mut *buffer).into(), array.regions())?;
            Ok(launch.replay_upload(&bound, to).map(drop)?)
        })
    }

    fn replay_download(&self, py: Python<'_>, download: &BoundDownload) -> Result<()> {
        let array = download.array.get();
        self.name(py, (array, Role::Read), |launch| {
            let (mut bound, buffer) = (lock(&download.bound), array.leaf.storage.lock()?);
            Ok(launch.replay_download(&mut bound, array.view_of(&buffer)?).map(drop)?)
        })
    }

    fn output(&self, shape: Sizes, dtype: &Bound<'_, PyAny>) -> Result<Operand> {
        let (py, manager) = (dtype.py(), self.manager.get());
        let shape = manager.0.device_shape(&shape.of(dtype)?.into())?;
        let buffer = wait::for_memory(py, &manager.0, |soon| {
            // On the host the kernel may be any Python code, which must not see an earlier buffer's bytes.
            Ok(if manager.is_cuda() {
                soon.allocate(&shape)
            } else {
                soon.allocate_zeroed(&shape)
            }?)
        })?;
        self.add(&Bound::new(py, Array::new(self.manager.bind(py), buffer))?, Role::Overwrite)
    }
}

impl Launch {
    /// Waits here, where Ctrl-C is answered, for what naming the array would wait for.
    fn wait_for(&self, py: Python<'_>, array: &Array, role: Role) -> Result<()> {
        match role {
            // A kernel on the host could not hear of a later failure.
            Role::Read | Role::Update if self.stream.is_none() => {
                wait::for_outcome(py, &array.event()?, None)?
            }
            Role::Read => wait::until_recorded(py, &array.event()?)?,
            _ => {}
        }
        if role != Role::Read {
            wait::for_future(py, array.write(|mut view| Ok(view.recorded()))?)??;
        }
        Ok(())
    }

    /// Waits for the array's turn, and has `name` add it to the open launch.
    fn name<T: Send>(
        &self,
        py: Python<'_>,
        (array, role): (&Array, Role),
        name: impl Fn(&mut bufferry::Launch) -> Result<T> + Sync,
    ) -> Result<T> {
        loop {
            // An array that this launch already writes has no turn to wait for. `name` refuses it, except for a replay.
            let is_free = array.event().is_ok();
            if is_free {
                self.wait_for(py, array, role)?;
            }
            match self.name_now(py, (array, role), &name) {
                // Another thread's launch got in first.
                Err(Failure::Library(error))
                    if is_free && matches!(*error, Error::NotRecorded { .. }) =>
                {
                    py.check_signals()?
                }
                named => return named,
            }
        }
    }

    /// On the host it then waits as a stream would.
    fn name_now<T: Send>(
        &self,
        py: Python<'_>,
        (array, role): (&Array, Role),
        name: impl FnOnce(&mut bufferry::Launch) -> Result<T> + Send,
    ) -> Result<T> {
        let (named, point) = py.detach(|| {
            let mut open = lock(&self.open);
            let Open { launch, token } = open.as_mut().ok_or_else(not_open)?;
            let named = name(launch)?;
            let borrower =
                Borrower::Launch { thread: thread::current().id(), writes: role != Role::Read };
            array.lend(borrower, token);
            let point = self.stream.is_none().then(|| launch.stream().record()).transpose();
            Ok::<_, Failure>((named, point.map_err(|error| error.cause)?))
        })?;
        if let Some(point) = point {
            wait::for_future(py, point)?.map_err(DeviceError::from)?;
        }
        Ok(named)
    }

    fn add(&self, object: &Bound<'_, Array>, role: Role) -> Result<Operand> {
        let (py, array) = (object.py(), object.get());
        array.check_strided()?;
        let operand = self.name(py, (array, role), |launch| match role {
            Role::Read => array.read(|view| Ok(launch.read(view)?)),
            Role::Update => array.write(|view| Ok(launch.update(view)?)),
            Role::Overwrite => array.write(|view| Ok(launch.overwrite(view)?)),
        })?;
        let strides = operand
            .byte_strides()
            .ok_or_else(|| Failure::unsupported("the array's layout has no strides"))?;
        let kept = array.kept_axes().unwrap_or_else(|| vec![true; strides.len()]);
        Ok(Operand {
            array: object.clone().unbind(),
            address: operand.address().0,
            strides: strides
                .into_iter()
                .zip(kept)
                .filter_map(|(stride, is_kept)| is_kept.then_some(stride))
                .collect(),
            is_writable: role != Role::Read,
            stream: self.stream,
        })
    }
}

fn not_open() -> Failure {
    Failure::invalid_state("a launch is used only inside its with block")
}

/// The handle of the stream that an argument names, or of the framework's current one. `None` on the host.
pub fn cuda_stream(
    manager: &Bound<'_, Manager>,
    stream: Option<&Bound<'_, PyAny>>,
) -> Result<Option<u64>> {
    let (py, manager) = (manager.py(), manager.get());
    match stream {
        _ if manager.is_cuda() => {
            let ordinal = manager.dlpack_device().1;
            Ok(Some(
                py.import("bufferry._streams")?
                    .call_method1("handle", (stream, ordinal))?
                    .extract()?,
            ))
        }
        Some(_) => Err(Failure::invalid(
            "the host has no streams; its kernel is the code in the with block",
        )),
        None => Ok(None),
    }
}

fn open_stream(manager: &Manager, handle: Option<u64>) -> Result<Stream> {
    let device = manager.0.device();
    Ok(match handle {
        // SAFETY: the caller keeps its stream for as long as the launch is open.
        Some(handle) => unsafe { device.adopt_stream(RawStream(handle)) },
        None => device.create_stream(Priority::Default),
    }?)
}

/// Where an array is, in the forms that Triton, CuPy and NumPy take. It keeps the memory alive.
#[pyclass(frozen, module = "bufferry")]
pub struct Operand {
    #[pyo3(get)]
    array: Py<Array>,
    address: u64,
    strides: Vec<isize>,
    is_writable: bool,
    stream: Option<u64>,
}

#[pymethods]
impl Operand {
    fn data_ptr(&self) -> u64 {
        self.address
    }

    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        self.array.get().shape(py)
    }

    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyArrayDescr>> {
        self.array.get().dtype(py)
    }

    #[getter]
    fn strides<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.strides)
    }

    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyDict>> {
        if self.stream.is_some() {
            return Err(Failure::unsupported("NumPy cannot use a GPU's memory"));
        }
        self.interface(py)
    }

    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyDict>> {
        // Consumers ask whether there is such an attribute.
        let stream =
            self.stream.ok_or_else(|| PyAttributeError::new_err("the operand is not on a GPU"))?;
        let interface = self.interface(py)?;
        interface.set_item("stream", stream)?;
        Ok(interface)
    }
}

impl Operand {
    fn interface<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyDict>> {
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("shape", self.shape(py)?)?;
        interface.set_item("strides", self.strides(py)?)?;
        interface.set_item("typestr", dtype::typestr(self.array.get().element()))?;
        interface.set_item("data", (self.address, !self.is_writable))?;
        Ok(interface)
    }
}

#[pyfunction]
#[pyo3(signature = (stream = None, *, manager = None))]
pub fn launch(
    py: Python<'_>,
    stream: Option<&Bound<'_, PyAny>>,
    manager: Option<Bound<'_, Manager>>,
) -> Result<Launch> {
    let manager = Shared::Default.unless(py, manager)?;
    Ok(Launch {
        stream: cuda_stream(&manager, stream)?,
        manager: manager.unbind(),
        open: Mutex::default(),
    })
}
