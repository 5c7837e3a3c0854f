//! The reader of tickets. A few bytes can name a huge shape, so this also bounds the memory that reading takes.

#![no_main]

use std::net::Ipv6Addr;

use bufferry_fuzz::{TICKET_HEADER, seal_ticket};
use bufferry_remote::Ticket;

const MOST_NODES: usize = 1 << 20;
/// Larger shapes would spend the run on being printed.
const MOST_CHECKED_NODES: usize = 1000;
/// For each of those nodes, a pointer and the tables of its tuple, while they are being built.
const MOST_HEAP_BYTES: usize = 64 * MOST_NODES;

#[global_allocator]
static HEAP: peak_alloc::PeakAlloc = peak_alloc::PeakAlloc;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check(bytes);
    // The header and the checksum would stop nearly every mutation at the door, so mend them and try again.
    if let Some((address, rest)) = bytes.get(8..).and_then(<[u8]>::split_first_chunk)
        && let Some((body, _checksum)) = rest.split_last_chunk::<4>()
    {
        check(&seal_ticket(address, body));
    }
});

fn check(bytes: &[u8]) {
    HEAP.reset_peak_usage();
    let before = HEAP.current_usage();
    let read = Ticket::from_bytes(bytes);
    let taken = HEAP.peak_usage() - before;
    assert!(taken <= MOST_HEAP_BYTES, "{} bytes took {taken} to read", bytes.len());
    match read {
        Ok(ticket) => check_accepted(&ticket, bytes),
        Err(error) => {
            let text = error.to_string();
            assert!(text.contains("ticket") || text.contains("version"), "{text}");
        }
    }
}

fn check_accepted(ticket: &Ticket, bytes: &[u8]) {
    assert_eq!(ticket.as_bytes(), bytes);
    let (ip, port) = bytes[8..TICKET_HEADER].split_first_chunk::<16>().unwrap();
    assert_eq!(ticket.address().ip(), Ipv6Addr::from(*ip).to_canonical());
    assert_eq!(ticket.address().port().to_le_bytes(), port);
    assert!(Ticket::from_bytes(&bytes[..bytes.len() - 1]).is_err());
    assert!(format!("{ticket:?}").len() < 1000);

    let shape = ticket.shape();
    shape.check_transferable().unwrap();
    assert!(shape.node_count() <= MOST_NODES);
    let again: Ticket = serde_json::from_str(&serde_json::to_string(ticket).unwrap()).unwrap();
    assert_eq!((&again, again.shape().node_count()), (ticket, shape.node_count()));
    if shape.node_count() <= MOST_CHECKED_NODES {
        assert_eq!(again.shape(), shape);
        bufferry_fuzz::check_shape(shape);
    }
}
