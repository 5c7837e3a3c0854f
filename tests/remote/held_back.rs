//! Memory that a silent peer may still touch, and pulls that race with an expiry.

use bufferry::{Error, RemoteError, ShapedBuffer, Transfer};
use bufferry_remote::{EndpointOptions, Terms};
use stand_in::rerun;

use crate::pair::{MIB, Pair, Target, assert_comes_to_rest, end_of};
use crate::peer::{NEVER, Peer};
use crate::proxy::Proxy;
use crate::support::{
    assert_waiting, eventually, in_good_time, outcome, refused, sample, settle, soon,
};
use crate::timing::with_enough_time;
use crate::wire::Kind;

/// Pulls `source` through the proxy, which keeps its piece from the receiver until the offer has expired.
fn expire_with_a_piece_announced(
    pair: &Pair,
    proxy: &Proxy,
    source: &ShapedBuffer,
) -> (ShapedBuffer, Transfer) {
    let mut pull = None;
    with_enough_time(|allowance| {
        proxy.hold(&[Kind::Piece, Kind::Ended]);
        let clock = allowance.start();
        let offer = pair.sender.offer(source, Terms::default().lifetime(allowance.0)).unwrap();
        let ticket = proxy.redirect(offer.ticket());
        pull = Some(pair.receiver.pull(&ticket, in_good_time() + NEVER).unwrap());
        let is_announced = clock.wait_until(|| proxy.has_seen(Kind::Piece));
        refused!(end_of(&offer), Error::Remote(RemoteError::Expired));
        is_announced.inspect_err(|_| {
            proxy.release();
            [&pair.sender, &pair.receiver].into_iter().for_each(assert_comes_to_rest);
        })
    });
    pull.unwrap()
}

/// The receiver reads the new bytes before it hears of the expiry. A small leaf's slot of staging is used again too.
fn a_pull_that_reads_after_an_expiry_and_an_overwrite_fails() {
    for (target, text) in
        [(Target::Host, "u8[300000]"), (Target::Host, "u8[100]"), (Target::Discrete, "u8[300000]")]
    {
        target.lend(|pair| {
            let (proxy, (mut source, _)) =
                (Proxy::on_loopback(pair.sender.address()), pair.source(text, 1));
            let (buffer, pull) = expire_with_a_piece_announced(pair, &proxy, &source);
            let other = sample(text, 2);
            outcome(&pair.sender.manager().to_device_into(&other, &mut source).unwrap()).unwrap();
            assert!(pair.read(&pair.send(&source)).unwrap() == other);

            proxy.hold(&[Kind::Ended]);
            eventually(|| proxy.has_seen(Kind::Done));
            assert_waiting(&buffer.definition_event());
            proxy.release();
            refused!(outcome(&pull), Error::Remote(RemoteError::Expired));
            refused!(pair.read(&buffer), Error::Remote(RemoteError::Expired));
        });
    }
}

/// Lifetimes around the length of a transfer. Either end is right, whichever the schedule gives.
fn pulls_that_race_with_expiries_give_their_own_bytes_or_fail() {
    const TREE: &str = "(u8[1000000], u8[100], u8[1000000])";
    Target::Host.lend(|pair| {
        let values = [1, 2].map(|seed| sample(TREE, seed));
        let mut source = pair.sender.manager().to_device(&values[0]).unwrap();
        for round in 0..100 {
            let lifetime = std::time::Duration::from_micros(round as u64 * round as u64);
            let offer = pair.sender.offer(&source, Terms::default().lifetime(lifetime)).unwrap();
            let (buffer, _) = pair.start(&offer);
            pair.sender.manager().to_device_into(&values[(round + 1) % 2], &mut source).unwrap();
            for leaf in 0..3 {
                match pair.read(buffer.view([leaf]).unwrap()) {
                    Ok(value) => assert!(value == values[round % 2].subtree(&[leaf]).unwrap()),
                    failed => _ = refused!(failed, Error::Remote(RemoteError::Expired)),
                }
            }
        }
    });
}

