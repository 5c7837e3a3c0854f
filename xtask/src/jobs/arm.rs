use anyhow::Result;
use xshell::cmd;

use super::{Job, no_arguments};
use crate::project::{PUBLISHED, Project, step};
use crate::tools;

pub const JOB: Job = Job {
    name: "arm",
    arguments: "",
    about: "Runs clippy for 64-bit Arm, and the relayout tests on its kernels
Unless this machine is one, the tests run under qemu-user, which says nothing about speed.",
    run,
};

const TARGET: &str = "aarch64-unknown-linux-gnu";
const LINKER: &str = "aarch64-linux-gnu-gcc";
const PACKAGES: [(&str, &str); 3] = [
    (LINKER, "gcc-aarch64-linux-gnu"),
    (LINKER, "libc6-dev-arm64-cross"),
    ("qemu-aarch64", "qemu-user"),
];
/// Where Debian puts the target's C library.
const LIBRARIES: &str = "/usr/aarch64-linux-gnu";

fn run(project: &Project, arguments: &[&str]) -> Result<()> {
    no_arguments(arguments)?;
    let sh = &project.sh;
    tools::component(project, "clippy", "clippy")?;
    let (mut variables, mut skipped) = (Vec::new(), None);
    if !cfg!(all(target_arch = "aarch64", target_os = "linux")) {
        let libraries = cmd!(sh, "rustc --print target-libdir --target {TARGET}").read()?;
        if !sh.path_exists(libraries) {
            step(cmd!(sh, "rustup target add {TARGET}"))?;
        }
        tools::debian(project, &PACKAGES)?;
        variables.extend([
            ("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", LINKER),
            ("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER", "qemu-aarch64"),
            ("QEMU_LD_PREFIX", LIBRARIES),
        ]);
        // These run no kernels, and start their own program again, which an emulated one cannot.
        skipped = Some("--skip=workers::alone");
    }

    let packages = PUBLISHED.map(|name| format!("--package={name}"));
    step(cmd!(
        sh,
        "cargo clippy --locked --target {TARGET} --all-features --lib --tests {packages...} -- -D warnings"
    ))?;
    // Emulated, the tests are too slow without optimisation.
    let test = cmd!(
        sh,
        "cargo test --locked --target {TARGET} --config=profile.dev.package.bufferry-literal.opt-level=1
         --package=bufferry-literal --lib -- relayout {skipped...}"
    );
    step(test.envs(variables))
}
