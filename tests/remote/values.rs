//! Every kind of value arrives as it left.

use bufferry::{
    ArrayShape, Dimension, DynamicForm, Error, Literal, OwnedLiteral, PINNED_HOST_SPACE, Shape,
    ShapedBuffer, TransferManager, TransferOptions, UNPINNED_HOST_SPACE,
};
use bufferry_remote::{Terms, Ticket};
use fastrand::Rng;

use crate::pair::{KIB, MIB, MIXED, Pair, end_of, holding};
use crate::random;
use crate::support::{filled, in_good_time, outcome, refused, sample, scramble, shape, tuple_of};

fn random_tree(seeded: &mut Rng, depth: usize) -> Shape {
    match seeded.u8(..12) {
        0 => Shape::token(),
        1..=7 if depth > 0 => {
            let children = (0..seeded.usize(..5)).map(|_| random_tree(seeded, depth - 1));
            Shape::tuple(Vec::from_iter(children)).unwrap()
        }
        _ => {
            let elements = if seeded.u8(..8) == 0 { 30_000 } else { 200 };
            random::host_shape(seeded, elements).into()
        }
    }
}

/// The same tree in seeded device layouts and memory spaces.
fn random_layouts(seeded: &mut Rng, host: &Shape) -> Shape {
    let layout = |_: &_, array: &ArrayShape| {
        let array = match array.element_count() {
            ..=200 if !array.dimensions().contains(&0) => random::tiled_shape(seeded, array),
            _ => random::practical_shape(seeded, array),
        };
        let space = seeded.choice([0, 0, 0, 0, PINNED_HOST_SPACE, UNPINNED_HOST_SPACE]).unwrap();
        array.with_layout(array.layout().clone().with_memory_space(space))
    };
    host.try_map_arrays(layout).unwrap()
}

fn random_value(seeded: &mut Rng, host: &Shape) -> OwnedLiteral {
    scramble(OwnedLiteral::zeroed(host).unwrap(), seeded.u64(..))
}

/// Pulls all of `source` over all of `destination`.
fn send_over(pair: &Pair, source: &ShapedBuffer, destination: &mut ShapedBuffer) {
    let offer = pair.offer(source);
    let pull = pair.receiver.pull_into(offer.ticket(), destination, in_good_time()).unwrap();
    outcome(&pull).and_then(|()| end_of(&offer)).unwrap();
}

fn seeded_trees_keep_their_values_and_layouts(pair: &Pair) {
    for seed in 0..40 {
        let seeded = &mut Rng::with_seed(seed);
        let host = random_tree(seeded, 3);
        let (device, value) = (random_layouts(seeded, &host), random_value(seeded, &host));
        let received = pair.send(&holding(pair.sender.manager(), &device, &value));
        assert_eq!(received.shape(), &device, "seed {seed}");
        assert!(pair.read(&received).unwrap() == value, "seed {seed}: {device}");
    }
}

fn seeded_trees_go_into_other_layouts(pair: &Pair) {
    for seed in 100..140 {
        let seeded = &mut Rng::with_seed(seed);
        let host = random_tree(seeded, 3);
        let (from, to) = (random_layouts(seeded, &host), random_layouts(seeded, &host));
        let (value, old) = (random_value(seeded, &host), random_value(seeded, &host));
        let mut destination = match seeded.bool() {
            true => holding(pair.receiver.manager(), &to, &old),
            false => pair.receiver.manager().allocate(&to).unwrap(),
        };
        send_over(pair, &holding(pair.sender.manager(), &from, &value), &mut destination);
        assert!(pair.read(&destination).unwrap() == value, "seed {seed}: {from} to {to}");
    }
}

/// Small leaves share a slab across the large ones between them, and a subtree has only a part of that.
fn seeded_subtrees_of_mixed_sizes_arrive(pair: &Pair) {
    let seeded = &mut Rng::with_seed(7);
    for round in 0..12 {
        let mut lengths = vec![4, 300 * KIB, 4];
        lengths
            .extend((0..round).map(|_| seeded.choice([0, 4, 300, 70 * KIB, 300 * KIB]).unwrap()));
        if round > 0 {
            seeded.shuffle(&mut lengths);
        }
        let layer = Vec::from_iter(lengths.iter().map(|len| format!("u8[{len}]"))).join(", ");
        let (text, from, to) = (tuple_of(3, &format!("({layer})")), round % 3, round / 3 % 3);
        let ((source, value), old) = (pair.source(&text, 1), sample(&text, 2));
        let mut destination = pair.receiver.manager().to_device(&old).unwrap();
        let (offer, part) = (pair.offer(source.view([from]).unwrap()), destination.view_mut([to]));
        let pull = pair.receiver.pull_into(offer.ticket(), part.unwrap(), in_good_time()).unwrap();
        outcome(&pull).and_then(|()| end_of(&offer)).unwrap();
        for layer in 0..3 {
            let wanted = if layer == to { value.subtree(&[from]) } else { old.subtree(&[layer]) };
            assert!(
                pair.read(destination.view([layer]).unwrap()).unwrap() == wanted.unwrap(),
                "{text}"
            );
        }
    }
}

