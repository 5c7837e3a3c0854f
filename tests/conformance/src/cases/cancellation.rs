//! Transfers that are asked to stop: what they let go of, and what they leave in their destination.

use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use bufferry::{
    Destination, Error, Literal, LiteralMut, Op, Operation, OwnedLiteral, Producer, ShapedBuffer,
    Source, Transfer,
};

use crate::rig::Rig;
use crate::support::{
    PATIENCE, Pause, Release, assert_waiting, eventually, filled, outcome, refused, sample, settle,
    shape, tuple_of,
};

const BYTES: &str = "u8[4096]";
const LEN: usize = 4096;
const PAIR: &str = "(u8[4096], u8[4096])";
/// Far more than a tiny staging holds.
const LARGE: &str = "u8[300000]";
const LARGE_LEN: u64 = 300_000;

/// Starts to give a buffer a value.
type Write = fn(&Rig, OwnedLiteral, &mut ShapedBuffer) -> Transfer;

const WRITES: [Write; 4] = [
    |rig, value, to| rig.to_device_into(value, to).unwrap(),
    |rig, value, to| rig.to_device_into(&value, to).unwrap(),
    |rig, value, to| rig.copy(&uploaded(rig, value)).over(rig, to).unwrap(),
    |rig, value, to| rig.copy(&uploaded(rig, value)).relayed().over(rig, to).unwrap(),
];

fn uploaded(rig: &Rig, value: OwnedLiteral) -> ShapedBuffer {
    let buffer = rig.to_device(value).unwrap();
    buffer.definition_event().wait().unwrap();
    buffer
}

#[track_caller]
fn cancel<T>(transfer: &Transfer<T>) {
    transfer.cancel();
    refused!(outcome(transfer), Error::Cancelled);
}

fn in_use(rig: &Rig) -> usize {
    rig.stats().device.memory.in_use
}

/// A pair whose first leaf is promised, and the device memory that is in use without the second.
fn half_promised(rig: &Rig) -> (ShapedBuffer, Producer, usize) {
    let (promised, producer) = rig.promise(&shape(BYTES)).unwrap();
    let (without_second, second) = (in_use(rig), uploaded(rig, filled(BYTES, 1)));
    (ShapedBuffer::tuple(rig.device(), [promised, second]).unwrap(), producer, without_second)
}

fn a_parked_upload_lets_go_of_its_memory(rig: &Rig) {
    let ((mut buffer, _producer, promised), value) = (half_promised(rig), filled(PAIR, 2));
    let (on_release, release) = Release::new();
    // SAFETY: the value is left alone until the callback has run.
    let source = unsafe { Source::raw(value.as_literal(), on_release) };
    let raw = rig.to_device_into(source, &mut buffer).unwrap();
    let spilled = rig.to_device_into(&value, &mut buffer).unwrap();
    drop(buffer);
    release.assert_not_yet();
    assert!(rig.stats().spilled == 2 * LEN && in_use(rig) > promised);

    cancel(&raw);
    release.assert_unused();
    assert_waiting(spilled.event());
    cancel(&spilled);
    assert_eq!((rig.stats().spilled, rig.stats().running), (0, 0));
    eventually(|| in_use(rig) == promised);
}

fn a_parked_download_lets_go_of_its_memory(rig: &Rig) {
    let ((buffer, _producer, promised), mut output) = (half_promised(rig), filled(PAIR, 9));
    let (on_release, release) = Release::new();
    // SAFETY: the literal is left alone until the callback has run.
    let raw =
        rig.download(&buffer, unsafe { Destination::raw(output.as_literal_mut(), on_release) });
    let mut owned = rig.download(&buffer, filled(PAIR, 8));
    let mut allocated = rig.from_device_async(&buffer);
    drop(buffer);
    release.assert_not_yet();
    assert!(owned.take_back().is_none() && in_use(rig) > promised);

    cancel(&raw);
    release.assert_unused();
    assert!(output == filled(PAIR, 9));
    cancel(&owned);
    assert!(owned.take_back() == Some(filled(PAIR, 8)));
    cancel(&allocated);
    assert!(allocated.take_back().is_none());
    assert_eq!((rig.stats().running, rig.stats().device.host.in_use), (0, 0));
    eventually(|| in_use(rig) == promised);
}

