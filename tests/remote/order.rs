//! What waits for what, and where a failure goes.

use std::thread;

use bufferry::{Error, Priority, RemoteError};
use bufferry_remote::Terms;

use crate::pair::{MIXED, Pair, end_of};
use crate::support::{assert_waiting, in_good_time, outcome, refused, sample, shape};

fn leaves_become_ready_in_the_order_of_their_production(pair: &Pair) {
    let value = sample(MIXED, 1);
    let (source, mut producer) = pair.sender.manager().promise(value.shape()).unwrap();
    let offer = pair.offer(&source);
    let (buffer, pull) = pair.start(&offer);
    let mut missing = vec![1, 0, 3, 2];
    while let Some(leaf) = missing.pop() {
        assert_waiting(&buffer.view([leaf]).unwrap().definition_event());
        assert!(pull.status().is_none() && offer.event().status().is_none());
        producer.fill([leaf], value.subtree(&[leaf]).unwrap()).unwrap();
        assert!(
            pair.read(buffer.view([leaf]).unwrap()).unwrap() == value.subtree(&[leaf]).unwrap()
        );
    }
    outcome(&pull).and_then(|()| end_of(&offer)).unwrap();
}

fn a_producers_failure_reaches_each_puller_and_only_its_leaves(pair: &Pair) {
    let value = sample(MIXED, 1);
    let (source, mut producer) = pair.sender.manager().promise(value.shape()).unwrap();
    let offer = pair.sender.offer(&source, Terms::default().pulls(2)).unwrap();
    let early = pair.start(&offer);
    producer.fail([0], "the disk is on fire").unwrap();
    producer.fail([1], "the loss is not a number").unwrap();
    for leaf in [2, 3] {
        producer.fill([leaf], value.subtree(&[leaf]).unwrap()).unwrap();
    }
    for (buffer, pull) in [early, pair.start(&offer)] {
        refused!(outcome(&pull), Error::Remote(RemoteError::Producer(_)));
        let read = |leaf| pair.read(buffer.view([leaf]).unwrap());
        refused!(read(0), Error::Remote(RemoteError::Producer(text)) if text.contains("on fire"));
        refused!(read(1), Error::Remote(RemoteError::Producer(text)) if text.contains("the loss"));
        assert!([2, 3].iter().all(|&it| read(it).unwrap() == value.subtree(&[it]).unwrap()));
    }
    offer.withdraw();
}

fn a_dropped_producer_fails_the_pull(pair: &Pair) {
    let (source, producer) = pair.sender.manager().promise(&shape(MIXED)).unwrap();
    let offer = pair.offer(&source);
    let (_buffer, pull) = pair.start(&offer);
    drop(producer);
    let abandoned = Error::Abandoned.to_string();
    refused!(outcome(&pull), Error::Remote(RemoteError::Producer(text)) if text.contains(&abandoned));
    offer.withdraw();
}

fn many_pull_one_offer_and_one_more_is_refused(pair: &Pair) {
    const PULLS: usize = 24;
    let value = sample(MIXED, 1);
    let (source, mut producer) = pair.sender.manager().promise(value.shape()).unwrap();
    let offer = pair.sender.offer(&source, Terms::default().pulls(PULLS)).unwrap();
    thread::scope(|threads| {
        // The sender is among the pullers.
        for puller in [&pair.receiver, &pair.receiver, &pair.sender].into_iter().cycle().take(PULLS)
        {
            threads.spawn(|| {
                let (buffer, _) = puller.pull(offer.ticket(), in_good_time()).unwrap();
                assert!(puller.manager().from_device(&buffer).unwrap() == value);
            });
        }
        producer.fill([], &value).unwrap();
    });
    end_of(&offer).unwrap();
    refused!(pair.fetch(&offer), Error::Remote(RemoteError::Expired));
}

fn a_pulled_buffer_is_offered_on_before_it_has_landed(pair: &Pair) {
    let value = sample(MIXED, 1);
    let (source, mut producer) = pair.sender.manager().promise(value.shape()).unwrap();
    let (relayed, _) = pair.start(&pair.offer(&source));
    let onward = pair.receiver.offer(&relayed, Terms::default()).unwrap();
    let (back, pull) = pair.sender.pull(onward.ticket(), in_good_time()).unwrap();
    drop((source, relayed));
    assert_waiting(pull.event());
    producer.fill([], &value).unwrap();
    outcome(&pull).unwrap();
    assert!(pair.sender.manager().from_device(&back).unwrap() == value);
}

