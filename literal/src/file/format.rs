//! The preamble and the header: all of a file that comes before its payloads.

use bincode::config::Config;
use bufferry_shape::{ArrayShape, MAX_TEXT_BYTES, Shape};
use serde::{Deserialize, Serialize};

use super::StoredLiteralError as Error;
use crate::check;

pub(crate) const VERSION: u32 = 1;
pub(crate) const PREAMBLE_BYTES: usize = 24;
pub(crate) const ALIGNMENT: usize = 64;

const MAGIC: [u8; 8] = *b"\x89BFY\r\n\x1a\n";
const MAX_HEADER_BYTES: usize = 1 << 30;

/// `length`, and the zeros that follow it in a file.
pub(crate) fn padded(length: usize) -> usize {
    length.next_multiple_of(ALIGNMENT)
}

/// The zeros that follow `length` bytes in a file.
pub(crate) fn padding(length: usize) -> &'static [u8] {
    &[0; ALIGNMENT][..padded(length) - length]
}

pub(crate) fn payload_length(leaf: &Shape) -> usize {
    leaf.as_array().map_or(0, ArrayShape::host_byte_size)
}

fn encoding() -> impl Config {
    bincode::config::standard().with_little_endian().with_fixed_int_encoding()
}

/// The start of a file, which has the same form in every version.
pub(crate) struct Preamble {
    version: u32,
    header_length: u32,
    header_checksum: u32,
}

impl Preamble {
    fn encode(&self) -> Vec<u8> {
        let words = [self.version, self.header_length, self.header_checksum];
        let mut bytes = MAGIC.to_vec();
        bytes.extend(words.into_iter().flat_map(u32::to_le_bytes));
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    /// Reads the first bytes of `file`, which may be too few.
    pub(crate) fn decode(file: &[u8]) -> Result<Self, Error> {
        let has_magic = file.iter().zip(MAGIC).all(|(&given, expected)| given == expected);
        let Some(bytes) = file.first_chunk::<PREAMBLE_BYTES>() else {
            let cut_off = Error::cut_off(file.len() as u64, PREAMBLE_BYTES as u64);
            return Err(if has_magic { cut_off } else { Error::NotStoredLiteral { path: None } });
        };
        let word = |index: usize| u32::from_le_bytes(bytes[MAGIC.len()..].as_chunks().0[index]);
        let preamble = Self { version: word(0), header_length: word(1), header_checksum: word(2) };
        // The checksum tells a damaged signature from another format, and a damaged version from
        // a newer one.
        match (has_magic, preamble.encode()[MAGIC.len()..] == bytes[MAGIC.len()..]) {
            (false, false) => Err(Error::NotStoredLiteral { path: None }),
            (false, true) => Err(Error::corrupt("its signature is damaged")),
            (true, false) => Err(Error::corrupt("its preamble does not match its checksum")),
            _ if preamble.version > VERSION => {
                Err(Error::Newer { path: None, version: preamble.version })
            }
            _ if preamble.version == 0 => Err(Error::corrupt("there is no format version 0")),
            _ if preamble.header_length as usize > MAX_HEADER_BYTES => {
                Err(Error::corrupt(format!("its header is over {MAX_HEADER_BYTES} bytes long")))
            }
            _ => Ok(preamble),
        }
    }

    /// Where the first payload starts.
    pub(crate) fn header_end(&self) -> usize {
        padded(PREAMBLE_BYTES + self.header_length as usize)
    }
}

/// The header as bincode sees it. Any change to it needs a new [`VERSION`].
#[derive(Serialize, Deserialize)]
struct Header<'a> {
    shape: &'a str,
    checksums: Vec<u32>,
    dynamic_sizes: Vec<i32>,
}

/// The preamble and the padded header for a literal whose leaves have what `checksums` returns.
pub(crate) fn encode_front(
    shape: &Shape,
    dynamic_sizes: Vec<i32>,
    checksums: impl FnOnce() -> Result<Vec<u32>, Error>,
) -> Result<Vec<u8>, Error> {
    let too_large = || Error::HeaderTooLarge { shape: shape.clone() };
    let shape = shape.to_string();
    if shape.len() > MAX_TEXT_BYTES {
        return Err(too_large());
    }
    let header = Header { shape: &shape, checksums: checksums()?, dynamic_sizes };
    let header = bincode::serde::encode_to_vec(&header, encoding()).ok();
    let mut header =
        header.filter(|bytes| bytes.len() <= MAX_HEADER_BYTES).ok_or_else(too_large)?;
    let header_length = header.len() as u32;
    header.extend(padding(PREAMBLE_BYTES + header.len()));
    let header_checksum = crc32fast::hash(&header);
    Ok([Preamble { version: VERSION, header_length, header_checksum }.encode(), header].concat())
}

