mod table;

use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use xshell::cmd;

use self::table::MUTATIONS;
use super::{Job, choose};
use crate::cargo::Built;
use crate::cargo::Program::{self, Test};
use crate::project::Project;

pub const JOB: Job = Job {
    name: "mutate",
    arguments: "[NAME...]",
    about: "Shows that the tests can fail, by removing one safeguard at a time
It works on a copy of the source in target/mutants, which must first pass unchanged. It lists the tests
that notice each removal, and fails if none does. The removals are in xtask/src/jobs/mutate/table.rs.",
    run,
};

const SUITES: [Program; 3] = [Test("conformance"), Test("faults"), Test("soak")];
/// For each suite of the control, which only a hang should make fail.
const CONTROL_LIMIT_SECONDS: u64 = 900;
/// The cases that rerun a whole suite in a child add time and no news.
const OPTIONS: [&str; 4] =
    ["--test-threads=16", "--skip=cuda::", "--skip=stand_in", "--skip=driver::"];

struct Mutation {
    name: &'static str,
    file: &'static str,
    text: &'static str,
    replacement: &'static str,
}

impl Mutation {
    /// The text of its file under `root`, without the safeguard.
    fn apply(&self, root: &Path) -> Result<String> {
        let Self { name, file, text, replacement } = self;
        let stale =
            || format!("{name} no longer fits the source; mend xtask/src/jobs/mutate/table.rs");
        let source = fs::read_to_string(root.join(file)).context(*file).with_context(stale)?;
        let count = source.matches(text).count();
        ensure!(count == 1, "{}: {file} has `{text}` {count} times, not once", stale());
        Ok(source.replacen(text, replacement, 1))
    }
}

fn run(project: &Project, arguments: &[&str]) -> Result<()> {
    let mutations = choose(MUTATIONS, |mutation| mutation.name, arguments)?;
    let (sh, tree) = (&project.sh, copy_source(project)?);
    let mutants = mutations.iter().map(|mutation| mutation.apply(&tree));
    let mutants = mutants.collect::<Result<Vec<_>>>()?;

    let control = test(project, &tree, "control", &[CONTROL_LIMIT_SECONDS; SUITES.len()])?;
    for outcome in &control {
        ensure!(
            outcome.passed(),
            "{} does not pass unchanged, so its failures would prove nothing: {}",
            outcome.suite,
            outcome.describe()
        );
    }
    println!("control: every suite passes unchanged");
    // Some cases hang without their safeguard. How long to wait for them depends on the machine.
    let limits: Vec<_> = control.iter().map(|outcome| 2 * outcome.seconds + 30).collect();

    let mut unnoticed = Vec::new();
    for (mutation, mutant) in mutations.iter().zip(mutants) {
        let file = tree.join(mutation.file);
        let original = sh.read_file(&file)?;
        sh.write_file(&file, mutant)?;
        let outcomes = test(project, &tree, mutation.name, &limits)?;
        sh.write_file(&file, original)?;

        println!("without {}:", mutation.name);
        let failures: Vec<_> = outcomes.iter().flat_map(Outcome::failures).collect();
        failures.iter().for_each(|failure| println!("  {failure}"));
        if failures.is_empty() {
            println!("  NOTHING FAILS");
            unnoticed.push(mutation.name);
        }
    }
    ensure!(unnoticed.is_empty(), "no test notices {}", unnoticed.join(", "));
    Ok(())
}

fn copy_source(project: &Project) -> Result<PathBuf> {
    let (sh, tree) = (&project.sh, project.target.join("mutants/source"));
    sh.remove_path(&tree)?;
    let files = cmd!(sh, "git ls-files -z --cached --others --exclude-standard").read()?;
    for file in files.split('\0').filter(|file| project.root.join(file).is_file()) {
        // Written anew, so that cargo sees a later time than that of the last mutant's build.
        sh.write_file(tree.join(file), sh.read_binary_file(file)?)?;
    }
    Ok(tree)
}

