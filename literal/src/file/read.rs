//! Reading a stored literal from a stream or a path into memory of its own.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use super::StoredLiteralError as Error;
use super::format::{self, ALIGNMENT, Contents, PREAMBLE_BYTES, Preamble};
use crate::OwnedLiteral;

/// A header may claim any size, so a stream must deliver one part in this many of its payloads
/// before memory for all of them is allocated.
const DEPOSIT_RATIO: u64 = 8;
/// How much is read between updates of a checksum: little enough to stay in cache.
const RUN_BYTES: usize = 256 << 10;

impl OwnedLiteral {
    /// Reads a stored-literal file, and checks every checksum.
    ///
    /// ```
    /// # use bufferry_literal::{Literal, OwnedLiteral};
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("weights.literal");
    /// let weights = Literal::array(&[1.0f32, 2.0, 3.0], [3])?;
    /// weights.save(&path)?;
    /// assert_eq!(OwnedLiteral::load(&path)?, weights);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn load(path: impl AsRef<Path>) -> Result<Self, Error> {
        load(path.as_ref()).map_err(|error| error.at_path(path.as_ref()))
    }

    /// Reads one stored literal from any stream, and nothing after it.
    pub fn read_from(mut reader: impl Read) -> Result<Self, Error> {
        let (contents, start) = read_front(&mut reader)?;
        let length = contents.file_size - start;
        let deposit = read_up_to(&mut reader, length / DEPOSIT_RATIO)?;
        if (deposit.len() as u64) < length / DEPOSIT_RATIO {
            let size = start + deposit.len() as u64;
            return Err(Error::cut_off(size, contents.file_size));
        }
        read_payloads(&contents, start, deposit.as_slice().chain(reader))
    }
}

fn load(path: &Path) -> Result<OwnedLiteral, Error> {
    let mut file = File::open(path)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return OwnedLiteral::read_from(file);
    }
    let (contents, start) = read_front(&mut file)?;
    contents.check_file_size(metadata.len())?;
    read_payloads(&contents, start, file)
}

/// What the header says, and where the payloads start.
pub(crate) fn read_front(reader: &mut impl Read) -> Result<(Contents, u64), Error> {
    let preamble = Preamble::decode(&read_up_to(reader, PREAMBLE_BYTES as u64)?)?;
    let header = read_up_to(reader, (preamble.header_end() - PREAMBLE_BYTES) as u64)?;
    Ok((Contents::decode(&preamble, &header)?, preamble.header_end() as u64))
}

/// Memory grows with the bytes that arrive, and not with `limit`.
pub(crate) fn read_up_to(reader: &mut impl Read, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(limit).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn read_payloads(
    contents: &Contents,
    start: u64,
    reader: impl Read,
) -> Result<OwnedLiteral, Error> {
    let mut literal = OwnedLiteral::zeroed(&contents.shape)?;
    let mut reader = BufReader::new(reader.take(contents.file_size - start));
    for (position, (leaf, stored)) in literal.leaves_mut().zip(contents.sizes_by_leaf()).enumerate()
    {
        let (bytes, _, sizes) = leaf.into_parts();
        sizes.unwrap_or_default().copy_from_slice(stored);
        let padding = &mut [0; ALIGNMENT][..format::padding(bytes.len()).len()];
        let mut hasher = crc32fast::Hasher::new();
        for run in bytes.chunks_mut(RUN_BYTES).chain([padding]) {
            match reader.read_exact(run) {
                Ok(()) => hasher.update(run),
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                    let needed = contents.file_size;
                    return Err(Error::cut_off(needed - reader.get_ref().limit(), needed));
                }
                Err(error) => return Err(error.into()),
            }
        }
        contents.check_leaf(position, hasher.finalize())?;
    }
    literal.as_literal().check_values().map_err(Error::corrupt)?;
    Ok(literal)
}
