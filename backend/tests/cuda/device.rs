//! A `Device` over CUDA: what a submission costs, and living with a host runtime.

use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{ptr, slice};

use bufferry_backend::cuda::{self, CudaBackend};
use bufferry_backend::{
    Address, AddressSpace, Allocator, Backend, Block, Device, DeviceError, DeviceOptions, Event,
    Fault, Frontier, MemoryKind, Op, Platform, Priority, RawEvent, RawStream, Released, Stream,
};
use cudarc::driver::sys::{self, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL};
use stand_in::{StandIn, code, counters, settle};

use crate::cuda_support::in_fork;
use crate::{bind, current_context, with_driver, with_stand_in};

pub const LEN: usize = 4096;
pub const PATIENCE: Duration = Duration::from_secs(30);

pub fn open(ordinal: usize) -> Device {
    Device::open(Platform::Cuda, ordinal).unwrap()
}

pub fn stream(device: &Device) -> Stream {
    device.create_stream(Priority::Default).unwrap()
}

pub fn block(device: &Device) -> Block {
    device.memory(MemoryKind::Device).allocate(LEN).unwrap()
}

pub fn fill(stream: &Stream, block: &Block, byte: u8) -> Event {
    let fill = Op::Fill { byte, to: block.address(), len: LEN };
    let event = unsafe { stream.submit(&Frontier::default(), &[fill]) }.unwrap();
    block.note_use(&event);
    event
}

/// Starts a download, and gives what finishes it.
pub fn start_reading(
    device: &Device,
    block: &Block,
    after: Event,
) -> impl FnOnce() -> Vec<u8> + use<> {
    let host = device.memory(MemoryKind::PinnedHost).allocate(LEN).unwrap();
    let download = Op::Download { from: block.address(), to: host.address(), len: LEN };
    let done = unsafe { stream(device).submit(&after.into(), &[download]) }.unwrap();
    block.note_use(&done);
    move || {
        done.wait().unwrap();
        unsafe { slice::from_raw_parts(host.address().as_ptr(), LEN) }.to_vec()
    }
}

fn read(device: &Device, block: &Block, after: Event) -> Vec<u8> {
    start_reading(device, block, after)()
}

/// A non-blocking stream of the current context, as a runtime would make one.
fn foreign_stream() -> sys::CUstream {
    let mut stream = ptr::null_mut();
    unsafe { sys::cuStreamCreate(&mut stream, 1) }.result().unwrap();
    stream
}

fn adopt(device: &Device, stream: sys::CUstream) -> Result<Stream, DeviceError> {
    unsafe { device.adopt_stream(RawStream(stream as u64)) }
}

/// Stands in for a runtime's kernel.
fn launch(stream: sys::CUstream, block: &Block, byte: u8) {
    unsafe { sys::cuMemsetD8Async(block.address().0, byte, LEN, stream) }.result().unwrap();
}

#[test]
fn a_warm_submission_enters_the_context_once() {
    with_stand_in(|| {
        let device = open(0);
        let (producer, consumer, block) = (stream(&device), stream(&device), block(&device));
        let host = device.memory(MemoryKind::PinnedHost).allocate(LEN).unwrap();
        let download = [Op::Download { from: block.address(), to: host.address(), len: LEN }];
        let round = || {
            let hold = stand_in::hold();
            let filled = fill(&producer, &block, 1);
            stand_in::reset_counters();
            let done = unsafe { consumer.submit(&filled.clone().into(), &download) }.unwrap();
            std::thread::spawn(|| {
                while counters().calls("cuEventSynchronize") == 0 {
                    std::thread::yield_now();
                }
                drop(hold);
            });
            done.wait().unwrap();
            let spent = counters();
            filled.wait().unwrap();
            spent
        };
        round();
        // Five for the wait, copy and record, and five for the sleep.
        let spent = round();
        assert_eq!(spent.calls_besides_polls(), 10, "{:?}", spent.by_function());
        assert_eq!((spent.copies, spent.pageable_copies, spent.events_created), (1, 0, 0));
    });
}

