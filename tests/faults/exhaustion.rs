//! Full pools and long queues: callers wait or get a typed error, and nothing deadlocks.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use bufferry::{DeviceOptions, Error, MemoryKind, Source, TransferOptions};

use crate::rig::*;

#[test]
fn a_full_pool_says_what_to_change() {
    let limits = DeviceOptions::default().memory_limit(MIB).pinned_limit(MIB);
    let rig = Rig::with(limits, TransferOptions::default());
    let pools =
        [(MemoryKind::Device, 0, "memory_limit"), (MemoryKind::PinnedHost, 5, "pinned_limit")];
    for (kind, space, setting) in pools {
        let allocate = |len: usize| rig.allocate(&shape(&format!("u8[{len}]{{0:S({space})}}")));
        let _most = allocate(768 * KIB).unwrap();
        let error = allocate(512 * KIB).unwrap_err();
        let request = error.out_of_memory().unwrap();
        assert_eq!((request.kind, request.requested, request.in_use), (kind, 512 * KIB, 768 * KIB));
        assert!(["host:0", setting].iter().all(|part| error.to_string().contains(part)), "{error}");
        allocate(128 * KIB).unwrap();
    }
}

fn room_for_one(patience: Duration) -> Rig {
    let limits = DeviceOptions::default().memory_limit(32 * KIB).allocation_patience(patience);
    Rig::with(limits, tiny_staging())
}

#[test]
fn a_full_pool_waits_for_what_a_download_holds_of_a_dropped_buffer() {
    let (rig, data) = (room_for_one(PATIENCE), pattern(20 * KIB, 1));
    let buffer = rig.holding(&data);
    let (hold, download) = (rig.backend.hold_all(), rig.from_device_async(&buffer));
    drop(buffer);
    thread::scope(|threads| {
        let next = threads.spawn(|| rig.allocate(row(&data).shape()));
        settle();
        hold.release();
        next.join().unwrap().unwrap();
    });
    assert!(bytes_of(&download.wait().unwrap()) == data);
}

#[test]
fn a_full_pool_waits_neither_past_its_patience_nor_for_the_user() {
    let (rig, large) = (room_for_one(Duration::from_millis(20)), shape("u8[20000]"));
    let buffer = rig.holding(&[0; 20000]);
    let (_hold, _download) = (rig.backend.hold_all(), rig.from_device_async(&buffer));
    drop(buffer);
    assert!(rig.allocate(&large).unwrap_err().out_of_memory().is_some());

    let rig = room_for_one(Duration::MAX);
    let (promised, _producer) = rig.promise(&large).unwrap();
    let _parked = rig.from_device_async(&promised);
    assert!(rig.allocate(&large).unwrap_err().out_of_memory().is_some());
}

#[test]
fn downloads_behind_a_kernel_leave_room_for_the_transfers_that_it_waits_for() {
    for streams in [1, 2, 4] {
        let rig = Rig::with(DeviceOptions::default(), tiny_staging().pooled_streams(streams));
        let (data, (sender, uploaded)) = (pattern(20 * KIB, 1), mpsc::channel::<Vec<u8>>());
        let mut launch = rig.launch(&rig.stream()).unwrap();
        launch.output(row(&data).shape()).unwrap();
        let output =
            launch.run(move |_, outputs| outputs[0].copy_from_slice(&uploaded.recv().unwrap()));
        let output = output.unwrap().remove(0);

        let lengths = || [100, KIB, 20 * KIB].into_iter().cycle().take(150);
        let download = |len| rig.from_device_async(output.as_view().bytes(0..len).unwrap());
        let downloads: Vec<_> = lengths().map(download).collect();
        sender.send(rig.read(&rig.copy(&rig.holding(&data)).to(&rig).unwrap())).unwrap();
        for (download, len) in downloads.into_iter().zip(lengths()) {
            assert!(bytes_of(&download.wait().unwrap()) == data[..len]);
        }
    }
}

#[test]
fn work_behind_a_promise_leaves_room_for_the_upload_that_keeps_it() {
    let rig = Rig::with(DeviceOptions::default(), tiny_staging().pooled_streams(1));
    let data = pattern(20 * KIB, 1);
    let (mut buffer, mut producer) = rig.promise(row(&data).shape()).unwrap();
    let downloads: Vec<_> = (0..200).map(|_| rig.from_device_async(&buffer)).collect();
    for _ in 0..20 {
        let zeros = Source::owned(vec![0; data.len()], |zeros| Ok(row(zeros))).unwrap();
        rig.to_device_into(zeros, &mut buffer).unwrap();
    }
    eventually(|| rig.stats().parked == 220);
    assert_eq!(rig.stats().upload_staging.reserved + rig.stats().download_staging.reserved, 0);
    producer.fill([], row(&data)).unwrap();
    downloads.into_iter().for_each(|download| assert!(bytes_of(&download.wait().unwrap()) == data));
    assert!(rig.read(&buffer) == vec![0; data.len()]);
}

/// A recursive wake-up or drop would overflow a thread's stack.
#[test]
fn a_long_chain_of_parked_copies_ends_either_way() {
    for is_kept in [true, false] {
        let rig = Rig::new();
        let (mut last, mut producer) = rig.promise(&shape("u8[4]")).unwrap();
        for _ in 0..10_000 {
            last = rig.copy(&last).to(&rig).unwrap();
        }
        if is_kept {
            producer.fill([], row(&[1, 2, 3, 4])).unwrap();
            assert_eq!(rig.read(&last), [1, 2, 3, 4]);
        } else {
            drop(producer);
            assert!(matches!(rig.from_device(&last), Err(Error::Abandoned)));
        }
    }
}
