//! Transfers on several lanes, when they fail, are stopped, or have no threads.

use std::time::{Duration, Instant};

use bufferry::testing::{Call, TestBackend};
use bufferry::{DeviceOptions, Error, FaultKind, Literal, LiteralMut, TransferOptions};
use bufferry_backend::runtime::without_new_threads;

use crate::rig::*;

/// Four lanes of 1 KiB chunks, and a definition event for every two.
fn rig(seed: u64) -> Rig {
    let options = TransferOptions::default().threads(4).chunk_bytes(KIB).staging_bytes(32 * KIB);
    Rig::over(TestBackend::discrete_host(0).shuffled(seed), DeviceOptions::default(), options)
}

#[test]
fn each_leaf_is_right_or_failed_whichever_chunk_fails() {
    let (data, leaves) = (pattern(60 * KIB, 1), 20);
    let tree = Literal::tuple(data.chunks(3 * KIB).map(row)).unwrap();
    for (call, nth) in [Call::Enqueue, Call::Execute]
        .into_iter()
        .flat_map(|call| (1..=60).map(move |nth| (call, nth)))
    {
        let rig = rig(nth);
        rig.backend.inject(call, nth, FaultKind::Failed);
        let buffer = rig.to_device(&tree).unwrap();
        assert!(matches!(buffer.definition_event().wait(), Err(Error::Copy { .. })));
        let is_right = |leaf: &usize| match rig.from_device(buffer.view([*leaf]).unwrap()) {
            Ok(literal) => {
                assert!(bytes_of(&literal) == data[leaf * 3 * KIB..][..3 * KIB], "{call:?} {nth}");
                true
            }
            Err(_) => false,
        };
        assert!((0..leaves).filter(is_right).count() < leaves);

        let buffer = rig.holding(&data);
        rig.backend.inject(call, nth, FaultKind::Failed);
        assert!(matches!(rig.from_device(&buffer), Err(Error::Copy { .. })));
        assert!(rig.read(&buffer) == data && rig.stats().lanes_woken > 0);
    }
}

#[test]
fn lanes_change_layouts_both_ways() {
    let (rig, data) = (rig(1), pattern(190 * 333, 1));
    let literal = Literal::array(&data, [190, 333]).unwrap();
    for layout in ["{0,1}", "{1,0:T(8,128)}", "{0,1:T(8,128)(4,1)}"] {
        let (mut buffer, mut back) =
            (rig.allocate(&shape(&format!("u8[190,333]{layout}"))).unwrap(), vec![0; data.len()]);
        rig.to_device_into(&literal, &mut buffer).unwrap();
        rig.from_device_into(&buffer, &mut LiteralMut::array(&mut back, [190, 333]).unwrap())
            .unwrap();
        assert!(back == data, "{layout}");
    }
    assert!(rig.stats().lanes_woken > 0);
}

#[test]
fn no_lane_writes_a_destination_after_its_deadline() {
    let (rig, data) = (rig(1), pattern(MIB, 1));
    let (buffer, mut back) = (rig.holding(&data), vec![0u8; MIB]);
    let mut late = 0;
    for micros in (0..4000).step_by(200) {
        let soon = rig.with_deadline(Instant::now() + Duration::from_micros(micros));
        let result =
            soon.from_device_into(&buffer, &mut LiteralMut::array(&mut back, [MIB]).unwrap());
        assert!(matches!(result, Ok(()) | Err(Error::TimedOut)), "{result:?}");
        late += usize::from(result.is_err());
        back.fill(0);
        assert!(rig.read(buffer.as_view().bytes(0..64 * KIB).unwrap()) == data[..64 * KIB]);
        assert!(back.iter().all(|byte| *byte == 0));
    }
    assert!(late > 0);
}

#[test]
fn lanes_leave_a_transfer_that_is_held_up_and_come_back_to_it() {
    let (rig, data) = (rig(1), pattern(256 * KIB, 1));
    let hold = rig.backend.hold_next();
    let held = rig
        .to_device(bufferry::Source::owned(data.clone(), |data| Ok(row(data))).unwrap())
        .unwrap();
    // Until its first copy, the hold could still catch the upload below.
    eventually(|| rig.stats().lanes_woken == 3 && rig.backend.counters().bytes_uploaded > 0);
    eventually(|| (rig.holding(&data), rig.stats().lanes_woken).1 > 3);
    let woken = rig.stats().lanes_woken;
    hold.release();
    held.definition_event().wait().unwrap();
    assert!(rig.stats().lanes_woken > woken && rig.read(&held) == data);
}

#[test]
fn the_caller_does_it_all_if_no_lane_can_be_started() {
    let (rig, data) = (rig(1), pattern(64 * KIB, 1));
    // The test backend's streams need their threads, and keep them for a while.
    assert_eq!(rig.read(&rig.holding(&[1])), [1]);
    assert!(without_new_threads(|| rig.read(&rig.holding(&data))) == data);
    assert_eq!(rig.stats().lanes_woken, 0);
}
