//! Lending streams.

use std::thread;

use bufferry_backend::testing::Call;
use bufferry_backend::{Backend, DeviceError, FaultKind, StreamLease, StreamPool};

use crate::*;

fn borrow(pool: &StreamPool) -> StreamLease {
    pool.borrow(Priority::Default).unwrap()
}

#[test]
fn an_empty_pool_makes_no_stream() {
    let (backend, device) = open();
    drop(StreamPool::new(&device, 4));
    assert_eq!(backend.counters().calls(Call::CreateStream), 0);
}

#[test]
fn live_leases_differ_and_each_returned_stream_is_reused() {
    let (_, device) = open();
    let pool = device.streams();
    let (first, second) = (borrow(pool), borrow(pool));
    let ids = [first.id(), second.id()];
    assert_ne!(ids[0], ids[1]);
    drop(first);
    let first = borrow(pool);
    drop(second);
    assert_eq!([first.id(), borrow(pool).id()], ids);
    assert_eq!((pool.stats().created, pool.stats().leased), (2, 1));
}

#[test]
fn priorities_are_not_mixed_and_an_idle_stream_gives_way() {
    let (backend, device) = open();
    let pool = StreamPool::new(&device, 2);
    for priority in [Priority::Lowest, Priority::Highest, Priority::Lowest, Priority::Default] {
        assert_eq!(pool.borrow(priority).unwrap().priority(), priority);
    }
    assert_eq!((pool.stats().created, backend.counters().live_streams), (3, 2));
}

#[test]
fn at_the_bound_a_borrower_waits_for_work_but_not_for_a_lease() {
    let (_, device) = open();
    let pool = StreamPool::new(&device, 1);
    let lease = borrow(&pool);
    let refusal = pool.borrow(Priority::Default).unwrap_err();
    assert_eq!(refusal, DeviceError::StreamsExhausted { limit: 1 });
    let (id, hold) = (lease.id(), lease.hold().unwrap());
    drop(lease);
    assert!(pool.try_borrow(Priority::Default).unwrap().is_none());
    let borrower = thread::spawn(move || borrow(&pool).id());
    settle();
    assert!(!borrower.is_finished());
    hold.release();
    assert_eq!(borrower.join().unwrap(), id);
}

#[test]
fn a_lease_lasts_until_work_added_through_its_raw_handle_is_done() {
    let (backend, device) = open();
    let (pool, block) = (StreamPool::new(&device, 1), block(&device, 8));
    let (lease, hold) = (borrow(&pool), backend.hold_next());
    unsafe { backend.enqueue(lease.raw(), &[fill_op(&block, 1)]) }.unwrap();
    drop(lease);
    assert!(pool.try_borrow(Priority::Default).unwrap().is_none());
    hold.release();
    assert!(borrow(&pool).is_idle());
}

#[test]
fn failed_streams_are_discarded() {
    let (backend, device) = open();
    let (pool, block) = (StreamPool::new(&device, 1), block(&device, 8));
    let mut seen = Vec::new();
    for call in [Call::Enqueue, Call::Execute] {
        backend.inject(call, 1, FaultKind::Failed);
        let lease = borrow(&pool);
        _ = unsafe { lease.submit(&nothing(), &[fill_op(&block, 1)]) };
        seen.push(lease.id());
    }
    assert!(seen[0] != seen[1] && !seen.contains(&borrow(&pool).id()));
    assert_eq!((pool.stats().discarded, backend.counters().live_streams), (2, 1));
}

#[test]
fn a_failed_creation_leaves_its_place_free() {
    let (backend, device) = open();
    let pool = StreamPool::new(&device, 1);
    backend.inject(Call::CreateStream, 1, FaultKind::Failed);
    assert!(matches!(pool.borrow(Priority::Default), Err(DeviceError::Fault(_))));
    assert_eq!(borrow(&pool).record().unwrap().wait(), Ok(()));
}

#[test]
fn work_behind_a_slow_producer_takes_at_most_half_of_the_pool() {
    let (_, device) = open();
    let (pool, producer) = (StreamPool::new(&device, 4), stream(&device));
    let _hold = producer.hold().unwrap();
    let after = producer.tail().into();
    let stall = || {
        let lease = pool.share(Priority::Default, &after).unwrap()?;
        Some(lease.run_on_host(&after, || {}).unwrap().stream_id())
    };
    let stalled = [stall().unwrap(), stall().unwrap()];
    assert!(stalled.iter().all(|id| pool.is_stalled(*id)));
    assert!(stalled.contains(&stall().unwrap()), "more work behind it waits on the same streams");
    let other = stream(&device);
    let _hold = other.hold().unwrap();
    assert!(pool.share(Priority::Default, &other.tail().into()).unwrap().is_none());
    let others = [(); 6].map(|()| pool.share(Priority::Default, &nothing()).unwrap().unwrap());
    for lease in others {
        assert_eq!(awaited(lease.record().unwrap()), Ok(()));
    }
    assert_eq!(pool.stats().streams, 4);
}

#[test]
fn an_exclusive_stream_is_never_shared_and_may_outlive_its_pool() {
    let (backend, device) = open();
    let pool = StreamPool::new(&device, 1);
    let lease = borrow(&pool);
    assert!(pool.share(Priority::Default, &nothing()).unwrap().is_none());
    drop((pool, device));
    assert_eq!(lease.record().unwrap().wait(), Ok(()));
    drop(lease);
    assert_eq!(backend.counters().live_streams, 0);
}
