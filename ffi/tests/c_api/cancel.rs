//! Cancelling a transfer that a held device has begun. `tests/c` cancels those that have not.

use std::ptr;

use bufferry::TransferOptions;
use bufferry_ffi::c::*;

use crate::faults::{download, upload, with_literal};
use crate::{Released, assert_refused, discrete, made, outcome};

#[test]
fn a_large_upload_stops_between_chunks_and_fails_its_leaf() {
    let (backend, manager) = discrete(TransferOptions::default().staging_bytes(64 << 10));
    let mut source = vec![1; 1 << 20];
    let mut buffer = upload(&manager, &mut source).unwrap();
    buffer.0.definition_event().wait().unwrap();

    let enqueued = || backend.counters().calls(bufferry::testing::Call::Enqueue);
    let (hold, before, (released, user_data)) = (backend.hold_all(), enqueued(), Released::new());
    let done = with_literal(&mut source[..], |literal| {
        let (manager, to, release) = (Some(&manager), &raw mut buffer, Released::callback);
        made(|out| unsafe {
            bufferry_to_device_into(
                manager,
                literal,
                Some(release),
                user_data,
                to,
                ptr::null(),
                out,
            )
        })
    })
    .unwrap();
    crate::eventually(|| enqueued() > before);
    outcome(bufferry_event_cancel(Some(&done))).unwrap();
    hold.release();

    let ended = outcome(bufferry_event_wait(Some(&done), BUFFERRY_FOREVER));
    assert_refused(ended, BUFFERRY_CANCELLED, "cancelled");
    assert!(!released.wait());
    assert_refused(download(&manager, &buffer), BUFFERRY_CANCELLED, "cancelled");
}
