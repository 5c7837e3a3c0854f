//! `bufferry._native`, the extension module. `_native.pyi` has its types and its documentation.
//!
//! Three rules keep it from hanging. Whatever may block runs without Python's lock, in slices between which signals
//! are handled. Nothing asks for that lock while it holds a buffer's. And the library's threads need it only for the
//! deleters of imported tensors: Python objects that they drop are released by PyO3 in the next call.

#![allow(missing_debug_implementations, reason = "its classes are public only to Python")]

mod array;
mod bound;
mod calls;
mod cancel;
mod checkpoint;
mod copy;
mod download;
mod dtype;
mod error;
mod export;
mod feed;
mod host;
mod launch;
mod like;
mod loans;
mod manager;
mod part;
mod pending;
mod remote;
mod source;
mod stats;
mod storage;
mod tree;
mod upload;
mod wait;
mod write;

#[pyo3::pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        array::{Array, wait_for, zeros},
        bound::{BoundDownload, BoundUpload, bind_download, bind_upload},
        cancel::cancel,
        checkpoint::{load, save},
        download::from_device,
        feed::{Infeed, Outfeed},
        host::pinned_array,
        launch::{Launch, Operand, launch},
        like::{hand_over, manager_for},
        manager::{Manager, default_manager, detach, set_default_manager},
        remote::{Endpoint, Offer, Ticket},
        source::from_dlpack,
        stats::{stats, trim},
        upload::to_device,
    };

    #[pymodule_export]
    #[expect(non_upper_case_globals, reason = "the name is Python's")]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    /// Keeps the deleters of imported tensors from starting while the interpreter shuts down.
    #[pyfunction]
    fn stop_callbacks(py: Python<'_>) {
        const SECOND_NS: i64 = 1_000_000_000;
        py.detach(|| drop(bufferry_ffi::c::bufferry_stop_callbacks(SECOND_NS)));
    }

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::calls::register(module)
    }
}
