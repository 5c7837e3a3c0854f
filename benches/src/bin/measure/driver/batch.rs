//! The driver's batch call, which cudarc's CUDA 12.0 bindings lack.

use std::ffi::c_uint;

use anyhow::{Result, ensure};
use cudarc::driver::sys::{self, CUstream};

use crate::raw::Stream;

pub const SYMBOLS: [&str; 2] = ["cuMemcpyBatchAsync", "cuMemcpyBatchAsync_v2"];

/// `CUmemcpyAttributes`: the source is read in stream order, with no hints and no flags.
const IN_STREAM_ORDER: [c_uint; 6] = [1, 0, 0, 0, 0, 0];

type List = *const usize;
type V1 = unsafe extern "C" fn(
    List,
    List,
    List,
    usize,
    *const c_uint,
    List,
    usize,
    *mut usize,
    CUstream,
) -> u32;
type V2 =
    unsafe extern "C" fn(List, List, List, usize, *const c_uint, List, usize, CUstream) -> u32;

/// The driver's function of this name. `F` must be its type if it is to be called.
pub fn symbol<F: Copy>(_driver_is_loaded: &Stream, name: &str) -> Option<F> {
    // SAFETY: the library stays loaded, and calling the function is unsafe in turn.
    unsafe { sys::culib().get::<F>(name.as_bytes()) }.ok().map(|function| *function)
}

/// Equal pieces that lie `pitch` apart on both sides.
pub struct Batch {
    functions: (Option<V1>, Option<V2>),
    to: Vec<usize>,
    from: Vec<usize>,
    lens: Vec<usize>,
}

impl Batch {
    /// Returns `None` if the driver has no batch call.
    pub fn new(
        stream: &Stream,
        [to, from]: [usize; 2],
        count: usize,
        len: usize,
        pitch: usize,
    ) -> Option<Self> {
        let functions = (symbol(stream, SYMBOLS[0]), symbol(stream, SYMBOLS[1]));
        let [to, from] = [to, from].map(|start| (0..count).map(|i| start + i * pitch).collect());
        let exists = functions.0.is_some() || functions.1.is_some();
        exists.then(|| Self { functions, to, from, lens: vec![len; count] })
    }

    /// # Safety
    ///
    /// Every piece must be valid, and left alone, until `stream` has been waited for.
    pub unsafe fn issue(&self, stream: &Stream) -> Result<()> {
        let [to, from, lens] = [&self.to, &self.from, &self.lens].map(|list| list.as_ptr());
        let (count, attributes) = (self.lens.len(), IN_STREAM_ORDER.as_ptr());
        // SAFETY: the lists have `count` entries, and the one set of attributes starts at entry 0.
        let status = unsafe {
            match self.functions {
                (_, Some(call)) => call(to, from, lens, count, attributes, &0, 1, stream.0),
                (Some(call), _) => call(to, from, lens, count, attributes, &0, 1, &mut 0, stream.0),
                (None, None) => unreachable!("`new` found one of them"),
            }
        };
        ensure!(status == 0, "the batch call returned {status}");
        Ok(())
    }
}
