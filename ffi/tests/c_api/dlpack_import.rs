//! Tensors come in: shared where they can be, copied or refused by name where not, and always deleted once.

use std::ptr;

use bufferry::{
    Device, DeviceOptions, Error, Literal, MemoryKind, Operation, Platform, Priority, Route,
    TransferManager, TransferOptions,
};
use bufferry_ffi::c::*;
use bufferry_ffi::dlpack::*;

use crate::tensor::{Memory, Offer, U16, address};
use crate::{assert_refused, discrete, host, on_cuda, on_host_and_cuda};

const SPACES: [u32; 3] = [0, bufferry::PINNED_HOST_SPACE, bufferry::UNPINNED_HOST_SPACE];

/// The first element, the sizes, the strides, and whether that is dense.
type View = (u64, &'static [i64], Option<&'static [i64]>, bool);

const VIEWS: &[View] = &[
    (5, &[], None, true),
    (3, &[2, 3, 4], None, true),
    (0, &[2, 3, 4], Some(&[12, 4, 1]), true),
    (1, &[2, 3, 4], Some(&[1, 2, 6]), true),
    (0, &[2, 3, 4], Some(&[3, 1, 6]), true),
    (0, &[1, 4, 1], Some(&[i64::MAX, 1, i64::MIN]), true),
    (0, &[3, 1, 2], Some(&[1, 0, 3]), true),
    (2, &[3, 4], Some(&[10, 1]), false),
    (0, &[5, 1], Some(&[7, i64::MIN]), false),
    (63, &[64], Some(&[-1]), false),
    (20, &[3, 4], Some(&[-8, 2]), false),
    (9, &[3, 4], Some(&[0, 1]), false),
    (0, &[3, 3], Some(&[1, 1]), false),
];

/// Each element holds its own position in the producer's memory.
fn positions(&(first, sizes, strides, _): &View) -> Vec<u16> {
    let position = |mut element: i64| {
        let Some(strides) = strides else { return element };
        let steps = sizes.iter().zip(strides).rev().map(|(size, stride)| {
            let index = element % size;
            element /= size;
            index * stride
        });
        steps.sum()
    };
    (0..sizes.iter().product()).map(|element| (first as i64 + position(element)) as u16).collect()
}

#[test]
fn every_view_of_every_memory_keeps_its_values() {
    on_host_and_cuda(|manager| {
        let all_flags = [0, BUFFERRY_DLPACK_MUST_SHARE, BUFFERRY_DLPACK_MUST_COPY];
        for (space, flags) in
            SPACES.into_iter().flat_map(|space| all_flags.map(|flags| (space, flags)))
        {
            let memory = Memory::new(manager, space);
            for view @ &(first, sizes, strides, is_dense) in VIEWS {
                let tensor = memory.tensor(first, sizes, strides);
                let (buffer, deleted) = Offer::new(tensor, flags).import(manager);
                if flags == BUFFERRY_DLPACK_MUST_SHARE && !is_dense {
                    assert_refused(
                        buffer,
                        BUFFERRY_UNSUPPORTED,
                        &format!("strides {:?}", strides.unwrap()),
                    );
                    deleted.wait();
                    continue;
                }
                let (buffer, is_shared) =
                    (buffer.unwrap(), is_dense && flags != BUFFERRY_DLPACK_MUST_COPY);
                let values = manager.0.from_device(&buffer).unwrap().to_vec::<u16>(&[]).unwrap();
                assert_eq!(values, positions(view), "{view:?} in space {space}");
                assert_eq!(
                    address(&buffer) == tensor.data as u64 + 2 * first,
                    is_shared,
                    "{view:?}"
                );
                let wanted_space =
                    if manager.0.device().info().host_addressable { 0 } else { space };
                assert_eq!(
                    buffer.shape().as_array().unwrap().layout().memory_space(),
                    wanted_space
                );
                // A copy lets go of the tensor while it lives, and a shared buffer only afterwards.
                let _copy = (!is_shared).then_some(buffer);
                deleted.wait();
            }
        }
    });
}

