//! Reads, registrations and staging, by the endpoints' own counts.

use std::time::Duration;

use bufferry::{Literal, ShapedBuffer};
use bufferry_remote::{EndpointOptions, EndpointStats, Terms};

use crate::pair::{KIB, MIB, Pair, Target, assert_comes_to_rest, end_of};
use crate::support::{eventually, in_good_time, outcome, sample, tuple_of};
use crate::transport::Transport;

/// How much a count grows during `work`, at the sender and at the receiver.
fn growth(pair: &Pair, count: fn(EndpointStats) -> u64, work: impl FnOnce()) -> [u64; 2] {
    let sides = [&pair.sender, &pair.receiver];
    let before = sides.map(|side| count(side.stats()));
    work();
    sides.into_iter().for_each(assert_comes_to_rest);
    [0, 1].map(|side| count(sides[side].stats()) - before[side])
}

/// The slots of staging. Each is registered once, when it is first needed.
fn slots(stats: EndpointStats) -> usize {
    stats.staging_bytes / (2 * MIB)
}

fn a_thousand_small_leaves_travel_in_one_read(pair: &Pair) {
    let (source, value) = pair.source(&tuple_of(1000, "u8[256]"), 1);
    source.definition_event().wait().unwrap();
    let send = || assert!(pair.read(&pair.send(&source)).unwrap() == value);
    assert_eq!(growth(pair, |stats| stats.reads, send), [0, 1]);
    assert_eq!(growth(pair, |stats| stats.bytes_sent, send), [256_000, 0]);
    assert_eq!(growth(pair, |stats| stats.bytes_received, send), [0, 256_000]);
}

fn repeated_transfers_register_nothing_new(pair: &Pair) {
    let (source, value) = pair.source("(u8[9], u8[300000])", 1);
    let mut destination = pair.send(&source);
    let again = || {
        for _ in 0..5 {
            let offer = pair.offer(&source);
            let pull = pair.receiver.pull_into(offer.ticket(), &mut destination, in_good_time());
            outcome(&pull.unwrap()).and_then(|()| end_of(&offer)).unwrap();
        }
    };
    let made = growth(pair, |stats| stats.registrations_made - slots(stats) as u64, again);
    assert_eq!(made, [0, 0]);
    assert!(pair.read(&destination).unwrap() == value);
}

crate::cases![ON_EACH_TARGET: fn(&Pair) =
    a_thousand_small_leaves_travel_in_one_read,
    repeated_transfers_register_nothing_new,
];

/// Those of buffers, at the sender and at the receiver.
fn registrations(pair: &Pair) -> [usize; 2] {
    [&pair.sender, &pair.receiver].map(|side| side.stats()).map(|it| it.registrations - slots(it))
}

fn only_offered_blocks_are_registered_and_they_go_with_the_block() {
    let pair = Pair::on(Target::Host);
    let (source, value) = pair.source("(u8[300000], u8[5000000])", 1);
    let (_private, _) = pair.source("u8[300000]", 2);
    assert_eq!(registrations(&pair), [0, 0]);
    let received = pair.send(source.view([1]).unwrap());
    assert!(pair.read(&received).unwrap() == value.subtree(&[1]).unwrap());
    // Over TCP every byte lands in staging.
    let is_direct = Transport::of_this_process() != Transport::Tcp;
    assert_eq!(registrations(&pair), [1, is_direct.into()]);
    let staged = [&pair.sender, &pair.receiver].map(|side| side.stats().bytes_staged);
    assert_eq!(staged, [0, if is_direct { 0 } else { 5_000_000 }]);

    drop(source);
    eventually(|| registrations(&pair) == [0, is_direct.into()]);
    drop(received);
    eventually(|| registrations(&pair) == [0, 0]);
}

/// The pool hands out the same address again, or the system does after a trim. Neither may serve old bytes.
fn memory_that_is_freed_and_used_again_gives_its_new_bytes() {
    let pair = Pair::on(Target::Host);
    for round in 0..24 {
        let (source, value) = pair.source(&format!("u8[{}]", 1_000_000 + round % 3 * 9000), round);
        assert!(pair.read(&pair.send(&source)).unwrap() == value, "round {round}");
        drop(source);
        if round % 2 == 1 {
            _ = [&pair.sender, &pair.receiver].map(|side| side.manager().trim());
        }
    }
    eventually(|| registrations(&pair) == [0, 0]);
}