fn a_parked_copy_lets_go_of_both_buffers(rig: &Rig) {
    let (other, (source, _producer, promised)) = (rig.neighbour(), half_promised(rig));
    let mut destination = other.allocate(source.shape()).unwrap();
    let copy = rig.copy(&source).over(&other, &mut destination).unwrap();
    drop((source, destination));
    assert_waiting(copy.event());
    assert!(in_use(rig) > promised && in_use(&other) > 0);

    cancel(&copy);
    assert_eq!((rig.stats().running, other.stats().running), (0, 0));
    eventually(|| (in_use(rig), in_use(&other)) == (promised, 0));
}

fn untouched_leaves_stay_as_they_were(rig: &Rig) {
    for write in WRITES {
        let complete = uploaded(rig, filled(BYTES, 1));
        let pause = Pause::of(&rig.stream);
        let running = rig.produce(BYTES, 2);
        let [(promised, mut producer), (doomed, dooms), (failed, mut fails)] =
            [(); 3].map(|()| rig.promise(&shape(BYTES)).unwrap());
        fails.fail([], "as planned").unwrap();
        let unwritten = rig.allocate(&shape(BYTES)).unwrap();
        let leaves = [complete, running, promised, doomed, failed, unwritten];
        let mut buffer = ShapedBuffer::tuple(rig.device(), leaves).unwrap();

        let transfer = write(rig, filled(&tuple_of(6, BYTES), 7), &mut buffer);
        let read_all =
            || [0, 1, 2, 3, 4, 5].map(|leaf| rig.from_device_async(buffer.view([leaf]).unwrap()));
        let queued_before = read_all();
        cancel(&transfer);
        let readers = [queued_before, read_all()];
        for [complete, running, promised, _, failed, unwritten] in &readers {
            outcome(complete).unwrap();
            refused!(outcome(failed), Error::Producer(_));
            refused!(outcome(unwritten), Error::Cancelled | Error::Undefined { .. });
            assert_waiting(running.event());
            assert!(promised.status().is_none());
        }

        pause.release();
        producer.fill([], filled(BYTES, 3)).unwrap();
        drop(dooms);
        for [complete, running, promised, doomed, ..] in readers {
            let values = [complete, running, promised].map(|reader| reader.wait().unwrap());
            assert!(values == [1, 2, 3].map(|byte| filled(BYTES, byte)));
            refused!(doomed.wait(), Error::Abandoned);
        }
    }
}

fn the_next_write_still_follows_earlier_readers(rig: &Rig) {
    for (write, kernel_ends_last) in WRITES.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let mut buffer = uploaded(rig, filled(BYTES, 1));
        let (pause, export) = (Pause::of(&rig.stream), buffer.as_view().export().unwrap());
        let seen = rig.identity(&rig.stream, &buffer).unwrap();
        cancel(&write(rig, filled(BYTES, 2), &mut buffer));
        assert!(rig.from_device(&buffer).unwrap() == filled(BYTES, 1));

        let next = rig.to_device_into(filled(BYTES, 3), &mut buffer).unwrap();
        let mut readers = (Some(pause), Some(export));
        if kernel_ends_last {
            readers.1 = None
        } else {
            readers.0 = None
        }
        assert_waiting(next.event());
        drop(readers);
        assert!(rig.from_device(&seen).unwrap() == filled(BYTES, 1));
        assert!(rig.from_device(&buffer).unwrap() == filled(BYTES, 3));
    }
}

fn a_large_upload_stops_between_chunks(rig: &Rig) {
    // The first leaf is two chunks, and so has an event of its own.
    const TREE: &str = "(u8[2048], u8[300000], u8[2048])";
    let (rig, probe) = rig.probed();
    let (rig, value) = (rig.with_one_narrow_stream(), sample(TREE, 1));
    let (mut buffer, pause) = (rig.produce(TREE, 9), Pause::of(&rig.stream));
    let upload = rig.to_device_into(sample(TREE, 1), &mut buffer).unwrap();
    eventually(|| probe.counters().bytes_uploaded > 2048);
    cancel(&upload);
    pause.release();

    assert!(rig.from_device(buffer.view([0]).unwrap()).unwrap() == value.subtree(&[0]).unwrap());
    for leaf in [1, 2] {
        refused!(rig.from_device(buffer.view([leaf]).unwrap()), Error::Cancelled);
    }
    settle();
    assert!(probe.counters().bytes_uploaded < LARGE_LEN);
    rig.to_device_into(&value, &mut buffer).unwrap();
    assert!(rig.from_device(&buffer).unwrap() == value);
}

