use anyhow::Result;
use xshell::cmd;

use super::{Job, arm, builds, bundle, choose, compatibility, fuzz, loom, mutate};
use super::{interchange, namespaces, outside, python, sanitize, soak, strict, xla_abi};
use crate::project::{Project, seconds, step};
use crate::tools;

pub const JOB: Job = Job {
    name: "full",
    arguments: "[PART...]",
    about: "The checks that are too slow for `ci`
The parts are slow, strict, soak, loom, address, thread, mutants, fuzz, abi, models, torch,
namespaces, bundle, builds, arm, outside and compatibility. By default it runs them all.",
    run,
};

type Part = (&'static str, fn(&Project) -> Result<()>);

const PARTS: &[Part] = &[
    ("slow", slow_tests),
    ("strict", |project| (strict::JOB.run)(project, &[])),
    ("soak", |project| (soak::JOB.run)(project, &[])),
    ("loom", |project| (loom::JOB.run)(project, &[])),
    ("address", |project| (sanitize::JOB.run)(project, &["address"])),
    ("thread", |project| (sanitize::JOB.run)(project, &["thread"])),
    ("mutants", |project| (mutate::JOB.run)(project, &[])),
    ("fuzz", |project| (fuzz::JOB.run)(project, &["30"])),
    ("abi", |project| (xla_abi::JOB.run)(project, &[])),
    ("models", |project| interchange::run(project, &interchange::MODELS)),
    ("torch", python::check_with_torch),
    ("namespaces", |project| (namespaces::JOB.run)(project, &[])),
    ("bundle", try_bundle),
    ("builds", |project| (builds::JOB.run)(project, &[])),
    ("arm", |project| (arm::JOB.run)(project, &[])),
    ("outside", |project| (outside::JOB.run)(project, &[])),
    ("compatibility", |project| (compatibility::JOB.run)(project, &[])),
];

fn run(project: &Project, arguments: &[&str]) -> Result<()> {
    let parts = choose(PARTS, |part| part.0, arguments)?;
    for (name, check) in &parts {
        println!("\n===== [{} s] {name}", seconds());
        check(project)?;
    }
    let names: Vec<_> = parts.iter().map(|part| part.0).collect();
    println!("passed in {} s: {}", seconds(), names.join(" "));
    Ok(())
}

fn slow_tests(project: &Project) -> Result<()> {
    step(cmd!(
        project.sh,
        "cargo test --workspace --test literal --test faults --test kernel --test checkpoints
         -- --ignored"
    ))
}

fn try_bundle(project: &Project) -> Result<()> {
    let (folder, report) = (project.target.join("bundle"), project.target.join("bundle-report"));
    bundle::build(project, &folder)?;
    if let Some(strict) = project.strict_cuda() {
        let _nixl = tools::nixl(project)?;
        step(strict().arg(folder.join("run")).args(["--quick", "--no-kernels"]).arg(report))?;
    }
    Ok(())
}
