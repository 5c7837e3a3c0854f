//! What a save does to the folder that it replaces, and what readers see meanwhile.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use bufferry::{Error, Save, Selection};

use crate::rig::{Watchdog, bytes_of, tiny_staging};
use crate::system::{Call, Watch, folder};
use crate::{Format, NAMES, child, managers, model, tree};

const INDEX: &str = "model.safetensors.index.json";

fn names_in(folder: &Path) -> Vec<String> {
    let names = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names = Vec::from_iter(names);
    names.sort();
    names
}

#[test]
fn readers_never_see_shards_of_two_saves() {
    let ([manager, _], folder, _watchdog) = (managers(tiny_staging()), folder(), Watchdog::new(""));
    let (models, is_over) = ([0, 1, 2, 3].map(model), AtomicBool::new(false));
    Format::File.write(&manager, folder.path(), &models[0]).unwrap();
    thread::scope(|scope| {
        let reader = scope.spawn(|| {
            while !is_over.load(SeqCst) {
                assert!(models.contains(&Format::Shards.read(&manager, folder.path()).unwrap()));
            }
        });
        let savers = models.chunks(2).map(|own| {
            scope.spawn(|| {
                let [manager, _] = managers(tiny_staging());
                own.iter()
                    .cycle()
                    .take(20)
                    .for_each(|it| Format::Shards.write(&manager, folder.path(), it).unwrap());
            })
        });
        let saved = Vec::from_iter(savers).into_iter().all(|saver| saver.join().is_ok());
        is_over.store(true, SeqCst);
        assert!(saved && reader.join().is_ok());
    });
    assert_eq!(names_in(folder.path()).len(), 4, "three shards and the index");
}

#[test]
fn an_open_checkpoint_outlasts_the_next_save() {
    let [manager, _] = managers(tiny_staging());
    for format in Format::ALL {
        let folder = folder();
        format.write(&manager, folder.path(), &model(1)).unwrap();
        let earlier = format.open(folder.path()).unwrap();
        format.write(&manager, folder.path(), &model(2)).unwrap();
        let found =
            manager.from_device(&manager.load(&earlier, Selection::all()).unwrap()).unwrap();
        assert!(
            bytes_of(&found) == model(1)
                && format.read(&manager, folder.path()).unwrap() == model(2)
        );
    }
}

#[test]
fn shards_replace_only_the_earlier_checkpoint_and_keep_its_mode() {
    let ([manager, _], root) = (managers(tiny_staging()), folder());
    let folder = &root.path().join("new/folder");
    Format::Shards.write(&manager, folder, &model(1)).unwrap();
    let plain = [1, 2, 3].map(|it| format!("model-0000{it}-of-00003.safetensors"));
    assert_eq!(names_in(folder), [&plain[..], &[INDEX.into()]].concat());

    let others = ["adapter.safetensors", "config.json", "model-00001-of-00009.safetensors"];
    let killed = "model-00001-of-00002-0123456789abcdef.safetensors";
    others.iter().chain([&killed]).for_each(|name| fs::write(folder.join(name), "x").unwrap());
    fs::set_permissions(folder.join(INDEX), fs::Permissions::from_mode(0o640)).unwrap();
    Format::Shards.write(&manager, folder, &model(2)).unwrap();
    let (kept, new): (Vec<_>, Vec<_>) =
        names_in(folder).into_iter().partition(|it| others.contains(&it.as_str()));
    assert_eq!((kept, new.len()), (others.map(String::from).to_vec(), 4));
    for name in new {
        assert!(!plain.contains(&name) && name != killed);
        assert_eq!(folder.join(name).metadata().unwrap().permissions().mode() & 0o777, 0o640);
    }
}

#[test]
fn shards_replace_links_and_leave_what_they_led_to() {
    let ([manager, _], blobs, snapshot) = (managers(tiny_staging()), folder(), folder());
    Format::Shards.write(&manager, blobs.path(), &model(1)).unwrap();
    names_in(blobs.path())
        .iter()
        .for_each(|it| symlink(blobs.path().join(it), snapshot.path().join(it)).unwrap());
    assert!(Format::Shards.read(&manager, snapshot.path()).unwrap() == model(1));
    Format::Shards.write(&manager, snapshot.path(), &model(2)).unwrap();
    let found = [&blobs, &snapshot].map(|it| Format::Shards.read(&manager, it.path()).unwrap());
    assert!(found == [1, 2].map(model));
}

