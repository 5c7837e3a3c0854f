//! Opening checkpoints, and looking into them.

use std::collections::HashMap;
use std::ffi::c_char;
use std::path::PathBuf;

use bufferry::Checkpoint;

use super::arguments::{required, unknown};
use super::call::{call, create, free};
use super::text::{Terminated, read_path};
use super::versioned::Versioned;
use super::{BufferryError, BufferryShape, BufferryText};

/// The names, shapes and metadata of a checkpoint, whose files it keeps open. It never changes, even if another is
/// saved to its path.
#[derive(Debug)]
pub struct BufferryCheckpoint {
    checkpoint: Checkpoint,
    // The rest is what it lends to C.
    shape: BufferryShape,
    tensors: Vec<(Terminated, BufferryShape)>,
    paths: HashMap<PathBuf, Terminated>,
    metadata: Vec<[Terminated; 2]>,
}

impl From<Checkpoint> for BufferryCheckpoint {
    fn from(checkpoint: Checkpoint) -> Self {
        let (mut tensors, mut paths) = (Vec::new(), HashMap::new());
        for tensor in checkpoint.tensors() {
            tensors.push((Terminated::new(tensor.name()), BufferryShape(tensor.shape().clone())));
            paths.entry(tensor.path().into()).or_insert_with(|| Terminated::new(tensor.path()));
        }
        let metadata = checkpoint.metadata().iter();
        let metadata = metadata.map(|(key, value)| [key, value].map(Terminated::new)).collect();
        let shape = BufferryShape(checkpoint.shape().clone());
        Self { checkpoint, shape, tensors, paths, metadata }
    }
}

impl BufferryCheckpoint {
    pub(super) fn get(&self) -> &Checkpoint {
        &self.checkpoint
    }
}

/// Facts about a checkpoint.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct BufferryCheckpointInfo {
    /// `sizeof` this struct.
    pub struct_size: usize,
    /// All of it, as a host shape: a flat tuple, or a stored literal's own tree.
    pub shape: *const BufferryShape,
    /// There is a tensor for each leaf of `shape`, in that order.
    pub tensor_count: usize,
    /// The number of entries in the `__metadata__` of its files.
    pub metadata_count: usize,
}

// SAFETY: it is all words.
unsafe impl Versioned for BufferryCheckpointInfo {}

/// Facts about a tensor of a checkpoint.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct BufferryTensorInfo {
    /// `sizeof` this struct.
    pub struct_size: usize,
    /// That of a stored literal's leaf is its index, such as `{1,0}`.
    pub name: BufferryText,
    /// Its host shape: an array, or a stored literal's token.
    pub shape: *const BufferryShape,
    /// The file that has it.
    pub path: *const c_char,
    /// Where that file has its elements.
    pub file_offset: u64,
    /// How many bytes they take there.
    pub file_bytes: u64,
}

// SAFETY: it is all words.
unsafe impl Versioned for BufferryTensorInfo {}

/// An entry of a safetensors file's `__metadata__`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct BufferryMetadata {
    /// Its key.
    pub key: BufferryText,
    /// Its value.
    pub value: BufferryText,
}

/// Opens a safetensors file, an index of shards (`*.json`), a folder that holds either, or a stored literal. It reads
/// and checks every header, and no tensor. A path need not be UTF-8.
///
/// Ownership: the caller frees `*checkpoint`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_checkpoint_open(
    path: *const c_char,
    checkpoint: Option<&mut *mut BufferryCheckpoint>,
) -> Option<Box<BufferryError>> {
    // SAFETY: the header's rules.
    create(checkpoint, "checkpoint", || Ok(Checkpoint::open(unsafe { read_path(path) }?)?.into()))
}

/// Fills `info`.
///
/// Ownership: its shape lives as long as `checkpoint`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_checkpoint_info(
    checkpoint: Option<&BufferryCheckpoint>,
    info: *mut BufferryCheckpointInfo,
) -> Option<Box<BufferryError>> {
    call(|| {
        let handle = required(checkpoint, "checkpoint")?;
        let answer = BufferryCheckpointInfo {
            struct_size: 0,
            shape: &raw const handle.shape,
            tensor_count: handle.tensors.len(),
            metadata_count: handle.metadata.len(),
        };
        // SAFETY: the header's rules.
        unsafe { answer.write(info, "info") }
    })
}

/// Fills `info` for the tensor at `position`. They come shard by shard, in the order of their bytes.
///
/// Ownership: its name, shape and path live as long as `checkpoint`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_checkpoint_tensor(
    checkpoint: Option<&BufferryCheckpoint>,
    position: usize,
    info: *mut BufferryTensorInfo,
) -> Option<Box<BufferryError>> {
    call(|| {
        let handle = required(checkpoint, "checkpoint")?;
        let missing = || unknown("position", position, "tensor of the checkpoint");
        let (name, shape) = handle.tensors.get(position).ok_or_else(missing)?;
        let tensor = &handle.checkpoint.tensors()[position];
        let bytes = tensor.bytes();
        let answer = BufferryTensorInfo {
            struct_size: 0,
            name: name.lend(),
            shape,
            path: handle.paths[tensor.path()].lend().data,
            file_offset: bytes.start,
            file_bytes: bytes.end - bytes.start,
        };
        // SAFETY: the header's rules.
        unsafe { answer.write(info, "info") }
    })
}

/// The position of the tensor whose name is these `size` bytes, found in constant time, or `BUFFERRY_NOT_FOUND`.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_checkpoint_position(
    checkpoint: Option<&BufferryCheckpoint>,
    name: *const c_char,
    size: usize,
    position: Option<&mut usize>,
) -> Option<Box<BufferryError>> {
    call(|| {
        let (checkpoint, position) =
            (required(checkpoint, "checkpoint")?.get(), required(position, "position")?);
        // SAFETY: the header's rules.
        let name = unsafe { BufferryText { data: name, size }.read("name") }?;
        checkpoint.tensor(name)?;
        *position = checkpoint.position(name).expect("it has just been found");
        Ok(())
    })
}

/// The entry of the metadata at `position`, in the order of their keys. Where two shards have the same key, the first
/// one's value counts.
///
/// Ownership: its key and value live as long as `checkpoint`.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_checkpoint_metadata(
    checkpoint: Option<&BufferryCheckpoint>,
    position: usize,
    entry: Option<&mut BufferryMetadata>,
) -> Option<Box<BufferryError>> {
    call(|| {
        let missing = || unknown("position", position, "entry of the metadata");
        let found = required(checkpoint, "checkpoint")?.metadata.get(position);
        let [key, value] = found.ok_or_else(missing)?;
        *required(entry, "entry")? = BufferryMetadata { key: key.lend(), value: value.lend() };
        Ok(())
    })
}

/// Frees a checkpoint. Its loads go on, and its files are closed after the last of them.
///
/// Ownership: takes `checkpoint`.
/// Threads: exclusive use of `checkpoint`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_checkpoint_free(checkpoint: Option<Box<BufferryCheckpoint>>) {
    free(checkpoint);
}
