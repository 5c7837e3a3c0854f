//! Withdrawal, expiry, deadlines, cancellation, shutdown and drops.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bufferry::testing::{Call, TestBackend};
use bufferry::{Device, DeviceOptions, Error, FaultKind, RemoteError, TransferManager};
use bufferry_remote::{Endpoint, Terms};

use crate::half_way::HalfWay;
use crate::pair::{MIXED, Pair, Target, end_of, holding};
use crate::support::{assert_waiting, in_good_time, outcome, refused, sample, shape, soon};

fn a_withdrawal_refuses_new_pulls_and_lets_others_finish(pair: &Pair) {
    let mut it = HalfWay::new(pair, Terms::default().unlimited_pulls());
    it.offer.withdraw();
    refused!(pair.fetch(&it.offer), Error::Remote(RemoteError::Expired));
    assert_waiting(it.offer.event());
    it.produce([2, 3]);
    outcome(&it.pull).and_then(|()| end_of(&it.offer)).unwrap();
    it.assert_has([2, 3], pair);
}

fn an_unlimited_offer_stands_until_its_event_is_cancelled(pair: &Pair) {
    let (mut source, value) = pair.source(MIXED, 1);
    let offer = pair.sender.offer(&source, Terms::default().unlimited_pulls()).unwrap();
    let write = pair.sender.manager().to_device_into(sample(MIXED, 2), &mut source).unwrap();
    assert!((0..5).all(|_| pair.fetch(&offer).unwrap() == value));
    assert_waiting(write.event());
    assert_eq!(pair.sender.stats().offers, 1);
    offer.event().cancel();
    offer.wait().and_then(|()| outcome(&write)).unwrap();
    refused!(pair.fetch(&offer), Error::Remote(RemoteError::Expired));
}

fn an_expiry_frees_the_source_and_refuses_pulls(pair: &Pair) {
    for lifetime in [Duration::ZERO, Duration::from_millis(20)] {
        let (mut source, _) = pair.source(MIXED, 1);
        let start = Instant::now();
        let offer = pair.sender.offer(&source, Terms::default().lifetime(lifetime)).unwrap();
        let write = pair.sender.manager().to_device_into(sample(MIXED, 2), &mut source).unwrap();
        refused!(end_of(&offer), Error::Remote(RemoteError::Expired));
        assert!(start.elapsed() >= lifetime);
        outcome(&write).unwrap();
        refused!(pair.fetch(&offer), Error::Remote(RemoteError::Expired));
    }
}

fn an_expiry_fails_a_pull_that_waits_for_the_producer(pair: &Pair) {
    let (source, _producer) = pair.sender.manager().promise(&shape(MIXED)).unwrap();
    let terms = Terms::default().lifetime(Duration::from_millis(100));
    let offer = pair.sender.offer(&source, terms).unwrap();
    refused!(pair.fetch(&offer), Error::Remote(RemoteError::Expired));
    refused!(end_of(&offer), Error::Remote(RemoteError::Expired));
}

fn the_longest_lifetime_is_accepted(pair: &Pair) {
    let (source, value) = pair.source("u8[3]", 1);
    let offer = pair.sender.offer(&source, Terms::default().lifetime(Duration::MAX)).unwrap();
    assert_eq!(pair.fetch(&offer).unwrap(), value);
}

fn a_deadline_fails_the_pull_and_its_leaves(pair: &Pair) {
    let (source, mut producer) = pair.sender.manager().promise(&shape(MIXED)).unwrap();
    let offer = pair.offer(&source);
    for wait in [Duration::ZERO, Duration::from_millis(50)] {
        let deadline = Instant::now() + wait;
        let (buffer, pull) = pair.receiver.pull(offer.ticket(), deadline).unwrap();
        refused!(outcome(&pull), Error::Remote(RemoteError::Deadline));
        assert!(Instant::now() >= deadline);
        refused!(pair.read(&buffer), Error::Remote(RemoteError::Deadline));
    }
    producer.fill([], sample(MIXED, 1)).unwrap();
    // The pulls that failed have not used the offer up.
    assert!(pair.fetch(&offer).unwrap() == sample(MIXED, 1));
}

