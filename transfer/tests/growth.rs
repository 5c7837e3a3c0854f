//! What the heap gives to work that is repeated. Bytes are counted, since time would depend on the machine.

#![cfg(not(loom))]

use std::sync::mpsc;
use std::time::Instant;

use bufferry::{
    Address, Device, Error, Launch, Literal, Platform, Priority, Region, Shape, ShapedBuffer,
    Stream, TransferManager,
};

/// The bytes that `work` allocates on this thread, and those that it frees.
fn counted(work: impl FnOnce()) -> (usize, usize) {
    let heap = allocation_counter::measure(work);
    (heap.bytes_total as usize, (heap.bytes_total as i64 - heap.bytes_current) as usize)
}

fn host() -> (TransferManager, Stream) {
    let device = Device::open(Platform::Host, 0).unwrap();
    let stream = device.create_stream(Priority::Default).unwrap();
    (TransferManager::new(device), stream)
}

fn tuple_of(manager: &TransferManager, bytes: &[u8]) -> ShapedBuffer {
    manager.to_device(Literal::tuple(bytes.iter().map(Literal::scalar)).unwrap()).unwrap()
}

/// `name` adds one leaf of a tree to a launch.
#[track_caller]
fn assert_linear(name: impl Fn(&TransferManager, &mut Launch, &mut ShapedBuffer, usize)) {
    let [few, many] = [500, 2000].map(|leaves| {
        let (manager, stream) = host();
        let mut tree = tuple_of(&manager, &vec![1; leaves]);
        let (allocated, _) = counted(|| {
            let mut launch = manager.launch(&stream).unwrap();
            (0..leaves).for_each(|leaf| name(&manager, &mut launch, &mut tree, leaf));
            launch.run(|_, _| {}).unwrap();
        });
        allocated
    });
    assert!(many < 6 * few, "four times the leaves took {many} bytes, up from {few}");
}

#[test]
fn a_launch_that_reads_and_donates_leaves_in_turn_is_linear() {
    assert_linear(|_, launch, tree, leaf| match leaf % 2 {
        0 => _ = launch.read(tree.view([leaf]).unwrap()).unwrap(),
        _ => _ = launch.donate(tree.view_mut([leaf]).unwrap()).unwrap(),
    });
}

#[test]
fn a_launch_that_reads_each_leaf_after_replacing_it_is_linear() {
    assert_linear(|manager, launch, tree, leaf| {
        tree.swap([leaf], &mut manager.to_device(Literal::scalar(&2u8)).unwrap()).unwrap();
        launch.read(tree.view([leaf]).unwrap()).unwrap();
    });
}

/// The leaves' addresses, as compiled code finds them from `root`.
///
/// # Safety
/// `root` is that of an operand of this shape, on the host, and its kernel is running.
unsafe fn walk(shape: &Shape, root: Address) -> Vec<Address> {
    if !shape.is_tuple() {
        return vec![root];
    }
    let children = shape.children().iter().enumerate();
    // SAFETY: a tuple's table has an entry for each element.
    let entry = |position| Address(unsafe { *root.as_ptr().cast::<u64>().add(position) });
    // SAFETY: an entry is its element's root.
    children.flat_map(|(position, child)| unsafe { walk(child, entry(position)) }).collect()
}

