use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Cmd, cmd};

use super::python::Venv;
use super::{Job, fuzz, loom, no_arguments};
use crate::project::{Project, step};
use crate::tools;

pub const JOB: Job = Job {
    name: "lint",
    arguments: "",
    about: "rustfmt, clippy, rustdoc, ruff and mypy, with warnings as errors
It also covers the code that the workspace's own build leaves out: the fuzz targets and loom's tests.",
    run,
};

/// The Python that mypy checks.
const TYPED: [&str; 6] = [
    "ffi/python/bufferry",
    "ffi/python/build_backend.py",
    "ffi/python/examples",
    "benches/peers/loaders.py",
    "benches/peers/to_device.py",
    "tests/python/run.py",
];

pub fn run(project: &Project, arguments: &[&str]) -> Result<()> {
    no_arguments(arguments)?;
    let sh = &project.sh;
    tools::component(project, "fmt", "rustfmt")?;
    tools::component(project, "clippy", "clippy")?;
    tools::debian(project, &[("c++", "g++")])?; // libFuzzer is C++.
    let fuzz = format!("--manifest-path={}/Cargo.toml", fuzz::FOLDER);
    let deny = ["--", "-D", "warnings"];

    step(cmd!(sh, "cargo fmt --all --check"))?;
    step(cmd!(sh, "cargo fmt {fuzz} --check"))?;
    step(cmd!(sh, "rustfmt --edition 2024 --check tests/release/runtime.rs"))?;
    let ruff = tools::wheel(project, "ruff==0.17.8")?.join("bin/ruff");
    step(cmd!(sh, "{ruff} check --no-cache --extend-exclude benches/peers/compare.py"))?;
    // This module is all PyTorch's types, which `full torch` has.
    step(
        types(project, &Venv::Jax.interpreter(project, None)?)?.arg("--exclude=bufferry/torch.py"),
    )?;
    step(cmd!(sh, "cargo clippy --workspace --all-targets --locked {deny...}"))?;
    step(cmd!(sh, "cargo clippy {fuzz} --all-targets {deny...}"))?;
    step(loom::cargo(project, "clippy").args(deny))?;
    step(cmd!(sh, "cargo doc --workspace --no-deps --locked").env("RUSTDOCFLAGS", "-D warnings"))
}

/// The command that checks the Python against the types of the packages that `python` has.
pub fn types<'a>(project: &'a Project, python: &Path) -> Result<Cmd<'a>> {
    let check = cmd!(
        project.sh,
        "{python} -m mypy --config-file ffi/python/pyproject.toml --cache-dir /dev/null {TYPED...}"
    );
    Ok(check.env("PYTHONPATH", mypy(project)?))
}

/// The folder for `PYTHONPATH` that has mypy.
pub fn mypy(project: &Project) -> Result<PathBuf> {
    tools::packages(project, "mypy", &["mypy>=1.18"])
}