fn a_large_download_stops_between_chunks(rig: &Rig) {
    let (rig, probe) = rig.probed();
    let rig = rig.with_one_narrow_stream();
    let (buffer, pause) = (rig.produce(LARGE, 1), Pause::of(&rig.stream));
    let mut download = rig.download(&buffer, filled(LARGE, 9));
    eventually(|| probe.counters().bytes_downloaded > 0);
    cancel(&download);
    let destination = download.take_back().unwrap();
    pause.release();

    settle();
    assert!(probe.counters().bytes_downloaded < LARGE_LEN);
    assert!(destination == filled(LARGE, 9), "it was written after it had been given back");
    assert!(rig.from_device(&buffer).unwrap() == filled(LARGE, 1));
}

fn a_large_relay_stops_between_chunks(rig: &Rig) {
    // The CPU writes a host device itself, and no hold stalls that.
    let [_, discrete] = rig.strangers();
    let (other, probe) = if rig.is_discrete() { rig.neighbour() } else { discrete }.probed();
    let (rig, other) = (rig.with_tiny_staging(), other.with_one_narrow_stream());
    let (source, mut destination) = (uploaded(&rig, sample(LARGE, 1)), other.produce(LARGE, 9));
    destination.definition_event().wait().unwrap();
    let pause = Pause::of(&other.stream);
    let copy = rig.copy(&source).relayed().over(&other, &mut destination).unwrap();
    eventually(|| probe.counters().bytes_uploaded > 0);
    cancel(&copy);
    pause.release();

    refused!(other.from_device(&destination), Error::Cancelled);
    settle();
    assert!(probe.counters().bytes_uploaded < LARGE_LEN);
    rig.copy(&source).relayed().over(&other, &mut destination).unwrap();
    assert!(other.from_device(&destination).unwrap() == sample(LARGE, 1));
}

/// Nothing can hold a copy that the CPU makes, so this tries until it catches one midway.
fn a_transfer_that_never_has_to_wait_stops_too(rig: &Rig) {
    const HUGE: &str = "u8[16777216]";
    fn stops_midway<T>(
        rig: &Rig,
        operation: Operation,
        start: impl FnOnce() -> Transfer<T>,
    ) -> bool {
        let (before, transfer) = (rig.stats().total(operation).bytes, start());
        let moved = || rig.stats().total(operation).bytes - before;
        while moved() == 0 && transfer.status().is_none() {
            thread::yield_now();
        }
        transfer.cancel();
        matches!(outcome(&transfer), Err(Error::Cancelled)) && moved() < 16 << 20
    }
    let rig = rig.with_tiny_staging();
    let (mut buffer, value) = (rig.produce(HUGE, 1), Arc::new(filled(HUGE, 2)));
    buffer.definition_event().wait().unwrap();
    eventually(|| stops_midway(&rig, Operation::FromDevice, || rig.from_device_async(&buffer)));
    let mut upload = || rig.to_device_into(Arc::clone(&value), &mut buffer).unwrap();
    eventually(|| stops_midway(&rig, Operation::ToDevice, &mut upload));
    refused!(rig.from_device(&buffer), Error::Cancelled);
}

fn what_has_all_been_issued_goes_on(rig: &Rig) {
    let rig = rig.with_one_narrow_stream();
    let (mut first, mut second) = (rig.produce("u8[100]", 9), rig.produce("u8[100]", 9));
    let pause = Pause::of(&rig.stream);
    let upload = rig.to_device_into(filled("u8[100]", 1), &mut first).unwrap();
    let copy = rig.copy(&first).over(&rig, &mut second).unwrap();
    eventually(|| rig.stats().running == 0);
    for transfer in [&upload, &copy] {
        transfer.cancel();
        assert_waiting(transfer.event());
    }
    pause.release();
    upload.wait().and(copy.wait()).unwrap();

    let download = rig.from_device_async(&second);
    outcome(&download).unwrap();
    download.cancel();
    assert_eq!(download.wait().unwrap(), filled("u8[100]", 1));
}

