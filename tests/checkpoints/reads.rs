//! Which bytes a load reads, how, and what it makes of a file that changes meanwhile.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant, SystemTime};

use bufferry::{
    Checkpoint, CheckpointProblem, Error, Layout, Literal, Load, PrimitiveType, ReadMode, Region,
    Save, Selection, TransferManager, TransferOptions,
};

use crate::rig::{KIB, MIB, PATIENCE, Rig, Watchdog, bytes_of, pattern, row, settle, tiny_staging};
use crate::system::{Call, Watch, folder};
use crate::{Format, managers, model, tree};

/// One tensor, `it`, after a few bytes that put it off every boundary.
fn holding(manager: &TransferManager, folder: &Path, value: &Literal<'_>) -> Checkpoint {
    let buffer = manager
        .to_device(Literal::tuple([Literal::scalar(&1u64), value.clone()]).unwrap())
        .unwrap();
    let mut save = Save::safetensors(folder.join("model.safetensors"));
    save.add(manager, &buffer, ["first", "it"]).unwrap();
    save.start().unwrap().durable.wait().unwrap();
    Checkpoint::open(folder).unwrap()
}

/// Runs a load, and gives its buffers' bytes and the buffered and the direct bytes that it asked for.
fn counted(
    checkpoint: &Checkpoint,
    mode: ReadMode,
    entries: &[(&TransferManager, Selection)],
    refuses: fn(Call) -> bool,
) -> (Vec<Vec<u8>>, [usize; 2]) {
    let (counts, mut load) = (Arc::new(Mutex::new([0, 0])), Load::new(checkpoint));
    let counting = Arc::clone(&counts);
    let _watch = Watch::new(checkpoint.path().parent().unwrap(), move |call| {
        if let Call::Read { len, is_direct, .. } = call {
            counting.lock().unwrap()[usize::from(is_direct)] += len;
        }
        refuses(call).then_some(libc::EINVAL)
    });
    entries.iter().for_each(|(manager, it)| _ = load.add(manager, it.clone()).unwrap());
    load.read_mode(mode);
    let (buffers, transfer) = load.start().unwrap();
    transfer.wait().unwrap();
    let found = entries
        .iter()
        .zip(&buffers)
        .map(|((manager, _), it)| bytes_of(&manager.from_device(it).unwrap()));
    (found.collect(), *counts.lock().unwrap())
}

#[test]
fn only_the_wanted_rows_are_read_and_those_once() {
    let ([host, discrete], folder, data) =
        (managers(TransferOptions::default()), folder(), pattern(8 * MIB, 1));
    let checkpoint =
        holding(&host, folder.path(), &Literal::array(&data, [4, 32, 64 * KIB]).unwrap());
    let part = |region| Selection::tensor("it").region(&region);
    let read = |entries: &[_]| counted(&checkpoint, ReadMode::Buffered, entries, |_| false).1[0];
    for manager in [&host, &discrete] {
        assert_eq!(read(&[(manager, part(Region::slice(0, 1..2)))]), 2 * MIB);
        assert_eq!(read(&[(manager, part(Region::slice(1, 3..7)))]), MIB);
        assert_eq!(read(&[(manager, part(Region::indices(1, [31, 0, 31])))]), MIB / 2);
        assert_eq!(read(&[(manager, part(Region::slice(2, 100..1124)))]), 128 * KIB);
        assert_eq!(read(&[(manager, part(Region::slice(0, 2..2)))]), 0);
    }
    // Its columns cut bytes on the device, so it is one band, but only of the wanted rows.
    let narrow = vec![1u8; MIB];
    let narrow =
        Literal::from_bytes(&"f4e2m1fn[1024,1024]".parse().unwrap(), [&narrow[..]]).unwrap();
    let columns =
        part(Region::slice(0, 17..40)).layout(Layout::column_major(2).with_element_size_in_bits(4));
    let other = self::folder();
    let (_, [bytes, _]) = counted(
        &holding(&host, other.path(), &narrow),
        ReadMode::Buffered,
        &[(&host, columns)],
        |_| false,
    );
    assert!((23 * 512..=24 * 512).contains(&bytes));

    let transposed = Selection::tensor("it").layout(Layout::new([1, 2, 0]));
    let replicas = [(&host, "it".into()), (&discrete, "it".into()), (&discrete, transposed)];
    assert_eq!(read(&replicas), 8 * MIB);
}

