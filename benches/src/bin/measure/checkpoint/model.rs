//! Safetensors files to load. They are written without bufferry, so that they also check it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use bufferry::PrimitiveType::{self, BF16, F16, F32};
use half::{bf16, f16};
use serde_json::{Map, json};

const LAYERS: usize = 16;
/// The embedding's rows, as a multiple of the model's width.
const VOCABULARY: usize = 32;

/// The CRC-32 of each tensor, by name.
pub type Checksums = BTreeMap<String, u32>;

/// A file of `f32` tensors.
pub struct Model {
    pub path: PathBuf,
    /// Where the tensors are in the file, end to end.
    pub data: Range<usize>,
    tensors: Vec<Tensor>,
    checksums: Checksums,
}

struct Tensor {
    name: String,
    sizes: Vec<usize>,
}

impl Model {
    /// The tensors of a Llama-style decoder, as wide as makes about this many bytes.
    pub fn decoder(path: PathBuf, bytes: usize) -> Result<Self> {
        // A layer has 12 times the square of the width.
        let width = (bytes / 4 / (12 * LAYERS + VOCABULARY)).isqrt().max(1).next_multiple_of(8);
        let inner = width * 8 / 3;
        let mut tensors = vec![Tensor::new("embed_tokens".into(), &[VOCABULARY * width, width])];
        for layer in 0..LAYERS {
            let parts: [(_, &[usize]); _] = [
                ("input_layernorm", &[width]),
                ("self_attn.q_proj", &[width, width]),
                ("self_attn.k_proj", &[width, width]),
                ("self_attn.v_proj", &[width, width]),
                ("self_attn.o_proj", &[width, width]),
                ("post_attention_layernorm", &[width]),
                ("mlp.gate_proj", &[inner, width]),
                ("mlp.up_proj", &[inner, width]),
                ("mlp.down_proj", &[width, inner]),
            ];
            let tensor = |(part, sizes)| Tensor::new(format!("layers.{layer}.{part}"), sizes);
            tensors.extend(parts.map(tensor));
        }
        Self::write(path, tensors)
    }

    /// So many tensors of 1 KiB.
    pub fn of_small_tensors(path: PathBuf, count: usize) -> Result<Self> {
        let tensor = |number| Tensor::new(format!("experts.{number:05}"), &[16, 16]);
        Self::write(path, (0..count).map(tensor).collect())
    }

    fn write(path: PathBuf, tensors: Vec<Tensor>) -> Result<Self> {
        let (mut header, mut end) = (Map::new(), 0);
        for tensor in &tensors {
            let offsets = [end, end + tensor.len()];
            let entry = json!({"dtype": "F32", "shape": tensor.sizes, "data_offsets": offsets});
            header.insert(tensor.name.clone(), entry);
            end = offsets[1];
        }
        let mut header = serde_json::to_vec(&header)?;
        header.resize(header.len().next_multiple_of(8), b' ');

        let mut checksums = Checksums::new();
        let mut fill = || -> io::Result<()> {
            let mut file = BufWriter::new(File::create_new(&path)?);
            file.write_all(&(header.len() as u64).to_le_bytes())?;
            file.write_all(&header)?;
            for (seed, tensor) in tensors.iter().enumerate() {
                let bytes = tensor.bytes(seed, f32::to_le_bytes);
                checksums.insert(tensor.name.clone(), crc32fast::hash(&bytes));
                file.write_all(&bytes)?;
            }
            // Dirty pages cannot be dropped, and would be written back while a clock runs.
            file.into_inner()?.sync_all()
        };
        fill().with_context(|| format!("cannot write {}", path.display()))?;
        let start = 8 + header.len();
        Ok(Self { path, data: start..start + end, tensors, checksums })
    }

    /// The names of the tensors, in the order of their bytes.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.tensors.iter().map(|tensor| &*tensor.name)
    }

    /// Fails unless these are the checksums of its tensors, cast to `element`.
    pub fn check(&self, found: &Checksums, element: PrimitiveType) -> Result<()> {
        for (seed, tensor) in self.tensors.iter().enumerate() {
            let expected = match element {
                F32 => self.checksums[&tensor.name],
                F16 => crc32fast::hash(&tensor.bytes(seed, |it| f16::from_f32(it).to_le_bytes())),
                BF16 => crc32fast::hash(&tensor.bytes(seed, |it| bf16::from_f32(it).to_le_bytes())),
                _ => bail!("no cast to {element} is checked"),
            };
            ensure!(found.get(&tensor.name) == Some(&expected), "{} has other bytes", tensor.name);
        }
        Ok(())
    }

    /// Fails unless these are its tensors, end to end.
    pub fn check_data(&self, mut data: &[u8]) -> Result<()> {
        let checksum = |tensor: &Tensor| {
            Some((tensor.name.clone(), crc32fast::hash(data.split_off(..tensor.len())?)))
        };
        self.check(&self.tensors.iter().map_while(checksum).collect(), F32)
    }
}

impl Tensor {
    fn new(part: String, sizes: &[usize]) -> Self {
        Self { name: format!("model.{part}.weight"), sizes: sizes.to_vec() }
    }

    fn len(&self) -> usize {
        4 * self.sizes.iter().product::<usize>()
    }

    /// Noise between 2^-15 and 2 in size. A disk can hardly compress it, and a cast meets no NaN or infinity.
    fn bytes<const N: usize>(&self, seed: usize, encode: impl Fn(f32) -> [u8; N]) -> Vec<u8> {
        let mut random = fastrand::Rng::with_seed(seed as u64);
        let value = |_| encode(f32::from_bits(random.u32(..) & 0x87FF_FFFF | 0x3800_0000));
        Vec::from_iter((0..self.len() / 4).map(value)).into_flattened()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_check_notices_a_changed_bit_and_a_missing_tensor() {
        let folder = tempfile::tempdir().unwrap();
        let model = Model::of_small_tensors(folder.path().join("model"), 3).unwrap();
        let mut data = std::fs::read(&model.path).unwrap().split_off(model.data.start);
        model.check_data(&data).unwrap();
        assert!(model.check_data(&data[..2048]).is_err());
        data[1024] ^= 1;
        assert!(model.check_data(&data).unwrap_err().to_string().contains("00001"));
    }
}
