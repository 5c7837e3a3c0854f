//! The sweep over the calls of the backend trait.

use std::sync::Arc;

use bufferry::FaultKind;
use bufferry::testing::{Call, TestBackend};

use super::{Case, Scenario, assert_one_cause};
use crate::rig::{Watchdog, bytes_of, eventually, row};

/// Returns the calls that were failed.
fn sweep(calls: &[Call], kind: FaultKind) -> Vec<Call> {
    let mut failed = Vec::new();
    for scenario in Scenario::all() {
        for &call in calls {
            let mut nth = 1;
            while fail_once(scenario, call, nth, kind) {
                failed.push(call);
                // How often an event is polled depends on the machine's load.
                nth += if call == Call::Poll { 1 + nth / 8 } else { 1 };
            }
        }
    }
    failed
}

/// Says whether the operation came as far as that call.
fn fail_once(scenario: Scenario, call: Call, nth: u64, kind: FaultKind) -> bool {
    let case = Case(format!("{scenario}, with {call:?} number {nth} giving {kind:?}"));
    let _watchdog = Watchdog::new(&case.0);
    let backends =
        [0, 1].map(|ordinal| Arc::new(TestBackend::discrete_host(ordinal).with_kernels()));
    let pair = scenario.open(backends.clone().map(|backend| backend as _));
    let has_fired = || backends[0].counters().faults_injected > 0;

    backends[0].inject(call, nth, kind);
    let errors = pair.run(scenario.operation);
    assert_one_cause(&errors, |fault| fault.to_string().ends_with(&format!("fault in {call:?}")));
    if pair.near.device().check().is_err() {
        assert_eq!(kind, FaultKind::Lost);
        let refusal = pair.near.to_device(row(&[1])).unwrap_err();
        assert!(refusal.fault().is_some_and(|fault| fault.is_fatal()), "{refusal}");
        let spared = pair.far.to_device(row(&[1])).and_then(|one| pair.far.from_device(&one));
        assert_eq!(bytes_of(&spared.unwrap()), [1]);
        return true;
    }
    if !has_fired() {
        scenario.assert_routes(&pair);
    } else if kind != FaultKind::Lost {
        let errors = pair.run(scenario.operation);
        assert!(errors.is_empty(), "the next try: {errors:#?}");
    }

    drop(pair);
    // What the backend itself refuses to take back stays with it.
    let is_release =
        [Call::Free, Call::Unpin, Call::DestroyStream, Call::DestroyEvent].contains(&call);
    eventually(|| {
        has_fired() && (is_release || kind == FaultKind::Lost)
            || backends.iter().map(|backend| backend.counters()).all(|left| {
                left.live_device_bytes
                    + left.live_pinned_bytes
                    + left.live_streams
                    + left.live_events
                    == 0
            })
    });
    has_fired()
}

#[track_caller]
fn assert_sweep_reaches(calls: &[Call], kind: FaultKind) {
    let failed = sweep(calls, kind);
    println!("failed {} calls", failed.len());
    calls.iter().for_each(|call| assert!(failed.contains(call), "no operation makes {call:?}"));
}

#[test]
fn each_call_fails_recoverably() {
    let calls: Vec<_> = Call::ALL.iter().copied().filter(|call| *call != Call::Poll).collect();
    assert_sweep_reaches(&calls, FaultKind::Failed);
}

#[test]
fn each_allocation_runs_out_of_memory() {
    assert_sweep_reaches(&[Call::AllocateDevice, Call::AllocatePinned], FaultKind::OutOfMemory);
}

#[test]
fn each_call_loses_the_device() {
    assert_sweep_reaches(Call::ALL, FaultKind::Lost);
}
