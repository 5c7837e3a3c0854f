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
