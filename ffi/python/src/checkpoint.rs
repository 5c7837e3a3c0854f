//! `load` and `save`.

use std::collections::HashMap;
use std::path::PathBuf;

use bufferry::{Checkpoint, Load, MemoryKind, Save, Selection, ShapedBuffer, StoredTensor};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMapping, PyString};

use crate::array::Array;
use crate::dtype::Cast;
use crate::error::{Failure, Result};
use crate::host::{HostArray, HostValue, Kept, check_static_arrays};
use crate::like::Framework;
use crate::manager::{Manager, Shared};
use crate::part::Part;
use crate::source::Input;
use crate::storage::Locked;
use crate::tree::{Key, Tree};
use crate::{cancel, copy, upload, wait};

#[pyfunction]
#[pyo3(signature = (
    path, *, names = None, regions = None, like = None, cast = None, non_blocking = false, manager = None
))]
#[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
pub fn load<'py>(
    py: Python<'py>,
    path: PathBuf,
    names: Option<&Bound<'py, PyAny>>,
    regions: Option<&Bound<'py, PyMapping>>,
    like: Option<&str>,
    cast: Option<&Bound<'py, PyAny>>,
    non_blocking: bool,
    manager: Option<Bound<'py, Manager>>,
) -> Result<Bound<'py, PyDict>> {
    let (like, cast) = (Framework::parse(like)?, Cast::parse(cast)?);
    if like.is_some() && non_blocking {
        return Err(Failure::invalid(
            "a framework's array cannot report a bad file, so like goes without non_blocking",
        ));
    }
    let manager = Framework::manager(like, py, manager)?;
    let checkpoint = py.detach(|| Checkpoint::open(path))?;
    let tensors = select(&checkpoint, names)?;
    tensors.iter().try_for_each(|tensor| check_static_arrays(tensor.shape()))?;
    let parts = regions.map(|regions| parts(&tensors, regions)).transpose()?.unwrap_or_default();

    let selection = Selection::tuple(tensors.iter().map(|tensor| {
        let regions = parts.get(tensor.name()).into_iter().flat_map(|part| &part.regions);
        regions.fold(Selection::tensor(tensor.name()), Selection::region)
    }));
    let (selection, transfers) =
        (cast.0.into_iter().fold(selection, Selection::cast), &manager.get().0);
    let (mut buffers, transfer) = wait::for_memory(py, transfers, |soon| {
        let mut load = Load::new(&checkpoint);
        load.add(soon, selection.clone())?;
        Ok(load.start()?)
    })?;
    let mut buffer = buffers.remove(0);
    if !parts.is_empty() {
        // A region keeps the axes that an integer picks.
        let leaves = tensors.iter().enumerate().map(|(position, tensor)| {
            let (mut leaf, part) = (buffer.take([position])?, parts.get(tensor.name()));
            if let Some(part) = part.filter(|part| part.kept_axes().any(|is_kept| !is_kept)) {
                leaf.reshape(&part.dimensions)?;
            }
            Ok(leaf)
        });
        buffer = ShapedBuffer::tuple(transfers.device(), leaves.collect::<Result<Vec<_>>>()?)?;
    }
    let arrays = Vec::from_iter(Array::all_of(&manager, buffer));
    match non_blocking {
        true => cancel::note(&arrays, transfer.event()),
        false => wait::finish(py, &transfer)?,
    }

    let blame = |position: usize, failure| {
        Failure::at(py, &format!("{:?}", tensors[position].name()), failure)
    };
    let arrays = Framework::give_all(like, py, arrays.into_iter(), blame)?;
    let loaded = PyDict::new(py);
    tensors
        .iter()
        .zip(arrays)
        .try_for_each(|(tensor, array)| loaded.set_item(tensor.name(), array))?;
    Ok(loaded)
}

fn select<'a>(
    checkpoint: &'a Checkpoint,
    names: Option<&Bound<'_, PyAny>>,
) -> Result<Vec<&'a StoredTensor>> {
    let Some(names) = names else { return Ok(checkpoint.tensors().iter().collect()) };
    if names.is_instance_of::<PyString>() {
        return Err(PyTypeError::new_err("names is a list of names, and not one name").into());
    }
    names.try_iter()?.map(|name| Ok(checkpoint.tensor(name?.extract()?)?)).collect()
}

