//! Many copies in one driver call, on CUDA 12.8 and later.

use std::ffi::c_uint;
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::sys::{self, CUdeviceptr, CUresult, CUstream};

use super::api::{Refusal, check, code};
use super::library::Library;
use crate::Op;
use crate::runtime::log;

/// Shorter runs are issued one by one. A cautious guess, not a measured crossover.
const SHORTEST_RUN: usize = 16;
/// Bounds the argument arrays, at 24 bytes a copy.
pub(super) const LONGEST_RUN: usize = 4096;

/// `CUmemcpyAttributes`, which cudarc has only under its newer version features.
#[repr(C)]
struct Attributes {
    source_access_order: c_uint,
    location_hints: [[c_uint; 2]; 2],
    flags: c_uint,
}

const SOURCE_IN_STREAM_ORDER: c_uint = 1;

/// Destinations, sources, sizes, count, attributes, their first indices and their count; then the rest.
macro_rules! signature {
    ($(extern $abi:literal)? fn($attributes:ty, $($rest:ty),*) -> $result:ty) => {
        unsafe $(extern $abi)? fn(
            *mut CUdeviceptr, *mut CUdeviceptr, *mut usize, usize,
            *mut $attributes, *mut usize, usize, $($rest),*
        ) -> $result
    };
}

enum Function {
    /// CUDA 12.8 has one more argument, for the index of a copy that failed.
    V1(signature!(extern "C" fn(Attributes, *mut usize, CUstream) -> u32)),
    V2(signature!(extern "C" fn(Attributes, CUstream) -> u32)),
}

// cudarc declares at most one of the two, by version feature. Where it does, the glob import shadows the
// placeholder, and so the real declaration is what gets checked.
#[allow(
    dead_code,
    unused_imports,
    non_upper_case_globals,
    reason = "varies with cudarc's features"
)]
const _: () = {
    const cuMemcpyBatchAsync: signature!(fn(Attributes, *mut usize, CUstream) -> CUresult) =
        |_, _, _, _, _, _, _, _, _| CUresult::CUDA_ERROR_NOT_SUPPORTED;
    const cuMemcpyBatchAsync_v2: signature!(fn(Attributes, CUstream) -> CUresult) =
        |_, _, _, _, _, _, _, _| CUresult::CUDA_ERROR_NOT_SUPPORTED;
    {
        use sys::*;
        const fn v1<A>(_: signature!(fn(A, *mut usize, CUstream) -> CUresult)) -> usize {
            size_of::<A>()
        }
        const fn v2<A>(_: signature!(fn(A, CUstream) -> CUresult)) -> usize {
            size_of::<A>()
        }
        assert!(v1(cuMemcpyBatchAsync) == size_of::<Attributes>());
        assert!(v2(cuMemcpyBatchAsync_v2) == size_of::<Attributes>());
    }
};

/// The driver's batch call.
pub(super) struct BatchCopy {
    function: Function,
    /// Set once the driver has said that it exports the call but does not support it.
    unsupported: AtomicBool,
}

impl BatchCopy {
    pub fn resolve(library: &Library, version: u32) -> Option<Self> {
        // SAFETY: each variant holds the type of its symbol.
        let function = unsafe {
            match version {
                13_000.. => Function::V2(library.function("cuMemcpyBatchAsync_v2").ok()?),
                12_080.. => Function::V1(library.function("cuMemcpyBatchAsync").ok()?),
                _ => return None,
            }
        };
        Some(Self { function, unsupported: AtomicBool::new(false) })
    }

    /// Issues a run of like operations as one call, if that is possible and worth it, and says whether it did.
    ///
    /// A refused batch does not say how far it got. Unless the error is fatal the answer is then "no":
    /// issuing the copies singly finds the one at fault, and repeating one changes nothing.
    ///
    /// # Safety
    /// As [`Backend::enqueue`](crate::Backend::enqueue), with the stream's context current.
    pub unsafe fn try_issue(&self, stream: CUstream, run: &[Op]) -> Result<bool, Refusal> {
        // The call does not take the legacy default stream, which is 0 or 1.
        if run.len() < SHORTEST_RUN
            || stream.addr() <= 1
            || self.unsupported.load(Ordering::Relaxed)
        {
            return Ok(false);
        }
        let copies = run.iter().map(|op| match *op {
            Op::Upload { from, to, len } | Op::Download { from, to, len } => {
                Some((to.0, from.0, len))
            }
            // These may depend on each other, and a batch keeps no order.
            _ => None,
        });
        let Some((mut to, mut from, mut lens)) =
            copies.collect::<Option<(Vec<_>, Vec<_>, Vec<_>)>>()
        else {
            return Ok(false);
        };
        let (to, from, lens, count) =
            (to.as_mut_ptr(), from.as_mut_ptr(), lens.as_mut_ptr(), run.len());
        let attributes = &mut Attributes {
            source_access_order: SOURCE_IN_STREAM_ORDER,
            location_hints: [[0; 2]; 2],
            flags: 0,
        };
        // SAFETY: the three arrays have `count` entries, and the one set of attributes starts at entry 0.
        // The caller vouches for the stream and the ranges.
        let status = unsafe {
            match self.function {
                Function::V1(f) => f(to, from, lens, count, attributes, &mut 0, 1, &mut 0, stream),
                Function::V2(f) => f(to, from, lens, count, attributes, &mut 0, 1, stream),
            }
        };
        if status == code::SUCCESS || code::is_fatal(status) {
            return check("cuMemcpyBatchAsync", status).map(|()| true);
        }
        if status == code::NOT_SUPPORTED {
            self.unsupported.store(true, Ordering::Relaxed);
        }
        log!(debug, code = status, "cuMemcpyBatchAsync refused; issuing the copies singly");
        Ok(false)
    }
}
