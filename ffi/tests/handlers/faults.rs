//! The driver refuses a call, or the device is lost.

use std::thread;

use bufferry::{Literal, TransferManager};
use bufferry_ffi::calls::offloaded;
use stand_in::{ANY_CALL, code};

use crate::program::Program;
use crate::xla::{Buffer, Code, Outcome, assert_refused};
use crate::{NAME, attached, on_stand_in, pattern, pop, push, row};

/// Too long to share memory, so that each array is a copy of its own.
const LEN: usize = 100_000;

/// Fails each of the driver calls of `call` in turn, on a new manager that `prepare` has been given. `check` is told
/// whether the call succeeded, and the bytes that its value has.
fn sweep(
    prepare: impl Fn(&TransferManager, &Program, &[&Buffer], &[Vec<u8>]),
    call: impl Fn(&Program, &[&Buffer]) -> Outcome,
    check: impl Fn(&TransferManager, &Program, &[&Buffer], &[Vec<u8>], bool),
) {
    let mut refusals = 0;
    for nth in 1.. {
        let (manager, program) = (attached(), Program::new());
        let (arrays, value) =
            ([LEN; 2].map(|len| program.row(len)), [1, 2].map(|it| pattern(LEN, it)));
        let arrays = arrays.each_ref();
        prepare(&manager, &program, &arrays, &value);
        stand_in::settle();
        stand_in::reset_counters();
        stand_in::fail(ANY_CALL, nth, code::INVALID_VALUE);
        let outcome = call(&program, &arrays);
        stand_in::clear_failures();
        let was_injected = stand_in::counters().faults_injected > 0;
        assert!(was_injected || outcome.is_ok(), "{outcome:?}");
        refusals += usize::from(outcome.is_err());
        check(&manager, &program, &arrays, &value, outcome.is_ok());
        if !was_injected {
            break;
        }
    }
    assert!(refusals >= 5, "only {refusals} faults were reported");
}

fn write(program: &Program, arrays: &[&Buffer], value: &[Vec<u8>]) {
    arrays.iter().zip(value).for_each(|(array, bytes)| program.write(array, bytes));
}

fn erase(program: &Program, arrays: &[&Buffer]) {
    write(program, arrays, &[vec![0; LEN], vec![0; LEN]]);
}

#[track_caller]
fn assert_holds(program: &Program, arrays: &[&Buffer], value: &[Vec<u8>]) {
    assert!(arrays.iter().map(|array| program.read(array)).eq(value.iter().cloned()));
}

fn tuple(value: &[Vec<u8>]) -> Literal<'_> {
    Literal::tuple(value.iter().map(|bytes| row(bytes))).unwrap()
}

#[test]
fn an_infeed_that_fails_keeps_its_value() {
    on_stand_in(|| {
        sweep(
            |manager, _, _, value| manager.infeed().push(tuple(value), None).unwrap(),
            |program, arrays| program.infeed(arrays),
            |manager, program, arrays, value, succeeded| {
                assert_eq!(manager.stats().infeed, usize::from(!succeeded));
                if !succeeded {
                    program.infeed(arrays).unwrap();
                }
                assert_holds(program, arrays, value);
            },
        );
    });
}

#[test]
fn an_outfeed_that_fails_queues_nothing() {
    on_stand_in(|| {
        sweep(
            |_, program, arrays, value| write(program, arrays, value),
            |program, arrays| program.outfeed(arrays),
            |manager, program, arrays, value, succeeded| {
                assert_eq!(manager.stats().outfeed, usize::from(succeeded));
                // The fault may be the download's, which is for the host to learn of.
                if succeeded && let Ok(given) = manager.outfeed().pop(None) {
                    assert!(given == tuple(value));
                }
                program.outfeed(arrays).unwrap();
                erase(program, arrays);
                assert!(manager.outfeed().pop(None).unwrap() == tuple(value));
            },
        );
    });
}

