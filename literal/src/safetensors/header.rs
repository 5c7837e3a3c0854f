//! The front of a safetensors file.
//!
//! A file is a 64-bit little-endian length, a JSON header of that length, and the tensors' bytes
//! without gaps. The `safetensors` crate supplies the header's schema. The checks are made here,
//! so that each error can name its tensor.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::ops::Range;

use ::safetensors::tensor::{Dtype, TensorInfo};
use bufferry_shape::{ArrayShape, PrimitiveType};
use serde::de::{self, Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::Value;

use super::SafetensorsError;

/// The format's own limit.
pub(crate) const MAX_HEADER_BYTES: usize = 100_000_000;
pub(crate) const LENGTH_BYTES: usize = size_of::<u64>();
pub(crate) const METADATA_KEY: &str = "__metadata__";

pub(crate) const DTYPES: [(Dtype, PrimitiveType); 22] = [
    (Dtype::BOOL, PrimitiveType::Pred),
    (Dtype::I8, PrimitiveType::S8),
    (Dtype::I16, PrimitiveType::S16),
    (Dtype::I32, PrimitiveType::S32),
    (Dtype::I64, PrimitiveType::S64),
    (Dtype::U8, PrimitiveType::U8),
    (Dtype::U16, PrimitiveType::U16),
    (Dtype::U32, PrimitiveType::U32),
    (Dtype::U64, PrimitiveType::U64),
    (Dtype::F4, PrimitiveType::F4E2M1FN),
    (Dtype::F6_E2M3, PrimitiveType::F6E2M3FN),
    (Dtype::F6_E3M2, PrimitiveType::F6E3M2FN),
    // The file's F8_E4M3 is the variant without infinities, and not XLA's `f8e4m3`.
    (Dtype::F8_E4M3, PrimitiveType::F8E4M3FN),
    (Dtype::F8_E4M3FNUZ, PrimitiveType::F8E4M3FNUZ),
    (Dtype::F8_E5M2, PrimitiveType::F8E5M2),
    (Dtype::F8_E5M2FNUZ, PrimitiveType::F8E5M2FNUZ),
    (Dtype::F8_E8M0, PrimitiveType::F8E8M0FNU),
    (Dtype::BF16, PrimitiveType::BF16),
    (Dtype::F16, PrimitiveType::F16),
    (Dtype::F32, PrimitiveType::F32),
    (Dtype::F64, PrimitiveType::F64),
    (Dtype::C64, PrimitiveType::C64),
];

/// A header whose tensors fill their file exactly.
pub(crate) struct Header {
    /// In the order of their bytes.
    pub entries: Vec<Entry>,
    #[cfg_attr(not(feature = "checkpoint"), expect(dead_code))]
    pub metadata: BTreeMap<String, String>,
}

pub(crate) struct Entry {
    pub name: String,
    pub dtype: Dtype,
    pub array: ArrayShape,
    /// Counted from the start of the file.
    pub bytes: Range<usize>,
}

/// Where the header ends, in a file of `size` bytes that begins with `start`.
pub(crate) fn end(start: &[u8], size: usize) -> Result<usize, SafetensorsError> {
    let not_safetensors = || SafetensorsError::NotSafetensors { diagnosis: diagnose(start) };
    if start.is_empty() {
        return Err(SafetensorsError::Empty);
    }
    let (length, rest) = start.split_first_chunk::<LENGTH_BYTES>().ok_or_else(not_safetensors)?;
    let length = u64::from_le_bytes(*length);
    // A length can start like any other format's signature, so those are only tried afterwards.
    if length > u64::from(u32::MAX) || rest.trim_ascii_start().first().is_some_and(|&b| b != b'{') {
        return Err(not_safetensors());
    }
    if length > MAX_HEADER_BYTES as u64 {
        return Err(invalid(format!("it has {length} bytes, above {MAX_HEADER_BYTES}")));
    }
    match LENGTH_BYTES + length as usize {
        needed if needed > size => Err(SafetensorsError::HeaderCutOff { size, needed }),
        end => Ok(end),
    }
}

impl Header {
    /// Reads the `front` of a file of `size` bytes, up to the header's [`end`].
    pub fn parse(front: &[u8], size: usize) -> Result<Self, SafetensorsError> {
        let Listed { mut tensors, metadata } =
            serde_json::from_slice(&front[LENGTH_BYTES..]).map_err(invalid)?;
        tensors.sort_by_key(|(_, info)| info.data_offsets);

        let (mut arrays, mut end) = (Vec::with_capacity(tensors.len()), 0);
        for (name, info) in &tensors {
            arrays.push(array_of(name, info, end)?);
            end = info.data_offsets.1;
        }
        let (data_start, data_len) = (front.len(), size - front.len());
        if let Some((name, _)) = tensors.iter().find(|(_, info)| info.data_offsets.1 > data_len) {
            let needed = data_start as u128 + end as u128;
            return Err(SafetensorsError::CutOff { tensor: name.clone(), size, needed });
        }
        if end < data_len {
            return Err(SafetensorsError::TrailingBytes { size, described: data_start + end });
        }
        let entries = tensors.into_iter().zip(arrays).map(|((name, info), array)| {
            let (start, end) = info.data_offsets;
            Entry { name, dtype: info.dtype, array, bytes: data_start + start..data_start + end }
        });
        Ok(Self { entries: entries.collect(), metadata })
    }
}

/// The length of an array in a file, which packs narrow elements. `None` unless they fill whole bytes.
pub(crate) fn packed_len(array: &ArrayShape) -> Option<usize> {
    let bits = array.element_count() as u128 * u128::from(array.element_type().bit_width());
    bits.is_multiple_of(8).then_some((bits / 8) as usize)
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

pub(crate) fn invalid(reason: impl ToString) -> SafetensorsError {
    SafetensorsError::Header { reason: escaped(reason) }
}

/// serde repeats an unknown dtype as the file spells it. What it or we have quoted is escaped already.
pub(crate) fn escaped(reason: impl ToString) -> String {
    let escape = |c: char| match c {
        '"' | '\'' | '\\' => c.to_string(),
        _ => c.escape_debug().to_string(),
    };
    reason.to_string().chars().map(escape).collect()
}

/// The shape of a tensor whose bytes must begin at `start`.
fn array_of(name: &str, info: &TensorInfo, start: usize) -> Result<ArrayShape, SafetensorsError> {
    let tensor = || name.to_owned();
    let refused = |reason| SafetensorsError::Dtype {
        tensor: tensor(),
        dtype: info.dtype.to_string(),
        reason,
    };
    let known = DTYPES.iter().find(|(dtype, _)| *dtype == info.dtype);
    let (_, element_type) = known.ok_or_else(|| refused("no element type is known to match it"))?;
    let array = ArrayShape::new(*element_type, &info.shape)
        .map_err(|cause| SafetensorsError::Shape { tensor: tensor(), cause })?;
    let size = packed_len(&array).ok_or_else(|| refused("its elements end within a byte"))?;
    let given = info.data_offsets;
    if given.0 == start && given.1.checked_sub(start) == Some(size) {
        return Ok(array);
    }
    let expected = (start, start.saturating_add(size));
    Err(SafetensorsError::Offsets { tensor: tensor(), shape: array.into(), expected, given })
}

/// A header as it is written. The crate's own reader would drop one of two tensors with the same name.
#[derive(Default)]
struct Listed {
    tensors: Vec<(String, TensorInfo)>,
    metadata: BTreeMap<String, String>,
}

impl<'de> Deserialize<'de> for Listed {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Listed {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map from names to tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == METADATA_KEY {
                self.metadata.extend(as_strings(map.next_value()?));
                continue;
            }
            let named = |error| de::Error::custom(format_args!("tensor {name:?}: {error}"));
            let info = map.next_value().map_err(named)?;
            self.tensors.push((name, info));
        }
        let mut seen = HashSet::with_capacity(self.tensors.len());
        match self.tensors.iter().find(|(name, _)| !seen.insert(name)) {
            Some((name, _)) => Err(de::Error::custom(format_args!("tensor {name:?} comes twice"))),
            None => Ok(self),
        }
    }
}

/// The format wants strings. Any other value is kept as its JSON text, since the tensors are sound all the same.
fn as_strings(metadata: Value) -> impl Iterator<Item = (String, String)> {
    let entries = if let Value::Object(entries) = metadata { entries } else { Default::default() };
    entries.into_iter().map(|(key, value)| match value {
        Value::String(text) => (key, text),
        other => (key, other.to_string()),
    })
}
