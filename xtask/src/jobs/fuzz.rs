use anyhow::Result;
use xshell::cmd;

use super::{Job, choose, leading_seconds};
use crate::project::{Project, step};
use crate::tools;

pub const JOB: Job = Job {
    name: "fuzz",
    arguments: "[SECONDS [TARGET...]]",
    about: "Fuzzes the readers of untrusted bytes, under AddressSanitizer
Each target runs for 300 seconds by default, and the first finding stops it. It builds in target/fuzz.",
    run,
};

pub const FOLDER: &str = "tests/fuzz";

fn run(project: &Project, arguments: &[&str]) -> Result<()> {
    let (seconds, names) = leading_seconds(arguments, "300")?;
    let sh = &project.sh;
    tools::debian(project, &[("c++", "g++")])?;
    let _path = tools::subcommand(project, "cargo-fuzz")?;
    let _inside = sh.push_dir(FOLDER);
    let _target = sh.push_env("CARGO_TARGET_DIR", project.target.join("fuzz"));
    // AddressSanitizer is an unstable compiler option.
    let _unstable = sh.push_env("RUSTC_BOOTSTRAP", "1");

    let targets = cmd!(sh, "cargo fuzz list --fuzz-dir .").read()?;
    let targets: Vec<_> = targets.lines().map(str::to_owned).collect();
    let targets = choose(&targets, String::as_str, names)?;
    step(cmd!(sh, "cargo run --quiet --example seed"))?;
    for target in targets {
        // No input is over 4 KiB, so a large allocation can only come from an unchecked length.
        step(cmd!(
            sh,
            "cargo fuzz run --fuzz-dir . --debug-assertions --codegen-units 16 {target} --
             -max_total_time={seconds} -max_len=4096 -timeout=20 -malloc_limit_mb=64
             -verbosity=0 -print_final_stats=1"
        ))?;
        println!("{target}: nothing found in {seconds} seconds");
    }
    Ok(())
}