fn with_form(manager: &TransferManager, form: DynamicForm) -> TransferManager {
    let options = TransferOptions::default().dynamic_form(form);
    TransferManager::with_options(manager.device().clone(), options).unwrap()
}

/// A buffer has the form of the manager that allocated it, so all four pairs of forms meet here.
fn dynamic_arrays_cross_between_both_forms(pair: &Pair) {
    use DynamicForm::{Bounded, Compact};
    const TREE: &str = "(u8[<=2,<=3], s4[<=3,<=4]{0,1:T(2,2)E(4)}, f32[<=300,<=100], u16[5,<=9])";
    let (device, seeded) = (shape(TREE), &mut Rng::with_seed(1));
    let mut sized = || {
        let mut value = random_value(seeded, &device.to_host_shape());
        for (leaf, array) in device.leaves().iter().enumerate() {
            let sizes = array.as_array().unwrap().dimension_kinds().map(|kind| match kind {
                Dimension::Bounded(bound) => seeded.usize(..=bound) as i32,
                Dimension::Static(size) => size as i32,
                Dimension::Unbounded => unreachable!(),
            });
            value.set_sizes(&[leaf], &Vec::from_iter(sizes)).unwrap();
        }
        value
    };
    for (from, to) in
        [(Bounded, Bounded), (Bounded, Compact), (Compact, Bounded), (Compact, Compact)]
    {
        for _ in 0..3 {
            let value = sized();
            let source = holding(&with_form(pair.sender.manager(), from), &device, &value);
            assert!(pair.read(&pair.send(&source)).unwrap() == value, "{from:?} to new memory");
            let mut existing = holding(&with_form(pair.receiver.manager(), to), &device, &sized());
            send_over(pair, &source, &mut existing);
            assert!(pair.read(&existing).unwrap() == value, "{from:?} to {to:?}");
        }
    }
}

fn host_memory_spaces_meet_each_other(pair: &Pair) {
    let tree = |space| shape(&format!("(u8[9]{{0:S({space})}}, u8[200000]{{0:S({space})}})"));
    let spaces = [0, PINNED_HOST_SPACE, UNPINNED_HOST_SPACE];
    for (seed, from) in spaces.into_iter().enumerate() {
        let value = sample("(u8[9], u8[200000])", seed as u64);
        let source = holding(pair.sender.manager(), &tree(from), &value);
        assert!(pair.read(&pair.send(&source)).unwrap() == value, "S({from})");
        for to in spaces {
            let mut destination = pair.receiver.manager().allocate(&tree(to)).unwrap();
            send_over(pair, &source, &mut destination);
            assert!(pair.read(&destination).unwrap() == value, "S({from}) to S({to})");
        }
    }
}

fn values_without_bytes_end_on_both_sides(pair: &Pair) {
    let texts = ["()", "token[]", "f32[0]", "((), (token[], u8[3,0]))", "(u8[0], u8[1], token[])"];
    for text in texts {
        let (source, value) = pair.source(text, 1);
        assert_eq!(pair.read(&pair.send(&source)).unwrap(), value, "{text}");
        let mut destination = pair.receiver.manager().allocate(source.shape()).unwrap();
        send_over(pair, &source, &mut destination);
        assert_eq!(pair.read(&destination).unwrap(), value, "{text}");
    }
}

fn a_subtree_goes_into_a_subtree_and_leaves_the_rest(pair: &Pair) {
    let (source, value) = pair.source(&format!("(u8[5], ({MIXED}, f32[]))"), 1);
    let (view, expected) = (source.view([1, 0]).unwrap(), value.subtree(&[1, 0]).unwrap());
    assert!(pair.read(&pair.send(view.clone())).unwrap() == expected);

    let mut model = sample(&format!("(u8[7], {MIXED}, u8[70000])"), 2);
    let mut destination = pair.receiver.manager().to_device(&model).unwrap();
    let (offer, to) = (pair.offer(view), destination.view_mut([1]).unwrap());
    pair.receiver.pull_into(offer.ticket(), to, in_good_time()).unwrap();
    model.subtree_mut(&[1]).unwrap().copy_from(&expected).unwrap();
    assert!(pair.read(&destination).unwrap() == model);
}

