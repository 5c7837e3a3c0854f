//! Cases that must reach a certain step before a real deadline passes.

use std::time::{Duration, Instant};

/// The time that an attempt gives to its deadline or its offer's lifetime.
#[derive(Clone, Copy)]
pub struct Allowance(pub Duration);

/// Started before the deadline is set, so it runs out first.
pub struct Clock(Instant);

/// The machine was too busy for an attempt to reach its step. That says nothing about the library.
#[derive(Debug)]
pub struct TooSlow;

impl Allowance {
    pub fn start(self) -> Clock {
        Clock(Instant::now() + self.0)
    }
}

impl Clock {
    pub fn check(&self) -> Result<(), TooSlow> {
        if Instant::now() < self.0 { Ok(()) } else { Err(TooSlow) }
    }

    pub fn wait_until(&self, mut holds: impl FnMut() -> bool) -> Result<(), TooSlow> {
        while !holds() {
            self.check()?;
            std::thread::sleep(Duration::from_millis(1));
        }
        self.check()
    }
}

/// Gives a case little time, and more only if it did not get to its step. A failed assertion is never tried again.
pub fn with_enough_time(mut attempt: impl FnMut(Allowance) -> Result<(), TooSlow>) {
    let allowances = [600, 4_000, 20_000].map(|it| Allowance(Duration::from_millis(it)));
    assert!(allowances.into_iter().any(|it| attempt(it).is_ok()), "the step was never reached");
}