#[test]
fn a_strided_tensor_passes_through_the_host_only_without_kernels() {
    const COLUMNS: &View = &(60, &[4, 16], Some(&[1, -4]), false);
    let nibbles = DLDataType { bits: 4, ..U16 };
    on_cuda(|_| {
        for has_kernels in [true, false] {
            let options = DeviceOptions::default().kernels(has_kernels);
            let device = Device::new(Platform::Cuda.backend(0).unwrap(), options);
            let [manager, reader] =
                [(); 2].map(|()| BufferryManager(TransferManager::new(device.clone())));
            let memory = Memory::new(&reader, 0);
            let import = |tensor| {
                let offer =
                    Offer { tensor_flags: FLAG_IS_SUBBYTE_TYPE_PADDED, ..Offer::new(tensor, 0) };
                reader.0.from_device(&offer.import(&manager).0.unwrap()).unwrap()
            };
            let sent = |route| manager.0.stats().traffic(Operation::DeviceToDevice, route).bytes;

            let columns = memory.tensor(COLUMNS.0, COLUMNS.1, COLUMNS.2);
            assert_eq!(import(columns).to_vec::<u16>(&[]).unwrap(), positions(COLUMNS));
            let misaligned = DLTensor { byte_offset: 1, ..memory.tensor(0, &[16], Some(&[2])) };
            let odd = Vec::from_iter((0..16).map(|at| (2 * at + 1) << 8));
            assert_eq!(import(misaligned).to_vec::<u16>(&[]).unwrap(), odd);
            let padded = DLTensor { dtype: nibbles, ..memory.tensor(0, &[16], Some(&[2])) };
            assert_eq!(import(padded).to_vec::<u8>(&[]).unwrap(), Vec::from_iter(0..16));
            assert_eq!(sent(Route::Kernel), if has_kernels { 128 + 32 + 16 } else { 0 });

            for view @ &(first, sizes, strides, _) in VIEWS {
                let values = import(memory.tensor(first, sizes, strides)).to_vec::<u16>(&[]);
                assert_eq!(values.unwrap(), positions(view), "{view:?}");
            }
            let crossed = [Operation::FromDevice, Operation::ToDevice]
                .map(|operation| manager.0.stats().total(operation).bytes > 0);
            assert_eq!((crossed, sent(Route::Relayed)), ([!has_kernels; 2], 0));
        }
    });
}

#[test]
fn a_tensor_moves_to_the_memory_that_is_asked_for() {
    on_cuda(|manager| {
        let targets = [
            (BUFFERRY_DLPACK_ON_DEVICE, MemoryKind::Device),
            (BUFFERRY_DLPACK_ON_CPU, MemoryKind::UnpinnedHost),
        ];
        for (space, (flag, kind)) in
            SPACES.into_iter().flat_map(|space| targets.map(|target| (space, target)))
        {
            let memory = Memory::new(manager, space);
            for view @ &(first, sizes, strides, _) in VIEWS {
                let buffer = Offer::new(memory.tensor(first, sizes, strides), flag)
                    .import(manager)
                    .0
                    .unwrap();
                assert_eq!(buffer.as_view().memory_kinds().next(), Some(kind));
                assert_eq!(
                    manager.0.from_device(&buffer).unwrap().to_vec::<u16>(&[]).unwrap(),
                    positions(view)
                );
            }
            let shared =
                Offer::new(memory.tensor(0, &[4], None), flag | BUFFERRY_DLPACK_MUST_SHARE)
                    .import(manager)
                    .0;
            match (space == 0) == (kind == MemoryKind::Device) {
                true => drop(shared.unwrap()),
                false => assert_refused(shared, BUFFERRY_UNSUPPORTED, "is wanted in"),
            }
        }
    });
}

#[test]
fn a_copy_has_read_the_tensor_when_the_call_returns() {
    let (_, manager) = discrete(TransferOptions::default());
    for strides in [&[1], &[2]] {
        let mut numbers = vec![7u16; 1 << 20];
        let memory = Memory::new(&host(), 0);
        let tensor = DLTensor {
            data: numbers.as_mut_ptr().cast(),
            ..memory.tensor(0, &[1 << 19], Some(strides))
        };
        let buffer = Offer::new(tensor, BUFFERRY_DLPACK_ON_DEVICE).import(&manager).0.unwrap();
        numbers.fill(0);
        assert!(
            manager.0.from_device(&buffer).unwrap().to_vec::<u16>(&[]).unwrap() == vec![7; 1 << 19]
        );
    }
}

