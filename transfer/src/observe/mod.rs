//! Seeing what happens: spans, statistics, and the estimate of what a transfer costs the CPU.

mod cost;
mod stats;
mod trace;

pub(crate) use cost::CostModel;
pub(crate) use stats::Counters;
pub use stats::{Operation, Route, Traffic, TransferStats};
pub(crate) use trace::{Subject, Trace};
