//! Checkpoints on disk: which tensors they hold, and where.
//!
//! This module reads and writes headers, indexes and ranges of bytes. The `bufferry` crate moves the tensors.

mod error;
mod file;
mod index;
mod open;
mod reader;
mod shards;
mod tensor;
mod turn;
mod writer;

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use bufferry_shape::Shape;

pub use self::error::{CheckpointError, CheckpointProblem};
#[doc(hidden)]
pub use self::index::Index;
pub use self::reader::ReadMode;
#[doc(hidden)]
pub use self::reader::Reader;
#[doc(hidden)]
pub use self::tensor::Checksum;
pub use self::tensor::StoredTensor;
#[doc(hidden)]
pub use self::writer::{Summary, Writer};

type Result<T, E = CheckpointError> = std::result::Result<T, E>;

/// The names, shapes and metadata of a checkpoint, whose files it keeps open. Clones share it.
///
/// A later save to the same path does not change what it reads.
///
/// ```
/// use bufferry_literal::checkpoint::Checkpoint;
///
/// # let folder = tempfile::tempdir()?;
/// let header = br#"{"bias": {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]}}"#;
/// let file = [&(header.len() as u64).to_le_bytes()[..], header, &[7, 8]].concat();
/// std::fs::write(folder.path().join("model.safetensors"), file)?;
///
/// let checkpoint = Checkpoint::open(folder.path())?;
/// assert_eq!(checkpoint.tensor("bias")?.shape().to_string(), "u8[2]{0}");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Checkpoint(Arc<Contents>);

struct Contents {
    path: Arc<Path>,
    shape: Shape,
    tensors: Vec<StoredTensor>,
    positions: HashMap<Arc<str>, usize>,
    metadata: BTreeMap<String, String>,
}

impl Checkpoint {
    /// Opens a safetensors file, an index of shards (`*.json`), a folder that holds either, or a stored literal.
    /// It reads and checks every header, and no tensor.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        open::open(path.as_ref()).map(|contents| Self(Arc::new(contents)))
    }

    /// The file or the index that was opened.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// All of it, as a host shape: a flat tuple, or a stored literal's own tree.
    pub fn shape(&self) -> &Shape {
        &self.0.shape
    }

    /// One for each leaf of the [shape](Self::shape): shard by shard, in the order of their bytes.
    pub fn tensors(&self) -> &[StoredTensor] {
        &self.0.tensors
    }

    /// The position among the [tensors](Self::tensors) of the one with this name, found in constant time.
    pub fn position(&self, name: &str) -> Option<usize> {
        self.0.positions.get(name).copied()
    }

    /// The tensor with this name.
    pub fn tensor(&self, name: &str) -> Result<&StoredTensor> {
        let missing =
            || CheckpointError::new(self.path(), CheckpointProblem::NoSuchTensor).of(name);
        self.position(name).map(|position| &self.0.tensors[position]).ok_or_else(missing)
    }

    /// The `__metadata__` of its files. Where two shards have the same key, the first one's value counts.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.0.metadata
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (path, tensors) = (self.path(), self.tensors().len());
        f.debug_struct("Checkpoint").field("path", &path).field("tensors", &tensors).finish()
    }
}
