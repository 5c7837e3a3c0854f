//! Bound transfers in real captures and replays, on the stand-in driver.

#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "each replay is under a launch that names its memory"
)]

use std::{env, ptr, thread};

use bufferry::backend::{Kernels, Loop, Transform, Unit};
use bufferry::{
    Address, BoundDownload, BoundUpload, Device, DeviceError, DeviceOptions, Error, Launch, Op,
    Platform, Priority, RawStream, Region, Result, ShapedBuffer, Stream, TransferManager, cuda,
};
use cudarc::driver::sys::{self, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL};
use stand_in::{ANY_CALL, StandIn, code, counters};

use crate::rig::{KIB, eventually, pattern, pinned_row, row, settle, shape};

const LEN: usize = 4 * KIB;

/// An executable graph.
struct Graph(sys::CUgraphExec);

impl Graph {
    /// Captures on a stream that the library has never seen, as a framework does.
    fn capture(work: impl FnOnce(RawStream)) -> Self {
        let (graph, mut executable) = (capture(work), ptr::null_mut());
        unsafe {
            sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0).result().unwrap();
            sys::cuGraphDestroy(graph).result().unwrap();
        }
        Self(executable)
    }

    /// Ends the launch with a replay, or with the driver's refusal of it.
    fn replay(&self, launch: Launch) -> Result<()> {
        match unsafe { sys::cuGraphLaunch(self.0, launch.stream().raw().0 as _) }.result() {
            Ok(()) => unsafe { launch.commit() }.map(drop),
            Err(refusal) => {
                let event = launch.event().clone();
                launch.fail(format!("CUDA error {}", refusal.0 as u32));
                event.wait()
            }
        }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        _ = unsafe { sys::cuGraphExecDestroy(self.0) };
    }
}

fn capture(work: impl FnOnce(RawStream)) -> sys::CUgraph {
    let (mut context, mut stream, mut graph) = (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
    unsafe {
        sys::cuDevicePrimaryCtxRetain(&mut context, 0).result().unwrap();
        sys::cuCtxSetCurrent(context).result().unwrap();
        sys::cuStreamCreate(&mut stream, 1).result().unwrap();
        sys::cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_GLOBAL).result().unwrap();
        work(RawStream(stream as u64));
        sys::cuStreamEndCapture(stream, &mut graph).result().unwrap();
        sys::cuStreamDestroy_v2(stream).result().unwrap();
    }
    graph
}

fn open() -> TransferManager {
    TransferManager::new(Device::open(Platform::Cuda, 0).unwrap())
}

fn address(array: &ShapedBuffer) -> Address {
    array.as_view().addresses().next().unwrap()
}

/// An upload to `x`, a copy of that to `y`, and a download of `y`.
struct Step {
    manager: TransferManager,
    x: ShapedBuffer,
    y: ShapedBuffer,
    upload: BoundUpload,
    download: BoundDownload,
}

impl Step {
    fn new(manager: &TransferManager) -> Self {
        let shape = shape(&format!("u8[{LEN}]"));
        let prepared = manager.prepare(&shape, &shape).unwrap();
        let [mut x, y] = [(); 2].map(|()| manager.allocate(&shape).unwrap());
        let (upload, download) =
            (prepared.bind_upload(&mut x).unwrap(), prepared.bind_download(&y).unwrap());
        Self { manager: manager.clone(), x, y, upload, download }
    }

    fn enqueue(&self, stream: RawStream) {
        let kernel = Op::Copy { from: address(&self.x), to: address(&self.y), len: LEN };
        unsafe {
            self.upload.enqueue(stream).unwrap();
            self.manager.device().enqueue_plain(stream, &[kernel]).unwrap();
            self.download.enqueue(stream).unwrap();
        }
    }

    fn captured() -> (Self, Graph, Stream) {
        let step = Self::new(&open());
        let (graph, stream) = (Graph::capture(|stream| step.enqueue(stream)), step.stream());
        (step, graph, stream)
    }

    fn stream(&self) -> Stream {
        self.manager.device().create_stream(Priority::Default).unwrap()
    }

    fn replay(&mut self, graph: &Graph, stream: &Stream) -> Result<()> {
        let mut launch = self.manager.launch(stream)?;
        launch.replay_upload(&self.upload, &mut self.x)?;
        launch.overwrite(&mut self.y)?;
        launch.replay_download(&mut self.download, &self.y)?;
        graph.replay(launch)
    }

