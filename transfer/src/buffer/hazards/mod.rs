//! What must come before the next use of one leaf.
//!
//! A read follows the definition. A write also follows every read, and replaces them all. A leaf that is only used
//! whole has one definition and one list of reads. Once a part of it is used, it has a log of [`Parts`], until all of it
//! is written again or that log is empty.

mod index;
mod parts;
mod pending;

use smallvec::SmallVec;

use self::parts::Parts;
pub(crate) use self::pending::PendingWrite;
pub(super) use self::pending::Previous;
use super::Footprint;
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
    /// It has the reads too.
    InParts(Box<Parts>),
}

impl Definition {
    /// Whether both are known to become ready, or to fail, together.
    pub fn ends_with(&self, other: &Self) -> bool {
        let is_there = |definition: &Self| match definition {
            Self::Complete => true,
            Self::By(producer) => producer.has_succeeded(),
            _ => false,
        };
        matches!((self, other), (Self::By(ours), Self::By(theirs)) if ours.is(theirs))
            || is_there(self) && is_there(other)
    }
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
        let has_succeeded = match &mut self.definition {
            Definition::By(producer) => producer.has_succeeded(),
            Definition::InParts(parts) => parts.is_settled(),
            _ => false,
        };
        if has_succeeded {
            self.definition = Definition::Complete;
        }
        self.reads.retain(|read| !read.has_succeeded());
    }

    /// Whether both leaves, which are not in parts, have the same definition and the same reads.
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
        let is_export = |read: &Completion| read.label().work == Work::Export && read.needs_user();
        match &self.definition {
            Definition::InParts(parts) => parts.reads().any(is_export),
            _ => self.reads.iter().any(is_export),
        }
    }

    /// The leaf has been written, and all earlier work on it is over.
    #[inline]
    pub fn complete(&mut self) {
        if !self.is_idle() {
            *self = Self::new(Definition::Complete);
        }
    }

    /// Whether it holds its data, and no work on it is left.
    #[inline]
    pub fn is_idle(&self) -> bool {
        matches!(self.definition, Definition::Complete) && self.reads.is_empty()
    }

    /// What a write of `bytes`, or else of the whole leaf, must follow.
    #[inline]
    pub fn add_write_dependencies(
        &self,
        bytes: Option<&Footprint>,
        dependencies: &mut Dependencies,
    ) {
        match &self.definition {
            _ if bytes.is_some_and(|bytes| bytes.cover.is_empty()) => return,
            Definition::By(producer) => dependencies.after(producer),
            Definition::InParts(parts) => {
                parts.add_write_dependencies(bytes.unwrap_or(&parts.all()), dependencies);
            }
            _ => {}
        }
        self.add_reads(dependencies);
    }

    /// The same for the whole leaf, if that may be written and is not in parts. It says whether it is.
    #[inline(always)]
    pub fn add_plain_write_dependencies(&self, dependencies: &mut Dependencies) -> bool {
        match &self.definition {
            _ if self.is_frozen => return false,
            Definition::Taken | Definition::InParts(_) => return false,
            Definition::By(producer) => dependencies.after(producer),
            Definition::Undefined | Definition::Complete => {}
        }
        self.add_reads(dependencies);
        true
    }

    #[inline(always)]
    fn add_reads(&self, dependencies: &mut Dependencies) {
        self.reads.iter().for_each(|read| dependencies.after(read));
    }

    /// Notes a read of the whole leaf.
    pub fn note_read(&mut self, read: &Completion) {
        if let Definition::InParts(parts) = &mut self.definition {
            return parts.note_read(&parts.all(), read);
        }
        // Pruning only when full, and leaving room behind, keeps a long queue of readers linear.
        if self.reads.len() == self.reads.capacity() {
            self.reads.retain(|read| !read.is_reached());
            self.reads.reserve(self.reads.len());
        }
        self.reads.push(read.clone());
    }

    /// Its log, which a leaf of `len` bytes gets now if it has none. `None` unless it has been written.
    pub fn parts(&mut self, len: usize) -> Option<&mut Parts> {
        let producer = match &self.definition {
            Definition::Complete => Some(None),
            Definition::By(producer) => Some(Some(producer.clone())),
            _ => None,
        };
        if let Some(producer) = producer {
            let parts = Parts::new(len, producer, &std::mem::take(&mut self.reads));
            self.definition = Definition::InParts(Box::new(parts));
        }
        if let Definition::InParts(parts) = &mut self.definition { Some(parts) } else { None }
    }
}
