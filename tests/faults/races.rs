//! Reads, writes and reuse that would come too early, were a wait missing. A hold keeps the earlier work back.

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, mpsc};
use std::time::Instant;
use std::{mem, thread};

use bufferry::testing::{Call, TestBackend};
use bufferry::{
    Address, DeviceOptions, Error, Frontier, HostBackend, Literal, LiteralMut, MemoryKind, Op,
    Priority, Released, ShapedBuffer, Source, Transfer, TransferOptions,
};

use crate::rig::*;

#[test]
fn a_held_download_shows_no_partial_result() {
    let (rig, data) = (Rig::new(), pattern(40 * KIB, 1));
    let buffer = rig.holding(&data);
    let hold = rig.backend.hold_all();
    let download = rig.from_device_async(&buffer);
    thread::scope(|threads| {
        let blocking = threads.spawn(|| rig.read(&buffer));
        settle();
        assert!(download.status().is_none() && !blocking.is_finished());
        hold.release();
        assert!(blocking.join().unwrap() == data);
    });
    assert!(bytes_of(&download.wait().unwrap()) == data);
}

#[test]
fn a_source_may_change_as_soon_as_its_upload_returns() {
    let rig = Rig::new();
    for len in [40, 40 * KIB, 4 * MIB] {
        let (mut source, hold) = (pattern(len, 1), rig.backend.hold_all());
        let buffer = rig.to_device(row(&source)).unwrap();
        source.fill(0);
        hold.release();
        assert!(rig.read(&buffer) == pattern(len, 1));
    }
}

#[test]
fn an_upload_above_the_staging_cap_blocks_until_its_chunks_have_been_sent() {
    let (rig, data) = (Rig::tiny(), pattern(20 * KIB, 1));
    let hold = rig.backend.hold_all();
    thread::scope(|threads| {
        let upload = threads.spawn(|| rig.to_device(row(&data)).unwrap());
        // It leaves two of the four chunks to other uploads.
        eventually(|| rig.calls(Call::Enqueue) >= 2);
        settle();
        assert_eq!((rig.calls(Call::Enqueue), upload.is_finished()), (2, false));
        hold.release();
        assert!(rig.read(&upload.join().unwrap()) == data);
    });
}

#[test]
fn the_host_backend_never_aliases_a_source() {
    let backend = TestBackend::new(Arc::new(HostBackend::new(0)));
    let rig = Rig::over(backend, DeviceOptions::default(), TransferOptions::default());
    for (len, skew) in [1, 64, 4 * KIB, 3 * MIB].into_iter().flat_map(|len| [(len, 0), (len, 1)]) {
        let mut memory = pattern(len + 257, 1);
        let start = memory.as_ptr().align_offset(256) + skew;
        let source = &mut memory[start..][..len];
        let (buffer, expected) = (rig.holding(source), source.to_vec());
        source.fill(0);
        assert!(rig.read(&buffer) == expected);
    }
}

/// AddressSanitizer would report a copy that touched the freed vectors.
#[test]
fn no_handle_that_is_forgotten_dropped_or_unwound_past_frees_memory_early() {
    let (rig, data) = (Rig::tiny(), pattern(20 * KIB, 1));
    let fates: [fn(Transfer); 3] =
        [mem::forget, drop, |_handle| panic::resume_unwind(Box::new(()))];
    for fate in fates {
        let mut buffer = rig.allocate(row(&data).shape()).unwrap();
        let hold = rig.backend.hold_all();
        let source = Source::owned(data.clone(), |data| Ok(row(data))).unwrap();
        let upload = rig.to_device_into(source, &mut buffer).unwrap();
        _ = panic::catch_unwind(AssertUnwindSafe(|| fate(upload)));
        hold.release();
        assert!(rig.read(&buffer) == data);

        let (source, mut back) = (pattern(data.len(), 2), vec![0u8; data.len()]);
        let hold = rig.backend.hold_all();
        let releaser = thread::spawn(|| (settle(), hold.release()));
        _ = panic::catch_unwind(AssertUnwindSafe(|| {
            rig.scope("step", |scope| {
                mem::forget(scope.to_device_into(row(&source), &mut buffer)?);
                let to = LiteralMut::array(&mut back, [data.len()])?;
                scope.from_device_into(&buffer, to).map(fate)
            })
        }));
        assert!(back == source);
        drop((source, back));
        releaser.join().unwrap();
    }
}

