//! Forks, exits, drops and other ends. Most run in a child, which must print no panic and exit with status 0.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;
use std::{mem, panic, thread};

use bufferry::testing::Call;
use bufferry::{
    Device, DeviceError, Error, FaultKind, Literal, Platform, Priority, Source, TransferManager,
};
use bufferry_tests::process::in_fork;
use stand_in::{StandIn, rerun};

use crate::rig::*;

type Handles = Vec<Box<dyn Any>>;

/// One of each kind of handle, with work parked and in flight.
fn busy_handles(manager: &TransferManager) -> Handles {
    let stream = manager.device().create_stream(Priority::Default).unwrap();
    let source = Source::owned(pattern(20 * KIB, 1), |data| Ok(row(data))).unwrap();
    let buffer = manager.to_device(source).unwrap();
    let (promised, producer) = manager.promise(buffer.shape()).unwrap();
    let downloads = [&buffer, &promised].map(|buffer| manager.from_device_async(buffer));
    let mut launch = manager.launch(&stream).unwrap();
    launch.output(buffer.shape()).unwrap();
    let watchers = (downloads, buffer.definition_event(), buffer.as_view().export().unwrap());
    vec![
        Box::new(manager.clone()),
        Box::new((buffer, promised)),
        Box::new(watchers),
        Box::new(producer),
        Box::new((launch, stream)),
    ]
}

#[test]
fn handles_may_be_dropped_in_any_order_with_work_pending() {
    for mut order in 0..(1..=5).product::<usize>() {
        let rig = Rig::tiny();
        let (backend, hold) = (Arc::clone(&rig.backend), rig.backend.hold_all());
        let (mut handles, _watchdog) = (busy_handles(&rig), Watchdog::new(""));
        drop(rig);
        for left in (1..=handles.len()).rev() {
            drop(handles.remove(order % left));
            order /= left;
        }
        hold.release();
        eventually(|| {
            let left = backend.counters();
            left.live_device_bytes + left.live_pinned_bytes + left.live_streams + left.live_events
                == 0
        });
    }
}

#[test]
fn a_process_exits_with_work_pending() {
    StandIn::new().rerun(|| {
        let rig = Rig::tiny();
        let cuda = TransferManager::new(Device::open(Platform::Cuda, 0).unwrap());
        mem::forget((rig.backend.hold_all(), stand_in::hold()));
        for manager in [&rig.manager, &cuda] {
            drop(busy_handles(manager));
            mem::forget(busy_handles(manager));
        }
        settle();
    });
}

#[test]
fn nothing_aborts_when_every_release_fails_during_an_unwind() {
    rerun(
        |_| {},
        || {
            for kind in [FaultKind::Failed, FaultKind::Lost] {
                let rig = Rig::tiny();
                let handles = (busy_handles(&rig), rig.stream(), rig.holding(&[1; 8]));
                for &call in Call::ALL.iter().filter(|call| **call != Call::Poll) {
                    (1..1000).for_each(|nth| rig.backend.inject(call, nth, kind));
                }
                let unwind = panic::AssertUnwindSafe(move || {
                    let _handles = handles;
                    panic::resume_unwind(Box::new(()))
                });
                panic::catch_unwind(unwind).unwrap_err();
                rig.trim();
                let faults = rig.device().take_cleanup_faults();
                assert!(faults[0].to_string().contains("injected fault"), "{faults:?}");
            }
        },
    );
}

#[test]
fn a_forked_child_is_refused_at_once_whatever_locks_were_held() {
    rerun(
        |_| {},
        || {
            let (rig, stop) = (Rig::tiny(), AtomicBool::new(false));
            let (buffer, _hold) = (rig.holding(&[1; 8]), rig.backend.hold_all());
            let (mut handles, pending) = (Some(busy_handles(&rig)), rig.from_device_async(&buffer));
            let mut launch = Some(rig.launch(&rig.stream()).unwrap());
            let event = launch.as_ref().unwrap().event().clone();
            let is_refused = |error| matches!(error, Some(Error::Device(DeviceError::Forked)));
            thread::scope(|threads| {
                threads.spawn(|| {
                    while !stop.load(Ordering::Relaxed) {
                        _ = (rig.stats(), event.status(), rig.device().take_cleanup_faults());
                    }
                });
                let forks = panic::catch_unwind(panic::AssertUnwindSafe(|| {
                    for _ in 0..100 {
                        in_fork(|| {
                            drop(handles.take());
                            is_refused(rig.to_device(row(&[1])).err())
                                && is_refused(rig.from_device(&buffer).err())
                                && is_refused(pending.event().wait().err())
                                && is_refused(launch.take().unwrap().run(|_, _| {}).err())
                                && is_refused(rig.shutdown(Instant::now() + PATIENCE).err())
                                && rig.stats().running + rig.trim() + rig.waits().len() == 0
                                && rig.device().take_cleanup_faults().is_empty()
                        });
                    }
                }));
                stop.store(true, Ordering::Relaxed);
                forks.unwrap();
            });
        },
    );
}

#[test]
fn a_process_that_can_start_no_thread_still_transfers_on_the_host() {
    // The harness then runs the test on the main thread.
    let no_threads =
        [("RUST_MIN_STACK", (1u64 << 60).to_string()), ("RUST_TEST_THREADS", "1".into())];
    rerun(
        |child| _ = child.envs(no_threads),
        || {
            assert!(thread::Builder::new().spawn(|| {}).is_err());
            let manager = TransferManager::new(Device::open(Platform::Host, 0).unwrap());
            let data = pattern(20 * MIB, 1);
            let source = Source::owned(data.clone(), |data| {
                Ok(Literal::tuple(data.chunks(10 * MIB).map(row))?)
            })
            .unwrap();
            let (promised, mut producer) = manager.promise(source.literal().shape()).unwrap();
            let download = manager.from_device_async(&promised);
            producer.fill([], source).unwrap();
            assert!(bytes_of(&download.wait().unwrap()) == data);
        },
    );
}
