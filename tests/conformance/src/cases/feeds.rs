//! Infeed and outfeed.

use std::panic::{self, AssertUnwindSafe};
use std::thread;

use bufferry::testing::Call;
use bufferry::{Error, FaultKind, ShapedBuffer, TransferOptions};

use crate::rig::Rig;
use crate::support::{Pause, filled, refused, sample, settle, shape, soon};

const BATCH: &str = "(u8[3], (f32[2,2], token[]))";

fn values_pass_through_a_program_in_order(rig: &Rig) {
    let rig = rig.with(TransferOptions::default().feed_capacity(2));
    let (infeed, outfeed) = (rig.infeed(), rig.outfeed());
    thread::scope(|threads| {
        threads.spawn(|| {
            (0..50).for_each(|seed| infeed.push(sample(BATCH, seed), None).unwrap());
            infeed.close();
        });
        threads.spawn(|| {
            while let Ok(batch) = infeed.pop(None) {
                outfeed.push(&rig.identity(&rig.stream, &batch).unwrap(), None).unwrap();
            }
            outfeed.close();
        });
        (0..50).for_each(|seed| assert_eq!(outfeed.pop(None).unwrap(), sample(BATCH, seed)));
        refused!(outfeed.pop(None), Error::Closed);
    });
}

fn a_full_feed_holds_its_writer_back(rig: &Rig) {
    let rig = rig.with(TransferOptions::default().feed_capacity(1));
    let (infeed, outfeed) = (rig.infeed(), rig.outfeed());
    refused!(infeed.pop(Some(soon())), Error::TimedOut);
    infeed.push(sample(BATCH, 1), None).unwrap();
    settle();
    refused!(infeed.push(sample(BATCH, 2), Some(soon())), Error::TimedOut);
    assert_eq!((rig.stats().infeed, rig.stats().device.memory.allocations), (1, 1));

    let batch = infeed.pop(None).unwrap();
    outfeed.push(&batch, None).unwrap();
    settle();
    refused!(outfeed.push(&batch, Some(soon())), Error::TimedOut);
    assert_eq!(outfeed.pop(None).unwrap(), sample(BATCH, 1));
}

fn a_value_that_misses_its_deadline_is_not_lost(rig: &Rig) {
    let (pause, outfeed) = (Pause::of(&rig.stream), rig.outfeed());
    outfeed.push(&rig.produce(BATCH, 1), None).unwrap();
    outfeed.push(&rig.to_device(&filled(BATCH, 2)).unwrap(), None).unwrap();
    settle();
    refused!(outfeed.pop(Some(soon())), Error::TimedOut);
    pause.release();
    [1, 2].into_iter().for_each(|byte| assert_eq!(outfeed.pop(None).unwrap(), filled(BATCH, byte)));
}

fn closing_wakes_those_who_wait(rig: &Rig) {
    thread::scope(|threads| {
        let reader = threads.spawn(|| rig.infeed().pop(None));
        settle();
        assert!(!reader.is_finished());
        rig.infeed().close();
        refused!(reader.join().unwrap(), Error::Closed);
    });
    refused!(rig.infeed().push(sample(BATCH, 1), None), Error::Closed);
}

fn a_failed_value_takes_its_turn(rig: &Rig) {
    let ((failed, producer), outfeed) = (rig.promise(&shape(BATCH)).unwrap(), rig.outfeed());
    outfeed.push(&failed, None).unwrap();
    outfeed.push(&rig.produce(BATCH, 1), None).unwrap();
    drop(producer);
    refused!(outfeed.pop(None), Error::Abandoned);
    assert_eq!(outfeed.pop(None).unwrap(), filled(BATCH, 1));
}

fn a_value_that_its_reader_refuses_stays_the_oldest(rig: &Rig) {
    let rig = rig.with(TransferOptions::default().feed_capacity(2));
    let infeed = rig.infeed();
    [1, 2].into_iter().for_each(|byte| infeed.push(filled(BATCH, byte), None).unwrap());
    let refuse = |value: &ShapedBuffer| {
        refused!(infeed.pop(Some(soon())), Error::TimedOut);
        refused!(infeed.push(filled(BATCH, 3), Some(soon())), Error::TimedOut);
        assert_eq!(rig.stats().infeed, 2);
        rig.from_device_into(value, &mut filled("u8[3]", 0).as_literal_mut())
    };
    refused!(infeed.pop_with(None, refuse), Error::Mismatch { .. });
    let unwind = |_: &_| -> Result<(), Error> { panic::resume_unwind(Box::new(())) };
    assert!(panic::catch_unwind(AssertUnwindSafe(|| infeed.pop_with(None, unwind))).is_err());

    infeed.close();
    let take = || infeed.pop_with(None, |value| rig.from_device(value));
    [1, 2].into_iter().for_each(|byte| assert_eq!(take().unwrap(), filled(BATCH, byte)));
    refused!(take(), Error::Closed);
}

fn a_failed_read_keeps_its_value_and_a_failed_upload_does_not(rig: &Rig) {
    let (rig, probe) = rig.probed();
    // On a fixed stream that is held, even the host backend's copies go through the probe.
    let rig = rig.with_one_narrow_stream();
    let (pause, infeed) = (Pause::of(&rig.stream), rig.infeed());
    probe.inject(Call::Enqueue, 1, FaultKind::Failed);
    infeed.push(&filled("u8[3]", 1), None).unwrap();
    infeed.push(&filled("u8[3]", 2), None).unwrap();
    pause.release();

    let take = || infeed.pop_with(None, |value| rig.from_device(value));
    refused!(take(), Error::Copy { .. });
    refused!(infeed.pop_with(None, |_| Err::<(), _>(Error::Cancelled)), Error::Cancelled);
    assert_eq!(take().unwrap(), filled("u8[3]", 2));
}

super::cases![
    values_pass_through_a_program_in_order,
    a_full_feed_holds_its_writer_back,
    a_value_that_misses_its_deadline_is_not_lost,
    closing_wakes_those_who_wait,
    a_failed_value_takes_its_turn,
    a_value_that_its_reader_refuses_stays_the_oldest,
    a_failed_read_keeps_its_value_and_a_failed_upload_does_not,
];