#[test]
fn a_block_is_reused_only_after_its_last_reader() {
    let (rig, old, new) = (Rig::new(), pattern(KIB, 1), pattern(KIB, 2));
    let address = |buffer: &ShapedBuffer| buffer.as_view().addresses().next();
    // A copy is over for the host once it has been issued, so only the block's own events guard it.
    for by_copy in [false, true] {
        rig.trim();
        let first = rig.holding(&old);
        let (first_address, hold) = (address(&first), rig.backend.hold_next());
        let copy = by_copy.then(|| rig.copy(&first).to(&rig).unwrap());
        let download = rig.from_device_async(copy.as_ref().unwrap_or(&first));
        drop(first);
        let second = rig.holding(&new);
        assert_ne!(address(&second), first_address);
        hold.release();
        assert!(bytes_of(&download.wait().unwrap()) == old);
        assert_eq!(address(&rig.holding(&new)), first_address);
    }
}

#[test]
fn a_source_that_is_released_does_not_make_its_data_defined() {
    let (rig, data) = (Rig::new(), pattern(KIB, 1));
    let (hold, (sender, released)) = (rig.backend.hold_next(), mpsc::channel());
    // SAFETY: the data outlives the wait for its release.
    let source = unsafe { Source::raw(row(&data), move |how| sender.send(how).unwrap()) };
    let buffer = rig.to_device(source).unwrap();
    assert_eq!(released.recv().unwrap(), Released::Unused);

    let copy = rig.copy(&buffer).to(&rig).unwrap();
    let downloads = [&buffer, &copy].map(|buffer| rig.from_device_async(buffer));
    settle();
    assert!(buffer.definition_event().status().is_none());
    assert!(downloads.iter().all(|download| download.status().is_none()));
    hold.release();
    downloads.into_iter().for_each(|download| assert!(bytes_of(&download.wait().unwrap()) == data));
}

#[test]
fn one_leaf_of_a_tree_is_read_while_another_is_held() {
    let (rig, floats, flags) = (Rig::new(), [1.5f32, -2.0], [true, false, true]);
    let inner = Literal::tuple([Literal::array(&flags, [3]).unwrap(), Literal::scalar(&7i64)]);
    let tree = Literal::tuple([Literal::array(&floats, [2]).unwrap(), inner.unwrap()]).unwrap();
    let mut buffer = rig.to_device(&tree).unwrap();
    assert_eq!(rig.from_device(&buffer).unwrap(), tree);

    let hold = rig.backend.hold_next();
    let held =
        rig.to_device_into(Literal::scalar(&8i64), buffer.view_mut([1, 1]).unwrap()).unwrap();
    assert_eq!(rig.read(buffer.view([1, 0]).unwrap()), [1, 0, 1]);
    assert!(held.status().is_none());
    hold.release();
    assert_eq!(rig.from_device(&buffer).unwrap().to_vec::<i64>(&[1, 1]).unwrap(), [8]);
}

#[test]
fn a_buffer_is_refilled_without_allocating_and_behind_its_readers() {
    let rig = Rig::tiny();
    let mut buffer = rig.holding(&pattern(100, 0));
    let allocations = rig.stats().device.memory.allocations;
    for seed in 1..=1000 {
        rig.to_device_into(row(&pattern(100, seed)), &mut buffer).unwrap();
    }
    assert_eq!(rig.stats().device.memory.allocations, allocations);
    assert!(rig.calls(Call::AllocatePinned) <= 4);

    let hold = rig.backend.hold_next();
    let reader = rig.from_device_async(&buffer);
    let write = rig.to_device_into(row(&[0; 100]), &mut buffer).unwrap();
    settle();
    assert!(write.status().is_none());
    hold.release();
    assert_eq!(bytes_of(&reader.wait().unwrap()), pattern(100, 1000));
    assert_eq!(rig.read(&buffer), [0; 100]);
    assert!(matches!(buffer.view_mut([]).unwrap().bytes(1..101), Err(Error::Range { .. })));
}

#[test]
fn a_held_stream_delays_no_unrelated_transfer() {
    let (rig, data) = (Rig::new(), pattern(KIB, 1));
    let hold = rig.backend.hold_next();
    let held = rig.to_device(row(&data)).unwrap();
    assert!(rig.read(&rig.holding(&data)) == data);
    assert!(held.definition_event().status().is_none());
    hold.release();

    let leases = [(); 2].map(|()| rig.device().streams().borrow(Priority::Default).unwrap());
    assert_ne!(leases[0].id(), leases[1].id());
}

