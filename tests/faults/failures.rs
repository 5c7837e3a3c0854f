//! Who is told of a failure, and who is not.

use std::sync::mpsc;
use std::thread;

use bufferry::testing::Call;
use bufferry::{DeviceOptions, Error, FaultKind, Literal, TransferOptions};

use crate::rig::*;

#[test]
fn every_dependent_gets_the_first_cause_and_the_leafs_path() {
    for call in [Call::Enqueue, Call::Execute] {
        let (rig, data) = (Rig::tiny(), pattern(KIB, 1));
        let inner = Literal::tuple([row(&data), row(&data)]).unwrap();
        let tree = Literal::tuple([row(&data), inner]).unwrap();
        // Behind the hold a late fault is still unknown when the dependents are issued.
        let hold = rig.backend.hold_next();
        rig.backend.inject(call, 2, FaultKind::Failed);
        let buffer = rig.to_device(&tree).unwrap();
        let copy = rig.copy(&buffer).to(&rig).unwrap();
        let download = rig.from_device_async(&copy);
        hold.release();

        let events = [&buffer, &copy].map(|buffer| buffer.definition_event().wait());
        for outcome in events.into_iter().chain([download.wait().map(drop)]) {
            let expected =
                format!("the copy that starts at leaf {{1,0}} failed: injected fault in {call:?}");
            assert_eq!(outcome.unwrap_err().to_string(), expected);
        }
        assert!(rig.read(&rig.holding(&data)) == data);
    }
}

#[test]
fn a_failed_free_is_not_blamed_on_the_next_upload() {
    let rig = Rig::with(DeviceOptions::default().cache_limit(0), TransferOptions::default());
    let first = rig.holding(&[1; 8]);
    rig.backend.inject(Call::Free, 1, FaultKind::Failed);
    drop(first);
    eventually(|| rig.stats().device.memory.reserved == 0);
    assert_eq!(rig.read(&rig.holding(&[2; 8])), [2; 8]);
    let faults = rig.device().take_cleanup_faults();
    assert_eq!(
        faults.iter().map(ToString::to_string).collect::<Vec<_>>(),
        ["injected fault in Free"]
    );
}

#[test]
fn a_callback_may_transfer_drop_and_wait_with_one_stream_and_one_thread() {
    let rig = Rig::with(DeviceOptions::default(), tiny_staging().pooled_streams(1).threads(1));
    let (data, (sender, results)) = (pattern(20 * KIB, 1), mpsc::channel());
    let (manager, buffer) = (rig.manager.clone(), rig.to_device(row(&data)).unwrap());
    buffer.definition_event().on_ready(move |_| {
        let download = manager.from_device_async(&manager.copy(&buffer).to(&manager).unwrap());
        drop(buffer);
        sender.send(download.wait()).unwrap();
    });
    assert!(bytes_of(&results.recv().unwrap().unwrap()) == data);
}

#[test]
fn a_callback_does_not_block_on_a_promise_of_any_device() {
    let (ours, other, (sender, results)) = (Rig::new(), Rig::new(), mpsc::channel());
    for promiser in [&ours, &other] {
        let (promised, mut producer) = promiser.promise(&shape("u8[1]")).unwrap();
        let (sender, event) = (sender.clone(), ours.holding(&[1]).definition_event());
        event.on_ready(move |_| sender.send(promised.definition_event().wait()).unwrap());
        event.on_ready(move |_| producer.finish([]).unwrap());
        assert!(matches!(results.recv().unwrap(), Err(Error::WouldDeadlock)));
    }
}

#[test]
fn a_loss_ends_every_kind_of_wait_behind_a_held_stream() {
    let (rig, data) = (Rig::tiny(), pattern(20 * KIB, 1));
    let (buffer, _hold) = (rig.holding(&data), rig.backend.hold_all());
    let copy = rig.copy(&buffer).to(&rig).unwrap();
    let (download, (sender, called)) = (rig.from_device_async(&copy), mpsc::channel());
    copy.definition_event().on_ready(move |outcome| sender.send(outcome).unwrap());
    thread::scope(|threads| {
        let waiters = [
            threads.spawn(|| copy.definition_event().wait()),
            threads.spawn(|| rig.from_device(&buffer).map(drop)),
            threads.spawn(|| rig.to_device(row(&data))?.definition_event().wait()),
            threads.spawn(|| download.wait().map(drop)),
            threads.spawn(move || called.recv().unwrap()),
        ];
        settle();
        rig.backend.inject(Call::CreateStream, 1, FaultKind::Lost);
        _ = rig.device().create_stream(Default::default());
        for waiter in waiters {
            let error = waiter.join().unwrap().unwrap_err();
            assert!(error.to_string().ends_with("injected fault in CreateStream"), "{error}");
        }
    });
}

#[test]
fn a_producer_that_gives_up_on_a_lost_device_passes_that_cause_on() {
    let rig = Rig::new();
    let (promised, producer) = rig.promise(&shape("u8[1]")).unwrap();
    let (download, launch) = (rig.from_device_async(&promised), rig.launch(&rig.stream()).unwrap());
    let launched = launch.event().clone();
    rig.backend.inject(Call::CreateStream, 1, FaultKind::Lost);
    let cause = rig.device().create_stream(Default::default()).unwrap_err().to_string();
    drop((producer, launch));
    assert_eq!(download.wait().unwrap_err().to_string(), cause);
    assert_eq!(launched.wait().unwrap_err().to_string(), cause);
}
