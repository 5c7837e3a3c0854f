//! Whole trees from buffer to buffer: on one device, between peers, or through the host.

use std::sync::mpsc;

use bufferry::testing::Call;
use bufferry::{Error, Fault, FaultKind, Op, Operation, Route, ShapedBuffer, TransferOptions};

use crate::rig::Rig;
use crate::support::{Pause, assert_silent, assert_waiting, filled, refused, sample, shape};

const TREE: &str = "(u8[256], (token[], f32[0], (u16[128], u8[300000])), ())";
const TREE_BYTES: u64 = 300_512;

fn copied_by(rig: &Rig, route: Route) -> u64 {
    rig.stats().traffic(Operation::DeviceToDevice, route).bytes
}

#[track_caller]
fn assert_arrived(rig: &Rig, copy: bufferry::Result<ShapedBuffer>) {
    assert!(rig.from_device(&copy.unwrap()).unwrap() == sample(TREE, 1));
}

fn on_one_device(rig: &Rig) {
    assert_arrived(rig, rig.copy(&rig.to_device(&sample(TREE, 1)).unwrap()).to(rig));
    assert_eq!(copied_by(rig, Route::OnDevice), TREE_BYTES);
}

fn to_a_neighbour_directly_where_it_can(rig: &Rig) {
    let other = rig.neighbour();
    assert_arrived(&other, rig.copy(&rig.to_device(&sample(TREE, 1)).unwrap()).to(&other));
    let are_peers = other.device().can_copy_from(rig.device());
    assert_eq!(copied_by(rig, if are_peers { Route::Peer } else { Route::Relayed }), TREE_BYTES);
}

fn to_and_from_every_other_backend(rig: &Rig) {
    let here = rig.to_device(&sample(TREE, 1)).unwrap();
    for other in rig.strangers() {
        let there = rig.copy(&here).to(&other).unwrap();
        assert_arrived(rig, other.copy(&there).to(rig));
    }
}

fn a_relay_stays_within_the_staging_of_both_sides(rig: &Rig) {
    let options = TransferOptions::default().staging_bytes(64 << 10);
    let (from, to) = (rig.with(options), rig.neighbour().with_tiny_staging());
    assert_arrived(&to, from.copy(&from.to_device(&sample(TREE, 1)).unwrap()).relayed().to(&to));
    let stats = from.stats();
    assert_eq!(copied_by(&from, Route::Relayed), TREE_BYTES);
    assert!(stats.download_staging.peak_pinned <= 32 << 10);
    assert_eq!(stats.device.host.allocations + stats.device.pinned.allocations, 0, "no temporary");
}

fn on_a_stream_of_either_device(rig: &Rig) {
    let (mut other, source) =
        (rig.logical(Default::default()), rig.to_device(&sample(TREE, 1)).unwrap());
    if !other.device().can_copy_from(rig.device()) {
        // A relay uses no stream of the caller's, so such a backend has only its own device to try.
        other = rig.with(TransferOptions::default());
    }
    for stream in [&rig.stream, &other.stream] {
        let pause = Pause::of(stream);
        let copy = rig.copy(&source).on(stream).to(&other);
        assert_waiting(&copy.as_ref().unwrap().definition_event());
        pause.release();
        assert_arrived(&other, copy);
    }
    refused!(rig.copy(&source).on(&rig.neighbour().stream).to(&other), Error::WrongDevice { .. });
}

fn a_copy_waits_for_work_on_its_destination_and_only_that(rig: &Rig) {
    let (other, source) = (rig.neighbour(), rig.to_device(&sample(TREE, 1)).unwrap());
    let pause = Pause::of(&other.stream);
    let mut busy = other.produce(TREE, 9);
    assert_waiting(rig.copy(&source).over(&other, &mut busy).unwrap().event());
    assert_arrived(&other, rig.copy(&source).to(&other));
    assert_waiting(&busy.definition_event());
    pause.release();
    assert_arrived(&other, Ok(busy));
}

