//! Infeed and outfeed.

use std::thread;

use bufferry::{Error, TransferOptions};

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

super::cases![
    values_pass_through_a_program_in_order,
    a_full_feed_holds_its_writer_back,
    a_value_that_misses_its_deadline_is_not_lost,
    closing_wakes_those_who_wait,
    a_failed_value_takes_its_turn,
];
