use anyhow::Result;
use xshell::cmd;

use super::overhead::on_stand_in;
use super::{Job, ffi, interchange, kernel, lint, no_arguments, python, remote};
use crate::cargo::Program::Example;
use crate::cargo::{self, Profile, Program};
use crate::project::{Project, seconds, step, verified};

pub const JOB: Job = Job {
    name: "ci",
    arguments: "",
    about: "The checks that decide whether work lands
They are `lint`, `kernel --check`, `cargo test --workspace`, the examples, `interchange`, `remote`
and `ffi`, and `python` on the host and the stand-in driver. The last three have NIXL. The tools in
../shared add more where that folder exists.",
    run,
};

pub const EXAMPLES: [Program; 5] = [
    Example("arena"),
    Example("checkpoint"),
    Example("graph"),
    Example("kv_cache"),
    Example("pipeline"),
];

fn run(project: &Project, arguments: &[&str]) -> Result<()> {
    no_arguments(arguments)?;
    let sh = &project.sh;
    lint::run(project, &[])?;
    if cfg!(target_arch = "x86_64") {
        kernel::run(project, &["--check"])?;
    } else {
        println!("skipping the check of the kernel's PTX, whose compiler is only for x86-64");
    }

    // Without the whole set of XLA's answers, the tests take the project's sample.
    let vectors = project.shared("xla-vectors").map(|folder| ("BUFFERRY_XLA_VECTORS", folder));
    // As in the README, this has no NIXL. The tests that it therefore skips run in `remote`.
    step(cmd!(sh, "cargo test --workspace").envs(vectors).env_remove("BUFFERRY_NIXL"))?;

    step(cmd!(sh, "cargo build --workspace --examples"))?;
    let built = cargo::build(project, Profile::Dev, &EXAMPLES)?;
    for example in EXAMPLES {
        verified(sh.cmd(built.program(example)?))?;
    }

    // Only this driver replays graphs.
    verified(sh.cmd(built.program(Example("graph"))?).envs(on_stand_in(project, &built)?))?;

    interchange::run(project, &[])?;

    remote::run(project, &[])?;
    ffi::run(project, &[])?;
    python::check_with_jax(project)?;

    let library = ffi::installed_library(project);
    if let Some(client) = project.shared("jax-client/run") {
        step(cmd!(sh, "env BUFFERRY_HOST_DEVICES=4 {client} {library}"))?;
        if let Some(strict) = project.strict_cuda() {
            step(strict().arg(&client).arg(&library))?;
        }
    }

    println!("all checks passed in {} s", seconds());
    Ok(())
}
