//! Why a text is not a shape.

use super::hint::advise;
use crate::{MAX_TEXT_BYTES, PrimitiveType, ShapeError};

/// Why a text is not a shape, and where.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}, column {column}: {kind}")]
#[non_exhaustive]
pub struct ParseError {
    /// The position in the text, in bytes from 0.
    pub offset: usize,
    /// The line, from 1.
    pub line: usize,
    /// The position in the line, in characters from 1.
    pub column: usize,
    /// What is wrong there.
    pub kind: Box<ParseErrorKind>,
}

/// What is wrong with a shape's text.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ParseErrorKind {
    /// Something else had to come here.
    #[error("expected {expected}, found {}", describe(found))]
    Expected {
        /// What could have come.
        expected: &'static str,
        /// The word or character that came, or `None` at the end of the text.
        found: Option<String>,
    },
    /// A word names no element type.
    #[error("unknown element type `{name}`; {}", advise(name))]
    UnknownType {
        /// The word.
        name: String,
        /// The type that it means, unless it is unknown or means different types in different libraries.
        suggestion: Option<PrimitiveType>,
    },
    /// A number does not fit what it stands for.
    #[error("{what} must be between 0 and {max}")]
    OutOfRange {
        /// What the number stands for.
        what: &'static str,
        /// The largest value allowed.
        max: usize,
    },
    /// A `/*` has no `*/`.
    #[error("this comment is never closed with `*/`")]
    UnclosedComment,
    /// A layout attribute is repeated or out of order.
    #[error(
        "misplaced `{attribute}`: attributes come once each, in the order D, T, L, E, S, SC, M"
    )]
    MisplacedAttribute {
        /// The attribute.
        attribute: &'static str,
    },
    /// A layout attribute describes a sparse array.
    #[error("`{attribute}` describes a sparse array, and only dense arrays are supported")]
    Sparse {
        /// The attribute.
        attribute: &'static str,
    },
    /// The text is longer than [`MAX_TEXT_BYTES`].
    #[error("the text has {bytes} bytes, and the limit is {MAX_TEXT_BYTES}")]
    TooLong {
        /// The text's length.
        bytes: usize,
    },
    /// The text is well formed, but its shape is not valid.
    #[error(transparent)]
    Invalid(#[from] ShapeError),
    /// A number other than 0 starts with a 0, as the groups after a thousands separator may.
    #[error(
        "this number has a leading zero; write numbers without those, and without thousands separators"
    )]
    LeadingZero,
}

impl ParseError {
    pub(super) fn new(text: &str, offset: usize, kind: impl Into<ParseErrorKind>) -> Self {
        let before = text[..offset].trim_start_matches('\u{feff}');
        let breaks = before.matches(['\n', '\r']).count() - before.matches("\r\n").count();
        let last_line = before.rsplit(['\n', '\r']).next().unwrap_or_default();
        let column = last_line.chars().count() + 1;
        Self { offset, line: breaks + 1, column, kind: Box::new(kind.into()) }
    }
}

fn describe(found: &Option<String>) -> String {
    match found {
        Some(found) => format!("`{}`", found.escape_debug()),
        None => "the end of the text".to_owned(),
    }
}
