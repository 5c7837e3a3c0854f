use std::path::Path;

use anyhow::{Context, Result};
use xshell::cmd;

use super::{Job, ffi, no_arguments, wheel};
use crate::project::{PUBLISHED, Project, step, verified};
use crate::{cargo, tools};

pub const JOB: Job = Job {
    name: "outside",
    arguments: "",
    about: "Uses the committed project as others will, from a temporary folder
It is used as packaged crates, by git URL, beside another version of cudarc, as an installed C library,
as a Python package by way of an sdist and its wheel and by git URL, and as a fresh clone with the
README's two commands and the remote example.",
    run,
};

const OTHER_CUDARC: &str = r#"bufferry = { version = "*", default-features = false, features = ["cudarc-interop"] }
cudarc = { version = "0.19", default-features = false, features = ["driver", "cuda-13000"] }"#;

fn run(project: &Project, arguments: &[&str]) -> Result<()> {
    no_arguments(arguments)?;
    let sh = &project.sh;
    let scratch = sh.create_temp_dir()?;
    let (scratch, clone) = (scratch.path(), scratch.path().join("clone"));
    step(cmd!(sh, "git clone --quiet . {clone}"))?;
    let _inside = sh.push_dir(&clone);
    let _target = sh.push_env("CARGO_TARGET_DIR", clone.join("target"));

    let patches = package(project, scratch)?;
    for dependencies in [
        format!("bufferry = \"*\"\n{patches}"),
        format!("bufferry = {{ git = \"file://{}\" }}", clone.display()),
        format!("{OTHER_CUDARC}\n{patches}"),
    ] {
        run_runtime(project, scratch, &dependencies)?;
    }

    let (prefix, source, first) =
        (scratch.join("prefix"), scratch.join("first.c"), scratch.join("first"));
    step(cmd!(sh, "{clone}/ffi/install {prefix}"))?;
    sh.write_file(&source, ffi::guide_example(project)?)?;
    let flags = ffi::pkg_config(project, &prefix, &["--cflags", "--libs"])?;
    step(cmd!(sh, "cc -Wall -Wextra -Werror {source} {flags...} -o {first}"))?;
    step(sh.cmd(first).env("LD_LIBRARY_PATH", prefix.join("lib")))?;

    use_from_python(project, scratch, &clone, &source)?;

    verified(cmd!(sh, "cargo run --release --example checkpoint"))?;
    let tests = cmd!(sh, "cargo test --workspace");
    step(tests.env_remove("BUFFERRY_XLA_VECTORS").env_remove("BUFFERRY_NIXL"))?;
    let _nixl = tools::nixl(project)?;
    verified(cmd!(sh, "cargo run --release --example remote"))
}

/// Installs the Python package in both ways, and builds the C `program` against what it carries.
fn use_from_python(project: &Project, scratch: &Path, clone: &Path, program: &Path) -> Result<()> {
    let sh = &project.sh;
    let _outside = sh.push_dir(scratch);
    // The second build compiles our crates again, since its files are newer.
    let _target = sh.push_env("CARGO_TARGET_DIR", scratch.join("python-target"));
    let wheel = wheel::build_by_sdist(project, &clone.join(wheel::SOURCE), &scratch.join("dist"))?;
    let url = format!("git+file://{}#subdirectory={}", clone.display(), wheel::SOURCE);
    for (name, package) in [("from-wheel", wheel.into_os_string()), ("from-git", url.into())] {
        let (venv, first) = (scratch.join(name), scratch.join("first-from-python"));
        step(cmd!(sh, "python3 -m venv {venv}"))?;
        let python = || cmd!(sh, "{venv}/bin/python -I -m");
        step(python().args(["pip", "install", "--disable-pip-version-check"]).arg(package))?;
        verified(python().arg("bufferry"))?;

        let include = python().args(["bufferry", "--include"]).read()?;
        let library = python().args(["bufferry", "--library"]).read()?;
        step(cmd!(sh, "cc -Wall -Wextra -Werror -I {include} {program} {library} -o {first}"))?;
        step(sh.cmd(first))?;
    }
    Ok(())
}

/// Packages the crates and unpacks them in `scratch`. Returns the manifest section that selects them.
fn package(project: &Project, scratch: &Path) -> Result<String> {
    let (sh, packages) = (&project.sh, cargo::packages(project)?);
    let selection = PUBLISHED.map(|name| format!("--package={name}"));
    // Cargo keeps what it has unpacked by folder and version, and would check these crates against an earlier run's.
    let target = scratch.join(cmd!(sh, "git rev-parse HEAD").read()?);
    step(cmd!(sh, "cargo package --locked --target-dir {target} {selection...}"))?;
    let mut patches = String::from("[patch.crates-io]\n");
    // `cargo package` has built these two, and the runtime needs neither.
    let is_needed = |name: &&str| !["bufferry-remote", "bufferry-ffi"].contains(name);
    for name in PUBLISHED.into_iter().filter(is_needed) {
        let version = packages[name]["version"].as_str().context("cargo lists no version")?;
        step(cmd!(sh, "tar -xzf {target}/package/{name}-{version}.crate -C {scratch}"))?;
        patches += &format!("{name} = {{ path = \"{}/{name}-{version}\" }}\n", scratch.display());
    }
    Ok(patches)
}

/// Builds and runs the small runtime in tests/release, with these dependencies.
fn run_runtime(project: &Project, scratch: &Path, dependencies: &str) -> Result<()> {
    let (sh, folder) = (&project.sh, scratch.join("program"));
    sh.remove_path(&folder)?;
    let source = sh.read_file(project.root.join("tests/release/runtime.rs"))?;
    sh.write_file(folder.join("src/main.rs"), source)?;
    let package = "[package]\nname = \"outside\"\nedition = \"2024\"\n\n[dependencies]";
    sh.write_file(folder.join("Cargo.toml"), format!("{package}\n{dependencies}\n"))?;
    println!("\nwith these dependencies:\n{dependencies}");
    verified(cmd!(
        sh,
        "cargo run --quiet --manifest-path {folder}/Cargo.toml --target-dir {scratch}/target"
    ))
}