#[test]
fn a_misaligned_tensor_is_copied() {
    let manager = host();
    let memory = Memory::new(&manager, 0);
    let tensor = DLTensor { byte_offset: 1, ..memory.tensor(0, &[2], None) };
    let buffer = Offer::new(tensor, 0).import(&manager).0.unwrap();
    assert_eq!(manager.0.from_device(&buffer).unwrap().to_vec::<u16>(&[]).unwrap(), [0x100, 0x200]);
    assert_eq!(address(&buffer) % 64, 0);
    let shared = Offer::new(tensor, BUFFERRY_DLPACK_MUST_SHARE).import(&manager).0;
    assert_refused(shared, BUFFERRY_UNSUPPORTED, "not aligned for u16");
}

#[test]
fn small_elements_are_packed_low_bits_first_unless_flagged() {
    let (manager, mut bytes) = (host(), [0x21u8, 0x03, 0x04]);
    let memory = Memory::new(&manager, 0);
    let nibbles = DLDataType { bits: 4, ..U16 };
    let tensor = DLTensor {
        data: bytes.as_mut_ptr().cast(),
        dtype: nibbles,
        ..memory.tensor(0, &[3], None)
    };
    for (tensor_flags, values) in [(0, [1, 2, 3]), (FLAG_IS_SUBBYTE_TYPE_PADDED, [1, 3, 4])] {
        let offer = Offer { tensor_flags, ..Offer::new(tensor, BUFFERRY_DLPACK_MUST_SHARE) };
        let buffer = offer.import(&manager).0.unwrap();
        assert_eq!(manager.0.from_device(&buffer).unwrap().to_vec::<u8>(&[]).unwrap(), values);
    }
}

#[test]
fn pairs_of_fp4_values_lie_along_the_contiguous_dimension() {
    let (manager, mut bytes) = (host(), [0x21u8, 0x43, 0x65, 0x87, 0xa9, 0xcb]);
    let (memory, data) = (Memory::new(&manager, 0), bytes.as_mut_ptr().cast());
    let pairs = |sizes, strides| {
        let dtype = DLDataType { code: 17, bits: 4, lanes: 2 };
        Offer::new(DLTensor { data, dtype, ..memory.tensor(0, sizes, strides) }, 0)
    };
    let rows: Vec<u8> = (1..=12).collect();
    let columns = [1, 7, 2, 8, 3, 9, 4, 10, 5, 11, 6, 12];
    for (offer, layout, values) in [
        (pairs(&[], None), "[2]{0:", &rows[..2]),
        (pairs(&[2, 3], None), "[2,6]{1,0:", &rows),
        (pairs(&[2, 3], Some(&[3, 1])), "[2,6]{1,0:", &rows),
        (pairs(&[6, 1], Some(&[1, 1])), "[6,2]{1,0:", &rows),
        (pairs(&[3, 2], Some(&[1, 3])), "[6,2]{0,1:", &columns),
        (pairs(&[6, 1], Some(&[1, 6])), "[12,1]{1,0:", &rows),
    ] {
        let buffer = offer.import(&manager).0.unwrap();
        assert_eq!(buffer.shape().to_string(), format!("f4e2m1fn{layout}E(4)}}"));
        assert_eq!(address(&buffer), data as u64);
        let got = manager.0.from_device(&buffer).unwrap();
        assert_eq!(got.to_vec::<u8>(&[]).unwrap(), values, "{layout}");
    }

    let padded = Offer { tensor_flags: FLAG_IS_SUBBYTE_TYPE_PADDED, ..pairs(&[2], None) };
    for (offer, code, words) in [
        (padded, BUFFERRY_UNSUPPORTED, "padded"),
        (pairs(&[2], Some(&[2])), BUFFERRY_UNSUPPORTED, "strides [2]"),
        (pairs(&[2, 2], Some(&[3, 1])), BUFFERRY_UNSUPPORTED, "not those of a dense array"),
        (pairs(&[i64::MAX], None), BUFFERRY_INVALID_ARGUMENT, "overflow"),
        (pairs(&[2, 2], Some(&[i64::MAX, 1])), BUFFERRY_UNSUPPORTED, "dense"),
    ] {
        assert_refused(offer.import(&manager).0, code, words);
    }
}

