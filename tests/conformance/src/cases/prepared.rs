//! Transfers that are planned once, and then given only memory.

use std::mem::ManuallyDrop;
use std::thread;

use bufferry::testing::Call;
use bufferry::{
    BufferView, BufferViewMut, Error, FaultKind, OwnedLiteral, Prepared, Result, ShapedBuffer,
    StreamPolicy, TransferOptions,
};

use crate::rig::Rig;
use crate::support::{
    Pause, assert_waiting, filled, in_good_time, refused, sample, settle, shape, tuple_of,
};

const VALUE: &str = "(u8[100], (token[], f32[0], u16[3,5]), u8[30000])";

fn prepare(rig: &Rig, text: &str) -> Prepared {
    rig.prepare(&shape(text), &shape(text)).unwrap()
}

fn slices(value: &OwnedLiteral) -> Vec<&[u8]> {
    value.leaves().map(|leaf| leaf.bytes()).collect()
}

fn slices_mut(value: &mut OwnedLiteral) -> impl Iterator<Item = &mut [u8]> {
    value.leaves_mut().map(|leaf| leaf.into_bytes())
}

fn upload<'a>(
    prepared: &Prepared,
    value: &OwnedLiteral,
    to: impl Into<BufferViewMut<'a>>,
) -> Result<()> {
    prepared.to_device_into(slices(value), to)
}

fn download<'a>(prepared: &Prepared, from: impl Into<BufferView<'a>>) -> Result<OwnedLiteral> {
    let mut value = OwnedLiteral::zeroed(prepared.host_shape())?;
    prepared.from_device_into(from, slices_mut(&mut value)).map(|()| value)
}

/// Each direction is checked against an unprepared transfer, so that two mistakes cannot cancel.
fn they_agree_with_unprepared_transfers(rig: &Rig) {
    let many = tuple_of(300, "u8[257]");
    for rig in [rig, &rig.with_tiny_staging()] {
        for (host, device) in [
            ("f32[]", "f32[]"),
            ("()", "()"),
            (VALUE, VALUE),
            (&many, &many),
            ("f32[70,90]{0,1}", "f32[70,90]{1,0:T(8,16)}"),
            ("(u4[7], u8[2], s2[3,5])", "(u4[7]{0:E(4)}, u8[2], s2[3,5]{0,1:E(2)})"),
            ("(u8[9], u8[9], u8[9])", "(u8[9]{0:S(5)}, u8[9], u8[9]{0:S(6)})"),
        ] {
            let prepared = rig.prepare(&shape(host), &shape(device)).unwrap();
            let mut buffer = rig.allocate(prepared.device_shape()).unwrap();
            let (first, second, mut back) = (sample(host, 1), sample(host, 2), sample(host, 3));
            assert!(prepared.leaf_sizes().eq(slices(&first).iter().map(|leaf| leaf.len())));

            upload(&prepared, &first, &mut buffer).unwrap();
            rig.from_device_into(&buffer, &mut back.as_literal_mut()).unwrap();
            assert!(back == first, "{device}");
            rig.to_device_into(&second, &mut buffer).unwrap();
            assert!(download(&prepared, &buffer).unwrap() == second, "{device}");
        }
    }
}

/// Leaves that share a block in one buffer lie apart in the next.
fn one_plan_serves_any_buffer_or_view_of_its_shape(rig: &Rig) {
    const PAIR: &str = "(u8[3], u8[5])";
    let (prepared, outer) = (prepare(rig, PAIR), format!("(u8[1], {PAIR}, u8[1])"));
    let mut tree = rig.to_device(&filled(&outer, 9)).unwrap();
    let parts = [rig.produce("u8[3]", 1), rig.produce("u8[5]", 1)];
    let mut joined = ShapedBuffer::tuple(rig.device(), parts).unwrap();
    upload(&prepared, &sample(PAIR, 1), tree.view_mut([1]).unwrap()).unwrap();
    upload(&prepared, &sample(PAIR, 2), &mut joined).unwrap();
    assert_eq!(download(&prepared, tree.view([1]).unwrap()).unwrap(), sample(PAIR, 1));
    assert_eq!(download(&prepared, &joined).unwrap(), sample(PAIR, 2));
    assert_eq!(rig.from_device(&joined).unwrap(), sample(PAIR, 2));
    assert_eq!([0, 2].map(|leaf| rig.device_bytes(tree.view([leaf]).unwrap())), [[9], [9]]);

    let (prepared, mut row) = (prepare(rig, "u8[2]"), rig.produce("u8[5]", 1));
    prepared.to_device_into([&[7, 8][..]], row.view_mut([]).unwrap().bytes(2..4).unwrap()).unwrap();
    assert_eq!(rig.device_bytes(&row), [1, 1, 7, 8, 1]);
    let range = download(&prepared, row.as_view().bytes(3..5).unwrap()).unwrap();
    assert_eq!(slices(&range), [[8, 1]]);
}