/// Where a leaf stops being packed, fills a slot of staging, and needs a second piece.
fn sizes_on_both_sides_of_each_edge_arrive(pair: &Pair) {
    let bytes = random::bytes(&mut Rng::with_seed(1), 16 * MIB + 16);
    let lengths = [64 * KIB, 2 * MIB, 16 * MIB].into_iter().flat_map(|edge| edge - 1..=edge + 1);
    for (start, len) in lengths.enumerate() {
        let value = Literal::array(&bytes[start..][..len], [len]).unwrap();
        let received = pair.send(&pair.sender.manager().to_device(&value).unwrap());
        assert!(pair.read(&received).unwrap() == value, "{len} bytes");
    }
}

fn small_leaves_that_fill_a_slot_or_just_overflow_it_arrive(pair: &Pair) {
    let almost_a_slot = tuple_of(63, "u8[32768]");
    for last in [32 * KIB - 1, 32 * KIB, 32 * KIB + 1] {
        let (source, value) = pair.source(&format!("({almost_a_slot}, u8[{last}], u8[1])"), 1);
        assert!(pair.read(&pair.send(&source)).unwrap() == value, "{last}");
    }
}

fn a_ticket_works_after_a_trip_as_bytes_or_json(pair: &Pair) {
    let (source, value) = pair.source(MIXED, 1);
    let offer = pair.sender.offer(&source, Terms::default().pulls(2)).unwrap();
    let json = serde_json::to_string(offer.ticket()).unwrap();
    let from_bytes = Ticket::from_bytes(offer.ticket().as_bytes()).unwrap();
    for ticket in [from_bytes, serde_json::from_str(&json).unwrap()] {
        assert!(&ticket == offer.ticket());
        assert_eq!((ticket.shape(), ticket.address()), (source.shape(), pair.sender.address()));
        let (buffer, _) = pair.receiver.pull(&ticket, in_good_time()).unwrap();
        assert!(pair.read(&buffer).unwrap() == value);
    }
}

fn another_shape_is_refused_and_uses_up_nothing(pair: &Pair) {
    let (source, value) = pair.source("(f32[4,6], u8[3])", 1);
    let offer = pair.offer(&source);
    let others = ["(f32[6,4], u8[3])", "(s32[4,6], u8[3])", "(f32[4,6], u8[4])", "(f32[4,6])"];
    for text in others.into_iter().chain(["f32[4,6]", "(f32[4,6], (u8[3]))"]) {
        let old = filled(text, 7);
        let mut destination = pair.receiver.manager().to_device(&old).unwrap();
        let pull = pair.receiver.pull_into(offer.ticket(), &mut destination, in_good_time());
        refused!(pull, Error::Mismatch { .. });
        assert_eq!(pair.read(&destination).unwrap(), old);
    }
    assert_eq!(pair.fetch(&offer).unwrap(), value);
}

fn what_cannot_be_offered_or_written_is_refused(pair: &Pair) {
    let (ours, _) = pair.source("u8[4]", 1);
    let mut theirs = pair.receiver.manager().to_device(sample("u8[4]", 2)).unwrap();
    let mut unwritten = pair.sender.manager().allocate(&shape("u8[4]")).unwrap();
    refused!(pair.sender.offer(&unwritten, Terms::default()), Error::Undefined { .. });
    refused!(pair.sender.offer(&theirs, Terms::default()), Error::WrongDevice { .. });
    refused!(pair.sender.offer(&ours, Terms::default().pulls(0)), Error::InvalidUse(_));

    let offer = pair.offer(&ours);
    let pull_into = |to| pair.receiver.pull_into(offer.ticket(), to, in_good_time());
    refused!(pull_into(&mut unwritten), Error::WrongDevice { .. });
    theirs.freeze();
    refused!(pull_into(&mut theirs), Error::ReadOnly { .. });
    assert_eq!(pair.fetch(&offer).unwrap(), sample("u8[4]", 1));
}

crate::cases![ON_EACH_TARGET: fn(&Pair) =
    seeded_trees_keep_their_values_and_layouts,
    seeded_trees_go_into_other_layouts,
    seeded_subtrees_of_mixed_sizes_arrive,
    dynamic_arrays_cross_between_both_forms,
    host_memory_spaces_meet_each_other,
    values_without_bytes_end_on_both_sides,
    a_subtree_goes_into_a_subtree_and_leaves_the_rest,
    sizes_on_both_sides_of_each_edge_arrive,
    small_leaves_that_fill_a_slot_or_just_overflow_it_arrive,
    a_ticket_works_after_a_trip_as_bytes_or_json,
    another_shape_is_refused_and_uses_up_nothing,
    what_cannot_be_offered_or_written_is_refused,
];