/// NIXL keeps what it has learned of a sender's blocks, so a receiver starts afresh after 4,096 of them.
fn thousands_of_fresh_blocks_come_from_one_sender() {
    const AT_ONCE: usize = 64;
    let (pair, bytes) = (Pair::on(Target::Host), sample("u8[80000]", 1));
    let bytes = bytes.slice::<u8>(&[]).unwrap();
    let value = |block: usize| Literal::array(&bytes[block..][..64 * KIB], [64 * KIB]).unwrap();

    // One pull spans the whole run, and one block is known from before it.
    let (old, old_value) = pair.source("u8[70000]", 2);
    pair.send(&old);
    let (late, mut producer) = pair.sender.manager().promise(old.shape()).unwrap();
    let long = Duration::from_secs(600);
    let offer = pair.sender.offer(&late, Terms::default().lifetime(long)).unwrap();
    let (spanning, _) = pair.receiver.pull(offer.ticket(), in_good_time() + long).unwrap();

    // They are kept, so that every block has an address of its own.
    let mut sources: Vec<ShapedBuffer> = Vec::new();
    while sources.len() < 4200 {
        let blocks = sources.len()..sources.len() + AT_ONCE;
        sources
            .extend(blocks.clone().map(|it| pair.sender.manager().to_device(value(it)).unwrap()));
        let pulls = Vec::from_iter(blocks.map(|it| (it, pair.start(&pair.offer(&sources[it])).0)));
        for (block, buffer) in pulls {
            assert!(pair.read(&buffer).unwrap() == value(block), "block {block}");
        }
    }
    assert!(pair.sender.stats().registrations_made > 4200);
    producer.fill([], &old_value).unwrap();
    assert!(pair.read(&spanning).unwrap() == old_value);
    assert!(pair.read(&pair.send(&old)).unwrap() == old_value);
    drop((sources, old, late));
    eventually(|| pair.sender.stats().registrations == 0);
}

fn staging_stays_within_its_bound() {
    // Each peer may have one slot more than the setting.
    const SETTING: usize = 4 * MIB;
    const BOUND: usize = SETTING + 2 * MIB;
    let open = || Target::Discrete.endpoint_with(EndpointOptions::default().staging_bytes(SETTING));
    let pair = Pair { sender: open(), receiver: open() };
    let (source, value) =
        pair.source(&format!("(u8[{}], {})", 9 * MIB, tuple_of(96, "u8[32768]")), 1);
    let offer = pair.sender.offer(&source, Terms::default().pulls(3)).unwrap();
    let staged = growth(
        &pair,
        |stats| stats.bytes_staged,
        || {
            let pulls = [0, 1, 2].map(|_| pair.start(&offer));
            eventually(|| {
                let held = [&pair.sender, &pair.receiver].map(|side| side.stats().staging_bytes);
                assert!(held.iter().all(|held| *held <= BOUND), "{held:?}");
                pulls.iter().all(|(_, pull)| pull.status().is_some())
            });
            assert!(pulls.iter().all(|(buffer, _)| pair.read(buffer).unwrap() == value));
        },
    );
    assert_eq!(staged, [3 * 12 * MIB as u64; 2]);
    // Only the slots were ever registered.
    for side in [&pair.sender, &pair.receiver] {
        assert!((1..=3).contains(&side.stats().registrations_made), "{:?}", side.stats());
    }
}

/// With one slot each way, transfers in opposite directions must not wait for each other's.
fn the_least_staging_serves_both_directions_between_unlike_devices() {
    let options = EndpointOptions::default().staging_bytes(1);
    let [host, discrete] =
        [Target::Host, Target::Discrete].map(|it| it.endpoint_with(options.clone()));
    let there = Pair { sender: host.clone(), receiver: discrete.clone() };
    let back = Pair { sender: discrete, receiver: host };
    let text = format!("(u8[{}], u8[5], u8[70000])", 17 * MIB);
    let pulls = [(&there, 1), (&back, 2)].map(|(pair, seed)| {
        let (source, value) = pair.source(&text, seed);
        (pair, pair.start(&pair.offer(&source)).0, value)
    });
    assert!(pulls.iter().all(|(pair, buffer, value)| pair.read(buffer).unwrap() == *value));
}

crate::cases![ALONE: fn() =
    only_offered_blocks_are_registered_and_they_go_with_the_block,
    memory_that_is_freed_and_used_again_gives_its_new_bytes,
    thousands_of_fresh_blocks_come_from_one_sender,
    staging_stays_within_its_bound,
    the_least_staging_serves_both_directions_between_unlike_devices,
];