fn a_write_parks_behind_an_offer_and_a_donation_is_refused(pair: &Pair) {
    let (manager, (mut source, value)) = (pair.sender.manager(), pair.source(MIXED, 1));
    let offer = pair.sender.offer(&source, Terms::default().pulls(2)).unwrap();
    let stream = manager.device().create_stream(Priority::Default).unwrap();
    let mut launch = manager.launch(&stream).unwrap();
    refused!(launch.donate(&mut source), Error::Exported { .. });
    launch.cancel();

    let write = manager.to_device_into(sample(MIXED, 2), &mut source).unwrap();
    for _ in 0..2 {
        assert_waiting(write.event());
        assert!(pair.fetch(&offer).unwrap() == value);
    }
    outcome(&write).unwrap();
    assert!(pair.read(&pair.send(&source)).unwrap() == sample(MIXED, 2));
}

fn a_dropped_source_is_not_reused_while_it_is_offered(pair: &Pair) {
    let (source, value) = pair.source(MIXED, 1);
    let offer = pair.offer(&source);
    source.definition_event().wait().unwrap();
    drop(source);
    let others = [2, 3, 4].map(|seed| pair.source(MIXED, seed).0);
    others.iter().for_each(|other| other.definition_event().wait().unwrap());
    assert!(pair.fetch(&offer).unwrap() == value);
}

fn a_pull_waits_for_the_readers_of_its_destination(pair: &Pair) {
    let (manager, old) = (pair.receiver.manager(), sample(MIXED, 2));
    let mut destination = manager.to_device(&old).unwrap();
    // A standing offer is a reader that lasts as long as we like, and shows what it saw.
    let reader = pair.receiver.offer(&destination, Terms::default()).unwrap();
    let (source, value) = pair.source(MIXED, 1);
    let offer = pair.offer(&source);
    let pull = pair.receiver.pull_into(offer.ticket(), &mut destination, in_good_time()).unwrap();
    let later = manager.from_device_async(&destination);
    assert_waiting(pull.event());

    let (seen, _) = pair.sender.pull(reader.ticket(), in_good_time()).unwrap();
    assert!(pair.sender.manager().from_device(&seen).unwrap() == old);
    assert!(later.wait().unwrap() == value);
}

fn writes_to_one_destination_land_in_their_order(pair: &Pair) {
    let (slow, mut producer) = pair.sender.manager().promise(&shape(MIXED)).unwrap();
    let (quick, value) = pair.source(MIXED, 2);
    let manager = pair.receiver.manager();
    let mut destination = manager.allocate(slow.shape()).unwrap();
    let [first, second] = [&slow, &quick].map(|source| {
        let offer = pair.offer(source);
        pair.receiver.pull_into(offer.ticket(), &mut destination, in_good_time()).unwrap();
        manager.from_device_async(&destination)
    });
    let last = manager.to_device_into(sample(MIXED, 3), &mut destination).unwrap();
    assert_waiting(last.event());
    producer.fill([], sample(MIXED, 1)).unwrap();
    assert!(first.wait().unwrap() == sample(MIXED, 1));
    assert!(second.wait().unwrap() == value);
    assert!(pair.read(&destination).unwrap() == sample(MIXED, 3));
}

crate::cases![ON_EACH_TARGET: fn(&Pair) =
    leaves_become_ready_in_the_order_of_their_production,
    a_producers_failure_reaches_each_puller_and_only_its_leaves,
    a_dropped_producer_fails_the_pull,
    many_pull_one_offer_and_one_more_is_refused,
    a_pulled_buffer_is_offered_on_before_it_has_landed,
    a_write_parks_behind_an_offer_and_a_donation_is_refused,
    a_dropped_source_is_not_reused_while_it_is_offered,
    a_pull_waits_for_the_readers_of_its_destination,
    writes_to_one_destination_land_in_their_order,
];
