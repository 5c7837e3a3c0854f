//! Nested dicts, lists and tuples, taken apart and put together again.

use std::vec;

use numpy::PyUntypedArray;
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyMapping, PyTuple};

use crate::array::Array;
use crate::error::{Failure, Result};

/// It bounds the recursion, and so stops a container that holds itself.
pub const MOST_DEPTH: usize = 128;

type Object<'py> = Bound<'py, PyAny>;

/// A tree's leaves in order, and how they were arranged. `None` is no leaf, and stays as it is.
pub struct Tree<'py> {
    pub root: Node<'py>,
    pub leaves: Vec<Object<'py>>,
}

pub enum Node<'py> {
    Leaf,
    None,
    Sequence(Object<'py>, Vec<Node<'py>>),
    Mapping(Object<'py>, Vec<(Object<'py>, Node<'py>)>),
}

/// One step from a container to its child.
pub enum Key<'a, 'py> {
    Position(usize),
    Name(&'a Object<'py>),
}

/// What `out` has in some place, or else the end of a sentence that says why it has nothing.
type Found<'py> = std::result::Result<Object<'py>, &'static str>;

impl<'py> Key<'_, 'py> {
    /// Only a container of the key's own kind counts, since an array or a list takes other subscripts too.
    fn child_of(&self, parent: &Object<'py>) -> PyResult<Found<'py>> {
        Ok(match self {
            Self::Position(_) if !is_sequence(parent) => {
                Err(": a position needs a list or a tuple")
            }
            Self::Position(position) if *position < parent.len()? => Ok(parent.get_item(position)?),
            Self::Name(_) if parent.cast::<PyMapping>().is_err() => Err(": a key needs a mapping"),
            // A `defaultdict` would make up what it lacks.
            Self::Name(name) if parent.contains(name)? => Ok(parent.get_item(name)?),
            _ => Err(""),
        })
    }
}

impl<'py> Tree<'py> {
    pub fn new(tree: &Object<'py>) -> Result<Self> {
        let mut leaves = Vec::new();
        Ok(Self { root: Node::new(tree.clone(), &mut leaves, 0)?, leaves })
    }

    pub fn is_leaf(&self) -> bool {
        matches!(self.root, Node::Leaf)
    }

    /// Converts each leaf. A failure says where the leaf is.
    pub fn try_map<T>(&self, mut convert: impl FnMut(&Object<'py>) -> Result<T>) -> Result<Vec<T>> {
        let mut converted = Vec::with_capacity(self.leaves.len());
        for (position, leaf) in self.leaves.iter().enumerate() {
            converted.push(convert(leaf).map_err(|failure| self.blame(position, failure))?);
        }
        Ok(converted)
    }

    /// Puts the place of a leaf before the message of its failure.
    #[cold]
    pub fn blame(&self, leaf: usize, failure: Failure) -> Failure {
        if self.is_leaf() {
            return failure;
        }
        let (mut place, mut position) = (String::new(), 0);
        self.for_each_path(|path| {
            if position == leaf {
                place = subscripts(path);
            }
            position += 1;
        });
        Failure::at(self.leaves[leaf].py(), &place, failure)
    }

    /// Shows the path of each leaf, in order.
    pub fn for_each_path<'a>(&'a self, mut visit: impl FnMut(&[Key<'a, 'py>])) {
        self.root.walk(&mut Vec::new(), &mut visit);
    }

    /// The leaves of `other`, which must be arranged as ours are. Keys may come in another order.
    pub fn leaves_of(&self, other: &Object<'py>) -> Result<Vec<Object<'py>>> {
        let (count, wanted) = (Self::new(other)?.leaves.len(), self.leaves.len());
        if count != wanted {
            return Err(Failure::invalid(format!(
                "out has {count} arrays, but the tree has {wanted}"
            )));
        }
        let mut found = Vec::with_capacity(count);
        self.root.find(Ok(other.clone()), &mut Vec::new(), &mut found)?;
        Ok(found)
    }

    /// The same containers around other leaves, of which there are as many.
    pub fn rebuild(&self, py: Python<'py>, leaves: Vec<Object<'py>>) -> Result<Object<'py>> {
        Ok(self.root.rebuild(py, &mut leaves.into_iter())?)
    }
}

/// A path as Python writes it, such as `['inputs'][0]`.
pub fn subscripts(path: &[Key<'_, '_>]) -> String {
    let subscript = |key: &Key<'_, '_>| match key {
        Key::Position(position) => format!("[{position}]"),
        Key::Name(name) => format!("[{name:?}]"),
    };
    path.iter().map(subscript).collect()
}

fn is_array(object: &Object<'_>) -> bool {
    object.is_instance_of::<PyUntypedArray>() || object.is_exact_instance_of::<Array>()
}

fn is_sequence(object: &Object<'_>) -> bool {
    object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>()
}