    fn start(&mut self, graph: &Graph, stream: &Stream, seed: u64) -> Result<()> {
        self.upload.fill([&pattern(LEN, seed)[..]])?;
        self.replay(graph, stream)
    }

    /// Checks the download, unless that has failed.
    fn expect(&self, seed: u64) -> Result<()> {
        let mut back = vec![0; LEN];
        self.download
            .read([&mut back[..]])
            .map(|()| assert!(back == pattern(LEN, seed), "wrong data"))
    }
}

#[test]
fn one_capture_is_replayed_with_new_data_on_any_stream() {
    StandIn::new().shuffled(1).rerun(|| {
        let (mut step, graph, first) = Step::captured();
        let streams = [first, step.stream()];
        assert_eq!((counters().captured_operations, counters().copies), (3, 0));
        for seed in 0..100 {
            step.start(&graph, &streams[seed as usize % 2], seed).unwrap();
            assert!(step.manager.from_device(&step.y).unwrap() == row(&pattern(LEN, seed)));
            step.expect(seed).unwrap();
        }
        assert_eq!((counters().calls("cuGraphLaunch"), counters().pageable_copies), (100, 0));
    });
}

#[test]
fn a_capture_gets_plain_copies_and_no_other_call() {
    StandIn::new().rerun(|| {
        // So many copies would otherwise go as a batch, which a capture drops.
        let (manager, rows) =
            (open(), Region::indices(0, Vec::from_iter((0..40).map(|at| 2 * at))));
        let (mut buffer, part) =
            (manager.allocate_zeroed(&shape("u8[80,8]")).unwrap(), shape("u8[40,8]"));
        buffer.definition_event().wait().unwrap();
        let prepared = manager.prepare(&part, &part).unwrap();
        let mut upload = prepared.bind_upload(buffer.region_mut(&rows).unwrap()).unwrap();
        let graph = Graph::capture(|stream| {
            settle();
            stand_in::reset_counters();
            unsafe { upload.enqueue(stream) }.unwrap();
            let calls = [
                ("cuCtxPushCurrent_v2", 1),
                ("cuCtxPopCurrent_v2", 1),
                ("cuMemcpyHtoDAsync_v2", 40),
            ];
            assert_eq!(counters().by_function(), calls);
        });

        let (data, stream) = (pattern(320, 1), manager.device().create_stream(Priority::Default));
        upload.fill([&data[..]]).unwrap();
        let mut launch = manager.launch(&stream.unwrap()).unwrap();
        launch.replay_upload(&upload, buffer.region_mut(&rows).unwrap()).unwrap();
        graph.replay(launch).unwrap();
        let expected = Vec::from_iter(data.chunks(8).flat_map(|row| [row, &[0; 8]].concat()));
        assert_eq!(manager.from_device(&buffer).unwrap().to_vec::<u8>(&[]).unwrap(), expected);
    });
}

/// It uses the machine's driver if there is one, and launches no graph, which some stand-ins cannot.
#[test]
fn binding_and_filling_during_a_capture_do_not_spoil_it() {
    let body = || {
        let (manager, mut step) = (open(), None);
        let graph = capture(|stream| {
            let step = step.insert(Step::new(&manager));
            step.upload.fill([&pattern(LEN, 1)[..]]).unwrap();
            step.enqueue(stream);
            let adopted = unsafe { manager.device().adopt_stream(stream) };
            assert_eq!(adopted.unwrap_err(), DeviceError::Capturing);
        });
        unsafe { sys::cuGraphDestroy(graph) }.result().unwrap();
    };
    match stand_in::is_rerun() || cuda::device_count().is_ok() {
        true => stand_in::rerun(|_| {}, body),
        false => StandIn::new().rerun(body),
    };
}

#[test]
fn a_captured_kernel_runs_between_the_transfers() {
    StandIn::new().rerun(|| {
        let backend = Platform::Cuda.backend(0).unwrap();
        let manager = TransferManager::new(Device::new(backend.clone(), DeviceOptions::default()));
        assert_ne!(manager.device().kernels(), Kernels::None);
        let mut step = Step::new(&manager);
        let reverse = reversal(address(&step.x), address(&step.y));
        let graph = Graph::capture(|stream| unsafe {
            step.upload.enqueue(stream).unwrap();
            backend.enqueue_transform(stream, &reverse).unwrap();
            step.download.enqueue(stream).unwrap();
        });
        for seed in 0..3 {
            step.upload.fill([&Vec::from_iter(pattern(LEN, seed).into_iter().rev())[..]]).unwrap();
            step.replay(&graph, &step.stream()).unwrap();
            step.expect(seed).unwrap();
        }
    });
}

