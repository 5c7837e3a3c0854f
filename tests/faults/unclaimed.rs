//! Small downloads, which no thread finishes until somebody asks for them.

use std::thread;
use std::time::Instant;

use bufferry::testing::Call;
use bufferry::{Error, FaultKind, LiteralMut, OwnedLiteral, Transfer};

use crate::rig::*;

/// Waits until a download's copy is over, without asking for its outcome.
fn let_arrive(rig: &Rig, download: &Transfer<OwnedLiteral>) {
    let stream = rig.stream();
    download.event().hold_back(&stream).unwrap();
    stream.record().unwrap().wait().unwrap();
}

#[test]
fn downloads_that_nobody_asks_for_starve_no_other_and_keep_their_value() {
    let (rig, data) = (Rig::tiny(), pattern(20 * KIB, 1));
    let mut buffer = rig.holding(&[0]);
    let unasked = (0..=255).map(|value| {
        rig.to_device_into(row(&[value]), &mut buffer).unwrap().wait().unwrap();
        rig.from_device_async(&buffer)
    });
    let unasked: Vec<_> = unasked.collect();
    drop(buffer);
    assert!(rig.read(&rig.holding(&data)) == data);
    let values = unasked.into_iter().flat_map(|download| bytes_of(&download.wait().unwrap()));
    assert!(values.eq(0..=255));
}

#[test]
fn trimming_and_shutting_down_get_their_staging_back() {
    let rig = Rig::new();
    let buffer = rig.holding(&[7]);
    let arrived = rig.from_device_async(&buffer);
    let_arrive(&rig, &arrived);
    rig.trim();
    assert_eq!(rig.stats().download_staging.reserved, 0);

    let (hold, held) = (rig.backend.hold_all(), rig.from_device_async(&buffer));
    assert!(matches!(rig.shutdown(Instant::now()), Err(Error::TimedOut)));
    hold.release();
    rig.shutdown(Instant::now() + PATIENCE).unwrap();
    assert_eq!(rig.stats().download_staging.reserved, 0);
    assert_eq!([arrived, held].map(|download| bytes_of(&download.wait().unwrap())), [[7], [7]]);
}

#[test]
fn shutting_down_waits_for_a_small_upload() {
    let rig = Rig::new();
    let (hold, _buffer) = (rig.backend.hold_all(), rig.to_device(row(&[1])).unwrap());
    assert!(matches!(rig.shutdown(Instant::now()), Err(Error::TimedOut)));
    hold.release();
    rig.shutdown(Instant::now() + PATIENCE).unwrap();
}

#[test]
fn a_sleeping_waiter_is_listed_and_another_thread_can_cancel_it() {
    let rig = Rig::new();
    let (buffer, _hold) = (rig.holding(&[7]), rig.backend.hold_all());
    let download = rig.from_device_async(&buffer);
    let event = download.event().clone();
    let waiter = thread::spawn(move || download.wait());
    settle();
    assert_eq!((rig.stats().running, rig.waits().len()), (1, 1));
    event.cancel();
    assert!(matches!(waiter.join().unwrap(), Err(Error::Cancelled)));
    assert_eq!(rig.stats().running, 0);
}

#[test]
fn a_write_follows_a_small_download_that_timed_out() {
    let (rig, mut back) = (Rig::new(), [0u8]);
    let (mut buffer, hold) = (rig.holding(&[7]), rig.backend.hold_next());
    let late = rig.with_deadline(Instant::now());
    let result = late.from_device_into(&buffer, &mut LiteralMut::array(&mut back, [1]).unwrap());
    assert!(matches!(result, Err(Error::TimedOut)));
    let write = rig.to_device_into(row(&[8]), &mut buffer).unwrap();
    settle();
    assert!(write.status().is_none());
    hold.release();
    assert_eq!((rig.read(&buffer), back), (vec![8], [0]));
}

#[test]
fn an_uploads_handle_keeps_its_own_outcome_when_the_buffer_is_written_again() {
    let rig = Rig::new();
    let mut buffer = rig.holding(&[0]);
    let first = rig.to_device_into(row(&[1]), &mut buffer).unwrap();
    rig.backend.inject(Call::Execute, 1, FaultKind::Failed);
    assert!(rig.to_device_into(row(&[2]), &mut buffer).unwrap().wait().is_err());
    assert!(first.wait().is_ok() && rig.from_device(&buffer).is_err());
    rig.to_device_into(row(&[3]), &mut buffer).unwrap();
    assert_eq!(rig.read(&buffer), [3]);
}

#[test]
fn they_give_their_slots_to_a_download_behind_a_kernel() {
    let rig = Rig::tiny();
    let (stream, buffer) = (rig.stream(), rig.holding(&[7; KIB]));
    // These fill the half of the ring that a download behind a producer may use.
    let unasked = [(); 2].map(|()| rig.from_device_async(&buffer));
    unasked.iter().for_each(|download| let_arrive(&rig, download));
    let (hold, mut launch) = (stream.hold().unwrap(), rig.launch(&stream).unwrap());
    launch.output(buffer.shape()).unwrap();
    let mut output = launch.run(|_, outputs| outputs[0].fill(1)).unwrap().remove(0);
    let download = rig.from_device_async(&output);
    let mut launch = rig.with_deadline(Instant::now()).launch(&stream).unwrap();
    launch.donate(&mut output).expect("the download is on its stream");
    launch.run(|_, outputs| outputs[0].fill(2)).unwrap();
    hold.release();
    assert!(bytes_of(&download.wait().unwrap()) == [1; KIB]);
    assert!(unasked.into_iter().all(|download| bytes_of(&download.wait().unwrap()) == [7; KIB]));
}
