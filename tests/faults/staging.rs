//! How much pinned memory, how many calls and how much overlap a transfer takes.

use std::io::{Read, Seek, Write};
use std::sync::mpsc;

use bufferry::testing::Call;
use bufferry::{
    DeviceOptions, FaultKind, Literal, Operation, Released, Route, Source, Strides, TransferOptions,
};

use crate::rig::*;

fn capped(staging: usize) -> Rig {
    Rig::with(DeviceOptions::default(), TransferOptions::default().staging_bytes(staging))
}

#[test]
fn pinned_memory_is_rounded_up_by_less_than_2_mib() {
    let rig = Rig::new();
    let literal = rig.pinned_literal(&shape(&format!("u8[{}]", 65 * MIB))).unwrap();
    assert_eq!(literal.slice::<u8>(&[]).unwrap().len(), 65 * MIB);
    assert!((65 * MIB..67 * MIB).contains(&rig.backend.counters().live_pinned_bytes));
}

#[test]
fn staging_stays_under_its_cap_and_does_without_pinning() {
    let data = pattern(MIB + 1, 1).repeat(256);
    for can_pin in [true, false] {
        let rig = capped(8 * MIB);
        if !can_pin {
            (1..=8).for_each(|nth| {
                rig.backend.inject(Call::AllocatePinned, nth, FaultKind::OutOfMemory)
            });
        }
        assert!(rig.from_device(&rig.holding(&data)).unwrap().slice::<u8>(&[]).unwrap() == data);
        let (stats, counters) = (rig.stats(), rig.backend.counters());
        assert!(stats.upload_staging.reserved + stats.download_staging.reserved <= 8 * MIB);
        assert!(counters.peak_pinned_bytes <= 8 * MIB);
        assert_eq!(stats.upload_staging.unpinned_chunks == 0, can_pin);
        assert_eq!(counters.pageable_copies == 0, can_pin);
    }
}

#[test]
fn tiny_leaves_share_a_copy_for_each_chunk_one_stream_and_no_wait() {
    let calls = [Call::Enqueue, Call::Record, Call::CreateStream, Call::AllocateDevice, Call::Poll];
    // Each leaf takes 256 bytes with its padding, and the shortest chunk holds 1,024 of those.
    for (leaves, copies) in [(10, 1), (1000, 1), (10_000, 10)] {
        let (rig, data) = (Rig::new(), pattern(4 * leaves, 1));
        let hold = rig.backend.hold_all();
        let buffer = rig.to_device(Literal::tuple(data.chunks(4).map(row)).unwrap()).unwrap();
        assert_eq!(calls.map(|call| rig.calls(call)), [copies, copies, 1, 1, 0]);
        hold.release();
        assert!(rig.read(&buffer) == data);
        assert_eq!(rig.calls(Call::Enqueue), 2 * copies);
    }
}

#[test]
fn later_chunks_are_issued_while_the_first_is_held() {
    let (rig, data) = (Rig::tiny(), pattern(3 * KIB, 1));
    let hold = rig.backend.hold_all();
    let buffer = rig.to_device(row(&data)).unwrap();
    assert_eq!(rig.calls(Call::Enqueue), 3);
    hold.release();
    buffer.definition_event().wait().unwrap();

    let (hold, download) = (rig.backend.hold_all(), rig.from_device_async(&buffer));
    eventually(|| rig.calls(Call::Enqueue) >= 3 + 2);
    hold.release();
    assert!(bytes_of(&download.wait().unwrap()) == data);
}

#[test]
fn pinned_memory_needs_no_staging() {
    let (rig, data) = (Rig::new(), pattern(MIB, 1));
    let buffer = rig.to_device(pinned_row(&rig, &data).unwrap()).unwrap();
    let back = rig.from_device_into_owned(&buffer, rig.pinned_literal(buffer.shape()).unwrap());
    assert!(bytes_of(&back.wait().unwrap()) == data);
    assert_eq!(rig.stats().upload_staging.reserved + rig.stats().download_staging.reserved, 0);
}

#[test]
fn strided_sources_are_packed_on_the_host_in_bounded_memory() {
    const ROWS: usize = 300;
    const WIDTH: usize = 200;
    let matrix = pattern(ROWS * WIDTH, 1);
    let wide_rows = ([ROWS, 150], 7, [WIDTH, 1]);
    let column = ([ROWS, 1], 7, [WIDTH, 1]);
    let transpose = ([WIDTH, ROWS], 0, [1, WIDTH]);
    for (dimensions @ [rows, columns], origin, steps) in [wide_rows, column, transpose] {
        let rig = capped(64 * KIB);
        let strides = Strides::new(origin, steps.map(|step| step as isize));
        let buffer =
            rig.to_device(Literal::strided(&matrix, dimensions, strides).unwrap()).unwrap();
        assert!(rig.calls(Call::Enqueue) as usize <= 1 + rows * columns / (4 * KIB));
        assert!(rig.backend.counters().peak_pinned_bytes <= 32 * KIB);
        let at = |position| {
            matrix[origin + position / columns * steps[0] + position % columns * steps[1]]
        };
        let expected: Vec<_> = (0..rows * columns).map(at).collect();
        assert!(rig.from_device(&buffer).unwrap().to_vec::<u8>(&[]).unwrap() == expected);
    }
}

