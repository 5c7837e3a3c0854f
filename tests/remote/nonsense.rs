//! Peers that talk nonsense, or nothing, on the control connection.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use bufferry::{Error, RemoteError, Result};
use bufferry_remote::{EndpointOptions, Terms};
use fastrand::Rng;

use crate::half_way::beside_a_transfer;
use crate::pair::{MIXED, Pair, Target, end_of};
use crate::proxy::Proxy;
use crate::random;
use crate::support::{
    PATIENCE, eventually, in_good_time, outcome, refused, sample, settle, tuple_of,
};
use crate::wire::{self, GREETING_BYTES, Kind, Side, frame, greeting};

/// How a pull ends if its sender is a mock that does this with the connection. That stays open unless the mock closes it.
fn pull_from_mock(pair: &Pair, mock: impl FnOnce(&mut TcpStream)) -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let offer = pair.offer(&pair.source("u8[300000]", 1).0);
    offer.withdraw();
    let ticket = wire::redirected(offer.ticket(), listener.local_addr().unwrap());
    let (buffer, pull) = pair.receiver.pull(&ticket, in_good_time()).unwrap();
    let (mut connection, _) = listener.accept().unwrap();
    connection.set_read_timeout(Some(PATIENCE)).unwrap();
    mock(&mut connection);
    let end = outcome(&pull);
    assert_eq!(pair.read(&buffer).unwrap_err().to_string(), end.clone().unwrap_err().to_string());
    end
}

/// Greets the receiver, and waits for its request.
fn hear_the_pull(connection: &mut TcpStream) {
    connection.write_all(&greeting(1)).unwrap();
    let mut theirs = [0; GREETING_BYTES];
    connection.read_exact(&mut theirs).unwrap();
    assert_eq!(theirs[..], greeting(1));
    assert_eq!(wire::read_message(connection).unwrap()[..2], [0, 0], "pull 0 was due");
}

fn a_silent_sender_costs_only_the_deadline() {
    let halves =
        [&[][..], &greeting(1)[..3], &greeting(1), &[greeting(1), vec![9, 0, 0, 0, 1]].concat()]
            .map(<[u8]>::to_vec);
    beside_a_transfer(|pair| {
        let offer = pair.offer(&pair.source(MIXED, 1).0);
        for said in halves {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let ticket = wire::redirected(offer.ticket(), listener.local_addr().unwrap());
            // This pull makes the connection, which the next shares.
            let (_, patient) = pair.receiver.pull(&ticket, in_good_time()).unwrap();
            let (mut connection, _) = listener.accept().unwrap();
            connection.write_all(&said).unwrap();
            let deadline = Instant::now() + Duration::from_millis(30);
            let (_, pull) = pair.receiver.pull(&ticket, deadline).unwrap();
            refused!(outcome(&pull), Error::Remote(RemoteError::Deadline));
            assert!(Instant::now() >= deadline && patient.status().is_none());
            pair.assert_works();
            drop(connection);
            refused!(outcome(&patient), Error::Remote(RemoteError::Peer { .. }));
        }
        offer.withdraw();
    });
}

fn a_server_of_another_kind_or_version_is_named_as_such() {
    beside_a_transfer(|pair| {
        let says =
            |bytes: &[u8]| pull_from_mock(pair, |connection| connection.write_all(bytes).unwrap());
        let text = refused!(
            says(b"HTTP/1.1 400 Bad Request\r\n\r\n"),
            Error::Remote(RemoteError::Peer { .. })
        );
        assert!(text.contains("not a bufferry endpoint"), "{text}");
        refused!(
            says(&greeting(2)),
            Error::Remote(RemoteError::Version { found: 2, supported: 1 })
        );
    });
}

fn a_senders_nonsense_fails_only_its_own_pull() {
    let hello = frame(b"\0\x04mock\x08nonsense\0");
    // Chunk 0 is all 300,000 bytes, in host memory at the address 8.
    let len = [&[252][..], &300_000u32.to_le_bytes()].concat();
    let piece = frame(&[&[1, 0, 0, 0, 1, 1, 0, 0, 8][..], &len, &[0, 1, 8], &len].concat());
    let cases: [(&str, Vec<u8>); 13] = [
        ("bytes", u32::MAX.to_le_bytes().into()),
        ("cannot be read", frame(&[])),
        ("cannot be read", frame(&[7])),
        // A name that is longer than all memory.
        ("cannot be read", frame(&[0, 253, 255, 255, 255, 255, 255, 255, 255, 127])),
        ("hello twice", hello.repeat(2)),
        ("not said hello", piece.clone()),
        ("cannot be read", [hello, piece].concat()),
        ("a piece does not fit", frame(&[1, 0, 0, 0, 1, 0])),
        ("a piece does not fit", frame(&[1, 0, 0, 1, 9, 0])),
        ("a piece does not fit", frame(&[1, 0, 0, 1, 0, 0])),
        ("a failure does not fit", frame(&[1, 0, 1, 5, 6, 0])),
        ("has not been read", frame(&[1, 0, 2, 0])),
        ("wrote unasked", frame(&[2, 9, 0])),
    ];
    beside_a_transfer(|pair| {
        for (expected, bytes) in cases {
            let end = pull_from_mock(pair, |connection| {
                hear_the_pull(connection);
                connection.write_all(&bytes).unwrap();
            });
            let text = refused!(end, Error::Remote(RemoteError::Peer { .. }));
            assert!(text.contains(expected), "{bytes:?}: {text}");
        }
    });
}

