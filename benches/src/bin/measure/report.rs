//! Output: a table for people, and one line of JSON to a row for programs.

use std::fs::OpenOptions;
use std::io::{Write, stdout};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::Options;

/// The samples of one variant, in seconds.
pub struct Timing {
    pub variant: String,
    sorted: Vec<f64>,
}

impl Timing {
    pub fn new(variant: impl Into<String>, mut samples: Vec<f64>) -> Self {
        samples.sort_by(f64::total_cmp);
        Self { variant: variant.into(), sorted: samples }
    }

    pub fn median(&self) -> f64 {
        self.sorted[self.sorted.len() / 2]
    }

    /// The least time that 99% of the samples are within.
    pub fn p99(&self) -> f64 {
        self.sorted[(self.sorted.len() * 99).div_ceil(100) - 1]
    }
}

impl Options {
    /// Prints the variants of a case, each also as a share of the first one's time.
    pub fn report_times(&self, case: &str, bytes: usize, timings: &[Timing]) -> Result<()> {
        let head = format!("{:>12}{:>12}{:>9}{:>10}", "median", "least", "GB/s", "of first");
        self.heading(case, &head)?;
        for timing @ Timing { variant, sorted } in timings {
            let (median, least) = (timing.median(), sorted[0]);
            let row = json!({
                "case": case, "variant": variant, "bytes": bytes, "quick": self.quick,
                "median_s": median, "min_s": least, "samples": sorted.len(),
            });
            let (rate, share) = (bytes as f64 / median / 1e9, median / timings[0].median());
            let [median, least] = [median, least].map(readable);
            self.row(&row, &format!("{variant:42}{median:>12}{least:>12}{rate:9.2}{share:10.2}"))?;
        }
        Ok(())
    }

    /// Prints the variants of a case whose slowest samples matter.
    pub fn report_latencies(&self, case: &str, timings: &[Timing]) -> Result<()> {
        self.heading(case, &format!("{:>12}{:>12}{:>12}{:>9}", "median", "99%", "most", "probes"))?;
        timings.iter().try_for_each(|timing @ Timing { variant, sorted }| {
            let count = sorted.len();
            let (median, p99, most) = (timing.median(), timing.p99(), sorted[count - 1]);
            let row = json!({
                "case": case, "variant": variant, "quick": self.quick,
                "median_s": median, "p99_s": p99, "max_s": most, "samples": count,
            });
            let [median, p99, most] = [median, p99, most].map(readable);
            self.row(&row, &format!("{variant:42}{median:>12}{p99:>12}{most:>12}{count:9}"))
        })
    }

    /// The word for a goal's outcome.
    pub fn verdict(&self, is_met: bool) -> &'static str {
        match is_met {
            _ if self.quick => "not judged",
            true => "met",
            false => "SHORT",
        }
    }

    /// Prints questions and their answers.
    pub fn report_facts(
        &self,
        case: &str,
        facts: impl IntoIterator<Item = (String, String)>,
    ) -> Result<()> {
        self.heading(case, "")?;
        facts.into_iter().try_for_each(|(question, answer)| {
            let row =
                json!({"case": case, "question": question, "answer": answer, "quick": self.quick});
            self.row(&row, &format!("{question:42}{answer}"))
        })
    }

    /// Starts a table, unless the output is JSON.
    pub fn heading(&self, case: &str, columns: &str) -> Result<()> {
        if !self.json {
            writeln!(stdout(), "\n{}", format!("{case:44}{columns}").trim_end())?;
        }
        Ok(())
    }

    /// Prints a row in one of its two forms.
    pub fn row(&self, json: &Value, text: &str) -> Result<()> {
        if let Some(path) = &self.save {
            let file = OpenOptions::new().create(true).append(true).open(path);
            file.and_then(|mut file| file.write_all(format!("{json}\n").as_bytes()))
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        if self.json {
            writeln!(stdout(), "{json}")?
        } else {
            writeln!(stdout(), "  {text}")?
        }
        Ok(())
    }
}

pub fn readable(seconds: f64) -> String {
    match seconds {
        ..1e-6 => format!("{:.1} ns", seconds * 1e9),
        ..1e-3 => format!("{:.2} µs", seconds * 1e6),
        _ => format!("{:.2} ms", seconds * 1e3),
    }
}
