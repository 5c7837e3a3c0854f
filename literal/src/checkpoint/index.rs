//! The JSON file that says which shard has each tensor, as Hugging Face's libraries write it.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::path::{Component, Path, PathBuf};

use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::file::OpenFile;
use super::{CheckpointError as Error, CheckpointProblem as Problem, Result};
use crate::file::read::read_up_to;
use crate::safetensors::header::{MAX_HEADER_BYTES, escaped};

/// What a folder's one file is called, and its index.
pub(super) const FILE_NAME: &str = "model.safetensors";
pub(super) const INDEX_NAME: &str = "model.safetensors.index.json";

/// The names of each shard's tensors. A shard's path is relative, and stays within the index's folder.
#[derive(Debug, Default)]
pub struct Index(pub BTreeMap<PathBuf, Vec<String>>);

#[derive(Deserialize)]
struct Json {
    weight_map: WeightMap,
}

impl Index {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let read = || {
            let OpenFile { mut file, size, .. } = OpenFile::open(path)?;
            if size > MAX_HEADER_BYTES as u64 {
                return Err(Problem::Index(format!(
                    "it has {size} bytes, above {MAX_HEADER_BYTES}"
                )));
            }
            Ok(read_up_to(&mut file, size)?)
        };
        Self::parse(path, &read().map_err(Error::at(path))?)
    }

    /// Reads the bytes of the index at `path`.
    pub fn parse(path: &Path, bytes: &[u8]) -> Result<Self> {
        let invalid = |reason| Error::new(path, Problem::Index(reason));
        let text = str::from_utf8(bytes).map_err(|_| invalid("it is not UTF-8 text".into()))?;
        // Editors on Windows add a byte-order mark.
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        let json: Json = serde_json::from_str(text).map_err(|error| invalid(escaped(error)))?;
        let mut index = Self::default();
        for (name, shard) in json.weight_map.0 {
            let Some(within) = within_folder(&shard) else {
                return Err(Error::new(path, Problem::OutsideFolder(shard)).of(&name));
            };
            index.0.entry(within).or_default().push(name);
        }
        Ok(index)
    }

    /// `total_size` is the bytes of all tensors.
    pub(super) fn to_json(&self, total_size: u64) -> String {
        let tensors =
            self.0.iter().flat_map(|(shard, names)| names.iter().map(move |it| (it, shard)));
        let weight_map: BTreeMap<_, _> = tensors.collect();
        let json =
            serde_json::json!({"metadata": {"total_size": total_size}, "weight_map": weight_map});
        format!("{json:#}\n")
    }
}

/// The one spelling of a path that leads down from a folder. Symbolic links may still lead anywhere, as those of
/// Hugging Face's cache do.
fn within_folder(path: &Path) -> Option<PathBuf> {
    let steps = path.components().filter(|step| *step != Component::CurDir);
    let within = steps.map(|step| matches!(step, Component::Normal(_)).then_some(step));
    within.collect::<Option<PathBuf>>().filter(|path| path.file_name().is_some())
}

/// A plain map would drop one of two entries with the same name.
#[derive(Default)]
struct WeightMap(Vec<(String, PathBuf)>);

impl<'de> Deserialize<'de> for WeightMap {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for WeightMap {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map from names to files")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        let mut seen = HashSet::new();
        while let Some((name, shard)) = map.next_entry::<String, _>()? {
            if !seen.insert(name.clone()) {
                return Err(de::Error::custom(format_args!("tensor {name:?} comes twice")));
            }
            self.0.push((name, shard));
        }
        Ok(self)
    }
}
