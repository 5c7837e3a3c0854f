//! The stored-literal file. `docs/stored-literals.md` specifies it.

mod error;
pub(crate) mod format;
pub(crate) mod read;
pub(crate) mod replace;
mod write;

use std::fmt;

use bufferry_shape::Shape;

use crate::table::Table;
use crate::{Literal, dense};
pub use error::StoredLiteralError;
use format::{Contents, PREAMBLE_BYTES, Preamble};

/// A stored-literal file whose elements are borrowed from the file's bytes.
///
/// [`Literal::save`] writes such a file, and [`OwnedLiteral::load`](crate::OwnedLiteral::load)
/// reads one into memory of its own.
///
/// ```
/// # use bufferry_literal::{Literal, StoredLiteral};
/// let literal = Literal::tuple([Literal::array(&[1.0f32, 2.0], [2])?, Literal::scalar(&7u32)])?;
/// let mut file = Vec::new();
/// literal.write_to(&mut file)?;
/// assert_eq!(StoredLiteral::parse(&file)?.literal(), literal);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct StoredLiteral<'a> {
    contents: Contents,
    payloads: Vec<&'a [u8]>,
}

impl<'a> StoredLiteral<'a> {
    /// Checks a whole file, every checksum included. No element is copied.
    ///
    /// `file` may have any alignment. Each leaf lies a multiple of 64 bytes from its start.
    pub fn parse(file: &'a [u8]) -> Result<Self, StoredLiteralError> {
        let preamble = Preamble::decode(file)?;
        let (header, mut rest) = file.split_at(preamble.header_end().min(file.len()));
        let contents = Contents::decode(&preamble, &header[PREAMBLE_BYTES..])?;
        contents.check_file_size(file.len() as u64)?;
        let mut payloads = Vec::with_capacity(contents.shape.leaf_count());
        for (position, shape) in contents.shape.leaves().iter().enumerate() {
            let length = format::payload_length(shape);
            let (padded, after) = rest.split_at(format::padded(length));
            contents.check_leaf(position, crc32fast::hash(padded))?;
            payloads.push(&padded[..length]);
            rest = after;
        }
        let stored = Self { contents, payloads };
        stored.literal().check_values().map_err(StoredLiteralError::corrupt)?;
        Ok(stored)
    }

    /// The host shape.
    pub fn shape(&self) -> &Shape {
        &self.contents.shape
    }

    /// The value.
    pub fn literal(&self) -> Literal<'_> {
        let leaves = self.payloads.iter().zip(self.contents.sizes_by_leaf());
        let leaves = Table::from_exact(leaves.map(|(bytes, sizes)| dense::leaf(bytes, sizes)));
        Literal { shape: self.shape().clone(), leaves }
    }
}

impl fmt::Debug for StoredLiteral<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StoredLiteral").field(&self.literal()).finish()
    }
}