#[test]
fn any_one_call_of_a_submission_may_fail() {
    with_stand_in(|| {
        let device = open(0);
        let (stream, block) = (stream(&device), block(&device));
        stream.raw();
        fill(&stream, &block, 0).wait().unwrap();
        // Push, the capture check, the fill, the record and pop.
        for nth in 1..=5 {
            stand_in::fail(stand_in::ANY_CALL, nth, code::INVALID_VALUE);
            let op = Op::Fill { byte: 0, to: block.address(), len: LEN };
            let refused = unsafe { stream.submit(&Frontier::default(), &[op]) }.is_err();
            assert_eq!((counters().faults_injected, refused), (nth, (2..=4).contains(&nth)));
            assert!(current_context().is_null());
            assert!(read(&device, &block, fill(&stream, &block, nth as u8)) == [nth as u8; LEN]);
        }
    });
}

#[test]
fn a_lost_device_keeps_its_context_and_busy_memory() {
    with_stand_in(|| {
        let device = open(0);
        let (hold, stream, block) = (stand_in::hold(), stream(&device), block(&device));
        let filled = fill(&stream, &block, 1);
        stand_in::fail("cuEventQuery", 1, code::ILLEGAL_ADDRESS);
        assert!(filled.wait().unwrap_err().is_fatal());
        drop((filled, stream, block, device, hold));
        settle();
        assert_eq!(
            counters().calls("cuDevicePrimaryCtxRelease") + counters().calls("cuMemFree"),
            0
        );
    });
}

#[test]
fn an_adopted_context_is_used_and_given_back() {
    with_driver(|| {
        let ordinal = cuda::device_count().unwrap() - 1;
        let (context, (owner, dropped)) = (bind(ordinal), mpsc::channel::<()>());
        let backend = unsafe { CudaBackend::adopt(AddressSpace(context as u64), owner) }.unwrap();
        let device = Device::new(Arc::new(backend), DeviceOptions::default());
        assert_eq!(device.info().ordinal, ordinal);
        let block = block(&device);
        assert!(read(&device, &block, fill(&stream(&device), &block, 3)) == [3; LEN]);
        assert_eq!(device.host_view(block.address()), None);
        drop(device);
        settle();
        assert_eq!(dropped.try_recv(), Err(mpsc::TryRecvError::Empty));
        drop(block);
        assert_eq!(dropped.recv_timeout(PATIENCE), Err(mpsc::RecvTimeoutError::Disconnected));
        unsafe { sys::cuStreamDestroy_v2(foreign_stream()) }.result().unwrap();
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(ordinal as i32) }.result().unwrap();
        assert!(unsafe { CudaBackend::adopt(AddressSpace(0), ()) }.is_err());
    });
}

#[test]
fn a_runtimes_stream_waits_for_ours_and_ours_for_it() {
    with_driver(|| {
        let device = open(0);
        bind(0);
        let (own, ours, block) = (foreign_stream(), stream(&device), block(&device));
        for (byte, raw) in [(1, own), (2, ptr::null_mut()), (3, ptr::without_provenance_mut(1))] {
            let (theirs, hold) = (adopt(&device, raw).unwrap(), ours.hold().unwrap());
            theirs.wait_for(&fill(&ours, &block, 99).into()).unwrap();
            launch(raw, &block, byte);
            let launched = theirs.record().unwrap();
            assert_eq!(launched.status(), None);
            drop((theirs, hold));
            assert!(read(&device, &block, launched) == [byte; LEN]);
        }
        unsafe { sys::cuStreamDestroy_v2(own) }.result().unwrap();
    });
}

#[test]
fn streams_that_cannot_be_followed_are_refused() {
    with_driver(|| {
        let device = open(0);
        let refusal = |raw| adopt(&device, raw).unwrap_err().to_string();
        assert!(refusal(ptr::without_provenance_mut(2)).contains("per-thread default stream"));
        if cuda::device_count().unwrap() > 1 {
            bind(1);
            assert!(refusal(foreign_stream()).contains("another context"));
        }
    });
}

#[test]
fn raw_events_are_exported_and_adopted() {
    with_driver(|| unsafe {
        let device = open(0);
        bind(0);
        let (theirs, ours, block) = (foreign_stream(), stream(&device), block(&device));
        let hold = ours.hold().unwrap();
        let exported = device.export_event(&fill(&ours, &block, 1).into()).unwrap();
        sys::cuStreamWaitEvent(theirs, exported.raw().0 as _, 0).result().unwrap();
        launch(theirs, &block, 2);
        let mut event = ptr::null_mut();
        sys::cuEventCreate(&mut event, 2).result().unwrap();
        sys::cuEventRecord(event, theirs).result().unwrap();
        let adopted = device.adopt_event(RawEvent(event as u64)).unwrap();
        sys::cuEventDestroy_v2(event).result().unwrap();
        assert_eq!(adopted.status(), None);
        drop((exported, hold));
        assert!(read(&device, &block, adopted) == [2; LEN]);
    });
}