/// A header whose parts fit each other: a host shape, and a checksum and valid sizes for each leaf.
#[derive(Clone)]
pub(crate) struct Contents {
    pub(crate) shape: Shape,
    pub(crate) file_size: u64,
    pub(crate) checksums: Vec<u32>,
    dynamic_sizes: Vec<i32>,
}

impl Contents {
    /// Reads what the file has between its preamble and its first payload, which may be too little.
    pub(crate) fn decode(preamble: &Preamble, bytes: &[u8]) -> Result<Self, Error> {
        let (size, needed) = ((PREAMBLE_BYTES + bytes.len()) as u64, preamble.header_end() as u64);
        if size < needed {
            return Err(Error::cut_off(size, needed));
        }
        if crc32fast::hash(bytes) != preamble.header_checksum {
            return Err(Error::corrupt("its header does not match its checksum"));
        }
        Self::from_header(&bytes[..preamble.header_length as usize], needed)
            .map_err(|reason| Error::corrupt(format!("its header is not valid: {reason}")))
    }

    fn from_header(bytes: &[u8], header_end: u64) -> Result<Self, Box<dyn std::error::Error>> {
        let (Header { shape, checksums, dynamic_sizes }, used) =
            bincode::serde::borrow_decode_from_slice(bytes, encoding())?;
        if used != bytes.len() {
            return Err("it goes on after its last field".into());
        }
        let shape: Shape = shape.parse()?;
        if check::host_shape(&shape)? != shape {
            return Err("a layout is more than a dimension order".into());
        }
        if checksums.len() != shape.leaf_count() {
            return Err("there is not one checksum for each leaf".into());
        }
        if dynamic_sizes.len() != shape.leaves().iter().map(size_count).sum::<usize>() {
            return Err("there is not one size for each dimension of each dynamic array".into());
        }
        let mut lengths = shape.leaves().iter().map(|leaf| padded(payload_length(leaf)) as u64);
        let file_size = lengths.try_fold(header_end, u64::checked_add);
        let file_size = file_size.ok_or("the total size of the leaves overflows")?;

        let contents = Self { shape, file_size, checksums, dynamic_sizes };
        let leaves = contents.shape.leaves().iter().zip(contents.sizes_by_leaf());
        for (position, (leaf, sizes)) in leaves.enumerate() {
            let checked =
                leaf.as_array().map_or(Ok(()), |array| check::dynamic_sizes(array, sizes));
            checked.map_err(|cause| cause.at_position(&contents.shape, position))?;
        }
        Ok(contents)
    }

    /// The dynamic sizes of each leaf. A static one has none.
    pub(crate) fn sizes_by_leaf(&self) -> impl ExactSizeIterator<Item = &[i32]> {
        let mut rest = &self.dynamic_sizes[..];
        self.shape.leaves().iter().map(move |leaf| {
            let (own, after) = rest.split_at(size_count(leaf));
            rest = after;
            own
        })
    }

    pub(crate) fn check_file_size(&self, size: u64) -> Result<(), Error> {
        match self.file_size {
            needed if size < needed => Err(Error::cut_off(size, needed)),
            described if size > described => Err(Error::corrupt(format!(
                "it has {size} bytes, but its header describes only {described}"
            ))),
            _ => Ok(()),
        }
    }

    pub(crate) fn check_leaf(&self, position: usize, checksum: u32) -> Result<(), Error> {
        if checksum == self.checksums[position] {
            return Ok(());
        }
        Err(Error::CorruptLeaf {
            path: None,
            index: self.shape.leaf_index(position).unwrap_or_default(),
            shape: self.shape.leaves()[position].clone(),
        })
    }
}

/// How many dynamic sizes a header has for a leaf.
pub(crate) fn size_count(leaf: &Shape) -> usize {
    leaf.as_array().filter(|array| !array.is_static()).map_or(0, ArrayShape::rank)
}
