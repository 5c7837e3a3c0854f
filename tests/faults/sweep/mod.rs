//! Runs each operation again and again, and fails another of its calls each time.
//!
//! Whatever fails, data that arrives is right, every error is the injected one, and nothing hangs. After a
//! recoverable fault the operation works at the next try, and all that it took goes back.

mod backend;
mod checkpoints;
#[cfg(target_os = "linux")]
mod driver;
mod operations;
mod regions;

use std::fmt;
use std::sync::Arc;

use bufferry::{
    Backend, Device, DeviceOptions, Error, Result, Route, TransferManager, TransferOptions,
};

use crate::rig::{KIB, eventually};

type Operation = fn(&Pair, &mut Outcomes) -> Result<()>;

/// An operation, and the devices that it runs on.
#[derive(Clone, Copy)]
struct Scenario {
    name: &'static str,
    operation: Operation,
    staging: usize,
    /// `None` on devices without kernels. Otherwise, what goes by the kernel when nothing fails.
    by_kernel: Option<&'static [bufferry::Operation]>,
}

impl Scenario {
    /// With no kernels, and four chunks of 1 KiB each way.
    const fn new(name: &'static str, operation: Operation) -> Self {
        Self { name, operation, staging: 8 * KIB, by_kernel: None }
    }

    fn all() -> Vec<Self> {
        let whole = operations::ALL.iter().chain(checkpoints::ALL);
        let whole = whole.map(|&(name, operation)| Self::new(name, operation));
        let regions = regions::ALL.iter().flat_map(|&it| [Self { by_kernel: None, ..it }, it]);
        whole.chain(regions).collect()
    }

    fn open(self, backends: [Arc<dyn Backend>; 2]) -> Pair {
        let [near, far] = backends.map(|backend| {
            let device =
                Device::new(backend, DeviceOptions::default().kernels(self.by_kernel.is_some()));
            let options = TransferOptions::default().staging_bytes(self.staging);
            TransferManager::with_options(device, options.small_leaf_bytes(256).pooled_streams(2))
                .unwrap()
        });
        Pair { near, far }
    }

    /// For a pair that has met no fault.
    fn assert_routes(self, Pair { near, far }: &Pair) {
        for &way in self.by_kernel.unwrap_or_default() {
            let bytes = [near, far].map(|side| side.stats().traffic(way, Route::Kernel).bytes);
            assert_ne!(bytes, [0, 0], "no {way} went by the kernel");
        }
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.name, if self.by_kernel.is_some() { " with kernels" } else { "" })
    }
}

/// The device under test, and another to copy to and from.
struct Pair {
    near: TransferManager,
    far: TransferManager,
}

/// The errors that an operation's callers and waiters were given.
#[derive(Default)]
struct Outcomes(Vec<Error>);

impl Outcomes {
    fn note<T>(&mut self, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|error| self.0.push(error)).ok()
    }
}

impl Pair {
    /// Runs the operation, checks that it lets go of all that it borrowed, and returns its errors.
    fn run(&self, operation: Operation) -> Vec<Error> {
        let mut outcomes = Outcomes::default();
        let refusal = operation(self, &mut outcomes);
        outcomes.note(refusal);
        let is_lost = self.near.device().check().and(self.far.device().check()).is_err();
        for manager in [&self.near, &self.far] {
            eventually(|| {
                let stats = manager.stats();
                let pools = [stats.upload_streams, stats.download_streams, stats.copy_streams];
                let leased: usize = pools.iter().map(|pool| pool.leased).sum();
                // Literals that a lost device may still touch are leaked on purpose.
                let literals = stats.device.pinned.in_use + stats.device.host.in_use;
                stats.running + stats.spilled + leased + stats.device.memory.in_use == 0
                    && (is_lost || literals == 0)
            });
        }
        outcomes.0
    }
}

/// Checks that the errors all have one cause, and that `is_injected` knows it.
#[track_caller]
fn assert_one_cause(errors: &[Error], is_injected: impl Fn(&bufferry::Fault) -> bool) {
    let cause =
        |error: &Error| error.fault().or_else(|| error.out_of_memory()?.refusal.as_ref()).cloned();
    for error in errors {
        assert!(cause(error).is_some_and(|fault| is_injected(&fault)), "{errors:#?}");
    }
}

/// Names the case if it panics.
struct Case(String);

impl Drop for Case {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("in the case: {}", self.0);
        }
    }
}