/// A download into pinned memory, whose one copy has been issued and is held.
fn held_dma(rig: &Rig) -> (Transfer<OwnedLiteral>, Pause) {
    let (rig, probe) = rig.probed();
    let rig = rig.with_one_narrow_stream();
    let (buffer, pinned) = (rig.produce(LARGE, 1), rig.pinned_literal(&shape(LARGE)).unwrap());
    let pause = Pause::of(&rig.stream);
    let download = rig.download(&buffer, pinned);
    eventually(|| probe.counters().bytes_downloaded == LARGE_LEN);
    (download, pause)
}

fn memory_under_dma_comes_back_only_when_that_stops(rig: &Rig) {
    let (mut download, pause) = held_dma(rig);
    download.cancel();
    assert_waiting(download.event());
    assert!(download.take_back().is_none());
    pause.release();
    eventually(|| download.take_back().is_some());
}

fn a_download_whose_dma_has_all_been_issued_goes_on(rig: &Rig) {
    let (download, pause) = held_dma(rig);
    download.cancel();
    settle();
    pause.release();
    assert!(download.wait().unwrap() == filled(LARGE, 1));
}

fn cancelling_twice_changes_nothing(rig: &Rig) {
    let mut buffer = uploaded(rig, filled(BYTES, 1));
    let export = buffer.as_view().export().unwrap();
    let first = rig.to_device_into(filled(BYTES, 2), &mut buffer).unwrap();
    cancel(&first);
    let second = rig.to_device_into(filled(BYTES, 3), &mut buffer).unwrap();
    cancel(&first);
    assert_waiting(second.event());
    drop(export);
    assert!(rig.from_device(&buffer).unwrap() == filled(BYTES, 3));
    refused!(first.wait(), Error::Cancelled);
}

/// Nobody cancelled the copy, so the readers of its destination must not be given the old value as the new.
fn a_copy_of_a_cancelled_value_fails_its_destination(rig: &Rig) {
    let (promised, _producer) = rig.promise(&shape(BYTES)).unwrap();
    let mut source = rig.allocate(&shape(BYTES)).unwrap();
    let mut destination = uploaded(rig, filled(BYTES, 1));
    cancel(&rig.copy(&promised).over(rig, &mut source).unwrap());
    let copy = rig.copy(&source).over(rig, &mut destination).unwrap();
    refused!(outcome(&copy), Error::Cancelled);
    refused!(rig.from_device(&destination), Error::Cancelled);
}

fn a_producers_cancelled_upload_shows_no_stale_bytes(rig: &Rig) {
    type Produce = fn(&mut Producer) -> Transfer;
    let fill: Produce = |producer| producer.fill([], filled(LARGE, 1)).unwrap();
    let write: Produce = |producer| {
        let first = producer.write([], 0, filled("u8[200000]", 1)).unwrap();
        producer.write([], 200_000, Literal::array(&[2u8], [1]).unwrap()).unwrap();
        producer.finish_with_zeros([]).unwrap();
        first
    };
    let (rig, probe) = rig.probed();
    let (rig, sent) = (rig.with_one_narrow_stream(), || probe.counters().bytes_uploaded);
    for (produce, is_begun) in [(fill, false), (fill, true), (write, false), (write, true)] {
        rig.produce(LARGE, 0xFF).definition_event().wait().unwrap();
        let (buffer, mut producer) = rig.promise(&shape(LARGE)).unwrap();
        let (pause, before) = (Pause::of(&rig.stream), sent());
        if !is_begun {
            // This takes all the staging.
            rig.to_device(&filled(BYTES, 0)).unwrap();
        }
        let upload = produce(&mut producer);
        eventually(|| sent() == before + LEN as u64);
        cancel(&upload);
        pause.release();
        refused!(rig.from_device(&buffer), Error::Cancelled);
    }
}

