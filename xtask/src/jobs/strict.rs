use anyhow::Result;

use super::ci::EXAMPLES;
use super::{Job, no_arguments, python};
use crate::cargo::Program::{Bin, Test};
use crate::cargo::{self, Profile};
use crate::project::{Project, step, verified};

pub const JOB: Job = Job {
    name: "strict",
    arguments: "",
    about: "Runs the CUDA tests, the examples and the Python tests on a second stand-in driver
`ci` runs the tests on the project's own stand-in. This one is ../shared/strict-cuda, and the job
is skipped without it.",
    run,
};

fn run(project: &Project, arguments: &[&str]) -> Result<()> {
    no_arguments(arguments)?;
    let Some(strict) = project.strict_cuda() else { return Ok(()) };
    let others = [Test("conformance"), Test("cuda"), Test("handlers"), Test("kernel"), Bin("soak")];
    let built = cargo::build(project, Profile::Dev, &[&EXAMPLES[..], &others].concat())?;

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
    python::test_under(project, strict())
}
