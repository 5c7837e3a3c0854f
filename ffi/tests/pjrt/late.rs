//! What happens while work is in flight: releases, late errors, and the end of a client.

use std::sync::mpsc;

use stand_in::code::{ILLEGAL_ADDRESS, INVALID_VALUE};

use crate::harness::*;

const LENDING: [Semantics; 3] = [
    Semantics::kImmutableUntilTransferCompletes,
    Semantics::kImmutableZeroCopy,
    Semantics::kMutableZeroCopy,
];

#[test]
fn a_source_that_is_released_at_once_may_be_overwritten_before_the_copy_runs() {
    on_cuda(|client| {
        let during_call =
            [40, 40_000, 4 << 20].map(|len| (len, Semantics::kImmutableOnlyDuringCall));
        for (len, semantics) in during_call.into_iter().chain(LENDING.map(|mode| (40_000, mode))) {
            let (hold, mut data) = (stand_in::hold(), pattern(len));
            let (buffer, released) = client.lend(&data, semantics);
            assert_eq!(released.watch().try_recv(), Ok(Ok(())));
            data.fill(0);
            assert!(!buffer.ready().is_ready(), "a released source is not yet defined data");
            drop(hold);
            assert!(buffer.read().unwrap() == pattern(len));
        }
    });
}

#[test]
fn a_lent_source_is_released_once_when_its_copy_is_over_and_is_never_shared() {
    on_both(|client| {
        for semantics in LENDING {
            let (hold, mut data) = (stand_in::is_rerun().then(stand_in::hold), pattern(LARGE));
            call!(Client_DmaMap { client: client.0, data: data.as_mut_ptr(), size: LARGE });
            let (buffer, released) = client.lend(&data, semantics);
            let released = released.watch();
            if let Some(_hold) = hold {
                eventually(|| stand_in::counters().live.copies > 0);
                assert!(released.try_recv().is_err());
            }
            assert_eq!(released.recv_timeout(PATIENCE), Ok(Ok(())));
            data.fill(0);
            assert!(buffer.read().unwrap() == pattern(LARGE));
            call!(Client_DmaUnmap { client: client.0, data: data.as_mut_ptr() });
            assert!(released.try_recv().is_err());
        }
    });
}

#[test]
fn a_failed_upload_still_releases_its_source_and_fails_only_its_dependents() {
    on_cuda(|client| {
        let data = pattern(LARGE);
        for semantics in LENDING.into_iter().chain([Semantics::kImmutableOnlyDuringCall]) {
            stand_in::fail("cuMemcpyHtoDAsync", 1, INVALID_VALUE);
            let (buffer, released) = client.lend(&data, semantics);
            let released = released.watch();
            let copy = buffer.copy_to(client.memory(1, "device")).unwrap();
            assert!(released.recv_timeout(PATIENCE).is_ok());
            for failure in [buffer.ready().wait(), copy.ready().wait(), copy.read().map(drop)] {
                assert_refused(failure, Code::INTERNAL, "cuMemcpyHtoDAsync");
            }
            assert!(client.put(&data).read().unwrap() == data && released.try_recv().is_err());
        }
    });
}

#[test]
fn a_fault_that_comes_late_resolves_every_event() {
    on_cuda(|client| {
        let (hold, data, mut got) = (stand_in::hold(), pattern(LARGE), vec![0; LARGE]);
        stand_in::fail_copy_late(1);
        let (buffer, released) = client.lend(&data, Semantics::kImmutableZeroCopy);
        let copy = buffer.copy_to(client.memory(1, "device")).unwrap();
        let read = copy.start_read(&mut got, Ref::NULL).unwrap();
        let told = [released, buffer.ready(), copy.ready(), read].map(Event::watch);
        drop(hold);
        for told in told {
            let failure = told.recv_timeout(PATIENCE).unwrap();
            assert_refused(failure, Code::INTERNAL, &ILLEGAL_ADDRESS.to_string());
        }
        assert_refused(upload(client.upload_of(&data, &[4])), Code::INTERNAL, "lost");
    });
}

