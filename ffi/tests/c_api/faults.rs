//! Lending host memory through C, with streams held and calls made to fail.

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::channel;
use std::{ptr, thread};

use bufferry::testing::Call;
use bufferry::{
    FaultKind, Literal, Operation, PrimitiveType, Priority, Route, Shape, TransferManager,
    TransferOptions,
};
use bufferry_ffi::c::*;

use crate::{Outcome, PATIENCE, Released, assert_refused, discrete, host, made, outcome, shape};

/// Calls `call` with a `u8` literal over `bytes`.
pub fn with_literal<R>(bytes: *mut [u8], call: impl FnOnce(*const BufferryLiteral) -> R) -> R {
    let shape = BufferryShape(Shape::array(PrimitiveType::U8, [bytes.len()]).unwrap());
    let leaf = BufferryLeaf {
        struct_size: size_of::<BufferryLeaf>(),
        data: bytes.cast(),
        size: bytes.len(),
        ..unsafe { std::mem::zeroed() }
    };
    call(&BufferryLiteral {
        struct_size: size_of::<BufferryLiteral>(),
        shape: &shape,
        leaves: &leaf,
        leaf_count: 1,
        ..unsafe { std::mem::zeroed() }
    })
}

pub fn upload(manager: &BufferryManager, bytes: &mut [u8]) -> Outcome<BufferryBuffer> {
    with_literal(bytes, |literal| {
        made(|out| unsafe {
            bufferry_to_device(Some(manager), literal, None, ptr::null_mut(), out)
        })
    })
}

pub fn lend(manager: &BufferryManager, bytes: &mut [u8]) -> (Outcome<BufferryBuffer>, Released) {
    let (released, user_data) = Released::new();
    let buffer = with_literal(bytes, |literal| {
        made(|out| unsafe {
            bufferry_to_device(Some(manager), literal, Some(Released::callback), user_data, out)
        })
    });
    (buffer, released)
}

pub fn download(manager: &BufferryManager, buffer: &BufferryBuffer) -> Outcome<Vec<u8>> {
    let mut bytes = vec![0; buffer.0.shape().as_array().unwrap().host_byte_size()];
    let error = with_literal(&mut bytes[..], |literal| unsafe {
        bufferry_from_device_into(Some(manager), Some(buffer), ptr::null(), literal)
    });
    outcome(error).map(|()| bytes)
}

#[test]
fn a_source_without_a_callback_may_change_on_return() {
    for (size, skipped) in [40, 40_000, 4 << 20].into_iter().flat_map(|size| [(size, 0), (size, 1)])
    {
        let ((backend, held), host) = (discrete(TransferOptions::default()), host());
        for manager in [&held, &host] {
            let (hold, mut source) = (backend.hold_all(), vec![1; size + 1]);
            let buffer = upload(manager, &mut source[skipped..][..size]).unwrap();
            source.fill(2);
            hold.release();
            assert!(download(manager, &buffer).unwrap() == vec![1; size], "{size} bytes");
        }
    }
}

#[test]
fn a_source_above_the_staging_cap_blocks_until_the_device_moves() {
    let (backend, manager) = discrete(TransferOptions::default().staging_bytes(64 << 10));
    let (hold, (returned, has_returned)) = (backend.hold_all(), channel());
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut source = vec![1; 1 << 20];
            let buffer = upload(&manager, &mut source).unwrap();
            source.fill(2);
            returned.send(buffer).unwrap();
        });
        stand_in::settle();
        assert!(has_returned.try_recv().is_err());
        hold.release();
        let buffer = has_returned.recv_timeout(PATIENCE).unwrap();
        assert!(download(&manager, &buffer).unwrap() == vec![1; 1 << 20]);
    });
}

