//! Goals, and the verdicts on them. A goal that is missed is not an error.

use anyhow::{Context, Result};

use crate::Options;
use crate::race::Race;
use crate::report::{Timing, readable};

/// What the `bufferry` variant of a case should achieve.
#[derive(Clone, Copy)]
pub enum Goal {
    /// At least this many times as fast as the variant that is named.
    Speed(&'static str, f64),
    /// At most this many times as long as it takes.
    Time(&'static str, f64),
    /// At most this many microseconds slower than it.
    Within(&'static str, f64),
    /// At most this many seconds, at the 99th percentile.
    Latency(f64),
}

/// Prints a verdict on each goal.
pub fn judge(case: &str, goals: &[Goal], timings: &[Timing], options: &Options) -> Result<()> {
    if goals.is_empty() {
        return Ok(());
    }
    let verdicts: Result<Vec<_>> = goals.iter().map(|goal| goal.judge(timings, options)).collect();
    options.report_facts(&format!("{case}: goals"), verdicts?)
}

impl<S> Race<'_, S> {
    /// Runs the race, and prints a verdict on each goal.
    pub fn judge(self, state: &mut S, goals: &[Goal], options: &Options) -> Result<()> {
        let case = self.case().to_owned();
        judge(&case, goals, &self.run(state, options)?, options)
    }
}

impl Goal {
    fn judge(self, timings: &[Timing], options: &Options) -> Result<(String, String)> {
        let find = |name| timings.iter().find(|row| row.variant == name).context(name);
        let ours = find("bufferry")?;
        let (goal, result, is_met) = match self {
            Self::Speed(other, least) => {
                let ratio = find(other)?.median() / ours.median();
                (
                    format!("{least} times the speed of {other}"),
                    format!("{ratio:.2}"),
                    ratio >= least,
                )
            }
            Self::Time(other, most) => {
                let ratio = ours.median() / find(other)?.median();
                (format!("{most} times the time of {other}"), format!("{ratio:.2}"), ratio <= most)
            }
            Self::Within(other, most) => {
                let extra = (ours.median() - find(other)?.median()) * 1e6;
                (format!("within {most} µs of {other}"), format!("{extra:+.2}"), extra <= most)
            }
            Self::Latency(most) => {
                (format!("99% within {} ms", most * 1e3), readable(ours.p99()), ours.p99() <= most)
            }
        };
        Ok((goal, format!("{result}, {}", options.verdict(is_met))))
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[test]
    fn each_goal_can_be_met_and_missed() {
        let options = Options::parse_from(["measure", "gpu"]);
        let ours = [vec![10e-6; 98], vec![1e-3; 2]].concat();
        let timings = [Timing::new("raw", vec![8e-6]), Timing::new("bufferry", ours)];
        for (goal, answer) in [
            (Goal::Speed("raw", 0.6), "0.80, met"),
            (Goal::Speed("raw", 0.9), "0.80, SHORT"),
            (Goal::Time("raw", 1.3), "1.25, met"),
            (Goal::Time("raw", 1.2), "1.25, SHORT"),
            (Goal::Within("raw", 3.0), "+2.00, met"),
            (Goal::Within("raw", 1.0), "+2.00, SHORT"),
            (Goal::Latency(2e-3), "1.00 ms, met"),
            (Goal::Latency(0.5e-3), "1.00 ms, SHORT"),
        ] {
            assert_eq!(goal.judge(&timings, &options).unwrap().1, answer);
        }
    }
}