#[test]
fn an_offload_that_fails_stacks_nothing() {
    on_stand_in(|| {
        sweep(
            |_, program, arrays, value| write(program, arrays, value),
            |program, arrays| program.offload(arrays),
            |_, program, arrays, value, succeeded| {
                assert_eq!(offloaded(NAME, None).unwrap(), usize::from(succeeded));
                if !succeeded {
                    program.offload(arrays).unwrap();
                }
                erase(program, arrays);
                program.reload(arrays).unwrap();
                assert_holds(program, arrays, value);
            },
        );
    });
}

#[test]
fn a_reload_that_fails_keeps_its_value() {
    on_stand_in(|| {
        sweep(
            |_, program, arrays, value| {
                write(program, arrays, value);
                program.offload(arrays).unwrap();
                erase(program, arrays);
            },
            |program, arrays| program.reload(arrays),
            |_, program, arrays, value, succeeded| {
                assert_eq!(offloaded(NAME, None).unwrap(), usize::from(!succeeded));
                if !succeeded {
                    program.reload(arrays).unwrap();
                }
                assert_holds(program, arrays, value);
            },
        );
    });
}

#[test]
fn memory_that_half_an_offload_will_write_is_not_reused() {
    on_stand_in(|| {
        let (manager, program) = (attached(), Program::new());
        let (array, hold) = (program.holding(&[1; LEN]), program.stream.hold().unwrap());
        stand_in::fail("cuMemcpyDtoHAsync", 2, code::INVALID_VALUE);
        assert_refused(program.offload(&[&array, &array]), Code::INTERNAL, "cuMemcpyDtoHAsync");
        let next = [(); 2].map(|()| manager.pinned_literal(row(&[0; LEN]).shape()).unwrap());
        hold.release();
        program.finish();
        assert!(next.iter().all(|literal| *literal == row(&[0; LEN])));
    });
}

#[test]
fn the_host_waits_for_copies_that_no_stream_can_be_made_to_follow() {
    on_stand_in(|| {
        let (manager, program) = (attached(), Program::new());
        let (array, hold) = (program.holding(&[1, 2]), program.stream.hold().unwrap());
        stand_in::fail("cuStreamWaitEvent", 1, code::INVALID_VALUE);
        let releaser = thread::spawn(|| {
            stand_in::settle();
            hold.release();
        });
        program.outfeed(&[&array]).unwrap();
        assert_eq!(pop(&manager).unwrap(), [1, 2]);
        assert_eq!(stand_in::counters().faults_injected, 1);
        releaser.join().unwrap();
    });
}

#[test]
fn a_value_whose_upload_failed_is_reported_once_and_never_copied() {
    on_stand_in(|| {
        let (manager, program) = (attached(), Program::new());
        let (result, hold) = (program.holding(&vec![9; 1 << 20]), stand_in::hold());
        // Its first chunk is still waiting to run.
        stand_in::fail("cuMemcpyHtoDAsync", 2, code::INVALID_VALUE);
        push(&manager, &pattern(1 << 20, 1));
        push(&manager, &pattern(1 << 20, 2));
        assert_refused(program.infeed(&[&result]), Code::INTERNAL, "cuMemcpyHtoDAsync");
        drop(hold);
        assert!(program.read(&result) == vec![9; 1 << 20]);
        program.infeed(&[&result]).unwrap();
        assert!(program.read(&result) == pattern(1 << 20, 2));
    });
}

#[test]
fn a_device_that_is_lost_after_a_call_fails_its_value_and_all_later_calls() {
    on_stand_in(|| {
        let (manager, program) = (attached(), Program::new());
        let array = program.holding(&[1]);
        program.offload(&[&array]).unwrap();
        push(&manager, &[2]);
        let hold = program.stream.hold().unwrap();
        stand_in::fail_copy_late(1);
        program.outfeed(&[&array]).unwrap();
        hold.release();
        assert!(pop(&manager).unwrap_err().to_string().contains("ILLEGAL_ADDRESS"));
        let array = [&array];
        let (taken, given) = (program.infeed(&array), program.outfeed(&array));
        for outcome in [taken, given, program.offload(&array), program.reload(&array)] {
            assert_refused(outcome, Code::INTERNAL, "ILLEGAL_ADDRESS");
        }
    });
}