#[test]
fn a_capturing_stream_is_refused_and_its_capture_survives() {
    with_driver(|| unsafe {
        let device = open(0);
        bind(0);
        let (foreign, own, block) = (foreign_stream(), stream(&device), block(&device));
        for stream in [adopt(&device, foreign).unwrap(), own] {
            let raw = stream.raw().0 as sys::CUstream;
            sys::cuStreamBeginCapture_v2(raw, CU_STREAM_CAPTURE_MODE_GLOBAL).result().unwrap();
            assert_eq!(adopt(&device, raw).unwrap_err(), DeviceError::Capturing);
            assert_eq!(stream.wait_for(&Frontier::default()), Err(DeviceError::Capturing));
            assert_eq!(stream.record().unwrap_err().cause, DeviceError::Capturing);
            let mut graph = ptr::null_mut();
            sys::cuStreamEndCapture(raw, &mut graph).result().unwrap();
            sys::cuGraphDestroy(graph).result().unwrap();
            assert!(read(&device, &block, fill(&stream, &block, 5)) == [5; LEN]);
        }
    });
}

#[test]
fn imported_and_pinned_memory_are_released_after_their_copy() {
    with_driver(|| unsafe {
        let device = open(0);
        bind(0);
        let (stream, mut bytes, (report, released)) =
            (stream(&device), vec![0; LEN], mpsc::channel());
        let callback = || {
            let report = report.clone();
            move |released| report.send(released).unwrap()
        };
        for byte in [1, 2] {
            let mut raw = 0;
            sys::cuMemAlloc_v2(&mut raw, LEN).result().unwrap();
            let source =
                device.import_memory(MemoryKind::Device, Address(raw), LEN, callback()).unwrap();
            let target = device.pin(bytes.as_mut_ptr(), LEN, callback()).unwrap();
            let hold = stream.hold().unwrap();
            let download = Op::Download { from: source.address(), to: target.address(), len: LEN };
            let done = stream.submit(&fill(&stream, &source, byte).into(), &[download]).unwrap();
            [source, target].iter().for_each(|block| block.note_use(&done));
            settle();
            assert!(released.try_recv().is_err());
            hold.release();
            assert_eq!(
                [(); 2].map(|()| released.recv_timeout(PATIENCE)),
                [const { Ok(Released::Unused) }; 2]
            );
            sys::cuMemFree_v2(raw).result().unwrap();
            assert!(bytes == [byte; LEN]);
        }
        if stand_in::is_loaded() {
            assert_eq!(
                (counters().pageable_copies, counters().calls("cuMemHostUnregister")),
                (0, 2)
            );
        }
    });
}

#[test]
fn a_runtimes_allocator_provides_device_memory() {
    #[derive(Debug)]
    struct Runtime(CudaBackend, mpsc::Sender<Address>);
    unsafe impl Allocator for Runtime {
        fn allocate(&self, len: usize, _: usize) -> Result<Address, Fault> {
            self.0.allocate(MemoryKind::Device, len)
        }
        unsafe fn free(&self, start: Address, len: usize) {
            unsafe { self.0.free(MemoryKind::Device, start, len) }.unwrap();
            self.1.send(start).unwrap();
        }
    }
    with_driver(|| {
        let (report, freed) = mpsc::channel();
        let runtime = Arc::new(Runtime(CudaBackend::open(0).unwrap(), report));
        let options = DeviceOptions::default().allocator(runtime);
        let device = Device::new(Platform::Cuda.backend(0).unwrap(), options);
        let block = block(&device);
        let (start, finish) =
            (block.address(), start_reading(&device, &block, fill(&stream(&device), &block, 8)));
        drop(block);
        assert_eq!(freed.recv_timeout(PATIENCE), Ok(start));
        assert!(finish() == [8; LEN]);
    });
}

