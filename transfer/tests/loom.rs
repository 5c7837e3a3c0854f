//! The real definition events, promises, parked transfers and lanes, under every interleaving with up to three preemptions
//! (`LOOM_MAX_PREEMPTIONS` changes that). A lost wake-up shows as a deadlock. `cargo xtask loom` runs it.

#![cfg(loom)]
#![allow(clippy::undocumented_unsafe_blocks, reason = "the model touches no memory")]

#[path = "../../backend/tests/loom/model.rs"]
#[expect(dead_code, reason = "the backend's models use more of it")]
mod model;

use std::sync::Arc;
use std::time::{Duration, Instant};

use bufferry::{
    DefinitionEvent, DeviceOptions, Error, Launch, Literal, LiteralMut, OwnedLiteral, Priority,
    Result, Shape, ShapedBuffer, TransferManager, TransferOptions,
};
use bufferry_backend::runtime::{Mutex, WaitQueue, block_on};
use loom::sync::mpsc;
use model::{Model, STAGED, spawn};

fn explore(test: impl Fn() + Send + Sync + 'static) {
    explore_with(3, test);
}

fn explore_with(preemptions: usize, test: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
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

/// The fewest chunks that get two lanes. Four may be in flight.
const CHUNKS: usize = 8;
const LEN: usize = CHUNKS << 10;

/// These runs are long, so they have fewer preemptions. The buffer is defined by the first record.
fn check_lanes(preemptions: usize, test: fn(Arc<Model>, TransferManager, ShapedBuffer)) {
    explore_with(preemptions, move || {
        let (model, device) = Model::open(DeviceOptions::default().memory_limit(LEN));
        let options =
            TransferOptions::default().threads(2).chunk_bytes(1 << 10).staging_bytes(16 << 10);
        let manager = TransferManager::with_options(device, options).unwrap();
        let stream = manager.device().create_stream(Priority::Default).unwrap();
        let mut launch = manager.launch(&stream).unwrap();
        launch.output(&format!("u8[{LEN}]").parse().unwrap()).unwrap();
        let buffer = unsafe { launch.commit() }.unwrap().remove(0);
        model.finish(1);
        buffer.definition_event().wait().unwrap();
        test(model, manager, buffer);
    });
}

fn distinct_copies(model: &Model) -> (usize, usize) {
    let copies = &model.log().copies;
    (copies.iter().collect::<std::collections::HashSet<_>>().len(), copies.len())
}

#[test]
fn two_lanes_upload_each_chunk_once() {
    check_lanes(2, |model, manager, mut buffer| {
        model.finish(usize::MAX);
        let upload =
            manager.to_device_into(Literal::array(&[1u8; LEN], [LEN]).unwrap(), &mut buffer);
        assert_eq!((distinct_copies(&model), manager.stats().lanes_woken), ((CHUNKS, CHUNKS), 1));
        upload.unwrap().wait().unwrap();
    });
}

#[test]
fn two_lanes_drain_every_chunk_before_the_call_returns() {
    check_lanes(2, |model, manager, buffer| {
        model.finish(usize::MAX);
        let mut back = [0u8; LEN];
        manager
            .from_device_into(&buffer, &mut LiteralMut::array(&mut back, [LEN]).unwrap())
            .unwrap();
        assert!(back == [STAGED; LEN] && distinct_copies(&model) == (CHUNKS, CHUNKS));
    });
}

#[test]
fn no_lane_goes_on_after_a_failure_has_been_reported() {
    check_lanes(2, |model, manager, buffer| {
        model.fail_late(3);
        model.finish(usize::MAX);
        let mut back = [0u8; LEN];
        let result =
            manager.from_device_into(&buffer, &mut LiteralMut::array(&mut back, [LEN]).unwrap());
        model.log().forbids_copies = true;
        assert!(matches!(result, Err(Error::Copy { .. })));
    });
}

#[test]
fn a_deadline_stops_both_lanes() {
    check_lanes(2, |model, manager, mut buffer| {
        model.finish(usize::MAX);
        let source = Literal::array(&[1u8; LEN], [LEN]).unwrap();
        let result = manager.with_deadline(Instant::now()).to_device_into(source, &mut buffer);
        model.log().forbids_copies = true;
        let is_whole = distinct_copies(&model) == (CHUNKS, CHUNKS);
        assert!(matches!(result, Err(Error::TimedOut)) || is_whole);
        assert_eq!(buffer.definition_event().wait().is_ok(), result.is_ok());
    });
}

#[test]
fn a_cancellation_reaches_lanes_that_wait_for_the_device() {
    check_lanes(1, |model, manager, mut buffer| {
        let source = OwnedLiteral::zeroed(buffer.shape()).unwrap();
        let upload = manager.to_device_into(source, &mut buffer).unwrap();
        loom::thread::yield_now();
        upload.cancel();
        assert!(matches!(upload.wait(), Err(Error::Cancelled)));
        model.log().forbids_copies = true;
        let (_, issued) = distinct_copies(&model);
        // The old value stays only if no lane has begun to overwrite it.
        assert_eq!(buffer.definition_event().wait().is_ok(), issued == 0);
        assert!(issued <= CHUNKS / 2);
        model.finish(usize::MAX);
    });
}

#[test]
fn a_small_download_is_drained_or_cancelled_whoever_asks() {
    check(|model, manager| {
        let (launch, output) = launch(&manager);
        unsafe { launch.commit() }.unwrap();
        model.finish(2);
        let download = manager.from_device_async(&output);
        let event = download.event().clone();
        let other = spawn(move || {
            event.cancel();
            event.wait()
        });
        match (download.wait(), other.join().unwrap()) {
            (Ok(literal), Ok(())) => assert_eq!(literal.to_vec::<u8>(&[]).unwrap(), [STAGED]),
            outcomes => assert!(matches!(outcomes, (Err(Error::Cancelled), Err(Error::Cancelled)))),
        }
    });
}
