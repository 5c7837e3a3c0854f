//! When a caller hears that its memory is free: never too early, and before the buffer is ready.

use std::mem::ManuallyDrop;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use stand_in::code::INVALID_VALUE;

use crate::harness::*;

/// Memory that stays mapped, and so is never freed.
fn mapped(client: &Client) -> &'static mut [u8] {
    let bytes = pattern(LARGE).leak();
    call!(Client_DmaMap { client: client.0, data: bytes.as_mut_ptr(), size: LARGE });
    bytes
}

/// Makes the library give the device up at its next copy, while the driver carries on with that.
fn lose_track() {
    (1..=3).for_each(|nth| stand_in::fail("cuEventRecord", nth, INVALID_VALUE));
}

/// No call says that `memory` is free, which a lost device's copy still has.
fn assert_withheld(client: Client, memory: &mut [u8], event: Event) {
    let client = ManuallyDrop::new(client).0;
    eventually(|| stand_in::counters().live.copies > 0);
    stand_in::settle();
    assert!(!event.is_ready());
    let told = event.watch();
    for _ in 0..2 {
        let unmapped = try_call!(Client_DmaUnmap { client, data: memory.as_mut_ptr() });
        assert_refused(unmapped, Code::INTERNAL, "may still use");
    }
    assert_refused(try_call!(Client_Destroy { client }), Code::INTERNAL, "may still use");
    stand_in::settle();
    assert!(told.try_recv().is_err() && stand_in::counters().live.copies > 0);
}

#[test]
fn a_mapped_source_that_a_lost_device_may_read_is_not_released() {
    on_cuda(|client| {
        let (data, _hold) = (mapped(&client), stand_in::hold());
        lose_track();
        let (buffer, released) = client.lend(data, Semantics::kImmutableZeroCopy);
        assert_refused(buffer.ready().wait(), Code::INTERNAL, "lost");
        assert_withheld(client, data, released);
    });
}

#[test]
fn a_mapped_destination_that_a_lost_device_may_write_is_not_released() {
    on_cuda(|client| {
        let (buffer, got) = (client.put(&pattern(LARGE)), mapped(&client));
        buffer.ready().wait().unwrap();
        let _hold = stand_in::hold();
        lose_track();
        let read = buffer.start_read(got, Ref::NULL).unwrap();
        assert_withheld(client, got, read);
    });
}

#[test]
fn memory_that_no_copy_engine_has_is_released_on_a_lost_device_too() {
    on_cuda(|client| {
        let (buffer, mut got) = (client.put(&pattern(LARGE)), vec![0; LARGE]);
        let _idle = mapped(&client);
        buffer.ready().wait().unwrap();
        let _hold = stand_in::hold();
        lose_track();
        let read = buffer.start_read(&mut got, Ref::NULL).unwrap();
        assert_refused(read.wait(), Code::INTERNAL, "lost");
    });
}

#[test]
fn an_ordinary_error_releases_mapped_memory() {
    on_cuda(|client| {
        let data = mapped(&client);
        stand_in::fail("cuMemcpyHtoDAsync", 1, INVALID_VALUE);
        let (_buffer, released) = client.lend(data, Semantics::kImmutableZeroCopy);
        assert_refused(released.wait(), Code::INTERNAL, "cuMemcpyHtoDAsync");

        let buffer = client.put(data);
        stand_in::fail("cuMemcpyDtoHAsync", 1, INVALID_VALUE);
        let told = buffer.start_read(data, Ref::NULL).unwrap().watch();
        assert_refused(told.recv_timeout(PATIENCE).unwrap(), Code::INTERNAL, "cuMemcpyDtoHAsync");
        call!(Client_DmaUnmap { client: client.0, data: data.as_mut_ptr() });
    });
}

#[test]
fn destroying_a_client_does_not_give_up_on_a_slow_copy() {
    on_cuda(|client| {
        let (buffer, got) = (client.put(&vec![7; LARGE]), mapped(&client));
        buffer.ready().wait().unwrap();
        let hold = stand_in::hold();
        let _read = buffer.start_read(got, Ref::NULL).unwrap();
        eventually(|| stand_in::counters().live.copies > 0);

        let destroying = std::thread::spawn(move || drop(client));
        std::thread::sleep(Duration::from_secs(11));
        assert!(!destroying.is_finished());
        drop(hold);
        destroying.join().unwrap();
        assert!(got.iter().all(|&byte| byte == 7));
    });
}

/// Gives `event` a callback that says when it has begun, and goes on until the sender is dropped.
fn stall(event: Event) -> (Receiver<()>, Sender<()>) {
    let ((begin, begun), (end, ended)) = (mpsc::channel(), mpsc::channel());
    event.on_ready(move |_| {
        _ = begin.send(());
        _ = ended.recv();
    });
    (begun, end)
}

