//! A safetensors file as a tuple literal.
//!
//! A file is a 64-bit little-endian length, a JSON header of that length, and the tensors' bytes
//! without gaps. The `safetensors` crate supplies the header's schema. The checks are made here,
//! so that each error can name its tensor.

use std::collections::HashSet;
use std::fmt;

use ::safetensors::tensor::{Dtype, TensorInfo};
use bufferry_shape::{ArrayShape, PrimitiveType, Shape, ShapeError};
use serde::de::{self, Deserialize, Deserializer, IgnoredAny, MapAccess, Visitor};

use crate::table::Table;
use crate::{Leaf, Literal};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const LENGTH_BYTES: usize = size_of::<u64>();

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
    literal: Literal<'a>,
}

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
    /// A tensor's elements cannot be borrowed. Files pack `F4` and `F6`, and literals do not.
    #[error("tensor {tensor:?} has dtype {dtype}, which a literal cannot borrow: {reason}")]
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

impl<'a> Safetensors<'a> {
    /// Reads the header of a whole file. No tensor's bytes are touched or copied.
    pub fn parse(file: &'a [u8]) -> Result<Self, SafetensorsError> {
        let (header, data) = split_header(file)?;
        let Header(mut tensors) = serde_json::from_slice(header).map_err(invalid_header)?;
        tensors.sort_by_key(|(_, info)| info.data_offsets);

        let (mut shapes, mut end) = (Vec::with_capacity(tensors.len()), 0);
        for (name, info) in &tensors {
            shapes.push(tensor_shape(name, info, end)?);
            end = info.data_offsets.1;
        }
        let (size, data_start) = (file.len(), file.len() - data.len());
        if let Some((name, _)) = tensors.iter().find(|(_, info)| info.data_offsets.1 > data.len()) {
            let needed = data_start as u128 + end as u128;
            return Err(SafetensorsError::CutOff { tensor: name.clone(), size, needed });
        }
        if end < data.len() {
            return Err(SafetensorsError::TrailingBytes { size, described: data_start + end });
        }

        let shape = Shape::tuple(shapes).map_err(invalid_header)?;
        let offsets = tensors.iter().map(|(_, info)| info.data_offsets);
        let leaves = Table::from_exact(offsets.map(|(start, end)| Leaf::new(&data[start..end])));
        let names = tensors.into_iter().map(|(name, _)| name).collect();
        Ok(Self { names, literal: Literal { shape, leaves } })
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

    /// The tensor with this name, found by a linear search.
    pub fn tensor(&self, name: &str) -> Option<Literal<'a>> {
        self.literal.subtree(&[self.names.iter().position(|known| known == name)?]).ok()
    }
}

impl fmt::Debug for Safetensors<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Safetensors").field("literal", &self.literal).finish_non_exhaustive()
    }
}

/// The JSON header, and the bytes after it.
fn split_header(file: &[u8]) -> Result<(&[u8], &[u8]), SafetensorsError> {
    let not_safetensors = || SafetensorsError::NotSafetensors { diagnosis: diagnose(file) };
    if file.is_empty() {
        return Err(SafetensorsError::Empty);
    }
    let (length, rest) = file.split_first_chunk::<LENGTH_BYTES>().ok_or_else(not_safetensors)?;
    let length = u64::from_le_bytes(*length);
    // A length can start like any other format's signature, so those are only tried afterwards.
    if length > u64::from(u32::MAX) || rest.trim_ascii_start().first().is_some_and(|&b| b != b'{') {
        return Err(not_safetensors());
    }
    if length > MAX_HEADER_BYTES {
        return Err(invalid_header(format!("it has {length} bytes, above {MAX_HEADER_BYTES}")));
    }
    let length = length as usize;
    rest.split_at_checked(length)
        .ok_or(SafetensorsError::HeaderCutOff { size: file.len(), needed: LENGTH_BYTES + length })
}

