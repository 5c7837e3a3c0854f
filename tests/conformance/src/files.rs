//! Checkpoints that the library did not write.

use std::path::PathBuf;

use bufferry::{Checkpoint, OwnedLiteral, PrimitiveType as Type};
use tempfile::TempDir;

/// Every dtype of safetensors.
pub const DTYPES: [(Type, &str); 22] = [
    (Type::Pred, "BOOL"),
    (Type::F4E2M1FN, "F4"),
    (Type::F6E2M3FN, "F6_E2M3"),
    (Type::F6E3M2FN, "F6_E3M2"),
    (Type::U8, "U8"),
    (Type::S8, "I8"),
    (Type::F8E5M2, "F8_E5M2"),
    (Type::F8E4M3FN, "F8_E4M3"),
    (Type::F8E8M0FNU, "F8_E8M0"),
    (Type::F8E4M3FNUZ, "F8_E4M3FNUZ"),
    (Type::F8E5M2FNUZ, "F8_E5M2FNUZ"),
    (Type::S16, "I16"),
    (Type::U16, "U16"),
    (Type::F16, "F16"),
    (Type::BF16, "BF16"),
    (Type::S32, "I32"),
    (Type::U32, "U32"),
    (Type::F32, "F32"),
    (Type::C64, "C64"),
    (Type::F64, "F64"),
    (Type::S64, "I64"),
    (Type::U64, "U64"),
];

/// A row-major array's bytes as safetensors has them: narrow elements packed, the first in the lowest bits.
pub fn packed(array: &OwnedLiteral) -> Vec<u8> {
    let bits = array.shape().as_array().unwrap().element_type().bit_width() as usize;
    let elements = array.leaves().next().unwrap().bytes();
    if bits >= 8 {
        return elements.to_vec();
    }
    let bit = |at: usize| (elements[at / bits] >> (at % bits) & 1) << (at % 8);
    (0..elements.len() * bits / 8).map(|byte| (8 * byte..8 * byte + 8).map(bit).sum()).collect()
}

/// A folder that goes when this does.
pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// A file of row-major arrays, in this order and with no care for alignment.
    pub fn safetensors(&self, tensors: &[(&str, &OwnedLiteral)]) -> Checkpoint {
        let (mut entries, mut data) = (Vec::new(), Vec::new());
        for (name, value) in tensors {
            let (array, start) = (value.shape().as_array().unwrap(), data.len());
            let (_, dtype) = DTYPES.iter().find(|(it, _)| *it == array.element_type()).unwrap();
            data.extend(packed(value));
            entries.push(format!(
                r#""{name}":{{"dtype":"{dtype}","shape":{:?},"data_offsets":[{start},{}]}}"#,
                array.dimensions(),
                data.len()
            ));
        }
        let (header, path) = (format!("{{{}}}", entries.join(",")), self.path("in.safetensors"));
        std::fs::write(
            &path,
            [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat(),
        )
        .unwrap();
        Checkpoint::open(path).unwrap()
    }

    pub fn stored_literal(&self, value: &OwnedLiteral) -> Checkpoint {
        value.write_to(std::fs::File::create(self.path("in.literal")).unwrap()).unwrap();
        Checkpoint::open(self.path("in.literal")).unwrap()
    }
}