#[test]
fn foreign_memory_is_read_after_its_event_and_released_after_its_reader() {
    let (rig, (sender, released)) = (Rig::new(), mpsc::channel());
    let (stream, manager, mut memory) = (rig.stream(), rig.manager.clone(), vec![0u8; 64]);
    let to = Address::of_host(memory.as_mut_ptr());
    // A deleter that used the manager would hang, were any of its locks held.
    let deleter = move |how| {
        let echo = manager.from_device(&manager.to_device(row(&memory)).unwrap());
        sender.send((how, bytes_of(&echo.unwrap()))).unwrap();
    };
    let hold = stream.hold().unwrap();
    // SAFETY: the deleter owns the memory, and the import notes the fill.
    let (block, ready) = unsafe {
        let block = rig.device().import_memory(MemoryKind::Device, to, 64, deleter).unwrap();
        (block, stream.submit(&Frontier::default(), &[Op::Fill { byte: 9, to, len: 64 }]).unwrap())
    };
    let download =
        rig.from_device_async(&rig.import(&shape("u8[64]"), [block], Some(&ready)).unwrap());
    settle();
    assert!(download.status().is_none() && released.try_recv().is_err());
    hold.release();
    assert_eq!(bytes_of(&download.wait().unwrap()), [9; 64]);
    assert_eq!(released.iter().collect::<Vec<_>>(), [(Released::Unused, vec![9; 64])]);
}

#[test]
fn safe_code_cannot_import_memory_that_a_literal_owns() {
    let rig = Rig::new();
    let literal = pinned_row(&rig, &[1; 64]).unwrap();
    let start = Address::of_host(literal.slice::<u8>(&[]).unwrap().as_ptr());
    let alias = rig.device().pinned_block(start, 64);
    let refusal = rig.import(&shape("u8[64]{0:S(5)}"), alias, None).unwrap_err();
    assert!(refusal.to_string().contains("pinned_block"), "{refusal}");
}

#[test]
fn a_donation_can_wait_for_its_parked_readers() {
    let rig = Rig::new();
    let (mut read, stream) = (rig.holding(&[1; 8]), rig.stream());
    let (mut promised, mut producer) = rig.promise(read.shape()).unwrap();
    rig.copy(&read).over(&rig, &mut promised).unwrap();
    let mut launch = rig.launch(&stream).unwrap();
    assert!(matches!(launch.donate(&mut read), Err(Error::NotRecorded { .. })));

    let recorded = read.view_mut([]).unwrap().recorded();
    let filler = thread::spawn(move || (settle(), producer.fill([], row(&[2; 8])).unwrap()));
    bufferry_backend::runtime::block_on(recorded).unwrap();
    launch.donate(&mut read).unwrap();
    launch.run(|_, outputs| outputs[0].fill(3)).unwrap();
    assert_eq!(rig.read(&promised), [1; 8]);
    filler.join().unwrap();
}

#[test]
fn a_launch_is_not_refused_once_the_user_has_ended_all_of_their_work() {
    let rig = Rig::new();
    let stream = rig.stream();
    for _ in 0..20 {
        let (mut buffer, mut first) = (rig.holding(&[1; 8]), rig.launch(&stream).unwrap());
        first.read(&buffer).unwrap();
        let writes = [0..2, 2..4].map(|bytes| {
            let part = buffer.view_mut([]).unwrap().bytes(bytes).unwrap();
            rig.to_device_into(row(&[2; 2]), part).unwrap()
        });
        let copy = |from: &ShapedBuffer| rig.copy(from).to(&rig).unwrap();
        let head = copy(&buffer);
        let last = (0..2000).fold(copy(&head), |last, _| copy(&last));
        // This frees the chain on another thread. The launch ends once that has begun.
        writes.iter().for_each(Transfer::cancel);
        let mut probe = rig.with_deadline(Instant::now()).launch(&stream).unwrap();
        while matches!(probe.read(&head), Err(Error::NotRecorded { .. })) {}
        first.cancel();
        rig.launch(&stream).unwrap().read(&last).unwrap();
    }
}
