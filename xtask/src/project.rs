//! Where things are, and how a job runs a command.

use std::env;
use std::path::{self, Path, PathBuf};
use std::sync::LazyLock;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use xshell::{Cmd, Shell, cmd};

static START: LazyLock<Instant> = LazyLock::new(Instant::now);

/// The crates that users get, each after those that it needs.
pub const PUBLISHED: [&str; 6] = [
    "bufferry-shape",
    "bufferry-literal",
    "bufferry-backend",
    "bufferry",
    "bufferry-remote",
    "bufferry-ffi",
];

/// The checkout. `sh` starts at its root, while the process stays in the user's folder.
pub struct Project {
    pub sh: Shell,
    pub root: PathBuf,
    /// Holds all that is built or downloaded.
    pub target: PathBuf,
}

impl Project {
    pub fn open() -> Result<Self> {
        LazyLock::force(&START);
        // Asked at run time, since checkouts that share a target folder also share this program.
        let package = env::var_os("CARGO_MANIFEST_DIR").context("start it with `cargo xtask`")?;
        let root = Path::new(&package).parent().context("xtask has no parent folder")?.to_owned();
        let sh = Shell::new()?;
        sh.change_dir(&root);
        let target = match env::var_os("CARGO_TARGET_DIR") {
            Some(target) => path::absolute(target)?,
            None => root.join("target"),
        };
        sh.set_var("CARGO_TARGET_DIR", &target);
        Ok(Self { sh, root, target })
    }

    /// The files in `folder` that have this extension.
    pub fn files(&self, folder: impl AsRef<Path>, extension: &str) -> Result<Vec<PathBuf>> {
        let mut files = self.sh.read_dir(folder)?;
        files.retain(|file| file.extension().is_some_and(|found| found == extension));
        Ok(files)
    }

    /// An outside tool that lies beside the checkout. If it is missing, this says what is skipped.
    pub fn shared(&self, name: &str) -> Option<PathBuf> {
        let found = self.root.join("../shared").join(name).canonicalize().ok();
        if found.is_none() {
            println!("skipping the checks that need ../shared/{name}");
        }
        found
    }

    /// The start of a command on the CUDA backend, under a stand-in driver that reports races and misuse.
    pub fn strict_cuda<'a>(&'a self) -> Option<impl Fn() -> Cmd<'a>> {
        let run = self.shared("strict-cuda/run")?;
        Some(move || cmd!(self.sh, "env BUFFERRY_BACKEND=cuda {run}"))
    }
}

/// Keeps what `cargo run` adds to the environment from the commands that jobs run. Its library path
/// would put the debug build of the C library ahead of the installed one under test.
///
/// # Safety
/// No other thread may be running.
pub unsafe fn undo_cargo_run() {
    const NAME: &str = "LD_LIBRARY_PATH";
    let (Some(search), Ok(program)) = (env::var_os(NAME), env::current_exe()) else { return };
    let Some(built) = program.parent().and_then(|folder| folder.canonicalize().ok()) else {
        return;
    };
    let kept = env::split_paths(&search)
        .filter(|folder| !folder.canonicalize().is_ok_and(|folder| folder.starts_with(&built)));
    let search = env::join_paths(kept).expect("these came from one such list");
    // SAFETY: no other thread is running to read the environment.
    unsafe { env::set_var(NAME, search) };
}

/// The seconds since the job began.
pub fn seconds() -> u64 {
    START.elapsed().as_secs()
}

/// Shows a command, and runs it.
pub fn step(command: Cmd) -> Result<()> {
    announce(&command);
    Ok(command.quiet().run()?)
}

/// Runs a program that must succeed, and end with a line that starts "verified".
pub fn verified(command: Cmd) -> Result<()> {
    announce(&command);
    let shown = command.to_string();
    let output = std::process::Command::from(command)
        .stderr(std::process::Stdio::inherit())
        .output()
        .with_context(|| format!("cannot run `{shown}`"))?;
    let text = String::from_utf8_lossy(&output.stdout);
    print!("{text}");
    ensure!(output.status.success(), "`{shown}` failed with {}", output.status);
    let last = text.trim_end().lines().last().unwrap_or_default();
    ensure!(last.starts_with("verified"), "`{shown}` did not end with a \"verified\" line");
    Ok(())
}

/// Whether a command exists and succeeds. Its output is dropped.
pub fn succeeds(command: Cmd) -> bool {
    command.quiet().ignore_stdout().ignore_stderr().run().is_ok()
}

fn announce(command: &Cmd) {
    println!("\n==> [{} s] {command}", seconds());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_verified_program_succeeds_and_says_so_last() {
        let sh = Shell::new().unwrap();
        let passes = |script: &str| verified(cmd!(sh, "sh -c {script}")).is_ok();
        assert!(passes("echo working; echo verified 3 tensors"));
        assert!(!passes("echo verified; exit 1"));
        assert!(!passes("echo verified; echo but then"));
        assert!(!passes("true"));
    }
}