fn reversal(from: Address, to: Address) -> Transform {
    let (from, loops) = (from.offset(LEN - 1), vec![Loop { count: LEN, from: -1, to: 1 }]);
    Transform { from, to, unit: Unit::Bytes(1), loops, blocks: vec![[0, 0]] }
}

#[test]
fn a_replay_follows_a_held_reader_and_a_held_writer() {
    StandIn::new().rerun(|| {
        let (mut step, graph, stream) = Step::captured();
        step.start(&graph, &stream, 1).unwrap();
        let (manager, other) = (step.manager.clone(), step.stream());
        for writes_x in [false, true] {
            let mut copy = manager.allocate(step.y.shape()).unwrap();
            let (hold, mut launch) = (other.hold().unwrap(), manager.launch(&other).unwrap());
            let op = match writes_x {
                true => Op::Fill {
                    byte: 7,
                    to: launch.overwrite(&mut step.x).unwrap().address(),
                    len: LEN,
                },
                false => Op::Copy {
                    from: launch.read(&step.y).unwrap().address(),
                    to: launch.overwrite(&mut copy).unwrap().address(),
                    len: LEN,
                },
            };
            unsafe { manager.device().enqueue_plain(other.raw(), &[op]) }.unwrap();
            unsafe { launch.commit() }.unwrap();

            step.start(&graph, &stream, 2).unwrap();
            settle();
            assert!(step.y.definition_event().status().is_none(), "the replay did not wait");
            hold.release();
            step.expect(2).unwrap();
            let (seen, seed) = if writes_x { (&step.x, 2) } else { (&copy, 1) };
            assert!(manager.from_device(seen).unwrap() == row(&pattern(LEN, seed)));
        }
    });
}

#[test]
fn transfers_and_the_cpu_follow_a_held_replay() {
    StandIn::new().rerun(|| {
        let (mut step, graph, stream) = Step::captured();
        let hold = stream.hold().unwrap();
        step.start(&graph, &stream, 1).unwrap();
        let Step { manager, x, y, upload, download } = &mut step;
        let reader = manager.from_device_async(&*y);
        let writer = manager.to_device_into(row(&pattern(LEN, 2)), &mut *x).unwrap();
        let mut back = vec![0; LEN];
        thread::scope(|threads| {
            let filler = threads.spawn(|| upload.fill([&pattern(LEN, 3)[..]]).unwrap());
            let drainer = threads.spawn(|| download.read([&mut back[..]]).unwrap());
            settle();
            assert!(reader.status().is_none() && writer.status().is_none());
            assert!(!filler.is_finished() && !drainer.is_finished());
            hold.release();
        });
        assert!(back == pattern(LEN, 1) && reader.wait().unwrap() == row(&back));
        assert!(manager.from_device(&*x).unwrap() == row(&pattern(LEN, 2)));
        step.replay(&graph, &stream).unwrap();
        step.expect(3).unwrap();
    });
}

#[test]
fn nothing_is_reused_or_freed_while_a_replay_is_queued() {
    StandIn::new().rerun(|| {
        let (mut step, graph, stream) = Step::captured();
        let (manager, hold) = (step.manager.clone(), stream.hold().unwrap());
        step.start(&graph, &stream, 1).unwrap();
        let (reader, ended) = (manager.from_device_async(&step.y), step.y.definition_event());
        drop((step, graph, stream));

        // These would take the dropped memory, on both sides, and the driver aborts if `trim` frees any of it.
        manager.trim();
        let data = pattern(LEN, 2);
        let pinned = [(); 4].map(|()| pinned_row(&manager, &data).unwrap());
        let buffers = [(); 4].map(|()| manager.to_device(row(&data)).unwrap());
        buffers.iter().for_each(|buffer| buffer.definition_event().wait().unwrap());
        assert!(ended.status().is_none());
        hold.release();
        assert!(reader.wait().unwrap() == row(&pattern(LEN, 1)));
        assert!(pinned.iter().all(|literal| *literal == row(&data)));
        assert!(buffers.iter().all(|buffer| manager.from_device(buffer).unwrap() == row(&data)));

        drop((pinned, buffers, ended, manager));
        eventually(|| counters().live.device_bytes + counters().live.pinned_bytes == 0);
    });
}