fn an_upload_follows_readers_and_ends_its_borrow(rig: &Rig) {
    let (prepared, mut buffer) = (prepare(rig, VALUE), rig.produce(VALUE, 1));
    let pause = Pause::of(&rig.stream);
    let (reader, mut value) = (rig.identity(&rig.stream, &buffer).unwrap(), filled(VALUE, 2));
    upload(&prepared, &value, &mut buffer).unwrap();
    slices_mut(&mut value).for_each(|leaf| leaf.fill(3));
    assert_waiting(&buffer.definition_event());
    pause.release();
    assert!(rig.from_device(&reader).unwrap() == filled(VALUE, 1));
    assert!(rig.from_device(&buffer).unwrap() == filled(VALUE, 2));
}

fn an_upload_parks_behind_a_promise(rig: &Rig) {
    let (mut buffer, mut producer) = rig.promise(&shape(VALUE)).unwrap();
    let reader = rig.from_device_async(&buffer);
    upload(&prepare(rig, VALUE), &sample(VALUE, 2), &mut buffer).unwrap();
    assert_waiting(&buffer.definition_event());
    producer.fill([], sample(VALUE, 1)).unwrap();
    assert!(reader.wait().unwrap() == sample(VALUE, 1));
    assert!(rig.from_device(&buffer).unwrap() == sample(VALUE, 2));
}

fn a_download_waits_for_its_producer_and_delays_no_other_caller(rig: &Rig) {
    let (prepared, pause) = (prepare(rig, VALUE), Pause::of(&rig.stream));
    let (slow, mut other) = (rig.produce(VALUE, 1), rig.allocate(&shape(VALUE)).unwrap());
    thread::scope(|threads| {
        let caller = threads.spawn(|| download(&prepared, &slow));
        settle();
        upload(&prepared, &sample(VALUE, 2), &mut other).unwrap();
        assert!(download(&prepared, &other).unwrap() == sample(VALUE, 2));
        assert!(!caller.is_finished());
        pause.release();
        assert!(caller.join().unwrap().unwrap() == filled(VALUE, 1));
    });
}

fn a_raw_download_returns_at_once_and_guards_its_buffer(rig: &Rig) {
    let (mut buffer, mut producer) = rig.promise(&shape(VALUE)).unwrap();
    // A failed case must not free it under the download.
    let mut back = ManuallyDrop::new(filled(VALUE, 9));
    // SAFETY: `back` is left alone until the transfer has an outcome.
    let transfer =
        unsafe { prepare(rig, VALUE).from_device_into_raw(&buffer, slices_mut(&mut back)) };
    rig.to_device_into(sample(VALUE, 2), &mut buffer).unwrap();
    assert_waiting(transfer.as_ref().unwrap().event());
    producer.fill([], sample(VALUE, 1)).unwrap();
    transfer.unwrap().wait().unwrap();
    assert!(ManuallyDrop::into_inner(back) == sample(VALUE, 1));
}

