//! The stream pool.

use bufferry::testing::Call;
use bufferry::{DeviceError, FaultKind, Priority, StreamPool};

use crate::rig::Rig;
use crate::support::{Pause, eventually, filled, refused};

fn an_unused_pool_makes_no_stream(rig: &Rig) {
    let (rig, probe) = rig.probed();
    let before = probe.counters().calls(Call::CreateStream);
    drop(StreamPool::new(rig.device(), 4));
    assert_eq!(probe.counters().calls(Call::CreateStream), before);
}

fn live_leases_differ_and_returned_streams_are_reused(rig: &Rig) {
    let pool = StreamPool::new(rig.device(), 4);
    let borrow = || pool.borrow(Priority::Default).unwrap();
    let (first, second) = (borrow(), borrow());
    let ids = [first.id(), second.id()];
    assert_ne!(ids[0], ids[1]);
    drop(first);
    let third = borrow();
    drop(second);
    assert_eq!([third.id(), borrow().id()], ids);
    assert_eq!(pool.stats().created, 2);
}

fn priorities_do_not_mix(rig: &Rig) {
    let pool = StreamPool::new(rig.device(), 4);
    for priority in [Priority::Lowest, Priority::Highest, Priority::Default, Priority::Highest] {
        assert_eq!(pool.borrow(priority).unwrap().priority(), priority);
    }
    assert_eq!(pool.stats().created, 3);
}

fn borrowing_can_fail(rig: &Rig) {
    let (rig, probe) = rig.probed();
    let pool = StreamPool::new(rig.device(), 1);
    probe.inject(Call::CreateStream, 1, FaultKind::Failed);
    refused!(pool.borrow(Priority::Default), DeviceError::Fault(_));
    let _only = pool.borrow(Priority::Default).unwrap();
    refused!(pool.borrow(Priority::Default), DeviceError::StreamsExhausted { limit: 1 });
}

fn a_lease_lasts_until_its_work_is_done(rig: &Rig) {
    let pool = StreamPool::new(rig.device(), 1);
    let lease = pool.borrow(Priority::Default).unwrap();
    let (id, pause) = (lease.id(), Pause::of(&lease));
    drop(lease);
    assert!(pool.try_borrow(Priority::Default).unwrap().is_none());
    pause.release();
    assert_eq!(pool.borrow(Priority::Default).unwrap().id(), id);
}

fn a_stream_that_failed_is_not_used_again(rig: &Rig) {
    let (rig, probe) = rig.probed();
    let source = rig.to_device(&filled("u8[9]", 1)).unwrap();
    source.definition_event().wait().unwrap();
    probe.inject(Call::Execute, 1, FaultKind::Failed);
    assert!(rig.copy(&source).to(&rig).unwrap().definition_event().wait().is_err());
    eventually(|| {
        let copy = rig.copy(&source).to(&rig).unwrap();
        assert_eq!(rig.from_device(&copy).unwrap(), filled("u8[9]", 1));
        rig.stats().copy_streams.discarded == 1
    });
}

super::cases![
    an_unused_pool_makes_no_stream,
    live_leases_differ_and_returned_streams_are_reused,
    priorities_do_not_mix,
    borrowing_can_fail,
    a_lease_lasts_until_its_work_is_done,
    a_stream_that_failed_is_not_used_again,
];
