//! Holds the kernel and the CPU's engine to one plain reference.
//!
//! The `gpu` tests use the machine's driver if there is one, and `BUFFERRY_BACKEND=cuda` insists on it. They fail if the
//! device has no kernels, unless `BUFFERRY_TEST_NO_KERNELS` says that this driver runs none.

#![cfg(target_os = "linux")]

mod cases;
mod engine;
mod reference;

use std::sync::Arc;

use bufferry_backend::testing::TestBackend;
use bufferry_backend::{
    Address, Device, DeviceOptions, Frontier, Kernels, Loop, MemoryKind, Op, Platform, Priority,
    Transform, Unit, cuda,
};
use stand_in::StandIn;

/// The first CUDA device, which must have kernels.
fn open() -> Device {
    let device = Device::open(Platform::Cuda, 0).unwrap();
    assert_ne!(device.kernels(), Kernels::None, "{:?}", device.kernel_failure());
    device
}

/// Runs the cases, with each side in device memory or, where the kernel reaches it, in pinned memory.
fn check(device: &Device) {
    let stream = device.create_stream(Priority::Default).unwrap();
    let reaches_pinned = device.kernels() == Kernels::AlsoPinnedMemory;
    cases::check(|case, random| {
        let [source, destination] = [&case.source, &case.destination].map(|bytes| {
            let (len, allocate) = (bytes.len(), |kind| device.memory(kind).allocate(bytes.len()));
            let host = allocate(MemoryKind::PinnedHost).unwrap();
            // SAFETY: the block is fresh, and that long.
            unsafe { host.address().as_ptr().copy_from(bytes.as_ptr(), len) };
            let stays_pinned = reaches_pinned && random.u8(..4) == 0;
            (host, (!stays_pinned).then(|| allocate(MemoryKind::Device).unwrap()), len)
        });
        let (mut before, mut then) = (Vec::new(), Vec::new());
        let [from, to] = [&source, &destination].map(|&(ref host, ref copy, len)| {
            let Some(copy) = copy else { return host.address() };
            before.push(Op::Upload { from: host.address(), to: copy.address(), len });
            copy.address()
        });
        let (host, copy, len) = &destination;
        then.extend(copy.as_ref().map(|_| Op::Download {
            from: to,
            to: host.address(),
            len: *len,
        }));

        // Counting from a block in the middle makes some offsets negative.
        let base = case.blocks[random.usize(..case.blocks.len())];
        let transform = Transform {
            from: from.offset(base[0] as usize),
            to: to.offset(base[1] as usize),
            unit: case.unit,
            loops: case.loops.clone(),
            blocks: case.blocks.iter().map(|at| [at[0] - base[0], at[1] - base[1]]).collect(),
        };
        // SAFETY: a case stays within its bytes, and the blocks are kept until the work has stopped.
        unsafe {
            let done = stream.submit_transforms(&Frontier::default(), &before, &[transform], &then);
            done.unwrap().wait().unwrap();
            std::slice::from_raw_parts(host.address().as_ptr(), *len).to_vec()
        }
    });
}

/// Repeats 251 bytes over more than 4 GiB, and then gathers 251 from around each multiple of 2^30 and from the end.
fn check_past_32_bits(device: &Device) {
    const ROW: usize = 251;
    let rows = (1 << 32) / ROW + 1000;
    let allocate = |len| device.memory(MemoryKind::Device).allocate(len).unwrap();
    let starts: Vec<_> = (1..=4).map(|at| (at << 30) - 100).chain([(rows - 1) * ROW]).collect();
    let (row, mut found) = ((0..ROW as u8).collect::<Vec<_>>(), vec![0; starts.len() * ROW]);
    let blocks = [ROW, rows * ROW, found.len()].map(allocate);
    let [small, large, gathered] = blocks.each_ref().map(|block| block.address());

    let (unit, loops) = (Unit::Bytes(ROW), vec![Loop { count: rows, from: 0, to: ROW as isize }]);
    let repeat = Transform { from: small, to: large, unit, loops, blocks: vec![[0, 0]] };
    assert_eq!(repeat.launches(), 3);
    let picks = starts.iter().zip(0..).map(|(&start, at)| [start as isize, at * ROW as isize]);
    let gather =
        Transform { from: large, to: gathered, unit, loops: vec![], blocks: picks.collect() };
    let before = [Op::Upload { from: Address::of_host(row.as_ptr()), to: small, len: ROW }];
    let to = Address::of_host(found.as_mut_ptr());
    let then = [Op::Download { from: gathered, to, len: found.len() }];
    let stream = device.create_stream(Priority::Default).unwrap();
    // SAFETY: all of it stays within memory that is kept until the work has stopped.
    let done = unsafe {
        stream.submit_transforms(&Frontier::default(), &before, &[repeat, gather], &then)
    };
    done.unwrap().wait().unwrap();
    let expected = starts.iter().flat_map(|&start| (start..start + ROW).map(|at| (at % ROW) as u8));
    assert_eq!(found, expected.collect::<Vec<_>>());
}

#[test]
fn the_test_backend_matches_the_reference() {
    let backend = TestBackend::discrete_host(0).shuffled(1).with_kernels();
    check(&Device::new(Arc::new(backend), DeviceOptions::default()));
}

#[test]
fn the_kernels_cpu_build_matches_the_reference() {
    StandIn::new().shuffled(1).rerun(|| check(&open()));
}

#[test]
#[ignore = "it writes 4 GiB, a byte at a time"]
fn the_kernels_cpu_build_counts_past_32_bits() {
    StandIn::new().rerun(|| check_past_32_bits(&open()));
}

mod gpu {
    use super::*;

    fn on_the_gpu(check: fn(&Device)) {
        let forced = Platform::from_env().unwrap();
        if !forced.map_or_else(|| cuda::device_count().is_ok(), |it| it == Platform::Cuda) {
            return println!("skipped: there is no CUDA device");
        }
        if std::env::var_os("BUFFERRY_TEST_NO_KERNELS").is_none() {
            return check(&open());
        }
        let device = Device::open(Platform::Cuda, 0).unwrap();
        assert_eq!((device.kernels(), device.check().is_ok()), (Kernels::None, true));
        println!("no kernels, as expected: {}", device.kernel_failure().unwrap());
    }

    #[test]
    fn the_kernel_matches_the_reference() {
        on_the_gpu(check);
    }

    #[test]
    fn the_kernel_counts_past_32_bits() {
        on_the_gpu(check_past_32_bits);
    }
}
