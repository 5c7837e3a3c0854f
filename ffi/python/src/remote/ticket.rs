//! `bufferry.Ticket`, and its bytes.
//!
//! Where the shape's own tuples are the whole tree, the bytes are those of Rust's ticket. Any other has [`MAGIC`], a
//! version, the length of its structure, that structure as JSON, Rust's ticket, and a CRC-32 of all before it. The
//! numbers are little-endian and have 32 bits.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::{Hash, Hasher};
use std::ptr;

use bufferry::{ArrayShape, RemoteError, Shape};
use bufferry_remote as remote;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyEllipsis, PyMemoryView, PyTuple, PyType};

use super::structure::Structure;
use crate::dtype;
use crate::error::{Failure, Result};
use crate::host::check_static_arrays;
use crate::tree::Tree;

const MAGIC: &[u8; 4] = b"BFPY";
const VERSION: u32 = 1;
/// Of the JSON.
const MOST_STRUCTURE_BYTES: usize = 4 << 20;

#[pyclass(frozen, eq, hash, module = "bufferry")]
#[derive(PartialEq, Eq)]
pub struct Ticket {
    pub inner: remote::Ticket,
    pub structure: Structure,
}

impl Hash for Ticket {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.inner.as_bytes().hash(state);
    }
}

/// The problem ends a sentence that starts with "the ticket".
pub fn bad_ticket(problem: impl Into<String>) -> Failure {
    RemoteError::BadTicket(problem.into()).into()
}

/// The structure as a ticket has it, unless it is too large for one.
pub fn json(structure: &Structure) -> Result<Vec<u8>> {
    let json = serde_json::to_vec(structure).expect("a structure is plain data");
    if json.len() > MOST_STRUCTURE_BYTES {
        return Err(Failure::invalid(format!(
            "the tree's keys and containers take {} bytes, and a ticket has room for {MOST_STRUCTURE_BYTES}",
            json.len()
        )));
    }
    Ok(json)
}

impl Ticket {
    fn without_structure(inner: remote::Ticket) -> Self {
        Self { structure: Structure::of_shape(inner.shape()), inner }
    }

    /// Its arrays in order, as plain row-major ones whatever the sender's layouts.
    pub fn arrays(&self) -> Result<Vec<Shape>> {
        self.map_arrays(|array| {
            Ok(Shape::array(array.element_type(), array.dimensions())?.to_device_shape())
        })
    }

    /// Leaves that are one shape share a result, since a few bytes of ticket can repeat a long one a million times.
    fn map_arrays<T: Clone>(&self, of: impl Fn(&ArrayShape) -> Result<T>) -> Result<Vec<T>> {
        check_static_arrays(self.inner.shape())?;
        let mut known = HashMap::<_, T>::new();
        let arrays = self.inner.shape().leaves().iter().filter_map(|leaf| leaf.as_array());
        let results = arrays.map(|array| match known.entry(ptr::from_ref(array)) {
            Entry::Occupied(result) => Ok(result.get().clone()),
            Entry::Vacant(place) => Ok(place.insert(of(array)?).clone()),
        });
        results.collect()
    }

    /// Its containers, with a placeholder for each array.
    pub fn tree<'py>(&self, py: Python<'py>) -> Result<Tree<'py>> {
        let placeholder = PyEllipsis::get(py).to_owned().into_any();
        Tree::new(&self.structure.around(py, vec![placeholder; self.inner.shape().leaf_count()])?)
    }

    fn describe<'py>(
        &self,
        py: Python<'py>,
        of: impl Fn(&ArrayShape) -> Result<Bound<'py, PyAny>>,
    ) -> Result<Bound<'py, PyAny>> {
        self.structure.around(py, self.map_arrays(of)?)
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        let Some(rest) = bytes.strip_prefix(MAGIC) else {
            return Ok(Self::without_structure(remote::Ticket::from_bytes(bytes)?));
        };
        let cut = || bad_ticket("is cut short");
        let (version, rest) = rest.split_first_chunk().ok_or_else(cut)?;
        let found = u32::from_le_bytes(*version);
        if found != VERSION {
            return Err(RemoteError::Version { found, supported: VERSION }.into());
        }
        let (len, rest) = rest.split_first_chunk().ok_or_else(cut)?;
        let (rest, checksum) = rest.split_last_chunk().ok_or_else(cut)?;
        if crc32fast::hash(&bytes[..bytes.len() - checksum.len()]).to_le_bytes() != *checksum {
            return Err(bad_ticket("is cut short or damaged"));
        }
        let len = u32::from_le_bytes(*len) as usize;
        if len > MOST_STRUCTURE_BYTES {
            return Err(bad_ticket(format!(
                "has a tree that takes over {MOST_STRUCTURE_BYTES} bytes"
            )));
        }
        let (json, inner) = rest.split_at_checked(len).ok_or_else(cut)?;
        let structure = serde_json::from_slice(json)
            .map_err(|error| bad_ticket(format!("has a tree that cannot be read: {error}")))?;
        Ok(Self { inner: remote::Ticket::from_bytes(inner)?, structure })
    }
}

#[pymethods]
impl Ticket {
    #[classmethod]
    #[pyo3(signature = (data, /))]
    fn from_bytes(_class: &Bound<'_, PyType>, data: &Bound<'_, PyAny>) -> Result<Self> {
        let bytes = PyMemoryView::from(data)?.call_method0("tobytes")?;
        let ticket = Self::parse(bytes.cast::<PyBytes>().map_err(PyErr::from)?.as_bytes())?;
        // A tree that does not fit is refused here, and not at its first use.
        ticket.tree(data.py())?;
        Ok(ticket)
    }

    fn __bytes__(&self) -> Result<Vec<u8>> {
        let inner = self.inner.as_bytes();
        if self.structure == Structure::of_shape(self.inner.shape()) {
            return Ok(inner.to_vec());
        }
        let json = json(&self.structure)?;
        let (version, len) = (VERSION.to_le_bytes(), (json.len() as u32).to_le_bytes());
        let mut bytes = [MAGIC, &version, &len, &json[..], inner].concat();
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        Ok(bytes)
    }

    fn plain(&self) -> Self {
        Self::without_structure(self.inner.clone())
    }

    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        self.describe(py, |array| Ok(PyTuple::new(py, array.dimensions())?.into_any()))
    }

    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        self.describe(py, |array| Ok(dtype::dtype(py, array.element_type())?.into_any()))
    }

    #[getter]
    fn address(&self) -> (String, u16) {
        super::endpoint::host_and_port(self.inner.address())
    }

    fn __reduce__<'py>(this: &Bound<'py, Self>) -> Result<(Bound<'py, PyAny>, (Vec<u8>,))> {
        Ok((this.get_type().getattr("from_bytes")?, (this.get().__bytes__()?,)))
    }

    fn __repr__(&self) -> String {
        format!("<bufferry.Ticket for {} at {}>", self.inner.shape().brief(), self.inner.address())
    }
}
