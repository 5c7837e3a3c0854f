//! Buffers go out as tensors.

use std::ptr;

use bufferry::{ArrayShape, Layout, Literal, PrimitiveType, Priority, TransferOptions};
use bufferry_ffi::c::*;
use bufferry_ffi::dlpack::*;

use crate::tensor::{Exported, address, counting};
use crate::{
    Outcome, assert_refused, discrete, host, made, on_cuda, on_host_and_cuda, outcome, shape,
};

/// Exports a legacy tensor, and imports it again.
fn through_legacy(
    manager: &BufferryManager,
    buffer: &BufferryBuffer,
    flags: BufferryDLPackFlags,
) -> Outcome<BufferryBuffer> {
    let (mut tensor, manager) = (ptr::null_mut(), Some(manager));
    outcome(unsafe {
        bufferry_dlpack_export_legacy(
            manager,
            Some(buffer),
            ptr::null(),
            flags,
            None,
            Some(&mut tensor),
        )
    })?;
    made(|out| unsafe {
        bufferry_dlpack_import_legacy(manager, tensor, BUFFERRY_DLPACK_MUST_SHARE, None, out)
    })
}

#[track_caller]
fn assert_same_value(manager: &BufferryManager, first: &BufferryBuffer, second: &BufferryBuffer) {
    assert_eq!(manager.0.from_device(&first.0).unwrap(), manager.0.from_device(&second.0).unwrap());
}

#[test]
fn every_type_in_every_memory_comes_back_at_the_same_address() {
    on_host_and_cuda(|manager| {
        let types = PrimitiveType::ALL.iter().filter(|element| element.bit_width() > 1);
        for (&element, space) in types.flat_map(|element| [0, 5, 6].map(|space| (element, space))) {
            let bits = if element.is_packable() { element.bit_width() } else { 0 };
            let layout =
                Layout::column_major(2).with_element_size_in_bits(bits).with_memory_space(space);
            let buffer = counting(
                manager,
                &ArrayShape::new(element, [3, 5]).unwrap().with_layout(layout).unwrap().into(),
            );
            let exported = Exported::new(manager, &buffer, 0, None).unwrap();
            let device_type = match space {
                0 | 5 if !manager.0.device().info().host_addressable => {
                    [DEVICE_CUDA, DEVICE_CUDA_HOST][space.min(1) as usize]
                }
                _ => DEVICE_CPU,
            };
            assert_eq!(exported.tensor().device, DLDevice { device_type, device_id: 0 });

            let legacy = (element.bit_width() != 6)
                .then(|| through_legacy(manager, &buffer, BUFFERRY_DLPACK_MUST_SHARE).unwrap());
            for back in legacy.into_iter().chain([exported.import(manager, 0).unwrap()]) {
                assert_eq!(address(&back.0), address(&buffer.0), "{element} in space {space}");
                assert_same_value(manager, &back, &buffer);
            }
        }
    });
}

#[test]
fn a_legacy_tensor_never_lets_shared_memory_be_written_unasked() {
    let manager = host();
    let mut buffer = counting(&manager, &shape("u8[]"));
    let is_shared = |buffer: &BufferryBuffer, flags| {
        address(&through_legacy(&manager, buffer, flags).unwrap().0) == address(&buffer.0)
    };
    assert!(!is_shared(&buffer, 0) && !is_shared(&buffer, BUFFERRY_DLPACK_WRITABLE));
    let mut imported = through_legacy(&manager, &buffer, BUFFERRY_DLPACK_MUST_SHARE).unwrap();
    let written = manager.0.to_device_into(Literal::scalar(&1u8), &mut imported.0);
    assert!(matches!(written, Err(bufferry::Error::ReadOnly { .. })));

    buffer.0.freeze();
    assert!(is_shared(&buffer, BUFFERRY_DLPACK_READ_ONLY));
    let writable = Exported::new(&manager, &buffer, BUFFERRY_DLPACK_WRITABLE, None).unwrap();
    assert_eq!(writable.flags(), FLAG_IS_COPIED);
}