/// Builds and runs every suite in `tree`, with logs in target/mutants that start with `name`.
/// `limits` has each suite's seconds.
fn test(project: &Project, tree: &Path, name: &str, limits: &[u64]) -> Result<Vec<Outcome>> {
    let (sh, folder) = (&project.sh, project.target.join("mutants"));
    let _inside = sh.push_dir(tree);
    let suites = SUITES.iter().flat_map(|suite| suite.options());
    let build = cmd!(sh, "cargo test --quiet --package bufferry-tests --no-run {suites...}");
    // A removal leaves unused names behind.
    let build = build.env("CARGO_TARGET_DIR", &folder).env("RUSTFLAGS", "-Awarnings");
    let built = Built::by(build).with_context(|| format!("{name} does not build"))?;

    let run = |(suite, limit): (&Program, &u64)| {
        let (program, suite) = (built.program(*suite)?, suite.name());
        let log = folder.join(format!("{name}-{suite}.log"));
        let (file, limit, start) = (File::create(&log)?, limit.to_string(), Instant::now());
        let status = Command::from(cmd!(sh, "timeout {limit} {program} {OPTIONS...}"))
            .stdout(file.try_clone()?)
            .stderr(file)
            .status()
            .context("cannot run `timeout`")?;
        let output = String::from_utf8_lossy(&sh.read_binary_file(&log)?).into_owned();
        Ok(Outcome { suite, status, output, log, seconds: start.elapsed().as_secs() })
    };
    SUITES.iter().zip(limits).map(run).collect()
}

/// How one suite's run ended.
struct Outcome {
    suite: &'static str,
    status: ExitStatus,
    output: String,
    log: PathBuf,
    seconds: u64,
}

impl Outcome {
    fn passed(&self) -> bool {
        self.status.success() && self.cases("ok").next().is_some()
    }

    /// The cases that failed, and a crash. Running out of time is neither: a busy machine does that.
    fn failures(&self) -> Vec<String> {
        let mut failures: Vec<_> = self.cases("FAILED").map(str::to_owned).collect();
        failures.sort();
        // `timeout` dies of its child's signal, or else adds 128 to it.
        match self.status.signal().or(self.status.code().map(|code| code - 128)) {
            Some(6) => failures.push(format!("{} dies of SIGABRT", self.suite)),
            Some(11) => failures.push(format!("{} dies of SIGSEGV", self.suite)),
            _ => {}
        }
        failures
    }

    fn cases(&self, verdict: &'static str) -> impl Iterator<Item = &str> {
        self.output.lines().filter_map(move |line| {
            let (name, result) = line.strip_prefix("test ")?.split_once(" ... ")?;
            (result == verdict).then_some(name.trim_end())
        })
    }

    fn describe(&self) -> String {
        let mut reasons = self.failures();
        reasons.push(match self.status.code() {
            Some(0) => "it ran no case".to_owned(),
            Some(124) => format!("it was stopped after {} s", self.seconds),
            _ => self.status.to_string(),
        });
        format!("{} (see {})", reasons.join(", "), self.log.display())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn root() -> PathBuf {
        // cargo starts a test in its package's folder.
        "..".into()
    }

    #[test]
    fn every_mutation_fits_the_source() {
        for mutation in MUTATIONS {
            mutation.apply(&root()).unwrap_or_else(|error| panic!("{error:#}"));
        }
    }

    #[test]
    fn a_missing_or_repeated_text_is_refused() {
        for (file, text) in [("gone.rs", "x"), ("Cargo.toml", "no such text"), ("Cargo.toml", "=")]
        {
            let error = Mutation { name: "m", file, text, replacement: "" }.apply(&root());
            assert!(error.unwrap_err().to_string().starts_with("m no longer fits the source"));
        }
    }

    #[test]
    fn only_a_failed_case_or_a_crash_counts() {
        let outcome = |wait_status, output: &str| Outcome {
            suite: "soak",
            status: ExitStatus::from_raw(wait_status),
            output: output.to_owned(),
            log: PathBuf::new(),
            seconds: 0,
        };
        assert!(outcome(0, "test a ... ok").passed());
        assert!(!outcome(0, "running 0 tests").passed());
        let timed_out = outcome(124 << 8, "test a ... ok");
        assert!(!timed_out.passed() && timed_out.failures().is_empty());
        assert_eq!(outcome(101 << 8, "test a ... ok\ntest b::c   ... FAILED").failures(), ["b::c"]);
        assert_eq!(outcome(11, "").failures(), ["soak dies of SIGSEGV"]);
    }
}
