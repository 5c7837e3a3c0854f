use anyhow::{Context, Result};
use xshell::cmd;

use super::{Job, no_arguments};
use crate::project::{PUBLISHED, Project, step};
use crate::{cargo, tools};

pub const JOB: Job = Job {
    name: "builds",
    arguments: "",
    about: "Checks the published crates with each feature alone, on the oldest Rust, and with cargo-deny
The oldest Rust is the `rust-version` that they claim. The last two also cover the Python extension.
deny.toml has the licences and sources allowed.",
    run,
};

fn run(project: &Project, arguments: &[&str]) -> Result<()> {
    no_arguments(arguments)?;
    let (sh, packages) = (&project.sh, cargo::packages(project)?);
    tools::component(project, "clippy", "clippy")?;
    for name in PUBLISHED {
        let features = packages[name]["features"].as_object().context("cargo lists no features")?;
        let features = features.keys().map(String::as_str).filter(|&feature| feature != "default");
        for feature in [""].into_iter().chain(features) {
            step(cmd!(
                sh,
                "cargo clippy --quiet --package {name} --no-default-features --features={feature}
                 -- -D warnings"
            ))?;
        }
    }

    let has_conda = tools::is_on_path("micromamba");
    let oldest =
        packages["bufferry"]["rust_version"].as_str().context("there is no rust-version")?;
    let old_cargo = if has_conda {
        let bin = tools::conda(project, &format!("rust={oldest}"))?.join("bin");
        cmd!(sh, "{bin}/cargo").env("PATH", tools::path_with(&bin)?)
    } else {
        cmd!(sh, "rustup run --install {oldest} cargo")
    };
    let check = old_cargo.args(["check", "--quiet", "--locked", "--all-features"]);
    let check = check.args(PUBLISHED.map(|name| format!("--package={name}")));
    let check = check.arg("--package=bufferry-python");
    step(check.env("CARGO_TARGET_DIR", project.target.join("oldest")))?;

    // conda-forge's build saves compiling it.
    let _path = if has_conda && !tools::is_on_path("cargo-deny") {
        let bin = tools::conda(project, "cargo-deny")?.join("bin");
        Some(sh.push_env("PATH", tools::path_with(&bin)?))
    } else {
        tools::subcommand(project, "cargo-deny")?
    };
    step(cmd!(sh, "cargo deny check licenses bans sources"))
}
