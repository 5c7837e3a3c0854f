//! A runtime's streams and events. The bare backend plays the runtime.

use bufferry_backend::testing::Call;
use bufferry_backend::{Backend, DeviceError};

use crate::*;

#[test]
fn an_adopted_stream_covers_the_runtimes_work_and_is_not_destroyed() {
    let (backend, device) = open();
    let (raw, block) = (backend.create_stream(Priority::Default).unwrap(), block(&device, 8));
    let adopted = unsafe { device.adopt_stream(raw) }.unwrap();
    adopted.record().unwrap().wait().unwrap();
    let hold = backend.hold_next();
    unsafe { backend.enqueue(raw, &[fill_op(&block, 4)]) }.unwrap();
    let launched = adopted.record().unwrap();
    drop(adopted);
    assert_eq!((launched.status(), backend.counters().calls(Call::DestroyStream)), (None, 0));
    hold.release();
    assert_eq!(read(&device, &block, &launched), [4; 8]);
    unsafe { backend.destroy_stream(raw) }.unwrap();
}

#[test]
fn events_cross_over_in_both_directions_without_waiting_for_each_other() {
    let (backend, device) = open();
    let there_and_back = |event: Event| {
        let exported = device.export_event(&event.into()).unwrap();
        unsafe { device.adopt_event(exported.raw()) }.unwrap()
    };
    let slow = stream(&device);
    let hold = slow.hold().unwrap();
    let stuck = [(); 6].map(|()| there_and_back(slow.tail()));
    assert_eq!(awaited(there_and_back(stream(&device).record().unwrap())), Ok(()));
    assert!(stuck.iter().all(|event| event.status().is_none()));
    hold.release();
    assert_eq!(stuck.map(awaited), [const { Ok(()) }; 6]);
    drop((slow, device));
    eventually(|| backend.counters().live_events + backend.counters().live_streams == 0);
}

#[test]
fn a_capturing_stream_is_refused_and_left_alone() {
    let (backend, device) = open();
    let stream = stream(&device);
    backend.set_capturing(stream.raw(), true);
    assert_eq!(unsafe { device.adopt_stream(stream.raw()) }.unwrap_err(), DeviceError::Capturing);
    assert_eq!(stream.wait_for(&nothing()), Err(DeviceError::Capturing));
    assert_eq!(stream.record().unwrap_err().cause, DeviceError::Capturing);
    assert_eq!(backend.counters().calls(Call::Record), 0);
    backend.set_capturing(stream.raw(), false);
    assert!(stream.record().unwrap().wait().is_ok() && !stream.has_failed());
}

#[test]
fn an_event_for_all_work_follows_every_stream_and_no_later_work() {
    let (backend, device) = open();
    let (block, hold) = (block(&device, 64), backend.hold_next());
    let filled = fill(&stream(&device), &block, 1);
    let all = device.record_all().unwrap();
    settle();
    assert_eq!(all.status(), None);
    let _later = stream(&device).hold().unwrap();
    hold.release();
    assert_eq!((awaited(all), filled.status()), (Ok(()), Some(Ok(()))));
}

#[test]
fn an_event_for_all_work_is_never_reached_on_a_lost_device() {
    let (backend, device) = open();
    backend.inject(bufferry_backend::testing::Call::Poll, 1, bufferry_backend::FaultKind::Lost);
    for _ in 0..2 {
        let all = device.record_all().unwrap();
        assert!(all.wait().unwrap_err().is_fatal() && !all.is_reached());
    }
    assert!(device.check().is_err());
}
