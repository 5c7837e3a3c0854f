//! Capture and replay follow `cuda.h`, so that tests of graphs can rely on them.

#![cfg(target_os = "linux")]
#![allow(clippy::undocumented_unsafe_blocks, reason = "the driver checks what it is given")]

use std::ffi::c_void;
use std::os::unix::process::ExitStatusExt;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{env, ptr, thread};

use cudarc::driver::sys::{self, CUresult::*, CUstreamCaptureMode::*};
use stand_in::{StandIn, counters};

fn bind() {
    let mut context = ptr::null_mut();
    unsafe {
        sys::cuInit(0).result().unwrap();
        sys::cuDevicePrimaryCtxRetain(&mut context, 0).result().unwrap();
        sys::cuCtxSetCurrent(context).result().unwrap();
    }
}

fn new_stream() -> sys::CUstream {
    let mut stream = ptr::null_mut();
    unsafe { sys::cuStreamCreate(&mut stream, 1) }.result().unwrap();
    stream
}

/// A stream, and four bytes each of device and of pinned memory.
fn start() -> (sys::CUstream, sys::CUdeviceptr, *mut c_void) {
    let (mut device, mut pinned) = (0, ptr::null_mut());
    bind();
    unsafe {
        sys::cuMemAlloc_v2(&mut device, 4).result().unwrap();
        sys::cuMemHostAlloc(&mut pinned, 4, 0).result().unwrap();
    }
    (new_stream(), device, pinned)
}

fn capture(stream: sys::CUstream, work: impl FnOnce()) -> sys::CUgraphExec {
    let (mut graph, mut executable) = (ptr::null_mut(), ptr::null_mut());
    unsafe {
        sys::cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_GLOBAL).result().unwrap();
        work();
        sys::cuStreamEndCapture(stream, &mut graph).result().unwrap();
        sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0).result().unwrap();
        sys::cuGraphDestroy(graph).result().unwrap();
    }
    executable
}

fn end(stream: sys::CUstream) -> sys::CUresult {
    unsafe { sys::cuStreamEndCapture(stream, &mut ptr::null_mut()) }
}

#[test]
fn captured_work_runs_at_each_launch_and_after_the_launch_before() {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn count(_: *mut c_void) {
        CALLS.fetch_add(1, SeqCst);
    }
    StandIn::new().rerun(|| unsafe {
        let ((stream, device, pinned), other) = (start(), new_stream());
        let graph = capture(stream, || {
            sys::cuLaunchHostFunc(stream, Some(count), ptr::null_mut()).result().unwrap();
            sys::cuMemcpyHtoDAsync_v2(device + 1, pinned, 3, stream).result().unwrap();
            sys::cuMemsetD8Async(device, 9, 1, stream).result().unwrap();
            sys::cuMemcpyDtoHAsync_v2(pinned, device, 4, stream).result().unwrap();
        });
        sys::cuStreamSynchronize(stream).result().unwrap();
        assert_eq!(
            (counters().captured_operations, counters().copies, CALLS.load(SeqCst)),
            (4, 0, 0)
        );

        pinned.cast::<[u8; 4]>().write([1, 2, 3, 4]);
        let hold = stand_in::hold();
        sys::cuGraphLaunch(graph, stream).result().unwrap();
        sys::cuGraphLaunch(graph, other).result().unwrap();
        sys::cuGraphExecDestroy(graph).result().unwrap();
        stand_in::settle();
        assert_eq!((CALLS.load(SeqCst), counters().live.graphs), (1, 0));
        drop(hold);
        sys::cuStreamSynchronize(other).result().unwrap();
        assert_eq!((pinned.cast::<[u8; 4]>().read(), CALLS.load(SeqCst)), ([9, 9, 1, 2], 2));
    });
}

#[test]
fn what_a_capture_forbids_invalidates_it() {
    StandIn::new().rerun(|| unsafe {
        let ((stream, device, _), mut event) = (start(), ptr::null_mut());
        sys::cuEventCreate(&mut event, 0).result().unwrap();
        sys::cuEventRecord(event, stream).result().unwrap();
        let unsupported = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
        let calls: [(&dyn Fn() -> _, _); 5] = [
            (&|| sys::cuMemAlloc_v2(&mut 0, 4), unsupported),
            (&|| sys::cuEventQuery(event), unsupported),
            (&|| sys::cuStreamSynchronize(stream), unsupported),
            (&|| sys::cuCtxSynchronize(), unsupported),
            (&|| sys::cuStreamWaitEvent(stream, event, 0), CUDA_ERROR_STREAM_CAPTURE_ISOLATION),
        ];
        let begin = |stream| sys::cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
        for (call, refusal) in calls {
            assert_eq!([begin(stream), begin(stream)], [CUDA_SUCCESS, CUDA_ERROR_ILLEGAL_STATE]);
            assert_eq!(call(), refusal);
            let later = [sys::cuMemsetD8Async(device, 0, 4, stream), end(stream)];
            assert_eq!(later, [CUDA_ERROR_STREAM_CAPTURE_INVALIDATED; 2]);
        }
        assert_eq!([end(stream), begin(ptr::null_mut())], [CUDA_ERROR_ILLEGAL_STATE, unsupported]);
    });
}

#[test]
fn the_mode_says_which_threads_a_capture_binds() {
    StandIn::new().rerun(|| {
        let stream = start().0.addr();
        let stream = move || ptr::without_provenance_mut(stream);
        let allocate = || unsafe { sys::cuMemAlloc_v2(&mut 0, 4) } == CUDA_SUCCESS;
        for (mode, here, there) in [
            (CU_STREAM_CAPTURE_MODE_GLOBAL, false, false),
            (CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, false, true),
            (CU_STREAM_CAPTURE_MODE_RELAXED, true, true),
        ] {
            unsafe { sys::cuStreamBeginCapture_v2(stream(), mode) }.result().unwrap();
            assert_eq!(allocate(), here);
            let other = thread::spawn(move || {
                bind();
                (allocate(), end(stream()))
            });
            let ended = if here { CUDA_SUCCESS } else { CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD };
            assert_eq!(other.join().unwrap(), (there, ended));
            _ = end(stream());
        }
    });
}

#[test]
fn launching_a_graph_whose_memory_was_freed_aborts_the_process() {
    const CHILD: &str = "STAND_IN_TEST_FREED_GRAPH";
    const SIGABRT: i32 = 6;
    if env::var_os(CHILD).is_some() {
        let (stream, device, pinned) = start();
        unsafe {
            let upload = || sys::cuMemcpyHtoDAsync_v2(device, pinned, 4, stream).result().unwrap();
            let graph = capture(stream, upload);
            sys::cuMemFreeHost(pinned).result().unwrap();
            sys::cuGraphLaunch(graph, stream).result().unwrap();
        }
        return;
    }
    let driver = StandIn::new();
    let mut child = driver.command(env::current_exe().unwrap());
    let output = child.arg("memory_was_freed").env(CHILD, "1").output().unwrap();
    assert_eq!(output.status.signal(), Some(SIGABRT));
    assert!(String::from_utf8_lossy(&output.stderr).contains("after its memory was freed"));
}
