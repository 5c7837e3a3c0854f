//! Offers and pulls over real NIXL. `UCX_TLS=tcp` runs them over TCP, and otherwise they use shared memory.
//!
//! The cases that need NIXL run where `BUFFERRY_NIXL` is set, and are ignored elsewhere. `--ignored namespaces` runs
//! those between network namespaces, which need root and `ip`. The program starts itself as the peer process.

// The cases.
mod endings;
mod held_back;
mod namespaces;
mod nonsense;
mod opening;
mod order;
mod outages;
mod process;
mod regions;
mod resources;
mod several;
mod tickets;
mod values;

// What they are made of.
mod half_way;
mod network;
mod pair;
mod peer;
mod proxy;
mod sockets;
mod timing;
mod transport;
mod wire;

#[path = "../conformance/src/random.rs"]
#[allow(dead_code, reason = "the conformance suite uses the rest")]
mod random;
#[path = "../conformance/src/support.rs"]
#[allow(dead_code, reason = "the conformance suite uses the rest")]
mod support;

use std::process::ExitCode;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{env, panic, thread};

use bufferry::Platform;
use bufferry_conformance::libtest_mimic::{self, Arguments, Failed, Trial};
pub use bufferry_conformance::settle;
use stand_in::StandIn;

use self::outages::Outage;
use self::pair::{Pair, Target};
use self::transport::Transport;

/// A case that takes longer has hung.
const LONGEST_CASE: Duration = Duration::from_secs(240);
/// Most cases wait for a deadline or for another process, so they need no core each.
const CASES_AT_ONCE: usize = 6;

type Cases<Body> = &'static [(&'static str, Body)];

/// Lists a file's cases. One that is left out is dead code, which the lints refuse.
macro_rules! cases {
    ($list:ident: $body:ty = $($case:ident),* $(,)?) => {
        pub const $list: crate::Cases<$body> = &[$((stringify!($case), $case)),*];
    };
}
use cases;

/// The cases that run on every kind of device, with two endpoints that earlier cases have used.
const ON_EACH_TARGET: Cases<Cases<fn(&Pair)>> = &[
    ("endings", endings::ON_EACH_TARGET),
    ("order", order::ON_EACH_TARGET),
    ("regions", regions::ON_EACH_TARGET),
    ("resources", resources::ON_EACH_TARGET),
    ("several", several::ON_EACH_TARGET),
    ("values", values::ON_EACH_TARGET),
];

/// The cases that set up what they need.
const ALONE: Cases<Cases<fn()>> = &[
    ("resources", resources::ALONE),
    ("held_back", held_back::ALONE),
    ("process", process::ALONE),
    ("endings", endings::ALONE),
    ("nonsense", nonsense::ALONE),
    ("opening", opening::ALONE),
    ("tickets", tickets::ALONE),
];

const WITHOUT_NIXL: Cases<Cases<fn()>> =
    &[("opening", opening::WITHOUT_NIXL), ("tickets", tickets::WITHOUT_NIXL)];

fn main() -> ExitCode {
    if env::var_os("UCX_NET_DEVICES").is_none() {
        // SAFETY: no other thread has started.
        unsafe { env::set_var("UCX_NET_DEVICES", "lo") };
    }
    // UCX's sockets stay open across `exec`, so a child of this program would have its parent's.
    // SAFETY: nothing in this process owns a descriptor yet, beyond the standard three.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
    if env::args().nth(1).is_some_and(|argument| argument == peer::ROLE) {
        peer::serve();
        return ExitCode::SUCCESS;
    }

    let has_nixl = env::var_os("BUFFERRY_NIXL").is_some();
    let mut trials = Vec::from_iter(named(WITHOUT_NIXL).map(|(name, case)| trial(name, case)));
    trials.extend(with_nixl().into_iter().map(|trial| trial.with_ignored_flag(!has_nixl)));
    trials.extend(between_namespaces().map(|trial| trial.with_ignored_flag(true)));

    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(CASES_AT_ONCE);
    libtest_mimic::run(&arguments, trials).exit_code()
}

/// The longest come first.
fn with_nixl() -> Vec<Trial> {
    let transport = Transport::of_this_process();
    let mut trials = Vec::from_iter(outages::OF_PROCESSES.map(|(name, outage)| {
        trial(format!("outages::{name}"), move || outages::on_loopback(transport, outage))
    }));
    match Platform::from_env().unwrap_or_else(|error| panic!("{error}")) {
        Some(Platform::Cuda) => trials.extend(on(Target::Cuda)),
        _ => trials.push(Trial::test("stand_in", on_the_stand_in)),
    }
    trials.extend(named(ALONE).map(|(name, case)| trial(name, case)));
    // Cases on one target take turns, so the two targets alternate.
    trials.extend(on(Target::Host).zip(on(Target::Discrete)).flat_map(<[Trial; 2]>::from));
    trials
}

fn between_namespaces() -> impl Iterator<Item = Trial> {
    let outages = outages::OF_PROCESSES.into_iter().chain([("link_cut", Outage::LinkCut)]);
    let outages = outages.flat_map(|(outage_name, outage)| {
        outages::STEPS.map(|(step_name, step)| {
            let name = format!("namespaces::{outage_name}::{step_name}");
            trial(name, move || namespaces::survive(outage, step))
        })
    });
    let others = named(&[("namespaces", namespaces::ALONE)]);
    others.map(|(name, case)| trial(name, case)).chain(outages)
}

fn named<Body: Copy>(areas: Cases<Cases<Body>>) -> impl Iterator<Item = (String, Body)> {
    areas.iter().flat_map(|(area, cases)| {
        cases.iter().map(move |(name, body)| (format!("{area}::{name}"), *body))
    })
}

fn on(target: Target) -> impl Iterator<Item = Trial> {
    named(ON_EACH_TARGET)
        .map(move |(name, case)| trial(format!("{target}::{name}"), move || target.lend(case)))
}

/// The case gets a thread of its own name, by which [`stand_in::rerun`] finds it.
fn trial(name: String, case: impl FnOnce() + Send + 'static) -> Trial {
    Trial::test(name.clone(), move || {
        let (alive, ended) = mpsc::channel::<()>();
        let worker = thread::Builder::new().name(name).spawn(move || {
            let _alive = alive;
            case();
        })?;
        if ended.recv_timeout(LONGEST_CASE) == Err(RecvTimeoutError::Timeout) {
            return Err("the case hangs".into());
        }
        worker.join().map_err(|payload| panic::resume_unwind(payload))
    })
}

/// Runs the `cuda` cases in a child whose driver is the project's own.
fn on_the_stand_in() -> Result<(), Failed> {
    let driver = StandIn::new().shuffled(1);
    let arguments = ["cuda::", "--include-ignored", "--test-threads=1"];
    let child = driver.command(env::current_exe()?).args(arguments).output()?;
    let output = String::from_utf8([child.stdout, child.stderr].concat())?;
    let all_passed = output.contains(&format!(" {} passed", on(Target::Cuda).count()));
    match child.status.success() && all_passed {
        true => Ok(()),
        false => Err(format!("the child: {}\n{output}", child.status).into()),
    }
}
