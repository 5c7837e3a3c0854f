//! The bare backend.

use std::sync::mpsc;
use std::{ptr, slice, thread};

use bufferry_backend::cuda::{self, CudaBackend, Unavailable};
use bufferry_backend::{
    Address, Backend, FaultKind, MemoryKind, Op, Priority, RawEvent, RawStream,
};
use cudarc::driver::sys::{self, CUstreamCaptureMode::*};
use stand_in::{code, counters};

use crate::cuda_support::in_fork;
use crate::{bind, current_context, with_driver, with_stand_in};

const LEN: usize = 1 << 18;

/// A stream, an event, and `LEN` bytes each of source, device and destination memory.
struct Rig {
    backend: CudaBackend,
    stream: RawStream,
    event: RawEvent,
    source: Address,
    device: Address,
    destination: Address,
}

impl Rig {
    fn on(ordinal: usize) -> Self {
        let backend = CudaBackend::open(ordinal).unwrap();
        let [source, device, destination] =
            [MemoryKind::PinnedHost, MemoryKind::Device, MemoryKind::PinnedHost]
                .map(|kind| backend.allocate(kind, LEN).unwrap());
        unsafe { source.as_ptr().copy_from(pattern().as_ptr(), LEN) };
        let stream = backend.create_stream(Priority::Default).unwrap();
        let event = backend.create_event().unwrap();
        Self { backend, stream, event, source, device, destination }
    }

    fn uploads(&self, pieces: usize) -> Vec<Op> {
        let (from, to, len) = (self.source, self.device, LEN / pieces);
        (0..LEN)
            .step_by(len)
            .map(|at| Op::Upload { from: from.offset(at), to: to.offset(at), len })
            .collect()
    }

    fn downloads(&self, pieces: usize) -> Vec<Op> {
        let (from, to, len) = (self.device, self.destination, LEN / pieces);
        (0..LEN)
            .step_by(len)
            .map(|at| Op::Download { from: from.offset(at), to: to.offset(at), len })
            .collect()
    }

    fn submit(&self, ops: &[Op]) {
        unsafe { self.backend.enqueue(self.stream, ops) }.unwrap();
        unsafe { self.backend.record(self.stream, self.event) }.unwrap();
    }

    /// Runs `ops` to their end, and returns the destination's bytes.
    fn run(&self, ops: &[Op]) -> Vec<u8> {
        self.submit(ops);
        unsafe { self.backend.synchronize(self.event) }.unwrap();
        unsafe { slice::from_raw_parts(self.destination.as_ptr(), LEN) }.to_vec()
    }

    #[track_caller]
    fn round_trip(&self, pieces: usize) {
        unsafe { self.destination.as_ptr().write_bytes(0, LEN) };
        let mut ops = vec![Op::Fill { byte: 0, to: self.device, len: LEN }];
        ops.extend(self.uploads(pieces).into_iter().chain(self.downloads(pieces)));
        assert!(self.run(&ops) == pattern(), "in {pieces} pieces");
    }

    /// Stops the stream until the result is dropped.
    fn hold(&self) -> mpsc::Sender<()> {
        let (release, released) = mpsc::channel();
        unsafe { self.backend.enqueue_host_fn(self.stream, Box::new(move || _ = released.recv())) }
            .unwrap();
        release
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        let Self { backend, stream, event, .. } = self;
        let released = unsafe {
            (backend.record(*stream, *event))
                .and_then(|()| backend.synchronize(*event))
                .and_then(|()| backend.free(MemoryKind::PinnedHost, self.source, LEN))
                .and_then(|()| backend.free(MemoryKind::Device, self.device, LEN))
                .and_then(|()| backend.free(MemoryKind::PinnedHost, self.destination, LEN))
                .and_then(|()| backend.destroy_event(*event))
                .and_then(|()| backend.destroy_stream(*stream))
        };
        assert!(thread::panicking() || released.err().is_none_or(|fault| fault.is_fatal()));
    }
}

fn pattern() -> Vec<u8> {
    (0..LEN).map(|at| (at % 251) as u8).collect()
}

#[test]
fn devices_describe_themselves() {
    with_driver(|| {
        let count = cuda::device_count().unwrap();
        let backend = CudaBackend::open(count - 1).unwrap();
        let info = backend.info();
        assert_eq!(
            (info.platform, info.ordinal, info.host_addressable),
            ("cuda", count - 1, false)
        );
        assert!(!info.name.is_empty() && !info.name.contains('\0') && info.memory_bytes > 0);
        for ordinal in [count, 1 << 32, usize::MAX] {
            assert_eq!(
                CudaBackend::open(ordinal).unwrap_err(),
                Unavailable::NoSuchDevice { ordinal, count }
            );
        }
    });
}

