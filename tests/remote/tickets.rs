//! Tickets that are cut, damaged, forged or newer.

use std::net::TcpListener;

use bufferry::{Error, RemoteError};
use bufferry_remote::Ticket;
use fastrand::Rng;

use crate::half_way::beside_a_transfer;
use crate::pair::Pair;
use crate::random;
use crate::support::{in_good_time, outcome, refused};
use crate::wire::{BODY_AT, CHECKSUM_BYTES, VERSION_AT, forged, redirected};

/// The offer must be there for its rightful puller afterwards.
fn with_a_ticket(abuse: impl FnOnce(&Pair, &Ticket)) {
    beside_a_transfer(|pair| {
        let (source, value) = pair.source("(f32[2,3]{0,1}, (token[], s4[5]), u8[<=7])", 1);
        let offer = pair.offer(&source);
        abuse(pair, offer.ticket());
        assert_eq!(pair.fetch(&offer).unwrap(), value);
    });
}

fn a_ticket_cut_at_any_length_is_refused() {
    with_a_ticket(|_, ticket| {
        let bytes = ticket.as_bytes();
        for len in 0..bytes.len() {
            refused!(Ticket::from_bytes(&bytes[..len]), Error::Remote(RemoteError::BadTicket(_)));
        }
        for len in VERSION_AT + 4..bytes.len() - CHECKSUM_BYTES {
            let mended = forged(ticket, |bytes| bytes.truncate(len));
            refused!(Ticket::from_bytes(&mended), Error::Remote(RemoteError::BadTicket(_)));
        }
    });
}

fn a_ticket_with_more_bytes_is_refused() {
    with_a_ticket(|_, ticket| {
        let padded = |len| forged(ticket, |bytes| bytes.resize(bytes.len() + len, 0));
        for bytes in [[ticket.as_bytes(), &[0]].concat(), padded(1), padded(Ticket::MAX_BYTES)] {
            refused!(Ticket::from_bytes(&bytes), Error::Remote(RemoteError::BadTicket(_)));
        }
    });
}

fn any_flipped_bit_is_noticed() {
    with_a_ticket(|_, ticket| {
        for bit in 0..8 * ticket.as_bytes().len() {
            let mut bytes = ticket.as_bytes().to_vec();
            bytes[bit / 8] ^= 1 << (bit % 8);
            let is_in_version = (VERSION_AT..VERSION_AT + 4).contains(&(bit / 8));
            match Ticket::from_bytes(&bytes) {
                Err(Error::Remote(RemoteError::BadTicket(_))) => {}
                Err(Error::Remote(RemoteError::Version { .. })) if is_in_version => {}
                other => panic!("bit {bit}: {other:?}"),
            }
        }
    });
}

/// The address is left alone, so that every pull goes to our own sender.
fn a_forged_body_gets_no_bytes() {
    with_a_ticket(|pair, ticket| {
        let mut turned_away = 0;
        for bit in 8 * BODY_AT..8 * (ticket.as_bytes().len() - CHECKSUM_BYTES) {
            let bytes = forged(ticket, |bytes| bytes[bit / 8] ^= 1 << (bit % 8));
            let pull = Ticket::from_bytes(&bytes)
                .and_then(|forgery| pair.receiver.pull(&forgery, in_good_time()))
                .and_then(|(_, pull)| outcome(&pull));
            match pull {
                Err(Error::Remote(RemoteError::Expired)) => turned_away += 1,
                // It is no shape, or one that this device cannot hold.
                Err(Error::Remote(RemoteError::BadTicket(_)) | Error::Shape(_)) => {}
                other => panic!("bit {bit}: {other:?}"),
            }
        }
        assert!(turned_away > 128, "only {turned_away}, and the secret alone has 128 bits");
    });
}

fn a_newer_ticket_says_so_whatever_its_body() {
    with_a_ticket(|_, ticket| {
        for len in [VERSION_AT + 4, BODY_AT, ticket.as_bytes().len() - CHECKSUM_BYTES] {
            let newer = forged(ticket, |bytes| {
                bytes[VERSION_AT] = 2;
                bytes.truncate(len);
            });
            refused!(
                Ticket::from_bytes(&newer),
                Error::Remote(RemoteError::Version { found: 2, supported: 1 })
            );
        }
    });
}

fn serde_checks_a_ticket_too() {
    with_a_ticket(|_, ticket| {
        let mut bytes: Vec<u8> = serde_json::from_value(serde_json::json!(ticket)).unwrap();
        assert_eq!(bytes, ticket.as_bytes());
        bytes[BODY_AT] ^= 1;
        let error = serde_json::from_value::<Ticket>(bytes.into()).unwrap_err();
        assert!(error.to_string().contains("ticket"), "{error}");
    });
}

fn debug_text_is_the_same_for_every_secret() {
    with_a_ticket(|_, ticket| {
        let other =
            forged(ticket, |bytes| bytes[BODY_AT..][..16].iter_mut().for_each(|it| *it ^= 1));
        assert_eq!(format!("{ticket:?}"), format!("{:?}", Ticket::from_bytes(&other).unwrap()));
    });
}

fn a_ticket_means_nothing_to_another_endpoint() {
    with_a_ticket(|pair, ticket| {
        let astray = redirected(ticket, pair.receiver.address());
        let (_, pull) = pair.receiver.pull(&astray, in_good_time()).unwrap();
        refused!(outcome(&pull), Error::Remote(RemoteError::Expired));
    });
}

fn a_ticket_for_a_closed_port_names_the_peer() {
    with_a_ticket(|pair, ticket| {
        // The connection keeps the port ours once nothing listens on it.
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let closed = listener.local_addr().unwrap();
        let _connection =
            (std::net::TcpStream::connect(closed).unwrap(), listener.accept().unwrap());
        drop(listener);
        let (_, pull) = pair.receiver.pull(&redirected(ticket, closed), in_good_time()).unwrap();
        refused!(outcome(&pull), Error::Remote(RemoteError::Peer { address, .. }) if *address == closed);
    });
}

crate::cases![ALONE: fn() =
    a_ticket_cut_at_any_length_is_refused,
    a_ticket_with_more_bytes_is_refused,
    any_flipped_bit_is_noticed,
    a_forged_body_gets_no_bytes,
    a_newer_ticket_says_so_whatever_its_body,
    serde_checks_a_ticket_too,
    debug_text_is_the_same_for_every_secret,
    a_ticket_means_nothing_to_another_endpoint,
    a_ticket_for_a_closed_port_names_the_peer,
];

fn other_bytes_are_no_ticket() {
    let seeded = &mut Rng::with_seed(1);
    for len in 0..200 {
        let noise = random::bytes(seeded, len);
        let mut plausible = [&b"BFRT\x01\0\0\0"[..], &noise].concat();
        plausible.extend(crc32fast::hash(&plausible).to_le_bytes());
        for bytes in [noise, plausible] {
            refused!(Ticket::from_bytes(&bytes), Error::Remote(RemoteError::BadTicket(_)));
        }
    }
}

crate::cases![WITHOUT_NIXL: fn() = other_bytes_are_no_ticket];
