use std::path::{self, Path};

use anyhow::{Context, Result, bail, ensure};
use xshell::cmd;

use super::overhead::{offer_driver, stand_in};
use super::{Job, Usage, wheel};
use crate::cargo::Program::{self, Bin, Example, Test};
use crate::cargo::{self, Profile};
use crate::project::{Project, seconds, step};

pub const JOB: Job = Job {
    name: "bundle",
    arguments: "DIR",
    about: "Builds a folder that checks and times bufferry on a machine with a GPU and no Rust
DIR must be new, empty or an earlier bundle. Copy it to that machine and start its `run`.",
    run,
};

/// What benches/bundle/run finds in `bin`, but for the examples and tests, which are in an archive.
const PROGRAMS: &[Program] = &[
    Bin("measure"),
    Bin("soak"),
    Example("arena"),
    Example("checkpoint"),
    Example("graph"),
    Example("jit"),
    Example("kv_cache"),
    Example("pipeline"),
    Example("remote"),
    Test("conformance"),
    Test("handlers"),
    Test("kernel"),
];
const LIMIT_MB: u32 = 50;

fn run(project: &Project, arguments: &[&str]) -> Result<()> {
    match arguments {
        [folder] if !folder.starts_with('-') => build(project, &path::absolute(folder)?),
        _ => bail!(Usage::new("name one folder")),
    }
}

pub fn build(project: &Project, bundle: &Path) -> Result<()> {
    let (sh, shown, marker) = (&project.sh, bundle.display(), bundle.join("revision.txt"));
    let is_free = !bundle.exists() || marker.is_file() || sh.read_dir(bundle)?.is_empty();
    ensure!(is_free, Usage::new(format!("{shown} is neither empty nor an earlier bundle")));
    let revision = cmd!(sh, "git describe --always --dirty").ignore_stderr().read();

    let built = cargo::build(project, Profile::NoLto, PROGRAMS)?;
    sh.write_file(marker, revision.unwrap_or("unknown".to_owned()) + "\n")?;
    // What an earlier bundle had would count towards the size, and unittest would find its tests.
    for earlier in ["bin", "docs", "examples", "python"] {
        sh.remove_path(bundle.join(earlier))?;
    }
    let bin = sh.create_dir(bundle.join("bin"))?;
    let strip = |file: &Path, name: &str| cmd!(sh, "strip -o {bin}/{name} {file}").quiet().run();
    for &program in PROGRAMS {
        strip(built.program(program)?, program.name())?;
    }
    // Each has its own copy of the library, which would take the bundle past its limit.
    let archived = PROGRAMS.iter().filter(|it| !matches!(it, Bin(_))).map(|it| it.name());
    cmd!(sh, "tar --remove-files -czf {bundle}/programs.tar.gz -C {bin} {archived...}").run()?;
    wheel::pack(project, &built, &bundle.join("wheel"))?;
    offer_driver(project, &stand_in(&built)?, &bundle.join("drivers/stand-in"))?;
    add_answers(project, bundle)?;

    for (folder, files) in [
        ("", vec!["benches/bundle/run".into(), "benches/bundle/answers".into()]),
        ("peers", vec!["benches/peers/frameworks.py".into(), "benches/peers/loaders.py".into()]),
        ("peers", vec!["benches/peers/to_device.py".into()]),
        ("examples", project.files("ffi/python/examples", "py")?),
        ("python", project.files("tests/python", "py")?),
        ("python", vec!["tests/python/requirements.txt".into()]),
        // A test runs the pages' Python examples, of which one needs a GPU.
        ("docs", project.files("docs", "md")?),
        ("trees", project.files("benches/trees", "txt")?),
    ] {
        let folder = sh.create_dir(bundle.join(folder))?;
        files.iter().try_for_each(|file| sh.copy_file(file, &folder))?;
    }

    let usage = cmd!(sh, "du -sm {bundle}").read()?;
    let size = usage.split('\t').next().and_then(|size| size.parse::<u32>().ok());
    let size = size.context("`du` gave no size")?;
    ensure!(size < LIMIT_MB, "the bundle has {size} MB, and the limit is {LIMIT_MB}");
    println!("built {shown} ({size} MB) in {} s", seconds());
    println!("copy it to a machine with a GPU and start its ./run");
    Ok(())
}

/// Adds a program that asks a driver about the edges of its contract, and the strict stand-in to compare with.
fn add_answers(project: &Project, bundle: &Path) -> Result<()> {
    let sh = &project.sh;
    let (program, driver) = (bundle.join("bin/answers"), bundle.join("drivers/strict-cuda"));
    sh.remove_path(&driver)?;
    let (Some(source), Some(strict)) =
        (project.shared("gpu-probes/answers.cpp"), project.strict_cuda())
    else {
        return Ok(());
    };
    let folder = |name| strict().args(["printenv", name]).read();
    let (include, lib) = (folder("STRICT_CUDA_INCLUDE")?, folder("STRICT_CUDA_LIB")?);
    // It records only the name `libcuda.so.1`, so it runs on whichever driver its machine offers.
    step(cmd!(
        sh,
        "c++ -std=c++17 -O1 -s -pthread -static-libstdc++ -isystem {include} {source} -L{lib} -lcuda -o {program}"
    ))?;
    offer_driver(project, &Path::new(&lib).join("libcuda.so.1"), &driver)
}
