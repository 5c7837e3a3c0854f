use std::path::{self, Path, PathBuf};

use anyhow::{Result, bail};
use xshell::{Cmd, cmd};

use super::overhead::on_stand_in;
use super::{Job, Usage, lint, wheel};
use crate::cargo::{self, Profile};
use crate::project::{Project, step, verified};
use crate::tools;

pub const JOB: Job = Job {
    name: "python",
    arguments: "[--torch] [--wheel FILE] [UNITTEST ARGUMENT...]",
    about: "Installs the wheel beside JAX and NIXL, and runs tests/python
It builds a debug wheel unless it is given one. BUFFERRY_BACKEND picks the backend. It installs in
target/python, or with --torch in target/python-torch, which also gets PyTorch and transformers.
If PYTHON names an interpreter, it uses that one's packages.",
    run,
};

/// A virtual environment under `target`.
#[derive(Clone, Copy)]
pub enum Venv {
    Jax,
    /// PyTorch too, which takes gigabytes.
    Torch,
}

impl Venv {
    /// The program that sets it up and runs the tests.
    fn runner(self, project: &Project) -> Cmd<'_> {
        let (folder, requirements) = match self {
            Self::Jax => ("python", "requirements.txt"),
            Self::Torch => ("python-torch", "requirements-torch.txt"),
        };
        let (tests, venv) = (project.root.join("tests/python"), project.target.join(folder));
        cmd!(
            project.sh,
            "python3 {tests}/run.py --venv {venv} --requirements {tests}/{requirements}"
        )
    }

    /// Its Python, with `wheel` installed if there is one.
    pub fn interpreter(self, project: &Project, wheel: Option<&Path>) -> Result<PathBuf> {
        let runner = self.runner(project).arg("--print-interpreter");
        Ok(match wheel {
            // Nothing of ours is installed into an interpreter of the user's.
            Some(wheel) => runner.arg("--wheel").arg(wheel).env_remove("PYTHON"),
            None => runner,
        }
        .read()?
        .into())
    }
}

fn run(project: &Project, arguments: &[&str]) -> Result<()> {
    let (venv, arguments) = match arguments {
        ["--torch", rest @ ..] => (Venv::Torch, rest),
        rest => (Venv::Jax, rest),
    };
    let (wheel, arguments) = given_or_built(project, Profile::Dev, arguments)?;
    let _nixl = tools::nixl(project)?;
    step(venv.runner(project).arg("--wheel").arg(wheel).args(arguments))
}

/// The wheel that a leading `--wheel FILE` names or else a new one, and the other arguments.
pub fn given_or_built<'a>(
    project: &Project,
    profile: Profile,
    arguments: &'a [&'a str],
) -> Result<(PathBuf, &'a [&'a str])> {
    match arguments {
        ["--wheel", file, rest @ ..] => Ok((path::absolute(file)?, rest)),
        rest if rest.contains(&"--wheel") => {
            bail!(Usage::new("--wheel takes a file, and comes before the other arguments"))
        }
        rest => Ok((wheel::build(project, profile)?, rest)),
    }
}

/// The stubs, the JAX example, and the tests on the host and on the stand-in driver.
pub fn check_with_jax(project: &Project) -> Result<()> {
    let sh = &project.sh;
    let wheel = wheel::build(project, Profile::Dev)?;
    let python = Venv::Jax.interpreter(project, Some(&wheel))?;
    // PyO3 gives every module an `__all__`.
    let stubtest = cmd!(
        sh,
        "{python} -m mypy.stubtest --allowlist /dev/stdin bufferry._native bufferry._calls"
    );
    let stubtest = stubtest.stdin(r"bufferry\._\w+\.__all__").env("MYPY_CACHE_DIR", "/dev/null");
    step(stubtest.env("PYTHONPATH", lint::mypy(project)?))?;

    // `-I` keeps the user's PYTHONPATH from coming before the installed package.
    let _host = [sh.push_env("BUFFERRY_BACKEND", "host"), sh.push_env("JAX_PLATFORMS", "cpu")];
    verified(cmd!(sh, "{python} -I -m bufferry"))?;
    verified(cmd!(sh, "{python} -I ffi/python/examples/train_jax.py"))?;
    verified(cmd!(sh, "{python} -I benches/peers/to_device.py --quick"))?;

    let _nixl = tools::nixl(project)?;
    let tests = || Venv::Jax.runner(project).arg("--wheel").arg(&wheel);
    step(tests())?;
    step(tests().envs(on_stand_in(project, &cargo::build(project, Profile::Dev, &[])?)?))
}

/// The tests, started by `launcher`, which supplies the CUDA driver.
pub fn test_under(project: &Project, launcher: Cmd) -> Result<()> {
    let wheel = wheel::build(project, Profile::Dev)?;
    let _nixl = tools::nixl(project)?;
    let tests = std::process::Command::from(Venv::Jax.runner(project).arg("--wheel").arg(wheel));
    step(launcher.env("JAX_PLATFORMS", "cpu").arg(tests.get_program()).args(tests.get_args()))
}

/// The types, the PyTorch example and the tests, with PyTorch installed.
pub fn check_with_torch(project: &Project) -> Result<()> {
    let sh = &project.sh;
    let wheel = wheel::build(project, Profile::Dev)?;
    let python = Venv::Torch.interpreter(project, Some(&wheel))?;
    step(lint::types(project, &python)?)?;

    let _host = [sh.push_env("BUFFERRY_BACKEND", "host"), sh.push_env("JAX_PLATFORMS", "cpu")];
    verified(cmd!(sh, "{python} -I ffi/python/examples/gpt2_torch.py"))?;
    verified(cmd!(sh, "{python} -I ffi/python/examples/gpt2_torch.py --random"))?;
    verified(cmd!(sh, "{python} -I benches/peers/to_device.py --quick"))?;
    let _nixl = tools::nixl(project)?;
    step(Venv::Torch.runner(project).arg("--wheel").arg(wheel))
}
