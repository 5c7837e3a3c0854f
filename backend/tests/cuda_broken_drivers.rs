//! The CUDA backend against driver libraries that are missing, broken or failing. Each test compiles its
//! own from a few lines of C, and offers it to a child process only.

#![cfg(all(feature = "cuda", target_os = "linux"))]
#![allow(clippy::undocumented_unsafe_blocks, reason = "these drivers touch no handle or address")]

mod cuda_support;

use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{env, fs, thread};

use bufferry_backend::cuda::{self, CudaBackend, Unavailable};
use bufferry_backend::{
    Address, Backend, Device, FaultKind, Kernels, MemoryKind, Op, Platform, RawEvent, RawStream,
};
use cuda_support::in_fork;
use stand_in::rerun;

const SUCCEEDING: &str = "cuInit cuGetErrorName cuGetErrorString cuDeviceGet cuDeviceGetName \
    cuDeviceTotalMem_v2 cuDevicePrimaryCtxRetain cuDevicePrimaryCtxRelease_v2 cuCtxPushCurrent_v2 \
    cuCtxPopCurrent_v2 cuCtxGetStreamPriorityRange cuThreadExchangeStreamCaptureMode cuMemAlloc_v2 \
    cuMemFree_v2 cuMemHostAlloc cuMemFreeHost cuStreamCreateWithPriority cuStreamDestroy_v2 \
    cuStreamWaitEvent cuLaunchHostFunc cuEventCreate cuEventDestroy_v2 cuEventRecord cuEventQuery \
    cuEventSynchronize cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2 cuMemcpyDtoDAsync_v2 cuMemsetD8Async \
    cuDeviceCanAccessPeer cuCtxGetDevice cuCtxEnablePeerAccess cuMemHostRegister_v2 cuMemHostUnregister \
    cuStreamGetCtx cuStreamIsCapturing cuMemcpyPeerAsync cuCtxSynchronize";
const VERSION_13: &str = "int cuDriverGetVersion(int *v) { *v = 13000; return 0; }";
const ONE_DEVICE: &str = "int cuDeviceGetCount(int *n) { *n = 1; return 0; }";
const ALL_ABILITIES: &str = "int cuDeviceGetAttribute(int *value) { *value = 1; return 0; }";
const STUB: &str = "int cuDriverGetVersion(void) { return 34; } int cuInit(void) { return 34; }";

const STREAM: RawStream = RawStream(0x100);
const EVENT: RawEvent = RawEvent(1);
const UPLOAD: Op = Op::Upload { from: Address(256), to: Address(512), len: 1 };

/// Builds a driver whose functions do nothing and succeed, but for those that `source` mentions. One that it
/// mentions in a comment is missing.
fn compile(source: &str, library: &Path) {
    let mentioned = |name: &str| source.contains(&format!("{name}("));
    let mut text =
        format!("#include <stdio.h>\n#include <stdlib.h>\n#include <unistd.h>\n{source}\n");
    for name in SUCCEEDING.split(' ').filter(|name| !mentioned(name)) {
        text += &format!("int {name}(void) {{ return 0; }}\n");
    }
    for (name, code) in [
        ("cuDriverGetVersion", VERSION_13),
        ("cuDeviceGetCount", ONE_DEVICE),
        ("cuDeviceGetAttribute", ALL_ABILITIES),
    ] {
        text += if mentioned(name) { "" } else { code };
    }
    let file = library.with_file_name("driver.c");
    fs::write(&file, text).unwrap();
    let mut cc = Command::new(env::var_os("CC").unwrap_or("cc".into()));
    cc.args(["-shared", "-fPIC", "-o"]).args([library, &file]);
    assert!(cc.status().expect("these tests need a C compiler").success());
}

