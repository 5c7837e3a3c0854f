//! Splitting and merging segments, and who frees them when.

use std::thread;

use bufferry_backend::testing::Call;
use bufferry_backend::{DeviceError, MemoryPool};

use crate::*;

const MIB: usize = 1 << 20;

fn pool(device: &Device) -> &MemoryPool {
    device.memory(MemoryKind::Device)
}

/// Logical devices on one GPU of 8 MiB.
fn sharing<const N: usize>() -> (Arc<TestBackend>, [Device; N]) {
    let backend = Arc::new(TestBackend::discrete_host(0).capacity(8 * MIB));
    (backend.clone(), [(); N].map(|()| Device::new(backend.clone(), DeviceOptions::default())))
}

#[test]
fn many_like_blocks_take_few_segments_and_little_more_than_their_bytes() {
    for (count, len, most_calls) in
        [(300, 9 * MIB / 4, 12), (1000, 1_100_000, 20), (150, 5_000_000, 14), (10_000, 4096, 11)]
    {
        let (backend, device) = open_with(DeviceOptions::default().memory_limit(16 << 30));
        let _blocks: Vec<_> = (0..count).map(|_| block(&device, len)).collect();
        let counters = backend.counters();
        assert!(counters.calls(Call::AllocateDevice) <= most_calls, "{len}: {counters:?}");
        assert!(counters.live_device_bytes < count * len * 11 / 10, "{len}: {counters:?}");
    }
}

#[test]
fn a_segment_is_split_and_merged_again() {
    let (backend, device) = open_with(DeviceOptions::default().memory_limit(16 << 30));
    let start = block(&device, 64 * MIB).address();
    let mut blocks: Vec<_> = (0..16).map(|_| block(&device, 4 * MIB)).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut blocks);
    drop(blocks);
    assert_eq!(block(&device, 64 * MIB).address(), start);
    assert_eq!(backend.counters().calls(Call::AllocateDevice), 1);
}

#[test]
fn a_small_block_does_not_keep_a_large_segment() {
    let (backend, device) = open();
    drop(block(&device, 100 * MIB));
    let _small = block(&device, 4);
    device.trim();
    assert_eq!(backend.counters().live_device_bytes, 2 * MIB);
}

#[test]
fn staging_holds_exactly_what_it_is_asked_for() {
    let (backend, device) = open();
    let staging = MemoryPool::for_staging(&device, MemoryKind::PinnedHost);
    let _blocks = [1024, 64 << 10, 4 * MIB, 4 * MIB].map(|len| staging.allocate(len).unwrap());
    assert_eq!(backend.counters().live_pinned_bytes, 1024 + (64 << 10) + 8 * MIB);
}

#[test]
fn a_request_that_fits_a_small_limit_is_met_whatever_came_before() {
    let histories: [&[usize]; 4] = [&[], &[8 * MIB], &[10_000_000], &[3 * MIB, 100, 5 * MIB]];
    for (history, pieces) in histories.into_iter().flat_map(|it| [(it, 1), (it, 4), (it, 64)]) {
        let (backend, device) = open_with(DeviceOptions::default().memory_limit(10_000_000));
        drop(history.iter().map(|len| block(&device, *len)).collect::<Vec<_>>());
        let _used: Vec<_> = (0..pieces).map(|_| block(&device, 4 * MIB / pieces)).collect();
        drop(block(&device, 5_800_000));
        let _rest = block(&device, 10_000_000 - 4 * MIB);
        assert_eq!(backend.counters().live_device_bytes, 10_000_000);
    }
}

#[test]
fn a_refused_segment_is_asked_for_at_the_blocks_own_size() {
    let (backend, [device]) = sharing();
    let _blocks = [5 * MIB, 3 * MIB / 2].map(|len| block(&device, len));
    assert_eq!(backend.counters().live_device_bytes, 6 * MIB + 3 * MIB / 2);
}

#[test]
fn a_refusal_says_how_much_is_idle_in_pieces() {
    let (_, device) = open_with(DeviceOptions::default().memory_limit(64 * MIB));
    let mut blocks: Vec<_> = (0..64).map(|_| block(&device, MIB)).collect();
    blocks.retain(|block| block.address().0.is_multiple_of(2 * MIB as u64));
    let refusal = pool(&device).allocate(2 * MIB).unwrap_err().to_string();
    assert!(refusal.contains("33554432 more are idle in smaller pieces"), "{refusal}");
}

