//! Work that is stuck delays only what depends on it.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use bufferry::testing::{Call, TestBackend};
use bufferry::{DeviceOptions, Error, FaultKind, Priority, Source, StreamPolicy, TransferManager};

use crate::rig::*;

fn owned(data: &[u8]) -> Source<'static> {
    Source::owned(data.to_vec(), |data| Ok(row(data))).unwrap()
}

#[test]
fn a_burst_of_uploads_keeps_off_a_held_stream() {
    let (rig, data) = (Rig::new(), pattern(1000, 1));
    let _hold = rig.backend.hold_next();
    let held = rig.to_device(row(&data)).unwrap();
    let burst: Vec<_> = (0..200).map(|_| rig.to_device(owned(&data)).unwrap()).collect();
    burst.iter().for_each(|buffer| assert!(rig.read(buffer) == data));
    assert!(held.definition_event().status().is_none());
}

#[test]
fn a_held_transfer_larger_than_the_staging_leaves_room_for_others() {
    let (rig, data) = (Rig::tiny(), pattern(20 * KIB, 1));
    let buffer = rig.holding(&data);
    let upload = || rig.to_device(owned(&data)).unwrap().definition_event();
    let download = || rig.from_device_async(&buffer).event().clone();
    for start in [&upload as &dyn Fn() -> _, &download] {
        let (hold, before) = (rig.backend.hold_next(), rig.calls(Call::Enqueue));
        let held = start();
        eventually(|| rig.calls(Call::Enqueue) > before);
        settle();
        assert_eq!(rig.read(&rig.holding(&[1; 4])), [1; 4]);
        assert!(rig.read(&rig.holding(&data)) == data);
        assert!(held.status().is_none());
        hold.release();
        held.wait().unwrap();
    }
}

#[test]
fn relays_to_a_busy_device_leave_room_for_their_sources_downloads() {
    let (source, data) = (Rig::tiny(), pattern(20 * KIB, 1));
    let busy = Rig::over(TestBackend::discrete_host(1), DeviceOptions::default(), tiny_staging());
    let compute = busy.stream();
    let merged = tiny_staging().stream_policy(StreamPolicy::Merged(compute.clone()));
    let target = TransferManager::with_options(busy.device().clone(), merged).unwrap();
    let (buffer, hold) = (source.holding(&data), compute.hold().unwrap());
    let copies = [(); 8].map(|()| source.copy(&buffer).relayed().to(&target).unwrap());
    settle();
    assert!(source.read(&buffer) == data);
    assert!(copies.iter().all(|copy| copy.definition_event().status().is_none()));
    hold.release();
    copies.iter().for_each(|copy| assert!(busy.read(copy) == data));
}

#[test]
fn a_loop_donates_and_reads_back_its_state_ahead_of_a_held_kernel() {
    let host = TestBackend::new(bufferry::Platform::Host.backend(0).unwrap());
    for backend in [host, TestBackend::discrete_host(0)] {
        let rig = Rig::over(backend, DeviceOptions::default(), Default::default());
        let (stream, mut state) = (rig.stream(), rig.holding(&[0]));
        let hold = stream.hold().unwrap();
        let step = |_| {
            let mut launch = rig.launch(&stream).unwrap();
            launch.donate(&mut state).unwrap();
            state = launch.run(|_, outputs| outputs[0][0] += 1).unwrap().remove(0);
            rig.from_device_async(&state)
        };
        // More steps than there are pooled streams.
        let readbacks: Vec<_> = (0..40).map(step).collect();
        hold.release();
        let values = readbacks.into_iter().flat_map(|it| bytes_of(&it.wait().unwrap()));
        assert_eq!(values.collect::<Vec<_>>(), Vec::from_iter(1..=40));
    }
}

