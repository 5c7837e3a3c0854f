//! Buffers: types, layouts, copies and deletion.

use bufferry::PrimitiveType;

use crate::harness::*;

type Upload = args::Client_BufferFromHostBuffer;
const SIX: [u8; 6] = [1, 2, 3, 4, 5, 6];

fn layouts() -> &'static pjrt::LayoutsExtension {
    // SAFETY: it is the only extension.
    let extension =
        unsafe { &*GetPjrtApi().extension_start.as_ptr().cast::<pjrt::LayoutsExtension>() };
    assert_eq!(extension.base.kind, sys::Extension_Type::Layouts);
    extension
}

/// Serializes a layout, and destroys it before reading the text.
fn consume(layout: Ref<pjrt::LayoutText>) -> String {
    let serialize = args::Layouts_MemoryLayout_Serialize { layout, ..Args::new() };
    let serialized = invoke(layouts().Layouts_MemoryLayout_Serialize, serialize).unwrap();
    let destroy = args::Layouts_MemoryLayout_Destroy { layout, ..Args::new() };
    invoke(layouts().Layouts_MemoryLayout_Destroy, destroy).unwrap();
    let copy = text(serialized.serialized_bytes);
    // SAFETY: it is ours to free.
    unsafe { serialized.serialized_layout_deleter.unwrap()(serialized.serialized_layout) };
    copy
}

fn layout_text(buffer: &Buffer) -> String {
    let ask = args::Layouts_PJRT_Buffer_MemoryLayout { buffer: buffer.0, ..Args::new() };
    consume(invoke(layouts().Layouts_PJRT_Buffer_MemoryLayout, ask).unwrap().layout)
}

#[test]
fn every_element_type_comes_back_and_has_the_default_layout() {
    on_both(|client| {
        for &element in PrimitiveType::ALL {
            let data: Vec<u8> =
                (0..16 * element.byte_width()).map(|byte| (byte % 3 % 2) as u8).collect();
            let (element_type, dims) = (element.into(), [2, 8]);
            let buffer =
                upload(Upload { element_type, ..client.upload_of(&data, &dims) }).unwrap().0;
            assert_eq!(buffer.read().unwrap(), data, "{element}");
            assert_eq!(call!(Buffer_ElementType { buffer: buffer.0 }).element_type, element_type);
            assert_eq!(
                values(call!(Buffer_UnpaddedDimensions { buffer: buffer.0 }).unpadded_dims),
                dims
            );
            let packed = element.is_packable().then(|| 2 * element.bit_width() as usize);
            assert_eq!(buffer.size(), packed.unwrap_or(data.len()), "{element}");

            let dims = List::of(&dims);
            let ask =
                args::Layouts_PJRT_Client_GetDefaultLayout { element_type, dims, ..Args::new() };
            let default = invoke(layouts().Layouts_PJRT_Client_GetDefaultLayout, ask).unwrap();
            assert_eq!(consume(default.layout), layout_text(&buffer));
        }
    });
}

#[test]
fn tokens_and_empty_arrays_need_no_memory() {
    on_both(|client| {
        for (element_type, dims) in
            [(sys::Buffer_Type::TOKEN, &[][..]), (PrimitiveType::F32.into(), &[2, 0, 3])]
        {
            let data = std::ptr::null();
            let buffer =
                upload(Upload { element_type, data, ..client.upload_of(&[], dims) }).unwrap().0;
            let copy = buffer.copy_to(client.memory(1, "pinned_host")).unwrap();
            assert_eq!((copy.read().unwrap(), copy.size()), (vec![], 0));
            assert_eq!(values(call!(Buffer_Dimensions { buffer: copy.0 }).dims), dims);
            assert_eq!(call!(Buffer_ElementType { buffer: copy.0 }).element_type, element_type);
        }
    });
}

#[test]
fn a_device_layout_is_kept_reported_and_undone() {
    on_both(|client| {
        let layout = tiled(&[0, 1], &[2, 2], &[2]);
        let memory = client.memory(0, "pinned_host");
        let source = upload(Upload {
            device_layout: Ref::to(&layout),
            memory,
            ..client.upload_of(&SIX, &[2, 3])
        });
        let buffer = source.unwrap().0.copy_to(client.memory(1, "device")).unwrap();
        assert_eq!((layout_text(&buffer).as_str(), buffer.size()), ("{0,1:T(2,2)}", 8));
        assert_eq!(buffer.raw(0, 8).unwrap(), [1, 4, 2, 5, 3, 6, 0, 0]);
        assert_eq!(buffer.raw(3, 2).unwrap(), [5, 3]);
        assert_eq!(buffer.read().unwrap(), [1, 4, 2, 5, 3, 6], "its own order");
        assert_eq!(buffer.read_as(Ref::to(&tiled(&[1, 0], &[], &[]))).unwrap(), SIX);

        // SAFETY: a buffer's layout is of the tiled kind.
        let reported =
            unsafe { call!(Buffer_GetMemoryLayout { buffer: buffer.0 }).layout.form.tiled };
        assert_eq!(
            (values(reported.minor_to_major), values(reported.tile_dim_sizes)),
            (vec![0, 1], vec![2])
        );
        assert_eq!(values(List { start: reported.tile_dims.as_ptr(), len: 2 }), [2, 2]);
    });
}

