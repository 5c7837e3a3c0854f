//! Memory that a silent peer may still touch, and pulls that race with an expiry.

use bufferry::{Error, RemoteError, ShapedBuffer, Transfer};
use bufferry_remote::{Endpoint, EndpointOptions, Terms};

use crate::pair::{MIB, Pair, Target, assert_comes_to_rest, end_of};
use crate::peer::{End, NEVER};
use crate::proxy::Proxy;
use crate::support::{
    assert_waiting, eventually, in_good_time, outcome, refused, sample, settle, soon,
};
use crate::timing::with_enough_time;
use crate::transport::Transport;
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
            // Over TCP it can only ask for the piece, and the answer comes after the news of the expiry.
            eventually(|| proxy.has_seen(Kind::Done) || proxy.has_seen(Kind::Write));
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
    Transport::SharedMemory.rerun(|| {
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
});
}

fn a_receiver_holds_back_the_destination_of_a_read_in_flight() {
    const TREE: &str = "(u8[4194304])";
    Transport::Queues.rerun(|| {
        let options = EndpointOptions::default().held_back_limit(MIB);
        let (receiver, mut sender) =
            (Target::Host.endpoint_with(options), Transport::Queues.peer());
        let (manager, ticket) = (receiver.manager(), sender.offer(1, TREE, NEVER));
        let proxy = Proxy::on_loopback(ticket.address());
        proxy.hold(&[Kind::Piece]);
        let (mut buffer, pull) = receiver.pull(&proxy.redirect(&ticket), in_good_time()).unwrap();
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
    });
}

/// An endpoint that refuses new work while it holds anything back.
fn strict_endpoint() -> Endpoint {
    Target::Host.endpoint_with(EndpointOptions::default().held_back_limit(0))
}

fn a_sender_holds_back_the_source_of_a_write_in_flight() {
    Transport::Tcp.rerun(|| {
        let (sender, mut receiver) = (strict_endpoint(), Transport::Tcp.peer());
        let (manager, proxy) = (sender.manager(), Proxy::on_loopback(sender.address()));
        let offer = |seed| {
            let source = manager.to_device(sample("(u8[2097152])", seed)).unwrap();
            sender.offer(&source, Terms::default())
        };
        let mut fetch = |seed| {
            let offer = offer(seed).unwrap();
            receiver.pull(seed, &proxy.redirect(offer.ticket()), NEVER);
            offer
        };
        // The first transfer makes NIXL's connection.
        end_of(&fetch(1)).unwrap();
        proxy.hold(&[Kind::Write]);
        let stalled = fetch(2);
        eventually(|| proxy.has_seen(Kind::Write));
        receiver.stop();
        proxy.release();
        eventually(|| receiver.has_unread_data());

        proxy.disconnect();
        stalled.withdraw();
        end_of(&stalled).unwrap();
        let in_use = || manager.device().stats().memory.in_use;
        eventually(|| (sender.stats().held_back_bytes, in_use()) == (2 * MIB, 2 * MIB));
        refused!(offer(3), Error::Remote(RemoteError::HeldBack { bytes, limit: 0 }) if *bytes == 2 * MIB);

        receiver.resume();
        assert!(matches!(receiver.end_of_pull(2), End::Peer(_)));
        eventually(|| (sender.stats().held_back_bytes, in_use()) == (0, 0));
        let last = offer(4).unwrap();
        receiver.pull(4, last.ticket(), NEVER);
        assert_eq!((receiver.end_of_pull(4), receiver.landed(4)), (End::Done, vec![0]));
    });
}

fn a_receiver_holds_back_only_the_slot_of_a_write_that_is_unanswered() {
    const ROW: &str = "u8[2097152]";
    Transport::Tcp.rerun(|| {
        let pair = Pair { sender: Target::Host.endpoint(), receiver: strict_endpoint() };
        let (offer, proxy) =
            (pair.offer(&pair.source(ROW, 1).0), Proxy::on_loopback(pair.sender.address()));
        proxy.hold(&[Kind::Write]);
        let (mut buffer, pull) =
            pair.receiver.pull(&proxy.redirect(offer.ticket()), in_good_time()).unwrap();
        eventually(|| proxy.has_seen(Kind::Write));
        pull.cancel();
        refused!(outcome(&pull), Error::Cancelled);
        eventually(|| pair.receiver.stats().held_back_bytes == 2 * MIB);
        refused!(pair.fetch(&offer), Error::Remote(RemoteError::HeldBack { .. }));
        outcome(&pair.receiver.manager().to_device_into(sample(ROW, 2), &mut buffer).unwrap())
            .unwrap();

        proxy.release();
        assert_comes_to_rest(&pair.receiver);
        assert!(pair.read(&buffer).unwrap() == sample(ROW, 2));
        assert!(pair.fetch(&offer).unwrap() == sample(ROW, 1));
    });
}

/// The late write arrives while the next pull's bytes are in a slot, so it would spoil them if that were the same one.
fn a_write_that_comes_after_its_connection_has_ended_spoils_nothing() {
    Transport::Tcp.rerun(|| {
        let pair = Pair::on(Target::Host);
        let start_until = |kind, seed| {
            let offer = pair.offer(&pair.source("u8[300000]", seed).0);
            let proxy = Proxy::on_loopback(pair.sender.address());
            proxy.hold(&[kind]);
            let (buffer, _) =
                pair.receiver.pull(&proxy.redirect(offer.ticket()), in_good_time()).unwrap();
            eventually(|| proxy.has_seen(kind));
            (proxy, buffer)
        };
        let (late, lost) = start_until(Kind::Write, 1);
        late.disconnect_the_receiver();
        refused!(pair.read(&lost), Error::Remote(RemoteError::Peer { .. }));
        eventually(|| pair.receiver.stats().staging_bytes == 0);

        let (healthy, buffer) = start_until(Kind::Written, 2);
        late.release();
        eventually(|| late.has_seen(Kind::Written));
        healthy.release();
        assert!(pair.read(&buffer).unwrap() == sample("u8[300000]", 2));
        assert_comes_to_rest(&pair.receiver);
    });
}

crate::cases![ALONE: fn() =
    a_pull_that_reads_after_an_expiry_and_an_overwrite_fails,
    pulls_that_race_with_expiries_give_their_own_bytes_or_fail,
    a_sender_holds_back_what_a_silent_receiver_may_read_up_to_its_limit,
    a_receiver_holds_back_the_destination_of_a_read_in_flight,
    a_sender_holds_back_the_source_of_a_write_in_flight,
    a_receiver_holds_back_only_the_slot_of_a_write_that_is_unanswered,
    a_write_that_comes_after_its_connection_has_ended_spoils_nothing,
];
