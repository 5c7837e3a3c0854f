//! Order, outcomes and faults on streams.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::mpsc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread;

use bufferry_backend::testing::Call;
use bufferry_backend::{DeviceError, FaultKind, Platform};

use crate::*;

#[test]
fn an_event_is_pending_until_its_work_has_run() {
    let (_, device) = open();
    let (stream, block) = (stream(&device), block(&device, 64));
    assert!(stream.is_idle());
    let hold = stream.hold().unwrap();
    let filled = fill(&stream, &block, 7);
    assert_eq!((filled.status(), stream.is_idle()), (None, false));
    assert_eq!(block_on_until(filled.clone(), Some(Instant::now() + MOMENT)), None);
    hold.release();
    assert_eq!(awaited(filled.clone()), Ok(()));
    assert!(filled.is_reached() && stream.is_idle());
    assert_eq!(read(&device, &block, &filled), [7; 64]);
}

#[test]
fn a_reader_on_another_stream_waits() {
    let (backend, device) = open();
    let block = block(&device, 64);
    let hold = backend.hold_next();
    let filled = fill(&stream(&device), &block, 7);
    thread::scope(|scope| {
        let reader = scope.spawn(|| read(&device, &block, &filled));
        eventually(|| backend.counters().calls(Call::Enqueue) == 2);
        settle();
        assert!(!reader.is_finished());
        hold.release();
        assert_eq!(reader.join().unwrap(), [7; 64]);
    });
}

#[test]
fn needless_waits_are_skipped() {
    let (backend, device) = open();
    let (producer, consumer) = (stream(&device), stream(&device));
    let complete = producer.record().unwrap();
    complete.wait().unwrap();
    let _hold = producer.hold().unwrap();
    let [older, newer, newest] = [(); 3].map(|()| producer.record().unwrap());
    let waits = |stream: &Stream, event: &Event| {
        stream.wait_for(&event.clone().into()).unwrap();
        backend.counters().calls(Call::Wait)
    };
    assert_eq!(waits(&consumer, &complete), 0);
    assert_eq!(waits(&producer, &newest), 0);
    assert_eq!(waits(&consumer, &newer), 1);
    assert_eq!(waits(&consumer, &older), 1);
    assert_eq!(waits(&consumer, &newest), 2);
    assert_eq!((device.stats().waits_issued, device.stats().waits_skipped), (2, 3));
}

#[test]
fn a_frontier_keeps_the_newest_event_of_each_stream() {
    let (_, device) = open();
    let (slow, quick) = (stream(&device), stream(&device));
    let (first_hold, other_hold) = (slow.hold().unwrap(), quick.hold().unwrap());
    let (older, second_hold) = (slow.record().unwrap(), slow.hold().unwrap());
    let mut frontier = nothing();
    [slow.tail(), older.clone(), quick.tail()].iter().for_each(|event| frontier.insert(event));
    assert_eq!(frontier.iter().count(), 2);
    drop((first_hold, other_hold));
    older.wait().and(quick.tail().wait()).unwrap();
    assert!(!frontier.refresh());
    second_hold.release();
    eventually(|| frontier.refresh());
}

#[test]
fn unwatched_events_are_reused() {
    let (backend, device) = open();
    let stream = stream(&device);
    for _ in 0..500 {
        let (ran, runs) = mpsc::channel();
        stream.run_on_host(&nothing(), move || ran.send(()).unwrap()).unwrap();
        runs.recv().unwrap();
    }
    assert!(backend.counters().calls(Call::CreateEvent) <= 20);
}

#[test]
fn a_late_fault_fails_its_own_event_only() {
    let (backend, device) = open();
    let (stream, block) = (stream(&device), block(&device, 64));
    backend.inject(Call::Execute, 2, FaultKind::Failed);
    let events = [1, 2, 3].map(|byte| fill(&stream, &block, byte));
    assert_eq!(read(&device, &block, &events[2]), [3; 64]);
    assert_eq!(events.each_ref().map(|event| event.wait().is_ok()), [true, false, true]);
    assert!(events[1].is_reached() && stream.has_failed() && device.check().is_ok());
}

#[test]
fn a_fault_reaches_every_handle_on_its_point() {
    let (backend, device) = open();
    let (stream, block) = (stream(&device), block(&device, 64));
    let hold = stream.hold().unwrap();
    let mut frontier = Frontier::from(stream.tail());
    backend.inject(Call::Execute, 1, FaultKind::Failed);
    frontier.insert(&fill(&stream, &block, 1));
    hold.release();
    assert!(frontier.iter().all(|event| event.wait().is_err()));
    drop(frontier);
    assert!(stream.tail().wait().is_err());
}