/// Copies on a stream of each side, and says whether that was possible.
fn copy_between(source: &Device, target: &Device) -> bool {
    [(1, source), (2, target)].into_iter().all(|(byte, runner)| {
        let (from, to) = (block(source), block(target));
        let Some(copy) = target.peer_copy(source, from.address(), to.address(), LEN) else {
            return false;
        };
        let filled = fill(&stream(source), &from, byte);
        let copied = unsafe { stream(runner).submit(&filled.into(), &[copy]) }.unwrap();
        assert!(read(target, &to, copied) == [byte; LEN]);
        true
    })
}

#[test]
fn peer_copies_follow_what_the_driver_allows() {
    with_driver(|| {
        assert!(copy_between(&open(0), &open(0)));
        assert!(!open(0).can_copy_from(&Device::open(Platform::Host, 0).unwrap()));
        if cuda::device_count().unwrap() > 1 {
            let mut possible = 0;
            unsafe { sys::cuDeviceCanAccessPeer(&mut possible, 0, 1) }.result().unwrap();
            assert_eq!(copy_between(&open(0), &open(1)), possible != 0);
        }
    });
}

#[test]
fn peer_access_is_enabled_lazily_and_once() {
    with_stand_in(|| {
        let (first, second) = (open(0), open(1));
        assert_eq!(counters().calls("cuCtxEnablePeerAccess"), 0);
        assert!(copy_between(&first, &second) && copy_between(&second, &first));
        assert_eq!(counters().calls("cuCtxEnablePeerAccess"), 2);
        assert!(open(0).can_copy_from(&second), "it was enabled already");
    });
}

#[test]
fn without_peer_access_only_the_same_hardware_is_reached() {
    StandIn::new().peer_access(false).rerun(|| {
        assert!(!copy_between(&open(0), &open(1)) && copy_between(&open(1), &open(1)));
    });
}

#[test]
fn a_forked_child_is_refused_and_drops_everything_without_waiting() {
    with_driver(|| {
        let device = open(0);
        let (lease, block) = (device.streams().borrow(Priority::Default).unwrap(), block(&device));
        let hold = lease.hold().unwrap();
        let filled = fill(&lease, &block, 1);
        in_fork(move || {
            let refusals = [lease.record().unwrap_err().cause, device.check().unwrap_err()];
            refusals == [const { DeviceError::Forked }; 2]
                && filled.wait().is_err()
                && block.size() == LEN
        });
        hold.release();
    });
}

#[test]
fn a_host_closure_may_ask_about_events_and_drop_streams() {
    with_stand_in(|| {
        let device = open(0);
        let (ours, other, block) = (stream(&device), stream(&device), block(&device));
        let filled = fill(&other, &block, 1);
        let (report, reports) = mpsc::channel();
        let closure = move || {
            _ = report.send(filled.status());
            drop(other);
        };
        let done = ours.run_on_host(&Frontier::default(), closure).unwrap();
        assert_eq!(reports.recv_timeout(PATIENCE), Ok(None));
        settle();
        assert_eq!((counters().calls("cuEventQuery"), counters().live.streams), (0, 1));
        assert_eq!((done.wait(), device.check()), (Ok(()), Ok(())));
    });
}

#[test]
fn a_sticky_error_is_known_to_every_device() {
    with_stand_in(|| {
        let [failing, twin, other] = [0, 0, 1].map(open);
        stand_in::fail("cuStreamCreateWithPriority", 1, code::ILLEGAL_ADDRESS);
        let cause = failing.create_stream(Priority::Default).unwrap_err();
        assert_eq!([twin.check(), other.check()], [Err(cause.clone()), Err(cause)]);
    });
}

#[test]
fn an_event_for_all_work_covers_a_stream_that_has_gone() {
    with_stand_in(|| {
        let device = open(0);
        let (block, hold) = (block(&device), stand_in::hold());
        let filled = fill(&stream(&device), &block, 1);
        let all: Vec<_> = (0..100).map(|_| device.record_all().unwrap()).collect();
        settle();
        assert!(all.iter().all(|event| event.status().is_none()));
        drop(hold);
        all.iter().for_each(|event| event.wait().unwrap());
        assert_eq!(filled.status(), Some(Ok(())));
        assert!(counters().calls("cuCtxSynchronize") <= 2, "waits that have not begun are shared");
    });
}
