//! Pages, windows and slices on either side. What lies between a destination's runs stays as it was.

use bufferry::{Error, Region};
use bufferry_remote::Terms;
use fastrand::Rng;

use crate::pair::{Pair, end_of, holding};
use crate::support::{
    assert_waiting, in_good_time, outcome, put, refused, sample, shape, shuffled,
};

/// An array's device shape, and a part of it.
type Place<'a> = (&'a str, &'a Region);

/// Sends one region to new memory and to another region, and compares both with a model on the host.
fn check(pair: &Pair, (from_text, from): Place<'_>, (to_text, to): Place<'_>) {
    let case = format!("{from:?} of {from_text} to {to:?} of {to_text}");
    let [(source, value), (mut destination, mut model)] =
        [(&pair.sender, from_text, 1), (&pair.receiver, to_text, 2)].map(|(side, text, seed)| {
            let value = sample(&shape(text).to_host_shape().to_string(), seed);
            (holding(side.manager(), &shape(text), &value), value)
        });
    let expected = value.as_literal().region(from).unwrap();
    let offer = pair.sender.offer(source.region(from).unwrap(), Terms::default().pulls(2)).unwrap();
    assert!(pair.fetch(&offer).expect(&case) == expected, "{case}");

    let region = destination.region_mut(to).unwrap();
    let pull = pair.receiver.pull_into(offer.ticket(), region, in_good_time()).expect(&case);
    outcome(&pull).and_then(|()| end_of(&offer)).expect(&case);
    put(&mut model, to, &expected);
    assert!(pair.read(&destination).unwrap() == model, "{case}");
}

fn pages_are_gathered_and_scattered(pair: &Pair) {
    // Short pages, those around the 4 KiB at which runs go as they are, and long ones.
    for (page, pages) in [(24, 50), (512, 200), (4095, 20), (4096, 20), (100_000, 4)] {
        let cache = format!("u8[{},{page}]", 2 * pages);
        let (list, other) = (shuffled(pages, 2 * pages, 1), shuffled(pages, 2 * pages, 2));
        let solid = Region::slice(0, 1..pages + 1);
        for (from, to) in [(&list, &solid), (&solid, &list), (&list, &other)] {
            check(pair, (&cache, from), (&cache, to));
        }
    }
}

/// The runs of the two sides end at different places, or are long on one side only.
fn runs_of_different_lengths_meet(pair: &Pair) {
    let layers = ("u8[3,8,8192]", &Region::indices(1, [5, 0, 3, 6]));
    let halves = ("u8[3,8,8192]", &Region::slice(1, 2..6));
    let every_other = ("u8[3,4,16384]", &Region::window([0, 0, 1], [3, 4, 8192], [1, 1, 2]));
    for from in [layers, halves, every_other] {
        for to in [layers, halves, every_other] {
            check(pair, from, to);
        }
    }
}

fn a_page_may_be_offered_twice_in_one_list(pair: &Pair) {
    for cache in ["u8[4,16]", "u8[4,70000]"] {
        check(pair, (cache, &Region::indices(0, [3, 3, 0])), (cache, &Region::slice(0, 0..3)));
    }
}

/// A piece is at most 16 MiB, and a slot of staging 2 MiB. Neither is a whole number of these pages.
fn pages_straddle_the_end_of_a_piece(pair: &Pair) {
    let cache = "u8[19,1000001]";
    check(pair, (cache, &shuffled(18, 19, 1)), (cache, &shuffled(18, 19, 2)));
}

fn seeded_windows_go_between_layouts(pair: &Pair) {
    let layouts =
        ["f32[40,48]", "f32[40,48]{0,1}", "f32[40,48]{1,0:T(8,16)}", "f32[40,48]{1,0:S(5)}"];
    let seeded = &mut Rng::with_seed(1);
    for (from, to) in layouts.into_iter().flat_map(|from| layouts.map(|to| (from, to))) {
        let sizes = [seeded.usize(..=20), seeded.usize(1..=24)];
        let mut window = |text: &str| {
            // A tiled array is cut only between its tiles.
            if text.contains('T') {
                return Region::window([8, 16], sizes, [1, 1]);
            }
            let steps = [seeded.usize(1..=2), seeded.usize(1..=2)];
            Region::window([seeded.usize(..2), seeded.usize(..2)], sizes, steps)
        };
        check(pair, (from, &window(from)), (to, &window(to)));
    }
}

fn only_the_offered_pages_are_held(pair: &Pair) {
    let (mut cache, value) = pair.source("u8[4,70000]", 1);
    let (offered, free) = (Region::indices(0, [2, 0]), Region::indices(0, [1, 3]));
    let offer = pair.offer(cache.region(&offered).unwrap());
    let mut write = |region| {
        let to = cache.region_mut(region).unwrap();
        pair.sender.manager().to_device_into(sample("u8[2,70000]", 2), to).unwrap()
    };
    let (parked, beside) = (write(&offered), write(&free));
    outcome(&beside).unwrap();
    assert_waiting(parked.event());
    assert!(pair.fetch(&offer).unwrap() == value.as_literal().region(&offered).unwrap());
    outcome(&parked).unwrap();
}

fn a_failed_pull_spoils_only_its_own_pages(pair: &Pair) {
    let (source, mut producer) = pair.sender.manager().promise(&shape("u8[2,70000]")).unwrap();
    let old = sample("u8[4,70000]", 1);
    let mut cache = pair.receiver.manager().to_device(&old).unwrap();
    let (pulled, others) = (Region::indices(0, [2, 0]), Region::indices(0, [1, 3]));
    let (offer, to) = (pair.offer(&source), cache.region_mut(&pulled).unwrap());
    let pull = pair.receiver.pull_into(offer.ticket(), to, in_good_time()).unwrap();
    let others_are_intact = || {
        let others_now = pair.read(cache.region(&others).unwrap()).unwrap();
        others_now == old.as_literal().region(&others).unwrap()
    };
    assert!(others_are_intact());
    producer.fail([], "no such page").unwrap();
    refused!(outcome(&pull), Error::Remote(_));
    refused!(pair.read(cache.region(&pulled).unwrap()), Error::Remote(_));
    assert!(others_are_intact());
    offer.withdraw();
}

crate::cases![ON_EACH_TARGET: fn(&Pair) =
    pages_are_gathered_and_scattered,
    runs_of_different_lengths_meet,
    a_page_may_be_offered_twice_in_one_list,
    pages_straddle_the_end_of_a_piece,
    seeded_windows_go_between_layouts,
    only_the_offered_pages_are_held,
    a_failed_pull_spoils_only_its_own_pages,
];