#[test]
fn each_index_keeps_its_value_in_every_layout() {
    let (manager, values) = (host(), (0..24).collect::<Vec<u16>>());
    let orders =
        ["2,1,0", "2,0,1", "1,2,0", "1,0,2", "0,2,1", "0,1,2", "2,1,0:L(7)", "0,1,2:T(2,2)"];
    for order in orders {
        let mut buffer =
            BufferryBuffer(manager.0.allocate(&shape(&format!("u16[2,3,4]{{{order}}}"))).unwrap());
        manager
            .0
            .to_device_into(Literal::array(&values, [2, 3, 4]).unwrap(), &mut buffer.0)
            .unwrap();
        let exported = Exported::new(&manager, &buffer, 0, None).unwrap();
        assert_eq!(
            exported.flags(),
            if order.contains('T') { FLAG_IS_COPIED } else { FLAG_READ_ONLY }
        );
        let DLTensor { data, strides, .. } = exported.tensor();
        let [a, b, c] = unsafe { *strides.cast::<[isize; 3]>() };
        let read = |at: isize| unsafe {
            *data.cast::<u16>().offset(at / 12 * a + at / 4 % 3 * b + at % 4 * c)
        };
        assert_eq!((0..24).map(read).collect::<Vec<_>>(), values, "{order}");
    }
}

#[test]
fn what_cannot_be_shared_is_copied_or_refused_by_name() {
    on_host_and_cuda(|manager| {
        let mut frozen = counting(manager, &shape("u8[3]"));
        frozen.0.freeze();
        let unshareable = [
            (counting(manager, &shape("f32[3,5]{1,0:T(2,2)}")), "tiled"),
            (counting(manager, &shape("s4[5]")), "padded"),
            (frozen, "read-only"),
        ];
        for (buffer, words) in unshareable {
            assert_refused(
                through_legacy(manager, &buffer, BUFFERRY_DLPACK_MUST_SHARE),
                BUFFERRY_UNSUPPORTED,
                words,
            );
            let copy = through_legacy(manager, &buffer, 0).unwrap();
            assert_ne!(address(&copy.0), address(&buffer.0));
            assert_same_value(manager, &copy, &buffer);
        }

        for (text, code, words) in [
            ("(u8[2])", BUFFERRY_UNSUPPORTED, "tuple"),
            ("token[]", BUFFERRY_UNSUPPORTED, "not an array"),
            ("u8[<=2]", BUFFERRY_UNSUPPORTED, "dynamic"),
            ("u1[8]{0:E(1)}", BUFFERRY_UNSUPPORTED, "no type for u1"),
            ("f6e3m2fn[2]", BUFFERRY_UNSUPPORTED, "f6e3m2fn elements are padded"),
            ("u8[2]", BUFFERRY_INVALID_STATE, "nothing has written"),
        ] {
            let buffer = BufferryBuffer(manager.0.allocate(&shape(text)).unwrap());
            assert_refused(through_legacy(manager, &buffer, 0), code, words);
        }
        let elsewhere = counting(&host(), &shape("u8[2]"));
        assert_refused(
            through_legacy(manager, &elsewhere, 0),
            BUFFERRY_INVALID_ARGUMENT,
            "belongs to",
        );
    });
}

#[test]
fn memory_that_dlpack_has_no_name_for_goes_out_through_the_cpu() {
    let (_, manager) = discrete(TransferOptions::default());
    let buffer = counting(&manager, &shape("u8[3]"));
    assert_refused(
        Exported::new(&manager, &buffer, 0, None),
        BUFFERRY_UNSUPPORTED,
        "no device type",
    );
    let copy = Exported::new(&manager, &buffer, BUFFERRY_DLPACK_ON_CPU, None).unwrap();
    assert_eq!(
        (copy.flags(), unsafe { *copy.tensor().data.cast::<[u8; 3]>() }),
        (FLAG_IS_COPIED, [0, 1, 2])
    );
}

