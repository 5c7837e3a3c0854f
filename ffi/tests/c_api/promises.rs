//! Producers and scopes, with streams held and copies made to fail.

use std::ffi::c_void;
use std::sync::mpsc::channel;
use std::{ptr, thread};

use bufferry::testing::Call;
use bufferry::{FaultKind, TransferOptions};
use bufferry_ffi::c::*;

use crate::faults::{download, with_literal};
use crate::{Outcome, PATIENCE, Released, assert_refused, discrete, made, outcome, shape};

const LARGE: usize = 1 << 20;

fn promise(manager: &BufferryManager, size: usize) -> (BufferryBuffer, BufferryProducer) {
    let (shape, mut producer) = (BufferryShape(shape(&format!("u8[{size}]"))), ptr::null_mut());
    let buffer =
        made(|out| bufferry_promise(Some(manager), Some(&shape), out, Some(&mut producer)));
    (buffer.unwrap(), *unsafe { Box::from_raw(producer) })
}

fn write(
    producer: &mut BufferryProducer,
    offset: usize,
    bytes: &[u8],
    released: Option<*mut c_void>,
) -> Outcome<()> {
    let (release, user_data) =
        (released.map(|_| Released::callback as _), released.unwrap_or_default());
    let (data, size) = (bytes.as_ptr().cast(), bytes.len());
    outcome(unsafe {
        bufferry_producer_write(
            Some(producer),
            ptr::null(),
            0,
            offset,
            data,
            size,
            release,
            user_data,
            None,
        )
    })
}

fn finish(mut producer: BufferryProducer) {
    outcome(unsafe { bufferry_producer_finish(Some(&mut producer), ptr::null(), 0) }).unwrap();
}

#[test]
fn a_pinned_chunk_is_released_and_its_leaf_ready_only_after_its_dma() {
    let (backend, manager) = discrete(TransferOptions::default());
    let mut pinned = manager.0.pinned_literal(&shape("u8[1048576]")).unwrap();
    let ((buffer, mut producer), (released, data)) = (promise(&manager, LARGE), Released::new());
    let (hold, bytes) = (backend.hold_all(), pinned.slice_mut(&[]).unwrap());
    bytes.fill(7);
    write(&mut producer, 0, bytes, Some(data)).unwrap();
    finish(producer);
    released.assert_not_yet();
    assert!(buffer.0.definition_event().status().is_none());
    hold.release();
    assert!(!released.wait());
    assert!(download(&manager, &buffer).unwrap() == vec![7; LARGE]);
}

#[test]
fn one_chunk_that_fails_late_fails_its_leaf() {
    let (backend, manager) = discrete(TransferOptions::default());
    let ((buffer, mut producer), hold) = (promise(&manager, 4), backend.hold_all());
    backend.inject(Call::Execute, 1, FaultKind::Failed);
    write(&mut producer, 0, &[1, 2], None).unwrap();
    write(&mut producer, 2, &[3, 4], None).unwrap();
    finish(producer);
    hold.release();
    assert_refused(download(&manager, &buffer), BUFFERRY_DEVICE_FAILED, "");
}

#[test]
fn a_producers_deadline_ends_a_write_that_waits_for_staging() {
    let (backend, manager) = discrete(TransferOptions::default().staging_bytes(64 << 10));
    let ((_buffer, mut producer), _hold) = (promise(&manager, LARGE), backend.hold_all());
    outcome(bufferry_producer_set_deadline(Some(&mut producer), 1_000_000)).unwrap();
    assert_refused(write(&mut producer, 0, &vec![1; LARGE], None), BUFFERRY_TIMED_OUT, "");
}

fn scope(manager: &BufferryManager, mut body: &mut dyn FnMut(&BufferryScope)) -> Outcome<()> {
    unsafe extern "C" fn run(
        body: *mut c_void,
        scope: *const BufferryScope,
    ) -> Option<Box<BufferryError>> {
        unsafe { (*body.cast::<&mut dyn FnMut(&BufferryScope)>())(&*scope) };
        None
    }
    let body = (&raw mut body).cast();
    outcome(unsafe { bufferry_scope(Some(manager), c"step".as_ptr(), Some(run), body) })
}

fn upload_in(scope: &BufferryScope, bytes: &mut [u8]) -> BufferryBuffer {
    let upload =
        |literal| made(|out| unsafe { bufferry_scope_to_device(Some(scope), literal, out) });
    with_literal(bytes, upload).unwrap()
}

#[test]
fn a_scopes_upload_never_blocks_and_its_end_waits_for_the_device() {
    let (backend, manager) = discrete(TransferOptions::default().staging_bytes(64 << 10));
    let (hold, (uploaded, has_uploaded)) = (backend.hold_all(), channel());
    thread::scope(|threads| {
        let step = threads.spawn(|| {
            let mut source = vec![1; LARGE];
            scope(&manager, &mut |scope| uploaded.send(upload_in(scope, &mut source)).unwrap())
                .unwrap();
            source.fill(2);
        });
        let buffer = has_uploaded.recv_timeout(PATIENCE);
        stand_in::settle();
        let has_ended = step.is_finished();
        hold.release();
        assert!(!has_ended);
        assert!(download(&manager, &buffer.unwrap()).unwrap() == vec![1; LARGE]);
    });
}

#[test]
fn a_scope_reports_the_failure_of_a_copy_whose_buffer_has_gone() {
    for (kind, code) in
        [(FaultKind::Failed, BUFFERRY_DEVICE_FAILED), (FaultKind::Lost, BUFFERRY_DEVICE_LOST)]
    {
        let ((backend, manager), mut source) = (discrete(TransferOptions::default()), [1; 100]);
        backend.inject(Call::Execute, 1, kind);
        assert_refused(scope(&manager, &mut |scope| drop(upload_in(scope, &mut source))), code, "");
    }
}

#[test]
fn a_callback_may_not_wait_for_a_promised_buffer_to_be_recorded() {
    let (_, manager) = discrete(TransferOptions::default());
    let ((mut buffer, _producer), (sender, receiver)) = (promise(&manager, 1), channel());
    manager.0.allocate_zeroed(&shape("u8[]")).unwrap().definition_event().on_ready(move |_| {
        let waited =
            unsafe { bufferry_buffer_wait_recorded(&mut buffer, ptr::null(), BUFFERRY_FOREVER) };
        sender.send(outcome(waited)).unwrap();
    });
    assert_refused(receiver.recv_timeout(PATIENCE).unwrap(), BUFFERRY_WOULD_DEADLOCK, "");
}