fn a_registered_function_keeps_the_memory_until_it_returns(rig: &Rig) {
    let (other, platform) = (rig.logical(Default::default()), rig.device().info().platform);
    let ((on_call, calls), (go_on, told)) = (mpsc::channel(), mpsc::channel());
    let (stream, told) = (other.new_stream(), Mutex::new(told));
    // SAFETY: the copies cover every range, and the event follows them.
    unsafe {
        rig.register_copy(platform, platform, move |_, _, ranges| {
            _ = on_call.send(());
            _ = told.lock().unwrap().recv_timeout(PATIENCE);
            let ops = ranges.iter().map(|it| Op::Copy { from: it.from, to: it.to, len: it.len });
            Ok(Some(stream.submit(&Default::default(), &ops.collect::<Vec<_>>()).unwrap()))
        });
    }
    let cancelled_in_the_function = || {
        let source = uploaded(rig, filled(BYTES, 1));
        let mut destination = uploaded(&other, filled(BYTES, 2));
        let copy = rig.copy(&source).over(&other, &mut destination).unwrap();
        calls.recv_timeout(PATIENCE).unwrap();
        cancel(&copy);
        refused!(destination.definition_event().wait(), Error::Cancelled);
        [source, destination]
    };

    drop(cancelled_in_the_function());
    settle();
    assert!(in_use(rig) >= LEN && in_use(&other) >= LEN);
    go_on.send(()).unwrap();
    eventually(|| in_use(rig) + in_use(&other) == 0);

    let mut sides = [rig, &other].into_iter().zip(cancelled_in_the_function()).collect::<Vec<_>>();
    for (rig, buffer) in &mut sides {
        assert_waiting(rig.to_device_into(filled(BYTES, 3), buffer).unwrap().event());
    }
    go_on.send(()).unwrap();
    for (rig, buffer) in &sides {
        assert!(rig.from_device(buffer).unwrap() == filled(BYTES, 3));
    }
}

fn a_download_that_nobody_can_see_cancels_itself(rig: &Rig) {
    let (buffer, _producer, promised) = half_promised(rig);
    let download = rig.from_device_async(&buffer);
    let event = download.event().clone();
    drop((download, buffer));
    assert_waiting(&event);
    assert_eq!(rig.stats().running, 1);
    drop(event);
    eventually(|| (rig.stats().running, in_use(rig)) == (0, promised));
}

fn a_download_that_somebody_can_see_goes_on(rig: &Rig) {
    let (buffer, mut producer) = rig.promise(&shape(BYTES)).unwrap();
    let ((on_value, values), (on_event, events)) = (mpsc::channel(), mpsc::channel());
    let event = rig.from_device_async(&buffer).event().clone();
    rig.from_device_async(&buffer).on_ready(move |value| _ = on_value.send(value));
    rig.from_device_async(&buffer).event().on_ready(move |outcome| _ = on_event.send(outcome));
    let (mut output, (on_release, release)) = ([0u8; LEN], Release::new());
    let destination = LiteralMut::array(&mut output, [LEN]).unwrap();
    // SAFETY: the array is left alone until the callback has run.
    drop(rig.download(&buffer, unsafe { Destination::raw(destination, on_release) }));
    release.assert_not_yet();

    producer.fill([], filled(BYTES, 1)).unwrap();
    release.assert_unused();
    assert_eq!(output, [1; LEN]);
    event.wait().and(events.recv().unwrap()).unwrap();
    assert!(values.recv().unwrap().unwrap() == filled(BYTES, 1));
}

super::cases![
    a_parked_upload_lets_go_of_its_memory,
    a_parked_download_lets_go_of_its_memory,
    a_parked_copy_lets_go_of_both_buffers,
    untouched_leaves_stay_as_they_were,
    the_next_write_still_follows_earlier_readers,
    a_large_upload_stops_between_chunks,
    a_large_download_stops_between_chunks,
    a_large_relay_stops_between_chunks,
    a_transfer_that_never_has_to_wait_stops_too,
    what_has_all_been_issued_goes_on,
    memory_under_dma_comes_back_only_when_that_stops,
    a_download_whose_dma_has_all_been_issued_goes_on,
    cancelling_twice_changes_nothing,
    a_copy_of_a_cancelled_value_fails_its_destination,
    a_producers_cancelled_upload_shows_no_stale_bytes,
    a_registered_function_keeps_the_memory_until_it_returns,
    a_download_that_nobody_can_see_cancels_itself,
    a_download_that_somebody_can_see_goes_on,
];
