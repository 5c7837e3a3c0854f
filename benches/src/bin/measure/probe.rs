//! Times a short operation while a long upload runs.
//!
//! Probes are due at fixed times from the upload's start, and each is timed from when it was due. So a stall counts
//! against every probe that it delays. Only those that are due before the upload ends are counted.

use std::sync::{Barrier, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bufferry::TransferManager;
use bufferry_benches::HostTree;
use bufferry_benches::shapes::vector;

use crate::Options;
use crate::report::Timing;

/// The goal for the 99th percentile of 4 bytes beside a large upload, in seconds.
pub const LATENCY_GOAL: f64 = 0.5e-3;
const INTERVAL: Duration = Duration::from_millis(1);
/// Bounds the run where uploads are too short to hold the probes that are wanted.
const MOST_UPLOADS: usize = 500;

/// How many probes to make.
#[derive(Clone, Copy)]
pub struct Probes {
    pub total: usize,
    pub most_per_upload: usize,
}

impl Probes {
    /// One in each millisecond of each upload.
    pub fn throughout(total: usize) -> Self {
        Self { total, most_per_upload: usize::MAX }
    }

    /// Repeats `upload`, with `probe` on another thread, until there are enough samples. Both must finish their work.
    pub fn time(
        self,
        variant: &str,
        mut upload: impl FnMut() -> Result<()>,
        mut probe: impl FnMut() -> Result<()> + Send,
        options: &Options,
    ) -> Result<Timing> {
        let interval = if options.quick { INTERVAL / 32 } else { INTERVAL };
        let mut samples = Vec::new();
        upload()?;
        for _ in 0..MOST_UPLOADS {
            samples.extend(self.during(interval, &mut upload, &mut probe)?);
            if samples.len() >= options.shrink(self.total) {
                break;
            }
        }
        ensure!(!samples.is_empty(), "{variant}: every upload ended before a probe was due");
        Ok(Timing::new(variant, samples))
    }

    /// Times a 4-byte upload by `manager`, and checks it.
    pub fn time_four_bytes(
        self,
        variant: &str,
        upload: impl FnMut() -> Result<()>,
        manager: &TransferManager,
        options: &Options,
    ) -> Result<Timing> {
        let word = HostTree::random(&vector(4)?, 0);
        let source = word.literal()?;
        let mut buffer = manager.allocate(source.shape())?;
        let probe = || Ok(manager.to_device_into(&source, &mut buffer)?.wait()?);
        let timing = self.time(variant, upload, probe, options)?;
        word.check(manager, &buffer).map(|()| timing)
    }

    fn during(
        self,
        interval: Duration,
        upload: impl FnOnce() -> Result<()>,
        mut probe: impl FnMut() -> Result<()> + Send,
    ) -> Result<Vec<f64>> {
        let (ready, start, end) = (Barrier::new(2), OnceLock::<Instant>::new(), OnceLock::new());
        let prober = || -> Result<_> {
            let warm_up = probe();
            ready.wait();
            warm_up?;
            let (mut due, mut probes) = (*start.wait() + interval, Vec::new());
            while probes.len() < self.most_per_upload && end.get().is_none_or(|end| due < *end) {
                // A sleep would overshoot by more than a small copy takes.
                if Instant::now() < due {
                    std::hint::spin_loop();
                    continue;
                }
                probe()?;
                probes.push((due, due.elapsed().as_secs_f64()));
                due += interval;
            }
            Ok(probes)
        };
        thread::scope(|scope| {
            let prober = scope.spawn(prober);
            ready.wait();
            start.get_or_init(Instant::now);
            let uploaded = upload();
            let end = *end.get_or_init(Instant::now);
            let probes = uploaded.and(prober.join().expect("it does not panic"))?;
            Ok(probes.into_iter().filter(|(due, _)| *due < end).map(|(_, took)| took).collect())
        })
    }
}
