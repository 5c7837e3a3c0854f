//! The ways to learn that a transfer is over, and what ends a manager.

use std::pin::Pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;

use bufferry::Error;

use crate::rig::Rig;
use crate::support::{
    PATIENCE, Pause, assert_silent, assert_waiting, filled, in_good_time, refused, settle, shape,
    soon,
};

const VALUE: &str = "(u8[8], f32[100])";

fn a_deadline_passes_and_the_transfer_goes_on(rig: &Rig) {
    let pause = Pause::of(&rig.stream);
    let download = rig.from_device_async(&rig.produce(VALUE, 1));
    refused!(download.wait_deadline(soon()), Error::TimedOut);
    settle();
    assert!(download.status().is_none());
    pause.release();
    download.wait_deadline(in_good_time()).unwrap();
    assert!(matches!(download.status(), Some(Ok(()))));
    assert_eq!(download.wait().unwrap(), filled(VALUE, 1));
}

fn a_future_is_woken(rig: &Rig) {
    struct Bell(mpsc::Sender<()>);
    impl Wake for Bell {
        fn wake(self: Arc<Self>) {
            _ = self.0.send(());
        }
    }
    let (pause, (bell, rung)) = (Pause::of(&rig.stream), mpsc::channel());
    let mut download = rig.from_device_async(&rig.produce(VALUE, 1));
    let waker = Waker::from(Arc::new(Bell(bell)));
    let mut poll = || Pin::new(&mut download).poll(&mut Context::from_waker(&waker));
    settle();
    assert!(poll().is_pending());
    pause.release();
    let value = loop {
        rung.recv_timeout(PATIENCE).unwrap();
        if let Poll::Ready(value) = poll() {
            break value.unwrap();
        }
    };
    assert_eq!(value, filled(VALUE, 1));
    assert!(matches!(poll(), Poll::Ready(Err(Error::Consumed))));
}

fn callbacks_run_off_the_callers_thread(rig: &Rig) {
    let (pause, (sender, calls)) = (Pause::of(&rig.stream), mpsc::channel());
    let (mut buffer, uploaded) = (rig.produce(VALUE, 1), sender.clone());
    let upload = rig.to_device_into(filled(VALUE, 2), &mut buffer).unwrap();
    upload.on_ready(move |done| _ = uploaded.send((thread::current().id(), done.map(|()| None))));
    let download = rig.from_device_async(&buffer);
    download.on_ready(move |value| _ = sender.send((thread::current().id(), value.map(Some))));
    assert_silent(&calls);
    pause.release();

    let (threads, results): (Vec<_>, Vec<_>) = calls.iter().unzip();
    assert!(threads.len() == 2 && !threads.contains(&thread::current().id()));
    let values: Vec<_> = results.into_iter().filter_map(Result::unwrap).collect();
    assert_eq!(values, [filled(VALUE, 2)]);
}

fn a_refusal_comes_through_the_callback(rig: &Rig) {
    let (unwritten, (sender, calls)) = (rig.allocate(&shape(VALUE)).unwrap(), mpsc::channel());
    rig.from_device_async(&unwritten).on_ready(move |result| _ = sender.send(result));
    refused!(calls.recv_timeout(PATIENCE).unwrap(), Error::Undefined { .. });
}

fn a_callback_may_transfer_but_not_wait_for_its_user(rig: &Rig) {
    let ((promised, _producer), ready) =
        (rig.promise(&shape(VALUE)).unwrap(), rig.produce(VALUE, 1));
    let (manager, (sender, calls)) = ((**rig).clone(), mpsc::channel());
    ready.definition_event().on_ready(move |_| {
        _ = sender.send((manager.from_device(&ready), manager.from_device(&promised)));
    });
    let (ready, promised) = calls.recv_timeout(PATIENCE).unwrap();
    assert_eq!(ready.unwrap(), filled(VALUE, 1));
    refused!(promised, Error::WouldDeadlock);
}

fn work_outlives_its_manager_and_its_buffer(rig: &Rig) {
    let rig = rig.logical(Default::default());
    let pause = Pause::of(&rig.stream);
    let download = rig.from_device_async(&rig.produce(VALUE, 1));
    drop(rig);
    assert_waiting(download.event());
    pause.release();
    assert_eq!(download.wait().unwrap(), filled(VALUE, 1));
}

fn a_shutdown_fails_parked_work_and_refuses_more(rig: &Rig) {
    let ((promised, _producer), ready) =
        (rig.promise(&shape(VALUE)).unwrap(), rig.produce(VALUE, 1));
    let parked = rig.from_device_async(&promised);
    rig.shutdown(in_good_time()).unwrap();
    refused!(parked.wait(), Error::ShutDown);
    refused!(rig.from_device(&ready), Error::ShutDown);
    refused!(rig.to_device(&filled(VALUE, 1)), Error::ShutDown);
}

super::cases![
    a_deadline_passes_and_the_transfer_goes_on,
    a_future_is_woken,
    callbacks_run_off_the_callers_thread,
    a_refusal_comes_through_the_callback,
    a_callback_may_transfer_but_not_wait_for_its_user,
    work_outlives_its_manager_and_its_buffer,
    a_shutdown_fails_parked_work_and_refuses_more,
];
