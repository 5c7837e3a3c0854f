//! A buffer's addresses as kernels want them: one for each leaf, and XLA's index table for each tuple.

use std::collections::HashMap;
use std::sync::Arc;

use bufferry_backend::Address;
use bufferry_backend::runtime::Mutex;
use bufferry_literal::Literal;
use bufferry_shape::{PrimitiveType, Shape, ShapeIndex};

use super::{BufferView, ShapedBuffer};
use crate::{Result, TransferManager};

/// Each table starts on a boundary of this many entries, 64 bytes, as an allocation of its own would.
const TABLE_ALIGNMENT: usize = 8;

#[derive(Debug)]
pub(crate) struct AddressBook {
    pub shape: Shape,
    pub leaves: Box<[Address]>,
    tables: Mutex<Option<Arc<Tables>>>,
}

/// The index tables of all of a tree's tuples, in one allocation.
#[derive(Debug)]
pub(crate) struct Tables {
    pub memory: ShapedBuffer,
    starts: HashMap<ShapeIndex, Address>,
}

impl Tables {
    /// The table of the tuple at `index`. An empty tuple has none, and is at 0.
    pub fn address(&self, index: &ShapeIndex) -> Address {
        self.starts.get(index).copied().unwrap_or_default()
    }
}

impl AddressBook {
    pub fn new(view: &BufferView<'_>) -> Self {
        Self {
            shape: view.shape().clone(),
            leaves: view.addresses().collect(),
            tables: Mutex::default(),
        }
    }

    /// The tables, which are written on the first call, and again only if that failed.
    pub fn tables(&self, manager: &TransferManager) -> Result<Arc<Tables>> {
        let mut tables = self.tables.lock();
        let is_sound = |known: &&Arc<Tables>| {
            !matches!(known.memory.definition_event().status(), Some(Err(_)))
        };
        match tables.as_ref().filter(is_sound) {
            Some(known) => Ok(Arc::clone(known)),
            None => Ok(Arc::clone(tables.insert(Arc::new(self.write_tables(manager)?)))),
        }
    }

    fn write_tables(&self, manager: &TransferManager) -> Result<Tables> {
        let tuples = self.shape.subshapes().map(|(_, shape)| shape.children().len());
        let len: usize = tuples.map(|entries| entries.next_multiple_of(TABLE_ALIGNMENT)).sum();
        let mut memory = manager.allocate(&Shape::array(PrimitiveType::U64, [len])?)?;
        let mut writer = TableWriter {
            base: memory.as_view().addresses().next().unwrap_or_default(),
            leaves: self.leaves.iter(),
            entries: Vec::with_capacity(len),
            starts: HashMap::new(),
        };
        writer.address_of(&self.shape, &mut ShapeIndex::root());
        manager.to_device_into(&Literal::array(&writer.entries, [len])?, &mut memory)?;
        Ok(Tables { memory, starts: writer.starts })
    }
}

struct TableWriter<'a> {
    base: Address,
    leaves: std::slice::Iter<'a, Address>,
    entries: Vec<u64>,
    starts: HashMap<ShapeIndex, Address>,
}

impl TableWriter<'_> {
    /// Lays out the tables at and below `index`. A shape's depth limit bounds the recursion.
    fn address_of(&mut self, shape: &Shape, index: &mut ShapeIndex) -> Address {
        if !shape.is_tuple() {
            return self.leaves.next().copied().unwrap_or_default();
        }
        if shape.children().is_empty() {
            return Address::default();
        }
        let start = self.entries.len();
        self.entries.resize(start + shape.children().len().next_multiple_of(TABLE_ALIGNMENT), 0);
        for (position, child) in shape.children().iter().enumerate() {
            index.push(position);
            self.entries[start + position] = self.address_of(child, index).0;
            index.pop();
        }
        let address = self.base.offset(start * size_of::<u64>());
        self.starts.insert(index.clone(), address);
        address
    }
}