#[test]
fn a_callback_may_wait_for_work_behind_a_promise_that_has_been_kept() {
    let (rig, (sender, results)) = (Rig::new(), mpsc::channel());
    // The parked work learns of the promise's end on another thread, which races with the callback.
    for _ in 0..100 {
        let (manager, told) = (rig.manager.clone(), sender.clone());
        let (promised, mut producer) = rig.promise(&shape("u8[1]")).unwrap();
        let download = rig.from_device_async(&rig.copy(&promised).to(&rig).unwrap());
        rig.holding(&[0]).definition_event().on_ready(move |_| {
            producer.fill([], row(&[1])).unwrap();
            told.send(download.wait()).unwrap();
        });

        let ((promised, mut producer), told) =
            (rig.promise(&shape("u8[1]")).unwrap(), sender.clone());
        let copy = rig.copy(&promised).to(&rig).unwrap();
        promised
            .definition_event()
            .on_ready(move |_| told.send(manager.from_device(&copy)).unwrap());
        producer.fill([], row(&[1])).unwrap();
        results.iter().take(2).for_each(|result| assert_eq!(bytes_of(&result.unwrap()), [1]));
    }
}

#[test]
fn a_callback_may_wait_for_a_promise_whose_upload_has_yet_to_be_issued() {
    let (rig, data, (sender, results)) = (Rig::tiny(), pattern(20 * KIB, 1), mpsc::channel());
    let (promised, mut producer) = rig.promise(row(&data).shape()).unwrap();
    let (download, ready) = (rig.from_device_async(&promised), rig.holding(&[0]));
    let hold = rig.backend.hold_next();
    producer.fill([], owned(&data)).unwrap();
    ready.definition_event().on_ready(move |_| sender.send(download.wait()).unwrap());
    settle();
    assert!(!promised.definition_event().is_recorded());
    hold.release();
    assert!(bytes_of(&results.recv().unwrap().unwrap()) == data);
}

#[test]
fn an_upload_past_the_spill_limit_returns_from_behind_its_own_threads_promise() {
    let rig = Rig::with(DeviceOptions::default(), tiny_staging().spill_bytes(KIB));
    let [old, new] = [1, 2].map(|seed| pattern(20 * KIB, seed));
    let (mut buffer, mut producer) = rig.promise(row(&old).shape()).unwrap();
    let (earlier, mut source) = (rig.from_device_async(&buffer), new.clone());
    rig.to_device_into(row(&source), &mut buffer).unwrap();
    source.fill(0);
    producer.fill([], row(&old)).unwrap();
    assert!(bytes_of(&earlier.wait().unwrap()) == old);
    assert!(rig.read(&buffer) == new);
    eventually(|| rig.stats().spilled == 0);
}

#[test]
fn pops_that_time_out_side_by_side_leave_the_outfeed_in_order() {
    let rig = Rig::new();
    let mut promises = [(); 2].map(|()| rig.promise(&shape("u8[1]")).unwrap());
    promises.iter().for_each(|(buffer, _)| rig.outfeed().push(buffer, None).unwrap());
    // A pop that took a value while it waited would hand this one to the other.
    promises[1].1.fill([], row(&[2])).unwrap();
    let times_out = |patience| {
        let popped = rig.outfeed().pop(Some(Instant::now() + Duration::from_millis(patience)));
        assert!(matches!(popped, Err(Error::TimedOut)), "{popped:?}");
    };
    thread::scope(|threads| {
        threads.spawn(|| times_out(200));
        threads.spawn(|| times_out(300));
    });
    assert_eq!(rig.stats().outfeed, 2);
    promises[0].1.fill([], row(&[1])).unwrap();
    assert_eq!([(); 2].map(|()| bytes_of(&rig.outfeed().pop(None).unwrap())), [[1], [2]]);
}

#[test]
fn work_behind_a_kept_producer_ends_when_the_device_is_lost() {
    let rig = Rig::new();
    let (buffer, _kept) = rig.promise(&shape("u8[4]")).unwrap();
    let (download, copy) = (rig.from_device_async(&buffer), rig.copy(&buffer).to(&rig).unwrap());
    std::thread::scope(|scope| {
        let blocking = scope.spawn(|| rig.from_device(&buffer).map(drop));
        eventually(|| rig.stats().parked == 3);
        rig.backend.inject(Call::CreateStream, 1, FaultKind::Lost);
        rig.device().create_stream(Priority::Default).unwrap_err();
        let outcomes =
            [download.wait().map(drop), copy.definition_event().wait(), blocking.join().unwrap()];
        assert!(
            outcomes.iter().all(|outcome| outcome
                .as_ref()
                .unwrap_err()
                .fault()
                .unwrap()
                .is_fatal())
        );
    });
}
