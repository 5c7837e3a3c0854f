//! The suite as a backend's author runs it, on a backend that shares no code with ours.

mod toy;

use std::env;
use std::process::{Command, ExitCode};
use std::sync::Arc;

use bufferry_conformance::Target;
use bufferry_conformance::libtest_mimic::{self, Arguments, Failed, Trial};

use self::toy::Toy;

/// Set in a child whose backend is to be wrong.
const IGNORES_WAITS: &str = "TOY_IGNORES_WAITS";

fn main() -> ExitCode {
    let ignores_waits = env::var_os(IGNORES_WAITS).is_some();
    let mut trials =
        Target::new("toy", move |ordinal| Ok(Arc::new(Toy::new(ordinal, ignores_waits))))
            .skip(
                "interop::host_memory_pinned_in_place_goes_by_direct_dma",
                "it cannot pin in place",
            )
            .trials();
    trials.push(Trial::test(
        "a_backend_that_ignores_waits_fails",
        a_backend_that_ignores_waits_fails,
    ));
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn a_backend_that_ignores_waits_fails() -> Result<(), Failed> {
    let child = Command::new(env::current_exe()?)
        .args(["--exact", "toy::interop::the_runtimes_stream_waits_for_a_buffer"])
        .env(IGNORES_WAITS, "1")
        .output()?;
    let output = String::from_utf8(child.stdout)?;
    if output.contains(" 1 failed") { Ok(()) } else { Err(output.into()) }
}