fn threads_share_one_plan(rig: &Rig) {
    const HOST: &str = "(u8[7], u16[9,11])";
    let device = shape("(u8[7], u16[9,11]{0,1})");
    let prepared = rig.prepare(&shape(HOST), &device).unwrap();
    let rounds = |seeds: std::ops::Range<u64>| {
        let mut buffer = rig.allocate(&device).unwrap();
        for value in seeds.map(|seed| sample(HOST, seed)) {
            upload(&prepared, &value, &mut buffer).unwrap();
            assert_eq!(download(&prepared, &buffer).unwrap(), value);
        }
    };
    thread::scope(|threads| {
        threads.spawn(|| rounds(0..200));
        rounds(200..400);
    });
}

fn shapes_that_cannot_be_planned_are_refused(rig: &Rig) {
    let prepare = |host, device| rig.prepare(&shape(host), &shape(device));
    refused!(prepare("(u8[], u8[2])", "(u8[], u8[3])"), Error::Mismatch { index, .. } if index[..] == [1]);
    assert!(refused!(prepare("u8[<=2]", "u8[<=2]"), Error::InvalidUse(_)).contains("dynamic"));
    refused!(prepare("opaque[]", "opaque[]"), Error::Shape(_));
    refused!(prepare("u8[4]{0:T(2)}", "u8[4]"), Error::Literal(_));
}

fn a_refusal_changes_nothing(rig: &Rig) {
    const PAIR: &str = "(u8[2], u8[2,2])";
    let (prepared, value) = (prepare(rig, PAIR), sample(PAIR, 1));
    let mut buffer = rig.to_device(&value).unwrap();
    for lengths in [&[2][..], &[2, 3], &[2, 4, 1]] {
        let mut leaves: Vec<_> = lengths.iter().map(|&len| vec![9u8; len]).collect();
        let up = prepared.to_device_into(leaves.iter().map(Vec::as_slice), &mut buffer);
        refused!(up, Error::Literal(_));
        let down = prepared.from_device_into(&buffer, leaves.iter_mut().map(Vec::as_mut_slice));
        refused!(down, Error::Literal(_));
        assert!(leaves.concat().iter().all(|&byte| byte == 9));
    }
    let mut relaid = rig.produce("(u8[2], u8[2,2]{0,1})", 1);
    refused!(upload(&prepared, &value, &mut relaid), Error::InvalidUse(_));
    refused!(download(&prepared, &rig.neighbour().produce(PAIR, 1)), Error::WrongDevice { .. });
    refused!(download(&prepared, &rig.allocate(&shape(PAIR)).unwrap()), Error::Undefined { .. });
    assert_eq!(download(&prepared, &buffer).unwrap(), value);

    rig.shutdown(in_good_time()).unwrap();
    refused!(upload(&prepared, &value, &mut buffer), Error::ShutDown);
    refused!(download(&prepared, &buffer), Error::ShutDown);
}

/// Behind a held stream even a host device has to use its streams.
fn a_late_failure_lasts_until_an_overwrite(rig: &Rig) {
    let (rig, probe) = rig.probed();
    let merged = StreamPolicy::Merged(rig.stream.clone());
    let rig = rig.with(TransferOptions::default().stream_policy(merged));
    let (prepared, pause) = (prepare(&rig, VALUE), Pause::of(&rig.stream));
    let mut buffer = rig.allocate(&shape(VALUE)).unwrap();
    probe.inject(Call::Execute, 1, FaultKind::Failed);
    upload(&prepared, &sample(VALUE, 1), &mut buffer).unwrap();
    pause.release();
    refused!(buffer.definition_event().wait(), Error::Copy { .. });
    refused!(download(&prepared, &buffer), Error::Copy { .. });

    upload(&prepared, &sample(VALUE, 2), &mut buffer).unwrap();
    assert!(download(&prepared, &buffer).unwrap() == sample(VALUE, 2));
}

super::cases![
    they_agree_with_unprepared_transfers,
    one_plan_serves_any_buffer_or_view_of_its_shape,
    an_upload_follows_readers_and_ends_its_borrow,
    an_upload_parks_behind_a_promise,
    a_download_waits_for_its_producer_and_delays_no_other_caller,
    a_raw_download_returns_at_once_and_guards_its_buffer,
    threads_share_one_plan,
    shapes_that_cannot_be_planned_are_refused,
    a_refusal_changes_nothing,
    a_late_failure_lasts_until_an_overwrite,
];
