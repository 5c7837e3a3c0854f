use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use xshell::cmd;

use super::{Job, Usage, ffi};
use crate::cargo::{Built, LIBRARY, Profile};
use crate::project::{Project, step};
use crate::tools;

pub const JOB: Job = Job {
    name: "wheel",
    arguments: "[--debug] DIR",
    about: "Builds the Python package's wheel into DIR
It serves CPython 3.10 and later, where the C library is at least as new as this machine's.",
    run,
};

pub const SOURCE: &str = "ffi/python";
const EXTENSION: &str = "_native.abi3.so";

fn run(project: &Project, arguments: &[&str]) -> Result<()> {
    let (profile, folder) = match arguments {
        ["--debug", folder] if !folder.starts_with('-') => (Profile::Dev, folder),
        [folder] if !folder.starts_with('-') => (Profile::Release, folder),
        _ => bail!(Usage::new("name one folder")),
    };
    let (wheel, folder) = (build(project, profile)?, path::absolute(folder)?);
    project.sh.copy_file(&wheel, project.sh.create_dir(&folder)?)?;
    println!("built {}", folder.join(wheel.file_name().unwrap_or_default()).display());
    Ok(())
}

/// Builds the checkout's wheel as a user's pip does.
pub fn build(project: &Project, profile: Profile) -> Result<PathBuf> {
    // With its fewer features, the C library would replace that of the other jobs in their folder.
    let target = project.target.join("wheel");
    let _target = project.sh.push_env("CARGO_TARGET_DIR", &target);
    let _profile =
        project.sh.push_env("MATURIN_PEP517_ARGS", format!("--profile={}", profile.name()));
    let (source, folder) = (project.root.join(SOURCE), target.join("dist").join(profile.name()));
    pip_wheel(project, &source, &folder)?;
    checked(project, &source, &folder)
}

/// Makes an sdist of the package in `source`, and a wheel of that. They go in `folder`, which is new.
pub fn build_by_sdist(project: &Project, source: &Path, folder: &Path) -> Result<PathBuf> {
    let (tools, _source) = (packing_tools(project)?, project.sh.push_dir(source));
    step(cmd!(project.sh, "{tools}/bin/maturin sdist --out {folder}"))?;
    let sdist = project.files(folder, "gz")?.pop().context("no sdist was built")?;
    pip_wheel(project, &sdist, &folder.join("wheel"))?;
    checked(project, source, &folder.join("wheel"))
}

fn pip_wheel(project: &Project, source: &Path, folder: &Path) -> Result<()> {
    project.sh.remove_path(folder)?;
    step(cmd!(
        project.sh,
        "python3 -m pip wheel --disable-pip-version-check --no-cache-dir --no-deps
         --wheel-dir {folder} {source}"
    ))
}

/// Makes a stripped wheel of what the workspace's own build has compiled, which pip would compile again.
/// It replaces all that is in `folder`.
pub fn pack(project: &Project, built: &Built, folder: &Path) -> Result<PathBuf> {
    let sh = &project.sh;
    let (tools, source) = (packing_tools(project)?, project.root.join(SOURCE));
    let stage = sh.create_temp_dir()?;
    let (stage, library) = (stage.path(), built.library()?);
    let package = stage.join("bufferry");
    for file in python_files(project, &source)? {
        sh.copy_file(file, sh.create_dir(&package)?)?;
    }
    sh.copy_file(project.root.join(ffi::HEADER), sh.create_dir(package.join("include"))?)?;
    for (from, to) in [
        (library.to_owned(), sh.create_dir(package.join("lib"))?.join(LIBRARY)),
        (library.with_file_name("lib_native.so"), package.join(EXTENSION)),
    ] {
        cmd!(sh, "strip -o {to} {from}").quiet().run()?;
    }

    let _source = sh.push_dir(&source);
    step(cmd!(
        sh,
        "{tools}/bin/maturin pep517 write-dist-info --compatibility off --interpreter python3
         --metadata-directory {stage}"
    ))?;
    sh.remove_path(folder)?;
    sh.create_dir(folder)?;
    step(cmd!(sh, "python3 -m wheel pack --dest-dir {folder} {stage}").env("PYTHONPATH", tools))?;
    checked(project, &source, folder)
}

fn packing_tools(project: &Project) -> Result<PathBuf> {
    tools::packages(project, "packing", &["maturin>=1.9.4,<2", "wheel>=0.45"])
}

/// The package's modules, stubs and `py.typed`.
fn python_files(project: &Project, source: &Path) -> Result<Vec<PathBuf>> {
    let package = source.join("bufferry");
    let mut files = [project.files(&package, "py")?, project.files(&package, "pyi")?].concat();
    files.push(package.join("py.typed"));
    Ok(files)
}

/// The wheel in `folder`, if it has just the files and the requirement that it should.
fn checked(project: &Project, source: &Path, folder: &Path) -> Result<PathBuf> {
    let sh = &project.sh;
    let wheel = project.files(folder, "whl")?.pop().context("no wheel was built")?;
    let shown = wheel.display().to_string();
    ensure!(shown.contains("-abi3-"), "{shown} is not for Python's stable ABI");

    let unpacked = sh.create_temp_dir()?;
    let unpacked = unpacked.path();
    cmd!(sh, "python3 -m zipfile --extract {wheel} {unpacked}").quiet().run()?;
    let listing = cmd!(sh, "find {unpacked}/bufferry -type f -printf '%P\\n'").read()?;
    let mut found: Vec<_> = listing.lines().collect();
    let (sources, library) = (python_files(project, source)?, format!("lib/{LIBRARY}"));
    let names = sources.iter().filter_map(|file| file.file_name()?.to_str());
    let mut wanted: Vec<_> = names.chain([EXTENSION, &library, "include/bufferry.h"]).collect();
    found.sort_unstable();
    wanted.sort_unstable();
    ensure!(found == wanted, "{shown} has {found:?}, and should have {wanted:?}");

    let about = project.files(unpacked, "dist-info")?.pop().context("the wheel has no metadata")?;
    let metadata = sh.read_file(about.join("METADATA"))?;
    let needs: Vec<_> =
        metadata.lines().filter_map(|line| line.strip_prefix("Requires-Dist: ")).collect();
    ensure!(
        matches!(needs[..], [only] if only.starts_with("numpy")),
        "{shown} requires {needs:?}, and should require only NumPy"
    );
    Ok(wheel)
}