/// Operands share their buffer's addresses to stay linear, so those must not go stale.
#[test]
fn an_operand_has_the_addresses_that_its_leaves_have_now() {
    let (manager, stream) = host();
    let check = |tree: &ShapedBuffer, index: &[usize], expected: &[u8]| {
        let (view, (sender, seen)) = (tree.view(index).unwrap(), mpsc::channel());
        let addresses: Vec<_> = view.addresses().collect();
        let mut launch = manager.launch(&stream).unwrap();
        let operand = launch.read(view).unwrap();
        assert_eq!(operand.addresses(), addresses, "at {index:?}");
        let root = launch.root_address(&operand).unwrap();
        // SAFETY: the root is the operand's, and this is its kernel.
        let walked = move || unsafe { walk(operand.shape(), root) };
        launch.run(move |inputs, _| sender.send((walked(), inputs.concat())).unwrap()).unwrap();
        assert_eq!(seen.recv().unwrap(), (addresses, expected.to_vec()), "at {index:?}");
    };
    let check_all = |tree: &ShapedBuffer, bytes: [u8; 4]| {
        // The parts come both before and after the whole, which renews what they share.
        for _ in 0..2 {
            check(tree, &[1, 0], &bytes[2..3]);
            check(tree, &[1], &bytes[2..]);
            check(tree, &[0], &bytes[..2]);
            check(tree, &[], &bytes);
        }
    };
    let pairs = [[1, 2], [3, 4]].map(|pair| tuple_of(&manager, &pair));
    let mut tree = ShapedBuffer::tuple(manager.device(), pairs).unwrap();
    check_all(&tree, [1, 2, 3, 4]);

    let mut other = tuple_of(&manager, &[5, 6]);
    check(&other, &[], &[5, 6]);
    tree.swap([1], &mut other).unwrap();
    check_all(&tree, [1, 2, 5, 6]);
    check(&other, &[], &[3, 4]);

    let mut taken = tree.take([0, 1]).unwrap();
    check(&taken, &[], &[2]);
    check(&tree, &[1], &[5, 6]);
    tree.swap([1, 0], &mut taken).and_then(|()| tree.swap([0, 1], &mut taken)).unwrap();
    check_all(&tree, [1, 5, 2, 6]);
}

#[test]
fn waits_that_time_out_leave_nothing_behind() {
    let (manager, _) = host();
    let promise = || manager.promise(&"u8[]".parse().unwrap()).unwrap();
    let (promised, _producer) = promise();
    let (event, download) = (promised.definition_event(), manager.from_device_async(&promised));
    let waits: [&(dyn Fn() -> _ + Sync); 3] = [
        &|| event.wait_deadline(Instant::now()),
        &|| event.wait_recorded(Some(Instant::now())),
        &|| download.wait_deadline(Instant::now()),
    ];
    for wait in waits {
        // Each has a thread of its own, since one thread's waits share a waker.
        let kept = |_| {
            let times_out = || assert!(matches!(wait(), Err(Error::TimedOut)));
            let measure = || {
                // A thread's first wait makes that waker, which is freed with the thread.
                promise().0.definition_event().wait_deadline(Instant::now()).unwrap_err();
                counted(times_out)
            };
            let (allocated, freed) = std::thread::scope(|it| it.spawn(measure).join().unwrap());
            allocated as isize - freed as isize
        };
        let kept: isize = (0..1000).map(kept).sum();
        assert!(kept < 4000, "1000 waits kept {kept} bytes");
    }
}

fn page(index: usize) -> Region {
    Region::slice(0, index..index + 1)
}

#[test]
fn a_cache_that_has_been_written_often_is_as_cheap_as_a_new_one() {
    const PAGES: usize = 512;
    let (manager, stream) = host();
    let mut cache = manager.allocate_zeroed(&format!("u8[{PAGES},8]").parse().unwrap()).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    // The log stays in use throughout, since one page is never mended.
    let mut launch = manager.launch(&stream).unwrap();
    launch.overwrite(cache.region_mut(&Region::slice(0, 0..PAGES / 2)).unwrap()).unwrap();
    launch.fail("no kernel");
    let mut write = |count| {
        counted(|| {
            for _ in 0..count {
                let first = random.usize(1..PAGES - 1);
                let pages = Region::indices(0, [random.usize(first + 1..PAGES), first]);
                let to = cache.region_mut(&pages).unwrap();
                manager.to_device_into(Literal::array(&[1u8; 16], [2, 8]).unwrap(), to).unwrap();
            }
        })
    };
    let (early, between, late) = (write(1000), write(20_000), write(1000));
    assert!(late.0 <= early.0, "{late:?} after {early:?}");
    assert!(between.0 <= between.1 + 4096, "it kept {} bytes", between.0 - between.1);
    assert!(manager.from_device(cache.region(&page(0)).unwrap()).is_err());
    manager.from_device(cache.region(&Region::slice(0, 1..PAGES)).unwrap()).unwrap();
}

