//! Places the tensors of a new checkpoint in its files, and puts those in place once they are whole.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, Seek, SeekFrom};
use std::path::Path;
use std::sync::Arc;
use std::{fmt, fs};

use ::safetensors::tensor::TensorInfo;
use bufferry_shape::{ArrayShape, Shape};

use super::file::OpenFile;
use super::shards::Shards;
use super::tensor::{Format, StoredTensor};
use super::turn::Turn;
use super::{CheckpointError as Error, CheckpointProblem as Problem, Result};
use crate::file::format;
use crate::file::replace::{self, Replacement};
use crate::safetensors::header::{
    DTYPES, LENGTH_BYTES, MAX_HEADER_BYTES, METADATA_KEY, packed_len,
};

type Metadata = BTreeMap<String, String>;

/// A checkpoint that is being written. Dropping it leaves whatever was at its path.
pub struct Writer {
    files: Vec<NewFile>,
    ending: Ending,
    turn: Turn,
}

struct NewFile {
    file: Arc<OpenFile>,
    /// It is written last, so that a file which is left behind is never valid.
    front: Front,
    size: u64,
}

enum Front {
    Safetensors(Vec<u8>),
    StoredLiteral(Shape),
}

enum Ending {
    File(Replacement),
    Shards(Shards),
}

/// What a stored literal's header says of a leaf.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    /// That of its padded bytes.
    pub checksum: u32,
    /// Empty unless it is dynamic.
    pub dynamic_sizes: Vec<i32>,
}

/// A tensor that safetensors can hold, and its position among those given.
struct Checked<'a> {
    position: usize,
    name: &'a str,
    array: ArrayShape,
    /// Its offsets are from 0 to its length.
    info: TensorInfo,
}

impl Writer {
    /// Begins one safetensors file, or a folder of shards of at most `shard_bytes` each. It gives a row-major tensor
    /// for each that it is given, in that order.
    pub fn safetensors(
        path: &Path,
        shard_bytes: Option<u64>,
        tensors: &[(&str, &Shape)],
        metadata: &Metadata,
    ) -> Result<(Self, Vec<StoredTensor>)> {
        let mut groups = split(check(path, tensors)?, shard_bytes.unwrap_or(u64::MAX));
        let fronts = groups.iter_mut().map(|group| place(group, metadata));
        let fronts = fronts.collect::<Result<Vec<_>, _>>().map_err(Error::at(path))?;
        let (ending, files) = match shard_bytes {
            None => begin_file(path).map(|(ending, file)| (ending, vec![file]))?,
            Some(_) => {
                let names =
                    |group: &Vec<Checked<'_>>| group.iter().map(|it| it.name.into()).collect();
                let total = groups.iter().flatten().map(Checked::len).sum();
                let (shards, files) =
                    Shards::begin(path, groups.iter().map(names).collect(), total)?;
                (Ending::Shards(shards), files)
            }
        };

        let (mut writer, mut placed) =
            (Self { files: Vec::new(), ending, turn: Turn::at(path) }, BTreeMap::new());
        for ((group, front), file) in groups.into_iter().zip(fronts).zip(files) {
            let mut size = front.len() as u64;
            for tensor in group {
                let (shape, len) = (tensor.array.clone().into(), tensor.len());
                let stored =
                    StoredTensor::new(tensor.name, shape, &file, size, Format::Safetensors);
                placed.insert(tensor.position, stored);
                size += len;
            }
            writer.files.push(NewFile { file, front: Front::Safetensors(front), size });
        }
        Ok((writer, placed.into_values().collect()))
    }

    /// Begins a stored literal of a host shape. It gives a tensor for each leaf.
    pub fn stored_literal(path: &Path, shape: &Shape) -> Result<(Self, Vec<StoredTensor>)> {
        let blank =
            |leaf| Summary { checksum: 0, dynamic_sizes: vec![0; format::size_count(leaf)] };
        let blanks: Vec<_> = shape.leaves().iter().map(blank).collect();
        // A header is as long whatever its numbers are.
        let start = stored_front(shape, &blanks).map_err(Error::at(path))?.len() as u64;
        let (ending, file) = begin_file(path)?;
        let formats =
            blanks.iter().map(|_| Format::StoredLiteral { checksum: 0, sizes: [].into() });
        let tensors = StoredTensor::of_literal(shape, &file, start, formats);
        let size = tensors.last().map_or(start, |last| last.padded_bytes().end);
        let files = vec![NewFile { file, front: Front::StoredLiteral(shape.clone()), size }];
        Ok((Self { files, ending, turn: Turn::at(path) }, tensors))
    }

    /// Writes the headers, and makes the files the checkpoint at its path, durably. Every tensor has been written, and has
    /// a summary. It asks `may_go_on` until it begins to replace anything.
    ///
    /// If a save that began later is in place already, that one stays.
    pub fn commit<E: From<Error>>(
        self,
        summaries: &[Summary],
        may_go_on: impl Fn() -> Result<(), E>,
    ) -> Result<(), E> {
        for new in &self.files {
            may_go_on()?;
            new.sync(summaries).map_err(Error::at(&new.file.path))?;
        }
        self.turn.take(|| match self.ending {
            Ending::File(new) => {
                may_go_on()?;
                Ok(new.commit_in_one_step().map_err(Error::at(&self.files[0].file.path))?)
            }
            Ending::Shards(shards) => shards.commit(may_go_on),
        })
    }
}

