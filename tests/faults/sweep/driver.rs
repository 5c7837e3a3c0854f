//! The sweep over the calls of the CUDA driver, through the real CUDA backend.

use bufferry::Platform;
use stand_in::{ANY_CALL, StandIn, code};

use super::{Case, Pair, Scenario, assert_one_cause, operations};
use crate::rig::{Watchdog, eventually};

const OPERATION: &str = "BUFFERRY_SWEEP_OPERATION";
const NTH: &str = "BUFFERRY_SWEEP_NTH";
const FIRED: &str = "the fault has fired";
/// A quick sweep skips calls. The step is prime, so that it does not fall in with the pattern of the calls.
const QUICK_STEP: u64 = 23;
/// Parts of the names of the calls that a release makes.
const RELEASES: [&str; 4] = ["Free", "Destroy", "cuCtx", "CaptureMode"];

fn open(scenario: Scenario) -> Pair {
    scenario.open([0, 1].map(|ordinal| Platform::Cuda.backend(ordinal).unwrap()))
}

/// How many calls go to polling depends on the machine's load, so a sweep could otherwise go on for long.
fn next(nth: u64, step: u64) -> u64 {
    nth + step + nth / 500
}

/// In a child, the number that its parent set.
fn variable(name: &str) -> u64 {
    std::env::var(name).unwrap().parse().unwrap()
}

/// In a child, the scenario that its parent chose.
fn chosen() -> Scenario {
    Scenario::all()[variable(OPERATION) as usize]
}

/// A child has limited time, so each operation has its own.
fn sweep_recoverably(step: u64) {
    let sweep = || {
        let (scenario, mut nth) = (chosen(), 1);
        while fail_recoverably(scenario, nth) {
            nth = next(nth, step);
        }
        assert!(nth > QUICK_STEP + 1, "{scenario} makes hardly a call");
    };
    for position in 0..Scenario::all().len() {
        if StandIn::new().variable(OPERATION, position as u64).rerun(sweep).is_none() {
            return;
        }
    }
}

fn fail_recoverably(scenario: Scenario, nth: u64) -> bool {
    let case = Case(format!("{scenario}, with driver call number {nth} failing"));
    let _watchdog = Watchdog::new(&case.0);
    let (before, pair) = (stand_in::counters().live, open(scenario));
    stand_in::reset_counters();
    stand_in::fail(ANY_CALL, nth, code::INVALID_VALUE);
    let errors = pair.run(scenario.operation);
    stand_in::clear_failures();
    let has_fired = stand_in::counters().faults_injected > 0;
    assert_one_cause(&errors, |fault| {
        fault.code() == Some(code::INVALID_VALUE) && !fault.is_fatal()
    });
    if !has_fired {
        scenario.assert_routes(&pair);
    }
    let errors = pair.run(scenario.operation);
    assert!(errors.is_empty(), "the next try: {errors:#?}");

    // A release that fails in the kernel's trial is that trial's failure.
    let kept = [&pair.near, &pair.far].map(|side| {
        let trial = side.device().kernel_failure().map(|fault| fault.to_string());
        let release = trial.filter(|fault| RELEASES.iter().any(|call| fault.contains(call)));
        side.device().take_cleanup_faults().len() + release.iter().count()
    });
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
    for (position, scenario) in Scenario::all().iter().enumerate() {
        let mut nth = 1;
        loop {
            let _case = Case(format!("{scenario}, with fault number {nth}"));
            let driver = StandIn::new().variable(OPERATION, position as u64).variable(NTH, nth);
            match driver.rerun(|| fail_fatally(inject)) {
                None => return,
                Some(output) if output.contains(FIRED) => nth = next(nth, step),
                Some(_) => break assert!(nth > 1, "{scenario} meets no fault"),
            }
        }
    }
}

fn fail_fatally(inject: fn(u64)) {
    let pair = open(chosen());
    inject(variable(NTH));
    let errors = pair.run(chosen().operation);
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
