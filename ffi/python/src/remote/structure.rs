//! The containers around an offer's arrays, as plain data that a ticket can carry.

use std::{slice, vec};

use bufferry::Shape;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use serde::{Deserialize, Serialize};

use super::ticket::bad_ticket;
use crate::error::{Failure, Result};
use crate::tree::{MOST_DEPTH, Node, Tree};

type Object<'py> = Bound<'py, PyAny>;

/// A tree's nodes, each before its children. The list is flat, so reading a peer's takes no recursion.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Structure(Vec<Entry>);

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Entry {
    Array,
    None,
    List(usize),
    Tuple(usize),
    Dict(Vec<Key>),
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize, FromPyObject, IntoPyObjectRef)]
#[serde(untagged)]
enum Key {
    Text(String),
    Number(i64),
}

impl Structure {
    /// A container of a special class becomes the plain one, since a receiver runs no code that a peer names.
    pub fn of_tree(tree: &Tree<'_>) -> Result<Self> {
        let mut structure = Self::default();
        structure.add_node(&tree.root)?;
        Ok(structure)
    }

    /// The shape's own tuples, which are all that a ticket of Rust or C has.
    pub fn of_shape(shape: &Shape) -> Self {
        let (mut entries, mut left) = (Vec::new(), vec![shape]);
        while let Some(shape) = left.pop() {
            let children = shape.children();
            entries.push(if shape.is_tuple() {
                Entry::Tuple(children.len())
            } else {
                Entry::Array
            });
            left.extend(children.iter().rev());
        }
        Self(entries)
    }

    fn add_node(&mut self, node: &Node<'_>) -> Result<()> {
        match node {
            Node::Leaf => self.0.push(Entry::Array),
            Node::None => self.0.push(Entry::None),
            Node::Sequence(original, children) => {
                let kind =
                    if original.is_instance_of::<PyList>() { Entry::List } else { Entry::Tuple };
                self.0.push(kind(children.len()));
                children.iter().try_for_each(|child| self.add_node(child))?;
            }
            Node::Mapping(_, entries) => {
                let keys = entries.iter().map(|(key, _)| Key::of(key));
                self.0.push(Entry::Dict(keys.collect::<Result<_>>()?));
                entries.iter().try_for_each(|(_, child)| self.add_node(child))?;
            }
        }
        Ok(())
    }

    /// The containers around these leaves. It refuses a structure that is no tree of just that many.
    pub fn around<'py>(&self, py: Python<'py>, leaves: Vec<Object<'py>>) -> Result<Object<'py>> {
        let mut builder = Builder { py, entries: self.0.iter(), leaves: leaves.into_iter() };
        let root = builder.node(0)?;
        match (builder.entries.len(), builder.leaves.len()) {
            (0, 0) => Ok(root),
            (0, _) => Err(malformed("has fewer arrays than its shape")),
            _ => Err(malformed("goes on after its end")),
        }
    }
}

impl Key {
    fn of(key: &Object<'_>) -> Result<Self> {
        let refusal = || {
            PyTypeError::new_err(format!(
                "a ticket can carry only keys that are strings or 64-bit integers, and not {key:?}"
            ))
        };
        Ok(key.extract().map_err(|_| refusal())?)
    }
}

struct Builder<'a, 'py> {
    py: Python<'py>,
    entries: slice::Iter<'a, Entry>,
    leaves: vec::IntoIter<Object<'py>>,
}

impl<'py> Builder<'_, 'py> {
    fn node(&mut self, depth: usize) -> Result<Object<'py>> {
        if depth > MOST_DEPTH {
            return Err(malformed(&format!("is more than {MOST_DEPTH} levels deep")));
        }
        Ok(match self.entries.next().ok_or_else(|| malformed("ends early"))? {
            Entry::Array => {
                self.leaves.next().ok_or_else(|| malformed("has more arrays than its shape"))?
            }
            Entry::None => self.py.None().into_bound(self.py),
            Entry::List(len) => self.children(*len, depth)?.into_any(),
            Entry::Tuple(len) => self.children(*len, depth)?.to_tuple().into_any(),
            Entry::Dict(keys) => {
                let dict = PyDict::new(self.py);
                for key in keys {
                    dict.set_item(key, self.node(depth + 1)?)?;
                }
                if dict.len() != keys.len() {
                    return Err(malformed("has a key twice"));
                }
                dict.into_bound_py_any(self.py)?
            }
        })
    }

    /// The list grows with its entries, since `len` is only a peer's word.
    fn children(&mut self, len: usize, depth: usize) -> Result<Bound<'py, PyList>> {
        let list = PyList::empty(self.py);
        for _ in 0..len {
            list.append(self.node(depth + 1)?)?;
        }
        Ok(list)
    }
}

fn malformed(problem: &str) -> Failure {
    bad_ticket(format!("has a tree that {problem}"))
}
