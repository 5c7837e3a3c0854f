use anyhow::{Result, ensure};

use super::{Job, Usage, leading_seconds};
use crate::cargo::Program::Bin;
use crate::cargo::{self, Profile};
use crate::project::{Project, step, verified};

pub const JOB: Job = Job {
    name: "soak",
    arguments: "[SECONDS]",
    about: "The long soak, and the check of how costs grow
The soak runs 10 million operations, and then 60 seconds on ../shared/strict-cuda where that exists.
With SECONDS, both runs take that long.",
    run,
};

fn run(project: &Project, arguments: &[&str]) -> Result<()> {
    let (seconds, rest) = leading_seconds(arguments, "60")?;
    ensure!(rest.is_empty(), Usage::new("it takes only a count of seconds"));
    let built = cargo::build(project, Profile::Release, &[Bin("soak"), Bin("scale")])?;
    let (soak, options) = (built.program(Bin("soak"))?, ["--seconds", seconds]);
    // It stops at whichever limit comes first, so the count needs a time that never does.
    let counted = ["--operations", "10000000", "--seconds", &u32::MAX.to_string()];
    let first: &[&str] = if arguments.is_empty() { &counted } else { &options };
    verified(project.sh.cmd(soak).args(first))?;
    if let Some(strict) = project.strict_cuda() {
        verified(strict().arg(soak).args(options))?;
    }
    step(project.sh.cmd(built.program(Bin("scale"))?))
}