#[test]
fn a_refused_operation_leaves_a_point_for_those_before_it() {
    let (backend, device) = open();
    let block = block(&device, 64);
    backend.inject(Call::Enqueue, 3, FaultKind::Failed);
    let ops = [1, 2, 3, 4].map(|byte| fill_op(&block, byte));
    let error = unsafe { stream(&device).submit(&nothing(), &ops) }.unwrap_err();
    assert_eq!(error.position, 2);
    assert_eq!(read(&device, &block, &error.enqueued.unwrap()), [2; 64]);
}

#[test]
fn a_record_that_keeps_failing_loses_the_device() {
    let (backend, device) = open();
    let stream = stream(&device);
    backend.inject(Call::Record, 1, FaultKind::Failed);
    assert_eq!(stream.record().unwrap_err().enqueued.unwrap().wait(), Ok(()));
    (1..=3).for_each(|nth| backend.inject(Call::Record, nth, FaultKind::Failed));
    let point = stream.record().unwrap_err().enqueued.unwrap();
    assert!(point.wait().unwrap_err().is_fatal() && !point.is_reached());
}

#[test]
fn a_lost_device_wakes_its_waiters_and_refuses_new_work() {
    let (backend, device) = open();
    let stream = stream(&device);
    let _hold = stream.hold().unwrap();
    let pending = stream.tail();
    let waiter = thread::spawn(move || awaited(pending));
    // The first poll is the future's, and the second is the waiter thread going to sleep.
    eventually(|| backend.counters().calls(Call::Poll) >= 2);
    backend.inject(Call::AllocateDevice, 1, FaultKind::Lost);
    let cause = device.memory(MemoryKind::Device).allocate(1).unwrap_err();
    assert_eq!(DeviceError::from(waiter.join().unwrap().unwrap_err()), cause);
    assert_eq!(stream.record().unwrap_err().cause, cause);
    assert_eq!(device.streams().borrow(Priority::Default).unwrap_err(), cause);
    assert!(!stream.tail().is_reached());
}

#[test]
fn a_loss_ends_a_blocking_wait_behind_a_hold() {
    let (backend, device) = open();
    let stream = stream(&device);
    let _hold = stream.hold().unwrap();
    let pending = stream.tail();
    let waiter = thread::spawn(move || pending.wait());
    // The waiter is asleep once it has stopped polling.
    eventually(|| {
        let polls = backend.counters().calls(Call::Poll);
        thread::sleep(Duration::from_millis(20));
        polls > 0 && polls == backend.counters().calls(Call::Poll)
    });
    backend.inject(Call::AllocateDevice, 1, FaultKind::Lost);
    device.memory(MemoryKind::Device).allocate(1).unwrap_err();
    eventually(|| waiter.is_finished());
    assert!(waiter.join().unwrap().unwrap_err().is_fatal());
}

#[test]
fn no_stream_passes_work_that_a_lost_device_could_not_record() {
    let ((backend, lost), (_, sound)) = (open(), open());
    (1..=3).for_each(|nth| backend.inject(Call::CreateEvent, nth, FaultKind::Failed));
    let point = stream(&lost).record_foreign_work().unwrap_err().enqueued.unwrap();
    assert!(stream(&sound).wait_for(&point.into()).is_err());
}

#[test]
fn a_panic_in_a_closure_fails_its_event_with_the_message() {
    let device = Device::open(Platform::Host, 0).unwrap();
    let stream = device.streams().borrow(Priority::Default).unwrap();
    let failed = stream.run_on_host(&nothing(), || panic!("index {} is out of range", 9)).unwrap();
    let later = stream.run_on_host(&nothing(), || {}).unwrap();
    assert_eq!(later.wait(), Ok(()));
    let fault = failed.wait().unwrap_err();
    assert_eq!(fault.to_string(), "a host closure panicked: index 9 is out of range");
    assert!(!fault.is_fatal() && failed.is_reached());
    drop(stream);
    assert_eq!(device.stats().streams.discarded, 1);
}

