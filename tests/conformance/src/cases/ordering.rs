//! Held streams prove what waits for what, and what does not.

use bufferry::{Operation, TransferOptions};

use crate::rig::Rig;
use crate::support::{Pause, assert_waiting, filled, in_good_time, sample, shape, tuple_of};

const VALUE: &str = "(u8[100], u8[300000])";

fn a_read_waits_for_its_producer(rig: &Rig) {
    let pause = Pause::of(&rig.stream);
    let buffer = rig.produce(VALUE, 7);
    let (download, copy) = (rig.from_device_async(&buffer), rig.copy(&buffer).to(rig).unwrap());
    let launched = rig.identity(&rig.new_stream(), &buffer).unwrap();
    for event in [download.event(), &copy.definition_event(), &launched.definition_event()] {
        assert_waiting(event);
    }
    pause.release();
    for value in [download.wait(), rig.from_device(&copy), rig.from_device(&launched)] {
        assert!(value.unwrap() == filled(VALUE, 7));
    }
}

fn a_write_waits_for_its_readers(rig: &Rig) {
    let mut buffer = rig.to_device(&filled(VALUE, 1)).unwrap();
    let pause = Pause::of(&rig.stream);
    let reader = rig.identity(&rig.stream, &buffer).unwrap();
    assert_waiting(rig.to_device_into(filled(VALUE, 2), &mut buffer).unwrap().event());
    pause.release();
    assert!(rig.from_device(&reader).unwrap() == filled(VALUE, 1));
    assert!(rig.from_device(&buffer).unwrap() == filled(VALUE, 2));
}

fn a_write_waits_for_the_write_before_it(rig: &Rig) {
    let pause = Pause::of(&rig.stream);
    let mut buffer = rig.produce(VALUE, 1);
    assert_waiting(rig.to_device_into(filled(VALUE, 2), &mut buffer).unwrap().event());
    pause.release();
    assert!(rig.from_device(&buffer).unwrap() == filled(VALUE, 2));
}

fn dropped_memory_is_not_reused_under_a_reader(rig: &Rig) {
    let buffer = rig.to_device(&filled(VALUE, 1)).unwrap();
    let pause = Pause::of(&rig.stream);
    let reader = rig.identity(&rig.stream, &buffer).unwrap();
    drop(buffer);
    let next = rig.to_device(&filled(VALUE, 2)).unwrap();
    next.definition_event().wait_deadline(in_good_time()).unwrap();
    assert_waiting(&reader.definition_event());
    pause.release();
    assert!(rig.from_device(&reader).unwrap() == filled(VALUE, 1));
}

fn staging_is_not_refilled_under_a_copy(rig: &Rig) {
    let (rig, probe) = rig.probed();
    let (rig, value) = (rig.with_tiny_staging(), sample("u8[20000]", 1));
    let pause = Pause::from(probe.hold_all());
    let buffer = rig.to_device(sample("u8[20000]", 1)).unwrap();
    if rig.is_discrete() {
        assert_waiting(&buffer.definition_event());
    }
    pause.release();
    assert!(rig.from_device(&buffer).unwrap() == value);
}

fn each_leaf_has_its_own_event(rig: &Rig) {
    let pause = Pause::of(&rig.stream);
    let parts = [rig.produce("u8[5]", 1), rig.to_device(&filled("u8[5]", 2)).unwrap()];
    let buffer = bufferry::ShapedBuffer::tuple(rig.device(), parts).unwrap();
    assert_eq!(rig.from_device(buffer.view([1]).unwrap()).unwrap(), filled("u8[5]", 2));
    assert_waiting(&buffer.view([0]).unwrap().definition_event());
    pause.release();
}

fn a_slow_producer_starves_nobody(rig: &Rig) {
    let rig = rig.with(TransferOptions::default().staging_bytes(64 << 10).pooled_streams(2));
    let pause = Pause::of(&rig.stream);
    let slow = rig.produce("u8[5000]", 1);
    let stuck: Vec<_> = (0..50).map(|_| rig.from_device_async(&slow)).collect();

    let value = sample(&tuple_of(10, "u8[30000]"), 2);
    assert!(rig.from_device(&rig.to_device(&value).unwrap()).unwrap() == value);
    assert_waiting(stuck[0].event());
    pause.release();
    stuck.into_iter().for_each(|stuck| assert!(stuck.wait().unwrap() == filled("u8[5000]", 1)));
}

fn empty_values_keep_their_order_and_copy_nothing(rig: &Rig) {
    let pause = Pause::of(&rig.stream);
    let mut launch = rig.launch(&rig.stream).unwrap();
    launch.output(&shape("(token[], f32[0])")).unwrap();
    // SAFETY: the output has no bytes to write.
    let effects = unsafe { launch.commit() }.unwrap().remove(0);
    let download = rig.from_device_async(&effects);
    assert_waiting(download.event());
    let unrelated = rig.to_device(&sample("f32[0]", 1)).unwrap();
    unrelated.definition_event().wait_deadline(in_good_time()).unwrap();
    pause.release();
    download.wait().unwrap();
    let stats = rig.stats();
    assert_eq!(
        stats.total(Operation::ToDevice).copies + stats.total(Operation::FromDevice).copies,
        0
    );
}

super::cases![
    a_read_waits_for_its_producer,
    a_write_waits_for_its_readers,
    a_write_waits_for_the_write_before_it,
    dropped_memory_is_not_reused_under_a_reader,
    staging_is_not_refilled_under_a_copy,
    each_leaf_has_its_own_event,
    a_slow_producer_starves_nobody,
    empty_values_keep_their_order_and_copy_nothing,
];