fn a_deadline_ends_a_pull_that_waits_for_its_destination(pair: &Pair) {
    let mut destination = pair.receiver.manager().to_device(sample(MIXED, 2)).unwrap();
    let reader = destination.as_view().export().unwrap();
    let offer = pair.offer(&pair.source(MIXED, 1).0);
    let pull = pair.receiver.pull_into(offer.ticket(), &mut destination, soon()).unwrap();
    refused!(outcome(&pull), Error::Remote(RemoteError::Deadline));
    let write = pair.receiver.manager().to_device_into(sample(MIXED, 3), &mut destination).unwrap();
    assert_waiting(write.event());
    drop(reader);
    assert!(pair.read(&destination).unwrap() == sample(MIXED, 3));
    offer.withdraw();
}

fn a_cancelled_pull_keeps_what_has_landed_and_fails_the_rest(pair: &Pair) {
    let it = HalfWay::new(pair, Terms::default());
    it.pull.cancel();
    refused!(outcome(&it.pull), Error::Cancelled);
    it.assert_has([0, 1], pair);
    assert!(
        pair.read(it.buffer.view([3]).unwrap()).is_err_and(|it| matches!(it, Error::Cancelled))
    );
    it.offer.withdraw();
    end_of(&it.offer).unwrap();
}

fn a_cancelled_pull_leaves_an_untouched_destination_its_old_value(pair: &Pair) {
    let (source, mut producer) = pair.sender.manager().promise(&shape(MIXED)).unwrap();
    let (offer, old) = (pair.offer(&source), sample(MIXED, 2));
    let mut destination = pair.receiver.manager().to_device(&old).unwrap();
    let pull = pair.receiver.pull_into(offer.ticket(), &mut destination, in_good_time()).unwrap();
    assert_waiting(pull.event());
    pull.cancel();
    refused!(outcome(&pull), Error::Cancelled);
    producer.fill([], sample(MIXED, 1)).unwrap();
    offer.withdraw();
    end_of(&offer).unwrap();
    assert!(pair.read(&destination).unwrap() == old);
}

fn dropped_handles_end_nothing(pair: &Pair) {
    let value = sample(MIXED, 1);
    let (source, mut producer) = pair.sender.manager().promise(value.shape()).unwrap();
    let offer = pair.sender.offer(&source, Terms::default().pulls(2)).unwrap();
    let (ticket, ended) = (offer.ticket().clone(), offer.event().clone());
    drop((offer, source));
    let [(kept, _), _] = [0, 1].map(|_| pair.receiver.pull(&ticket, in_good_time()).unwrap());
    producer.fill([], &value).unwrap();
    assert!(pair.read(&kept).unwrap() == value);
    ended.wait_deadline(in_good_time()).unwrap();
}

fn a_held_destination_costs_the_deadline_and_not_the_offer(pair: &Pair) {
    // The second goes through a temporary buffer.
    for layout in ["f32[8,8]{1,0}", "f32[8,8]{0,1}"] {
        let (source, value) = pair.source("f32[8,8]", 1);
        let mut to = holding(pair.receiver.manager(), &shape(layout), &sample("f32[8,8]", 2));
        let (export, offer) = (to.as_view().export().unwrap(), pair.offer(&source));
        let pull = pair.receiver.pull_into(offer.ticket(), &mut to, soon()).unwrap();
        refused!(outcome(&pull), Error::Remote(RemoteError::Deadline));
        drop(export);
        refused!(pair.read(&to), Error::Remote(RemoteError::Deadline));
        assert!(pair.fetch(&offer).unwrap() == value);
    }
}

crate::cases![ON_EACH_TARGET: fn(&Pair) =
    a_held_destination_costs_the_deadline_and_not_the_offer,
    a_withdrawal_refuses_new_pulls_and_lets_others_finish,
    an_unlimited_offer_stands_until_its_event_is_cancelled,
    an_expiry_frees_the_source_and_refuses_pulls,
    an_expiry_fails_a_pull_that_waits_for_the_producer,
    the_longest_lifetime_is_accepted,
    a_deadline_fails_the_pull_and_its_leaves,
    a_deadline_ends_a_pull_that_waits_for_its_destination,
    a_cancelled_pull_keeps_what_has_landed_and_fails_the_rest,
    a_cancelled_pull_leaves_an_untouched_destination_its_old_value,
    dropped_handles_end_nothing,
];

