//! Behind unfinished work, nothing is queued for which CUDA would make the caller wait.

use bufferry::testing::{Call, Hold, TestBackend};
use bufferry::{DeviceOptions, FaultKind, HostBackend, Literal, ShapedBuffer, TransferOptions};

use crate::rig::*;

/// A buffer whose upload is on its stream, and stays there.
fn held(rig: &Rig, literal: Literal<'_>) -> (ShapedBuffer, Hold) {
    let hold = rig.backend.hold_all();
    (rig.to_device(literal).unwrap(), hold)
}

#[test]
fn a_download_through_pageable_staging_waits_on_the_host() {
    for len in [4, 3 * MIB] {
        let (rig, data) = (Rig::new(), pattern(len, 1));
        let (buffer, hold) = held(&rig, row(&data));
        (1..20).for_each(|nth| rig.backend.inject(Call::AllocatePinned, nth, FaultKind::Failed));
        let download = rig.from_device_async(&buffer);
        settle();
        assert_eq!(rig.backend.counters().bytes_downloaded, 0);
        hold.release();
        assert!(bytes_of(&download.wait().unwrap()) == data);
        assert!(rig.backend.counters().pageable_copies > 0);
    }
}

#[test]
fn many_transfers_do_not_fill_a_streams_queue() {
    for copies_first in [false, true] {
        let rig = Rig::with(DeviceOptions::default(), TransferOptions::default().pooled_streams(2));
        let (buffer, hold) = held(&rig, row(&[9]));
        let download = |_| match copies_first {
            false => rig.from_device_async(&buffer),
            true => rig.from_device_async(&rig.copy(&buffer).to(&rig).unwrap()),
        };
        let downloads: Vec<_> = (0..4000).map(download).collect();
        settle();
        let queued = rig.calls(Call::Enqueue) + rig.calls(Call::Record);
        let streams = rig.calls(Call::CreateStream);
        assert!(queued < streams * 1024, "{queued} entries on {streams} streams");
        hold.release();
        assert!(downloads.into_iter().all(|download| bytes_of(&download.wait().unwrap()) == [9]));
    }
}

#[test]
fn a_large_tree_waits_on_the_host_only_where_queues_are_bounded() {
    let host = TestBackend::new(std::sync::Arc::new(HostBackend::new(0)));
    for (backend, is_bounded) in [(TestBackend::discrete_host(0), true), (host, false)] {
        let options = TransferOptions::default().small_leaf_bytes(0);
        let rig = Rig::over(backend, DeviceOptions::default(), options);
        let (stream, tree) = (rig.stream(), shape(&format!("({})", ["u8[3]"; 2000].join(","))));
        let hold = stream.hold().unwrap();
        let mut launch = rig.launch(&stream).unwrap();
        launch.output(&tree).unwrap();
        let made = launch.run(|_, leaves| leaves.iter_mut().for_each(|leaf| leaf.fill(9))).unwrap();
        let copy = rig.copy(&made[0]).to(&rig).unwrap();
        settle();
        assert_eq!(rig.calls(Call::Enqueue), if is_bounded { 0 } else { 2000 });
        hold.release();
        assert!(rig.read(&copy) == [9; 6000]);
    }
}
