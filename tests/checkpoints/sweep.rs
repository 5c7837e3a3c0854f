//! Fails each read, write, sync and rename in turn, and kills the process at each.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::{env, fs};

use bufferry::{CheckpointProblem, Error, Load, Selection};

use crate::rig::{Watchdog, eventually, tiny_staging};
use crate::system::{Call, Watch, folder};
use crate::{Format, child, managers, model, tree};

/// Has `strike` decide the fate of the `nth` call from now. The slot then has that call.
fn at_call(
    folder: &Path,
    nth: usize,
    strike: impl Fn() -> Option<i32> + Send + Sync + 'static,
) -> (Watch, Arc<Mutex<Option<Call>>>) {
    let (calls, struck) = (AtomicUsize::new(0), Arc::new(Mutex::new(None)));
    let noted = Arc::clone(&struck);
    let hook = move |call| {
        (calls.fetch_add(1, SeqCst) == nth).then(|| *noted.lock().unwrap() = Some(call))?;
        strike()
    };
    (Watch::new(folder, hook), struck)
}

fn file_count(folder: &Path) -> usize {
    fs::read_dir(folder).unwrap().count()
}

#[test]
fn each_read_fails() {
    let _watchdog = Watchdog::new("");
    for (manager, format) in
        managers(tiny_staging()).iter().flat_map(|it| Format::ALL.map(|format| (it, format)))
    {
        let (folder, data) = (folder(), model(1));
        format.write(manager, folder.path(), &data).unwrap();
        let mut spoiled = Vec::new();
        for nth in 0.. {
            let (_watch, struck) = at_call(folder.path(), nth, || Some(libc::EIO));
            let Ok(checkpoint) = format.open(folder.path()).inspect_err(|error| {
                assert!(error.to_string().contains("Input/output error"), "{error}");
            }) else {
                continue;
            };
            let mut load = Load::new(&checkpoint);
            load.add(manager, Selection::all()).unwrap();
            let (buffers, transfer) = load.start().unwrap();
            let whole = transfer.wait().err().map(|error| error.to_string());
            let mut failures = Vec::new();
            for (leaf, tensor) in checkpoint.tensors().iter().enumerate() {
                match manager.from_device(buffers[0].view([leaf]).unwrap()) {
                    Ok(found) => assert_eq!(found, tree(&data).subtree(&[leaf]).unwrap()),
                    Err(Error::Checkpoint(error)) => {
                        assert_eq!(
                            (error.path(), error.tensor()),
                            (tensor.path(), Some(tensor.name()))
                        );
                        assert!(
                            matches!(error.problem(), CheckpointProblem::Io(it) if it.raw_os_error() == Some(libc::EIO))
                        );
                        failures.push(error.to_string());
                        spoiled.push(leaf);
                    }
                    Err(error) => panic!("{error}"),
                }
            }
            assert_eq!(failures, Vec::from_iter(whole), "one read spoils one tensor at most");
            drop(buffers);
            eventually(|| manager.stats().running + manager.stats().device.memory.in_use == 0);
            if struck.lock().unwrap().is_none() {
                break;
            }
        }
        assert!(spoiled.contains(&2) && spoiled.contains(&3), "{format:?}: {spoiled:?}");
    }
}

#[test]
fn each_step_of_a_save_fails() {
    let _watchdog = Watchdog::new("");
    for (manager, format) in
        managers(tiny_staging()).iter().flat_map(|it| Format::ALL.map(|format| (it, format)))
    {
        let (folder, [old, new]) = (folder(), [1, 2].map(model));
        let (mut failed, mut has_named_tensor) = (Vec::new(), false);
        for nth in 0.. {
            format.write(manager, folder.path(), &old).unwrap();
            let files = file_count(folder.path());
            let (watch, struck) = at_call(folder.path(), nth, || Some(libc::ENOSPC));
            let outcome = format.write(manager, folder.path(), &new);
            drop(watch);
            let (found, struck) =
                (format.read(manager, folder.path()).unwrap(), *struck.lock().unwrap());
            eventually(|| manager.stats().running + manager.stats().device.memory.in_use == 0);
            let Some(call) = struck else {
                assert!(outcome.is_ok() && found == new && file_count(folder.path()) == files);
                break;
            };
            failed.push(call);
            match outcome {
                Ok(()) => assert!(call == Call::Remove && found == new, "{call:?} went unreported"),
                Err(Error::Checkpoint(error)) => {
                    let text = error.to_string();
                    assert!(text.contains("No space left"), "{text}");
                    assert!(error.path().starts_with(folder.path()), "{text}");
                    has_named_tensor |= error.tensor().is_some();
                    match text.contains("the new file is in place") {
                        true => assert!(found == new),
                        false => {
                            assert!(found == old && file_count(folder.path()) == files, "{text}")
                        }
                    }
                }
                Err(error) => panic!("{error}"),
            }
        }
        assert!(
            [Call::Write, Call::Sync, Call::Rename].iter().all(|call| failed.contains(call)),
            "{failed:?}"
        );
        assert!(has_named_tensor);
    }
}

#[test]
fn a_save_is_killed_at_each_step() {
    const ORDERS: &str = "BUFFERRY_TEST_KILL";
    let ([manager, _], [old, new]) = (managers(tiny_staging()), [1, 2].map(model));
    // The last replaces one file with shards.
    let changes =
        [Format::ALL.map(|it| (it, it)).as_slice(), &[(Format::File, Format::Shards)]].concat();
    if let Ok(orders) = env::var(ORDERS) {
        let [change, nth, folder] = Vec::from_iter(orders.splitn(3, ' '))[..] else {
            unreachable!()
        };
        let _watch = at_call(folder.as_ref(), nth.parse().unwrap(), || {
            // SAFETY: it takes no memory.
            Some(unsafe { libc::raise(libc::SIGKILL) })
        });
        return changes[change.parse::<usize>().unwrap()]
            .1
            .write(&manager, folder.as_ref(), &new)
            .unwrap();
    }
    for (change, (before, after)) in changes.into_iter().enumerate() {
        let mut left = Vec::new();
        for nth in 0.. {
            let folder = folder();
            before.write(&manager, folder.path(), &old).unwrap();
            let orders = format!("{change} {nth} {}", folder.path().display());
            let status = child().env(ORDERS, orders).output().unwrap().status;
            let found = after.read(&manager, folder.path()).unwrap();
            assert!(found == old || found == new, "{after:?}, killed at call {nth}");
            left.push(found == new);
            if status.success() {
                break;
            }
            assert_eq!(status.signal(), Some(libc::SIGKILL));
            after.write(&manager, folder.path(), &old).unwrap();
            assert!(after.read(&manager, folder.path()).unwrap() == old);
        }
        assert!(left.len() > 8 && left.is_sorted() && !left[0] && left[left.len() - 1], "{left:?}");
    }
}
