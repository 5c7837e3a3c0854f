use anyhow::Result;
use xshell::cmd;

use super::overhead::on_stand_in;
use super::{Job, ffi, interchange, kernel, lint, no_arguments, python, remote};
use crate::cargo::Program::{Bin, Example, Test};
use crate::cargo::{self, Profile, Program};
use crate::project::{Project, seconds, step, verified};

pub const JOB: Job = Job {
    name: "ci",
    arguments: "",
    about: "The checks that decide whether work lands
They are `lint`, `kernel --check`, `cargo test --workspace`, the examples, `interchange`, `remote`
and `ffi`, and `python` on the host and the stand-in driver. The last three have NIXL. The tools in
../shared add more where that folder exists.",
    run,
};

const EXAMPLES: [Program; 5] = [
    Example("arena"),
    Example("checkpoint"),
    Example("graph"),
    Example("kv_cache"),
    Example("pipeline"),
];

fn run(project: &Project, arguments: &[&str]) -> Result<()> {
    no_arguments(arguments)?;
    let sh = &project.sh;
    lint::run(project, &[])?;
    if cfg!(target_arch = "x86_64") {
        kernel::run(project, &["--check"])?;
    } else {
        println!("skipping the check of the kernel's PTX, whose compiler is only for x86-64");
    }

    // Without the whole set of XLA's answers, the tests take the project's sample.
    let vectors = project.shared("xla-vectors").map(|folder| ("BUFFERRY_XLA_VECTORS", folder));
    // As in the README, this has no NIXL. The tests that it therefore skips run in `remote`.
    step(cmd!(sh, "cargo test --workspace").envs(vectors).env_remove("BUFFERRY_NIXL"))?;

    step(cmd!(sh, "cargo build --workspace --examples"))?;
    let others = [Test("conformance"), Test("cuda"), Test("handlers"), Test("kernel"), Bin("soak")];
    let built = cargo::build(project, Profile::Dev, &[&EXAMPLES[..], &others].concat())?;
    for example in EXAMPLES {
        verified(sh.cmd(built.program(example)?))?;
    }

    // Only this driver replays graphs.
    verified(sh.cmd(built.program(Example("graph"))?).envs(on_stand_in(project, &built)?))?;

    interchange::run(project, &[])?;

    remote::run(project, &[])?;
    ffi::run(project, &[])?;
    python::check_with_jax(project)?;

    let library = ffi::installed_library(project);
    let strict = project.strict_cuda();
    if let Some(client) = project.shared("jax-client/run") {
        step(cmd!(sh, "env BUFFERRY_HOST_DEVICES=4 {client} {library}"))?;
        if let Some(strict) = &strict {
            step(strict().arg(&client).arg(&library))?;
        }
    }

    if let Some(strict) = &strict {
        let conformance = built.program(Test("conformance"))?;
        let conformance = || strict().arg(conformance).args(["cuda::", "--quiet"]);
        step(conformance())?;
        step(conformance().envs([
            ("STRICT_CUDA_SEED", "2"),
            ("STRICT_CUDA_PEER", "0"),
            ("STRICT_CUDA_PAGEABLE", "staged"),
            ("STRICT_CUDA_DRIVER_VERSION", "12000"),
        ]))?;
        step(strict().arg(built.program(Test("cuda"))?).arg("--quiet"))?;
        step(strict().arg(built.program(Test("handlers"))?).args(["gpu::", "--quiet"]))?;
        let kernel = strict().arg(built.program(Test("kernel"))?).args(["gpu::", "--quiet"]);
        step(kernel.env("BUFFERRY_TEST_NO_KERNELS", "1"))?;
        for example in EXAMPLES {
            verified(strict().arg(built.program(example)?))?;
        }
        verified(strict().arg(built.program(Bin("soak"))?).args(["--seconds", "10"]))?;
    }
    println!("all checks passed in {} s", seconds());
    Ok(())
}
