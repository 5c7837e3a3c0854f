//! One ticket for the views of several buffers, and one pull into several.

use bufferry::{Error, Literal, Region, RemoteError, ShapedBuffer};
use bufferry_remote::Terms;

use crate::pair::{MIXED, Pair, end_of, holding};
use crate::support::{
    assert_waiting, in_good_time, outcome, put, refused, sample, shape, shuffled, tuple_of,
};

fn one_requests_pages_cross_from_each_layer_to_each_layer(pair: &Pair) {
    let layers = ["u8[16,70000]", "u8[16,40]", "u8[16,5000]", "u8[16,70000]"];
    let (from, to) = (shuffled(5, 16, 1), shuffled(5, 16, 2));
    let sources = Vec::from_iter((0..).zip(layers).map(|(seed, text)| pair.source(text, seed)));
    let mut models = layers.map(|text| sample(text, 9));
    let mut caches = models.each_ref().map(|old| pair.receiver.manager().to_device(old).unwrap());

    let pages = sources.iter().map(|(cache, _)| cache.region(&from).unwrap());
    let offer = pair.sender.offer_all(pages, Terms::default()).unwrap();
    assert_eq!(offer.ticket().shape(), &shape("(u8[5,70000], u8[5,40], u8[5,5000], u8[5,70000])"));
    let pages = caches.iter_mut().map(|cache| cache.region_mut(&to).unwrap());
    let pull = pair.receiver.pull_into_all(offer.ticket(), pages, in_good_time()).unwrap();
    outcome(&pull).and_then(|()| end_of(&offer)).unwrap();
    for (layer, (_, value)) in sources.iter().enumerate() {
        put(&mut models[layer], &to, &value.as_literal().region(&from).unwrap());
        assert!(pair.read(&caches[layer]).unwrap() == models[layer], "layer {layer}");
    }
}

fn two_regions_of_one_buffer_are_offered_and_written_together(pair: &Pair) {
    let (source, value) = pair.source("u8[4,70000]", 1);
    let mut destination = pair.receiver.manager().allocate_zeroed(source.shape()).unwrap();
    let halves = [Region::indices(0, [3, 0]), Region::slice(0, 1..3)];
    let views = halves.iter().map(|half| source.region(half).unwrap());
    let offer = pair.sender.offer_all(views, Terms::default()).unwrap();
    let views = destination.view_mut([]).unwrap().split(&halves).unwrap();
    pair.receiver.pull_into_all(offer.ticket(), views, in_good_time()).unwrap();
    assert!(pair.read(&destination).unwrap() == value);
}

fn the_two_sides_may_group_the_leaves_differently(pair: &Pair) {
    let sent = [MIXED, "token[]", "(f32[3,4], u8[0])"].map(|text| pair.source(text, 1));
    let views = sent.iter().map(|(source, _)| source.as_view());
    let offer = pair.sender.offer_all(views, Terms::default().pulls(2)).unwrap();
    let whole = Literal::tuple(sent.iter().map(|(_, value)| value.as_literal())).unwrap();
    assert!(pair.fetch(&offer).unwrap() == whole);

    let texts = [
        "u8[100]",
        "()",
        "(f32[50000], (s16[7,9]{0,1}))",
        "(u8[300000], token[], f32[3,4], u8[0])",
    ];
    let mut buffers = texts.map(|text| pair.receiver.manager().allocate(&shape(text)).unwrap());
    let views = buffers.iter_mut().map(Into::into);
    outcome(&pair.receiver.pull_into_all(offer.ticket(), views, in_good_time()).unwrap()).unwrap();
    let received = Vec::from_iter(buffers.iter().flat_map(|buffer| leaves(pair, buffer)));
    let indices = (0..whole.shape().leaf_count()).map(|it| whole.shape().leaf_index(it).unwrap());
    assert_eq!(received.len(), indices.len());
    for (value, index) in received.into_iter().zip(indices) {
        assert!(value == whole.subtree(&index).unwrap(), "leaf {index}");
    }
}

fn leaves(pair: &Pair, buffer: &ShapedBuffer) -> Vec<bufferry::OwnedLiteral> {
    let indices = (0..buffer.shape().leaf_count()).map(|it| buffer.shape().leaf_index(it).unwrap());
    indices.map(|index| pair.read(buffer.view(&*index).unwrap()).unwrap()).collect()
}

fn small_buffers_travel_together(pair: &Pair) {
    let sent = Vec::from_iter((0..100).map(|seed| pair.source("u8[256]", seed)));
    sent.iter().for_each(|(source, _)| source.definition_event().wait().unwrap());
    let views = sent.iter().map(|(source, _)| source.as_view());
    let offer = pair.sender.offer_all(views, Terms::default()).unwrap();
    assert_eq!(offer.ticket().shape(), &shape(&tuple_of(100, "u8[256]")));
    let before = pair.receiver.stats().reads;
    let whole = Literal::tuple(sent.iter().map(|(_, value)| value.as_literal())).unwrap();
    assert!(pair.fetch(&offer).unwrap() == whole);
    assert_eq!(pair.receiver.stats().reads - before, 1);
}

