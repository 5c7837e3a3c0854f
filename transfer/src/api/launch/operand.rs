//! The addresses that a kernel is given.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bufferry_backend::Address;
use bufferry_shape::{Shape, ShapeIndex};

use crate::buffer::{BufferView, OperandTable};
use crate::order::Label;

/// Where an input or an output of a [`Launch`](crate::Launch) is. It borrows nothing and keeps nothing alive.
#[derive(Clone)]
pub struct Operand {
    shape: Shape,
    place: Place,
    /// Its launch and its position among that launch's outputs, if it is one.
    pub(super) output: Option<(Label, usize)>,
}

#[derive(Clone)]
enum Place {
    /// One leaf needs no table.
    Leaf(Address),
    Tuple(Arc<Tuple>),
}

struct Tuple {
    table: Arc<OperandTable>,
    index: ShapeIndex,
    leaves: Range<usize>,
}

impl Operand {
    #[inline]
    pub(super) fn of(view: &BufferView<'_>) -> Self {
        let place = if view.shape().is_tuple() {
            let (table, index, first) = view.operand_table();
            Place::Tuple(Arc::new(Tuple {
                table,
                index,
                leaves: first..first + view.leaves().len(),
            }))
        } else {
            Place::Leaf(view.addresses().next().unwrap_or_default())
        };
        Self { shape: view.shape().clone(), place, output: None }
    }

    /// Its shape, with the layouts that the device holds it in.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// Where each leaf starts, in the order of [`Shape::leaves`]. A leaf that has no bytes is at 0.
    pub fn addresses(&self) -> &[Address] {
        match &self.place {
            Place::Leaf(address) => std::slice::from_ref(address),
            Place::Tuple(tuple) => &tuple.table.leaves[tuple.leaves.clone()],
        }
    }

    /// Where an array starts, or a tuple's first leaf. For a tuple's index table, see
    /// [`Launch::root_address`](crate::Launch::root_address).
    pub fn address(&self) -> Address {
        self.addresses().first().copied().unwrap_or_default()
    }

    /// A tuple's table, and its index in that.
    pub(super) fn table(&self) -> Option<(&OperandTable, &ShapeIndex)> {
        let Place::Tuple(tuple) = &self.place else { return None };
        Some((&tuple.table, &tuple.index))
    }
}

impl fmt::Debug for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {:#x}", self.shape.brief(), self.address().0)
    }
}