impl NewFile {
    fn sync(&self, summaries: &[Summary]) -> Result<(), Problem> {
        match &self.front {
            Front::Safetensors(front) => self.file.write_at(front, 0)?,
            Front::StoredLiteral(shape) => {
                self.file.write_at(&stored_front(shape, summaries)?, 0)?
            }
        }
        // A replacement takes the cursor for the end.
        (&self.file.file).seek(SeekFrom::Start(self.size))?;
        Ok(replace::sync(&self.file.file)?)
    }
}

fn begin_file(path: &Path) -> Result<(Ending, Arc<OpenFile>)> {
    let begin = || {
        // Opening a pipe would wait for its reader, and it could not be written out of order.
        #[cfg(unix)]
        if fs::metadata(path)
            .is_ok_and(|it| std::os::unix::fs::FileTypeExt::is_fifo(&it.file_type()))
        {
            return Err(Problem::NotAFile);
        }
        let replacement = Replacement::begin(path)?;
        let file = OpenFile::new(path, replacement.file().try_clone()?)?;
        Ok((Ending::File(replacement), Arc::new(file)))
    };
    begin().map_err(Error::at(path))
}

fn stored_front(shape: &Shape, summaries: &[Summary]) -> Result<Vec<u8>, Problem> {
    let sizes = summaries.iter().flat_map(|leaf| &leaf.dynamic_sizes).copied().collect();
    let checksums = || Ok(summaries.iter().map(|leaf| leaf.checksum).collect());
    Ok(format::encode_front(shape, sizes, checksums)?)
}

fn check<'a>(path: &Path, tensors: &[(&'a str, &Shape)]) -> Result<Vec<Checked<'a>>> {
    let mut seen = HashSet::from([METADATA_KEY]);
    let check = |(position, &(name, shape)): (usize, &(&'a str, &Shape))| {
        let refusal = |reason| Error::new(path, Problem::CannotSave(reason)).of(name);
        if !seen.insert(name) {
            return Err(refusal("the name is taken".into()));
        }
        Checked::new(position, name, shape).map_err(|reason| {
            refusal(format!(
                "it is {}, and safetensors {reason}; save a stored literal",
                shape.brief()
            ))
        })
    };
    tensors.iter().enumerate().map(check).collect()
}

impl<'a> Checked<'a> {
    fn new(position: usize, name: &'a str, shape: &Shape) -> Result<Self, &'static str> {
        let array = shape.as_array().filter(|array| array.is_static());
        let array = array.and_then(|it| ArrayShape::new(it.element_type(), it.dimensions()).ok());
        let array = array.ok_or("has only static arrays")?;
        let known = DTYPES.iter().find(|(_, element_type)| *element_type == array.element_type());
        let (dtype, _) = *known.ok_or("has no such dtype")?;
        let len = packed_len(&array).ok_or("has no tensors that end within a byte")?;
        let info = TensorInfo { dtype, shape: array.dimensions().into(), data_offsets: (0, len) };
        Ok(Self { position, name, array, info })
    }

    fn len(&self) -> u64 {
        self.info.data_offsets.1 as u64
    }
}

/// Fills shards in order. A tensor that is longer than `most` gets one to itself.
fn split(tensors: Vec<Checked<'_>>, most: u64) -> Vec<Vec<Checked<'_>>> {
    let (mut full, mut open, mut bytes) = (Vec::new(), Vec::new(), 0);
    for tensor in tensors {
        if bytes > 0 && bytes + tensor.len() > most {
            full.push(std::mem::take(&mut open));
            bytes = 0;
        }
        bytes += tensor.len();
        open.push(tensor);
    }
    full.push(open);
    full
}

/// Puts a file's tensors in the order of their bytes, and gives all that comes before the first.
///
/// The widest elements go first and the header is padded, so that readers which map the file find each aligned.
fn place(tensors: &mut [Checked<'_>], metadata: &Metadata) -> Result<Vec<u8>, Problem> {
    tensors.sort_by_key(|tensor| std::cmp::Reverse(tensor.array.element_type().byte_width()));
    let (mut header, mut end) = (serde_json::Map::new(), 0);
    if !metadata.is_empty() {
        header.insert(METADATA_KEY.into(), serde_json::json!(metadata));
    }
    for Checked { name, info, .. } in tensors {
        let data_offsets = (end, end + info.data_offsets.1);
        header
            .insert((*name).into(), serde_json::json!(TensorInfo { data_offsets, ..info.clone() }));
        end = data_offsets.1;
    }
    let mut header = serde_json::to_vec(&header).map_err(io::Error::from)?;
    header.resize(header.len().next_multiple_of(LENGTH_BYTES), b' ');
    if header.len() > MAX_HEADER_BYTES {
        let reason =
            format!("a header would have {} bytes, above {MAX_HEADER_BYTES}", header.len());
        return Err(Problem::CannotSave(reason));
    }
    Ok([&(header.len() as u64).to_le_bytes()[..], &header].concat())
}

impl fmt::Debug for Writer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.files.iter().map(|new| &new.file.path)).finish()
    }
}
