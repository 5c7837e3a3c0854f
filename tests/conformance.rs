//! The conformance suite on our own backends. A case is named `target::area::case`, so `-- cuda::` runs one target.
//!
//! `host` is the plain host backend, and `discrete` is the host acting as an unhelpful GPU. `cuda` runs where a driver
//! is present, and must when `BUFFERRY_BACKEND=cuda`. Unless that variable is set, `stand_in` runs the `cuda` cases
//! again in a child whose driver is the project's own.

use std::env;
use std::process::ExitCode;
use std::sync::Arc;

use bufferry::testing::TestBackend;
use bufferry::{Platform, cuda};
use bufferry_conformance::Target;
use bufferry_conformance::libtest_mimic::{self, Arguments, Failed, Trial};
use stand_in::StandIn;

fn host() -> Target {
    Target::new("host", |ordinal| Platform::Host.backend(ordinal))
}

fn discrete() -> Target {
    Target::new("discrete", |ordinal| {
        Ok(Arc::new(TestBackend::discrete_host(ordinal).shuffled(ordinal as u64 + 1)))
    })
}

/// With one GPU, every ordinal is that one.
fn cuda() -> Target {
    let open = |ordinal| Platform::Cuda.backend(ordinal % cuda::device_count().unwrap_or(1));
    Target::new("cuda", open).one_case_at_a_time()
}

fn main() -> ExitCode {
    let forced = Platform::from_env().unwrap_or_else(|error| panic!("{error}"));
    let has_cuda =
        forced.map_or_else(|| cuda::device_count().is_ok(), |platform| platform == Platform::Cuda);
    let mut trials = host().trials();
    trials.extend(discrete().trials());
    trials.extend(cuda().trials().into_iter().map(|trial| trial.with_ignored_flag(!has_cuda)));
    if forced.is_none() {
        trials.push(Trial::test("stand_in::peers", || rerun(StandIn::new().shuffled(1))));
        trials.push(Trial::test("stand_in::version_12_without_peers", || {
            rerun(StandIn::new().peer_access(false).driver_version(12000))
        }));
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn rerun(driver: StandIn) -> Result<(), Failed> {
    let child = driver.command(env::current_exe()?).args(["cuda::", "--quiet"]).output()?;
    let output = String::from_utf8([child.stdout, child.stderr].concat())?;
    match child.status.success() && output.contains(&format!(" {} passed", cuda().trials().len())) {
        true => Ok(()),
        false => Err(format!("the child: {}\n{output}", child.status).into()),
    }
}
