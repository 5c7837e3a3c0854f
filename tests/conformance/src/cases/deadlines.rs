//! Blocking calls that give up, and are then done with the caller's memory.

use std::thread;

use bufferry::{DeviceOptions, Error, Literal, LiteralMut, Operation, TransferOptions};

use crate::rig::Rig;
use crate::support::{
    PATIENCE, Pause, assert_waiting, eventually, filled, in_good_time, outcome, refused, sample,
    settle, shape, soon,
};

const BYTES: &str = "u8[4096]";
const LEN: usize = 4096;
/// Far more than a tiny staging holds.
const LARGE: &str = "u8[300000]";

fn a_download_gives_up_and_leaves_its_destination_alone(rig: &Rig) {
    let (pause, mut output) = (Pause::of(&rig.stream), filled(BYTES, 9));
    let (promised, mut producer) = rig.promise(&shape(BYTES)).unwrap();
    let (buffers, hurried) = ([promised, rig.produce(BYTES, 1)], rig.with_deadline(soon()));
    for buffer in &buffers {
        refused!(hurried.from_device(buffer), Error::TimedOut);
        refused!(hurried.from_device_into(buffer, &mut output.as_literal_mut()), Error::TimedOut);
        refused!(hurried.download(buffer, &mut output).wait(), Error::TimedOut);
    }
    assert_eq!((rig.stats().running, rig.stats().device.host.in_use), (0, 0));

    pause.release();
    producer.fill([], filled(BYTES, 1)).unwrap();
    for buffer in &buffers {
        assert!(rig.from_device(buffer).unwrap() == filled(BYTES, 1));
    }
    settle();
    assert!(output == filled(BYTES, 9));
}

fn calls_wait_for_as_long_as_the_deadline_allows(rig: &Rig) {
    let rig = rig.with_one_narrow_stream();
    let (patient, pause) = (rig.with_deadline(in_good_time()), Pause::of(&rig.stream));
    thread::scope(|threads| {
        let caller = threads.spawn(|| patient.from_device(&patient.to_device(&sample(LARGE, 1))?));
        settle();
        assert!(!caller.is_finished());
        pause.release();
        assert!(caller.join().unwrap().unwrap() == sample(LARGE, 1));
    });
}

fn calls_that_never_block_take_no_notice(rig: &Rig) {
    let (hurried, (mut buffer, mut producer)) =
        (rig.with_deadline(soon()), rig.promise(&shape(BYTES)).unwrap());
    let upload = hurried.to_device_into(filled(BYTES, 2), &mut buffer).unwrap();
    let copy = hurried.copy(&buffer).to(&hurried).unwrap();
    let downloads = [hurried.from_device_async(&copy), hurried.download(&copy, filled(BYTES, 9))];
    assert_waiting(upload.event());
    producer.fill([], filled(BYTES, 1)).unwrap();
    for download in downloads {
        assert!(download.wait().unwrap() == filled(BYTES, 2));
    }
}

fn an_upload_past_the_spill_bound_changes_nothing(rig: &Rig) {
    let rig = rig.with(TransferOptions::default().spill_bytes(LEN - 1));
    let mut buffer = rig.produce(BYTES, 1);
    let (export, hurried) = (buffer.as_view().export().unwrap(), rig.with_deadline(soon()));
    refused!(hurried.to_device_into(&filled(BYTES, 2), &mut buffer), Error::TimedOut);
    assert_eq!((rig.stats().running, rig.stats().spilled), (0, 0));
    assert!(rig.from_device(&buffer).unwrap() == filled(BYTES, 1));

    let next = rig.to_device_into(filled(BYTES, 3), &mut buffer).unwrap();
    assert_waiting(next.event());
    drop(export);
    assert!(rig.from_device(&buffer).unwrap() == filled(BYTES, 3));
}

fn an_upload_past_the_staging_fails_what_it_began(rig: &Rig) {
    let rig = rig.with_one_narrow_stream();
    let (mut begun, mut untouched) = (rig.produce(LARGE, 1), rig.produce(LARGE, 1));
    let (pause, hurried) = (Pause::of(&rig.stream), rig.with_deadline(soon()));
    refused!(hurried.to_device_into(&filled(LARGE, 2), &mut begun), Error::TimedOut);
    // This takes the rest of the staging.
    let ahead = rig.to_device(filled(LARGE, 3)).unwrap();
    eventually(|| rig.stats().total(Operation::ToDevice).bytes == 4 << 10);
    refused!(hurried.to_device_into(&filled(LARGE, 2), &mut untouched), Error::TimedOut);
    refused!(hurried.to_device(&filled(LARGE, 2)), Error::TimedOut);

    pause.release();
    refused!(rig.from_device(&begun), Error::Cancelled);
    assert!(rig.from_device(&untouched).unwrap() == filled(LARGE, 1));
    assert!(rig.from_device(&ahead).unwrap() == filled(LARGE, 3));
}