/// Runs `body` with the libraries that `install` puts in a folder first on the search path.
fn with_libraries(install: impl FnOnce(&Path), body: impl FnOnce()) -> Option<String> {
    let mut folder = None;
    let prepare = |child: &mut Command| {
        let folder = folder.insert(tempfile::tempdir().unwrap()).path();
        install(folder);
        child.env("LD_LIBRARY_PATH", folder).env_remove("BUFFERRY_BACKEND");
    };
    rerun(prepare, body)
}

fn with_driver(source: &str, body: impl FnOnce()) -> Option<String> {
    with_libraries(|folder| compile(source, &folder.join("libcuda.so.1")), body)
}

fn default_device() -> Result<String, String> {
    Device::open_default().map(|device| device.to_string()).map_err(|error| error.to_string())
}

#[track_caller]
fn assert_default_is_refused(words: &str) {
    let error = default_device().unwrap_err();
    assert!(error.contains(words), "{error}");
}

#[track_caller]
fn assert_unavailable(expected: Unavailable, words: &str) {
    assert_eq!(cuda::device_count(), Err(expected.clone()));
    assert_eq!(CudaBackend::open(0).unwrap_err(), expected);
    assert!(expected.to_string().contains(words), "{expected}");
}

fn open() -> CudaBackend {
    CudaBackend::open(0).unwrap()
}

#[test]
fn no_library() {
    let output = rerun(
        |child| _ = child.env_remove("LD_LIBRARY_PATH").env_remove("BUFFERRY_BACKEND"),
        || {
            if unsafe { cudarc::driver::sys::is_culib_present() } {
                return println!("a driver is installed");
            }
            assert_unavailable(Unavailable::NoDriver, "install the NVIDIA driver");
            assert_eq!(default_device().unwrap(), "host:0");
            in_fork(|| cuda::device_count() == Err(Unavailable::NoDriver));
        },
    );
    if output.is_some_and(|output| output.contains("a driver is installed")) {
        println!("skipped: this machine has a driver library");
    }
}

#[test]
fn a_missing_symbol_is_named() {
    with_driver("// cuEventQuery()", || {
        assert_unavailable(Unavailable::MissingSymbol { symbol: "cuEventQuery" }, "`cuEventQuery`");
        assert_default_is_refused("BUFFERRY_BACKEND=host");
    });
}

#[test]
fn a_driver_without_modules_has_no_kernels() {
    with_driver("", || {
        let device = Device::open_default().unwrap();
        assert_eq!((device.kernels(), device.check().is_ok()), (Kernels::None, true));
        assert!(device.kernel_failure().unwrap().to_string().contains("`cuModuleLoadData`"));
    });
}

#[test]
fn a_stub_that_refuses_everything() {
    with_driver(STUB, || assert_unavailable(Unavailable::StubLibrary, "`stubs`"));
}

#[test]
fn the_link_stub_does_not_hide_the_driver() {
    let install = |folder: &Path| {
        compile(STUB, &folder.join("libcuda.so"));
        compile("", &folder.join("libcuda.so.1"));
    };
    with_libraries(install, || assert_eq!(default_device().unwrap(), "cuda:0"));
}

#[test]
fn a_library_that_cannot_be_loaded_is_not_a_missing_one() {
    let install = |folder: &Path| fs::write(folder.join("libcuda.so.1"), "cut").unwrap();
    with_libraries(install, || {
        assert!(matches!(cuda::device_count(), Err(Unavailable::Unloadable { .. })));
        assert_default_is_refused("/libcuda.so.1");
    });
}

#[test]
fn a_busy_gpu_is_passed_over() {
    let source = "int cuDeviceGetCount(int *n) { *n = 4; return 0; }
        int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
        int cuDevicePrimaryCtxRetain(void *context, int device) { return device % 2 ? 0 : 46; }";
    with_driver(source, || {
        assert_eq!(default_device().unwrap(), "cuda:1");
        let usable = Platform::Cuda.usable_backends(usize::MAX).unwrap();
        assert_eq!(Vec::from_iter(usable.iter().map(|backend| backend.info().ordinal)), [1, 3]);
        assert!(Device::open(Platform::Cuda, 0).is_err());
    });
}

