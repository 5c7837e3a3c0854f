use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::cmd;

use super::Job;
use crate::cargo::Program::Bin;
use crate::cargo::{self, Built, Profile};
use crate::project::{Project, step};

pub const JOB: Job = Job {
    name: "overhead",
    arguments: "[--quick] [--json] [--only TEXT]",
    about: "Times the library's own cost on the CUDA path, with no GPU
It runs `measure overhead` on the stand-in driver with a free bus. The figures are not a GPU's.",
    run,
};

fn run(project: &Project, arguments: &[&str]) -> Result<()> {
    let sh = &project.sh;
    let built = cargo::build(project, Profile::Release, &[Bin("measure")])?;
    let (measure, driver) = (built.program(Bin("measure"))?, project.target.join("free-bus"));
    offer_driver(project, &stand_in(&built)?, &driver)?;
    let _here = sh.push_dir(std::env::current_dir()?);
    let command = cmd!(sh, "{measure} overhead {arguments...}");
    step(command.env("LD_LIBRARY_PATH", driver).env("BUFFERRY_STAND_IN_FREE_BUS", "1"))
}

/// The stand-in driver's library, which lies beside the C library.
pub fn stand_in(built: &Built) -> Result<PathBuf> {
    Ok(built.library()?.with_file_name("libstand_in.so"))
}

/// The variables that put a program on the CUDA backend and the stand-in driver.
pub fn on_stand_in(project: &Project, built: &Built) -> Result<[(&'static str, OsString); 2]> {
    let driver = project.target.join("stand-in");
    offer_driver(project, &stand_in(built)?, &driver)?;
    Ok([("BUFFERRY_BACKEND", "cuda".into()), ("LD_LIBRARY_PATH", driver.into())])
}

/// Fills `folder` so that a program with it on its library path takes `library` for the CUDA driver.
pub fn offer_driver(project: &Project, library: &Path, folder: &Path) -> Result<()> {
    let sh = &project.sh;
    sh.remove_path(folder)?;
    sh.create_dir(folder)?;
    cmd!(sh, "strip -o {folder}/libcuda.so.1 {library}").quiet().run()?;
    Ok(cmd!(sh, "ln -s libcuda.so.1 {folder}/libcuda.so").quiet().run()?)
}
