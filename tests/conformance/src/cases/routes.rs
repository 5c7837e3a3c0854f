//! Each leaf takes the route that suits it, within the staging cap.

use bufferry::testing::Call;
use bufferry::{FaultKind, Operation, Route, TransferOptions};

use crate::rig::Rig;
use crate::support::{sample, scramble, shape, tuple_of};

const BOTH_WAYS: [Operation; 2] = [Operation::ToDevice, Operation::FromDevice];

/// Checks that `bytes` have gone each way, all by one route. Memory that the CPU reaches needs none.
#[track_caller]
fn assert_went_by(rig: &Rig, route: Route, bytes: u64) {
    let (stats, route) = (rig.stats(), if rig.is_discrete() { route } else { Route::InPlace });
    for way in BOTH_WAYS {
        assert_eq!(
            [stats.traffic(way, route).bytes, stats.total(way).bytes],
            [bytes; 2],
            "{stats}"
        );
    }
}

fn small_leaves_travel_as_one_copy(rig: &Rig) {
    let ((rig, probe), value) = (rig.probed(), sample(&tuple_of(1000, "u8[256]"), 1));
    let round_trip =
        || assert_eq!(rig.from_device(&rig.to_device(&value).unwrap()).unwrap(), value);
    round_trip();
    assert_went_by(&rig, Route::Packed, 256_000);

    let cold = probe.counters();
    round_trip();
    let warm = probe.counters();
    let calls = |call| warm.calls(call) - cold.calls(call);
    assert_eq!(calls(Call::Enqueue), if rig.is_discrete() { 2 } else { 0 });
    assert_eq!((calls(Call::AllocatePinned), warm.pageable_copies), (0, 0));
}

fn packed_leaves_keep_aligned_addresses(rig: &Rig) {
    let buffer = rig.to_device(&sample("(u8[1], u8[3], f32[65], u8[2])", 1)).unwrap();
    let addresses: Vec<_> = buffer.as_view().addresses().map(|address| address.0).collect();
    assert!(addresses.is_sorted_by(|earlier, later| earlier < later), "{addresses:?}");
    assert!(addresses.iter().all(|address| address % rig.device().info().alignment as u64 == 0));
    assert_eq!(rig.stats().device.memory.allocations, 1);
}

fn a_large_leaf_goes_round_a_bounded_ring(rig: &Rig) {
    const STAGING: usize = 1 << 20;
    let (rig, probe) = rig.probed();
    let rig = rig.with(TransferOptions::default().staging_bytes(STAGING));
    let value = sample("u8[5000001]", 1);
    assert!(rig.from_device(&rig.to_device(&value).unwrap()).unwrap() == value);
    assert_went_by(&rig, Route::Chunked, 5_000_001);
    let counters = probe.counters();
    assert!(counters.peak_pinned_bytes <= STAGING, "{counters:?}");
    assert_eq!(counters.pageable_copies, 0);
}

fn owned_pinned_memory_needs_no_staging(rig: &Rig) {
    let pinned = || rig.pinned_literal(&shape("f32[300000]")).unwrap();
    let buffer = rig.to_device(scramble(pinned(), 1)).unwrap();
    buffer.definition_event().wait().unwrap();
    let back = rig.from_device_into_owned(&buffer, pinned()).wait().unwrap();
    assert!(back == sample("f32[300000]", 1));
    assert_went_by(rig, Route::Direct, 1_200_000);
    let stats = rig.stats();
    assert_eq!((stats.upload_staging.reserved, stats.download_staging.reserved), (0, 0));
}

fn borrowed_pinned_memory_is_never_handed_to_the_device(rig: &Rig) {
    let pinned = || rig.pinned_literal(&shape("f32[300000]")).unwrap();
    let (value, mut back) = (scramble(pinned(), 1), pinned());
    rig.from_device_into(&rig.to_device(&value).unwrap(), &mut back.as_literal_mut()).unwrap();
    assert!(back == value);
    assert_went_by(rig, Route::Chunked, 1_200_000);
}

fn leaves_around_every_threshold(rig: &Rig) {
    let options = TransferOptions::default().staging_bytes(32 << 10).small_leaf_bytes(1 << 10);
    let sizes = [0, 1, 255, 256, 257, 1023, 1024, 1025, 4095, 4096, 4097, 8192, 16385, 70_000];
    let leaves = sizes.iter().chain(sizes.iter().rev()).map(|size| format!("u8[{size}]"));
    let value = sample(&format!("({})", leaves.collect::<Vec<_>>().join(", ")), 1);
    for threads in [1, 3] {
        let rig = rig.with(options.clone().threads(threads));
        let buffer = rig.to_device(&value).unwrap();
        assert!(rig.from_device_async(&buffer).wait().unwrap() == value);
    }
}

fn a_driver_that_will_not_pin_is_only_slower(rig: &Rig) {
    let ((rig, probe), value) = (rig.probed(), sample("u8[1000]", 1));
    // A refused pool asks again when another one frees pinned memory, as those of other cases may.
    (1..=1000).for_each(|nth| probe.inject(Call::AllocatePinned, nth, FaultKind::OutOfMemory));
    let buffer = rig.to_device(&value).unwrap();
    probe.clear_injections();
    assert_eq!(rig.from_device(&buffer).unwrap(), value);
    assert_eq!(rig.stats().upload_staging.unpinned_chunks, u64::from(rig.is_discrete()));
}

fn trimming_gives_everything_back(rig: &Rig) {
    let ((rig, probe), value) = (rig.probed(), sample("(u8[1000], u8[1000000])", 1));
    assert!(rig.from_device(&rig.to_device(&value).unwrap()).unwrap() == value);
    assert!(probe.counters().live_device_bytes > 1_000_000, "it is cached");
    crate::support::eventually(|| {
        rig.trim();
        let counters = probe.counters();
        counters.live_device_bytes + counters.live_pinned_bytes == 0
    });
    assert!(rig.from_device(&rig.to_device(&value).unwrap()).unwrap() == value);
}

super::cases![
    small_leaves_travel_as_one_copy,
    packed_leaves_keep_aligned_addresses,
    a_large_leaf_goes_round_a_bounded_ring,
    owned_pinned_memory_needs_no_staging,
    borrowed_pinned_memory_is_never_handed_to_the_device,
    leaves_around_every_threshold,
    a_driver_that_will_not_pin_is_only_slower,
    trimming_gives_everything_back,
];
