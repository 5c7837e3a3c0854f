//! The addresses that a kernel is given.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bufferry_backend::Address;
use bufferry_shape::{Shape, ShapeIndex};

use crate::buffer::{BufferView, LeafRegion, OperandTable, Runs};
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
    /// A region with gaps, and the address of its first byte.
    Scattered(Arc<LeafRegion>, Address),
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
            let address = view.addresses().next().unwrap_or_default();
            match view.leaf_region().filter(|region| region.runs().is_some()) {
                Some(region) => Place::Scattered(Arc::clone(region), address),
                None => Place::Leaf(address),
            }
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
            Place::Leaf(address) | Place::Scattered(_, address) => std::slice::from_ref(address),
            Place::Tuple(tuple) => &tuple.table.leaves[tuple.leaves.clone()],
        }
    }

    /// Where an array starts, or a tuple's first leaf. For a tuple's index table, see
    /// [`Launch::root_address`](crate::Launch::root_address).
    pub fn address(&self) -> Address {
        self.addresses().first().copied().unwrap_or_default()
    }

    /// Whether each leaf's bytes lie together, in its shape's layout. A region's may not, and then a kernel needs its
    /// [`byte_strides`](Self::byte_strides) or its [`runs`](Self::runs).
    pub fn is_contiguous(&self) -> bool {
        !matches!(self.place, Place::Scattered(..))
    }

    /// For an array, the distance in bytes between neighbours on each axis, from its [`address`](Self::address).
    /// `None` where there is no such distance, as for tiles, packed elements and most lists of indices.
    pub fn byte_strides(&self) -> Option<Vec<isize>> {
        let array = self.shape.as_array()?;
        if array.element_count() == 0 {
            return Some(vec![0; array.rank()]);
        }
        let region =
            if let Place::Scattered(region, _) = &self.place { Some(&**region) } else { None };
        LeafRegion::elements(region, array)?.axes.iter().map(|axis| axis.even_stride()).collect()
    }

    /// The start and the length of each run of an array's bytes. One after another, they are an array of its shape.
    /// A tuple has none.
    pub fn runs(&self) -> impl Iterator<Item = (Address, usize)> {
        self.runs_from(self.address())
    }

    /// [`runs`](Self::runs), for a view of the memory that has its first byte at `first`.
    pub(super) fn runs_from(&self, first: Address) -> Runs<'_> {
        let len = self.shape.as_array().map_or(0, |array| array.device_byte_size());
        match &self.place {
            Place::Scattered(region, _) => region.runs_from(first),
            _ => Runs::one(first, len),
        }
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
