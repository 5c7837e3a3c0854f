//! Memory that other code lends, or is lent.

use std::sync::mpsc;
use std::time::Instant;

use bufferry::testing::Call;
use bufferry::{Address, Error, FaultKind, Frontier, LiteralMut, MemoryKind, Op};

use crate::rig::*;

fn memory(len: usize) -> *mut u8 {
    vec![1; len].leak().as_mut_ptr()
}

#[test]
fn an_imports_first_write_follows_its_lenders_reads() {
    let (rig, start) = (Rig::new(), Address::of_host(memory(4)));
    // SAFETY: a discrete host's memory is ordinary memory, and this is leaked.
    let block = unsafe { rig.device().import_memory(MemoryKind::Device, start, 4, drop) }.unwrap();
    let lender = rig.stream();
    let hold = lender.hold().unwrap();
    block.note_use(&lender.record().unwrap());
    let mut buffer = rig.import(&shape("u8[4]"), [block], None).unwrap();
    assert_eq!(rig.read(&buffer), [1; 4]);
    let overwrite = rig.to_device_into(row(&[2; 4]), &mut buffer).unwrap();
    settle();
    assert!(overwrite.status().is_none());
    hold.release();
    assert_eq!(rig.read(&buffer), [2; 4]);
}

#[test]
fn an_export_outlasts_a_reader_whose_stream_is_gone() {
    let rig = Rig::new();
    let mut buffer = rig.holding(&[1]);
    let (mut export, hold) = (buffer.as_view().export().unwrap(), rig.stream().hold().unwrap());
    export.note_device_use();
    drop(export);
    let overwrite = rig.to_device_into(row(&[2]), &mut buffer).unwrap();
    settle();
    assert!(overwrite.status().is_none());
    hold.release();
    assert_eq!(rig.read(&buffer), [2]);
}

#[test]
fn a_past_wait_for_the_whole_device_makes_no_donation_wait_on_the_host() {
    let rig = Rig::new();
    let (mut buffer, stream) = (rig.holding(&[1]), rig.stream());
    buffer.as_view().export().unwrap().note_device_use();
    settle();
    let _hold = stream.hold().unwrap();
    let mut reader = rig.launch(&stream).unwrap();
    reader.read(&buffer).unwrap();
    reader.run(|_, _| ()).unwrap();
    let limited = rig.with_deadline(Instant::now() + PATIENCE / 10);
    limited.launch(&rig.stream()).unwrap().donate(&mut buffer).unwrap();
}

#[test]
fn no_device_writes_memory_that_is_pinned_for_reading() {
    let body = || {
        let manager = bufferry::TransferManager::new(bufferry::Device::open_default().unwrap());
        let (start, data) = (memory(MIB), pattern(MIB, 1));
        // SAFETY: the memory is leaked, and is written only before it becomes a buffer.
        let block = unsafe { manager.device().pin_read_only(start, MIB, drop) }.unwrap();
        let buffer = manager.to_device(row(&data)).unwrap();
        // SAFETY: nothing else uses the memory until the download has ended.
        let download = unsafe {
            let to = LiteralMut::array(std::slice::from_raw_parts_mut(start, MIB), [MIB]).unwrap();
            manager.from_device_into_raw(&buffer, to, drop)
        };
        download.unwrap().wait().unwrap();

        let mut view = manager.import(&shape("u8[1048576]{0:S(5)}"), [block], None).unwrap();
        assert!(bytes_of(&manager.from_device(&view).unwrap()) == data);
        let refused = manager.to_device_into(row(&data), &mut view);
        assert!(matches!(refused, Err(Error::ReadOnly { .. })));
    };
    stand_in::StandIn::new().rerun(body);
}

#[test]
fn passing_on_a_refused_submission_waits_for_what_it_enqueued() {
    let rig = Rig::new();
    let block = rig.device().memory(MemoryKind::Device).allocate(4).unwrap();
    let (fill, hold) = (Op::Fill { byte: 0, to: block.address(), len: 4 }, rig.backend.hold_next());
    rig.backend.inject(Call::Enqueue, 2, FaultKind::Failed);
    // SAFETY: the block outlasts the work.
    let refusal = unsafe { rig.stream().submit(&Frontier::default(), &[fill; 2]) }.unwrap_err();
    let (report, reports) = mpsc::channel();
    std::thread::spawn(move || report.send(Error::from(refusal)));
    settle();
    assert!(reports.try_recv().is_err());
    hold.release();
    assert!(reports.recv_timeout(PATIENCE).unwrap().fault().is_some());
}
