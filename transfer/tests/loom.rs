//! The real definition events, promises and parked transfers, under every interleaving with up to three preemptions
//! (`LOOM_MAX_PREEMPTIONS` changes that). A lost wake-up shows as a deadlock. `cargo xtask loom` runs it.

#![cfg(loom)]
#![allow(clippy::undocumented_unsafe_blocks, reason = "the model touches no memory")]

#[path = "../../backend/tests/loom/model.rs"]
#[expect(dead_code, reason = "the backend's models use more of it")]
mod model;

use std::sync::Arc;
use std::time::{Duration, Instant};

use bufferry::{
    DefinitionEvent, DeviceOptions, Error, Launch, Priority, Result, Shape, ShapedBuffer,
    TransferManager, TransferOptions,
};
use bufferry_backend::runtime::{Mutex, WaitQueue, block_on};
use loom::sync::mpsc;
use model::{Model, spawn};

fn explore(test: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(3);
    builder.max_branches = 10_000;
    builder.check(test);
}

/// The device has room for two buffers.
fn check(test: fn(Arc<Model>, TransferManager)) {
    explore(move || {
        let limits = DeviceOptions::default().memory_limit(512).allocation_patience(Duration::MAX);
        let (model, device) = Model::open(limits);
        let options = TransferOptions::default().pooled_streams(1).threads(1);
        test(model, TransferManager::with_options(device, options).unwrap());
    });
}

fn byte() -> Shape {
    Shape::scalar(bufferry::PrimitiveType::U8)
}

/// An open launch, and its output.
fn launch(manager: &TransferManager) -> (Launch, ShapedBuffer) {
    let stream = manager.device().create_stream(Priority::Default).unwrap();
    let mut launch = manager.launch(&stream).unwrap();
    let output = launch.output(&byte()).unwrap();
    let output = launch.take_output(&output).unwrap();
    (launch, output)
}

/// Registers a callback, and returns what it is called with. Being an `FnOnce`, it cannot be called twice.
fn called_back(event: &DefinitionEvent) -> Result<()> {
    let (sender, called) = mpsc::channel();
    event.on_ready(move |outcome| sender.send(outcome).unwrap());
    called.recv().unwrap()
}

#[test]
fn a_callback_that_races_with_completion_runs() {
    check(|model, manager| {
        let (launch, output) = launch(&manager);
        model.finish(1);
        let committer = spawn(move || unsafe { launch.commit() });
        called_back(&output.definition_event()).unwrap();
        committer.join().unwrap().unwrap();
    });
}

#[test]
fn a_callback_that_races_with_failure_runs() {
    check(|_, manager| {
        let (buffer, mut producer) = manager.promise(&byte()).unwrap();
        let failer = spawn(move || producer.fail([], "no data"));
        assert!(matches!(called_back(&buffer.definition_event()), Err(Error::Producer(_))));
        failer.join().unwrap().unwrap();
    });
}

#[test]
fn a_waiter_and_a_poller_both_see_a_late_fault() {
    check(|model, manager| {
        let (launch, output) = launch(&manager);
        let event = output.definition_event();
        model.fail_late(1);
        let poller = spawn(move || {
            unsafe { launch.commit() }.unwrap();
            model.finish(1);
            event.status()
        });
        assert!(matches!(output.definition_event().wait(), Err(Error::Kernel { .. })));
        assert!(matches!(poller.join().unwrap(), Some(Err(Error::Kernel { .. }))));
    });
}

#[test]
fn a_copy_that_races_with_its_producers_commit_inherits_its_fault() {
    check(|model, manager| {
        let (launch, output) = launch(&manager);
        model.fail_late(1);
        let committer = spawn(move || {
            unsafe { launch.commit() }.unwrap();
            model.finish(2);
        });
        let copy = manager.copy(&output).to(&manager).unwrap();
        assert!(matches!(copy.definition_event().wait(), Err(Error::Kernel { .. })));
        committer.join().unwrap();
    });
}

#[test]
fn a_download_that_parks_as_its_producer_is_dropped_fails() {
    check(|_, manager| {
        let (buffer, producer) = manager.promise(&byte()).unwrap();
        let dropper = spawn(move || drop(producer));
        assert!(matches!(manager.from_device_async(&buffer).wait(), Err(Error::Abandoned)));
        dropper.join().unwrap();
    });
}

#[test]
fn a_download_that_parks_as_its_manager_shuts_down_fails() {
    check(|_, manager| {
        let (buffer, _producer) = manager.promise(&byte()).unwrap();
        let closing = manager.clone();
        let closer = spawn(move || closing.shutdown(Instant::now() + Duration::from_secs(1000)));
        assert!(matches!(manager.from_device(&buffer), Err(Error::ShutDown)));
        closer.join().unwrap().unwrap();
    });
}

#[test]
fn a_full_pool_gets_the_memory_of_a_transfer_that_ends_meanwhile() {
    check(|model, manager| {
        let _kept = manager.allocate(&byte()).unwrap();
        let (launch, output) = launch(&manager);
        model.fail_late(1);
        unsafe { launch.commit() }.unwrap();
        let download = manager.from_device_async(&output);
        drop(output);
        model.finish(1);
        manager.allocate(&byte()).unwrap();
        download.wait().unwrap_err();
    });
}

#[test]
fn a_line_lets_everyone_through_one_at_a_time() {
    explore(|| {
        let shared = Arc::new((WaitQueue::default(), Mutex::new(false)));
        let pass = move || {
            let (line, is_taken) = &*shared;
            let _turn = block_on(line.wait());
            assert!(!std::mem::replace(&mut *is_taken.lock(), true));
            *is_taken.lock() = false;
        };
        let others = [spawn(pass.clone()), spawn(pass.clone())];
        pass();
        others.into_iter().for_each(|other| other.join().unwrap());
    });
}
