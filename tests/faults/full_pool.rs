//! Calls that never block, on a pool that is full of dropped memory which is still in use.

use std::sync::mpsc;
use std::time::Duration;

use bufferry::testing::Hold;
use bufferry::{DeviceOptions, OwnedLiteral, ShapedBuffer};

use crate::rig::*;

const LEN: usize = 20 * KIB;

/// With no end to its patience, a call that waits hangs.
fn room_for_one() -> Rig {
    let limits = DeviceOptions::default().memory_limit(32 * KIB).host_limit(32 * KIB);
    Rig::with(limits.allocation_patience(Duration::MAX), tiny_staging())
}

/// A reader that is held up, and a way to ask what it saw.
type Reader = (Hold, Box<dyn FnOnce() -> Vec<u8>>);

fn kernel(rig: &Rig, buffer: &ShapedBuffer) -> Reader {
    let (stream, (sender, seen)) = (rig.stream(), mpsc::channel());
    let (hold, mut launch) = (stream.hold().unwrap(), rig.launch(&stream).unwrap());
    launch.read(buffer).unwrap();
    launch.run(move |inputs, _| sender.send(inputs[0].to_vec()).unwrap()).unwrap();
    (hold, Box::new(move || seen.recv().unwrap()))
}

/// It has chunks left to issue, so the block is still the transfer's, and the pool knows nothing of its drop.
fn download(rig: &Rig, buffer: &ShapedBuffer) -> Reader {
    let (hold, download) = (rig.backend.hold_next(), rig.from_device_async(buffer));
    settle();
    assert_eq!(rig.stats().running, 1);
    (hold, Box::new(|| bytes_of(&download.wait().unwrap())))
}

/// `write` makes a buffer of the bytes, and hands it over before anything waits for it.
fn check(write: impl Fn(&Rig, &[u8], Box<dyn FnOnce(ShapedBuffer) + '_>)) {
    let [old, new] = [1, 2].map(|seed| pattern(LEN, seed));
    for reader in [kernel, download] {
        let rig = room_for_one();
        let dropped = rig.holding(&old);
        let ((hold, seen), address) =
            (reader(&rig, &dropped), dropped.as_view().addresses().next());
        drop(dropped);
        let returned = |buffer: ShapedBuffer| {
            assert_eq!(buffer.as_view().addresses().next(), address);
            settle();
            assert!(buffer.definition_event().status().is_none(), "the write passed the reader");
            hold.release();
            assert!(seen() == old);
            assert!(rig.read(&buffer) == new);
        };
        write(&rig, &new, Box::new(returned));
        eventually(|| rig.stats().device.memory.in_use == 0);
    }
}

#[test]
fn an_owned_upload_takes_busy_memory_and_waits_its_turn() {
    check(|rig, data, returned| {
        returned(rig.to_device(OwnedLiteral::from_literal(&row(data)).unwrap()).unwrap());
    });
}

#[test]
fn a_scopes_upload_takes_busy_memory_and_waits_its_turn() {
    check(|rig, data, returned| {
        rig.scope("step", |step| step.to_device(row(data)).map(returned)).unwrap();
    });
}

#[test]
fn a_copy_takes_busy_memory_and_waits_its_turn() {
    let other = Rig::over(
        bufferry::testing::TestBackend::discrete_host(1),
        DeviceOptions::default(),
        tiny_staging(),
    );
    check(|rig, data, returned| returned(other.copy(&other.holding(data)).to(rig).unwrap()));
    check(|rig, data, returned| {
        returned(other.copy(&other.holding(data)).relayed().to(rig).unwrap());
    });
}

#[test]
fn memory_that_a_live_buffer_has_is_refused_without_a_wait() {
    let (rig, data) = (room_for_one(), pattern(LEN, 1));
    let live = rig.holding(&data);
    let _reader = download(&rig, &live);
    let upload = rig.to_device(OwnedLiteral::from_literal(&row(&data)).unwrap());
    for refused in [upload, rig.copy(&live).to(&rig)] {
        assert!(refused.unwrap_err().out_of_memory().is_some());
    }
}

#[test]
fn a_download_returns_on_a_full_host_pool_and_completes_later() {
    let (rig, [old, new]) = (room_for_one(), [1, 2].map(|seed| pattern(LEN, seed)));
    let mut on_host = rig.allocate(&shape(&format!("u8[{LEN}]{{0:S(6)}}"))).unwrap();
    rig.to_device_into(row(&old), &mut on_host).unwrap();
    let (source, (hold, seen)) = (rig.holding(&new), kernel(&rig, &on_host));
    drop(on_host);
    let download = rig.from_device_async(&source);
    settle();
    assert!(download.status().is_none());
    hold.release();
    assert!(bytes_of(&download.wait().unwrap()) == new);
    assert!(seen() == old);
}
