//! A running estimate of the CPU time that a transfer takes, which decides whose thread it runs on.
//!
//! As in TensorFlow's executor, the estimate starts high and follows the samples slowly. Cheap work is sampled
//! seldom, since reading the clock would be a large part of it.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use crate::plan::{Batch, Plan, Segment};

/// About what it costs to hand work to another thread and to hear back.
const HAND_OFF: Duration = Duration::from_micros(20);
/// A copy's fixed cost, as so many bytes.
const COPY_WEIGHT: usize = 64;
/// Lighter work is always cheap, and too brief to time.
const LIGHTEST_SAMPLE: usize = 4 << 10;
const CHEAP_SAMPLE_PERIOD: u32 = 16;
/// 1 GB/s, which is slower than any copy.
const FIRST_PICOS_PER_BYTE: u64 = 1000;
/// A slower sample is of a thread that was descheduled, which says nothing about the next copy.
const MOST_PICOS_PER_BYTE: u128 = 20_000;

#[derive(Debug, Default)]
pub(crate) struct CostModel {
    plain: Estimate,
    converting: Estimate,
}

/// Updates may race. Losing one only slows the estimate down.
#[derive(Debug)]
struct Estimate {
    picos_per_byte: AtomicU64,
    cheap_runs: AtomicU32,
}

impl Default for Estimate {
    fn default() -> Self {
        Self { picos_per_byte: FIRST_PICOS_PER_BYTE.into(), cheap_runs: 0.into() }
    }
}

impl Estimate {
    #[inline]
    fn is_cheap(&self, weight: usize) -> bool {
        let picos = (weight as u64).saturating_mul(self.picos_per_byte.load(Ordering::Relaxed));
        weight < LIGHTEST_SAMPLE || u128::from(picos / 1000) <= HAND_OFF.as_nanos()
    }

    fn is_due(&self, weight: usize) -> bool {
        !self.is_cheap(weight)
            || self.cheap_runs.fetch_add(1, Ordering::Relaxed).is_multiple_of(CHEAP_SAMPLE_PERIOD)
    }

    fn update(&self, weight: usize, took: Duration) {
        let sample = (took.as_nanos() * 1000 / weight as u128).min(MOST_PICOS_PER_BYTE) as u64;
        let old = self.picos_per_byte.load(Ordering::Relaxed);
        self.picos_per_byte.store((9 * old + sample) / 10, Ordering::Relaxed);
    }
}

/// Times some work until it is dropped.
#[derive(Debug)]
pub(crate) struct Sample<'a> {
    estimate: &'a Estimate,
    weight: usize,
    started: Instant,
}

impl Drop for Sample<'_> {
    fn drop(&mut self) {
        self.estimate.update(self.weight, self.started.elapsed());
    }
}

#[inline]
fn weight(segments: usize, bytes: usize) -> usize {
    bytes + segments * COPY_WEIGHT
}

impl CostModel {
    /// Whether running the plan on the caller's thread is likely to beat handing it over.
    #[inline]
    pub fn is_cheap(&self, plan: &Plan) -> bool {
        self.estimate(plan.converts).is_cheap(weight(plan.segments.len(), plan.bytes))
    }

    #[inline]
    pub fn sample(&self, segments: &[Segment], bytes: usize, converts: bool) -> Option<Sample<'_>> {
        self.start(weight(segments.len(), bytes), converts)
    }

    /// For one of `batches` that a plan was cut into.
    #[inline]
    pub fn sample_batch(&self, plan: &Plan, batch: &Batch, batches: usize) -> Option<Sample<'_>> {
        self.start(weight(plan.segments.len() / batches, batch.staged), plan.converts)
    }

    #[inline]
    fn start(&self, weight: usize, converts: bool) -> Option<Sample<'_>> {
        let estimate = self.estimate(converts);
        (weight >= LIGHTEST_SAMPLE && estimate.is_due(weight)).then(|| Sample {
            estimate,
            weight,
            started: Instant::now(),
        })
    }

    #[inline]
    fn estimate(&self, converts: bool) -> &Estimate {
        if converts { &self.converting } else { &self.plain }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WEIGHT: usize = 100_000;

    #[test]
    fn the_estimate_starts_high_and_follows_the_samples_both_ways() {
        let estimate = Estimate::default();
        assert!(!estimate.is_cheap(WEIGHT));
        estimate.update(WEIGHT, Duration::from_micros(2));
        assert!(!estimate.is_cheap(WEIGHT), "one sample moves it by a tenth");
        (0..30).for_each(|_| estimate.update(WEIGHT, Duration::from_micros(2)));
        assert!(estimate.is_cheap(WEIGHT));
        (0..5).for_each(|_| estimate.update(WEIGHT, Duration::from_micros(200)));
        assert!(!estimate.is_cheap(WEIGHT));
        assert!(estimate.is_cheap(LIGHTEST_SAMPLE - 1));
    }

    #[test]
    fn costly_work_is_always_sampled_and_cheap_work_seldom() {
        let estimate = Estimate::default();
        assert_eq!((0..32).filter(|_| estimate.is_due(WEIGHT)).count(), 32);
        assert_eq!((0..32).filter(|_| estimate.is_due(LIGHTEST_SAMPLE)).count(), 2);
    }
}