#[test]
fn a_binding_keeps_its_memory_until_it_is_dropped() {
    StandIn::new().rerun(|| {
        let Step { manager, x, y, upload, download } = Step::new(&open());
        let in_use =
            || (manager.stats().device.memory.in_use, manager.stats().device.pinned.in_use);
        drop((x, y));
        assert_eq!(in_use(), (2 * LEN, 2 * LEN));
        drop((upload, download));
        assert_eq!(in_use(), (0, 0));
    });
}

#[test]
fn a_donated_buffer_is_refused_and_its_heir_is_not() {
    StandIn::new().rerun(|| {
        let (mut step, graph, stream) = Step::captured();
        step.start(&graph, &stream, 1).unwrap();
        let mut launch = step.manager.launch(&stream).unwrap();
        launch.donate(&mut step.x).unwrap();
        let heir = unsafe { launch.commit() }.unwrap().remove(0);
        assert!(matches!(step.start(&graph, &stream, 2), Err(Error::Taken { .. })));
        assert_eq!(counters().calls("cuGraphLaunch"), 1);
        step.expect(1).unwrap();
        step.x = heir;
        step.replay(&graph, &stream).unwrap();
        step.expect(2).unwrap();
    });
}

#[test]
fn a_copy_that_is_refused_in_a_capture_is_reported() {
    StandIn::new().rerun(|| {
        let mut step = Step::new(&open());
        drop(Graph::capture(|stream| {
            stand_in::fail("cuMemcpyHtoDAsync", 1, code::INVALID_VALUE);
            let error = unsafe { step.upload.enqueue(stream) }.unwrap_err();
            assert_eq!(error.fault().and_then(|fault| fault.code()), Some(code::INVALID_VALUE));
        }));
        let graph = Graph::capture(|stream| step.enqueue(stream));
        step.start(&graph, &step.stream(), 1).unwrap();
        step.expect(1).unwrap();
    });
}

#[test]
fn each_call_of_a_replay_fails_recoverably() {
    StandIn::new().rerun(|| {
        let (mut step, graph, stream) = Step::captured();
        // An earlier replay waits there, so that this one has something to follow.
        let held = step.stream();
        for (call, nth) in
            [("cuGraphLaunch", 1)].into_iter().chain((1..).map(|nth| (ANY_CALL, nth)))
        {
            step.upload.fill([&pattern(LEN, nth)[..]]).unwrap();
            let hold = held.hold().unwrap();
            step.replay(&graph, &held).unwrap();
            stand_in::reset_counters();
            stand_in::fail(call, nth, code::INVALID_VALUE);
            let replayed = step.replay(&graph, &stream);
            let has_fired = counters().faults_injected > 0;
            stand_in::clear_failures();
            hold.release();

            let read = step.expect(nth);
            if call != ANY_CALL {
                assert!(matches!(read, Err(Error::Producer(_))), "{read:?}");
                assert!(matches!(step.manager.from_device(&step.y), Err(Error::Producer(_))));
            }
            assert!(replayed.is_err() || read.is_ok(), "call {nth}: {read:?}");
            step.start(&graph, &stream, 0).unwrap();
            step.expect(0).unwrap();
            if !has_fired {
                assert!(replayed.is_ok() && nth > 10, "a replay makes hardly a call");
                break;
            }
        }
    });
}

#[test]
fn each_copy_of_a_replay_loses_the_device() {
    const NTH: &str = "BUFFERRY_GRAPH_NTH";
    for nth in 1..=3 {
        let child = StandIn::new().variable(NTH, nth).rerun(|| {
            let (mut step, graph, stream) = Step::captured();
            stand_in::fail_copy_late(env::var(NTH).unwrap().parse().unwrap());
            let hold = stand_in::hold();
            step.start(&graph, &stream, 1).unwrap();
            drop(hold);
            let outcomes = [
                step.expect(1),
                step.manager.from_device(&step.y).map(drop),
                step.upload.fill([&pattern(LEN, 2)[..]]),
                unsafe { step.upload.enqueue(stream.raw()) },
            ];
            for error in outcomes.map(Result::unwrap_err) {
                assert_eq!(
                    error.fault().and_then(|fault| fault.code()),
                    Some(code::ILLEGAL_ADDRESS)
                );
            }
        });
        if child.is_none() {
            return;
        }
    }
}
