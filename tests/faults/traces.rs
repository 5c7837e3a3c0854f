//! The trace file, which must stay whole whoever writes it and however they end.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;
use std::{env, thread};

use bufferry::{Device, DeviceOptions, Platform, Result, TransferManager, TransferOptions};
use bufferry_tests::process::in_fork;
use serde_json::{Value, json};
use stand_in::rerun;
use tempfile::TempDir;

use crate::rig::*;

const VARIABLE: &str = "BUFFERRY_TRACE";

fn new_path() -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace é.json");
    (folder, path)
}

fn host() -> Device {
    Device::open(Platform::Host, 0).unwrap()
}

/// Its small transfers are over when their calls return.
fn traced(path: &Path) -> Result<TransferManager> {
    TransferManager::with_options(host(), TransferOptions::default().trace(path))
}

fn upload(manager: &TransferManager, len: usize) {
    manager.to_device(row(&vec![1; len])).unwrap();
}

/// The first event of each span, and its last if it has ended.
fn spans(path: &Path) -> Vec<(Value, Option<Value>)> {
    let events: Vec<Value> = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    let span = |first: &Value| {
        let is_ours = |event: &&Value| ["pid", "id2"].iter().all(|key| event[key] == first[key]);
        let mut rest = events.iter().filter(is_ours).skip(1);
        let last = rest.next().inspect(|last| {
            assert_eq!((&last["ph"], &last["name"]), (&json!("e"), &first["name"]));
            assert!(last["ts"].as_f64() >= first["ts"].as_f64());
        });
        assert_eq!(rest.next(), None);
        (first.clone(), last.cloned())
    };
    events.iter().filter(|event| event["ph"] == "b").map(span).collect()
}

fn sizes(path: &Path) -> Vec<u64> {
    spans(path).iter().map(|(first, _)| first["args"]["bytes"].as_u64().unwrap()).collect()
}

#[test]
fn a_span_is_there_from_its_call_and_ends_with_the_devices_work() {
    let (_folder, path) = new_path();
    let rig = Rig::with(DeviceOptions::default(), TransferOptions::default().trace(&path));
    assert_eq!(spans(&path), []);
    let (stream, hold) = (rig.stream(), rig.backend.hold_all());
    let buffer = rig.to_device(row(&[1, 2, 3])).unwrap();
    let mut launch = rig.launch(&stream).unwrap();
    launch.read(&buffer).unwrap();
    // SAFETY: it has no kernel and no output.
    unsafe { launch.commit() }.unwrap();
    settle();
    assert!(matches!(spans(&path)[..], [(_, None), (_, None)]));

    hold.release();
    let label = "\"}\n]\\ \0é";
    rig.scope(label, |step| step.to_device(row(&[4]))).unwrap();
    rig.read(&rig.copy(&buffer).to(&rig).unwrap());
    rig.shutdown(Instant::now() + PATIENCE).unwrap();

    let (first, last): (Vec<_>, Vec<_>) = spans(&path).into_iter().unzip();
    let kinds = ["to_device", "launch", "step", "to_device", "device_to_device", "from_device"];
    let names = Vec::from_iter(first.iter().map(|event| event["name"].as_str().unwrap()));
    assert_eq!(names, kinds.map(|kind| format!("{kind} {}", rig.device())));
    assert_eq!(first[2]["args"], json!({ "step": label }));
    assert_eq!(first[3]["args"], json!({ "bytes": 1, "leaves": 1, "step": label }));
    assert!(last.iter().all(Option::is_some));
    assert_eq!(last[4].as_ref().unwrap()["args"], json!({ "route": "on_device" }));
}

#[test]
fn threads_and_managers_share_a_file() {
    share_a_file(|write| assert!(write()));
}

/// A test of its own, since ThreadSanitizer lets no forked child start a thread.
#[test]
fn a_forked_child_shares_the_file_with_its_parents_threads() {
    share_a_file(|write| in_fork(write));
}

/// Several threads write spans while `run` runs one more writer.
fn share_a_file(run: fn(&dyn Fn() -> bool)) {
    const EACH: usize = 50;
    let body = || {
        let path = PathBuf::from(env::var_os(VARIABLE).unwrap());
        let shared = TransferManager::new(host());
        upload(&shared, 0);
        let work = |manager: &TransferManager, number: usize| {
            (1..=EACH).for_each(|len| upload(manager, number * EACH + len));
            true
        };
        thread::scope(|threads| {
            threads.spawn(|| work(&shared, 0));
            threads.spawn(|| work(&shared, 1));
            threads.spawn(|| work(&traced(&path).unwrap(), 2));
            run(&|| work(&TransferManager::new(host()), 3));
        });
        work(&traced(&path).unwrap(), 4);

        let mut sizes = sizes(&path);
        sizes.sort();
        assert_eq!(sizes, Vec::from_iter(0..=5 * EACH as u64));
        assert!(spans(&path).iter().all(|(_, last)| last.is_some()));
    };
    let (_folder, path) = new_path();
    rerun(|command| _ = command.env(VARIABLE, &path), body);
}