#[test]
fn a_file_is_loaded_by_plain_reads_that_overlap_with_its_upload() {
    let (rig, mut file) = (capped(8 * MIB), tempfile::tempfile().unwrap());
    file.write_all(&pattern(MIB + 1, 1).repeat(20)).and_then(|()| file.rewind()).unwrap();
    // SAFETY: the file has no name, so nobody else can change it.
    let mapped = unsafe { memmap2::Mmap::map(&file) }.unwrap();

    let (buffer, mut producer) = rig.promise(row(&mapped).shape()).unwrap();
    let (mut hold, mut piece) = (Some(rig.backend.hold_all()), vec![0; MIB]);
    for offset in (0..mapped.len()).step_by(MIB) {
        // Up to here the reads have gone on with no copy done.
        drop(hold.take_if(|_| offset == 4 * MIB));
        let piece = &mut piece[..MIB.min(mapped.len() - offset)];
        file.read_exact(piece).unwrap();
        producer.write([], offset, row(piece)).unwrap();
        assert_eq!(rig.stats().spilled, 0);
    }
    producer.finish([]).unwrap();
    assert!(rig.read(&buffer) == rig.read(&rig.holding(&mapped)));
    assert!(rig.backend.counters().peak_pinned_bytes <= 8 * MIB);
}

#[test]
fn trimming_frees_what_is_idle_and_spares_a_held_transfers_memory() {
    // Under so small a limit each block is a segment of its own.
    let rig = Rig::with(DeviceOptions::default().memory_limit(MIB), tiny_staging());
    let data = pattern(KIB, 1);
    let (source, idle) = (rig.holding(&data), rig.holding(&[0; 3 * KIB]));
    let (hold, copy) = (rig.backend.hold_all(), rig.copy(&source).to(&rig).unwrap());
    drop((source, idle));
    assert!(rig.trim() >= 3 * KIB);
    let (memory, staging) = (rig.stats().device.memory, rig.stats().upload_staging);
    assert_eq!((memory.idle, memory.busy, memory.in_use, staging.reserved), (0, KIB, KIB, 0));
    hold.release();
    assert!(rig.read(&copy) == data);
}

#[test]
fn a_range_is_pinned_in_place_and_unpinned_once_after_its_last_copy() {
    let (rig, mut memory) = (Rig::new(), pattern(MIB, 1));
    for round in 1..=2 {
        let (hold, (sender, unpinned)) = (rig.backend.hold_all(), mpsc::channel());
        // SAFETY: the memory is left alone until it has been unpinned, which follows its copy.
        let buffer = unsafe {
            let release = move |how| sender.send(how).unwrap();
            let _pin = rig.device().pin(memory.as_mut_ptr(), MIB, release).unwrap();
            rig.to_device(Source::raw(row(&memory), drop)).unwrap()
        };
        settle();
        assert_eq!(rig.calls(Call::Unpin), round - 1);
        hold.release();
        assert_eq!(unpinned.recv().unwrap(), Released::Unused);
        assert_eq!(rig.calls(Call::Unpin), round);
        assert_eq!(rig.stats().traffic(Operation::ToDevice, Route::Direct).copies, round);
        assert!(rig.read(&buffer) == memory);
    }
    assert_eq!(rig.stats().upload_staging.reserved, 0);
}

#[test]
#[cfg(target_os = "linux")]
fn no_pinned_memory_is_write_combined() {
    stand_in::StandIn::new().rerun(|| {
        // Registered memory never is, so have the driver allocate all of it.
        (1..=3).for_each(|nth| {
            stand_in::fail("cuMemHostRegister_v2", nth, stand_in::code::INVALID_VALUE)
        });
        let manager = bufferry::TransferManager::new(bufferry::Device::open_default().unwrap());
        manager.from_device(&manager.to_device(row(&[1; 8])).unwrap()).unwrap();
        manager.pinned_literal(&shape("u8[8]")).unwrap();
        let counters = stand_in::counters();
        assert_eq!((counters.pinned_allocations, counters.write_combined_allocations), (3, 0));
    });
}
