//! A buffer's addresses as kernels want them: one for each leaf, and XLA's index table for each tuple.

use std::collections::HashMap;
use std::sync::Arc;

use bufferry_backend::Address;
use bufferry_backend::runtime::Mutex;
use bufferry_shape::{Shape, ShapeIndex};

use super::{BufferView, ShapedBuffer};
use crate::Result;

/// Each table starts on a boundary of this many entries, 64 bytes, as an allocation of its own would.
const TABLE_ALIGNMENT: usize = 8;

#[derive(Debug)]
pub(crate) struct OperandTable {
    pub shape: Shape,
    pub leaves: Box<[Address]>,
    tables: Mutex<Option<Arc<IndexTables>>>,
}

/// The index tables of all of a tree's tuples, in one allocation.
#[derive(Debug)]
pub(crate) struct IndexTables {
    pub memory: ShapedBuffer,
    starts: HashMap<ShapeIndex, Address>,
}

impl IndexTables {
    /// The table of the tuple at `index`. An empty tuple has none, and is at 0.
    pub fn address(&self, index: &ShapeIndex) -> Address {
        self.starts.get(index).copied().unwrap_or_default()
    }
}

impl BufferView<'_> {
    /// A table that has the view's addresses, the view's index in it, and its first leaf there.
    ///
    /// Views share their buffer's table for as long as their own leaves have not moved, so that naming each of a
    /// tree's leaves in turn does not cost a whole table each time.
    pub(crate) fn operand_table(&self) -> (Arc<OperandTable>, ShapeIndex, usize) {
        if self.leaf_region().is_none() {
            let (buffer, leaves) = (self.buffer(), self.leaves());
            let whole = || OperandTable::new(&buffer.as_view());
            let mut shared = buffer.table.lock();
            let table = shared.get_or_insert_with(whole);
            if self.addresses().eq(table.leaves[leaves.clone()].iter().copied()) {
                return (Arc::clone(table), self.index().clone(), leaves.start);
            }
            if self.index().is_empty() {
                let table = whole();
                // The old one may own memory, so it is dropped after the lock.
                let old = shared.replace(Arc::clone(&table));
                drop((shared, old));
                return (table, ShapeIndex::root(), 0);
            }
        }
        (OperandTable::new(self), ShapeIndex::root(), 0)
    }
}

impl OperandTable {
    fn new(view: &BufferView<'_>) -> Arc<Self> {
        let (shape, leaves) = (view.shape().clone(), view.addresses().collect());
        Arc::new(Self { shape, leaves, tables: Mutex::default() })
    }

    /// The index tables. They are written on the first call, and again only if that failed: `allocate` gives a
    /// buffer of so many `u64`s, and `upload` fills it.
    pub fn index_tables(
        &self,
        allocate: impl FnOnce(usize) -> Result<ShapedBuffer>,
        upload: impl FnOnce(&[u64], &mut ShapedBuffer) -> Result<()>,
    ) -> Result<Arc<IndexTables>> {
        let known = self.tables.lock().clone();
        if let Some(known) =
            known.filter(|known| !matches!(known.memory.definition_event().status(), Some(Err(_))))
        {
            return Ok(known);
        }
        let tuples = self.shape.subshapes().map(|(_, shape)| shape.children().len());
        let len: usize = tuples.map(|entries| entries.next_multiple_of(TABLE_ALIGNMENT)).sum();
        let mut memory = allocate(len)?;
        let mut writer = TableWriter {
            base: memory.as_view().addresses().next().unwrap_or_default(),
            leaves: self.leaves.iter(),
            entries: Vec::with_capacity(len),
            starts: HashMap::new(),
        };
        writer.address_of(&self.shape, &mut ShapeIndex::root());
        upload(&writer.entries, &mut memory)?;
        // Two threads may get here at once. Either's tables are right, and each launch holds those that it used.
        let tables = Arc::new(IndexTables { memory, starts: writer.starts });
        let _replaced = self.tables.lock().replace(Arc::clone(&tables));
        Ok(tables)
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