/// What each subscript picks of the tensor that it is for.
fn parts(
    tensors: &[&StoredTensor],
    regions: &Bound<'_, PyMapping>,
) -> Result<HashMap<String, Part>> {
    let arrays: HashMap<_, _> =
        tensors.iter().filter_map(|it| Some((it.name(), it.shape().as_array()?))).collect();
    let part = |(name, subscript): (String, Bound<'_, PyAny>)| {
        let array = arrays.get(&*name).ok_or_else(|| {
            Failure::invalid(format!(
                "regions has {name:?}, which is not among the tensors to load"
            ))
        })?;
        let blame = |failure| Failure::at(regions.py(), &format!("{name:?}"), failure);
        let part = Part::all(array).index(&subscript).map_err(blame)?;
        Ok((name, part))
    };
    regions.items()?.iter().map(|item| part(item.extract()?)).collect()
}

#[pyfunction]
#[pyo3(signature = (tree, path, *, metadata = None, shard_bytes = None))]
pub fn save(
    tree: &Bound<'_, PyAny>,
    path: PathBuf,
    metadata: Option<&Bound<'_, PyMapping>>,
    shard_bytes: Option<u64>,
) -> Result<()> {
    let (py, tree) = (tree.py(), Tree::new(tree)?);
    if tree.is_leaf() {
        return Err(PyTypeError::new_err("a checkpoint's arrays have names; pass a dict").into());
    }
    let (host, mut borrowed) = (Shared::Host.get(py)?, Vec::new());
    let arrays = tree.try_map(|leaf| match Input::of(leaf, &host)? {
        Input::Host(array) => share(&host, array, &mut borrowed),
        Input::Array(array) => copy::squeezed(py, &array),
    })?;
    let names = names(&tree)?;
    let metadata: Option<Vec<(String, String)>> =
        metadata.map(|it| it.items()?.extract()).transpose()?;

    let transfers = &host.get().0;
    let saving = py.detach(|| {
        let locked = Locked::new(arrays.iter().map(|array| &*array.leaf))?;
        // A save runs on its first manager's threads, so even an empty one needs an entry.
        let nothing = ShapedBuffer::tuple(transfers.device(), [])?;
        let mut save = match shard_bytes {
            Some(bytes) => Save::shards(path, bytes),
            None => Save::safetensors(path),
        };
        if arrays.is_empty() {
            save.add(transfers, &nothing, [""; 0])?;
        }
        for (array, name) in arrays.iter().zip(names) {
            save.add(array.transfers(), array.to_read(locked.buffer(&array.leaf))?, [name])?;
        }
        metadata.into_iter().flatten().for_each(|(key, value)| _ = save.metadata(key, value));
        Ok::<_, Failure>(save.start()?)
    })?;
    wait::finish(py, &saving.durable)?;
    drop(arrays);
    // SAFETY: the save has read them all, and nothing else had those buffers.
    borrowed.into_iter().for_each(|kept| unsafe { kept.end(py) });
    Ok(())
}

/// Each leaf's path, joined by dots as in a `state_dict`.
fn names(tree: &Tree<'_>) -> Result<Vec<String>> {
    let part = |key: &Key<'_, '_>| match key {
        Key::Position(position) => Ok(position.to_string()),
        Key::Name(name) => name.str()?.extract(),
    };
    let mut names = Vec::new();
    tree.for_each_path(|path| names.push(path.iter().map(part).collect::<PyResult<Vec<_>>>()));
    Ok(names.into_iter().map(|parts| Ok(parts?.join("."))).collect::<PyResult<_>>()?)
}

/// A host array as a read-only one of ours. Only one that has gaps, or another order, is copied.
fn share(host: &Bound<'_, Manager>, array: HostArray, borrowed: &mut Vec<Kept>) -> Result<Array> {
    let (py, transfers, shape) = (host.py(), &host.get().0, array.array());
    // An upload also checks that sub-byte elements are in range.
    let start = array
        .dense_start()
        .filter(|_| shape.element_count() > 0 && shape.element_type().bit_width() >= 8);
    let value = HostValue::array(array);
    let Some(start) = start else {
        return Ok(Array::new(host, upload::upload_new(py, transfers, &value, Cast::default())?));
    };
    let kept = value.keep(py);
    borrowed.push(kept.clone());
    // SAFETY: `kept` holds the memory, and the buffer is frozen before anything sees it.
    let block = unsafe {
        transfers.device().import_memory(MemoryKind::Device, start, value.bytes(), move |outcome| {
            kept.release(&outcome)
        })
    }?;
    let mut buffer = transfers.import(&value.shape, [block], None)?;
    buffer.freeze();
    Ok(Array::new(host, buffer))
}
