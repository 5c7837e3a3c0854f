//! Gives new arrays away to a framework, for `like=`.

use std::sync::Arc;

use bufferry::{PrimitiveType, Region, Shape};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::array::Array;
use crate::error::{Failure, Result};
use crate::export::{Request, capsule};
use crate::host::{self, Memory};
use crate::manager::{Manager, Shared};
use crate::tree::Tree;
use crate::{download, wait};

/// The argument `like`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Framework {
    NumPy,
    Torch,
    Jax,
}

impl Framework {
    pub fn parse(like: Option<&str>) -> Result<Option<Self>> {
        like.map(|like| match like {
            "numpy" => Ok(Self::NumPy),
            "torch" => Ok(Self::Torch),
            "jax" => Ok(Self::Jax),
            _ => Err(Failure::invalid(format!(
                "like is 'torch', 'jax', 'numpy' or None, and not {like:?}"
            ))),
        })
        .transpose()
    }

    /// The manager for a call. NumPy's arrays are always the host's.
    pub fn manager<'py>(
        like: Option<Self>,
        py: Python<'py>,
        given: Option<Bound<'py, Manager>>,
    ) -> Result<Bound<'py, Manager>> {
        if like != Some(Self::NumPy) {
            return Shared::Default.unless(py, given);
        }
        let manager = Shared::Host.unless(py, given)?;
        if manager.get().is_cuda() {
            return Err(Failure::unsupported(
                "NumPy cannot use a GPU's memory; leave out the manager, or like",
            ));
        }
        Ok(manager)
    }

    /// New arrays as a call returns them. `blame` is told the position of one that the framework refuses.
    pub fn give_all<'py>(
        like: Option<Self>,
        py: Python<'py>,
        arrays: impl Iterator<Item = Array>,
        blame: impl Fn(usize, Failure) -> Failure,
    ) -> Result<Vec<Bound<'py, PyAny>>> {
        let module = match like {
            None => return arrays.map(|array| array.into_object(py)).collect(),
            Some(Self::NumPy) => None,
            Some(Self::Torch) => Some(py.import(intern!(py, "torch"))?),
            Some(Self::Jax) => Some(py.import(intern!(py, "jax.dlpack"))?),
        };
        let from_dlpack =
            module.map(|module| module.getattr(intern!(py, "from_dlpack"))).transpose()?;
        let give = |array: Array| match &from_dlpack {
            Some(from_dlpack)
                if like == Some(Self::Torch) && array.element() == PrimitiveType::F4E2M1FN =>
            {
                let bytes = from_dlpack.call1((Gift(in_pairs(&array)?),))?;
                Ok(bytes
                    .call_method1("view", (py.import("torch")?.getattr("float4_e2m1fn_x2")?,))?)
            }
            Some(from_dlpack) => Ok(from_dlpack.call1((Gift(array),))?),
            None => to_numpy(py, array),
        };
        arrays
            .enumerate()
            .map(|(position, array)| give(array).map_err(|failure| blame(position, failure)))
            .collect()
    }
}

/// The bytes of a packed array of 4-bit floats, which PyTorch counts in pairs along the last axis.
fn in_pairs(array: &Array) -> Result<Array> {
    let mut dimensions = array.dimensions().to_vec();
    let last = dimensions.last_mut().filter(|last| last.is_multiple_of(2));
    *last.ok_or_else(|| Failure::unsupported("PyTorch holds 4-bit floats only in pairs"))? /= 2;
    array.recast(Region::bitcast(&Shape::array(PrimitiveType::U8, dimensions)?))
}

/// Not through DLPack, in which NumPy knows none of the types of `ml_dtypes`.
fn to_numpy(py: Python<'_>, array: Array) -> Result<Bound<'_, PyAny>> {
    let shape = array.leaf.array();
    if shape.device_element_bits() < 8 {
        return download::from_device(&array.into_object(py)?, None);
    }
    wait::for_outcome(py, &array.event()?, None)?;
    let start = array.read(|view| Ok(view.addresses().next().unwrap_or_default()))?;
    // SAFETY: the leaf is in the host's memory, its work is over, and nobody else has it.
    Ok(unsafe {
        host::new_numpy(py, shape, Some((start, Memory::object(py, Arc::clone(&array.leaf))?)))
    }?
    .into_any())
}

/// A new array on its way to a framework.
#[pyclass(frozen, module = "bufferry")]
struct Gift(Array);

#[pymethods]
impl Gift {
    fn __dlpack_device__(&self) -> (i32, i32) {
        self.0.owner().dlpack_device()
    }

    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<i64>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> Result<Bound<'py, PyCapsule>> {
        capsule(py, &self.0, Request { stream, max_version, dl_device, copy, is_gift: true })
    }
}

/// For `prefetch`, which uploads on one thread and converts on the consumer's, whose stream must wait.
#[pyfunction]
pub fn hand_over<'py>(tree: &Bound<'py, PyAny>, like: Option<&str>) -> Result<Bound<'py, PyAny>> {
    let (py, tree, like) = (tree.py(), Tree::new(tree)?, Framework::parse(like)?);
    let arrays = tree.try_map(Array::of)?;
    tree.rebuild(
        py,
        Framework::give_all(like, py, arrays.into_iter(), |leaf, failure| {
            tree.blame(leaf, failure)
        })?,
    )
}

/// The manager that `to_device` would use.
#[pyfunction]
pub fn manager_for<'py>(
    py: Python<'py>,
    like: Option<&str>,
    manager: Option<Bound<'py, Manager>>,
) -> Result<Bound<'py, Manager>> {
    Framework::manager(Framework::parse(like)?, py, manager)
}
