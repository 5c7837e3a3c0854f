//! The handlers keep to the program's stream. One that waited for a held stream would hang its test.

use std::ptr;
use std::time::{Duration, Instant};

use bufferry::{
    Device, Error, Platform, Priority, RawStream, StreamPolicy, TransferManager, TransferOptions,
};
use bufferry_ffi::calls::{discard_offloaded, offloaded};
use cudarc::driver::sys;

use crate::program::Program;
use crate::xla::{Code, Execution, assert_refused};
use crate::{NAME, attach, attached, on_any_driver, pattern, pop, push, row};

const LEN: usize = 4096;

/// Fills the manager's pools, since a real driver's allocation may wait for a held stream.
fn warm_up(manager: &TransferManager, program: &Program) {
    let array = program.row(LEN);
    push(manager, &[0; LEN]);
    program.infeed(&[&array]).unwrap();
    program.offload(&[&array]).unwrap();
    program.reload(&[&array]).unwrap();
    program.outfeed(&[&array]).unwrap();
    pop(manager).unwrap();
}

fn warmed_up(program: &Program) -> TransferManager {
    let manager = attached();
    warm_up(&manager, program);
    manager
}

/// Writes over whatever memory the manager's pools would hand out next.
fn churn(manager: &TransferManager) {
    let buffers = Vec::from_iter(["", "{0:S(5)}"].repeat(4).into_iter().map(|space| {
        let mut buffer = manager.allocate(&format!("u8[{LEN}]{space}").parse().unwrap()).unwrap();
        manager.to_device_into(row(&[0xEE; LEN]), &mut buffer).unwrap();
        buffer
    }));
    stand_in::settle();
    drop(buffers);
}

/// Makes each call on one array, which the program overwrites before and after, while the stream is held.
fn call_while_held(program: &mut Program, after_each: fn(&mut Program)) {
    let (manager, array) = (warmed_up(program), program.row(LEN));
    let [fed, saved, given, junk] = [1, 2, 3, 4].map(|seed| pattern(LEN, seed));
    push(&manager, &fed);
    let hold = program.stream.hold().unwrap();

    program.write(&array, &junk);
    program.infeed(&[&array]).unwrap();
    after_each(program);
    let taken = program.snapshot(&array);
    program.write(&array, &saved);
    program.offload(&[&array]).unwrap();
    after_each(program);
    program.write(&array, &given);
    program.outfeed(&[&array]).unwrap();
    after_each(program);
    program.write(&array, &junk);
    program.reload(&[&array]).unwrap();
    after_each(program);
    let restored = program.snapshot(&array);
    program.write(&array, &junk);

    churn(&manager);
    let soon = Instant::now() + Duration::from_millis(20);
    assert!(matches!(manager.outfeed().pop(Some(soon)), Err(Error::TimedOut)));
    assert!(!taken.is_taken());
    hold.release();
    assert!([taken.wait(), restored.wait(), pop(&manager).unwrap()] == [fed, saved, given]);
}

#[test]
fn calls_return_while_the_stream_is_held_and_keep_its_order() {
    on_any_driver(|| call_while_held(&mut Program::new(), |_| {}));
}

#[test]
fn the_stream_may_be_destroyed_as_soon_as_a_call_returns() {
    on_any_driver(|| call_while_held(&mut Program::new(), Program::replace_stream));
}

#[test]
fn the_stream_waits_for_an_upload_that_is_held_up_and_the_call_does_not() {
    on_any_driver(|| {
        let (device, program) = (Device::open(Platform::Cuda, 0).unwrap(), Program::new());
        let uploads = device.create_stream(Priority::Default).unwrap();
        let options =
            TransferOptions::default().stream_policy(StreamPolicy::Merged(uploads.clone()));
        let manager = attach(NAME, TransferManager::with_options(device, options).unwrap());
        warm_up(&manager, &program);
        let (result, hold) = (program.row(LEN), uploads.hold().unwrap());
        push(&manager, &pattern(LEN, 1));
        program.infeed(&[&result]).unwrap();
        let taken = program.snapshot(&result);
        stand_in::settle();
        assert!(!taken.is_taken());
        hold.release();
        assert!(taken.wait() == pattern(LEN, 1));
    });
}

#[test]
fn a_reload_on_another_stream_follows_the_offload() {
    on_any_driver(|| {
        let (first, second) = (Program::new(), Program::new());
        let (_manager, value) = (warmed_up(&first), pattern(LEN, 1));
        let (result, hold) = (second.row(LEN), first.stream.hold().unwrap());
        first.offload(&[&first.holding(&value)]).unwrap();
        second.reload(&[&result]).unwrap();
        let restored = second.snapshot(&result);
        stand_in::settle();
        assert!(!restored.is_taken());
        hold.release();
        assert!(restored.wait() == value);
    });
}

#[test]
fn a_discarded_value_keeps_its_memory_until_its_copy_has_stopped() {
    on_any_driver(|| {
        let program = Program::new();
        let (manager, hold) = (warmed_up(&program), program.stream.hold().unwrap());
        program.offload(&[&program.holding(&[1; LEN])]).unwrap();
        assert_eq!(discard_offloaded(NAME, None).unwrap(), 1);
        let next = manager.pinned_literal(row(&[0; LEN]).shape()).unwrap();
        hold.release();
        program.finish();
        assert!(next == row(&[0; LEN]));
    });
}

#[test]
fn a_capturing_stream_is_refused_and_its_capture_is_unharmed() {
    on_any_driver(|| {
        let (manager, program) = (attached(), Program::new());
        let array = program.holding(&[1]);
        program.offload(&[&array]).unwrap();
        push(&manager, &[2]);

        let stream = ptr::with_exposed_provenance_mut(program.stream.raw().0 as usize);
        let (mut context, mut graph) = (ptr::null_mut(), ptr::null_mut());
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
        unsafe {
            sys::cuDevicePrimaryCtxRetain(&mut context, 0).result().unwrap();
            sys::cuCtxSetCurrent(context).result().unwrap();
            sys::cuStreamBeginCapture_v2(stream, mode).result().unwrap();
        }
        for call in [Execution::infeed, Execution::outfeed, Execution::offload, Execution::reload] {
            assert_refused(call(&program, &[&array]), Code::FAILED_PRECONDITION, "captur");
        }
        unsafe {
            sys::cuStreamEndCapture(stream, &mut graph).result().unwrap();
            sys::cuGraphDestroy(graph).result().unwrap();
        }

        assert_eq!((manager.stats().outfeed, offloaded(NAME, None).unwrap()), (0, 1));
        program.infeed(&[&array]).unwrap();
        assert_eq!(program.read(&array), [2]);
    });
}

#[test]
fn a_stream_that_cannot_be_used_is_refused_before_a_value_is_taken() {
    on_any_driver(|| {
        let (manager, program) = (attached(), Program::new());
        let array = program.row(1);
        push(&manager, &[1]);
        let per_thread = Execution::new(NAME, Some(RawStream(2)), 0);
        assert_refused(per_thread.infeed(&[&array]), Code::INTERNAL, "per-thread");
        let nowhere = Execution::new(NAME, Some(program.stream.raw()), 4096);
        assert_refused(nowhere.infeed(&[&array]), Code::UNAVAILABLE, "4096");
        assert_eq!(manager.stats().infeed, 1);
    });
}