#[test]
fn a_host_kernel_reaches_discrete_memory() {
    let (_, device) = open();
    assert!(!device.info().host_addressable);
    let block = block(&device, 8);
    let (view, address) = (device.clone(), block.address());
    let kernel = move || unsafe { view.host_view(address).unwrap().write_bytes(5, 8) };
    let done = stream(&device).run_on_host(&nothing(), kernel).unwrap();
    assert_eq!(read(&device, &block, &done), [5; 8]);
}

#[test]
fn threads_on_shuffled_streams_see_their_own_writes() {
    let backend = Arc::new(TestBackend::discrete_host(0).shuffled(3));
    let device = Device::new(backend.clone(), DeviceOptions::default().memory_limit(1 << 20));
    let streams = [(); 3].map(|()| stream(&device));
    thread::scope(|scope| {
        for worker in 0..3 {
            let (device, streams) = (&device, &streams);
            scope.spawn(move || {
                for round in 0..80 {
                    let byte = worker * 80 + round;
                    // Dropped with its work in flight, so early reuse would spoil the next block.
                    fill(&streams[usize::from(round + 1) % 3], &block(device, 256), 255);
                    let block = block(device, 256);
                    let filled = fill(&streams[usize::from(round) % 3], &block, byte);
                    assert_eq!(read(device, &block, &filled), [byte; 256]);
                }
            });
        }
    });
    drop((streams, device));
    eventually(|| {
        let left = backend.counters();
        (left.live_device_bytes, left.live_streams, left.live_events) == (0, 0, 0)
    });
    eventually(|| Arc::strong_count(&backend) == 1);
}

#[test]
fn a_restless_future_still_meets_its_deadline() {
    let restless = poll_fn(|cx| {
        cx.waker().wake_by_ref();
        Poll::<()>::Pending
    });
    assert_eq!(block_on_until(restless, Some(Instant::now() + MOMENT)), None);
}

#[test]
fn a_dropped_future_lets_go_of_its_task() {
    struct Task;
    impl Wake for Task {
        fn wake(self: Arc<Self>) {
            unreachable!("the future was dropped");
        }
    }
    let (_, device) = open();
    let (stream, task) = (stream(&device), Arc::new(Task));
    let _hold = stream.hold().unwrap();
    let waker = Waker::from(Arc::clone(&task));
    assert!(pin!(stream.tail()).poll(&mut Context::from_waker(&waker)).is_pending());
    drop(waker);
    assert_eq!(Arc::strong_count(&task), 1);
}

#[test]
fn polling_what_is_known_leaves_the_device_to_the_waiter_thread() {
    let (backend, device) = open();
    let stream = stream(&device);
    let hold = stream.hold().unwrap();
    let event = stream.tail();
    for _ in 0..10 {
        assert!(event.poll_known(&mut Context::from_waker(Waker::noop())).is_pending());
    }
    assert!(backend.counters().calls(Call::Poll) <= 1);
    hold.release();
    let known = poll_fn(|cx| event.poll_known(cx));
    assert_eq!(block_on_until(known, Some(Instant::now() + PATIENCE)), Some(Ok(())));
}

/// A stream that is capturing, and where its next point will arrive.
fn capturing(backend: &TestBackend, device: &Device) -> (Stream, mpsc::Receiver<Event>) {
    let (stream, (sender, points)) = (stream(device), mpsc::channel());
    backend.set_capturing(stream.raw(), true);
    stream.on_next_point(move |point| sender.send(point).unwrap());
    assert!(stream.record().is_err() && stream.wait_for(&nothing()).is_err());
    assert_eq!(points.try_recv(), Err(mpsc::TryRecvError::Empty));
    (stream, points)
}

#[test]
fn the_next_point_comes_with_a_record_a_wait_or_the_last_drop() {
    let (backend, device) = open();
    let uses: [fn(Stream) -> Option<Stream>; 3] = [
        |stream| stream.record().map(|_| stream).ok(),
        |stream| stream.wait_for(&nothing()).map(|()| stream).ok(),
        |_| None,
    ];
    for next_use in uses {
        let (stream, points) = capturing(&backend, &device);
        backend.set_capturing(stream.raw(), false);
        let _kept = next_use(stream);
        assert_eq!(points.try_recv().unwrap().wait(), Ok(()));
    }
}

#[test]
fn what_waits_for_a_point_that_cannot_be_recorded_is_leaked() {
    let (backend, device) = open();
    let (stream, points) = capturing(&backend, &device);
    drop(stream);
    assert_eq!(points.try_recv(), Err(mpsc::TryRecvError::Empty));
}
