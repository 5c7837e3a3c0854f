use anyhow::Result;
use xshell::cmd;

use super::overhead::on_stand_in;
use super::{Job, no_arguments};
use crate::cargo::Program::{self, Example, Test};
use crate::cargo::{self, Profile};
use crate::project::{Project, step, verified};
use crate::tools;

pub const JOB: Job = Job {
    name: "remote",
    arguments: "",
    about: "Installs NIXL, and runs the example, the Rust tests and the benchmark that need it
They run over shared memory, and over TCP on loopback. No other interface is touched. The example
also runs on the stand-in drivers, whose device memory is staged.",
    run,
};

pub const EXAMPLE: Program = Example("remote");
pub const TESTS: Program = Test("remote");
const BENCHMARKS: Program = Test("quick");
const MANUAL: Program = Test("manual");
/// The example then sends 51 MB.
pub const SMALL: &str = "--layers=2";

pub fn run(project: &Project, arguments: &[&str]) -> Result<()> {
    no_arguments(arguments)?;
    let sh = &project.sh;
    let _nixl = tools::nixl(project)?;
    let built = cargo::build(project, Profile::Dev, &[EXAMPLE, TESTS, BENCHMARKS, MANUAL])?;
    let (example, tests) = (built.program(EXAMPLE)?, built.program(TESTS)?);
    let benchmarks = built.program(BENCHMARKS)?;

    for transport in [&["-u", "UCX_TLS"][..], &["UCX_TLS=tcp"]] {
        verified(cmd!(sh, "env {transport...} {example} {SMALL}"))?;
        step(cmd!(sh, "env {transport...} {tests} --quiet"))?;
        step(cmd!(sh, "env {transport...} {benchmarks} --quiet remote"))?;
    }

    step(sh.cmd(built.program(MANUAL)?).arg("--ignored"))?;

    let staged = [SMALL, "--stage-device-memory"];
    verified(sh.cmd(example).args(staged).envs(on_stand_in(project, &built)?))?;
    if let Some(strict) = project.strict_cuda() {
        // Here NIXL is asked, and refuses the memory.
        verified(strict().arg(example).arg(SMALL))?;
    }
    Ok(())
}
