use anyhow::{Result, bail};
use xshell::cmd;

use super::python::{self, Venv};
use super::{Job, Usage};
use crate::cargo::Program::Bin;
use crate::cargo::{self, Profile};
use crate::project::{Project, step};
use crate::tools;

pub const JOB: Job = Job {
    name: "peers",
    arguments: "xla|checkpoint|device-put|to-device|frameworks [ARGUMENT...]",
    about: "Times bufferry beside other libraries
  xla transfer|transpose|int4... [--rounds N] [--chart FILE]
      Runs `measure` and real XLA in turns. It needs x86-64 Linux, pip and g++.
  checkpoint [--folder DIR] [--megabytes N] [--only TEXT] [--quick]
      Runs `measure checkpoint` on the host, in turns with Python's safetensors. It needs Linux and pip.
  device-put [--rounds N] [--library FILE]
      Times `jax.device_put` to the PJRT plugin and to JAX's CPU backend.
  to-device [--wheel FILE] [--rounds N] [--quick]
      Times the Python package beside `jax.device_put` and `torch.Tensor.to`. It installs PyTorch.
  frameworks [--against FILE] [--quick] [--cpu]
      Times PyTorch, JAX and CuPy, where python3 has them, beside `measure --save FILE gpu`.",
    run,
};

fn run(project: &Project, arguments: &[&str]) -> Result<()> {
    let (sh, peers) = (&project.sh, project.root.join("benches/peers"));
    let _here = sh.push_dir(std::env::current_dir()?);
    step(match arguments {
        ["xla", arguments @ ..] => {
            let built = cargo::build(project, Profile::Release, &[Bin("measure")])?;
            let measure = built.program(Bin("measure"))?;
            cmd!(sh, "python3 {peers}/compare.py --measure {measure} {arguments...}")
        }
        ["checkpoint", arguments @ ..] => {
            let safetensors = tools::wheel(project, "safetensors==0.8.0")?;
            let numpy = tools::wheel(project, "numpy==2.4.6")?;
            let built = cargo::build(project, Profile::Release, &[Bin("measure")])?;
            let measure = built.program(Bin("measure"))?;
            cmd!(sh, "{measure} --backend host --loaders {peers}/loaders.py checkpoint")
                .args(arguments)
                .env("PYTHONPATH", std::env::join_paths([safetensors, numpy])?)
        }
        ["device-put", arguments @ ..] => {
            let python = Venv::Jax.interpreter(project, None)?;
            let mut command = cmd!(sh, "{python} {peers}/device_put.py {arguments...}");
            if !arguments.iter().any(|argument| argument.starts_with("--library")) {
                let built = cargo::build(project, Profile::Release, &[])?;
                command = command.arg("--library").arg(built.library()?);
            }
            command
        }
        ["to-device", arguments @ ..] => {
            let (wheel, arguments) = python::given_or_built(project, Profile::Release, arguments)?;
            let python = Venv::Torch.interpreter(project, Some(&wheel))?;
            // The JAX that it installs is only for the CPU.
            cmd!(sh, "{python} -I {peers}/to_device.py {arguments...}")
                .env("BUFFERRY_BACKEND", "host")
        }
        ["frameworks", arguments @ ..] => cmd!(sh, "python3 {peers}/frameworks.py {arguments...}"),
        _ => bail!(Usage::new("name a peer")),
    })
}
