//! The stored-literal file: its exact bytes, damage to them, streams and saving.

use std::io::{self, Read, Write};
use std::{fs, iter};

use bufferry_literal::{
    Literal, OwnedLiteral, StoredLiteral, StoredLiteralError as Error, Strides,
};

use crate::{assortment, counting, oversized, shape};

/// Every later version of the library must read this. Never write it again.
const VERSION_1: &[u8] = include_bytes!("../fixtures/version-1.literal");

fn stored(literal: &Literal<'_>) -> Vec<u8> {
    let mut file = Vec::new();
    literal.write_to(&mut file).unwrap();
    file
}

/// The error that all three readers give. The one that has a path names it.
#[track_caller]
fn refusal(file: &[u8]) -> Error {
    let mut saved = tempfile::NamedTempFile::new().unwrap();
    saved.write_all(file).unwrap();
    let error = StoredLiteral::parse(file).unwrap_err();
    let named = format!("{:?}: {error}", saved.path());
    assert_eq!(OwnedLiteral::load(&saved).unwrap_err().to_string(), named);
    assert_eq!(OwnedLiteral::read_from(file).unwrap_err().to_string(), error.to_string());
    error
}

/// A file without payloads, put together as the specification says.
fn front(version: u32, shape: &str, checksums: &[u32], sizes: &[i32]) -> Vec<u8> {
    let list = |count: usize, items: &[u8]| [&(count as u64).to_le_bytes(), items].concat();
    let mut header = list(shape.len(), shape.as_bytes());
    header.extend(list(checksums.len(), bytemuck::cast_slice(checksums)));
    header.extend(list(sizes.len(), bytemuck::cast_slice(sizes)));
    sealed(version, header)
}

fn sealed(version: u32, mut header: Vec<u8>) -> Vec<u8> {
    let length = header.len();
    header.resize((24 + length).next_multiple_of(64) - 24, 0);
    let mut file = b"\x89BFY\r\n\x1a\n".to_vec();
    file.extend([version, length as u32, crc32fast::hash(&header)].map(u32::to_le_bytes).concat());
    file.extend(crc32fast::hash(&file).to_le_bytes());
    [file, header].concat()
}

#[test]
fn the_version_1_fixture_is_read_and_written_unchanged() {
    let file = StoredLiteral::parse(VERSION_1).unwrap();
    assert_eq!(
        file.literal().display().one_line().with_layout().to_string(),
        "( f32[2,3]{0,1} { { 1, 2, 3 }, { 4, 5, 6.5 } }, (  ), \
         ( token, s4[<=5]{0}(3) {-1, 2, -8} ), pred[] true, u16[0]{0} {} )"
    );
    assert_eq!(OwnedLiteral::read_from(VERSION_1).unwrap(), file.literal());
    assert_eq!(stored(&file.literal()), VERSION_1);
}

#[test]
fn payloads_are_borrowed_at_aligned_offsets_from_bytes_of_any_alignment() {
    let shifted = [&[0], &stored(&assortment().as_literal())[..]].concat();
    let bytes = &shifted[1..];
    let file = StoredLiteral::parse(bytes).unwrap();
    assert_eq!((&file.literal(), file.shape()), (&assortment().as_literal(), assortment().shape()));
    for leaf in file.literal().leaves() {
        let offset = leaf.bytes().as_ptr().addr() - bytes.as_ptr().addr();
        assert!(offset < bytes.len() && offset % 64 == 0);
    }
}

#[test]
fn strides_and_stray_bits_do_not_reach_the_file() {
    let numbers = Vec::from_iter(0..200_000u32);
    let transposed = Literal::strided(&numbers, [400, 500], Strides::new(0, [4, 1600])).unwrap();
    assert!(StoredLiteral::parse(&stored(&transposed)).unwrap().literal() == transposed);

    let odd = Literal::from_bytes(&shape("(pred[], s2[])"), [&[2][..], &[0xfe]]).unwrap();
    assert_eq!(stored(&odd), stored(&Literal::from_bytes(odd.shape(), [&[1][..], &[2]]).unwrap()));
}

#[test]
fn a_payload_is_not_trusted_because_its_checksum_matches() {
    let payload = [16; 64];
    let file = [&front(1, "u4[64]", &[crc32fast::hash(&payload)], &[]), &payload[..]].concat();
    let error = refusal(&file).to_string();
    assert!(error.contains("corrupt: u4[64]{0} at {}: element [0] is 16"), "{error}");
}

#[test]
fn a_file_cut_anywhere_is_called_cut_off() {
    for length in 0..VERSION_1.len() {
        let error = refusal(&VERSION_1[..length]);
        assert!(matches!(error, Error::CutOff { size, .. } if size == length as u64), "{error}");
    }
}

#[test]
fn a_file_with_any_byte_changed_is_called_corrupt() {
    for position in 0..VERSION_1.len() {
        let mut file = VERSION_1.to_vec();
        file[position] ^= 1 << (position % 8);
        let error = refusal(&file);
        assert!(matches!(error, Error::Corrupt { .. } | Error::CorruptLeaf { .. }), "{error}");
        if position == VERSION_1.len() - 128 {
            assert!(error.to_string().contains("s4[<=5]{0} at {2,1}"), "{error}");
        }
    }
    let longer = StoredLiteral::parse(&[VERSION_1, &[0]].concat()).unwrap_err();
    assert!(matches!(longer, Error::Corrupt { .. }), "{longer}");
}