#[test]
fn a_full_pool_joins_busy_and_idle_neighbours() {
    let (_, device) = open_with(DeviceOptions::default().memory_limit(64 * MIB));
    let mut blocks: Vec<_> = (0..64).map(|_| block(&device, MIB)).collect();
    let is_run =
        |run: &[Block]| run.windows(2).all(|it| it[0].address().offset(MIB) == it[1].address());
    let first = (0..60).find(|at| is_run(&blocks[*at..at + 4])).unwrap();
    let run: Vec<_> = blocks.drain(first..first + 3).collect();
    let (start, streams) = (run[0].address(), [stream(&device), stream(&device)]);
    let _holds = streams.each_ref().map(|stream| stream.hold().unwrap());
    let uses = [fill(&streams[0], &run[0], 1), fill(&streams[1], &run[2], 1)];
    drop(run);

    assert!(pool(&device).try_allocate(2 * MIB).is_err());
    let joined = pool(&device).allocate_busy(5 * MIB / 2).unwrap();
    assert_eq!(joined.address(), start);
    assert!(uses.iter().all(|event| joined.uses().iter().any(|known| known == event)));
    assert_eq!(device.stats().memory.busy, MIB / 2);
    assert!(pool(&device).try_allocate(1).is_err());
}

#[test]
fn a_loop_of_busy_blocks_stays_small_and_asks_the_device_seldom() {
    let (backend, device) = open();
    let (stream, mut most_busy) = (stream(&device), 0);
    let hold = stream.hold().unwrap();
    let late = stream.record().unwrap();
    (0..1000).for_each(|_| block(&device, 4).note_use(&late));
    assert!(backend.counters().calls(Call::Poll) < 100);
    hold.release();
    late.wait().unwrap();
    device.trim();

    for _ in 0..2000 {
        let (done, has_run) = std::sync::mpsc::channel();
        let event = stream.run_on_host(&nothing(), move || done.send(()).unwrap()).unwrap();
        block(&device, 4).note_use(&event);
        has_run.recv().unwrap();
        most_busy = most_busy.max(device.stats().memory.busy);
    }
    assert!((256..=64 * 256).contains(&most_busy), "{most_busy}");
}

#[test]
fn a_slow_free_holds_up_only_those_who_need_its_bytes() {
    let options = DeviceOptions::default().memory_limit(8 * MIB).allocation_patience(Duration::MAX);
    let (backend, device) = open_with(options);
    drop([3 * MIB; 2].map(|len| block(&device, len)));
    let hold = backend.hold_frees();
    // It would hang if it made the free itself.
    let refused = pool(&device).try_allocate_until(7 * MIB, Some(Instant::now() + MOMENT));
    assert!(matches!(refused, Err(DeviceError::OutOfMemory(_))));
    eventually(|| backend.counters().calls(Call::Free) == 1);
    drop(block(&device, MIB));
    thread::scope(|threads| {
        let patient = threads.spawn(|| block(&device, 7 * MIB));
        settle();
        assert!(!patient.is_finished());
        hold.release();
        patient.join().unwrap();
    });
    assert!(device.stats().memory.peak_reserved <= 8 * MIB);
}

#[test]
fn trim_waits_for_a_free_that_was_already_under_way() {
    let (backend, device) = open_with(DeviceOptions::default().cache_limit(0));
    let hold = backend.hold_frees();
    drop([MIB; 2].map(|len| block(&device, len)));
    eventually(|| backend.counters().calls(Call::Free) == 1);
    assert!(!device.trim_until(Instant::now() + MOMENT));
    thread::scope(|threads| {
        let trimmed = threads.spawn(|| (device.trim(), backend.counters().live_device_bytes).1);
        settle();
        hold.release();
        assert_eq!(trimmed.join().unwrap(), 0);
    });
}

#[test]
fn a_refusal_takes_another_devices_cache_and_leaves_its_blocks() {
    let (_, [first, second]) = sharing();
    let (_live, idle) = (block(&first, 2 * MIB), block(&first, 4 * MIB));
    assert!(pool(&second).allocate(6 * MIB).is_err());
    drop(idle);
    let _taken = block(&second, 6 * MIB);
    assert_eq!(first.stats().memory.reserved, 2 * MIB);
}

#[test]
fn a_refusal_waits_for_what_a_dropped_device_has_yet_to_free() {
    let (backend, [first, second]) = sharing();
    let (work, free) = (backend.hold_next(), backend.hold_frees());
    fill(&stream(&first), &block(&first, 6 * MIB), 1);
    drop(first);
    let next = thread::spawn(move || block(&second, 6 * MIB));
    for hold in [work, free] {
        settle();
        assert!(!next.is_finished());
        hold.release();
    }
    next.join().unwrap();
}