#[test]
fn a_pinned_source_is_released_after_its_dma_and_not_before() {
    let (backend, manager) = discrete(TransferOptions::default());
    let mut pinned = manager.0.pinned_literal(&shape("u8[1048576]")).unwrap();
    let hold = backend.hold_all();
    let (buffer, released) = lend(&manager, pinned.slice_mut(&[]).unwrap());
    drop((buffer.unwrap(), manager));
    released.assert_not_yet();
    hold.release();
    assert!(!released.wait());
}

#[test]
fn a_lost_device_tells_the_lender_to_leak() {
    let (backend, manager) = discrete(TransferOptions::default());
    let pinned = Box::leak(Box::new(manager.0.pinned_literal(&shape("u8[1048576]")).unwrap()));
    backend.inject(Call::Execute, 1, FaultKind::Lost);
    let (buffer, released) = lend(&manager, pinned.slice_mut(&[]).unwrap());
    assert!(released.wait());
    assert_refused(download(&manager, &buffer.unwrap()), BUFFERRY_DEVICE_LOST, "lost");
}

#[test]
fn with_no_release_to_warn_through_no_dma_engine_gets_the_destination() {
    let (_, manager) = discrete(TransferOptions::default());
    let mut pinned = manager.0.pinned_literal(&shape("u8[1048576]")).unwrap();
    let buffer = upload(&manager, &mut vec![3; 1 << 20]).unwrap();
    let done = with_literal(pinned.slice_mut(&[]).unwrap(), |literal| {
        let (from, whole, nothing) = (Some(&buffer), ptr::null(), ptr::null_mut());
        made(|out| unsafe {
            bufferry_from_device_async(Some(&manager), from, whole, literal, None, nothing, out)
        })
    });
    outcome(bufferry_event_wait(Some(&done.unwrap()), BUFFERRY_FOREVER)).unwrap();
    assert!(pinned.slice::<u8>(&[]).unwrap() == vec![3; 1 << 20]);
    assert_eq!(manager.0.stats().traffic(Operation::FromDevice, Route::Direct).bytes, 0);
}

#[test]
fn a_release_fires_whichever_call_fails() {
    let mut failures = 0;
    for (&call, nth) in Call::ALL.iter().flat_map(|call| (1..=3).map(move |nth| (call, nth))) {
        let (backend, manager) = discrete(TransferOptions::default().chunk_bytes(4096));
        let (mut source, mut back) = (vec![3; 10_000], vec![0; 10_000]);
        backend.inject(call, nth, FaultKind::Failed);
        let (buffer, sent) = lend(&manager, &mut source);
        let (fetched, user_data) = Released::new();
        let done = with_literal(&mut back[..], |literal| {
            let (buffer, whole) = (buffer.as_ref().ok(), ptr::null());
            made(|out| unsafe {
                bufferry_from_device_async(
                    Some(&manager),
                    buffer,
                    whole,
                    literal,
                    Some(Released::callback),
                    user_data,
                    out,
                )
            })
        });
        assert!(!sent.wait() && !fetched.wait(), "no DMA engine had pageable memory");
        match buffer
            .and(done)
            .and_then(|done| outcome(bufferry_event_wait(Some(&done), BUFFERRY_FOREVER)))
        {
            Ok(()) => assert!(back == source, "{call:?} {nth}"),
            Err((code, message)) => {
                assert!(
                    [BUFFERRY_DEVICE_FAILED, BUFFERRY_DEVICE_LOST].contains(&code),
                    "{call:?} {nth}: {message}"
                );
                failures += 1;
            }
        }
    }
    assert!(failures > 10, "only {failures} faults were met");
}

#[test]
fn a_panic_becomes_an_error_and_still_releases() {
    let options = TransferOptions::default().device_layout(|_, _| panic!("no layout today"));
    let manager =
        BufferryManager(TransferManager::with_options(host().0.device().clone(), options).unwrap());
    let (buffer, released) = lend(&manager, &mut [1]);
    assert_refused(buffer, BUFFERRY_INTERNAL, "no layout today");
    assert!(!released.wait());
}