#[test]
fn bytes_come_back_in_short_and_long_runs() {
    with_driver(|| {
        let rig = Rig::on(0);
        for pieces in [1, 8, 16, 8192] {
            rig.round_trip(pieces);
        }
    });
}

#[test]
fn dependent_device_copies_keep_their_order() {
    with_driver(|| {
        let rig = Rig::on(0);
        let len = LEN / 64;
        let slot = |n: usize| rig.device.offset(n * len);
        let mut ops = vec![Op::Fill { byte: 7, to: slot(0), len }];
        ops.extend((1..64).map(|n| Op::Copy { from: slot(n - 1), to: slot(n), len }));
        ops.extend(rig.downloads(1));
        assert!(rig.run(&ops) == [7; LEN]);
    });
}

#[test]
fn a_wait_orders_streams_within_and_across_devices() {
    with_driver(|| {
        for ordinal in [0, cuda::device_count().unwrap() - 1] {
            let (producer, consumer) = (Rig::on(0), Rig::on(ordinal));
            let hold = producer.hold();
            producer.submit(&[producer.uploads(1), producer.downloads(1)].concat());
            unsafe { consumer.backend.wait(consumer.stream, producer.event) }.unwrap();
            consumer.submit(&[Op::Upload {
                from: producer.destination,
                to: consumer.device,
                len: LEN,
            }]);
            assert_eq!(unsafe { consumer.backend.query(consumer.event) }, Ok(false));
            drop(hold);
            assert!(consumer.run(&consumer.downloads(1)) == pattern());
            assert_eq!(unsafe { producer.backend.query(producer.event) }, Ok(true));
        }
    });
}

#[test]
fn streams_are_non_blocking_and_ranked() {
    with_driver(|| {
        let backend = CudaBackend::open(0).unwrap();
        bind(0);
        let ranks =
            [Priority::Lowest, Priority::Default, Priority::Highest].map(|priority| unsafe {
                let stream = backend.create_stream(priority).unwrap();
                let (mut flags, mut rank) = (0, 0);
                sys::cuStreamGetFlags(stream.0 as _, &mut flags).result().unwrap();
                sys::cuStreamGetPriority(stream.0 as _, &mut rank).result().unwrap();
                backend.destroy_stream(stream).unwrap();
                assert_eq!(flags, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
                rank
            });
        let (mut least, mut greatest) = (0, 0);
        unsafe { sys::cuCtxGetStreamPriorityRange(&mut least, &mut greatest) }.result().unwrap();
        assert_eq!(ranks, [least, 0, greatest]);
    });
}

#[test]
fn a_panic_in_a_host_function_stays_there() {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            std::panic::resume_unwind(Box::new(()));
        }
    }
    with_driver(|| {
        let rig = Rig::on(0);
        let (ran, runs) = mpsc::channel();
        let function = Box::new(move || {
            ran.send(()).unwrap();
            std::panic::resume_unwind(Box::new(Bomb));
        });
        unsafe { rig.backend.enqueue_host_fn(rig.stream, function) }.unwrap();
        rig.round_trip(1);
        assert_eq!(runs.try_iter().count(), 1);
    });
}

#[test]
fn running_out_of_memory_is_recoverable() {
    with_driver(|| {
        let rig = Rig::on(0);
        let too_much = rig.backend.info().memory_bytes * 2;
        let fault = rig.backend.allocate(MemoryKind::Device, too_much).unwrap_err();
        assert_eq!((fault.kind(), fault.code()), (FaultKind::OutOfMemory, Some(2)));
        assert!(fault.to_string().contains("CUDA_ERROR_OUT_OF_MEMORY"), "{fault}");
        assert!(current_context().is_null());
        rig.round_trip(1);
    });
}

#[test]
fn the_callers_context_is_kept() {
    with_driver(|| {
        Rig::on(0).round_trip(1);
        assert!(current_context().is_null());
        for ordinal in [0, cuda::device_count().unwrap() - 1] {
            let context = bind(ordinal);
            Rig::on(0).round_trip(1);
            assert_eq!(current_context(), context);
        }
    });
}

#[test]
fn another_threads_capture_survives() {
    with_driver(|| unsafe {
        let capturing = Rig::on(0);
        let stream = capturing.stream.0 as sys::CUstream;
        bind(0);
        sys::cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_GLOBAL).result().unwrap();
        let other = thread::spawn(|| {
            let rig = Rig::on(0);
            rig.round_trip(32);
            assert_eq!(rig.backend.query(rig.event), Ok(true));
            drop(rig);
            let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
            sys::cuThreadExchangeStreamCaptureMode(&mut mode).result().unwrap();
            assert_eq!(mode, CU_STREAM_CAPTURE_MODE_GLOBAL);
        });
        other.join().unwrap();
        let mut graph = ptr::null_mut();
        sys::cuStreamEndCapture(stream, &mut graph).result().unwrap();
        sys::cuGraphDestroy(graph).result().unwrap();
    });
}