fn each_buffer_is_held_and_ready_by_itself(pair: &Pair) {
    let (mut ready, value) = pair.source("u8[100]", 1);
    let (late, mut producer) = pair.sender.manager().promise(ready.shape()).unwrap();
    let offer = pair.sender.offer_all([late.as_view(), ready.as_view()], Terms::default()).unwrap();
    let write = pair.sender.manager().to_device_into(sample("u8[100]", 2), &mut ready).unwrap();
    let (buffer, pull) = pair.start(&offer);
    assert_eq!(pair.read(buffer.view([1]).unwrap()).unwrap(), value);
    assert_waiting(write.event());
    producer.fail([], "it never came").unwrap();
    refused!(outcome(&pull), Error::Remote(RemoteError::Producer(_)));
    offer.withdraw();
    outcome(&write).unwrap();
}

fn a_refusal_of_one_view_changes_none_of_the_others(pair: &Pair) {
    let (sender, receiver) = (pair.sender.manager(), pair.receiver.manager());
    let (mut source, value) = pair.source("(u8[4], u8[5])", 1);
    let unwritten = sender.allocate(&shape("u8[4]")).unwrap();
    let offer = pair.sender.offer_all([source.as_view(), unwritten.as_view()], Terms::default());
    refused!(offer, Error::Undefined { .. });
    outcome(&sender.to_device_into(&value, &mut source).unwrap()).unwrap();

    let (offer, old) = (pair.offer(&source), sample("u8[4]", 2));
    let mut first = receiver.to_device(&old).unwrap();
    let mut pull_with = |second: Option<&mut ShapedBuffer>| {
        let views = [&mut first].into_iter().map(Into::into).chain(second.map(Into::into));
        pair.receiver.pull_into_all(offer.ticket(), views, in_good_time())
    };
    let zeros =
        |manager: &bufferry::TransferManager, text| manager.allocate_zeroed(&shape(text)).unwrap();
    let mut frozen = zeros(receiver, "u8[5]");
    frozen.freeze();
    refused!(pull_with(None), Error::InvalidUse(_));
    refused!(pull_with(Some(&mut zeros(receiver, "(u8[5], u8[5])"))), Error::InvalidUse(_));
    refused!(pull_with(Some(&mut zeros(receiver, "u8[6]"))), Error::Mismatch { index, .. } if index[..] == [1]);
    refused!(pull_with(Some(&mut zeros(sender, "u8[5]"))), Error::WrongDevice { .. });
    refused!(pull_with(Some(&mut frozen)), Error::ReadOnly { .. });
    assert_eq!(pair.read(&first).unwrap(), old);
    assert_eq!(pair.fetch(&offer).unwrap(), value);
}

fn no_views_make_an_empty_tuple(pair: &Pair) {
    let offer = pair.sender.offer_all([], Terms::default()).unwrap();
    assert_eq!(offer.ticket().shape(), &shape("()"));
    let pull = pair.receiver.pull_into_all(offer.ticket(), [], in_good_time()).unwrap();
    outcome(&pull).and_then(|()| end_of(&offer)).unwrap();
}

/// Each leaf in another layout has a temporary buffer and a copy of its own.
fn leaves_in_other_layouts_land_fail_and_are_cancelled_one_by_one(pair: &Pair) {
    const TREE: &str = "(f32[200,100], f32[3,4], f32[200,100], f32[200,100])";
    let (value, old) = (sample(TREE, 1), sample(TREE, 2));
    let (source, mut producer) = pair.sender.manager().promise(value.shape()).unwrap();
    let device = shape("(f32[200,100]{0,1}, f32[3,4]{0,1}, f32[200,100]{0,1}, f32[200,100])");
    let (offer, mut destination) =
        (pair.offer(&source), holding(pair.receiver.manager(), &device, &old));
    let pull = pair.receiver.pull_into(offer.ticket(), &mut destination, in_good_time()).unwrap();
    let read = |leaf| pair.read(destination.view([leaf]).unwrap());
    producer.fill([0], value.subtree(&[0]).unwrap()).unwrap();
    assert!(read(0).unwrap() == value.subtree(&[0]).unwrap());
    producer.fail([1], "no such tensor").unwrap();
    refused!(read(1), Error::Remote(RemoteError::Producer(text)) if text.contains("no such tensor"));
    assert_waiting(pull.event());
    pull.cancel();
    refused!(outcome(&pull), Error::Remote(RemoteError::Producer(_)) | Error::Cancelled);
    for leaf in [2, 3] {
        assert!(read(leaf).unwrap() == old.subtree(&[leaf]).unwrap(), "leaf {leaf}");
    }
    offer.withdraw();
}

crate::cases![ON_EACH_TARGET: fn(&Pair) =
    one_requests_pages_cross_from_each_layer_to_each_layer,
    two_regions_of_one_buffer_are_offered_and_written_together,
    the_two_sides_may_group_the_leaves_differently,
    small_buffers_travel_together,
    each_buffer_is_held_and_ready_by_itself,
    a_refusal_of_one_view_changes_none_of_the_others,
    no_views_make_an_empty_tuple,
    leaves_in_other_layouts_land_fail_and_are_cancelled_one_by_one,
];
