//! Faults that other transfer libraries have shipped, each as a scenario, and a sweep that fails every call in turn.
//!
//! The ignored tests are slow, or need several gigabytes.

mod exhaustion;
mod failures;
mod layouts;
#[cfg(target_os = "linux")]
mod process;
mod races;
mod rig;
mod sizes;
mod staging;
mod sweep;
