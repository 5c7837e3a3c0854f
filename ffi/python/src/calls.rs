//! Calls from compiled programs: `bufferry._calls`, on which `bufferry.jax` and `bufferry.torch` are built.
//! `_calls.pyi` has its types.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr;
use std::time::{Duration, Instant};

use bufferry::{Address, RawStream};
use bufferry_ffi::calls::{self, Call, CallError, Place, ProgramArray};
use bufferry_ffi::xla_abi::Ref;
use bufferry_ffi::xla_ffi::{self, sys};
use pyo3::prelude::*;

use crate::dtype;
use crate::error::{Failure, NotFoundError, Result};

type Handler = unsafe extern "C" fn(Ref<sys::CallFrame>) -> sys::Error;

/// Each target's name, and its handlers for the CPU and for CUDA.
const TARGETS: [(&str, Handler, Handler); 4] = [
    ("BufferryInfeed", xla_ffi::infeed, xla_ffi::infeed_cuda),
    ("BufferryOutfeed", xla_ffi::outfeed, xla_ffi::outfeed_cuda),
    ("BufferryOffload", xla_ffi::offload, xla_ffi::offload_cuda),
    ("BufferryReload", xla_ffi::reload, xla_ffi::reload_cuda),
];

pub fn register(parent: &Bound<'_, PyModule>) -> PyResult<()> {
    let (py, name) = (parent.py(), "bufferry._calls");
    let module = PyModule::new(py, name)?;
    module.add_function(wrap_pyfunction!(xla_handlers, &module)?)?;
    module.add_function(wrap_pyfunction!(call, &module)?)?;
    module.add_function(wrap_pyfunction!(offloaded, &module)?)?;
    module.add_function(wrap_pyfunction!(discard_offloaded, &module)?)?;
    py.import("sys")?.getattr("modules")?.set_item(name, module)
}

impl From<CallError> for Failure {
    fn from(error: CallError) -> Self {
        match error {
            CallError::Transfer(error) => error.into(),
            CallError::SubByte { .. } => Self::unsupported(error.to_string()),
            CallError::NotAttached { .. } | CallError::NothingOffloaded { .. } => {
                NotFoundError::new_err(error.to_string()).into()
            }
        }
    }
}

/// The handlers that are linked into this module. Those of the C library would not see the feeds that Python attaches.
#[pyfunction]
fn xla_handlers(py: Python<'_>) -> PyResult<Vec<(&'static str, &'static str, Bound<'_, PyAny>)>> {
    let handlers =
        TARGETS.iter().flat_map(|&(name, cpu, cuda)| [(name, "cpu", cpu), (name, "CUDA", cuda)]);
    let wrap = |(name, platform, handler)| {
        // SAFETY: a capsule may have no name and no destructor, and an extension module is never unloaded.
        let capsule = unsafe {
            let capsule = pyo3::ffi::PyCapsule_New(handler as *mut c_void, ptr::null(), None);
            Bound::from_owned_ptr_or_err(py, capsule)
        };
        Ok((name, platform, capsule?))
    };
    handlers.map(wrap).collect()
}

/// A dtype, dimensions and an address.
type Described<'py> = (Bound<'py, PyAny>, Vec<usize>, u64);

/// It trusts the addresses, so it is no part of the package's API.
#[pyfunction]
fn call(
    py: Python<'_>,
    operation: &str,
    feed: &str,
    key: &str,
    arrays: Vec<Described<'_>>,
    gpu: Option<(usize, u64)>,
    timeout_ms: i64,
) -> Result<()> {
    let array = |(dtype, dimensions, address): Described<'_>| {
        Ok(ProgramArray::new(dtype::parse(&dtype)?, &dimensions, Address(address))?)
    };
    let arrays = arrays.into_iter().map(array).collect::<Result<Vec<_>>>()?;
    let place = gpu.map_or(Place::Host { ordinal: 0 }, |(ordinal, stream)| Place::Cuda {
        ordinal,
        stream: RawStream(stream),
    });
    let timeout = u64::try_from(timeout_ms).ok().map(Duration::from_millis);
    let outcome = py.detach(|| {
        let raised = Cell::new(None);
        let is_interrupted = || {
            let signal = Python::try_attach(|py| py.check_signals());
            signal.and_then(PyResult::err).map(|error| raised.set(Some(error))).is_some()
        };
        let mut call = Call::new(feed, place);
        call.deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        call.is_interrupted = Some(&is_interrupted);
        // SAFETY: `bufferry.torch` passes dense tensors that it holds during the call, and new ones for results. On
        // CUDA the stream is PyTorch's current one, on which any of its operators may use them.
        let outcome = unsafe {
            match operation {
                "infeed" => call.infeed(&arrays),
                "outfeed" => call.outfeed(&arrays),
                "offload" => call.offload(key, &arrays),
                "reload" => call.reload(key, &arrays),
                _ => return Err(Failure::invalid(format!("there is no call {operation:?}"))),
            }
        };
        raised.take().map_or_else(|| Ok(outcome?), |error| Err(error.into()))
    });
    outcome.map_err(|failure| Failure::at(py, &format!("the {operation} of {feed:?}"), failure))
}

#[pyfunction]
#[pyo3(signature = (feed, key = None))]
fn offloaded(py: Python<'_>, feed: &str, key: Option<&str>) -> Result<usize> {
    Ok(py.detach(|| calls::offloaded(feed, key))?)
}

#[pyfunction]
#[pyo3(signature = (feed, key = None))]
fn discard_offloaded(py: Python<'_>, feed: &str, key: Option<&str>) -> Result<usize> {
    Ok(py.detach(|| calls::discard_offloaded(feed, key))?)
}
