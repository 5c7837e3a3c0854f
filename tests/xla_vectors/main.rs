//! Compares bufferry with what real XLA answered for shapes, layouts and literals.
//!
//! The answers are read from the folder that `BUFFERRY_XLA_VECTORS` names, or else from `sample/`.
//! Where XLA is wrong, a rule says so, and the row is checked against `reference` instead.
//! `docs/shapes.md` lists those rules.

mod layouts;
mod literals;
mod reference;
mod shapes;

use std::panic::catch_unwind;
use std::path::PathBuf;

use serde::de::DeserializeOwned;

/// Runs `check` on every row of a file, and names all the rows that fail.
fn for_each_row<Row: DeserializeOwned>(file: &str, check: fn(Row)) {
    let sample = || concat!(env!("CARGO_MANIFEST_DIR"), "/xla_vectors/sample").into();
    let mut path = std::env::var_os("BUFFERRY_XLA_VECTORS").map_or_else(sample, PathBuf::from);
    // Cargo runs tests in their package's folder, but people give paths from the workspace's.
    if !path.exists() {
        path = PathBuf::from("..").join(path);
    }
    path.push(file);
    let text = std::fs::read_to_string(&path)
        .unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()));

    let rows: Vec<_> =
        (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()).collect();
    let fails = |line| catch_unwind(|| check(serde_json::from_str(line).unwrap())).is_err();
    let failed: Vec<_> = rows.iter().filter(|(_, line)| fails(line)).map(|row| row.0).collect();
    assert!(!rows.is_empty(), "{} has no rows", path.display());
    assert!(failed.is_empty(), "{}: lines {failed:?} fail", path.display());
    println!("{}: {} rows pass", path.display(), rows.len());
}

fn to_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn from_hex(hex: &str) -> Vec<u8> {
    (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
}