#[test]
fn an_empty_tensor_needs_no_memory() {
    on_host_and_cuda(|manager| {
        let memory = Memory::new(manager, 0);
        for flags in [BUFFERRY_DLPACK_MUST_SHARE, BUFFERRY_DLPACK_MUST_COPY] {
            let tensor = DLTensor {
                data: ptr::null_mut(),
                ..memory.tensor(0, &[2, 0, 3], Some(&[-9, 0, i64::MAX]))
            };
            let (buffer, deleted) = Offer::new(tensor, flags).import(manager);
            assert_eq!(
                manager.0.from_device(&buffer.unwrap()).unwrap().shape().to_string(),
                "u16[2,0,3]{2,1,0}"
            );
            deleted.wait();
        }
    });
}

#[test]
fn what_cannot_be_read_is_refused_by_name_and_deleted() {
    on_host_and_cuda(|manager| {
        let memory = Memory::new(manager, 0);
        let good = memory.tensor(0, &[2, 2], None);
        let typed =
            |code, bits, lanes| DLTensor { dtype: DLDataType { code, bits, lanes }, ..good };
        let placed = |device_type, device_id| DLTensor {
            device: DLDevice { device_type, device_id },
            ..good
        };
        let unsupported = [
            (typed(2, 32, 4), "kDLFloat (2) with 32 bits and 4 lanes"),
            (typed(2, 128, 1), "128 bits"),
            (typed(3, 64, 1), "kDLOpaqueHandle"),
            (typed(1, 1, 1), "kDLUInt (1) with 1 bits"),
            (typed(200, 8, 1), "an unknown code (200)"),
            (typed(15, 6, 1), "f6e2m3fn elements can be padded"),
            (
                DLTensor {
                    dtype: DLDataType { bits: 4, ..U16 },
                    ..memory.tensor(0, &[2], Some(&[2]))
                },
                "packed u4",
            ),
            (placed(DEVICE_CUDA, 1), "device 1 of kDLCUDA"),
            (placed(DEVICE_CUDA_MANAGED, 1), "device 1 of kDLCUDAManaged"),
            (placed(10, 0), "kDLROCM"),
            (placed(-1, 0), "an unknown device type"),
        ];
        let malformed = [
            (DLTensor { ndim: -1, ..good }, "ndim is -1"),
            (DLTensor { ndim: 65, ..good }, "ndim is 65"),
            (DLTensor { shape: ptr::null_mut(), ..good }, "shape is null"),
            (DLTensor { data: ptr::null_mut(), ..good }, "data is null"),
            (DLTensor { byte_offset: u64::MAX, ..good }, "byte_offset"),
            (memory.tensor(0, &[2, -2], None), "negative size"),
            (
                DLTensor {
                    dtype: typed(2, 64, 1).dtype,
                    ..memory.tensor(0, &[1 << 31, 1 << 30], None)
                },
                "overflows",
            ),
            (memory.tensor(0, &[2], Some(&[i64::MAX])), "outside memory"),
            (memory.tensor(0, &[2], Some(&[-(1 << 61)])), "outside memory"),
            (memory.tensor(0, &[9], Some(&[1 << 60])), "outside memory"),
        ];
        let future = Offer { version: DLPackVersion { major: 2, minor: 0 }, ..Offer::new(good, 0) };
        let offers = [(future, BUFFERRY_UNSUPPORTED, "DLPack 2.0")]
            .into_iter()
            .chain(
                unsupported
                    .map(|(tensor, words)| (Offer::new(tensor, 0), BUFFERRY_UNSUPPORTED, words)),
            )
            .chain(
                malformed.map(|(tensor, words)| {
                    (Offer::new(tensor, 0), BUFFERRY_INVALID_ARGUMENT, words)
                }),
            );
        for (offer, code, words) in offers {
            let (buffer, deleted) = offer.import(manager);
            assert_refused(buffer, code, words);
            deleted.wait();
        }

        // A broadcast may describe more than any machine holds.
        let (buffer, deleted) =
            Offer::new(memory.tensor(0, &[1 << 50], Some(&[0])), 0).import(manager);
        assert_refused(buffer, BUFFERRY_OUT_OF_MEMORY, "out of device memory");
        deleted.wait();
    });
}

