//! Finds a checkpoint's files, and reads their headers.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bufferry_shape::Shape;

use super::file::OpenFile;
use super::index::{FILE_NAME, INDEX_NAME, Index};
use super::tensor::{Format, StoredTensor};
use super::{CheckpointError as Error, CheckpointProblem as Problem, Contents, Result};
use crate::StoredLiteralError;
use crate::file::format::Preamble;
use crate::file::read::{read_front, read_up_to};
use crate::safetensors::header::{self, Header};

/// Enough of a file's start to tell its format.
const START_BYTES: u64 = 64;
/// How often a save may take the files away before the open gives up.
const MOST_TRIES: usize = 100;

/// A save removes the files that it has replaced, perhaps just after they were chosen here. So a file counts as
/// missing only if the next try misses the same one.
pub(super) fn open(path: &Path) -> Result<Contents> {
    let is_missing = |error: &Error| matches!(error.problem(), Problem::Io(it) if it.kind() == ErrorKind::NotFound);
    let mut missed = None;
    for _ in 1..MOST_TRIES {
        match open_once(path) {
            Err(error) if is_missing(&error) && missed.as_deref() != Some(error.path()) => {
                missed = Some(error.path().to_owned());
            }
            opened => return opened,
        }
    }
    open_once(path)
}

fn open_once(path: &Path) -> Result<Contents> {
    let path = &if path.is_dir() { find_in(path).map_err(Error::at(path))? } else { path.into() };
    if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
        return open_shards(path);
    }
    let (file, start) = open_file(path).map_err(Error::at(path))?;
    let is_other =
        matches!(Preamble::decode(&start), Err(StoredLiteralError::NotStoredLiteral { .. }));
    if !start.is_empty() && !is_other {
        return open_stored_literal(file, &start);
    }
    let (tensors, metadata) = read_header(file, start).map_err(Error::at(path))?;
    Contents::flat(path, tensors, metadata)
}

/// The file or the index in a folder. The usual names come first, in the order that `transformers` tries them.
fn find_in(folder: &Path) -> Result<PathBuf, Problem> {
    let mut usual = [FILE_NAME, INDEX_NAME].into_iter().map(|name| folder.join(name));
    if let Some(found) = usual.find(|path| path.symlink_metadata().is_ok()) {
        return Ok(found);
    }
    let names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name()));
    let mut names = names.collect::<Result<Vec<_>, Problem>>()?;
    names.sort();
    let ending = |end: &str| {
        Vec::from_iter(
            names.iter().filter(|name| name.as_encoded_bytes().ends_with(end.as_bytes())),
        )
    };
    let is_shard = |name: &[u8]| {
        name.windows(5).any(|part| part.starts_with(b"-of-") && part[4].is_ascii_digit())
    };
    let reason = match (&ending(".safetensors.index.json")[..], &ending(".safetensors")[..]) {
        ([], []) => "the folder has no .safetensors file, and no index of shards".into(),
        ([], [shard, ..]) if is_shard(shard.as_encoded_bytes()) => {
            format!("the folder has the shard {shard:?}, but no {INDEX_NAME}")
        }
        ([only], _) | ([], [only]) => return Ok(folder.join(only)),
        ([first, second, ..], _) | ([], [first, second, ..]) => {
            format!("the folder has both {first:?} and {second:?}; name the one to open")
        }
    };
    Err(Problem::Folder(reason))
}

/// The file, and its first bytes.
fn open_file(path: &Path) -> Result<(Arc<OpenFile>, Vec<u8>), Problem> {
    let file = OpenFile::open(path)?;
    let start = read_up_to(&mut &file.file, START_BYTES)?;
    Ok((Arc::new(file), start))
}

fn read_header(
    file: Arc<OpenFile>,
    mut front: Vec<u8>,
) -> Result<(Vec<StoredTensor>, BTreeMap<String, String>), Problem> {
    let size = usize::try_from(file.size).unwrap_or(usize::MAX);
    front.resize(header::end(&front, size)?, 0);
    file.read_at(&mut front, 0)?;
    let Header { entries, metadata } = Header::parse(&front, size)?;
    let tensors = entries.into_iter().map(|entry| {
        let (shape, offset) = (entry.array.into(), entry.bytes.start as u64);
        StoredTensor::new(&entry.name, shape, &file, offset, Format::Safetensors)
    });
    Ok((tensors.collect(), metadata))
}

fn open_shards(index: &Path) -> Result<Contents> {
    let (mut all, mut metadata) = (Vec::new(), BTreeMap::new());
    for (shard, names) in Index::read(index)?.0 {
        let path = &index.with_file_name(shard);
        let opened = open_file(path).and_then(|(file, start)| read_header(file, start));
        let (tensors, own) = opened.map_err(|problem| match Error::new(path, problem) {
            named if named.tensor_in_header().is_some() => named,
            error => error.of(&names[0]),
        })?;
        let found: HashSet<_> = tensors.iter().map(StoredTensor::name).collect();
        if let Some(name) = names.iter().find(|name| !found.contains(name.as_str())) {
            return Err(Error::new(path, Problem::NotInShard).of(name));
        }
        let listed: HashSet<_> = names.iter().map(String::as_str).collect();
        if let Some(tensor) = tensors.iter().find(|tensor| !listed.contains(tensor.name())) {
            return Err(tensor.error(Problem::NotInIndex));
        }
        own.into_iter().for_each(|(key, value)| _ = metadata.entry(key).or_insert(value));
        all.extend(tensors);
    }
    Contents::flat(index, all, metadata)
}

fn open_stored_literal(file: Arc<OpenFile>, start: &[u8]) -> Result<Contents> {
    let path = &*file.path;
    let (header, offset) = read_front(&mut start.chain(&file.file)).map_err(Error::at(path))?;
    let formats = header.checksums.iter().zip(header.sizes_by_leaf());
    let formats =
        formats.map(|(&checksum, sizes)| Format::StoredLiteral { checksum, sizes: sizes.into() });
    let tensors = StoredTensor::of_literal(&header.shape, &file, offset, formats);
    if let Some(cut) = tensors.iter().find(|tensor| tensor.padded_bytes().end > file.size) {
        return Err(cut.error(Problem::CutOff { size: file.size, needed: header.file_size }));
    }
    header.check_file_size(file.size).map_err(Error::at(path))?;
    Ok(Contents::new(path, header.shape, tensors, BTreeMap::new()))
}

impl Contents {
    fn new(
        path: &Path,
        shape: Shape,
        tensors: Vec<StoredTensor>,
        metadata: BTreeMap<String, String>,
    ) -> Self {
        let positions = tensors.iter().map(|tensor| tensor.name().into()).zip(0..).collect();
        Self { path: path.into(), shape, tensors, positions, metadata }
    }

    fn flat(
        path: &Path,
        tensors: Vec<StoredTensor>,
        metadata: BTreeMap<String, String>,
    ) -> Result<Self> {
        let shape = Shape::tuple(tensors.iter().map(|tensor| tensor.shape().clone()));
        let shape = shape.map_err(header::invalid).map_err(Error::at(path))?;
        Ok(Self::new(path, shape, tensors, metadata))
    }
}