fn takes_direct_reads(checkpoint: &Checkpoint) -> bool {
    File::options().read(true).custom_flags(libc::O_DIRECT).open(checkpoint.path()).is_ok()
}

#[test]
fn direct_reads_give_the_same_bytes_also_where_they_are_refused() {
    for manager in managers(TransferOptions::default()) {
        let (folder, data) = (folder(), pattern(3 * MIB + 5, 1));
        let checkpoint =
            holding(&manager, folder.path(), &Literal::array(&data, [data.len()]).unwrap());
        let load =
            |refuses| counted(&checkpoint, ReadMode::Direct, &[(&manager, "it".into())], refuses);
        let (found, [buffered, direct]) = load(|_| false);
        assert!(found == [&data[..]]);
        assert!(buffered == 0 && direct >= data.len() || !takes_direct_reads(&checkpoint));
        let refusals: [fn(Call) -> bool; 2] = [
            |call| call == Call::OpenDirect,
            |call| matches!(call, Call::Read { is_direct: true, .. }),
        ];
        for refuses in refusals {
            let (found, [buffered, _]) = load(refuses);
            assert!(found == [&data[..]] && buffered == data.len());
        }
    }
}

#[test]
fn a_cached_file_is_read_through_the_cache_and_a_cold_one_is_tried_both_ways() {
    let ([manager, _], folder, data) =
        (managers(TransferOptions::default()), folder(), vec![7u8; 128 * MIB]);
    let checkpoint =
        holding(&manager, folder.path(), &Literal::array(&data, [data.len()]).unwrap());
    let load = || counted(&checkpoint, ReadMode::Auto, &[(&manager, "it".into())], |_| false).1;
    assert_eq!(load(), [data.len(), 0]);

    let (file, mut byte) = (File::open(checkpoint.path()).unwrap(), 0u8);
    let target = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
    // SAFETY: the file is open, and the read is of one byte into `byte`.
    let is_cold = unsafe {
        libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED);
        libc::preadv2(file.as_raw_fd(), &target, 1, MIB as _, libc::RWF_NOWAIT) < 0
            && std::io::Error::last_os_error().kind() == std::io::ErrorKind::WouldBlock
    };
    if !is_cold || !takes_direct_reads(&checkpoint) {
        return println!(
            "skipped: this file system cannot say what is cached, or has no direct reads"
        );
    }
    assert!(load().iter().all(|bytes| (30 * MIB..98 * MIB).contains(bytes)));
}

#[test]
fn a_file_that_is_cut_during_the_load_leaves_the_tensors_that_have_landed() {
    let _watchdog = Watchdog::new("");
    for manager in managers(tiny_staging().threads(1)) {
        for format in [Format::File, Format::StoredLiteral] {
            let (folder, data) = (folder(), model(1));
            format.write(&manager, folder.path(), &data).unwrap();
            let checkpoint = format.open(folder.path()).unwrap();
            let file = File::options().write(true).open(checkpoint.path()).unwrap();
            let cut = checkpoint.tensors()[2].bytes().end - 9;
            let _watch = Watch::new(folder.path(), move |call| {
                matches!(call, Call::Read { offset, len, .. } if offset + len as u64 > cut)
                    .then(|| file.set_len(cut).unwrap());
                None
            });
            let mut load = Load::new(&checkpoint);
            load.add(&manager, Selection::all()).unwrap();
            let (buffers, transfer) = load.start().unwrap();
            assert!(transfer.wait().unwrap_err().to_string().contains("cut off"));
            for (leaf, tensor) in checkpoint.tensors().iter().enumerate() {
                let wanted = format!(
                    "{:?}: tensor {:?}: the file is cut off: it has {cut} bytes",
                    tensor.path(),
                    tensor.name()
                );
                match manager.from_device(buffers[0].view([leaf]).unwrap()) {
                    Ok(found) => {
                        assert!(leaf < 2 && found == tree(&data).subtree(&[leaf]).unwrap())
                    }
                    Err(error) => {
                        assert!(leaf >= 2 && error.to_string().starts_with(&wanted), "{error}")
                    }
                }
            }
        }
    }
}