/// Copies wait for a promise, each followed by a read, and are then cancelled.
#[test]
fn parked_work_on_regions_is_linear() {
    for region in [|_| page(0), page] {
        let [few, many] = [2000, 8000].map(|count| {
            let (manager, _) = host();
            let mut cache = manager.allocate_zeroed(&"u8[8000,8]".parse().unwrap()).unwrap();
            let (late, _producer) = manager.promise(&"u8[1,8]".parse().unwrap()).unwrap();
            let mut copies = Vec::new();
            let (allocated, _) = counted(|| {
                for region in (0..count).map(region) {
                    copies.push(
                        manager
                            .copy(&late)
                            .over(&manager, cache.region_mut(&region).unwrap())
                            .unwrap(),
                    );
                    assert!(cache.region(&region).unwrap().definition_event().status().is_none());
                }
            });
            copies.iter().for_each(|copy| copy.cancel());
            assert_eq!(
                manager.from_device(&cache).unwrap().to_vec::<u8>(&[]).unwrap(),
                [0; 64_000]
            );
            allocated
        });
        assert!(many < 6 * few, "four times the work took {many} bytes, up from {few}");
    }
}

#[test]
fn a_window_costs_the_same_however_many_runs_it_has() {
    let [few, many] = [1 << 10, 1 << 22].map(|len: usize| {
        let (manager, stream) = host();
        let mut buffer = manager.allocate_zeroed(&format!("u8[{len}]").parse().unwrap()).unwrap();
        let [even, odd] = [0, 1].map(|start| Region::window([start], [len / 2], [2]));
        let mut launch = manager.launch(&stream).unwrap();
        counted(|| {
            launch.read(buffer.region(&even).unwrap()).unwrap();
            launch.overwrite(buffer.region_mut(&odd).unwrap()).unwrap();
            assert!(buffer.region(&page(len - 2)).unwrap().definition_event().status().is_some());
            assert!(buffer.region(&page(len - 1)).unwrap().definition_event().status().is_none());
        })
    });
    assert_eq!(few, many);
}

#[test]
fn writes_of_a_part_between_reads_of_the_whole_are_linear() {
    let [few, many] = [500, 2000].map(|count| {
        let (manager, _) = host();
        let (mut buffer, mut producer) = manager.promise(&"u8[8]".parse().unwrap()).unwrap();
        let mut reads = Vec::new();
        let (allocated, _) = counted(|| {
            for turn in 0..count {
                reads.push(manager.from_device_async(&buffer));
                let to = buffer.region_mut(&page(0)).unwrap();
                manager.to_device_into(Literal::array(&[turn as u8], [1]).unwrap(), to).unwrap();
            }
        });
        producer.fill([], Literal::array(&[u8::MAX; 8], [8]).unwrap()).unwrap();
        for (turn, read) in reads.into_iter().enumerate() {
            assert_eq!(
                read.wait().unwrap().get::<u8>(&[], &[0]).unwrap(),
                (turn as u8).wrapping_sub(1)
            );
        }
        allocated
    });
    assert!(many < 6 * few, "four times the work took {many} bytes, up from {few}");
}

#[test]
fn a_failed_column_does_not_slow_later_writes() {
    let (manager, stream) = host();
    let mut table = manager.allocate_zeroed(&"u8[100000,2]".parse().unwrap()).unwrap();
    let mut launch = manager.launch(&stream).unwrap();
    launch.overwrite(table.region_mut(&Region::slice(1, 0..1)).unwrap()).unwrap();
    launch.fail("no kernel");
    stream.tail().wait().unwrap();
    let mut write = |count| {
        let row = Literal::array(&[1u8, 2], [1, 2]).unwrap();
        counted(|| {
            (0..count).for_each(|_| {
                _ = manager.to_device_into(&row, table.region_mut(&page(7)).unwrap()).unwrap()
            })
        })
        .0
    };
    write(50);
    let allocated = write(200);
    assert!(allocated < 200 * 8192, "{allocated} bytes");
}

#[test]
fn polling_a_parked_region_leaves_nothing_behind() {
    let (manager, _) = host();
    let (mut cache, _producer) = manager.promise(&"u8[4,4]".parse().unwrap()).unwrap();
    for index in 0..2 {
        let value = Literal::array(&[1u8; 4], [1, 4]).unwrap();
        manager.to_device_into(value, cache.region_mut(&page(index)).unwrap()).unwrap();
    }
    let views = [cache.as_view(), cache.region(&page(1)).unwrap()];
    let poll = || views.iter().for_each(|it| assert!(it.definition_event().status().is_none()));
    poll();
    let (allocated, freed) = counted(|| (0..1000).for_each(|_| poll()));
    assert!(allocated < freed + 4000, "1000 polls kept {} bytes", allocated - freed);
}
