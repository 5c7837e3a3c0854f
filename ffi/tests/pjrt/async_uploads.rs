//! The `AsyncHostToDeviceTransferManager`.

use bufferry::PrimitiveType;

use crate::harness::*;

#[test]
fn readers_wait_for_the_last_piece_whatever_the_order() {
    on_both(|client| {
        for kind in KINDS {
            let data = pattern(2 * LARGE);
            let uploads =
                Uploads::new(client.memory(1, kind), &[&[2 * LARGE as i64], &[4]], &[]).unwrap();
            let (large, small) = (uploads.retrieve(0).unwrap(), uploads.retrieve(1).unwrap());
            let copy = large.copy_to(client.memory(0, "device")).unwrap();
            let mut got = vec![0; data.len()];
            let read = copy.start_read(&mut got, Ref::NULL).unwrap();

            uploads.write(0, LARGE as i64, &data[LARGE..], false).unwrap().wait().unwrap();
            uploads.write(1, 0, &[6, 7, 8, 9], true).unwrap().wait().unwrap();
            assert_eq!(small.read().unwrap(), [6, 7, 8, 9]);
            assert!(!large.ready().is_ready() && !read.is_ready());
            assert_refused(
                try_call!(Event_Error { event: read.0 }),
                Code::FAILED_PRECONDITION,
                "not ready",
            );

            let sent = uploads.write(0, 0, &data[..LARGE], true).unwrap();
            drop(uploads);
            sent.wait().and(read.wait()).unwrap();
            assert!(got == data);
        }
    });
}

#[test]
fn the_later_of_two_overlapping_pieces_wins_and_a_range_waits_for_the_last() {
    on_both(|client| {
        let uploads =
            Uploads::new(client.memory(0, "device"), &[&[3 * LARGE as i64]], &[]).unwrap();
        let (buffer, mut early) = (uploads.retrieve(0).unwrap(), [0u8; 2]);
        let (dst, offset) = (early.as_mut_ptr(), LARGE as i64 - 1);
        let read = call!(Buffer_CopyRawToHost { buffer: buffer.0, dst, offset, transfer_size: 2 });
        let (read, hold) = (Event(read.event), stand_in::is_rerun().then(stand_in::hold));
        let (first, second, last) = (vec![1; 2 * LARGE], vec![2; 2 * LARGE], [3]);
        let sent = [(0, &first), (LARGE, &second)]
            .map(|(offset, piece)| uploads.write(0, offset as i64, piece, false).unwrap());
        drop(hold);
        sent.iter().for_each(|sent| sent.wait().unwrap());
        assert!(!read.is_ready());

        uploads.write(0, offset, &last, true).unwrap().wait().unwrap();
        read.wait().unwrap();
        assert_eq!(early, [3, 2]);
        assert!(buffer.read().unwrap() == [&first[..LARGE - 1], &last, &second].concat());
    });
}

#[test]
fn a_failed_piece_fails_every_range_of_its_buffer() {
    on_cuda(|client| {
        let uploads = Uploads::new(client.memory(0, "device"), &[&[12]], &[]).unwrap();
        let buffer = uploads.retrieve(0).unwrap();
        uploads.write(0, 0, &[1; 4], false).unwrap().wait().unwrap();
        stand_in::fail("cuMemcpyHtoDAsync", 1, stand_in::code::INVALID_VALUE);
        _ = uploads.write(0, 4, &[2; 4], false).unwrap().wait();
        uploads.write(0, 8, &[3; 4], true).unwrap().wait().unwrap();
        assert_refused(buffer.ready().wait(), Code::INTERNAL, "INVALID_VALUE");
        for (offset, len) in [(0, 4), (4, 4), (8, 4), (12, 0)] {
            assert_refused(buffer.raw(offset, len), Code::INTERNAL, "INVALID_VALUE");
        }
    });
}

#[test]
fn a_missing_piece_fails_its_buffer_unless_it_is_padding() {
    on_both(|client| {
        let padded = tiled(&[0], &[4], &[1]);
        let layouts = [Ref::NULL, Ref::NULL, Ref::to(&padded)];
        let uploads =
            Uploads::new(client.memory(0, "device"), &[&[4], &[4], &[3]], &layouts).unwrap();
        for (index, piece) in [(0, &[1, 2, 3][..]), (1, &[]), (2, &[1, 2, 3])] {
            uploads.write(index, 0, piece, true).unwrap().wait().unwrap();
        }
        let buffers = [0, 1, 2].map(|index| uploads.retrieve(index).unwrap());
        assert_refused(buffers[0].ready().wait(), Code::INVALID_ARGUMENT, "its bytes 3..4");
        assert_refused(buffers[1].read(), Code::INVALID_ARGUMENT, "its bytes 0..4");
        assert_eq!(buffers[2].raw(0, 4).unwrap(), [1, 2, 3, 0]);
    });
}

