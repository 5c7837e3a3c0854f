//! Whose stream a DLPack exchange follows on CUDA, and for how long it needs it.

use bufferry::{Address, Literal, Op, Priority, RawStream, Stream};
use bufferry_ffi::c::*;
use bufferry_ffi::dlpack::*;

use crate::tensor::{Exported, Memory, Offer, counting};
use crate::{assert_refused, made, on_cuda, on_host_and_cuda, shape};

fn legacy_stream(manager: &BufferryManager) -> Stream {
    unsafe { manager.0.device().adopt_stream(RawStream(1)) }.unwrap()
}

/// Deletes a tensor of `buffer`, whose next write must then wait for `finish`.
#[track_caller]
fn assert_outlasts(
    manager: &BufferryManager,
    buffer: &mut BufferryBuffer,
    exported: Exported,
    finish: impl FnOnce(),
) {
    drop(exported);
    let written = manager.0.to_device_into(Literal::scalar(&2u8), &mut buffer.0).unwrap();
    stand_in::settle();
    assert!(written.status().is_none(), "the consumer's kernel may still be reading");
    finish();
    written.wait().unwrap();
}

#[test]
fn an_import_with_no_stream_follows_the_legacy_default_stream() {
    on_cuda(|manager| {
        for device_type in [DEVICE_CUDA, DEVICE_CUDA_MANAGED] {
            let (memory, legacy) = (Memory::new(manager, 0), legacy_stream(manager));
            let device = DLDevice { device_type, device_id: 0 };
            let tensor = DLTensor { device, ..memory.tensor(0, &[2], None) };
            let hold = legacy.hold().unwrap();
            let fill = Op::Fill { byte: 1, to: Address(tensor.data as u64), len: 4 };
            unsafe { legacy.submit(&Default::default(), &[fill]) }.unwrap();

            let buffer = Offer::new(tensor, BUFFERRY_DLPACK_MUST_SHARE).import(manager).0.unwrap();
            let download = manager.0.from_device_async(&buffer);
            stand_in::settle();
            hold.release();
            assert_eq!(download.wait().unwrap().to_vec::<u16>(&[]).unwrap(), [0x101; 2]);
        }
    });
}

#[test]
fn ordinary_host_memory_waits_for_no_stream() {
    on_cuda(|manager| {
        let memory = Memory::new(manager, bufferry::UNPINNED_HOST_SPACE);
        let _hold = legacy_stream(manager).hold().unwrap();
        let buffer = Offer::new(memory.tensor(0, &[2], None), 0).import(manager).0.unwrap();
        assert!(matches!(buffer.definition_event().status(), Some(Ok(()))));
    });
}

#[test]
fn an_export_with_no_stream_outlasts_the_legacy_default_streams_work() {
    on_cuda(|manager| {
        let mut buffer = counting(manager, &shape("u8[]"));
        let exported = Exported::new(manager, &buffer, 0, None).unwrap();
        let hold = legacy_stream(manager).hold().unwrap();
        assert_outlasts(manager, &mut buffer, exported, || hold.release());
    });
}

#[test]
fn the_consumers_stream_may_be_destroyed_before_the_deleter_runs() {
    on_cuda(|manager| {
        let device = manager.0.device();
        let mut buffer = counting(manager, &shape("u8[]"));
        let consumer = device.create_stream(Priority::Default).unwrap();
        let lent = unsafe { device.adopt_stream(consumer.raw()) }.unwrap();
        let exported = Exported::new(manager, &buffer, 0, Some(&lent)).unwrap();

        let (finish, kernel) = std::sync::mpsc::channel::<()>();
        consumer.run_on_host(&Default::default(), move || _ = kernel.recv()).unwrap();
        let live = stand_in::counters().live.streams;
        drop((lent, consumer));
        assert_eq!(stand_in::counters().live.streams, live - 1);
        assert_outlasts(manager, &mut buffer, exported, || drop(finish));
    });
}

#[test]
fn a_stream_of_the_librarys_spares_the_wait_for_the_whole_device() {
    on_cuda(|manager| {
        let device = BufferryDevice::from(manager.0.device().clone());
        let consumer = made(|out| bufferry_stream_new(Some(&device), 0, out)).unwrap();
        let mut buffer = counting(manager, &shape("u8[]"));
        let exported = Exported::new(manager, &buffer, 0, Some(&consumer.0)).unwrap();
        let _unrelated = legacy_stream(manager).hold().unwrap();
        let hold = consumer.0.hold().unwrap();
        bufferry_stream_free(Some(Box::new(consumer)));
        assert_outlasts(manager, &mut buffer, exported, || hold.release());
    });
}

#[test]
fn a_deleter_that_cannot_record_still_outlasts_the_consumers_work() {
    on_cuda(|manager| {
        let mut buffer = counting(manager, &shape("u8[]"));
        let exported = Exported::new(manager, &buffer, 0, None).unwrap();
        let hold = legacy_stream(manager).hold().unwrap();
        stand_in::fail("cuStreamGetCtx", 1, stand_in::code::INVALID_VALUE);
        assert_outlasts(manager, &mut buffer, exported, || hold.release());
    });
}

#[test]
fn a_deleter_waits_out_a_capture_that_blocks_the_legacy_stream() {
    const STREAM_CAPTURE_IMPLICIT: u32 = 906;
    on_cuda(|manager| {
        // The capture is met as the stream is adopted, or as its work is recorded.
        for first in [1, 2] {
            let mut buffer = counting(manager, &shape("u8[]"));
            let exported = Exported::new(manager, &buffer, 0, None).unwrap();
            let hold = legacy_stream(manager).hold().unwrap();
            for nth in first..first + 4 {
                stand_in::fail("cuStreamIsCapturing", nth, STREAM_CAPTURE_IMPLICIT);
            }
            assert_outlasts(manager, &mut buffer, exported, || hold.release());
        }
        assert_eq!(stand_in::counters().calls("cuCtxSynchronize"), 0);
    });
}

#[test]
fn no_stream_is_given_data_that_has_failed() {
    on_host_and_cuda(|manager| {
        let consumer = manager.0.device().create_stream(Priority::Default).unwrap();
        let (buffer, mut producer) = manager.0.promise(&shape("u8[2]")).unwrap();
        producer.fail([], "no data").unwrap();
        let buffer = BufferryBuffer(buffer);
        for flags in [0, BUFFERRY_DLPACK_MUST_COPY] {
            let exported = Exported::new(manager, &buffer, flags, Some(&consumer));
            assert_refused(exported, BUFFERRY_PRODUCER_FAILED, "no data");
        }
    });
}
