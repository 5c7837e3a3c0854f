//! Events that leave for a runtime and come back, with streams held and calls made to fail.

use bufferry::testing::Call;
use bufferry::{FaultKind, Priority, TransferOptions};
use bufferry_ffi::c::*;

use crate::{Outcome, PATIENCE, assert_refused, discrete, made, outcome};

fn stream_of(manager: &BufferryManager) -> BufferryStream {
    BufferryStream(manager.0.device().create_stream(Priority::Default).unwrap())
}

/// An event for the stream's work, by way of the backend's own.
fn round_trip(manager: &BufferryManager, stream: &BufferryStream) -> Outcome<BufferryEvent> {
    let (manager, mut raw) = (Some(manager), 0);
    let recorded = made(|out| bufferry_event_record(manager, Some(stream), out))?;
    let _exported =
        made(|out| bufferry_event_export(manager, Some(&recorded), Some(&mut raw), out))?;
    made(|out| unsafe { bufferry_event_adopt(manager, raw, out) })
}

fn wait(event: &BufferryEvent) -> Outcome<()> {
    outcome(bufferry_event_wait(Some(event), PATIENCE.as_nanos() as i64))
}

#[test]
fn events_of_a_held_stream_delay_no_others_however_many_there_are() {
    let (_, manager) = discrete(TransferOptions::default());
    let (held, free) = (stream_of(&manager), stream_of(&manager));
    let hold = held.0.hold().unwrap();
    let late = [(); 10].map(|()| round_trip(&manager, &held).unwrap());
    wait(&round_trip(&manager, &free).unwrap()).unwrap();
    stand_in::settle();
    assert!(late.iter().all(|event| event.0.status().is_none()));
    hold.release();
    late.iter().try_for_each(wait).unwrap();
}

#[test]
fn whichever_call_fails_no_event_is_ready_too_early() {
    for call in [Call::CreateStream, Call::CreateEvent, Call::Record, Call::Wait] {
        for nth in 1.. {
            let (backend, manager) = discrete(TransferOptions::default());
            let stream = stream_of(&manager);
            let (hold, before) = (stream.0.hold().unwrap(), backend.counters().calls(call));
            backend.inject(call, nth, FaultKind::Failed);
            // A backend that cannot record or wait may sleep for the stream instead.
            let first = std::thread::scope(|threads| {
                let trip = threads.spawn(|| round_trip(&manager, &stream));
                stand_in::settle();
                // The stream stays held only if the trip is over.
                let hold = trip.is_finished().then_some(hold);
                let first = trip.join().unwrap();
                let is_ready = first.as_ref().is_ok_and(|event| event.0.status().is_some());
                assert!(hold.is_none() || !is_ready, "{call:?} {nth}");
                first
            });
            let has_fired = backend.counters().calls(call) >= before + nth;
            backend.clear_injections();
            wait(&round_trip(&manager, &stream).unwrap()).unwrap();
            if !has_fired {
                assert!(first.is_ok() && nth > 1, "{call:?}");
                break;
            }
            assert_refused(first, BUFFERRY_DEVICE_FAILED, "");
        }
    }
}
