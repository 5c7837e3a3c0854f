//! The real events, timelines and pools, under every interleaving with up to three preemptions
//! (`LOOM_MAX_PREEMPTIONS` changes that). A lost wake-up shows as a deadlock. `cargo xtask loom` runs it.

#![cfg(loom)]
#![allow(clippy::undocumented_unsafe_blocks, reason = "the model touches no memory")]

mod model;

use std::sync::Arc;
use std::time::Duration;

use bufferry_backend::runtime::block_on;
use bufferry_backend::{Block, Device, DeviceOptions, MemoryKind, Priority, Stream};
use model::{Model, spawn};

fn check(options: DeviceOptions, test: fn(Arc<Model>, Device)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(3);
    builder.check(move || {
        let (model, device) = Model::open(options.clone().allocation_patience(Duration::MAX));
        test(model, device);
    });
}

fn defaults() -> DeviceOptions {
    DeviceOptions::default()
}

fn stream(device: &Device) -> Stream {
    device.create_stream(Priority::Default).unwrap()
}

fn block(device: &Device, len: usize) -> Block {
    device.memory(MemoryKind::Device).allocate(len).unwrap()
}

#[test]
fn a_waiter_is_woken_whoever_retires_its_point() {
    check(defaults(), |model, device| {
        let event = stream(&device).record().unwrap();
        let polled = event.clone();
        let poller = spawn(move || {
            model.finish(1);
            polled.status()
        });
        assert_eq!(block_on(event), Ok(()));
        assert_eq!(poller.join().unwrap(), Some(Ok(())));
    });
}

#[test]
fn a_waiter_thread_going_off_duty_misses_no_later_point() {
    check(defaults(), |model, device| {
        let stream = stream(&device);
        let events = [(); 2].map(|()| stream.record().unwrap());
        spawn(move || (1..=2).for_each(|records| model.finish(records)));
        assert_eq!(events.map(block_on), [Ok(()), Ok(())]);
    });
}

#[test]
fn everyone_sees_a_late_fault_on_the_same_point() {
    check(defaults(), |model, device| {
        let stream = stream(&device);
        let [bad, good] = [(); 2].map(|()| stream.record().unwrap());
        model.fail_late(1);
        model.finish(2);
        let seen = bad.clone();
        let other = spawn(move || seen.wait().is_err());
        assert!(good.wait().is_ok() && bad.wait().is_err() && other.join().unwrap());
    });
}

#[test]
fn a_loss_wakes_a_waiter_while_the_backend_sleeps() {
    check(defaults(), |model, device| {
        let event = stream(&device).record().unwrap();
        spawn(move || device.create_stream(Priority::Highest).unwrap_err());
        assert!(block_on(event).unwrap_err().is_fatal());
        model.finish(1);
    });
}

#[test]
fn a_pooled_event_is_not_reused_while_a_wait_is_being_issued() {
    check(defaults(), |model, device| {
        let (producer, consumer) = (stream(&device), stream(&device));
        let event = producer.record().unwrap();
        model.finish(1);
        let after = event.clone().into();
        let waiter = spawn(move || consumer.wait_for(&after).unwrap());
        event.wait().unwrap();
        producer.record().unwrap();
        waiter.join().unwrap();
        assert!(model.log().awaited.iter().all(|record| *record == 1));
    });
}

#[test]
fn points_are_numbered_in_the_order_of_their_records() {
    check(defaults(), |model, device| {
        let stream = stream(&device);
        let shared = stream.clone();
        let other = spawn(move || shared.record().unwrap());
        let events = [stream.record().unwrap(), other.join().unwrap()];
        model.finish(1);
        assert_eq!(events.iter().filter(|event| event.status().is_some()).count(), 1);
    });
}

#[test]
fn a_full_pool_hands_out_a_busy_block_only_once_it_is_idle() {
    check(defaults().memory_limit(256), |model, device| {
        let event = stream(&device).record().unwrap();
        block(&device, 256).note_use(&event);
        spawn(move || model.finish(1));
        let _reused = block(&device, 256);
        assert!(event.is_reached());
    });
}

#[test]
fn a_request_racing_a_trim_is_met_within_the_limit() {
    check(defaults().memory_limit(512), |model, device| {
        drop(block(&device, 512));
        let shared = device.clone();
        let trimmer = spawn(move || shared.trim());
        let _block = block(&device, 256);
        trimmer.join().unwrap();
        assert_eq!((model.log().peak_bytes, device.stats().memory.reserved), (512, 256));
    });
}

#[test]
fn no_drop_leaves_the_cache_above_its_limit() {
    check(defaults().cache_limit(0), |model, device| {
        drop([(); 2].map(|()| block(&device, 256)));
        model.wait_for_live_bytes(0);
    });
}

#[test]
fn the_cache_still_shrinks_after_a_request_has_emptied_it() {
    check(defaults().cache_limit(0), |model, device| {
        let (event, first) = (stream(&device).record().unwrap(), block(&device, 256));
        first.note_use(&event);
        drop(first);
        model.finish(1);
        drop(block(&device, 256));
        model.wait_for_live_bytes(0);
    });
}

#[test]
fn a_range_is_pinned_again_only_after_it_has_been_unpinned() {
    check(defaults(), |model, device| {
        let pin = || unsafe { device.pin(std::ptr::dangling_mut(), 8, drop) }.unwrap();
        drop(pin());
        let _again = pin();
        assert!(!model.log().double_pinned);
    });
}

#[test]
fn two_borrowers_never_hold_the_same_stream() {
    check(defaults().max_streams(2), |_, device| {
        drop(device.streams().borrow(Priority::Default).unwrap());
        let pool = device.streams().clone();
        let other = spawn(move || pool.borrow(Priority::Default).unwrap());
        let ours = device.streams().borrow(Priority::Default).unwrap();
        assert_ne!(ours.id(), other.join().unwrap().id());
    });
}

#[test]
fn racing_borrowers_keep_to_the_bound() {
    check(defaults().max_streams(1), |_, device| {
        let pool = device.streams().clone();
        let other = spawn(move || pool.borrow(Priority::Default));
        let leases = [device.streams().borrow(Priority::Default), other.join().unwrap()];
        assert_eq!(leases.iter().flatten().count(), 1);
    });
}

#[test]
fn a_borrower_at_the_bound_gets_whichever_stream_comes_free() {
    check(defaults().max_streams(2), |model, device| {
        let borrow = || device.streams().borrow(Priority::Default).unwrap();
        let (stuck, returned) = (borrow(), borrow());
        let id = returned.id();
        stuck.record().unwrap();
        drop(stuck);
        spawn(move || drop(returned));
        assert_eq!(borrow().id(), id);
        model.finish(1);
    });
}
