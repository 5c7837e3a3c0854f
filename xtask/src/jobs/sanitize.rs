use std::path::Path;

use anyhow::{Context, Result, bail};
use xshell::cmd;

use super::{Job, Usage};
use crate::cargo::{Built, Program};
use crate::project::{Project, step};
use crate::tools;

pub const JOB: Job = Job {
    name: "sanitize",
    arguments: "address|thread",
    about: "Runs the short soak, the conformance suite and the fault scenarios under a sanitizer
They run on the host backend, and through the CUDA backend on the stand-in driver. It builds in
target/sanitize. `thread` needs the standard library's source, from the toolchain or else conda-forge.",
    run,
};

/// Some suites leak on purpose: they lose devices and forget handles.
const MAY_LEAK: &str = "detect_leaks=0:allocator_may_return_null=1";

/// Each suite, its `ASAN_OPTIONS` and its arguments.
const SUITES: [(&str, &str, &[&str]); 3] = [
    ("soak", "detect_leaks=1", &[]),
    ("conformance", MAY_LEAK, &[]),
    // A sanitizer's own threads and locks survive neither a fork nor a ban on threads.
    ("faults", MAY_LEAK, &["--skip", "a_forked_child", "--skip", "can_start_no_thread"]),
];

/// By default it sleeps for a second at exit, and the sweep starts hundreds of processes.
const TSAN_OPTIONS: &str = "atexit_sleep_ms=0:halt_on_error=1:allocator_may_return_null=1";

/// This test bounds resident memory, in which ThreadSanitizer's shadow of each touched byte would count.
const TSAN_SKIPS: &[&str] = &["--skip", "huge_pages_do_not_take_a_host_device_past_its_limit"];

fn run(project: &Project, arguments: &[&str]) -> Result<()> {
    let &[sanitizer @ ("address" | "thread")] = arguments else {
        bail!(Usage::new("name one sanitizer"))
    };
    let sh = &project.sh;
    let compiler = cmd!(sh, "rustc -vV").read()?;
    let about = |key: &str| {
        let value = compiler.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(": "));
        value.with_context(|| format!("`rustc -vV` names no {key}"))
    };

    let mut variables = vec![
        // The sanitizers are unstable options, which this lets a stable compiler take.
        ("RUSTC_BOOTSTRAP", "1".into()),
        ("RUSTFLAGS", format!("-Zsanitizer={sanitizer}").into()),
        ("CARGO_TARGET_DIR", project.target.join("sanitize").join(sanitizer).into_os_string()),
    ];
    let mut options = vec![
        "--package=bufferry-tests",
        "--target",
        about("host")?,
        // Unoptimised, the large relayouts would pass for hangs.
        "--config=profile.dev.package.bufferry-literal.opt-level=1",
        "--config=profile.dev.package.bufferry-conformance.opt-level=1",
        "--config=profile.dev.package.bufferry-tests.opt-level=1",
        "--message-format=json-render-diagnostics",
    ];
    if sanitizer == "thread" {
        // With the prebuilt standard library every lock looks like a race.
        options.push("-Zbuild-std");
        let sysroot = cmd!(sh, "rustc --print sysroot").read()?;
        if !Path::new(&sysroot).join("lib/rustlib/src").is_dir() {
            let prefix = tools::conda(project, &format!("rust-src={}", about("release")?))?;
            let source = prefix.join("lib/rustlib/src/rust/library");
            variables.push(("__CARGO_TESTS_ONLY_SRC_ROOT", source.into()));
        }
    }

    let (options, skips) = (&options, if sanitizer == "thread" { TSAN_SKIPS } else { &[] });
    for (suite, asan_options, arguments) in SUITES {
        // The stand-in driver is instrumented too, and finds the sanitizer's runtime in the program.
        let build =
            cmd!(sh, "cargo rustc {options...} --test {suite} -- -Clink-arg=-Wl,--export-dynamic");
        let built = Built::parse(&build.envs(variables.clone()).read()?)?;
        let program = built.program(Program::Test(suite))?;
        let test = cmd!(sh, "{program} --quiet {arguments...} {skips...}");
        step(test.envs([("ASAN_OPTIONS", asan_options), ("TSAN_OPTIONS", TSAN_OPTIONS)]))?;
    }
    Ok(())
}
