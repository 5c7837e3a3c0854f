use anyhow::Result;
use xshell::{Cmd, cmd};

use super::Job;
use crate::cargo::{self, Profile};
use crate::project::{Project, step};

pub const JOB: Job = Job {
    name: "python",
    arguments: "[--library FILE] [UNITTEST ARGUMENT...]",
    about: "Runs JAX and NumPy against the C library
It builds the library unless it is given one. BUFFERRY_BACKEND picks the backend. It installs JAX in
target/python, or uses the interpreter in PYTHON as it is.",
    run,
};

fn run(project: &Project, arguments: &[&str]) -> Result<()> {
    let _here = project.sh.push_dir(std::env::current_dir()?);
    step(with_library(project, runner(project), Profile::Dev, arguments)?)
}

/// The program that sets up JAX and runs the tests.
pub fn runner(project: &Project) -> Cmd<'_> {
    let (program, venv) = (project.root.join("tests/python/run.py"), project.target.join("python"));
    cmd!(project.sh, "python3 {program} --venv {venv}")
}

/// Adds `arguments` to `command`, and a freshly built `--library` unless they name one.
pub fn with_library<'a>(
    project: &Project,
    command: Cmd<'a>,
    profile: Profile,
    arguments: &[&str],
) -> Result<Cmd<'a>> {
    if arguments.iter().any(|argument| argument.starts_with("--library")) {
        return Ok(command.args(arguments));
    }
    let built = cargo::build(project, profile, &[])?;
    Ok(command.arg("--library").arg(built.library()?).args(arguments))
}