#[test]
fn a_tokens_dimensions_and_layout_are_not_read() {
    let (client, element_type) = (Client::on("host"), sys::Buffer_Type::TOKEN);
    let dims = List { start: std::ptr::without_provenance(0xA5A5), len: 0xA5A5 };
    let specs = [sys::ShapeSpec { dims, element_type, ..Default::default() }];
    let made = call!(Client_CreateBuffersForAsyncHostToDevice {
        shape_specs: List::of(&specs),
        memory: client.memory(0, "device")
    });
    let uploads = Uploads(made.transfer_manager);
    let sent = call!(AsyncHostToDeviceTransferManager_TransferLiteral {
        transfer_manager: uploads.0,
        shape_dims: dims,
        shape_element_type: element_type,
        shape_layout: Ref::to(dims.start.cast())
    });
    Event(sent.done_with_h2d_transfer).wait().unwrap();
    uploads.retrieve(0).unwrap().ready().wait().unwrap();
}

#[test]
fn a_literal_is_brought_into_the_buffers_layout() {
    on_both(|client| {
        let (device_layout, columns) = (tiled(&[1, 0], &[4], &[1]), tiled(&[0, 1], &[], &[]));
        let layouts = [Ref::NULL, Ref::to(&device_layout)];
        let uploads = Uploads::new(client.memory(1, "device"), &[&[5], &[2, 3]], &layouts).unwrap();
        let transfer_manager = uploads.0;
        let size = |buffer_index| {
            call!(AsyncHostToDeviceTransferManager_BufferSize { transfer_manager, buffer_index })
                .buffer_size
        };
        assert_eq!([size(0), size(1)], [5, 8]);
        assert_eq!(
            call!(AsyncHostToDeviceTransferManager_BufferCount { transfer_manager }).buffer_count,
            2
        );
        assert_eq!(
            call!(AsyncHostToDeviceTransferManager_Device { transfer_manager }).device_out,
            client.devices()[1]
        );
        let label = [NamedValue::string("name", "weights")];
        call!(AsyncHostToDeviceTransferManager_AddMetadata {
            transfer_manager,
            transfer_metadata: List::of(&label)
        });

        let data = [1u8, 4, 2, 5, 3, 6];
        let send = |buffer_index| {
            try_call!(AsyncHostToDeviceTransferManager_TransferLiteral {
                transfer_manager,
                buffer_index,
                data: data.as_ptr(),
                shape_dims: List::of(&[2, 3]),
                shape_element_type: PrimitiveType::U8.into(),
                shape_layout: Ref::to(&columns)
            })
        };
        assert_refused(send(0), Code::INVALID_ARGUMENT, "the dimensions differ");
        Event(send(1).unwrap().done_with_h2d_transfer).wait().unwrap();
        assert_eq!(uploads.retrieve(1).unwrap().raw(0, 8).unwrap(), [1, 2, 3, 0, 4, 5, 6, 0]);
    });
}

#[test]
fn a_buffers_error_reaches_all_that_depends_on_it_with_its_code() {
    on_both(|client| {
        let uploads = Uploads::new(client.memory(0, "device"), &[&[4], &[4], &[4]], &[]).unwrap();
        let buffers = [0, 1, 2].map(|index| uploads.retrieve(index).unwrap());
        let copy = buffers[0].copy_to(client.memory(1, "pinned_host")).unwrap();
        let told = copy.ready().watch();

        uploads.write(0, 0, &[1, 2], false).unwrap().wait().unwrap();
        uploads.fail(0, Code::DATA_LOSS, "the file ended early").unwrap();
        uploads.write(1, 0, &[1, 2, 3, 4], true).unwrap().wait().unwrap();
        drop(uploads);

        let failure = Err((Code::DATA_LOSS, "the file ended early".into()));
        assert_eq!(told.recv_timeout(PATIENCE).unwrap(), failure);
        assert_eq!(copy.read().map(drop), failure);
        let ready = buffers[0].ready();
        assert_eq!(ready.wait(), failure);
        assert_eq!(try_call!(Event_Error { event: ready.0 }).map(drop), failure);
        assert_eq!(buffers[1].read().unwrap(), [1, 2, 3, 4]);
        assert_refused(buffers[2].read(), Code::ABORTED, "dropped before it wrote");
    });
}

#[test]
fn misuse_is_refused_and_changes_nothing() {
    let client = Client::on("host");
    let (memory, invalid) = (client.memory(0, "device"), Code::INVALID_ARGUMENT);
    assert_refused(
        Uploads::new(memory, &[&[4], &[4]], &[Ref::NULL]),
        invalid,
        "2 shapes, but 1 layouts",
    );
    let uploads = Uploads::new(memory, &[&[4]], &[]).unwrap();
    let buffer = uploads.retrieve(0).unwrap();
    assert_refused(uploads.retrieve(0), Code::FAILED_PRECONDITION, "retrieved already");
    assert_refused(uploads.retrieve(-1), invalid, "no buffer -1");
    assert_refused(uploads.write(1, 0, &[1], true), invalid, "no buffer 1");
    assert_refused(uploads.write(0, 3, &[1, 2], true), invalid, "3..5");
    assert_refused(uploads.write(0, -1, &[1], true), invalid, "negative");
    assert_refused(uploads.fail(0, Code::OK, "fine"), invalid, "not the code of an error");

    uploads.write(0, 0, &[1, 2, 3, 4], false).unwrap().wait().unwrap();
    uploads.write(0, 4, &[], true).unwrap().wait().unwrap();
    assert_refused(uploads.write(0, 0, &[9], true), invalid, "already finished");
    assert_refused(uploads.fail(0, Code::ABORTED, "too late"), invalid, "already finished");
    assert_eq!(buffer.read().unwrap(), [1, 2, 3, 4]);
}