#[test]
fn a_sources_callback_ends_before_its_buffer_is_seen_to_be_ready() {
    on_cuda(|client| {
        let (memory, staged) = (client.memory(0, "device"), pattern(LARGE));
        let pieces = |data: &[u8]| {
            let uploads = Uploads::new(memory, &[&[LARGE as i64]], &[]).unwrap();
            let first = uploads.write(0, 1, &data[1..], false).unwrap();
            uploads.write(0, 0, &data[..1], true).unwrap();
            (uploads.retrieve(0).unwrap(), first)
        };
        let whole = |data: &[u8]| client.lend(data, Semantics::kImmutableUntilTransferCompletes);
        for start in [&pieces as &dyn Fn(&[u8]) -> _, &whole] {
            for data in [&staged, &*mapped(&client)] {
                let (hold, mut got) = (stand_in::hold(), vec![0; LARGE]);
                let (buffer, released) = start(data);
                let (begun, end) = stall(released);
                let copy = buffer.copy_to(client.memory(1, "device")).unwrap();
                let read = copy.start_read(&mut got, Ref::NULL).unwrap();
                let told = buffer.ready().watch();
                drop(hold);
                begun.recv_timeout(PATIENCE).unwrap();

                std::thread::scope(|scope| {
                    let waiting = scope.spawn(|| buffer.ready().wait());
                    stand_in::settle();
                    let are_ready = [&buffer.ready(), &copy.ready(), &read].map(Event::is_ready);
                    let were_told = [waiting.is_finished(), told.try_recv().is_ok()];
                    drop(end);
                    assert_eq!((are_ready, were_told), ([false; 3], [false; 2]));
                });
                assert_eq!((told.recv_timeout(PATIENCE), read.wait()), (Ok(Ok(())), Ok(())));
                assert!(got == data);
            }
        }
    });
}

#[test]
fn a_callback_that_is_given_after_its_copy_has_ended_still_comes_first() {
    let client = Client::on("host");
    eventually(|| {
        let uploads = Uploads::new(client.memory(0, "device"), &[&[1]], &[]).unwrap();
        let (told, started) = (uploads.retrieve(0).unwrap().ready().watch(), Instant::now());
        let released = uploads.write(0, 0, &[1], true).unwrap();
        std::thread::sleep(Duration::from_millis(10));
        let was_early = told.try_recv().is_ok();
        // A round that took longer than the plugin waits shows nothing.
        if started.elapsed() >= Duration::from_millis(100) {
            return false;
        }
        assert_eq!((was_early, released.watch().try_recv()), (false, Ok(Ok(()))));
        told.recv_timeout(PATIENCE).unwrap().is_ok()
    });
}

#[test]
fn a_sources_event_that_is_kept_unused_stalls_nobody() {
    on_both(|client| {
        let data = pattern(LARGE);
        let (buffer, _unused) = client.lend(&data, Semantics::kImmutableZeroCopy);
        assert_eq!(std::thread::spawn(move || buffer.ready().wait()).join().unwrap(), Ok(()));
    });
}

#[test]
fn a_sources_callback_may_wait_for_its_own_buffer() {
    on_cuda(|client| {
        let (hold, data, (sender, read)) = (stand_in::hold(), pattern(LARGE), mpsc::channel());
        let (buffer, released) = client.lend(&data, Semantics::kImmutableZeroCopy);
        released.on_ready(move |_| _ = sender.send(buffer.read()));
        drop(hold);
        assert!(read.recv_timeout(PATIENCE).unwrap().unwrap() == data);
    });
}

#[test]
fn a_callback_may_wait_for_a_download_that_needs_a_later_callback() {
    on_both(|client| {
        let uploads = Uploads::new(client.memory(0, "device"), &[&[1], &[1], &[1]], &[]).unwrap();
        let [first, second, last] = [0, 1, 2].map(|index| uploads.retrieve(index).unwrap());
        let (sender, read) = mpsc::channel();
        first.ready().on_ready(move |_| _ = sender.send(last.read()));
        uploads.write(0, 0, &[1], true).unwrap();
        stand_in::settle();
        assert_eq!(read.try_recv().ok(), None);

        let uploads = std::sync::Arc::new(uploads);
        let theirs = std::sync::Arc::clone(&uploads);
        second.ready().on_ready(move |_| _ = theirs.write(2, 0, &[3], true));
        uploads.write(1, 0, &[2], true).unwrap();
        assert_eq!(read.recv_timeout(PATIENCE), Ok(Ok(vec![3])));
    });
}
