use anyhow::Result;
use xshell::cmd;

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
    let mypy = tools::packages(project, "mypy", &["mypy>=1.18"])?;
    let types = cmd!(sh, "python3 -m mypy --strict --cache-dir /dev/null benches/peers/loaders.py");
    step(types.env("PYTHONPATH", mypy))?;
    step(cmd!(sh, "cargo clippy --workspace --all-targets --locked {deny...}"))?;
    step(cmd!(sh, "cargo clippy {fuzz} --all-targets {deny...}"))?;
    step(loom::cargo(project, "clippy").args(deny))?;
    step(cmd!(sh, "cargo doc --workspace --no-deps --locked").env("RUSTDOCFLAGS", "-D warnings"))
}
