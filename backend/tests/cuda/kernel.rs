//! Loading the kernel, going on without it, and what a transform costs in driver calls.

use std::sync::Arc;
use std::{env, thread};

use bufferry_backend::cuda::CudaBackend;
use bufferry_backend::{
    Address, Block, Device, DeviceOptions, Frontier, Kernels, MemoryKind, Op, Transform, Unit,
};
use cudarc::driver::sys::{self, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL};
use stand_in::{Live, StandIn, code, counters};

use crate::cuda_support::in_fork;
use crate::device::{LEN, block, fill, open, stream};
use crate::{bind, with_driver, with_stand_in};

/// Moves the first half of a block to its second, in pieces of this length.
fn half_to_half(block: &Block, len: usize) -> Transform {
    let blocks = (0..LEN as isize / 2).step_by(len).map(|at| [at, at]).collect();
    let (from, to) = (block.address(), block.address().offset(LEN / 2));
    Transform { from, to, unit: Unit::Bytes(len), loops: vec![], blocks }
}

/// What is live beside the backend's context.
fn leftovers() -> Live {
    let mut live = counters().live;
    live.contexts = 0;
    live
}

#[test]
fn a_backend_loads_the_kernel_once_on_first_use_and_keeps_only_the_module() {
    with_stand_in(|| {
        let backend = Arc::new(CudaBackend::open(0).unwrap());
        let with = |options| Device::new(backend.clone(), options);
        let (device, off) =
            (with(DeviceOptions::default()), with(DeviceOptions::default().kernels(false)));
        assert_eq!((off.known_kernels(), off.kernels()), (Some(Kernels::None), Kernels::None));
        assert_eq!((device.known_kernels(), counters().calls("cuModuleLoadData")), (None, 0));

        let hold = stand_in::hold();
        thread::scope(|threads| {
            let askers = [(); 3].map(|()| threads.spawn(|| device.kernels()));
            stand_in::settle();
            assert_eq!(device.known_kernels(), None);
            in_fork(|| device.kernels() == Kernels::None);
            drop(hold);
            assert_eq!(askers.map(|asker| asker.join().unwrap()), [Kernels::AlsoPinnedMemory; 3]);
        });
        assert_eq!(with(DeviceOptions::default()).known_kernels(), Some(Kernels::AlsoPinnedMemory));
        assert_eq!((device.kernel_failure(), off.kernel_failure()), (None, None));
        assert_eq!((counters().calls("cuModuleLoadData"), leftovers()), (1, Live::default()));
        drop((device, off, backend));
        stand_in::settle();
        assert_eq!((counters().calls("cuModuleUnload"), counters().live), (1, Live::default()));
    });
}

#[test]
fn a_host_closure_does_not_load_the_kernel() {
    with_stand_in(|| {
        let device = open(0);
        let inside = device.clone();
        let ask = move || assert_eq!(inside.kernels(), Kernels::None);
        stream(&device).run_on_host(&Frontier::default(), ask).unwrap().wait().unwrap();
        assert_eq!(device.kernels(), Kernels::AlsoPinnedMemory);
    });
}

#[test]
fn without_host_addresses_the_kernel_keeps_to_device_memory() {
    let driver = StandIn::new().host_addresses(false);
    driver.rerun(|| assert_eq!(open(0).kernels(), Kernels::DeviceMemory));
}

#[test]
fn the_trial_passes_on_a_free_bus() {
    StandIn::new().free_bus().rerun(|| assert_eq!(open(0).kernels(), Kernels::AlsoPinnedMemory));
}

fn assert_falls_back(driver: StandIn, cause: &str) {
    let output = driver.rerun(|| {
        tracing_subscriber::fmt().init();
        let backend = Arc::new(CudaBackend::open(0).unwrap());
        let devices = [(); 2].map(|()| Device::new(backend.clone(), DeviceOptions::default()));
        for device in &devices {
            assert_eq!(
                (device.kernels(), device.known_kernels()),
                (Kernels::None, Some(Kernels::None))
            );
            let failure = device.kernel_failure().unwrap();
            assert!(failure.to_string().contains(cause) && !failure.is_fatal(), "{failure}");
        }
        assert_eq!(leftovers(), Live::default());

        let (stream, block) = (stream(&devices[0]), block(&devices[0]));
        let transforms = [half_to_half(&block, 64)];
        let refused =
            unsafe { stream.submit_transforms(&Frontier::default(), &[], &transforms, &[]) };
        assert!(refused.unwrap_err().to_string().contains("has loaded no kernel"));
        fill(&stream, &block, 1).wait().unwrap();
    });
    if let Some(output) = output {
        let warnings: Vec<_> = output.lines().filter(|line| line.contains("WARN")).collect();
        assert!(matches!(warnings[..], [warning] if warning.contains(cause)), "{output}");
    }
}

