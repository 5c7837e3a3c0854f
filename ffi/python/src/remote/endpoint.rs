//! `bufferry.Endpoint`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use bufferry_ffi::wait::never;
use bufferry_remote::{self as remote, EndpointOptions, NIXL_VERSION, Terms};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};

use super::offer::{self, Offer};
use super::pull::Pull;
use super::ticket::Ticket;
use crate::error::{Failure, Result};
use crate::like::Framework;
use crate::manager::{Manager, Shared};
use crate::wait;

/// How many seconds the end of a `with` block waits for NIXL's last reads.
const LAST_READS: f64 = 2.0;

#[pyclass(frozen, weakref, module = "bufferry")]
pub struct Endpoint {
    inner: remote::Endpoint,
    #[pyo3(get)]
    manager: Py<Manager>,
}

#[pymethods]
impl Endpoint {
    #[new]
    #[pyo3(signature = (
        manager = None, *, interface = None, nixl = None, staging_bytes = None, held_back_limit = None,
        stage_device_memory = false
    ))]
    fn new(
        py: Python<'_>,
        manager: Option<Bound<'_, Manager>>,
        interface: Option<String>,
        nixl: Option<PathBuf>,
        staging_bytes: Option<usize>,
        held_back_limit: Option<usize>,
        stage_device_memory: bool,
    ) -> Result<Self> {
        let manager = Shared::Default.unless(py, manager)?;
        let nixl = match nixl {
            None => {
                py.import("bufferry._nixl")?.call_method1("folder", (NIXL_VERSION,))?.extract()?
            }
            given => given,
        };
        let mut options = EndpointOptions::default().stage_device_memory(stage_device_memory);
        options = interface.into_iter().fold(options, EndpointOptions::interface);
        options = nixl.into_iter().fold(options, EndpointOptions::nixl);
        options = staging_bytes.into_iter().fold(options, EndpointOptions::staging_bytes);
        options = held_back_limit.into_iter().fold(options, EndpointOptions::held_back_limit);
        let transfers = &manager.get().0;
        let inner = py.detach(|| remote::Endpoint::with_options(transfers, options))?;
        Ok(Self { inner, manager: manager.unbind() })
    }

    #[getter]
    fn address(&self) -> (String, u16) {
        host_and_port(self.inner.address())
    }

    #[pyo3(signature = (tree, *, pulls = 1, lifetime = 60.0))]
    fn offer(&self, tree: &Bound<'_, PyAny>, pulls: Option<usize>, lifetime: f64) -> Result<Offer> {
        if lifetime <= 0.0 || lifetime.is_nan() {
            return Err(Failure::invalid(format!("a lifetime is over 0 seconds, not {lifetime}")));
        }
        let lifetime = Duration::try_from_secs_f64(lifetime).unwrap_or(Duration::MAX);
        let terms = Terms::default().lifetime(lifetime);
        let terms = pulls.map_or(terms.unlimited_pulls(), |pulls| terms.pulls(pulls));
        offer::offer(self.usable()?, self.manager.bind(tree.py()), tree, terms)
    }

    #[pyo3(signature = (ticket, *, timeout = 60.0, like = None, non_blocking = false))]
    fn pull<'py>(
        &self,
        ticket: &Bound<'py, Ticket>,
        timeout: Option<f64>,
        like: Option<&str>,
        non_blocking: bool,
    ) -> Result<Bound<'py, PyAny>> {
        self.prepare(ticket, timeout, non_blocking)?.to_new(Framework::parse(like)?)
    }

    #[pyo3(signature = (ticket, out, *, timeout = 60.0, non_blocking = false))]
    fn pull_into<'py>(
        &self,
        ticket: &Bound<'py, Ticket>,
        out: Bound<'py, PyAny>,
        timeout: Option<f64>,
        non_blocking: bool,
    ) -> Result<Bound<'py, PyAny>> {
        self.prepare(ticket, timeout, non_blocking)?.over(&out)?;
        Ok(out)
    }

    fn stats<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyDict>> {
        let stats = self.usable()?.stats();
        let all = [
            ("offers", stats.offers as u64),
            ("pulls", stats.pulls as u64),
            ("bytes_sent", stats.bytes_sent),
            ("bytes_received", stats.bytes_received),
            ("bytes_staged", stats.bytes_staged),
            ("reads", stats.reads),
            ("registrations", stats.registrations as u64),
            ("registrations_made", stats.registrations_made),
            ("staging_bytes", stats.staging_bytes as u64),
            ("held_back_bytes", stats.held_back_bytes as u64),
        ];
        Ok(all.into_py_dict(py)?)
    }

    #[pyo3(signature = (timeout = None))]
    fn shutdown(&self, py: Python<'_>, timeout: Option<f64>) -> Result<()> {
        let endpoint = self.usable()?;
        wait::in_slices(py, wait::deadline(timeout)?, |end| Ok(endpoint.shutdown(end)?))
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (kind, _exception, _traceback, /))]
    fn __exit__(
        &self,
        kind: &Bound<'_, PyAny>,
        _exception: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> Result<()> {
        // A forked child that leaves the block has nothing to stop.
        if self.usable().is_err() {
            return Ok(());
        }
        match self.shutdown(kind.py(), Some(LAST_READS)) {
            // A stalled read keeps its own memory, and must not keep the program.
            Err(failure) if failure.is_timeout() => Ok(()),
            outcome => outcome,
        }
    }

    fn __repr__(&self) -> String {
        let device = self.inner.manager().device();
        format!("<bufferry.Endpoint of {device} at {}>", self.inner.address())
    }
}

impl Endpoint {
    /// A forked child has neither its thread nor its locks.
    fn usable(&self) -> Result<&remote::Endpoint> {
        self.inner.manager().device().check_process()?;
        Ok(&self.inner)
    }

    fn prepare<'a, 'py>(
        &'a self,
        ticket: &'a Bound<'py, Ticket>,
        timeout: Option<f64>,
        non_blocking: bool,
    ) -> Result<Pull<'a, 'py>> {
        Ok(Pull {
            endpoint: self.usable()?,
            manager: self.manager.bind(ticket.py()),
            ticket: ticket.get(),
            deadline: wait::deadline(timeout)?.unwrap_or_else(never),
            non_blocking,
        })
    }
}

/// An address as Python's sockets have it.
pub fn host_and_port(address: SocketAddr) -> (String, u16) {
    (address.ip().to_string(), address.port())
}
