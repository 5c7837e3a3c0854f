//! The four ways to lend host memory: for the call, owned, for a scope, and until a callback.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{mem, thread};

use bufferry::{Error, Literal, LiteralMut, Source, TransferOptions};

use crate::rig::Rig;
use crate::support::{Pause, Release, assert_waiting, eventually, filled, refused, settle};

const BYTES: &str = "u8[4096]";
const LEN: usize = 4096;

fn a_borrow_is_over_when_the_call_returns(rig: &Rig) {
    let pause = Pause::of(&rig.stream);
    let (mut buffer, mut bytes) = (rig.produce(BYTES, 1), vec![2u8; LEN]);
    let upload = rig.to_device_into(Literal::array(&bytes, [LEN]).unwrap(), &mut buffer).unwrap();
    bytes.fill(3);
    assert_waiting(upload.event());
    mem::forget(upload);
    pause.release();
    assert_eq!(rig.from_device(&buffer).unwrap(), filled(BYTES, 2));
}

fn a_borrow_that_must_park_is_copied_to_bounded_memory(rig: &Rig) {
    let rig = rig.with(TransferOptions::default().spill_bytes(LEN + LEN / 2));
    let (mut first, mut second) = (rig.produce(BYTES, 1), rig.produce(BYTES, 1));
    let holds = [&first, &second].map(|buffer| buffer.as_view().export().unwrap());
    rig.to_device_into(&filled(BYTES, 2), &mut first).unwrap();
    assert_eq!(rig.stats().spilled, LEN);

    thread::scope(|threads| {
        let started = Instant::now();
        let caller = threads.spawn(|| rig.to_device_into(&filled(BYTES, 3), &mut second));
        settle();
        // It waits only a second for an export, and settling can take longer on a busy machine.
        let waits = !caller.is_finished() || started.elapsed() >= Duration::from_secs(1);
        assert!(waits, "past the bound, the caller waits");
        drop(holds);
    });
    assert_eq!(rig.from_device(&first).unwrap(), filled(BYTES, 2));
    assert_eq!(rig.from_device(&second).unwrap(), filled(BYTES, 3));
    eventually(|| rig.stats().spilled == 0);
}

fn an_owner_lives_until_it_has_been_read(rig: &Rig) {
    let (mut buffer, bytes) = (rig.produce(BYTES, 1), Arc::new(vec![2u8; LEN]));
    let hold = buffer.as_view().export().unwrap();
    let source = Source::owned(Arc::clone(&bytes), |bytes| Ok(Literal::array(bytes, [LEN])?));
    let upload = rig.to_device_into(source.unwrap(), &mut buffer).unwrap();
    assert_waiting(upload.event());
    drop(upload);
    assert_eq!(Arc::strong_count(&bytes), 2);
    drop(hold);
    assert_eq!(rig.from_device(&buffer).unwrap(), filled(BYTES, 2));
    eventually(|| Arc::strong_count(&bytes) == 1);
}

fn a_scope_outlasts_its_transfers(rig: &Rig) {
    let (input, mut output) = (vec![2u8; LEN], vec![0u8; LEN]);
    let pause = Pause::of(&rig.stream);
    let mut buffer = rig.produce(BYTES, 1);
    let step = rig.scope("step", |step| {
        mem::forget(step.to_device_into(Literal::array(&input, [LEN])?, &mut buffer)?);
        let download = step.from_device_into(&buffer, LiteralMut::array(&mut output, [LEN])?)?;
        assert_waiting(download.event());
        mem::forget(download);
        pause.release();
        Ok(7)
    });
    assert_eq!((step.unwrap(), output), (7, input));
}

fn a_scope_waits_even_for_a_panic(rig: &Rig) {
    let (pause, mut output) = (Pause::of(&rig.stream), vec![0u8; LEN]);
    let buffer = rig.produce(BYTES, 1);
    let step = panic::catch_unwind(AssertUnwindSafe(|| {
        rig.scope::<()>("step", |step| {
            step.from_device_into(&buffer, LiteralMut::array(&mut output, [LEN])?)?;
            thread::spawn(|| {
                settle();
                pause.release();
            });
            panic::resume_unwind(Box::new("the body's own"))
        })
    }));
    assert_eq!(step.unwrap_err().downcast_ref(), Some(&"the body's own"));
    assert_eq!(output, [1; LEN]);
}

fn raw_memory_is_released_after_its_last_use(rig: &Rig) {
    let (input, mut output) = (vec![2u8; LEN], vec![0u8; LEN]);
    let mut buffer = rig.produce(BYTES, 1);
    let hold = buffer.as_view().export().unwrap();
    let ((on_read, read), (on_written, written)) = (Release::new(), Release::new());
    // SAFETY: both vectors are left alone until their callbacks have run.
    unsafe {
        let source = Source::raw(Literal::array(&input, [LEN]).unwrap(), on_read);
        rig.to_device_into(source, &mut buffer).unwrap();
        let destination = LiteralMut::array(&mut output, [LEN]).unwrap();
        rig.from_device_into_raw(&buffer, destination, on_written).unwrap();
    }
    read.assert_not_yet();
    written.assert_not_yet();
    drop((hold, buffer));
    read.assert_unused();
    written.assert_unused();
    assert_eq!(output, input);
}

fn refused_raw_memory_is_released_too(rig: &Rig) {
    let (mut buffer, mut value) = (rig.produce(BYTES, 1), 0u8);
    let ((on_read, read), (on_written, written)) = (Release::new(), Release::new());
    // SAFETY: the value outlives both callbacks.
    unsafe {
        let source = Source::raw(Literal::scalar(&value), on_read);
        refused!(rig.to_device_into(source, &mut buffer), Error::Mismatch { .. });
        read.assert_unused();
        let destination = LiteralMut::scalar(&mut value);
        refused!(
            rig.from_device_into_raw(&buffer, destination, on_written),
            Error::Mismatch { .. }
        );
        written.assert_unused();
    }
}

super::cases![
    a_borrow_is_over_when_the_call_returns,
    a_borrow_that_must_park_is_copied_to_bounded_memory,
    an_owner_lives_until_it_has_been_read,
    a_scope_outlasts_its_transfers,
    a_scope_waits_even_for_a_panic,
    raw_memory_is_released_after_its_last_use,
    refused_raw_memory_is_released_too,
];