#[test]
fn the_host_does_not_stand_in_for_busy_gpus() {
    with_driver("int cuDevicePrimaryCtxRetain(void) { return 46; }", || {
        assert_default_is_refused("CUDA error 46");
    });
}

#[test]
fn a_stub_that_has_a_version() {
    with_driver("int cuInit(void) { return 34; }", || {
        assert_unavailable(Unavailable::StubLibrary, "`stubs`");
    });
}

#[test]
fn an_old_driver_is_called_old_whatever_it_lacks() {
    with_driver(
        "int cuDriverGetVersion(int *v) { *v = 11080; return 0; } // cuEventQuery()",
        || {
            assert_unavailable(Unavailable::DriverTooOld { version: 11080 }, "CUDA 11.8");
            assert_default_is_refused("CUDA 11.8");
        },
    );
}

#[test]
fn no_device() {
    with_driver("int cuInit(void) { return 100; }", || {
        assert_unavailable(Unavailable::NoDevice, "CUDA_VISIBLE_DEVICES");
        assert_eq!(default_device().unwrap(), "host:0");
    });
}

#[test]
fn a_count_of_zero_is_no_device() {
    with_driver("int cuDeviceGetCount(int *n) { *n = 0; return 0; }", || {
        assert_unavailable(Unavailable::NoDevice, "sees no device");
    });
}

#[test]
fn an_unknown_code_keeps_its_number() {
    with_driver(
        "int cuInit(void) { return 54321; } int cuGetErrorName(void) { return 1; }",
        || {
            let Err(Unavailable::CallFailed(fault)) = CudaBackend::open(0) else { panic!() };
            assert_eq!((fault.kind(), fault.code()), (FaultKind::Failed, Some(54321)));
            assert_eq!(fault.to_string(), "cuInit failed with CUDA error 54321");
            assert_default_is_refused("54321");
        },
    );
}

#[test]
fn a_failed_open_releases_the_context() {
    let source = r#"int cuCtxGetStreamPriorityRange(void) { return 1; }
        int cuDevicePrimaryCtxRelease_v2(void) { puts("context released"); return 0; }"#;
    let output = with_driver(source, || {
        assert!(matches!(CudaBackend::open(0), Err(Unavailable::CallFailed(_))));
    });
    assert!(output.is_none_or(|output| output.matches("context released").count() == 1));
}

#[test]
fn codes_are_sorted_into_kinds() {
    with_driver("int cuMemAlloc_v2(void *address, size_t len) { return len; }", || {
        let backend = open();
        let sticky = [226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911];
        let others =
            [(1, FaultKind::Failed), (2, FaultKind::OutOfMemory), (915, FaultKind::Failed)];
        for (code, kind) in others.into_iter().chain(sticky.map(|code| (code, FaultKind::Lost))) {
            let fault = backend.allocate(MemoryKind::Device, code as usize).unwrap_err();
            assert_eq!((fault.kind(), fault.code()), (kind, Some(code)));
            assert!(fault.to_string().contains("cuMemAlloc failed"), "{fault}");
        }
    });
}

#[test]
fn flags_are_as_documented() {
    let source = "int cuMemHostAlloc(void *p, size_t len, unsigned flags) { return flags != 1; }
        int cuEventCreate(void *event, unsigned flags) { return flags != 3; }";
    with_driver(source, || {
        open().allocate(MemoryKind::PinnedHost, 1).expect("portable, and not write-combined");
        open().create_event().expect("blocking sync, and no timing");
    });
}

#[test]
fn large_pinned_memory_is_registered() {
    let source =
        "int cuMemHostRegister_v2(void *p, size_t len, unsigned flags) { return flags != 3; }
        int cuMemHostAlloc(void) { return 1; }";
    with_driver(source, || {
        let backend = open();
        let start = backend.allocate(MemoryKind::PinnedHost, 4 << 20).expect("portable and mapped");
        assert_eq!(unsafe { backend.free(MemoryKind::PinnedHost, start, 4 << 20) }, Ok(()));
    });
}

