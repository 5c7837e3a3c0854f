//! Timing. The variants of a case take turns, so that noise falls on all alike.

use std::time::Instant;

use anyhow::{Context, Result};

use crate::Options;
use crate::report::Timing;

/// Short operations are repeated until a sample takes this many seconds.
const SAMPLE_SECONDS: f64 = 2e-3;
/// A variant slower than this gets only `FEWEST_ROUNDS` samples.
const SLOW_SECONDS: f64 = 0.15;
const FEWEST_ROUNDS: usize = 3;

/// Runs an operation a number of times, and returns the seconds that each took.
type Sampler<'a, S> = Box<dyn FnMut(&mut S, u32) -> Result<f64> + 'a>;

/// Several ways to do the same work on a state `S`. The first is the yardstick.
pub struct Race<'a, S> {
    case: String,
    bytes: usize,
    keeps_every_round: bool,
    variants: Vec<(String, Sampler<'a, S>)>,
}

impl<'a, S> Race<'a, S> {
    pub fn new(case: impl Into<String>, bytes: usize) -> Self {
        Self { case: case.into(), bytes, keeps_every_round: false, variants: Vec::new() }
    }

    pub fn case(&self) -> &str {
        &self.case
    }

    /// Gives slow variants as many samples as the others, for times that vary as a disk's do.
    #[cfg_attr(not(target_os = "linux"), expect(dead_code))]
    pub fn keep_every_round(&mut self) {
        self.keeps_every_round = true;
    }

    /// Adds a variant. Its work must be finished when it returns.
    pub fn add(
        &mut self,
        name: impl Into<String>,
        mut work: impl FnMut(&mut S) -> Result<()> + 'a,
    ) {
        let sample = move |state: &mut S, repeats| {
            let start = Instant::now();
            for _ in 0..repeats {
                work(std::hint::black_box(state))?;
            }
            Ok(start.elapsed().as_secs_f64() / f64::from(repeats))
        };
        self.variants.push((name.into(), Box::new(sample)));
    }

    /// Adds a variant that returns the seconds of the part of its work that counts.
    pub fn add_self_timed(
        &mut self,
        name: impl Into<String>,
        mut work: impl FnMut(&mut S) -> Result<f64> + 'a,
    ) {
        let sample = move |state: &mut S, repeats| {
            let total: Result<f64> = (0..repeats).map(|_| work(state)).sum();
            Ok(total? / f64::from(repeats))
        };
        self.variants.push((name.into(), Box::new(sample)));
    }

    /// Times every variant, and prints and returns a row for each.
    pub fn run(mut self, state: &mut S, options: &Options) -> Result<Vec<Timing>> {
        let rounds = match self.bytes >> 20 {
            _ if options.quick => 1,
            0..10 => 31,
            10..100 => 11,
            _ => 7,
        };
        let mut repeats = Vec::new();
        for (name, sample) in &mut self.variants {
            repeats.push(warm_up(sample, state).with_context(|| format!("{}, {name}", self.case))?);
        }
        let mut times = vec![Vec::new(); repeats.len()];
        for round in 0..rounds {
            for (((_, sample), &repeats), times) in
                self.variants.iter_mut().zip(&repeats).zip(&mut times)
            {
                if !self.keeps_every_round && round >= FEWEST_ROUNDS && times[0] > SLOW_SECONDS {
                    continue;
                }
                if repeats > 1 {
                    // The variant before this one has had the cache.
                    sample(state, 1)?;
                }
                times.push(sample(state, repeats)?);
            }
        }
        let names = self.variants.into_iter().map(|(name, _)| name);
        let timings: Vec<_> =
            names.zip(times).map(|(name, times)| Timing::new(name, times)).collect();
        options.report_times(&self.case, self.bytes, &timings)?;
        Ok(timings)
    }
}

/// Runs a variant until it is warm, and returns how many runs make a sample.
fn warm_up<S>(sample: &mut Sampler<S>, state: &mut S) -> Result<u32> {
    sample(state, 1)?;
    let mut repeats = 1;
    while sample(state, repeats)? * f64::from(repeats) < SAMPLE_SECONDS / 2.0 {
        repeats *= 2;
    }
    Ok(repeats)
}