#[test]
fn a_host_function_that_was_refused_never_runs() {
    let (backend, manager) = discrete(TransferOptions::default());
    let stream = BufferryStream(manager.0.device().create_stream(Priority::Default).unwrap());
    unsafe extern "C" fn mark(ran: *mut std::ffi::c_void) {
        unsafe { *ran.cast() = true };
    }
    let (hold, mut ran) = (stream.0.hold().unwrap(), false);
    backend.inject(Call::Record, 1, FaultKind::Failed);
    let error =
        unsafe { bufferry_stream_run_on_host(Some(&stream), Some(mark), (&raw mut ran).cast()) };
    assert_refused(outcome(error), BUFFERRY_DEVICE_FAILED, "");
    hold.release();
    outcome(bufferry_stream_wait(Some(&stream))).unwrap();
    assert!(!ran);
}

#[test]
fn a_forked_child_gets_errors_and_may_free_everything() {
    unsafe extern "C" {
        fn fork() -> i32;
        fn waitpid(child: i32, status: &mut i32, options: i32) -> i32;
        fn _exit(status: i32) -> !;
    }
    static IS_RELEASED: AtomicBool = AtomicBool::new(false);
    extern "C" fn keep_layout(
        _: *mut c_void,
        _: *const usize,
        _: usize,
        _: *const BufferryShape,
        _: *mut *mut BufferryShape,
    ) -> Option<Box<BufferryError>> {
        None
    }
    extern "C" fn note_release(_: *mut c_void, _: bool) {
        IS_RELEASED.store(true, SeqCst);
    }
    stand_in::rerun(
        |_| {},
        || {
            let (backend, manager) = discrete(TransferOptions::default());
            let hold = backend.hold_all();
            let buffer =
                BufferryBuffer(manager.0.to_device(Literal::array(&[5u8], [1]).unwrap()).unwrap());
            let event = BufferryEvent(buffer.0.definition_event());
            let (device, mut raw) = (manager.0.device().clone().into(), 0);
            let borrow = || made(|out| bufferry_stream_borrow(Some(&device), 0, out));
            let stream = borrow().unwrap();
            let rule = made(|out| unsafe {
                bufferry_layout_rule_new(
                    Some(keep_layout),
                    Some(note_release),
                    ptr::null_mut(),
                    out,
                )
            });
            let child = unsafe { fork() };
            if child == 0 {
                drop(rule);
                let outcomes = [
                    download(&manager, &buffer).map(drop),
                    upload(&manager, &mut [1]).map(drop),
                    outcome(bufferry_event_wait(Some(&event), BUFFERRY_FOREVER)),
                    outcome(bufferry_event_wait_recorded(Some(&event), BUFFERRY_FOREVER)),
                    outcome(unsafe {
                        bufferry_manager_print(Some(&manager), ptr::null_mut(), 0, None)
                    }),
                    made(|out| bufferry_infeed_pop(Some(&manager), BUFFERRY_FOREVER, out))
                        .map(drop),
                    borrow().map(drop),
                    made(|out| bufferry_event_record(Some(&manager), Some(&stream), out)).map(drop),
                    made(|out| {
                        bufferry_event_export(Some(&manager), Some(&event), Some(&mut raw), out)
                    })
                    .map(drop),
                    outcome(bufferry_device_take_cleanup_faults(Some(&device))),
                ];
                bufferry_stream_free(Some(Box::new(stream)));
                drop((buffer, event, manager));
                let wrong =
                    outcomes.iter().filter(|outcome| !matches!(outcome, Err((BUFFERRY_FORKED, _))));
                unsafe { _exit(wrong.count() as i32 + i32::from(IS_RELEASED.load(SeqCst))) }
            }
            let mut status = -1;
            assert_eq!((unsafe { waitpid(child, &mut status, 0) }, status), (child, 0));
            hold.release();
            assert_eq!(download(&manager, &buffer).unwrap(), [5]);
            drop(rule);
            assert!(IS_RELEASED.load(SeqCst));
        },
    );
}