#[test]
fn a_forked_child_does_not_end_its_parents_spans() {
    let (_folder, path) = new_path();
    let manager = traced(&path).unwrap();
    let launch = manager.launch(&manager.device().create_stream(Default::default()).unwrap());
    let mut launch = Some(launch.unwrap());
    in_fork(|| launch.take().is_some());
    assert!(matches!(spans(&path)[..], [(_, None)]));
}

#[test]
fn the_next_writer_mends_what_a_killed_one_left() {
    let (_folder, path) = new_path();
    let manager = traced(&path).unwrap();
    upload(&manager, 1);
    let whole = fs::read(&path).unwrap();
    for len in (0..600).step_by(5).chain(250..260) {
        let cut_off = [&whole[..whole.len() - 2], &b",{\"x\":\"".repeat(100)[..len]].concat();
        fs::write(&path, cut_off).unwrap();
        upload(&traced(&path).unwrap(), 2);
        upload(&manager, 3);
        assert_eq!(sizes(&path), [1, 2, 3]);
    }
    fs::write(&path, "").unwrap();
    upload(&manager, 4);
    assert_eq!(sizes(&path), [4]);
}

#[test]
fn a_path_that_cannot_take_a_trace_is_refused_and_left_alone() {
    let (folder, path) = new_path();
    let refusal = |path: &Path| traced(path).unwrap_err().to_string();
    for text in ["[]", &"precious ".repeat(100)] {
        fs::write(&path, text).unwrap();
        assert!(refusal(&path).contains("holds something else"));
        assert_eq!(fs::read_to_string(&path).unwrap(), text);
    }
    assert!(refusal(folder.path()).contains("Is a directory"));
    assert!(refusal(Path::new("/dev/null")).contains("not a regular file"));
    let missing = refusal(&folder.path().join("missing/trace"));
    assert!(missing.contains("missing/trace") && missing.contains("No such file"), "{missing}");
}

#[test]
fn a_bad_variable_fails_all_work_unless_an_option_replaces_it() {
    let (folder, path) = new_path();
    let body = || {
        let manager = TransferManager::new(host());
        let errors = [
            manager.to_device(row(&[1])).unwrap_err(),
            manager.allocate(&shape("u8[1]")).unwrap_err(),
            TransferManager::with_options(host(), TransferOptions::default()).unwrap_err(),
        ];
        assert!(errors.iter().all(|error| error.to_string().starts_with(VARIABLE)));
        upload(&traced(&path).unwrap(), 1);
        assert_eq!(sizes(&path), [1]);
    };
    rerun(|command| _ = command.env(VARIABLE, folder.path()), body);
}

#[test]
fn a_full_disk_ends_the_trace_whole_and_no_transfer() {
    let body = || {
        let (_folder, path) = new_path();
        let limit = libc::rlimit { rlim_cur: 4 * KIB as u64, rlim_max: 4 * KIB as u64 };
        // SAFETY: the limit is valid, and this process is the test's own.
        unsafe {
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
            assert_eq!(libc::setrlimit(libc::RLIMIT_FSIZE, &limit), 0);
        }
        let manager = traced(&path).unwrap();
        (0..100).for_each(|_| upload(&manager, 1));
        assert!((5..100).contains(&sizes(&path).len()));
    };
    if let Some(output) = rerun(|_| (), body) {
        assert_eq!(output.matches("stops here: File too large").count(), 1, "{output}");
    }
}

#[test]
fn a_lock_that_is_kept_ends_the_trace_and_no_transfer() {
    let body = || {
        let (_folder, path) = new_path();
        let manager = traced(&path).unwrap();
        upload(&manager, 1);
        let stopped_writer = fs::File::open(&path).unwrap();
        stopped_writer.lock().unwrap();
        (0..100).for_each(|_| upload(&manager, 2));
        assert_eq!(sizes(&path), [1]);
    };
    if let Some(output) = rerun(|_| (), body) {
        assert_eq!(output.matches("keeps it locked").count(), 1, "{output}");
    }
}
