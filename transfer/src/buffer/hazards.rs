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

#[derive(Clone, Debug)]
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

    /// Makes `producer` its definition. The next write must also follow `earlier`.
    #[inline]
    pub fn redefine(&mut self, producer: &Completion, earlier: &[Completion]) {
        self.definition = Definition::By(producer.clone());
        self.reads.clear();
        earlier.iter().for_each(|earlier| self.reads.push(earlier.clone()));
    }

    /// Whether `producer` is its definition.
    #[inline]
    pub fn is_defined_by(&self, producer: &Completion) -> bool {
        matches!(&self.definition, Definition::By(ours) if ours.is(producer))
    }

    /// Forgets the readers, whom a new write follows.
    #[inline]
    pub fn forget_reads(&mut self) {
        if !self.reads.is_empty() {
            self.reads.clear();
        }
    }

    /// Drops the work that is known to have succeeded.
    #[inline]
    pub fn forget_succeeded(&mut self) {
        if matches!(&self.definition, Definition::By(producer) if producer.has_succeeded()) {
            self.definition = Definition::Complete;
        }
        self.reads.retain(|read| !read.has_succeeded());
    }

    /// Whether both leaves have the same definition and the same reads.
    #[inline]
    pub fn is(&self, other: &Self) -> bool {
        let same_definition = match (&self.definition, &other.definition) {
            (Definition::By(ours), Definition::By(theirs)) => ours.is(theirs),
            (ours, theirs) => std::mem::discriminant(ours) == std::mem::discriminant(theirs),
        };
        same_definition
            && self.reads.len() == other.reads.len()
            && self.reads.iter().zip(&other.reads).all(|(ours, theirs)| ours.is(theirs))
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
