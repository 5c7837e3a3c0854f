//! The cases that every bufferry backend must pass.
//!
//! Give your crate a test with `harness = false`, whose `main` says how to open your devices:
//!
//! ```no_run
//! use std::process::ExitCode;
//! use std::sync::Arc;
//!
//! # use bufferry::HostBackend as MyBackend;
//! use bufferry_conformance::Target;
//!
//! fn main() -> ExitCode {
//!     Target::new("mine", |ordinal| Ok(Arc::new(MyBackend::new(ordinal))))
//!         .skip("interop::host_memory_pinned_in_place_goes_by_direct_dma", "it cannot pin in place")
//!         .run()
//! }
//! ```
//!
//! A case is named `target::area::case`, and the program takes the usual test options, so
//! `cargo test -- mine::launches` runs one area. `tests/outside_backend` is a whole example.
//!
//! The cases need no kernels: copies and fills stand in for them. They hold a stream with a host
//! closure that blocks, and expect the other streams' copies to go on meanwhile.

mod cases;
mod files;
mod random;
mod rig;
mod support;

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use std::{fmt, panic, thread};

use bufferry::{Backend, DeviceError};
pub use bufferry_settle::settle;
pub use libtest_mimic;
use libtest_mimic::{Arguments, Failed, Trial};

use self::rig::Rig;

/// A case that takes longer has hung.
const LONGEST_CASE: Duration = Duration::from_secs(150);

type Open = Arc<dyn Fn(usize) -> Result<Arc<dyn Backend>, DeviceError> + Send + Sync>;

/// A backend to run the cases on.
#[derive(Clone)]
pub struct Target {
    name: String,
    open: Open,
    /// Held by the case that is running, if cases take turns.
    turn: Option<Arc<Mutex<()>>>,
    /// The reason for each case that is skipped.
    skipped: BTreeMap<String, String>,
}

impl Target {
    /// A target whose cases are named `name::area::case`.
    ///
    /// Each case calls `open` with ordinal 0, and with 1 if it needs a second device. A machine
    /// with one device may open that one both times.
    pub fn new(
        name: impl Into<String>,
        open: impl Fn(usize) -> Result<Arc<dyn Backend>, DeviceError> + Send + Sync + 'static,
    ) -> Self {
        Self { name: name.into(), open: Arc::new(open), turn: None, skipped: BTreeMap::new() }
    }

    /// Makes the cases take turns, for a driver on which one held stream delays other streams'
    /// host closures.
    #[must_use]
    pub fn one_case_at_a_time(self) -> Self {
        Self { turn: Some(Arc::default()), ..self }
    }

    /// Reports the case `area::case` as ignored, with the reason.
    ///
    /// # Panics
    /// If there is no such case.
    #[must_use]
    #[track_caller]
    pub fn skip(mut self, case: &str, reason: &str) -> Self {
        assert!(cases::all().any(|(name, _)| name == case), "no case is named {case}");
        self.skipped.insert(case.into(), reason.into());
        self
    }

    /// Runs the cases that the command line selects, and prints the results.
    pub fn run(&self) -> ExitCode {
        libtest_mimic::run(&Arguments::from_args(), self.trials()).exit_code()
    }

    /// Every case, for a program that gives [`libtest_mimic::run`] several targets or tests of its own.
    pub fn trials(&self) -> Vec<Trial> {
        let trial = |(name, case): (String, cases::Body)| {
            let (target, reason) = (self.clone(), self.skipped.get(&name));
            Trial::test(format!("{}::{name}", self.name), move || target.run_case(case))
                .with_ignored_flag(reason.is_some())
                .with_kind(reason.cloned().unwrap_or_default())
        };
        cases::all().map(trial).collect()
    }

    fn run_case(&self, case: cases::Body) -> Result<(), Failed> {
        let _turn =
            self.turn.as_ref().map(|turn| turn.lock().unwrap_or_else(PoisonError::into_inner));
        let (open, (alive, ended)) = (Arc::clone(&self.open), mpsc::channel::<()>());
        let worker = thread::spawn(move || {
            let _alive = alive;
            case(&Rig::new(open));
        });
        if ended.recv_timeout(LONGEST_CASE) == Err(RecvTimeoutError::Timeout) {
            return Err("the case hangs".into());
        }
        worker.join().map_err(|payload| panic::resume_unwind(payload))
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Target")
            .field("name", &self.name)
            .field("skipped", &self.skipped)
            .finish_non_exhaustive()
    }
}