#[test]
fn a_file_that_is_written_after_it_was_opened_never_passes_for_the_old_one() {
    let [manager, _] = managers(tiny_staging());
    for format in [Format::File, Format::StoredLiteral] {
        for change in [-1, 0, 1] {
            let folder = folder();
            format.write(&manager, folder.path(), &model(1)).unwrap();
            let file = File::options()
                .write(true)
                .open(format.open(folder.path()).unwrap().path())
                .unwrap();
            file.set_modified(SystemTime::now() - Duration::from_secs(1)).unwrap();
            let checkpoint = format.open(folder.path()).unwrap();
            let first = &checkpoint.tensors()[0];
            file.write_all_at(&[0; 8], first.bytes().start).unwrap();
            file.set_len(file.metadata().unwrap().len().strict_add_signed(change)).unwrap();
            let error = manager.from_device(&manager.load(&checkpoint, first.name()).unwrap());
            let Err(Error::Checkpoint(error)) = error else { panic!("{error:?}") };
            assert!(matches!(
                (format, change, error.problem()),
                (Format::StoredLiteral, _, CheckpointProblem::Checksum)
                    | (Format::File, -1, CheckpointProblem::CutOff { .. })
                    | (Format::File, 0.., CheckpointProblem::Changed)
            ));
        }
    }
}

#[test]
fn loads_that_wait_for_one_device_leave_another_its_staging() {
    let (near, far, folder) = (Rig::with(Default::default(), tiny_staging()), Rig::new(), folder());
    let data = pattern(64 * KIB, 1);
    let checkpoint = holding(&near, folder.path(), &row(&data));
    let hold = far.backend.hold_all();
    let loads = [(); 8].map(|()| {
        let mut load = Load::new(&checkpoint);
        [&near, &far].into_iter().for_each(|rig| _ = load.add(rig, "it").unwrap());
        load.start().unwrap()
    });
    settle();
    assert!(near.read(&near.holding(&data)) == data);
    hold.release();
    assert!(
        loads
            .iter()
            .all(|(buffers, _)| near.read(&buffers[0]) == data && far.read(&buffers[1]) == data)
    );
}

#[test]
fn a_slow_disk_holds_up_neither_the_tensors_that_have_landed_nor_other_transfers() {
    let _watchdog = Watchdog::new("");
    for manager in managers(TransferOptions::default().threads(1)) {
        let (folder, data) = (folder(), pattern(4 * MIB, 1));
        let checkpoint =
            holding(&manager, folder.path(), &Literal::array(&data, [data.len()]).unwrap());
        let (resume, paused) = mpsc::channel::<()>();
        let paused = Mutex::new(paused);
        let _watch = Watch::new(folder.path(), move |call| {
            matches!(call, Call::Read { offset, .. } if offset > 2 * MIB as u64)
                .then(|| paused.lock().unwrap().recv());
            None
        });
        let buffer = manager.load(&checkpoint, Selection::all()).unwrap();
        assert_eq!(manager.from_device(buffer.view([0]).unwrap()).unwrap(), Literal::scalar(&1u64));
        let source = bufferry::Source::owned(data.clone(), |it| Ok(row(it))).unwrap();
        assert!(
            bytes_of(&manager.from_device(&manager.to_device(source).unwrap()).unwrap()) == data
        );
        assert!(buffer.definition_event().status().is_none());
        assert!(matches!(manager.shutdown(Instant::now()), Err(Error::TimedOut)));
        drop(resume);
        manager.shutdown(Instant::now() + PATIENCE).unwrap();
        assert!(matches!(buffer.definition_event().status(), Some(Ok(()))));
    }
}

#[test]
fn a_progress_callback_may_panic_or_try_to_wait_for_its_own_load() {
    let ([manager, _], folder, _watchdog) = (managers(tiny_staging()), folder(), Watchdog::new(""));
    let checkpoint =
        holding(&manager, folder.path(), &Literal::array(&[0.5f32; 3000], [3000]).unwrap());
    let ((give, given), (tell, told)) =
        (mpsc::channel::<bufferry::DefinitionEvent>(), mpsc::channel());
    let mut load = Load::new(&checkpoint);
    load.add(&manager, Selection::all().cast(PrimitiveType::F16)).unwrap();
    load.on_progress(move |_| tell.send(given.recv().expect("on purpose").wait()).unwrap());
    let (_, transfer) = load.start().unwrap();
    give.send(transfer.event().clone()).unwrap();
    drop(give);
    transfer.wait().unwrap();
    assert!(matches!(Vec::from_iter(told.try_iter())[..], [Err(Error::WouldDeadlock)]));
}
