//! Groups of `measure` run to their end, with the stand-in driver for CUDA. Nothing here looks at a time.

#![cfg(target_os = "linux")]

use std::process::{Command, Output};

use serde_json::Value;
use stand_in::StandIn;

fn measure(driver: StandIn, arguments: &[&str]) -> Output {
    let mut command = driver.command(env!("CARGO_BIN_EXE_measure"));
    command.args(["--quick", "--json"]).args(arguments).output().unwrap()
}

fn rows(driver: StandIn, arguments: &[&str]) -> Vec<Value> {
    parse(measure(driver, arguments))
}

fn parse(output: Output) -> Vec<Value> {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8(output.stdout).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn count(rows: &[Value], key: &str) -> usize {
    rows.iter().filter(|row| row.get(key).is_some()).count()
}

#[test]
fn overhead_gives_every_row_and_says_what_they_are() {
    let rows = rows(StandIn::new().free_bus(), &["overhead"]);
    assert_eq!(count(&rows, "bar"), 14);
    assert!(rows[0]["answer"].as_str().unwrap().contains("not a GPU's figures"));
}

#[test]
fn overhead_refuses_a_driver_that_moves_bytes() {
    let output = measure(StandIn::new(), &["overhead"]);
    assert!(!output.status.success() && output.stdout.is_empty());
    assert!(String::from_utf8_lossy(&output.stderr).contains("only on a free bus"));
}

#[test]
fn probes_run_beside_an_upload() {
    let rows = rows(StandIn::new(), &["gpu", "--only", "4B beside 1GiB pinned"]);
    assert_eq!((count(&rows, "p99_s"), count(&rows, "answer")), (2, 1));
}

#[test]
fn a_sweep_names_its_best_value() {
    let rows = rows(StandIn::new(), &["sweep", "--only", "lane_bytes 4MiB"]);
    let verdict = rows.last().unwrap();
    assert_eq!(verdict["question"], "lane_bytes");
    assert!(verdict["answer"].as_str().unwrap().contains("iB, at "), "{verdict}");
}

/// The answers to the questions that start with these words.
fn answers<'a>(rows: &'a [Value], words: &str) -> Vec<&'a str> {
    let asks = |row: &&Value| row["question"].as_str().is_some_and(|it| it.starts_with(words));
    rows.iter().filter(asks).filter_map(|row| row["answer"].as_str()).collect()
}

#[test]
fn blocks_on_the_host_are_held_to_memcpy_and_to_a_new_buffer() {
    let rows = rows(StandIn::new(), &["blocks", "--backend", "host"]);
    let goals = ["1.3 times the time of memcpy", "1.1 times the time of new_buffer", "at most"];
    assert_eq!(goals.map(|goal| answers(&rows, goal).len()), [6, 2, 3]);
}

#[test]
fn blocks_on_cuda_have_their_goals_and_say_whether_the_kernel_ran() {
    let all = rows(StandIn::new(), &["blocks", "--only", "iB"]);
    assert_eq!(["0.85 times", "0.9 times"].map(|goal| answers(&all, goal).len()), [4, 2]);
    assert_eq!(answers(&all, "ran with the kernel"), ["yes"; 11]);

    let without = rows(StandIn::new().kernels(false), &["blocks", "--only", "16KiB pinned"]);
    let answers = answers(&without, "ran with the kernel");
    assert!(answers.len() == 2 && answers.iter().all(|it| it.starts_with("NO: ")), "{answers:?}");
}

/// The variants that were timed in a case.
fn variants<'a>(rows: &'a [Value], case: &str) -> Vec<&'a str> {
    let rows = rows.iter().filter(|row| row["case"] == case);
    rows.filter_map(|row| row["variant"].as_str()).collect()
}

#[test]
fn checkpoint_on_the_host_gives_every_case_and_leaves_no_file() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let path = folder.path().to_str().unwrap();
    let rows = rows(StandIn::new(), &["checkpoint", "--backend", "host", "--folder", path]);
    let cases = ["cached", "cast", "save", "linear load", "linear save"];
    let counts = cases.map(|case| variants(&rows, &format!("checkpoint {case}")).len());
    assert_eq!(counts, [4, 3, 3, 2, 2]);
    assert_eq!(answers(&rows, "time per tensor").len(), 2);
    // The folder may be in memory, and then the cold case says that it is skipped.
    let goals = answers(&rows, "1.15 times the time of plain_reads");
    assert_eq!(goals.len() + answers(&rows, "skipped").len(), 2);
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_file_that_stays_in_memory_is_not_timed_as_cold() {
    let mounts = std::fs::read_to_string("/proc/mounts").unwrap();
    if !mounts.contains(" /dev/shm tmpfs rw") {
        return eprintln!("skipped: /dev/shm is not a tmpfs");
    }
    let arguments = ["checkpoint", "--backend", "host", "--folder", "/dev/shm", "--only", "cold"];
    let rows = rows(StandIn::new(), &arguments);
    assert_eq!((count(&rows, "median_s"), answers(&rows, "skipped").len()), (0, 1));
}

#[test]
fn checkpoint_on_cuda_is_held_to_the_raw_driver() {
    let rows = rows(StandIn::new(), &["checkpoint", "--backend", "cuda"]);
    assert_eq!(variants(&rows, "checkpoint cached"), ["raw_pinned", "bufferry"]);
    assert_eq!(answers(&rows, "0.8 times the speed of raw_pinned").len(), 1);
}

#[test]
fn a_loader_that_dies_fails_the_group_after_the_rest_is_timed() {
    let arguments = ["checkpoint", "--backend", "cuda", "--loaders", "/bin/false"];
    let output = measure(StandIn::new(), &arguments);
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(!output.status.success() && text.contains("FAILED") && text.contains("median_s"));
}

/// The `remote` group, on loopback only.
fn remote() -> Command {
    let mut command = StandIn::new().command(env!("CARGO_BIN_EXE_measure"));
    command.args(["--quick", "--json", "--backend", "host", "remote"]).env("UCX_NET_DEVICES", "lo");
    command
}

#[test]
fn remote_is_held_to_nixl_alone_and_to_one_leaf() {
    if std::env::var_os("BUFFERRY_NIXL").is_none() {
        return eprintln!("skipped: BUFFERRY_NIXL is not set");
    }
    let rows = parse(remote().output().unwrap());
    let mut wanted = vec!["nixl_alone", "bufferry", "bufferry_new_memory"];
    if std::env::var_os("UCX_TLS").is_some_and(|transports| transports == "tcp") {
        wanted.insert(1, "nixl_alone_writing");
    }
    assert_eq!(variants(&rows, "remote 256MiB"), wanted);
    let goals = ["0.9 times the speed of nixl_alone", "2 times the time of one_leaf"];
    assert_eq!(goals.map(|goal| answers(&rows, goal).len()), [1, 2]);
}

#[test]
fn remote_without_nixl_is_skipped_unless_its_folder_was_named() {
    let empty = tempfile::tempdir().unwrap();
    let skipped = remote().env("HOME", empty.path()).env_remove("BUFFERRY_NIXL").output();
    let rows = parse(skipped.unwrap());
    assert!(rows.len() == 1 && answers(&rows, "skipped")[0].contains("pip install"), "{rows:?}");

    let failed = remote().env("BUFFERRY_NIXL", empty.path()).output().unwrap();
    assert!(!failed.status.success());
    assert!(String::from_utf8_lossy(&failed.stderr).contains("pip install"));
}
