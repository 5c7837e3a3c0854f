//! What the tests know of tickets and of the control connection, written apart from the library's own code.

use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};

use bufferry_remote::Ticket;

/// Where a ticket's version, its address and its body start.
pub const VERSION_AT: usize = 4;
const ADDRESS_AT: usize = 8;
pub const BODY_AT: usize = 26;
pub const CHECKSUM_BYTES: usize = 4;

/// A ticket's bytes after an edit, with the checksum mended.
pub fn forged(ticket: &Ticket, edit: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut bytes = ticket.as_bytes().to_vec();
    bytes.truncate(bytes.len() - CHECKSUM_BYTES);
    edit(&mut bytes);
    let checksum = crc32fast::hash(&bytes);
    bytes.extend(checksum.to_le_bytes());
    bytes
}

/// The same offer, to be pulled from a server of the test's.
pub fn redirected(ticket: &Ticket, to: SocketAddr) -> Ticket {
    let ip = match to.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    let address = [&ip.octets()[..], &to.port().to_le_bytes()].concat();
    let bytes = forged(ticket, |bytes| bytes[ADDRESS_AT..BODY_AT].copy_from_slice(&address));
    Ticket::from_bytes(&bytes).unwrap()
}

pub const GREETING_BYTES: usize = 8;

/// What each side writes first.
pub fn greeting(version: u32) -> Vec<u8> {
    [*b"BFRC", version.to_le_bytes()].concat()
}

pub fn frame(message: &[u8]) -> Vec<u8> {
    [&(message.len() as u32).to_le_bytes(), message].concat()
}

pub fn read_message(from: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut len = [0; 4];
    from.read_exact(&mut len)?;
    let mut message = vec![0; u32::from_le_bytes(len) as usize];
    from.read_exact(&mut message).map(|()| message)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    Sender,
    Receiver,
}

impl Side {
    pub fn other(self) -> Self {
        if self == Self::Sender { Self::Receiver } else { Self::Sender }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Pull,
    Write,
    Done,
    End,
    Hello,
    Piece,
    Failed,
    Confirmed,
    Ended,
    Written,
}

impl Kind {
    /// A message starts with small numbers, each of one byte: its kind, or that it is news, the pull, and the news's kind.
    pub fn of(message: &[u8], from: Side) -> Self {
        match (from, message) {
            (Side::Receiver, [kind, ..]) => {
                [Self::Pull, Self::Write, Self::Done, Self::End][usize::from(*kind)]
            }
            (Side::Sender, [0, ..]) => Self::Hello,
            (Side::Sender, [1, ..=250, news, ..]) => {
                [Self::Piece, Self::Failed, Self::Confirmed, Self::Ended][usize::from(*news)]
            }
            (Side::Sender, [2, ..]) => Self::Written,
            _ => panic!("the {from:?} sent {message:?}"),
        }
    }
}

/// Asks for a ticket's offer, with four minutes to go.
pub fn pull(number: u8, ticket: &Ticket) -> Vec<u8> {
    let body = &ticket.as_bytes()[BODY_AT..ticket.as_bytes().len() - CHECKSUM_BYTES];
    assert!(body.len() <= 250);
    frame(&[&[0, number, body.len() as u8], body, &[240, 0]].concat())
}