/// None of them is a hello, so NIXL is told of nobody.
fn seeded_news_never_makes_a_pull_succeed() {
    beside_a_transfer(|pair| {
        let seeded = &mut Rng::with_seed(1);
        for _ in 0..100 {
            let end = pull_from_mock(pair, |connection| {
                hear_the_pull(connection);
                for _ in 0..3 {
                    let news = (0..seeded.usize(..12)).map(|_| seeded.u8(..4));
                    _ = connection
                        .write_all(&frame(&Vec::from_iter([1, 0].into_iter().chain(news))));
                }
                _ = connection.shutdown(std::net::Shutdown::Write);
            });
            refused!(end, Error::Remote(_));
        }
    });
}

fn a_real_senders_message_that_is_doubled_or_cut_fails_the_pull() {
    type Edit = fn(Vec<u8>) -> Vec<Vec<u8>>;
    let (doubled, cut): (Edit, Edit) = (|it| vec![it; 2], |it| vec![it[..it.len() - 1].to_vec()]);
    let cases = [
        (Kind::Hello, doubled),
        (Kind::Hello, cut),
        (Kind::Piece, doubled),
        (Kind::Piece, cut),
        (Kind::Done, doubled),
        (Kind::Done, cut),
        (Kind::Confirmed, doubled),
    ];
    beside_a_transfer(|pair| {
        for (kind, edit) in cases {
            // The second leaf never comes, so the pull is still there for the bad message.
            let value = sample("(u8[100], u8[100])", 1);
            let (source, mut producer) = pair.sender.manager().promise(value.shape()).unwrap();
            producer.fill([0], value.subtree(&[0]).unwrap()).unwrap();
            let (offer, proxy) = (pair.offer(&source), Proxy::on_loopback(pair.sender.address()));
            proxy.edit_next(kind, edit);
            let (_, pull) =
                pair.receiver.pull(&proxy.redirect(offer.ticket()), in_good_time()).unwrap();
            let end = outcome(&pull);
            assert!(
                matches!(end, Err(Error::Remote(RemoteError::Peer { .. }))),
                "{kind:?}: {end:?}"
            );
            offer.withdraw();
        }
    });
}

fn connect(pair: &Pair, first_words: &[u8]) -> TcpStream {
    let mut connection = TcpStream::connect(pair.sender.address()).unwrap();
    connection.set_read_timeout(Some(PATIENCE)).unwrap();
    connection.write_all(first_words).unwrap();
    connection
}

/// All that the sender says until it hangs up, which it must.
fn last_words(mut connection: TcpStream) -> Vec<u8> {
    let mut said = Vec::new();
    if let Err(error) = connection.read_to_end(&mut said) {
        assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
    }
    said
}

fn a_sender_hangs_up_on_nonsense() {
    let greeted = |bytes: &[u8]| [&greeting(1), bytes].concat();
    let cases = [
        b"GET / HTTP/1.1\r\n\r\n".to_vec(),
        random::bytes(&mut Rng::with_seed(1), 1000),
        greeting(2),
        greeted(&u32::MAX.to_le_bytes()),
        greeted(&frame(&[])),
        greeted(&frame(&[9, 0])),
        greeted(&frame(&[0, 0, 253, 255, 255, 255, 255, 255, 255, 255, 127])),
    ];
    beside_a_transfer(|pair| {
        for bytes in cases {
            let said = last_words(connect(pair, &bytes));
            assert!(greeting(1).starts_with(&said), "{bytes:?} got {said:?}");
        }
        let (source, value) = pair.source("u8[100]", 1);
        let offer = pair.offer(&source);
        last_words(connect(pair, &greeted(&wire::pull(0, offer.ticket()).repeat(2))));
        assert_eq!(pair.fetch(&offer).unwrap(), value);
    });
}

fn a_receiver_without_a_ticket_learns_nothing() {
    beside_a_transfer(|pair| {
        let (stray_done, stray_end, guess) =
            (frame(&[2, 5, 0]), frame(&[3, 6]), frame(&[0, 0, 1, 7, 9, 0]));
        let mut connection = connect(pair, &[greeting(1), stray_done, stray_end, guess].concat());
        connection.read_exact(&mut [0; GREETING_BYTES]).unwrap();
        // A hello would come before it.
        let first = wire::read_message(&mut connection).unwrap();
        assert_eq!(Kind::of(&first, Side::Sender), Kind::Ended);
    });
}

