//! The benchmarks that XLA keeps for its transfer manager and shaped buffers, and one for the stream pool.

use std::hint::black_box;

use bufferry::{Device, Priority, Shape, TransferManager};
use bufferry_benches::HostTree;
use criterion::{BatchSize, BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};

fn manager() -> TransferManager {
    TransferManager::new(Device::open_default().unwrap())
}

/// `BM_TransferHostToDevice` and `BM_TransferDeviceToHost`. The second allocates its result.
fn transfers(criterion: &mut Criterion) {
    let (manager, mut group) = (manager(), criterion.benchmark_group("transfer"));
    for (count, side) in [(1, 256), (1, 257), (100, 256), (100, 257)] {
        let matrix: Shape = format!("f32[{side},{side}]").parse().unwrap();
        let host = HostTree::random(&Shape::tuple(vec![matrix; count]).unwrap(), 0);
        let literal = host.literal().unwrap();
        let mut buffer = manager.to_device(&literal).unwrap();
        let id = |way| BenchmarkId::new(way, format!("{count} of {side}x{side}"));

        group.throughput(Throughput::Bytes(host.bytes() as u64));
        group.bench_function(id("host_to_device"), |bencher| {
            bencher.iter(|| manager.to_device_into(&literal, &mut buffer).unwrap().wait().unwrap());
        });
        group.bench_function(id("device_to_host"), |bencher| {
            bencher.iter(|| manager.from_device(&buffer).unwrap());
        });
        host.check(&manager, &buffer).unwrap();
    }
}

/// `BM_TakeSubTree`, which takes the first child of a tree.
///
/// XLA's buffer has no memory behind it. Ours always does, so its leaves are scalars instead of
/// megabytes; taking a leaf does not depend on its size.
fn take_subtree(criterion: &mut Criterion) {
    let (manager, mut group) = (manager(), criterion.benchmark_group("take_subtree"));
    for (depth, fan_outs) in [(1, &[4, 8, 32, 64, 128, 256, 512][..]), (2, &[4, 8, 32, 64, 128])] {
        for &fan_out in fan_outs {
            let widen = |child, _| Shape::tuple(vec![child; fan_out]).unwrap();
            let shape = (0..depth).fold("f32[]".parse().unwrap(), widen);
            group.bench_function(BenchmarkId::new(format!("depth {depth}"), fan_out), |bencher| {
                let allocate = || manager.allocate(&shape).unwrap();
                bencher.iter_batched_ref(
                    allocate,
                    |tree| tree.take([0]).unwrap(),
                    BatchSize::NumIterations(32),
                );
            });
        }
    }
}

fn borrow_stream(criterion: &mut Criterion) {
    let device = Device::open_default().unwrap();
    criterion.bench_function("borrow_stream", |bencher| {
        bencher.iter(|| drop(black_box(device.streams().borrow(Priority::Default).unwrap())));
    });
}

criterion_group!(benches, transfers, take_subtree, borrow_stream);
criterion_main!(benches);
