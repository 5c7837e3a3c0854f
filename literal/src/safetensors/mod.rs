//! A safetensors file as a tuple literal.

mod error;
pub(crate) mod header;

use std::collections::HashMap;
use std::fmt;

use bufferry_shape::Shape;

pub use self::error::SafetensorsError;
use self::header::{Entry, Header};
use crate::table::Table;
use crate::{Leaf, Literal};

/// The tensors of a safetensors file: a flat tuple that borrows the file's bytes, and their names.
///
/// Leaves come in the order of their bytes in the file.
///
/// ```
/// use bufferry_literal::Safetensors;
///
/// let header = br#"{"bias": {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]}}"#;
/// let file = [&(header.len() as u64).to_le_bytes()[..], header, &[7, 8]].concat();
/// let checkpoint = Safetensors::parse(&file)?;
/// assert_eq!(checkpoint.names(), ["bias"]);
/// assert_eq!(checkpoint.literal().to_vec::<u8>(&[0])?, [7, 8]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Safetensors<'a> {
    names: Vec<String>,
    positions: HashMap<String, usize>,
    literal: Literal<'a>,
}

impl<'a> Safetensors<'a> {
    /// Reads the header of a whole file. No tensor's bytes are touched or copied.
    pub fn parse(file: &'a [u8]) -> Result<Self, SafetensorsError> {
        let header_end = header::end(file, file.len())?;
        let Header { entries, .. } = Header::parse(&file[..header_end], file.len())?;
        if let Some(packed) = entries.iter().find(|it| it.array.host_byte_size() > it.bytes.len()) {
            return Err(SafetensorsError::Dtype {
                tensor: packed.name.clone(),
                dtype: packed.dtype.to_string(),
                reason: "the file packs these elements, and a literal gives each a whole byte; \
                         open it as a Checkpoint",
            });
        }
        let shapes = entries.iter().map(|entry| entry.array.clone().into());
        let shape = Shape::tuple(shapes).map_err(header::invalid)?;
        let leaves = Table::from_exact(entries.iter().map(|it| Leaf::new(&file[it.bytes.clone()])));
        let names: Vec<_> = entries.into_iter().map(|Entry { name, .. }| name).collect();
        let positions = names.iter().cloned().zip(0..).collect();
        Ok(Self { names, positions, literal: Literal { shape, leaves } })
    }

    /// The tuple of all tensors.
    pub fn literal(&self) -> &Literal<'a> {
        &self.literal
    }

    /// The tuple of all tensors, without their names.
    pub fn into_literal(self) -> Literal<'a> {
        self.literal
    }

    /// The name of each element of the tuple.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// The tensor with this name.
    pub fn tensor(&self, name: &str) -> Option<Literal<'a>> {
        self.literal.subtree(&[*self.positions.get(name)?]).ok()
    }
}

impl fmt::Debug for Safetensors<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Safetensors").field("literal", &self.literal).finish_non_exhaustive()
    }
}
