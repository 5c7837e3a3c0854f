//! Bound transfers on a driver that fails. `tests/c` replays them in graphs.

use std::ptr;

use bufferry::Priority;
use bufferry_ffi::c::*;

use crate::{assert_refused, made, on_cuda, outcome, shape};

#[test]
fn a_refused_copy_fails_its_enqueue_and_a_late_fault_the_read() {
    on_cuda(|manager| {
        let stream = BufferryStream(manager.0.device().create_stream(Priority::Default).unwrap());
        let (shape, raw, mut got) = (shape("u8[4]"), stream.0.raw().0, [9u8; 4]);
        let buffer = BufferryBuffer(manager.0.allocate_zeroed(&shape).unwrap());
        buffer.0.definition_event().wait().unwrap();
        let prepared = BufferryPrepared(manager.0.prepare(&shape, &shape).unwrap());
        let (from, whole) = (Some(&buffer), ptr::null());
        let mut download =
            made(|out| unsafe { bufferry_bind_download(Some(&prepared), from, whole, out) })
                .unwrap();
        let mut launch =
            made(|out| bufferry_launch_begin(Some(manager), Some(&stream), out)).unwrap();
        outcome(unsafe {
            bufferry_launch_replay_download(
                Some(&mut launch),
                Some(&mut download),
                from,
                whole,
                None,
            )
        })
        .unwrap();

        let enqueue = || outcome(unsafe { bufferry_bound_download_enqueue(Some(&download), raw) });
        stand_in::fail("cuMemcpyDtoHAsync", 1, stand_in::code::INVALID_VALUE);
        assert_refused(enqueue(), BUFFERRY_DEVICE_FAILED, "cuMemcpyDtoHAsync");

        let hold = stand_in::hold();
        stand_in::fail_copy_late(1);
        enqueue().unwrap();
        outcome(unsafe { bufferry_launch_commit(Some(&mut launch)) }).unwrap();
        drop(hold);
        let read =
            unsafe { bufferry_bound_download_read(Some(&download), &got.as_mut_ptr().cast()) };
        assert_refused(outcome(read), BUFFERRY_DEVICE_LOST, "");
        assert_eq!(got, [9; 4]);
    });
}