/// As under WSL, where a batch that names registered memory is accepted, and then kills the context.
#[test]
fn a_device_that_cannot_use_the_hosts_addresses_gets_no_batch_and_no_registered_pool() {
    let source =
        "int cuDeviceGetAttribute(int *value, int which) { *value = which != 91; return 0; }
        int cuMemcpyBatchAsync_v2(void) { abort(); }
        int cuMemHostRegister_v2(void) { abort(); }
        int cuMemHostAlloc(size_t *p) { *p = 256; return 0; }";
    with_driver(source, || {
        assert_eq!(open().allocate(MemoryKind::PinnedHost, 4 << 20), Ok(Address(256)));
        unsafe { open().enqueue(STREAM, &[UPLOAD; 100]) }.unwrap();
    });
}

/// Stream 0x100 is of a green context of ours, and any other of another device's.
#[test]
fn a_green_contexts_stream_belongs_to_its_primary_context() {
    let source = "int cuDevicePrimaryCtxRetain(size_t *context) { *context = 1; return 0; }
        int cuStreamGetCtx(size_t stream, size_t *context) { *context = 7; return 0; }
        int cuStreamGetCtx_v2(size_t stream, size_t *context, size_t *green) {
            *context = stream == 0x100 ? 1 : 2; *green = 7; return 0;
        }";
    with_driver(source, || unsafe {
        assert_eq!(open().check_foreign_stream(STREAM), Ok(()));
        assert!(open().check_foreign_stream(RawStream(0x200)).is_err());
    });
}

#[test]
fn a_wait_for_all_work_outlasts_a_capture() {
    with_driver("int cuCtxSynchronize(void) { static int n; return n++ < 6 ? 900 : 0; }", || {
        assert_eq!(open().synchronize_all(), Ok(()));
    });
}

#[test]
fn misaligned_memory_is_refused() {
    with_driver("int cuMemAlloc_v2(unsigned long long *p) { *p = 4096 + 16; return 0; }", || {
        let fault = open().allocate(MemoryKind::Device, 1).unwrap_err();
        assert!(fault.to_string().contains("not aligned to 256"), "{fault}");
    });
}

#[test]
fn a_passing_error_on_an_event_is_retried() {
    let source = "int cuEventQuery(void) { static int n; return n++ < 2 ? 999 : 600; }
        int cuEventSynchronize(void) { static int n; return n++ < 2 ? 999 : 0; }";
    with_driver(source, || unsafe {
        assert_eq!(open().query(EVENT), Ok(false));
        assert_eq!(open().synchronize(EVENT), Ok(()));
    });
}

#[test]
fn a_lasting_error_on_an_event_is_fatal() {
    let source =
        "int cuEventQuery(void) { return 999; } int cuEventSynchronize(void) { return 2; }";
    with_driver(source, || unsafe {
        let fault = open().query(EVENT).unwrap_err();
        assert_eq!((fault.kind(), fault.code()), (FaultKind::Lost, Some(999)));
        let fault = open().synchronize(EVENT).unwrap_err();
        assert_eq!((fault.kind(), fault.code()), (FaultKind::Lost, Some(2)));
    });
}

#[test]
fn a_refused_batch_is_narrowed_to_one_copy() {
    let source = "int cuMemcpyBatchAsync_v2(void) { return 1; }
        int cuMemcpyHtoDAsync_v2(void) { static int n; return n++ == 40; }";
    with_driver(source, || {
        let stopped = unsafe { open().enqueue(STREAM, &[UPLOAD; 100]) }.unwrap_err();
        assert_eq!((stopped.position, stopped.fault.kind()), (40, FaultKind::Failed));
    });
}