#[test]
fn a_path_that_cannot_be_written_is_named() {
    let ([manager, _], folder, _watchdog) = (managers(tiny_staging()), folder(), Watchdog::new(""));
    let (data, at) = (model(1), |name| folder.path().join(name));
    let buffer = manager.to_device(tree(&data)).unwrap();
    fs::write(at("file"), "kept").unwrap();
    assert!(std::process::Command::new("mkfifo").arg(at("pipe")).status().unwrap().success());
    for (mut save, wanted) in [
        (Save::shards(at("file"), 1), "file\": it is a file, and shards need a folder"),
        (Save::safetensors(at("missing/out")), "out\": cannot create a file in the folder"),
        (Save::safetensors(at("pipe")), "pipe\": it is not a regular file"),
        (Save::safetensors(folder.path()), "Is a directory"),
    ] {
        save.add(&manager, &buffer, NAMES).unwrap();
        let text = save.start().unwrap_err().to_string();
        assert!(text.contains(wanted), "{text}");
    }
    assert_eq!(fs::read(at("file")).unwrap(), b"kept");
}

#[test]
fn a_save_that_began_earlier_does_not_replace_a_later_one() {
    let [manager, _] = managers(tiny_staging());
    for format in Format::ALL {
        let (folder, [older, newer]) = (folder(), [1, 2].map(model));
        let (late, mut producer) = manager.promise(tree(&older).shape()).unwrap();
        let saving = format.save(&manager, folder.path(), &late).start().unwrap();
        format.write(&manager, folder.path(), &newer).unwrap();
        producer.fill([], tree(&older)).unwrap();
        saving.durable.wait().unwrap();
        assert!(format.read(&manager, folder.path()).unwrap() == newer);
    }
}

#[test]
fn the_deadline_holds_while_the_folder_is_locked() {
    let ([manager, _], folder, [old, new]) =
        (managers(tiny_staging()), folder(), [1, 2].map(model));
    Format::Shards.write(&manager, folder.path(), &old).unwrap();
    let (lock, buffer) =
        (fs::File::open(folder.path()).unwrap(), manager.to_device(tree(&new)).unwrap());
    lock.try_lock().unwrap();
    let mut save = Format::Shards.save(&manager, folder.path(), &buffer);
    save.deadline(Instant::now() + Duration::from_millis(300));
    assert!(matches!(save.start().unwrap().durable.wait(), Err(Error::TimedOut)));
    assert!(Format::Shards.read(&manager, folder.path()).unwrap() == old);
}

#[test]
fn a_mount_point_is_refused_and_not_written_over() {
    let ([manager, _], folder) = (managers(tiny_staging()), folder());
    Format::File.write(&manager, folder.path(), &model(1)).unwrap();
    let _watch = Watch::new(folder.path(), |call| (call == Call::Rename).then_some(libc::EBUSY));
    let text = Format::File.write(&manager, folder.path(), &model(2)).unwrap_err().to_string();
    assert!(text.contains("cannot put the new file in its place"), "{text}");
    assert!(Format::File.read(&manager, folder.path()).unwrap() == model(1));
}

#[test]
fn another_users_file_is_replaced_in_one_step_and_shown_to_nobody_new() {
    const FOLDER: &str = "BUFFERRY_TEST_FOLDER";
    const NOBODY: u32 = 65534;
    let [manager, _] = managers(tiny_staging());
    if let Ok(folder) = std::env::var(FOLDER) {
        // SAFETY: these take no memory.
        assert_eq!(unsafe { libc::setgid(NOBODY) | libc::setuid(NOBODY) }, 0);
        return Format::File.write(&manager, folder.as_ref(), &model(2)).unwrap();
    }
    for (group, mode, wanted) in [(NOBODY, 0o660, 0o660), (5678, 0o662, 0o622)] {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model.safetensors");
        Format::File.write(&manager, folder.path(), &model(1)).unwrap();
        if chown(&path, Some(1234), Some(group)).is_err() {
            return println!("skipped: only root can give a file away");
        }
        fs::set_permissions(&path, PermissionsExt::from_mode(mode)).unwrap();
        fs::set_permissions(&folder, PermissionsExt::from_mode(0o777)).unwrap();
        let inode = path.metadata().unwrap().ino();
        assert!(child().env(FOLDER, folder.path()).output().unwrap().status.success());
        let new = path.metadata().unwrap();
        assert!(
            new.ino() != inode && Format::File.read(&manager, folder.path()).unwrap() == model(2)
        );
        assert_eq!((new.gid(), new.mode() & 0o777), (NOBODY, wanted));
    }
}
