//! One file for each job.

mod arm;
mod builds;
mod bundle;
mod ci;
mod compatibility;
mod ffi;
mod full;
mod fuzz;
mod interchange;
mod kernel;
mod lint;
mod loom;
mod mutate;
mod namespaces;
mod outside;
mod overhead;
mod peers;
mod python;
mod remote;
mod sanitize;
mod soak;
mod strict;
mod wheel;
mod xla_abi;

use std::fmt;

use anyhow::{Result, ensure};

use crate::project::Project;

pub const JOBS: &[Job] = &[
    ci::JOB,
    full::JOB,
    lint::JOB,
    kernel::JOB,
    ffi::JOB,
    python::JOB,
    wheel::JOB,
    interchange::JOB,
    remote::JOB,
    namespaces::JOB,
    xla_abi::JOB,
    strict::JOB,
    soak::JOB,
    loom::JOB,
    sanitize::JOB,
    mutate::JOB,
    fuzz::JOB,
    builds::JOB,
    arm::JOB,
    outside::JOB,
    compatibility::JOB,
    bundle::JOB,
    overhead::JOB,
    peers::JOB,
];

pub struct Job {
    pub name: &'static str,
    /// As the usage line shows them.
    pub arguments: &'static str,
    /// Its first line is the summary.
    pub about: &'static str,
    pub run: fn(&Project, &[&str]) -> Result<()>,
}

impl Job {
    pub fn usage(&self) -> String {
        format!("usage: cargo xtask {} {}", self.name, self.arguments).trim_end().to_owned()
    }
}

pub fn find(name: &str) -> Option<&'static Job> {
    JOBS.iter().find(|job| job.name == name)
}

/// A mistake in the arguments.
#[derive(Debug)]
pub struct Usage(String);

impl Usage {
    fn new(mistake: impl Into<String>) -> Self {
        Self(mistake.into())
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

fn no_arguments(arguments: &[&str]) -> Result<()> {
    ensure!(arguments.is_empty(), Usage::new("it takes no arguments"));
    Ok(())
}

/// The entries of `all` that `names` picks, in that order. No names picks them all.
fn choose<'a, T>(all: &'a [T], name_of: fn(&T) -> &str, names: &[&str]) -> Result<Vec<&'a T>> {
    if names.is_empty() {
        return Ok(all.iter().collect());
    }
    let find = |name: &&str| {
        all.iter().find(|entry| name_of(entry) == *name).ok_or_else(|| {
            let known: Vec<_> = all.iter().map(name_of).collect();
            anyhow::anyhow!(Usage::new(format!("`{name}` is none of {}", known.join(", "))))
        })
    };
    names.iter().map(find).collect()
}

/// A leading count of seconds, or else `default`, and the arguments after it.
fn leading_seconds<'a>(
    arguments: &'a [&'a str],
    default: &'a str,
) -> Result<(&'a str, &'a [&'a str])> {
    let (seconds, rest) = arguments.split_first().map_or((default, arguments), |(s, r)| (*s, r));
    let is_count = seconds.parse::<u32>().is_ok_and(|seconds| seconds > 0);
    ensure!(is_count, Usage::new(format!("`{seconds}` is not a positive count of seconds")));
    Ok((seconds, rest))
}