#[test]
fn a_forked_child_is_told_so() {
    with_driver(|| {
        let (rig, inherited) = (Rig::on(0), CudaBackend::open(0).unwrap());
        in_fork(|| {
            drop(inherited);
            cuda::device_count() == Err(Unavailable::Forked)
        });
        rig.round_trip(1);
    });
}

#[test]
fn the_process_may_exit_with_threads_at_work() {
    with_driver(|| {
        for _ in 0..2 {
            let (stepped, steps) = mpsc::channel();
            thread::spawn(move || {
                let rig = Rig::on(0);
                let step = || unsafe {
                    rig.backend.enqueue(rig.stream, &rig.uploads(4)).map_err(|stop| stop.fault)?;
                    rig.backend.record(rig.stream, rig.event)?;
                    rig.backend.synchronize(rig.event)
                };
                while step().inspect_err(|fault| assert!(fault.is_fatal())).is_ok() {
                    _ = stepped.send(());
                }
            });
            steps.recv().unwrap();
        }
    });
}

fn a_long_run_takes(driver_version: u32, calls: u64) {
    stand_in::StandIn::new().driver_version(driver_version).rerun(|| {
        Rig::on(0).round_trip(1024);
        assert_eq!(counters().copies, calls);
    });
}

#[test]
fn a_long_run_is_one_call_where_the_driver_can() {
    a_long_run_takes(13_000, 2);
}

#[test]
fn a_long_run_is_issued_singly_on_an_older_driver() {
    a_long_run_takes(12_000, 2048);
}

#[test]
fn each_entry_costs_the_documented_calls() {
    with_stand_in(|| {
        let rig = Rig::on(0);
        let names = ["cuCtxPushCurrent", "cuCtxPopCurrent", "cuThreadExchangeStreamCaptureMode"];
        let overhead = |entry: &dyn Fn()| {
            let calls = || names.iter().map(|name| counters().calls(name)).sum::<u64>();
            let before = calls();
            entry();
            calls() - before
        };
        let Rig { backend, stream, event, .. } = &rig;
        unsafe {
            assert_eq!(overhead(&|| backend.enqueue(*stream, &rig.uploads(8)).unwrap()), 2);
            assert_eq!(overhead(&|| backend.record(*stream, *event).unwrap()), 2);
            assert_eq!(overhead(&|| backend.wait(*stream, *event).unwrap()), 2);
            assert_eq!(overhead(&|| _ = backend.query(*event).unwrap()), 2);
            assert_eq!(overhead(&|| backend.synchronize(*event).unwrap()), 4);
        }
    });
}

#[test]
fn nothing_is_left_behind() {
    with_stand_in(|| {
        Rig::on(0).round_trip(32);
        assert_eq!(counters().live, stand_in::Live::default());
    });
}

#[test]
fn copies_before_a_refused_one_still_run() {
    with_stand_in(|| {
        stand_in::fail("cuMemcpyDtoHAsync", 3, code::INVALID_VALUE);
        let rig = Rig::on(0);
        let ops = [rig.uploads(1), rig.downloads(4)].concat();
        let stopped = unsafe { rig.backend.enqueue(rig.stream, &ops) }.unwrap_err();
        assert_eq!((stopped.position, stopped.fault.kind()), (3, FaultKind::Failed));
        assert!(stopped.fault.to_string().starts_with("cuMemcpyDtoHAsync failed"));
        assert!(rig.run(&[])[..LEN / 2] == pattern()[..LEN / 2]);
        rig.round_trip(4);
    });
}

#[test]
fn passing_errors_that_can_be_absorbed_are() {
    with_stand_in(|| {
        stand_in::fail("cuEventSynchronize", 1, 12345);
        stand_in::fail("cuCtxPopCurrent", 3, 999);
        stand_in::fail("cuThreadExchangeStreamCaptureMode", 2, 999);
        Rig::on(0).round_trip(32);
        assert_eq!(counters().faults_injected, 3);
        assert!(current_context().is_null());
    });
}

#[test]
fn a_fault_on_the_device_loses_it() {
    with_stand_in(|| unsafe {
        stand_in::fail_copy_late(1);
        let rig = Rig::on(0);
        let hold = rig.hold();
        rig.submit(&rig.uploads(1));
        drop(hold);
        let faults = [
            rig.backend.synchronize(rig.event).unwrap_err(),
            rig.backend.query(rig.event).unwrap_err(),
            rig.backend.allocate(MemoryKind::Device, 1).unwrap_err(),
        ];
        for fault in faults {
            assert_eq!((fault.kind(), fault.code()), (FaultKind::Lost, Some(700)));
        }
        assert!(current_context().is_null());
    });
}
