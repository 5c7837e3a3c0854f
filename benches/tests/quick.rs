//! The CUDA groups of `measure` run to their end on the stand-in driver. Nothing here looks at a time.

#![cfg(target_os = "linux")]

use std::process::Output;

use serde_json::Value;
use stand_in::StandIn;

fn measure(driver: StandIn, arguments: &[&str]) -> Output {
    let mut command = driver.command(env!("CARGO_BIN_EXE_measure"));
    command.args(["--quick", "--json"]).args(arguments).output().unwrap()
}

fn rows(driver: StandIn, arguments: &[&str]) -> Vec<Value> {
    let output = measure(driver, arguments);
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
