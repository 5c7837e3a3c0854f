//! Calls that block on a held device give up at their manager's deadline.

use bufferry::{Priority, TransferOptions};
use bufferry_ffi::c::*;

use crate::faults::{download, lend, upload};
use crate::tensor::{Exported, Memory, Offer};
use crate::{Outcome, assert_refused, discrete, made, on_cuda, on_host_and_cuda};

pub fn soon(manager: &BufferryManager) -> BufferryManager {
    made(|out| bufferry_manager_with_deadline(Some(manager), 5_000_000, out)).unwrap()
}

#[track_caller]
pub fn assert_timed_out<T>(outcome: Outcome<T>) {
    assert_refused(outcome, BUFFERRY_TIMED_OUT, "deadline");
}

#[test]
fn borrowed_transfers_time_out_and_lent_ones_take_no_notice() {
    let (backend, manager) = discrete(TransferOptions::default().staging_bytes(64 << 10));
    let (hold, limited, mut source) = (backend.hold_all(), soon(&manager), vec![1; 1 << 20]);
    assert_timed_out(upload(&limited, &mut source));
    let (buffer, released) = lend(&limited, &mut source);
    let buffer = buffer.unwrap();
    assert_timed_out(download(&limited, &buffer));
    hold.release();
    assert!(!released.wait());
    assert!(download(&manager, &buffer).unwrap() == source);
}

#[test]
fn an_import_that_copies_times_out_and_still_deletes_its_tensor() {
    on_host_and_cuda(|manager| {
        let stream = BufferryStream(manager.0.device().create_stream(Priority::Default).unwrap());
        for strides in [&[1], &[2]] {
            let memory = Memory::new(manager, 0);
            let (hold, tensor) = (stream.0.hold().unwrap(), memory.tensor(0, &[2], Some(strides)));
            let offer =
                Offer { stream: Some(&stream), ..Offer::new(tensor, BUFFERRY_DLPACK_MUST_COPY) };
            let (buffer, deleted) = offer.import(&soon(manager));
            assert_timed_out(buffer);
            hold.release();
            deleted.wait();
        }
    });
}

#[test]
fn an_export_times_out_and_keeps_no_hold() {
    on_host_and_cuda(|manager| {
        let (buffer, mut producer) = manager.0.promise(&crate::shape("u8[]")).unwrap();
        let mut buffer = BufferryBuffer(buffer);
        for flags in [BUFFERRY_DLPACK_MUST_SHARE, BUFFERRY_DLPACK_MUST_COPY] {
            assert_timed_out(Exported::new(&soon(manager), &buffer, flags, None));
        }
        producer.fill([], bufferry::Literal::scalar(&1u8)).unwrap();
        let overwrite = manager.0.to_device_into(bufferry::Literal::scalar(&2u8), &mut buffer.0);
        overwrite.unwrap().wait_deadline(std::time::Instant::now() + crate::PATIENCE).unwrap();
    });
}

#[test]
fn an_export_to_a_stream_times_out_behind_an_upload_that_is_still_being_issued() {
    on_cuda(|manager| {
        let options = TransferOptions::default().staging_bytes(64 << 10);
        let device = manager.0.device();
        let manager = BufferryManager(
            bufferry::TransferManager::with_options(device.clone(), options).unwrap(),
        );
        let (stream, mut source) =
            (device.create_stream(Priority::Default).unwrap(), vec![1; 1 << 20]);
        let hold = stand_in::hold();
        let (buffer, released) = lend(&manager, &mut source);
        assert_timed_out(Exported::new(&soon(&manager), &buffer.unwrap(), 0, Some(&stream)));
        drop(hold);
        released.wait();
    });
}
