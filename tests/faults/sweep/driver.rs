//! The sweep over the calls of the CUDA driver, through the real CUDA backend.

use bufferry::{Device, Platform};
use stand_in::{ANY_CALL, StandIn, code};

use super::{Case, Operation, Pair, assert_one_cause, operations};
use crate::rig::{Watchdog, eventually};

const OPERATION: &str = "BUFFERRY_SWEEP_OPERATION";
const NTH: &str = "BUFFERRY_SWEEP_NTH";
const FIRED: &str = "the fault has fired";
/// A quick sweep skips calls. The step is prime, so that it does not fall in with the pattern of the calls.
const QUICK_STEP: u64 = 23;

fn open() -> Pair {
    Pair::new([0, 1].map(|ordinal| Device::open(Platform::Cuda, ordinal).unwrap()))
}

/// How many calls go to polling depends on the machine's load, so a sweep could otherwise go on for long.
fn next(nth: u64, step: u64) -> u64 {
    nth + step + nth / 500
}

/// In a child, the number that its parent set.
fn variable(name: &str) -> u64 {
    std::env::var(name).unwrap().parse().unwrap()
}

/// A child has limited time, so each operation has its own.
fn sweep_recoverably(step: u64) {
    let sweep = || {
        let ((name, operation), mut nth) = (operations::ALL[variable(OPERATION) as usize], 1);
        while fail_recoverably(name, operation, nth) {
            nth = next(nth, step);
        }
        assert!(nth > QUICK_STEP + 1, "{name} makes hardly a call");
    };
    for position in 0..operations::ALL.len() {
        if StandIn::new().variable(OPERATION, position as u64).rerun(sweep).is_none() {
            return;
        }
    }
}

fn fail_recoverably(name: &str, operation: Operation, nth: u64) -> bool {
    let case = Case(format!("{name}, with driver call number {nth} failing"));
    let _watchdog = Watchdog::new(&case.0);
    let (before, pair) = (stand_in::counters().live, open());
    stand_in::reset_counters();
    stand_in::fail(ANY_CALL, nth, code::INVALID_VALUE);
    let errors = pair.run(operation);
    stand_in::clear_failures();
    let has_fired = stand_in::counters().faults_injected > 0;
    assert_one_cause(&errors, |fault| {
        fault.code() == Some(code::INVALID_VALUE) && !fault.is_fatal()
    });
    let errors = pair.run(operation);
    assert!(errors.is_empty(), "the next try: {errors:#?}");

    let kept = [&pair.near, &pair.far].map(|side| side.device().take_cleanup_faults().len());
    drop(pair);
    eventually(|| stand_in::counters().live.contexts == before.contexts);
    // What the driver itself refuses to take back stays with it.
    assert!(
        stand_in::counters().live == before || kept != [0, 0],
        "{:?}",
        stand_in::counters().live
    );
    has_fired
}

/// A fatal error lasts as long as its process, so each case has its own.
fn sweep_fatally(step: u64, inject: fn(u64)) {
    for (position, (name, _)) in operations::ALL.iter().enumerate() {
        let mut nth = 1;
        loop {
            let _case = Case(format!("{name}, with fault number {nth}"));
            let driver = StandIn::new().variable(OPERATION, position as u64).variable(NTH, nth);
            match driver.rerun(|| fail_fatally(inject)) {
                None => return,
                Some(output) if output.contains(FIRED) => nth = next(nth, step),
                Some(_) => break assert!(nth > 1, "{name} meets no fault"),
            }
        }
    }
}

fn fail_fatally(inject: fn(u64)) {
    let pair = open();
    inject(variable(NTH));
    let errors = pair.run(operations::ALL[variable(OPERATION) as usize].1);
    assert_one_cause(&errors, |fault| {
        fault.code() == Some(code::ILLEGAL_ADDRESS) && fault.is_fatal()
    });
    if stand_in::counters().faults_injected > 0 {
        println!("{FIRED}");
        assert!(!pair.run(operations::ALL[0].1).is_empty(), "a lost device took new work");
    }
}

fn lose_at_call(nth: u64) {
    stand_in::fail(ANY_CALL, nth, code::ILLEGAL_ADDRESS);
}

#[test]
fn some_calls_fail_recoverably() {
    sweep_recoverably(QUICK_STEP);
}

#[test]
fn some_calls_lose_the_device() {
    sweep_fatally(QUICK_STEP, lose_at_call);
}

#[test]
fn each_copy_loses_the_device_when_its_turn_comes() {
    sweep_fatally(1, stand_in::fail_copy_late);
}

#[test]
#[ignore = "slow"]
fn each_call_fails_recoverably() {
    sweep_recoverably(1);
}

#[test]
#[ignore = "slow"]
fn each_call_loses_the_device() {
    sweep_fatally(1, lose_at_call);
}