#[test]
fn deleting_a_buffer_leaves_its_memory_to_the_copies_that_read_it() {
    on_cuda(|client| {
        let (buffer, mut got) = (client.put(&pattern(LARGE)), vec![0; LARGE]);
        buffer.ready().wait().unwrap();
        let hold = stand_in::hold();
        let read = buffer.start_read(&mut got, Ref::NULL).unwrap();
        let address = buffer.address();
        drop(buffer);
        let next = client.put(&vec![0; LARGE]);
        assert_ne!(next.address(), address);
        drop(hold);
        read.wait().unwrap();
        assert!(got == pattern(LARGE));
    });
}

#[test]
fn an_upload_to_a_full_device_waits_for_deleted_buffers_that_are_still_in_use() {
    on_cuda(|_| {
        let limit = NamedValue::int64("memory_limit", 2 * LARGE as i64);
        let client = Client::with(&[NamedValue::string("backend", "cuda"), limit]).unwrap();
        let data = pattern(2 * LARGE);
        for semantics in LENDING.into_iter().chain([Semantics::kImmutableOnlyDuringCall]) {
            // Neither of the two blocks is large enough by itself.
            let hold = stand_in::hold();
            drop([client.put(&data[..LARGE]), client.put(&data[..LARGE])]);
            std::thread::scope(|scope| {
                let waiting = scope.spawn(|| client.lend(&data, semantics).0);
                stand_in::settle();
                assert!(!waiting.is_finished());
                drop(hold);
                assert!(waiting.join().unwrap().read().unwrap() == data);
            });
        }
    });
}

#[test]
fn destroying_a_client_waits_for_its_copies_and_frees_everything() {
    on_cuda(|client| {
        let (buffer, mut got) = (client.put(&pattern(LARGE)), vec![0; LARGE]);
        buffer.ready().wait().unwrap();
        let hold = stand_in::hold();
        let read = buffer.start_read(&mut got, Ref::NULL).unwrap();
        let copy = buffer.copy_to(client.memory(1, "device")).unwrap();
        // The read's four chunks, and the copy.
        eventually(|| stand_in::counters().live.copies == 5);

        let destroying = std::thread::spawn(move || drop(client));
        stand_in::settle();
        assert!(!destroying.is_finished());
        drop(hold);
        destroying.join().unwrap();
        assert!(read.is_ready() && copy.ready().is_ready());
        assert!(read.wait().is_ok() && got == pattern(LARGE));

        assert_refused(buffer.read(), Code::CANCELLED, "shut down");
        drop((buffer, copy, read));
        eventually(|| stand_in::counters().live == Default::default());
    });
}

#[test]
fn destroying_a_client_cancels_what_waits_for_data_that_never_came() {
    on_both(|client| {
        let (uploads, mut got) =
            (Uploads::new(client.memory(0, "device"), &[&[4]], &[]).unwrap(), [0; 4]);
        let buffer = uploads.retrieve(0).unwrap();
        let read = buffer.start_read(&mut got, Ref::NULL).unwrap();
        let copy = buffer.copy_to(client.memory(1, "device")).unwrap();
        drop(client);
        assert_refused(read.wait(), Code::CANCELLED, "shut down");
        assert_refused(copy.ready().wait(), Code::CANCELLED, "shut down");
        assert_refused(uploads.write(0, 0, &[1], true), Code::CANCELLED, "shut down");
        drop(uploads);
        assert_refused(buffer.ready().wait(), Code::ABORTED, "dropped");
    });
}

#[test]
fn a_callback_may_transfer_wait_and_destroy_the_client() {
    on_both(|client| {
        let uploads = Uploads::new(client.memory(0, "device"), &[&[4]], &[]).unwrap();
        let (first, (sender, results)) = (uploads.retrieve(0).unwrap(), mpsc::channel());
        first.ready().on_ready(move |_| {
            let round_trip = client.put(&pattern(LARGE)).read().map(|got| got == pattern(LARGE));
            let results = (first.read(), round_trip);
            drop((first, client));
            _ = sender.send(results);
        });
        let sent = uploads.write(0, 0, &[1, 2, 3, 4], true).unwrap();
        let (read, round_trip) = results.recv_timeout(PATIENCE).unwrap();
        assert_eq!((read, round_trip, sent.wait()), (Ok(vec![1, 2, 3, 4]), Ok(true), Ok(())));
    });
}