#[test]
fn a_newer_file_and_a_foreign_one_are_told_apart() {
    assert!(matches!(refusal(&sealed(2, b"anything".to_vec())), Error::Newer { version: 2, .. }));
    assert!(matches!(refusal(b"PK"), Error::NotStoredLiteral { .. }));
    assert!(matches!(refusal(&[0; 100]), Error::NotStoredLiteral { .. }));
}

#[test]
fn a_header_is_not_trusted_because_its_checksum_matches() {
    let huge = "u8[4611686018427387904]";
    for (file, expected) in [
        (front(1, huge, &[0], &[]), "cut off"),
        (front(1, "f64[2147483648,1073741824]", &[0], &[]), "overflows"),
        (front(1, &format!("({})", [huge; 4].join(",")), &[0; 4], &[]), "overflows"),
        (front(1, "u8[0]", &[], &[]), "not one checksum for each leaf"),
        (front(1, "u8[<=0]", &[0], &[]), "not one size for each dimension"),
        (front(1, "u8[<=0]", &[0], &[1]), "cannot have the size 1"),
        (front(1, "u4[0]{0:E(4)}", &[0], &[]), "more than a dimension order"),
        (front(1, "opaque[]", &[0], &[]), "no defined contents"),
        (front(1, "u8[\x1b[2J]", &[0], &[]), r"found `\u{1b}`"),
        (front(0, "()", &[], &[]), "no format version 0"),
        (sealed(1, vec![0xff; 8]), "header is not valid"),
        (sealed(1, [[0; 8], [0x7f; 8]].concat()), "header is not valid"),
    ] {
        let error = refusal(&file).to_string();
        assert!(error.contains(expected), "{error}");
    }
}

/// Moves at most three bytes a call, and is interrupted every other call.
struct Trickle<T>(T, bool);

impl<T> Trickle<T> {
    fn allow(&mut self, length: usize) -> io::Result<usize> {
        self.1 = !self.1;
        if self.1 { Err(io::ErrorKind::Interrupted.into()) } else { Ok(length.min(3)) }
    }
}

impl<T: Read> Read for Trickle<T> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let length = self.allow(bytes.len())?;
        self.0.read(&mut bytes[..length])
    }
}

impl<T: Write> Write for Trickle<T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let length = self.allow(bytes.len())?;
        self.0.write(&bytes[..length])
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

#[test]
fn literals_follow_each_other_in_a_stream_that_moves_a_few_bytes_a_call() {
    let literals = [assortment(), counting(&shape("()")), counting(&shape("f32[70000]"))];
    let mut writer = Trickle(Vec::new(), false);
    literals.iter().for_each(|literal| literal.write_to(&mut writer).unwrap());

    let mut reader = Trickle(&writer.0[..], false);
    let read = iter::repeat_with(|| OwnedLiteral::read_from(&mut reader).unwrap());
    assert_eq!(Vec::from_iter(read.take(3)), literals);
    assert!(reader.0.is_empty());
}

#[test]
fn a_full_writer_and_a_missing_file_are_errors() {
    let full = assortment().write_to(&mut [0; 100][..]).unwrap_err();
    assert!(matches!(full, Error::Io { cause, .. } if cause.kind() == io::ErrorKind::WriteZero));

    let folder = tempfile::tempdir().unwrap();
    let missing = folder.path().join("missing\x1b[2J\n/file");
    let errors =
        [OwnedLiteral::load(&missing).unwrap_err(), assortment().save(&missing).unwrap_err()];
    for error in errors {
        let message = error.to_string();
        assert!(message.starts_with(&format!("{missing:?}: ")), "{message:?}");
        assert!(!message.contains(char::is_control), "{message:?}");
    }
}

#[test]
fn saving_replaces_the_whole_file_or_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("value");
    fs::write(&path, VERSION_1).unwrap();
    let opened_before = fs::File::open(&path).unwrap();

    assert!(oversized().save(&path).is_err());
    assert_eq!(fs::read(&path).unwrap(), VERSION_1);
    assortment().save(&path).unwrap();
    assert_eq!(OwnedLiteral::load(&path).unwrap(), assortment());
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);

    let old = OwnedLiteral::read_from(opened_before).unwrap();
    assert_eq!(old, StoredLiteral::parse(VERSION_1).unwrap().literal());
}

#[cfg(unix)]
#[test]
fn saving_follows_a_link_and_keeps_permissions() {
    use std::os::unix::fs::{PermissionsExt, symlink};

    let folder = tempfile::tempdir().unwrap();
    let [target, link, fresh] = ["target", "link", "fresh"].map(|name| folder.path().join(name));
    let mode = |path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    fs::write(&target, b"old").unwrap();
    assortment().save(&fresh).unwrap();
    assert_eq!(mode(&fresh), mode(&target));

    fs::set_permissions(&target, fs::Permissions::from_mode(0o640)).unwrap();
    symlink("target", &link).unwrap();
    assortment().save(&link).unwrap();
    assert!(link.is_symlink());
    assert_eq!((OwnedLiteral::load(&target).unwrap(), mode(&target)), (assortment(), 0o640));
}

#[test]
#[ignore = "writes 4 GiB to disk, and needs as much memory"]
fn a_leaf_of_over_4_gib_comes_back() {
    let mut literal = OwnedLiteral::zeroed(&shape("u8[4294967313]")).unwrap();
    let marks = [(1 << 31) - 1, 1 << 31, (1 << 32) - 1, 1 << 32, (1 << 32) + 16];
    (1u8..).zip(marks).for_each(|(mark, at)| literal.set(&[], &[at], mark).unwrap());
    let folder = tempfile::tempdir().unwrap();
    literal.save(folder.path().join("large")).unwrap();
    assert!(OwnedLiteral::load(folder.path().join("large")).unwrap() == literal);
}