#[test]
fn a_kernel_that_does_not_load_leaves_a_working_device() {
    assert_falls_back(StandIn::new().kernels(false), "cuModuleLoadData failed with CUDA error 218");
}

#[test]
fn a_kernel_that_gives_wrong_bytes_leaves_a_working_device() {
    assert_falls_back(StandIn::new().wrong_kernel(), "failed its trial");
}

#[test]
fn a_call_that_fails_during_loading_loses_nothing() {
    with_stand_in(|| {
        let calls = ["cuModuleLoadData", "cuModuleGetFunction", "cuStreamCreateWithPriority"];
        let calls = calls.into_iter().chain(["cuMemHostAlloc", "cuMemAlloc"]).map(|call| (call, 1));
        for (call, nth) in calls.chain((1..=12).map(|nth| ("cuLaunchKernel", nth))) {
            let device = open(0);
            stand_in::fail(call, nth, code::OUT_OF_MEMORY);
            assert_eq!((device.kernels(), device.check().is_ok()), (Kernels::None, true));
            assert!(device.kernel_failure().unwrap().to_string().contains(call));
            assert_eq!(leftovers(), Live::default(), "{call} {nth}");
        }
        let seen = counters();
        assert_eq!(seen.calls("cuModuleUnload"), seen.calls("cuModuleLoadData") - 1);
        stand_in::fail("cuStreamSynchronize", 1, code::INVALID_VALUE);
        assert_eq!(open(0).kernels(), Kernels::AlsoPinnedMemory);
    });
}

#[test]
fn a_fatal_fault_during_the_trial_is_a_lost_device() {
    with_stand_in(|| {
        let device = open(0);
        stand_in::fail_copy_late(2);
        assert_eq!((device.kernels(), device.check().is_ok()), (Kernels::None, false));
        assert!(device.kernel_failure().unwrap().is_fatal());
    });
}

#[test]
fn another_threads_capture_survives_the_loading() {
    with_driver(|| unsafe {
        let (device, mut graph) = (open(0), std::ptr::null_mut());
        let capturing = stream(&device);
        let raw = capturing.raw().0 as sys::CUstream;
        bind(0);
        sys::cuStreamBeginCapture_v2(raw, CU_STREAM_CAPTURE_MODE_GLOBAL).result().unwrap();
        let loaded = thread::scope(|threads| threads.spawn(|| device.kernels()).join().unwrap());
        sys::cuStreamEndCapture(raw, &mut graph).result().unwrap();
        sys::cuGraphDestroy(graph).result().unwrap();
        assert_eq!(loaded, open(0).kernels());
    });
}

#[test]
fn a_copy_and_a_launch_of_256_blocks_take_five_calls() {
    with_stand_in(|| {
        let device = open(0);
        let (stream, block) = (stream(&device), block(&device));
        let pinned = device.memory(MemoryKind::PinnedHost).allocate(LEN).unwrap();
        let upload = [Op::Upload { from: pinned.address(), to: block.address(), len: LEN / 2 }];
        assert_ne!(device.kernels(), Kernels::None);
        fill(&stream, &block, 1).wait().unwrap();
        for (piece, launches) in [(8, 1), (4, 2)] {
            let transforms = [half_to_half(&block, piece)];
            assert_eq!(transforms[0].launches() as u64, launches);
            stand_in::reset_counters();
            let done = unsafe {
                stream.submit_transforms(&Frontier::default(), &upload, &transforms, &[])
            };
            // Push, the copy, the launches, the record and pop.
            assert_eq!(counters().total_calls(), 4 + launches, "{:?}", counters().by_function());
            done.unwrap().wait().unwrap();
        }
    });
}

#[test]
fn the_stand_in_stops_a_kernel_that_leaves_its_memory() {
    const MISUSE: &str = "STAND_IN_TEST_MISUSE";
    if let Ok(misuse) = env::var(MISUSE) {
        let (device, pageable) = (open(0), [0; LEN]);
        let block = block(&device);
        let mut transform = half_to_half(&block, 64);
        match &*misuse {
            "not pinned" => transform.from = Address::of_host(pageable.as_ptr()),
            _ => transform.blocks.push([0, 1 << 40]),
        }
        device.kernels();
        _ = unsafe {
            stream(&device).submit_transforms(&Frontier::default(), &[], &[transform], &[])
        };
        return;
    }
    let driver = StandIn::new();
    for misuse in ["not pinned", "not in one allocation"] {
        let mut child = driver.command(env::current_exe().unwrap());
        let output = child.arg("the_stand_in_stops_a_kernel").env(MISUSE, misuse).output().unwrap();
        assert!(
            !output.status.success() && String::from_utf8_lossy(&output.stderr).contains(misuse)
        );
    }
}
