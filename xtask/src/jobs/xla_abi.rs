use std::path::Path;

use anyhow::{Context, Result};
use xshell::cmd;

use super::{Job, no_arguments};
use crate::cargo::Program::Example;
use crate::cargo::{self, Profile};
use crate::project::{Project, step};
use crate::tools;

pub const JOB: Job = Job {
    name: "xla-abi",
    arguments: "",
    about: "Compares our declarations of PJRT and the XLA FFI with XLA's own headers
It checks every size, offset and constant. The first run takes the headers from the tensorflow-cpu wheel,
a download of about 300 MB.",
    run,
};

const WHEEL: &str = "tensorflow-cpu==2.22.0";
const HEADERS: [&str; 3] =
    ["pjrt/c/pjrt_c_api.h", "pjrt/c/pjrt_c_api_layouts_extension.h", "ffi/api/c_api.h"];

fn run(project: &Project, arguments: &[&str]) -> Result<()> {
    no_arguments(arguments)?;
    let sh = &project.sh;
    let name = format!("headers-of-{}", WHEEL.replace("==", "-"));
    let headers = tools::fill_once(project, &name, |folder| fetch_headers(project, folder))?;
    let headers = headers.join("tensorflow/include");

    let built = cargo::build(project, Profile::Dev, &[Example("xla_abi")])?;
    let claims = sh.cmd(built.program(Example("xla_abi"))?).read()? + "\n";
    let compiler = sh.var_os("CC").unwrap_or("cc".into());
    step(cmd!(sh, "{compiler} -std=gnu11 -fsyntax-only -isystem {headers} -x c -").stdin(&claims))?;
    let count = claims.matches("_Static_assert").count();
    println!("all {count} sizes, offsets and constants agree with {WHEEL}");
    Ok(())
}

/// Unpacks the headers alone, since the whole wheel is over a gigabyte.
fn fetch_headers(project: &Project, folder: &Path) -> Result<()> {
    let sh = &project.sh;
    let scratch = sh.create_temp_dir()?;
    let scratch = scratch.path();
    step(cmd!(
        sh,
        "python3 -m pip download --quiet --disable-pip-version-check --no-deps --dest {scratch} {WHEEL}"
    ))?;
    let wheel = project.files(scratch, "whl")?.pop().context("pip downloaded no wheel")?;
    let unzip =
        "import sys, zipfile; zipfile.ZipFile(sys.argv[1]).extractall(sys.argv[2], sys.argv[3:])";
    let members = HEADERS.map(|header| format!("tensorflow/include/xla/{header}"));
    step(cmd!(sh, "python3 -c {unzip} {wheel} {folder} {members...}"))
}
