//! Large transfers go in pieces, which leaves room on the bus for small and urgent ones and holds nobody up.

use std::sync::Arc;
use std::time::Instant;

use bufferry::testing::Call;
use bufferry::{
    DeviceOptions, Operation, Priority, Route, ShapedBuffer, Stream, StreamPolicy, TransferManager,
    TransferOptions,
};

use crate::rig::*;

const PIECE: usize = 4 * KIB;

fn direct_bytes(manager: &TransferManager, operation: Operation) -> usize {
    manager.stats().traffic(operation, Route::Direct).bytes as usize
}

fn ranked(rig: &Rig, priority: Priority) -> TransferManager {
    let options = TransferOptions::default().in_flight_bytes(4 * PIECE).priority(priority);
    TransferManager::with_options(rig.device().clone(), options).unwrap()
}

#[test]
fn a_small_copy_has_at_most_16_mib_of_a_pinned_gigabyte_ahead_of_it() {
    let (rig, len) = (Rig::new(), 1024 * MIB);
    let literal = rig.pinned_literal(&shape(&format!("u8[{len}]"))).unwrap();
    let (mut buffer, mut small) = (rig.allocate(literal.shape()).unwrap(), rig.holding(&[0]));
    let (mut hold, mut before) = (rig.backend.hold_next(), 0);
    let upload = rig.to_device_into(literal, &mut buffer).unwrap();
    // Each hold stops the stream ahead of the next piece, so all that is issued after it stays queued.
    for round in 1..=8 {
        eventually(|| direct_bytes(&rig, Operation::ToDevice) >= before + 16 * MIB);
        settle();
        rig.to_device_into(row(&[round]), &mut small).unwrap().wait().unwrap();
        let issued = direct_bytes(&rig, Operation::ToDevice);
        assert_eq!(issued - before, 16 * MIB);
        (before, hold) = (issued, rig.backend.hold_next());
    }
    drop(hold);
    upload.wait().unwrap();
    assert_eq!(direct_bytes(&rig, Operation::ToDevice), len);
}

#[test]
fn a_pinned_download_goes_in_pieces_and_stops_between_two() {
    let (rig, data) = (Rig::new(), pattern(100 * PIECE + 1, 1));
    let (manager, buffer) = (ranked(&rig, Priority::Default), rig.holding(&data));
    let download =
        || manager.from_device_into_owned(&buffer, manager.pinned_literal(buffer.shape()).unwrap());
    let (hold, cancelled) = (rig.backend.hold_all(), download());
    settle();
    cancelled.cancel();
    hold.release();
    assert!(matches!(cancelled.wait(), Err(bufferry::Error::Cancelled)));
    assert_eq!(direct_bytes(&manager, Operation::FromDevice), 4 * PIECE);
    assert!(bytes_of(&download().wait().unwrap()) == data);
}

#[test]
fn a_transfer_keeps_one_piece_queued_while_a_more_urgent_one_runs_its_way() {
    use Priority::{Default, Highest, Lowest};
    for (first, second, pieces) in
        [(Highest, Default, 1), (Default, Lowest, 1), (Default, Default, 4), (Lowest, Highest, 4)]
    {
        let (rig, data) = (Rig::new(), pattern(20 * PIECE, 1));
        let (first, second) = (ranked(&rig, first), ranked(&rig, second));
        let (source, literal) = (rig.holding(&data), Arc::new(pinned_row(&rig, &data).unwrap()));
        let (held, running) =
            (rig.backend.hold_next(), first.to_device(Arc::clone(&literal)).unwrap());

        let (hold, issued) = (rig.backend.hold_all(), rig.calls(Call::Enqueue));
        let upload = second.to_device(Arc::clone(&literal)).unwrap();
        let download = second.from_device_into_owned(&source, pinned_row(&rig, &data).unwrap());
        settle();
        assert_eq!(direct_bytes(&second, Operation::ToDevice), pieces * PIECE);
        assert_eq!(
            rig.calls(Call::Enqueue) - issued,
            pieces as u64 + 4,
            "the other direction is free"
        );
        hold.release();
        // It does not starve, even if the urgent one is held up.
        assert!(rig.read(&upload) == data && bytes_of(&download.wait().unwrap()) == data);
        held.release();
        assert!(rig.read(&running) == data);
    }
}

/// The output of a kernel that sets each byte to 1.
fn ones(manager: &TransferManager, stream: &Stream, text: &str) -> ShapedBuffer {
    let mut launch = manager.launch(stream).unwrap();
    launch.output(&shape(text)).unwrap();
    launch.run(|_, outputs| outputs.iter_mut().for_each(|leaf| leaf.fill(1))).unwrap().remove(0)
}

#[test]
fn an_urgent_transfer_behind_a_kernel_slows_nobody() {
    let (rig, data) = (Rig::new(), pattern(20 * PIECE, 1));
    let (urgent, usual, stream) =
        (ranked(&rig, Priority::Highest), ranked(&rig, Priority::Default), rig.stream());
    let (source, _kernel) = (rig.holding(&data), stream.hold().unwrap());
    let output = ones(&rig, &stream, &format!("u8[{}]", data.len()));
    let _waiting = urgent.from_device_into_owned(&output, pinned_row(&rig, &data).unwrap());
    let (_hold, _download) = (
        rig.backend.hold_all(),
        usual.from_device_into_owned(&source, pinned_row(&rig, &data).unwrap()),
    );
    assert_eq!(direct_bytes(&usual, Operation::FromDevice), 4 * PIECE);
}

#[test]
fn the_later_pieces_of_a_transfer_do_not_go_behind_a_later_kernel() {
    let rig = Rig::with(
        DeviceOptions::default(),
        TransferOptions::default().in_flight_bytes(4 * PIECE).pooled_streams(2),
    );
    let (stream, text) = (rig.stream(), format!("u8[{}]", 20 * PIECE));
    let (first_kernel, first) = (stream.hold().unwrap(), ones(&rig, &stream, &text));
    let early = rig.from_device_into_owned(&first, rig.pinned_literal(first.shape()).unwrap());
    let (_second_kernel, second) = (stream.hold().unwrap(), ones(&rig, &stream, "u8[1]"));
    let _late = rig.from_device_async(&second);
    first_kernel.release();
    assert!(bytes_of(&early.wait().unwrap()) == [1; 20 * PIECE]);
}

#[test]
fn a_download_of_awkward_sizes_that_fits_half_the_ring_is_issued_whole() {
    let rig = Rig::new();
    let stream = rig.stream();
    let options =
        TransferOptions::default().threads(8).stream_policy(StreamPolicy::Merged(stream.clone()));
    let manager = TransferManager::with_options(rig.device().clone(), options).unwrap();
    let _kernel = stream.hold().unwrap();
    // Each is just over half of a chunk.
    let mut output = ones(&manager, &stream, &format!("({})", ["u8[133120]"; 65].join(",")));
    let _download = manager.from_device_async(&output);
    let mut launch = manager.with_deadline(Instant::now() + PATIENCE / 10).launch(&stream).unwrap();
    launch.donate(&mut output).unwrap();
}