fn diagnose(file: &[u8]) -> &'static str {
    match file {
        [b'P', b'K', 3, 4, ..] => "it is a zip archive, such as a PyTorch or NumPy checkpoint",
        [0x80, 2..=5, ..] if file.len() >= LENGTH_BYTES => {
            "it is a Python pickle, such as an old PyTorch checkpoint"
        }
        _ if file.starts_with(b"version https://git-lfs") => {
            "it is a Git LFS pointer; fetch the real file with `git lfs pull`"
        }
        _ if file.starts_with(b"GGUF") => "it is a GGUF model",
        _ if file.starts_with(b"\x93NUMPY") => "it is a NumPy array",
        _ if file.starts_with(b"\x89HDF") => "it is an HDF5 file, such as a Keras checkpoint",
        _ if file.len() < LENGTH_BYTES => "it is shorter than 8 bytes, and may have been cut off",
        _ => match file.trim_ascii_start() {
            [b'{', b'"' | b'\n' | b'\r' | b' ', ..] => "it is JSON, such as an index of shards",
            [b'<', b'!' | b'h' | b'?', ..] => "it is a web page, perhaps from a failed download",
            _ => "it does not start with a length and a JSON header",
        },
    }
}

/// serde repeats an unknown dtype as the file spells it. What it or we have quoted is escaped already.
fn invalid_header(reason: impl ToString) -> SafetensorsError {
    let escape = |c: char| match c {
        '"' | '\'' | '\\' => c.to_string(),
        _ => c.escape_debug().to_string(),
    };
    SafetensorsError::Header { reason: reason.to_string().chars().map(escape).collect() }
}

/// The shape of a tensor whose bytes must begin at `start`.
fn tensor_shape(name: &str, info: &TensorInfo, start: usize) -> Result<Shape, SafetensorsError> {
    let tensor = || name.to_owned();
    let element_type = element_type(info.dtype).map_err(|reason| SafetensorsError::Dtype {
        tensor: tensor(),
        dtype: info.dtype.to_string(),
        reason,
    })?;
    let array = ArrayShape::new(element_type, &info.shape)
        .map_err(|cause| SafetensorsError::Shape { tensor: tensor(), cause })?;
    let (size, given) = (array.host_byte_size(), info.data_offsets);
    if given.0 == start && given.1.checked_sub(start) == Some(size) {
        return Ok(array.into());
    }
    let expected = (start, start.saturating_add(size));
    Err(SafetensorsError::Offsets { tensor: tensor(), shape: array.into(), expected, given })
}

fn element_type(dtype: Dtype) -> Result<PrimitiveType, &'static str> {
    Ok(match dtype {
        Dtype::BOOL => PrimitiveType::Pred,
        Dtype::I8 => PrimitiveType::S8,
        Dtype::I16 => PrimitiveType::S16,
        Dtype::I32 => PrimitiveType::S32,
        Dtype::I64 => PrimitiveType::S64,
        Dtype::U8 => PrimitiveType::U8,
        Dtype::U16 => PrimitiveType::U16,
        Dtype::U32 => PrimitiveType::U32,
        Dtype::U64 => PrimitiveType::U64,
        // The file's F8_E4M3 is the variant without infinities, and not XLA's `f8e4m3`.
        Dtype::F8_E4M3 => PrimitiveType::F8E4M3FN,
        Dtype::F8_E4M3FNUZ => PrimitiveType::F8E4M3FNUZ,
        Dtype::F8_E5M2 => PrimitiveType::F8E5M2,
        Dtype::F8_E5M2FNUZ => PrimitiveType::F8E5M2FNUZ,
        Dtype::F8_E8M0 => PrimitiveType::F8E8M0FNU,
        Dtype::BF16 => PrimitiveType::BF16,
        Dtype::F16 => PrimitiveType::F16,
        Dtype::F32 => PrimitiveType::F32,
        Dtype::F64 => PrimitiveType::F64,
        Dtype::C64 => PrimitiveType::C64,
        Dtype::F4 | Dtype::F6_E2M3 | Dtype::F6_E3M2 => {
            return Err("the file packs these elements, and a literal gives each a whole byte");
        }
        _ => return Err("no element type is known to match it"),
    })
}

/// The tensors in the order that the header lists them.
struct Header(Vec<(String, TensorInfo)>);

impl<'de> Deserialize<'de> for Header {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Header(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Header {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map from names to tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == "__metadata__" {
                map.next_value::<IgnoredAny>()?;
                continue;
            }
            let named = |error| de::Error::custom(format_args!("tensor {name:?}: {error}"));
            let info = map.next_value().map_err(named)?;
            self.0.push((name, info));
        }
        let mut seen = HashSet::with_capacity(self.0.len());
        match self.0.iter().find(|(name, _)| !seen.insert(name)) {
            Some((name, _)) => Err(de::Error::custom(format_args!("tensor {name:?} comes twice"))),
            None => Ok(self),
        }
    }
}