#[test]
fn sub_byte_elements_are_packed_under_a_device_layout_too() {
    let (client, layout) = (Client::on("host"), tiled(&[0, 1], &[], &[]));
    let (element_type, device_layout) = (PrimitiveType::U4.into(), Ref::to(&layout));
    let buffer = upload(Upload { element_type, device_layout, ..client.upload_of(&SIX, &[2, 3]) })
        .unwrap()
        .0;
    assert_eq!(layout_text(&buffer), "{0,1:E(4)}");
    assert_eq!(buffer.raw(0, 3).unwrap(), [0x41, 0x52, 0x63]);
}

#[test]
fn strides_count_from_the_first_element_and_leave_gaps_alone() {
    on_both(|client| {
        let reversed = Upload {
            byte_strides: List::of(&[0, -2]),
            data: SIX[5..].as_ptr(),
            ..client.upload_of(&[], &[2, 3])
        };
        assert_eq!(upload(reversed).unwrap().0.read().unwrap(), [6, 4, 2, 6, 4, 2]);

        let buffer = upload(client.upload_of(&SIX, &[2, 3])).unwrap().0;
        let padded_columns = buffer.read_as(Ref::to(&strided(&[1, 3]))).unwrap();
        assert_eq!(padded_columns, [1, 4, 0xEE, 2, 5, 0xEE, 3, 6]);
        let (mut rows, upside_down) = ([0u8; 6], strided(&[-3, 1]));
        let (host_layout, dst) = (Ref::to(&upside_down), rows.as_mut_ptr().wrapping_add(3));
        Event(call!(Buffer_ToHostBuffer { src: buffer.0, host_layout, dst, dst_size: 6 }).event)
            .wait()
            .unwrap();
        assert_eq!(rows, [4, 5, 6, 1, 2, 3]);
    });
}

#[test]
fn bad_uploads_are_refused_with_their_cause() {
    let client = Client::on("host");
    let good = client.upload_of(&SIX, &[2, 3]);
    let (twice, untiled) = (tiled(&[0, 0], &[], &[]), tiled(&[1, 0], &[0], &[1]));
    let f64 = PrimitiveType::F64.into();
    for (bad, words) in [
        (Upload { element_type: sys::Buffer_Type(99), ..good }, "99 is not a buffer type"),
        (Upload { dims: List::of(&[2, -3]), ..good }, "a dimension is negative"),
        (Upload { dims: List::of(&[1; 65]), ..good }, "64"),
        (Upload { dims: List { start: std::ptr::null(), len: 2 }, ..good }, "no list of 2"),
        (
            Upload { dims: List::of(&[1 << 31, 1 << 30]), element_type: f64, ..good },
            "f64[2147483648,1073741824]",
        ),
        (Upload { byte_strides: List::of(&[1]), ..good }, "strides"),
        (Upload { byte_strides: List::of(&[i64::MAX, i64::MIN]), ..good }, "strides reach"),
        (Upload { byte_strides: List::of(&[-1 << 60, 1]), ..good }, "no host array"),
        (Upload { data: std::ptr::null(), ..good }, "no host array"),
        (Upload { host_buffer_semantics: Semantics(4), ..good }, "semantics"),
        (Upload { device: Ref::NULL, ..good }, "neither a memory nor a device"),
        (Upload { device_layout: Ref::to(&twice), ..good }, "{0,0}"),
        (Upload { device_layout: Ref::to(&untiled), ..good }, "tile"),
    ] {
        assert_refused(upload(bad), Code::INVALID_ARGUMENT, words);
    }
    let strides = strided(&[3, 1]);
    assert_refused(
        upload(Upload { device_layout: Ref::to(&strides), ..good }),
        Code::UNIMPLEMENTED,
        "strides",
    );
    assert_eq!(client.bytes_in_use(), 0);
}

#[test]
fn bad_downloads_are_refused_with_their_cause() {
    let client = Client::on("host");
    let (buffer, invalid) =
        (upload(client.upload_of(&SIX, &[2, 3])).unwrap().0, Code::INVALID_ARGUMENT);
    assert_refused(buffer.start_read(&mut [0; 5], Ref::NULL), invalid, "needs 6 bytes");
    assert_refused(buffer.read_as(Ref::to(&strided(&[1, 1]))), invalid, "overlap");
    assert_refused(
        buffer.read_as(Ref::to(&tiled(&[1, 0], &[2], &[1]))),
        Code::UNIMPLEMENTED,
        "tiles",
    );
    assert_refused(buffer.raw(4, 3), invalid, "4..7");
    assert_refused(buffer.raw(i64::MAX, i64::MAX), invalid, "not within");
    assert_refused(buffer.raw(-1, 1), invalid, "offset is negative");
}

