//! Why a stored literal cannot be read or written.

use std::io;
use std::path::{Path, PathBuf};

use bufferry_shape::{Shape, ShapeIndex};

use super::format::VERSION;
use crate::LiteralError;

/// Why a stored literal cannot be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StoredLiteralError {
    /// The bytes are some other kind of file.
    #[error("not a stored literal: the file does not start with the format's signature")]
    NotStoredLiteral,
    /// The file is of a format version that came after this library.
    #[error("the file has the newer format version {version}; this library reads up to {VERSION}")]
    Newer {
        /// The file's version.
        version: u32,
    },
    /// The file ends early.
    #[error("the file is cut off: it has {size} bytes, but needs at least {needed}")]
    CutOff {
        /// The file's size.
        size: u64,
        /// The size that the part before the cut describes.
        needed: u64,
    },
    /// The file is damaged outside its leaves.
    #[error("the file is corrupt: {reason}")]
    Corrupt {
        /// What is wrong.
        reason: String,
    },
    /// The bytes of a leaf are not those that were saved.
    #[error("the file is corrupt: {shape} at {index} does not match its checksum")]
    CorruptLeaf {
        /// Where the first such leaf is.
        index: ShapeIndex,
        /// The leaf's shape.
        shape: Shape,
    },
    /// The shape is too long to describe in a header.
    #[error("the description of {} is too long for a file's header", shape.brief())]
    HeaderTooLarge {
        /// The literal's shape.
        shape: Shape,
    },
    /// The literal's dynamic sizes are impossible, or there is no memory for its elements.
    #[error(transparent)]
    Literal(#[from] LiteralError),
    /// Reading or writing failed.
    #[error("{}{cause}", path.as_ref().map(|p| format!("{}: ", p.display())).unwrap_or_default())]
    Io {
        /// The file, if it was named by a path.
        path: Option<PathBuf>,
        /// The reader's or the writer's error.
        cause: io::Error,
    },
}

impl StoredLiteralError {
    pub(super) fn corrupt(reason: impl ToString) -> Self {
        Self::Corrupt { reason: reason.to_string() }
    }

    pub(super) fn at_path(self, path: &Path) -> Self {
        match self {
            Self::Io { cause, .. } => Self::Io { path: Some(path.to_owned()), cause },
            other => other,
        }
    }
}

impl From<io::Error> for StoredLiteralError {
    fn from(cause: io::Error) -> Self {
        Self::Io { path: None, cause }
    }
}
