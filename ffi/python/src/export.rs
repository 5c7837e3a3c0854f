//! `__dlpack__`, with the array API's rules for streams.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::time::Instant;

use bufferry::{Priority, RawStream, Stream};
use bufferry_ffi::c::bufferry_dlpack_delete_capsule;
use bufferry_ffi::dlpack::{
    self, Access, Copying, DEVICE_CPU, DLManagedTensor, DLManagedTensorVersioned, FLAG_IS_COPIED,
    Managed, Terms,
};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::array::Array;
use crate::dtype::Cast;
use crate::error::{Failure, Result};
use crate::loans::Borrower;
use crate::manager::{Manager, Shared};
use crate::source::{LEGACY, VERSIONED};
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
    let is_versioned = matches!(request.max_version, Some((1.., _)));
    let mut array = array.squeezed().unwrap_or_else(|| array.clone());
    let obstacle = match obstacle(&array, is_versioned)? {
        None if place != here => Some("it is on another device"),
        obstacle => obstacle,
    };
    if let Some(why) = obstacle.filter(|_| request.copy == Some(false)) {
        return Err(Failure::unsupported(format!(
            "the array cannot be shared without a copy, because {why}"
        )));
    }
    // Here and not in the export, which would wait for memory under the storage's lock.
    let is_copy = obstacle.is_some() || request.copy == Some(true);
    if is_copy {
        let own = array.manager(py).clone();
        let manager = Shared::Host.unless(py, (place == here).then_some(own))?;
        array = copy::to_new(&array, &manager, Cast::default())?.0;
    }

    // A legacy tensor cannot say that it is read-only. Every framework shares one all the same.
    let access = Some(if is_copy || request.is_gift { Access::Own } else { Access::Read });
    let stream = stream.as_ref();
    let terms = Terms {
        copying: Copying::Never,
        access,
        memory: None,
        stream,
        owns_stream: false,
        deadline: None,
    };
    let (tensor, name) = if is_versioned {
        let tensor = export::<DLManagedTensorVersioned>(py, &array, terms)?;
        // SAFETY: nobody else has it yet.
        unsafe { (*tensor).flags |= if is_copy { FLAG_IS_COPIED } else { 0 } };
        (tensor.cast(), VERSIONED)
    } else {
        (export::<DLManagedTensor>(py, &array, terms)?.cast(), LEGACY)
    };
    // SAFETY: the name is static, and the destructor knows what a capsule of that name holds.
    unsafe {
        let capsule = ffi::PyCapsule_New(tensor, name.as_ptr(), Some(delete_unless_taken));
        Ok(Bound::from_owned_ptr_or_err(py, capsule)?.cast_into_unchecked())
    }
}

/// Why a tensor cannot have the array's own memory.
fn obstacle(array: &Array, is_versioned: bool) -> Result<Option<&'static str>> {
    array.read(|view| {
        Ok(if array.kept_axes().is_some() || !view.is_contiguous() {
            Some("it has gaps")
        } else if !is_versioned && view.is_frozen()? {
            Some("a legacy tensor cannot say that it is read-only")
        } else {
            None
        })
    })
}

/// With [`Access::Own`], nothing else has the array.
fn export<T: Managed>(py: Python<'_>, array: &Array, terms: Terms<'_>) -> Result<*mut T> {
    loop {
        match terms.stream {
            Some(_) => wait::until_recorded(py, &array.event()?)?,
            None => wait::for_outcome(py, &array.event()?, None)?,
        }
        let exported = py.detach(|| {
            array.read(|view| {
                // It must not wait under the lock, should another thread have begun a write since.
                let (terms, token) =
                    (Terms { deadline: Some(Instant::now()), ..terms }, Arc::default());
                array.lend(Borrower::Consumer, &token);
                // SAFETY: only an array that nothing else has may be written.
                let tensor =
                    unsafe { dlpack::export::<T, _>(array.transfers(), &view, terms, token) }?;
                Ok(tensor.as_ptr().expose_provenance())
            })
        });
        if !exported.as_ref().is_err_and(Failure::is_timeout) {
            return exported.map(ptr::with_exposed_provenance_mut);
        }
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
