//! A device's manager, and those that are opened on demand.

use std::path::PathBuf;
use std::sync::Mutex;

use bufferry::{Device, DeviceOptions, Platform, TransferManager, TransferOptions};
use bufferry_ffi::dlpack::{DEVICE_CPU, DEVICE_CUDA, is_cuda};
use bufferry_ffi::sync::lock;
use bufferry_ffi::xla_ffi::attach_feeds;
use pyo3::prelude::*;

use crate::error::Result;
use crate::feed::{Infeed, Outfeed};

#[pyclass(frozen, weakref, module = "bufferry")]
pub struct Manager(pub TransferManager);

#[pymethods]
impl Manager {
    #[new]
    #[pyo3(signature = (
        platform = None, ordinal = None, *, memory_limit = None, pinned_limit = None, cache_limit = None,
        staging_bytes = None, threads = None, feed_capacity = None, trace = None
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn new(
        py: Python<'_>,
        platform: Option<&str>,
        ordinal: Option<usize>,
        memory_limit: Option<usize>,
        pinned_limit: Option<usize>,
        cache_limit: Option<usize>,
        staging_bytes: Option<usize>,
        threads: Option<usize>,
        feed_capacity: Option<usize>,
        trace: Option<PathBuf>,
    ) -> Result<Self> {
        let mut limits = DeviceOptions::default();
        limits = memory_limit.into_iter().fold(limits, DeviceOptions::memory_limit);
        limits = pinned_limit.into_iter().fold(limits, DeviceOptions::pinned_limit);
        limits = cache_limit.into_iter().fold(limits, DeviceOptions::cache_limit);
        let mut options = TransferOptions::default();
        options = staging_bytes.into_iter().fold(options, TransferOptions::staging_bytes);
        options = threads.into_iter().fold(options, TransferOptions::threads);
        options = feed_capacity.into_iter().fold(options, TransferOptions::feed_capacity);
        options = trace.into_iter().fold(options, TransferOptions::trace);
        py.detach(|| {
            let platform = platform.map_or_else(Platform::detect, str::parse)?;
            let backend = match ordinal {
                Some(ordinal) => platform.backend(ordinal)?,
                None => platform.usable_backends(1)?.remove(0),
            };
            Ok(Self(TransferManager::with_options(Device::new(backend, limits), options)?))
        })
    }

    #[getter]
    fn platform(&self) -> &str {
        self.0.device().info().platform
    }

    #[getter]
    fn ordinal(&self) -> usize {
        self.0.device().info().ordinal
    }

    #[getter]
    fn infeed(this: Py<Self>) -> Infeed {
        Infeed(this)
    }

    #[getter]
    fn outfeed(this: Py<Self>) -> Outfeed {
        Outfeed(this)
    }

    fn attach(&self, py: Python<'_>, name: &str) {
        py.detach(|| attach_feeds(name, Some(self.0.clone())));
    }

    fn __repr__(&self) -> String {
        format!("<bufferry.Manager of {}>", self.0.device())
    }
}

impl Manager {
    pub fn is_cuda(&self) -> bool {
        is_cuda(self.0.device())
    }

    /// What DLPack calls its device.
    pub fn dlpack_device(&self) -> (i32, i32) {
        if self.is_cuda() { (DEVICE_CUDA, self.ordinal() as i32) } else { (DEVICE_CPU, 0) }
    }
}

/// A manager that the process shares.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shared {
    Default,
    Host,
    Cuda(usize),
}

/// Python's lock is held whenever this one is, so no fork can come between.
static SHARED: Mutex<Vec<(Shared, Py<Manager>)>> = Mutex::new(Vec::new());

impl Shared {
    /// The manager that a call was given, or else this one.
    pub fn unless<'py>(
        self,
        py: Python<'py>,
        given: Option<Bound<'py, Manager>>,
    ) -> Result<Bound<'py, Manager>> {
        given.map_or_else(|| self.get(py), Ok)
    }

    /// Opens it on first use, and again in a forked child.
    pub fn get(self, py: Python<'_>) -> Result<Bound<'_, Manager>> {
        if let Some(open) = self.find(py) {
            return Ok(open);
        }
        let manager = py.detach(|| {
            let device = match self {
                Self::Default => Device::open_default(),
                Self::Host => Device::open(Platform::Host, 0),
                Self::Cuda(ordinal) => Device::open(Platform::Cuda, ordinal),
            }?;
            // Unlike `new`, this reports a bad `BUFFERRY_TRACE` before the manager is kept.
            TransferManager::with_options(device, TransferOptions::default())
        })?;
        let opened = Bound::new(py, Manager(manager))?;
        // Another thread may have been quicker.
        Ok(self.find(py).unwrap_or_else(|| {
            self.set(&opened);
            opened
        }))
    }

    fn find(self, py: Python<'_>) -> Option<Bound<'_, Manager>> {
        let shared = lock(&SHARED);
        let is_ours = |manager: &Manager| manager.0.device().check_process().is_ok();
        let mut usable = shared.iter().filter(|(_, manager)| is_ours(manager.get()));
        // The default comes first, and also serves its own device.
        let found = usable.find(|(key, manager)| *key == self || self.is_served_by(manager.get()));
        found.map(|(_, manager)| manager.bind(py).clone())
    }

    pub fn is_served_by(self, manager: &Manager) -> bool {
        match self {
            Self::Default => false,
            Self::Host => !manager.is_cuda(),
            Self::Cuda(ordinal) => manager.is_cuda() && manager.ordinal() == ordinal,
        }
    }

    fn set(self, manager: &Bound<'_, Manager>) {
        let mut shared = lock(&SHARED);
        let replaced: Vec<_> = shared.extract_if(.., |(key, _)| *key == self).collect();
        let position = if self == Self::Default { 0 } else { shared.len() };
        shared.insert(position, (self, manager.clone().unbind()));
        // Dropping a manager may run Python code, through a weak reference.
        drop((shared, replaced));
    }
}

#[pyfunction]
pub fn default_manager(py: Python<'_>) -> Result<Bound<'_, Manager>> {
    Shared::Default.get(py)
}

#[pyfunction]
pub fn set_default_manager(manager: &Bound<'_, Manager>) {
    Shared::Default.set(manager);
}

#[pyfunction]
pub fn detach(py: Python<'_>, name: &str) {
    py.detach(|| attach_feeds(name, None));
}
