//! Work that is held up keeps neither staging, streams nor freed memory from other work.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use bufferry::testing::Call;
use bufferry::{DeviceOptions, Error, FaultKind, OwnedLiteral, TransferOptions};

use crate::rig::*;

fn zeros(text: &str) -> OwnedLiteral {
    OwnedLiteral::zeroed(&shape(text)).unwrap()
}

/// Sixteen chunks of 1 KiB each way.
fn sixteen_chunks() -> Rig {
    let options = TransferOptions::default().staging_bytes(32 * KIB).chunk_bytes(KIB);
    Rig::with(DeviceOptions::default(), options)
}

/// Trees that fill the staging. A leaf of 2600 bytes takes three chunks, since no two of its ends fit in one.
fn large_trees() -> [OwnedLiteral; 3] {
    [(1, 50_000), (6, 2600), (20, 2600)]
        .map(|(leaves, len)| zeros(&format!("({})", vec![format!("u8[{len}]"); leaves].join(","))))
}

#[track_caller]
fn assert_whole_chunks_pass(rig: &Rig) {
    let data = pattern(4 * KIB, 1);
    assert!(rig.read(&rig.holding(&data)) == data);
}

#[test]
fn a_held_upload_leaves_a_whole_chunk() {
    for tree in large_trees() {
        let rig = sixteen_chunks();
        let (_hold, held) = (rig.backend.hold_next(), rig.to_device(tree).unwrap());
        eventually(|| rig.calls(Call::Enqueue) > 0);
        settle();
        assert_whole_chunks_pass(&rig);
        assert!(held.definition_event().status().is_none());
    }
}

#[test]
fn a_held_relay_leaves_a_whole_chunk_on_both_devices() {
    for tree in large_trees() {
        let (source, target) = (sixteen_chunks(), sixteen_chunks());
        let from = source.to_device(tree).unwrap();
        from.definition_event().wait().unwrap();
        let _hold = target.backend.hold_next();
        let held = source.copy(&from).relayed().to(&target).unwrap();
        eventually(|| target.calls(Call::Enqueue) > 0);
        settle();
        assert_whole_chunks_pass(&source);
        assert_whole_chunks_pass(&target);
        assert!(held.definition_event().status().is_none());
    }
}

#[test]
fn a_relay_that_is_held_at_its_source_stops_none_from_a_third_device() {
    let (slow, other, target) = (Rig::new(), Rig::new(), Rig::new());
    let (first, second) = (slow.holding(&[1]), other.holding(&[2]));
    let (issued, hold) = (slow.calls(Call::Enqueue), slow.backend.hold_next());
    let held = slow.copy(&first).relayed().to(&target).unwrap();
    eventually(|| slow.calls(Call::Enqueue) > issued);
    assert_eq!(target.read(&other.copy(&second).relayed().to(&target).unwrap()), [2]);
    hold.release();
    assert_eq!(target.read(&held), [1]);
}

#[test]
fn a_stream_behind_a_lost_peer_stops_neither_deadlines_nor_uploads() {
    let options = tiny_staging().pooled_streams(2).spill_bytes(0);
    let (rig, peer) = (Rig::with(DeviceOptions::default(), options), Rig::new());
    // One stream waits for the peer's read, which never ends.
    let (mut buffer, _read) = (rig.holding(&[1]), peer.backend.hold_next());
    let _copy = rig.copy(&buffer).to(&peer).unwrap();
    let issued = rig.calls(Call::Enqueue);
    rig.to_device_into(zeros("u8[1]"), &mut buffer).unwrap();
    eventually(|| rig.calls(Call::Enqueue) == issued + 1);
    peer.backend.inject(Call::AllocateDevice, 1, FaultKind::Lost);
    peer.allocate(&shape("u8[100000000]")).unwrap_err();
    // The other is busy.
    let _busy = (rig.backend.hold_next(), rig.to_device(zeros("u8[1]")).unwrap());
    eventually(|| rig.calls(Call::Enqueue) == issued + 2);

    let (hold, soon) = (rig.backend.hold_all(), Instant::now() + Duration::from_millis(20));
    let late = rig.with_deadline(soon).to_device(row(&[2; 20 * KIB]));
    assert!(matches!(late, Err(Error::TimedOut)), "{late:?}");
    hold.release();
    settle();
    assert_eq!(rig.read(&rig.holding(&[3])), [3]);
}

#[test]
fn a_wait_for_memory_ends_when_the_user_frees_some() {
    let limits = DeviceOptions::default().memory_limit(32 * KIB).host_limit(32 * KIB);
    let rig = Rig::with(limits.allocation_patience(Duration::MAX), TransferOptions::default());
    let data = pattern(20 * KIB, 1);
    let (large, small) = (rig.holding(&data), rig.holding(&[1]));
    let literal = rig.from_device(&large).unwrap();
    // With no job that may still free memory, a full pool would refuse at once.
    let _hold = rig.backend.hold_next();
    let unrelated = rig.from_device_into_owned(&small, pinned_row(&rig, &[0]).unwrap());
    settle();

    let download = rig.from_device_async(&large);
    eventually(|| rig.stats().parked == 1);
    drop(literal);
    assert!(bytes_of(&download.wait().unwrap()) == data);

    thread::scope(|threads| {
        let next = threads.spawn(|| rig.allocate(row(&data).shape()));
        settle();
        assert!(!next.is_finished());
        drop(large);
        next.join().unwrap().unwrap();
    });
    assert!(unrelated.status().is_none());
}

#[test]
fn uploads_that_never_block_cannot_queue_on_one_block_without_end() {
    let rig = Rig::with(DeviceOptions::default().memory_limit(32 * KIB), tiny_staging());
    let (hold, literal) = (rig.backend.hold_all(), Arc::new(zeros("u8[32768]")));
    let refused = (0..1000).find_map(|nth| Some((nth, rig.to_device(literal.clone()).err()?)));
    let (accepted, error) = refused.expect("every upload was accepted");
    assert!(accepted > 1 && error.out_of_memory().is_some(), "after {accepted}: {error}");
    hold.release();
    assert_whole_chunks_pass(&rig);
}