fn a_prepared_transfer_has_its_managers_deadline_or_its_own(rig: &Rig) {
    let (rig, shape) = (rig.with(TransferOptions::default().spill_bytes(0)), shape(BYTES));
    let ((mut buffer, mut producer), mut output) = (rig.promise(&shape).unwrap(), [9u8; LEN]);
    let plain = rig.prepare(&shape, &shape).unwrap();
    let inherited = rig.with_deadline(soon()).prepare(&shape, &shape).unwrap();
    for hurried in [inherited, plain.with_deadline(soon())] {
        refused!(hurried.to_device_into([&[2; LEN][..]], &mut buffer), Error::TimedOut);
        refused!(hurried.from_device_into(&buffer, [&mut output[..]]), Error::TimedOut);
    }
    producer.fill([], filled(BYTES, 1)).unwrap();
    settle();
    assert_eq!(output, [9; LEN]);
    plain.from_device_into(&buffer, [&mut output[..]]).unwrap();
    assert_eq!(output, [1; LEN]);
}

fn a_scope_cancels_what_is_left_and_borrows_no_more(rig: &Rig) {
    let (mut input, mut outputs) = (vec![2u8; LEN], [[9u8; LEN]; 2]);
    let (pause, mut transfers) = (Pause::of(&rig.stream), Vec::new());
    let (running, (mut promised, mut producer)) =
        (rig.produce(BYTES, 1), rig.promise(&shape(BYTES)).unwrap());
    let step = rig.with_deadline(soon()).scope("step", |step| {
        for (from, to) in [&running, &promised].into_iter().zip(&mut outputs) {
            transfers.push(step.from_device_into(from, LiteralMut::array(to, [LEN])?)?);
        }
        transfers.push(step.to_device_into(Literal::array(&input, [LEN])?, &mut promised)?);
        Ok(())
    });
    refused!(step, Error::TimedOut);
    input.fill(3);
    pause.release();
    producer.fill([], filled(BYTES, 1)).unwrap();

    transfers.iter().for_each(|transfer| _ = refused!(outcome(transfer), Error::Cancelled));
    assert!(rig.from_device(&promised).unwrap() == filled(BYTES, 1));
    settle();
    assert_eq!(outputs, [[9; LEN]; 2]);
}

fn a_scope_does_not_cancel_what_it_only_watches(rig: &Rig) {
    let (buffer, mut producer) = rig.promise(&shape(BYTES)).unwrap();
    let download = rig.from_device_async(&buffer);
    let step = rig.with_deadline(soon()).scope("step", |step| step.watch(download.event()));
    refused!(step, Error::TimedOut);
    assert_waiting(download.event());
    producer.fill([], filled(BYTES, 1)).unwrap();
    assert!(download.wait().unwrap() == filled(BYTES, 1));
}

fn a_launch_gives_up_on_an_input_that_is_still_being_issued(rig: &Rig) {
    let (rig, stream) = (rig.with_one_narrow_stream(), rig.new_stream());
    let pause = Pause::of(&rig.stream);
    let mut input = rig.to_device(sample(LARGE, 1)).unwrap();
    let mut launch = rig.with_deadline(soon()).launch(&stream).unwrap();
    refused!(launch.read(&input), Error::TimedOut);
    refused!(launch.donate(&mut input), Error::TimedOut);
    pause.release();

    assert!(rig.from_device(&input).unwrap() == sample(LARGE, 1));
    // A launch that had noted its read would refuse this.
    launch.donate(&mut input).unwrap();
    assert!(rig.from_device(&launch.cancel()[0]).unwrap() == sample(LARGE, 1));
}

