//! `__dlpack__`, with the array API's rules for streams.

use std::ffi::{CStr, c_void};
use std::sync::Arc;

use bufferry::{MemoryKind, Priority, RawStream, Region, Stream};
use bufferry_ffi::c::bufferry_dlpack_delete_capsule;
use bufferry_ffi::dlpack::{
    self, Access, Copying, DEVICE_CPU, DLManagedTensor, DLManagedTensorVersioned, Terms,
};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::array::Array;
use crate::dtype::Cast;
use crate::error::{Failure, Result};
use crate::manager::{Manager, Shared};
use crate::source::{LEGACY, VERSIONED, copying};
use crate::storage::Borrower;
use crate::{copy, wait};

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
