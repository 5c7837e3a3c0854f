mod header;
mod sizes;

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use xshell::cmd;

use super::ffi::HEADER;
use super::{Job, choose};
use crate::project::{PUBLISHED, Project, step, succeeds};
use crate::tools;

/// The breaks of the Rust API that were made on purpose.
const INTENDED: &str = ".ci/breaks";
/// The exit status of cargo-semver-checks when it ran, and a check failed.
const FOUND_BREAKS: i32 = 100;

pub const JOB: Job = Job {
    name: "compatibility",
    arguments: "[c] [rust]",
    about: "Checks that programs written against the commit in .ci/baseline still work
It compares the C header, with the struct sizes that the library accepts, and the Rust API; by default, both.",
    run,
};

fn run(project: &Project, arguments: &[&str]) -> Result<()> {
    let languages = choose(&["c", "rust"], |name| name, arguments)?;
    let listed = project.sh.read_file(".ci/baseline")?;
    let baseline = listed.lines().find(|line| !line.starts_with('#'));
    let baseline = baseline.context(".ci/baseline names no commit")?;
    let commit = format!("{baseline}^{{commit}}");
    let is_here = succeeds(cmd!(project.sh, "git cat-file -e {commit}"));
    ensure!(is_here, "this clone lacks the baseline, {baseline}");
    for &language in languages {
        match language {
            "c" => c(project, baseline)?,
            _ => rust(project, baseline)?,
        }
    }
    Ok(())
}

fn c(project: &Project, baseline: &str) -> Result<()> {
    let old = cmd!(project.sh, "git show {baseline}:{HEADER}").read()?;
    let breaks = header::breaks(&old, &project.sh.read_file(HEADER)?);
    ensure!(breaks.is_empty(), "gone from {HEADER}, or changed:\n{}", breaks.join("\n"));

    let (sh, table) = (&project.sh, sizes::TABLE);
    let old_table = match succeeds(cmd!(sh, "git cat-file -e {baseline}:{table}")) {
        true => cmd!(sh, "git show {baseline}:{table}").read()?,
        false => String::new(),
    };
    let assertions = sizes::assertions(&old, &old_table, &sh.read_file(table)?)?;
    step(cmd!(sh, "cc -std=c11 -fsyntax-only -x c -").stdin(format!("{old}\n{assertions}")))?;
    println!("{HEADER} keeps all that the baseline declares, and its structs are still accepted");
    Ok(())
}

fn rust(project: &Project, baseline: &str) -> Result<()> {
    let _path = tools::subcommand(project, "cargo-semver-checks@0.51.0")?;
    let mut packages = Vec::new();
    // A crate that is newer than the baseline has no programs to break.
    let released = cmd!(project.sh, "git show {baseline}:Cargo.lock").read()?;
    for name in PUBLISHED {
        match released.contains(&format!("name = \"{name}\"\n")) {
            true => packages.push(format!("--package={name}")),
            false => println!("{name} is not in the baseline"),
        }
    }
    ensure!(!packages.is_empty(), "the baseline has none of the published crates");
    // "minor" refuses every break, whatever the version numbers would allow.
    let check = cmd!(
        project.sh,
        "cargo semver-checks --color never --baseline-rev {baseline} --release-type minor
         --all-features {packages...}"
    );
    // In one build folder, the baseline's description of a crate overwrites ours, and is then compared with itself.
    let output = check.env_remove("CARGO_TARGET_DIR").ignore_status().output()?;
    let report = String::from_utf8_lossy(&output.stdout);
    print!("{report}{}", String::from_utf8_lossy(&output.stderr));
    ensure!(matches!(output.status.code(), Some(0 | FOUND_BREAKS)), "cargo semver-checks failed");

    let intended = project.sh.read_file(INTENDED)?;
    let intended: BTreeSet<_> = intended.lines().filter(|line| !line.starts_with('#')).collect();
    let found = breaks_in(&report);
    let differing = Vec::from_iter(found.symmetric_difference(&intended));
    ensure!(differing.is_empty(), "found but not in {INTENDED}, or the reverse: {differing:#?}");
    println!("the Rust API has no breaks but the {} in {INTENDED}", found.len());
    Ok(())
}

/// What cargo-semver-checks lists under each failed check, without the places.
fn breaks_in(report: &str) -> BTreeSet<&str> {
    let lists = report.split("Failed in:\n").skip(1);
    let lines = lists.flat_map(|list| list.lines().take_while(|line| !line.is_empty()));
    lines.map(|line| line.rsplit_once(" in ").map_or(line, |(what, _)| what).trim()).collect()
}