fn a_sender_holds_back_what_a_silent_receiver_may_read_up_to_its_limit() {
    const LIMIT: usize = 6 * MIB;
    let sender = Target::Host.endpoint_with(EndpointOptions::default().held_back_limit(LIMIT));
    let pair = Pair { sender, receiver: Target::Host.endpoint() };
    let (small, _) = pair.source("u8[4]", 1);
    let in_use = || pair.sender.manager().device().stats().memory.in_use;
    let (text, before) = (format!("u8[{}]", 4 * MIB), in_use());
    let held_back = || pair.sender.stats().held_back_bytes;
    let fall_silent = || {
        let proxy = Proxy::on_loopback(pair.sender.address());
        let (_, pull) = expire_with_a_piece_announced(&pair, &proxy, &pair.source(&text, 1).0);
        (proxy, pull)
    };

    let (slow, slow_pull) = fall_silent();
    assert_eq!(held_back(), 4 * MIB);
    assert_eq!(in_use(), before + 4 * MIB, "the pool must not have the dropped buffer back");
    pair.assert_works();

    let (gone, gone_pull) = fall_silent();
    let refusal = pair.sender.offer(&small, Terms::default());
    refused!(refusal, Error::Remote(RemoteError::HeldBack { bytes, limit: LIMIT }) if *bytes == 8 * MIB);

    // One receiver answers at last, and the other's connection closes.
    slow.release();
    refused!(outcome(&slow_pull), Error::Remote(RemoteError::Expired));
    eventually(|| held_back() == 4 * MIB);
    pair.assert_works();
    gone.disconnect();
    refused!(outcome(&gone_pull), Error::Remote(RemoteError::Peer { .. }));
    eventually(|| (held_back(), in_use()) == (0, before));
}

fn a_receiver_holds_back_the_destination_of_a_read_in_flight() {
    const TREE: &str = "(u8[4194304])";
    rerun(
        |child| _ = child.env("UCX_TLS", "tcp"),
        || {
            let options = EndpointOptions::default().held_back_limit(MIB);
            let (receiver, mut sender) =
                (Target::Host.endpoint_with(options), Peer::local(&mut Peer::command()));
            let (manager, ticket) = (receiver.manager(), sender.offer(1, TREE, NEVER));
            let proxy = Proxy::on_loopback(ticket.address());
            proxy.hold(&[Kind::Piece]);
            let (mut buffer, pull) =
                receiver.pull(&proxy.redirect(&ticket), in_good_time()).unwrap();
            sender.produce(1, [0]);
            eventually(|| proxy.has_seen(Kind::Piece));
            sender.stop();
            proxy.release();
            eventually(|| receiver.stats().reads == 1);
            settle();
            assert_eq!(receiver.stats().held_back_bytes, 0, "the pull still wants its read");

            pull.cancel();
            refused!(outcome(&pull), Error::Cancelled);
            refused!(buffer.definition_event().wait_deadline(in_good_time()), Error::Cancelled);
            eventually(|| receiver.stats().held_back_bytes == 4 * MIB);
            refused!(
                receiver.pull(&ticket, in_good_time()),
                Error::Remote(RemoteError::HeldBack { bytes, limit: MIB }) if *bytes == 4 * MIB
            );
            let write = manager.to_device_into(sample(TREE, 2), &mut buffer).unwrap();
            refused!(receiver.shutdown(soon()), Error::TimedOut);
            assert_waiting(write.event());

            sender.resume();
            outcome(&write).unwrap();
            receiver.shutdown(in_good_time()).unwrap();
            assert_eq!(receiver.stats().held_back_bytes, 0);
            assert!(manager.from_device(&buffer).unwrap() == sample(TREE, 2));
        },
    );
}

crate::cases![ALONE: fn() =
    a_pull_that_reads_after_an_expiry_and_an_overwrite_fails,
    pulls_that_race_with_expiries_give_their_own_bytes_or_fail,
    a_sender_holds_back_what_a_silent_receiver_may_read_up_to_its_limit,
    a_receiver_holds_back_the_destination_of_a_read_in_flight,
];
