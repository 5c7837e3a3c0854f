//! Runs each operation again and again, and fails another of its calls each time.
//!
//! Whatever fails, data that arrives is right, every error is the injected one, and nothing hangs. After a
//! recoverable fault the operation works at the next try, and all that it took goes back.

mod backend;
#[cfg(target_os = "linux")]
mod driver;
mod operations;

use bufferry::{Device, Error, Result, TransferManager};

use crate::rig::{eventually, tiny_staging};

type Operation = fn(&Pair, &mut Outcomes) -> Result<()>;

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
    fn new(devices: [Device; 2]) -> Self {
        let options = || tiny_staging().small_leaf_bytes(256).pooled_streams(2);
        let [near, far] =
            devices.map(|device| TransferManager::with_options(device, options()).unwrap());
        Self { near, far }
    }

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
