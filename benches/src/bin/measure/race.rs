//! Timing and reporting. The variants of a case take turns, so that noise falls on all alike.

use std::io::{Write, stdout};
use std::time::Instant;

use anyhow::{Context, Result};

use crate::Options;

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
    variants: Vec<(String, Sampler<'a, S>)>,
}

impl<'a, S> Race<'a, S> {
    pub fn new(case: impl Into<String>, bytes: usize) -> Self {
        Self { case: case.into(), bytes, variants: Vec::new() }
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

    /// Times every variant and prints a row for each.
    pub fn run(mut self, state: &mut S, options: &Options) -> Result<()> {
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
                if round >= FEWEST_ROUNDS && times[0] > SLOW_SECONDS {
                    continue;
                }
                if repeats > 1 {
                    // The variant before this one has had the cache.
                    sample(state, 1)?;
                }
                times.push(sample(state, repeats)?);
            }
        }
        let names = self.variants.iter().map(|(name, _)| name.as_str());
        report(&self.case, self.bytes, names.zip(times), options)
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

/// Prints the samples, in seconds, of each variant of a case.
pub fn report<'a>(
    case: &str,
    bytes: usize,
    variants: impl IntoIterator<Item = (&'a str, Vec<f64>)>,
    options: &Options,
) -> Result<()> {
    let mut out = stdout().lock();
    if !options.json {
        let note = if options.quick { " (shrunk: these times mean nothing)" } else { "" };
        writeln!(out, "\n{case}{note}")?;
        writeln!(out, "  {:34}{:>12}{:>12}{:>9}{:>10}", "", "median", "least", "GB/s", "of first")?;
    }
    let mut first = None;
    for (variant, mut times) in variants {
        times.sort_by(f64::total_cmp);
        let (median, least) = (times[times.len() / 2], times[0]);
        let ratio = median / *first.get_or_insert(median);
        if options.json {
            let row = serde_json::json!({
                "case": case, "variant": variant, "bytes": bytes, "quick": options.quick,
                "median_s": median, "min_s": least, "samples": times.len(),
            });
            writeln!(out, "{row}")?;
        } else {
            let rate = bytes as f64 / median / 1e9;
            let [median, least] = [median, least].map(readable);
            writeln!(out, "  {variant:34}{median:>12}{least:>12}{rate:9.2}{ratio:10.2}")?;
        }
    }
    Ok(())
}

fn readable(seconds: f64) -> String {
    match seconds {
        ..1e-6 => format!("{:.1} ns", seconds * 1e9),
        ..1e-3 => format!("{:.2} µs", seconds * 1e6),
        _ => format!("{:.2} ms", seconds * 1e3),
    }
}

impl Options {
    /// Whether a case is to be run.
    pub fn wants(&self, case: &str) -> bool {
        self.only.as_ref().is_none_or(|text| case.contains(text))
    }

    /// A count or a size, made much smaller by `--quick`.
    pub fn shrink(&self, full: usize) -> usize {
        if self.quick { full.div_ceil(32) } else { full }
    }
}
