//! Both readers of the stored-literal file, which must agree.

#![no_main]

use bufferry_literal::{OwnedLiteral, StoredLiteral};
use bufferry_shape::Shape;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check(bytes);
    // Checksums would stop nearly every mutation at the door, so mend them and try again.
    let mut sealed = bytes.to_vec();
    seal_leaves(&mut sealed);
    if seal_front(&mut sealed).is_some() {
        check(&sealed);
    }
});

fn check(file: &[u8]) {
    let mut unread = file;
    match (StoredLiteral::parse(file), OwnedLiteral::read_from(&mut unread)) {
        (Ok(borrowed), Ok(owned)) => {
            assert!(unread.is_empty());
            assert_eq!(borrowed.literal(), owned);
            bufferry_fuzz::check_literal(&borrowed.literal());
        }
        (Ok(_), Err(error)) => panic!("only the stream reader refuses the file: {error}"),
        (Err(error), Ok(_)) => assert!(!unread.is_empty(), "only `parse` refuses it: {error}"),
        (Err(borrowed), Err(owned)) => drop((borrowed.to_string(), owned.to_string())),
    }
}

fn word(file: &[u8], at: usize) -> Option<usize> {
    Some(u32::from_le_bytes(*file.get(at..)?.first_chunk()?) as usize)
}

fn header_end(file: &[u8]) -> Option<usize> {
    Some((24 + word(file, 12)?).next_multiple_of(64))
}

fn seal(file: &mut [u8], start: usize, end: usize, at: usize) -> Option<()> {
    let checksum = crc32fast::hash(file.get(start..end)?);
    *file.get_mut(at..)?.first_chunk_mut()? = checksum.to_le_bytes();
    Some(())
}

fn seal_front(file: &mut [u8]) -> Option<()> {
    seal(file, 24, header_end(file)?, 16)?;
    seal(file, 0, 20, 20)
}

fn seal_leaves(file: &mut [u8]) -> Option<()> {
    let text_end = 32 + word(file, 24)?;
    let shape: Shape = str::from_utf8(file.get(32..text_end)?).ok()?.parse().ok()?;
    let mut start = header_end(file)?;
    for (position, leaf) in shape.leaves().iter().enumerate() {
        let length = leaf.as_array().map_or(0, |array| array.host_byte_size());
        let end = start.checked_add(length.next_multiple_of(64))?;
        seal(file, start, end, text_end + 8 + 4 * position)?;
        start = end;
    }
    Some(())
}
