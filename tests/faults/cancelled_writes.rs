//! What a cancelled write leaves behind: its destination's value, the order of later work, and no memory.

use bufferry::testing::Call;
use bufferry::{Error, Transfer};

use crate::rig::*;

#[track_caller]
fn cancel(transfer: Transfer) {
    transfer.cancel();
    assert!(matches!(transfer.wait(), Err(Error::Cancelled)));
}

#[test]
fn a_copy_fails_its_destination_if_only_its_producer_was_cancelled() {
    let rig = Rig::new();
    let (promised, _producer) = rig.promise(&shape("u8[1]")).unwrap();
    let (mut middle, mut last) = (rig.allocate(promised.shape()).unwrap(), rig.holding(&[1]));
    let first = rig.copy(&promised).over(&rig, &mut middle).unwrap();
    let second = rig.copy(&middle).over(&rig, &mut last).unwrap();
    cancel(first);
    assert!(matches!(second.wait(), Err(Error::Cancelled)));
    assert!(matches!(rig.from_device(&last), Err(Error::Cancelled)));
}

#[test]
fn the_destination_of_a_cancelled_copy_does_not_wait_for_the_sources_producer() {
    let rig = Rig::new();
    let ((promised, _producer), mut to) =
        (rig.promise(&shape("u8[1]")).unwrap(), rig.holding(&[1]));
    cancel(rig.copy(&promised).over(&rig, &mut to).unwrap());
    rig.launch(&rig.stream()).unwrap().donate(&mut to).unwrap();

    let mut to = rig.holding(&[1]);
    cancel(rig.copy(&promised).over(&rig, &mut to).unwrap());
    rig.to_device_into(row(&[2]), &mut to).unwrap().wait().unwrap();
    assert_eq!(rig.read(&to), [2]);
}

#[test]
fn each_buffer_of_a_cancelled_copy_follows_its_own_readers_alone() {
    // One earlier reader stays on a leaf as it is, and several are folded into one.
    for (readers, exported) in [(1, 0), (1, 1), (3, 0), (3, 1)] {
        let rig = Rig::new();
        let mut buffers = [rig.holding(&[1]), rig.holding(&[2])];
        let exports = |side: usize| -> Vec<_> {
            (0..readers).map(|_| buffers[side].as_view().export().unwrap()).collect()
        };
        let (mut kept, ended) = (exports(exported), exports(1 - exported));
        let [from, to] = &mut buffers;
        cancel(rig.copy(&*from).over(&rig, to).unwrap());
        drop(ended);

        let write = rig.to_device_into(row(&[3]), &mut buffers[exported]).unwrap();
        rig.to_device_into(row(&[4]), &mut buffers[1 - exported]).unwrap().wait().unwrap();
        while let Some(_export) = kept.pop() {
            settle();
            assert!(write.status().is_none(), "{readers} readers of buffer {exported}");
        }
        write.wait().unwrap();
        assert_eq!([rig.read(&buffers[exported]), rig.read(&buffers[1 - exported])], [[3], [4]]);
    }
}

#[test]
fn a_write_after_a_cancelled_copy_follows_a_download_that_is_on_its_stream() {
    let rig = Rig::new();
    let ((promised, _producer), mut to) =
        (rig.promise(&shape("u8[1]")).unwrap(), rig.holding(&[1]));
    let (hold, download) = (rig.backend.hold_next(), rig.from_device_async(&to));
    settle();
    cancel(rig.copy(&promised).over(&rig, &mut to).unwrap());
    let write = rig.to_device_into(row(&[2]), &mut to).unwrap();
    settle();
    assert!(write.status().is_none());
    hold.release();
    assert_eq!([bytes_of(&download.wait().unwrap()), rig.read(&to)], [[1], [2]]);
}

#[test]
fn a_relay_that_has_only_read_leaves_the_destinations_value() {
    let (source, target) = (Rig::new(), Rig::new());
    let (from, mut to) = (source.holding(&[9]), target.holding(&[1]));
    let (issued, hold) = (source.calls(Call::Enqueue), source.backend.hold_next());
    let relay = source.copy(&from).relayed().over(&target, &mut to).unwrap();
    eventually(|| source.calls(Call::Enqueue) > issued);
    cancel(relay);
    hold.release();
    assert_eq!(target.read(&to), [1]);
}

#[test]
#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn writes_that_are_cancelled_behind_an_export_keep_no_memory() {
    const WRITES: usize = 2000;
    let body = || {
        let rig = Rig::new();
        let (mut buffer, mut exports) = (rig.holding(&[1]), Vec::new());
        for _ in 0..2 {
            exports.push(buffer.as_view().export().unwrap());
            let [before, after] = [(); 2].map(|()| {
                (0..WRITES)
                    .for_each(|_| cancel(rig.to_device_into(row(&[2]), &mut buffer).unwrap()));
                settle();
                // SAFETY: it only reads the allocator's counts.
                unsafe { libc::mallinfo() }.uordblks as usize
            });
            // The least that a write could keep is one allocation, of 32 bytes.
            assert!(after < before + 16 * WRITES, "the heap grew from {before} to {after} bytes");
        }
    };
    // In a process of its own, since other tests use the heap too.
    stand_in::rerun(|_| {}, body);
}

#[test]
fn each_leaf_of_a_cancelled_write_follows_its_own_readers_alone() {
    let rig = Rig::new();
    let leaves = [rig.holding(&[1]), rig.holding(&[2])];
    let mut pair = bufferry::ShapedBuffer::tuple(rig.device(), leaves).unwrap();
    let (value, export) = (rig.from_device(&pair).unwrap(), pair.view([0]).unwrap().export());
    cancel(rig.to_device_into(value, &mut pair).unwrap());

    let first = rig.to_device_into(row(&[3]), pair.view_mut([0]).unwrap()).unwrap();
    rig.launch(&rig.stream()).unwrap().donate(pair.view_mut([1]).unwrap()).unwrap();
    settle();
    assert!(first.status().is_none());
    drop(export);
    first.wait().unwrap();
}

#[test]
fn the_source_of_a_cancelled_copy_can_be_donated_as_soon_as_it_has_ended() {
    let rig = Rig::new();
    let (stream, mut to) = (rig.stream(), rig.holding(&[1]));
    let _export = to.as_view().export().unwrap();
    for _ in 0..200 {
        let mut from = rig.holding(&[2]);
        cancel(rig.copy(&from).over(&rig, &mut to).unwrap());
        rig.launch(&stream).unwrap().donate(&mut from).unwrap();
    }
}
