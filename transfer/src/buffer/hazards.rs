//! What must come before the next use of one leaf.
//!
//! A read follows the definition. A write also follows every read, and replaces them all.

use smallvec::SmallVec;

use crate::order::{Completion, Dependencies, Work};

#[derive(Clone, Debug)]
pub(crate) enum Definition {
    /// Nothing has written the leaf, so it holds another buffer's bytes.
    Undefined,
    /// The leaf's memory has moved to another buffer.
    Taken,
    /// The data is there.
    Complete,
    By(Completion),
}

impl Definition {
    /// Whether both say the same of their leaves.
    pub(super) fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::By(ours), Self::By(theirs)) => ours.is(theirs),
            _ => std::mem::discriminant(self) == std::mem::discriminant(other),
        }
    }
}

#[derive(Debug)]
pub(super) struct Hazards {
    pub definition: Definition,
    pub is_frozen: bool,
    reads: SmallVec<[Completion; 1]>,
}

impl Hazards {
    #[inline]
    pub fn new(definition: Definition) -> Self {
        Self { definition, is_frozen: false, reads: SmallVec::new() }
    }

    /// A leaf whose next write must also follow `earlier`.
    pub fn after(definition: Definition, earlier: &[Completion]) -> Self {
        Self { reads: earlier.iter().cloned().collect(), ..Self::new(definition) }
    }

    #[inline]
    pub fn is_taken(&self) -> bool {
        matches!(self.definition, Definition::Taken)
    }

    pub fn is_exported(&self) -> bool {
        self.reads.iter().any(|read| read.label().work == Work::Export && read.needs_user())
    }

    /// The leaf has been written, and all earlier work on it is over.
    #[inline]
    pub fn complete(&mut self) {
        if !matches!(self.definition, Definition::Complete) || !self.reads.is_empty() {
            *self = Self::new(Definition::Complete);
        }
    }

    #[inline]
    pub fn add_write_dependencies(&self, dependencies: &mut Dependencies) {
        if let Definition::By(producer) = &self.definition {
            dependencies.after(producer);
        }
        self.reads.iter().for_each(|read| dependencies.after(read));
    }

    pub fn note_read(&mut self, read: &Completion) {
        // Pruning only when full, and leaving room behind, keeps a long queue of readers linear.
        if self.reads.len() == self.reads.capacity() {
            self.reads.retain(|read| !read.is_reached());
            self.reads.reserve(self.reads.len());
        }
        self.reads.push(read.clone());
    }
}