#[test]
fn a_read_only_tensor_is_never_written_but_its_copy_may_be() {
    let manager = host();
    let (memory, stream) =
        (Memory::new(&manager, 0), manager.0.device().create_stream(Priority::Default).unwrap());
    let import = |flags| {
        let offer = Offer {
            tensor_flags: FLAG_READ_ONLY,
            ..Offer::new(memory.tensor(0, &[], None), flags)
        };
        offer.import(&manager).0.unwrap()
    };
    let (mut shared, mut copy) = (import(0), import(BUFFERRY_DLPACK_MUST_COPY));
    assert_ne!(address(&import(BUFFERRY_DLPACK_WRITABLE)), address(&shared));
    let refusals = [
        manager.0.to_device_into(Literal::scalar(&9u16), &mut shared).map(drop),
        manager.0.copy(&copy).over(&manager.0, &mut shared).map(drop),
        manager.0.launch(&stream).unwrap().donate(&mut shared).map(drop),
        manager.0.to_device_into(Literal::scalar(&9u16), &mut shared.take([]).unwrap()).map(drop),
    ];
    assert!(
        refusals.iter().all(|refusal| matches!(refusal, Err(Error::ReadOnly { .. }))),
        "{refusals:?}"
    );
    manager.0.to_device_into(Literal::scalar(&9u16), &mut copy).unwrap();
}

#[test]
fn readers_wait_for_the_producers_stream_and_the_deleter_for_the_readers() {
    on_host_and_cuda(|manager| {
        let memory = Memory::new(manager, 0);
        let stream = BufferryStream(manager.0.device().create_stream(Priority::Default).unwrap());
        let (hold, tensor) = (stream.0.hold().unwrap(), memory.tensor(0, &[2], None));
        let fill =
            bufferry::Op::Fill { byte: 1, to: bufferry::Address(tensor.data as u64), len: 4 };
        unsafe { stream.0.submit(&Default::default(), &[fill]) }.unwrap();

        let (buffer, deleted) =
            Offer { stream: Some(&stream), ..Offer::new(tensor, 0) }.import(manager);
        let download = manager.0.from_device_async(&buffer.unwrap());
        deleted.assert_not_yet();
        assert!(download.status().is_none());
        hold.release();
        assert_eq!(download.wait().unwrap().to_vec::<u16>(&[]).unwrap(), [0x101; 2]);
        deleted.wait();
    });
}

#[test]
fn a_copy_waits_for_the_producers_stream() {
    on_host_and_cuda(|manager| {
        let stream = BufferryStream(manager.0.device().create_stream(Priority::Default).unwrap());
        for strides in [&[1], &[2]] {
            let memory = Memory::new(manager, 0);
            let tensor = memory.tensor(0, &[2], Some(strides));
            let fill =
                bufferry::Op::Fill { byte: 1, to: bufferry::Address(tensor.data as u64), len: 8 };
            stream.0.run_on_host(&Default::default(), stand_in::settle).unwrap();
            unsafe { stream.0.submit(&Default::default(), &[fill]) }.unwrap();
            let offer =
                Offer { stream: Some(&stream), ..Offer::new(tensor, BUFFERRY_DLPACK_MUST_COPY) };
            let buffer = offer.import(manager).0.unwrap();
            assert_eq!(
                manager.0.from_device(&buffer).unwrap().to_vec::<u16>(&[]).unwrap(),
                [0x101; 2]
            );
        }
    });
}