/// Its address is text that NIXL cannot read, so nothing is sent anywhere.
fn a_write_to_nowhere_is_answered_and_ends_only_its_own_pull() {
    beside_a_transfer(|pair| {
        let (source, value) = pair.source("u8[100]", 1);
        let offer = pair.offer(&source);
        // The piece that was announced, and one that was not.
        for chunk in [0, 1] {
            let mut connection =
                connect(pair, &[greeting(1), wire::pull(0, offer.ticket())].concat());
            connection.read_exact(&mut [0; GREETING_BYTES]).unwrap();
            let hear_two = |connection: &mut TcpStream| {
                [(); 2].map(|()| Kind::of(&wire::read_message(connection).unwrap(), Side::Sender))
            };
            assert_eq!(hear_two(&mut connection), [Kind::Hello, Kind::Piece]);
            let write = [&[1, 0, chunk, 1][..], b"\x04mock\x08nonsense", &[0, 0, 8, 100, 0]];
            connection.write_all(&frame(&write.concat())).unwrap();
            let heard = hear_two(&mut connection);
            assert!(heard.contains(&Kind::Written) && heard.contains(&Kind::Ended), "{heard:?}");
        }
        assert_eq!(pair.fetch(&offer).unwrap(), value);
    });
}

fn silent_connections_delay_nobody() {
    beside_a_transfer(|pair| {
        let halves = [
            vec![],
            greeting(1)[..5].to_vec(),
            greeting(1),
            [greeting(1), vec![0, 0, 1, 0]].concat(),
        ];
        let _silent =
            Vec::from_iter(halves.iter().cycle().take(100).map(|said| connect(pair, said)));
        // A new connection is accepted behind them.
        let (source, value) = pair.source(MIXED, 1);
        let (offer, proxy) = (pair.offer(&source), Proxy::on_loopback(pair.sender.address()));
        let (buffer, _) =
            pair.receiver.pull(&proxy.redirect(offer.ticket()), in_good_time()).unwrap();
        assert!(pair.read(&buffer).unwrap() == value);
        end_of(&offer).unwrap();
    });
}

fn a_receiver_that_sits_on_all_staging_starves_no_other() {
    let sender = Target::Host.endpoint_with(EndpointOptions::default().staging_bytes(4 << 20));
    let pair = Pair { receiver: sender.clone(), sender };
    let (source, value) = pair.source(&tuple_of(10, "u8[60000]"), 1);
    let offer = pair.sender.offer(&source, Terms::default().unlimited_pulls()).unwrap();
    // They take the two shared slots and their connection's own, and the fourth waits.
    let pulls = [0, 1, 2, 3].map(|number| wire::pull(number, offer.ticket())).concat();
    let _stalled = connect(&pair, &[greeting(1), pulls].concat());
    eventually(|| pair.sender.stats().staging_bytes == 6 << 20);
    settle();
    assert_eq!(pair.sender.stats().staging_bytes, 6 << 20);
    assert!(pair.fetch(&offer).unwrap() == value);
    pair.sender.shutdown(in_good_time()).unwrap();
}

fn a_sender_that_never_greets_is_left_once_no_pull_waits_for_it() {
    let (pair, listener) = (Pair::on(Target::Host), TcpListener::bind("127.0.0.1:0").unwrap());
    let offer = pair.offer(&pair.source("u8[4]", 1).0);
    let ticket = wire::redirected(offer.ticket(), listener.local_addr().unwrap());
    let (_, pull) = pair.receiver.pull(&ticket, in_good_time()).unwrap();
    let (mut connection, _) = listener.accept().unwrap();
    connection.set_read_timeout(Some(PATIENCE)).unwrap();
    connection.read_exact(&mut [0; GREETING_BYTES]).unwrap();
    pull.cancel();
    assert_eq!(connection.read(&mut [0]).unwrap(), 0);
    offer.withdraw();
}

crate::cases![ALONE: fn() =
    a_sender_that_never_greets_is_left_once_no_pull_waits_for_it,
    a_silent_sender_costs_only_the_deadline,
    a_server_of_another_kind_or_version_is_named_as_such,
    a_senders_nonsense_fails_only_its_own_pull,
    seeded_news_never_makes_a_pull_succeed,
    a_real_senders_message_that_is_doubled_or_cut_fails_the_pull,
    a_sender_hangs_up_on_nonsense,
    a_receiver_without_a_ticket_learns_nothing,
    a_write_to_nowhere_is_answered_and_ends_only_its_own_pull,
    silent_connections_delay_nobody,
    a_receiver_that_sits_on_all_staging_starves_no_other,
];
