//! Why some bytes are not a safetensors file.

use bufferry_shape::{Shape, ShapeError};

/// Why some bytes cannot be read as a safetensors file.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SafetensorsError {
    /// There are no bytes.
    #[error("the file is empty")]
    Empty,
    /// The bytes do not start as a safetensors file does.
    #[error("not a safetensors file: {diagnosis}")]
    NotSafetensors {
        /// What the file seems to be instead.
        diagnosis: &'static str,
    },
    /// The file ends inside its header.
    #[error("the file is cut off: it has {size} bytes, but its header alone needs {needed}")]
    HeaderCutOff {
        /// The file's size.
        size: usize,
        /// Where the header ends.
        needed: usize,
    },
    /// The file ends before its last tensor does.
    #[error("the file is cut off in tensor {tensor:?}: it has {size} bytes, but needs {needed}")]
    CutOff {
        /// The first tensor that is not all there.
        tensor: String,
        /// The file's size.
        size: usize,
        /// The size that the header describes.
        needed: u128,
    },
    /// The file goes on after its last tensor.
    #[error("the file has {size} bytes, but its header describes only {described}")]
    TrailingBytes {
        /// The file's size.
        size: usize,
        /// The size that the header describes.
        described: usize,
    },
    /// The header is too long, is not JSON of the right form, or repeats a name.
    #[error("the safetensors header is not valid: {reason}")]
    Header {
        /// What is wrong with it.
        reason: String,
    },
    /// A tensor's bytes are not as many as its shape takes, or do not follow the previous tensor's.
    #[error("tensor {tensor:?} is {shape} and must lie at {expected:?}, but has offsets {given:?}")]
    Offsets {
        /// The tensor's name.
        tensor: String,
        /// Its shape.
        shape: Shape,
        /// Where it must start and end, counted from the end of the header.
        expected: (usize, usize),
        /// What the header says.
        given: (usize, usize),
    },
    /// A tensor's dtype is unknown, does not fill whole bytes, or cannot be borrowed: files pack `F4` and `F6`, and
    /// literals do not.
    #[error("tensor {tensor:?} has dtype {dtype}, which cannot be read: {reason}")]
    Dtype {
        /// The tensor's name.
        tensor: String,
        /// Its dtype, as the file spells it.
        dtype: String,
        /// Why not.
        reason: &'static str,
    },
    /// A tensor's shape is past a limit.
    #[error("tensor {tensor:?}: {cause}")]
    Shape {
        /// The tensor's name.
        tensor: String,
        /// The limit.
        cause: ShapeError,
    },
}