impl<'py> Node<'py> {
    fn new(object: Object<'py>, leaves: &mut Vec<Object<'py>>, depth: usize) -> Result<Self> {
        if depth > MOST_DEPTH {
            return Err(Failure::invalid(format!(
                "the tree is more than {MOST_DEPTH} levels deep, or contains itself"
            )));
        }
        let mut child = |child| Self::new(child, leaves, depth + 1);
        if is_array(&object) {
            // The common leaf is spared the slow question whether it is a mapping.
        } else if object.is_none() {
            return Ok(Self::None);
        } else if is_sequence(&object) {
            let children = object.try_iter()?.map(|item| child(item?)).collect::<Result<_>>()?;
            return Ok(Self::Sequence(object, children));
        } else if let Ok(mapping) = object.cast::<PyMapping>() {
            let entries = mapping.keys()?.into_iter().zip(mapping.values()?);
            let entries =
                entries.map(|(key, value)| Ok((key, child(value)?))).collect::<Result<_>>()?;
            return Ok(Self::Mapping(object, entries));
        }
        leaves.push(object);
        Ok(Self::Leaf)
    }

    fn children<'a>(&'a self) -> Vec<(Key<'a, 'py>, &'a Self)> {
        match self {
            Self::Leaf | Self::None => Vec::new(),
            Self::Sequence(_, children) => (0..).map(Key::Position).zip(children).collect(),
            Self::Mapping(_, entries) => {
                entries.iter().map(|(key, child)| (Key::Name(key), child)).collect()
            }
        }
    }

    fn walk<'a>(&'a self, path: &mut Vec<Key<'a, 'py>>, visit: &mut dyn FnMut(&[Key<'a, 'py>])) {
        if let Self::Leaf = self {
            return visit(path);
        }
        for (key, child) in self.children() {
            path.push(key);
            child.walk(path, visit);
            path.pop();
        }
    }

    /// Adds what `other` has in place of each leaf, and stops at the first that it lacks. It may lack a branch with none.
    fn find<'a>(
        &'a self,
        other: Found<'py>,
        path: &mut Vec<Key<'a, 'py>>,
        found: &mut Vec<Object<'py>>,
    ) -> Result<()> {
        if let Self::Leaf = self {
            let missing = |why| format!("out has nothing at {}{why}", subscripts(path));
            found.push(other.map_err(|why| Failure::invalid(missing(why)))?);
            return Ok(());
        }
        for (key, child) in self.children() {
            let theirs = match &other {
                Ok(parent) => key.child_of(parent)?,
                Err(why) => Err(*why),
            };
            path.push(key);
            child.find(theirs, path, found)?;
            path.pop();
        }
        Ok(())
    }

    fn rebuild(
        &self,
        py: Python<'py>,
        leaves: &mut vec::IntoIter<Object<'py>>,
    ) -> PyResult<Object<'py>> {
        match self {
            Self::Leaf => Ok(leaves.next().expect("there is one for each leaf")),
            Self::None => Ok(py.None().into_bound(py)),
            Self::Sequence(original, children) => {
                let children = children.iter().map(|child| child.rebuild(py, leaves));
                let children = PyList::new(py, children.collect::<PyResult<Vec<_>>>()?)?;
                if original.is_exact_instance_of::<PyList>() {
                    return Ok(children.into_any());
                }
                if original.is_exact_instance_of::<PyTuple>() {
                    return Ok(children.to_tuple().into_any());
                }
                // A named tuple's constructor wants its fields one by one.
                let class = original.get_type();
                let make = class.getattr_opt(intern!(py, "_make"))?.unwrap_or(class.into_any());
                made_or_plain(&make, children.to_tuple().into_any())
            }
            Self::Mapping(original, entries) => {
                let is_plain = original.is_exact_instance_of::<PyDict>();
                let is_copied = !is_plain && can_be_copied(original)?;
                let rebuilt = match is_copied {
                    true => py
                        .import(intern!(py, "copy"))?
                        .call_method1(intern!(py, "copy"), (original,))?,
                    false => PyDict::new(py).into_any(),
                };
                for (key, child) in entries {
                    rebuilt.set_item(key, child.rebuild(py, leaves)?)?;
                }
                if is_plain || is_copied {
                    Ok(rebuilt)
                } else {
                    made_or_plain(&original.get_type(), rebuilt)
                }
            }
        }
    }
}

/// Whether `copy.copy` gives a mapping with entries of its own. That keeps other state, such as a `defaultdict`'s factory.
fn can_be_copied(mapping: &Object<'_>) -> PyResult<bool> {
    let py = mapping.py();
    if mapping.is_instance_of::<PyDict>() {
        // Some dicts are their own attributes, which a copy would leave behind.
        return Ok(!mapping
            .getattr_opt(intern!(py, "__dict__"))?
            .is_some_and(|attributes| attributes.is(mapping)));
    }
    Ok(mapping.get_type().hasattr(intern!(py, "__copy__"))?
        && mapping.hasattr(intern!(py, "__setitem__"))?)
}

/// A container of a special class, or the plain one if that class does not take it, as `torch.Size` takes no arrays.
fn made_or_plain<'py>(make: &Object<'py>, plain: Object<'py>) -> PyResult<Object<'py>> {
    match make.call1((&plain,)) {
        Err(error) if error.is_instance_of::<PyTypeError>(make.py()) => Ok(plain),
        made => made,
    }
}
