//! What can be wrong with a checkpoint's files.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use crate::{SafetensorsError, StoredLiteralError};

/// Why a checkpoint cannot be read or written. Its message names the file, and the tensor if it is about one.
#[derive(Clone, Debug)]
pub struct CheckpointError {
    path: Arc<Path>,
    tensor: Option<Arc<str>>,
    problem: Arc<CheckpointProblem>,
}

/// What a [`CheckpointError`] says of its file.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CheckpointProblem {
    /// Opening, reading, writing or syncing failed, as on a full disk.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The header of a safetensors file is wrong, or does not fit the file's size.
    #[error(transparent)]
    Safetensors(#[from] SafetensorsError),
    /// The same, for a stored literal.
    #[error(transparent)]
    StoredLiteral(#[from] StoredLiteralError),
    /// A pipe or the like, which cannot be read or written at any offset.
    #[error("it is not a regular file")]
    NotAFile,
    /// A folder has no checkpoint, or several and none of the usual name.
    #[error("{0}")]
    Folder(String),
    /// An index is too long, is not JSON of the right form, or repeats a name.
    #[error("the index is not valid: {0}")]
    Index(String),
    /// An index has an absolute path, or one with `..`.
    #[error("the index puts it in {0:?}, which is not a file within the index's folder")]
    OutsideFolder(PathBuf),
    /// A shard lacks a tensor that the index gives it.
    #[error("the index puts it in this shard, which does not have it")]
    NotInShard,
    /// A shard has a tensor that the index does not give it.
    #[error("this shard has it, but the index does not put it here")]
    NotInIndex,
    /// A name was asked for that the checkpoint does not have.
    #[error("the checkpoint has no such tensor")]
    NoSuchTensor,
    /// The file ends before the tensor does, or has shrunk since it was opened.
    #[error("the file is cut off: it has {size} bytes, but needs {needed}")]
    CutOff {
        /// The file's size now.
        size: u64,
        /// The size that its header describes.
        needed: u64,
    },
    /// Something has written to the file since it was opened.
    #[error("the file has changed since it was opened; open it again")]
    Changed,
    /// A stored literal's leaf does not match its checksum.
    #[error("the file is corrupt: these bytes do not match their checksum")]
    Checksum,
    /// A sub-byte element has more bits than its type.
    #[error("an element does not fit its type's bits")]
    Value,
    /// The format cannot hold a tensor's name or shape.
    #[error("it cannot be saved: {0}")]
    CannotSave(String),
}

impl CheckpointError {
    pub(super) fn new(path: &Path, problem: impl Into<CheckpointProblem>) -> Self {
        Self { path: path.into(), tensor: None, problem: Arc::new(problem.into()) }
    }

    /// For `map_err`.
    pub(super) fn at<P: Into<CheckpointProblem>>(path: &Path) -> impl FnOnce(P) -> Self {
        |problem| Self::new(path, problem)
    }

    pub(super) fn of(self, tensor: &str) -> Self {
        Self { tensor: Some(tensor.into()), ..self }
    }

    /// The file or folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The tensor's name, if it is about one.
    pub fn tensor(&self) -> Option<&str> {
        self.tensor.as_deref().or_else(|| self.tensor_in_header())
    }

    /// What is wrong.
    pub fn problem(&self) -> &CheckpointProblem {
        &self.problem
    }

    pub(super) fn tensor_in_header(&self) -> Option<&str> {
        match self.problem() {
            CheckpointProblem::Safetensors(
                SafetensorsError::CutOff { tensor, .. }
                | SafetensorsError::Offsets { tensor, .. }
                | SafetensorsError::Dtype { tensor, .. }
                | SafetensorsError::Shape { tensor, .. },
            ) => Some(tensor),
            _ => None,
        }
    }
}

impl fmt::Display for CheckpointError {
    /// Paths and names are quoted and escaped, since they may hold anything.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: ", self.path)?;
        self.tensor.iter().try_for_each(|tensor| write!(f, "tensor {tensor:?}: "))?;
        self.problem.fmt(f)
    }
}

impl std::error::Error for CheckpointError {}
