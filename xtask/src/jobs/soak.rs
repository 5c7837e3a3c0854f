use anyhow::{Result, ensure};

use super::{Job, Usage, leading_seconds};
use crate::cargo::Program::Bin;
use crate::cargo::{self, Profile};
use crate::project::{Project, step, verified};

pub const JOB: Job = Job {
    name: "soak",
    arguments: "[SECONDS]",
    about: "The long soak, and the check of how costs grow
The soak runs for 60 seconds by default, and again on ../shared/strict-cuda where that exists.",
    run,
};

fn run(project: &Project, arguments: &[&str]) -> Result<()> {
    let (seconds, rest) = leading_seconds(arguments, "60")?;
    ensure!(rest.is_empty(), Usage::new("it takes only a count of seconds"));
    let built = cargo::build(project, Profile::Release, &[Bin("soak"), Bin("scale")])?;
    let (soak, options) = (built.program(Bin("soak"))?, ["--seconds", seconds]);
    verified(project.sh.cmd(soak).args(options))?;
    if let Some(strict) = project.strict_cuda() {
        verified(strict().arg(soak).args(options))?;
    }
    step(project.sh.cmd(built.program(Bin("scale"))?))
}
