//! The addresses that a kernel is given.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bufferry_backend::Address;
use bufferry_shape::{Shape, ShapeIndex};

use crate::buffer::{BufferView, OperandTable};

/// Where an input or an output of a [`Launch`](crate::Launch) is. It borrows nothing and keeps nothing alive.
#[derive(Clone)]
pub struct Operand {
    table: Arc<OperandTable>,
    index: ShapeIndex,
    shape: Shape,
    leaves: Range<usize>,
    /// Its position among its launch's outputs, if it is one.
    pub(super) output: Option<usize>,
}

impl Operand {
    pub(super) fn of(view: &BufferView<'_>) -> Self {
        let (table, index, first) = view.operand_table();
        Self {
            table,
            index,
            shape: view.shape().clone(),
            leaves: first..first + view.leaves().len(),
            output: None,
        }
    }

    /// Its shape, with the layouts that the device holds it in.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// Where each leaf starts, in the order of [`Shape::leaves`]. A leaf that has no bytes is at 0.
    pub fn addresses(&self) -> &[Address] {
        &self.table.leaves[self.leaves.clone()]
    }

    /// Where an array starts, or a tuple's first leaf. For a tuple's index table, see
    /// [`Launch::root_address`](crate::Launch::root_address).
    pub fn address(&self) -> Address {
        self.addresses().first().copied().unwrap_or_default()
    }

    pub(super) fn table(&self) -> &OperandTable {
        &self.table
    }

    pub(super) fn index(&self) -> &ShapeIndex {
        &self.index
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.table, &other.table) && self.index == other.index
    }
}

impl fmt::Debug for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {:#x}", self.shape.brief(), self.address().0)
    }
}