#[test]
fn a_fatal_batch_stops_at_its_first_copy() {
    with_driver("int cuMemcpyBatchAsync_v2(void) { return 700; }", || {
        let mut ops = [UPLOAD; 100];
        ops[2] = Op::Fill { byte: 0, to: Address(256), len: 1 };
        let stopped = unsafe { open().enqueue(STREAM, &ops) }.unwrap_err();
        assert_eq!((stopped.position, stopped.fault.kind()), (3, FaultKind::Lost));
    });
}

#[test]
fn an_unsupported_batch_is_tried_once() {
    with_driver(
        "int cuMemcpyBatchAsync_v2(void) { static int n; return n++ ? 700 : 801; }",
        || {
            for _ in 0..2 {
                unsafe { open().enqueue(STREAM, &[UPLOAD; 100]) }.unwrap();
            }
        },
    );
}

#[test]
fn work_that_was_issued_is_not_reported_as_refused() {
    with_driver("int cuCtxPopCurrent_v2(void) { return 1; }", || {
        unsafe { open().enqueue(STREAM, &[UPLOAD]) }.unwrap();
    });
}

#[test]
fn a_refused_host_function_is_dropped() {
    with_driver("int cuLaunchHostFunc(void) { return 1; }", || {
        let owned = Arc::new(());
        let held = Arc::clone(&owned);
        unsafe { open().enqueue_host_fn(STREAM, Box::new(|| drop(held))) }.unwrap_err();
        assert_eq!(Arc::strong_count(&owned), 1);
    });
}

#[test]
fn releases_succeed_once_the_driver_has_shut_down() {
    with_driver(
        "int cuMemFree_v2(void) { return 4; } int cuEventRecord(void) { return 4; }",
        || unsafe {
            assert_eq!(open().free(MemoryKind::Device, Address(256), 1), Ok(()));
            assert!(open().record(STREAM, EVENT).unwrap_err().is_fatal());
        },
    );
}

#[test]
fn a_forked_child_leaves_the_driver_alone() {
    let source = "static int owner;
        int cuInit(void) { owner = getpid(); return 0; }
        int cuThreadExchangeStreamCaptureMode(void) { if (getpid() != owner) abort(); return 0; }";
    with_driver(source, || {
        let backend = open();
        in_fork(|| {
            drop(backend);
            matches!(CudaBackend::open(0), Err(Unavailable::Forked)) && default_device().is_err()
        });
        open();
    });
}

/// The driver's exit handler aborts if a call is in progress, and so does any call after it.
#[test]
fn no_call_overlaps_the_drivers_exit() {
    let source = "static _Atomic int busy, gone;
        static void tear_down(void) { gone = 1; if (busy) abort(); usleep(50000); }
        static int work(void) { busy++; if (gone) abort(); usleep(500); busy--; return 0; }
        int cuInit(void) { return atexit(tear_down); }
        int cuEventRecord(void) { return work(); }
        int cuMemFree_v2(void) { return work(); }";
    with_driver(source, || {
        static ROUNDS: AtomicUsize = AtomicUsize::new(0);
        let backend = open();
        thread::spawn(move || {
            loop {
                assert!(
                    unsafe { backend.record(STREAM, EVENT) }
                        .err()
                        .is_none_or(|fault| fault.is_fatal())
                );
                assert_eq!(unsafe { backend.free(MemoryKind::Device, Address(256), 1) }, Ok(()));
                ROUNDS.fetch_add(1, SeqCst);
            }
        });
        while ROUNDS.load(SeqCst) == 0 {
            thread::yield_now();
        }
    });
}

#[test]
fn an_endless_wait_does_not_stop_exit() {
    let source = "static _Atomic int asleep;
        int cuEventSynchronize(void) { asleep = 1; for (;;) pause(); }
        int cuEventQuery(void) { return asleep ? 0 : 600; }";
    with_driver(source, || {
        let (sleeper, watcher) = (open(), open());
        thread::spawn(move || unsafe { sleeper.synchronize(EVENT) });
        while !unsafe { watcher.query(EVENT) }.unwrap() {
            thread::yield_now();
        }
    });
}
