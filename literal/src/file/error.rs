//! Why a stored literal cannot be read or written.

use std::io;
use std::path::{Path, PathBuf};

use bufferry_shape::{Shape, ShapeIndex};

use super::format::VERSION;
use crate::LiteralError;

/// Why a stored literal cannot be read or written. A message starts with the file's path, if it has one.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StoredLiteralError {
    /// The bytes are some other kind of file.
    #[error(
        "{}not a stored literal: the file does not start with the format's signature",
        named(path)
    )]
    NotStoredLiteral {
        /// The file, if it was named by a path.
        path: Option<PathBuf>,
    },
    /// The file is of a format version that came after this library.
    #[error(
        "{}the file has the newer format version {version}; this library reads up to {VERSION}",
        named(path)
    )]
    Newer {
        /// The file, if it was named by a path.
        path: Option<PathBuf>,
        /// The file's version.
        version: u32,
    },
    /// The file ends early.
    #[error("{}the file is cut off: it has {size} bytes, but needs at least {needed}", named(path))]
    CutOff {
        /// The file, if it was named by a path.
        path: Option<PathBuf>,
        /// The file's size.
        size: u64,
        /// The size that the part before the cut describes.
        needed: u64,
    },
    /// The file is damaged outside its leaves, or holds what no literal does.
    #[error("{}the file is corrupt: {reason}", named(path))]
    Corrupt {
        /// The file, if it was named by a path.
        path: Option<PathBuf>,
        /// What is wrong.
        reason: String,
    },
    /// The bytes of a leaf are not those that were saved.
    #[error("{}the file is corrupt: {shape} at {index} does not match its checksum", named(path))]
    CorruptLeaf {
        /// The file, if it was named by a path.
        path: Option<PathBuf>,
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
    /// The literal's dynamic sizes or sub-byte elements are impossible, or there is no memory for its elements.
    #[error(transparent)]
    Literal(#[from] LiteralError),
    /// Reading or writing failed.
    #[error("{}{cause}", named(path))]
    Io {
        /// The file, if it was named by a path.
        path: Option<PathBuf>,
        /// The reader's or the writer's error.
        cause: io::Error,
    },
}

impl StoredLiteralError {
    pub(super) fn corrupt(reason: impl ToString) -> Self {
        Self::Corrupt { path: None, reason: reason.to_string() }
    }

    pub(super) fn cut_off(size: u64, needed: u64) -> Self {
        Self::CutOff { path: None, size, needed }
    }

    pub(super) fn at_path(mut self, file: &Path) -> Self {
        match &mut self {
            Self::NotStoredLiteral { path }
            | Self::Newer { path, .. }
            | Self::CutOff { path, .. }
            | Self::Corrupt { path, .. }
            | Self::CorruptLeaf { path, .. }
            | Self::Io { path, .. } => *path = Some(file.to_owned()),
            // These are about the value.
            Self::HeaderTooLarge { .. } | Self::Literal(_) => {}
        }
        self
    }
}

/// Quoted and escaped, since a path may hold anything.
fn named(path: &Option<PathBuf>) -> String {
    path.as_ref().map(|path| format!("{path:?}: ")).unwrap_or_default()
}

impl From<io::Error> for StoredLiteralError {
    fn from(cause: io::Error) -> Self {
        Self::Io { path: None, cause }
    }
}
