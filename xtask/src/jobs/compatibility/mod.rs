mod header;
mod sizes;

use anyhow::{Context, Result, ensure};
use xshell::cmd;

use super::ffi::HEADER;
use super::{Job, choose};
use crate::project::{PUBLISHED, Project, step, succeeds};
use crate::tools;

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
    let packages = PUBLISHED.map(|name| format!("--package={name}"));
    // "minor" refuses every break, whatever the version numbers would allow.
    step(cmd!(
        project.sh,
        "cargo semver-checks --baseline-rev {baseline} --release-type minor --all-features
         {packages...}"
    ))
}