fn a_senders_shutdown_fails_its_offers_and_their_pulls() {
    let pair = Pair::on(Target::Host);
    let mut it = HalfWay::new(&pair, Terms::default());
    pair.sender.shutdown(in_good_time()).unwrap();
    refused!(end_of(&it.offer), Error::ShutDown);
    refused!(outcome(&it.pull), Error::Remote(RemoteError::Peer { .. }));
    it.assert_has([0, 1], &pair);
    refused!(pair.sender.offer(&it.source, Terms::default()), Error::ShutDown);
    refused!(pair.sender.pull(it.offer.ticket(), in_good_time()), Error::ShutDown);
    pair.sender.shutdown(in_good_time()).unwrap();

    // The manager and the other endpoint are not affected.
    it.produce([2, 3]);
    outcome(&pair.sender.manager().to_device_into(&it.value, &mut it.source).unwrap()).unwrap();
    Pair { sender: pair.receiver.clone(), receiver: pair.receiver }.assert_works();
}

fn a_receivers_shutdown_fails_its_pulls_and_frees_the_offer() {
    let pair = Pair::on(Target::Discrete);
    let mut it = HalfWay::new(&pair, Terms::default());
    pair.receiver.shutdown(in_good_time()).unwrap();
    refused!(outcome(&it.pull), Error::ShutDown);
    refused!(pair.read(it.buffer.view([3]).unwrap()), Error::ShutDown);
    it.assert_has([0, 1], &pair);
    let stats = pair.receiver.stats();
    assert_eq!((stats.pulls, stats.registrations, stats.staging_bytes), (0, 0, 0));
    it.offer.withdraw();
    end_of(&it.offer).unwrap();
    outcome(&pair.receiver.manager().to_device_into(&it.value, &mut it.buffer).unwrap()).unwrap();
}

fn a_pull_outlasts_its_managers_shutdown() {
    let pair = Pair::on(Target::Discrete);
    let mut it = HalfWay::new(&pair, Terms::default());
    pair.receiver.manager().shutdown(in_good_time()).unwrap();
    it.produce([2, 3]);
    outcome(&it.pull).unwrap();
    let successor = TransferManager::new(it.buffer.device().clone());
    assert!(successor.from_device(&it.buffer).unwrap() == it.value);
}

/// Each side's first copy between the device and staging is refused, or fails in its turn.
fn a_devices_fault_fails_one_pull_and_the_next_works() {
    let backends = [(); 2].map(|()| Arc::new(TestBackend::discrete_host(0)));
    let [sender, receiver] = backends.clone().map(|backend| {
        let device = Device::new(backend, DeviceOptions::default());
        Endpoint::open(&TransferManager::new(device)).unwrap()
    });
    let pair = Pair { sender, receiver };
    for (side, call) in [0, 1].into_iter().flat_map(|it| [(it, Call::Enqueue), (it, Call::Execute)])
    {
        let (source, value) = pair.source(MIXED, 1);
        source.definition_event().wait().unwrap();
        let offer = pair.offer(&source);
        backends[side].inject(call, 1, FaultKind::Failed);
        let error = pair.fetch(&offer).unwrap_err();
        assert!(error.to_string().contains("injected fault"), "{error}");
        assert_eq!(matches!(error, Error::Remote(RemoteError::Peer { .. })), side == 0, "{error}");
        assert!(pair.fetch(&offer).unwrap() == value);
    }
}

crate::cases![ALONE: fn() =
    a_senders_shutdown_fails_its_offers_and_their_pulls,
    a_receivers_shutdown_fails_its_pulls_and_frees_the_offer,
    a_pull_outlasts_its_managers_shutdown,
    a_devices_fault_fails_one_pull_and_the_next_works,
];
