//! One tensor of a checkpoint, and the form that its file has it in.

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bufferry_shape::{ArrayShape, Shape};

use super::file::OpenFile;
use super::{CheckpointError as Error, CheckpointProblem as Problem, Result};
use crate::element::{canonical, has_many_spellings};
use crate::file::format;

/// A tensor in a [`Checkpoint`](super::Checkpoint). Clones share it.
#[derive(Clone)]
pub struct StoredTensor(Arc<Inner>);

struct Inner {
    name: Box<str>,
    shape: Shape,
    file: Arc<OpenFile>,
    offset: u64,
    format: Format,
}

pub(super) enum Format {
    /// It packs narrow elements, the first in the lowest bits.
    Safetensors,
    /// It gives each element whole bytes, and pads each leaf. A file that is being written has neither field yet.
    StoredLiteral { checksum: u32, sizes: Box<[i32]> },
}

/// The checksum of some of a leaf's bytes.
#[derive(Clone, Debug, Default)]
pub struct Checksum(crc32fast::Hasher);

impl Checksum {
    /// That of these bytes.
    pub fn of(bytes: &[u8]) -> Self {
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(bytes);
        Self(hasher)
    }

    /// That of all the bytes, from those of their pieces in order.
    pub fn join(pieces: &[Self]) -> u32 {
        let mut whole = crc32fast::Hasher::new();
        pieces.iter().for_each(|piece| whole.combine(&piece.0));
        whole.finalize()
    }
}

impl StoredTensor {
    pub(super) fn new(
        name: &str,
        shape: Shape,
        file: &Arc<OpenFile>,
        offset: u64,
        format: Format,
    ) -> Self {
        Self(Arc::new(Inner { name: name.into(), shape, file: Arc::clone(file), offset, format }))
    }

    /// The leaves of a stored literal whose payloads start at `offset`.
    pub(super) fn of_literal(
        shape: &Shape,
        file: &Arc<OpenFile>,
        mut offset: u64,
        formats: impl Iterator<Item = Format>,
    ) -> Vec<Self> {
        let tensor = |(position, (leaf, format)): (usize, (&Shape, Format))| {
            let name = shape.leaf_index(position).unwrap_or_default().to_string();
            let tensor = Self::new(&name, leaf.clone(), file, offset, format);
            offset = tensor.padded_bytes().end;
            tensor
        };
        shape.leaves().iter().zip(formats).enumerate().map(tensor).collect()
    }

    /// Its name. That of a stored literal's leaf is its index, such as `{1,0}`.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Its host shape: an array, or a stored literal's token.
    pub fn shape(&self) -> &Shape {
        &self.0.shape
    }

    /// The file that has it.
    pub fn path(&self) -> &Path {
        &self.0.file.path
    }

    /// Where that file has its elements.
    pub fn bytes(&self) -> Range<u64> {
        self.bytes_of(0..self.element_count())
    }

    pub(super) fn file(&self) -> &Arc<OpenFile> {
        &self.0.file
    }

    fn element_count(&self) -> usize {
        self.shape().as_array().map_or(0, ArrayShape::element_count)
    }

    pub(super) fn padded_bytes(&self) -> Range<u64> {
        self.padded_bytes_of(0..self.element_count())
    }
}

/// What the transfer engine needs. Elements count in the file's order.
#[doc(hidden)]
impl StoredTensor {
    /// The bits that an element takes in the file.
    pub fn bits(&self) -> usize {
        let element_type = self.shape().as_array().map(ArrayShape::element_type);
        element_type.map_or(8, |element_type| match self.0.format {
            Format::Safetensors => element_type.bit_width() as usize,
            Format::StoredLiteral { .. } => 8 * element_type.byte_width(),
        })
    }

    /// Where the file has some elements, which start and end on whole bytes.
    pub fn bytes_of(&self, elements: Range<usize>) -> Range<u64> {
        let at =
            |element: usize| self.0.offset + (element as u128 * self.bits() as u128 / 8) as u64;
        at(elements.start)..at(elements.end)
    }

    /// The same, with the padding that follows the last element.
    pub fn padded_bytes_of(&self, elements: Range<usize>) -> Range<u64> {
        let is_padded = self.has_checksum() && elements.end == self.element_count();
        let Range { start, end } = self.bytes_of(elements);
        start..if is_padded { end.next_multiple_of(format::ALIGNMENT as u64) } else { end }
    }

    /// Tells the files that are open apart.
    pub fn file_id(&self) -> usize {
        Arc::as_ptr(self.file()).addr()
    }

    pub fn has_checksum(&self) -> bool {
        matches!(self.0.format, Format::StoredLiteral { .. })
    }

    /// It is empty unless the tensor is dynamic.
    pub fn dynamic_sizes(&self) -> &[i32] {
        if let Format::StoredLiteral { sizes, .. } = &self.0.format { sizes } else { &[] }
    }

    /// Checks a tensor that has been read in these pieces.
    ///
    /// Without a checksum, any change to the file fails it. A shorter one may be another that is still being written.
    pub fn check_read(&self, pieces: &[Checksum]) -> Result<()> {
        let checked = match self.0.format {
            Format::Safetensors => self.file().check_unchanged(),
            Format::StoredLiteral { checksum, .. } if checksum == Checksum::join(pieces) => Ok(()),
            Format::StoredLiteral { .. } => Err(Problem::Checksum),
        };
        checked.map_err(|problem| self.error(problem))
    }

    /// Gives each of the packed elements in `bytes` a byte of its own.
    pub fn unpack(&self, bytes: &[u8], elements: &mut [u8]) {
        let bits = self.bits();
        // Eight elements fill whole bytes.
        for (packed, elements) in bytes.chunks(bits).zip(elements.chunks_mut(8)) {
            let mut word = [0; 8];
            word[..packed.len()].copy_from_slice(packed);
            let word = u64::from_le_bytes(word);
            let element =
                |(at, byte): (usize, &mut u8)| *byte = (word >> (at * bits)) as u8 & !(!0 << bits);
            elements.iter_mut().enumerate().for_each(element);
        }
    }

    /// The reverse, for [canonical](Self::make_canonical) elements.
    pub fn pack(&self, elements: &[u8], bytes: &mut [u8]) {
        let bits = self.bits();
        for (packed, elements) in bytes.chunks_mut(bits).zip(elements.chunks(8)) {
            let word = elements.iter().rfold(0, |word, &byte| word << bits | u64::from(byte));
            packed.copy_from_slice(&word.to_le_bytes()[..packed.len()]);
        }
    }

    /// Makes each `pred` 0 or 1, and clears the unused bits of narrow elements.
    pub fn make_canonical(&self, elements: &mut [u8]) {
        let element_type = self.shape().as_array().map(ArrayShape::element_type);
        if let Some(stored) = element_type.filter(|it| has_many_spellings(*it)) {
            elements.iter_mut().for_each(|byte| *byte = canonical(stored, *byte));
        }
    }

    /// Writes to the file of a tensor that a [`Writer`](super::Writer) has placed.
    pub fn write_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        self.file().write_at(bytes, offset).map_err(|error| self.error(error))?;
        self.file().start_writeback(offset, bytes.len());
        Ok(())
    }

    pub fn error(&self, problem: impl Into<Problem>) -> Error {
        Error::new(self.path(), problem).of(self.name())
    }
}

impl fmt::Debug for StoredTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {} in {:?}", self.name(), self.shape().brief(), self.path())
    }
}