#[test]
fn copies_go_between_every_pair_of_memories() {
    on_both(|client| {
        let data = pattern(LARGE + 3);
        let memories: Vec<_> =
            (0..2).flat_map(|device| KINDS.map(|kind| client.memory(device, kind))).collect();
        for &from in &memories {
            let source = client.put(&data).copy_to(from).unwrap();
            for &to in &memories {
                let copy = source.copy_to(to).unwrap();
                assert_eq!(call!(Buffer_Memory { buffer: copy.0 }).memory, to);
                assert_ne!(copy.address(), source.address());
                assert!(copy.read().unwrap() == data);
            }
            let dst_device = client.devices()[1];
            let copy =
                Buffer(call!(Buffer_CopyToDevice { buffer: source.0, dst_device }).dst_buffer);
            assert_eq!(call!(Buffer_Device { buffer: copy.0 }).device, dst_device);
            assert!(copy.read().unwrap() == data);
        }
    });
}

#[test]
fn only_memory_that_the_cpu_can_read_is_on_the_cpu() {
    on_cuda(|client| {
        let on_cpu = KINDS.map(|kind| {
            let buffer = client.put(&SIX).copy_to(client.memory(0, kind)).unwrap();
            call!(Buffer_IsOnCpu { buffer: buffer.0 }).is_on_cpu
        });
        assert_eq!(on_cpu, [false, true, true]);
    });
}

#[test]
fn an_uninitialised_buffer_is_ready_and_can_be_copied() {
    on_both(|client| {
        let layout = tiled(&[1, 0], &[4, 4], &[2]);
        for (kind, dims, size) in
            [("device", [3, 5], 64), ("pinned_host", [3, 5], 64), ("device", [0, 5], 0)]
        {
            let made = call!(Client_CreateUninitializedBuffer {
                shape_dims: List::of(&dims),
                shape_element_type: PrimitiveType::BF16.into(),
                shape_layout: Ref::to(&layout),
                memory: client.memory(1, kind)
            });
            let buffer = Buffer(made.buffer);
            assert!(buffer.ready().is_ready());
            let copy = buffer.copy_to(client.memory(0, "device")).unwrap();
            assert_eq!((buffer.size(), copy.read().unwrap()), (size, buffer.read().unwrap()));
        }
    });
}

#[test]
fn an_uninitialised_buffer_shows_no_bytes_of_an_earlier_one() {
    on_both(|client| {
        for kind in ["device", "pinned_host", "unpinned_host"] {
            let (memory, secret) = (client.memory(0, kind), [0x5E; 4096]);
            let make = || {
                Buffer(
                    call!(Client_CreateUninitializedBuffer {
                        shape_dims: List::of(&[4096]),
                        shape_element_type: PrimitiveType::U8.into(),
                        memory
                    })
                    .buffer,
                )
            };
            // The pool takes a block back in its own time, so go on until one has been reused.
            let mut used = Vec::new();
            eventually(|| {
                let (earlier, _) =
                    upload(Upload { memory, ..client.upload_of(&secret, &[4096]) }).unwrap();
                earlier.ready().wait().unwrap();
                used.push(earlier.address());
                drop(earlier);
                let buffer = make();
                assert!(buffer.raw(0, 4096).unwrap() == [0; 4096], "{kind} memory is not zeroed");
                used.contains(&buffer.address())
            });
        }
    });
}

#[test]
fn a_deleted_buffer_refuses_work_but_keeps_its_shape_and_its_earlier_events() {
    on_both(|client| {
        let buffer = client.put(&SIX);
        let earlier = buffer.ready();
        for _ in 0..2 {
            call!(Buffer_Delete { buffer: buffer.0 });
        }
        assert!(call!(Buffer_IsDeleted { buffer: buffer.0 }).is_deleted);
        assert_eq!(values(call!(Buffer_Dimensions { buffer: buffer.0 }).dims), [6]);
        earlier.wait().unwrap();
        for refusal in [
            buffer.ready().wait(),
            buffer.read().map(drop),
            buffer.raw(0, 1).map(drop),
            buffer.copy_to(client.memory(1, "device")).map(drop),
            try_call!(Buffer_UnsafePointer { buffer: buffer.0 }).map(drop),
            try_call!(Buffer_IncreaseExternalReferenceCount { buffer: buffer.0 }).map(drop),
        ] {
            assert_refused(refusal, Code::INVALID_ARGUMENT, "deleted");
        }
        eventually(|| client.bytes_in_use() == 0);
    });
}

#[test]
fn external_references_keep_deleted_memory_until_the_last_one_ends() {
    let client = Client::on("host");
    let buffer = client.put(&SIX);
    let release = || try_call!(Buffer_DecreaseExternalReferenceCount { buffer: buffer.0 });
    for _ in 0..2 {
        call!(Buffer_IncreaseExternalReferenceCount { buffer: buffer.0 });
    }
    call!(Buffer_Delete { buffer: buffer.0 });
    release().unwrap();
    drop(client.put(&[0; 6]));
    assert_eq!(values(List { start: buffer.address(), len: 6 }), SIX);
    release().unwrap();
    assert_eq!(client.bytes_in_use(), 0);
    assert_refused(release(), Code::FAILED_PRECONDITION, "no external reference");
}