fn a_full_pool_is_not_waited_for(rig: &Rig) {
    const ALL: &str = "u8[1048576]";
    let options = DeviceOptions::default().memory_limit(1 << 20).allocation_patience(2 * PATIENCE);
    let (rig, all) = (rig.logical(options), shape(ALL));
    let (pause, hurried) = (Pause::of(&rig.stream), rig.with_deadline(soon()));
    drop(rig.produce(ALL, 1));
    refused!(hurried.allocate(&all), Error::TimedOut);
    refused!(hurried.promise(&all), Error::TimedOut);
    refused!(hurried.to_device(&filled(ALL, 2)), Error::TimedOut);
    refused!(hurried.launch(&rig.new_stream()).unwrap().output(&all), Error::TimedOut);
    pause.release();
    rig.with_deadline(in_good_time()).allocate(&all).unwrap();
}

fn a_producers_deadline_can_be_set_and_removed(rig: &Rig) {
    let (rig, value) = (rig.with_one_narrow_stream(), sample(LARGE, 1));
    let (buffer, mut producer) = rig.with_deadline(soon()).promise(&shape(LARGE)).unwrap();
    let (_other, mut unhurried) = rig.promise(&shape(LARGE)).unwrap();
    let pause = Pause::of(&rig.stream);
    refused!(producer.fill([], &value), Error::TimedOut);
    unhurried.set_deadline(Some(soon()));
    refused!(unhurried.write([], 0, &value), Error::TimedOut);
    assert_waiting(&buffer.definition_event());

    producer.set_deadline(None);
    thread::scope(|threads| {
        let caller = threads.spawn(|| producer.fill([], &value));
        settle();
        assert!(!caller.is_finished());
        pause.release();
        caller.join().unwrap().unwrap();
    });
    assert!(rig.from_device(&buffer).unwrap() == value);
}

fn a_feed_keeps_the_earlier_of_two_deadlines(rig: &Rig) {
    let rig = rig.with(TransferOptions::default().feed_capacity(1));
    let (promised, mut producer) = rig.promise(&shape(BYTES)).unwrap();
    // Later than any case may last.
    let never = in_good_time() + 10 * PATIENCE;
    for (managers, calls) in [(soon(), None), (soon(), Some(never)), (never, Some(soon()))] {
        let manager = rig.with_deadline(managers);
        let (infeed, outfeed) = (manager.infeed(), manager.outfeed());
        refused!(infeed.pop(calls), Error::TimedOut);
        rig.infeed().push(filled(BYTES, 1), None).unwrap();
        refused!(infeed.push(filled(BYTES, 2), calls), Error::TimedOut);
        assert!(rig.from_device(&infeed.pop(calls).unwrap()).unwrap() == filled(BYTES, 1));

        refused!(outfeed.pop(calls), Error::TimedOut);
        if rig.stats().outfeed == 0 {
            outfeed.push(&promised, calls).unwrap();
        }
        refused!(outfeed.push(&promised, calls), Error::TimedOut);
    }
    producer.fill([], filled(BYTES, 3)).unwrap();
    assert!(rig.outfeed().pop(None).unwrap() == filled(BYTES, 3));
}

fn an_infeed_value_that_is_cut_short_is_not_queued(rig: &Rig) {
    let rig = rig.with_one_narrow_stream();
    let (pause, infeed) = (Pause::of(&rig.stream), rig.infeed());
    refused!(infeed.push(&filled(LARGE, 1), Some(soon())), Error::TimedOut);
    pause.release();
    infeed.push(&filled(LARGE, 2), None).unwrap();
    assert!(rig.from_device(&infeed.pop(None).unwrap()).unwrap() == filled(LARGE, 2));
    eventually(|| rig.stats().device.memory.in_use == 0);
}

super::cases![
    a_download_gives_up_and_leaves_its_destination_alone,
    calls_wait_for_as_long_as_the_deadline_allows,
    calls_that_never_block_take_no_notice,
    an_upload_past_the_spill_bound_changes_nothing,
    an_upload_past_the_staging_fails_what_it_began,
    a_prepared_transfer_has_its_managers_deadline_or_its_own,
    a_scope_cancels_what_is_left_and_borrows_no_more,
    a_scope_does_not_cancel_what_it_only_watches,
    a_launch_gives_up_on_an_input_that_is_still_being_issued,
    a_full_pool_is_not_waited_for,
    a_producers_deadline_can_be_set_and_removed,
    a_feed_keeps_the_earlier_of_two_deadlines,
    an_infeed_value_that_is_cut_short_is_not_queued,
];