#[test]
fn a_range_of_a_host_leaf_is_not_taken_for_device_memory() {
    on_cuda(|manager| {
        let (buffer, mut tensor) = (counting(manager, &shape("u8[9]{0:S(5)}")), ptr::null_mut());
        let part = BufferryPart {
            struct_size: size_of::<BufferryPart>(),
            byte_range: [4, 6].as_ptr(),
            ..unsafe { std::mem::zeroed() }
        };
        outcome(unsafe {
            bufferry_dlpack_export(Some(manager), Some(&buffer), &part, 0, None, Some(&mut tensor))
        })
        .unwrap();
        let exported = Exported(tensor);
        assert_eq!(exported.tensor().device.device_type, DEVICE_CUDA_HOST);
        assert_eq!(unsafe { *exported.tensor().data.cast::<[u8; 2]>() }, [4, 5]);
    });
}

#[test]
fn a_region_is_shared_unless_it_has_gaps() {
    on_host_and_cuda(|manager| {
        let buffer = counting(manager, &shape("u8[2,3]"));
        let export = |axis, flags| {
            let (struct_size, kind) = (size_of::<BufferryRegion>(), BUFFERRY_REGION_SLICE);
            let slice = BufferryRegion {
                struct_size,
                kind,
                axis,
                start: 1,
                end: 2,
                ..unsafe { std::mem::zeroed() }
            };
            let part = BufferryPart {
                struct_size: size_of::<BufferryPart>(),
                regions: &slice,
                region_count: 1,
                ..unsafe { std::mem::zeroed() }
            };
            let mut tensor = ptr::null_mut();
            outcome(unsafe {
                bufferry_dlpack_export(
                    Some(manager),
                    Some(&buffer),
                    &part,
                    flags,
                    None,
                    Some(&mut tensor),
                )
            })?;
            let back = Exported(tensor).import(manager, 0)?;
            Ok(manager.0.from_device(&back.0).unwrap().to_vec::<u8>(&[]).unwrap())
        };
        assert_eq!(export(0, BUFFERRY_DLPACK_MUST_SHARE).unwrap(), [3, 4, 5]);
        assert_eq!(export(1, 0).unwrap(), [1, 4]);
        assert_refused(export(1, BUFFERRY_DLPACK_MUST_SHARE), BUFFERRY_UNSUPPORTED, "not one run");
    });
}

#[test]
fn the_consumers_stream_waits_for_the_data_and_writers_for_that_stream() {
    on_host_and_cuda(|manager| {
        let [producer, consumer] =
            [(); 2].map(|()| manager.0.device().create_stream(Priority::Default).unwrap());
        let mut launch = manager.0.launch(&producer).unwrap();
        let output = launch.output(&shape("u8[]")).unwrap();
        let mut buffer = BufferryBuffer(launch.take_output(&output).unwrap());
        assert_refused(
            Exported::new(manager, &buffer, 0, Some(&consumer)),
            BUFFERRY_NOT_RECORDED,
            "launch",
        );
        let hold = producer.hold().unwrap();
        let fill = bufferry::Op::Fill { byte: 1, to: output.address(), len: 1 };
        unsafe { producer.submit(&Default::default(), &[fill]) }.unwrap();
        unsafe { launch.commit() }.unwrap();

        let exported = Exported::new(manager, &buffer, 0, Some(&consumer)).unwrap();
        let behind = consumer.record().unwrap();
        stand_in::settle();
        assert!(behind.status().is_none());
        hold.release();
        behind.wait().unwrap();

        let written = manager.0.to_device_into(Literal::scalar(&2u8), &mut buffer.0).unwrap();
        let hold = consumer.hold().unwrap();
        drop(exported);
        stand_in::settle();
        assert!(written.status().is_none(), "the consumer's kernel may still be reading");
        hold.release();
        written.wait().unwrap();
    });
}

#[test]
fn with_no_stream_an_export_gives_its_producers_failure() {
    let manager = host();
    let (buffer, mut producer) = manager.0.promise(&shape("u8[2]")).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            stand_in::settle();
            producer.fail([], "no data").unwrap();
        });
        assert_refused(
            Exported::new(&manager, &BufferryBuffer(buffer), 0, None),
            BUFFERRY_PRODUCER_FAILED,
            "no data",
        );
    });
}
