//! One suite for every backend. A case is named `target::area::case`, so `-- cuda::` runs one target.
//!
//! `host` is the plain host backend, and `discrete` is the host acting as an unhelpful GPU. `cuda` runs where a driver
//! is present, and must when `BUFFERRY_BACKEND=cuda`. Unless that variable is set, `stand_in` runs the `cuda` cases
//! again in a child whose driver is the project's own.

mod bad_input;
mod buffers;
mod completion;
mod copies;
mod donation;
mod dynamic;
mod failures;
mod feeds;
mod host_memory;
mod interop;
mod launches;
mod layouts;
mod observing;
mod ordering;
mod policies;
mod promises;
mod rig;
mod round_trips;
mod routes;
mod streams;
mod support;

// The relayout engine's seeded cases and its index-by-index reference serve here too. They find `Strides` at the root.
#[path = "../../literal/src/relayout/tests/cases.rs"]
mod random;
#[path = "../../literal/src/relayout/tests/reference.rs"]
#[expect(dead_code, reason = "the engine's tests use more of it")]
mod reference;

use std::process::ExitCode;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{env, panic, thread};

use bufferry::{Platform, Strides};
use libtest_mimic::{Arguments, Failed, Trial};
use stand_in::StandIn;

use self::rig::{Rig, Target};

/// A case that takes longer has hung.
const LONGEST_CASE: Duration = Duration::from_secs(150);

type Case = (&'static str, fn(&Rig));

/// Lists a file's cases. One that is left out is dead code, which the lints refuse.
macro_rules! cases {
    ($($case:ident),* $(,)?) => {
        pub const CASES: &[crate::Case] = &[$((stringify!($case), $case)),*];
    };
}
use cases;

const AREAS: &[(&str, &[Case])] = &[
    ("bad_input", bad_input::CASES),
    ("buffers", buffers::CASES),
    ("completion", completion::CASES),
    ("copies", copies::CASES),
    ("donation", donation::CASES),
    ("dynamic", dynamic::CASES),
    ("failures", failures::CASES),
    ("feeds", feeds::CASES),
    ("host_memory", host_memory::CASES),
    ("interop", interop::CASES),
    ("launches", launches::CASES),
    ("layouts", layouts::CASES),
    ("observing", observing::CASES),
    ("ordering", ordering::CASES),
    ("policies", policies::CASES),
    ("promises", promises::CASES),
    ("round_trips", round_trips::CASES),
    ("routes", routes::CASES),
    ("streams", streams::CASES),
];

fn main() -> ExitCode {
    let forced = Platform::from_env().unwrap_or_else(|error| panic!("{error}"));
    let has_cuda = forced.map_or_else(
        || bufferry::cuda::device_count().is_ok(),
        |platform| platform == Platform::Cuda,
    );
    let mut trials = Vec::new();
    for target in [Target::Host, Target::Discrete, Target::Cuda] {
        for &(area, cases) in AREAS {
            trials.extend(cases.iter().map(|&(name, case)| {
                Trial::test(format!("{target}::{area}::{name}"), move || run(target, case))
                    .with_ignored_flag(target == Target::Cuda && !has_cuda)
            }));
        }
    }
    if forced.is_none() {
        trials.push(Trial::test("stand_in::peers", || rerun(StandIn::new().shuffled(1))));
        trials.push(Trial::test("stand_in::version_12_without_peers", || {
            rerun(StandIn::new().peer_access(false).driver_version(12000))
        }));
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn run(target: Target, case: fn(&Rig)) -> Result<(), Failed> {
    // On CUDA one held stream delays the host functions of all the others, so its cases take turns.
    static CUDA: Mutex<()> = Mutex::new(());
    let _turn =
        (target == Target::Cuda).then(|| CUDA.lock().unwrap_or_else(PoisonError::into_inner));
    let (alive, ended) = mpsc::channel::<()>();
    let worker = thread::spawn(move || {
        let _alive = alive;
        case(&Rig::new(target));
    });
    if ended.recv_timeout(LONGEST_CASE) == Err(RecvTimeoutError::Timeout) {
        return Err("the case hangs".into());
    }
    worker.join().map_err(|payload| panic::resume_unwind(payload))
}

fn rerun(driver: StandIn) -> Result<(), Failed> {
    let child = driver.command(env::current_exe()?).args(["cuda::", "--quiet"]).output()?;
    let output = String::from_utf8([child.stdout, child.stderr].concat())?;
    let cases: usize = AREAS.iter().map(|(_, cases)| cases.len()).sum();
    match child.status.success() && output.contains(&format!(" {cases} passed")) {
        true => Ok(()),
        false => Err(format!("the child: {}\n{output}", child.status).into()),
    }
}