fn a_tree_has_one_completion(rig: &Rig) {
    let (other, (sender, calls)) = (rig.neighbour(), mpsc::channel());
    let (source, mut producer) = rig.promise(&shape("(u8[5], u8[5])")).unwrap();
    let mut copy = other.allocate(source.shape()).unwrap();
    rig.copy(&source).over(&other, &mut copy).unwrap().on_ready(move |done| _ = sender.send(done));
    producer.fill([0], filled("u8[5]", 1)).unwrap();
    assert_silent(&calls);
    producer.fill([1], filled("u8[5]", 1)).unwrap();
    assert!(matches!(calls.iter().collect::<Vec<_>>()[..], [Ok(())]));
}

fn layouts_may_differ_but_not_shapes(rig: &Rig) {
    let (other, value) = (rig.neighbour(), sample("(f32[3,5], u4[7], u8[2])", 1));
    let source = rig.to_device(&value).unwrap();
    let mut copy = other.allocate(&shape("(f32[3,5]{0,1:T(2,2)}, u4[7], u8[2])")).unwrap();
    rig.copy(&source).over(&other, &mut copy).unwrap();
    refused!(rig.copy(source.view([2]).unwrap()).over(&other, &mut copy), Error::Mismatch { .. });
    assert_eq!(other.from_device(&copy).unwrap(), value);
}

fn a_registered_function_does_the_copying(rig: &Rig) {
    let (other, platform) = (rig.logical(Default::default()), rig.device().info().platform);
    let (source, stream) = (rig.to_device(&sample(TREE, 1)).unwrap(), other.new_stream());
    // SAFETY: the copies cover every range, and the event follows them.
    unsafe {
        rig.register_copy(platform, platform, move |_, _, ranges| {
            let ops: Vec<_> = ranges
                .iter()
                .map(|range| Op::Copy { from: range.from, to: range.to, len: range.len })
                .collect();
            Ok(Some(stream.submit(&Default::default(), &ops).unwrap()))
        });
    }
    assert_arrived(&other, rig.copy(&source).to(&other));
    assert_eq!(copied_by(rig, Route::Registered), TREE_BYTES);

    let broken = Fault::new(FaultKind::Failed, "the link is down");
    // SAFETY: the function touches nothing, and fails.
    unsafe { rig.register_copy(platform, platform, move |_, _, _| Err(broken.clone())) };
    let copy = rig.copy(&source).to(&other).unwrap();
    assert!(refused!(other.from_device(&copy), Error::Copy { .. }).contains("the link is down"));
}

fn an_opaque_leaf_is_refused_by_name(rig: &Rig) {
    let (other, source) = (rig.neighbour(), rig.allocate(&shape("(u8[], opaque[])")).unwrap());
    let message = refused!(rig.copy(&source).to(&other), Error::NotCopyable { .. });
    for part in ["{1}", "opaque", &rig.device().to_string(), &other.device().to_string()] {
        assert!(message.contains(part), "{message}");
    }
    assert_eq!(other.stats().device.memory.allocations, 0);
}

fn a_failed_copy_spares_its_source(rig: &Rig) {
    let (rig, probe) = rig.probed();
    let source = rig.to_device(&sample(TREE, 1)).unwrap();
    source.definition_event().wait().unwrap();
    probe.inject(Call::Enqueue, 2, FaultKind::Failed);
    let copy = rig.copy(&source).to(&rig).unwrap();
    refused!(rig.from_device(&copy), Error::Copy { index, .. } if index[..] == [1, 2, 1]);
    assert_arrived(&rig, Ok(source));
}

super::cases![
    on_one_device,
    to_a_neighbour_directly_where_it_can,
    to_and_from_every_other_backend,
    a_relay_stays_within_the_staging_of_both_sides,
    on_a_stream_of_either_device,
    a_copy_waits_for_work_on_its_destination_and_only_that,
    a_tree_has_one_completion,
    layouts_may_differ_but_not_shapes,
    a_registered_function_does_the_copying,
    an_opaque_leaf_is_refused_by_name,
    a_failed_copy_spares_its_source,
];
